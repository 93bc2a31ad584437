"""Launches the kernels of a small search again, with the buffers and arguments of the last.

Allocating and working out the arguments takes several times as long as such kernels run.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from surefoot._backends.triton.card import Card
from surefoot._backends.triton.launcher import Launcher, launch

_T = TypeVar("_T")


class Scratch:
    """A search's buffers and launches. Use it under `Card.in_use`."""

    def __init__(self, card: Card, launcher: Launcher) -> None:
        self._card, self._launcher = card, launcher

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return self._card.empty(*shape, dtype=dtype)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        self._launcher(kernel, grid, *arguments, **options)

    def apply(self, method: Callable[..., Any], *arguments: Any) -> None:
        """Call an in-place method of one of the buffers."""
        method(*arguments)


class _Step(NamedTuple):
    function: Callable[..., Any]
    takes_queries: bool
    """Before its other arguments."""
    arguments: list[Any]


class Recording(Scratch, Generic[_T]):
    """Scratch that is kept. It serves one search at a time, always on the same stream."""

    def __init__(self, card: Card, launcher: Launcher) -> None:
        super().__init__(card, launcher)
        self._steps: list[_Step] = []
        self._held: list[torch.Tensor] = []
        """The steps have only their addresses."""
        self._queries: torch.Tensor | None = None
        self._result: _T | None = None

    def run(self, queries: torch.Tensor, queue: Callable[[Scratch], _T]) -> _T:
        """Returns `queue(self)` the first time. Later it repeats that, for other queries.

        A kernel that reads the queries must take them first, and at any alignment.
        """
        if self._result is None:
            self._steps, self._held, self._queries = [], [], queries
            try:
                self._result = queue(self)
            finally:
                self._queries = None
            return self._result
        for function, takes_queries, arguments in self._steps:
            if takes_queries:
                function(queries, *arguments)
            else:
                function(*arguments)
        return self._result

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        compiled = self._launcher(kernel, grid, *arguments, **options)
        takes_queries = arguments[0] is self._queries
        others = list(arguments[takes_queries:])
        function: Callable[..., Any] = functools.partial(launch, kernel, grid, **options)
        if compiled:
            function = functools.partial(compiled[0], stream=self._card.stream())
            self._held += filter(torch.is_tensor, others)
            # Given a tensor, each launch would ask the driver about its address.
            others = [each.data_ptr() if torch.is_tensor(each) else each for each in others]
            others += compiled[1]
        self._steps.append(_Step(function, takes_queries, others))

    def apply(self, method: Callable[..., Any], *arguments: Any) -> None:
        method(*arguments)
        self._steps.append(_Step(method, False, list(arguments)))
