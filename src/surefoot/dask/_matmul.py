"""A product of Dask arrays, with each product of two blocks checked on the worker that makes it."""

from typing import Any

import dask.array as da
import numpy as np

from surefoot import _matmul
from surefoot._arrays import HostArray, to_host
from surefoot._devices.selection import Wanted
from surefoot._product.floats import summed_in
from surefoot._product.operands import Operands
from surefoot._product_protocol import ProductPrecision
from surefoot.dask._arrays import as_lazy_or_host, shaped_like


def matmul(
    a: Any,
    b: Any,
    device: Wanted = "auto",
    precision: ProductPrecision = "auto",
    check: bool = True,
) -> Any:
    """`surefoot.matmul` over Dask arrays, as a lazy Dask array.

    Products along the inner dimension are added as a tree, on the host and without a check.

    device: as each task is to understand it.
    """
    a, b = as_lazy_or_host(a, "a"), as_lazy_or_host(b, "b")
    dtype = Operands.of(shaped_like(a), shaped_like(b)).dtype
    # An empty product, so that a bad option is an error now and not on a worker.
    _matmul.matmul(np.empty((0, 0)), np.empty((0, 0)), "cpu", precision, check)
    summed = summed_in(dtype)

    x, y = da.asarray(a[None] if a.ndim == 1 else a), da.asarray(b[:, None] if b.ndim == 1 else b)
    batch = tuple(f"batch {axis}" for axis in range(max(x.ndim, y.ndim) - 2))
    terms = da.blockwise(
        _multiply,
        (*batch, "row", "inner", "column"),
        *(x, (*batch[len(batch) + 2 - x.ndim :], "row", "inner")),
        *(y, (*batch[len(batch) + 2 - y.ndim :], "inner", "column")),
        adjust_chunks={"inner": 1},
        meta=np.empty((0,) * (len(batch) + 3), summed),
        settings=(device, precision, check),
        summed=summed,
    )
    product = terms[..., 0, :] if terms.shape[-2] == 1 else terms.sum(axis=-2)
    rows, columns = (0 if operand.ndim == 1 else slice(None) for operand in (a, b))
    return product.astype(dtype)[..., rows, columns]


def _multiply(x: Any, y: Any, settings: tuple[Any, ...], summed: str) -> HostArray:
    """float16 is widened first, so that the whole sum is rounded to it only once."""
    x, y = (np.asarray(block, summed) for block in (x, y))
    return to_host(_matmul.matmul(x, y, *settings))[..., None, :]
