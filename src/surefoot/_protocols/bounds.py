"""The error bounds that let a low-precision scan be certified. docs/exactness.md derives them.

A scan reads *normalized* vectors, (x - centre) * scale, and computes *scores*, where higher is
nearer: q.x - |x|^2/2, or q.x, or minus the Manhattan or Chebyshev distance. Rows are sorted by
length and cut into tiles, so that one set of float32 factors serves a whole tile:

    error       = query.length * tile.residual + query.residual * tile.length
    upper bound = raw * query.step * tile.step + bias + error
    lower bound = upper bound - (1 + caution) * error - tile.slack

`raw` is what the kernel computes from the quantized vectors x^ and q^. The true score never exceeds
the upper bound. The lower bound is sure only with caution 1, but it only steers the selection.

    bias             TINY - (1 - MARGIN) |x|^2 / 2, or just TINY; the only factor kept for each row
    tile.step        the quantization step: the value of one unit of a code
    tile.max_bias    the highest bias; it replaces `bias` in the upper bound of a group of rows
    tile.residual    r + g (tile.length + r), where r is the longest x - x^ and g is `rounding`
    tile.length      the longest x
    tile.slack       2 TINY + 2 MARGIN tile.length^2, or just 2 TINY
    tile.group_slack `slack` plus the range of the biases, for a group; HUGE in a part-filled tile
    query.length     |q| + query.residual, which is at least |q^|
    query.residual   |q - q^|

For Manhattan and Chebyshev both lengths are 1, and both residuals are |v - v^| + g |v| in that
norm. Residuals, lengths and slacks are multiplied by 1 + MARGIN before rounding to float32.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from surefoot._util.arrays import HostArray

Precision = Literal["prefix", "int8", "int16", "float16", "float32", "float64"]
"""For "prefix", see `_protocols.pruning`, and for "float64", `Limits.all_pairs_share`."""

MARGIN = 2.0**-20
"""Covers evaluating an upper bound in float32, in any order, fused or not."""
TINY = 2.0**-60
"""Covers float32 underflow, and flushing to zero. Also the least step and float32 code."""
FARTHEST = 2.0**60
"""A longer query would overflow float32. It is scanned as zeros, and never certified."""
HUGE = 2.0**126
"""Stands in for infinity, which not every GPU keeps."""
TILE_FACTORS = ("step", "max_bias", "residual", "length", "slack", "group_slack")

MOST_DIMS: dict[Precision, int] = {
    "prefix": 1 << 12,
    "int8": 1 << 16,
    "int16": 1 << 20,
    "float16": 1 << 20,
    "float32": 1 << 20,
}
"""Beyond these an int32 sum could overflow, or `rounding` is no longer small."""

_LONGEST_ROW_EXPONENT = 30


def codes_of(precision: Precision) -> Precision:
    return "int8" if precision == "prefix" else precision


def rounding(precision: Precision, dims: int) -> float:
    """g: the scan's error as a share of |q^| |x^|. Matrix units truncate, hence 2^-23 a term."""
    return MARGIN + (0.0 if precision in ("int8", "int16") else (dims + 4) * 2.0**-23)


@dataclass(frozen=True)
class Normalization:
    centre: HostArray
    scale: float
    """A power of two."""
    grid: float
    """The spacing of integer data once normalized, or 0. As a step, it makes int8 codes exact."""


def choose_centre(sample: HostArray, exact_bytes: bool = True) -> tuple[HostArray, bool]:
    """A centre for widened rows, and whether they look like integers that fit in a byte.

    With `exact_bytes` their centre keeps them within int8, though it may be far from most rows.
    """
    low, high = sample.min(axis=0), sample.max(axis=0)
    middle = len(sample) // 2
    median = np.sort(sample.T.copy(), axis=1)[:, middle].copy()
    if not ((high - low).max() <= 255 and (sample == np.round(sample)).all()):
        return median, False
    if not exact_bytes:
        return median, True
    if (high - low).max() > 127:  # probably bytes, whose extremes the sample may have missed
        for centre in (0.0, 128.0):
            if low.min() >= centre - 128 and high.max() <= centre + 127:
                return np.full(sample.shape[1], centre), True
    return np.clip(median, high - 127, low + 128), True


def choose_normalization(
    centre: HostArray, integers: bool, longest_squared: float
) -> Normalization:
    """Put the longest row near 2^30, which leaves float32 room for far shorter ones."""
    exponent = _LONGEST_ROW_EXPONENT - math.frexp(math.sqrt(longest_squared))[1]
    scale = math.ldexp(1.0, min(exponent, 480))  # its square must stay finite
    return Normalization(centre, scale, scale if integers and scale >= TINY else 0.0)


def least_score(keys: HostArray, terms: HostArray, dims: int) -> HostArray:
    """A lower bound on the true score of a row whose float64 key came out as `keys`.

    `terms` holds, for each query: an offset and a gain, with score = offset - gain * key, and the
    size of what was summed for the offset. The tolerance covers the formula's own rounding.
    """
    offset, gain, size = terms
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(_least_score(keys, offset, gain, size, dims))


def is_certified(keys: HostArray, thresholds: HostArray, terms: HostArray, dims: int) -> HostArray:
    """Whether rows with upper bounds up to `thresholds` must have keys strictly above `keys`."""
    return thresholds < least_score(keys, terms, dims)


def all_plainly_certified(
    keys: HostArray, thresholds: HostArray, terms: HostArray, lowest: HostArray, dims: int
) -> bool:
    """True only if `is_certified` holds for every query, and `impossible` does not.

    It works in Python's floats, which for a few queries is several times as quick.
    """
    columns = keys.tolist(), thresholds.tolist(), lowest.tolist(), *terms.tolist()
    for key, threshold, least, offset, gain, size in zip(*columns, strict=True):
        if not (least >= offset and threshold < _least_score(key, offset, gain, size, dims)):
            return False
    return True


def impossible(lowest: HostArray, keys: HostArray, terms: HostArray, dims: int) -> bool:
    """Whether some re-ranked row scored above its own upper bound, which only a fault can cause.

    `lowest` is each query's least gain * key + upper bound, and `keys` gives the keys' magnitude.
    """
    offset, gain, size = terms
    if (lowest >= offset).all():  # nearly always, as upper bounds are rarely tight
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.where(np.isfinite(keys), np.abs(gain * keys), 0)
        tolerance = 4 * _float64_share(dims) * (size + scaled) + gain * _underflow(dims)
        return bool((np.isfinite(offset) & ~(lowest >= offset - tolerance)).any())


def score_tolerance(dims: int) -> tuple[float, float]:
    """For kernels that compute `least_score`: its relative part, and its part for each gain."""
    return _float64_share(dims), _underflow(dims)


def _least_score(keys: Any, offset: Any, gain: Any, size: Any, dims: int) -> Any:
    scaled = gain * keys
    tolerance = _float64_share(dims) * (size + abs(scaled)) + gain * _underflow(dims)
    return offset - scaled - tolerance


def _float64_share(dims: int) -> float:
    return 4 * (dims + 8) * 2.0**-53


def _underflow(dims: int) -> float:
    return (dims + 8) * 2.0**-1022  # more than is needed, but subnormal arithmetic is slow
