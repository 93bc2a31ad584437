"""Runs a step once, records its operators, and then undoes what it did.

The tensors that the step reaches without being given them, such as a module's, are "captured".
"""

import contextlib
import gc
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from surefoot._graph.builder import UnsupportedError
from surefoot._protocols.ir import Shape
from surefoot._util.eager import eager
from surefoot._util.locks import Lock
from surefoot.torch import _random
from surefoot.torch._gradients import Gradients, is_nonzero
from surefoot.torch._optimizers import restore_update, substitute_update
from surefoot.torch._tape import DispatchMode, Slot, Tape, memory_of, tensors_in, written_by

_SEEDING = "seeding torch (call torch.manual_seed before the run)"
# Between the step's own line and the recorder.
_PLUMBING = (
    *("surefoot.torch._capture", "surefoot._util.", "torch._dynamo.", "torch._compile"),
    *("torch._ops", "torch._tensor", "torch.overrides", "torch.utils._device"),
)
_ASSIGNING = "assigning to a tensor's .data (change it in place)"
_aten = torch.ops.aten
_TRACING = Lock()
"""A trace sets hooks and options for the whole process."""


class _Schedule:
    """An optimiser's learning rates and their schedulers, as its step found them."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._groups = [(group, group.get("lr")) for group in optimizer.param_groups]
        # A scheduler leaves this mark, but the optimiser does not refer to it and it has no hook.
        scheduled = any("initial_lr" in group for group in optimizer.param_groups)
        referrers = gc.get_referrers(optimizer) if scheduled else []
        attributes = (vars(x) if issubclass(type(x), LRScheduler) else x for x in referrers)
        self._schedulers = [
            (x, dict(x)) for x in attributes if type(x) is dict and "last_epoch" in x
        ]

    def undo(self) -> bool:
        """Returns whether a scheduler had moved on."""
        if all(now["last_epoch"] == old["last_epoch"] for now, old in self._schedulers):
            return False
        for now, old in self._schedulers:
            now.update(old)
        for group, rate in self._groups:
            group["lr"] = rate
        return True


class Capture:
    """One call. `previous` is the call before it, which shows what gradients a step leaves."""

    def __init__(self, arguments: Sequence[Tensor], previous: "Capture | None") -> None:
        self.tape, self.arguments = Tape(), arguments
        self.argument_slots = [self.tape.add(tensor) for tensor in arguments]
        self.captured: dict[Slot, Tensor] = {}
        self.rates: dict[tuple[float, torch.dtype], Tensor] = {}
        """Learning rates, which are captured too, so that a new one gives the same graph."""
        self.draws: dict[Slot, tuple[_random.Draw, Tensor]] = {}
        self.modules: dict[int, torch.nn.Module] = {}
        self.optimizers: dict[int, torch.optim.Optimizer] = {}
        self.gradients = Gradients()
        self.written: Counter[int] = Counter()
        """The memory that the step writes to, and how often."""
        self.writes: dict[int, int] = {}
        """The same by each captured tensor's id, without gradients."""
        self.relied_on: list[Tensor] = []
        """The leaves whose gradients must be zero when a step starts."""
        self.numbers: list[bool] = []
        """Which of the results were not tensors."""
        self.refused: dict[str, None] = {}
        self._previous = previous
        self._left: list[tuple[Tensor | int, bool]] = []
        """Each leaf, or position in the state, and whether the step leaves a gradient there."""
        self._saved: list[tuple[Tensor, Tensor]] = []
        self._by_memory: dict[int, list[Tensor]] = {}
        """The captured tensors whose values are not saved yet."""
        self._schedules: list[_Schedule] = []
        self._starts: dict[tuple[int, Shape], int] = {}
        self._drawn = self._seed = 0
        self._checks: dict[int, Tensor] = {}
        """The verdicts of torch's own checks of arguments, which only decide whether it raises."""
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """What this call and those before it made, as far as anything still refers to it."""
        self._shapes_vary = False
        self.generators: list[tuple[torch.Generator, Tensor]] = []
        """The user's own that the step drew from, each with the state that it had."""

    def run(self, function: Callable[..., Sequence[Any]]) -> list[Tensor]:
        """What a loop could not repeat is refused, once all is as it was."""
        results: list[Tensor] = []
        try:
            with _TRACING, torch.enable_grad(), torch.random.fork_rng([]):  # type: ignore[no-untyped-call, unused-ignore]
                self._seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
                torch.default_generator.manual_seed(self._seed)  # to see if the step sets another
                self._set_incoming_gradients()
                with self._watching():
                    returned = function(*self.arguments)
                    self.numbers = [not isinstance(each, Tensor) for each in returned]
                    results += map(torch.as_tensor, returned)
                    self._note_all(results)
                self.tape.results = [self.tape.slot(tensor) for tensor in results]
                if torch.initial_seed() != self._seed:
                    self.refuse(_SEEDING)
                self._inspect(results)
        except Exception:
            self._raise_refusal()  # which is then the likely cause
            raise
        finally:
            self._undo()
        self._raise_refusal()
        return results

    def refuse(self, what: str) -> None:
        self.refused[what] = None

    def _raise_refusal(self) -> None:
        if self.refused:
            raise UnsupportedError(
                f"the step uses what loops do not support: {', '.join(self.refused)}"
            )

    def _set_incoming_gradients(self) -> None:
        previous, self._previous = self._previous, None
        self._made.update(previous._made if previous else {})
        for place, was_left in previous._left if previous else ():
            leaf = self.arguments[place] if isinstance(place, int) else place
            self.gradients.set_incoming(leaf, was_left and leaf.requires_grad)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._note_module),
            register_optimizer_step_pre_hook(self._note_optimizer),
            register_optimizer_step_post_hook(self._check_optimizer),
            _Functions(self),
            _Operators(self),
            _without_shortcuts(),
        ):
            yield

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operator, and records it."""
        if func.namespace == "profiler":  # optimisers mark their steps
            return func(*args, **kwargs)
        if func is _aten.resize_.default and list(args[0].shape) == list(args[1]):  # for `out=`
            return args[0]
        if func is _aten._is_all_true.default or (args and id(args[0]) in self._checks):
            verdict = func(*args, **kwargs)
            self._checks |= {id(each): each for each in tensors_in(verdict)}
            return verdict
        if func is _aten.lift_fresh.default:  # a tensor literal in the step
            literal = args[0].clone()
            self.tape.constants[self.tape.add(literal)] = literal
            self.tape.append(_aten.lift_fresh_copy.default, [literal], {}, args[0])
            return args[0]
        self._note_all((args, kwargs))
        written = written_by(func, args, kwargs)
        for tensor in written:
            self._save(memory_of(tensor))
        if (generator := kwargs.get("generator")) is not None:
            self.generators.append((generator, generator.get_state()))
        result = func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            self.refuse(_reading())
        self._shapes_vary |= _has_varying_shape(func, args)
        self.tape.append(func, args, kwargs, result)
        self.gradients.follow(func, (args, kwargs), written, result)
        return result

    def draw(self, kind: _random.Kind, shape: Shape) -> Tensor:
        """Where torch's generator is set back, as checkpointing does, the draws repeat too."""
        if torch.initial_seed() != self._seed:
            self.refuse(_SEEDING)
        with _unwatched():
            key = _random.new_keys(1, None)
            start = self._starts.setdefault((int(key[0, 0]), shape), self._drawn)
            draw = _random.Draw(kind, start, shape)
            example = next(_random.on_host(draw, key))
            self._drawn = max(self._drawn, start + example.numel())
            self.draws[self.tape.add(example)] = draw, example.clone()
        return example

    def note_leaf(self, tensor: Tensor) -> None:
        is_new = id(tensor) not in self.gradients.leaves
        if is_new and tensor.requires_grad and not self._is_own(tensor):
            with _unwatched():
                self.gradients.note(tensor)

    def _note_all(self, operands: Any) -> None:
        for tensor in tensors_in(operands):
            if self.tape.knows(tensor):
                continue
            if id(tensor) in self.gradients.stand_ins:
                layout = {"dtype": tensor.dtype, "device": tensor.device}
                self.tape.append(_aten.zeros.default, [tensor.shape], layout, tensor)
                continue
            self.captured[self.tape.add(tensor)] = tensor
            self.note_leaf(tensor)
            self._by_memory.setdefault(memory_of(tensor), []).append(tensor)

    def _save(self, memory: int) -> None:
        self.written[memory] += 1
        self._saved += [(each, each.detach().clone()) for each in self._by_memory.pop(memory, ())]

    def _inspect(self, results: Sequence[Tensor]) -> None:
        """Notes what the step did that a loop could not repeat."""
        if self.draws and self._shapes_vary:
            self.refuse("shapes that depend on data, beside random numbers (use torch.where)")
        if any(
            id(t) in self._made and memory_of(t) in self.written for t in self.captured.values()
        ):
            self.refuse(
                "changing a tensor that the step's first call made (make it afresh before the loop)"
            )
        self._made.update({id(t): t for t in self.tape.tensors() if self._is_own(t)})
        self._inspect_gradients(results)
        gradients = self.gradients.found_memory()
        memories = {id(tensor): memory_of(tensor) for tensor in self.captured.values()}
        self.writes = {key: self.written[m] for key, m in memories.items() if m not in gradients}
        for module in self.modules.values():
            if any(map(self._is_own, module.buffers(recurse=False))):
                self.refuse(f"replacing a buffer of {type(module).__name__} (change it in place)")
        for optimizer in self.optimizers.values():
            if any(map(self._is_own, tensors_in(list(optimizer.state.values())))):
                self.refuse(
                    f"{type(optimizer).__name__} making its state during a step (make it "
                    "beforehand, and change it in place)"
                )

    def _is_own(self, tensor: Tensor) -> bool:
        return self.tape.knows(tensor) and self.tape.slot(tensor) not in self.captured

    def _inspect_gradients(self, results: Sequence[Tensor]) -> None:
        # The next step's argument is this one's result, with its gradient.
        passed = {
            id(argument): (position, result.grad if result.is_leaf else None)
            for position, (argument, result) in enumerate(
                zip(self.arguments, results, strict=False)
            )
        }
        leaves = [leaf for key, leaf in self.gradients.leaves.items() if key not in passed]
        self._left = [(leaf, leaf.grad is not None) for leaf in leaves]
        self._left += [(position, True) for position, grad in passed.values() if grad is not None]
        changed = [t for t in self.captured.values() if memory_of(t) in self.written]
        relied_on = self.gradients.relied_on([*results, *changed])
        for leaf in relied_on:
            left = passed[id(leaf)][1] if id(leaf) in passed else leaf.grad
            if is_nonzero(left) or self.gradients.came_nonzero(leaf):
                self.refuse(
                    "a .grad that lasts from one step to the next (zero it before backward)"
                )
        self.relied_on = [leaf for leaf in relied_on if id(leaf) not in passed]

    def _undo(self) -> None:
        while self._saved:
            tensor, values = self._saved.pop()
            tensor.detach().copy_(values)
        self.gradients.restore()
        for generator, state in reversed(self.generators):
            generator.set_state(state)
        for schedule in reversed(self._schedules):
            if schedule.undo():
                self.refuse("a scheduler's step (take it between runs)")
        for optimizer in self.optimizers.values():
            restore_update(optimizer)
        self._schedules = []
        self.tape.close()

    def names(self) -> list[str]:
        """Of the captured tensors."""
        known = {id(rate): "a learning rate" for rate in self.rates.values()}
        for module in self.modules.values():
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                known.setdefault(id(tensor), f"{type(module).__name__}.{name}")

        def name_of(tensor: Tensor) -> str:
            unknown = f"a tensor of shape {tuple(tensor.shape)} that the step refers to"
            return known.get(id(tensor), unknown)

        for optimizer in self.optimizers.values():
            for parameter, state in optimizer.state.items():
                known |= {id(own): f"{key} of {name_of(parameter)}" for key, own in state.items()}
        return [name_of(tensor) for tensor in self.captured.values()]

    def _note_module(self, module: torch.nn.Module, _: Any) -> None:
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            raise UnsupportedError(f"call {type(module).__name__} once before the loop, to size it")
        self.modules[id(module)] = module

    def _note_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.optimizers[id(optimizer)] = optimizer
        self._schedules.append(_Schedule(optimizer))
        substitute_update(optimizer, self._rate)

    def _rate(self, rate: float, dtype: torch.dtype) -> Tensor:
        if (rate, dtype) not in self.rates:
            with _unwatched():
                self.rates[rate, dtype] = torch.tensor(rate, dtype=dtype)
        return self.rates[rate, dtype]

    def _check_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Gradients went to the copies that the step was handed, so it would train nothing."""
        with torch._C.DisableTorchFunction():
            idle = all(p.grad is None for group in optimizer.param_groups for p in group["params"])
            if idle and any(x.is_leaf and x.grad is not None for x in self.arguments):
                self.refuse(
                    "an optimiser's parameter in the state, which holds copies (refer to it "
                    "directly, or put its module in the state)"
                )


def _reading() -> str:
    frames = traceback.walk_stack(sys._getframe())
    place = next(
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in frames
        if not str(frame.f_globals.get("__name__")).startswith(_PLUMBING)
    )
    forms = ".item(), .numpy(), or an if; use torch.where"
    return f"reading a tensor's value in Python at {place} ({forms})"


def _has_varying_shape(func: Any, args: Any) -> bool:
    if func is _aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in func.tags


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():  # type: ignore[no-untyped-call, unused-ignore]
        yield


@contextlib.contextmanager
def _without_shortcuts() -> Iterator[None]:
    """With mkldnn, an LSTM is one operator that has no decomposition. A transformer reads its
    masks in Python, only to choose a quicker way to its result."""
    transformer: Any = torch.nn.modules.transformer
    settings = [
        (torch.backends.mkldnn, "enabled", False),
        (transformer, "_detect_is_causal_mask", lambda _, is_causal=None, size=0: bool(is_causal)),
        (torch, "_nested_tensor_from_mask_left_aligned", lambda *_: False),
    ]
    with contextlib.ExitStack() as stack:
        for holder, name, value in settings:
            stack.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        yield


class _Operators(DispatchMode):
    def __init__(self, capture: Capture) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._capture = capture

    @eager
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            with _Operators(self._capture):
                result = _random.replacement(func, args, kwargs, self._capture.draw)
            if result is not None:
                return result
        return self._capture.dispatch(func, args, kwargs)


class _Functions(TorchFunctionMode):
    """Intercepts calls that dispatch no operator, and so do not appear on the tape."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._capture = capture

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(func, "__self__", None)
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            self._capture.refuse(_reading())
        elif func is torch.nn.functional.one_hot:
            return _one_hot(*args, **(kwargs or {}))
        elif func is torch.nn.functional.embedding:  # the optimisers' updates come to the same
            kwargs = {**kwargs, "sparse": False}
        elif attribute is Tensor.grad:
            self._capture.note_leaf(args[0])
        elif attribute is Tensor.data and len(args) == 2 and not _is_alias(*args):
            self._capture.refuse(_ASSIGNING)
            return None
        return func(*args, **(kwargs or {}))


def _is_alias(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """torch's own reads the labels in Python, to check their range."""
    if num_classes < 0:
        raise UnsupportedError("one_hot has no fixed shape without num_classes")
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()
