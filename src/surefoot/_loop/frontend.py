"""What differs between NumPy, JAX and torch: pytrees, arrays, and how a step is traced."""

import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from surefoot._errors import BadTypeError, BadValueError
from surefoot._graph import tracer
from surefoot._graph.builder import Builder, UnsupportedError, Value
from surefoot._loop import pytree
from surefoot._loop.stepper import Stepper
from surefoot._protocols.ir import DTYPES, Graph, Spec
from surefoot._util.arrays import HostArray


class Captured:
    """Arrays that a step closes over, and may change in place.

    They are appended to the state. Only torch has any.
    """

    names: Sequence[str] = ()
    draws = False
    """Whether the step draws random numbers. Its last input is then a key, of two uint32."""

    def read(self, last: Sequence[HostArray] = ()) -> list[HostArray]:
        """Copies of their present values, or the arrays of `last` where those are the same."""
        return []

    def write(self, arrays: Sequence[HostArray]) -> None:
        """Set those that the step changes."""

    def only_changing(self) -> "Captured":
        return self

    def random_keys(self, steps: int, generator: Any = None) -> list[HostArray]:
        """That last input, if there is one, by default from the framework's own generator."""
        return []

    def copy_of_generator(self) -> Any:
        return None

    def watching(
        self, items: Any, on_use: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[None]:
        """Surrounds the reading of an item from an iterable of inputs. `on_use` is given the name
        of an array that the step changes before that is used, and of any other once it is written.
        """
        return contextlib.nullcontext()

    def is_stale(self) -> bool:
        """Whether something about them that the trace took as fixed has changed since."""
        return False


class Frontend:
    """NumPy's. The other frameworks override it."""

    how_to_cast = "array.astype(np.float32)"

    def flatten(self, tree: Any) -> tuple[list[tuple[str, Any]], Any]:
        """Leaves with their paths, and a structure that can be compared and printed."""
        return pytree.flatten(tree)

    def unflatten(self, structure: Any, leaves: Sequence[Any]) -> Any:
        return pytree.unflatten(structure, leaves)

    def to_host(self, leaf: Any, real: str) -> HostArray:
        """It may share the leaf's memory. A Python float becomes `real`."""
        return np.asarray(leaf, real if type(leaf) is float else None)

    def from_host(self, array: HostArray) -> Any:
        """It takes ownership of the array."""
        return array

    def held_by(self, structure: Any) -> list[Any]:
        """The objects that pass through a pytree as they are."""
        return []

    def record(self, step: "FlatStep", previous: Any) -> "Recording":
        """Call the step once. `previous` is the recording of the call just before, or None."""
        return _NumpyRecording(step)


@dataclass(frozen=True)
class Flat:
    """A flattened pytree, with its leaves as host arrays."""

    structure: Any
    names: list[str]
    arrays: list[HostArray]
    numbers: list[bool]
    """Which were Python numbers."""
    tracked: list[bool]
    """Which were tensors that require a gradient."""

    @classmethod
    def of(cls, frontend: Frontend, tree: Any, label: str) -> "Flat":
        found, structure = frontend.flatten(tree)
        wide = any(str(getattr(leaf, "dtype", "")).endswith("float64") for _, leaf in found)
        arrays = []
        for path, leaf in found:
            if not hasattr(leaf, "dtype") and type(leaf) not in (bool, int, float):
                if not hasattr(leaf, "__array__"):
                    raise BadTypeError(f"{label}{path} must be an array or a number, not {leaf!r}")
                leaf = np.asarray(leaf)
            dtype = str(getattr(leaf, "dtype", "bool")).removeprefix("torch.")
            if dtype not in DTYPES:
                raise BadTypeError(
                    f"{label}{path} has the dtype {dtype}; cast it to one of {', '.join(DTYPES)}"
                )
            arrays.append(frontend.to_host(leaf, "float64" if wide else "float32"))
        numbers = [type(leaf) in (bool, int, float) for _, leaf in found]
        tracked = [getattr(leaf, "requires_grad", False) for _, leaf in found]
        return cls(structure, [label + path for path, _ in found], arrays, numbers, tracked)

    @property
    def specs(self) -> list[Spec]:
        return [Spec(array.shape, array.dtype.name) for array in self.arrays]

    @property
    def signature(self) -> tuple[Any, ...]:
        """A trace is valid for every pytree with an equal signature."""
        return self.structure, self.specs, self.numbers, self.tracked

    @property
    def examples(self) -> list[Any]:
        return [a.item() if n else a for a, n in zip(self.arrays, self.numbers, strict=True)]

    def with_arrays(self, arrays: Sequence[HostArray]) -> "Flat":
        return replace(self, arrays=list(arrays))

    def at(self, key: int | slice) -> "Flat":
        """Each array, indexed along its first axis."""
        return self.with_arrays([array[key, ...] for array in self.arrays])

    def to_pytree(self, frontend: Frontend) -> Any:
        """With copies of the arrays."""
        leaves = [
            frontend.from_host(np.array(x)) if isinstance(x, np.ndarray) else x
            for x in self.examples
        ]
        for leaf in itertools.compress(leaves, self.tracked):
            leaf.requires_grad_()
        return frontend.unflatten(self.structure, leaves)

    def length(self) -> int | None:
        """That of the first axis, which all the arrays must share. None if there are none."""
        for name, array in zip(self.names, self.arrays, strict=True):
            if not array.ndim:
                raise BadValueError(f"{name} is a scalar, but needs a leading axis")
            if len(array) != len(self.arrays[0]):
                raise BadValueError(
                    f"{name} has a leading axis of {len(array):,}, but {self.names[0]} has one of "
                    f"{len(self.arrays[0]):,}"
                )
        return len(self.arrays[0]) if self.arrays else None


class FlatStep:
    """A step as a function from leaves to leaves, with the arguments that it is traced for."""

    def __init__(
        self, frontend: Frontend, function: Callable[[Any, Any], Any], state: Flat, x: Flat
    ) -> None:
        self.frontend, self.function, self.state, self.x = frontend, function, state, x
        self.output_names: list[str] = []
        self.output_structure: Any = None

    def __call__(self, *leaves: Any) -> list[Any]:
        frontend, state, count = self.frontend, self.state, len(self.state.arrays)
        result = self.function(
            frontend.unflatten(state.structure, leaves[:count]),
            frontend.unflatten(self.x.structure, leaves[count:]),
        )
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise BadTypeError("the step must return a pair: (state, output), or (state, None)")
        (after, structure), (outputs, self.output_structure) = map(frontend.flatten, result)
        if structure != state.structure:
            raise BadTypeError(
                f"the step was given the state {state.structure}, but returns {structure}"
            )
        self.output_names = [f"output{path}" for path, _ in outputs]
        return [leaf for _, leaf in (*after, *outputs)]


class Lowered(NamedTuple):
    """What a recording adds to the graph, besides the step's arguments."""

    results: Sequence[Value]
    captured_before: Sequence[Value] = ()
    captured_after: Sequence[Value] = ()
    keys: Sequence[Value] = ()


class Recording(ABC):
    """One call of a step, in its framework's terms. It becomes a graph only when that is needed."""

    captured = Captured()
    results: list[Spec]
    """Of the next state, followed by the outputs."""
    used: Sequence[tuple[str, Any]] = ()
    """Objects that the call was seen to use, with their names."""
    runs_natively = False

    def __init__(self, step: FlatStep) -> None:
        self.step = step

    @abstractmethod
    def _lower(self, builder: Builder, arguments: list[Value]) -> Lowered: ...

    @functools.cached_property
    def graph(self) -> Graph:
        return self._build()

    def _build(self) -> Graph:
        builder, state = Builder(), self.step.state
        before = [builder.source("state", spec) for spec in state.specs]
        inputs = [builder.source("input", spec) for spec in self.step.x.specs]
        results, captured, changed, keys = self._lower(builder, before + inputs)
        builder.refuse_unsupported()
        after = [new.cast(old.dtype) for old, new in zip(before, results, strict=False)]
        return builder.finish(
            [*before, *captured], [*inputs, *keys], [*after, *changed], results[len(before) :]
        )

    @functools.cached_property
    def digest(self) -> Hashable:
        """Recordings with equal digests have the same graph. A constant's node holds its hash."""
        return self.graph.nodes, self.graph.next_state, self.graph.outputs

    def repeats(self, other: Any) -> bool:
        """Whether another call did the same, and to the same captured arrays."""
        return bool(self.digest == other.digest)

    def writes_more_than(self, other: Any) -> list[str]:
        """The names of the captured arrays that this call wrote to more often than the other."""
        return []

    def native(self) -> Stepper:
        """The step on the CPU in its own framework, with `captured.only_changing()`."""
        raise NotImplementedError


class _NumpyRecording(Recording):
    """Its tracers build the graph as the step runs."""

    def __init__(self, step: FlatStep) -> None:
        super().__init__(step)
        self.graph = self._build()

    def _lower(self, builder: Builder, arguments: list[Value]) -> Lowered:
        weak = [type(x) in (int, float) for x in self.step.state.examples + self.step.x.examples]
        results = tracer.trace(self.step, builder, arguments, weak)
        self.results = [value.node.spec for value in results]
        return Lowered(results)


def refuse_dtypes(dtypes: Iterable[str]) -> None:
    """For what a step gives back, or changes in place."""
    if others := sorted(set(dtypes) - set(DTYPES)):
        found, known = ", ".join(others), ", ".join(DTYPES)
        raise UnsupportedError(f"the step gives results in {found}; cast them to one of {known}")


def starting_state(frontend: Frontend, given: Any, last: Flat | None) -> Flat:
    """A copy of the state that a run is given, or for None the last run's."""
    if given is not None:
        state = Flat.of(frontend, given, "state")
        return state.with_arrays([np.array(array, order="C") for array in state.arrays])
    if last is None:
        raise BadValueError("there is no state to go on from: give one to the first run")
    return last
