"""Process-wide settings: `configure` first, then SUREFOOT_<NAME>, then the default."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from surefoot._errors import BadTypeError, BadValueError
from surefoot._inputs import as_integer

_configured: dict[str, Any] = {}


def _device(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise BadTypeError(f"{name} must be a device's name, not {value!r}")
    return value


def _count(value: Any, name: str) -> int:
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if isinstance(value, str) or as_integer(value, name) < 1:
        raise BadValueError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)


_PARSERS: dict[str, Callable[[Any, str], Any]] = {"device": _device, "threads": _count}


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
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # joblib and most schedulers set this in their workers, so that they do not oversubscribe.
    shared = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores or 1, int(shared)) if shared.isdecimal() and int(shared) else cores or 1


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


def configure(*, device: str | None = None, threads: int | None = None) -> _Restore:
    """Change settings for the whole process, or, in a `with` block, until the block ends.

    device: what "auto" stands for.
    threads: the most CPU threads that one call uses. By default, the cores that the process may
        run on, or OMP_NUM_THREADS if that is less.

    Each setting can also come from the environment, as SUREFOOT_<NAME>.
    """
    given = {"device": device, "threads": threads}
    parsed = {name: _PARSERS[name](v, name) for name, v in given.items() if v is not None}
    restore = _Restore(list(parsed))
    _configured.update(parsed)
    return restore
