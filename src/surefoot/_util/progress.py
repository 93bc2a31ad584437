"""Reports how far a long call has come, to a progress bar or a worker's parent."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from surefoot._util.locks import Lock
from surefoot._util.settings import setting

Listener = Callable[[int, int | None], None]

# Work that ends sooner than this shows no bar.
_DELAY_SECONDS, _CALL_DELAY_SECONDS = 1.0, 2.0
# A log file keeps every redraw, so it gets far fewer of them than a terminal.
_LOG_INTERVAL_SECONDS = 10.0

_opening = Lock()
_listener: ContextVar[Listener | None] = ContextVar("surefoot_progress", default=None)
_portion: ContextVar[tuple[float, float, int] | None] = ContextVar("surefoot_portion", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Call `listener(done, total)` as calls made by this thread advance."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def advance(done: int, total: int | None) -> None:
    """Tell the current listener, if there is one, how far the call has come."""
    listener = _listener.get()
    if listener is not None:
        listener(done, total)


class Portion:
    """A block of code that takes a call from `start` to `stop` of its `total`.

    With no total, the two are shares of the portion around it, if there is one.
    """

    def __init__(self, start: float, stop: float, total: int | None = None) -> None:
        self._span = None if total is None else (start, stop, total)
        if total is None and (outer := _portion.get()):
            first, length = outer[0], outer[1] - outer[0]
            self._span = first + start * length, first + stop * length, outer[2]

    def __enter__(self) -> None:
        self._token = _portion.set(self._span)
        advance_portion(0)

    def __exit__(self, *exception: object) -> None:
        _portion.reset(self._token)


def advance_portion(share: float) -> None:
    """Tell the listener that this share of the current `Portion` is done."""
    if span := _portion.get():
        advance(int(span[0] + share * (span[1] - span[0])), span[2])


class CallBar:
    """A library call's bar, as the setting `progress` asks. A short call pays next to nothing.

    Inside a `with` block it listens to `advance`. If the caller listens already, it passes that on.
    """

    def __init__(self, unit: str) -> None:
        self._unit, self._started, self._outer = unit, time.monotonic(), _listener.get()
        self._bar: Any = None

    def advance(self, done: int, total: int | None) -> None:
        if self._outer is not None:
            self._outer(done, total)
        elif self._bar is not None:
            _show(self._bar, done, total)
        elif done != total and time.monotonic() - self._started >= _CALL_DELAY_SECONDS:
            wanted = setting("progress")
            if wanted is True or (wanted is not False and _is_live()):
                with _opening:  # several devices' threads may get here together
                    if self._bar is None:
                        self._bar = _new_bar(None, self._unit, initial=done, total=total)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> None:
        self._token = _listener.set(self.advance)

    def __exit__(self, *exception: object) -> None:
        _listener.reset(self._token)
        self.close()


@contextmanager
def progress_bar(
    description: str | None, unit: str | None = " queries", shown: bool = True
) -> Iterator[None]:
    """For commands and loops: show how far the calls inside have come, in a log file too.

    With no `unit`, the bar shows a percentage and times, but no counts. One with no description
    is a loop's, and waits longer before it writes to a log file.
    """
    delay = _DELAY_SECONDS if _is_live() or description else _LOG_INTERVAL_SECONDS
    hidden = not shown or setting("progress") is False
    with _new_bar(description, unit, delay=delay, disable=hidden) as bar:
        with listening(lambda done, total: _show(bar, done, total)):
            yield
        if description and bar.total:  # a command may have done the last part in another way
            _show(bar, bar.total, bar.total)


def _is_live() -> bool:
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


def _new_bar(
    description: str | None, unit: str | None, disable: bool = False, **options: Any
) -> Any:
    from tqdm import tqdm

    return tqdm(
        desc=description,
        unit=unit or "",
        bar_format=None if unit else "{l_bar}{bar}| [{elapsed}<{remaining}]",
        miniters=0,
        file=sys.stderr,
        leave=not _is_live(),
        dynamic_ncols=_is_live(),
        disable=disable or sys.stderr is None,
        **options,
    )


def _show(bar: Any, done: int, total: int | None) -> None:
    bar.total = total
    if bar.update(done - bar.n) and not _is_live():
        bar.mininterval = _LOG_INTERVAL_SECONDS
