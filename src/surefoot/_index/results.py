"""What searches return: tuples that also carry a report."""

from dataclasses import dataclass
from typing import Any, Self

from surefoot._arrays import Array


@dataclass(frozen=True)
class SearchReport:
    """Where a search ran, and how it went."""

    device: str
    reason: str
    """Why it ran there."""
    precision: str
    """The scan that settled most queries; "float64" means no scan, only the exact formula."""
    seconds: float
    retried: int
    """How many queries needed a second try."""
    faults: int
    """How many batches the device got wrong. Each was done again."""


class _Result(tuple[Array, ...]):
    report: SearchReport

    def __new__(cls, arrays: tuple[Array, ...], report: SearchReport) -> Self:
        result = super().__new__(cls, arrays)
        result.report = report
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (tuple(self), self.report)

    @property
    def distances(self) -> Array:
        return self[-2]

    @property
    def ids(self) -> Array:
        return self[-1]


class SearchResult(_Result):
    """(distances, ids), each (queries, k), nearest first."""


class RadiusResult(_Result):
    """(offsets, distances, ids). Query i's rows are [offsets[i], offsets[i + 1]), nearest first."""

    @property
    def offsets(self) -> Array:
        return self[0]
