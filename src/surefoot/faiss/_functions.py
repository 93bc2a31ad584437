"""FAISS's free functions."""

import copy
from itertools import product
from typing import Any, TypeVar

import numpy as np

from surefoot._devices.host_formula import pair_keys
from surefoot._errors import BadTypeError
from surefoot._index.index import knn as exact_knn
from surefoot._protocols.metrics import METRICS
from surefoot._util import settings
from surefoot._util.arrays import Array, HostArray
from surefoot.faiss import _routing
from surefoot.faiss._conventions import METRIC_L2, as_k, as_vectors, metric_name, padded, rounded
from surefoot.faiss._indexes import Index, IndexFlat, IndexIDMap, IndexIDMap2
from surefoot.faiss._missing import not_supported
from surefoot.faiss._tensors import like

_T = TypeVar("_T")

_ID_MAPS = {"IDMap": IndexIDMap, "IDMap2": IndexIDMap2}
_VALUES_PER_BLOCK, _PAIRS_PER_BLOCK = 1 << 16, 1 << 20


def knn(
    xq: Any,
    xb: Any,
    k: int,
    metric: int = METRIC_L2,
    metric_arg: float = 0.0,
    *,
    device: str = "auto",
) -> tuple[Array, Array]:
    """The k nearest rows of `xb` to each row of `xq`, as from a flat index."""
    distances, ids = nearest(xq, xb, k, metric, _routing.chosen_device(device), None)
    return like(xq, distances), like(xq, ids)


def nearest(
    xq: Any, xb: Any, k: int, metric: int, device: str, memory_limit: int | None
) -> tuple[HostArray, HostArray]:
    name, k, rows = metric_name(metric), as_k(k), as_vectors(xb, None, "xb")
    queries = as_vectors(xq, rows.shape[1], "xq")
    if not len(rows):
        nothing = np.empty((len(queries), 0), np.int64)
        return padded(nothing, nothing, k, metric)
    result = exact_knn(rows, queries, min(k, len(rows)), name, device, memory_limit)
    _routing.count_served(result.report.device)
    return padded(result.distances, result.ids, k, metric)


def pairwise_distances(
    xq: Any, xb: Any, metric: int = METRIC_L2, metric_arg: float = 0.0
) -> HostArray:
    """The distance from each row of `xq` to each of `xb`, as a search gives it. On the CPU."""
    formula, rows = METRICS[metric_name(metric)], as_vectors(xb, None, "xb")
    queries = as_vectors(xq, rows.shape[1], "xq")
    distances = np.empty((len(queries), len(rows)), np.float32)
    row_step = max(1, _VALUES_PER_BLOCK // rows.shape[1])
    query_step = _PAIRS_PER_BLOCK // row_step
    for i, j in product(range(0, len(queries), query_step), range(0, len(rows), row_step)):
        block = distances[i : i + query_step, j : j + row_step]
        listed = np.tile(np.arange(block.shape[1], dtype=np.int64), (len(block), 1))
        offsets = np.arange(0, block.size + 1, block.shape[1], dtype=np.int64)
        sides = rows[j : j + row_step], queries[i : i + query_step]
        keys, _ = pair_keys(*sides, formula.measure, offsets, listed)
        block[...] = rounded(formula.distances(keys))
    return distances


def normalize_L2(x: HostArray) -> None:
    """Scale each row of a float32 matrix to length 1, in place. Zero rows stay zero."""
    if not (isinstance(x, np.ndarray) and x.dtype == np.float32 and x.ndim == 2):
        raise BadTypeError("normalize_L2 works in place, so it needs a NumPy matrix of float32")
    step = max(1, _VALUES_PER_BLOCK // max(1, x.shape[1]))
    for start in range(0, len(x), step):
        block = x[start : start + step].astype(np.float64)
        lengths = np.sqrt(np.einsum("ij,ij->i", block, block))[:, None]
        x[start : start + step] = block / np.where(lengths > 0, lengths, 1)


def index_factory(
    d: int, description: str, metric: int = METRIC_L2, *, device: str = "auto"
) -> Index:
    """Build "Flat", alone or with "IDMap" or "IDMap2" before or after a comma."""
    flat = IndexFlat(d, metric, device=device)
    match description.split(","):
        case ["Flat"]:
            return flat
        case [name, "Flat"] | ["Flat", name] if name in _ID_MAPS:
            return _ID_MAPS[name](flat)
    raise not_supported(f"the index {description!r}")


def clone_index(index: _T) -> _T:
    """An independent copy."""
    return copy.copy(index)


def downcast_index(index: _T) -> _T:
    """Indexes here always have their own type."""
    return index


def omp_set_num_threads(num_threads: int) -> None:
    """`surefoot.configure(threads=num_threads)`."""
    settings.configure(threads=num_threads)


def omp_get_max_threads() -> int:
    return settings.threads()
