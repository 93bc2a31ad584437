"""Sums of float64 values with no rounding until the end, so that their order cannot matter.

Each value is split into digits at fixed powers of two, and digits are added as integers. Values can
therefore also be taken out again, and sums from different machines added, without any error.
"""

import math
from collections import defaultdict
from functools import partial

import numpy as np
from scipy.sparse import csc_array

from surefoot._native import round_digits
from surefoot._protocols.assignment import DIGIT_BITS, DIGIT_BOUNDARY, Digits, digit_exponent
from surefoot._util.arrays import HostArray
from surefoot._util.settings import threads

MOST_ROWS_AT_ONCE = 1 << 22


class ExactSums:
    """A (groups, columns) matrix of sums. Values must be finite, and below 1e290."""

    def __init__(self, groups: int, columns: int) -> None:
        self._shape = groups, columns
        self._digits: defaultdict[int, HostArray] = defaultdict(
            partial(np.zeros, self._shape, np.int64)
        )
        """By the exponent of their unit."""

    @classmethod
    def of(cls, digits: Digits) -> "ExactSums":
        sums = cls(*digits.planes.shape[1:])
        for place, plane in enumerate(digits.planes):
            sums._digits[digits.lowest + place * DIGIT_BITS] += plane
        return sums

    def digits(self) -> Digits:
        lowest = min(self._digits, default=DIGIT_BOUNDARY)
        exponents = range(lowest, max(self._digits, default=lowest) + 1, DIGIT_BITS)
        return Digits(lowest, np.stack([self._digits[exponent] for exponent in exponents]))

    def move(self, rows: HostArray, sources: HostArray, targets: HostArray) -> None:
        """Take each row from one group's sum and add it to another's. Group -1 is none.

        `rows` is float64, at most MOST_ROWS_AT_ONCE, and is overwritten.
        """
        groups, places = np.unique(np.stack([sources, targets], 1).ravel(), return_inverse=True)
        signs = np.tile([-1.0, 1.0], len(rows)), places, np.arange(0, len(places) + 1, 2)
        moves, real = csc_array(signs, (len(groups), len(rows))), slice(int(groups[0] < 0), None)
        digits = np.empty_like(rows)
        while peak := max(rows.max(), -rows.min()):
            exponent = digit_exponent(math.frexp(peak)[1] - 1)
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

    def zero_in_last_column(self) -> HostArray:
        """The groups whose last sum is zero."""
        last = ExactSums(self._shape[0], 1)
        last._digits.update({exponent: held[:, -1:] for exponent, held in self._digits.items()})
        return np.flatnonzero(last.rounded() == 0)

    def rounded(self) -> HostArray:
        """Each sum rounded to the nearest float64, as `math.fsum` gives."""
        return np.asarray(round_digits(*self.digits(), threads()))
