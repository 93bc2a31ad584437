"""Kernels that give each row its nearest centre. `gpu_common/assigner.py` explains them.

Each takes the rows' matrix first. A *group* is, as in the scan, the 32 centres of a tile that one
thread of a matrix unit holds: member m of group g is centre 8 (m // 2) + 2 g + m % 2.
"""

import triton
import triton.language as tl

from surefoot._backends.gpu_common.assigner import Number, Status
from surefoot._backends.triton.constants import CHORD, HUGE, INFINITY, MARGIN, TILE, TINY
from surefoot._backends.triton.formula import divisors, load_wide, tree_sum
from surefoot._backends.triton.scan import position_of, query_factors
from surefoot._backends.triton.words import place_of

MOVED, FAULT, DOUBTFUL, UNCERTIFIED, RESIDUAL_RATIO, LENGTH_RATIO, EMPTY = (
    tl.constexpr(int(place)) for place in Status
)
ROUNDING, GAIN, RELATIVE, ABSOLUTE, SMALLEST, LARGEST = (tl.constexpr(int(n)) for n in Number)
# A bound's last seven bits are replaced by its centre's place in the tile.
_PLACE_ERROR = tl.constexpr(2.0**-15)
MATRIX = ["count", "dims", "stride"]


@triton.jit
def append(items: tl.tensor, chosen: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Where the chosen items go in a list that all programs add to."""
    ones = chosen.to(tl.int32)
    return items + tl.atomic_add(length, tl.sum(ones, 0), sem="relaxed") + tl.cumsum(ones, 0) - 1


@triton.jit(do_not_specialize=MATRIX)
def find_divisors(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """A zero row's is 0, which makes its keys NaN."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    divisor, zero = divisors(matrix + rows * stride, rows < count, dims, CHORD, ROWS)
    tl.store(out + rows, tl.where(zero, 0.0, divisor), mask=rows < count)


@triton.jit(do_not_specialize=[*MATRIX, "k"])
def widen_centres(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    centres: tl.tensor,
    k: tl.tensor,
    widened: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    divisor, _ = divisors(centres + own * dims, own < k, dims, CHORD, ROWS)
    for first in range(0, dims, 32):
        columns = first + tl.arange(0, 32)
        values = load_wide(centres + own * dims, own < k, columns, dims) / divisor[:, None]
        mask = (own < k)[:, None] & (columns < dims)[None, :]
        tl.store(widened + own[:, None] * dims + columns[None, :], values, mask=mask)


@triton.jit(do_not_specialize=[*MATRIX, "k"])
def size_centres(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    factors: tl.tensor,
    offsets: tl.tensor,
    k: tl.tensor,
    numbers: tl.tensor,
    columns: tl.tensor,
    status: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Writes `columns` [tile][size, bias][TILE]. A centre that is too far is always a candidate."""
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    step, length, residual = query_factors(factors, own)
    offset = tl.load(offsets + own, mask=own < k, other=0)
    bias = tl.where(offset == offset, offset * (MARGIN - 1) + TINY, HUGE)
    out = columns + own // TILE * (2 * TILE) + own % TILE
    tl.store(out, step)
    tl.store(out + TILE, tl.where(own < k, bias, -HUGE).to(tl.float32))
    each = tl.where(own < k, (1 + MARGIN) / step.to(tl.float64), 0.0)
    lost = tl.max((residual + tl.load(numbers + ROUNDING) * length) * each, 0).to(tl.float32)
    longest = tl.max(length * each, 0).to(tl.float32)
    tl.atomic_max(status + RESIDUAL_RATIO, lost.to(tl.int32, bitcast=True), sem="relaxed")
    tl.atomic_max(status + LENGTH_RATIO, longest.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def _row_factors(factors: tl.tensor, rows: tl.tensor, status: tl.tensor) -> tl.tuple:
    """Each row's step, its error for each unit of a centre's size, and its length."""
    step, length, residual = query_factors(factors, rows)
    error = length * tl.load(status + RESIDUAL_RATIO).to(tl.float32, bitcast=True)
    error += residual * tl.load(status + LENGTH_RATIO).to(tl.float32, bitcast=True)
    return step, error, length


@triton.jit
def _hold(starts: tl.tensor, HELD: tl.constexpr, DEPTH: tl.constexpr) -> tl.tuple:
    held = ()
    for chunk in tl.static_range(HELD):
        codes = tl.load(starts[:, None] + chunk * DEPTH + tl.arange(0, DEPTH)[None, :])
        held = held + (codes,)  # type: ignore[assignment]  # noqa: RUF005
    return held


@triton.jit
def _multiply(
    rows: tl.tensor,
    codes: tl.tensor,
    tile: tl.tensor,
    column: tl.tensor,
    raw: tl.tensor,
    WIDTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    if TMA:
        centres = codes.load([tile * TILE, column])
    else:
        within = tl.arange(0, TILE)[:, None] * WIDTH + tl.arange(0, rows.shape[1])[None, :]
        centres = tl.load(codes + tl.cast(tile, tl.int64) * (TILE * WIDTH) + column + within)
    return tl.dot(rows, centres.T, raw, out_dtype=raw.dtype)


@triton.jit
def _upper_bounds(
    rows: tl.tuple,
    held: tl.tuple,
    centre_codes: tl.tensor,
    columns: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Of a block of rows, whose codes are `held` unless they are too wide, against one tile."""
    starts, step, error = rows
    SUM: tl.constexpr = tl.int32 if starts.dtype.element_ty.is_int8() else tl.float32
    own = columns + tile * (2 * TILE) + tl.arange(0, TILE)[None, :]
    size, bias = tl.load(own), tl.load(own + TILE)  # early, so that the product hides the wait
    raw = tl.zeros((starts.shape[0], TILE), SUM)
    if HELD:
        for chunk in tl.static_range(HELD):
            raw = _multiply(held[chunk], centre_codes, tile, chunk * DEPTH, raw, WIDTH, TMA)
    else:
        for column in range(0, WIDTH, DEPTH):
            codes = tl.load(starts[:, None] + column + tl.arange(0, DEPTH)[None, :])
            raw = _multiply(codes, centre_codes, tile, column, raw, WIDTH, TMA)
    return (raw.to(tl.float32) * step[:, None] + error[:, None]) * size + bias


@triton.jit
def _top_two(a: tl.tensor, after_a: tl.tensor, b: tl.tensor, after_b: tl.tensor) -> tl.tuple:
    return tl.maximum(a, b), tl.maximum(tl.minimum(a, b), tl.maximum(after_a, after_b))


@triton.jit
def _top_two_of(best: tl.tensor, second: tl.tensor, INTERPRETED: tl.constexpr) -> tl.tuple:
    """Along axis 1, where no two of `best` are equal."""
    if INTERPRETED:  # which would call `_top_two` for every value
        top = tl.max(best, 1)
        result = top, tl.max(tl.where(best == top[:, None, :], second, best), 1)
    else:
        result = tl.reduce((best, second), 1, _top_two)
    return result


@triton.jit(do_not_specialize=[*MATRIX, "tiles"])
def scan_best(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    row_codes: tl.tensor,
    factors: tl.tensor,
    centre_codes: tl.tensor,
    columns: tl.tensor,
    tiles: tl.tensor,
    status: tl.tensor,
    labels: tl.tensor,
    bounds: tl.tensor,
    doubtful: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """Writes `bounds` [row][best, runner-up]."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts = row_codes + rows * WIDTH
    step, error, length = _row_factors(factors, rows, status)
    held = _hold(starts, HELD, DEPTH)
    best = tl.full((ROWS, 4), -INFINITY, tl.float32)
    second, best_tile = best, tl.zeros((ROWS, 4), tl.int32)
    for tile in range(tiles):
        upper = _upper_bounds(
            (starts, step, error), held, centre_codes, columns, tile, WIDTH, HELD, DEPTH, TMA
        )
        marked = upper.to(tl.int32, bitcast=True) & -TILE | (tl.arange(0, TILE) & ~6)[None, :]
        even, odd = tl.split(
            tl.reshape(marked.to(tl.float32, bitcast=True), (ROWS, TILE // 8, 4, 2))
        )
        top, after = _top_two_of(tl.maximum(even, odd), tl.minimum(even, odd), INTERPRETED)
        best_tile = tl.where(top > best, tile, best_tile)
        best, second = _top_two(best, second, top, after)

    place = best.to(tl.int32, bitcast=True) & (TILE - 1) | 2 * tl.arange(0, 4)[None, :]
    centres, top = best_tile * TILE + place, tl.max(best, 1)
    label = tl.min(tl.where(best == top[:, None], centres, 2**31 - 1), 1)
    after = tl.max(tl.where(centres == label[:, None], second, best), 1)
    after += tl.abs(after) * _PLACE_ERROR + TINY
    size = tl.load(columns + label // TILE * (2 * TILE) + label % TILE)
    longest = size * tl.load(status + LENGTH_RATIO).to(tl.float32, bitcast=True)
    # The bias's margin, and far more than the formula's own rounding and underflow.
    slack = 4 * MARGIN * (longest * longest + length * length) + (WIDTH + 16) * TINY
    lower = top - tl.abs(top) * _PLACE_ERROR - (2 + 4 * MARGIN) * size * error - slack
    unsure = (rows < count) & ~((lower > after) & (top < HUGE / 2))
    tl.store(labels + rows, label)
    tl.store(bounds + 2 * rows, top + tl.abs(top) * _PLACE_ERROR + TINY)
    tl.store(bounds + 2 * rows + 1, after)
    tl.store(append(doubtful, unsure, status + DOUBTFUL), rows.to(tl.int32), mask=unsure)


@triton.jit
def _keys(
    rows: tl.tuple, at: tl.tensor, widened: tl.tensor, centres: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """The formula, between each of these rows and the centre beside it."""
    matrix, dims, stride, row_divisors = rows
    starts, others = matrix + at.to(tl.int64) * stride, widened + centres.to(tl.int64) * dims
    if row_divisors is not None:
        divisor = tl.load(row_divisors + at, mask=live, other=1)[:, None]
    partial = tl.zeros((live.shape[0], 8), tl.float64)
    for first in range(0, dims, 64):
        for i in tl.static_range(8):  # unrolled, to keep several loads in flight
            columns = first + 8 * i + tl.arange(0, 8)
            values = load_wide(starts, live, columns, dims)
            if row_divisors is not None:
                values = values / divisor
            gaps = values - load_wide(others, live, columns, dims)
            partial += gaps * gaps
    return tree_sum(partial, live.shape[0])


@triton.jit(do_not_specialize=MATRIX)
def find_keys(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    row_divisors: tl.tensor,
    widened: tl.tensor,
    labels: tl.tensor,
    keys: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    source = (matrix, dims, stride, row_divisors)
    tl.store(keys + rows, _keys(source, rows, widened, tl.load(labels + rows), rows < count))


@triton.jit(do_not_specialize=MATRIX)
def certify(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    row_divisors: tl.tensor,
    widened: tl.tensor,
    labels: tl.tensor,
    keys: tl.tensor,
    status: tl.tensor,
    offsets: tl.tensor,
    numbers: tl.tensor,
    bounds: tl.tensor,
    doubtful: tl.tensor,
    uncertified: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """For a row that it lists, it leaves the key, and a threshold in place of the best bound."""
    listed = tl.load(status + DOUBTFUL)
    if tl.program_id(0) * ROWS < listed:
        places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        live = places < listed
        rows = tl.load(doubtful + places, mask=live, other=0).to(tl.int64)
        source = (matrix, dims, stride, row_divisors)
        key = _keys(source, rows, widened, tl.load(labels + rows), live)
        offset, scaled = tl.load(offsets + rows), tl.load(numbers + GAIN) * key
        tolerance = tl.load(numbers + RELATIVE) * (offset + scaled) + tl.load(numbers + ABSOLUTE)
        least = offset - scaled - tolerance
        if tl.max((live & ~(least <= tl.load(bounds + 2 * rows))).to(tl.int32), 0) > 0:
            tl.store(status + FAULT, 1)
        unsure = live & ~(tl.load(bounds + 2 * rows + 1) < least)
        threshold = tl.maximum(least - tl.abs(least) * MARGIN - TINY, -HUGE / 2).to(tl.float32)
        tl.debug_barrier()  # every thread has read the bounds
        tl.store(bounds + 2 * rows, threshold, mask=unsure)
        tl.store(keys + rows, key, mask=unsure)
        tl.store(append(uncertified, unsure, status + UNCERTIFIED), rows.to(tl.int32), mask=unsure)


@triton.jit(do_not_specialize=[*MATRIX, "tiles", "first"])
def list_candidates(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    row_codes: tl.tensor,
    factors: tl.tensor,
    centre_codes: tl.tensor,
    columns: tl.tensor,
    tiles: tl.tensor,
    status: tl.tensor,
    bounds: tl.tensor,
    uncertified: tl.tensor,
    first: tl.tensor,
    candidates: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """For the listed rows from `first` on, writes `candidates` [row][tile][group]."""
    listed = tl.load(status + UNCERTIFIED) - first
    if tl.program_id(0) * ROWS < listed:
        places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        rows = tl.load(uncertified + first + places, mask=places < listed, other=0).to(tl.int64)
        starts = row_codes + rows * WIDTH
        step, error, _ = _row_factors(factors, rows, status)
        threshold, held = tl.load(bounds + 2 * rows)[:, None], _hold(starts, HELD, DEPTH)
        out = candidates + (places.to(tl.int64) * tiles)[:, None] * 4 + tl.arange(0, 4)[None, :]
        bits = 1 << (tl.arange(0, TILE) // 8 * 2 + tl.arange(0, TILE) % 2)
        for tile in range(tiles):
            upper = _upper_bounds(
                (starts, step, error), held, centre_codes, columns, tile, WIDTH, HELD, DEPTH, TMA
            )
            reaching = tl.where(upper >= threshold, bits[None, :], 0)
            words = tl.sum(tl.sum(tl.reshape(reaching, (ROWS, TILE // 8, 4, 2)), 3), 1)
            tl.store(out + 4 * tile, words)


@triton.jit(do_not_specialize=[*MATRIX, "k", "first", "items"])
def compare_candidates(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    row_divisors: tl.tensor,
    widened: tl.tensor,
    labels: tl.tensor,
    keys: tl.tensor,
    status: tl.tensor,
    k: tl.tensor,
    uncertified: tl.tensor,
    first: tl.tensor,
    candidates: tl.tensor,
    items: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    """A program takes a row at a time, and one candidate from each of the four groups at once."""
    listed, tiles = tl.minimum(tl.load(status + UNCERTIFIED) - first, items), tl.cdiv(k, TILE)
    source, groups = (matrix, dims, stride, row_divisors), tl.arange(0, 4)
    for place in range(tl.program_id(0), listed, tl.num_programs(0)):
        row = tl.load(uncertified + first + place)
        known = tl.load(labels + row)
        best, label = tl.load(keys + row) + tl.zeros((4,), tl.float64), known + 0 * groups
        known_bit = 1 << (known % TILE // 8 * 2 + known % 2)
        for start in range(0, tiles, TILES):
            own = start + tl.arange(0, TILES)[:, None]
            at = (own + tiles.to(tl.int64) * place) * 4 + groups[None, :]
            words = tl.load(candidates + at, mask=own < tiles, other=0)
            words &= ~tl.where((own == known // TILE) & (groups == known % 8 // 2), known_bit, 0)
            tile = tl.min(tl.where(words != 0, own, tiles), 0)
            while tl.min(tile, 0) < tiles:
                word = tl.sum(tl.where(own == tile[None, :], words, 0), 0)
                bit = word & -word
                centre = position_of(tile, groups, place_of(bit))
                live = (word != 0) & (centre < k)
                key = _keys(source, row + 0 * groups, widened, centre, live)
                nearer = live & ((key < best) | ((key == best) & (centre < label)))
                best, label = tl.where(nearer, key, best), tl.where(nearer, centre, label)
                words ^= tl.where(own == tile[None, :], bit[None, :], 0)
                tile = tl.min(tl.where(words != 0, own, tiles), 0)
        tl.store(labels + row, tl.min(tl.where(best == tl.min(best, 0), label, k - 1), 0))
