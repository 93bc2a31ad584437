"""Keeps what a small search has prepared, for the next search of the same shape."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_T = TypeVar("_T")

_MOST_SHAPES = 4


class Lease(Generic[_T]):
    """Hands its value back when the last reference goes."""

    def __init__(self, value: _T, home: list[_T]) -> None:
        self.value, self._home = value, home

    def __del__(self) -> None:
        self._home.append(self.value)


class Pool(Generic[_T]):
    """Values for the last few shapes, each of which one search at a time has. Thread-safe."""

    def __init__(self) -> None:
        self._unused: dict[Hashable, list[_T]] = {}

    def lease(self, shape: Hashable, make: Callable[[], _T]) -> Lease[_T]:
        if (home := self._unused.get(shape)) is None:
            home = []
            self._unused = dict([*self._unused.items(), (shape, home)][-_MOST_SHAPES:])
        try:
            value = home.pop()
        except IndexError:
            value = make()
        return Lease(value, home)

    def clear(self) -> None:
        self._unused = {}
