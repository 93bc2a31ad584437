"""torch's tensors, and tracing in two passes.

The first runs the step as it is, autograd and all, and records its operators on a tape. The second,
which only a device needs, replays the tape without any writing in place, and builds the graph.
"""

import functools
import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot._graph.builder import Builder, Value
from surefoot._loop import pytree
from surefoot._loop.frontend import FlatStep, Frontend, Lowered, Recording
from surefoot._loop.stepper import Stepper
from surefoot._protocols.ir import Spec
from surefoot._util.arrays import HostArray
from surefoot.torch import _random
from surefoot.torch._capture import Capture
from surefoot.torch._captured import CapturedTensors, hooks_of
from surefoot.torch._importer import import_function
from surefoot.torch._native import Eager, Handover, Replayed
from surefoot.torch._operators import spec_of


class TorchFrontend(Frontend):
    how_to_cast = "tensor.float() or module.float()"

    def flatten(self, tree: Any) -> tuple[list[tuple[str, Any]], Any]:
        return pytree.flatten(
            tree, lambda x: isinstance(x, torch.nn.Module | torch.optim.Optimizer)
        )

    def to_host(self, leaf: Any, real: str) -> HostArray:
        if isinstance(leaf, torch.Tensor):
            return np.asarray(leaf.detach().cpu().numpy())
        return super().to_host(leaf, real)

    def from_host(self, array: HostArray) -> Any:
        return torch.from_numpy(array)

    def held_by(self, structure: Any) -> list[Any]:
        return list(structure.fixed())

    def record(self, step: FlatStep, previous: Any) -> Recording:
        return _TorchRecording(step, previous)


class _TorchRecording(Recording):
    runs_natively = True

    def __init__(self, step: FlatStep, previous: "_TorchRecording | None") -> None:
        super().__init__(step)
        tracked = step.state.tracked + step.x.tracked
        arguments = [x.requires_grad_(t) for x, t in zip(self._examples(), tracked, strict=True)]
        capture = Capture(arguments, previous._capture if previous else None)
        self._capture: Capture = capture
        results = capture.run(step)
        self.results = [spec_of(tensor) for tensor in results]
        self.captured = CapturedTensors.of(capture)
        used = (*capture.modules.values(), *capture.optimizers.values())
        self.used = [(type(each).__name__, each) for each in used]
        for name, tensor in zip(self.captured.names, capture.captured.values(), strict=True):
            self.used += [(name, each) for each in (vars(tensor), *hooks_of(tensor))]
        self._handover = Handover.of(capture, results, len(step.state.arrays))

    def _examples(self) -> list[Tensor]:
        arrays = self.step.state.arrays + self.step.x.arrays
        return [torch.from_numpy(np.array(array, order="C")) for array in arrays]

    @functools.cached_property
    def digest(self) -> Hashable:
        capture = self._capture
        tape, given = capture.tape, (*capture.arguments, *capture.captured.values())
        layouts = [(t.shape, t.stride(), t.storage_offset(), t.dtype) for t in given]
        draws = [(slot, draw) for slot, (draw, _) in capture.draws.items()]
        counts = len(self.step.state.arrays), [*capture.captured], torch.get_default_dtype()
        digest = hashlib.blake2b(repr((tape.calls, tape.results, layouts, draws, counts)).encode())
        for constant in tape.constants.values():
            digest.update(repr(spec_of(constant)).encode())
            digest.update(constant.cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        return digest.digest()

    def repeats(self, other: Any) -> bool:
        return super().repeats(other) and self._identities() == other._identities()

    def _identities(self) -> list[Any]:
        rates = {id(tensor): rate for rate, tensor in self._capture.rates.items()}
        return [rates.get(id(t), id(t)) for t in self._capture.captured.values()]

    def writes_more_than(self, other: Any) -> list[str]:
        ours, theirs = self._capture.writes, other._capture.writes
        named = zip(self.captured.names, map(id, self._capture.captured.values()), strict=True)
        return [name for name, key in named if ours.get(key, 0) > theirs.get(key, 0)]

    def native(self) -> Stepper:
        if self.captured.draws:
            return Replayed(self, self._capture, self._handover)
        return Eager(self, self._capture, self._handover)

    def _lower(self, builder: Builder, arguments: list[Value]) -> Lowered:
        capture, tensors = self._capture, list(self._capture.captured.values())
        if capture.generators:
            builder.unsupported("drawing from a torch.Generator (seed with torch.manual_seed)")
            builder.refuse_unsupported()
        slots = [*capture.argument_slots, *capture.captured, *capture.draws]
        play = capture.tape.player(slots, [*capture.tape.results, *capture.captured], _traceable)
        noise = [example for _, example in capture.draws.values()]
        examples = self._examples() + [t.detach().clone() for t in (*tensors, *noise)]
        before = [builder.source("state", spec_of(tensor)) for tensor in tensors]
        keys = [builder.source("input", Spec((2,), "uint32"))] if noise else []
        draws = [_random.in_graph(draw, *keys) for draw, _ in capture.draws.values()]
        with torch.no_grad(), torch.random.fork_rng([]):
            pure = torch.func.functionalize(play)
            results = import_function(builder, pure, examples, [*arguments, *before, *draws])
        count = len(self.results)
        return Lowered(results[:count], before, results[count:], keys)


def _traceable(operator: Any) -> Any:
    if operator.__name__.startswith("_foreach_"):
        return functools.partial(_one_at_a_time, operator)
    return operator


def _one_at_a_time(foreach: Any, *args: Any, **kwargs: Any) -> list[Tensor]:
    """An operator on lists of tensors, such as gradient clipping uses, as one call for each."""
    name = foreach.overloadpacket.__name__.removeprefix("_foreach_")
    count = next(len(each) for each in args if isinstance(each, list))
    columns = [each if isinstance(each, list) else [each] * count for each in args]
    results = []
    for operands in zip(*columns, strict=True):
        if name == "norm":
            results.append(torch.linalg.vector_norm(*operands, **kwargs))
        elif name.startswith("addc") and len(operands) == 4:  # its factor must go by name
            results.append(getattr(torch.ops.aten, name)(*operands[:3], value=operands[3]))
        else:
            results.append(getattr(torch.ops.aten, name)(*operands, **kwargs))
    return results
