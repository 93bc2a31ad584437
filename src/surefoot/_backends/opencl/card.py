"""One open device with its memory and its compiler, and the arrays that lie on it."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from surefoot._backends.opencl import sources
from surefoot._backends.opencl.memory import Memory, ScratchPool
from surefoot._backends.opencl.programs import Compiler
from surefoot._backends.opencl.runtime import Kernel, Runtime
from surefoot._backends.opencl.transfers import Transfers
from surefoot._util.arrays import HostArray

_T = TypeVar("_T")

SLACK_BYTES = 64
"""Kernels read eight values at a time, so a matrix is followed by room for so many."""
_GATHERED_BYTES = 16 << 20


class Card:
    def __init__(self, device: Any, name: str) -> None:
        self.runtime = runtime = Runtime(device, name)
        self.pool = ScratchPool(runtime)
        self.transfers = Transfers(runtime)
        self.compiler = Compiler(runtime)
        runtime.on_out_of_memory = self.pool.free_unused

    def allocate(self, size: int) -> Memory:
        """Memory that is kept, unlike scratch."""
        return Memory(self.runtime, size)

    def upload(self, array: HostArray) -> Memory:
        memory = self.allocate(array.nbytes)
        self.transfers.write(memory, array)
        return memory

    def download(
        self, memory: Memory, dtype: npt.DTypeLike, count: int, offset: int = 0
    ) -> HostArray:
        values = np.empty(count, dtype)
        self.transfers.read(memory, [values], offset)
        return values

    def release(self) -> None:
        if not self.runtime.inherited:
            self.transfers.release()
            self.pool.free_unused()


class Scratch:
    """One store's use of the pool, and its launches."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self.workspace = card.pool.workspace

    def confine(self, workspace: int) -> None:
        self.workspace = min(workspace, self._card.pool.workspace)

    def take(self, size: int) -> Memory:
        return self._card.pool.borrow(size, self.workspace)

    def holding(self, array: "HostArray | CardArray") -> Memory:
        if isinstance(array, CardArray):
            return array.memory
        memory = self.take(array.nbytes + SLACK_BYTES)
        self._card.transfers.write(memory, array)
        return memory

    def launch(
        self, kernel: Kernel, workgroups: int, cost: float, arguments: Sequence[Any]
    ) -> None:
        self._card.runtime.launch(kernel, workgroups, cost, arguments)

    def stage(self, name: str, key: Hashable, queue: Callable[[], _T]) -> _T:
        """Returns `queue()`, which only takes buffers and launches, the same for the same `key`."""
        return queue()


class CardArray:
    """A `DeviceArray` in C order. Indexing it downloads those rows."""

    def __init__(self, card: Card, memory: Memory, shape: tuple[int, ...], dtype: Any) -> None:
        self.card, self.memory, self.shape, self.dtype = card, memory, shape, np.dtype(dtype)

    @classmethod
    def empty(cls, card: Card, shape: tuple[int, ...], dtype: Any) -> "CardArray":
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return cls(card, card.allocate(size + SLACK_BYTES), shape, dtype)

    @property
    def row_bytes(self) -> int:
        return int(math.prod(self.shape[1:]) * self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return len(self) * self.row_bytes

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: slice | HostArray) -> HostArray:
        if not isinstance(rows, slice):
            return self._gather(rows)
        span = range(*rows.indices(len(self)))
        if span.step != 1:
            return self._gather(np.array(span))
        values = np.empty((len(span), *self.shape[1:]), self.dtype)
        self.card.transfers.read(self.memory, [values], span.start * self.row_bytes)
        return values

    def _gather(self, positions: HostArray) -> HostArray:
        if len(positions) and not 0 <= positions.min() <= positions.max() < len(self):
            raise IndexError(f"a position is outside the {len(self)} rows")
        values = np.empty((len(positions), *self.shape[1:]), self.dtype)
        self._read_rows(positions, self.row_bytes, values)
        return values

    def first_of_each(self, stride: int, count: int) -> HostArray:
        """Of a flat array: the first `count` of every `stride` values, joined."""
        values = np.empty((len(self) // stride, count), self.dtype)
        self._read_rows(np.arange(len(values)), stride * self.dtype.itemsize, values)
        return values.ravel()

    def _read_rows(self, positions: HostArray, stride: int, out: HostArray) -> None:
        card, size = self.card, math.prod(out.shape[1:]) * out.itemsize
        scratch, kernel = Scratch(card), card.compiler.build(sources.gathering())["gather_rows"]
        step = max(1, _GATHERED_BYTES // size)
        for start in range(0, len(positions), step):
            part = out[start : start + step]
            where = scratch.holding(positions[start : start + step].astype(np.int32))
            gathered = scratch.take(part.nbytes)
            arguments = (self.memory, stride, size, where, len(part), gathered)
            card.runtime.launch_threads(kernel, part.nbytes, 64, arguments)
            card.transfers.read(gathered, [part])
