"""Many queries against few rows, on a device whose rows and re-rank are on the host anyway.

Sending a query to the card and ranking its shortlist then take the host longer than its own scan.
"""

import functools
from collections.abc import Callable

from surefoot._devices import registry
from surefoot._protocols.backend import SearchBackend
from surefoot._protocols.search import Limits
from surefoot._search.policy import ROWS_PER_NEIGHBOUR
from surefoot._search.reductions import Answer, Reduction
from surefoot._search.searcher import Searcher
from surefoot._search.source import Source
from surefoot._search.stats import Stats
from surefoot._util.arrays import Array, HostArray

FEWEST_QUERIES = 1024
"""With fewer there is little to gain, and a named device should do the work."""
# So many neighbours double a query's cost through the card. In the host's scan a row costs as much
# as so many more values (`benchmarks/few_rows.py`, H200).
_NEIGHBOURS_TO_DOUBLE, _VALUES_PER_ROW = 20, 64
_MOST_TIMED_K = 100


class HostScan:
    """A segment of the same rows on the CPU, which is built at its first use."""

    def __init__(
        self,
        source: Source,
        limits: Limits,
        segment_on: Callable[[SearchBackend, Source, bool], Searcher],
    ) -> None:
        self._source, self._segment_on = source, segment_on
        self._seconds = limits.host_scan_seconds

    def is_quicker(self, queries: int, k: int) -> bool:
        if queries < FEWEST_QUERIES or not k:
            return False
        rows, dims = self._source.rows.shape
        if rows <= ROWS_PER_NEIGHBOUR * k:  # the host would otherwise apply the formula to all
            return True
        seconds = self._seconds * (1 + min(k, _MOST_TIMED_K) / _NEIGHBOURS_TO_DOUBLE)
        work = self._cpu.limits(self._source.measure, dims).work
        return bool(rows * (dims + _VALUES_PER_ROW) <= work * seconds)

    def search(
        self, queries: Array, reduction: Reduction[Answer], allowed: HostArray | None
    ) -> tuple[Answer, Stats]:
        answer, stats = self._segment.search(queries, reduction, allowed)
        stats.on_host = len(queries)
        return answer, stats

    @functools.cached_property
    def _cpu(self) -> SearchBackend:
        return registry.open_cpu().backend

    @functools.cached_property
    def _segment(self) -> Searcher:
        return self._segment_on(self._cpu, self._source, False)
