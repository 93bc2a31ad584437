"""Vectors without their zeros, for the formula on a card.

Sparse rows that share no column with a query have keys that differ only by rounding, so no scan can
tell them apart. A term whose two values are zero changes no bit of a key, and can be left out.

Each vector has a list for each of the formula's partial sums. All are in one int32 array, in units
of 16 bytes. It begins with the unit at which each list starts, [vector][partial sum], and at which
the last one ends. A unit of a list is a column, four unused bytes, and the widened value.
"""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from surefoot._protocols.metrics import PARTIALS, Measure, fixed_sum
from surefoot._util.arrays import Array, HostArray, computable, is_tensor, to_host
from surefoot._util.locks import Lock

_Own = TypeVar("_Own")
_UNIT = np.dtype([("column", "i4"), ("unused", "i4"), ("value", "f8")])
# A list counts as a value. At this share the copy takes a byte for each value of the matrix.
_MOST_SHARE, _MOST_UNITS = 1 / 16, 1 << 28
_SAMPLED_VECTORS, _VALUES_AT_ONCE = 16, 1 << 23
MOST_ROWS_TO_BEAT_SCANS = 1 << 15
"""A card's scan is far quicker for each row, but a query that ties costs it as much as the sparse
formula over so many (`benchmarks/tied_data.py`, H200)."""
QUERIES_WORTH_A_COPY = 64
"""The copy is made on the host, which may take a download of all the rows."""


class SparseCopy(Generic[_Own]):
    """Of a store's rows. It is made once enough sparse queries have needed the formula."""

    def __init__(self, rows: Array, measure: Measure, upload: Callable[[HostArray], _Own]) -> None:
        self._rows, self._measure, self._upload = rows, measure, upload
        self.is_possible = rows.shape[1] * _MOST_SHARE > PARTIALS
        """A store under a memory limit turns this off."""
        self._own: _Own | None = None
        self._wanted = 0
        self._lock = Lock()

    @functools.cached_property
    def _seems_sparse(self) -> bool:
        return _sample_is_sparse(self._rows)

    def beats_scans(self, queries: Array) -> bool:
        """As `SparseStore.formula_beats_scans`."""
        suits = self.is_possible and len(self._rows) <= MOST_ROWS_TO_BEAT_SCANS
        return suits and self._seems_sparse and _sample_is_sparse(queries)

    def beside(self, queries: Array) -> tuple[_Own, HostArray] | None:
        """The lists of the rows and of these finite queries. None unless both are sparse."""
        if not (self.is_possible and self._seems_sparse):
            return None
        if (lists := sparse_lists(queries, self._measure)) is None:
            return None
        with self._lock:
            self._wanted += len(queries)
            if self.is_possible and self._own is None and self._wanted >= QUERIES_WORTH_A_COPY:
                self.is_possible = False  # also if memory runs out, so that a retry needs none
                if (rows := sparse_lists(self._rows, self._measure)) is not None:
                    self._own, self.is_possible = self._upload(rows), True
        return None if self._own is None else (self._own, lists)


def sparse_lists(matrix: Array, measure: Measure) -> HostArray | None:
    """None if too few of the values are zero."""
    count, dims = matrix.shape
    room = min(int(_MOST_SHARE * count * dims), _MOST_UNITS) - PARTIALS * count
    parts, step = [], max(1, _VALUES_AT_ONCE // dims)
    for first in range(0, count, step):
        places, values = _nonzero(computable(matrix[first : first + step]))
        if (room := room - len(places)) < 0:
            return None
        parts.append((places + first * dims, values))
    places, values = map(np.concatenate, zip(*parts, strict=True))
    vectors, columns = np.divmod(places, dims)
    lists = vectors * PARTIALS + columns % PARTIALS
    if measure is Measure.CHORD:  # as `widen`: bincount adds in the order of its input
        partial = np.bincount(lists, values * values, count * PARTIALS)
        values /= np.sqrt(fixed_sum(partial.reshape(count, PARTIALS)))[vectors]
    first_unit = count * PARTIALS // 4 + 1
    units, order = np.zeros(first_unit + len(values), _UNIT), lists.argsort(kind="stable")
    units["column"][first_unit:], units["value"][first_unit:] = columns[order], values[order]
    words = units.view(np.int32)
    starts = words[: count * PARTIALS + 1]
    starts[1:] = np.bincount(lists, minlength=count * PARTIALS).cumsum()
    starts += first_unit
    return words


def _sample_is_sparse(matrix: Array) -> bool:
    sample = to_host(matrix[:: -(-len(matrix) // _SAMPLED_VECTORS)])
    return bool(np.count_nonzero(sample) <= _MOST_SHARE * sample.size)


def _nonzero(block: Array) -> tuple[HostArray, HostArray]:
    """Places in C order, and the float64 values there."""
    if is_tensor(block):
        flat = block.double().reshape(-1)
        places = flat.nonzero()[:, 0]
        return to_host(places), to_host(flat[places])
    places = np.flatnonzero(block != 0)  # which is many times quicker for booleans
    return places, block.take(places).astype(np.float64)
