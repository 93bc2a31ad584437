"""Lets a worker's parent tell long work from a hang."""

from collections.abc import Callable

_send: Callable[[], None] | None = None


def beat() -> None:
    """Say that a piece of device work has finished. Backends call it after each wait.

    In a worker it restarts the deadline, which therefore bounds silence and not the whole job. It
    raises KeyboardInterrupt there if the caller has been interrupted. Elsewhere it does nothing.
    """
    if _send is not None:
        _send()


def send_beats_to(send: Callable[[], None]) -> None:
    """Called once, by a worker as it starts."""
    global _send
    _send = send


def in_worker() -> bool:
    return _send is not None
