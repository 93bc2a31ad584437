"""The kernels of the float32 and float64 matrix products."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt
import pyopencl as cl

from surefoot._backends.gpu_common.product import SIDE, GpuMultiplier, Matrices, Shape
from surefoot._backends.gpu_common.protocol import GpuLimits
from surefoot._backends.opencl import sources
from surefoot._backends.opencl.card import Card, Scratch
from surefoot._backends.opencl.memory import Memory
from surefoot._protocols.matmul import Product, ProductLimits, ProductPrecision
from surefoot._util.arrays import Array, HostArray

_Command = Callable[[], Any]
_MOST_MATRICES = 1 << 16


class _Queue:
    """A card as a `ProductRuntime`."""

    def __init__(self, card: Card) -> None:
        device, largest = card.runtime.device, card.runtime.largest_buffer
        workgroup = (device.local_mem_size, device.max_work_group_size)
        self.limits = GpuLimits(largest, largest, *workgroup, _MOST_MATRICES)
        self._card, self._scratch = card, Scratch(card)

    def buffer(self, size: int) -> Memory:
        return self._scratch.take(size)

    def upload(self, array: HostArray) -> Memory:
        return self._scratch.holding(array)

    def download(self, buffer: Memory, dtype: npt.DTypeLike, count: int) -> HostArray:
        return self._card.download(buffer, dtype, count)

    def submit(self, commands: Iterable[_Command]) -> None:
        with self._card.runtime:
            for command in commands:
                command()

    def wait(self) -> None:
        self._card.runtime.wait()


class _TypedMultiplier(GpuMultiplier):
    def __init__(self, card: Card, dtype: str) -> None:
        on_host = bool(card.runtime.device.type & cl.device_type.CPU)
        super().__init__(_Queue(card), not on_host, dtype)
        self._card = card

    def _poison(self, target: Memory) -> _Command:
        # A word of all ones is a NaN, and so are two of them.
        arguments: Any = (self._card.runtime.queue, target.buffer, np.int32(-1), 0, target.size)
        return functools.partial(cl.enqueue_fill_buffer, *arguments)

    def _product(self, a: Matrices, b: Matrices, c: Matrices, shape: Shape) -> _Command:
        count, rows, inner, columns = shape
        program = sources.multiplying(
            self._dtype == np.float64, a.column <= a.row, b.row < b.column
        )
        kernel = self._card.compiler.build(program)["multiply"]
        operands = [part for x in (a, b, c) for part in (x.buffer, x[1:])]
        workgroups = count * -(-rows // SIDE) * -(-columns // SIDE)
        # The caller has already cut the product into parts that are short enough.
        arguments = (kernel, workgroups, 1, (*operands, rows, inner, columns))
        return functools.partial(self._card.runtime.launch, *arguments)


class OpenCLMultiplier(_TypedMultiplier):
    """float32, and float64 where the device has it."""

    def __init__(self, card: Card) -> None:
        super().__init__(card, "float32")
        self._wide = _TypedMultiplier(card, "float64")

    def limits(self, wanted_bytes: int) -> ProductLimits:
        # Two operands and a result share the workspace.
        limits = super().limits(min(wanted_bytes, self._card.pool.workspace // 4))
        return replace(limits, float64=self._card.runtime.float64)

    def multiply(self, a: Array, b: Array, precision: ProductPrecision) -> Product:
        multiply = self._wide.multiply if a.dtype == np.float64 else super().multiply
        return multiply(a, b, precision)
