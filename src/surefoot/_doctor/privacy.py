"""Takes out of a report whatever would name a person or a machine.

The doctor asks for no such thing, but drivers' errors and environment variables may hold them.
"""

import contextlib
import getpass
import platform
import re
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar, cast

_T = TypeVar("_T")

# Default accounts and hosts. They name nobody, and the doctor needs the words.
_GENERIC = re.compile(
    "amd|apple|auto|cpu|cuda|debian|doctor|gpu|intel|jax|linux|localhost|nvidia|python|render|rocm"
    "|opencl|pyopencl|root|surefoot|test|torch|triton|ubuntu|user|video|wgpu|worker|xpu",
    re.IGNORECASE,
)
_SYSTEM_FOLDERS = ("/dev/", "/sys/", "/proc/")
_WORD = r"[^\s/\\'\":,;()]+"
# A folder's name may be a few words.
_PATH = re.compile(
    rf"(?<![\w.)/])(?:[A-Za-z]:|~)?[/\\]+(?:{_WORD}(?: {_WORD}){{0,2}}[/\\]+)+{_WORD}"
)
_UUID = re.compile(
    r"\b(?:GPU|MIG)-[0-9a-f-]{8,}|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I
)
_SERIAL = re.compile(r"(serial(?: ?(?:number|no\.?))?\s*[:=]?\s*)(?=\S*\d)[\w-]+", re.I)
# Terminal escapes, marks that reverse text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]+")


class Scrubber:
    def __init__(self) -> None:
        node = platform.node()
        names = {node: "HOST", node.partition(".")[0]: "HOST"}
        self._home = ""
        with contextlib.suppress(OSError, KeyError, RuntimeError, ImportError):  # no account
            names[getpass.getuser()] = "USER"
        with contextlib.suppress(RuntimeError):
            self._home = str(Path.home()).rstrip("/\\")
        self._names = [
            (re.compile(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", re.I), label)
            for name, label in sorted(names.items(), key=lambda pair: -len(pair[0]))
            if len(name) > 1 and not _GENERIC.fullmatch(name)
        ]

    def text(self, text: str) -> str:
        text = _UNPRINTABLE.sub(" ", text)
        if self._home:  # first, as it may hold spaces
            text = re.sub(rf"(?<![\w/]){re.escape(self._home)}(?![\w-])", "~", text)
        text = _PATH.sub(_shorten, text)
        text = _SERIAL.sub(r"\1SERIAL", _UUID.sub("UUID", text))
        for pattern, label in self._names:
            text = pattern.sub(label, text)
        return text

    def __call__(self, value: _T) -> _T:
        """A copy, with every string in it scrubbed, other than the doctor's own keys."""
        return cast(_T, self._scrub(value))

    def _scrub(self, value: Any) -> Any:
        if isinstance(value, str) and not isinstance(value, Enum):
            return self.text(value)
        if isinstance(value, list):
            return [self._scrub(each) for each in value]
        if isinstance(value, dict):
            return {key: self._scrub(each) for key, each in value.items()}
        if is_dataclass(value) and not isinstance(value, type):
            names = (field.name for field in fields(value) if field.name != "check")
            return replace(value, **{name: self._scrub(getattr(value, name)) for name in names})
        return value


def _shorten(path: re.Match[str]) -> str:
    if path[0].startswith(_SYSTEM_FOLDERS):
        return path[0]
    return ".../" + re.split(r"[/\\]", path[0])[-1]
