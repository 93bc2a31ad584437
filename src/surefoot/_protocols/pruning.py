"""What a backend offers for skipping rows. docs/exactness.md proves that none of them is wanted."""

from typing import Generic, NamedTuple, Protocol, TypeVar

from surefoot._protocols.search import Filter, Nearest, Shortcut, Store, Within
from surefoot._util.arrays import Array, HostArray

MOST_TREE_DIMS = 8

_Answer = TypeVar("_Answer", Nearest, Within)


class TreeRequest(NamedTuple):
    limits: HostArray
    """(m,) float64: rows with greater keys may be left out."""
    most_rows: int
    """A query is left unsettled once it has read so many rows in vain."""
    allowed: HostArray | None
    filter: Filter | None


class TreeAnswer(NamedTuple, Generic[_Answer]):
    answer: _Answer
    settled: HostArray
    """(m,) bool."""
    read: int
    """The rows that the settled queries read, in all."""


class TreeStore(Store, Protocol):
    """A store that can search a k-d tree, with the formula on its leaves.

    It skips a box only if the formula, on the box's nearest point, rules out every row in it.
    """

    def build_tree(self) -> Shortcut | None:
        """Called once, on finite rows. It needs neither `compute_norms` nor `pack`."""

    def nearest_in_tree(self, queries: Array, request: TreeRequest, k: int) -> TreeAnswer[Nearest]:
        """For own, finite queries."""

    def within_tree(
        self, queries: Array, request: TreeRequest, room: int
    ) -> TreeAnswer[Within] | None:
        """All rows up to the request's limits, or None if those are more than `room` in all."""
