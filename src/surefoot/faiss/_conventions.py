"""FAISS's metrics, errors, argument types and padding."""

from typing import Any

import numpy as np

from surefoot._errors import BadTypeError, BadValueError
from surefoot._util.arrays import Array, HostArray, beside, to_host
from surefoot._util.validation import as_array, as_integer, as_matrix, check_values
from surefoot.formats._faiss import METRIC_NAMES

METRIC_INNER_PRODUCT = 0
METRIC_L2 = 1
METRIC_L1 = 2
METRIC_Linf = 3
METRIC_CODES = {name: code for code, name in METRIC_NAMES.items()}
_METRIC_JACCARD = 23


class FaissError(BadValueError, RuntimeError):
    """Raised where FAISS raises a RuntimeError, which programs catch."""


class ShapeError(BadValueError, AssertionError):
    """Raised where FAISS fails an assertion."""


def metric_name(metric: int) -> str:
    if metric not in METRIC_NAMES:
        raise FaissError(
            f"metric {metric!r} is not supported; choose METRIC_L2, METRIC_INNER_PRODUCT, "
            "METRIC_L1 or METRIC_Linf"
        )
    return METRIC_NAMES[metric]


def is_similarity_metric(metric_type: int) -> bool:
    """Whether larger values are nearer."""
    return metric_type in (METRIC_INNER_PRODUCT, _METRIC_JACCARD)


def as_vectors(value: Any, dims: int | None, name: str, copy: bool = False) -> HostArray:
    """Rounded to float32, as FAISS does, and finite."""
    matrix = to_host(as_matrix(value, name))
    if dims not in (None, matrix.shape[1]):
        raise ShapeError(f"{name} has {matrix.shape[1]} dimensions, but the index has {dims}")
    with np.errstate(all="ignore"):  # refused just below
        matrix = matrix.astype(np.float32, "C", copy=copy)
    check_values(matrix, name)
    return matrix


def as_keys(value: Any, name: str) -> HostArray:
    """A new vector of FAISS's ids, which may be negative and may repeat."""
    array = to_host(as_array(value, name))
    if array.ndim != 1:
        raise ShapeError(f"{name} must have one axis, not shape {array.shape}")
    with np.errstate(all="ignore"):
        keys = array.astype(np.int64)
    if array.dtype.kind == "f" and (keys != array).any():
        raise BadTypeError(f"{name} must be whole numbers, but holds {array[keys != array][0]}")
    return keys


def as_k(k: int) -> int:
    if (k := as_integer(k, "k")) < 1:
        raise ShapeError(f"k must be at least 1, not {k}")
    return k


def rounded(distances: HostArray) -> HostArray:
    with np.errstate(all="ignore"):
        return distances.astype(np.float32)


def padded(
    distances: HostArray, ids: HostArray, k: int, metric: int
) -> tuple[HostArray, HostArray]:
    """k columns of float32 and int64, with id -1 at the worst finite distance for padding."""
    worst = np.finfo(np.float32).min if metric == METRIC_INNER_PRODUCT else np.finfo(np.float32).max
    count, found = ids.shape
    all_distances, all_ids = np.full((count, k), worst), np.full((count, k), -1, np.int64)
    all_distances[:, :found] = np.where(ids < 0, worst, rounded(distances))
    all_ids[:, :found] = ids
    return all_distances, all_ids


def into(out: Array | None, values: HostArray, name: str) -> Array:
    """FAISS's methods may be handed the array for a result."""
    if out is None:
        return values
    if out.shape != values.shape:
        raise ShapeError(f"{name} must have shape {values.shape}, not {tuple(out.shape)}")
    out[...] = beside(values, out)
    return out
