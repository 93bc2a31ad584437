"""A step on the CPU, in torch itself. Little runs between steps, as one may take a microsecond."""

import functools
import itertools
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot._loop import pytree
from surefoot._loop.frontend import Recording
from surefoot._loop.stepper import Arrays, Stepper
from surefoot._util.arrays import HostArray
from surefoot.torch import _random
from surefoot.torch._capture import Capture
from surefoot.torch._tape import memory_of

_ARITHMETIC = ("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor")
_Rows = list[Iterable[Tensor]]
"""For each input, its value at every step."""
_Columns = list[tuple[Sequence[Callable[[Any], Any]], list[Tensor]]]
"""For each output, the functions that lead to it from what a step returns, and its values."""


class Handover(NamedTuple):
    """Which of a step's arguments and results cannot be passed on, or kept, as they are."""

    copies_state: bool
    copies_inputs: list[bool]
    copies_outputs: list[bool]

    @classmethod
    def of(cls, capture: Capture, results: Sequence[Tensor], count: int) -> "Handover":
        """The first `count` results are the next state."""
        after, arguments, written = results[:count], capture.arguments, set(capture.written)
        captured, own = {*map(memory_of, capture.captured.values())}, {*map(memory_of, after)}
        given = captured.union(map(memory_of, arguments))
        is_aliased = len(own) < count or not own.isdisjoint(captured)
        copies_state = (
            (is_aliased and not written.isdisjoint(given))
            or any(capture.numbers[:count])
            or any(tensor.requires_grad for tensor in (*after, *arguments))
            or any(
                new.dtype != old.dtype or not new.is_contiguous()
                for new, old in zip(after, arguments, strict=False)
            )
        )

        def needs_copy(y: Tensor) -> bool:
            lasts = bool(capture.gradients.leaves) or memory_of(y) in given | own | written
            holds_more = y.requires_grad or y.untyped_storage().nbytes() > y.nbytes
            return (lasts and bool(written)) or holds_more

        inputs = [x.requires_grad for x in arguments[count:]]  # autograd refuses a row of a stack
        pairs = zip(results[count:], capture.numbers[count:], strict=True)
        return cls(copies_state, inputs, [is_number or needs_copy(y) for y, is_number in pairs])


class _InTorch(Stepper):
    """The captured tensors themselves hold its state."""

    def __init__(self, recording: Recording, capture: Capture, handover: Handover) -> None:
        self._step, self._captured = recording.step, recording.captured.only_changing()
        self._capture, self._handover = capture, handover
        self._count = len(self._step.state.arrays)
        super().__init__(range(self._count + len(self._captured.names)))
        self._dtypes = [argument.dtype for argument in capture.arguments[: self._count]]
        paths = zip(self._output_paths(), handover.copies_outputs, strict=True)
        self._paths = [[*path, _copy] if copies else path for path, copies in paths]
        self._held: Arrays | None = None

    @abstractmethod
    def _output_paths(self) -> list[list[Callable[[Any], Any]]]: ...

    @abstractmethod
    def _run(
        self, state: list[Tensor], steps: int, xs: _Rows, keys: Arrays, ys: _Columns
    ) -> Sequence[Tensor]:
        """Returns the last state."""

    def advance(
        self, state: Arrays, steps: int, inputs: Arrays, outputs: Arrays
    ) -> list[HostArray]:
        held, self._held, captured = self._held, None, state[self._count :]
        if held is None or not all(map(operator.is_, held, captured)):
            self._captured.write(captured)
        xs: _Rows = [_tensor(x) for x in inputs[: len(self._step.x.arrays)]]
        ys: _Columns = [(path, []) for path in self._paths]
        own = [_tensor(array) for array in state[: self._count]]
        last = self._run(own, steps, xs, inputs[len(xs) :], ys)
        for stack, (_, column) in zip(outputs, ys, strict=True):
            stack[...] = torch.stack(column).detach().numpy().reshape(stack.shape)
        after = [tensor.numpy() for tensor in self._next_state(last)]
        self._held = self._captured.read()
        return [*after, *self._held]

    def _next_state(self, results: Sequence[Any]) -> list[Tensor]:
        return [_copy(new).to(dtype) for new, dtype in zip(results, self._dtypes, strict=False)]


