"""k-means as one Dask graph for each pass: every chunk of rows is assigned, and is let go."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from surefoot._cluster.dataset import Dataset, HostUpdates, check_rows
from surefoot._cluster.kmeans import Job
from surefoot._cluster.placement import dataset_on
from surefoot._cluster.results import KMeansResult
from surefoot._cluster.searches import SearchLog
from surefoot._cluster.sums import ExactSums
from surefoot._devices.selection import Wanted, check_names
from surefoot._protocols.metrics import METRICS
from surefoot._protocols.search import Nearest
from surefoot._util.arrays import HostArray, to_host
from surefoot._util.eager import eager
from surefoot._util.progress import CallBar
from surefoot.dask._arrays import as_lazy_or_host, as_rows, is_lazy
from surefoot.dask._blocks import Block, Checksums, agreed, blocks_of, optimized
from surefoot.dask._devices import on_this_worker
from surefoot.dask._index import connect
from surefoot.dask._shard import merged_as_a_tree
from surefoot.dask._workers import compute


@eager
def kmeans(
    data: Any,
    k: int,
    *,
    init: Any = "k-means++",
    iterations: int = 100,
    seed: int = 0,
    metric: str = "euclidean",
    weights: Any = None,
    device: Wanted = "auto",
    client: Any = None,
) -> KMeansResult:
    """`surefoot.kmeans` over a Dask array, with the same result, computed now as NumPy arrays.

    Each pass computes the array's chunks again, so they need not fit in memory. Persist it if they
    do.

    device: as each task is to understand it.
    client: a `distributed.Client`, or a scheduler's address. By default it is Dask's current
        scheduler.
    """
    started = time.perf_counter()
    check_names(device)
    with contextlib.ExitStack() as owned:
        client = connect(client, owned)
        data = as_rows(data, "data", client)
        init, weights = _computed(init, "init", client), _computed(weights, "weights", client)
        job = Job.checked(data.shape, k, init, iterations, seed, metric, weights)
        with CallBar(" iterations"):
            return job.run(_ChunkedDataset(data, job, device, client), started)


def _computed(value: Any, name: str, client: Any) -> Any:
    return compute(client, as_lazy_or_host(value, name, client)) if is_lazy(value) else value


class _Partial(NamedTuple):
    """What a pass found in some consecutive chunks."""

    arrays: list[tuple[HostArray, ...]]
    sums: ExactSums | None
    log: SearchLog
    checksums: Checksums


class _ChunkedDataset(HostUpdates):
    """Workers keep nothing between passes, so Dask's own recovery is enough."""

    def __init__(self, data: Any, job: Job, device: Wanted, client: Any) -> None:
        super().__init__(data.shape, job.weights, job.metric)
        self._device, self._client = device, client
        (array,) = optimized(data if is_lazy(data) else da.from_array(data, ("auto", -1), False))
        self._blocks = blocks_of(array, "data", checksum=is_lazy(data))
        self._checksums: Checksums = {}

    def take(self, positions: HostArray) -> HostArray:
        tasks = []
        for span, block in self._blocks.items():
            first, last = np.searchsorted(positions, [span.start, span.stop])
            if first < last:
                tasks.append(dask.delayed(_take)(block, positions[first:last], self.metric.name))
        return np.concatenate([rows for (rows,) in self._run(tasks).arrays])

    def _find_nearest(self) -> Nearest:
        return Nearest(*map(np.concatenate, zip(*self._pass(_nearest).arrays, strict=True)))

    def _find_sums(self) -> ExactSums:
        sums = self._pass(_sums).sums
        assert sums is not None
        return sums

    def _pass(self, step: Callable[..., _Partial]) -> _Partial:
        task = dask.delayed(partial(step, self.metric.name, self._device))
        shared = dask.delayed(self._centres, traverse=False)  # not once in each task
        weights = self.weights if step is _sums else None
        return self._run(
            [
                task(block, None if weights is None else weights[span.start : span.stop], shared)
                for span, block in self._blocks.items()
            ]
        )

    def _run(self, tasks: list[Any]) -> _Partial:
        (merged,) = merged_as_a_tree(tasks, dask.delayed(_merge), 1)
        result: _Partial = compute(self._client, merged)
        self._checksums = agreed(self._checksums, result.checksums)
        self.log.add(result.log)
        return result


def _checked(block: Block, metric: str) -> HostArray:
    rows = to_host(block.rows)
    check_rows(rows, "data", METRICS[metric].measure, block.start)
    return rows


def _take(block: Block, positions: HostArray, metric: str) -> _Partial:
    rows = _checked(block, metric)[positions - block.start]
    return _Partial([(rows,)], None, SearchLog(), block.checksums)


def _dataset(
    metric: str, device: Wanted, block: Block, weights: HostArray | None, centres: HostArray
) -> Dataset:
    rows, device = _checked(block, metric), on_this_worker(device)
    data = dataset_on(device, rows, weights, METRICS[metric], len(rows) * len(centres))
    data.assign(centres)
    return data


def _nearest(
    metric: str, device: Wanted, block: Block, weights: None, centres: HostArray
) -> _Partial:
    data = _dataset(metric, device, block, weights, centres)
    return _Partial([data.nearest()], None, data.log, block.checksums)


def _sums(
    metric: str, device: Wanted, block: Block, weights: HostArray | None, centres: HostArray
) -> _Partial:
    data = _dataset(metric, device, block, weights, centres)
    return _Partial([], ExactSums.of(data.digits()), data.log, block.checksums)


def _merge(*parts: _Partial) -> _Partial:
    """The parts are left as they are, as Dask may run this again."""
    log, sums = SearchLog(), None
    for part in parts:
        log.add(part.log)
        if part.sums is not None:
            sums = part.sums if sums is None else sums + part.sums
    arrays = [each for part in parts for each in part.arrays]
    return _Partial(arrays, sums, log, agreed(*(part.checksums for part in parts)))
