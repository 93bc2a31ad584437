"""Scan, re-rank and certify; then take only the uncertified queries to a finer scan.

The rungs are the backend's scans, cheapest first, and last the float64 formula over every row, so
the climb always ends. Nothing here can make an answer wrong except `_bounds.proven`: the rest only
decides how much work is spent.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from surefoot import _bounds
from surefoot._arrays import Array, HostArray, take, to_host
from surefoot._bounds import Precision
from surefoot._errors import DeviceFaultError, OutOfMemoryError
from surefoot._metrics import Measure
from surefoot._protocol import Limits, Request, Scan, Store
from surefoot._search.canary import Canaries
from surefoot._search.goals import Goal
from surefoot._search.tally import Tally

_TRIES = 3
_ROWS_PER_NEIGHBOUR = 16
# A scan that has not proved itself is tried on a few queries before a large batch is spent on it.
_PILOT, _WORTH_A_PILOT = 32, 256


class Ladder:
    """The rungs of one store, and a memory of which ones its data tends to crowd."""

    def __init__(
        self, store: Store, measure: Measure, limits: Limits, scans: Sequence[Scan]
    ) -> None:
        self._store = store
        self._measure = measure
        self._limits = limits
        self._scans = scans
        self._crowding: dict[tuple[Precision, int], float] = {}

    def climb(
        self,
        queries: Array,
        goal: Goal,
        allowed: HostArray | None,
        ready: Callable[[Precision, int], bool],
    ) -> Tally:
        """Give `goal` an exact answer for every query."""
        count, dims = self._store.rows.shape
        live = count if allowed is None else int(np.count_nonzero(allowed))
        canaries = Canaries(self._store, self._measure, self._limits.canaries, goal, allowed)
        climb = _Climb(self._store, queries, goal, allowed, canaries)
        for scan in self._scans:
            capacity = min(max(int(count * scan.crowd), scan.least), scan.most)
            capacity = max(capacity, _ROWS_PER_NEIGHBOUR * goal.k)
            todo = climb.todo()
            if live <= capacity or len(todo) * live * dims <= self._limits.trivial_work:
                break
            if ready(scan.precision, len(todo)):
                self._try_scan(climb, todo, scan.precision, capacity)
        climb.compare_rest(live)
        return climb.tally

    def _try_scan(
        self, climb: "_Climb", todo: HostArray, precision: Precision, capacity: int
    ) -> None:
        topic = (precision, climb.goal.k.bit_length())
        crowding = self._crowding.get(topic)
        if len(todo) > _WORTH_A_PILOT and (crowding is None or crowding > 0.5):
            pilot = np.linspace(0, len(todo) - 1, _PILOT).astype(int)
            crowding = self._crowding[topic] = climb.scan(todo[pilot], precision, capacity) / _PILOT
            todo = np.delete(todo, pilot)
        if crowding is not None and crowding > 0.5:
            self._crowding[topic] = crowding * 0.98  # so that small calls try it again in time
            return
        share = climb.scan(todo, precision, capacity) / len(todo)
        weight = min(1, len(todo) / _PILOT)
        self._crowding[topic] = weight * share + (1 - weight) * (crowding or 0)


class _Climb:
    """The state of one call."""

    def __init__(
        self,
        store: Store,
        queries: Array,
        goal: Goal,
        allowed: HostArray | None,
        canaries: Canaries,
    ) -> None:
        self.goal = goal
        self.tally = Tally()
        self._store = store
        self._queries = queries
        self._allowed = allowed
        self._canaries = canaries
        self._dims: int = queries.shape[1]
        self._open = np.ones(len(queries), bool)
        self._tried = np.zeros(len(queries), bool)
        self._bounds = np.full(len(queries), goal.limit)

    def todo(self) -> HostArray:
        return np.flatnonzero(self._open)

    def scan(self, positions: HostArray, precision: Precision, capacity: int) -> int:
        """Settle what this precision can, and return how many queries are left open.

        Rounding errors mostly cancel, to about 1/sqrt(dims) of the bound, so the first try counts
        on that and lists far fewer rows. The proof still uses the whole bound; the rare query
        that it refuses is scanned again against its k-th key.
        """
        caution = min(1.0, 4 / math.sqrt(self._dims))
        again = self._scan_batches(positions, precision, capacity, caution)
        if len(again) and self.goal.k and caution < 1:
            self._scan_batches(again, precision, capacity, 1.0)
        return int(np.count_nonzero(self._open[positions]))

    def compare_rest(self, live: int) -> None:
        for batch in _batches(self.todo(), self.goal.direct_batch(live)):
            answer = self.goal.compare(self._store, take(self._queries, batch), self._allowed)
            self._record(batch, answer, np.ones(len(batch), bool), "float64")

    def _scan_batches(
        self, positions: HostArray, precision: Precision, capacity: int, caution: float
    ) -> HostArray:
        """Returns the queries that were neither certified nor crowded."""
        size = self._store.batch(precision, capacity, len(positions))
        doubtful = []
        while len(positions):
            batch = next(_batches(positions, size))
            try:
                doubtful.append(self._scan_until_sound(batch, precision, capacity, caution))
                positions = positions[len(batch) :]
            except OutOfMemoryError:  # another program or thread took the memory meanwhile
                if len(batch) == 1:
                    raise
                size = len(batch) // 2
        return np.concatenate(doubtful)

    def _scan_until_sound(
        self, batch: HostArray, precision: Precision, capacity: int, caution: float
    ) -> HostArray:
        for _ in range(_TRIES):
            try:
                return self._scan_once(batch, precision, capacity, caution)
            except DeviceFaultError as error:
                self.tally.faults += 1
                reason = str(error)
        raise DeviceFaultError(f"the device got a scan wrong {_TRIES} times in a row: {reason}")

    def _scan_once(
        self, batch: HostArray, precision: Precision, capacity: int, caution: float
    ) -> HostArray:
        count = len(batch)
        queries, known_keys = self._canaries.join(take(self._queries, batch))
        prepared = self._store.prepare(queries, precision)
        floors = np.full(len(queries), -np.inf, np.float32)
        if self._bounds[batch].min() < np.inf:
            bounds = np.append(self._bounds[batch], np.full(len(known_keys), self.goal.limit))
            floors = _floors(bounds, to_host(prepared.terms), self._dims)
        request = Request(self.goal.k, capacity, caution, floors, self._allowed)
        shortlist = self._store.shortlist(prepared, request)
        answer, (cutoffs, terms, bounds, lowest) = self.goal.rerank(
            self._store, prepared, shortlist
        )

        if _bounds.impossible(lowest, bounds, terms, self._dims).any():
            raise DeviceFaultError("a row scored above its own ceiling")
        certified = _bounds.proven(bounds, cutoffs, terms, self._dims)
        self._canaries.check(answer, certified, known_keys)

        certified = certified[:count]
        self._bounds[batch] = np.minimum(self._bounds[batch], bounds[:count])
        self._record(batch, answer, certified, precision)
        return np.asarray(batch[~certified & (cutoffs[:count] < np.inf)])

    def _record(self, batch: HostArray, answer: object, settled: HostArray, precision: str) -> None:
        self.goal.keep(batch, answer, settled)
        self.tally.settled[precision] += int(np.count_nonzero(settled))
        self.tally.retried += int(np.count_nonzero(settled & self._tried[batch]))
        self._open[batch] = ~settled
        self._tried[batch] = True


def _batches(positions: HostArray, most: int) -> Iterator[HostArray]:
    """Nearly equal batches, so that none is a sliver."""
    count = -(-len(positions) // most)
    for i in range(count):
        yield positions[len(positions) * i // count : len(positions) * (i + 1) // count]


def _floors(bounds: HostArray, terms: HostArray, dims: int) -> HostArray:
    """The highest float32 cutoffs that still certify these keys."""
    lowest = _bounds.score_range(bounds, terms, dims)[0]
    lowest = np.where(lowest > -_bounds.HUGE, np.minimum(lowest, _bounds.HUGE), -np.inf)
    # A whole margin lower, not one step: near zero a step is subnormal, and may be flushed.
    return np.asarray(lowest - np.abs(lowest) * 2.0**-22 - _bounds.TINY, np.float32)
