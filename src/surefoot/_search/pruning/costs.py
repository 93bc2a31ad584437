"""Predicts from a trial what each way of pruning would save, and what it costs to build.

Costs count work, and never read a clock. Their unit is one value of one row in an int8 scan for one
query. `benchmarks/pruning.py` checks the outcome (Zen 5, with AVX-512 VNNI and with AVX2).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from surefoot._protocols.bounds import Precision
from surefoot._protocols.metrics import Measure
from surefoot._protocols.pruning import Prefix, PruningStore
from surefoot._search.pruning.cells import Centres
from surefoot._search.pruning.prefix import PrincipalAxes
from surefoot._search.pruning.sample import Trial
from surefoot._util.arrays import HostArray

MEMORY_BOUND_QUERIES = 12
"""A smaller call takes as long as one of so many queries, since it reads the same rows."""
_MOST_COST_SHARE = 0.8
# The first is many times what a trial takes, so that one which finds nothing is hardly noticed.
_TRIAL, _EIGEN_TERM = 6e10, 100
_QUERY, _SCANNED_ROW, _VALUE_OF_NO_PRODUCT = 1e6, 24, 8
_PACKED_VALUE, _PACKED_QUERY, _ASSIGNED_ROW = 400, 2e4, 3e4
_PROJECTED_TERM, _CENTRE_TERM = 10, 24
# A row that is fetched by itself, and each of its bytes: to bound it again, or to re-rank it.
_WHOLE_ROW, _WHOLE_BYTE, _RANKED_ROW, _RANKED_VALUE = 3000, 12, 4e4, 100
# While its threshold rises, a query has these hits, and so many times those of the last threshold.
_FIRST_HITS, _HIT_GROWTH = 150, 1.8
# As a share of the product of two vectors' lengths.
INT8_ERROR = 0.018


class Plan(NamedTuple):
    centres: Centres
    own_centres: bool
    prefix: Prefix | None
    saving: float
    """As a share of `scan_cost`."""
    building: float


class _Option(NamedTuple):
    cost: float
    own_centres: bool
    width: int
    """Of the prefix, or 0."""


def scan_cost(rows: int, dims: int, measure: Measure) -> float:
    """For one query that skips nothing."""
    return float(rows * (dims * (1 if measure.by_product else _VALUE_OF_NO_PRODUCT) + _SCANNED_ROW))


def least_building(rows: int, dims: int, has_prefix: bool) -> float:
    """Of a trial and the cheapest plan."""
    return rows * dims * 2 * _PACKED_VALUE + _TRIAL + has_prefix * _EIGEN_TERM * dims**3


def cheapest_plan(
    store: PruningStore, trial: Trial, centres: Centres, axes: PrincipalAxes | None
) -> Plan | None:
    """None unless one costs clearly less than a plain scan."""
    (count, dims), measure = store.rows.shape, trial.measure
    cells, (_, labels) = centres.divide(trial.rows)
    least = store.least_keys(trial.queries, cells, trial.gains)
    reached = least <= (trial.gains * trial.keys)[:, None]
    whole: Precision = "int8"
    if measure.by_product:
        model = _ProductModel(trial, count, reached, labels, trial.normalized(cells.centres))
        plain, best, whole = model.plain(), min(model.options(axes)), model.whole
    else:
        plain = _QUERY + scan_cost(count, dims, measure)
        best = _Option(_QUERY + reached[:, labels].mean() * (plain - _QUERY), False, 0)
    cost = best.cost + len(centres) * dims * _CENTRE_TERM
    prefix = axes.prefix(best.width, whole) if axes and best.width else None
    if cost > _MOST_COST_SHARE * plain or (best.width and not prefix):
        return None
    row = _ASSIGNED_ROW + 2 * dims * _PACKED_VALUE + 2 * scan_cost(len(centres), dims, measure)
    row += best.width * (dims * _PROJECTED_TERM + _PACKED_VALUE)
    saving = (plain - cost) / scan_cost(count, dims, measure)
    return Plan(centres, best.own_centres, prefix, float(saving), row * count)


class _ProductModel:
    """A query's cost, for the measures that a product can scan."""

    def __init__(
        self, trial: Trial, count: int, reached: HostArray, labels: HostArray, centres: HostArray
    ) -> None:
        """`reached` is (queries, cells), and `labels` are the cells of the trial's rows."""
        self._trial, self._count, self._dims = trial, count, trial.rows.shape[1]
        self._near, self._visits = reached[:, labels], reached.sum(1).mean()
        rows, grid = trial.normalized_rows, trial.normalization.grid
        self._about = {False: trial.about(np.zeros_like(rows)), True: trial.about(centres[labels])}
        self._exact = bool(
            grid and trial.measure is Measure.SQUARED and np.abs(rows).max() <= 128 * grid
        )
        coarse = self._ranking(False) > self._count * self._dims / 50
        self.whole: Precision = "int16" if coarse else "int8"

    def plain(self) -> float:
        return _QUERY + self._scanning(self._about[False][1], self._dims) + self._ranking(False)

    def options(self, axes: PrincipalAxes | None) -> Iterator[_Option]:
        dims, bounds = self._dims, list(axes.bounds(self._trial)) if axes else []
        whole_row = _WHOLE_ROW + _WHOLE_BYTE * dims * np.dtype(self.whole).itemsize
        for own, (lengths, in_reach) in self._about.items():
            scanned, packs = self._near & in_reach, self._visits if own else 1

            def cost(width: int, scanned: HostArray = scanned, packs: float = packs) -> float:
                packing = packs * (_PACKED_QUERY + _PACKED_VALUE * width)
                return _QUERY + packing + self._scanning(scanned, width)

            yield _Option(cost(dims) + self._ranking(own), own, 0)
            for width, products in bounds:
                hits = scanned & (products + INT8_ERROR * lengths >= self._trial.least_products)
                following = (_FIRST_HITS + hits.mean(1) * self._count * _HIT_GROWTH) * whole_row
                following = np.minimum(following, 2 * self._count * dims).mean()
                yield _Option(cost(width) + width * dims * _PROJECTED_TERM + following, own, width)

    def _scanning(self, scanned: HostArray, width: int) -> float:
        return float(scanned.mean() * self._count * (width + _SCANNED_ROW))

    def _ranking(self, own_centres: bool) -> float:
        """Of the rows that int8 leaves in doubt, or else of a finer scan."""
        if self._exact:
            return 0.0
        trial, (lengths, in_reach) = self._trial, self._about[own_centres]
        shortfall = trial.least_products - trial.products
        doubtful = ((shortfall > 0) & (shortfall <= 1.5 * INT8_ERROR * lengths)).mean(1)
        ranking = doubtful * self._count * (_RANKED_ROW + _RANKED_VALUE * self._dims)
        return float(np.minimum(ranking, 2 * self._scanning(in_reach, self._dims)).mean())
