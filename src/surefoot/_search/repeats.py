"""The short path: a small search that is shaped like an earlier one tries that one's scan first.

Choosing scans and tracking queries would take longer than such a scan does on a GPU. The answer is
certified like any other. If that fails for any query, the whole search starts afresh.
"""

from typing import NamedTuple

import numpy as np

from surefoot._errors import OutOfMemoryError
from surefoot._protocols.backend import CompileError
from surefoot._protocols.bounds import Precision, all_plainly_certified
from surefoot._protocols.search import AtOnce, Nearest, NearestAtOnce, Request, Store
from surefoot._search.canary import Canaries
from surefoot._search.certify import certify
from surefoot._search.stats import Stats
from surefoot._util.arrays import Array, HostArray

_MOST_QUERIES, _MOST_SHAPES = 240, 16
# These are too few to get canaries.
_FEW_QUERIES = 8


class _Scan(NamedTuple):
    allowed: HostArray | None
    """As the search was given it. The request's may also mask duplicates."""
    precision: Precision
    request: Request


class Repeats:
    """For one store, the scans that settled recent searches at the first try. Thread-safe."""

    def __init__(self, store: Store, canaries: Canaries) -> None:
        self._store, self._canaries = store, canaries
        self._at_once: NearestAtOnce | None = getattr(store, "nearest_at_once", None)
        self._scans: dict[tuple[int, int], _Scan] = {}

    def remember(
        self, count: int, allowed: HostArray | None, precision: Precision, request: Request
    ) -> None:
        """`request` has no filter and no lower bounds, so it suits any `count` queries."""
        if count <= _MOST_QUERIES:
            latest = (count, request.k), _Scan(allowed, precision, request)
            self._scans = dict([*self._scans.copy().items(), latest][-_MOST_SHAPES:])

    def search(
        self, queries: Array, k: int, allowed: HostArray | None, for_host: bool
    ) -> tuple[Nearest, Stats] | None:
        """None unless every query is settled. Raises DeviceFaultError.

        for_host: whether the answer is wanted on the host in the end.
        """
        count, dims = queries.shape
        scan = self._scans.get((count, k))
        if scan is None or scan.allowed is not allowed:
            return None
        try:
            queries, canary_keys, _ = self._canaries.join(queries, scan.request.allowed, np.inf)
            own, nearby, certificate, read = self._scan(queries, scan.precision, scan.request)
        except (CompileError, OutOfMemoryError):  # which the long path gets past
            self._scans.pop((count, k), None)
            return None
        answer, (thresholds, terms, keys, lowest) = nearby if for_host else own, certificate
        stats = Stats({scan.precision: count})
        if read is not None:
            stats.skipped = count * self._store.rows.shape[0] - int(read[:count].sum())
        if count <= _FEW_QUERIES and all_plainly_certified(keys, thresholds, terms, lowest, dims):
            return answer, stats
        if certify(nearby, certificate, canary_keys, dims)[:count].all():
            if len(canary_keys):
                answer = Nearest(answer.keys[:count], answer.ids[:count])
            return answer, stats
        self._scans.pop((count, k), None)
        return None

    def _scan(self, queries: Array, precision: Precision, request: Request) -> AtOnce:
        if self._at_once and (found := self._at_once(queries, precision, request)):
            return found
        store = self._store
        prepared = store.prepare(queries, precision)
        shortlist = store.shortlist(prepared, request)
        answer, certificate = store.rerank_nearest(prepared, shortlist, request.k)
        return AtOnce(answer, answer, certificate, shortlist.read)
