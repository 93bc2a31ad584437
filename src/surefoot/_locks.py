"""A lock that a forked child finds open, even if a thread that it did not inherit held it."""

import os
import threading
import weakref


class Lock:
    """Re-entrant."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def _open_all() -> None:
    for lock in _locks:
        if lock._lock.acquire(blocking=False):  # free, or held by the thread that forked
            lock._lock.release()
        else:
            lock._lock = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_all)
