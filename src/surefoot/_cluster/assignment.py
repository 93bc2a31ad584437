"""k-means' assignment step: each row's nearest centre by the formula, ties to the lowest.

`Dataset` is all that seeding and Lloyd's algorithm know of the rows. `HostDataset` implements it
with the centres as an index and the rows as its queries.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from surefoot._cluster.searches import KeyIndex, SearchLog
from surefoot._cluster.sums import MOST_ROWS_AT_ONCE, ExactSums
from surefoot._devices.host_formula import pair_keys
from surefoot._devices.selection import Wanted
from surefoot._errors import BadValueError
from surefoot._protocols.metrics import Measure, Metric, widen
from surefoot._protocols.search import Nearest
from surefoot._search.reductions import TopK
from surefoot._util.arrays import HostArray, join, release_pages, take
from surefoot._util.validation import check_values

# 4 to 16 take about as long on photo patches and on SIFT (one core of a 2 GHz Xeon).
_CANDIDATES = 8
# Centres are classed at these shares of them, as a few move much farther than the rest. Each class
# costs a search of all centres, which is repaid with so many rows for each.
_CLASS_EDGES, _ROWS_WORTH_CLASSES = (1 / 32, 1 / 8, 1 / 4, 1 / 2), 32
_VALUES_PER_SUM, _VALUES_PER_READ = 1 << 19, 1 << 24
# More than underflow can take from a distance.
_TINY = 2.0**-500


class Dataset(Protocol):
    """Rows to be clustered, wherever they are. Centres are float64, and never changed in place."""

    shape: tuple[int, int]
    metric: Metric
    weights: HostArray | None
    log: SearchLog

    def take(self, positions: HostArray) -> HostArray:
        """The rows at these ascending, distinct positions."""

    def nearest(self, centres: HostArray) -> Nearest:
        """Each row's key to its nearest centre, and that centre. Valid until the next call."""

    def sums(self, centres: HostArray) -> ExactSums:
        """For each centre, of the `terms` of its nearest rows. Not to be changed."""


def terms(rows: HostArray, weights: HostArray | None, measure: Measure) -> HostArray:
    """What each row adds to its cluster: its weighted vector, and in a last column its weight."""
    result = np.ones((len(rows), rows.shape[1] + 1))
    result[:, :-1] = widen(rows, measure) if measure is Measure.CHORD else rows
    if weights is not None:
        result *= weights[:, None]
    return result


def listed_keys(
    rows: HostArray, queries: HostArray, listed: HostArray, measure: Measure
) -> HostArray:
    """The key from each query to each row in its line of `listed`."""
    offsets = np.arange(len(queries) + 1, dtype=np.int64) * listed.shape[1]
    return pair_keys(rows, queries, measure, offsets, np.ascontiguousarray(listed, np.int64))[0]


def check_rows(rows: HostArray, name: str, measure: Measure, first_row: int = 0) -> None:
    for block in _blocks(len(rows), max(1, _VALUES_PER_SUM // rows.shape[1])):
        check_values(rows[block], name, first_row + block.start)
        if measure is Measure.CHORD and not (pointing := rows[block].any(axis=1)).all():
            row = first_row + block.start + pointing.argmin()
            raise BadValueError(f"row {row} of {name} is zero, so it has no direction; remove it")
        release_pages(rows[block])


def _blocks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(count, start + size)) for start in range(0, count, size))


class _Movers(NamedTuple):
    """A class of centres."""

    move: float
    """None of them has moved farther."""
    gaps: HostArray
    """For every centre: none of them, other than itself, is nearer to it."""


