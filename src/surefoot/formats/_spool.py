"""Collects rows that have to be decoded, in memory while they are few and on disk after that."""

import tempfile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

# Beyond this the rows go to a nameless temporary file, so their size is limited by the disk alone.
MEMORY_BYTES = 256 << 20
# How many values a reader decodes at a time.
BLOCK_VALUES = 1 << 20


def block_rows(width: int) -> int:
    return max(1, BLOCK_VALUES // max(1, width))


class Spool:
    """A matrix that grows with what was really read, never with what a header promised."""

    def __init__(self) -> None:
        self.count = 0
        self._like: NDArray[Any] = np.empty((0, 0))
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    def append(self, block: NDArray[Any]) -> None:
        """Add rows. Every block that has any must have the same width and dtype."""
        if not self.count:
            self._like = np.empty((0, *block.shape[1:]), block.dtype)
        self.count += len(block)
        raw = np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
        if self._file is None and len(self._memory) + len(raw) > MEMORY_BYTES:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `finish`
            self._file.write(self._memory)
            self._memory = bytearray()
        if self._file is None:
            self._memory += raw
        else:
            self._file.write(raw)

    def finish(self) -> NDArray[Any]:
        shape = (self.count, *self._like.shape[1:])
        if self._file is None:
            return np.frombuffer(self._memory, self._like.dtype).reshape(shape)
        with self._file as file:
            file.flush()
            return np.memmap(file, self._like.dtype, "r", 0, shape)
