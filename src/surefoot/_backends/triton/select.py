"""Hierarchical top-k selection, from runs to groups to rows, with one program for each query.

At each level the threshold rises to about the k-th best lower bound, and only entries whose upper
bound reaches it go on. So the work follows the number of near ties, whatever the rows' order.
A *list* is three scratch arrays, `list_size` apart: int32 entries, upper bounds and lower bounds.
"""

import triton
import triton.language as tl

from surefoot._backends.triton.constants import (
    CHEBYSHEV,
    GROUP_SLACK,
    HUGE,
    INFINITY,
    MANHATTAN,
    MAX_BIAS,
    NO_INT16,
    SLACK,
    TILE,
    TILE_STRIDE,
)
from surefoot._backends.triton.scan import gain_and_error, passes, query_factors


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Between a float32's bits and an integer in the same order; its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def raise_threshold(
    head: tl.tensor, lowers: tl.tensor, count: tl.tensor, k: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """A value that k lower bounds, or only a few more, reach; `threshold` if that is higher.

    `head` holds the first of `count` lower bounds. Any others are in memory, at `lowers`.
    """
    BLOCK: tl.constexpr = head.shape[0]
    at, highest = tl.arange(0, BLOCK), head
    if lowers is not None:
        for first in range(BLOCK, count, BLOCK):
            more = tl.load(lowers + first + at, mask=first + at < count, other=-INFINITY)
            highest = tl.maximum(highest, more)
    low = _flip(threshold.to(tl.int32, bitcast=True)).to(tl.int64)
    high = _flip(tl.max(highest, 0).to(tl.int32, bitcast=True)).to(tl.int64) + 1
    # The answer is nearly always close to the top, so the first steps down are short ones.
    stride = tl.full((), 1 << 21, tl.int64)
    while high - low > 1:
        middle = tl.maximum((low + high) >> 1, high - stride)
        value = _flip(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        reaching = (head >= value).to(tl.int32)
        if lowers is not None:
            for first in range(BLOCK, count, BLOCK):
                more = tl.load(lowers + first + at, mask=first + at < count, other=-INFINITY)
                reaching += (more >= value).to(tl.int32)
        total = tl.sum(reaching, 0)
        low = tl.where(total >= k, middle, low)
        high = tl.where(total > k + k // 32, high, middle)
        stride = tl.minimum(4 * stride, 1 << 32)
    return _flip(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _raise_threshold(
    lowers: tl.tensor, count: tl.tensor, k: tl.tensor, threshold: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    if (k > 0) & (count >= k):
        at = tl.arange(0, BLOCK)
        head = tl.load(lowers + at, mask=at < count, other=-INFINITY)
        threshold = raise_threshold(head, lowers, count, k, threshold)
    return threshold


@triton.jit
def _slots(kept: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where kept entries go in a list that holds `count`, and its new count."""
    ones = kept.to(tl.int32)
    return count + tl.cumsum(ones, 0) - 1, count + tl.sum(ones, 0)


@triton.jit
def _entries(items: tl.tensor) -> tl.tensor:
    return items.to(tl.pointer_type(tl.int32))


@triton.jit
def _append(
    items: tl.tensor,
    list_size: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    uppers: tl.tensor,
    lowers: tl.tensor,
    threshold: tl.tensor,
) -> tl.tensor:
    """Returns the new count, which is above `list_size` if the list has overflowed."""
    kept = uppers >= threshold
    slots, count = _slots(kept, count)
    kept &= slots < list_size
    tl.store(_entries(items) + slots, entries, mask=kept)
    tl.store(items + list_size + slots, uppers, mask=kept)
    tl.store(items + 2 * list_size + slots, lowers, mask=kept)
    return count


@triton.jit
def _tighten(
    items: tl.tensor,
    list_size: tl.tensor,
    count: tl.tensor,
    request: tl.tuple,
    threshold: tl.tensor,
    row_map: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Raise the threshold and drop entries below it, in place. Entries pass through `row_map`."""
    k, capacity = request
    tl.debug_barrier()  # other threads wrote the list
    truncated = count > list_size
    count = tl.where(truncated, 0, count)
    threshold = _raise_threshold(items + 2 * list_size, count, k, threshold, BLOCK)
    left = 0
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        entries = tl.load(_entries(items) + at, mask=at < count, other=0)
        uppers = tl.load(items + list_size + at, mask=at < count, other=-INFINITY)
        kept = uppers >= threshold
        if row_map is not None:
            entries = tl.load(row_map + entries, mask=kept, other=0)
        slots, left = _slots(kept, left)
        tl.debug_barrier()  # every thread has read before any overwrites
        tl.store(_entries(items) + slots, entries, mask=kept)
        tl.store(items + list_size + slots, uppers, mask=kept)
        tl.debug_barrier()
    overflowed = truncated | (left > capacity)
    return tl.where(overflowed, 0, left), tl.where(overflowed, INFINITY, threshold)


@triton.jit
def _raw(
    query: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    MEASURE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """What the scan computed, for one query and the rows at these addresses."""
    SUM: tl.constexpr = tl.int32 if query.dtype.element_ty.is_int8() else tl.float32
    raw = tl.zeros((ROWS,), SUM)
    for first in range(0, width, DEPTH):
        columns = first + tl.arange(0, DEPTH)[None, :]
        q, x = tl.load(query + columns).to(SUM), tl.load(rows[:, None] + columns).to(SUM)
        if MEASURE == MANHATTAN:
            raw -= tl.sum(tl.abs(q - x), 1)
        elif MEASURE == CHEBYSHEV:
            raw = tl.minimum(raw, -tl.max(tl.abs(q - x), 1))
        else:
            raw += tl.sum(q * x, 1)
    return raw.to(tl.float32)


@triton.jit(do_not_specialize=["padded", "tile_count", "runs", "shift", "k", "capacity"])
def select(
    query_codes: tl.tensor,
    factors: tl.tensor,
    row_codes: tl.tensor,
    tiles: tl.tensor,
    biases: tl.tensor,
    order: tl.tensor,
    allowed: tl.tensor,
    labels: tl.tensor,
    named: tl.tensor,
    raws: tl.tensor,
    group_maxima: tl.tensor,
    run_bounds: tl.tensor,
    tile_count: tl.tensor,
    runs: tl.tensor,
    width: tl.tensor,
    shift: tl.tensor,
    error_weight: tl.tensor,
    lower_bounds: tl.tensor,
    scratch: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    thresholds: tl.tensor,
    padded: tl.tensor,
    k: tl.tensor,
    capacity: tl.tensor,
    list_size: tl.tensor,
    MEASURE: tl.constexpr,
    INSIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Leaves rows and upper bounds as the query's first list in `scratch` [query][2][3][list_size].

    Its offset goes to `starts`, and its length to `counts`. `run_bounds` is overwritten.
    """
    me = tl.program_id(0).to(tl.int64)
    query = query_factors(factors, me)
    request = (k, capacity)
    row_list = scratch + me * 6 * list_size
    group_list = row_list + 3 * list_size
    threshold = tl.full((), -2 * HUGE, tl.float32)
    if lower_bounds is not None:
        threshold = tl.maximum(tl.load(lower_bounds + me), threshold)

    run_uppers = run_bounds + me * 2 * runs
    threshold = _raise_threshold(run_uppers + runs, runs, k, threshold, BLOCK)
    run_list = _entries(run_uppers + runs)  # reuses the lower bounds' memory
    tl.debug_barrier()
    run_count = 0
    for first in range(0, runs, BLOCK):
        at = first + tl.arange(0, BLOCK)
        kept = tl.load(run_uppers + at, mask=at < runs, other=-INFINITY) >= threshold
        slots, run_count = _slots(kept, run_count)
        tl.store(run_list + slots, at, mask=kept)
    tl.debug_barrier()

    per_run = tl.cdiv(tile_count, runs)
    group_count = 0
    first = 0
    while (first < run_count * per_run) & (group_count <= list_size):
        at = first + tl.arange(0, BLOCK // 2)
        live = at < run_count * per_run
        tile = tl.load(run_list + at // per_run, mask=live, other=0) + at % per_run * runs
        live &= tile < tile_count
        tile = tl.where(live, tile, 0)[:, None]
        lanes = tl.arange(0, 4)[None, :]
        best = tl.load(group_maxima + (tile.to(tl.int64) * padded + me) * 4 + lanes)
        tile_factors = tiles + tile * TILE_STRIDE
        gain, error = gain_and_error(query, tile_factors)
        present = live[:, None] & (lanes >= 0)
        if best.dtype.is_int16():
            present &= best != NO_INT16
            gain *= (1 << shift).to(tl.float32)
            uppers = best.to(tl.float32) * gain + (error + tl.load(tile_factors + MAX_BIAS))
            # The maximum was rounded up by less than one unit.
            gap = error_weight * error + tl.load(tile_factors + GROUP_SLACK) + gain
        else:
            uppers, gap = best, error_weight * error + tl.load(tile_factors + SLACK)
        uppers = tl.where(present, uppers, -INFINITY)
        group_count = _append(
            group_list,
            list_size,
            group_count,
            tl.ravel(tile * 4 + lanes),
            tl.ravel(uppers),
            tl.ravel(uppers - gap),
            threshold,
        )
        first += BLOCK // 2
    group_count, threshold = _tighten(
        group_list, list_size, group_count, request, threshold, None, BLOCK
    )

    row_count = 0
    for first_row in range(0, group_count * (TILE // 4), ROWS):
        place = first_row + tl.arange(0, ROWS)
        listed = place // (TILE // 4) < group_count
        group = tl.load(_entries(group_list) + place // (TILE // 4), mask=listed, other=0)
        member = place % (TILE // 4)
        position = group // 4 * TILE + member // 2 * 8 + group % 4 * 2 + member % 2
        if allowed is not None:
            listed &= tl.load(allowed + position) != 0
        if labels is not None:
            listed &= passes(tl.load(labels + position), tl.load(named + me), INSIDE)
        row_factors = tiles + group // 4 * TILE_STRIDE
        row_gain, row_error = gain_and_error(query, row_factors)
        row_gap = error_weight * row_error + tl.load(row_factors + SLACK)
        bias = tl.load(biases + position, mask=listed, other=-INFINITY)
        if raws is None:
            codes = row_codes + position.to(tl.int64) * width
            raw = _raw(query_codes + me * width, codes, width, MEASURE, ROWS, DEPTH)
        else:
            raw = tl.load(raws + me * tile_count * TILE + position).to(tl.float32)
            if raws.dtype.element_ty.is_int16():
                row_gain *= (1 << shift).to(tl.float32)
                row_gap += row_gain
        row_uppers = raw * row_gain + (row_error + bias)
        row_count = _append(
            row_list, list_size, row_count, position, row_uppers, row_uppers - row_gap, threshold
        )
    row_count, threshold = _tighten(
        row_list, list_size, row_count, request, threshold, order, BLOCK
    )

    if labels is not None:  # no row scores this low, so every one that passes is listed
        threshold = tl.where(threshold < -HUGE / 2, -INFINITY, threshold)
    tl.store(starts + me, me * 6 * list_size)
    tl.store(counts + me, row_count)
    tl.store(thresholds + me, threshold)
