"""Work that a call would have to do anyway, begun early on another thread."""

import atexit
import contextvars
import logging
import os
import threading
from collections.abc import Callable

# A thread that is inside a driver when the interpreter ends can crash it, and a forked child
# would inherit its work half done. A driver that hangs is waited for only so long.
_PATIENCE_SECONDS = 10.0

_log = logging.getLogger("surefoot")
_running: set[threading.Thread] = set()


def begin_early(work: Callable[[], object]) -> threading.Thread | None:
    """A failure is only logged, as the call that needs the work will meet it again."""

    def run() -> None:
        try:
            work()
        except Exception as error:
            _log.info("work that was begun early failed: %s", error)
        finally:
            _running.discard(thread)

    context = contextvars.copy_context()
    thread = threading.Thread(None, context.run, "surefoot-early", (run,), daemon=True)
    _running.add(thread)
    try:
        thread.start()
    except RuntimeError:  # the process may have no more threads
        _running.discard(thread)
        return None
    return thread


@atexit.register
def _wait_for_all() -> None:
    while others := [t for t in _running.copy() if t is not threading.current_thread()]:
        if others[0].is_alive():
            others[0].join(_PATIENCE_SECONDS)
        _running.discard(others[0])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_all)
