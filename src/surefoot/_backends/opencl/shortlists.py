"""From packed queries to shortlists: one scan and one selection, with no wait in between."""

from typing import NamedTuple

import numpy as np

from surefoot._backends.opencl.card import Card, CardArray, Scratch
from surefoot._backends.opencl.memory import USABLE_SHARE, Memory
from surefoot._backends.opencl.scan import (
    MAXIMA_BYTES,
    RUN_BYTES,
    PackedFilter,
    PackedLists,
    PackedQueries,
    PackedRows,
    ScanKernel,
    extra,
    least_runs,
)
from surefoot._backends.opencl.scans import Scans
from surefoot._backends.opencl.sources import CHUNK_WORDS, GROUP, TILE, Extra
from surefoot._protocols.bounds import Precision
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Filter, Request, Shortlist
from surefoot._util.arrays import HostArray

CANARIES = 16
_CANDIDATE_BYTES = 12
# A list is longer before its threshold is raised than after.
_LISTED_PER_CAPACITY = 3
# A word that is fetched for a single use costs about this many operations.
_FETCH = 4
# A scan runs at so many times its least rate, and a fetched byte costs so many operations: between
# what an H100 does, and what cards for games should.
_USUAL_RATE, _BYTE_COST = 3, 2


class _Mask(NamedTuple):
    allowed: HostArray | None
    packed: Memory


