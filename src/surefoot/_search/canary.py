"""Queries with a known answer, which ride along with real ones.

The proof trusts that the scan saw every row. A device that returns zeros or stale data for some
rows breaks that trust without breaking any ceiling that is re-ranked. So stored rows, drawn afresh
each time, join the batch as queries: each must find itself, or something at least as near.
"""

import numpy as np

from surefoot._arrays import Array, HostArray, join_exactly, take, to_host
from surefoot._errors import DeviceFaultError
from surefoot._metrics import Measure, exact_keys, widen
from surefoot._protocol import Nearest, Store, Within
from surefoot._search.goals import Goal

# Canaries would be most of the work in a smaller batch.
_FEWEST_QUERIES = 32
_NONE = np.empty(0)


class Canaries:
    def __init__(
        self, store: Store, measure: Measure, count: int, goal: Goal, allowed: HostArray | None
    ) -> None:
        self._store = store
        self._measure = measure
        self._count = count
        self._limit = goal.limit
        self._allowed = allowed

    def join(self, queries: Array) -> tuple[Array, HostArray]:
        """The queries with canaries after them, and each canary's key to its own row."""
        if not self._count or len(queries) < _FEWEST_QUERIES:
            return queries, _NONE
        rows = take(self._store.rows, self._draw())
        widened = widen(to_host(rows), self._measure)
        return join_exactly([queries, rows]), exact_keys(widened, widened, self._measure)

    def check(self, answer: Nearest | Within, certified: HostArray, known_keys: HostArray) -> None:
        count = len(known_keys)
        if not count:
            return
        if isinstance(answer, Nearest):
            best = to_host(answer.keys[-count:, 0])
        else:
            counts = answer.counts[-count:]
            starts = len(answer.keys) - np.cumsum(counts[::-1])[::-1]
            best = np.full(count, np.inf)
            best[counts > 0] = answer.keys[starts[counts > 0]]
        if (certified[-count:] & (known_keys <= self._limit) & ~(best <= known_keys)).any():
            raise DeviceFaultError("a stored row, sent as a query, did not find itself")

    def _draw(self) -> HostArray:
        random = np.random.default_rng()
        if self._allowed is None:
            return np.unique(random.integers(len(self._store.rows), size=self._count))
        # Listing the allowed rows would cost as much as the scan of a small batch.
        drawn = random.integers(len(self._allowed), size=256 * self._count)
        return np.unique(drawn[self._allowed[drawn]][: self._count])
