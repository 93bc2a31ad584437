"""Replaces a file in one step, so that a failure or Ctrl-C leaves the older one whole."""

import errno
import glob
import os
import shutil
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TypeAlias

from surefoot._errors import BadTypeError, BadValueError

if sys.platform != "win32":
    import fcntl

Path: TypeAlias = str | os.PathLike[str]

_DRAFT = ".surefoot-{}.part"
# Windows closes a draft just before it is renamed, and only its age protects it then.
_RENAME_SECONDS = 10


def path_name(path: Path) -> str:
    try:
        return os.fsdecode(path)
    except TypeError:
        raise BadTypeError(f"path must be a file's name, not {type(path).__name__}") from None


def spill_folder() -> str:
    """Where to keep what is too large for memory. /tmp is often held in memory itself."""
    on_disk = "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
    return os.environ.get("TMPDIR") or on_disk


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file, which takes the place of `path` only if the block ends normally.

    The older file is unlinked, never written to, so memory maps of it stay valid.
    """
    name = path_name(path)
    target = os.path.realpath(name)
    if os.path.exists(target):
        if not os.path.isfile(target):
            raise BadValueError(f"{name} is a folder or a device, not a file")
        # A rename asks only the folder's permission, and root has access to everything.
        if not (os.stat(target).st_mode & 0o222 and os.access(target, os.W_OK)):
            raise PermissionError(errno.EACCES, "The file is read-only", name)
    folder = os.path.dirname(target)
    _remove_abandoned_drafts(folder)
    try:
        with _new_draft(folder) as file:
            with suppress(FileNotFoundError):  # before any private data is in it
                _copy_permissions(target, file.name)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()
            os.replace(file.name, target)
    except OSError as error:
        if error.errno:
            error.filename = name
        raise


@contextmanager
def _new_draft(folder: str) -> Iterator[IO[bytes]]:
    """It is locked while it is open, which tells other saves that its writer is alive."""
    while True:
        draft = os.path.join(folder, _DRAFT.format(os.urandom(6).hex()))
        try:
            with open(draft, "x+b") as file:
                if sys.platform != "win32":
                    with suppress(OSError):  # without locks, no draft is ever removed
                        fcntl.flock(file, fcntl.LOCK_EX)
                if os.path.exists(draft):  # else another save found it before it was locked
                    yield file
                    return
        finally:
            with suppress(OSError):
                os.unlink(draft)


def _remove_abandoned_drafts(folder: str) -> None:
    for name in glob.glob(_DRAFT.format("*"), root_dir=folder):
        draft = os.path.join(folder, name)
        with suppress(OSError):  # it is in use, or someone else's
            if sys.platform == "win32":  # where an open file cannot be removed
                if time.time() - os.path.getmtime(draft) > _RENAME_SECONDS:
                    os.unlink(draft)
            elif stat.S_ISREG(os.lstat(draft).st_mode):
                with open(draft, "r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(draft)


def _copy_permissions(target: str, draft: str) -> None:
    """The owner, the group, the mode and, on Linux, the access control list."""
    old = os.stat(target)
    if sys.platform != "win32":
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):
                os.chown(draft, owner, group)
        new = os.stat(draft)
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            message = (
                f"{target} belongs to {old.st_uid}:{old.st_gid}, which this user cannot keep; "
                f"the new file belongs to {new.st_uid}:{new.st_gid}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=5)
    shutil.copystat(target, draft)
    os.utime(draft)
