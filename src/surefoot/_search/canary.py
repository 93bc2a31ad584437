"""Canaries: queries with a known answer, which are added to a batch of real ones.

The certificate trusts that the scan saw every row. A device that returns zeros or stale data for
some rows breaks that trust without breaking any upper bound that is re-ranked. So stored rows,
other ones each time, join the batch as queries: each must find itself, or something as near.
"""

from collections.abc import Callable

import numpy as np

from surefoot._errors import DeviceFaultError
from surefoot._protocols.backend import Appender, SearchBackend
from surefoot._protocols.metrics import ZERO_VECTOR_KEY, Measure, exact_keys, widen
from surefoot._protocols.search import Nearest, Store, Within
from surefoot._util.arrays import Array, HostArray, beside, computable, join_exactly, to_host
from surefoot._util.locks import Lock

# Canaries would be most of the work in a smaller batch.
_FEWEST_QUERIES = 32
# Rows are drawn for ever more batches at once, as each draw waits for the device twice.
_FIRST_DRAWS, _MOST_DRAWS, _DRAWN_VALUES = 4, 64, 1 << 18
_NONE = np.empty(0, np.intp)


class Canaries:
    """Draws them from one store."""

    def __init__(self, backend: SearchBackend, store: Store, measure: Measure, count: int) -> None:
        self._append: Callable[[Array, Array], Array] = (
            backend.append
            if isinstance(backend, Appender)
            else lambda queries, rows: backend.place(join_exactly([queries, rows]))
        )
        self._store = store
        self._measure = measure
        self._count = count
        self._lock = Lock()
        self._draws = _FIRST_DRAWS
        self._drawn: list[tuple[HostArray, Array, HostArray]] = []

    def join(
        self, queries: Array, allowed: HostArray | None, limit: float
    ) -> tuple[Array, HostArray, HostArray]:
        """The queries with canaries after them, the key that each must reach, and their rows."""
        if not self._count or queries.shape[0] < _FEWEST_QUERIES:
            return queries, _NONE, _NONE
        with self._lock:
            self._drawn = self._drawn or self._draw()
            positions, rows, keys = self._drawn.pop()
        if allowed is not None or limit < np.inf:
            findable = keys <= limit if allowed is None else (keys <= limit) & allowed[positions]
            keys = np.where(findable, keys, np.inf)
        return self._append(queries, rows), keys, positions

    def _draw(self) -> list[tuple[HostArray, Array, HostArray]]:
        stored, count = self._store.rows, self._count
        draws = min(self._draws, max(1, _DRAWN_VALUES // (count * stored.shape[1])))
        self._draws = min(4 * draws, _MOST_DRAWS)
        positions = np.random.default_rng().integers(len(stored), size=draws * count)
        rows = stored[beside(positions, stored)]
        keys = np.zeros(len(positions))
        if self._measure is Measure.CHORD:
            keys[~to_host((computable(rows) != 0).any(1))] = ZERO_VECTOR_KEY
        elif self._measure is Measure.PRODUCT:
            widened = widen(to_host(rows), self._measure)
            with np.errstate(under="ignore"):
                keys = exact_keys(widened, widened, self._measure)
        parts = (slice(i * count, (i + 1) * count) for i in range(draws))
        return [(positions[part], rows[part], keys[part]) for part in parts]


def check_canaries(answer: Nearest | Within, certified: HostArray, known_keys: HostArray) -> None:
    count = len(known_keys)
    if not count:
        return
    if isinstance(answer, Nearest):
        best = to_host(answer.keys[-count:])[:, 0]
    else:
        counts = answer.counts[-count:]
        starts = len(answer.keys) - np.cumsum(counts[::-1])[::-1]
        best = np.full(count, np.inf)
        best[counts > 0] = answer.keys[starts[counts > 0]]
    check_best_keys(np.where(certified[-count:], best, -np.inf), known_keys)


def check_best_keys(best: HostArray, known_keys: HostArray) -> None:
    """Of certified canaries."""
    if np.count_nonzero(best <= known_keys) < len(known_keys):
        raise DeviceFaultError("a stored row, sent as a query, did not find itself")
