"""All that seeding and Lloyd's algorithm know of the rows, and the updates that the host makes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from surefoot._cluster.searches import SearchLog
from surefoot._cluster.sums import ExactSums
from surefoot._devices.host_formula import pair_keys
from surefoot._errors import BadValueError
from surefoot._protocols.assignment import Assigner, Digits, means, terms
from surefoot._protocols.metrics import Measure, Metric
from surefoot._protocols.search import Nearest
from surefoot._util.arrays import Array, HostArray, is_mapped, join, release_pages, take, to_host
from surefoot._util.validation import check_values

_VALUES_PER_READ = 1 << 24


class Dataset(Assigner, Protocol):
    """Rows to be clustered, wherever they are."""

    shape: tuple[int, int]
    metric: Metric
    weights: HostArray | None
    log: SearchLog

    def take(self, positions: HostArray) -> HostArray:
        """The rows at these ascending, distinct positions."""


class HostUpdates(ABC):
    """A `Dataset` whose centres stay on the host. A subclass assigns and sums."""

    def __init__(self, shape: tuple[int, int], weights: HostArray | None, metric: Metric) -> None:
        self.shape, self.weights, self.metric = shape, weights, metric
        self.log = SearchLog()
        self.assign(np.empty((0, shape[1])))

    @abstractmethod
    def take(self, positions: HostArray) -> HostArray: ...

    @abstractmethod
    def _find_nearest(self) -> Nearest:
        """Called at most once for each set of centres, as `_find_sums` is."""

    @abstractmethod
    def _find_sums(self) -> ExactSums: ...

    @property
    def precision(self) -> str:
        return self.log.stats.precision

    def assign(self, centres: HostArray) -> None:
        self._centres = centres
        self._nearest: Nearest | None = None
        self._sums: ExactSums | None = None

    def centres(self) -> HostArray:
        return self._centres

    def nearest(self) -> Nearest:
        self._nearest = self._nearest or self._find_nearest()
        return self._nearest

    def sums(self) -> ExactSums:
        self._sums = self._sums or self._find_sums()
        return self._sums

    def empty(self) -> HostArray:
        return self.sums().zero_in_last_column()

    def relabel(self, rows: HostArray, clusters: HostArray) -> None:
        order = np.argsort(rows)
        rows, change = rows[order], ExactSums(len(self._centres), self.shape[1] + 1)
        weights = None if self.weights is None else self.weights[rows]
        values = terms(self.take(rows), weights, self.metric.measure)
        change.move(values, self.nearest().ids[rows], clusters[order])
        self._sums = self.sums() + change

    def digits(self) -> Digits:
        return self.sums().digits()

    def update(self) -> bool:
        centres = means(self.sums().rounded(), self._centres, self.metric.measure)
        moved = not np.array_equal(centres, self._centres)
        self._sums = None
        if moved:
            self.assign(centres)
        self._centres = centres  # in which a zero may have another sign
        return moved


def read_rows(rows: Array, positions: HostArray) -> HostArray:
    """Each row of a file's map brings in the pages around it, so those are read in parts."""
    if not is_mapped(rows):
        return to_host(take(rows, positions))
    parts, spans = [], positions * rows.shape[1] // _VALUES_PER_READ
    for at in np.split(positions, np.flatnonzero(np.diff(spans)) + 1):
        parts.append(np.asarray(rows[at]))
        release_pages(rows[at[0] : at[-1] + 1])
    return np.asarray(join(parts))


def listed_keys(
    rows: HostArray, queries: HostArray, listed: HostArray, measure: Measure
) -> HostArray:
    """The key from each query to each row in its line of `listed`."""
    offsets = np.arange(len(queries) + 1, dtype=np.int64) * listed.shape[1]
    return pair_keys(rows, queries, measure, offsets, np.ascontiguousarray(listed, np.int64))[0]


def check_rows(rows: Array, name: str, measure: Measure, first_row: int = 0) -> None:
    for block in blocks(len(rows), max(1, _VALUES_PER_READ // rows.shape[1])):
        check_values(rows[block], name, first_row + block.start)
        if measure is Measure.CHORD and not (pointing := to_host(rows[block].any(1))).all():
            row = first_row + block.start + pointing.argmin()
            raise BadValueError(f"row {row} of {name} is zero, so it has no direction; remove it")
        release_pages(rows[block])


def blocks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(count, start + size)) for start in range(0, count, size))
