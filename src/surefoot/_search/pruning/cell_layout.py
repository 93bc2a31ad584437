"""A GPU's cells: their bounds, which of them a block of queries reaches, and their tiles."""

from typing import NamedTuple

import numpy as np

from surefoot._errors import DeviceFaultError
from surefoot._protocols.card_pruning import (
    BLOCK_QUERIES,
    LISTED_ROWS,
    CardPruningStore,
    CellTable,
    raised,
)
from surefoot._protocols.metrics import Measure, widen
from surefoot._protocols.pruning import cell_measure
from surefoot._protocols.search import Nearest, TileLists
from surefoot._search.pruning.cells import Centres, Search
from surefoot._util.arrays import Array, HostArray, in_order, join, namespace, on_host, to_host

# Of a query's distance to its nearest centre. In 40 clusters, blocks then read 4.8% of the rows,
# and one query in 400 needs a second try. 0.85 and 0.95 were no quicker (H200).
_GUESSED_SHARE = 0.9
_CHECKED_QUERIES, _CHECKED_ROWS = 4, 1 << 16
_NO_ROWS = np.empty(0, np.intp)


def card_centres(
    store: CardPruningStore, measure: Measure, sample: HostArray, count: int
) -> Centres:
    own = cell_measure(measure)

    def searcher(centres: HostArray) -> Search:
        def search(vectors: Array, k: int) -> Nearest:
            keys, homes = map(to_host, store.nearest_centres(vectors, centres, own))
            return Nearest(keys[:, None], homes[:, None])

        return search

    def all_keys(centres: HostArray) -> HostArray:
        points = widen(centres, own)
        gaps = (points - point for point in points)
        if own.biased:
            return np.array([np.einsum("ij,ij->i", gap, gap) for gap in gaps])
        total = np.sum if own is Measure.MANHATTAN else np.max
        return np.array([total(abs(gap), 1) for gap in gaps])

    return Centres(sample, count, own, searcher, all_keys)


class Homes(NamedTuple):
    """Of queries that are taken in `order`, so that a block's have the same cells in reach.

    They stay on a card that torch can compute on, as the host would take longer than the scan.
    """

    order: Array
    asked: Array
    """For `CardPruningStore.reach`, with a guess at each k-th key."""


class CellLayout:
    """Rows lie cell by cell, so a tile at a border belongs to both."""

    def __init__(
        self, store: CardPruningStore, measure: Measure, rows: Array, centres: Centres
    ) -> None:
        cells, (keys, labels) = centres.divide(rows, at_once=True)
        self.store, self._measure, self.labels = store, measure, labels.astype(np.int16)
        self._sizes = sizes = np.bincount(labels, minlength=len(centres))
        ends = sizes.cumsum()
        self._first_tiles = (ends - sizes) // LISTED_ROWS
        self._last_tiles = (ends - 1) // LISTED_ROWS
        leads = np.zeros((len(centres), len(centres)))
        if measure is not Measure.PRODUCT:
            leads[:, sizes > 0] = self._leads(rows, raised(keys), cells.centres).T
        self._table = CellTable.of(cells, leads, measure)

    def _leads(self, rows: Array, own: HostArray, centres: HostArray) -> HostArray:
        """For each cell that has rows. Its last row is repeated, to fill its last block."""
        order, sizes = self.labels.argsort(kind="stable").astype(np.int32), self._sizes
        places = np.repeat(sizes.cumsum(), -sizes % BLOCK_QUERIES)
        positions = np.insert(order, places, order[places - 1])
        least = self.store.least_leads(rows, positions, own, centres)
        blocks = -(-sizes[sizes > 0] // BLOCK_QUERIES)
        each = np.split(least[:, : len(centres)], blocks.cumsum()[:-1])
        return np.array([cell.min(0) for cell in each])

    def homes(self, queries: Array) -> Homes:
        keys, cells = self.store.nearest_centres(queries, self._table.centres, self._measure)
        guesses, library = keys, namespace(keys)
        if self._measure is not Measure.PRODUCT:
            guesses = keys * _GUESSED_SHARE ** (2 if self._measure.biased else 1)
        asked = library.stack([raised(keys), library.asarray(cells, dtype=keys.dtype), guesses])
        # Those that are far from their centres reach the most cells, and so share blocks.
        order = keys.argsort()
        if on_host(cells):  # NumPy sorts short integers by their digits
            order = order[cells[order].astype(np.int16).argsort(kind="stable")]
        else:
            order = order[cells[order].argsort(stable=True)]
        return Homes(order, asked[:, order])

    def reach(
        self, queries: Array, asked: Array, canaries: HostArray = _NO_ROWS
    ) -> tuple[HostArray, HostArray]:
        """As `CardPruningStore.reach`. Canaries, which come last, reach only their own cells."""
        count = asked.shape[1]
        if len(canaries):
            asked = join([asked, np.tile([[0], [0], [-np.inf]], len(canaries))], axis=1)
        reached, beyond = self.store.reach(queries, self._table, asked)
        reached = reached[:, : len(self._sizes)] & (self._sizes > 0)
        reached[(count + np.arange(len(canaries))) // BLOCK_QUERIES, self.labels[canaries]] = True
        return reached, beyond[:count]

    def tiles(self, reached: HostArray) -> TileLists:
        """From (blocks, cells) flags."""
        if not reached.any():  # not every device has empty buffers
            reached[0] = np.arange(reached.shape[1]) == self.labels[0]
        blocks, cells = np.divmod(np.flatnonzero(reached), reached.shape[1])
        firsts, lasts = self._first_tiles[cells], self._last_tiles[cells]
        firsts[1:] += (blocks[1:] == blocks[:-1]) & (firsts[1:] == lasts[:-1])
        counts = lasts + 1 - firsts
        starts = np.append(0, counts.cumsum())[blocks.searchsorted(np.arange(len(reached) + 1))]
        return TileLists(*(each.astype(np.int32) for each in (starts, firsts, counts)))

    def share(self, queries: HostArray, k: int, usual_key: float) -> float:
        """Of the rows that these queries would read, if their k-th keys were about this one."""
        order, asked = self.homes(queries)
        asked[2] = asked[2].clip(usual_key, np.inf if k else usual_key)
        reached, _ = self.reach(in_order(queries, order), asked)
        return float((reached * self._sizes).sum(1).mean() / len(self.labels))

    def check(self, queries: Array) -> None:
        """Raises DeviceFaultError if the formula refutes a bound, for own queries and some rows."""
        order, asked = self.homes(queries)
        asking = in_order(queries, order[:_CHECKED_QUERIES])
        (reached,), beyond = self.reach(asking, asked[:, :_CHECKED_QUERIES])
        skipped, step = np.zeros(len(self.labels), bool), -(-len(self.labels) // _CHECKED_ROWS)
        skipped[::step] = ~reached[self.labels[::step]]
        if skipped.any():
            nearest = to_host(self.store.compare_nearest(asking, skipped, 1).keys)[:, 0]
            if not (nearest >= beyond).all():
                raise DeviceFaultError("a row was nearer than its cell's bound")
