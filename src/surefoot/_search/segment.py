"""A fixed block of rows in one backend: its normalization, its packed copies, and its searches."""

import functools
import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from surefoot._errors import DeviceFaultError
from surefoot._protocols.backend import CompileError, SearchBackend
from surefoot._protocols.bounds import (
    MOST_DIMS,
    Normalization,
    Precision,
    choose_centre,
    choose_normalization,
)
from surefoot._protocols.metrics import Measure, widen
from surefoot._protocols.search import Filter, Shortcut
from surefoot._search.budget import MemoryBudget, fits_on_host
from surefoot._search.canary import Canaries
from surefoot._search.certify import QueryBatch
from surefoot._search.duplicates import Duplicates, has_duplicates
from surefoot._search.fallback import Fallbacks
from surefoot._search.few_rows import FewRowsPath
from surefoot._search.groups import Groups, plan_groups
from surefoot._search.marks import Marks, Parts, find_marks
from surefoot._search.policy import ScanPolicy
from surefoot._search.reductions import Answer, Reduction, TopK
from surefoot._search.repeats import Repeats
from surefoot._search.source import Source
from surefoot._search.stats import Stats
from surefoot._util.arrays import Array, HostArray, distinct, is_tensor, on_host, take, to_host
from surefoot._util.locks import Lock
from surefoot._util.validation import check_values, holds_float64

# A centre need only be rough, but duplicates show only in a large sample.
_ROWS_FOR_A_CENTRE, _ROWS_FOR_DUPLICATES, _SAMPLE_VALUES = 511, 2047, 1 << 18
# Packing costs about as much as this many queries by the formula alone, so a finer copy is built
# only once so many have wanted it.
_QUERIES_WORTH_A_PACK = 16
# What building and searching one more segment takes, however small it is.
_SEGMENT_SECONDS = 0.002
# For more neighbours the formula's time goes to sorting, which queries cannot share.
_MOST_SHARED_K = 128


