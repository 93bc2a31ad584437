"""What runs on the workers: searches of some of the rows, and merges of their answers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import distributed
import numpy as np

from surefoot._devices.selection import Wanted
from surefoot._errors import BadValueError
from surefoot._index.placement import segments_on
from surefoot._index.query import Query
from surefoot._protocols.metrics import metric_named
from surefoot._search.reductions import Reduction
from surefoot._search.searcher import Workload
from surefoot._search.stats import Stats
from surefoot._util.arrays import HostArray, take, to_host
from surefoot._util.locks import Lock
from surefoot._util.settings import granted_threads
from surefoot._util.validation import as_matrix, check_angles, check_values
from surefoot.dask._blocks import Block, Checksums, agreed
from surefoot.dask._devices import on_this_worker

_T = TypeVar("_T")

FAN_IN = 4
"""The answers in one merge."""


class Recipe(NamedTuple):
    metric: str
    device: Wanted
    workload: Workload
    label: str = "data"


class Answer(NamedTuple):
    """Keys and not distances, since two keys may round to one distance."""

    found: Any
    stats: Stats
    checksums: Checksums
    """Of the Dask blocks that it came from."""


class Shard:
    """Rows on one worker's own devices."""

    def __init__(
        self, block: Block, ids: HostArray | range, recipe: Recipe, groups: HostArray | None = None
    ) -> None:
        rows = as_matrix(block.rows, recipe.label)
        self._block, self._label = block._replace(rows=rows), recipe.label
        self._arguments = self._block, ids, recipe, groups
        self._count = len(rows)
        # The index knows each row by the rank of its id, so that a filter is a short mask.
        self._order = None if isinstance(ids, range) else np.argsort(ids)
        self._ids = ids if self._order is None else np.asarray(ids)[self._order]
        ranks = None if self._order is None else np.argsort(self._order)
        self._lock, self._lasting = Lock(), not recipe.workload.once
        metric = metric_named(recipe.metric)
        if metric.on_sphere:
            check_angles(to_host(rows), "data")
        with self._on_the_worker():
            device = on_this_worker(recipe.device)
            self._segments = segments_on(device, rows, metric, recipe.workload)
            self._segments.add(rows, ranks, False, "data", groups)

    def __reduce__(self) -> tuple[Any, ...]:
        """Dask may spill it to disk, or move it."""
        return Shard, self._arguments

    def __sizeof__(self) -> int:
        return int(self._block.rows.nbytes)

    def read(self, positions: HostArray) -> Answer:
        """The rows at ascending positions, which count from the first row of the whole array."""
        rows, start, checksums = self._block
        return Answer(to_host(take(rows, positions - start)), Stats(), checksums)

    def search(
        self, queries: HostArray, reduction: Reduction[Any], allowed: HostArray | None
    ) -> Answer:
        """`allowed` is a mask of the rows, packed into bits."""
        if allowed is not None:
            allowed = np.unpackbits(allowed, count=self._count).view(bool)
            allowed = allowed if self._order is None else allowed[self._order]
        query, started = Query(self._segments, queries, allowed, queries), time.perf_counter()
        with self._lock, self._on_the_worker():
            found = self._segments.run(partial(query.keys, reduction), query.work, searching=True)
        found = found._replace(keys=to_host(found.keys), ids=self._ids_of(to_host(found.ids)))
        worker, pairs, shares = _worker(), self._count * len(queries), query.report(started).shares
        where = "" if worker is None else f" on {worker.address}"
        work = {name + where: round(share * pairs) for name, share in shares.items()}
        return Answer(found, replace(query.stats, pairs=work), self._block.checksums)

    def _ids_of(self, ranks: HostArray) -> HostArray:
        ids = self._ids
        return np.where(ranks < 0, -1, ranks + ids.start if isinstance(ids, range) else ids[ranks])

    @contextmanager
    def _on_the_worker(self) -> Iterator[None]:
        """A resident shard is its worker's one task, so it takes all the worker's threads."""
        worker = _worker() if self._lasting else None
        token = granted_threads.set(0 if worker is None else worker.state.nthreads)
        try:
            yield
        except BadValueError:  # a bad row must be named by its place in the whole array
            check_values(self._block.rows, self._label, self._block.start)
            raise
        finally:
            granted_threads.reset(token)


def _worker() -> Any:
    try:
        return distributed.get_worker()
    except ValueError:  # one of Dask's local schedulers
        return None


def merge(reduction: Reduction[Any], *answers: Answer) -> Answer:
    """Answers to the same queries, from different rows."""
    found = reduction.merge([answer.found for answer in answers], len(answers[0].found[0]))
    checksums = agreed(*(answer.checksums for answer in answers))
    return Answer(found, Stats.total(answer.stats for answer in answers), checksums)


def merged_as_a_tree(answers: list[_T], submit: Callable[..., _T], left: int) -> list[_T]:
    """Until at most `left` remain. `submit(*answers)` schedules one `merge`."""
    while len(answers) > left:
        groups = (answers[i : i + FAN_IN] for i in range(0, len(answers), FAN_IN))
        answers = [group[0] if len(group) == 1 else submit(*group) for group in groups]
    return answers
