"""Takes Dask collections without computing them."""

from typing import Any

import dask
import dask.array as da
import numpy as np

from surefoot._arrays import to_host
from surefoot._inputs import as_array, as_matrix


def is_lazy(value: Any) -> bool:
    return bool(dask.is_dask_collection(value))


def as_lazy_or_host(value: Any, name: str) -> Any:
    """A Dask array of known shape, or else a NumPy array."""
    if not is_lazy(value):
        return to_host(as_array(value, name))
    array = value.to_dask_array(lengths=True) if hasattr(value, "to_dask_array") else value
    array = da.asarray(array)
    if np.isnan(array.shape).any():
        array = array.copy().compute_chunk_sizes()
    as_array(np.empty(0, array.dtype), name)
    return array


def as_rows(value: Any, name: str) -> Any:
    array = as_lazy_or_host(value, name)
    as_matrix(shaped_like(array), name)
    return array


def shaped_like(array: Any) -> Any:
    """Something of the same shape and type that takes no memory, for the usual checks."""
    return np.broadcast_to(
        np.zeros((), array.dtype if array.dtype != object else float), array.shape
    )
