"""Cuts `Ranges` into parts that fit a GPU's workspace, and joins the parts' answers.

A part is a block of consecutive queries, whose lists are padded to the longest. A range that is
too long by itself is cut into several parts. `room` is the pairs that a part may hold, of which
each query counts as `overhead` besides its list. `rank(block, part, k)` answers one part: it has a
row, and k is at most its longest range.
"""

from collections.abc import Callable, Iterator

import numpy as np

from surefoot._protocols.search import Nearest, Ranges, Within
from surefoot._util.arrays import beside, filled, join, sort_pairs


def nearest_in_parts(
    ranges: Ranges, k: int, room: int, overhead: int, rank: Callable[[slice, Ranges, int], Nearest]
) -> Nearest:
    answers = []
    for block in _blocks(ranges, room, overhead):
        best = None
        for part, longest in _parts(ranges, block, room):
            found = rank(block, part, min(k, longest))
            if best is not None:
                keys, ids = sort_pairs(*(join(both, 1) for both in zip(best, found, strict=True)))
                found = Nearest(keys[:, :k], ids[:, :k])
            best = found
        if best is not None:
            answers.append((block, best))
    shape = len(ranges.counts), k
    if len(answers) == 1 and answers[0][1].keys.shape == shape:
        return answers[0][1]
    other = answers[0][1].keys if answers else ranges.counts
    keys, ids = filled(shape, np.inf, "float64", other), filled(shape, -1, "int64", other)
    for block, best in answers:
        where = block, slice(best.keys.shape[1])
        keys[where], ids[where] = beside(best.keys, keys), beside(best.ids, ids)
    return Nearest(keys, ids)


def within_parts(
    ranges: Ranges, room: int, overhead: int, rank: Callable[[slice, Ranges, int], Within]
) -> Within:
    counts = np.zeros(len(ranges.counts), np.int64)
    pairs = [(np.empty(0), np.empty(0, np.int64))]
    for block in _blocks(ranges, room, overhead):
        found = [rank(block, part, longest) for part, longest in _parts(ranges, block, room)]
        if found:
            counts[block] = sum(part.counts for part in found)
            _, keys, ids = map(join, zip(*found, strict=True))
            if len(found) > 1:  # there is then only one query
                order = np.lexsort((ids, keys))
                keys, ids = keys[order], ids[order]
            pairs.append((keys, ids))
    return Within(counts, *map(join, zip(*pairs, strict=True)))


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
