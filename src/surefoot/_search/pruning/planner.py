"""Decides whether a segment's scans skip cells and read prefixes, and when.

Nothing here can make an answer wrong. A sample is tried once the segment has scanned about as much
as the cheapest bound costs to build. The best plan is then built once it would have saved its own
cost. So the total is at most about twice what foresight would have spent.
"""

from collections.abc import Callable
from typing import cast

import numpy as np

from surefoot._protocols.bounds import MOST_DIMS
from surefoot._protocols.metrics import Measure, widen
from surefoot._protocols.pruning import PruningStore, cell_measure
from surefoot._search.pruning.cells import ROWS_PER_CENTRE, Centres, Search
from surefoot._search.pruning.costs import (
    MEMORY_BOUND_QUERIES,
    Plan,
    cheapest_plan,
    least_building,
    scan_cost,
)
from surefoot._search.pruning.prefix import PrincipalAxes
from surefoot._search.pruning.sample import Trial, screen
from surefoot._search.scanner import Scanner
from surefoot._util.arrays import HostArray, take, to_host
from surefoot._util.blas_threads import blas_threads

FEWEST_ROWS = 1 << 14
TRIAL_QUERIES, TRIAL_BYTES = 32, 48 << 20
_SCREENED_ROWS, _TRIAL_ROWS, _AXES_ROWS, _SAMPLE_VALUES = 512, 4096, 8192, 1 << 22
_ROWS_PER_CELL, _CELL_STEP, _MOST_CELLS = 2048, 32, 1024
# Where no plan pays, the sample is tried again once the work has grown so many times.
_RETRY_GROWTH = 8


class Planner:
    """For one segment. One thread at a time may call `plan`."""

    def __init__(self, scanner: Scanner, measure: Measure) -> None:
        self._measure, (self._count, self._dims) = measure, scanner.store.rows.shape
        self._has_prefix = measure.by_product and self._dims <= MOST_DIMS["prefix"]
        self._scan = scan_cost(self._count, self._dims, measure)
        self._work, self._due = 0.0, least_building(self._count, self._dims, self._has_prefix)
        self._plan: Plan | None = None

    def is_due(self, queries: int) -> bool:
        """Counts a call that is about to be scanned."""
        self._work += max(queries, MEMORY_BOUND_QUERIES) * self._scan
        return self._work >= self._due

    def plan(
        self,
        scanner: Scanner,
        asked: Callable[[], tuple[HostArray, HostArray]],
        searcher: Callable[[HostArray, Measure], Search],
    ) -> Plan | None:
        """What to build now, if anything. `asked` gives some queries and their k-th keys."""
        if self._plan is None:
            with np.errstate(all="ignore"), blas_threads():
                self._plan = self._choose(scanner, asked, searcher)
        if not (plan := self._plan):
            self.postpone()
        elif plan.saving * self._work < plan.building:
            self._due = plan.building / plan.saving
            return None
        return plan

    def postpone(self) -> None:
        """There is no plan, or no room for it."""
        self._plan, self._due = None, self._work * _RETRY_GROWTH

    def _choose(
        self,
        scanner: Scanner,
        asked: Callable[[], tuple[HostArray, HostArray]],
        searcher: Callable[[HostArray, Measure], Search],
    ) -> Plan | None:
        store, measure = cast(PruningStore, scanner.store), self._measure
        random = np.random.default_rng(0)

        def sample(size: int) -> HostArray:
            size = min(size, self._count, max(_SCREENED_ROWS, _SAMPLE_VALUES // self._dims))
            positions = np.sort(random.choice(self._count, size, replace=False))
            return to_host(take(store.rows, positions))

        clustered, low_rank = screen(widen(random.permutation(sample(_SCREENED_ROWS)), measure))
        low_rank &= self._has_prefix
        if not (clustered or low_rank) or scanner.normalization is None:
            return None
        trial = Trial(measure, scanner.normalization, sample(_TRIAL_ROWS), *asked())
        count = min(max(1, self._count // (_ROWS_PER_CELL * _CELL_STEP)) * _CELL_STEP, _MOST_CELLS)
        own = cell_measure(measure)
        centres = Centres(sample(ROWS_PER_CENTRE * count), count, own, lambda c: searcher(c, own))
        axes = PrincipalAxes(trial.normalized(sample(_AXES_ROWS))) if low_rank else None
        return cheapest_plan(store, trial, centres, axes)
