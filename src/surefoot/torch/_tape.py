"""The operators that one call of a step dispatched, backward pass and all, as a list to replay."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Slot(int):
    """The number of a tensor on a tape."""

    def __repr__(self) -> str:
        return f"%{int(self)}"


class Call(NamedTuple):
    operator: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Slot]


def tensors_in(x: Any) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif isinstance(x, list | tuple | dict):
        for each in x.values() if isinstance(x, dict) else x:
            yield from tensors_in(each)


class Tape:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.results: list[Slot] = []
        self.constants: dict[Slot, Tensor] = {}
        self._count = 0
        self._slots: dict[int, tuple[Slot, Tensor]] = {}
        """By id. The tensor is kept, so that no other takes its id."""

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._slots

    def slot(self, tensor: Tensor) -> Slot:
        return self._slots[id(tensor)][0]

    def add(self, tensor: Tensor) -> Slot:
        slot, self._count = Slot(self._count), self._count + 1
        self._slots[id(tensor)] = slot, tensor
        return slot

    def append(self, operator: Any, args: Any, kwargs: dict[str, Any], results: Any) -> None:
        """Every tensor among the arguments must be known."""

        def named(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return [named(each) for each in x]
            return self.slot(x) if isinstance(x, Tensor) else x

        args, kwargs = named(args), {key: named(x) for key, x in kwargs.items()}
        slots = [self.slot(t) if self.knows(t) else self.add(t) for t in tensors_in(results)]
        self.calls.append(Call(operator, args, kwargs, slots))

    def close(self) -> None:
        """Lets go of the call's tensors."""
        self._slots = {}

    def player(
        self, given: Sequence[Slot], results: Sequence[Slot], adapt: Callable[[Any], Any]
    ) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """A function from the tensors `given` to the `results`. `adapt` may replace operators."""
        last_use = {s: n for n, call in enumerate(self.calls) for s in _slots_in(call[1:])}
        dead: list[list[Slot]] = [[] for _ in self.calls]
        for slot in last_use.keys() - {*results}:
            dead[last_use[slot]].append(slot)
        program = [
            (adapt(call.operator), *call[1:], freed)
            for call, freed in zip(self.calls, dead, strict=True)
        ]
        start = [self.constants.get(Slot(n)) for n in range(self._count)]

        def play(tensors: Sequence[Tensor]) -> list[Tensor]:
            values: list[Any] = start.copy()
            for slot, tensor in zip(given, tensors, strict=True):
                values[slot] = tensor

            def filled(xs: Any) -> list[Any]:
                return [
                    values[x] if type(x) is Slot else filled(x) if type(x) is list else x
                    for x in xs
                ]

            for operator, args, kwargs, slots, freed in program:
                kwargs = kwargs and dict(zip(kwargs, filled(kwargs.values()), strict=True))
                made = operator(*filled(args), **kwargs)
                if len(slots) == 1 and isinstance(made, Tensor):
                    values[slots[0]] = made
                else:
                    for slot, tensor in zip(slots, tensors_in(made), strict=False):
                        values[slot] = tensor
                for slot in freed:
                    values[slot] = None
            return [values[slot] for slot in results]

        return play


def _slots_in(x: Any) -> Iterator[Slot]:
    if isinstance(x, Slot):
        yield x
    elif isinstance(x, list | tuple | dict):
        for each in x.values() if isinstance(x, dict) else x:
            yield from _slots_in(each)


def memory_of(tensor: Tensor) -> int:
    """The same number for a tensor and its views."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return [
        tensor
        for position, name in _written_arguments(operator)
        for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(name))
    ]


@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    """A batch norm's schema does not own up to its running statistics."""
    return [
        (position, each.name)
        for position, each in enumerate(operator._schema.arguments)
        if (each.alias_info is not None and each.alias_info.is_write)
        or (each.name in ("running_mean", "running_var") and "backward" not in operator.__name__)
    ]
