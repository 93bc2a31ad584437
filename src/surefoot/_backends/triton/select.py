"""The descent from runs to groups to rows, one query to a program.

At each level the cutoff rises to about the k-th best floor, and only entries whose ceiling reaches
it go down to the next. So the work follows the number of close calls, whatever the rows' order.
A *list* in scratch memory is three arrays, `room` apart: entries (as int32), ceilings and floors.
"""

import triton
import triton.language as tl

from surefoot._backends.triton.constants import (
    CHEBYSHEV,
    HUGE,
    INFINITY,
    MANHATTAN,
    NO_INT16,
    PLAY,
    SPREAD,
    TILE,
    TILE_STRIDE,
    TOP,
)
from surefoot._backends.triton.scan import gain_and_error, query_factors


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Between a float32's bits and an integer in the same order; its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _raise_cutoff(
    floors: tl.tensor, count: tl.tensor, k: tl.tensor, cutoff: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """A value that k of the floors, or only a few more, reach; `cutoff` if that is higher."""
    if (k > 0) & (count >= k):
        at = tl.arange(0, BLOCK)
        head = tl.load(floors + at, mask=at < count, other=-INFINITY)
        highest = head
        for first in range(BLOCK, count, BLOCK):
            more = tl.load(floors + first + at, mask=first + at < count, other=-INFINITY)
            highest = tl.maximum(highest, more)
        low = _flip(cutoff.to(tl.int32, bitcast=True)).to(tl.int64)
        high = _flip(tl.max(highest, 0).to(tl.int32, bitcast=True)).to(tl.int64) + 1
        # The answer is nearly always close to the top, so the first steps down are short ones.
        reach = tl.full((), 1 << 21, tl.int64)
        while high - low > 1:
            middle = tl.maximum((low + high) >> 1, high - reach)
            value = _flip(middle.to(tl.int32)).to(tl.float32, bitcast=True)
            reaching = (head >= value).to(tl.int32)
            for first in range(BLOCK, count, BLOCK):
                more = tl.load(floors + first + at, mask=first + at < count, other=-INFINITY)
                reaching += (more >= value).to(tl.int32)
            total = tl.sum(reaching, 0)
            low = tl.where(total >= k, middle, low)
            high = tl.where(total > k + k // 32, high, middle)
            reach = tl.minimum(4 * reach, 1 << 32)
        cutoff = _flip(low.to(tl.int32)).to(tl.float32, bitcast=True)
    return cutoff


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
    room: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    ceilings: tl.tensor,
    floors: tl.tensor,
    cutoff: tl.tensor,
) -> tl.tensor:
    """Returns the new count, which is above `room` if the list has overflowed."""
    kept = ceilings >= cutoff
    slots, count = _slots(kept, count)
    kept &= slots < room
    tl.store(_entries(items) + slots, entries, mask=kept)
    tl.store(items + room + slots, ceilings, mask=kept)
    tl.store(items + 2 * room + slots, floors, mask=kept)
    return count


