"""One search as a Dask graph: each chunk of rows meets each block of queries, and is let go."""

import contextlib
import dataclasses
import itertools
import math
import time
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from surefoot._arrays import HostArray, to_host
from surefoot._devices.selection import Wanted
from surefoot._errors import BadValueError
from surefoot._index.querying import without_self
from surefoot._index.results import SearchReport, SearchResult
from surefoot._inputs import as_integer, as_matrix, check_angles, check_values
from surefoot._metrics import metric_named, sphere_points
from surefoot._scaling.budget import as_memory_limit
from surefoot._scaling.fleet import Needs
from surefoot._scaling.shares import shares_of
from surefoot._search.tally import Tally
from surefoot.dask._arrays import as_rows, is_lazy
from surefoot.dask._index import Index, connect
from surefoot.dask._shard import Answer, Recipe, Shard, merge, merged_as_a_tree, total

# Rows are packed anew for each block of queries, so blocks are large.
_MOST_QUERIES, _PAIRS_PER_BLOCK, _VALUES_PER_BLOCK = 1 << 16, 1 << 22, 1 << 24


class _Arrays(NamedTuple):
    distances: Any
    ids: Any


class LazyResult(_Arrays):
    """(distances, ids) as Dask arrays. Compute them, and the delayed `report`, in one call."""

    report: Any


def knn(
    data: Any,
    queries: Any,
    k: int,
    metric: str = "euclidean",
    device: Wanted = "auto",
    memory_limit: int | None = None,
    *,
    client: Any = None,
) -> SearchResult | LazyResult:
    """`surefoot.knn` over Dask arrays, with the same answers. The rows need not fit in memory.

    The result is where the queries are: lazy Dask arrays for a Dask array, and otherwise NumPy
    arrays, computed now. With `queries` None, the rows are the queries.

    device, memory_limit: as each task is to understand them.
    client: what computes the result: a `distributed.Client`, or a scheduler's address. By default
        it is Dask's current scheduler.
    """
    started = time.perf_counter()
    data, k = as_rows(data, "data"), as_integer(k, "k")
    queries = None if queries is None else as_rows(queries, "queries")
    asked = data if queries is None else queries
    _check_sizes(data, asked, k, queries is None)
    needs = Needs(as_memory_limit(memory_limit), 0, True)
    recipe = Recipe(metric_named(metric).name, device, needs)
    if is_lazy(asked):
        if client is not None:
            raise BadValueError("the result is lazy, so pass it to that client's compute() instead")
        return _graph(data, asked, k, recipe, queries is None)

    with contextlib.ExitStack() as owned:
        client = connect(client, owned)
        if client is not None and not is_lazy(data):  # a graph would take them via the scheduler
            settings = metric, device, None, memory_limit, False
            with Index(data, *settings, client=client, replicate=False) as index:
                return index.search(queries, k)
        lazy = _graph(data, asked, k, recipe, queries is None)
        *arrays, report = dask.compute(*lazy, lazy.report, scheduler=client)
    seconds = time.perf_counter() - started
    return SearchResult(tuple(arrays), dataclasses.replace(report, seconds=seconds))


def _check_sizes(data: Any, queries: Any, k: int, itself: bool) -> None:
    if queries.shape[1] != data.shape[1]:
        raise BadValueError(
            f"queries have {queries.shape[1]} dimensions, but data has {data.shape[1]}"
        )
    if k < 1:
        raise BadValueError(f"k must be at least 1, not {k}")
    if k > len(data) - itself:
        besides = ", and a row is not its own neighbour" if itself else ""
        raise BadValueError(f"k is {k}, but data has only {len(data)} rows{besides}")


def _graph(data: Any, queries: Any, k: int, recipe: Recipe, itself: bool) -> LazyResult:
    dims = data.shape[1]
    most = max(1, min(_MOST_QUERIES, _PAIRS_PER_BLOCK // k, _VALUES_PER_BLOCK // dims))
    chunks = _blocks(data, None if is_lazy(data) else "auto")
    distances, ids, tallies = [], [], []
    for span, block in _blocks(queries, most):
        block = dask.delayed(_checked)(block, span.start, recipe.metric, itself)
        answers = [dask.delayed(_search)(*chunk, block, k + itself, recipe) for chunk in chunks]
        (answer,) = merged_as_a_tree(answers, dask.delayed(merge), 1)
        last = dask.delayed(_finish, nout=3)(answer, recipe.metric, span if itself else None)
        distances.append(da.from_delayed(last[0], (len(span), k), np.float64))
        ids.append(da.from_delayed(last[1], (len(span), k), np.int64))
        tallies.append(last[2])
    result = LazyResult(
        da.concatenate(distances or [np.empty((0, k))]),
        da.concatenate(ids or [np.empty((0, k), np.int64)]),
    )
    result.report = dask.delayed(_report)(tallies)
    return result


def _blocks(array: Any, rows: int | str | None) -> list[tuple[range, Any]]:
    """Delayed blocks of whole rows, none empty, each with the numbers of its rows."""
    if not len(array):
        return []
    if is_lazy(array):
        array = array.rechunk({1: -1} if rows is None else (rows, -1))
    else:
        array = da.from_array(array, (rows, -1), name=False)
    edges = itertools.pairwise(itertools.accumulate(array.chunks[0], initial=0))
    spans = [range(*pair) for pair in edges]
    return [pair for pair in zip(spans, array.to_delayed().ravel(), strict=True) if pair[0]]


def _checked(block: Any, first_row: int, metric: str, itself: bool) -> HostArray:
    name = "data" if itself else "queries"
    queries = to_host(as_matrix(block, name))
    check_values(queries, name, first_row)
    if not metric_named(metric).on_sphere:
        return queries
    check_angles(queries, f"the block of {name} from row {first_row}" if first_row else name)
    return sphere_points(queries)


def _search(span: range, rows: Any, queries: HostArray, k: int, recipe: Recipe) -> Answer:
    recipe = recipe._replace(needs=recipe.needs._replace(queries=len(queries)))
    return Shard(rows, span, span.start, recipe).nearest(queries, k, None)


def _finish(answer: Answer, metric: str, own: range | None) -> tuple[HostArray, HostArray, Tally]:
    keys, ids = answer.found if own is None else without_self(answer.found, np.array(own))
    return metric_named(metric).distances(keys), ids, answer.tally


def _report(tallies: list[Tally]) -> SearchReport:
    tally = total(tallies)
    shares = shares_of(tally.pairs)
    names, counts = ", ".join(name for name, _ in shares), (tally.retried, tally.faults)
    return SearchReport(names, "Dask placed the tasks", tally.precision, math.nan, *counts, shares)
