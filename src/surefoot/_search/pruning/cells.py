"""Divides rows into cells around centres, which come from k-means on a sample."""

from collections.abc import Callable

import numpy as np

from surefoot._protocols.metrics import Measure, widen
from surefoot._protocols.pruning import Cells
from surefoot._protocols.search import Nearest
from surefoot._util.arrays import Array, HostArray, distinct
from surefoot._util.validation import peak_range

Search = Callable[[Array, int], Nearest]
"""From queries and k to their exact answer, on the host."""

ROWS_PER_CENTRE, ITERATIONS = 24, 4
_VALUES_AT_ONCE = 1 << 21


class Centres:
    def __init__(
        self,
        sample: HostArray,
        count: int,
        measure: Measure,
        searcher: Callable[[HostArray], Search],
        all_keys: Callable[[HostArray], HostArray] | None = None,
    ) -> None:
        """Up to `count` of them. `measure` is the cells' own, and `searcher` searches under it.

        If that finds only the one nearest, `all_keys` must give the keys between centres.
        """
        points = widen(sample, measure)
        if measure is Measure.CHORD:
            points = points[points.any(1)]
        centres = points[np.random.default_rng(0).permutation(len(points))[:count]]
        for _ in range(ITERATIONS):
            labels = searcher(centres)(points, 1).ids[:, 0]
            sizes = np.bincount(labels)
            sizes = sizes[sizes > 0]
            sums = np.add.reduceat(points[np.argsort(labels)], sizes.cumsum() - sizes)
            # A mean may be too small to search, where a row of the sample is not.
            means = sums / sizes[:, None]
            centres = np.where(_searchable(means)[:, None], means, centres[distinct(labels)])
        gaps = all_keys(centres) if all_keys else _gaps(searcher(centres), centres)
        order = _chain(gaps)
        self._centres, self._gaps = centres[order], gaps[np.ix_(order, order)]
        self._search = searcher(self._centres)

    def __len__(self) -> int:
        return len(self._centres)

    def divide(self, rows: Array, at_once: bool = False) -> tuple[Cells, Nearest]:
        """The cells of these rows, and each row's key to its centre with that centre's number."""
        keys, labels = np.empty(len(rows)), np.empty(len(rows), np.int32)
        radii, step = np.zeros(len(self)), max(1, _VALUES_AT_ONCE // rows.shape[1])
        step = len(rows) if at_once else step
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            found = self._search(rows if at_once else rows[some], 1)
            keys[some], labels[some] = (each[:, 0] for each in found)
        np.maximum.at(radii, labels, keys)
        return Cells(self._centres, radii, self._gaps), Nearest(keys, labels)


def _searchable(vectors: HostArray) -> HostArray:
    return np.asarray(np.abs(vectors).max(1) >= peak_range(vectors.shape[1])[0])


def _gaps(search: Search, centres: HostArray) -> HostArray:
    keys, ids = search(centres, len(centres))
    gaps = np.empty_like(keys)
    np.put_along_axis(gaps, ids, keys, axis=1)
    return np.asarray(gaps)


def _chain(gaps: HostArray) -> HostArray:
    """Each is followed by the nearest that is left, so that a block's queries share cells."""
    order, taken = [int(gaps[0].argmax())], np.zeros(len(gaps), bool)
    for _ in range(len(gaps) - 1):
        taken[order[-1]] = True
        order.append(int(np.where(taken, np.inf, gaps[order[-1]]).argmin()))
    return np.array(order)
