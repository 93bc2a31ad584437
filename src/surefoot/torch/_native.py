"""A step on the CPU, in torch itself."""

import functools
import itertools
import operator
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot._loop.frontend import Recording
from surefoot._loop.stepper import Stepper
from surefoot._util.arrays import HostArray
from surefoot.torch import _random
from surefoot.torch._capture import Capture

_ARITHMETIC = ("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor")
_Rows = Iterable[tuple[Tensor, ...]]


class _InTorch(Stepper):
    """The captured tensors themselves hold its state."""

    def __init__(self, recording: Recording, needs_copies: bool) -> None:
        """Without `needs_copies`, a step's results may go to the next step as they are."""
        self._needs_copies = needs_copies or any(recording.step.state.numbers)
        self._step, self._captured = recording.step, recording.captured.only_changing()
        self._count = len(self._step.state.arrays)
        super().__init__(range(self._count + len(self._captured.names)))
        self._outputs = recording.results[self._count :]
        self._held: Sequence[HostArray] | None = None

    @abstractmethod
    def _run(
        self, state: list[Tensor], rows: _Rows, keys: Sequence[HostArray], stacks: list[Tensor]
    ) -> list[Tensor]:
        """Takes a step for each row of inputs, and returns the last state."""

    def advance(
        self, state: Sequence[HostArray], steps: int, inputs: Sequence[HostArray]
    ) -> tuple[list[HostArray], list[HostArray]]:
        held, self._held, captured = self._held, None, state[self._count :]
        if held is None or not all(map(operator.is_, held, captured)):
            self._captured.write(captured)
        own, xs = state[: self._count], inputs[: len(self._step.x.arrays)]
        stacks = [
            torch.empty((steps, *shape), dtype=getattr(torch, dtype))
            for shape, dtype in self._outputs
        ]
        rows = (
            zip(*(_tensor(x).unbind() for x in xs), strict=True)
            if xs
            else itertools.repeat((), steps)
        )
        last = self._run([_tensor(array) for array in own], rows, inputs[len(xs) :], stacks)
        after = [
            np.array(t.detach().numpy(), a.dtype, order="C") for t, a in zip(last, own, strict=True)
        ]
        self._held = self._captured.read()
        return [*after, *self._held], [stack.numpy() for stack in stacks]

    def _next_state(self, results: Sequence[Any], state: Sequence[Tensor]) -> list[Tensor]:
        """Copies, as the next step may write to them, or to what they are views of."""
        pairs = zip(results, state, strict=False)
        return [torch.as_tensor(new).detach().to(old.dtype, copy=True) for new, old in pairs]


class Eager(_InTorch):
    """Calls the step, as the user's own loop would."""

    method = "called in torch"

    def __init__(self, recording: Recording, leaves: list[Tensor], needs_copies: bool) -> None:
        """`leaves` are the captured tensors whose gradients the step may set."""
        super().__init__(recording, needs_copies)
        self._leaves = leaves

    def _run(
        self, state: list[Tensor], rows: _Rows, keys: Sequence[HostArray], stacks: list[Tensor]
    ) -> list[Tensor]:
        grads = [leaf.grad for leaf in self._leaves]
        try:
            for leaf, grad in zip(self._leaves, grads, strict=True):
                leaf.grad = None if grad is None else torch.zeros_like(grad)
            with torch.enable_grad():  # type: ignore[no-untyped-call, unused-ignore]
                run = self._on_leaves if self._needs_copies else self._on_pytrees
                return run(state, rows, stacks)
        finally:
            for leaf, grad in zip(self._leaves, grads, strict=True):
                leaf.grad = grad

    def _on_leaves(self, state: list[Tensor], rows: _Rows, stacks: list[Tensor]) -> list[Tensor]:
        tracked = self._step.state.tracked + self._step.x.tracked
        for i, row in enumerate(rows):
            pairs = zip((*state, *row), tracked, strict=True)
            results = self._step(*(x.detach().requires_grad_(t) for x, t in pairs))
            _store(stacks, i, results[self._count :])
            state = self._next_state(results, state)
        return state

    def _on_pytrees(self, state: list[Tensor], rows: _Rows, stacks: list[Tensor]) -> list[Tensor]:
        """Each step's state goes to the next as it is."""
        function, frontend, x = self._step.function, self._step.frontend, self._step.x.structure
        tree, nothing = frontend.unflatten(self._step.state.structure, state), None
        if not self._step.x.arrays:
            nothing = frontend.unflatten(x, [])
        for i, row in enumerate(rows):
            tree, y = function(tree, frontend.unflatten(x, row) if row else nothing)
            if stacks:
                leaves = [y] if type(y) is Tensor else [leaf for _, leaf in frontend.flatten(y)[0]]
                _store(stacks, i, leaves)
        return self._next_state([leaf for _, leaf in frontend.flatten(tree)[0]], state)


class Replayed(_InTorch):
    """Calls the recorded operators, so that its random numbers are those of every other device."""

    method = "recorded and replayed in torch"

    def __init__(self, recording: Recording, capture: Capture, needs_copies: bool) -> None:
        super().__init__(recording, needs_copies)
        slots = [*capture.argument_slots, *capture.captured, *capture.draws]
        self._play = capture.tape.player(slots, capture.tape.results, _quickest)
        self._tensors = list(capture.captured.values())
        self._draws = [draw for draw, _ in capture.draws.values()]

    def _run(
        self, state: list[Tensor], rows: _Rows, keys: Sequence[HostArray], stacks: list[Tensor]
    ) -> list[Tensor]:
        noises = zip(*(_random.on_host(draw, *keys) for draw in self._draws), strict=True)
        captured = [tensor.detach() for tensor in self._tensors]
        with torch.inference_mode():
            for i, (row, noise) in enumerate(zip(rows, noises, strict=True)):
                results = self._play([*state, *row, *captured, *noise])
                _store(stacks, i, results[self._count :])
                after = results[: self._count]
                state = self._next_state(after, state) if self._needs_copies else after
        return state


def _quickest(overload: Any) -> Any:
    """Arithmetic makes a tensor of a Python number at every call, which takes most of its time."""
    call = overload.op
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


def _store(stacks: list[Tensor], i: int, outputs: Sequence[Any]) -> None:
    for stack, output in zip(stacks, outputs, strict=True):
        stack[i] = output.detach() if isinstance(output, Tensor) else torch.as_tensor(output)