class Eager(_InTorch):
    """Calls the step, as the user's own loop would."""

    method = "called in torch"

    def _output_paths(self) -> list[list[Callable[[Any], Any]]]:
        return pytree.leaf_paths(self._step.output_structure)

    def _run(
        self, state: list[Tensor], steps: int, xs: _Rows, keys: Arrays, ys: _Columns
    ) -> Sequence[Tensor]:
        leaves = list(self._capture.gradients.leaves.values())
        grads = [leaf.grad for leaf in leaves]
        try:
            for leaf, grad in zip(leaves, grads, strict=True):
                leaf.grad = None if grad is None else torch.zeros_like(grad)
            with torch.enable_grad():  # type: ignore[no-untyped-call, unused-ignore]
                return self._call(state, steps, xs, ys)
        finally:
            for leaf, grad in zip(leaves, grads, strict=True):
                leaf.grad = grad

    def _call(self, state: list[Tensor], steps: int, xs: _Rows, ys: _Columns) -> list[Tensor]:
        step, function, copies = self._step, self._step.function, self._handover.copies_state
        paths = pytree.leaf_paths(step.state.structure)

        def tree_of(leaves: list[Tensor]) -> Any:
            for leaf in itertools.compress(leaves, step.state.tracked):
                leaf.requires_grad_()
            return pytree.unflatten(step.state.structure, leaves)

        def leaves_of(tree: Any) -> list[Tensor]:
            return [functools.reduce(lambda x, get: get(x), path, tree) for path in paths]

        columns = [
            map(functools.partial(_copy, tracked=tracked), x) if copied else x
            for x, copied, tracked in zip(
                xs, self._handover.copies_inputs, step.x.tracked, strict=True
            )
        ]
        tree = tree_of(state)
        for x in itertools.islice(pytree.unflatten_each(step.x.structure, columns), steps):
            tree, y = function(tree, x)
            if ys:
                _append(ys, y)
            if copies:
                tree = tree_of(self._next_state(leaves_of(tree)))
        return leaves_of(tree)


class Replayed(_InTorch):
    """Calls the recorded operators, so that its random numbers are those of every other device."""

    method = "recorded and replayed in torch"

    def __init__(self, recording: Recording, capture: Capture, handover: Handover) -> None:
        super().__init__(recording, capture, handover)
        slots = [*capture.captured, *capture.argument_slots, *capture.draws]
        self._play = capture.tape.player(slots, capture.tape.results, _quickest)

    def _output_paths(self) -> list[list[Callable[[Any], Any]]]:
        outputs = range(self._count, len(self._capture.tape.results))
        return [[operator.itemgetter(n)] for n in outputs]

    def _run(
        self, state: list[Tensor], steps: int, xs: _Rows, keys: Arrays, ys: _Columns
    ) -> Sequence[Tensor]:
        capture, count = self._capture, self._count
        noises = [_random.on_host(draw, *keys) for draw, _ in capture.draws.values()]
        play = functools.partial(self._play, *(each.detach() for each in capture.captured.values()))
        with torch.inference_mode():
            for row in zip(*xs, *noises, strict=True):
                results = play(*state, *row)
                if ys:
                    _append(ys, results)
                state = (
                    self._next_state(results) if self._handover.copies_state else results[:count]
                )
        return state


def _quickest(overload: Any) -> Any:
    """torch's own functions take half the time of a call through `torch.ops`.

    Arithmetic makes a tensor of a Python number at every call, which takes most of the rest.
    """
    call, (name, _, kind) = overload.op, overload.__name__.partition(".")
    if overload.namespace != "aten" or torch.Tag.pointwise not in overload.tags:
        return call
    if kind in ("default", "Tensor"):
        call = getattr(Tensor if name.endswith("_") else torch._C._VariableFunctions, name, call)
    if overload.__name__.replace("_.", ".") not in _ARITHMETIC:
        return call
    as_tensor = functools.cache(lambda number, dtype: torch.tensor(number, dtype=dtype))

    def with_tensor(x: Any, y: Any, **named: Any) -> Any:
        if type(y) in (int, float) and getattr(x, "dtype", None) in (torch.float32, torch.float64):
            y = as_tensor(y, x.dtype)
        return call(x, y, **named)

    return with_tensor


def _tensor(array: HostArray) -> Tensor:
    """A copy, which the step may write to."""
    return torch.from_numpy(np.array(array, order="C"))


def _copy(result: Any, tracked: bool = False) -> Tensor:
    copy = torch.as_tensor(result).detach().clone(memory_format=torch.contiguous_format)
    return copy.requires_grad_(tracked)


def _append(columns: _Columns, returned: Any) -> None:
    for path, column in columns:
        value = returned
        for get in path:
            value = get(value)
        column.append(value)
