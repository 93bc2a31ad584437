"""The short path: a search that is shaped like an earlier one tries that one's scan first.

Choosing scans and tracking queries would take longer than a small scan does on a GPU. The answer is
certified like any other. If that fails for any query, the long path goes on from this scan.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from surefoot._errors import OutOfMemoryError
from surefoot._protocols.backend import CompileError
from surefoot._protocols.bounds import Precision, all_plainly_certified
from surefoot._protocols.search import (
    AtOnce,
    Certificate,
    Distances,
    Nearest,
    NearestAtOnce,
    Request,
    Store,
)
from surefoot._search.canary import Canaries, check_best_keys
from surefoot._search.certify import Scanned, certify
from surefoot._search.stats import Stats
from surefoot._util.arrays import Array, HostArray

# A store that certifies on its device gains with any number of queries.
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
        self.certifies_on_device = self._at_once is not None
        self._scans: dict[tuple[int, int], _Scan] = {}

    def remember(
        self, count: int, allowed: HostArray | None, precision: Precision, request: Request
    ) -> None:
        """`request` has no filter and no lower bounds, so it suits any `count` queries."""
        if count <= _MOST_QUERIES or self._at_once:
            latest = (count, request.k), _Scan(allowed, precision, request)
            self._scans = dict([*self._scans.copy().items(), latest][-_MOST_SHAPES:])

    def knows(self, count: int, k: int) -> bool:
        return (count, k) in self._scans

    def search(
        self,
        queries: Array,
        k: int,
        allowed: HostArray | None,
        for_host: bool,
        distances: Distances | None = None,
    ) -> tuple[Nearest, Stats] | Scanned | None:
        """The answer if every query is settled, or else any scan made. Raises DeviceFaultError.

        for_host: whether the answer is wanted on the host in the end.
        distances: if given, a settled answer has them in the place of its keys.
        """
        count, dims = queries.shape
        scan = self._scans.get((count, k))
        if scan is None or scan.allowed is not allowed:
            return None
        _, precision, request = scan
        try:
            queries, canary_keys, _ = self._canaries.join(queries, request.allowed, np.inf)
            wanted = count if len(canary_keys) else None
            finish = partial(_finished, wanted, distances)
            found = self._at_once and self._at_once(queries, precision, request, for_host, finish)
            answer, evidence, read, finished = found or self._scan(queries, precision, request)
        except (CompileError, OutOfMemoryError):  # which the long path gets past
            self._scans.pop((count, k), None)
            return None
        if not isinstance(evidence, Certificate):
            if wanted:
                check_best_keys(evidence[-len(canary_keys) :], canary_keys)
        elif count > _FEW_QUERIES or not _is_plainly_certified(evidence, dims):
            with np.errstate(all="ignore"):
                certified = certify(answer, evidence, canary_keys, dims)
            if not certified[:count].all():
                self._scans.pop((count, k), None)
                return Scanned(precision, request, answer, evidence, certified, read)
        stats = Stats({precision: count})
        if read is not None:
            stats.skipped = count * self._store.rows.shape[0] - int(read[:count].sum())
        return finished or finish(answer), stats

    def _scan(self, queries: Array, precision: Precision, request: Request) -> AtOnce:
        store = self._store
        prepared = store.prepare(queries, precision)
        shortlist = store.shortlist(prepared, request)
        return AtOnce(*store.rerank_nearest(prepared, shortlist, request.k), shortlist.read)


def _finished(count: int | None, distances: Distances | None, answer: Nearest) -> Nearest:
    """Of the first `count` queries, which leaves out the canaries."""
    keys, ids = answer
    if count:
        keys, ids = keys[:count], ids[:count]
    return Nearest(distances(keys) if distances else keys, ids)


def _is_plainly_certified(certificate: Certificate, dims: int) -> bool:
    thresholds, terms, keys, lowest = certificate
    return all_plainly_certified(keys, thresholds, terms, lowest, dims)
