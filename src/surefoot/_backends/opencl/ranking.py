"""The float64 half of a store: exact keys, and their order by (key, id), in `kernels/rank.cl`."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from surefoot._backends.opencl import sources
from surefoot._backends.opencl.card import CardArray, Scratch
from surefoot._backends.opencl.memory import USABLE_SHARE, Memory
from surefoot._backends.opencl.sources import NARROWED_GROUPS, PIECE, Variant, type_code
from surefoot._backends.ranges import (
    MOST_NARROWED_DIMS,
    RangeSearch,
    blocks_of,
    joined_rows,
    ranges_at,
    runs_of,
)
from surefoot._backends.sparse import SparseCopy
from surefoot._errors import DeviceFaultError
from surefoot._protocols.batches import Settled
from surefoot._protocols.metrics import PARTIALS, Measure
from surefoot._protocols.search import Certificate, Nearest, Ranges, Shortlist, Within
from surefoot._util.arrays import HostArray, join, sort_pairs, to_host

FLOAT64_COST = 64
"""Of one value's float64 arithmetic, in `Runtime.rate`'s operations, on a card for games."""
_PAIR_BYTES, _HEAD_WORDS = 16, 5
# The lists of so few queries for so few neighbours nearly always fit in one piece. Sorting them
# without first reading their lengths saves a wait.
_FEW_QUERIES, _FEW_NEIGHBOURS = 32, PIECE // 8
_MOST_PAIRS = 1 << 27
# Narrowing lists about as many rows as it has groups at this k. It needs queries that share their
# range, and a workgroup's pass over one must be far shorter than a driver's timeout.
_MOST_NARROWED_K, _FEWEST_SHARING, _MOST_NARROWED_VALUES = 40, 8, 1 << 22
_PROCESSORS, _CHECKED_QUERIES = 64, 4


class Widened(NamedTuple):
    """Queries as the formula reads them, and from a scan their `Prepared.terms`."""

    count: int  # type: ignore[assignment]
    values: Memory
    terms: Memory | None = None
    sparse_rows: Memory | None = None
    """If given, both it and `values` are the lists of `_backends/sparse.py`."""


class _Sorted(NamedTuple):
    """`memory` is [2][queries][width], followed by the summary of `sort_pieces`."""

    memory: Memory
    queries: int
    width: int
    pieces: int
    summary_words: int


def widened_bytes(dims: int) -> int:
    return 8 * PARTIALS * -(-dims // PARTIALS)


def sorting_bytes(length: int, k: int) -> int:
    """Of scratch for one list: each round of merging has a buffer. k is 0 if all are kept."""
    rounds = _rounds(-(-length // PIECE), k or length)
    return _PAIR_BYTES * (sum(pieces * width for pieces, width in rounds) + rounds[0][0] + 3)


def _rounds(pieces: int, k: int) -> list[tuple[int, int]]:
    """(pieces, width) of the sorted pieces, and after each merge."""
    rounds = [(pieces, min(k, PIECE))]
    while (pieces := rounds[-1][0]) > 1:
        rounds.append((-(-pieces // 2), min(k, 2 * rounds[-1][1])))
    return rounds


class Ranking(RangeSearch):
    def __init__(
        self, rows: CardArray, ids: HostArray | range, measure: Measure, scratch: Scratch
    ) -> None:
        self._card, self._rows, self._scratch = rows.card, rows, scratch
        self._measure = measure
        self._program = sources.ranking(Variant.of(rows.dtype, measure))
        self.sparse = SparseCopy(rows, measure, rows.card.upload)
        numbered = (None, np.int64(ids.start)) if isinstance(ids, range) else None
        self._stored = (
            *(rows.memory, type_code(rows.dtype), rows.shape[1], measure),
            *(numbered or (self._card.upload(np.asarray(ids, np.int64)), np.int64(0))),
        )

    def nearest(
        self, scratch: Scratch, queries: Widened, shortlist: Shortlist, k: int
    ) -> tuple[Nearest, Certificate]:
        hopeful = queries.count <= _FEW_QUERIES and k <= _FEW_NEIGHBOURS
        longest = PIECE if hopeful else _longest(shortlist)
        while True:
            lists = self._sort_listed(scratch, queries, shortlist, max(longest, k), k, np.inf)
            nearest, summary = self._download(lists)
            certificate, counts = _certificate(lists, summary, nearest.keys[:, -1])
            if (longest := int(counts.max())) <= lists.pieces * PIECE:
                return nearest, certificate

    def within(
        self, queries: Widened, shortlist: Shortlist, limit: float
    ) -> tuple[Within, Certificate]:
        longest = max(1, _longest(shortlist))
        lists = self._sort_listed(self._scratch, queries, shortlist, longest, longest, limit)
        within, summary = self._download_within(lists)
        return within, _certificate(lists, summary, np.full(queries.count, limit))[0]

    def compare_nearest(self, queries: HostArray, allowed: HostArray | None, k: int) -> Nearest:
        answers = []
        for parts in self._compare(queries, allowed, k, np.inf):
            best, _ = self._download(next(parts))
            for part in parts:
                pairs = zip(best, self._download(part)[0], strict=True)
                keys, ids = sort_pairs(*(join(pair, axis=1) for pair in pairs))
                best = Nearest(keys[:, :k], ids[:, :k])
            answers.append(best)
        return Nearest(*map(join, zip(*answers, strict=True)))

    def compare_within(self, queries: HostArray, allowed: HostArray | None, limit: float) -> Within:
        answers = []
        for parts in self._compare(queries, allowed, 0, limit):
            found = [self._download_within(part)[0] for part in parts]
            counts = np.sum([part.counts for part in found], axis=0)
            _, keys, ids = map(join, zip(*found, strict=True))
            if len(found) > 1:  # there is then only one query
                order = np.lexsort((ids, keys))
                keys, ids = keys[order], ids[order]
            answers.append(Within(counts, keys, ids))
        return Within(*map(join, zip(*answers, strict=True)))

    def _narrowed(self, queries: HostArray, ranges: Ranges, k: int) -> Settled | None:
        (count, dims), longest = queries.shape, int(ranges.counts.max())
        suits = k <= _MOST_NARROWED_K and dims <= MOST_NARROWED_DIMS and longest > NARROWED_GROUPS
        if not suits or longest * dims > _MOST_NARROWED_VALUES:
            return None
        listed, room = joined_rows(ranges), int(self._scratch.workspace * USABLE_SHARE)
        each = 4 * PIECE + 32 + sorting_bytes(PIECE, k) + 2 * widened_bytes(dims)
        step = min(room - listed.rows.nbytes, _PAIR_BYTES * _MOST_PAIRS) // each
        if step < _FEWEST_SHARING or count < _FEWEST_SHARING * len(runs_of(listed)):
            return None
        rows, answers = self._scratch.holding(listed.rows), []
        for some in (slice(at, at + step) for at in range(0, count, step)):
            blocks = blocks_of(runs_of(ranges_at(listed, some)), NARROWED_GROUPS, dims, _PROCESSORS)
            if blocks is None:
                return None
            answers.append(self._narrow(queries[some], blocks, rows, k))
        keys, ids, overflowed = map(join, zip(*answers, strict=True))
        # Some answers must be those that sorting gives.
        checked = np.flatnonzero(~overflowed)[:: -(-count // _CHECKED_QUERIES)]
        expected = self._nearest_by_sorting(queries[checked], ranges_at(ranges, checked), k)
        if (ids[checked] != expected.ids).any():
            raise DeviceFaultError("a neighbour was lost as ranges of rows were narrowed")
        return Settled(Nearest(keys, ids), np.flatnonzero(overflowed))

    def _narrow(
        self, queries: HostArray, blocks: HostArray, listed: Memory, k: int
    ) -> tuple[HostArray, HostArray, HostArray]:
        """Keys, ids, and which queries' lists overflowed."""
        (count, dims), scratch, widened = queries.shape, self._scratch, self._widen(queries)
        program = sources.narrowing(Variant.of(self._rows.dtype, self._measure), self._measure)
        lists, counts = scratch.take(4 * PIECE * count), scratch.take(4 * count)
        table = scratch.holding(blocks.astype(np.int32))
        arguments = (*self._stored[:3], widened.values, table, listed, k, lists, counts)
        cost = 16 * NARROWED_GROUPS * int(blocks[:, 3].max() + 1) * max(dims, PARTIALS)
        kernel = self._card.compiler.build(program)["narrow_ranges"]
        scratch.launch(kernel, len(blocks), cost, arguments)
        lengths = self._card.download(counts, np.int32, count)
        overflowed = lengths > PIECE
        source = (lists, PIECE, 0, None, scratch.holding(lengths * ~overflowed), None, None)
        return *self._download(self._sort(scratch, widened, 1, k, np.inf, source))[0], overflowed

    def _sorted_nearest(self, queries: HostArray, part: Ranges, k: int) -> Nearest:
        return self._download(self._sort_ranges(queries, part, k, np.inf))[0]

    def _sorted_within(
        self, queries: HostArray, part: Ranges, longest: int, limit: float
    ) -> Within:
        return self._download_within(self._sort_ranges(queries, part, longest, limit))[0]

    def _room_for(self, ranges: Ranges, k: int) -> tuple[int, int]:
        room, pairs = int(self._scratch.workspace * USABLE_SHARE), _MOST_PAIRS
        while pairs > PIECE and sorting_bytes(pairs, k) + 20 * pairs > room:
            pairs //= 2
        own = sorting_bytes(1, min(k, PIECE)) + 2 * widened_bytes(self._rows.shape[1]) + 8
        return pairs, -(-own // 20)

    def _sort_ranges(self, queries: HostArray, ranges: Ranges, k: int, limit: float) -> _Sorted:
        listed = joined_rows(ranges)
        rows, starts, counts = (
            self._scratch.holding(each.astype(np.int32, copy=False))
            for each in (listed.rows, listed.starts, listed.counts)
        )
        pieces, source = -(-int(ranges.counts.max()) // PIECE), (rows, 0, 0, starts, counts)
        return self._sort(
            self._scratch, self._widen(queries), pieces, k, limit, (*source, None, None)
        )

    def _compare(
        self, queries: HostArray, allowed: HostArray | None, k: int, limit: float
    ) -> Iterator[Iterator[_Sorted]]:
        """For each batch of queries, its sorted lists from each part of the allowed rows."""
        scratch = self._scratch
        chosen = None if allowed is None else np.flatnonzero(allowed).astype(np.int32)
        live = len(self._rows) if chosen is None else len(chosen)
        room, step = int(self._scratch.workspace * USABLE_SHARE), min(live, _MOST_PAIRS)
        while step > PIECE and sorting_bytes(step, k) + 20 * step > room:
            step = -(-step // 2)
        each = sorting_bytes(step, k) + 2 * widened_bytes(queries.shape[1]) + 16 * step * (not k)
        size = max(1, min((room - 4 * step) // each, _MOST_PAIRS // step)) if step == live else 1

        def parts(widened: Widened) -> Iterator[_Sorted]:
            for first in range(0, live, step):
                count = min(step, live - first)
                listed = None if chosen is None else scratch.holding(chosen[first : first + count])
                source = (listed, count, first * (chosen is None), None, None, None, None)
                pieces, kept = -(-count // PIECE), min(k or count, count)
                yield self._sort(scratch, widened, pieces, kept, limit, source)

        for start in range(0, len(queries), size):
            some = queries[start : start + size]
            if lists := self.sparse.beside(some):
                yield parts(Widened(len(some), scratch.holding(lists[1]), sparse_rows=lists[0]))
            else:
                yield parts(self._widen(some))

    def _widen(self, queries: HostArray) -> Widened:
        (count, dims), scratch = queries.shape, self._scratch
        values = scratch.take(count * widened_bytes(dims))
        program = sources.packing(Variant.of(queries.dtype, self._measure))
        kernel = self._card.compiler.build(program)["pack_queries"]
        matrix = (scratch.holding(queries), type_code(queries.dtype), dims, count, self._measure)
        no_codes = (None, *np.ones(3), False, 0, None)
        arguments = (*matrix, *no_codes, values, None, None)
        self._card.runtime.launch(kernel, count, FLOAT64_COST * dims, arguments)
        return Widened(count, values)

    def _sort_listed(
        self,
        scratch: Scratch,
        queries: Widened,
        shortlist: Shortlist,
        length: int,
        k: int,
        limit: float,
    ) -> _Sorted:
        counts, rows, upper_bounds, thresholds = map(scratch.holding, shortlist[1:5])
        stride = len(shortlist.rows) // queries.count
        source = (rows, stride, 0, None, counts, upper_bounds, thresholds)
        inputs = (queries, -(-length // PIECE), k, limit, source)
        return scratch.stage("sort", inputs, lambda: self._sort(scratch, *inputs))

    def _sort(
        self,
        scratch: Scratch,
        queries: Widened,
        pieces: int,
        k: int,
        limit: float,
        source: tuple[Any, ...],
    ) -> _Sorted:
        """The first k of the first so many pieces of each list."""
        count, program, stored = queries.count, self._program, self._stored
        if queries.sparse_rows:
            program = sources.ranking(Variant.of(np.float32, self._measure), sparse=True)
            stored = queries.sparse_rows, *stored[1:]
        kernels = self._card.compiler.build(program)
        rounds = _rounds(pieces, k)
        summary_words = count * (2 * pieces + _HEAD_WORDS * (queries.terms is not None))
        last = scratch.take(_PAIR_BYTES * count * k + 8 * summary_words)
        buffers = [*(scratch.take(_PAIR_BYTES * count * n * w) for n, w in rounds[:-1]), last]
        arguments = (
            *(*stored, queries.values, count, pieces, rounds[0][1], np.float64(limit)),
            *(buffers[0], last, np.int64(2 * count * k), *source, queries.terms),
        )
        cost = PIECE * (FLOAT64_COST * self._rows.shape[1] + 8 * PIECE)
        scratch.launch(kernels["sort_pieces"], count * pieces, cost, arguments)
        for i, ((before, width), (after, wider)) in enumerate(itertools.pairwise(rounds)):
            merging = (buffers[i], count, before, width, buffers[i + 1], wider)
            kernel = kernels["merge_pieces"]
            workgroups = -(-count * after * 2 * width // kernel.threads)
            scratch.launch(kernel, workgroups, 512 * kernel.threads, merging)
        return _Sorted(last, count, k, pieces, summary_words)

    def _download(self, lists: _Sorted) -> tuple[Nearest, HostArray]:
        shape = lists.queries, lists.width
        keys, ids, summary = (
            np.empty(shape),
            np.empty(shape, np.int64),
            np.empty(lists.summary_words),
        )
        self._card.transfers.read(lists.memory, [keys, ids, summary])
        return Nearest(keys, ids), summary

    def _download_within(self, lists: _Sorted) -> tuple[Within, HostArray]:
        card, (memory, count, width, pieces, words) = self._card, lists
        summary = card.download(memory, np.float64, words, _PAIR_BYTES * count * width)
        counts = summary[: 2 * count * pieces : 2].reshape(count, -1).sum(axis=1).astype(np.int64)
        ends = np.append(0, np.cumsum(counts))
        within = Within(counts, np.empty(ends[-1]), np.empty(ends[-1], np.int64))
        if total := int(ends[-1]):
            joined = self._scratch.take(_PAIR_BYTES * total)
            kernel = card.compiler.build(self._program)["join_lists"]
            arguments = (memory, count, width, self._scratch.holding(ends), joined)
            card.runtime.launch_threads(kernel, count * width, 128, arguments)
            card.transfers.read(joined, within[1:])
        return within, summary


def _longest(shortlist: Shortlist) -> int:
    return int(to_host(shortlist.counts).max())


def _certificate(
    lists: _Sorted, summary: HostArray, bounds: HostArray
) -> tuple[Certificate, HostArray]:
    """With the lengths of the lists."""
    split = 2 * lists.queries * lists.pieces
    lowest = summary[1:split:2].reshape(lists.queries, -1).min(axis=1)
    heads = summary[split:].reshape(_HEAD_WORDS, -1)
    return Certificate(heads[3], heads[:3], bounds, lowest), heads[4]
