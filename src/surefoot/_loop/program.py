"""Traces a step, makes sure that one trace can stand for every call, and notices when it cannot."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from surefoot._errors import BadTypeError
from surefoot._graph.builder import UnsupportedError
from surefoot._loop.frontend import Captured, Flat, FlatStep, Frontend, Recording, refuse_dtypes
from surefoot._loop.reachable import Change, Snapshot, global_generators
from surefoot._protocols.ir import Graph
from surefoot._util.failures import warn

_NAMES_LISTED = 3
_REMEDY = (
    "Pass random numbers, batches and schedules as inputs, return what is to be logged as an "
    "output, and keep whatever else changes in the state"
)


class Trace:
    """A recording that is valid for every step, until the Python state that it read changes."""

    def __init__(
        self, frontend: Frontend, function: Callable[[Any, Any], Any], state: Flat, x: Flat
    ) -> None:
        self.step = FlatStep(frontend, function, state, x)
        self.signature = state.signature, x.signature
        held = frontend.held_by(state.structure) + frontend.held_by(x.structure)
        roots = [("step", function), *((type(each).__name__, each) for each in held)]
        self.recording, rewritten = _repeatable(self.step, roots)
        self.snapshot = Snapshot([*roots, *self.recording.used], {c.place for c in rewritten})
        if rewritten:
            warn(
                f"the step stores an array in {_listed(rewritten)}, which is not kept up to date, "
                "as the step is traced. To read that array, return it"
            )
        self.outputs = self.recording.results[len(state.arrays) :]
        streamed = sum(math.prod(spec.shape) for spec in (*x.specs, *self.outputs))
        self.words = streamed + 2 * self.recording.captured.draws
        """The elements that go to a device, and come from it, for each step."""

    def is_stale(self, quickly: bool = False) -> bool:
        """`quickly` is for the middle of a run. It leaves out the values of large NumPy arrays."""
        return self.snapshot.has_changed(quickly) or self.recording.captured.is_stale()

    def suits(self, state: Flat, x: Flat, quickly: bool = False) -> bool:
        return self.signature == (state.signature, x.signature) and not self.is_stale(quickly)

    @functools.cached_property
    def program(self) -> "Program":
        step, captured = self.step, self.recording.captured
        return Program(
            step.frontend,
            self.recording.graph,
            captured,
            self.suits,
            [*step.state.names, *captured.names],
            [*step.x.names, *["the random key"] * captured.draws],
            step.output_names,
            step.output_structure,
        )


@dataclass(frozen=True, eq=False)
class Program:
    """The graph's state is the caller's arrays, followed by the captured ones."""

    frontend: Frontend
    graph: Graph
    captured: Captured
    suits: Callable[..., bool]
    """`Trace.suits`: whether it is still valid, and for this state and x."""
    state_names: list[str]
    input_names: list[str]
    output_names: list[str]
    output_structure: Any


def check_callable(function: Any, name: str) -> None:
    if not callable(function):
        raise BadTypeError(f"{name} must be a function, not {function!r}")


def trace(frontend: Frontend, step: Callable[[Any, Any], Any], state: Flat, x: Flat) -> Program:
    return Trace(frontend, step, state, x).program


def _repeatable(step: FlatStep, roots: list[tuple[str, Any]]) -> tuple[Recording, list[Change]]:
    """A call that repeats the one before it, and the arrays that it left behind for inspection.

    The first call alone may change other Python state, as it does when it fills a cache.
    """

    def call(previous: Recording | None) -> tuple[Recording, list[Change]]:
        snapshot = Snapshot([*roots, *global_generators(), *(previous.used if previous else ())])
        recording = step.frontend.record(step, previous)
        _check_next_state(step.state, recording)
        refuse_dtypes(spec.dtype for spec in recording.results[len(step.state.arrays) :])
        return recording, list(snapshot.changes())

    last, first_changes = call(None)
    for _ in range(2):
        recording, changes = call(last)
        if lasting := [change for change in changes if not change.of_arrays]:
            raise UnsupportedError(
                f"the step changes {_listed(lasting)}, so it may do something different each time "
                f"that it is called, but a loop calls it only to trace it. {_REMEDY}"
            )
        if recording.repeats(last):
            return recording, changes
        switches = _listed([c for c in first_changes if not c.fills and not c.of_arrays])
        initialised = last.writes_more_than(recording) if first_changes else []
        if changed := switches or ", ".join(initialised[:_NAMES_LISTED]):
            raise UnsupportedError(
                f"the step's first call changed {changed} and did something that later "
                "calls do not, which tracing has lost. Set that back, and take the first step "
                "before the loop"
            )
        last = recording
    culprits = f" (it replaces {_listed(changes)})" if changes else ""
    raise UnsupportedError(
        "the step does something different each time that it is called with the same arguments"
        f"{culprits}, and a loop would repeat just one of those calls. {_REMEDY}"
    )


def _listed(changes: list[Change]) -> str:
    return ", ".join(list(dict.fromkeys(change.path for change in changes))[:_NAMES_LISTED])


def _check_next_state(state: Flat, recording: Recording) -> None:
    """A Python number may come back in any dtype of its kind, and is cast."""
    for i, (old, new) in enumerate(zip(state.specs, recording.results, strict=False)):
        castable = state.numbers[i] and new.dtype.startswith(old.dtype.rstrip("0123456789"))
        if old.shape != new.shape or not (old.dtype == new.dtype or castable):
            raise BadTypeError(
                f"{state.names[i]} is {old}, but the step returns {new}; "
                "the state must keep its shapes and dtypes"
            )
