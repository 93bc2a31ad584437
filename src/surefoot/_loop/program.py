"""A traced step, and that step on a device, where its first results are checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from surefoot._arrays import HostArray
from surefoot._devices.device import Device
from surefoot._errors import BadTypeError, DeviceFaultError
from surefoot._graph.builder import Builder
from surefoot._graph.check import find_mismatch
from surefoot._graph.session import NoFloat64Error, Outcome, Session
from surefoot._ir import Graph
from surefoot._loop.frontend import Captured, Flat, Frontend
from surefoot._pace import Pace

# An optimiser's first step starts from zeros, which can hide a wrong kernel.
CHECKED_STEPS = 3


@dataclass(frozen=True)
class Program:
    """The graph's state is the caller's arrays, followed by the captured ones."""

    frontend: Frontend
    graph: Graph
    captured: Captured
    outline: tuple[Any, ...]
    state_names: list[str]
    input_names: list[str]
    output_names: list[str]
    output_structure: Any

    def suits(self, state: Flat, x: Flat) -> bool:
        return self.outline == (state.outline, x.outline) and not self.captured.is_stale()

    def output_nest(self, arrays: Sequence[HostArray]) -> Any:
        leaves = [self.frontend.from_host(array) for array in arrays]
        return self.frontend.unflatten(self.output_structure, leaves)


def trace(frontend: Frontend, step: Callable[[Any, Any], Any], state: Flat, x: Flat) -> Program:
    count = len(state.arrays)
    seen: dict[str, Any] = {}

    def on_leaves(*leaves: Any) -> list[Any]:
        result = step(
            frontend.unflatten(state.structure, leaves[:count]),
            frontend.unflatten(x.structure, leaves[count:]),
        )
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise BadTypeError("the step must return a pair: (state, output), or (state, None)")
        (after, structure), (outputs, seen["structure"]) = map(frontend.flatten, result)
        if structure != state.structure:
            raise BadTypeError(
                f"the step was given the state {state.structure}, but returns {structure}"
            )
        seen["names"] = [f"output{path}" for path, _ in outputs]
        return [leaf for _, leaf in (*after, *outputs)]

    builder = Builder()
    before = [builder.source("state", spec) for spec in state.specs]
    inputs = [builder.source("input", spec) for spec in x.specs]
    examples, tracked = state.examples + x.examples, state.tracked + x.tracked
    results, captured = frontend.trace(on_leaves, builder, before + inputs, examples, tracked)
    builder.refuse_unsupported()
    after = results[:count]
    for i, (old, new) in enumerate(zip(before, after, strict=True)):
        if state.numbers[i] and np.dtype(old.dtype).kind == np.dtype(new.dtype).kind:
            after[i] = new = new.cast(old.dtype)
        if old.node.spec != new.node.spec:
            raise BadTypeError(
                f"{state.names[i]} is {old.node.spec}, but the step returns {new.node.spec}; "
                "the state must keep its shapes and dtypes"
            )
    graph = builder.finish(
        [*before, *captured.before], inputs, [*after, *captured.after], results[count:]
    )
    names = [*state.names, *captured.names]
    outline = (state.outline, x.outline)
    return Program(
        frontend, graph, captured, outline, names, x.names, seen["names"], seen["structure"]
    )


class Placed:
    """A program on a device. It sends a state only if the device does not hold it already."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program, self.device = program, device
        self.pace = Pace()
        self.timed = False
        """Whether `pace` rests on a piece that was long enough to time."""
        self.method = ""
        self.unchecked = 0 if device.info.backend in ("cpu", "reference") else CHECKED_STEPS
        """How many more steps must be taken one at a time, to be compared with the CPU's."""
        self._changing = program.graph.changing
        self._held: Sequence[HostArray] | None = None
        try:
            self._session = device.host(Session, program.graph)
        except NoFloat64Error:
            raise NoFloat64Error(_about_float64(program, device.info.name)) from None

    def advance(
        self, state: Sequence[HostArray], steps: int, inputs: Sequence[HostArray]
    ) -> tuple[list[HostArray], list[HostArray]]:
        """The next state and the stacked outputs. No array of a state is ever written to."""
        held, self._held = self._held, None
        outcome: Outcome | None = None
        if held is not None and all(a is b for a, b in zip(held, state, strict=True)):
            outcome = self._session.advance(None, steps, inputs)
        outcome = outcome or self._session.advance(state, steps, inputs)
        assert outcome is not None
        after = list(state)
        for i, array in zip(self._changing, outcome.changed, strict=True):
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
            wide = info.backend == "wgpu" and any(n.dtype == "int64" for n in program.graph.nodes)
            raise DeviceFaultError(
                f"{info.name} ({info.model}) computes the step wrongly: it gives {wrong.found} for "
                f"{name}{where}, where the CPU gives {wrong.expected}"
                + ". If an int64 passes 2^31, that is the cause: wgpu holds them in 32 bits"
                * wide
            )


def _about_float64(program: Program, device: str) -> str:
    graph = program.graph
    named = zip(program.state_names + program.input_names, graph.state + graph.inputs, strict=True)
    culprits = [name for name, place in named if graph.nodes[place].dtype == "float64"]
    culprits += [
        f"an array of shape {array.shape} that the step refers to"
        for array in graph.constants.values()
        if array.dtype == np.float64 and array.size > 1
    ]
    what = (
        ", ".join(culprits) or "its results (a mean or a quotient of integers is float64 in NumPy)"
    )
    return (
        f"{device} has no float64, which the step uses for {what}. Cast with "
        f"{program.frontend.how_to_cast}, or run it with device='cpu'"
    )
