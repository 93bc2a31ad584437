"""Rows in host memory, with the native core's integer and float32 scans."""

from typing import Any

import numpy as np

import surefoot._native as _native
from surefoot._backends.cpu.shortcut import DenseShortcut
from surefoot._backends.host import SHARE_TO_BEAT_SCAN, TILE_ROWS, PackedRows
from surefoot._backends.host_tree import HostTreeStore
from surefoot._errors import DeviceFaultError
from surefoot._protocols.bounds import MOST_DIMS, Normalization, Precision
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import (
    Filter,
    Nearest,
    Prepared,
    Request,
    Shortcut,
    Shortlist,
)
from surefoot._util.arrays import Array, HostArray
from surefoot._util.settings import threads
from surefoot._util.validation import peak_range

# Below this, int8 lists so many more rows that its four times fewer instructions gain nothing.
_INTEGERS_FROM_DIMS = 9
_WORKSPACE = 256 << 20
# While its block is scanned, a list may be twice its capacity; then it is copied once.
_BYTES_PER_CANDIDATE = 24
# A dense scan is the quicker up to so many rows, and so many more for each neighbour. It divides
# only the queries among threads, and needs these bytes for each row, at the least.
_DENSE_ROWS, _DENSE_ROWS_PER_NEIGHBOUR, _DENSE_QUERIES, _DENSE_BYTES = 4096, 64, 16, 64
# Up to this, what int8 leaves in doubt costs a dense scan more than int16's longer rows do.
_DENSE_INT16_DIMS = 24
# In terms of the formula, the time of another scan's Python steps, and of listing a row.
_TERMS_PER_CALL, _TERMS_PER_ROW = 1 << 20, 64


def precisions(kernel: Any, measure: Measure, dims: int) -> list[Precision]:
    """The scans for such rows, cheapest first."""
    offered: list[Precision] = ["float32"]
    if measure.by_product and dims >= _INTEGERS_FROM_DIMS:
        offered[:0] = ["int8", "int16"] if kernel.has_int16 else ["int8"]
    return [precision for precision in offered if dims <= MOST_DIMS[precision]]


def dense_precisions(kernel: Any, measure: Measure, dims: int) -> list[Precision]:
    offered = precisions(kernel, measure, dims)
    return offered[1:] if "int16" in offered and dims <= _DENSE_INT16_DIMS else offered


def spare_keys(rows: int, dims: int) -> float:
    """How many keys by the formula take the time that a dense integer scan saves over the next."""
    return (rows / 25 + 1) * dims / (dims + 80)


class CpuStore(HostTreeStore):
    def __init__(
        self, kernel: Any, rows: Array, ids: HostArray | range, measure: Measure, copy: bool
    ) -> None:
        super().__init__(kernel, rows, ids, measure, copy, plain_codes=False)
        self._packed: dict[Precision, tuple[PackedRows, HostArray]] = {}
        self._groups: tuple[HostArray, HostArray] | None = None

    def pack(self, normalization: Normalization, precision: Precision) -> None:
        packed = self.pack_rows(normalization, precision)
        self._packed[precision] = packed, _visiting_order(len(packed.tiles))

    def batch(self, precision: Precision, k: int, capacity: int, queries: int) -> int:
        per_query = _BYTES_PER_CANDIDATE * capacity + 8 * self.rows.shape[1]
        return max(1, self._scratch // per_query)

    def shortcut(self, most_queries: int, dense: bool) -> Shortcut:
        stored = (self._kernel, self.rows, self._ids, self.measure)
        peaks = peak_range(self.rows.shape[1])
        search: Shortcut = _native.Shortcut(*stored, most_queries, *peaks).search
        return DenseShortcut(self, search, self._packed.keys()) if dense else search

    def shortlist(self, prepared: Prepared, request: Request) -> Shortlist:
        rows, visit = self._packed[prepared.precision]
        queries = prepared.codes
        return Shortlist(
            *self._kernel.shortlist(
                self.format(prepared.precision),
                *(self.order, rows.codes, rows.bias, rows.tiles, visit),
                *(queries.codes, queries.start, queries.factors),
                *(request.k, request.capacity, request.caution),
                *(request.lower_bounds, request.allowed),
                request.filter and self._in_packed_order(request.filter),
                threads(),
            )
        )

    def dense_scans(self, k: int, queries: int) -> tuple[Precision, ...]:
        count, dims = self.rows.shape
        most = min(_DENSE_ROWS + _DENSE_ROWS_PER_NEIGHBOUR * k, self._scratch // _DENSE_BYTES)
        if queries < _DENSE_QUERIES or count > most:
            return ()
        if k == 1 and _native.suits_nearest_row(self.measure, count, dims, queries):
            return ("float32",)
        # int8 leaves the formula two or three times k rows more than the other scans do. With the
        # coarser codes of narrow sums, that grows to six times in 1,536 dimensions (Zen 3).
        further = k * max(3, dims / 256 if self._kernel.narrow_sums else 0)
        offered = dense_precisions(self._kernel, self.measure, dims)
        spare = spare_keys(count, dims)
        return tuple(each for each in offered if each != "int8" or spare > further)

    def scan_dense(
        self, queries: HostArray, precision: Precision, allowed: HostArray | None, k: int
    ) -> tuple[Nearest, HostArray]:
        (count, dims), rows = self.rows.shape, self._packed[precision][0]
        # The formula over all rows reads them in blocks, which is several times quicker for each.
        spare = 2 * spare_keys(count, dims) if precision != "float32" else count / 4
        spare += _TERMS_PER_CALL / (len(queries) * (dims + _TERMS_PER_ROW))
        nearest = Nearest(np.empty((len(queries), k)), np.empty((len(queries), k), np.int64))
        settled = np.empty(len(queries), bool)
        try:
            _native.dense_search(
                *(self._kernel, self.format(precision), *self._normalization),
                *(self.rows, self._ids, self.order, rows.codes, rows.bias, rows.tiles),
                *(queries, k, 2 * k + 16 + int(spare), allowed, self._scratch),
                *(*nearest, settled, threads()),
            )
        except IndexError as error:
            raise DeviceFaultError(str(error)) from None
        return nearest, settled

    def formula_beats_scans(self, queries: HostArray) -> bool:
        return self._share_of_terms(queries) <= SHARE_TO_BEAT_SCAN

    @property
    def _scratch(self) -> int:
        return min(_WORKSPACE, self.workspace)

    def _in_packed_order(self, given: Filter) -> Filter:
        known = self._groups
        if known is None or known[0] is not given.groups:
            packed = np.pad(given.groups[self.order], (0, -len(self.order) % TILE_ROWS), "edge")
            known = self._groups = given.groups, packed
        return given._replace(groups=known[1])


def _visiting_order(tiles: int) -> HostArray:
    """Shuffled, so that no data can beat the running threshold on every tile.

    The first tiles go early: in many dimensions they hold most of the neighbours, and a tight
    threshold saves work on the rest. So does a sample of the others, for data whose neighbours are
    about as long as their queries.
    """
    random = np.random.default_rng(0)
    rank = np.minimum(np.arange(tiles) / tiles, random.random(tiles))
    stage = np.searchsorted([1 / 64, 1 / 8], rank)
    return np.argsort(stage + random.random(tiles)).astype(np.int32)
