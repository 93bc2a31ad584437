"""A scan of few rows that makes its own shortlists, for many queries and a small k.

A program passes over the rows twice, as multiplying again costs less than storing the values. The
first pass keeps each class's highest lower bound, which gives the thresholds. The second notes, in
one word for each of `scan`'s groups, the rows that reach them.

The rows' own bounds are gone by then, so each is listed with the highest of its query's.
"""

import torch
import triton
import triton.language as tl

from surefoot._backends.triton import tuning
from surefoot._backends.triton.constants import HUGE, INFINITY, SLACK, TILE, TILE_STRIDE, TINY
from surefoot._backends.triton.packing import Masks, PackedQueries, PackedRows
from surefoot._backends.triton.recording import Scratch
from surefoot._backends.triton.scan import (
    gain_and_error,
    load_block,
    multiply,
    passes,
    position_of,
    query_factors,
)
from surefoot._backends.triton.words import bit_count, lowest_bit
from surefoot._protocols.search import Request, Shortlist


def scan_and_list(
    scratch: Scratch,
    queries: PackedQueries,
    count: int,
    rows: PackedRows,
    order: torch.Tensor,
    masks: Masks,
    lower_bounds: torch.Tensor | None,
    request: Request,
    hopper: bool,
) -> Shortlist:
    """One product must take a whole row."""
    padded, tiles, capacity = len(queries.codes), len(rows.tiles), request.capacity
    options, empty = tuning.listing_options(request.k, tiles, hopper), scratch.empty
    shortlist = scratch.empty_shortlist(count, capacity)
    scratch.launch(
        list_in_blocks,
        (padded // options["QUERIES"],),
        *(queries.codes, queries.factors, rows.codes, rows.tiles, rows.biases, *masks, order),
        *(lower_bounds, empty(padded * tiles * 4, dtype=torch.int64)),
        *shortlist[:5],
        *(tiles, 1.0 + request.caution, count, request.k, capacity),
        INSIDE=request.inside,
        DEPTH=rows.depth,
        **options,
        enable_fp_fusion=True,
    )
    return shortlist


@triton.jit
def _scores(
    held: tl.tensor,
    query: tl.tuple,
    rows: tl.tuple,
    allowed: tl.tensor,
    labels: tl.tensor,
    named: tl.tensor,
    tile: tl.tensor,
    INSIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[query][row], and what makes them upper bounds."""
    codes, tiles, biases = rows
    DEPTH: tl.constexpr = held.shape[1]
    raw = tl.zeros((held.shape[0], TILE), tl.int32 if held.dtype.is_int8() else tl.float32)
    raw = multiply(held, load_block(codes, tile * TILE, 0, DEPTH, TILE, DEPTH, False), raw)
    gain, error = gain_and_error(query, tiles + tile * TILE_STRIDE)
    bias = tl.load(biases + tile * TILE + tl.arange(0, TILE))
    if allowed is not None:
        bias = tl.where(tl.load(allowed + tile * TILE + tl.arange(0, TILE)) != 0, bias, -INFINITY)
    scores = raw.to(tl.float32) * gain + bias[None, :]
    if labels is not None:
        own = tl.load(labels + tile * TILE + tl.arange(0, TILE))[None, :]
        scores = tl.where(passes(own, named, INSIDE), scores, -INFINITY)
    return scores, error


@triton.jit
def _kth_highest(values: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Of each row."""
    highest = tl.max(values, 1, keep_dims=True)
    for _ in range(1, k):
        above = values >= highest
        lower = tl.max(tl.where(above, -INFINITY, values), 1, keep_dims=True)
        highest = tl.where(tl.sum(above.to(tl.int32), 1, keep_dims=True) < k, lower, highest)
    return highest


@triton.jit
def _group_words(scores: tl.tensor, least: tl.tensor) -> tl.tensor:
    """[query][4]. Bit i is whether a group's member i reaches `least`."""
    members = (
        tl.arange(0, TILE // 8)[None, :, None, None] * 2 + tl.arange(0, 2)[None, None, None, :]
    )
    groups = tl.reshape(scores, (scores.shape[0], TILE // 8, 4, 2))
    bits = tl.where(groups >= least[:, :, None, None], 1 << members, 0)
    return tl.sum(tl.sum(bits, 3), 1)


@triton.jit
def _as_stored(values: tl.tensor) -> tl.tensor:
    """Flat, with the queries so ordered that NVIDIA's threads store what a product left them.

    Any other order gives the same lists, after an exchange through shared memory.
    """
    parts = tl.reshape(values, (values.shape[0] // 16, 2, 8, values.shape[1]))
    return tl.reshape(tl.permute(parts, (1, 0, 2, 3)), (values.numel,))


@triton.jit(do_not_specialize=["tile_count", "count", "k", "capacity"])
def list_in_blocks(
    query_codes: tl.tensor,
    factors: tl.tensor,
    row_codes: tl.tensor,
    tiles: tl.tensor,
    biases: tl.tensor,
    allowed: tl.tensor,
    labels: tl.tensor,
    named: tl.tensor,
    order: tl.tensor,
    lower_bounds: tl.tensor,
    notes: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    listed: tl.tensor,
    upper_bounds: tl.tensor,
    thresholds: tl.tensor,
    tile_count: tl.tensor,
    error_weight: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    capacity: tl.tensor,
    INSIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    QUERIES: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """`notes` is scratch, [program][note][query][4]: a tile, and its word if that is not 0."""
    first = tl.program_id(0) * QUERIES
    me = first + tl.arange(0, QUERIES)[:, None]
    held = load_block(query_codes, first, 0, DEPTH, QUERIES, DEPTH, False)
    query, rows = query_factors(factors, me), (row_codes, tiles, biases)
    group = 0 if named is None else tl.load(named + me)

    lowers = tl.full((QUERIES, CLASSES), -INFINITY, tl.float32)
    uppers = lowers
    for tile in range(tile_count):
        scores, error = _scores(held, query, rows, allowed, labels, group, tile, INSIDE)
        best = tl.max(tl.reshape(scores, (QUERIES, TILE // CLASSES, CLASSES)), 1) + error
        gap = error_weight * error + tl.load(tiles + tile * TILE_STRIDE + SLACK)
        lowers, uppers = tl.maximum(lowers, best - gap), tl.maximum(uppers, best)
    highest = tl.max(uppers, 1, keep_dims=True)
    threshold = tl.maximum(_kth_highest(lowers, k), -2 * HUGE)
    if lower_bounds is not None:
        threshold = tl.maximum(threshold, tl.load(lower_bounds + me, mask=me < count, other=0))

    notes += first.to(tl.int64) * tile_count * 4 + tl.arange(0, 4 * QUERIES)
    sizes = tl.zeros((4 * QUERIES,), tl.int32)
    noted = sizes
    for tile in range(tile_count):
        scores, error = _scores(held, query, rows, allowed, labels, group, tile, INSIDE)
        least = threshold - error
        words = _as_stored(_group_words(scores, least - tl.abs(least) * 2.0**-22 - TINY))
        note = words.to(tl.int64) << 32 | tile
        tl.store(notes + noted * (QUERIES * 4), note, mask=words != 0)
        noted, sizes = noted + (words != 0).to(tl.int32), sizes + bit_count(words)
    tl.debug_barrier()  # other threads may have written a query's notes

    me, threshold = _as_stored(me), _as_stored(threshold)
    highest = _as_stored(tl.broadcast_to(highest, (QUERIES, 4)))
    sizes = tl.reshape(sizes, (QUERIES, 4))
    overflowed = tl.sum(sizes, 1) > capacity
    sizes = tl.where((overflowed | (me >= count))[:, None], 0, sizes)
    lengths, sizes = tl.sum(sizes, 1), tl.reshape(sizes, (4 * QUERIES,))
    # A program's lists follow one another: far apart, each would cost an access to memory.
    base = first.to(tl.int64) * capacity
    slots, lanes = base + (tl.cumsum(sizes, 0) - sizes), tl.arange(0, 4 * QUERIES) % 4
    left, own_tile = tl.zeros_like(sizes), tl.zeros_like(sizes)
    for taken in range(tl.max(sizes)):
        live = taken < sizes
        spent = live & (left == 0)
        next_note = tl.load(notes, mask=spent, other=0)
        notes += tl.where(spent, QUERIES * 4, 0)
        own_tile = tl.where(spent, next_note.to(tl.int32), own_tile)
        member, left = lowest_bit(left | (next_note >> 32).to(tl.int32))
        position = position_of(own_tile, lanes, member)
        tl.store(listed + slots + taken, tl.load(order + position, mask=live), mask=live)
        tl.store(upper_bounds + slots + taken, highest, mask=live)
    threshold = tl.where(threshold < -HUGE / 2, -INFINITY, threshold)  # no row scores this low
    tl.store(starts + me, base + (tl.cumsum(lengths, 0) - lengths), mask=me < count)
    tl.store(counts + me, lengths, mask=me < count)
    tl.store(thresholds + me, tl.where(overflowed, INFINITY, threshold), mask=me < count)
