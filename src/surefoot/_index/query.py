"""Runs one call's queries: chunk by chunk, segment by segment, and from keys to distances."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from surefoot._devices.selection import search_work
from surefoot._errors import BadValueError, ResultTooLargeError
from surefoot._index.entry import Entry
from surefoot._index.filters import NO_FILTERS, Filters, is_excluded, nearest_not_excluded
from surefoot._index.results import SearchReport, report_of_job
from surefoot._index.segments import SegmentList, Snapshot
from surefoot._protocols.metrics import sphere_points
from surefoot._protocols.search import PAIRS_AT_ONCE, Nearest
from surefoot._search.groups import GroupFilter
from surefoot._search.reductions import (
    Answer,
    Radius,
    Reduction,
    TopK,
    blank,
    distances_of,
    without_self,
    write_distances,
)
from surefoot._search.segment import Segment
from surefoot._search.source import Source
from surefoot._search.stats import Stats
from surefoot._util import progress
from surefoot._util.arrays import (
    Array,
    HostArray,
    as_positions,
    beside,
    in_host_memory,
    is_file_map,
    is_tensor,
    join,
    namespace,
    take,
    to_host,
)
from surefoot._util.copying import download_into
from surefoot._util.finite import surely_searchable
from surefoot._util.overlap import overlapped
from surefoot._util.system import free_memory, free_memory_in_words
from surefoot._util.validation import check_values, holds_float64

_FEWEST_QUERIES, _MOST_QUERIES = 2048, 1 << 16
_MOST_QUERIES_ON_CARD, _MOST_QUERIES_OF_FEW_ROWS = 1 << 18, 1 << 20
_FEW_VALUES, _VALUES_PER_CHUNK, _VALUES_ON_CARD = 1 << 17, 1 << 24, 1 << 27
# A tree's leaves are read from memory once for each chunk, so chunks grow with the rows.
_ROWS_PER_QUERY, _TREE_PAIRS = 8, 1 << 25
# A pair takes 16 bytes in the result, and about three times that while results are merged.
_BYTES_PER_PAIR = 64
_PAIRS_WORTH_STAGING = 1 << 21


class Chunk(NamedTuple):
    """Consecutive queries of a call."""

    start: int
    queries: Array
    """As the user gave them."""
    own_ids: HostArray | range | None
    """In a self-search."""

    @property
    def stop(self) -> int:
        return self.start + len(self.queries)

    def part(self, start: int, stop: int) -> "Chunk":
        own_ids = None if self.own_ids is None else self.own_ids[start:stop]
        return Chunk(self.start + start, self.queries[start:stop], own_ids)


class Query:
    """One call. With `queries` None, every row is a query and is left out of its own answer.

    `nearest`, `within` and `keys` are jobs for `SegmentList.run`. The first two can answer `only`
    one of the `chunks`. Results go beside `home`.
    """

    def __init__(
        self,
        segments: SegmentList,
        queries: Array | None,
        allow: HostArray | None,
        home: Array,
        filters: Callable[[int], Filters] | None = None,
    ) -> None:
        """`filters` takes the number of queries, which in a self-search is the snapshot's."""
        self._metric, self._dims = segments.metric, segments.dims
        self._queries, self._allow, self._home = queries, allow, home
        self._make_filters, self._filters = filters, NO_FILTERS
        self._checked = queries is None
        self._entries: tuple[Entry, ...] = ()
        rows = segments.snapshot.count
        count = rows if queries is None else queries.shape[0]
        self.pairs = float(rows) * count
        self.work = search_work(rows, self._dims, count, self._metric.measure)

    def nearest(self, k: int, snapshot: Snapshot, only: Chunk | None = None) -> tuple[Array, Array]:
        if only is None and self._is_small_and_plain(k, snapshot):
            return self._nearest_in_one_segment(k, snapshot)
        self.start(snapshot)
        self.check_k(k)
        count, wanted = len(only.queries) if only else self.count, k + (self._queries is None)
        check_room(count, k)
        result = None
        chunks = iter([only]) if only else self.chunks(wanted, nearest=True)
        for chunk, answer in self._nearest_of_each(chunks, wanted):
            progress.advance(chunk.stop, self.count)
            whole = chunk.queries.shape[0] == count
            downloaded = not (is_tensor(self._home) or in_host_memory(answer.ids))
            as_it_is = whole and not (downloaded and count * k >= _PAIRS_WORTH_STAGING)
            if chunk.own_ids is not None:
                answer = without_self(answer, chunk.own_ids, may_be_view=not as_it_is)
            if as_it_is:
                distances = distances_of(self._metric, answer.keys)
                return beside(distances, self._home), beside(answer.ids, self._home)
            result = result or _unfilled((count, k), self._home)
            where = slice(None) if whole else slice(chunk.start, chunk.stop)
            write_distances(self._metric, answer.keys, result.keys[where])
            if is_tensor(self._home):
                result.ids[where] = beside(answer.ids, self._home)
            else:  # several threads take the new pages' faults
                download_into(result.ids[where], answer.ids)
            del answer  # the next chunk can use its memory
        return result or blank((0, k), self._home)

    def _nearest_of_each(self, chunks: Iterator[Chunk], k: int) -> Iterator[tuple[Chunk, Nearest]]:
        for chunk in chunks:
            if not (self._overlaps(chunk.queries) and (second := next(chunks, None))):
                yield chunk, self._nearest_of(chunk, k)
                continue
            other = copy.copy(self)
            other.stats = Stats()
            jobs = partial(self._nearest_of, chunk, k), partial(other._nearest_of, second, k)
            answers = overlapped(*jobs, chunk.queries)
            self.stats.add(other.stats)
            yield from ((each, answers.pop(0)) for each in (chunk, second))

    def _nearest_of(self, chunk: Chunk, k: int) -> Nearest:
        groups, exclude = self._filters_of(chunk)
        with self._portion(chunk):
            if exclude is None:
                reduction = TopK(k, None, groups, self.count - chunk.stop)
                return self._search(self._points(chunk), reduction)
            search = partial(self._search_some, self._points(chunk), groups)
            return nearest_not_excluded(search, exclude, k, self._limits.pairs)

    def _overlaps(self, queries: Array) -> bool:
        """Whether to search two chunks at once, as a card that skips rows waits for the host."""
        segment = self._snapshot.entries[0].segment
        return is_tensor(queries) and type(segment) is Segment and segment.skips_on_card

    def _is_small_and_plain(self, k: int, snapshot: Snapshot) -> bool:
        """Whether there would be one chunk, one segment, and nothing to filter or to merge."""
        queries = self._queries
        if queries is None or self._allow is not None or self._make_filters:
            return False
        if len(snapshot.entries) != 1 or k > snapshot.count or self._metric.on_sphere:
            return False
        self._limits = snapshot.factory.limits(self._metric.measure, self._dims)
        most = min(_FEW_VALUES // max(k, self._dims), self._limits.pairs // k, _FEWEST_QUERIES)
        return bool(0 < queries.shape[0] <= most)

    def _nearest_in_one_segment(self, k: int, snapshot: Snapshot) -> tuple[Array, Array]:
        queries: Array = self._queries
        (entry,), self._snapshot, count = snapshot.entries, snapshot, queries.shape[0]
        if not self._limits.takes_any_queries or holds_float64(queries):
            check_values(queries, "queries")
        try:
            with progress.Portion(0, count, count):
                (keys, ids), self.stats = entry.segment.search(queries, TopK(k), entry.alive)
        except BadValueError as error:
            raise self._named(error) from None
        progress.advance(count, count)
        return beside(distances_of(self._metric, keys), self._home), beside(ids, self._home)

    def within(
        self, radius: float, snapshot: Snapshot, only: Chunk | None = None, room: int | None = None
    ) -> tuple[Array, ...]:
        """More than `room` pairs, or than fit in memory, raise ResultTooLargeError."""
        self.start(snapshot)
        possible = (len(only.queries) if only else self.count) * snapshot.count
        room = room or (possible if possible <= PAIRS_AT_ONCE else free_memory() // _BYTES_PER_PAIR)
        pieces = []
        for chunk in [only] if only else self.chunks(1):
            with self._portion(chunk):
                pieces.append(self._within(radius, room, chunk))
            progress.advance(chunk.stop, self.count)
            room -= len(pieces[-1][2])
        none = np.empty(0, np.int64)
        sizes, distances, ids = map(join, zip(*pieces or [(none, np.empty(0), none)], strict=True))
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        return tuple(beside(array, self._home) for array in (offsets, distances, ids))

    def keys(self, reduction: Reduction[Answer], snapshot: Snapshot) -> Answer:
        """All the queries at once, as keys, since two of those may round to one distance."""
        self.start(snapshot)
        return self._search(self._queries, reduction)

    def report(self, started: float) -> SearchReport:
        """Of the job that has finished. It warns of any fault."""
        return report_of_job(self.stats, self._snapshot.factory, time.perf_counter() - started)

    def start(self, snapshot: Snapshot) -> None:
        """Start afresh, and refuse bad queries. A backend that can is left to find them."""
        if not snapshot.count:
            raise BadValueError("the index is empty; add rows before searching it")
        queries, self._snapshot, self.stats = self._queries, snapshot, Stats()
        self.count: int = snapshot.count if queries is None else queries.shape[0]
        self._limits = snapshot.factory.limits(self._metric.measure, self._dims)
        if snapshot.entries is not self._entries:
            self._masks = [self._mask_of(entry) for entry in snapshot.entries]
            if self._make_filters:
                self._filters = self._make_filters(self.count)
                if self._filters.groups and not snapshot.has_groups:
                    raise BadValueError(
                        "in_group and not_in_group need an index that was built with groups="
                    )
            self._entries = snapshot.entries
        scanned = self._limits.takes_any_queries and any(live for _, live in self._masks)
        unchecked = not self._checked and (not scanned or holds_float64(queries))
        if unchecked and not surely_searchable(queries):
            check_values(queries, "queries")

    def check_queries(self) -> None:
        """Refuse a bad query now, on any backend. Those in a file do not stay in memory."""
        if not self._checked:
            source = Source(self._queries, range(0), self._metric.measure, "queries")
            source.check(release=is_file_map(self._queries))
            self._checked = True

    def _mask_of(self, entry: Entry) -> tuple[HostArray | None, int]:
        if self._allow is None:
            return entry.alive, entry.live
        mask = entry.allowed(self._allow)
        return mask, int(np.count_nonzero(mask))

    def _points(self, chunk: Chunk) -> Array:
        return sphere_points(to_host(chunk.queries)) if self._metric.on_sphere else chunk.queries

    def _filters_of(self, chunk: Chunk) -> Filters:
        if self._filters is NO_FILTERS:
            return NO_FILTERS
        return self._filters.of(slice(chunk.start, chunk.stop))

    def _within(self, radius: float, room: int, chunk: Chunk) -> tuple[HostArray, ...]:
        """Each query's count, and the distances and ids of them all."""
        groups, exclude = self._filters_of(chunk)
        reduction = Radius(self._metric.key_limit(radius), room, groups, self.count - chunk.stop)
        sizes, keys, ids = self._search(self._points(chunk), reduction)
        distances = self._metric.distances(keys)
        kept = self._metric.within(distances, radius)
        if chunk.own_ids is not None:
            kept &= ids != np.repeat(as_positions(chunk.own_ids), sizes)
        if exclude is not None:
            kept &= ~is_excluded(exclude, np.repeat(np.arange(len(sizes)), sizes), ids)
        if not len(dropped := np.flatnonzero(~kept)):
            return sizes, distances, ids
        losses = np.diff(np.searchsorted(dropped, sizes.cumsum()), prepend=0)
        return sizes - losses, distances[kept], ids[kept]

    def _search_some(
        self, queries: Array, groups: GroupFilter | None, some: HostArray, k: int
    ) -> Nearest:
        return self._search(take(queries, some), TopK(k, None, groups).for_queries(some))

    def _search(self, queries: Array, reduction: Reduction[Answer]) -> Answer:
        answers, rest, done = [], reduction, 0.0
        for entry, (mask, live) in zip(self._snapshot.entries, self._masks, strict=True):
            start, done = done, done + entry.live / self._snapshot.count
            if live:
                try:
                    with progress.Portion(start, done):
                        answer, stats = entry.segment.search(queries, rest.over(live), mask)
                except BadValueError as error:
                    raise self._named(error) from None
                answers.append(answer)
                self.stats.add(stats)
                rest = rest.after(answer)
        return reduction.merge(answers, queries.shape[0])

    def _named(self, error: BadValueError) -> BadValueError:
        """A device that meets a bad query knows only its place in the batch."""
        try:
            if self._queries is not None:
                check_values(self._queries, "queries")
        except BadValueError as by_row:
            return by_row
        return error

    def check_k(self, k: int) -> None:
        rows = self._snapshot.count
        if self._queries is None and k >= rows:
            raise BadValueError(f"k is {k}, but each of the {rows} rows has {rows - 1} others")
        if k > rows:
            raise BadValueError(f"k is {k}, but the index has only {rows} rows")

    def chunks(self, k: int, pairs: int | None = None, nearest: bool = False) -> Iterator[Chunk]:
        """Each is a second or so of work, and has at most so many `pairs` at k to a query."""
        limits, asked = self._limits, pairs
        pairs = min(pairs or limits.pairs, limits.pairs)
        size = max(_FEWEST_QUERIES, int(limits.work / (self._snapshot.count * self._dims)))
        # Packed bits are small, and a GPU is idle while a chunk's last ones are certified.
        most = _MOST_QUERIES * (2 if self._metric.measure.on_bits else 1)
        given, values = self._queries, _VALUES_PER_CHUNK
        source = self._home if given is None else given
        if on_card := is_tensor(source) and not in_host_memory(source):  # no chunk is then uploaded
            most, values = _MOST_QUERIES_ON_CARD, _VALUES_ON_CARD
        size = max(1, min(size, most, pairs // k, values // self._dims))
        if asked is None and 0 < limits.tree_rows <= self._snapshot.count:
            size = max(size, min(self._snapshot.count // _ROWS_PER_QUERY, _TREE_PAIRS // k))
            if limits.tree_step_pairs:  # a GPU is idle at each end of a chunk
                size = max(size, pairs // k, min(self._snapshot.count // 4, _TREE_PAIRS // k))
        rows = self._snapshot.count
        few = rows <= limits.few_rows if k == 1 else limits.takes_blocks(rows, k)
        if on_card and nearest and few:
            size = max(size, min(pairs // k, _MOST_QUERIES_OF_FEW_ROWS))
        if on_card and self.count > size and self._overlaps(source):  # pairs of equal chunks
            size = -(-self.count // (2 * -(-self.count // (2 * size))))
        if given is None:
            start = 0
            for rows, ids in self._snapshot.blocks(size):
                yield Chunk(start, rows, ids)
                start += len(ids)
        elif 0 < self.count <= size:
            yield Chunk(0, given, None)
        else:
            yield from (Chunk(at, given[at : at + size], None) for at in range(0, self.count, size))

    def _portion(self, chunk: Chunk) -> progress.Portion:
        return progress.Portion(chunk.start, chunk.stop, self.count)


def _unfilled(shape: tuple[int, int], home: Array) -> Nearest:
    if not is_tensor(home):
        return Nearest(np.empty(shape), np.empty(shape, np.int64))
    torch = namespace(home)
    return Nearest(*(home.new_empty(shape, dtype=kind) for kind in (torch.float64, torch.int64)))


def check_room(queries: int, k: int) -> None:
    needed = 16 * queries * k
    if needed > 1 << 25 and needed > free_memory():
        raise ResultTooLargeError(
            f"{k} neighbours of {queries} queries take {needed / 1e6:,.0f} MB, with "
            f"{free_memory_in_words()}; search fewer queries to a call, or use iter_search"
        )
