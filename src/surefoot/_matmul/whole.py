"""Short ways to a product of two matrices that is made in one piece, in this process.

For a small one, planning tiles and shares takes many times as long as the product. Whatever is
out of the ordinary, such as a flagged row, is left to a `Job`.
"""

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from surefoot._devices import registry
from surefoot._devices.device import Device
from surefoot._devices.device_set import Attempt, DeviceSet
from surefoot._devices.selection import Wanted, select
from surefoot._matmul.floats import FORMATS, Rounding
from surefoot._matmul.freivalds import SMALL_SIDE, small_product_passes
from surefoot._matmul.fused import fused_checks_of
from surefoot._protocols.matmul import LONGEST_SIDE, Product, ProductPrecision
from surefoot._util.arrays import Array, HostArray, dtype_name, is_tensor
from surefoot._util.failures import device_errors
from surefoot._util.settings import setting

_BLAS_TYPES = np.dtype(np.float32), np.dtype(np.float64)
_FLOAT32 = Rounding(FORMATS["float32"], FORMATS["float32"])
# OpenBLAS makes a product of so many multiply-adds on one thread, whatever it may use.
_ONE_THREAD = 1 << 18

_selected: dict[Hashable, DeviceSet] = {}
"""Those whose last product went well, as `select` takes longer than a small product."""


class FirstTry(NamedTuple):
    device: Device
    product: Product
    passed: bool


def suits_numpy(a: Any, b: Any, device: Any) -> bool:
    """Whether they are small matrices that BLAS can read, and that would go to this CPU anyway."""
    if not (type(a) is type(b) is np.ndarray and a.ndim == b.ndim == 2):
        return False
    (rows, inner), (depth, columns) = a.shape, b.shape
    work = rows * inner * columns
    return (
        inner == depth
        and work > 0
        and max(rows, inner, columns) <= SMALL_SIDE
        and a.dtype is b.dtype
        and a.dtype in _BLAS_TYPES
        and a.flags.forc
        and b.flags.forc
        and isinstance(device, str)
        and (device == "cpu" or (device == "auto" and setting("device") is None))
        and not setting("isolate")
        and (work <= _ONE_THREAD or not setting("threads"))
    )


def by_numpy(a: HostArray, b: HostArray, check: bool) -> HostArray | FirstTry:
    """The product, unless it is flagged."""
    c = np.empty((len(a), b.shape[1]), a.dtype)
    c.fill(np.nan)
    with np.errstate(all="ignore"):
        np.matmul(a, b, c)
        if not check or small_product_passes(a, b, c):
            return c
    return FirstTry(registry.open_cpu(), Product(c[None], dtype_name(c)), False)


def suits_a_card(a: Array, b: Array) -> bool:
    """Whether they are float32 matrices in one GPU's memory."""
    if not (is_tensor(a) and is_tensor(b) and a.ndim == b.ndim == 2 and a.device == b.device):
        return False
    sides = a.shape + b.shape
    in_range = sides[1] == sides[2] and min(sides) > 0 and max(sides) <= LONGEST_SIDE
    return bool(in_range and dtype_name(a) == dtype_name(b) == "float32")


def on_their_card(
    a: Array, b: Array, wanted: Wanted, precision: ProductPrecision, check: bool
) -> tuple[DeviceSet, FirstTry | None]:
    """There is no first try if another device is wanted, or theirs fails or is short of memory."""
    key = isinstance(wanted, str) and (wanted, a.device, setting("device"), setting("isolate"))
    devices = _selected.pop(key, None) or select(wanted, a, work=0)
    if devices.shared or devices.available()[0].isolated:
        return devices, None
    with Attempt(devices) as device, contextlib.suppress(MemoryError), device_errors(device.name):
        multiplier = device.backend.multiplier()
        needed = max(a.nbytes, b.nbytes, a.shape[0] * b.shape[1] * a.itemsize)
        limits = multiplier.limits(needed)
        if needed <= limits.tile_bytes and limits.tensors == str(a.device):
            product = multiplier.multiply(a[None], b[None], precision)
            checks = fused_checks_of(device.backend)
            passed = not check or checks.passes(a, b, product.values, _FLOAT32)
            if key and passed:
                _selected[key] = devices
            return devices, FirstTry(device, product, passed)
    return devices, None
