"""Kernels for k-means' exact sums and its means, as `_protocols.assignment` defines them.

`digits` is [copy][plane][centre][dims + 1].
"""

import triton
import triton.language as tl

from surefoot._backends.triton.assign_kernels import EMPTY, LARGEST, MATRIX, MOVED, SMALLEST, append
from surefoot._backends.triton.constants import CHORD
from surefoot._backends.triton.formula import load_wide, tree_sum
from surefoot._protocols import assignment

BITS = tl.constexpr(assignment.DIGIT_BITS)
MASK = tl.constexpr((1 << assignment.DIGIT_BITS) - 1)
_DIGITS = [*MATRIX, "k", "planes", "copies", "lowest"]


@triton.jit
def _terms(source: tl.tuple, rows: tl.tensor, live: tl.tensor, columns: tl.tensor) -> tl.tensor:
    matrix, dims, stride, divisors, weights = source
    values = load_wide(matrix + rows * stride, live, columns, dims)
    if divisors is not None:
        values = values / tl.load(divisors + rows, mask=live, other=1)[:, None]
    values = tl.where(live[:, None] & (columns == dims)[None, :], 1.0, values)
    if weights is not None:
        values *= tl.load(weights + rows, mask=live, other=0)[:, None]
    return values


@triton.jit
def _highest_bit(whole: tl.tensor) -> tl.tensor:
    return (whole.to(tl.float64).to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1023


@triton.jit(do_not_specialize=MATRIX)
def find_bits(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    divisors: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The exponents of the lowest and the highest bit that is set in any term."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    source = (matrix, dims, stride, divisors, weights)
    low = tl.full((ROWS, COLUMNS), 1 << 20, tl.int32)
    high = -low
    for first in range(0, dims + 1, COLUMNS):
        values = _terms(source, rows, rows < count, first + tl.arange(0, COLUMNS))
        bits = values.to(tl.int64, bitcast=True)
        field = (bits >> 52 & 0x7FF).to(tl.int32)
        whole = bits & ((1 << 52) - 1) | (field != 0).to(tl.int64) << 52
        unit = tl.maximum(field, 1) - 1075
        low = tl.where(whole != 0, tl.minimum(low, unit + _highest_bit(whole & -whole)), low)
        high = tl.where(whole != 0, tl.maximum(high, unit + _highest_bit(whole)), high)
    tl.atomic_min(out, tl.min(low), sem="relaxed")
    tl.atomic_max(out + 1, tl.max(high), sem="relaxed")


@triton.jit(do_not_specialize=[*MATRIX, "length"])
def set_labels(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    pairs: tl.tensor,
    length: tl.tensor,
    labels: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = own < length
    rows = tl.load(pairs + 2 * own, mask=live, other=0)
    tl.store(labels + rows, tl.load(pairs + 2 * own + 1, mask=live), mask=live)


@triton.jit(do_not_specialize=MATRIX)
def list_changes(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    labels: tl.tensor,
    summed: tl.tensor,
    changed: tl.tensor,
    length: tl.tensor,
    former: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """`summed` is each row's label in the sums, plus one. `former` gets that label, by row."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    label = tl.load(labels + rows, mask=rows < count, other=-1)
    before = tl.load(summed + rows, mask=rows < count, other=0) - 1
    differs = label != before
    tl.store(append(changed, differs, length), rows.to(tl.int32), mask=differs)
    tl.store(former + rows, before, mask=differs)
    tl.store(summed + rows, label + 1, mask=differs)


@triton.jit(do_not_specialize=["spread"])
def sort_moves(
    labels: tl.tensor,
    changed: tl.tensor,
    length: tl.tensor,
    former: tl.tensor,
    spread: tl.tensor,
    sizes: tl.tensor,
    ranks: tl.tensor,
    ends: tl.tensor,
    moves: tl.tensor,
    bins: tl.tensor,
    MOVES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A counting sort, of each changed row into one cluster, and as ~row out of another.

    A cluster has `spread` bins, so that few programs count in one. The first launch has no `ends`,
    and counts. The second fills `moves` in blocks of MOVES, and `bins` with each block's bin.
    """
    places = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    listed = places < tl.load(length)
    rows = tl.load(changed + places, mask=listed, other=0)
    for out in tl.static_range(2):
        cluster = tl.load((former if out else labels) + rows, mask=listed, other=-1)
        live, own = cluster >= 0, cluster * spread + tl.program_id(0) % spread
        if ends is None:
            rank = tl.atomic_add(sizes + own, 1, mask=live, sem="relaxed")
            tl.store(ranks + 2 * places + out, rank, mask=live)
        else:
            rank = tl.load(ranks + 2 * places + out, mask=live, other=0)
            start = tl.load(ends + own - 1, mask=live & (own > 0), other=0)
            tl.store(moves + start * MOVES + rank, ~rows if out else rows, mask=live)
            tl.store(bins + start + rank // MOVES, own, mask=live & (rank % MOVES == 0))


@triton.jit(do_not_specialize=[*_DIGITS, "spread"])
def move_rows(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    divisors: tl.tensor,
    weights: tl.tensor,
    spread: tl.tensor,
    sizes: tl.tensor,
    ends: tl.tensor,
    moves: tl.tensor,
    bins: tl.tensor,
    digits: tl.tensor,
    k: tl.tensor,
    planes: tl.tensor,
    copies: tl.tensor,
    lowest: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A block of one cluster's moves is added up first, as atomic additions are slow."""
    source, plane_size = (matrix, dims, stride, divisors, weights), k.to(tl.int64) * (dims + 1)
    digits += tl.program_id(0) % copies * planes * plane_size
    parts = tl.cdiv(dims + 1, COLUMNS)
    for task in range(tl.program_id(0), tl.load(ends + k * spread - 1) * parts, tl.num_programs(0)):
        block = tl.cast(task, tl.int64) // parts
        own = tl.load(bins + block)
        ranks = (block - tl.load(ends + own - 1, mask=own > 0, other=0)) * ROWS + tl.arange(0, ROWS)
        live = ranks < tl.load(sizes + own)
        rows = tl.load(moves + block * ROWS + tl.arange(0, ROWS), mask=live, other=0).to(tl.int64)
        columns = tl.cast(task % parts, tl.int32) * COLUMNS + tl.arange(0, COLUMNS)
        values = _terms(source, tl.where(rows < 0, ~rows, rows), live, columns)
        values = tl.where((rows < 0)[:, None], -values, values)
        sums = digits + (own // spread).to(tl.int64) * (dims + 1) + columns
        for step in range(planes):
            plane = planes - 1 - step
            unit = tl.maximum(lowest + plane * BITS, -1074)
            # Adding this rounds a value to a multiple of the unit, which its last bits then count.
            shift = 1.5 * _power_of_two(unit + 52)
            shifted = values + shift
            values -= shifted - shift
            counts = shifted.to(tl.int64, bitcast=True) - shift.to(tl.int64, bitcast=True)
            total = tl.sum(counts, 0) << (unit - lowest - plane * BITS).to(tl.int64)
            tl.atomic_add(sums + plane * plane_size, total, mask=total != 0, sem="relaxed")


@triton.jit
def _digit(sums: tl.tuple, plane: tl.tensor) -> tl.tensor:
    """Over all copies, and zero above the last plane."""
    own, live, size, planes, copies = sums
    total = tl.zeros(own.shape, tl.int64)
    for copy in range(copies):
        total += tl.load(own + (copy * planes + plane) * size, live & (plane < planes), other=0)
    return total


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit(do_not_specialize=_DIGITS)
def round_sums(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    digits: tl.tensor,
    k: tl.tensor,
    planes: tl.tensor,
    copies: tl.tensor,
    lowest: tl.tensor,
    totals: tl.tensor,
    status: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """The three leading digits and a sticky bit make two exact floats, whose sum rounds once."""
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    size = k.to(tl.int64) * (dims + 1)
    sums, carry = (digits + own, own < size, size, planes, copies), tl.zeros((ROWS,), tl.int64)
    for plane in range(planes):
        carry = (carry + _digit(sums, plane)) >> BITS
    negative = carry < 0

    # Each is a value of its own, or Triton does not see that the loop passes one on to another.
    carry, last = tl.zeros((ROWS,), tl.int64), tl.zeros((ROWS,), tl.int64)
    before_last, below = tl.zeros((ROWS,), tl.int64), tl.zeros((ROWS,), tl.int64)
    high, low = tl.zeros((ROWS,), tl.int64), tl.zeros((ROWS,), tl.int64)
    top = tl.zeros((ROWS,), tl.int32)
    for plane in range(planes + 2):  # two more digits take the carries
        digit = _digit(sums, plane)
        carry += tl.where(negative, -digit, digit)
        digit = carry & MASK
        carry = carry >> BITS
        high = tl.where(digit != 0, digit << 15 | last >> 15, high)
        rest = ((last & 0x7FFF) << BITS | before_last) << 1 | (below != 0).to(tl.int64)
        low, top = tl.where(digit != 0, rest, low), tl.where(digit != 0, plane, top)
        below, before_last, last = below | before_last, last, digit
    unit = lowest + (top - 2) * BITS - 1
    total = (high << 16).to(tl.float64) * (MASK + 1) + low.to(tl.float64)
    total = total * _power_of_two(unit >> 1) * _power_of_two(unit - (unit >> 1))
    tl.store(totals + own, tl.where(negative, -total, total), mask=own < size)
    weight = (own < size) & (own % (dims + 1) == dims)
    tl.store(status + EMPTY + own // (dims + 1), (total == 0).to(tl.int32), mask=weight)


@triton.jit
def _means(clusters: tl.tuple, columns: tl.tensor) -> tl.tensor:
    starts, live, dims, weight, largest = clusters
    values = load_wide(starts, live, columns, dims) / weight[:, None]
    return tl.minimum(tl.maximum(values, -largest), largest)


@triton.jit(do_not_specialize=[*MATRIX, "k"])
def move_centres(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    totals: tl.tensor,
    before: tl.tensor,
    k: tl.tensor,
    numbers: tl.tensor,
    centres: tl.tensor,
    status: tl.tensor,
    MEASURE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, starts = own < k, totals + own * (dims + 1)
    weight = tl.load(starts + dims, mask=live, other=0)
    found = weight > 0
    clusters = (starts, live, dims, tl.where(found, weight, 1.0), tl.load(numbers + LARGEST))
    peaks = tl.zeros((ROWS, 8), tl.float64)
    squares = peaks
    for first in range(0, dims, 32):
        for i in tl.static_range(4):
            values = _means(clusters, first + 8 * i + tl.arange(0, 8))
            peaks, squares = tl.maximum(peaks, tl.abs(values)), squares + values * values
    sizable = tl.max(peaks, 1) >= tl.load(numbers + SMALLEST)
    if MEASURE == CHORD:
        found &= sizable
        divisor = tl.sqrt(tl.where(sizable, tree_sum(squares, ROWS), 1.0))
    moved = tl.zeros((ROWS, 32), tl.int32)
    for first in range(0, dims, 32):
        columns = first + tl.arange(0, 32)
        values = tl.where(sizable[:, None], _means(clusters, columns), 0.0)
        if MEASURE == CHORD:
            values = values / divisor[:, None]
        old = load_wide(before + own * dims, live, columns, dims)
        values = tl.where(found[:, None], values, old)
        moved |= (values != old).to(tl.int32)
        mask = live[:, None] & (columns < dims)[None, :]
        tl.store(centres + own[:, None] * dims + columns[None, :], values, mask=mask)
    if tl.max(moved) > 0:
        tl.store(status + MOVED, 1)
