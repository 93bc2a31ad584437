"""One search as a Dask graph: each chunk of rows meets each block of queries, and is let go."""

import contextlib
import dataclasses
import math
import time
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from surefoot._devices.device_set import shares_of
from surefoot._devices.selection import Wanted, check_names
from surefoot._errors import BadValueError
from surefoot._index.bits import BitWidth
from surefoot._index.results import SearchReport, SearchResult, report_of
from surefoot._protocols.metrics import metric_named, sphere_points
from surefoot._search.budget import as_memory_limit
from surefoot._search.reductions import TopK, without_self
from surefoot._search.searcher import Workload
from surefoot._search.stats import Stats
from surefoot._util.arrays import HostArray, to_host
from surefoot._util.validation import as_integer, check_angles, check_values
from surefoot.dask._arrays import as_rows, is_lazy, packed
from surefoot.dask._blocks import (
    Block,
    Checksums,
    agreed,
    blocks_of,
    joined,
    optimized,
    overlapping,
)
from surefoot.dask._index import Index, connect
from surefoot.dask._shard import Answer, Recipe, Shard, merge, merged_as_a_tree
from surefoot.dask._workers import compute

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
    check_names(device)
    k, workload = as_integer(k, "k"), Workload(as_memory_limit(memory_limit), 0, True)
    recipe, itself = Recipe(metric_named(metric).name, device, workload), queries is None
    if client is not None and is_lazy(data if itself else queries):
        raise BadValueError("the result is lazy, so pass it to that client's compute() instead")
    with contextlib.ExitStack() as owned:
        client = connect(client, owned)
        data = as_rows(data, "data", client)
        queries = None if itself else as_rows(queries, "queries", client)
        if metric_named(metric).measure.on_bits:
            width = BitWidth.of(data, "data")
            queries = None if itself else packed(width, queries, "queries")
            data = packed(width, data, "data")
        asked = data if itself else queries
        _check_sizes(data, asked, k, itself)
        if is_lazy(asked):
            return _lazy_result(_graph(data, asked, k, recipe, itself), k)
        if client is not None and not is_lazy(data):  # a graph would take them via the scheduler
            settings = metric, device, None, memory_limit, False
            with Index(data, *settings, client=client, replicate=False) as index:
                return index.search(queries, k)
        batches = compute(client, list(_graph(data, asked, k, recipe, itself).values()))
    distances = np.concatenate([np.empty((0, k)), *(batch[0] for batch in batches)])
    ids = np.concatenate([np.empty((0, k), np.int64), *(batch[1] for batch in batches)])
    report, seconds = _report([batch[2] for batch in batches]), time.perf_counter() - started
    return SearchResult((distances, ids), dataclasses.replace(report, seconds=seconds))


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


def _graph(data: Any, queries: Any, k: int, recipe: Recipe, itself: bool) -> dict[range, Any]:
    """A delayed (distances, ids, stats) for each batch of queries."""
    dims = data.shape[1]
    most = max(1, min(_MOST_QUERIES, _PAIRS_PER_BLOCK // k, _VALUES_PER_BLOCK // dims))
    spans = [range(at, min(at + most, len(queries))) for at in range(0, len(queries), most)]
    chunks, sources = _blocks(data, queries, itself, len(spans) > 1)
    batches = {}
    before: Any = {}
    for span in spans:
        parts = [sources[each] for each in overlapping(list(sources), span)]
        block = dask.delayed(_queries)(span, recipe.metric, itself, *parts)
        answers = [dask.delayed(_search)(c, block, k + itself, recipe) for c in chunks.values()]
        (answer,) = merged_as_a_tree(answers, partial(dask.delayed(merge), TopK(k + itself)), 1)
        own = span if itself else None
        batches[span] = dask.delayed(_finish, nout=3)(answer, before, recipe.metric, own)
        before = answer.checksums
    return batches


def _lazy_result(batches: dict[range, Any], k: int) -> LazyResult:
    distances, ids, counted = [], [], []
    for span, last in batches.items():
        distances.append(da.from_delayed(last[0], (len(span), k), np.float64))
        ids.append(da.from_delayed(last[1], (len(span), k), np.int64))
        counted.append(last[2])
    result = LazyResult(
        da.concatenate(distances or [np.empty((0, k))]),
        da.concatenate(ids or [np.empty((0, k), np.int64)]),
    )
    result.report = dask.delayed(_report)(counted)
    return result


def _blocks(data: Any, queries: Any, itself: bool, several: bool) -> list[dict[range, Any]]:
    """Those of the data and of the queries. `several` is whether queries go in several batches."""
    given = [data] if itself else [data, queries]
    arrays = [a if is_lazy(a) else da.from_array(a, ("auto", -1), name=False) for a in given]
    blocks = [
        blocks_of(array, name, is_lazy(source) and (several or itself))
        for array, source, name in zip(optimized(*arrays), given, ("data", "queries"), strict=False)
    ]
    return [blocks[0], blocks[-1]]


def _queries(span: range, metric: str, itself: bool, *blocks: Block) -> Block:
    name, block = "data" if itself else "queries", joined(span, *blocks)
    queries = to_host(block.rows)
    check_values(queries, name, span.start)
    if metric_named(metric).on_sphere:
        check_angles(queries, f"the block of {name} from row {span.start}" if span.start else name)
        queries = sphere_points(queries)
    return block._replace(rows=queries)


def _search(chunk: Block, queries: Block, k: int, recipe: Recipe) -> Answer:
    recipe = recipe._replace(workload=recipe.workload._replace(queries=len(queries.rows)))
    ids = range(chunk.start, chunk.start + len(chunk.rows))
    answer = Shard(chunk, ids, recipe).search(queries.rows, TopK(k), None)
    return answer._replace(checksums=agreed(chunk.checksums, queries.checksums))


def _finish(
    answer: Answer, before: Checksums, metric: str, own: range | None
) -> tuple[HostArray, HostArray, Stats]:
    """`before` is of the previous batch of queries, which must have seen the same rows."""
    agreed(before, answer.checksums)
    keys, ids = answer.found if own is None else without_self(answer.found, np.array(own))
    return metric_named(metric).distances(keys), ids, answer.stats


def _report(counted: list[Stats]) -> SearchReport:
    stats = Stats.total(counted)
    shares = shares_of(stats.pairs)
    names = ", ".join(name for name, _ in shares)
    return report_of(stats, names, "Dask placed the tasks", shares, math.nan)
