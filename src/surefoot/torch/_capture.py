"""Follows what a step does to tensors, modules and optimisers that it was not handed."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten

from surefoot._arrays import HostArray
from surefoot._graph.builder import Builder, UnsupportedError, Value
from surefoot._loop.frontend import Captured

_READING = "reading a tensor's value in Python (.item(), .numpy(), or an if; use torch.where)"


def _tensors_in(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_flatten(nest)[0] if isinstance(leaf, torch.Tensor)]


class _Original(NamedTuple):
    """A captured tensor as the step found it."""

    alias: torch.Tensor
    values: torch.Tensor
    grad: torch.Tensor | None


class Rehearsal:
    """Tracing really runs the step. This notes what it captures, and puts that back afterwards."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.modules: dict[int, torch.nn.Module] = {}
        self.optimizers: dict[int, torch.optim.Optimizer] = {}
        self.zeroed: set[int] = set()
        """The tensors whose .grad the step looks at before any backward pass, as zero_grad does."""
        self._own: dict[int, torch.Tensor] = {}
        self._captured: dict[int, torch.Tensor] = {}
        self._originals: dict[int, _Original] = {}

    def has_captured(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._captured

    @contextlib.contextmanager
    def watching(self, arguments: Sequence[torch.Tensor]) -> Iterator[None]:
        self.made(arguments)
        with (
            register_module_forward_pre_hook(self._note_module),
            register_optimizer_step_pre_hook(self._note_optimizer),
            _Functions(self),
            _Operators(self),
        ):
            yield

    def made(self, results: Any) -> None:
        for tensor in _tensors_in(results):
            if id(tensor) not in self._captured:
                self._own[id(tensor)] = tensor

    def used(self, arguments: Any) -> None:
        for tensor in _tensors_in(arguments):
            if id(tensor) not in self._own and id(tensor) not in self._captured:
                with _disable_current_modes(), torch._C.DisableTorchFunction():  # type: ignore[no-untyped-call, unused-ignore]
                    alias = tensor.detach()
                    grad = tensor.grad if tensor.is_leaf else None
                    self._originals[id(tensor)] = _Original(alias, alias.clone(), grad)
                self._captured[id(tensor)] = tensor

    def undo(self) -> None:
        while self._originals:
            key, (alias, values, grad) = self._originals.popitem()
            tensor = self._captured[key]
            if tensor.data_ptr() != alias.data_ptr():
                self.builder.unsupported("assigning to a tensor's .data (change it in place)")
                tensor.data = alias
            if not torch.equal(alias, values):
                alias.copy_(values)
            if tensor.is_leaf:
                if self._carries_gradient(tensor, grad):
                    self.builder.unsupported(
                        "a .grad that lasts from one step to the next (zero it before backward)"
                    )
                tensor.grad = grad
        for module in self.modules.values():
            if any(id(tensor) in self._own for tensor in module.buffers(recurse=False)):
                name = type(module).__name__
                self.builder.unsupported(f"replacing a buffer of {name} (change it in place)")
        for optimizer in self.optimizers.values():
            if any(
                id(tensor) in self._own for tensor in _tensors_in(list(optimizer.state.values()))
            ):
                self.builder.unsupported(
                    f"{type(optimizer).__name__} making its state during a step (make it "
                    "beforehand, and change it in place)"
                )
        self._own.clear()

    def _carries_gradient(self, tensor: torch.Tensor, before: torch.Tensor | None) -> bool:
        """Whether a second step would find .grad otherwise than the traced one did."""
        if before is not None:
            return tensor.grad is not before and id(before) in self._captured
        return id(tensor) not in self.zeroed and tensor.grad is not None and bool(tensor.grad.any())

    def fingerprint(self) -> list[Any]:
        """All that a trace takes as fixed, as far as it can be seen."""

        def identities(nest: Any) -> list[Any]:
            leaves = tree_flatten(nest)[0]
            return [(id(x), x.requires_grad) if isinstance(x, torch.Tensor) else x for x in leaves]

        modules, optimizers = self.modules.values(), self.optimizers.values()
        return [
            [(m.training, identities([*m.parameters(False), *m.buffers(False)])) for m in modules],
            [identities([o.param_groups, list(o.state.values())]) for o in optimizers],
            [(tensor.shape, tensor.dtype) for tensor in self._captured.values()],
        ]

    def name_of(self, tensor: torch.Tensor) -> str:
        for module in self.modules.values():
            for name, own in (*module.named_parameters(), *module.named_buffers()):
                if own is tensor:
                    return f"{type(module).__name__}.{name}"
        for optimizer in self.optimizers.values():
            for parameter, state in optimizer.state.items():
                for key, own in state.items():
                    if own is tensor:
                        return f"{key} of {self.name_of(parameter)}"
        return f"a tensor of shape {tuple(tensor.shape)} that the step refers to"

    def _note_module(self, module: torch.nn.Module, _: Any) -> None:
        self.modules[id(module)] = module

    def _note_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.optimizers[id(optimizer)] = optimizer
        for group in optimizer.param_groups:
            fresh = [
                p for p in group["params"] if p.grad is not None and not optimizer.state.get(p)
            ]
            if isinstance(optimizer, torch.optim.SGD):
                if fresh and group["momentum"]:
                    _start_momentum(optimizer, fresh, group["dampening"])
            elif type(optimizer).__module__.startswith("torch."):
                raise UnsupportedError(
                    f"torch.optim.{type(optimizer).__name__} cannot be traced, as it keeps its "
                    "count in Python; use surefoot.torch.Adam or torch.optim.SGD"
                )


def _start_momentum(
    optimizer: torch.optim.SGD, fresh: list[torch.Tensor], dampening: float
) -> None:
    """SGD's first step copies the gradient. From a buffer of zeros, every step is the same."""
    if dampening:
        raise UnsupportedError("with dampening, SGD's first step differs: take it before the loop")
    with _disable_current_modes():  # type: ignore[no-untyped-call, unused-ignore]
        for parameter in fresh:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


class _Operators(TorchDispatchMode):
    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._rehearsal = rehearsal

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:  # a tensor that the step writes out itself
            self._rehearsal.made(args)
        self._rehearsal.used((args, kwargs))
        if func is torch.ops.aten._local_scalar_dense.default:
            with _disable_current_modes():  # type: ignore[no-untyped-call, unused-ignore]
                self._rehearsal.builder.unsupported(_READING)
                return func(*args)
        result = func(*args, **kwargs)
        self._rehearsal.made(result)
        return result


class _Functions(TorchFunctionMode):
    """Sees what involves no operator, and so leaves no mark on the trace."""

    _went_backward = False

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._rehearsal = rehearsal

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__):
            self._rehearsal.builder.unsupported(_READING)
        self._went_backward |= func in (torch.Tensor.backward, torch.autograd.backward)
        if getattr(func, "__self__", None) is torch.Tensor.grad and not self._went_backward:
            self._rehearsal.zeroed.add(id(args[0]))
        return func(*args, **(kwargs or {}))


class CapturedTensors(Captured):
    def __init__(
        self,
        tensors: list[torch.Tensor],
        before: Sequence[Value],
        after: Sequence[Value],
        rehearsal: Rehearsal,
    ) -> None:
        self.names, self.before, self.after = list(map(rehearsal.name_of, tensors)), before, after
        self._tensors, self._changes = tensors, list(map(operator.is_not, before, after))
        memories = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        for name, memory, changes in zip(self.names, memories, self._changes, strict=True):
            if changes and memories.count(memory) > 1:
                rehearsal.builder.unsupported(f"changing {name}, which shares its memory")
        self._fingerprint = rehearsal.fingerprint
        self._traced = self._fingerprint()

    def read(self) -> list[HostArray]:
        return [np.array(tensor.detach().cpu().numpy(), order="C") for tensor in self._tensors]

    def write(self, arrays: Sequence[HostArray]) -> None:
        for tensor, array, changes in zip(self._tensors, arrays, self._changes, strict=True):
            if changes:
                tensor.detach().copy_(torch.from_numpy(np.array(array)))

    def is_stale(self) -> bool:
        return self._fingerprint() != self._traced