@triton.jit
def _tighten(
    items: tl.tensor,
    room: tl.tensor,
    count: tl.tensor,
    request: tl.tuple,
    cutoff: tl.tensor,
    rename: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Raise the cutoff and drop entries below it, in place. Entries pass through `rename`."""
    k, capacity = request
    tl.debug_barrier()  # other threads wrote the list
    overflowed = count > room
    count = tl.where(overflowed, 0, count)
    cutoff = _raise_cutoff(items + 2 * room, count, k, cutoff, BLOCK)
    left = 0
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        entries = tl.load(_entries(items) + at, mask=at < count, other=0)
        ceilings = tl.load(items + room + at, mask=at < count, other=-INFINITY)
        kept = ceilings >= cutoff
        if rename is not None:
            entries = tl.load(rename + entries, mask=kept, other=0)
        slots, left = _slots(kept, left)
        tl.debug_barrier()  # every thread has read before any overwrites
        tl.store(_entries(items) + slots, entries, mask=kept)
        tl.store(items + room + slots, ceilings, mask=kept)
        tl.debug_barrier()
    crowded = overflowed | (left > capacity)
    return tl.where(crowded, 0, left), tl.where(crowded, INFINITY, cutoff)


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
    raws: tl.tensor,
    group_maxima: tl.tensor,
    run_bounds: tl.tensor,
    tile_count: tl.tensor,
    runs: tl.tensor,
    width: tl.tensor,
    shift: tl.tensor,
    doubt: tl.tensor,
    floors: tl.tensor,
    scratch: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    cutoffs: tl.tensor,
    padded: tl.tensor,
    k: tl.tensor,
    capacity: tl.tensor,
    room: tl.tensor,
    MEASURE: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Leaves stored rows and ceilings as the query's first list in `scratch` [query][2][3][room].

    Its place there goes to `starts`, and its length to `counts`. `run_bounds` is overwritten.
    """
    me = tl.program_id(0).to(tl.int64)
    query = query_factors(factors, me)
    request = (k, capacity)
    row_list = scratch + me * 6 * room
    group_list = row_list + 3 * room
    cutoff = tl.full((), -2 * HUGE, tl.float32)
    if floors is not None:
        cutoff = tl.maximum(tl.load(floors + me), cutoff)

    run_ceilings = run_bounds + me * 2 * runs
    cutoff = _raise_cutoff(run_ceilings + runs, runs, k, cutoff, BLOCK)
    run_list = _entries(run_ceilings + runs)  # the floors have served their purpose
    tl.debug_barrier()
    run_count = 0
    for first in range(0, runs, BLOCK):
        at = first + tl.arange(0, BLOCK)
        kept = tl.load(run_ceilings + at, mask=at < runs, other=-INFINITY) >= cutoff
        slots, run_count = _slots(kept, run_count)
        tl.store(run_list + slots, at, mask=kept)
    tl.debug_barrier()

    per_run = tl.cdiv(tile_count, runs)
    group_count = 0
    first = 0
    while (first < run_count * per_run) & (group_count <= room):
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
            ceilings = best.to(tl.float32) * gain + (error + tl.load(tile_factors + TOP))
            # The maximum was rounded up by less than one unit.
            drop = doubt * error + tl.load(tile_factors + SPREAD) + gain
        else:
            ceilings, drop = best, doubt * error + tl.load(tile_factors + PLAY)
        ceilings = tl.where(present, ceilings, -INFINITY)
        group_count = _append(
            group_list,
            room,
            group_count,
            tl.ravel(tile * 4 + lanes),
            tl.ravel(ceilings),
            tl.ravel(ceilings - drop),
            cutoff,
        )
        first += BLOCK // 2
    group_count, cutoff = _tighten(group_list, room, group_count, request, cutoff, None, BLOCK)

    row_count = 0
    for first_row in range(0, group_count * (TILE // 4), ROWS):
        place = first_row + tl.arange(0, ROWS)
        listed = place // (TILE // 4) < group_count
        group = tl.load(_entries(group_list) + place // (TILE // 4), mask=listed, other=0)
        member = place % (TILE // 4)
        position = group // 4 * TILE + member // 2 * 8 + group % 4 * 2 + member % 2
        if allowed is not None:
            listed &= tl.load(allowed + position) != 0
        row_factors = tiles + group // 4 * TILE_STRIDE
        row_gain, row_error = gain_and_error(query, row_factors)
        row_drop = doubt * row_error + tl.load(row_factors + PLAY)
        bias = tl.load(biases + position, mask=listed, other=-INFINITY)
        if raws is None:
            codes = row_codes + position.to(tl.int64) * width
            raw = _raw(query_codes + me * width, codes, width, MEASURE, ROWS, DEPTH)
        else:
            raw = tl.load(raws + me * tile_count * TILE + position).to(tl.float32)
            if raws.dtype.element_ty.is_int16():
                row_gain *= (1 << shift).to(tl.float32)
                row_drop += row_gain
        row_ceilings = raw * row_gain + (row_error + bias)
        row_count = _append(
            row_list, room, row_count, position, row_ceilings, row_ceilings - row_drop, cutoff
        )
    row_count, cutoff = _tighten(row_list, room, row_count, request, cutoff, order, BLOCK)

    tl.store(starts + me, me * 6 * room)
    tl.store(counts + me, row_count)
    tl.store(cutoffs + me, cutoff)
