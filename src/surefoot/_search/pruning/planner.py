"""Decides whether a segment's scans skip cells and read prefixes, and when.

Nothing here can make an answer wrong. A sample is tried once the segment has scanned about as much
as the cheapest bound costs to build. The best plan is then built once it would have saved its own
cost. So the total is at most about twice what foresight would have spent.
"""

from collections.abc import Callable
from typing import cast

import numpy as np

from surefoot._protocols.bounds import MOST_DIMS
from surefoot._protocols.metrics import Measure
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
from surefoot._search.pruning.sample import AXES_ROWS, TRIAL_ROWS, Sampler, Trial
from surefoot._search.scanner import Scanner
from surefoot._util.arrays import HostArray
from surefoot._util.blas_threads import blas_threads

FEWEST_ROWS = 1 << 14
TRIAL_QUERIES, TRIAL_BYTES = 32, 48 << 20
RETRY_GROWTH = 8
"""Where no plan pays, the sample is tried again once the work has grown so many times."""
_ROWS_PER_CELL, _CELL_STEP, _MOST_CELLS = 2048, 32, 1024

Asked = Callable[[], tuple[int, HostArray, HostArray]]
"""Gives a call's k, some queries, and their k-th keys."""
Searcher = Callable[[HostArray, Measure], Search]


class Planner:
    """For one segment on the CPU. One thread at a time may call `pruned`."""

    def __init__(self, scanner: Scanner, measure: Measure) -> None:
        self._measure, (self._count, self._dims) = measure, scanner.store.rows.shape
        self._has_prefix = measure.by_product and self._dims <= MOST_DIMS["prefix"]
        self._scan = scan_cost(self._count, self._dims, measure)
        self._work, self._due = 0.0, least_building(self._count, self._dims, self._has_prefix)
        self._plan: Plan | None = None

    def is_due(self, queries: int, coming: int) -> bool:
        """Counts a call that is about to be scanned. A few thousand queries decide, so not the
        `coming` ones."""
        self._work += max(queries, MEMORY_BOUND_QUERIES) * self._scan
        return self._work >= self._due

    def pruned(self, scanner: Scanner, asked: Asked, searcher: Searcher) -> Scanner | None:
        """The scanner to go on with, if one is worth building now."""
        if self._plan is None:
            with np.errstate(all="ignore"), blas_threads():
                self._plan = self._choose(scanner, asked, searcher)
        if (plan := self._plan) and plan.saving * self._work < plan.building:
            self._due = plan.building / plan.saving
            return None
        if not (built := plan and scanner.pruned(plan.centres, plan.own_centres, plan.prefix)):
            self.postpone()
        return built

    def postpone(self) -> None:
        """There is no plan, or no room for it."""
        self._plan, self._due = None, self._work * RETRY_GROWTH

    def _choose(self, scanner: Scanner, asked: Asked, searcher: Searcher) -> Plan | None:
        store, measure = cast(PruningStore, scanner.store), self._measure
        sampler = Sampler(store.rows, measure)
        clustered, low_rank = sampler.screen()
        low_rank &= self._has_prefix
        if not (clustered or low_rank) or scanner.normalization is None:
            return None
        trial = Trial(measure, scanner.normalization, sampler.rows(TRIAL_ROWS), *asked()[1:])
        count = min(max(1, self._count // (_ROWS_PER_CELL * _CELL_STEP)) * _CELL_STEP, _MOST_CELLS)
        own, sample = cell_measure(measure), sampler.rows(ROWS_PER_CENTRE * count)
        centres = Centres(sample, count, own, lambda c: searcher(c, own))
        axes = PrincipalAxes(trial.normalized(sampler.rows(AXES_ROWS))) if low_rank else None
        return cheapest_plan(store, trial, centres, axes)
