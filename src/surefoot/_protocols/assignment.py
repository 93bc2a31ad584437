"""What k-means needs from a backend: rows packed once, their nearest centres, and exact sums.

A backend offers it by being an `AssignerBackend`. Seeding, empty clusters, stopping, several
devices and failover are above, in `_cluster`. The measure is SQUARED or CHORD.
"""

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from surefoot._protocols.metrics import Measure, widen
from surefoot._protocols.search import Nearest
from surefoot._util.arrays import Array, HostArray
from surefoot._util.validation import peak_range

# float64 adds 2^23 such digits exactly, and int64 2^33. With a boundary at 2^15, float32 values of
# ordinary size have two digits.
DIGIT_BITS, DIGIT_BOUNDARY = 30, 15


class Digits(NamedTuple):
    """Exact sums: each is the sum over p of `planes[p] * 2 ** (lowest + p * DIGIT_BITS)`."""

    lowest: int
    """DIGIT_BOUNDARY plus a multiple of DIGIT_BITS; see `digit_exponent`."""
    planes: HostArray
    """(planes, centres, dims + 1) int64. A row adds at most 2^DIGIT_BITS in size to an entry."""


def digit_exponent(bit: int) -> int:
    """The exponent of the unit of the digit that holds the bit of value 2^bit."""
    return bit - (bit - DIGIT_BOUNDARY) % DIGIT_BITS


def terms(rows: HostArray, weights: HostArray | None, measure: Measure) -> HostArray:
    """What each row adds to its cluster: its weighted vector, and in a last column its weight."""
    result = np.ones((len(rows), rows.shape[1] + 1))
    result[:, :-1] = widen(rows, measure) if measure is Measure.CHORD else rows
    if weights is not None:
        result *= weights[:, None]
    return result


def means(totals: HostArray, centres: HostArray, measure: Measure) -> HostArray:
    """The next centres, from the sums of `terms`, each rounded once to the nearest float64.

    A cluster with no weight, or under cosine with no direction, stays where it is.
    """
    found = totals[:, -1:] > 0
    # The search takes only vectors whose squares stay within float64.
    smallest, largest = peak_range(centres.shape[1])
    result = (totals[:, :-1] / np.where(found, totals[:, -1:], 1)).clip(-largest, largest)
    result[np.abs(result).max(axis=1) < smallest] = 0
    if measure is Measure.CHORD:
        found &= result.any(axis=1, keepdims=True)
        result = widen(result, measure)
    return np.where(found, result, centres)


class Assigner(Protocol):
    """Rows on a device, with the current centres and each row's nearest one.

    One thread uses it at a time, and `assign` comes first. Arguments and results are NumPy arrays
    that neither side changes afterwards. Work may be put off until a result needs it, and anything
    may be carried from one set of centres to the next, as long as no result depends on it.
    """

    @property
    def precision(self) -> str:
        """Of the scan that settles most rows, for the report."""

    def assign(self, centres: HostArray) -> None:
        """Take new (k, dims) float64 centres. k may differ from call to call, and may be 1.

        They pass `check_values`, but may lie far from all rows. Under CHORD none is zero, and the
        formula widens them as it does any vector.
        """

    def centres(self) -> HostArray:
        """The current centres."""

    def nearest(self) -> Nearest:
        """(rows,) float64 keys by `exact_keys`, and int64 centres, the lowest of equal keys."""

    def empty(self) -> HostArray:
        """The centres, ascending, whose nearest rows have no weight at all."""

    def relabel(self, rows: HostArray, clusters: HostArray) -> None:
        """Until the centres next change, sum these distinct rows in these clusters instead.

        Only `digits` and `update` are called before that.
        """

    def digits(self) -> Digits:
        """For each centre, the sum of its rows' `terms`."""

    def update(self) -> bool:
        """Replace the centres by their `means`, to the last bit. Returns whether any has moved."""


@runtime_checkable
class AssignerBackend(Protocol):
    """A backend that runs k-means' rounds itself. Any other is used through its search."""

    def assigner(self, rows: Array, weights: HostArray | None, measure: Measure) -> Assigner | None:
        """None if it has no kernel for such rows. Raises OutOfMemoryError if they do not fit.

        rows: at least one and under 2^31, as `store` takes them without `copy`. They have passed
            `check_values`, and under CHORD none is zero.
        weights: float64, from 0 to 1e100.
        """
