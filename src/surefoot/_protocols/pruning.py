"""What a backend offers for skipping rows. docs/exactness.md proves that none of them is wanted."""

import math
from typing import Generic, NamedTuple, Protocol, TypeVar

from surefoot._protocols.bounds import Precision
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Filter, Nearest, Shortcut, Store, Within
from surefoot._util.arrays import Array, HostArray

MOST_TREE_DIMS, LEAF_ROWS, FANOUT = 8, 32, 8
"""These match csrc/pruning/kernel.h."""
TREE_LIST = 24
"""The most neighbours that a GPU's thread finds in one pass through a tree."""
CELL_MARGIN, CELL_TINY = 2.0**-30, 2.0**-1000
"""Cover the rounding of any key, as a share of it, and its underflow."""
ORTHOGONALITY, TAIL_MARGIN = 2.0**-30, 2.0**-27

_Answer = TypeVar("_Answer", Nearest, Within)


class TreeRequest(NamedTuple):
    limits: HostArray | float
    """(m,) float64, or one for all queries: rows with greater keys may be left out."""
    most_rows: int
    """A query is left unsettled once it has read so many rows in vain. A GPU may stop sooner."""
    allowed: HostArray | None
    filter: Filter | None

    def for_queries(self, some: slice | HostArray) -> "TreeRequest":
        limits = self.limits if isinstance(self.limits, float) else self.limits[some]
        passing = self.filter and self.filter._replace(named=self.filter.named[some])
        return self._replace(limits=limits, filter=passing)


class TreeAnswer(NamedTuple, Generic[_Answer]):
    answer: _Answer
    settled: HostArray
    """(m,) bool."""
    read: int
    """The rows that the settled queries read, in all."""
    retried: int = 0
    """Those of them that a GPU's float32 could not settle, and the host did."""


def tree_list(k: int) -> int:
    """How many of k neighbours a pass finds, if all passes find as many. k is 0 for a radius."""
    return math.ceil(k / math.ceil(k / TREE_LIST)) if k else TREE_LIST


def tree_steps(dims: int, k: int) -> float:
    """About how many leaves and nodes a GPU's thread visits for one query, in uniform rows."""
    leaves = (1 + 1.1 * (max(k, 2) / LEAF_ROWS) ** (1 / dims)) ** dims
    return math.ceil(k / TREE_LIST or 1) * (12 + 3 * float(leaves))


def most_tree_steps(dims: int) -> int:
    """For one query. A small card takes up to a microsecond for each dimension of a step."""
    return (1 << 16) // max(dims, 3)


class TreeStore(Store, Protocol):
    """A store that can search a k-d tree, with the formula on its leaves.

    It skips a box only if the formula, on the box's nearest point, rules out every row in it.
    """

    def build_tree(self) -> Shortcut | None:
        """Called once, on finite rows. It needs neither `compute_norms` nor `pack`."""

    def nearest_in_tree(self, queries: Array, request: TreeRequest, k: int) -> TreeAnswer[Nearest]:
        """For own, finite queries. A GPU may raise CompileError or DeviceFaultError."""

    def within_tree(
        self, queries: Array, request: TreeRequest, room: int
    ) -> TreeAnswer[Within] | None:
        """All rows up to the request's limits, or None if those are more than `room` in all."""


class Cells(NamedTuple):
    """Each row belongs to the centre to which its key is least, under `cell_measure`.

    With D for that measure's distance and h for the centre nearest to a query q, no row of the cell
    around c is nearer to q than any of

        D(q, c) - radius                          its ball
        (D(q, c) - D(q, h)) / 2                   in any metric
        (D(q, c)^2 - D(q, h)^2) / (2 D(c, h))     if D is Euclidean: the plane between c and h

    and none has an inner product with q above q.c + |q| radius.
    """

    centres: HostArray
    """(cells, dims) float64, as the formula was given them. None is zero under cosine."""
    radii: HostArray
    """Each cell's greatest key between a row and its centre."""
    gaps: HostArray
    """(cells, cells): the keys between centres."""


def cell_measure(measure: Measure) -> Measure:
    return Measure.SQUARED if measure is Measure.PRODUCT else measure


class Prefix(NamedTuple):
    """Shortens a normalized vector v, such that no product of two vectors becomes lower.

        y = v @ axes
        prefix = y + tail * sqrt((1 + TAIL_MARGIN) |v|^2 - |y|^2)

    With `tail` as one more row, `axes` has orthonormal columns to within ORTHOGONALITY, and
    `axes @ tail` is no longer than that.
    """

    axes: HostArray
    """(dims, width) float64."""
    tail: HostArray
    """(width,) float64. The width is a multiple of 8."""
    whole: Precision
    """int8 or int16: the codes of the whole rows, with which the scan's hits are bounded."""
    slack: tuple[float, float] = (0.0, 0.0)
    """(a, b), for a GPU. With t for the root above, a query's k-th best score is taken to be at
    most t max(a t, b) below the k-th best of its prefixes'. If it is lower, it is scanned again."""


class Layout(NamedTuple):
    cells: Cells
    nearest: Nearest
    """(rows,) each: a row's key to its centre, and the number of that centre."""
    own_centres: bool
    """Whether rows are quantized about their cell's centre, and so more finely. A query must then
    be packed for each cell that it reaches. Only for the measures that a product can scan."""
    prefix: Prefix | None


class PruningStore(Store, Protocol):
    """A store whose scans can skip cells, and can read prefixes."""

    def least_keys(self, queries: Array, cells: Cells, gains: HostArray) -> HostArray:
        """(m, cells) float32: each query's gain, times a key that no row of the cell is below."""

    def pruned(self, layout: Layout) -> Store:
        """Another store of the same rows, in which nothing is packed yet.

        A query scans its nearest cell first, and then those that its threshold still reaches. With
        a prefix there is also the precision "prefix": a scan of the prefixes, whose hits get their
        upper bounds from the whole rows. A query that has too many hits overflows.
        """

    def pruned_bytes(self, prefix: Prefix | None) -> int:
        """For each row, in the copy that such a store's first scan reads."""
