"""A program on a device, where its first results are checked."""

import contextlib

import numpy as np

from surefoot._devices.device import Device
from surefoot._errors import DeviceFaultError, NoFloat64Error
from surefoot._graph.check import Check
from surefoot._graph.resident import Outcome, ResidentStep
from surefoot._loop.program import Program
from surefoot._loop.stepper import Arrays, Stepper
from surefoot._util.arrays import HostArray

# An optimiser's first step starts from zeros, which can hide a wrong kernel.
_CHECKED_STEPS = 3


class PlacedProgram(Stepper):
    """A program on a device. It sends a state only if the device does not hold it already."""

    def __init__(self, program: Program, device: Device) -> None:
        super().__init__(program.graph.changing)
        self.program, self.device = program, device
        self.unchecked = 0 if device.info.kind == "cpu" else _CHECKED_STEPS
        self._held: Arrays | None = None
        self._resident: ResidentStep | None = None

    def compile(self) -> ResidentStep:
        """The first step does this, if nothing has before."""
        try:
            self._resident = self._resident or self.device.host(ResidentStep, self.program.graph)
        except NoFloat64Error:
            raise NoFloat64Error(explain_float64(self.program, self.device.info.name)) from None
        return self._resident

    def advance(
        self, state: Arrays, steps: int, inputs: Arrays, outputs: Arrays
    ) -> list[HostArray]:
        check = None
        if self.unchecked and steps == 1:
            check = Check(self.program.graph, state, [x[0] for x in inputs])
        with check.ahead() if check and self._resident is None else contextlib.nullcontext():
            outcome = self._advance(state, steps, inputs)
        after = list(state)
        for i, array in zip(self.changing, outcome.changed, strict=True):
            after[i] = array
        if check:
            self._compare(check, after + [y[0] for y in outcome.outputs])
            self.unchecked -= 1
        self._held, self.method = after, outcome.method
        for stack, made in zip(outputs, outcome.outputs, strict=True):
            stack[...] = made
        return after

    def _advance(self, state: Arrays, steps: int, inputs: Arrays) -> Outcome:
        held, self._held, resident = self._held, None, self.compile()
        outcome: Outcome | None = None
        if held is not None and all(a is b for a, b in zip(held, state, strict=True)):
            outcome = resident.advance(None, steps, inputs)
        outcome = outcome or resident.advance(state, steps, inputs)
        assert outcome is not None
        return outcome

    def _compare(self, check: Check, found: Arrays) -> None:
        program, info = self.program, self.device.info
        if wrong := check.mismatch(found):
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
