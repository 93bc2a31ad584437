"""Collects rows that have to be decoded, in memory while they are few and on disk after that."""

import tempfile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from surefoot._util.arrays import release_pages
from surefoot._util.files import spill_folder

# Beyond this the rows go to a nameless temporary file, so their size is limited by the disk alone.
MEMORY_BYTES = 256 << 20
# How many values a reader decodes at a time.
BLOCK_VALUES = 1 << 20


def block_rows(width: int) -> int:
    return max(1, BLOCK_VALUES // max(1, width))


class Spool:
    """A matrix that grows with what was really read, never with what a header promised."""

    def __init__(self, memory_bytes: int | None = None) -> None:
        self._most = MEMORY_BYTES if memory_bytes is None else min(memory_bytes, MEMORY_BYTES)
        self.count = 0
        self._like: NDArray[Any] = np.empty((0, 0))
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    def append(self, block: NDArray[Any]) -> None:
        """Add rows. Every block that has any must have the same width."""
        if not self.count:
            self._like = np.empty((0, *block.shape[1:]), block.dtype)
        elif not len(block):
            return
        elif not np.can_cast(block.dtype, self._like.dtype):
            self._widen(np.result_type(block.dtype, self._like.dtype))
        self.count += len(block)
        raw = np.ascontiguousarray(block, self._like.dtype).reshape(-1).view(np.uint8).data
        if self._file is None and len(self._memory) + len(raw) > self._most:
            self._file = tempfile.TemporaryFile(dir=spill_folder())  # noqa: SIM115 - see `finish`
            self._file.write(self._memory)
            self._memory = bytearray()
        if self._file is None:
            self._memory += raw
        else:
            self._file.write(raw)

    def _widen(self, dtype: np.dtype[Any]) -> None:
        """Store the rows again in a dtype that holds them all, which can happen but a few times."""
        rows = self.finish()
        self.count, self._memory, self._file = 0, bytearray(), None
        step = block_rows(rows[0].size)
        for start in range(0, len(rows), step):
            self.append(rows[start : start + step].astype(dtype))
            release_pages(rows[start : start + step])

    def finish(self) -> NDArray[Any]:
        shape = (self.count, *self._like.shape[1:])
        if self._file is None:
            return np.frombuffer(self._memory, self._like.dtype).reshape(shape)
        with self._file as file:
            file.flush()
            return np.memmap(file, self._like.dtype, "r", 0, shape)
