"""The CPU backend: int8 and float32 scans in the native core."""

from typing import Any

import numpy as np

from surefoot._backends.blas import DriverlessBackend
from surefoot._backends.cpu.bits import BitSearch
from surefoot._backends.host import TILE_ROWS, HostStore, PackedRows, choose_kernel, packed_bytes
from surefoot._native import Shortcut as Search
from surefoot._protocols.bounds import Normalization, Precision
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import (
    Filter,
    Footprint,
    Limits,
    Prepared,
    Request,
    Scan,
    Shortcut,
    Shortlist,
)
from surefoot._util.arrays import Array, HostArray
from surefoot._util.settings import threads
from surefoot._util.validation import peak_range

_WORKSPACE, _LEAST_WORKSPACE, _AMPLE_WORKSPACE = 256 << 20, 32 << 10, 64 << 20
# An id, a place in the order, and two words while rows are sorted or filtered.
_BYTES_PER_ROW = 28
# While its block is scanned, a list may be twice its capacity; then it is copied once.
_BYTES_PER_CANDIDATE = 24

# Re-ranking a row costs about 128 float32 scans of it, or four direct comparisons (100
# dimensions, Xeon with AVX-512). An overflowed query leaves its scan, so it costs little.
_INT8 = Scan("int8", capacity_share=1 / 128, least=256, most=4096, max_failure_rate=0.8)
_FLOAT32 = Scan("float32", capacity_share=1 / 8, least=256, most=1 << 17, max_failure_rate=0.9)
# Below this, int8 lists so many more rows that its four times fewer instructions gain nothing.
_INT8_FROM_DIMS = 9


class CpuBackend(BitSearch, DriverlessBackend):
    def __init__(self, kernel: str | None = None) -> None:
        self.kernel = choose_kernel(kernel)

    def limits(self, measure: Measure, dims: int) -> Limits:
        coarse = measure.by_product and dims >= _INT8_FROM_DIMS
        scans = (_INT8, _FLOAT32) if coarse else (_FLOAT32,)
        return Limits(scans, rows=(1 << 31) - TILE_ROWS, work=2e11 * threads(), trivial_work=2e5)

    def footprint(self, measure: Measure, dims: int, dtype: str) -> Footprint:
        packed = packed_bytes(dims, self.kernel.deepest)
        return Footprint(_BYTES_PER_ROW, packed, _LEAST_WORKSPACE, _AMPLE_WORKSPACE)

    def store(
        self, rows: Array, ids: HostArray | range, measure: Measure, copy: bool
    ) -> "CpuStore":
        return CpuStore(self.kernel, rows, ids, measure, copy)


class CpuStore(HostStore):
    def __init__(
        self, kernel: Any, rows: Array, ids: HostArray | range, measure: Measure, copy: bool
    ) -> None:
        codes = kernel.narrow_sums, kernel.row_offset, kernel.deepest
        super().__init__(kernel, rows, ids, measure, copy, *codes)
        self._packed: dict[Precision, tuple[PackedRows, HostArray]] = {}
        self._groups: tuple[HostArray, HostArray] | None = None

    def pack(self, normalization: Normalization, precision: Precision) -> None:
        packed = self.pack_rows(normalization, precision)
        self._packed[precision] = packed, _visiting_order(len(packed.tiles))

    def batch(self, precision: Precision, k: int, capacity: int, queries: int) -> int:
        per_query = _BYTES_PER_CANDIDATE * capacity + 8 * self.rows.shape[1]
        return max(1, min(_WORKSPACE, self.workspace) // per_query)

    def shortcut(self, most_queries: int) -> Shortcut:
        stored = (self._kernel, self.rows, self._ids, self.measure)
        search: Shortcut = Search(*stored, most_queries, *peak_range(self.rows.shape[1])).search
        return search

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
