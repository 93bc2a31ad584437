"""When a segment builds and uses its k-d tree, and how a GPU's answers from one are checked."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from surefoot._errors import DeviceFaultError
from surefoot._protocols.backend import CompileError, SearchBackend
from surefoot._protocols.metrics import Measure, exact_keys, widen
from surefoot._protocols.pruning import (
    TREE_LIST,
    TreeAnswer,
    TreeRequest,
    TreeStore,
    most_tree_steps,
    tree_list,
    tree_steps,
)
from surefoot._protocols.search import Filter, Limits, Shortcut
from surefoot._search.budget import MemoryBudget
from surefoot._search.canary import check_canaries
from surefoot._search.pruning.costs import MEMORY_BOUND_QUERIES
from surefoot._search.reductions import Answer, Reduction
from surefoot._search.stats import Stats
from surefoot._util.arrays import (
    Array,
    HostArray,
    distinct,
    dtype_name,
    spread_sample,
    take,
    to_host,
)
from surefoot._util.failures import warn
from surefoot._util.locks import Lock
from surefoot._util.validation import check_values

# Up to here a CPU builds a tree as quickly as a scan's copy, and so in its place. In more
# dimensions it takes as long as so many queries' scans (Zen 5, 1M x 8).
_FIRST_TREE_DIMS, _QUERIES_WORTH_A_TREE = 4, 1024
# Triton builds one for 10M rows in the time of so many (H200).
_QUERIES_WORTH_A_GPU_TREE = 4096
# So many are worth a tree even if some rows must then stream, which small calls would not repay.
_QUERIES_WORTH_STREAMING, _SMALL_CALL = 8 * _QUERIES_WORTH_A_TREE, 64
# A query that reads more of the rows than this, and finds nothing in them, is better scanned.
_SHARE_IN_VAIN, _FEWEST_ROWS_IN_VAIN = 1 / 8, 1 << 14
# A query's selection after a scan takes as long as scanning so many rows, and its step in a tree as
# long as so many values. A call's launches and checks take as long as so many steps of one thread
# (1M rows in 3 and 8 dimensions, Triton on an H200).
_ROWS_PER_SELECTION, _VALUES_PER_STEP, _STEPS_PER_CALL = 100_000, 110, 300
_GAIN_OF_BLOCKS = 20
# From so many rows, a copy for a scan that may never run takes too long to make in advance.
_ROWS_PACKED_LATE = 1 << 17
_TRIES, _TRIAL_ROWS, _TRIAL_QUERIES = 3, 512, 4


@dataclass
class _Record:
    """Of one backend's kernels for one measure and width."""

    proven: set[Hashable] = field(default_factory=set)
    failure: str = ""


_records: weakref.WeakKeyDictionary[SearchBackend, dict[tuple[Measure, int], _Record]]
_records = weakref.WeakKeyDictionary()


