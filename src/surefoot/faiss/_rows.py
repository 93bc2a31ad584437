"""Rows numbered by position, as in FAISS, over an index whose ids never change."""

from collections.abc import Iterator

import numpy as np

from surefoot._index.index import Index, snapshot_of
from surefoot._index.results import SearchReport
from surefoot._util.arrays import HostArray, join, to_host
from surefoot._util.locks import Lock
from surefoot.faiss import _routing

_VALUES_PER_BLOCK = 1 << 23


class Rows:
    """Any number of threads may read at once. As in FAISS, a change must have it to itself.

    Added rows wait until they are needed, since programs often add one at a time.
    """

    def __init__(self, dims: int, metric: str, device: str) -> None:
        self.dims = dims
        self.metric = metric
        self.dtype = np.dtype(np.uint8 if metric == "hamming" else np.float32)
        self.device = _routing.chosen_device(device)
        self.count = 0
        self.report: SearchReport | None = None
        self._waiting: list[HostArray] = []
        self._index: Index | None = None
        self._ids: HostArray | None = None
        """The index's id at each position, ascending. None while the two are equal."""
        self._settling = Lock()

    def add(self, rows: HostArray) -> None:
        """Takes the array for its own."""
        if len(rows):
            self._waiting.append(rows)
            self.count += len(rows)

    def remove(self, mask: HostArray) -> None:
        if mask.any():
            index = self._settled()
            ids = np.arange(self.count) if self._ids is None else self._ids
            index.remove(ids[mask])
            self._ids = ids[~mask]
            self.count = len(self._ids)

    def nearest(
        self, queries: HostArray, k: int, mask: HostArray | None
    ) -> tuple[HostArray, HostArray]:
        """At most k columns of distances and positions. Position -1 is padding."""
        if not self.count:
            return np.empty((len(queries), 0)), np.empty((len(queries), 0), np.int64)
        result = self._settled().search(queries, min(k, self.count), self._allowed(mask))
        self._record(result.report)
        return result.distances, self._positions(result.ids)

    def within(
        self, queries: HostArray, radius: float, mask: HostArray | None
    ) -> tuple[HostArray, HostArray, HostArray]:
        """Offsets, distances and positions. The radius is inclusive."""
        if not self.count or (radius < 0 and self.metric != "inner_product"):
            return np.zeros(len(queries) + 1, np.int64), np.empty(0), np.empty(0, np.int64)
        result = self._settled().radius(queries, radius, self._allowed(mask))
        self._record(result.report)
        return result.offsets, result.distances, self._positions(result.ids)

    def read(self, positions: HostArray) -> HostArray:
        """A copy of the rows at these positions, which may repeat and be in any order."""
        if not len(positions):
            return np.empty((0, self.dims), self.dtype)
        snapshot = snapshot_of(self._settled())  # first, as it gives the waiting rows their ids
        distinct, order = np.unique(positions, return_inverse=True)
        ids = distinct if self._ids is None else self._ids[distinct]
        return np.asarray(snapshot.rows_of(ids)[order])

    def blocks(self) -> Iterator[HostArray]:
        """Every row, in order. Not to be written to."""
        with self._settling:
            snapshot = None if self._index is None else snapshot_of(self._index)
            waiting = list(self._waiting)
        if snapshot is not None:
            for rows, _ in snapshot.blocks(max(1, _VALUES_PER_BLOCK // self.dims)):
                yield to_host(rows)
        yield from waiting

    def _record(self, report: SearchReport) -> None:
        self.report = report
        _routing.count_served(report.device)

    def _settled(self) -> Index:
        with self._settling:
            if self._waiting:
                self._waiting = [join(self._waiting)]
                if self._index is None:
                    self._index = Index(self._waiting[0], self.metric, self.device, copy=False)
                else:
                    ids = self._index.add(self._waiting[0])
                    if self._ids is not None:
                        self._ids = np.concatenate([self._ids, ids])
                self._waiting = []
            assert self._index is not None
            return self._index

    def _allowed(self, mask: HostArray | None) -> HostArray | None:
        return mask if mask is None or self._ids is None else self._ids[mask]

    def _positions(self, ids: HostArray) -> HostArray:
        return ids if self._ids is None else np.where(ids < 0, -1, np.searchsorted(self._ids, ids))
