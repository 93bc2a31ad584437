"""The rows that a segment is built from."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from surefoot._errors import OutOfMemoryError
from surefoot._protocols.metrics import Measure
from surefoot._util.arrays import Array, HostArray, on_host, release_pages
from surefoot._util.copying import copied
from surefoot._util.files import spill_folder
from surefoot._util.settings import threads
from surefoot._util.validation import check_values

# With smaller pieces the threads spend their time waiting for Python's lock.
_VALUES_PER_PIECE, _MOST_THREADS = 1 << 20, 16


@dataclass(frozen=True, eq=False)
class Source:
    """Rows that never change. `label` and `first_row` say where they came from, for errors."""

    rows: Array
    ids: HostArray | range
    measure: Measure
    label: str = "data"
    first_row: int = 0
    groups: HostArray | None = None
    """(rows,) int64."""

    def part(self, span: range) -> "Source":
        cut = slice(span.start, span.stop)
        first_row = self.first_row + span.start
        groups = None if self.groups is None else self.groups[cut]
        return Source(self.rows[cut], self.ids[cut], self.measure, self.label, first_row, groups)

    def check(self, release: bool = False) -> None:
        """Refuse the first row that cannot be searched. `release` keeps no page of a map."""
        pieces = self._pieces() if on_host(self.rows) else [self]
        if len(pieces) == 1:
            check_values(self.rows, self.label, self.first_row)
            if release:
                release_pages(self.rows)
            return
        with ThreadPoolExecutor(min(threads(), _MOST_THREADS)) as pool:
            list(pool.map(lambda piece: piece.check(release), pieces))

    def copied(self) -> "Source":
        return replace(self, rows=copied(self.rows))

    def spilled(self) -> "Source":
        """A copy in an unnamed file, which the system may page out, and frees with the array."""
        folder = spill_folder()
        try:
            with tempfile.TemporaryFile(dir=folder) as file:
                for piece in self._pieces():
                    file.write(np.ascontiguousarray(piece.rows).data)
                file.flush()
                mapped = np.memmap(file, self.rows.dtype, "r", 0, self.rows.shape)
        except OSError as error:
            raise OutOfMemoryError(
                f"a copy of the rows is over the memory limit, and cannot be written to {folder}: "
                f"{error}; pass copy=False or a memory map, or set TMPDIR"
            ) from error
        return replace(self, rows=np.asarray(mapped))

    def _pieces(self) -> list["Source"]:
        whole, step = range(len(self.rows)), max(1, _VALUES_PER_PIECE // self.rows.shape[1])
        return [self.part(whole[start : start + step]) for start in whole[::step]]
