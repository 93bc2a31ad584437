"""Holds NumPy's BLAS to the `threads` setting."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from surefoot._locks import Lock
from surefoot._settings import setting

_lock = Lock()
# The limit is the whole process's, so the last call to leave is the one that lifts it.
_limits: list[Any] = []
_users = 0


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def blas_threads() -> Iterator[None]:
    """Changes nothing unless the user has set `threads`."""
    global _users
    most = setting("threads")
    if most is None:
        yield
        return
    with _lock:
        if not _users:
            _limits.append(_libraries().limit(limits=most))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limits.pop().restore_original_limits()
