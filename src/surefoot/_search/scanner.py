"""A store, with what its scans need: the normalization, the packed copies and the duplicates.

Only the first scan's copy is built beforehand. The rest wait until queries turn out to need them.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import cast

import numpy as np

from surefoot._protocols.backend import CompileError, SearchBackend
from surefoot._protocols.bounds import (
    MOST_DIMS,
    Normalization,
    Precision,
    choose_centre,
    choose_normalization,
)
from surefoot._protocols.metrics import Measure, widen
from surefoot._protocols.pruning import Layout, Prefix, PruningStore
from surefoot._protocols.search import Limits, Store
from surefoot._search.budget import MemoryBudget, fits_on_host
from surefoot._search.canary import Canaries
from surefoot._search.duplicates import Duplicates, has_duplicates
from surefoot._search.fallback import Fallbacks
from surefoot._search.marks import Marks, find_marks
from surefoot._search.policy import ScanPolicy
from surefoot._search.pruning.cells import Centres
from surefoot._search.repeats import Repeats
from surefoot._search.source import Source
from surefoot._util.arrays import HostArray, spread_sample, take, to_host
from surefoot._util.locks import Lock

QUERIES_WORTH_A_PACK = 16
"""Packing costs about as much as this many queries by the formula alone, so a finer copy is built
only once so many have wanted it."""
# A centre need only be rough, but duplicates show only in a large sample.
_ROWS_FOR_A_CENTRE, _ROWS_FOR_DUPLICATES, _SAMPLE_VALUES = 511, 2047, 1 << 18
# A query that overflows a prefix has taken about as long as the next scan will.
_PREFIX_FAILURES = 0.3
_BYTES_TO_REORDER = 32
_FEWEST_ROWS = 32


class Scanner:
    """The policy's `LazyRows`. Thread-safe."""

    def __init__(
        self,
        backend: SearchBackend,
        store: Store,
        source: Source,
        limits: Limits,
        budget: MemoryBudget | None,
    ) -> None:
        count, dims = store.rows.shape
        self.store, self._limits, self._budget = store, limits, budget
        self._backend, self._source = backend, replace(source, rows=store.rows)
        self._ids, self._measure, self._groups = source.ids, source.measure, source.groups
        fewest = _FEWEST_ROWS if limits.long_lists else math.inf
        self.scans = [
            s
            for s in limits.scans
            if dims <= MOST_DIMS[s.precision] and count > min(s.least, fewest)
        ]
        """Those that suit its size."""
        self.fallbacks = Fallbacks(backend, self._measure, dims, limits, self.scans)
        if budget:  # it has room only for the copy that the first shortlist reads
            limits = replace(limits, dense=False)
        self.policy = ScanPolicy((count, dims), self._measure, limits, self.fallbacks)
        self.canaries = Canaries(backend, store, self._measure, limits.canaries)
        self.repeats = Repeats(store, self.canaries)
        self.normalization: Normalization | None = None
        self.marks: Marks | None = None
        """Known once the rows are normalized."""
        self.packed: list[Precision] = []
        self._first_copies = 0
        self._wanted: Counter[Precision] = Counter()
        self._duplicates: dict[bool, Duplicates | None] = {}
        """By whether a row's group counts, once they have been looked for."""
        self._failed = 0
        self._lock = Lock()

    def normalize(self) -> bool:
        """Returns whether all values are finite."""
        with np.errstate(all="ignore"):
            sample = widen(self._sample(_ROWS_FOR_A_CENTRE), self._measure)
            centre, integers = choose_centre(sample, self._limits.exact_bytes)
            longest = self.store.compute_norms(centre)
            # Unit vectors have no extreme values, and a budget has no room for another segment.
            if self._measure is not Measure.CHORD and not self._budget:
                self.marks = find_marks(sample, centre, longest)
        self.normalization = choose_normalization(centre, integers, longest)
        return math.isfinite(longest)

    def pack_first(self) -> None:
        """A budget covers only this copy, so a replacement for it waits for `ensure_packed`."""
        assert self.normalization
        if (first := self.scans[0]) in self.fallbacks.scans():
            try:
                self.store.pack(self.normalization, first.precision)
                self.packed.append(first.precision)
            except CompileError as error:
                self.fallbacks.drop(first.precision, error)
        self._first_copies = len(self.packed)

    def pruned(
        self, centres: Centres, own_centres: bool, prefix: Prefix | None
    ) -> "Scanner | None":
        """For the same rows, in cells around these centres. None if there is no room for it."""
        store, limits, budget = cast(PruningStore, self.store), self._limits, self._budget
        # This one's copy stays while the other's is made.
        size = _BYTES_TO_REORDER + store.pruned_bytes(prefix)
        if budget and not (budget := budget.reserving(size, len(self._ids))):
            return None
        if not fits_on_host(size * len(self._ids)):
            return None
        if prefix:
            scan = replace(self.scans[0], precision="prefix", max_failure_rate=_PREFIX_FAILURES)
            limits = replace(limits, scans=(scan, *limits.scans))
        layout = Layout(*centres.divide(store.rows), own_centres, prefix)
        other = Scanner(self._backend, store.pruned(layout), self._source, limits, budget)
        other.normalization, other._duplicates = self.normalization, self._duplicates
        other.pack_first()
        return other

    def ensure_packed(self, precision: Precision, queries: int) -> bool:
        if precision not in self.packed:
            with self._lock:
                self._wanted[precision] += queries
                first = precision in (scan.precision for scan in self.fallbacks.scans()[:1])
                if self._wanted[precision] < QUERIES_WORTH_A_PACK and not first:
                    return False
                if precision not in self.packed:
                    extra = [*self.packed[self._first_copies :], precision]
                    if self._budget and not self._budget.admits(extra, queries):
                        return False
                    if self.normalization is None:
                        self.normalize()
                    assert self.normalization
                    self.store.pack(self.normalization, precision)
                    self.packed.append(precision)
        return True

    def duplicates(self, failed: int, by_group: bool) -> Duplicates | None:
        if failed and by_group not in self._duplicates:
            with self._lock:
                self._failed += failed
                if self._failed >= QUERIES_WORTH_A_PACK and by_group not in self._duplicates:
                    self._duplicates[by_group] = self._find_duplicates(by_group)
        return self._duplicates.get(by_group)

    def lowest_ids(self, allowed: HostArray | None, k: int) -> HostArray:
        rows = np.arange(len(self._ids)) if allowed is None else np.flatnonzero(allowed)
        if not isinstance(self._ids, range):
            rows = rows[np.argpartition(self._ids[rows], k - 1)]
        mask = np.zeros(len(self._ids), bool)
        mask[rows[:k]] = True
        return mask

    def _find_duplicates(self, by_group: bool) -> Duplicates | None:
        if not has_duplicates(self._sample(_ROWS_FOR_DUPLICATES)):
            return None
        workspace = self._budget.scan_workspace() if self._budget else None
        return Duplicates(self.store.rows, self._ids, workspace, self._groups if by_group else None)

    def _sample(self, most: int) -> HostArray:
        count, dims = self.store.rows.shape
        # Finding the median of more would take longer than packing a small index.
        size = max(63, min(count // 16, most, _SAMPLE_VALUES // dims))
        return to_host(take(self.store.rows, spread_sample(count, size)))
