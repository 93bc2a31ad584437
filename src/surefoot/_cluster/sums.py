"""Sums of float64 values with no rounding until the end, so that their order cannot matter.

Each value is split into digits at fixed powers of two, and digits are added as integers. Values can
therefore also be taken out again, and sums from different machines added, without any error.
"""

import math
from collections import defaultdict
from functools import partial

import numpy as np
from scipy.sparse import csc_array

from surefoot._util.arrays import HostArray

# float64 adds 2^23 such digits exactly, and int64 2^33. With a boundary at 2^15, float32 values of
# ordinary size have two digits.
_DIGIT_BITS, _BOUNDARY = 30, 15
MOST_ROWS_AT_ONCE = 1 << 22


class ExactSums:
    """A (groups, columns) matrix of sums. Values must be finite, and below 1e290."""

    def __init__(self, groups: int, columns: int) -> None:
        self._shape = groups, columns
        self._digits: defaultdict[int, HostArray] = defaultdict(
            partial(np.zeros, self._shape, np.int64)
        )
        """By the exponent of their unit."""

    def move(self, rows: HostArray, sources: HostArray, targets: HostArray) -> None:
        """Take each row from one group's sum and add it to another's. Group -1 is none.

        `rows` is float64, at most MOST_ROWS_AT_ONCE, and is overwritten.
        """
        groups, places = np.unique(np.stack([sources, targets], 1).ravel(), return_inverse=True)
        signs = np.tile([-1.0, 1.0], len(rows)), places, np.arange(0, len(places) + 1, 2)
        moves, real = csc_array(signs, (len(groups), len(rows))), slice(int(groups[0] < 0), None)
        digits = np.empty_like(rows)
        while peak := max(rows.max(), -rows.min()):
            top = math.frexp(peak)[1] - 1
            exponent = top - (top - _BOUNDARY) % _DIGIT_BITS
            # Adding this rounds a value to a multiple of the unit.
            shift = math.ldexp(1.5, exponent + 52)
            np.add(rows, shift, out=digits)
            digits -= shift
            rows -= digits
            change = np.ldexp((moves @ digits)[real], -exponent)
            self._digits[exponent][groups[real]] += change.astype(np.int64)

    def __add__(self, other: "ExactSums") -> "ExactSums":
        total = ExactSums(*self._shape)
        for exponent, digits in (*self._digits.items(), *other._digits.items()):
            total._digits[exponent] += digits
        return total

    def rounded(self, groups: HostArray) -> HostArray:
        """These groups' sums, each rounded to the nearest float64, as `math.fsum` gives."""
        shape = len(groups), self._shape[1]
        # Two more digits take the carries.
        lowest, highest = min(self._digits, default=0), max(self._digits, default=0)
        exponents = range(lowest, highest + 3 * _DIGIT_BITS, _DIGIT_BITS)
        digits = np.zeros((len(exponents), *shape), np.int64)
        for exponent, held in self._digits.items():
            digits[exponents.index(exponent)] = held[groups]
        _carry(digits)
        signs = np.where(digits[-1] < 0, -1, 1)
        digits *= signs
        _carry(digits)

        # From the top down, until an addition rounds. What is below it can only break a tie.
        total, error, more = np.zeros(shape), np.zeros(shape), np.zeros(shape, bool)
        for exponent, digit in zip(reversed(exponents), digits[::-1], strict=True):
            if digit.any():
                exact = error == 0
                more |= ~exact & (digit != 0)
                value = np.ldexp((digit * exact).astype(np.float64), exponent)
                before, total = total, total + value
                error += value - (total - before)
        above = total + 2 * error
        tie = more & (error > 0) & (above - total == 2 * error)
        return np.asarray(signs * np.where(tie, above, total))


def _carry(digits: HostArray) -> None:
    """Bring all but the last digit into [0, 2^_DIGIT_BITS)."""
    for place in range(len(digits) - 1):
        digits[place + 1] += digits[place] >> _DIGIT_BITS
        digits[place] &= (1 << _DIGIT_BITS) - 1
