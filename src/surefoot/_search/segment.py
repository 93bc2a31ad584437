"""A fixed block of rows in one backend: its normalization, its packed copies, and its searches."""

import math
from collections import Counter

import numpy as np

from surefoot._protocols.backend import CompileError, SearchBackend
from surefoot._protocols.bounds import (
    MOST_DIMS,
    Normalization,
    Precision,
    choose_centre,
    choose_normalization,
)
from surefoot._protocols.metrics import widen
from surefoot._protocols.search import Shortcut
from surefoot._search.budget import MemoryBudget
from surefoot._search.canary import Canaries
from surefoot._search.certify import QueryBatch
from surefoot._search.duplicates import Duplicates, has_duplicates
from surefoot._search.fallback import Fallbacks
from surefoot._search.policy import ScanPolicy
from surefoot._search.reductions import Answer, Reduction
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
        self._ids = source.ids
        self._budget = budget
        self._workspace = None if budget is None else budget.scan_workspace()
        if self._workspace is not None:
            store.confine(self._workspace)
        self._duplicates: Duplicates | None = None
        self._sought_duplicates, self._failed = False, 0
        self._packing = Lock()
        self._packed: list[Precision] = []
        self._wanted: Counter[Precision] = Counter()
        self._limits = limits = backend.limits(measure, dims)
        scans = [s for s in limits.scans if dims <= MOST_DIMS[s.precision] and count > s.least]
        self.shortcut: Shortcut | None = None
        if few := int(limits.trivial_work // (count * dims)):
            self.shortcut = store.shortcut(few)  # type: ignore[attr-defined]
        self._fallbacks = Fallbacks(backend, measure, dims, limits, scans)
        self._policy = ScanPolicy((count, dims), measure, limits, self._fallbacks)
        self._canaries = Canaries(backend, store, measure, limits.canaries)
        if not scans:
            check_values(self._checkable(source), source.label, source.first_row)
            return
        self._normalization = self._normalize(source)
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
        queries, unchecked = self._backend.place(queries), self._limits.takes_any_queries
        batch = QueryBatch(self._store, queries, reduction, allowed, self._canaries, unchecked)
        self._policy.settle(batch, self)
        return batch.answers.result(), batch.stats

    def read(self, positions: HostArray) -> Array:
        return take(self._store.rows, positions)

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

    def _normalize(self, source: Source) -> Normalization:
        rows = self._checkable(source)
        if holds_float64(rows):
            check_values(rows, source.label, source.first_row)
        with np.errstate(all="ignore"):
            centre, integers = choose_centre(
                widen(self._sample(_ROWS_FOR_A_CENTRE), source.measure)
            )
        longest = self._store.compute_norms(centre)
        if not math.isfinite(longest):
            check_values(rows, source.label, source.first_row)
        return choose_normalization(centre, integers, longest)

    def mask_duplicates(self, allowed: HostArray | None, k: int, failed: int) -> HostArray | None:
        if k and failed and not self._sought_duplicates:
            with self._packing:
                self._failed += failed
                if self._failed >= _QUERIES_WORTH_A_PACK and not self._sought_duplicates:
                    if has_duplicates(self._sample(_ROWS_FOR_DUPLICATES)):
                        self._duplicates = Duplicates(self._store.rows, self._ids, self._workspace)
                    self._sought_duplicates = True
        return self._duplicates.mask(allowed, k) if k and self._duplicates else allowed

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
                    self._store.pack(self._normalization, precision)
                    self._packed.append(precision)
        return True
