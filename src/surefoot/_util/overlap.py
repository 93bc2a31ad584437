"""Runs two jobs at once, so that a card computes for one while the host works for the other."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

from surefoot._util import progress
from surefoot._util.arrays import Array, current_stream

_T = TypeVar("_T")


def overlapped(first: Callable[[], _T], second: Callable[[], _T], tensor: Array) -> list[_T]:
    """Both use this thread's stream on the tensor's card. Only the first reports progress.

    If it raises, as at Ctrl-C, the second is stopped the next time that it advances.
    """
    stream, ended = current_stream(tensor), threading.Event()

    def stop_if_ended(done: int, total: int | None) -> None:
        if ended.is_set():
            raise CancelledError

    def run_second() -> _T:
        with stream, progress.listening(stop_if_ended):
            return second()

    with ThreadPoolExecutor(1, "surefoot-overlap") as pool:
        try:
            other = pool.submit(contextvars.copy_context().run, run_second).result
        except RuntimeError:  # the process may have no more threads
            other = second  # type: ignore[assignment]
        try:
            return [first(), other()]
        finally:
            ended.set()
