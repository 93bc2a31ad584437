"""One call's queries on a GPU's rows in cells.

A query's first try guesses its k-th key, and its block reads the cells within that. The answer
stands only if every other cell is beyond the k-th key that was found. Otherwise the second try
reads the cells within that key, which is no guess.
"""

from typing import Any

import numpy as np

from surefoot._protocols.card_pruning import BLOCK_QUERIES, LISTED_ROWS
from surefoot._protocols.search import Store, TileLists
from surefoot._search.certify import QueryBatch, Scanned
from surefoot._search.pruning.cell_layout import CellLayout
from surefoot._search.reductions import Reduction
from surefoot._util.arrays import Array, HostArray, beside, in_order, namespace, span, to_host


class CellBatch(QueryBatch[Any]):
    """Its positions are those of the queries once they are sorted by cell."""

    _guesses = True

    def __init__(
        self,
        cells: CellLayout,
        store: Store,
        queries: Array,
        reduction: Reduction[Any],
        *rest: Any,
    ) -> None:
        self._cells, (self._order, self._asked) = cells, cells.homes(queries)
        if reduction.known is not None or reduction.groups:
            reduction = reduction.for_queries(to_host(self._order))
        super().__init__(store, in_order(queries, self._order), reduction, *rest)
        if not self.k:
            self._asked[2] = np.inf

    def result(self) -> Any:
        return self._reduction.put_back(super().result(), self._order)

    def _tiles(self, queries: Array, where: slice | HostArray, canaries: HostArray) -> TileLists:
        bounds = self._key_bounds[where]
        asked = self._asked[:, where if isinstance(where, slice) else beside(where, self._asked)]
        if bounds.min() < np.inf:
            asked[2] = namespace(asked).minimum(asked[2], beside(bounds, asked))
        reached, self._beyond = self._cells.reach(queries, asked, canaries)
        return self._cells.tiles(reached)

    def _note_scan(self, batch: HostArray, made: Scanned) -> HostArray:
        count, known = len(batch), self._reduction.known
        keys = made.certificate.bounds[:count]
        if known is not None:
            keys = np.minimum(keys, known[span(batch)])
        made.certified[:count] &= (keys < self._beyond) | (self._beyond == np.inf)
        assert made.request.tiles
        read = np.minimum(np.diff(made.request.tiles.starts) * LISTED_ROWS, len(self._cells.labels))
        again = super()._note_scan(batch, made._replace(read=read.repeat(BLOCK_QUERIES)))
        if len(again):
            self._asked[2, beside(again, self._asked)] = np.inf
        self.only_scan = None  # other queries would reach other cells
        return again
