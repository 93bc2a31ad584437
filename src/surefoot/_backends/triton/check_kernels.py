"""Freivalds' check in four kernels, which read a and c once and b twice.

`draw_vectors` makes V from the norms of b's columns, `project_operand` makes b V, `project_rows`
makes a (b V) and c V, and `compare_rows` compares those two. The mathematics is that of
`_matmul/freivalds.py`.

A program takes ROWS rows and one piece of their length. All that the kernels pass on is in `work`,
at offsets that are arguments. V and b V are stored transposed, and padded with zeros.
"""

import triton
import triton.language as tl

from surefoot._protocols import matmul

VECTORS = tl.constexpr(matmul.VECTORS)
_SCALE_LIMIT = tl.constexpr(2.0**100)
_HUGE = tl.constexpr(3.4028234663852886e38)


@triton.jit
def rows_of_program(blocks: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    block = tl.program_id(0)
    return (block // blocks).to(tl.int64), block % blocks * ROWS + tl.arange(0, ROWS)


@triton.jit
def tile(
    x: tl.tensor, row: tl.tensor, column: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor
) -> tl.tensor:
    return x + row.to(tl.int64)[:, None] * row_stride + column.to(tl.int64)[None, :] * column_stride


@triton.jit
def _lines(x: tl.tensor, piece: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Where this program's rows start in an array of (pieces, rows of all programs, WIDTH)."""
    return x + ((piece * tl.num_programs(0) + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)) * WIDTH


@triton.jit
def _total(first_piece: tl.tensor, pieces: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The sum of pieces that lie `size` apart. Another program may have just written them."""
    total = tl.load(first_piece, cache_modifier=".cg")
    for first in range(1, pieces, 8):
        for n in tl.static_range(8):
            place = first_piece + (first + n) * size
            total += tl.load(place, first + n < pieces, 0.0, cache_modifier=".cg")
    return total


@triton.jit
def _is_last_piece(arrivals: tl.tensor) -> tl.tensor:
    """Whether all other pieces of these rows have been stored. It leaves their count at zero."""
    last = tl.num_programs(1) == 1
    tl.debug_barrier()
    if tl.num_programs(1) > 1:
        last = tl.atomic_add(arrivals + tl.program_id(0), 1) == tl.num_programs(1) - 1
        if last:
            tl.store(arrivals + tl.program_id(0), 0)
    return last


@triton.jit
def typed(work: tl.tensor, BFLOAT16: tl.constexpr) -> tl.tensor:
    if BFLOAT16:
        work = work.to(tl.pointer_type(tl.bfloat16))
    return work


@triton.jit
def _random_bits(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """A hash, which takes a fraction of the time of Triton's own generator."""
    bits = (position.to(tl.uint32) * 0x2C1B3C6D) ^ seed.to(tl.uint32)
    bits = (bits ^ (bits >> 15)) * 0x297A2D39
    bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    return (bits ^ (bits >> 15)).to(tl.int32, bitcast=True)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) <= _HUGE


@triton.jit
def is_any(x: tl.tensor) -> tl.tensor:
    return tl.max(x.to(tl.int32)) > 0


@triton.jit
def _project(
    x: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    vectors: tl.tensor,
    padded: tl.tensor,
    start: tl.tensor,
    piece: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """One piece of some rows of x, times WIDTH vectors."""
    total = tl.zeros((row.shape[0], WIDTH), tl.float32)
    for first in range(start, tl.minimum(start + piece, length), STEP):
        k = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
        inside = (row < rows)[:, None] & (k < length)[None, :]
        w = tl.load(vectors + k[:, None] + tl.arange(0, WIDTH)[None, :] * padded)
        values = tl.load(tile(x, row, k, row_stride, stride), inside, 0.0).to(w.dtype)
        if PRECISION == "tf32x3":  # matrix units truncate, so the long sum is made outside them
            total = tl.fma(tl.dot(values, w, input_precision=PRECISION), 1.0, total)
        else:
            total = tl.dot(values, w, total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["seed", "bias_column", "blocks"])
def draw_vectors(
    b: tl.tensor,
    bias: tl.tensor,
    work: tl.tensor,
    arrivals: tl.tensor,
    seed: tl.tensor,
    inner: tl.tensor,
    columns: tl.tensor,
    b_matrix: tl.tensor,
    b_inner: tl.tensor,
    b_column: tl.tensor,
    bias_column: tl.tensor,
    blocks: tl.tensor,
    piece: tl.tensor,
    pieces_at: tl.tensor,
    vectors_at: tl.tensor,
    shifts_at: tl.tensor,
    BFLOAT16: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Random vectors over the norms of b's columns, and the projections of the bias and of ones.

    The bias counts as a row of b. There is none if `bias_column` is negative.
    """
    matrix, column = rows_of_program(blocks, ROWS)
    b += matrix * b_matrix
    start = tl.program_id(1) * piece
    squares, sizes = tl.zeros((ROWS, STEP), tl.float32), tl.zeros((ROWS, STEP), tl.float32)
    for first in tl.range(start, tl.minimum(start + piece, inner), STEP, num_stages=STAGES):
        k = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
        inside = (column < columns)[:, None] & (k < inner)[None, :]
        values = tl.load(tile(b, column, k, b_column, b_inner), inside, 0.0).to(tl.float32)
        squares += values * values
        sizes += tl.abs(values)
    mine = _lines(work + pieces_at, tl.program_id(1), ROWS, 2)
    tl.store(mine[:, None] + tl.arange(0, 2), tl.join(tl.sum(squares, 1), tl.sum(sizes, 1)))
    if _is_last_piece(arrivals):
        both = _lines(work + pieces_at, 0, ROWS, 2)[:, None] + tl.arange(0, 2)
        square, size = tl.split(_total(both, tl.num_programs(1), tl.num_programs(0) * ROWS * 2))
        has_bias = (column < columns) & (bias_column >= 0)
        shift = tl.load(bias + column.to(tl.int64) * bias_column, has_bias, 0.0).to(tl.float32)
        square, size = square + shift * shift, size + tl.abs(shift)
        in_range = (size > 2.0**-40) & (size < 2.0**60)  # for squares
        norm = tl.where(in_range, tl.sqrt(square), size / tl.sqrt(inner + 1.0))
        scale = 1 / tl.minimum(tl.maximum(norm, 1 / _SCALE_LIMIT), _SCALE_LIMIT)
        n = tl.arange(0, VECTORS)
        drawn = _random_bits(seed, column[:, None] * VECTORS + n[None, :]) * 2.0**-31
        drawn = tl.where((column < columns)[:, None], drawn * scale[:, None], 0.0)
        # With bfloat16's digits, every precision of projection reads the same vectors.
        drawn = (drawn.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
        vectors = typed(work + vectors_at, BFLOAT16) + matrix * VECTORS * blocks * ROWS
        tl.store(vectors + column[:, None] + n[None, :] * (blocks * ROWS), drawn)
        shifts = work + shifts_at + tl.program_id(0) * 2 * VECTORS + n
        tl.store(shifts, tl.sum(drawn * shift[:, None], 0))
        tl.store(shifts + VECTORS, tl.sum(tl.where(size[:, None] > 0, drawn, 0.0), 0))


@triton.jit(do_not_specialize=["seed", "blocks"])
def project_operand(
    b: tl.tensor,
    work: tl.tensor,
    arrivals: tl.tensor,
    seed: tl.tensor,
    inner: tl.tensor,
    columns: tl.tensor,
    b_matrix: tl.tensor,
    b_inner: tl.tensor,
    b_column: tl.tensor,
    blocks: tl.tensor,
    piece: tl.tensor,
    padded_columns: tl.tensor,
    pieces_at: tl.tensor,
    vectors_at: tl.tensor,
    images_at: tl.tensor,
    BFLOAT16: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """b V, and beside it the same with random signs."""
    matrix, k = rows_of_program(blocks, ROWS)
    vectors = typed(work + vectors_at, BFLOAT16) + matrix * VECTORS * padded_columns
    image = _project(
        b + matrix * b_matrix, k, inner, columns, b_inner, b_column, vectors, padded_columns,
        tl.program_id(1) * piece, piece, VECTORS, STEP, PRECISION,
    )  # fmt: skip
    n = tl.arange(0, VECTORS)[None, :]
    tl.store(_lines(work + pieces_at, tl.program_id(1), ROWS, VECTORS)[:, None] + n, image)
    if _is_last_piece(arrivals):
        first_piece = _lines(work + pieces_at, 0, ROWS, VECTORS)[:, None] + n
        image = _total(first_piece, tl.num_programs(1), tl.num_programs(0) * ROWS * VECTORS)
        if PRECISION == "tf32" and not BFLOAT16:  # rounded, as the matrix units would truncate
            bits = (image.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
            image = tl.where(is_finite(image), bits.to(tl.float32, bitcast=True), image)
        flips = (_random_bits(seed, -1 - k)[:, None] >> n) & 1
        images = typed(work + images_at, BFLOAT16) + matrix * 2 * VECTORS * blocks * ROWS
        images += k[:, None] + n * (blocks * ROWS)
        tl.store(images, image)
        tl.store(images + VECTORS * blocks * ROWS, tl.where(flips == 1, -image, image))


@triton.jit(do_not_specialize=["blocks", "c_pieces"])
def project_rows(
    a: tl.tensor,
    c: tl.tensor,
    work: tl.tensor,
    rows: tl.tensor,
    inner: tl.tensor,
    columns: tl.tensor,
    a_matrix: tl.tensor,
    a_row: tl.tensor,
    a_inner: tl.tensor,
    c_matrix: tl.tensor,
    c_row: tl.tensor,
    c_column: tl.tensor,
    blocks: tl.tensor,
    piece: tl.tensor,
    c_pieces: tl.tensor,
    padded_inner: tl.tensor,
    padded_columns: tl.tensor,
    vectors_at: tl.tensor,
    images_at: tl.tensor,
    found_at: tl.tensor,
    expected_at: tl.tensor,
    BFLOAT16: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The pieces of c V, and after them those of a times both of b's images."""
    matrix, row = rows_of_program(blocks, ROWS)
    p = tl.program_id(1)
    if p < c_pieces:
        vectors = typed(work + vectors_at, BFLOAT16) + matrix * VECTORS * padded_columns
        found = _project(
            c + matrix * c_matrix, row, rows, columns, c_row, c_column, vectors, padded_columns,
            p * piece, piece, VECTORS, STEP, PRECISION,
        )  # fmt: skip
        tl.store(_lines(work + found_at, p, ROWS, VECTORS)[:, None] + tl.arange(0, VECTORS), found)
    else:
        images = typed(work + images_at, BFLOAT16) + matrix * 2 * VECTORS * padded_inner
        both = _project(
            a + matrix * a_matrix, row, rows, inner, a_row, a_inner, images, padded_inner,
            (p - c_pieces) * piece, piece, 2 * VECTORS, STEP, PRECISION,
        )  # fmt: skip
        lines = _lines(work + expected_at, p - c_pieces, ROWS, 2 * VECTORS)
        tl.store(lines[:, None] + tl.arange(0, 2 * VECTORS), both)


@triton.jit
def flagged_rows(
    work: tl.tensor,
    matrix: tl.tensor,
    column_blocks: tl.tensor,
    a_pieces: tl.tensor,
    c_pieces: tl.tensor,
    shifts_at: tl.tensor,
    found_at: tl.tensor,
    expected_at: tl.tensor,
    tolerance: tl.tensor,
    least: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which rows are flagged, their expected projections, and the errors that they may have."""
    n, size = tl.arange(0, VECTORS)[None, :], tl.num_programs(0) * ROWS * VECTORS
    found = _total(_lines(work + found_at, 0, ROWS, VECTORS)[:, None] + n, c_pieces, size)
    both = _lines(work + expected_at, 0, ROWS, 2 * VECTORS)[:, None] + n
    expected = _total(both, a_pieces, 2 * size)
    scrambled = _total(both + VECTORS, a_pieces, 2 * size)
    shifts, ones = tl.zeros((64, VECTORS), tl.float32), tl.zeros((64, VECTORS), tl.float32)
    for first in range(0, column_blocks, 64):
        block = first + tl.arange(0, 64)[:, None]
        place = work + shifts_at + (matrix * column_blocks + block) * 2 * VECTORS + n
        shifts += tl.load(place, block < column_blocks, 0.0)
        ones += tl.load(place + VECTORS, block < column_blocks, 0.0)
    shift = tl.sum(shifts, 0)
    sizes = tl.maximum(tl.sum(tl.abs(expected), 1), tl.sum(tl.abs(scrambled), 1))
    allowed = tolerance * (sizes + tl.sum(tl.abs(shift) + least * tl.abs(tl.sum(ones, 0))))
    expected += shift[None, :]
    passed = (tl.sum(tl.abs(found - expected), 1) <= allowed) & is_finite(allowed)
    return ~passed, expected, allowed


@triton.jit(do_not_specialize=["stamp", "blocks", "column_blocks", "a_pieces", "c_pieces"])
def compare_rows(
    work: tl.tensor,
    stamps: tl.tensor,
    stamp: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    column_blocks: tl.tensor,
    a_pieces: tl.tensor,
    c_pieces: tl.tensor,
    shifts_at: tl.tensor,
    found_at: tl.tensor,
    expected_at: tl.tensor,
    tolerance: tl.tensor,
    least: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Each program stores `stamp` only if none of its rows is flagged."""
    matrix, row = rows_of_program(blocks, ROWS)
    flagged, _, _ = flagged_rows(
        work, matrix, column_blocks, a_pieces, c_pieces, shifts_at, found_at, expected_at,
        tolerance, least, ROWS,
    )  # fmt: skip
    tl.store(stamps + tl.program_id(0), tl.where(is_any(flagged & (row < rows)), -1, stamp))
