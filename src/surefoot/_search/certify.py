"""One call's queries on one store: scan, re-rank, certify.

Nothing here can make an answer wrong except `bounds.is_certified`. The rest decides only how much
work is spent.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic, NamedTuple, cast

import numpy as np

from surefoot._errors import DeviceFaultError
from surefoot._protocols import bounds
from surefoot._protocols.bounds import Precision
from surefoot._protocols.pruning import TreeAnswer
from surefoot._protocols.search import (
    Certificate,
    DenseStore,
    Filter,
    Nearest,
    Ranges,
    Request,
    SparseStore,
    Store,
    TileLists,
    Within,
)
from surefoot._search.canary import Canaries, check_canaries
from surefoot._search.duplicates import Copies, Duplicates
from surefoot._search.groups import Groups
from surefoot._search.pruning.tree import Tree
from surefoot._search.reductions import Answer, Collector, Radius, Reduction
from surefoot._search.stats import Stats
from surefoot._util.arrays import Array, HostArray, computable, span, take, to_host
from surefoot._util.failures import OutOfMemoryRetry
from surefoot._util.progress import advance_portion
from surefoot._util.validation import check_values

_TRIES = 3
_FEW_FAILURES = 1 / 16
_LEAST_CAPACITY, _CAPACITY_PER_NEIGHBOUR = 256, 3


class Scanned(NamedTuple):
    """One scan of some queries, and perhaps of canaries after them."""

    precision: Precision
    request: Request
    answer: Any
    certificate: Certificate
    certified: HostArray
    read: HostArray | None


class QueryBatch(Generic[Answer]):
    """Tracks which queries are settled, and the best key bound of those that are not."""

    _guesses = False
    """Whether a first try may fail though its caution is 1."""

    def __init__(
        self,
        store: Store,
        queries: Array,
        reduction: Reduction[Answer],
        allowed: HostArray | None,
        canaries: Canaries,
        unchecked: bool,
        groups: Groups | None = None,
    ) -> None:
        """`unchecked` queries may hold NaN or infinity, which raises a BadValueError.

        `groups` are those of the store's rows, if the reduction filters by them.
        """
        count, self._dims = queries.shape
        self.count, self.allowed = count, allowed
        self.stats = Stats()
        self.k = reduction.k
        self.answers: Collector[Answer] = reduction.collector(count)
        self._reduction: Reduction[Answer] = reduction
        self.only_scan: tuple[Precision, Request] | None = None
        """The scan that settled nearly every query at the first try, if one did."""
        self._scanned: Scanned | None = None
        self._faults_in_a_row = 0
        self._store = store
        self._groups = groups
        self.filter = groups.coded(reduction.groups) if groups and reduction.groups else None
        self._queries = queries
        self._canaries = canaries
        self._unchecked = unchecked
        self._copies: Copies | None = None
        self._open = np.ones(count, bool)
        self._tried = np.zeros(count, bool)
        known = reduction.known
        self._key_bounds = np.full(count, reduction.limit if known is None else known)

    def resume(self, tried: Scanned | DeviceFaultError | None) -> None:
        """After a scan of all the queries, which may serve as the first try, or its fault."""
        if isinstance(tried, DeviceFaultError):
            self.note_fault(tried)
        else:
            self._scanned = tried

    def result(self) -> Answer:
        return self.answers.result()

    def remaining(self) -> HostArray:
        return self._open.nonzero()[0]

    def live(self) -> int:
        """How many rows are allowed."""
        allowed = self.allowed
        return int(self._store.rows.shape[0] if allowed is None else np.count_nonzero(allowed))

    def mask_copies(self, duplicates: Duplicates | None) -> None:
        """Leave only k copies of a row allowed. In a radius search one then stands for them all."""
        if duplicates:
            given, self.allowed = self.allowed, duplicates.mask(self.allowed, max(self.k, 1))
            if not self.k and self.allowed is not given:
                self._copies = duplicates.copies(given)

    def scan(
        self, positions: HostArray, precision: Precision, capacity: int, few_rows: bool
    ) -> int:
        """Settle what this precision can, and return how many queries are left open."""
        known = self._reduction.known is not None
        first, caution = first_try(self._dims, self.k, capacity, few_rows, known)
        again = self._in_batches(positions, *self._plan(positions, precision, first, caution))
        if first < capacity:
            again = positions[self._open[positions]]
        if len(again) and (first < capacity or (self.k and (caution < 1 or self._guesses))):
            self._in_batches(again, *self._plan(again, precision, capacity, 1.0))
        return int(np.count_nonzero(self._open[span(positions)]))

    def dense_scans(self) -> tuple[Precision, ...]:
        """Only for a `DenseStore`."""
        if not self.k or self.filter:
            return ()
        return cast(DenseStore, self._store).dense_scans(self.k, len(self._open))

    def scan_dense(self, positions: HostArray, precision: Precision) -> int:
        """As `scan`, for one of `dense_scans`."""

        def scan(batch: HostArray) -> HostArray:
            store, queries = cast(DenseStore, self._store), take(self._queries, batch)
            answer, settled = store.scan_dense(queries, precision, self.allowed, self.k)
            self._record(batch, cast(Any, answer), settled, precision)
            return batch[~settled]

        return len(self._in_batches(positions, len(positions), scan))

    def search_tree(self, tree: Tree, found: TreeAnswer[Answer] | None = None) -> None:
        """Settles the open queries that read few enough rows in vain, if they were not `found`."""
        if not len(batch := self.remaining()):
            return
        if not found:
            passing = self.filter and self.filter._replace(named=self.filter.named[span(batch)])
            asked = take(self._queries, batch), self._reduction.for_queries(span(batch))
            found = tree.search(*asked, self.allowed, passing, self.stats)
        if found:
            self._record(batch, found.answer, found.settled, "float64")
            self._note_read(np.count_nonzero(found.settled), found.read)

    def formula_beats_scans(self) -> bool:
        """For the open queries. Only for a `SparseStore`."""
        queries = take(self._queries, self.remaining())
        return not self.filter and cast(SparseStore, self._store).formula_beats_scans(queries)

    def note_fault(self, error: DeviceFaultError) -> None:
        """Raises once so many have come in a row that another try is of no use."""
        self.stats.faults += 1
        self._faults_in_a_row += 1
        if self._faults_in_a_row == _TRIES:
            message = f"the device got a scan wrong {_TRIES} times in a row: {error}"
            raise DeviceFaultError(message) from None

    def zero_queries(self) -> HostArray:
        """The open queries that are all zeros."""
        remaining = self.remaining()
        queries = computable(take(self._queries, remaining))
        return np.asarray(remaining[~to_host((queries != 0).any(1))])

    def compare(self, positions: HostArray, allowed: HostArray | None, live: int) -> None:
        """Settle queries by the formula alone, over the `live` rows that `allowed` leaves."""
        reduction = self._reduction
        if self.filter:
            live = int(self.ranges(positions, allowed).counts.max())
        for batch in _batches(positions, reduction.compare_batch(len(positions), live)):
            queries = take(self._queries, batch)
            self._check(queries)
            if self.filter:
                ranges = self.ranges(batch, allowed)
                answer = reduction.compare_ranges(self._store, queries, ranges)
                read = ranges.counts.sum()
            else:
                answer, read = reduction.compare(self._store, queries, allowed), live * len(batch)
            self._note_read(len(batch), read)
            self._record(batch, answer, np.ones(len(batch), bool), "float64")

    def ranges(self, positions: HostArray, allowed: HostArray | None) -> Ranges:
        """Under a filter: the rows that pass it, for each of these queries."""
        assert self._groups and self.filter
        return self._groups.ranges(self.filter.named[positions], self.filter.inside, allowed)

    def delegate(
        self,
        positions: HostArray,
        search: Callable[[Array, Reduction[Answer]], tuple[Answer, Stats]],
    ) -> None:
        """Settle queries by a search of just the rows that pass their filter."""
        reduction = self._reduction.for_queries(positions).filtered(None)
        answer, stats = search(take(self._queries, positions), reduction)
        self.answers.keep(positions, answer, np.ones(len(positions), bool))
        self.stats.add(stats)
        self._note_read(len(positions), stats.considered)
        self._open[positions] = False

    def _plan(
        self, positions: HostArray, precision: Precision, capacity: int, caution: float
    ) -> tuple[int, Callable[[HostArray], HostArray]]:
        """The most queries in a batch, and what scans one."""
        size = len(positions)
        if size > 1:
            size = self._store.batch(precision, self.k, capacity, size)
        scan = partial(self._scan_once, precision=precision, capacity=capacity, caution=caution)
        return size, scan

    def _in_batches(
        self, positions: HostArray, size: int, scan: Callable[[HostArray], HostArray]
    ) -> HostArray:
        """What `scan` returns, joined. A batch is done again after a fault, or a lack of memory."""

        def halve() -> bool:
            """Another program or thread has taken the memory meanwhile."""
            nonlocal size
            size = len(next(_batches(positions, size))) // 2
            return size > 0

        uncertified, retry = [], OutOfMemoryRetry(halve)
        while len(positions):
            try:
                with retry:
                    batch = next(_batches(positions, size))
                    uncertified.append(scan(batch))
                    positions, self._faults_in_a_row = positions[len(batch) :], 0
                    if len(positions):
                        advance_portion(1 - np.count_nonzero(self._open) / len(self._open))
            except DeviceFaultError as error:
                self.note_fault(error)
        return np.concatenate(uncertified)

    def _scan_once(
        self, batch: HostArray, precision: Precision, capacity: int, caution: float
    ) -> HostArray:
        """Returns the queries that were not certified, and whose lists did not overflow."""
        made, self._scanned = self._scanned, None
        usable = made and made.precision == precision and made.request.allowed is self.allowed
        if made and usable and self._is_first_of_all(batch):
            return self._note_scan(batch, made)
        count, where, dims, reduction = len(batch), span(batch), self._dims, self._reduction
        queries = take(self._queries, batch)
        queries, canary_keys, canaries = self._canaries.join(queries, self.allowed, reduction.limit)
        prepared = self._store.prepare(queries, precision)
        lower_bounds = np.full(count + len(canary_keys), -np.inf, np.float32)
        if self._key_bounds[where].min() < np.inf:
            keys = np.append(self._key_bounds[where], np.full(len(canary_keys), reduction.limit))
            lower_bounds = _thresholds(keys, to_host(prepared.terms), dims)
        passing = self.filter and _with_canaries(self.filter, where, canaries)
        tiles = self._tiles(queries, where, canaries)
        request = Request(self.k, capacity, caution, lower_bounds, self.allowed, passing, tiles)
        shortlist = self._store.shortlist(prepared, request)
        answer, certificate = reduction.rerank(self._store, prepared, shortlist)

        known = None if reduction.known is None else reduction.known[where]
        certified = certify(answer, certificate, canary_keys, dims, known)
        made = Scanned(precision, request, answer, certificate, certified, shortlist.read)
        return self._note_scan(batch, made)

    def _is_first_of_all(self, batch: HostArray) -> bool:
        return len(batch) == len(self._open) and not self._tried[0]

    def _note_scan(self, batch: HostArray, made: Scanned) -> HostArray:
        count, where, first_of_all = len(batch), span(batch), self._is_first_of_all(batch)
        certified = made.certified[:count]
        self._record(batch, made.answer, certified, made.precision)
        failed = count - np.count_nonzero(certified)
        if made.read is not None:
            self._note_read(count - failed, made.read[:count][certified].sum())
        if first_of_all and failed <= _FEW_FAILURES * count:
            self.only_scan = made.precision, made.request
        if not failed:
            return batch[:0]
        thresholds, terms, keys, _ = made.certificate
        if np.isnan(terms[0]).any():
            self._check(take(self._queries, batch))
        self._key_bounds[where] = np.minimum(self._key_bounds[where], keys[:count])
        return np.asarray(batch[~certified & (thresholds[:count] < np.inf)])

    def _tiles(
        self, queries: Array, where: slice | HostArray, canaries: HostArray
    ) -> TileLists | None:
        """What to scan, if not all rows, for the queries at `where` and then these rows."""
        return None

    def _note_read(self, queries: Any, rows: Any) -> None:
        """So many queries are settled, having read so many rows in all."""
        self.stats.skipped += int(queries) * self._store.rows.shape[0] - int(rows)

    def _check(self, queries: Array) -> None:
        if self._unchecked:
            check_values(queries, "queries")

    def _record(self, batch: HostArray, answer: Answer, settled: HostArray, precision: str) -> None:
        where = span(batch)
        if self._copies and isinstance(answer, Within):
            answer = self._copies.restored(answer, cast(Radius, self._reduction).room)
        self.answers.keep(batch, answer, settled)
        counts = self.stats.settled
        counts[precision] = counts.get(precision, 0) + int(np.count_nonzero(settled))
        self.stats.retried += int(np.count_nonzero(settled & self._tried[where]))
        self._open[where] = ~settled
        self._tried[where] = True


def first_try(dims: int, k: int, capacity: int, few_rows: bool, known: bool) -> tuple[int, float]:
    """Its capacity and its caution.

    Rounding errors mostly cancel, to about 1/sqrt(dims) of the bound, so the first try counts on
    that and lists far fewer rows. The certificate still uses the whole bound; the rare query that
    it refuses is scanned again against its k-th key.

    Where k-th keys are `known` from earlier rows, few rows beat them. The capacity is then smaller,
    so that more queries fit in a batch. So it is with `few_rows`, where a second scan costs little.
    """
    if known or (few_rows and k):
        each = _CAPACITY_PER_NEIGHBOUR * (1 if known else 2)
        capacity = min(capacity, max(_LEAST_CAPACITY, each * k))
    return capacity, min(1.0, 4 / math.sqrt(dims))


def certify(
    answer: Nearest | Within,
    certificate: Certificate,
    canary_keys: HostArray,
    dims: int,
    known: HostArray | None = None,
) -> HostArray:
    """Which answers are final, the canaries' included. Raises DeviceFaultError.

    `known` holds, for each real query, a key above which rows may be left out.
    """
    thresholds, terms, keys, lowest = certificate
    if bounds.impossible(lowest, keys, terms, dims):
        raise DeviceFaultError("a row scored above its own upper bound")
    if known is not None:
        keys = np.append(np.minimum(keys[: len(known)], known), keys[len(known) :])
    certified = bounds.is_certified(keys, thresholds, terms, dims)
    check_canaries(answer, certified, canary_keys)
    return certified


def _with_canaries(whole: Filter, where: slice | HostArray, canaries: HostArray) -> Filter:
    """For some of the queries, and then for canaries, whose own rows must pass."""
    own = whole.groups[canaries] if whole.inside else np.full(len(canaries), -1, np.int32)
    return whole._replace(named=np.concatenate([whole.named[where], own]))


def _batches(positions: HostArray, most: int) -> Iterator[HostArray]:
    """Nearly equal batches, so that none is tiny."""
    count = -(-len(positions) // most)
    for i in range(count):
        yield positions[len(positions) * i // count : len(positions) * (i + 1) // count]


def _thresholds(keys: HostArray, terms: HostArray, dims: int) -> HostArray:
    """The highest float32 thresholds that still certify these keys."""
    lowest = bounds.least_score(keys, terms, dims)
    lowest = np.where(lowest > -bounds.HUGE, np.minimum(lowest, bounds.HUGE), -np.inf)
    # A whole margin lower, not one step: near zero a step is subnormal, and may be flushed.
    return np.asarray(lowest - np.abs(lowest) * 2.0**-22 - bounds.TINY, np.float32)