class Segment:
    """A `Searcher`. It takes and returns only arrays and plain data, so a worker can host it.

    Without a `budget` it takes what memory it needs.
    """

    def __init__(
        self,
        backend: SearchBackend,
        source: Source,
        copy: bool = True,
        budget: MemoryBudget | None = None,
    ) -> None:
        (count, dims), measure = source.rows.shape, source.measure
        self._backend = backend
        self._store = store = backend.store(source.rows, source.ids, measure, copy)
        self._ids, self._measure, self._row_groups = source.ids, measure, source.groups
        self._budget = budget
        self._workspace = None if budget is None else budget.scan_workspace()
        if self._workspace is not None:
            store.confine(self._workspace)
        self._duplicates: dict[bool, Duplicates | None] = {}
        """By whether a row's group counts, once they have been looked for."""
        self._failed = 0
        self._packing = Lock()
        self._packed: list[Precision] = []
        self._wanted: Counter[Precision] = Counter()
        self._limits = limits = backend.limits(measure, dims)
        scans = [s for s in limits.scans if dims <= MOST_DIMS[s.precision] and count > s.least]
        self.shortcut: Shortcut | None = None
        if few := int(limits.trivial_work // (count * dims)):
            self.shortcut = store.shortcut(few)  # type: ignore[attr-defined]
        self._fallbacks = Fallbacks(backend, measure, dims, limits, scans)
        if budget:  # it has room only for the copy that the first shortlist reads
            limits = replace(limits, dense=False)
        self._policy = ScanPolicy((count, dims), measure, limits, self._fallbacks)
        self._canaries = Canaries(backend, store, measure, limits.canaries)
        self._repeats = Repeats(store, self._canaries)
        self._normalization: Normalization | None = None
        self._first_copies = 0
        self._marks: Marks | None = None
        self._unmarked_queries = 0
        self._apart: tuple[Parts, Segment] | None = None
        few_rows = count <= limits.few_rows and budget is None
        self._few_rows = FewRowsPath(store) if few_rows else None
        if not scans:
            check_values(self._checkable(source), source.label, source.first_row)
            return
        self._normalization = self._normalize_checked(source)
        # A budget covers only the first scan's copy, so a replacement waits for `ensure_packed`.
        if scans[0] in self._fallbacks.scans():
            try:
                store.pack(self._normalization, scans[0].precision)
                self._packed.append(scans[0].precision)
            except CompileError as error:
                self._fallbacks.drop(scans[0].precision, error)
        self._first_copies = len(self._packed)

    def search(
        self, queries: Array, reduction: Reduction[Answer], allowed: HostArray | None
    ) -> tuple[Answer, Stats]:
        for_host = on_host(queries)
        queries, unchecked = self._backend.place(queries), self._limits.takes_any_queries
        count, k, fault = queries.shape[0], reduction.k, None
        plain = type(reduction) is TopK and reduction.known is None and reduction.groups is None
        try:
            few_rows = plain and k == 1 and allowed is None and self._few_rows
            found: Any = few_rows and few_rows.nearest(queries)
            found = found or (plain and self._repeats.search(queries, k, allowed, for_host))
        except DeviceFaultError as error:
            found, fault = None, DeviceFaultError(*error.args)  # without the frames that it holds
        if found:
            self._policy.note_success(k, count)
            return found[0], Stats({found[1]: count}, fallbacks=self._fallbacks.notes())

        groups = None if reduction.groups is None else self._groups
        batch = QueryBatch(
            self._store, queries, reduction, allowed, self._canaries, unchecked, groups
        )
        if fault:
            batch.note_fault(fault)
        if batch.filter:
            self._settle_small_groups(batch, batch.filter)
        elif self._marks:
            self._settle_unmarked(batch, queries, self._marks)
        self._policy.settle(batch, self)
        # A finer scan is not repeated, as the first is only being skipped for a while.
        if plain and batch.only_scan and batch.only_scan[0] == self._packed[0]:
            self._repeats.remember(count, allowed, *batch.only_scan)
        return batch.answers.result(), batch.stats

    def read(self, positions: HostArray) -> Array:
        return take(self._store.rows, positions)

    @functools.cached_property
    def _groups(self) -> Groups:
        assert self._row_groups is not None
        return Groups(self._row_groups)

    def _settle_small_groups(self, batch: QueryBatch[Answer], passing: Filter) -> None:
        """The queries that so few rows pass that a scan of all rows would be a waste."""
        if not (scans := self._fallbacks.scans()):
            return
        ranges = batch.ranges(batch.remaining(), batch.allowed)
        # A budget has no room for another segment.
        overhead = math.inf if self._budget else _SEGMENT_SECONDS * self._limits.work
        limits, shared = self._limits, math.inf
        if limits.formula_work and 0 < batch.k <= _MOST_SHARED_K:
            shared = limits.work / limits.formula_work
        costs = 1 / scans[0].capacity_share, shared, overhead / self._store.rows.shape[1]
        # A scan cannot certify fewer than k rows.
        sizes = np.where(ranges.counts <= batch.k, 0, ranges.counts)
        plan = plan_groups(passing, sizes, *costs, _QUERIES_WORTH_A_PACK)
        if len(plan.by_formula):
            batch.compare(plan.by_formula, batch.allowed, batch.live())
        for positions in plan.by_own_segment:
            start, count = ranges.starts[positions[0]], ranges.counts[positions[0]]
            segment = self._of_rows(ranges.rows[start : start + count].astype(np.intp))
            batch.delegate(positions, functools.partial(segment.search, allowed=None))

    def _settle_unmarked(self, batch: QueryBatch[Answer], queries: Array, marks: Marks) -> None:
        """The queries that hold no mark. The others are best served by the scan of all rows."""
        rows, positions = self._store.rows, np.flatnonzero(~marks.are_in(queries))
        with self._packing:
            self._unmarked_queries += len(positions)
            wanted = self._apart is None and self._unmarked_queries >= _QUERIES_WORTH_A_PACK
            if wanted and (not on_host(rows) or fits_on_host(2 * rows.nbytes)):
                parts = Parts(marks.are_in(rows))
                self._apart = parts, self._of_rows(parts.ordinary)
        if self._apart and len(positions):
            batch.delegate(positions, functools.partial(self._search_apart, allowed=batch.allowed))

    def _search_apart(
        self, queries: Array, reduction: Reduction[Answer], allowed: HostArray | None
    ) -> tuple[Answer, Stats]:
        """The ordinary rows first, as their keys nearly always rule out the marked ones."""
        assert self._apart
        parts, segment = self._apart
        ordinary, marked = parts.masks(allowed)
        answers: list[Answer] = []
        stats, rest = Stats(), reduction
        if live := len(parts.ordinary) if ordinary is None else int(np.count_nonzero(ordinary)):
            answer, stats = segment.search(queries, reduction.over(live), ordinary)
            answers, rest = reduction.after(answer).fold([answer])
        if live := int(np.count_nonzero(marked)):
            unchecked = self._limits.takes_any_queries
            batch = QueryBatch(
                self._store, queries, rest.over(live), marked, self._canaries, unchecked
            )
            self._policy.settle(batch, self)
            answers.append(batch.answers.result())
            stats.faults += batch.stats.faults
        return reduction.merge(answers, queries.shape[0]), stats

    def _of_rows(self, positions: HostArray) -> "Segment":
        ids = self._ids
        ids = positions + ids.start if isinstance(ids, range) else ids[positions]
        return Segment(self._backend, Source(self.read(positions), ids, self._measure), False)

    def _sample(self, most: int) -> HostArray:
        count, dims = self._store.rows.shape
        # Finding the median of more would take longer than packing a small index.
        size = max(63, min(count // 16, most, _SAMPLE_VALUES // dims))
        # Not evenly spaced, as rows often repeat with a period.
        positions = distinct((np.arange(size) * (math.sqrt(5) - 1) / 2 % 1 * count).astype(int))
        return to_host(take(self._store.rows, positions))

    def _checkable(self, source: Source) -> Array:
        """The rows, where their values can be checked without a download if they can be."""
        stored = self._store.rows
        return source.rows if on_host(source.rows) and not is_tensor(stored) else stored

    def _normalize_checked(self, source: Source) -> Normalization:
        rows = self._checkable(source)
        if holds_float64(rows):
            check_values(rows, source.label, source.first_row)
        centre, integers, longest = self._compute_norms()
        if not math.isfinite(longest):
            check_values(rows, source.label, source.first_row)
        return choose_normalization(centre, integers, longest)

    def _compute_norms(self) -> tuple[HostArray, bool, float]:
        """The arguments of `choose_normalization`."""
        with np.errstate(all="ignore"):
            sample = widen(self._sample(_ROWS_FOR_A_CENTRE), self._measure)
            centre, integers = choose_centre(sample, self._limits.exact_bytes)
            longest = self._store.compute_norms(centre)
            # Unit vectors have no extreme values, and a budget has no room for another segment.
            if self._measure is not Measure.CHORD and not self._budget:
                self._marks = find_marks(sample, centre, longest)
        return centre, integers, longest

    def duplicates(self, failed: int, by_group: bool) -> Duplicates | None:
        if failed and by_group not in self._duplicates:
            with self._packing:
                self._failed += failed
                if self._failed >= _QUERIES_WORTH_A_PACK and by_group not in self._duplicates:
                    self._duplicates[by_group] = self._find_duplicates(by_group)
        return self._duplicates.get(by_group)

    def _find_duplicates(self, by_group: bool) -> Duplicates | None:
        if not has_duplicates(self._sample(_ROWS_FOR_DUPLICATES)):
            return None
        groups = self._row_groups if by_group else None
        return Duplicates(self._store.rows, self._ids, self._workspace, groups)

    def lowest_ids(self, allowed: HostArray | None, k: int) -> HostArray:
        rows = np.arange(len(self._ids)) if allowed is None else np.flatnonzero(allowed)
        if not isinstance(self._ids, range):
            rows = rows[np.argpartition(self._ids[rows], k - 1)]
        mask = np.zeros(len(self._ids), bool)
        mask[rows[:k]] = True
        return mask

    def ensure_packed(self, precision: Precision, queries: int) -> bool:
        if precision not in self._packed:
            with self._packing:
                self._wanted[precision] += queries
                first = precision in (scan.precision for scan in self._fallbacks.scans()[:1])
                if self._wanted[precision] < _QUERIES_WORTH_A_PACK and not first:
                    return False
                if precision not in self._packed:
                    extra = [*self._packed[self._first_copies :], precision]
                    if self._budget and not self._budget.admits(extra, queries):
                        return False
                    if self._normalization is None:  # rows so few that only a dense scan pays
                        self._normalization = choose_normalization(*self._compute_norms())
                    self._store.pack(self._normalization, precision)
                    self._packed.append(precision)
        return True
