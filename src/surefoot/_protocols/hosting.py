"""How code in the caller's process builds things beside a backend, which may be in a worker."""

import contextvars
import math
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

from surefoot._util.arrays import HostArray

# Two pieces are made while a third is uploaded.
PIECE_BYTES, PIECES_AT_ONCE = 16 << 20, 3


class Feed(NamedTuple):
    """A large array that goes to a device a piece at a time, and is never whole on the host."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    make: Callable[[int, HostArray], None]
    """make(start, piece) writes the entries from `start` on. It gives the same values each time,
    and runs in the caller's process, on several threads."""
    take: Callable[[Any, Any, int, HostArray], None]
    """take(backend, target, start, piece) runs beside the backend. It must not keep the piece."""

    def pieces(
        self, scratch: HostArray | None = None
    ) -> Generator[tuple[int, HostArray], None, None]:
        """Each start and piece, which lasts until the next is asked for.

        Pieces that fit are made in `scratch`, which is (PIECES_AT_ONCE, PIECE_BYTES) uint8.
        """
        count, *rest = self.shape
        entry_bytes = self.dtype.itemsize * math.prod(rest)
        step = min(count, max(1, PIECE_BYTES // entry_bytes))
        if scratch is None or entry_bytes > PIECE_BYTES:
            scratch = np.empty((PIECES_AT_ONCE, step * entry_bytes), np.uint8)

        def made(start: int) -> tuple[int, HostArray]:
            shape = (min(step, count - start), *rest)
            piece: HostArray = np.ndarray(
                shape, self.dtype, scratch[start // step % PIECES_AT_ONCE].data
            )
            self.make(start, piece)
            return start, piece

        if step == count:
            yield made(0)
            return
        with ThreadPoolExecutor(PIECES_AT_ONCE - 1, "surefoot-feed") as pool:
            ahead: deque[Future[tuple[int, HostArray]]] = deque()
            for start in range(0, count, step):
                ahead.append(pool.submit(contextvars.copy_context().run, made, start))
                if len(ahead) == PIECES_AT_ONCE:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()


class Host(Protocol):
    """Where a backend is. A `Device` is one, and gives the rules for what may be passed."""

    def host(self, factory: Callable[..., Any], *arguments: Any, feed: Feed | None = None) -> Any:
        """Build `factory(backend, *arguments)` beside the backend, and give it the `feed`."""

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(backend, *arguments)`."""

    def shared(self, size: int) -> tuple[HostArray, Any]:
        """Bytes that both sides can write: here, and as an argument. It saves two copies a call."""


class LocalHost:
    """A backend in this process."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def host(self, factory: Callable[..., Any], *arguments: Any, feed: Feed | None = None) -> Any:
        target = factory(self.backend, *arguments)
        if feed is not None:
            for start, piece in feed.pieces():
                feed.take(self.backend, target, start, piece)
        return target

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.backend, *arguments)

    def shared(self, size: int) -> tuple[HostArray, Any]:
        memory = np.empty(size, np.uint8)
        return memory, memory
