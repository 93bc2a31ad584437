"""Takes Dask collections without computing them."""

from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from surefoot._index.bits import BitWidth
from surefoot._util.arrays import to_host
from surefoot._util.validation import as_array, as_matrix
from surefoot.dask._workers import compute


def is_lazy(value: Any) -> bool:
    return bool(dask.is_dask_collection(value))


def as_lazy_or_host(value: Any, name: str, client: Any = None) -> Any:
    """A Dask array of known shape, or else a NumPy array. `client` computes unknown sizes."""
    if not is_lazy(value):
        return to_host(as_array(value, name))
    array = da.asarray(value.to_dask_array() if hasattr(value, "to_dask_array") else value)
    as_array(np.empty(0, array.dtype), name)
    return _with_sizes(array, client) if np.isnan(array.shape).any() else array


def _with_sizes(array: Any, client: Any) -> Any:
    """`compute_chunk_sizes` would use Dask's current scheduler, whichever client was given."""
    shapes = compute(client, [dask.delayed(np.shape)(chunk) for chunk in array.to_delayed().flat])
    grid = np.reshape(shapes, (*array.numblocks, array.ndim))
    chunks = tuple(
        tuple(np.moveaxis(grid[..., axis], axis, 0).reshape(count, -1)[:, 0].tolist())
        for axis, count in enumerate(array.numblocks)
    )
    return da.Array(array.dask, array.name, chunks, meta=array)


def as_rows(value: Any, name: str, client: Any = None) -> Any:
    array = as_lazy_or_host(value, name, client)
    as_matrix(shaped_like(array), name)
    return array


def packed(width: BitWidth, rows: Any, name: str) -> Any:
    """Binary rows as uint8. A Dask array is checked now, and packed chunk by chunk."""
    if not is_lazy(rows):
        return width.packed(rows, name)
    meta = width.packed(shaped_like(rows)[:0], name)
    rows = rows.rechunk({1: -1})
    chunks = rows.chunks[0], meta.shape[1:]
    return rows.map_blocks(partial(width.packed, name=name), chunks=chunks, meta=meta)


def shaped_like(array: Any) -> Any:
    """Something of the same shape and type that takes no memory, for the usual checks."""
    return np.broadcast_to(
        np.zeros((), array.dtype if array.dtype != object else float), array.shape
    )
