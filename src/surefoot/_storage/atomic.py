"""Replaces a file in one step, so that a failure or Ctrl-C leaves the older one whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TypeAlias

from surefoot._errors import BadTypeError, BadValueError

Path: TypeAlias = str | os.PathLike[str]


def path_name(path: Path) -> str:
    try:
        return os.fsdecode(path)
    except TypeError:
        raise BadTypeError(f"path must be a file's name, not {type(path).__name__}") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file, which takes the place of `path` only if the block ends normally.

    The older file is unlinked, never written to, so memory maps of it stay valid.
    """
    name = path_name(path)
    target = os.path.realpath(name)
    if os.path.exists(target) and not os.path.isfile(target):
        raise BadValueError(f"{name} is a folder or a device, not a file")
    draft = os.path.join(os.path.dirname(target), f".surefoot-{os.urandom(6).hex()}.part")
    try:
        with open(draft, "x+b") as file:
            with suppress(FileNotFoundError):  # before any private data is in it
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.errno:
            error.filename = name
        raise
    finally:
        with suppress(OSError):
            os.unlink(draft)
