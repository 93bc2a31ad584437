"""What a GPU's store offers for skipping rows. `_search/pruning` does the rest.

A GPU's scan learns its threshold only at the end, and takes queries in blocks. So it is told
beforehand which tiles each block reads, and the answer is then checked against the cells left out.
"""

from typing import NamedTuple, Protocol

import numpy as np

from surefoot._protocols.metrics import Measure, widen
from surefoot._protocols.pruning import CELL_MARGIN, CELL_TINY, Cells, Prefix
from surefoot._protocols.search import Nearest, Store
from surefoot._util.arrays import Array, HostArray

BLOCK_QUERIES = LISTED_ROWS = 128
"""In `TileLists`: so many consecutive queries share a list, and a tile has so many rows."""
CELL_STEP, MOST_CELLS = 32, 256


class CellTable(NamedTuple):
    """What bounds a query's keys to each cell's rows. Copies of the last cell fill a CELL_STEP.

    With `key` for the query's key to the centre c, and `own` for no less than that to some centre
    h, no row of c has a key below

        down(max(f(down(key)) - radii[c], (down(key) - own + leads[h, c]) weights[h, c], 0) ^ p)

    Here down(x) = x (1 - CELL_MARGIN) - CELL_TINY. For Euclidean keys f is the square root and p is
    2, and otherwise neither does anything. For inner product it is key - |q| radii[c] - CELL_TINY.
    """

    centres: HostArray
    """As the formula is given them."""
    values: HostArray
    """float64 rows: the `centre_columns`, the radii, each h's leads, and each h's weights."""

    @classmethod
    def of(cls, cells: Cells, leads: HostArray, measure: Measure) -> "CellTable":
        """No row of c has a key to h that is less than `leads[h, c]` above its key to c."""
        centres = widen(cells.centres, measure)
        radii, weights = raised(cells.radii), np.full_like(leads, 0.5)
        if measure.by_product:
            radii, weights = np.sqrt(radii), 0.5 / np.sqrt(raised(cells.gaps))
        if measure is Measure.PRODUCT:
            radii += 4 * CELL_MARGIN * (np.linalg.norm(centres, axis=1) + radii)
        return cls(cells.centres, _in_steps(np.vstack([centres.T, radii, leads, weights])))


def raised(keys: Array) -> Array:
    """No less than the true values of these keys, which are not negative."""
    return keys * (1 + CELL_MARGIN) + CELL_TINY


def centre_columns(centres: HostArray, measure: Measure) -> HostArray:
    """The first rows of a `CellTable`."""
    return _in_steps(widen(centres, measure).T)


def _in_steps(columns: HostArray) -> HostArray:
    missing = -columns.shape[1] % CELL_STEP
    return np.ascontiguousarray(np.pad(columns, ((0, 0), (0, missing)), "edge"))


class CardCosts(NamedTuple):
    """Rough seconds, for one query. They decide only what is built."""

    scanned: float
    """One value of one row, in the first scan."""
    finer: float
    """How many times as long the scan after int8 takes."""
    fetched: float
    """A byte that is read for that query alone."""
    float64: float
    """A multiply-add, in a key to a centre or in a prefix."""
    ranked: float
    """One value of a listed row."""
    query: float
    """All that does not grow with the rows."""
    width_step: int
    """A prefix's width is a multiple of this. 0 if the first scan is not int8."""
    bounds_whole_rows: bool = False
    """Whether the selection bounds a prefix's hits again, and sets its threshold by that."""
    cell: float = 0
    """What a cell's bound takes besides its key."""


class CardPruningStore(Store, Protocol):
    """Keys here are float64 sums in any order. Under cosine a zero vector may lie at the origin."""

    def costs(self, work: float) -> CardCosts:
        """`work` is that of its `Limits`. The first scan's copy is packed by now."""

    def with_prefixes(self, prefix: Prefix) -> Store:
        """Another store of the same rows and packed copies, with also the precision "prefix".

        That is an int8 scan of the prefixes. Its threshold allows for the prefix's `slack`.
        """

    def in_cells(self, labels: HostArray) -> Store:
        """Another store of the same rows, with nothing packed, that takes `Request.tiles`.

        Its packed order is this one's, stably sorted by the rows' int16 labels.
        """

    def nearest_centres(self, vectors: Array, centres: HostArray, measure: Measure) -> Nearest:
        """(m,) each: the least key to any of these centres, and which that is.

        The vectors are own or on the host, and need not be finite. The answer is in NumPy or torch.
        """

    def least_leads(
        self, rows: Array, positions: HostArray, own: HostArray, centres: HostArray
    ) -> HostArray:
        """(blocks, cells) float64: the least down(key) - own in each block of int32 positions.

        `own` has an entry for each of the rows. Not for inner product.
        """

    def reach(self, queries: Array, table: CellTable, asked: Array) -> tuple[HostArray, HostArray]:
        """`asked` is (3, m) float64: each query's `own` and h, and the greatest key that it wants.
        It lies where the answers of `nearest_centres` do.

        Returns (blocks, cells) flags for the cells whose bound is not above that key for some query
        of the block, and each query's least bound of a cell that is not flagged, or infinity.
        """
