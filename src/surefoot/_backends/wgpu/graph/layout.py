"""Where each array of a plan lives. Every value is one 32-bit word.

Four buffers serve any step, so that no limit on bindings restricts fusion:
    fixed    constants, and the arrays of the state that no step changes
    memory   two copies of the changing state, which steps read and write in turn; then temporaries
    inputs   a record for each step
    outputs  the status words of step.wgsl; a copy of the final state, to come back in the same
             download; then a record for each step
Word 0 of the changing state counts the steps. It finds their records, and proves that all ran.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from surefoot._errors import BadValueError
from surefoot._protocols.ir import Spec
from surefoot._protocols.loop import Plan, Slot, Temporary
from surefoot._util.arrays import HostArray

STATUS_WORDS = 32
OVERFLOWED, RESUME_AT, STEPS_TAKEN = range(3)


class Address(NamedTuple):
    buffer: str
    base: str
    """The shader's variable that is added to the offset, if any."""
    offset: int


class Record:
    """Arrays laid end to end, after `start` words."""

    def __init__(self, specs: Iterable[Spec], start: int = 0) -> None:
        self.specs = list(specs)
        self.offsets: list[int] = []
        self.words = start
        for spec in self.specs:
            size = math.prod(spec.shape)
            if size >= 1024:  # so that a row does not straddle cache lines
                self.words += -self.words % 32
            self.offsets.append(self.words)
            self.words += size

    def pack(self, arrays: Sequence[HostArray], count: int = 1) -> HostArray:
        """`count` records, from arrays with that leading axis."""
        words = np.zeros((count, self.words), np.int32)
        for array, part in zip(arrays, self._parts(words), strict=True):
            if array.dtype == np.int64 and array.size and (array != array.astype(np.int32)).any():
                raise BadValueError(
                    "wgpu holds integers in 32 bits, and the loop has an int64 value beyond them"
                )
            part[...] = array.reshape(part.shape)
        return words

    def unpack(self, words: HostArray) -> list[HostArray]:
        """Arrays with a leading axis, from (count, self.words) words."""
        return [
            part.astype(dtype).reshape(len(words), *shape)
            for part, (shape, dtype) in zip(self._parts(words), self.specs, strict=True)
        ]

    def _parts(self, words: HostArray) -> Iterable[HostArray]:
        for offset, (shape, dtype) in zip(self.offsets, self.specs, strict=True):
            typed = words.view(dtype) if dtype in ("float32", "uint32") else words
            yield typed[:, offset : offset + math.prod(shape)]


class Layout:
    def __init__(self, plan: Plan, overlapping: Sequence[range] = ()) -> None:
        """The stages in each range may run at the same time, so their arrays share no memory."""
        self.steady = sorted(set(range(len(plan.state))) - set(plan.changing))
        self.constants = Record(Spec(array.shape, array.dtype.name) for array in plan.constants)
        self.steady_state = Record(plan.state[number] for number in self.steady)
        self.steady_start = _whole_lines(self.constants.words)
        self.state = Record((plan.state[number] for number in plan.changing), start=1)
        self.state_words = _whole_lines(self.state.words)
        self.inputs, self.outputs = Record(plan.inputs), Record(plan.outputs)
        self.first_output = STATUS_WORDS + self.state_words
        first = {number: stages.start for stages in overlapping for number in stages}
        offsets, words = _share_memory(
            [
                each._replace(written=first.get(each.written, each.written))
                for each in plan.temporaries
            ]
        )
        self.memory_words = 2 * self.state_words + words
        self.fixed_words = self.steady_start + self.steady_state.words

        self.addresses: dict[Slot, Address] = {}
        for number, offset in enumerate(self.constants.offsets):
            self.addresses[Slot("constant", number)] = Address("fixed", "", offset)
        for number, offset in zip(self.steady, self.steady_state.offsets, strict=True):
            self.addresses[Slot("state", number)] = Address("fixed", "", self.steady_start + offset)
        for number, offset in zip(plan.changing, self.state.offsets, strict=True):
            self.addresses[Slot("state", number)] = Address("memory", "now", offset)
            self.addresses[Slot("next", number)] = Address("memory", "then", offset)
        for number, offset in enumerate(self.inputs.offsets):
            self.addresses[Slot("input", number)] = Address("inputs", "input_record", offset)
        for number, offset in enumerate(self.outputs.offsets):
            self.addresses[Slot("output", number)] = Address("outputs", "output_record", offset)
        for number, offset in enumerate(offsets):
            start = 2 * self.state_words + offset
            self.addresses[Slot("temporary", number)] = Address("memory", "", start)


def _whole_lines(words: int) -> int:
    return words + -words % 32


def _share_memory(temporaries: Sequence[Temporary]) -> tuple[list[int], int]:
    """An offset for each, by first fit, and the words in all."""
    offsets, most = [0] * len(temporaries), 0
    live: list[tuple[int, int, int]] = []
    for number in sorted(range(len(temporaries)), key=lambda n: temporaries[n].written):
        size, written, last_read = temporaries[number]
        size = _whole_lines(size)
        live = sorted(block for block in live if block[2] >= written)
        start = 0
        for begin, end, _ in live:
            if begin - start >= size:
                break
            start = end
        live.append((start, start + size, last_read))
        offsets[number], most = start, max(most, start + size)
    return offsets, most
