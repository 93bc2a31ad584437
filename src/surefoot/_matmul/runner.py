"""Makes the tiles of a product on one device, checking each and repairing what is wrong."""

import sys
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from surefoot._devices.device import Device
from surefoot._errors import DeviceFaultError, NoFloat64Error
from surefoot._matmul.check import Check
from surefoot._matmul.floats import FORMATS, Rounding, summed_in
from surefoot._matmul.freivalds import project_in_threads, project_on_host
from surefoot._matmul.fused import fused_checks_of
from surefoot._matmul.operands import Operands, fetch
from surefoot._matmul.tiles import Tile, cut, values_needed
from surefoot._protocols.backend import Backend
from surefoot._protocols.matmul import (
    Multiplier,
    Product,
    ProductPrecision,
    TensorMultiplier,
    along_rows,
)
from surefoot._util.arrays import Array, on_host
from surefoot._util.failures import OutOfMemoryRetry, device_errors

REPAIRS = 3
"""How often one tile is made again before the device is given up."""
# Tiles that pass through the host are copied there, next to the result.
_MOST_HOST_BYTES = 1 << 30
# After running out of memory, no smaller tile than this is tried.
_LEAST_BYTES = 1 << 20
# Multiply-adds from which a thread saves more time than it takes to start.
_WORTH_A_THREAD = 1 << 30


class Options(NamedTuple):
    precision: ProductPrecision
    check: bool


@dataclass
class Stats:
    methods: Counter[str] = field(default_factory=Counter)
    """Multiply-adds by each method."""
    repairs: list[tuple[str, Tile]] = field(default_factory=list)
    """Each tile that was wrong, with the name of its device."""


class Runner:
    """One device's part in one product.

    The check reads the operands and the result where the caller has them. For host arrays it
    therefore covers the transfers too, and does not rely on the device.
    """

    def __init__(
        self,
        device: Device,
        operands: Operands,
        options: Options,
        stats: Stats,
        host_busy: bool = False,
    ) -> None:
        """With `host_busy` the CPU has a share too, and BLAS's threads must be left to it."""
        self._name, self._operands, self._stats = device.name, operands, stats
        self._multiplier = multiplier = device.host(multiplier_of)
        (self._precision, self._check), isolated = options, device.isolated
        summed = summed_in(operands.dtype)
        self._rounding = Rounding(FORMATS[summed], FORMATS[summed])
        self._itemsize = np.dtype(summed).itemsize
        self.limits = multiplier.limits(
            values_needed(operands.whole, operands.inner) * self._itemsize
        )
        if operands.dtype == "float64" and not self.limits.float64:
            raise NoFloat64Error(
                f"{device.name} has no float64; convert the operands to float32, or use "
                "device='auto' or a list with 'cpu' in it"
            )
        home = operands.home
        self._isolated = isolated
        resident = not isolated and not on_host(home) and str(home.device) == self.limits.tensors
        self._tensor = home if resident else None
        self._concurrent = self.limits.concurrent and not host_busy
        on_the_host = project_in_threads if self._concurrent else project_on_host
        self._project = cast(TensorMultiplier, multiplier).project if resident else on_the_host
        self._fused = fused_checks_of(device.backend) if resident else None
        self.made: Product | None = None
        """The whole product, if the device has made it already."""
        self._bytes = min(self.limits.tile_bytes, sys.maxsize if resident else _MOST_HOST_BYTES)

    def drain(self, pending: deque[Tile]) -> Iterator[tuple[Tile, Array]]:
        """Take regions until none is left, and yield tiles whose values have passed the check.

        A tile stays in `pending` until it has been made, so a failure leaves the rest there.
        """

        def halve() -> bool:
            needed = values_needed(tile, steps[0].stop) * self._itemsize
            self._bytes = needed // 2
            return needed > _LEAST_BYTES

        retry = OutOfMemoryRetry(halve)
        while pending:
            made = []  # the last tile's memory is needed for the next
            with retry, device_errors(self._name):
                most = self._bytes // self._itemsize
                (tile, *rest), steps = cut(pending.popleft(), self._operands.inner, most)
                pending.extendleft(reversed([tile, *rest]))
                made.append((tile, self._sum(tile, steps)))
            if made:
                yield made.pop()
                pending.popleft()

    def _sum(self, tile: Tile, steps: list[slice]) -> Array:
        total = self._piece(tile, steps[0])
        for step in steps[1:]:
            total += self._piece(tile, step)
        return total

    def _piece(self, tile: Tile, inner: slice) -> Array:
        operands = self._operands
        a, b = (fetch(x, operands.dtype, self._tensor) for x in operands.read(tile, inner))
        work = tile.size * a.shape[2]
        made, self.made = self.made, None
        check = None
        if made and tile == operands.whole and a.shape[2] == operands.inner:
            c, method = made
        elif self._check and on_host(a) and self._concurrent and work >= _WORTH_A_THREAD:
            with ThreadPoolExecutor(1) as pool:
                checking = pool.submit(Check, a, b, self._rounding, self._project)
                c, method = self._multiply(a, b)
                check = checking.result()
        else:
            c, method = self._multiply(a, b)
        if self._check and not (self._fused and self._fused.passes(a, b, c, self._rounding)):
            self._repair(a, b, c, check or Check(a, b, self._rounding, self._project), tile)
        self._stats.methods[method] += work
        return c

    def _multiply(self, a: Array, b: Array) -> Product:
        if self._isolated:
            a, b = (x if along_rows(x) else _Turned(x) for x in (a, b))
        return self._multiplier.multiply(a, b, self._precision)

    def _repair(self, a: Array, b: Array, c: Array, check: Check, tile: Tile) -> None:
        repairs = 0
        while (bad := check.tile_to_repair(c)) is not None:
            self._stats.repairs.append((self._name, bad.within(tile)))
            if repairs == REPAIRS:
                raise DeviceFaultError(
                    f"{self._name} made a wrong matrix product {REPAIRS + 1} times running, last "
                    f"in {bad.within(tile)}"
                )
            x, y = (each if len(each) == 1 else each[bad.matrices] for each in (a, b))
            x, y = x[:, bad.rows], y[:, :, bad.columns]
            c[tuple(bad)] = self._multiply(x, y).values
            check, repairs = Check(a, b, self._rounding, self._project), repairs + 1


class _Turned:
    """Reaches a worker as the same array, without the slow copy into C order on the way."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __reduce__(self) -> tuple[object, ...]:
        return np.swapaxes, (self._array.swapaxes(1, 2), 1, 2)


def multiplier_of(backend: Backend) -> Multiplier:
    return backend.multiplier()
