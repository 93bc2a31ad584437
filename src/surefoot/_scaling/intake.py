"""Checks and copies rows that stay on the host, on several threads and in bounded memory."""

import mmap
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from surefoot._arrays import HostArray
from surefoot._errors import OutOfMemoryError
from surefoot._inputs import check_values
from surefoot._settings import threads

# With smaller pieces the threads spend their time waiting for Python's lock.
_VALUES_PER_PIECE, _PIECES_PER_TURN, _MOST_THREADS = 1 << 20, 4, 16


def check(rows: HostArray, label: str, first_row: int) -> None:
    _by_pieces(rows, lambda at, piece: check_values(piece, label, first_row + at))


def copy(rows: HostArray) -> HostArray:
    result = np.empty(rows.shape, rows.dtype)
    _by_pieces(rows, lambda at, piece: np.copyto(result[at : at + len(piece)], piece))
    return result


def spill(rows: HostArray) -> HostArray:
    """A copy in a file without a name, which the system may page out, and frees with the array."""
    step = max(1, _VALUES_PER_PIECE // rows.shape[1])
    folder = os.environ.get("TMPDIR") or _on_disk()
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            for start in range(0, len(rows), step):
                file.write(np.ascontiguousarray(rows[start : start + step]).data)
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise OutOfMemoryError(
            f"a copy of the rows is over the memory limit, and cannot be written to {folder}: "
            f"{error}; pass copy=False or a memory map, or set TMPDIR"
        ) from error
    return np.frombuffer(mapped, rows.dtype).reshape(rows.shape)


def _on_disk() -> str:
    """/tmp is often held in memory."""
    return "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()


def _by_pieces(rows: HostArray, job: Callable[[int, HostArray], object]) -> None:
    """If several pieces raise, the first one's error is the caller's."""
    step = max(1, _VALUES_PER_PIECE // rows.shape[1])
    turns = range(0, len(rows), step * _PIECES_PER_TURN)

    def turn(first: int) -> None:
        for at in range(first, min(len(rows), first + turns.step), step):
            job(at, rows[at : at + step])

    if len(turns) == 1:
        turn(0)
        return
    with ThreadPoolExecutor(min(threads(), _MOST_THREADS)) as pool:
        list(pool.map(turn, turns))
