"""Finds out whether a step depends on a `.grad` that the step before it left behind.

A loop does not carry `.grad` from one step to the next. That is harmless where the step clears it
first, or never uses it, as with a GAN's discriminator or a backbone that no optimiser trains. So
a traced call is given a stand-in for each gradient that the call before it left, and the stand-in's
memory is followed through the operators.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from surefoot.torch._tape import memory_of, tensors_in

_OVERWRITING = ("zero_", "fill_", "copy_", "_foreach_zero_")


class Gradients:
    def __init__(self) -> None:
        self.leaves: dict[int, Tensor] = {}
        self.stand_ins: dict[int, Tensor] = {}
        self._found: dict[int, Tensor | None] = {}
        self._sources: dict[int, frozenset[int]] = {}
        """For some memory, the ids of the leaves from whose incoming gradients it is computed."""
        self._nonzero: set[int] = set()

    def note(self, leaf: Tensor) -> None:
        """Call it before the step can have changed the leaf's gradient."""
        if id(leaf) not in self.leaves and leaf.is_leaf:
            self.leaves[id(leaf)], self._found[id(leaf)] = leaf, leaf.grad
            if leaf.grad is not None:
                self._sources[memory_of(leaf.grad)] = frozenset([id(leaf)])
                self._nonzero |= {id(leaf)} if leaf.grad.any() else set()

    def set_incoming(self, leaf: Tensor, was_left: bool) -> None:
        self.leaves[id(leaf)], self._found[id(leaf)] = leaf, leaf.grad
        leaf.grad = torch.zeros_like(leaf) if was_left else None
        if leaf.grad is not None:
            self.stand_ins[id(leaf.grad)] = leaf.grad
            self._sources[memory_of(leaf.grad)] = frozenset([id(leaf)])

    def follow(self, operator: Any, operands: Any, written: Sequence[Tensor], results: Any) -> None:
        if not self._sources:
            return
        name, read = operator.overloadpacket.__name__, list(tensors_in(operands))
        if name in _OVERWRITING:
            read = read[len(written) :]
            for tensor in written:
                if tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes():
                    self._sources.pop(memory_of(tensor), None)
        elif name.endswith("_like") or name.startswith("new_"):
            return
        if sources := self._sources_of(read):
            for tensor in (*written, *tensors_in(results)):
                self._sources[memory_of(tensor)] = sources | self._sources_of([tensor])

    def _sources_of(self, tensors: Iterable[Tensor]) -> frozenset[int]:
        return frozenset[int]().union(*(self._sources.get(memory_of(t), ()) for t in tensors))

    def found_memory(self) -> set[int]:
        """That of the gradients which the leaves had before the call."""
        return {memory_of(grad) for grad in self._found.values() if grad is not None}

    def relied_on(self, results: Iterable[Tensor]) -> list[Tensor]:
        """The leaves whose incoming gradients reach these results."""
        gradients = self.found_memory()
        sources = self._sources_of(t for t in results if memory_of(t) not in gradients)
        return [self.leaves[key] for key in sources]

    def came_nonzero(self, leaf: Tensor) -> bool:
        return id(leaf) in self._nonzero

    def restore(self) -> None:
        for key, leaf in self.leaves.items():
            leaf.grad = self._found[key]
        self.stand_ins, self._found, self._sources = {}, {}, {}


def is_nonzero(grad: Tensor | None) -> bool:
    return grad is not None and bool(grad.any())
