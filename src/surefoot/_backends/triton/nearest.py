"""The kernel that finds the best k in ranges of rows, for blocks of queries that share a range.

It passes over the range twice in float32, COLUMNS rows at a time. The first pass keeps each
column's least key: the k-th least of those is an upper bound on the k-th key. The second lists the
rows that may be within the bound. The formula then ranks these few. Where so many nearly tie that
a list fills, it is cut to its best k on the way.
"""

import triton
import triton.language as tl

from surefoot._backends.triton.approximate import (
    LONGEST,
    approximate_keys,
    describe_queries,
    error_bound,
    scales_of,
)
from surefoot._backends.triton.constants import INFINITY
from surefoot._backends.triton.formula import paired_keys
from surefoot._backends.triton.words import place_of

UNSETTLED = tl.constexpr(-2)
"""In place of a query's first id: float32 cannot hold the squares, or a check has failed."""
_LARGEST = tl.constexpr(3e38)
_RANKED = tl.constexpr(32)
_PADDING = tl.constexpr(0x7FF0000000000000)


@triton.jit
def _place(tile: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Shuffled within each tile, or the neighbours on a grid would share a few columns."""
    return tile * COLUMNS + (column ^ ((tile & 4095) * 40503 >> 8) & (COLUMNS - 1))


@triton.jit
def _row_at(span: tl.tuple, listed: tl.tensor, place: tl.tensor) -> tl.tensor:
    _, _, start, _ = span
    row = start + place
    if listed is not None:
        row = tl.load(listed + row).to(tl.int64)
    return row


@triton.jit
def _tile(
    span: tl.tuple, listed: tl.tensor, tile: tl.tensor, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of its rows, and which are in the range. The others repeat the last."""
    matrix, stride, _, count = span
    place = _place(tile, tl.arange(0, COLUMNS), COLUMNS)
    return matrix + _row_at(span, listed, tl.minimum(place, count - 1)) * stride, place < count


@triton.jit
def _kth_least(values: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Of each row, rounded up to 12 bits after the point, by bisection on the bits."""
    bits = values.to(tl.int32, bitcast=True)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    low = tl.where(tl.sum((ordered < 0).to(tl.int32), 1) < k, 0, -(2**31))
    for bit in range(20):
        trial = low + (2**30 >> bit)
        low = tl.where(tl.sum((ordered < trial[:, None]).to(tl.int32), 1) < k, trial, low)
    high = tl.minimum(low + (2**11 - 1), 0x7F000000)
    return (high ^ ((high >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _append(
    lists: tl.tensor,
    lengths: tl.tensor,
    hits: tl.tensor,
    first_tile: tl.tensor,
    own: tl.tensor,
    CAPACITY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Lists the places but `own` whose bits are set in `hits`: one bit for each of 32 tiles.

    Returns the new lengths, and the hits that there was no room for.
    """
    COLUMNS: tl.constexpr = hits.shape[1]
    while (tl.max((hits != 0).to(tl.int32)) > 0) & (tl.max(lengths) <= CAPACITY - COLUMNS):
        lowest = hits & -hits
        place = _place(first_tile + place_of(lowest), tl.arange(0, COLUMNS)[None, :], COLUMNS)
        taken = ((hits != 0) & (place != own[:, None])).to(tl.int32)
        slot = lengths[:, None] + tl.cumsum(taken, 1) - 1
        tl.store(lists[:, None] + slot, place, mask=taken != 0)
        lengths += tl.sum(taken, 1)
        hits ^= lowest
    return lengths, hits


@triton.jit
def _repeated(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    spread = tl.broadcast_to(values[:, None], (values.shape[0], TIMES))
    return tl.reshape(spread, (values.shape[0] * TIMES,))


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """An integer in the order of the key with these bits. It is its own inverse."""
    return bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)


@triton.jit
def _apply_formula(
    pairs: tl.tuple,
    slots: tl.tuple,
    dims: tl.tensor,
    span: tl.tuple,
    listed: tl.tensor,
    ids: tl.tensor,
    MEASURE: tl.constexpr,
    FEW: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> tl.tensor:
    """Turns the places that follow each list's `ranked` entries into ids and keys.

    `pairs` has the addresses of the lists and of their queries, each several times over.
    Returns whether any new entry may be among the best k.
    """
    own, queries = pairs
    ranked, lengths, k = slots
    PAIRS: tl.constexpr = own.shape[0]
    EACH: tl.constexpr = PAIRS // lengths.shape[0]
    matrix, stride, _, _ = span
    first, end = _repeated(ranked, EACH), _repeated(lengths, EACH)
    last_id = tl.load(own + k - 1, mask=first == k, other=0)
    last_key = tl.load(own + CAPACITY + k - 1, mask=first == k, other=_PADDING)
    better = tl.zeros((PAIRS,), tl.int1)
    for done in range(0, tl.max(lengths - ranked), EACH):
        slot = first + done + tl.arange(0, PAIRS) % EACH
        live = slot < end
        name = tl.load(own + slot, mask=live, other=0)
        row = _row_at(span, listed, name)
        starts = matrix + row * stride
        key = paired_keys(queries, live, starts, live, dims, MEASURE, PAIRS, 1 if FEW else 4)
        ordered = _ordered(key.to(tl.int64, bitcast=True))
        tl.store(own + CAPACITY + slot, ordered, mask=live)
        if ids is not None:
            name = tl.load(ids + row)
            tl.debug_barrier()  # several threads read each place
            tl.store(own + slot, name, mask=live)
        better |= live & (ordered < last_key + (name < last_id).to(tl.int64))
    return tl.max(better.to(tl.int32)) > 0


@triton.jit
def _read_back(lists: tl.tensor, out: tl.tuple, CAPACITY: tl.constexpr) -> None:
    """Puts the ranked answers so far at the head of the lists."""
    out_keys, out_ids, _, k = out
    for first in range(0, k, _RANKED):
        slot = first + tl.arange(0, _RANKED)[None, :]
        key = tl.load(out_keys[:, None] + slot, mask=slot < k).to(tl.int64, bitcast=True)
        tl.store(lists[:, None] + CAPACITY + slot, _ordered(key), mask=slot < k)
        name = tl.load(out_ids[:, None] + slot, mask=slot < k)
        tl.store(lists[:, None] + slot, name, mask=slot < k)


@triton.jit
def _write_ranked(
    lists: tl.tensor,
    lengths: tl.tensor,
    out: tl.tuple,
    bound: tl.tensor,
    roots: tl.tensor,
    CAPACITY: tl.constexpr,
) -> tl.tensor:
    """Sorts by counting. Returns how many keys of each list are within its `bound`."""
    out_keys, out_ids, live, k = out
    longest, within = tl.max(lengths), tl.zeros(lengths.shape, tl.int32)
    for first in range(0, tl.maximum(longest, k), _RANKED):
        slot = first + tl.arange(0, _RANKED)[None, :]
        present = slot < lengths[:, None]
        own = tl.load(lists[:, None] + slot, mask=present, other=-1)
        key = tl.load(lists[:, None] + CAPACITY + slot, mask=present, other=_PADDING)
        rank = tl.zeros(key.shape, tl.int32)
        for first_other in range(0, longest, 4):
            for i in tl.static_range(4):
                there, other = first_other + i < lengths[:, None], lists[:, None] + first_other + i
                other_id = tl.load(other, mask=there, other=0)
                other_key = tl.load(other + CAPACITY, mask=there, other=_PADDING)
                rank += (other_key < key + (other_id < own).to(tl.int64)).to(tl.int32)
        rank = tl.where(present, rank, slot)
        exact, kept = _ordered(key).to(tl.float64, bitcast=True), live[:, None] & (rank < k)
        tl.store(out_keys[:, None] + rank, tl.sqrt(exact) if roots else exact, mask=kept)
        tl.store(out_ids[:, None] + rank, own, mask=kept)
        within += tl.sum((present & (exact.to(tl.float32) <= bound[:, None])).to(tl.int32), 1)
    return within


@triton.jit(
    do_not_specialize=["block_count", "k", "skips_own"],
    do_not_specialize_on_alignment=["listed"],
)
def nearest_in_blocks(
    queries: tl.tensor,
    matrix: tl.tensor,
    listed: tl.tensor,
    ids: tl.tensor,
    blocks: tl.tensor,
    scratch: tl.tensor,
    out_keys: tl.tensor,
    out_ids: tl.tensor,
    unsettled: tl.tensor,
    block_count: tl.tensor,
    dims: tl.tensor,
    query_stride: tl.tensor,
    stride: tl.tensor,
    k: tl.tensor,
    skips_own: tl.tensor,
    MEASURE: tl.constexpr,
    FEW: tl.constexpr,
    DOT: tl.constexpr,
    QUERIES: tl.constexpr,
    COLUMNS: tl.constexpr,
    CAPACITY: tl.constexpr,
    PAIRS: tl.constexpr,
    ROOTS: tl.constexpr,
) -> None:
    """Each program takes block after block, with its own [QUERIES][2][CAPACITY] of `scratch`.

    blocks: [block][4]: its first query, how many it has, and the start and count of their range.
    listed: the rows that ranges refer to. None stands for all rows in their order.
    ids: None makes a row's id its place in the range.
    skips_own: 1 leaves row i out of query i's answer.
    unsettled: set to 1 if any query is UNSETTLED.
    ROOTS: whether to write the keys' square roots, which saves a launch.
    """
    lane = tl.arange(0, QUERIES)
    scratch += tl.program_id(0).to(tl.int64) * (QUERIES * 2 * CAPACITY)
    lists = scratch + lane * (2 * CAPACITY)
    dims += tl.zeros((), tl.int32)  # Triton makes a constant of the value 1
    for at in range(tl.program_id(0), block_count, tl.num_programs(0)):
        first, size = tl.load(blocks + 4 * at), tl.load(blocks + 4 * at + 1)
        start, count = tl.load(blocks + 4 * at + 2), tl.load(blocks + 4 * at + 3).to(tl.int32)
        me, live = first + tl.minimum(lane, size - 1), lane < size
        span, tiles = (matrix, stride, start, count), tl.cdiv(count, COLUMNS)
        query_starts = queries + me * query_stride
        scales = scales_of(query_starts, dims, MEASURE)
        centre_scale = tl.sum(tl.where(lane == 0, scales, 0.0))
        block = (query_starts, scales, queries + first * query_stride, centre_scale, dims)
        described = describe_queries(block, MEASURE, FEW)

        least = tl.full((QUERIES, COLUMNS), INFINITY, tl.float32)
        longest = tl.zeros((COLUMNS,), tl.float32)
        for tile in range(tiles):
            starts, present = _tile(span, listed, tile, COLUMNS)
            keys, squares = approximate_keys(block, described, starts, present, MEASURE, FEW, DOT)
            least = tl.minimum(least, keys)
            longest = tl.maximum(longest, tl.where(squares < LONGEST, squares, INFINITY))
        longest_row = tl.max(longest)
        usable = described[0] + longest_row < LONGEST
        relative, absolute = error_bound(described, longest_row, dims, MEASURE, DOT)
        bound = _kth_least(least, k + skips_own) + absolute
        bound += tl.abs(bound) * (1.125 * relative)
        threshold = tl.minimum(bound + tl.abs(bound) * (1.125 * relative) + absolute, _LARGEST)

        own = tl.where(skips_own != 0, me - start, -1).to(tl.int32)
        out = (out_keys + me * k, out_ids + me * k, live, k)
        lengths = tl.zeros((QUERIES,), tl.int32)
        ranked, within = lengths, lengths
        for first_tile in range(0, tl.maximum(tiles, 1), 32):
            hits = tl.zeros((QUERIES, COLUMNS), tl.int32)
            for tile in range(first_tile, tl.minimum(first_tile + 32, tiles)):
                starts, present = _tile(span, listed, tile, COLUMNS)
                keys, _ = approximate_keys(block, described, starts, present, MEASURE, FEW, DOT)
                bit = tl.full((), 1, tl.int32) << (tile - first_tile)
                hits = tl.where(keys <= threshold[:, None], hits | bit, hits)
            hits = tl.where((usable & live)[:, None], hits, 0)
            full = tl.full((), 1, tl.int1)
            while full:
                lengths, hits = _append(lists, lengths, hits, first_tile, own, CAPACITY)
                full = tl.max((hits != 0).to(tl.int32)) > 0
                if full | (first_tile + 32 >= tiles):
                    tl.debug_barrier()  # each step reads what other threads wrote in the last
                    # Worked out afresh, as AMD's compiler cannot reshape addresses.
                    whose = tl.arange(0, PAIRS) // (PAIRS // QUERIES)
                    asking = queries + (first + tl.minimum(whose, size - 1)) * query_stride
                    pairs, slots = (scratch + whose * (2 * CAPACITY), asking), (ranked, lengths, k)
                    better = _apply_formula(
                        pairs, slots, dims, span, listed, ids, MEASURE, FEW, CAPACITY
                    )
                    tl.debug_barrier()
                    if better | (full == 0):
                        rooted = full == 0 if ROOTS else False
                        within = _write_ranked(lists, lengths, out, bound, rooted, CAPACITY)
                        tl.debug_barrier()
                        if full:
                            _read_back(lists, out, CAPACITY)
                            tl.debug_barrier()
                    lengths = tl.minimum(lengths, k)
                    ranked = lengths
        # Unless the device is faulty, the exact keys confirm the bound.
        failed = live & ~(usable & (within >= tl.minimum(k, count - skips_own)))
        tl.store(out_ids + me * k, UNSETTLED, mask=failed)
        tl.store(unsettled + lane * 0, 1, mask=failed)
