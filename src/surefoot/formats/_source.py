"""An open input file that can be mapped, whether it came as a file, a pipe or an archive."""

import bz2
import errno
import gzip
import lzma
import os
import re
import shutil
import stat
import struct
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from pathlib import PurePath
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from surefoot._errors import BadValueError
from surefoot._util.files import path_name, spill_folder

_UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


class Source:
    """A seekable file, with reads that check its real size before they trust a header."""

    def __init__(self, name: str, suffix: str, file: IO[bytes], path: str | None = None) -> None:
        """`path` is where other libraries find the same bytes, if anywhere."""
        self.path = path
        self.name = name
        self.suffix = suffix
        self.file = file
        self.size = file.seek(0, os.SEEK_END)

    def error(self, problem: str) -> BadValueError:
        return BadValueError(f"{self.name}: {problem}")

    def bytes_at(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes; fewer where the file ends."""
        self.file.seek(offset)
        return self.file.read(count)

    @contextmanager
    def as_path(self) -> Iterator[str]:
        """For a library that opens files only by name."""
        if self.path is not None:
            yield self.path
            return
        with tempfile.TemporaryDirectory(dir=spill_folder(), ignore_cleanup_errors=True) as folder:
            with open(os.path.join(folder, "copy"), "wb") as copy:
                self.file.seek(0)
                shutil.copyfileobj(self.file, copy)
            yield copy.name

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        """The header fields at `offset`, laid out as for `struct`."""
        size = struct.calcsize(layout)
        if offset + size > self.size:
            raise self.error(f"the file is cut short: it ends in a header, at {self.size:,} bytes")
        return struct.unpack(layout, self.bytes_at(offset, size))

    def map(
        self, offset: int, dtype: DTypeLike, shape: tuple[int, ...], order: Literal["C", "F"] = "C"
    ) -> NDArray[Any]:
        """A read-only array over the file's own bytes. It stays valid once the file is closed."""
        dtype = np.dtype(dtype)
        extent = " x ".join(f"{side:,}" for side in shape)
        if any(not 0 <= side < 2**56 for side in shape):
            raise self.error(f"the header is damaged: it gives a size of {extent}")
        end = offset + prod(shape) * dtype.itemsize
        if end > self.size:
            raise self.error(
                f"the file is cut short: its header promises {extent} {dtype.name} values, which "
                f"take {end:,} bytes, but it holds {self.size:,}"
            )
        if end == offset:
            return np.empty(shape, dtype)
        return np.memmap(self.file, dtype, "r", offset, shape, order)


@contextmanager
def open_source(path: str | os.PathLike[str]) -> Iterator[Source]:
    """Open `path`. A pipe or a compressed file is first copied to a nameless temporary file."""
    name = path_name(path)
    if os.path.isdir(name):  # Windows would say that permission is denied.
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
    with open(name, "rb") as file, _as_source(name, file) as source:
        yield source


@contextmanager
def open_standard_input() -> Iterator[Source]:
    """What is left of standard input, as bytes."""
    if sys.stdin is None:
        raise BadValueError("standard input is closed")
    # Asked to map descriptor 0, Python on Windows maps fresh zeros.
    with open(os.dup(sys.stdin.fileno()), "rb") as file:
        start = file.tell() if _is_regular(file) else None
        with _as_source("standard input", file) as source:
            yield source
    if start is not None:  # A file can be read twice, as in `surefoot knn - - < a.npy`.
        os.lseek(sys.stdin.fileno(), start, os.SEEK_SET)


def _is_regular(file: IO[bytes]) -> bool:
    return stat.S_ISREG(os.fstat(file.fileno()).st_mode)


def suffix_of(name: str) -> str:
    """In lower case, and before any .gz, or the .crop_nb_N of big-ann-benchmarks."""
    pure = PurePath(re.sub(r"\.crop_nb_\d+", "", name.lower()))
    return PurePath(pure.stem).suffix if pure.suffix in _UNPACKERS else pure.suffix


@contextmanager
def _as_source(name: str, file: IO[bytes]) -> Iterator[Source]:
    pure = PurePath(name.lower())
    unpacker = _UNPACKERS.get(pure.suffix)
    path = file.name if isinstance(file.name, str) else None
    with ExitStack() as stack:
        if unpacker or not _is_regular(file) or file.tell():
            copy = stack.enter_context(tempfile.TemporaryFile(dir=spill_folder()))
            try:
                shutil.copyfileobj(unpacker(file) if unpacker else file, copy)
            except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
                if getattr(error, "errno", None):  # The disk's fault, not the archive's.
                    raise
                raise BadValueError(
                    f"{name}: the {pure.suffix} file is cut short or damaged ({error})"
                ) from error
            copy.flush()
            file, path = copy, None
        source = Source(name, suffix_of(name), file, path)
        if not source.size:
            raise source.error("the file is empty")
        yield source
