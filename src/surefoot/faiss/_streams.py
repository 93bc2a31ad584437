"""FAISS's readers and writers of bytes, and the parsing of an index that arrives through one."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from struct import calcsize
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from surefoot._errors import BadValueError
from surefoot._util.arrays import HostArray
from surefoot._util.files import Path, path_name, spill_folder
from surefoot.faiss._conventions import FaissError
from surefoot.faiss._vectors import ByteVector
from surefoot.formats._faiss import FlatIndex, parse_flat_index
from surefoot.formats._source import Source

BLOCK_BYTES = 1 << 20


class IOWriter(ABC):
    @abstractmethod
    def write_bytes(self, b: bytes) -> int:
        """Write them all, and return how many that is."""


class IOReader(ABC):
    @abstractmethod
    def read_bytes(self, totsz: int) -> bytes:
        """So many bytes; fewer only where the stream ends."""


class PyCallbackIOWriter(IOWriter):
    """Calls a function, such as a file's `write`, with at most `bs` bytes at a time."""

    def __init__(self, callback: Callable[[bytes], Any], bs: int = BLOCK_BYTES) -> None:
        self.callback, self.bs = callback, bs

    def write_bytes(self, b: bytes) -> int:
        for start in range(0, len(b), self.bs):
            self.callback(b[start : start + self.bs])
        return len(b)


class PyCallbackIOReader(IOReader):
    """Asks a function, such as a file's `read`, for at most `bs` bytes at a time."""

    def __init__(self, callback: Callable[[int], bytes], bs: int = BLOCK_BYTES) -> None:
        self.callback, self.bs = callback, bs

    def read_bytes(self, totsz: int) -> bytes:
        found = bytearray()
        while len(found) < totsz and (piece := self.callback(min(self.bs, totsz - len(found)))):
            found += piece
        return bytes(found)


class BufferedIOWriter(IOWriter):
    """An index is written in large pieces anyway, so this holds nothing back."""

    def __init__(self, writer: IOWriter, bsz: int = BLOCK_BYTES) -> None:
        self.writer, self.bsz = writer, bsz

    def write_bytes(self, b: bytes) -> int:
        return self.writer.write_bytes(b)


class BufferedIOReader(IOReader):
    """An index is read in large pieces anyway, so this reads nothing ahead."""

    def __init__(self, reader: IOReader, bsz: int = BLOCK_BYTES) -> None:
        self.reader, self.bsz = reader, bsz

    def read_bytes(self, totsz: int) -> bytes:
        return self.reader.read_bytes(totsz)


class VectorIOWriter(IOWriter):
    """Gathers the bytes in `data`."""

    def __init__(self) -> None:
        self.data = ByteVector()

    def write_bytes(self, b: bytes) -> int:
        self.data._pieces.append(np.frombuffer(bytes(b), np.uint8))
        return len(b)


class VectorIOReader(IOReader):
    """Reads `data`, from position `rp` on."""

    def __init__(self) -> None:
        self.data, self.rp = ByteVector(), 0

    def read_bytes(self, totsz: int) -> bytes:
        found = self.data._array()[self.rp : self.rp + totsz].tobytes()
        self.rp += len(found)
        return found


class FileIOWriter(IOWriter):
    """Empties the file, and then adds to it. It keeps nothing open."""

    def __init__(self, fname: Path) -> None:
        self.name = path_name(fname)
        with as_faiss_errors(), open(self.name, "wb"):
            pass

    def write_bytes(self, b: bytes) -> int:
        with as_faiss_errors(), open(self.name, "ab") as file:
            return file.write(b)


class FileIOReader(IOReader):
    """It keeps nothing open."""

    def __init__(self, fname: Path) -> None:
        self.name, self._position = path_name(fname), 0
        self.read_bytes(0)  # A missing file is reported now.

    def read_bytes(self, totsz: int) -> bytes:
        with as_faiss_errors(), open(self.name, "rb") as file:
            file.seek(self._position)
            found = file.read(totsz)
        self._position += len(found)
        return found


@contextmanager
def as_faiss_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, BadValueError) as error:
        raise FaissError(str(error)) from error


@contextmanager
def parsed_stream(reader: IOReader) -> Iterator[FlatIndex]:
    """The next index of a stream, of which nothing more is read. Its rows last for the block."""
    with as_faiss_errors(), tempfile.TemporaryFile(dir=spill_folder()) as file:
        yield parse_flat_index(_StreamSource(reader, file))


@contextmanager
def parsed_bytes(data: Any) -> Iterator[FlatIndex]:
    """The index that these bytes are. Its rows last for the block."""
    with as_faiss_errors(), tempfile.TemporaryFile(dir=spill_folder()) as file:
        file.write(np.ascontiguousarray(data).data if isinstance(data, np.ndarray) else data)
        yield parse_flat_index(Source("the serialized index", "", file))


class _StreamSource(Source):
    """Copies a stream to a file, only as far as the parser asks for it."""

    def __init__(self, reader: IOReader, file: IO[bytes]) -> None:
        super().__init__("the stream", "", file)
        self._reader = reader

    def bytes_at(self, offset: int, count: int) -> bytes:
        self._fetch(offset + count)
        return super().bytes_at(offset, count)

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        self._fetch(offset + calcsize(layout))
        return super().unpack(layout, offset)

    def map(
        self, offset: int, dtype: DTypeLike, shape: tuple[int, ...], order: Literal["C", "F"] = "C"
    ) -> HostArray:
        self._fetch(offset + prod(shape) * np.dtype(dtype).itemsize)
        return super().map(offset, dtype, shape, order)

    def _fetch(self, end: int) -> None:
        self.file.seek(self.size)
        while self.size < end:
            if not (piece := self._reader.read_bytes(min(BLOCK_BYTES, end - self.size))):
                break
            self.size += self.file.write(piece)
        self.file.flush()
