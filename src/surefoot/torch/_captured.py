"""The tensors that a step reaches through its modules, its optimisers or its closure."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, IterableDataset

from surefoot._graph.builder import UnsupportedError
from surefoot._loop.frontend import Captured, refuse_dtypes
from surefoot._util.arrays import HostArray, dtype_name
from surefoot.torch._capture import Capture
from surefoot.torch._gradients import is_nonzero
from surefoot.torch._random import new_keys
from surefoot.torch._tape import memory_of, tensors_in

_ABOUT_LAYOUT = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.__hash__)


class CapturedTensors(Captured):
    def __init__(
        self, tensors: list[Tensor], names: list[str], changes: list[bool], capture: Capture
    ) -> None:
        self.names, self.draws = names, bool(capture.draws)
        self._tensors, self._changes, self._capture = tensors, changes, capture
        self._traced = self._fingerprint()
        named = list(zip(tensors, names, changes, strict=True))
        self._by_memory = {memory_of(t): name for t, name, changed in named if changed}
        self._steady = [
            (t, name) for t, name, changed in named if not (changed or t.is_inference())
        ]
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

    @contextlib.contextmanager
    def watching(self, items: Any, on_use: Callable[[str], None]) -> Iterator[None]:
        """A loader that indexes a data set is spared the cost of having every call looked at."""
        indexes = type(items) is DataLoader and not isinstance(items.dataset, IterableDataset)
        watched = self._by_memory and not indexes
        before = [tensor._version for tensor, _ in self._steady]
        with _Uses(self._by_memory, on_use) if watched else contextlib.nullcontext():
            yield
        for (tensor, name), version in zip(self._steady, before, strict=True):
            if tensor._version != version:
                on_use(name)

    def _fingerprint(self) -> list[Any]:
        return [
            torch.get_default_dtype(),
            *(
                (t.shape, t.dtype, t.requires_grad, memory_of(t), [*map(id, hooks_of(t))])
                for t in self._tensors
            ),
        ]

    def is_stale(self) -> bool:
        carried = any(is_nonzero(leaf.grad) for leaf in self._capture.relied_on)
        return carried or self._fingerprint() != self._traced


def hooks_of(tensor: Tensor) -> list[Any]:
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [hook for table in tables if table for hook in table.values()]


class _Uses(TorchFunctionMode):
    """Reports a call that is about to use the values in some memory, by that memory's name."""

    def __init__(self, names: dict[int, str], report: Callable[[str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._names, self._report = names, report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = getattr(func, "__name__", "") == "__get__"
        if is_attribute and not isinstance(func(*args), Tensor):  # such as its device
            return func(*args)
        for tensor in () if func in _ABOUT_LAYOUT else tensors_in((args, kwargs)):
            if name := self._names.get(memory_of(tensor)):
                self._report(name)
        return func(*args, **(kwargs or {}))
