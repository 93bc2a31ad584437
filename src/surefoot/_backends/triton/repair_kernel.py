"""The last kernel of a check that nobody waits for: it compares, recomputes and repairs.

The mathematics is that of `_matmul/recompute.py`. A COARSE product is recomputed on the matrix
units, and any other in float64.
"""

import triton
import triton.language as tl

from surefoot._backends.triton.check_kernels import (
    VECTORS,
    flagged_rows,
    is_any,
    is_finite,
    rows_of_program,
    tile,
    typed,
)
from surefoot._protocols import matmul

_FIELDS = tl.constexpr(matmul.REPORT_FIELDS)
_WRONG, _NON_FINITE, _UNREPAIRED, _FLAGGED = map(tl.constexpr, range(matmul.REPORT_FIELDS))
_INFINITY = tl.constexpr(float("inf"))
_MOST_LANES = tl.constexpr(matmul.MOST_LANES)
_INTERLEAVINGS = tl.constexpr(matmul.MOST_LANES.bit_length())


@triton.jit
def _tell(reports: tl.tensor, slot: tl.tensor, field: tl.tensor, value: tl.tensor) -> None:
    tl.store(reports + slot * _FIELDS + field, value)
    tl.store(reports, 1)


@triton.jit
def _recompute(
    x_rows: tl.tensor,
    y_columns: tl.tensor,
    is_row: tl.tensor,
    is_column: tl.tensor,
    shift: tl.tensor,
    inner: tl.tensor,
    x_step: tl.tensor,
    y_step: tl.tensor,
    least_factor: tl.tensor,
    COARSE: tl.constexpr,
    PRECISION: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's entries, and the total magnitudes of their terms and of their partial sums."""
    exact = tl.zeros((is_row.shape[0], is_column.shape[1]), tl.float32 if COARSE else tl.float64)
    partial_sums = tl.zeros_like(exact)
    exact += shift.to(tl.float32)
    sizes = tl.abs(exact)
    for first in range(0, inner, STEP):
        if COARSE:
            k = (first + tl.arange(0, STEP)).to(tl.int64)
            x = tl.load(x_rows + k[None, :] * x_step, is_row & (k < inner)[None, :], 0.0)
            y = tl.load(y_columns + k[:, None] * y_step, (k < inner)[:, None] & is_column, 0.0)
            exact = tl.fma(tl.dot(x, y, input_precision=PRECISION), 1.0, exact)
            x_sizes = (tl.abs(x.to(tl.float32)) + least_factor).to(x.dtype)
            y_sizes = (tl.abs(y.to(tl.float32)) + least_factor).to(y.dtype)
            sizes = tl.dot(x_sizes, y_sizes, sizes, input_precision=PRECISION)
        else:  # term by term, as not every card has `tl.dot` in float64
            for n in tl.static_range(STEP):
                k = tl.cast(first + n, tl.int64)
                x = tl.load(x_rows + k * x_step, is_row & (k < inner), 0.0).to(tl.float64)
                y = tl.load(y_columns + k * y_step, is_column & (k < inner), 0.0).to(tl.float64)
                exact += x * y
                sizes += (tl.abs(x) + least_factor) * (tl.abs(y) + least_factor)
        partial_sums += STEP * tl.abs(exact)
    return exact, sizes, partial_sums


@triton.jit
def _interleaved_sums(
    x_rows: tl.tensor,
    y_columns: tl.tensor,
    wanted: tl.tensor,
    inner: tl.tensor,
    x_step: tl.tensor,
    y_step: tl.tensor,
) -> tl.tensor:
    """For one entry of each row, the total magnitude of its partial sums in the worst order."""
    lane = tl.arange(0, _MOST_LANES)[None, :]
    most = tl.zeros((wanted.shape[0],), tl.float32)
    for power in range(_INTERLEAVINGS):
        lanes = 1 << power
        sums = tl.zeros((wanted.shape[0], _MOST_LANES), tl.float32)
        total = tl.zeros_like(sums)
        for turn in range(tl.cdiv(inner, lanes)):
            k = (turn * lanes + lane).to(tl.int64)
            inside = wanted & (lane < lanes) & (k < inner)
            x = tl.load(x_rows + k * x_step, inside, 0.0)
            sums += x * tl.load(y_columns + k * y_step, inside, 0.0)
            total += tl.abs(sums)
        most = tl.maximum(most, tl.sum(total, 1))
    return most


# It is seldom more than `compare_rows`, so one slow binary serves every layout.
@triton.jit(
    do_not_specialize=[
        *("slot", "rows", "inner", "columns", "a_matrix", "a_row", "a_inner", "b_matrix"),
        *("b_inner", "b_column", "c_matrix", "c_row", "c_column", "bias_column", "blocks"),
        *("column_blocks", "a_pieces", "c_pieces"),
    ],
    do_not_specialize_on_alignment=["a", "b", "c", "bias"],
)
def repair_rows(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    bias: tl.tensor,
    work: tl.tensor,
    reports: tl.tensor,
    slot: tl.tensor,
    rows: tl.tensor,
    inner: tl.tensor,
    columns: tl.tensor,
    a_matrix: tl.tensor,
    a_row: tl.tensor,
    a_inner: tl.tensor,
    b_matrix: tl.tensor,
    b_inner: tl.tensor,
    b_column: tl.tensor,
    c_matrix: tl.tensor,
    c_row: tl.tensor,
    c_column: tl.tensor,
    bias_column: tl.tensor,
    blocks: tl.tensor,
    column_blocks: tl.tensor,
    a_pieces: tl.tensor,
    c_pieces: tl.tensor,
    padded_columns: tl.tensor,
    vectors_at: tl.tensor,
    shifts_at: tl.tensor,
    found_at: tl.tensor,
    expected_at: tl.tensor,
    tolerance: tl.tensor,
    least: tl.tensor,
    of_sizes: tl.tensor,
    of_value: tl.tensor,
    of_partial_sums: tl.tensor,
    most_of_sizes: tl.tensor,
    constant: tl.tensor,
    least_factor: tl.tensor,
    overflow: tl.tensor,
    BFLOAT16: tl.constexpr,
    COARSE: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Recomputes flagged rows. At a wrong entry it starts again, and replaces all of its rows."""
    matrix, row = rows_of_program(blocks, ROWS)
    flagged, expected, allowed = flagged_rows(
        work, matrix, column_blocks, a_pieces, c_pieces, shifts_at, found_at, expected_at,
        tolerance, least, ROWS,
    )  # fmt: skip
    flagged &= row < rows
    if is_any(flagged):
        if not COARSE:
            _tell(reports, slot, _FLAGGED, 1)
        vectors = typed(work + vectors_at, BFLOAT16) + matrix * VECTORS * padded_columns
        x_rows, is_row = a + matrix * a_matrix + row.to(tl.int64)[:, None] * a_row, row < rows
        b += matrix * b_matrix
        found = tl.zeros((ROWS, VECTORS), tl.float32)
        left, replacing = columns * 0, columns < 0
        while left < columns:
            column = (left + tl.arange(0, COLUMNS)).to(tl.int64)
            is_column = column[None, :] < columns
            shift = tl.load(bias + column * bias_column, (column < columns) & (bias_column >= 0), 0)
            exact, sizes, partial_sums = _recompute(
                x_rows, b + column[None, :] * b_column, is_row[:, None], is_column, shift[None, :],
                inner, a_inner, b_inner, least_factor, COARSE, PRECISION, STEP,
            )  # fmt: skip
            inside = is_row[:, None] & is_column
            entries = tile(c + matrix * c_matrix, row, column, c_row, c_column)
            finite = (tl.abs(exact) < _INFINITY) & (sizes < _INFINITY)
            if replacing:
                tl.store(entries, exact, inside & finite)
                n = tl.arange(0, VECTORS)[None, :]
                w = tl.load(vectors + column[:, None] + n * padded_columns).to(tl.float32)
                found += tl.dot(exact.to(tl.float32), w, input_precision=PRECISION)
                left += COLUMNS
            else:
                unknown = tl.max((inside & ~finite).to(tl.int32), 1) > 0
                if is_any(flagged & unknown):
                    _tell(reports, slot, _NON_FINITE, 1)
                flagged &= ~unknown
                inside &= flagged[:, None]
                given = tl.load(entries, inside, 0.0).to(tl.float32)
                # These and the errors leave out what every order of summation is allowed.
                usual, worst = of_sizes * sizes, most_of_sizes * sizes
                errors = tl.abs(given - exact) - (of_value * tl.abs(exact) + constant)
                wrong = tl.where(is_finite(given), errors > worst, sizes + worst < overflow)
                doubtful = is_finite(given) & (errors > usual + of_partial_sums * partial_sums)
                doubtful &= inside
                is_wrong = is_any(wrong & inside)
                if COARSE:  # which allows for more than any likely order adds
                    is_wrong |= is_any(doubtful)
                elif is_any(doubtful) & ~is_wrong:
                    excess = tl.where(doubtful, errors - usual, 0.0).to(tl.float32)
                    excess, at = tl.max(excess, 1, return_indices=True)
                    sums = _interleaved_sums(
                        x_rows, b + (left + at).to(tl.int64)[:, None] * b_column,
                        excess[:, None] > 0, inner, a_inner, b_inner,
                    )  # fmt: skip
                    is_wrong = is_any(excess > of_partial_sums * sums)
                if is_wrong:
                    _tell(reports, slot, _WRONG, 1 + (matrix * rows + tl.min(row)) * columns + left)
                    left, replacing = columns * 0, columns > 0
                elif is_any(flagged):
                    left += COLUMNS
                else:
                    left = columns
        if replacing:
            right = tl.sum(tl.abs(found - expected), 1) <= allowed
            if is_any(flagged & ~right & is_finite(allowed)):
                _tell(reports, slot, _UNREPAIRED, 1)
