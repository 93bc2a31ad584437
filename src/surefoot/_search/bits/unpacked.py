"""Binary rows on a device that scans bytes. docs/exactness.md has the proof.

Each set bit becomes a small integer, which int8 holds without loss, in an ordinary `Segment`.
"""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from surefoot._devices.host_bits import count_bits, least_scores, unpack
from surefoot._errors import OutOfMemoryError
from surefoot._protocols.backend import Filler, SearchBackend
from surefoot._protocols.bits import UNPACKED_MEASURE, BitStore, bit_limits
from surefoot._protocols.hosting import PIECE_BYTES
from surefoot._protocols.search import Nearest, Ranges
from surefoot._search.bits.packed import PackedSegment, as_answer, request_for
from surefoot._search.budget import MemoryBudget, fits_on_host
from surefoot._search.reductions import Answer, Collector, Radius, Reduction, TopK
from surefoot._search.segment import Segment
from surefoot._search.source import Source
from surefoot._search.stats import Stats
from surefoot._util import heartbeat
from surefoot._util.arrays import Array, HostArray, beside, is_tensor, take, to_host
from surefoot._util.failures import host_errors
from surefoot._util.locks import Lock

# Scans keep only the leading bits of their sums, so a set bit is as large as int8 allows.
_SET, _LARGEST_BYTE = 127, 255
_BIT_VALUES = np.array([128, 64, 32, 16, 8, 4, 2, 1], np.uint8)
# Rows with fewer bits than this share of the median all get the top weight, which leaves the
# others' weights finer.
_SHARE_OF_MEDIAN = 1 / 8
# The first try lists so many more rows than k, and each further one so many times as many.
_SPARE_ROWS, _SPARE_SHARE, _GROWTH = 16, 1 / 2, 4
# Queries to a batch. All these are from benchmarks/bits.py, on an H200.
_BATCH, _BATCHES_AT_ONCE = 1 << 14, 3