class HostDataset:
    """A `Dataset` of checked rows in host memory or in a file's map, read a block at a time.

    It carries two things from one set of centres to the next, and neither affects the answer.
    Each row has a few candidate centres and a lower bound on its distance to all others, which
    falls as centres near it move; it is searched again only if no candidate beats that bound.
    And the sums are updated only by the rows that changed cluster.

    pairs: about how many rows times centres to expect in all, by which "auto" chooses a device.
    """

    def __init__(
        self,
        rows: HostArray,
        weights: HostArray | None,
        metric: Metric,
        device: Wanted,
        pairs: int,
    ) -> None:
        count, dims = rows.shape
        self.shape, self.metric, self.weights = (count, dims), metric, weights
        self.log = SearchLog()
        self._rows, self._device, self._pairs = rows, device, pairs
        self._index: KeyIndex | None = None
        self._centres = np.empty((0, dims))
        self._nearest = Nearest(np.empty(count), np.empty(count, np.int64))
        self._candidates = np.empty((count, _CANDIDATES), np.int32)
        self._lower_bounds = np.zeros(count)
        # More than the relative error of a distance, and of each step taken with it below.
        self._slack = (dims + 16) * 2.0**-52
        self._sums: ExactSums | None = None
        self._summed = np.empty(0, np.int64)
        """The labels that `_sums` goes by."""

    def take(self, positions: HostArray) -> HostArray:
        # Each row of a map brings in the pages around it, so scattered rows are read in parts.
        parts, spans = [], positions * self.shape[1] // _VALUES_PER_READ
        for at in np.split(positions, np.flatnonzero(np.diff(spans)) + 1):
            parts.append(np.asarray(self._rows[at]))
            release_pages(self._rows[at[0] : at[-1] + 1])
        return np.asarray(join(parts))

    def nearest(self, centres: HostArray) -> Nearest:
        if centres is self._centres:
            return self._nearest
        if self._index is None:
            queries = self._pairs // len(centres)
            self._index = KeyIndex(centres, self.metric, self._device, queries, self.log)
        else:
            self._index.replace(centres)
        before, self._centres, movement = self._centres, centres, None
        if before.shape == centres.shape:
            movement = self._movement(self._index, before)
        else:
            self._sums = None
        for block in _blocks(len(self._rows), self._index.batch_size()):
            unsettled = np.arange(block.start, block.stop)
            if movement is not None:
                unsettled = unsettled[~self._try_candidates(block, movement)]
            if len(unsettled):
                self._search(self._index, unsettled)
            release_pages(self._rows[block])
        return self._nearest

    def sums(self, centres: HostArray) -> ExactSums:
        labels, (count, dims) = self.nearest(centres).ids, self.shape
        if self._sums is None:
            self._sums, self._summed = ExactSums(len(centres), dims + 1), np.full(count, -1)
        changed = np.flatnonzero(labels != self._summed)
        size = min(max(1, _VALUES_PER_SUM // dims), MOST_ROWS_AT_ONCE)
        for block in _blocks(len(changed), size):
            at = changed[block]
            weights = None if self.weights is None else self.weights[at]
            values = terms(self.take(at), weights, self.metric.measure)
            self._sums.move(values, self._summed[at], labels[at])
        self._summed = labels.copy()
        return self._sums

    def _movement(self, index: KeyIndex, before: HostArray) -> list[_Movers]:
        """The centres in classes by how far they have moved, the farthest first."""
        centres, own = self._centres, np.arange(len(before))[:, None]
        moves = self._above(np.sqrt(listed_keys(before, centres, own, self.metric.measure)[:, 0]))
        if len(self._rows) < _ROWS_WORTH_CLASSES * len(centres):
            return [_Movers(moves.max(), np.zeros(len(centres)))]
        classes, edges = [], [int(len(centres) * share) for share in _CLASS_EDGES]
        for members in filter(len, np.split(np.argsort(-moves), edges)):
            keys, ids = index.search(centres, TopK(2), members)
            gaps = np.sqrt(np.where(ids[:, 0] == own[:, 0], keys[:, 1], keys[:, 0]))
            classes.append(_Movers(moves[members[0]], self._below(gaps)))
        return classes

    def _try_candidates(self, block: slice, movement: list[_Movers]) -> HostArray:
        """Take each row's nearest candidate. Returns whether every other centre is farther."""
        candidates = self._candidates[block, : len(self._centres)]
        keys = listed_keys(self._centres, self._rows[block], candidates, self.metric.measure)
        best = np.arange(len(keys)), keys.argmin(axis=1)
        keys, ids = keys[best], candidates[best]
        self._nearest.keys[block], self._nearest.ids[block] = keys, ids
        distances, bounds = self._above(np.sqrt(keys)), self._lower_bounds[block]
        # The triangle inequality, from a centre's old place and from the nearest candidate.
        by_class = [np.maximum(bounds - each.move, each.gaps[ids] - distances) for each in movement]
        bounds[:] = self._below(np.min(by_class, axis=0))
        return np.asarray(distances < bounds)

    def _search(self, index: KeyIndex, positions: HostArray) -> None:
        k = min(len(self._centres), _CANDIDATES + 1)
        keys, ids = index.search(take(self._rows, positions), TopK(k))
        self._nearest.keys[positions], self._nearest.ids[positions] = keys[:, 0], ids[:, 0]
        # In order of id, so that the first of several equal keys is the lowest centre's.
        self._candidates[positions, :k] = np.sort(ids[:, :_CANDIDATES], axis=1)
        others = np.sqrt(keys[:, -1]) if k > _CANDIDATES else np.inf
        self._lower_bounds[positions] = self._below(others)

    def _above(self, distances: HostArray) -> HostArray:
        return np.asarray(distances * (1 + self._slack) + _TINY)

    def _below(self, distances: HostArray | float) -> HostArray:
        return np.asarray(distances * (1 - self._slack) - _TINY)
