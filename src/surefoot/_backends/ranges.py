"""A store's searches in `Ranges`, on any GPU that has float64.

The quick way *narrows* each range to a few rows in float32 first. What that declines or leaves
unsettled is sorted whole, in parts that fit the workspace. A part is a block of consecutive
queries, whose lists are padded to the longest; a range that is too long by itself is several parts.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from surefoot._protocols.batches import Settled
from surefoot._protocols.search import Nearest, Ranges, Within
from surefoot._util.arrays import Array, HostArray, filled, join, sort_pairs, take, to_host

MOST_NARROWED_DIMS = 1 << 13
"""The error bound grows with the dimensions, and must stay a small part of a key."""
# A radius search first looks for so many neighbours.
_FIRST_WITHIN = 32
# A block passes over so many values in about the time that the launches of sorting take.
_SHORT_RANGE_VALUES = 1 << 18


class RangeSearch(ABC):
    @abstractmethod
    def _narrowed(self, queries: Array, ranges: Ranges, k: int) -> Settled | None:
        """The best k, or None for ranges that narrowing does not suit."""

    @abstractmethod
    def _room_for(self, ranges: Ranges, k: int) -> tuple[int, int]:
        """The pairs that a part may hold, and how many of them a query itself counts as.

        k is 0 if all pairs are kept.
        """

    @abstractmethod
    def _sorted_nearest(self, queries: Array, part: Ranges, k: int) -> Nearest:
        """The part has a row, and k is at most its longest range."""

    @abstractmethod
    def _sorted_within(self, queries: Array, part: Ranges, longest: int, limit: float) -> Within:
        """The part has a row."""

    def nearest_in_ranges(self, queries: Array, ranges: Ranges, k: int) -> Nearest:
        if not ranges.counts.any() or (found := self._narrowed(queries, ranges, k)) is None:
            return self._nearest_by_sorting(queries, ranges, k)
        if not len(rest := found.unsettled):
            return found.nearest
        others = self._nearest_by_sorting(take(queries, rest), ranges_at(ranges, rest), k)
        return found.completed_by(others)

    def within_ranges(self, queries: Array, ranges: Ranges, limit: float) -> Within:
        long = ranges.counts > _FIRST_WITHIN
        if not long.any() or (found := self._narrowed(queries, ranges, _FIRST_WITHIN)) is None:
            return self._within_by_sorting(queries, ranges, limit)
        keys, ids = map(to_host, found.nearest)
        incomplete = long & (keys[:, -1] <= limit)
        incomplete[found.unsettled] = True
        kept = (keys <= limit) & (ids >= 0) & ~incomplete[:, None]
        within = Within(np.count_nonzero(kept, axis=1), keys[kept], ids[kept])
        if not len(rest := np.flatnonzero(incomplete)):
            return within
        others = self._within_by_sorting(take(queries, rest), ranges_at(ranges, rest), limit)
        places = np.repeat(within.counts.cumsum()[rest], others.counts)
        within.counts[rest] = others.counts
        pairs = zip(within[1:], others[1:], strict=True)
        return Within(within.counts, *(np.insert(mine, places, more) for mine, more in pairs))

    def _nearest_by_sorting(self, queries: Array, ranges: Ranges, k: int) -> Nearest:
        answers, (room, overhead) = [], self._room_for(ranges, k)
        for block in _blocks(ranges, room, overhead):
            best = None
            for part, longest in _parts(ranges, block, room):
                found = self._sorted_nearest(queries[block], part, min(k, longest))
                if best is not None:
                    both = zip(best, found, strict=True)
                    keys, ids = sort_pairs(*(join(pair, 1) for pair in both))
                    found = Nearest(keys[:, :k], ids[:, :k])
                best = found
            if best is not None:
                answers.append((block, best))
        shape = len(ranges.counts), k
        if len(answers) == 1 and answers[0][1].keys.shape == shape:
            return answers[0][1]
        keys, ids = filled(shape, np.inf, "float64", queries), filled(shape, -1, "int64", queries)
        for block, best in answers:
            where = block, slice(best.keys.shape[1])
            keys[where], ids[where] = best
        return Nearest(keys, ids)

    def _within_by_sorting(self, queries: Array, ranges: Ranges, limit: float) -> Within:
        counts, (room, overhead) = np.zeros(len(ranges.counts), np.int64), self._room_for(ranges, 0)
        pairs = [(np.empty(0), np.empty(0, np.int64))]
        for block in _blocks(ranges, room, overhead):
            parts = _parts(ranges, block, room)
            if found := [self._sorted_within(queries[block], *part, limit) for part in parts]:
                counts[block] = sum(part.counts for part in found)
                _, keys, ids = map(join, zip(*found, strict=True))
                if len(found) > 1:  # there is then only one query
                    order = np.lexsort((ids, keys))
                    keys, ids = keys[order], ids[order]
                pairs.append((keys, ids))
        return Within(counts, *map(join, zip(*pairs, strict=True)))


def ranges_at(ranges: Ranges, queries: HostArray | slice) -> Ranges:
    return Ranges(ranges.starts[queries], ranges.counts[queries], ranges.rows)


def runs_of(ranges: Ranges) -> HostArray:
    """(runs, 4) for queries with one range: the first, how many, the range's start, its count."""
    starts, counts, _ = ranges
    first = np.flatnonzero(np.diff(starts, prepend=-1) | np.diff(counts, prepend=-1))
    return np.stack([first, np.diff(first, append=len(starts)), starts[first], counts[first]], 1)


