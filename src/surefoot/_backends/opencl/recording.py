"""Queues the launches of a small search again, for other queries of the same shape.

Taking buffers and setting arguments is a third of the time of one query (H200).
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from surefoot._backends.leases import Lease, Pool
from surefoot._backends.opencl.card import SLACK_BYTES, Card, CardArray, Scratch
from surefoot._backends.opencl.runtime import Kernel
from surefoot._util.arrays import HostArray

_T = TypeVar("_T")

_MOST_QUERIES = 8


class _Launch(NamedTuple):
    kernel: Kernel
    workgroups: int
    cost: float
    arguments: Sequence[Any]
    """They are set in the kernel already, and are held here so that their buffers stay its own."""


class _Stage(NamedTuple):
    key: Hashable
    launches: list[_Launch]
    result: Any


class Recording(Scratch):
    """Scratch whose stages are kept. One search at a time has it."""

    def __init__(self, card: Card, like: HostArray) -> None:
        super().__init__(card)
        self.queries = CardArray(card, self.take(like.nbytes + SLACK_BYTES), like.shape, like.dtype)
        self._stages: dict[str, _Stage] = {}
        self._launches: list[_Launch] = []

    def launch(
        self, kernel: Kernel, workgroups: int, cost: float, arguments: Sequence[Any]
    ) -> None:
        own = self._card.runtime.copy_of(kernel)
        super().launch(own, workgroups, cost, arguments)
        self._launches.append(_Launch(own, workgroups, cost, arguments))

    def stage(self, name: str, key: Hashable, queue: Callable[[], _T]) -> _T:
        kept = self._stages.get(name)
        if kept is None or kept.key != key:
            self._launches = []
            result = queue()
            self._stages[name] = _Stage(key, self._launches, result)
            return result
        for kernel, workgroups, cost, _ in kept.launches:
            self._card.runtime.launch(kernel, workgroups, cost, ())
        return kept.result  # type: ignore[no-any-return]


class Recordings:
    """One store's. Thread-safe."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._pool: Pool[Recording] = Pool()

    def lease(self, queries: HostArray, precision: str) -> Lease[Recording] | None:
        """A recording that holds these queries, or None if they are too many."""
        if len(queries) > _MOST_QUERIES:
            return None
        shape = (len(queries), queries.dtype, precision)
        lease = self._pool.lease(shape, lambda: Recording(self._card, queries))
        self._card.transfers.write(lease.value.queries.memory, queries)
        return lease
