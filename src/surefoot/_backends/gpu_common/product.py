"""Matrix products, cut into submissions that are too short for a driver's watchdog."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from surefoot._backends.gpu_common.protocol import Buffer, GpuLimits
from surefoot._protocols.matmul import Product, ProductLimits, ProductPrecision, along_rows
from surefoot._util.arrays import Array, HostArray

Shape: TypeAlias = tuple[int, int, int, int]
"""(count, rows, inner, columns)."""

SIDE = 128
"""A workgroup makes this many rows and columns."""
# A card's free memory is not known. If this is too much, the caller asks for less.
_TILE_BYTES = 512 << 20
_SUBMISSION_SECONDS = 0.06
# Multiply-adds in the first submission: about 50 ms of a slow integrated GPU.
_FIRST_WORK = 1 << 31
_FLOAT64_SLOWDOWN = 16


class ProductRuntime(Protocol):
    """The part of `protocol.Runtime` that products use. New buffers may hold anything."""

    limits: GpuLimits

    def buffer(self, size: int) -> Buffer: ...

    def upload(self, array: HostArray) -> Buffer: ...

    def download(self, buffer: Buffer, dtype: npt.DTypeLike, count: int) -> HostArray: ...

    def submit(self, commands: Iterable[Any]) -> None: ...

    def wait(self) -> None: ...


class Matrices(NamedTuple):
    """A stack of matrices in a buffer. The offset and the strides count values."""

    buffer: Buffer
    offset: int
    matrix: int
    """0 shares one matrix among the whole stack."""
    row: int
    column: int

    def at(self, matrix: int, row: int, column: int) -> "Matrices":
        """The part that starts there."""
        skipped = matrix * self.matrix + row * self.row + column * self.column
        return self._replace(offset=self.offset + skipped)


class GpuMultiplier(ABC):
    """It multiplies in one `dtype`."""

    def __init__(self, runtime: ProductRuntime, concurrent: bool, dtype: str = "float32") -> None:
        self._runtime, self._concurrent, self._dtype = runtime, concurrent, np.dtype(dtype)
        self._work = _FIRST_WORK // (_FLOAT64_SLOWDOWN if dtype == "float64" else 1)

    @abstractmethod
    def _poison(self, target: Buffer) -> object:
        """A command that fills the buffer with NaN."""

    @abstractmethod
    def _product(self, a: Matrices, b: Matrices, c: Matrices, shape: Shape) -> object:
        """A command for c = a b."""

    def limits(self, wanted_bytes: int) -> ProductLimits:
        tile_bytes = min(wanted_bytes, _TILE_BYTES, self._runtime.limits.binding_bytes)
        return ProductLimits(False, tile_bytes, concurrent=self._concurrent)

    def multiply(self, a: Array, b: Array, precision: ProductPrecision) -> Product:
        shape = max(len(a), len(b)), a.shape[1], a.shape[2], b.shape[2]
        count, rows, _, columns = shape
        c = self._runtime.buffer(self._dtype.itemsize * count * rows * columns)
        self.multiply_into(c, self.place(a), self.place(b), shape)
        values = self._runtime.download(c, self._dtype, count * rows * columns)
        return Product(values.reshape(count, rows, columns), self._dtype.name)

    def place(self, x: HostArray) -> Matrices:
        """Uploads in the order of the host's memory: the kernel reads any strides."""
        count, rows, columns = x.shape
        order, strides = (x, (columns, 1)) if along_rows(x) else (x.swapaxes(1, 2), (1, rows))
        buffer = self._runtime.upload(np.ascontiguousarray(order, self._dtype))
        return Matrices(buffer, 0, rows * columns * (count > 1), *strides)

    def multiply_into(self, target: Buffer, a: Matrices, b: Matrices, shape: Shape) -> None:
        """Poison the target and write the product, in submissions too short for a watchdog."""
        count, rows, inner, columns = shape
        runtime, c = self._runtime, Matrices(target, 0, rows * columns, columns, 1)
        runtime.submit([self._poison(target)])
        runtime.wait()  # or the uploads would count as part of the first submission's time
        down, across = -(-rows // SIDE), -(-columns // SIDE)
        done, group_work = 0, SIDE * SIDE * max(inner, SIDE)
        while done < count * down * across:
            # Whole matrices if they fit in a submission, or else whole bands, or part of one.
            matrix, band, group = done // (down * across), done // across % down, done % across
            groups = max(1, self._work // group_work)
            width = min(groups, across - group)
            height = min(groups // across, down - band) if width == across else 1
            whole = (height, width) == (down, across)
            depth = (
                min(groups // (down * across), count - matrix, runtime.limits.grid) if whole else 1
            )
            top, left = band * SIDE, group * SIDE
            corners = a.at(matrix, top, 0), b.at(matrix, 0, left), c.at(matrix, top, left)
            part = depth, min(height * SIDE, rows - top), inner, min(width * SIDE, columns - left)
            self._run(self._product(*corners, part), depth * height * width * group_work)
            done += depth * height * width

    def _run(self, part: object, work: int) -> None:
        """Also learns how much work fits in a submission."""
        start = time.perf_counter()
        self._runtime.submit([part])
        self._runtime.wait()
        fits = int(work * _SUBMISSION_SECONDS / max(time.perf_counter() - start, 1e-6))
        # A small submission is mostly delay, and says nothing against a large one.
        if fits < work or fits > self._work:
            self._work = min(fits, 8 * work)
