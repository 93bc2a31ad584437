"""The tensors that a step reaches through its modules, its optimisers or its closure."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot._graph.builder import UnsupportedError
from surefoot._loop.frontend import Captured, refuse_dtypes
from surefoot._util.arrays import HostArray, dtype_name
from surefoot.torch._capture import Capture
from surefoot.torch._gradients import is_nonzero
from surefoot.torch._random import new_keys
from surefoot.torch._tape import memory_of


class CapturedTensors(Captured):
    def __init__(
        self, tensors: list[Tensor], names: list[str], changes: list[bool], capture: Capture
    ) -> None:
        self.names, self.draws = names, bool(capture.draws)
        self._tensors, self._changes, self._capture = tensors, changes, capture
        self._traced = self._fingerprint()
        self._only_changing = self
        if not all(changes):
            tensors = list(itertools.compress(tensors, changes))
            names = list(itertools.compress(names, changes))
            self._only_changing = CapturedTensors(tensors, names, [True] * len(names), capture)

    @classmethod
    def of(cls, capture: Capture) -> "CapturedTensors":
        tensors, names = list(capture.captured.values()), capture.names()
        users = collections.Counter(map(memory_of, tensors))
        changes = [memory_of(tensor) in capture.written for tensor in tensors]
        refuse_dtypes(map(dtype_name, itertools.compress(tensors, changes)))
        for tensor, name in itertools.compress(zip(tensors, names, strict=True), changes):
            if users[memory_of(tensor)] > 1:
                raise UnsupportedError(
                    f"a loop cannot change {name}, which shares its memory with another tensor "
                    "that the step refers to"
                )
        return cls(tensors, names, changes, capture)

    def read(self, last: Sequence[HostArray] = ()) -> list[HostArray]:
        now = [tensor.detach().cpu().numpy() for tensor in self._tensors]
        return [
            old
            if old is not None and old.dtype == new.dtype and np.array_equal(old, new)
            else np.array(new, order="C")
            for new, old in itertools.zip_longest(now, last[: len(now)])
        ]

    def write(self, arrays: Sequence[HostArray]) -> None:
        for tensor, array, changes in zip(self._tensors, arrays, self._changes, strict=True):
            if changes:
                tensor.detach().copy_(torch.from_numpy(np.require(array, requirements=["C", "W"])))

    def only_changing(self) -> Captured:
        return self._only_changing

    def random_keys(self, steps: int, generator: Any = None) -> list[HostArray]:
        return [new_keys(steps, generator)] if self.draws else []

    def copy_of_generator(self) -> torch.Generator:
        return torch.Generator().set_state(torch.get_rng_state())

    def _fingerprint(self) -> list[Any]:
        return [
            torch.get_default_dtype(),
            *(
                (t.shape, t.dtype, t.requires_grad, [*(t._backward_hooks or ())])
                for t in self._tensors
            ),
        ]

    def is_stale(self) -> bool:
        carried = any(is_nonzero(leaf.grad) for leaf in self._capture.relied_on)
        return carried or self._fingerprint() != self._traced
