"""What an index needs of the place that holds its rows."""

from typing import NamedTuple, Protocol

import numpy as np

from surefoot._devices.device_set import Shares
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Limits
from surefoot._search.reductions import Answer, Reduction
from surefoot._search.source import Source
from surefoot._search.stats import Stats
from surefoot._util.arrays import Array, HostArray


class Searcher(Protocol):
    """A fixed block of rows. Thread-safe. Every kind gives the same answers, to the last bit."""

    def search(
        self, queries: Array, reduction: Reduction[Answer], allowed: HostArray | None
    ) -> tuple[Answer, Stats]:
        """For at least one query, and k no greater than the number of allowed rows.

        Queries are finite, unless the factory's limits say `takes_any_queries`; one that is not is
        then refused. `allowed` never changes afterwards, so it may be cached by its identity.
        """

    def read(self, positions: HostArray | range) -> Array:
        """The rows at ascending positions, on the host or a device. Not to be written to."""


class SegmentFactory(Protocol):
    """Builds an index's searchers in one place: on a device, through one, or across several."""

    def build(self, source: Source, copy: bool) -> Searcher:
        """Without `copy`, it may keep reading the source's array. Bad rows are refused."""

    def limits(self, measure: Measure, dims: int) -> Limits: ...

    def is_bulky(self, rows: Array) -> bool:
        """Whether these rows are too many to be copied in memory when segments are merged."""

    def describe(self, stats: Stats) -> tuple[str, str, Shares]:
        """A report's device, reason and shares."""

    def location(self) -> str:
        """Where the rows are, in a few words."""

    def release(self) -> None:
        """Hand back what nothing uses."""


class Workload(NamedTuple):
    """What is known of an index's use when it is built."""

    memory_limit: int | None
    queries: int
    """How many are expected."""
    once: bool
    """Whether those are all that there will be, so that building counts as much as searching."""


class MaskSlice:
    """The part of a mask for a span of rows. It is the same object while the mask is."""

    def __init__(self, span: range) -> None:
        self._span = span
        self._latest: tuple[HostArray, HostArray, int] | None = None

    def of(self, allowed: HostArray | None) -> tuple[HostArray | None, int]:
        """The part, and how many rows it allows."""
        if allowed is None:
            return None, len(self._span)
        latest = self._latest
        if latest is None or latest[0] is not allowed:
            part = allowed[self._span.start : self._span.stop]
            latest = self._latest = allowed, part, int(np.count_nonzero(part))
        return latest[1:]
