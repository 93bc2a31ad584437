"""Exact searches over rows or queries that come block by block."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from surefoot._util.arrays import HostArray
from surefoot.faiss._conventions import METRIC_L2, ShapeError, as_vectors, is_similarity_metric
from surefoot.faiss._functions import knn
from surefoot.faiss._gpu import index_cpu_to_all_gpus
from surefoot.faiss._heap import ResultHeap
from surefoot.faiss._indexes import Index, IndexFlat

__all__ = [
    "apply_maxres",
    "exponential_query_iterator",
    "knn",
    "knn_ground_truth",
    "range_ground_truth",
    "range_search_gpu",
    "range_search_max_results",
    "threshold_radius",
    "threshold_radius_nres",
]

_Found: TypeAlias = tuple[HostArray, HostArray, HostArray]
"""Offsets or counts for each query, then the distances and the ids of all queries."""


def knn_ground_truth(
    xq: Any,
    db_iterator: Iterable[Any],
    k: int,
    metric_type: int = METRIC_L2,
    shard: bool = False,
    ngpu: int = -1,
) -> tuple[HostArray, HostArray]:
    """`knn` over the rows of all blocks. ngpu: -1 leaves the device to surefoot; 0 is the CPU."""
    queries = as_vectors(xq, None, "xq")
    heap = ResultHeap(len(queries), k, is_similarity_metric(metric_type))
    for first, index in _indexed(db_iterator, queries.shape[1], metric_type, ngpu):
        distances, ids = index.search(queries, k)
        heap.add_result(distances, np.where(ids < 0, ids, ids + first))
    return heap.D, heap.I


def range_ground_truth(
    xq: Any,
    db_iterator: Iterable[Any],
    threshold: float,
    metric_type: int = METRIC_L2,
    shard: bool = False,
    ngpu: int = -1,
) -> _Found:
    """`range_search` over the rows of all blocks. `ngpu` is as above."""
    queries = as_vectors(xq, None, "xq")
    parts = [_nothing()]
    for first, index in _indexed(db_iterator, queries.shape[1], metric_type, ngpu):
        lims, distances, ids = index.range_search(queries, threshold)
        parts.append((np.arange(len(queries)).repeat(_counts(lims)), distances, ids + first))
    owners, distances, ids = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(owners, kind="stable")
    return _lims(np.bincount(owners, minlength=len(queries))), distances[order], ids[order]


def range_search_gpu(
    xq: Any, r2: float, index_gpu: Index, index_cpu: Any, gpu_k: int = 1024
) -> _Found:
    """`index_gpu.range_search`, which any device can do here, so the last two are not needed."""
    lims, distances, ids = index_gpu.range_search(as_vectors(xq, index_gpu.d, "xq"), r2)
    return lims.astype(np.int64), distances, ids


def range_search_max_results(
    index: Index,
    query_iterator: Iterable[Any],
    radius: float,
    max_results: int | None = None,
    min_results: int | None = None,
    shard: bool = False,
    ngpu: int = 0,
    clip_to_min: bool = False,
) -> tuple[float, HostArray, HostArray, HostArray]:
    """(radius, lims, D, I). Past `max_results`, the radius tightens to leave `min_results`."""
    if min_results is None:
        if max_results is None:
            raise ShapeError("give max_results or min_results")
        min_results = int(0.8 * max_results)
    most = int(1.5 * min_results) if max_results is None else max_results
    searched = index_cpu_to_all_gpus(index, ngpu=ngpu) if ngpu > 0 else index
    keep_max, batches, total = is_similarity_metric(index.metric_type), [_nothing()], 0
    for queries in query_iterator:
        lims, distances, ids = searched.range_search(as_vectors(queries, index.d, "xq"), radius)
        batches.append((_counts(lims), distances, ids))
        if (total := total + len(ids)) > most:
            radius, total = apply_maxres(batches, min_results, keep_max)
    if clip_to_min and total > min_results:
        radius, total = apply_maxres(batches, min_results, keep_max)
    counts, distances, ids = map(np.concatenate, zip(*batches, strict=True))
    return radius, _lims(counts), distances, ids


def apply_maxres(
    res_batches: list[_Found], target_nres: int, keep_max: bool = False
) -> tuple[float, int]:
    """Cut the batches, in place, to at most so many results. Returns the radius and the number."""
    distances = np.concatenate([batch[1] for batch in res_batches])
    if not 0 <= target_nres < len(distances):
        raise ShapeError(f"{len(distances)} results cannot be cut to {target_nres}")
    first_out = -1 - target_nres if keep_max else target_nres
    radius = np.partition(distances, first_out)[first_out].item()
    res_batches[:] = [threshold_radius_nres(*batch, radius, keep_max) for batch in res_batches]
    return radius, sum(len(batch[1]) for batch in res_batches)


def threshold_radius(
    lims: HostArray, dis: HostArray, ids: HostArray, thresh: float, keep_max: bool = False
) -> _Found:
    """Those results of a `range_search` that are strictly nearer than `thresh`."""
    kept = np.flatnonzero(dis > thresh if keep_max else dis < thresh)
    return np.searchsorted(kept, lims.astype(np.int64)).astype(lims.dtype), dis[kept], ids[kept]


def threshold_radius_nres(
    nres: HostArray, dis: HostArray, ids: HostArray, thresh: float, keep_max: bool = False
) -> _Found:
    """The same, with a count for each query in place of the offsets."""
    lims, distances, ids = threshold_radius(_lims(nres), dis, ids, thresh, keep_max)
    return np.diff(lims).astype(nres.dtype), distances, ids


def exponential_query_iterator(xq: Any, start_bs: int = 32, max_bs: int = 20000) -> Iterator[Any]:
    """Consecutive blocks of queries, whose size doubles until it is at least `max_bs`."""
    start, size = 0, start_bs
    while start < len(xq):
        yield xq[start : start + size]
        start, size = start + size, size * 2 if size < max_bs else size


def _indexed(blocks: Iterable[Any], d: int, metric: int, ngpu: int) -> Iterator[tuple[int, Index]]:
    """The number of each block's first row, and an index of the block."""
    index: Index = IndexFlat(d, metric, device="cpu" if ngpu == 0 else "auto")
    if ngpu > 0:
        index = index_cpu_to_all_gpus(index, ngpu=ngpu)
    first = 0
    for block in blocks:
        index.add(block)
        yield first, index
        first += index.ntotal
        index.reset()


def _nothing() -> _Found:
    return np.empty(0, np.int64), np.empty(0, np.float32), np.empty(0, np.int64)


def _counts(lims: HostArray) -> HostArray:
    return np.diff(lims).astype(np.int64)


def _lims(counts: HostArray) -> HostArray:
    return np.append(0, np.cumsum(counts, dtype=np.int64)).astype(np.uint64)