class Shortlister:
    """One store's packed copies. `order` holds the stored row at each packed position."""

    def __init__(
        self, card: Card, scans: Scans, scratch: Scratch, measure: Measure, order: Memory
    ) -> None:
        self.order = order
        self.packed: dict[Precision, PackedRows] = {}
        self._card, self._scans, self._scratch, self._measure = card, scans, scratch, measure
        self._masks: dict[bool, _Mask] = {}
        self._labels: tuple[HostArray, Memory] | None = None

    def in_order(self, order: HostArray) -> "Shortlister":
        """For the same rows, with nothing packed."""
        own = self._card.upload(order)
        return Shortlister(self._card, self._scans, self._scratch, self._measure, own)

    def costs(self) -> tuple[float, float, float, int]:
        """`scanned`, `finer`, `fetched` and `width_step` of `CardCosts`."""
        rate, integer = self._card.runtime.rate, "int8" in self.packed
        speedup = self._scans.micro_kernel.speedup if integer else 1
        step = 4 * CHUNK_WORDS["int8"] * integer
        return 1 / (_USUAL_RATE * speedup * rate), max(2, speedup), _BYTE_COST / rate, step

    def batch(self, precision: Precision, k: int, capacity: int, other_bytes: int) -> int:
        """How many queries fit in the workspace, if each takes `other_bytes` besides."""
        rows = self.packed[precision]
        each = MAXIMA_BYTES[rows.precision] * rows.tile_count + 4 * rows.words + 64 + other_bytes
        each += RUN_BYTES * least_runs(rows.tile_count, k)
        each += (_CANDIDATE_BYTES + 8) * _list_size(rows, capacity)
        fitting = int(self._scratch.workspace * USABLE_SHARE) // each
        # Canaries join a batch afterwards, and teams take whole blocks of queries.
        return fitting // TILE * TILE - CANARIES if fitting >= TILE else max(1, fitting * 2 // 3)

    def shortlist(
        self, scratch: Scratch, precision: Precision, queries: PackedQueries, request: Request
    ) -> Shortlist:
        rows, extras = self.packed[precision], _extras(request)
        scan = self._scans.scan(rows.precision, self._measure, rows.chunks, queries.count, extras)
        self._scans.warn_of_fallback()
        allowed = self._mask(rows, request.allowed, extras)
        lower_bounds = passing = None  # these differ each time, so with either nothing is recorded
        if request.has_bounds:
            scratch, lower_bounds = self._scratch, self._scratch.holding(request.lower_bounds)
        if request.filter is not None:
            scratch, passing = self._scratch, self._filter(rows, request.filter, extras)
        if request.tiles is not None:
            scratch = self._scratch
        inputs = (scratch, scan, rows, queries, allowed, passing, lower_bounds, request)
        key = (allowed, request.k, request.capacity, request.caution)
        return scratch.stage("shortlist", key, lambda: self._queue(*inputs))

    def _queue(
        self,
        scratch: Scratch,
        scan: ScanKernel,
        rows: PackedRows,
        queries: PackedQueries,
        allowed: Memory,
        passing: PackedFilter | None,
        lower_bounds: Memory | None,
        request: Request,
    ) -> Shortlist:
        card, count = self._card, queries.count
        kernels = self._scans.selection(rows.precision, self._measure, _extras(request))
        listed = request.tiles and PackedLists.of(scratch, request.tiles)
        runs = scan.runs(listed.mean if listed else rows.tile_count, count, request.k)
        scanned = scan.run(scratch, rows, queries, allowed, runs, request.caution, passing, listed)

        size = _list_size(rows, request.capacity)
        candidates = scratch.take(_CANDIDATE_BYTES * count * size)
        entries, upper_bounds = scratch.take(4 * count * size), scratch.take(4 * count * size)
        counts, thresholds = scratch.take(4 * count), scratch.take(4 * count)
        inputs = (*scanned, self.order, lower_bounds, queries.slacks)
        lists = (candidates, entries, upper_bounds, counts, thresholds)
        rescanned = min(size * GROUP, rows.count) // _LISTED_PER_CAPACITY
        cost = _FETCH * (rescanned * rows.words + 16 * runs)
        sizes = (request.k, request.capacity, size)
        arguments = (*inputs, *lists, *sizes, *extra(passing, listed))
        scratch.launch(kernels["select_rows"], count, cost, arguments)
        return Shortlist(
            np.arange(0, count * size, size),
            CardArray(card, counts, (count,), np.int32),
            CardArray(card, entries, (count * size,), np.int32),
            CardArray(card, upper_bounds, (count * size,), np.float32),
            CardArray(card, thresholds, (count,), np.float32),
            min(request.capacity, size),
        )

    def _mask(self, rows: PackedRows, allowed: HostArray | None, extras: int) -> Memory:
        """The last one is kept, as removed rows bring the same one to every search."""
        kept = self._masks.get(allowed is None)
        if kept is None or kept.allowed is not allowed:
            groups = rows.tile_count * TILE // GROUP
            kept = _Mask(allowed, self._card.allocate(4 * groups))
            bits = None if allowed is None else np.packbits(allowed, bitorder="little")
            stored = None if bits is None else self._scratch.holding(bits)
            kernel = self._scans.selection(rows.precision, self._measure, extras)["pack_filter"]
            arguments = (stored, self.order, kept.packed, rows.count, groups)
            self._card.runtime.launch_threads(kernel, groups, 32 * GROUP, arguments)
            self._masks[allowed is None] = kept
        return kept.packed

    def _filter(self, rows: PackedRows, given: Filter, extras: int) -> PackedFilter:
        card, kept = self._card, self._labels
        if kept is None or kept[0] is not given.groups:
            padded = rows.tile_count * TILE
            kept = given.groups, card.allocate(4 * padded)
            kernel = self._scans.selection(rows.precision, self._measure, extras)["pack_labels"]
            arguments = (card.upload(given.groups), self.order, kept[1], rows.count, padded)
            card.runtime.launch_threads(kernel, padded, 32, arguments)
            self._labels = kept
        return PackedFilter(kept[1], self._scratch.holding(given.named), bool(given.inside))


def _extras(request: Request) -> int:
    filtered, listed = request.filter is not None, request.tiles is not None
    return Extra.FILTERED * filtered | Extra.LISTED * listed


def _list_size(rows: PackedRows, capacity: int) -> int:
    return min(_LISTED_PER_CAPACITY * capacity, rows.tile_count * TILE)