class Tree:
    """Thread-safe."""

    def __init__(
        self,
        backend: SearchBackend,
        store: TreeStore,
        measure: Measure,
        limits: Limits,
        budget: MemoryBudget | None,
    ) -> None:
        self._backend, self._store, self._measure = backend, store, measure
        self._limits, self._budget, self._lock = limits, budget, Lock()
        self._rows, self._dims = store.rows.shape
        self._on_gpu = limits.tree_step_pairs > 0
        self._queries, self._in_large_calls, self._built = 0, 0, False
        most_rows = max(_FEWEST_ROWS_IN_VAIN, int(self._rows * _SHARE_IN_VAIN))
        self._plain_request = TreeRequest(np.inf, most_rows, None, None)
        self._record = _records.setdefault(backend, {}).setdefault((measure, self._dims), _Record())

    @property
    def comes_first(self) -> bool:
        """Whether to build it in place of the scan's copy. A budget has room once it was asked."""
        if self._on_gpu:
            return False
        return self._budget.covers_tree if self._budget else self._dims <= _FIRST_TREE_DIMS

    @property
    def is_likely(self) -> bool:
        """Whether the scan's copy should wait for a call that needs it."""
        return self._on_gpu and not self._budget and self._rows >= _ROWS_PACKED_LATE

    def build(self) -> Shortcut | None:
        try:
            shortcut, self._built = self._store.build_tree(), True
        except CompileError as error:
            self._drop(str(error))
            return None
        return shortcut

    def is_ready(self, count: int, k: int) -> bool:
        """Whether it suits this call. It is built once enough queries have come in such calls."""
        if self._on_gpu and (self._record.failure or not self._beats_a_scan(count, k)):
            return False
        if not self._built:
            with self._lock:
                self._queries += max(count, MEMORY_BOUND_QUERIES)
                self._in_large_calls += count if count > _SMALL_CALL else 0
                enough = _QUERIES_WORTH_A_GPU_TREE if self._on_gpu else _QUERIES_WORTH_A_TREE
                due = self._queries >= enough or (self._budget and self._budget.covers_tree)
                if not self._built and due and self._has_room():
                    self.build()
        return self._built

    def notes(self) -> tuple[str, ...]:
        """For a report's fallbacks."""
        return (self._record.failure,) if self._record.failure else ()

    def search(
        self,
        queries: Array,
        reduction: Reduction[Answer],
        allowed: HostArray | None,
        passing: Filter | None,
        stats: Stats,
    ) -> TreeAnswer[Answer] | None:
        """None if the device turns out unable. Adds faults and retried queries to `stats`."""
        if self._limits.takes_any_queries:
            check_values(queries, "queries")
        limits = float(reduction.limit) if reduction.known is None else reduction.known
        request = self._plain_request._replace(limits=limits, allowed=allowed, filter=passing)
        listed, faults = tree_list(reduction.k), 0
        while not self._record.failure:
            try:
                if self._on_gpu and not self._is_proven(listed):
                    self._drop("its kernel got a known answer wrong")
                    break
                if self._limits.canaries:
                    self._check_canaries(listed)
                found = reduction.search_tree(self._store, queries, request)
            except CompileError as error:
                self._drop(str(error))
            except DeviceFaultError as error:
                stats.faults, faults = stats.faults + 1, faults + 1
                if faults == _TRIES:
                    message = f"the device got a search wrong {_TRIES} times in a row: {error}"
                    raise DeviceFaultError(message) from None
            else:
                stats.retried += found.retried
                return found
        return None

    def _beats_a_scan(self, count: int, k: int) -> bool:
        """A GPU's thread is slow, so a few queries are scanned sooner than they walk."""
        in_blocks = self._limits.takes_blocks(self._rows, k)
        scanned = self._rows + _ROWS_PER_SELECTION / (_GAIN_OF_BLOCKS if in_blocks else 1)
        steps = tree_steps(self._dims, k or TREE_LIST)
        latency = (steps + _STEPS_PER_CALL) * self._limits.tree_step_pairs
        walked = max(steps * _VALUES_PER_STEP * self._dims, latency / count)
        return steps <= most_tree_steps(self._dims) / 2 and walked <= scanned

    def _has_room(self) -> bool:
        worth_streaming = self._in_large_calls >= _QUERIES_WORTH_STREAMING
        return not self._budget or self._budget.admits_tree(self._rows, worth_streaming)

    def _check_canaries(self, k: int) -> None:
        """Stored rows, other ones each time, must find themselves or something as near."""
        drawn = np.random.default_rng().integers(self._rows, size=self._limits.canaries)
        rows, request = take(self._store.rows, distinct(drawn)), self._plain_request
        answer, settled, *_ = self._store.nearest_in_tree(self._backend.place(rows), request, k)
        wide = widen(to_host(rows), self._measure)
        check_canaries(answer, settled, exact_keys(wide, wide, self._measure))

    def _is_proven(self, k: int) -> bool:
        """Each variant of a kernel must first give NumPy's answer, on a sample of the rows."""
        variant = dtype_name(self._store.rows), k
        if variant not in self._record.proven:
            rows = take(self._store.rows, spread_sample(self._rows, _TRIAL_ROWS))
            store = cast(
                TreeStore, self._backend.store(rows, range(len(rows)), self._measure, False)
            )
            store.build_tree()
            wide = widen(to_host(rows), self._measure)
            # Between the rows, so that their squares are inexact.
            queries = wide[:_TRIAL_QUERIES] / 3 + wide[-_TRIAL_QUERIES:] * (2 / 3)
            keys = exact_keys(widen(queries, self._measure)[:, None], wide, self._measure)
            ids = keys.argsort(axis=1, kind="stable")[:, :k]
            placed = self._backend.place(queries)
            answer, settled, *_ = store.nearest_in_tree(placed, self._plain_request, k)
            expected = np.take_along_axis(keys, ids, 1), ids
            same = map(np.array_equal, map(to_host, answer), expected)
            if not (settled.all() and all(same)):
                return False
            self._record.proven.add(variant)
        return True

    def _drop(self, reason: str) -> None:
        if not self._record.failure:
            self._record.failure = f"the k-d tree is not used, as {reason}"
            warn(f"{self._record.failure}; searches stay exact, but may be slower")
