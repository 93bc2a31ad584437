"""Process-wide settings: `configure` first, then SUREFOOT_<NAME>, then the default."""

import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from surefoot._errors import BadTypeError, BadValueError
from surefoot._util import rocm
from surefoot._util.system import cpu_count
from surefoot._util.validation import as_integer

_configured: dict[str, Any] = {}
granted_threads: ContextVar[int] = ContextVar("surefoot_threads", default=0)
"""The cores that a scheduler has given to the task that is running, if it has said."""

_DEADLINE_SECONDS, _IDLE_SECONDS = 60.0, 300.0
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def _device(value: Any, name: str) -> str:
    if isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value):
        return ",".join(value)
    if not isinstance(value, str):
        raise BadTypeError(f"{name} must be a device's name, or a list of them, not {value!r}")
    return value


def _count(value: Any, name: str) -> int:
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if isinstance(value, str) or as_integer(value, name) < 1:
        raise BadValueError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)


def _switch(value: Any, name: str) -> bool | str:
    word = str(value).lower()
    if word not in (*_YES, *_NO, "auto"):
        error = BadValueError if isinstance(value, str | int) else BadTypeError
        raise error(f"{name} must be true, false or 'auto', not {value!r}")
    return word if word == "auto" else word in _YES


def _seconds(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise BadTypeError(f"{name} must be a number of seconds, not {value!r}")
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    except OverflowError:
        raise BadValueError(f"{name} is beyond float64's range; inf means never") from None
    if not seconds > 0:
        raise BadValueError(f"{name} must be seconds above 0, or inf for never, not {value!r}")
    return seconds


def _queue_count(value: Any, name: str) -> int | str:
    if str(value).lower() == "auto":
        return "auto"
    if str(value) not in ("1", "2"):
        error = BadValueError if isinstance(value, str | numbers.Integral) else BadTypeError
        raise error(f"{name} must be 1, 2 or 'auto', not {value!r}")
    return int(value)


_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "device": _device,
    "threads": _count,
    "isolate": _switch,
    "deadline": _seconds,
    "queues": _queue_count,
    "idle_timeout": _seconds,
    "progress": _switch,
}


def setting(name: str) -> Any:
    """The value in force, or None if the user has set none."""
    if name in _configured:
        return _configured[name]
    variable = f"SUREFOOT_{name.upper()}"
    text = os.environ.get(variable, "").strip()
    return _PARSERS[name](text, variable) if text else None


def threads() -> int:
    """The most threads that one call may use."""
    chosen: int | None = setting("threads")
    if chosen is not None:
        return chosen
    if granted := granted_threads.get():
        return granted
    cores = cpu_count()
    # joblib and most schedulers set this in their workers, so that they do not oversubscribe.
    shared = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(shared)) if shared.isdecimal() and int(shared) else cores


def isolate(by_default: bool) -> bool:
    """Whether a device runs in a worker process."""
    chosen = setting("isolate")
    return chosen if isinstance(chosen, bool) else by_default


def deadline() -> float:
    """The longest that a worker may stay silent during a call, in seconds."""
    return setting("deadline") or _DEADLINE_SECONDS


def idle_timeout() -> float:
    return setting("idle_timeout") or _IDLE_SECONDS


def queues(on_rocm: bool) -> int:
    """The most streams that a backend may use, the current one included."""
    chosen = setting("queues")
    return chosen if isinstance(chosen, int) else 1 if on_rocm else 2


def check_environment() -> None:
    """Refuse a bad SUREFOOT_<NAME> now, not on the day that a job is big enough to read it."""
    for name in _PARSERS:
        setting(name)


def for_worker() -> dict[str, Any]:
    """The settings that backends read, as they stand now."""
    return {"threads": threads(), "queues": setting("queues") or "auto"}


def adopt(settings: Mapping[str, Any]) -> None:
    _configured.update(settings)


class _Restore:
    def __init__(self, names: Sequence[str]) -> None:
        self._before = {name: _configured.get(name) for name in names}

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        for name, value in self._before.items():
            if value is None:
                _configured.pop(name, None)
            else:
                _configured[name] = value


def configure(
    *,
    device: str | Sequence[str] | None = None,
    threads: int | None = None,
    isolate: bool | str | None = None,
    deadline: float | None = None,
    queues: int | str | None = None,
    idle_timeout: float | None = None,
    progress: bool | str | None = None,
) -> _Restore:
    """Change settings for the whole process, or, in a `with` block, until the block ends.

    device: what "auto" stands for: a name, "all", or a list (with commas, in the environment).
    threads: the most CPU threads that one call uses. By default, the cores that the process may
        run on, or its CPU quota or OMP_NUM_THREADS if less.
    isolate: whether devices opened from now on run in a worker process, where a driver's abort or
        hang costs only a DeviceLostError. "auto" isolates wgpu, and ROCm for data from the host.
    deadline: the seconds that a worker may go without finishing any piece of work (60).
    queues: 1 creates no stream beyond the current one; 2 allows one more. "auto" is 1 on ROCm,
        where a second stream can hold an idle card at full load, and 2 elsewhere.
    idle_timeout: the seconds without a call after which a worker ends and frees its device (300).
        The next call brings it back. `math.inf` turns this, or the deadline, off.
    progress: whether a call that has taken two seconds shows a bar on standard error. "auto" shows
        it on a terminal and in a notebook, and True in a log file too.

    Each setting can also come from the environment, as SUREFOOT_<NAME>.
    """
    given = {
        "device": device,
        "threads": threads,
        "isolate": isolate,
        "deadline": deadline,
        "queues": queues,
        "idle_timeout": idle_timeout,
        "progress": progress,
    }
    parsed = {name: _PARSERS[name](v, name) for name, v in given.items() if v is not None}
    if parsed.get("queues") == 1 and rocm.KFD_DEVICE.exists():
        rocm.limit_this_process()  # now, as the program may use torch before it uses surefoot
    restore = _Restore(list(parsed))
    _configured.update(parsed)
    return restore
