"""A program on a device, where its first results are checked."""

from collections.abc import Sequence

import numpy as np

from surefoot._devices.device import Device
from surefoot._errors import DeviceFaultError, NoFloat64Error
from surefoot._graph.check import find_mismatch
from surefoot._graph.resident import Outcome, ResidentStep
from surefoot._loop.program import Program
from surefoot._loop.stepper import Stepper
from surefoot._util.arrays import HostArray

# An optimiser's first step starts from zeros, which can hide a wrong kernel.
_CHECKED_STEPS = 3


class PlacedProgram(Stepper):
    """A program on a device. It sends a state only if the device does not hold it already."""

    def __init__(self, program: Program, device: Device) -> None:
        super().__init__(program.graph.changing)
        self.program, self.device = program, device
        self.unchecked = 0 if device.info.kind == "cpu" else _CHECKED_STEPS
        self._held: Sequence[HostArray] | None = None
        try:
            self._resident = device.host(ResidentStep, program.graph)
        except NoFloat64Error:
            raise NoFloat64Error(explain_float64(program, device.info.name)) from None

    def advance(
        self, state: Sequence[HostArray], steps: int, inputs: Sequence[HostArray]
    ) -> tuple[list[HostArray], list[HostArray]]:
        held, self._held = self._held, None
        outcome: Outcome | None = None
        if held is not None and all(a is b for a, b in zip(held, state, strict=True)):
            outcome = self._resident.advance(None, steps, inputs)
        outcome = outcome or self._resident.advance(state, steps, inputs)
        assert outcome is not None
        after = list(state)
        for i, array in zip(self.changing, outcome.changed, strict=True):
            after[i] = array
        if self.unchecked and steps == 1:
            self._check(state, [x[0] for x in inputs], after + [y[0] for y in outcome.outputs])
            self.unchecked -= 1
        self._held, self.method = after, outcome.method
        return after, outcome.outputs

    def _check(
        self, state: Sequence[HostArray], inputs: Sequence[HostArray], found: Sequence[HostArray]
    ) -> None:
        program, info = self.program, self.device.info
        if wrong := find_mismatch(program.graph, state, inputs, found):
            name = [*program.state_names, *program.output_names][wrong.array]
            where = f" at {list(wrong.element)}" if wrong.element else ""
            raise DeviceFaultError(
                f"{info.name} ({info.model}) computes the step wrongly: it gives {wrong.found} for "
                f"{name}{where}, where the CPU gives {wrong.expected}"
            )


def explain_float64(program: Program, device: str) -> str:
    graph = program.graph
    named = zip(program.state_names + program.input_names, graph.state + graph.inputs, strict=True)
    culprits = [name for name, place in named if graph.nodes[place].dtype == "float64"]
    culprits += [
        f"an array of shape {array.shape} that the step refers to"
        for array in graph.constants.values()
        if array.dtype == np.float64 and array.size > 1
    ]
    what = ", ".join(culprits) or "its results (from a cast, or NumPy's quotient of integers)"
    return (
        f"{device} has no float64, which the step uses for {what}. Cast with "
        f"{program.frontend.how_to_cast}, or run it with device='cpu'"
    )