class _UnpackedSegment:
    """Packed rows on the host, and a `Segment` of the same rows with a byte for each bit."""

    def __init__(
        self,
        backend: SearchBackend,
        source: Source,
        weights: HostArray,
        budget: MemoryBudget | None,
    ) -> None:
        self._backend, self._rows = backend, source.rows
        self._on_device = is_tensor(backend.place(source.rows[:1]))
        rows, measure = self._unpacked_rows(weights), UNPACKED_MEASURE[source.measure]
        self._segment = Segment(backend, replace(source, rows=rows, measure=measure), False, budget)

    def read(self, positions: HostArray | range) -> Array:
        return take(self._rows, positions)

    def _unpacked(self, packed: Array, weights: HostArray) -> Array:
        if not self._on_device:
            return unpack(to_host(packed), weights)
        packed = self._backend.place(packed)
        bits = (packed[:, :, None] & beside(_BIT_VALUES, packed)).clamp_(max=1)
        return bits.reshape(len(packed), -1).mul_(beside(weights, packed)[:, None])

    def _unpacked_rows(self, weights: HostArray) -> Array:
        backend, (count, dims) = self._backend, self._rows.shape
        if not self._on_device and isinstance(backend, Filler):
            own = backend.reserve((count, 8 * dims), "uint8")
            step = max(1, PIECE_BYTES // (8 * dims))
            for at in range(0, count, step):
                backend.fill(own, at, unpack(self._rows[at : at + step], weights[at : at + step]))
            return own
        if not self._on_device and not fits_on_host(8 * count * dims):
            raise OutOfMemoryError("the rows do not fit in the host's memory, a byte for each bit")
        return self._unpacked(self._rows, weights)


class HammingSegment(_UnpackedSegment):
    """A `Searcher`. The squared distance is `_SET` squared for each differing bit, exactly."""

    def __init__(self, backend: SearchBackend, source: Source, budget: MemoryBudget | None) -> None:
        super().__init__(backend, source, np.full(len(source.rows), _SET, np.uint8), budget)

    def search(
        self, queries: Array, reduction: Reduction[Answer], allowed: HostArray | None
    ) -> tuple[Answer, Stats]:
        scaled: Any = reduction
        if isinstance(scaled, Radius):
            scaled = replace(scaled, limit=float(np.floor(scaled.limit)) * _SET**2)
        elif scaled.known is not None:
            scaled = replace(scaled, known=scaled.known * _SET**2)
        unpacked = self._unpacked(queries, np.full(len(queries), _SET, np.uint8))
        answer, stats = self._segment.search(unpacked, scaled, allowed)
        # torch divides by multiplying with the reciprocal, which may miss the whole number.
        return answer._replace(keys=(answer.keys / _SET**2).round()), stats


class JaccardSegment(_UnpackedSegment):
    """A `Searcher`. The device lists candidates by a score, and the host applies the formula.

    A row's score is the bits that it has in common with the query, times a whole weight that falls
    as the root of its bit count. That order is nearly Jaccard's, and tells exactly which scores a
    nearer row could have.
    """

    def __init__(
        self, backend: SearchBackend, source: Source, budget: MemoryBudget | None, store: BitStore
    ) -> None:
        counts, ids = count_bits(source.rows), source.ids
        self._store, self._packed, self._budget = store, PackedSegment(source, store), budget
        weights = _weights_by_count(counts)
        self._counts = np.flatnonzero(np.bincount(counts)).astype(np.int32)
        self._weights = weights[self._counts]
        self._pairs = bit_limits(backend, source.measure, source.rows.shape[1]).pairs
        # The device knows a row by the rank of its id, which settles ties alike.
        self._ids, self._by_id = ids, None
        ranks: HostArray | range = range(len(ids))
        if not isinstance(ids, range) and not (ids[1:] > ids[:-1]).all():
            self._by_id = np.argsort(ids)
            ranks = np.empty(len(ids), np.int64)
            ranks[self._by_id] = np.arange(len(ids))
        super().__init__(backend, replace(source, ids=ranks), weights[counts], budget)

    def search(
        self, queries: Array, reduction: Reduction[Answer], allowed: HostArray | None
    ) -> tuple[Answer, Stats]:
        queries, stats = to_host(queries), Stats()
        counts, answers = count_bits(queries), reduction.collector(len(queries))
        # An empty query scores 0 with every row. Its answer follows from the rows' bit counts.
        if len(at := np.flatnonzero(counts == 0)):
            answer, stats = self._packed.search(queries[at], reduction.for_queries(at), allowed)
            answers.keep(at, answer, np.ones(len(at), bool))
        if len(at := np.flatnonzero(counts)):
            settle: Any = self._settle_nearest if reduction.k else self._settle_within
            settle(queries, counts, at, reduction, allowed, answers, stats)
        return answers.result(), stats

    def _settle_within(
        self,
        queries: HostArray,
        counts: HostArray,
        at: HostArray,
        radius: Radius,
        allowed: HostArray | None,
        answers: Collector[Any],
        stats: Stats,
    ) -> None:
        """A radius search has one limit, so each query is scaled until that limit suits it."""
        queries, request = take(queries, at), request_for(radius, len(at))
        needed = self._least_scores(counts[at], request.limits)[0]
        least = _LARGEST_BYTE * needed.min()
        scales = np.ceil(least / np.maximum(needed, 1)).clip(min=1).astype(np.uint8)
        listing = replace(radius.for_queries(at), limit=-least)
        listed, scanned = self._segment.search(self._unpacked(queries, scales), listing, allowed)
        stats.add(scanned)
        starts = np.cumsum(listed.counts) - listed.counts
        ranges = Ranges(starts, listed.counts, self._positions(listed.ids))
        found = self._store.compare(queries, ranges, request)
        answers.keep(at, as_answer(found, radius), np.ones(len(at), bool))

    def _settle_nearest(
        self,
        queries: HostArray,
        counts: HostArray,
        at: HostArray,
        top: TopK,
        allowed: HostArray | None,
        answers: Collector[Nearest],
        stats: Stats,
    ) -> None:
        """Lists ever more candidates for the queries that are not certified, and at last all."""
        live = len(self._rows) if allowed is None else int(np.count_nonzero(allowed))
        size = first = top.k + max(_SPARE_ROWS, int(_SPARE_SHARE * top.k))
        bounds, recording = request_for(top, len(queries)).limits, Lock()

        def settle(batch: HostArray) -> HostArray:
            """Returns the queries that are not certified."""
            some, part = take(queries, batch), replace(top.for_queries(batch), known=bounds[batch])
            listed, scanned = self._list(some, counts[batch], part, min(size, live), allowed)
            answer, certified = self._certify(some, counts[batch], part, listed)
            certified |= size >= live
            bounds[batch] = np.minimum(bounds[batch], answer.keys[:, -1])
            with recording:
                answers.keep(batch, answer, certified)
                stats.add(scanned)
            return np.asarray(batch[~certified])

        while len(at):
            before = stats.retried
            at = np.concatenate(self._in_batches(settle, at, min(size, live)))
            # The queries that the scan itself retried are mostly the same ones.
            stats.retried = max(stats.retried, before + len(at)) if size == first else before
            size *= _GROWTH

    def _in_batches(
        self, job: Callable[[HostArray], HostArray], at: HostArray, size: int
    ) -> list[HostArray]:
        """Several at once keep the device busy while the host works.

        But a budget covers only one, and a worker hears an interrupt only on its own thread.
        """
        most = min(self._pairs // size, self._budget.queries(size) if self._budget else _BATCH)
        batches = np.array_split(at, -(-len(at) // max(1, most)))
        if len(batches) == 1 or self._budget or heartbeat.in_worker():
            return list(map(job, batches))
        context = contextvars.copy_context()

        def run(batch: HostArray) -> HostArray:
            with host_errors():  # NumPy 1 keeps its settings for each thread
                return context.copy().run(job, batch)

        with ThreadPoolExecutor(_BATCHES_AT_ONCE, "surefoot-jaccard") as pool:
            return list(pool.map(run, batches))

    def _list(
        self, queries: HostArray, counts: HostArray, top: TopK, size: int, allowed: HostArray | None
    ) -> tuple[Nearest, Stats]:
        """The ranks of the `size` rows that score highest, and minus the last one's score."""
        bounds, known = request_for(top, len(queries)).limits, None
        if np.isfinite(bounds).any():
            known = -self._least_scores(counts, bounds)[0]
        unpacked = self._unpacked(queries, np.ones(len(queries), np.uint8))
        listed, stats = self._segment.search(unpacked, replace(top, k=size, known=known), allowed)
        ranks = listed.ids.int() if is_tensor(listed.ids) else listed.ids  # half the download
        return Nearest(to_host(listed.keys[:, -1:]), to_host(ranks)), stats

    def _certify(
        self, queries: HostArray, counts: HostArray, top: TopK, listed: Nearest
    ) -> tuple[Nearest, HostArray]:
        """The best k of the listed rows, and whether no other row can be among them."""
        (count, size), ranks = listed.ids.shape, listed.ids
        lengths, request = np.full(count, size, np.int64), request_for(top, count)
        short = np.flatnonzero(ranks[:, -1] < 0)
        lengths[short] = np.count_nonzero(ranks[short] >= 0, axis=1)
        positions = self._positions(np.maximum(ranks, 0) if len(short) else ranks)
        ranges = Ranges(np.arange(count, dtype=np.int64) * size, lengths, positions.ravel())
        answer = as_answer(self._store.compare(queries, ranges, request), top)

        # A row that was not listed scores below the last that was, or the same with a higher id.
        last_score, last_id = -listed.keys[:, -1], self._ids_at(positions[:, -1])
        kth_key, kth_id = np.minimum(answer.keys[:, -1], request.limits), answer.ids[:, -1]
        to_tie, to_beat = self._least_scores(counts, kth_key)
        tied = (last_score == to_tie) & (last_score < to_beat) & (kth_id >= 0) & (last_id >= kth_id)
        return answer, (last_score < to_tie) | tied

    def _least_scores(self, counts: HostArray, keys: HostArray) -> HostArray:
        """Where no row is so near, a score that none has."""
        scores = least_scores(self._counts, self._weights, counts, keys)
        return scores.clip(max=_SET * 8 * self._rows.shape[1] + 1)

    def _positions(self, ranks: HostArray) -> HostArray:
        return np.asarray(ranks if self._by_id is None else self._by_id[ranks], np.int32, "C")

    def _ids_at(self, positions: HostArray) -> HostArray:
        ids = self._ids
        return positions + np.int64(ids.start) if isinstance(ids, range) else ids[positions]


def _weights_by_count(counts: HostArray) -> HostArray:
    """The uint8 weight of each bit count up to the highest. Any weights give the same answers."""
    filled = counts[counts > 0]
    low = max(filled.min(), _SHARE_OF_MEDIAN * np.median(filled)) if len(filled) else 1
    weights = _SET * np.sqrt(low / np.arange(counts.max() + 1).clip(min=low))
    return np.asarray(weights.round().clip(min=1), np.uint8)
