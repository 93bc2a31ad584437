"""What a loop needs of whatever takes its steps: a device, or the step's own framework."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

from surefoot._util.arrays import HostArray
from surefoot._util.timing import BatchSizer

Arrays: TypeAlias = Sequence[HostArray]


class Stepper(ABC):
    method = ""
    """How it runs the step, in words."""
    unchecked = 0
    """How many more steps must be taken one at a time, to be compared with the CPU's."""

    def __init__(self, changing: Sequence[int]) -> None:
        self.changing = changing
        """Which arrays of the state a step replaces."""
        self.sizer = BatchSizer()
        self.timed = False
        """Whether `sizer` has seen a batch of steps that was long enough to time."""
        self.batches = 0
        """Those that `sizer` has seen since the checks ended."""

    def serves(self, recording: Any) -> bool:
        """Whether it takes that recording's steps too, and is worth keeping for them."""
        return False

    @abstractmethod
    def advance(
        self, state: Arrays, steps: int, inputs: Arrays, outputs: Arrays
    ) -> list[HostArray]:
        """Fills `outputs`, and returns the next state. No array of a state is ever written to."""
