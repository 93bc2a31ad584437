"""What `duplicates` and `kmeans` return: tuples that also carry a report."""

from typing import Any, Self

from surefoot._index.results import SearchReport
from surefoot._util.arrays import Array


class _Result(tuple[Array, Array]):
    report: SearchReport
    """Of all the call's searches together."""

    def __new__(cls, arrays: tuple[Array, Array], **attributes: Any) -> Self:
        result = super().__new__(cls, arrays)
        vars(result).update(attributes)
        return result


class DuplicatesResult(_Result):
    """(labels, keep), each with one value for each row."""

    @property
    def labels(self) -> Array:
        return self[0]

    @property
    def keep(self) -> Array:
        return self[1]


class KMeansResult(_Result):
    """(centres, labels): float64 of shape (k, dimensions), and each row's nearest centre."""

    inertia: float
    """The weighted sum of each row's squared distance, or cosine distance, to its centre."""
    iterations: int
    """How many updates were made."""

    @property
    def centres(self) -> Array:
        return self[0]

    @property
    def labels(self) -> Array:
        return self[1]
