"""Finds the rows that hold an extreme value, such as -3.4e38 as a mark for missing data.

One normalization cannot serve both them and the other rows, whose scores would all underflow
float32 and so tie. The ordinary rows are therefore packed again, as a segment of their own.
"""

import math
from dataclasses import dataclass

import numpy as np

from surefoot._util.arrays import Array, HostArray, beside, computable, namespace, to_host

# As multiples of a short row's distance from the centre. A row as long as the first brings ordinary
# scores near `bounds.TINY`. The second parts ordinary vectors from marked ones.
_HARMFUL_LENGTH, _ORDINARY_PEAK = 2.0**45, 2.0**30
# Most rows may hold a mark somewhere.
_SHORT_QUANTILE = 0.1
_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Marks:
    centre: HostArray
    limit: float
    """A vector is marked if a value is farther than this from the centre's."""

    def are_in(self, vectors: Array) -> HostArray:
        """Whether each is marked. NaN counts as a mark."""
        step, marked = max(1, _VALUES_AT_ONCE // vectors.shape[1]), []
        for start in range(0, vectors.shape[0], step):
            block = computable(vectors[start : start + step])
            peaks = namespace(block).amax(abs(block - beside(self.centre, block)), 1)
            marked.append(~(to_host(peaks) <= self.limit))
        return np.concatenate(marked)


def find_marks(sample: HostArray, centre: HostArray, longest_squared: float) -> Marks | None:
    """From a widened sample of the rows. None if one normalization serves them all."""
    peaks = np.abs(sample - centre).max(axis=1)
    peaks = np.sort(peaks[peaks > 0])
    short = float(peaks[int(_SHORT_QUANTILE * len(peaks))]) if len(peaks) else math.inf
    harmful = math.sqrt(longest_squared) > _HARMFUL_LENGTH * short
    return Marks(centre, _ORDINARY_PEAK * short) if harmful else None


class Parts:
    """A segment's ordinary and marked rows."""

    def __init__(self, marked: HostArray) -> None:
        self.ordinary = np.flatnonzero(~marked)
        self._marked = marked
        self._latest: tuple[HostArray, HostArray, HostArray] | None = None

    def masks(self, allowed: HostArray | None) -> tuple[HostArray | None, HostArray]:
        """One over the ordinary rows alone, and one over all rows that allows only marked ones.

        They are the same objects while `allowed` is.
        """
        if allowed is None:
            return None, self._marked
        latest = self._latest
        if latest is None or latest[0] is not allowed:
            latest = self._latest = allowed, allowed[self.ordinary], allowed & self._marked
        return latest[1:]
