"""Runs a plan without state on arrays that stay on the device."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from surefoot._backends.wgpu.graph.layout import STATUS_WORDS, Record
from surefoot._backends.wgpu.graph.runner import WgslCompiler, WgslRunner
from surefoot._backends.wgpu.runtime import Command, Copy, Span
from surefoot._errors import DeviceFaultError
from surefoot._protocols.ir import Spec
from surefoot._protocols.loop import Plan
from surefoot._util.arrays import HostArray


class Stored(NamedTuple):
    """An array in device memory, a word to each value."""

    span: Span
    spec: Spec


class WgslFunctions(WgslCompiler):
    """A `FunctionCompiler`."""

    def function(self, plan: Plan) -> "WgslFunction":
        return WgslFunction(self._runtime, plan, self._tuning)

    def upload(self, arrays: Sequence[HostArray]) -> list[Stored]:
        record = Record(Spec(array.shape, array.dtype.name) for array in arrays)
        buffer = self._runtime.upload(record.pack(arrays))
        return _parts(Span(buffer, 0, 4 * record.words), record)

    def download(self, arrays: Sequence[Stored]) -> list[HostArray]:
        """In one transfer."""
        runtime, record = self._runtime, Record(array.spec for array in arrays)
        packed = runtime.buffer(4 * record.words)
        runtime.submit(_copies(arrays, _parts(Span(packed, 0, 4 * record.words), record)))
        words = runtime.download(packed, np.int32, record.words)
        return [array[0, ...] for array in record.unpack(words[None])]


class WgslFunction(WgslRunner):
    def start(self, inputs: Sequence[Stored]) -> list[Stored]:
        runtime, layout = self._runtime, self._layout
        self._reserve(1)
        memory, given, made = (self._buffers[name] for name in ("memory", "inputs", "outputs"))
        self._side, self._started = 0, time.perf_counter()
        runtime.write(memory, np.zeros(2 * layout.state_words, np.int32))
        runtime.write(made, np.zeros(STATUS_WORDS, np.int32))
        before = _copies(inputs, _parts(Span(given, 0, given.size), layout.inputs))
        with self._may_compile():
            for commands, _ in self.submissions(1):
                runtime.submit([*before, *commands])
                before = []
        return _parts(Span(made, 4 * layout.first_output, made.size), layout.outputs)

    def finish(self) -> None:
        runtime, count = self._runtime, 4 * self._layout.state_words * self._side
        with self._may_compile():
            (taken,) = runtime.download(self._buffers["memory"], np.int32, 1, count)
        self._compiles_lazily = False
        if taken != 1:
            raise DeviceFaultError(f"{runtime.adapter.model} did not finish the step it was given")
        if self._may_overflow:
            self._status()
        self._batch_sizer.observe(1, time.perf_counter() - self._started)


def _parts(span: Span, record: Record) -> list[Stored]:
    return [
        Stored(Span(span.buffer, span.offset + 4 * offset, 4 * math.prod(spec.shape)), spec)
        for offset, spec in zip(record.offsets, record.specs, strict=True)
    ]


def _copies(sources: Sequence[Stored], targets: Sequence[Stored]) -> list[Command]:
    return [
        Copy(source.span, target.span.buffer, target.span.offset)
        for source, target in zip(sources, targets, strict=True)
        if source.span.size
    ]
