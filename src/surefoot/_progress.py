"""Lets a caller, such as a progress bar, follow a long call without a public argument."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[int, int], None]

_listener: ContextVar[Listener | None] = ContextVar("surefoot_progress", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Call `listener(done, total)` as calls made by this thread advance."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def advance(done: int, total: int) -> None:
    """Tell the current listener, if there is one, how far the call has come."""
    listener = _listener.get()
    if listener is not None:
        listener(done, total)
