"""Binary rows that a store searches as they are. Its keys are exact, so nothing is certified."""

import functools
from typing import Any

import numpy as np

from surefoot._devices.host_bits import padded_to
from surefoot._protocols.bits import BitRequest, BitStore
from surefoot._protocols.search import Ranges, Within
from surefoot._search.groups import Groups
from surefoot._search.reductions import Answer, Radius, Reduction, no_room
from surefoot._search.source import Source
from surefoot._search.stats import Stats
from surefoot._util.arrays import Array, HostArray, take, to_host

# Comparing a listed row costs about as much as scanning this many (1,024 bits, Xeon with AVX-512).
_SCANS_PER_COMPARISON = 32
_NO_LIMIT = np.array([np.inf])


class PackedSegment:
    """A `Searcher`, for rows on the host."""

    def __init__(self, source: Source, store: BitStore) -> None:
        self._source, self._store = source, store

    def search(
        self, queries: Array, reduction: Reduction[Answer], allowed: HostArray | None
    ) -> tuple[Answer, Stats]:
        queries = to_host(queries)
        count = len(queries)
        request, stats = request_for(reduction, count), Stats({"bits": count})
        if reduction.groups is None:
            found = self._store.scan(queries, request._replace(allowed=allowed))
            return as_answer(found, reduction), stats
        passing = self._groups.coded(reduction.groups)
        starts, counts, rows = self._groups.ranges(passing.named, passing.inside, allowed)
        few = counts * _SCANS_PER_COMPARISON <= len(self._source.rows)
        answers = reduction.collector(count)
        for listed in (True, False):
            if not len(at := np.flatnonzero(few == listed)):
                continue
            some, part = take(queries, at), request._replace(limits=request.limits[at])
            if listed:
                found = self._store.compare(some, Ranges(starts[at], counts[at], rows), part)
            else:
                own = passing._replace(named=passing.named[at])
                found = self._store.scan(some, part._replace(allowed=allowed, filter=own))
            answers.keep(at, as_answer(found, reduction), np.ones(len(at), bool))
        return answers.result(), stats

    def shortcut(self, queries: HostArray, k: int) -> tuple[HostArray, HostArray] | None:
        """A `Shortcut`, for one packed query."""
        count, dims = self._source.rows.shape
        if queries.shape != (1, dims) or queries.dtype != np.uint8 or not 0 < k <= count:
            return None
        found = self._store.scan(queries, BitRequest(k, _NO_LIMIT))
        return found and (found.keys[None], found.ids[None])

    def read(self, positions: HostArray | range) -> Array:
        return take(self._source.rows, positions)

    @functools.cached_property
    def _groups(self) -> Groups:
        assert self._source.groups is not None
        return Groups(self._source.groups)


def request_for(reduction: Reduction[Any], queries: int) -> BitRequest:
    limits = np.full(queries, reduction.limit if reduction.known is None else reduction.known)
    room = reduction.room if isinstance(reduction, Radius) else None
    return BitRequest(reduction.k, limits.astype(np.float64, copy=False), room)


def as_answer(found: Within | None, reduction: Reduction[Answer]) -> Answer:
    if found is None:
        raise no_room()
    answer: Any = padded_to(found, reduction.k) if reduction.k else found
    return answer  # type: ignore[no-any-return]
