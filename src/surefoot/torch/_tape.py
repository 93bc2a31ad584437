"""The operators that one call of a step dispatched, backward pass and all, as a list to replay."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot._graph.python_source import PythonSource, listed


class DispatchMode(TorchDispatchMode):
    """Its `__torch_dispatch__` is to be `eager`. torch's own guard against `torch.compile` imports
    the compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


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

    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self._slots.values()]

    def close(self) -> None:
        """Lets go of the call's tensors."""
        self._slots = {}

    def player(
        self, given: Sequence[Slot], results: Sequence[Slot], adapt: Callable[[Any], Any]
    ) -> Callable[..., list[Tensor]]:
        """A function from the tensors `given` to the `results`. `adapt` may replace operators."""
        calls, results = _without_detaching(self.calls, results)
        source, live, lines = PythonSource(), {*results}, []
        names = {slot: source.name_of(tensor) for slot, tensor in self.constants.items()}

        def text(x: Any) -> str:
            if isinstance(x, Slot):
                return names.get(x, f"t{int(x)}")
            return listed(map(text, x)) if type(x) is list else source.name_of(x)

        for operator, args, kwargs, slots in reversed(calls):
            if _written_arguments(operator) or not slots or not live.isdisjoint(slots):
                if last_used := {*_slots_in((args, kwargs)), *slots} - live - names.keys():
                    lines.append(f"del {', '.join(map(text, last_used))}")
                live |= last_used
                arguments = [*map(text, args), *(f"{k}={text(x)}" for k, x in kwargs.items())]
                call = f"{source.name_of(adapt(operator))}({', '.join(arguments)})"
                if slots and _gives_one_tensor(operator):
                    call = f"{text(slots[0])} = {call}"
                elif slots:
                    call = f"{text(slots)} = {source.name_of(tensors_in)}({call})"
                lines.append(call)
        return source.function(map(text, given), [*lines[::-1], f"return {text(results)}"])


def _without_detaching(calls: list[Call], results: Sequence[Slot]) -> tuple[list[Call], list[Slot]]:
    """Autograd detaches all that it saves. A replay need not, unless a shape changes in place."""
    if any(torch.Tag.inplace_view in call.operator.tags for call in calls):
        return calls, list(results)
    names, kept = list(map(Slot, range(1 + max(_slots_in((calls, results)), default=0)))), []
    for operator, args, kwargs, slots in calls:
        if operator is torch.ops.aten.detach.default:
            names[slots[0]] = names[args[0]]
        else:
            kwargs = dict(zip(kwargs, _filled(kwargs.values(), names), strict=True))
            kept.append(Call(operator, _filled(args, names), kwargs, _filled(slots, names)))
    return kept, _filled(results, names)


def _filled(xs: Iterable[Any], values: Sequence[Any]) -> list[Any]:
    return [
        values[x] if type(x) is Slot else _filled(x, values) if type(x) is list else x for x in xs
    ]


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
    names = _written_arguments(operator)
    if not names:
        return []
    named = named_arguments(operator, args, kwargs)
    is_idle_norm = "running_mean" in names and not named.get("training", True)
    return [] if is_idle_norm else list(tensors_in([named.get(name) for name in names]))


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_names(operator), args, strict=False)) | kwargs


@functools.cache
def _gives_one_tensor(operator: Any) -> bool:
    return [str(each.type) for each in operator._schema.returns] == ["Tensor"]


@functools.cache
def _names(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments]


@functools.cache
def _written_arguments(operator: Any) -> list[str]:
    """A batch norm's schema does not say that it writes to its running statistics."""
    return [
        each.name
        for each in operator._schema.arguments
        if (each.alias_info is not None and each.alias_info.is_write)
        or (each.name in ("running_mean", "running_var") and "backward" not in operator.__name__)
    ]
