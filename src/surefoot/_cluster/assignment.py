"""k-means' assignment through a device's ordinary search, with the centres as the index.

It serves a backend that has no `Assigner`, and rows that do not fit on their device.
"""

from typing import NamedTuple

import numpy as np

from surefoot._cluster.dataset import HostUpdates, blocks, listed_keys, read_rows
from surefoot._cluster.searches import KeyIndex
from surefoot._cluster.sums import MOST_ROWS_AT_ONCE, ExactSums
from surefoot._devices.device import Device
from surefoot._protocols.assignment import terms
from surefoot._protocols.metrics import Metric
from surefoot._protocols.search import Nearest
from surefoot._search.reductions import TopK
from surefoot._util.arrays import HostArray, release_pages, take

# 4 to 16 take about as long on photo patches and on SIFT (one core of a 2 GHz Xeon).
_CANDIDATES = 8
# Centres are classed at these shares of them, as a few move much farther than the rest. Each class
# costs a search of all centres, which is repaid with so many rows for each.
_CLASS_EDGES, _ROWS_WORTH_CLASSES = (1 / 32, 1 / 8, 1 / 4, 1 / 2), 32
_VALUES_PER_SUM = 1 << 19
# More than underflow can take from a distance.
_TINY = 2.0**-500


class _Movers(NamedTuple):
    """A class of centres."""

    move: float
    """None of them has moved farther."""
    gaps: HostArray
    """For every centre: none of them, other than itself, is nearer to it."""


class SearchedDataset(HostUpdates):
    """Checked rows in host memory or in a file's map, read a block at a time.

    It carries two things from one set of centres to the next, and neither affects the answer.
    Each row has a few candidate centres and a lower bound on its distance to all others, which
    falls as centres near it move; it is searched again only if no candidate beats that bound.
    And the sums are updated only by the rows that changed cluster.
    """

    def __init__(
        self, rows: HostArray, weights: HostArray | None, metric: Metric, device: Device
    ) -> None:
        count, dims = rows.shape
        super().__init__((count, dims), weights, metric)
        self._rows, self._device = rows, device
        self._index: KeyIndex | None = None
        self._searched = self._centres
        self._candidates = np.empty((count, _CANDIDATES), np.int32)
        self._lower_bounds = np.zeros(count)
        # More than the relative error of a distance, and of each step taken with it below.
        self._slack = (dims + 16) * 2.0**-52
        self._running: tuple[ExactSums, HostArray] | None = None
        """Sums, and the labels that they go by."""

    def take(self, positions: HostArray) -> HostArray:
        return read_rows(self._rows, positions)

    def _find_nearest(self) -> Nearest:
        centres, count = self._centres, len(self._rows)
        if self._index is None:
            self._index = KeyIndex(centres, self.metric, self._device, count, self.log)
        else:
            self._index.replace(centres)
        before, self._searched, movement = self._searched, centres, None
        if before.shape == centres.shape:
            movement = self._movement(self._index, before)
        else:
            self._running = None
        found = Nearest(np.empty(count), np.empty(count, np.int64))
        for block in blocks(count, self._index.batch_size()):
            unsettled = np.arange(block.start, block.stop)
            if movement is not None:
                unsettled = unsettled[~self._try_candidates(block, movement, found)]
            if len(unsettled):
                self._search(self._index, unsettled, found)
            release_pages(self._rows[block])
        return found

    def _find_sums(self) -> ExactSums:
        labels, (count, dims) = self.nearest().ids, self.shape
        sums, summed = self._running or (
            ExactSums(len(self._centres), dims + 1),
            np.full(count, -1),
        )
        changed = np.flatnonzero(labels != summed)
        size = min(max(1, _VALUES_PER_SUM // dims), MOST_ROWS_AT_ONCE)
        for block in blocks(len(changed), size):
            at = changed[block]
            weights = None if self.weights is None else self.weights[at]
            sums.move(terms(self.take(at), weights, self.metric.measure), summed[at], labels[at])
        self._running = sums, labels
        return sums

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

    def _try_candidates(self, block: slice, movement: list[_Movers], found: Nearest) -> HostArray:
        """Take each row's nearest candidate. Returns whether every other centre is farther."""
        candidates = self._candidates[block, : len(self._centres)]
        keys = listed_keys(self._centres, self._rows[block], candidates, self.metric.measure)
        best = np.arange(len(keys)), keys.argmin(axis=1)
        keys, ids = keys[best], candidates[best]
        found.keys[block], found.ids[block] = keys, ids
        distances, bounds = self._above(np.sqrt(keys)), self._lower_bounds[block]
        # The triangle inequality, from a centre's old place and from the nearest candidate.
        by_class = [np.maximum(bounds - each.move, each.gaps[ids] - distances) for each in movement]
        bounds[:] = self._below(np.min(by_class, axis=0))
        return np.asarray(distances < bounds)

    def _search(self, index: KeyIndex, positions: HostArray, found: Nearest) -> None:
        k = min(len(self._centres), _CANDIDATES + 1)
        keys, ids = index.search(take(self._rows, positions), TopK(k))
        found.keys[positions], found.ids[positions] = keys[:, 0], ids[:, 0]
        # In order of id, so that the first of several equal keys is the lowest centre's.
        self._candidates[positions, :k] = np.sort(ids[:, :_CANDIDATES], axis=1)
        others = np.sqrt(keys[:, -1]) if k > _CANDIDATES else np.inf
        self._lower_bounds[positions] = self._below(others)

    def _above(self, distances: HostArray) -> HostArray:
        return np.asarray(distances * (1 + self._slack) + _TINY)

    def _below(self, distances: HostArray | float) -> HostArray:
        return np.asarray(distances * (1 - self._slack) - _TINY)
