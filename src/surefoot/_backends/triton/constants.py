"""Values that kernels read, in the form that Triton needs."""

import triton.language as tl

from surefoot._protocols import bounds, card_pruning, metrics
from surefoot._protocols.metrics import Measure

TILE = tl.constexpr(128)
"""Rows to a tile. It is cut into four groups, each being the columns that one thread holds."""
LISTED_QUERIES = tl.constexpr(card_pruning.BLOCK_QUERIES)
TILE_STRIDE = tl.constexpr(8)
"""A tile's factors are padded to one 32-byte memory sector."""
_FACTORS = range(len(bounds.TILE_FACTORS))
STEP, MAX_BIAS, RESIDUAL, LENGTH, SLACK, GROUP_SLACK = map(tl.constexpr, _FACTORS)

SCALE, GRID, ROUNDING, CENTRE = map(tl.constexpr, range(4))
"""Indices into the float64 normalization array; Triton would pass a Python float as float32."""

_MEASURES = [int(measure) for measure in Measure if not measure.on_bits]
SQUARED, CHORD, PRODUCT, MANHATTAN, CHEBYSHEV = map(tl.constexpr, _MEASURES)
ZERO_VECTOR_KEY = tl.constexpr(metrics.ZERO_VECTOR_KEY)

MARGIN = tl.constexpr(bounds.MARGIN)
TINY = tl.constexpr(bounds.TINY)
FARTHEST = tl.constexpr(bounds.FARTHEST)
HUGE = tl.constexpr(bounds.HUGE)
INFINITY = tl.constexpr(float("inf"))

NO_INT32 = tl.constexpr(-(2**31) + 1)
NO_INT16 = tl.constexpr(-(2**15))
"""The maximum of a group whose rows are all filtered out."""
