"""The planner for a GPU, which gets either cells or prefixes, and keeps its plain scan too.

Costs are in seconds, from the backend's `CardCosts` and the constants here; no clock is read. The
host's part of planning takes as long as a large search on a fast card, so each step of it waits
until the queries could repay it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from surefoot._errors import DeviceFaultError
from surefoot._protocols.bounds import MOST_DIMS
from surefoot._protocols.card_pruning import CELL_STEP, MOST_CELLS, CardPruningStore
from surefoot._protocols.metrics import Measure
from surefoot._search.certify import QueryBatch
from surefoot._search.pruning.cell_layout import CellLayout, card_centres
from surefoot._search.pruning.cells import ROWS_PER_CENTRE
from surefoot._search.pruning.costs import INT8_ERROR
from surefoot._search.pruning.planner import RETRY_GROWTH, TRIAL_QUERIES, Asked, Searcher
from surefoot._search.pruning.prefix import PrincipalAxes, with_slack
from surefoot._search.pruning.sample import TRIAL_ROWS, Sampler, Trial, squares
from surefoot._search.reductions import TopK
from surefoot._search.scanner import Calls, Scanner
from surefoot._util.arrays import Array, HostArray, spread_sample, take, to_host
from surefoot._util.blas_threads import blas_threads

# From `benchmarks/pruning.py --device`, on an H200 and its host. The first is 30 times what the
# look at a sample takes, and the others are for the host.
_FIRST_LOOK, _TRIAL, _EIGEN_TERM, _SORTED_ROW = 0.045, 0.025, 3e-10, 4e-8
_CELL_CALL, _CELL_QUERY, _PREFIX_CALL = 3e-3, 5e-8, 5e-4
# A row's share of what follows its products, in values, and the rows that a listed one brings.
_SCANNED_ROW, _GROUP_ROWS = 32, 32
# Packing a value, in float64 multiply-adds.
_PACKED_VALUE = 100
# For 707,000 sentences, the k-th best score was within 1.1 squared tails of the prefixes' for all
# but one query in 1,000. A threshold so low lets through that many times the extra hits.
_SLACK, _AMPLE_SLACK, _HIT_GROWTH = 1.1, 1.7, 2.5
_LISTED_PER_NEIGHBOUR, _LISTED_ERRORS, _MORE_NEIGHBOURS = 2, 1.5, 2
_MOST_COST_SHARE, _MOST_PREFIX_SAVING = 0.9, 0.5
# Fewer queries than this would each bring their block other cells.
_FEWEST_QUERIES, _FEWEST_FOR_CELLS = 32, 1024
_ROWS_PER_CELL, _TAIL_ROWS, _CHECKED_K = 2048, 256, 3


class CardPlan(NamedTuple):
    build: Callable[..., Scanner | None]
    """From the plain scanner, and `calls`."""
    calls: Calls
    saving: float
    """For each query."""
    building: float


class CardPlanner:
    """As `Planner`."""

    def __init__(self, scanner: Scanner, measure: Measure, work: float) -> None:
        self._store = store = cast(CardPruningStore, scanner.store)
        self._measure, (self._count, self._dims) = measure, map(int, store.rows.shape)
        self._costs = costs = store.costs(work)
        step = costs.width_step
        self._has_prefix = measure.by_product and 0 < step < self._dims <= MOST_DIMS["prefix"]
        self._scan = self._scanning(self._dims + -self._dims % min(step or 1, self._dims))
        self._least_saving = (1 - _MOST_COST_SHARE) * (self._scan + costs.query)
        self._cells = min(-(-self._count // (_ROWS_PER_CELL * CELL_STEP)) * CELL_STEP, MOST_CELLS)
        self._queries = self._expected = self._last_call = 0
        self._fewest = max(_FEWEST_QUERIES, _PREFIX_CALL / self._scan)
        self._due = _FIRST_LOOK / self._scan
        self._plan: CardPlan | None = None

    def is_due(self, queries: int, coming: int) -> bool:
        """Counts a call that is about to be scanned. So many more queries are known to follow."""
        if queries < self._fewest:  # no bound would serve it
            return False
        self._queries += queries
        self._expected, self._last_call = self._queries + coming, queries
        return self._expected >= self._due

    def pruned(self, scanner: Scanner, asked: Asked, searcher: Searcher) -> Scanner | None:
        if self._plan is None:
            with np.errstate(all="ignore"), blas_threads():
                self._plan = self._choose(scanner, asked)
        if not (plan := self._plan) or not self._repaid(plan.building / plan.saving):
            return None
        if self._last_call < plan.calls.fewest_queries:
            self._fewest = plan.calls.fewest_queries
            return None
        if not (built := plan.build(scanner, calls=plan.calls)):
            self.postpone()
            return None
        # Their kernels may never have run on this kind of card.
        queries = take(self._store.rows, spread_sample(self._count, TRIAL_QUERIES))
        if built.cells:
            built.cells.check(queries)
        elif not np.array_equal(_nearest_keys(built, queries), _nearest_keys(scanner, queries)):
            raise DeviceFaultError("a scan of the prefixes lost a neighbour")
        return built

    def postpone(self) -> None:
        self._plan, self._due = None, self._expected * RETRY_GROWTH

    def _repaid(self, queries: float) -> bool:
        self._due = queries
        return self._expected >= queries

    def _choose(self, scanner: Scanner, asked: Asked) -> CardPlan | None:
        """None sets the next time to look."""
        sampler, dims = Sampler(self._store.rows, self._measure), self._dims
        clustered, low_rank = sampler.screen()
        low_rank &= self._has_prefix
        # The queries that would repay each trial and its bound, at the best.
        for_cells = (_TRIAL + self._dividing()) / self._scan
        for_prefix = (_TRIAL + _EIGEN_TERM * dims**3) / (_MOST_PREFIX_SAVING * self._scan)
        plans = []
        if (clustered or low_rank) and scanner.normalization:
            if not self._repaid(for_cells if clustered else for_prefix):
                return None
            k, queries, keys = asked()
            rows = sampler.rows(TRIAL_ROWS)
            trial = Trial(self._measure, scanner.normalization, rows, queries, keys)
            if clustered:
                plans.append(self._try_cells(scanner, trial, k, sampler))
            beaten = plans and plans[0] and plans[0].saving > _MOST_PREFIX_SAVING * self._scan
            if low_rank and not beaten and self._expected >= for_prefix:
                plans.append(self._try_prefix(trial, k))
        if good := list(filter(None, plans)):
            return max(good, key=lambda plan: plan.saving)
        self.postpone()
        return None

    def _try_cells(
        self, scanner: Scanner, trial: Trial, k: int, sampler: Sampler
    ) -> CardPlan | None:
        """A sample's cells have more room between them than all the rows', so those come next."""
        store, costs, count = self._store, self._costs, self._cells
        centres = card_centres(store, self._measure, sampler.rows(ROWS_PER_CENTRE * count), count)
        overhead = _CELL_QUERY + count * (2 * self._dims * costs.float64 + costs.cell)
        listing = self._listing(trial)
        for rows in (trial.rows, store.rows):
            cells = CellLayout(store, self._measure, rows, centres)
            share = cells.share(trial.rows, k, float(np.median(trial.keys)))
            # Each scan now reads so little that it is worth only a shorter list.
            scans = [replace(s, capacity_share=share * s.capacity_share) for s in scanner.scans]
            cost, finer = share * self._scan + listing, share * self._scan * costs.finer
            if listing and len(scans) > 1 and finer < cost:
                cost, scans[:2] = finer, [replace(scans[1], least=scans[0].least)]
            saving = self._scan + listing - cost - overhead
            if not (saving > self._least_saving and scanner.has_room_for(scans[0].precision)):
                return None
        calls = Calls(max(_FEWEST_FOR_CELLS, _CELL_CALL / saving))
        building = self._count * self._dims * _PACKED_VALUE * costs.float64
        build = partial(Scanner.in_cells, cells=cells, scans=tuple(scans))
        return CardPlan(build, calls, saving, building)

    def _listing(self, trial: Trial) -> float:
        """Of the rows that int8 leaves in doubt. They are many where clusters lie far apart."""
        costs, dims = self._costs, self._dims
        if not costs.width_step or trial.normalization.grid:
            return 0.0
        vectors = trial.normalized_queries, trial.normalized_rows
        lengths = [np.sqrt(squares(each)) for each in vectors]
        residuals = [np.abs(each).max(1) / 127 * np.sqrt(dims / 12) for each in vectors]
        errors = np.outer(lengths[0], residuals[1]) + np.outer(residuals[0], lengths[1])
        shortfall = trial.least_products - trial.products
        rows = ((shortfall > 0) & (shortfall <= _LISTED_ERRORS * errors)).mean(1) * self._count
        each = dims * (_GROUP_ROWS * costs.fetched + costs.ranked)
        return float(np.minimum(rows * each, costs.finer * self._scan).mean())

    def _try_prefix(self, trial: Trial, k: int) -> CardPlan | None:
        costs, dims, count = self._costs, self._dims, self._count
        axes = PrincipalAxes(trial.normalized_rows)
        lengths = (np.sqrt(squares(x)) for x in (trial.normalized_queries, trial.normalized_rows))
        least = trial.least_products - INT8_ERROR * np.outer(*lengths)
        # A sample holds too few neighbours to count those, but shows the hits that a prefix adds.
        listed, missed = _LISTED_PER_NEIGHBOUR * max(k, 1), trial.products < least
        growth, ranked = (1, 0.0) if costs.bounds_whole_rows else (_HIT_GROWTH, dims * costs.ranked)
        options = []
        for width, products in axes.bounds(trial, costs.width_step):
            hits = (missed & (products >= least)).mean(1) * count * growth
            each = _GROUP_ROWS * width * costs.fetched + ranked
            # A query with too many hits takes the plain scan too.
            cost = np.minimum(hits * each, 2 * self._scan).mean() + width * dims * costs.float64
            cost += self._scanning(width) - listed * _GROUP_ROWS * (dims - width) * costs.fetched
            options.append((self._scan - float(cost), width))
        saving, width = max(options, default=(0, 0))
        if not saving > self._least_saving or not (found := axes.prefix(width, "int8")):
            return None
        tails = _AMPLE_SLACK if costs.bounds_whole_rows else _SLACK
        prefix = with_slack(found, trial.normalized_rows[:_TAIL_ROWS], self._measure, tails)
        # More neighbours bring far more hits.
        fewest = max(_FEWEST_QUERIES, _PREFIX_CALL / saving)
        calls = Calls(fewest, _MORE_NEIGHBOURS * max(k, 8), float(trial.keys.max()))
        building = count * dims * (width + _PACKED_VALUE) * costs.float64
        return CardPlan(partial(Scanner.with_prefixes, prefix=prefix), calls, saving, building)

    def _scanning(self, width: int) -> float:
        return self._count * (width + _SCANNED_ROW) * self._costs.scanned

    def _dividing(self) -> float:
        terms = self._dims * (2 * self._cells + _PACKED_VALUE)
        each = terms * self._costs.float64 + self._cells * self._costs.cell / 2 + _SORTED_ROW
        return self._count * each


def _nearest_keys(scanner: Scanner, queries: Array) -> HostArray:
    batch = QueryBatch(scanner.store, queries, TopK(_CHECKED_K), None, scanner.canaries, False)
    scanner.policy.settle(batch, scanner)
    return to_host(batch.result().keys)