def blocks_of(runs: HostArray, size: int, dims: int, processors: int) -> HostArray | None:
    """The runs, cut to at most `size` queries each. None if most processors would be idle."""
    pieces = -(-runs[:, 1] // size)
    blocks = np.repeat(runs, pieces, axis=0)
    done = (np.arange(len(blocks)) - np.repeat(pieces.cumsum() - pieces, pieces)) * size
    blocks[:, 0] += done
    blocks[:, 1] = np.minimum(blocks[:, 1] - done, size)
    longest, total = int(blocks[:, 3].max()), int(blocks[:, 3].sum())
    idle = longest * dims > _SHORT_RANGE_VALUES and 4 * total < longest * processors
    return None if idle else blocks


def joined_rows(ranges: Ranges) -> Ranges:
    """The same ranges, in a list of rows that is no longer than they are together."""
    starts, counts, rows = ranges
    first, end = int(starts[counts > 0].min()), int((starts + counts)[counts > 0].max())
    if end - first <= counts.sum():
        return Ranges(np.where(counts > 0, starts - first, 0), counts, rows[first:end])
    new = np.append(True, (starts[1:] != starts[:-1]) | (counts[1:] != counts[:-1]))
    lengths = counts[new]
    places = np.cumsum(lengths) - lengths
    chosen = np.repeat(starts[new] - places, lengths) + np.arange(lengths.sum())
    return Ranges(places[np.cumsum(new) - 1], counts, rows[chosen])


def _blocks(ranges: Ranges, room: int, overhead: int) -> Iterator[slice]:
    first = 0
    while first < len(ranges.counts):
        most = max(1, room // (int(ranges.counts[first]) + overhead))
        widths = np.maximum.accumulate(ranges.counts[first : first + most]) + overhead
        size = max(1, int(np.count_nonzero(widths * np.arange(1, len(widths) + 1) <= room)))
        yield slice(first, first + size)
        first += size


def _parts(ranges: Ranges, block: slice, room: int) -> Iterator[tuple[Ranges, int]]:
    """Each with the length of its longest range."""
    starts, counts = ranges.starts[block], ranges.counts[block]
    longest = int(counts.max())
    for done in range(0, longest, room):
        part = Ranges(starts + done, np.minimum(counts - done, room), ranges.rows)
        yield part, min(longest - done, room)
