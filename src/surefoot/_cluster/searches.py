"""The many searches of one job, and one report for them all."""

import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from surefoot._devices.device import Device
from surefoot._devices.device_set import shares_of
from surefoot._devices.selection import Wanted
from surefoot._index.placement import segments_on
from surefoot._index.query import Query
from surefoot._index.results import SearchReport, report_of
from surefoot._protocols.metrics import Metric, sphere_points
from surefoot._search.reductions import Answer, Reduction
from surefoot._search.searcher import Workload
from surefoot._search.stats import Stats
from surefoot._util.arrays import Array, HostArray, in_host_memory, is_tensor, to_host

_FEWEST_QUERIES, _MOST_QUERIES, _VALUES_PER_SEARCH = 2048, 1 << 16, 1 << 24
# Queries that are on a card already need no copy on the host, so a batch is so much larger.
_ON_A_CARD = 4


@dataclass
class SearchLog:
    """Where a job's searches ran, and how they went."""

    stats: Stats = field(default_factory=Stats)
    work: Counter[str] = field(default_factory=Counter)
    """By device."""
    reason: str = "there was nothing to search"

    def add(self, other: "SearchLog") -> None:
        self.stats.add(other.stats)
        self.work.update(other.work)
        if other.work:
            self.reason = other.reason

    def report(self, started: float) -> SearchReport:
        stats, shares = self.stats, shares_of(self.work)
        names, seconds = ", ".join(name for name, _ in shares), time.perf_counter() - started
        return report_of(stats, names, self.reason, shares, seconds)


class KeyIndex:
    """An index that answers with the formula's keys, on the host. A row's id is its position.

    The rows are read in place. `queries` is how many to expect, by which "auto" chooses.
    """

    def __init__(
        self, rows: Array, metric: Metric, device: Wanted | Device, queries: int, log: SearchLog
    ) -> None:
        self._segments = segments_on(device, rows, metric, Workload(None, queries, once=True))
        self._segments.add(rows, None, False, "data")
        self._log, self._on_card = log, is_tensor(rows) and not in_host_memory(rows)

    def replace(self, rows: HostArray) -> None:
        """Unlike a new index, this one keeps its devices, and remembers those that failed."""
        self._segments.remove(np.arange(self._segments.snapshot.count))
        self._segments.add(rows, np.arange(len(rows)), False, "centres")

    def batch_size(self) -> int:
        """How many queries are a second or so of work."""
        snapshot, dims = self._segments.snapshot, self._segments.dims
        work = snapshot.factory.limits(self._segments.metric.measure, dims).work
        size = max(_FEWEST_QUERIES, int(work / (snapshot.count * dims)))
        most = min(_MOST_QUERIES, _VALUES_PER_SEARCH // dims) * (_ON_A_CARD if self._on_card else 1)
        return max(1, min(size, most))

    def search(
        self, queries: Array, reduction: Reduction[Answer], allow: HostArray | None = None
    ) -> Answer:
        if self._segments.metric.on_sphere:
            queries = sphere_points(to_host(queries))
        query = Query(self._segments, queries, allow, queries)
        answer = self._segments.run(partial(query.keys, reduction), query.work, searching=True)
        report = query.report(time.perf_counter())
        work = Counter({name: round(share * query.pairs) for name, share in report.shares.items()})
        self._log.add(SearchLog(query.stats, work, report.reason))
        return type(answer)(*map(to_host, answer))
