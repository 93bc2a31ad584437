"""float32 keys straight from the stored values, and a bound on their error.

Nothing is packed. Vectors are centred on one of the queries, so that the error follows the spread
of the data and not its offset. docs/exactness.md derives the bound.

A *block* is (addresses of the queries, their scales, the centre's address, its scale, dims).
`FEW` is the number of dimensions if the loop over them is unrolled, and otherwise 0. `DOT` is the
precision of the matrix product, or None to take differences.
"""

import triton
import triton.language as tl

from surefoot._backends.triton.constants import (
    CHEBYSHEV,
    CHORD,
    INFINITY,
    MANHATTAN,
    PRODUCT,
    ZERO_VECTOR_KEY,
)

# Between these squared lengths, nothing overflows and what underflows is negligible.
LONGEST = tl.constexpr(2.0**100)
_SHORTEST = tl.constexpr(2.0**-80)
_UNDERFLOW = tl.constexpr(2.0**-100)
_DEPTH = tl.constexpr(32)


@triton.jit
def scales_of(starts: tl.tensor, dims: tl.tensor, MEASURE: tl.constexpr) -> tl.tensor:
    """What normalises each vector under cosine: 0 for a zero vector, infinity if nothing can."""
    scales = tl.full(starts.shape, 1, tl.float32)
    if MEASURE == CHORD:
        squares = tl.zeros((starts.shape[0], 8), tl.float32)
        for first in range(0, dims, 8):
            columns = first + tl.arange(0, 8)[None, :]
            stored = tl.load(starts[:, None] + columns, mask=columns < dims, other=0)
            values = stored.to(tl.float32)
            square = values * values
            present = stored != 0 if stored.dtype.is_fp64() else values != 0
            squares += tl.where(present & (square < 2.0**-120), 2.0**-120, square)
        total = tl.sum(squares, 1)
        usable = (total > _SHORTEST) & (total < LONGEST)
        scales = tl.where(total == 0, 0.0, tl.where(usable, 1 / tl.sqrt(total), INFINITY))
    return scales


@triton.jit
def _centred(
    starts: tl.tensor, scales: tl.tensor, columns: tl.tensor, block: tl.tuple, MEASURE: tl.constexpr
) -> tl.tensor:
    """The values at `starts + columns`, and zeros past the last dimension."""
    _, _, centre_start, centre_scale, dims = block
    values = tl.load(starts + columns, mask=columns < dims, other=0)
    centre = tl.load(centre_start + columns, mask=columns < dims, other=0)
    if MEASURE == PRODUCT:
        centred = values.to(tl.float32)
    elif MEASURE == CHORD:
        centred = values.to(tl.float32) * scales - centre.to(tl.float32) * centre_scale
    elif (values.dtype.is_fp32() or values.dtype.primitive_bitwidth < 32) and (
        centre.dtype.is_fp32() or centre.dtype.primitive_bitwidth < 32
    ):  # float32 holds both exactly
        centred = values.to(tl.float32) - centre.to(tl.float32)
    else:
        centred = (values.to(tl.float64) - centre.to(tl.float64)).to(tl.float32)
    return centred


@triton.jit
def describe_queries(block: tl.tuple, MEASURE: tl.constexpr, FEW: tl.constexpr) -> tl.tuple:
    """Of the centred queries: squared lengths, sums of magnitudes, and the FEW columns."""
    starts, scales, _, _, dims = block
    squares = tl.zeros((starts.shape[0], 8), tl.float32)
    magnitudes = tl.zeros((starts.shape[0], 8), tl.float32)
    for first in range(0, dims, 8):
        columns = first + tl.arange(0, 8)[None, :]
        values = _centred(starts[:, None], scales[:, None], columns, block, MEASURE)
        squares += values * values
        magnitudes += tl.abs(values)
    held = ()
    for column in tl.static_range(FEW):
        held = held + (_centred(starts, scales, column, block, MEASURE),)  # type: ignore[assignment]  # noqa: RUF005
    return tl.sum(squares, 1), tl.sum(magnitudes, 1), held


@triton.jit
def _add_gap(keys: tl.tensor, q: tl.tensor, x: tl.tensor, MEASURE: tl.constexpr) -> tl.tensor:
    gap = q[:, None] - x[None, :]
    if MEASURE == MANHATTAN:
        keys += tl.abs(gap)
    elif MEASURE == CHEBYSHEV:
        keys = tl.maximum(keys, tl.abs(gap))
    else:
        keys = tl.fma(gap, gap, keys)
    return keys


@triton.jit
def approximate_keys(
    block: tl.tuple,
    described: tl.tuple,
    starts: tl.tensor,
    live: tl.tensor,
    MEASURE: tl.constexpr,
    FEW: tl.constexpr,
    DOT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[query][row] keys, infinite where not `live`, and the centred rows' squared lengths."""
    query_starts, query_scales, _, _, dims = block
    query_squares, _, held = described
    scales = scales_of(starts, dims, MEASURE)
    floor = tl.where(live, 0.0, INFINITY)[None, :]
    keys = tl.zeros((query_starts.shape[0], starts.shape[0]), tl.float32)
    squares = tl.zeros(starts.shape, tl.float32)
    if DOT is not None:
        for first in range(0, dims, _DEPTH):
            columns = first + tl.arange(0, _DEPTH)[None, :]
            q = _centred(query_starts[:, None], query_scales[:, None], columns, block, MEASURE)
            x = _centred(starts[:, None], scales[:, None], columns, block, MEASURE)
            keys = tl.dot(q, tl.trans(x), keys, input_precision=DOT)
            squares += tl.sum(x * x, 1)
        if MEASURE == PRODUCT:
            keys = floor - keys
        else:
            keys = (floor + squares[None, :]) + (query_squares[:, None] - 2 * keys)
    elif FEW > 0:
        keys = tl.broadcast_to(floor, keys.shape)
        for column in tl.static_range(FEW):
            x = _centred(starts, scales, column, block, MEASURE)
            keys = _add_gap(keys, held[column], x, MEASURE)
            squares = tl.fma(x, x, squares)
    else:
        keys += floor
        for column in range(dims):
            x = _centred(starts, scales, column, block, MEASURE)
            q = _centred(query_starts, query_scales, column, block, MEASURE)
            keys = _add_gap(keys, q, x, MEASURE)
            squares = tl.fma(x, x, squares)
    if MEASURE == CHORD:
        zero = (query_scales == 0)[:, None] | (scales == 0)[None, :]
        keys = tl.where(zero, floor + ZERO_VECTOR_KEY, keys)
    return keys, squares


@triton.jit
def error_bound(
    described: tl.tuple,
    longest_row: tl.tensor,
    dims: tl.tensor,
    MEASURE: tl.constexpr,
    DOT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """An approximate key is within `relative * |key| + absolute` of the exact one."""
    squares, magnitudes, _ = described
    rounding = (dims + 16).to(tl.float32) * 2.0**-21
    relative = 2 * rounding + 2.0**-10
    if MEASURE == PRODUCT:
        absolute = rounding * tl.sqrt(squares + _UNDERFLOW) * tl.sqrt(longest_row + _UNDERFLOW)
    elif MEASURE >= MANHATTAN:
        absolute = magnitudes * 2.0**-22 + _UNDERFLOW
    elif DOT is not None:
        absolute = 8 * rounding * squares + _UNDERFLOW
    else:
        absolute = squares * 2.0**-32 + _UNDERFLOW
    if MEASURE == CHORD:
        absolute += rounding * rounding * 2.0**8
    return relative, absolute
