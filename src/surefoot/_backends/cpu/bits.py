"""Binary rows in the native core: the bit-sliced scan, and the formula on listed rows."""

import functools
from typing import Any

import numpy as np

from surefoot._backends.host import choose_kernel
from surefoot._native import bits as native
from surefoot._protocols.bits import BitRequest
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Footprint, Limits, Ranges, Within
from surefoot._util.arrays import HostArray, aligned_empty
from surefoot._util.locks import Lock
from surefoot._util.settings import threads

_TILE: int = native.TILE_ROWS
_ANY_NUMBER = 1 << 40
# Slicing the rows costs about as much as comparing them with this many queries (benchmarks/bits.py,
# Xeon with AVX-512). Fewer rows would leave much of their planes empty.
_QUERIES_WORTH_SLICING, _FEWEST_SLICED_ROWS = 16, 2 * _TILE
# An id, the same in the planes' order, a place in that order, a bit count, a group, and scratch.
_BYTES_PER_ROW = 48
_LEAST_WORKSPACE, _AMPLE_WORKSPACE = 32 << 10, 64 << 20

_any_kernel = functools.cache(choose_kernel)


class BitSearch:
    """Makes a backend with a native `kernel` a `BitSearcher`."""

    kernel: Any

    def bit_limits(self, dims: int) -> Limits:
        return Limits((), rows=(1 << 31) - _TILE, work=1e11 * threads())

    def bit_footprint(self, dims: int) -> Footprint:
        return Footprint(dims + 8 + _BYTES_PER_ROW, {}, _LEAST_WORKSPACE, _AMPLE_WORKSPACE)

    def bit_store(
        self, rows: HostArray, ids: HostArray | range, measure: Measure
    ) -> "HostBitStore":
        return HostBitStore(rows, ids, measure, self.kernel)


class HostBitStore:
    """A `BitStore`. It slices its rows once enough queries have come to repay that."""

    def __init__(
        self, rows: HostArray, ids: HostArray | range, measure: Measure, kernel: Any = None
    ) -> None:
        self._kernel = kernel or _any_kernel()
        self._rows, self._measure = _readable(rows), measure
        self._ids = np.arange(ids.start, ids.stop) if isinstance(ids, range) else ids
        self._sliceable = len(rows) >= _FEWEST_SLICED_ROWS and 8 * rows.shape[1] <= native.MOST_BITS
        self._planes: _Planes | None = None
        self._queries, self._slicing = 0, Lock()

    def scan(self, queries: HostArray, request: BitRequest) -> Within | None:
        count = len(queries)
        if self._planes is None and self._sliceable:
            with self._slicing:
                self._queries += count
                if self._planes is None and self._queries >= _QUERIES_WORTH_SLICING:
                    self._planes = _Planes(self._kernel, self._rows, self._ids)
        if self._planes is not None:
            return self._planes.scan(queries, request, self._measure)
        everything = np.zeros(count, np.int64), np.full(count, len(self._rows), np.int64), None
        return self._compare(queries, everything, request)

    def compare(self, queries: HostArray, ranges: Ranges, request: BitRequest) -> Within | None:
        return self._compare(queries, ranges, request)

    def _compare(
        self, queries: HostArray, ranges: tuple[HostArray | None, ...], request: BitRequest
    ) -> Within | None:
        asked = _native_request(request, self._measure, request.filter and request.filter.groups)
        stored = self._kernel, self._rows, self._ids, request.allowed
        found = native.compare(*stored, _readable(queries), *ranges, asked, threads())
        return None if found is None else Within(*found)


class _Planes:
    """Rows in the order of (bit count, id), so that a tile's bounds are tight."""

    def __init__(self, kernel: Any, rows: HostArray, ids: HostArray) -> None:
        counts = count_bits(rows, kernel)
        narrow = counts.astype(np.min_scalar_type(8 * rows.shape[1]))  # these sort by radix
        if (ids[1:] > ids[:-1]).all():
            order = np.argsort(narrow, kind="stable")
        else:
            order = np.lexsort((ids, narrow))
        self._kernel, self._order = kernel, order.astype(np.int32)
        self._counts, self._ids = counts[order], ids[order]
        self._lowest_ids = np.minimum.reduceat(self._ids, np.arange(0, len(rows), _TILE))
        planes = len(self._lowest_ids) * (-(-rows.shape[1] // 8) * 64 + 1)
        self._planes = aligned_empty((planes * _TILE // 64,), np.uint64)
        native.slice(kernel, rows, self._order, self._planes, threads())
        self._everything = self._as_planes(np.ones(len(rows), bool))
        self._latest: tuple[HostArray, HostArray] | None = None
        self._groups: HostArray | None = None

    def scan(self, queries: HostArray, request: BitRequest, measure: Measure) -> Within | None:
        if request.filter and self._groups is None:
            self._groups = request.filter.groups[self._order]
        asked = _native_request(request, measure, request.filter and self._groups)
        stored = self._kernel, self._planes, self._counts, self._ids, self._lowest_ids
        allowed = self._allowed(request.allowed)
        found = native.scan(*stored, allowed, _readable(queries), asked, threads())
        return None if found is None else Within(*found)

    def _allowed(self, allowed: HostArray | None) -> HostArray:
        if allowed is None:
            return self._everything
        latest = self._latest
        if latest is None or latest[0] is not allowed:
            latest = self._latest = allowed, self._as_planes(allowed[self._order])
        return latest[1]

    def _as_planes(self, mask: HostArray) -> HostArray:
        padded = np.append(mask, np.zeros(-len(mask) % _TILE, bool))
        return np.packbits(padded, bitorder="little").view(np.uint64)


def count_bits(rows: HostArray, kernel: Any = None) -> HostArray:
    """How many bits each row has set, as int32."""
    counts = np.empty(len(rows), np.int32)
    native.count_bits(kernel or _any_kernel(), _readable(rows), counts, threads())
    return counts


def unpack(rows: HostArray, weights: HostArray) -> HostArray:
    """A byte for each bit: its row's uint8 weight if it is set, and otherwise 0."""
    unpacked = np.empty((len(rows), 8 * rows.shape[1]), np.uint8)
    native.unpack(_readable(rows), weights, unpacked, threads())
    return unpacked


def least_scores(
    row_counts: HostArray, weights: HostArray, query_counts: HostArray, keys: HostArray
) -> HostArray:
    """(2, m): the least score of a row whose Jaccard key is at most each query's, and below it.

    A row with `row_counts[j]` bits set scores `weights[j]` for each bit that it has in common with
    the query. The counts are int32, and the rows' ascend. Infinity means that no row is so near.
    """
    scores = np.empty((2, len(keys)))
    native.least_scores(row_counts, weights, query_counts, keys, scores, threads())
    return scores


def _readable(rows: HostArray) -> HostArray:
    return rows if rows.strides[1] == 1 else np.ascontiguousarray(rows)


def _native_request(request: BitRequest, measure: Measure, groups: Any) -> Any:
    named, inside = request.filter[1:] if request.filter else (None, False)
    room = -1 if request.room is None else min(request.room, _ANY_NUMBER)
    k = request.k or _ANY_NUMBER
    return native.Request(measure, k, request.limits, room, groups, named, inside)
