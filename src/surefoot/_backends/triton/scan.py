"""The scan: a matrix product that keeps only maxima.

A *group* is the 32 columns of a tile that one thread of a matrix unit already holds, so its maximum
needs no shuffle. A *run* is every `runs`-th tile: rows sorted by length put a query's neighbours in
adjacent tiles, and the stride spreads them over different runs.
"""

import triton
import triton.language as tl

from surefoot._backends.triton.constants import (
    GROUP_SLACK,
    INFINITY,
    LENGTH,
    LISTED_QUERIES,
    MAX_BIAS,
    NO_INT16,
    NO_INT32,
    PRODUCT,
    RESIDUAL,
    SLACK,
    STEP,
    TILE,
    TILE_STRIDE,
)
from surefoot._backends.triton.formula import with_terms


@triton.jit
def gain_and_error(query: tl.tuple, factors: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Combine queries' (step, length, residual) with the tiles' factors at these addresses."""
    step, length, residual = query
    error = length * tl.load(factors + RESIDUAL) + residual * tl.load(factors + LENGTH)
    return step * tl.load(factors + STEP), error


@triton.jit
def query_factors(factors: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    start = factors + 4 * rows
    return tl.load(start), tl.load(start + 1), tl.load(start + 2)


@triton.jit
def passes(labels: tl.tensor, named: tl.tensor, INSIDE: tl.constexpr) -> tl.tensor:
    return labels == named if INSIDE else labels != named


@triton.jit
def entries_of(
    query: tl.tensor, padded: tl.tensor, tile_count: tl.tensor, list_starts: tl.tensor
) -> tl.tuple:
    """The first and the count of the entries that a query reads, each of which is a tile.

    Then how many queries an entry has maxima for, and which of those this one is.
    """
    if list_starts is None:
        entries = 0, tile_count, padded, query
    else:
        first = tl.load(list_starts + query // LISTED_QUERIES)
        count = tl.load(list_starts + query // LISTED_QUERIES + 1) - first
        entries = first, count, tl.minimum(padded, LISTED_QUERIES), query % LISTED_QUERIES
    return entries


@triton.jit
def load_block(
    codes: tl.tensor,
    first: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    if TMA:
        block = codes.load([first, column])
    else:
        within = tl.arange(0, ROWS)[:, None] * width + tl.arange(0, DEPTH)[None, :]
        block = tl.load(codes + tl.cast(first, tl.int64) * width + column + within)
    return block


@triton.jit
def multiply(queries: tl.tensor, rows: tl.tensor, raw: tl.tensor) -> tl.tensor:
    return tl.dot(queries, rows.T, raw, input_precision="ieee", out_dtype=raw.dtype)


@triton.jit
def _term_by_term(
    queries: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    MEASURE: tl.constexpr,
    QUERIES: tl.constexpr,
    UNROLLED: tl.constexpr,
) -> tl.tensor:
    """The product, or minus the distance, of the blocks that begin at these addresses."""
    queries += tl.arange(0, QUERIES)[:, None] * width
    rows += tl.arange(0, TILE)[None, :] * width
    total = tl.zeros((QUERIES, TILE), tl.float32)
    for first in range(0, width, UNROLLED):
        for i in tl.static_range(UNROLLED):
            q, x = tl.load(queries + first + i), tl.load(rows + first + i)
            total = with_terms(total, q, x, MEASURE)
    return total if MEASURE == PRODUCT else -total


@triton.jit
def position_of(tile: tl.tensor, group: tl.tensor, member: tl.tensor) -> tl.tensor:
    """The packed position of a member of one of a tile's four groups."""
    return tile * TILE + member // 2 * 8 + group * 2 + member % 2


@triton.jit
def _group_maxima(values: tl.tensor, BY_MATRIX: tl.constexpr) -> tl.tensor:
    """Term by term, neighbouring rows lie in different threads, and so are joined last."""
    groups = tl.reshape(values, (values.shape[0], TILE // 8, 4, 2))
    return tl.max(tl.max(groups, 3), 1) if BY_MATRIX else tl.max(tl.max(groups, 1), 2)


@triton.jit
def _narrow(raw: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return ((raw + ((1 << shift) - 1)) >> shift).to(tl.int16)


@triton.jit(do_not_specialize=["tile_count", "runs", "shift", "query_count"])
def scan(
    query_codes: tl.tensor,
    factors: tl.tensor,
    row_codes: tl.tensor,
    tiles: tl.tensor,
    biases: tl.tensor,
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
    list_starts: tl.tensor,
    listed_tiles: tl.tensor,
    query_count: tl.tensor,
    MEASURE: tl.constexpr,
    INSIDE: tl.constexpr,
    INTEGER: tl.constexpr,
    QUERIES: tl.constexpr,
    DEPTH: tl.constexpr,
    HELD: tl.constexpr,
    TMA: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """One block of queries against one run.

    Writes each group's maximum to `group_maxima` [entry][query][4], and the run's highest upper and
    lower bounds to `run_bounds` [query][2][run]. With `biases`, the maximum is of the rows' upper
    bounds. Without, it is of the int32 sums, shifted right and rounded up to an int16, and the
    tile's highest bias replaces each row's: a looser bound, for a quarter of the instructions.

    `error_weight` is 1 + caution. With TMA the codes are tensor descriptors. Where that is quicker
    than scanning the listed groups again, `raws` [query_count][row] keeps every value.

    `labels`, `named` and INSIDE are a `Filter`, with its groups in the packed order. The next two
    are `TileLists`. HELD is how many products a row takes, if the queries are loaded only once.
    """
    blocks = tl.num_programs(0) // runs
    run = tl.program_id(0) // blocks  # programs that run together share a run, through the cache
    first_query = tl.program_id(0) % blocks * QUERIES
    if list_starts is not None:  # the same block's runs, as only neighbouring blocks share tiles
        run, first_query = tl.program_id(0) % runs, tl.program_id(0) // runs * QUERIES
    first, count, stride, slot = entries_of(first_query, blocks * QUERIES, tile_count, list_starts)
    rows = first_query + tl.arange(0, QUERIES)
    query = query_factors(factors, rows[:, None])
    slots = (slot + tl.arange(0, QUERIES))[:, None] * 4 + tl.arange(0, 4)[None, :]
    BY_MATRIX: tl.constexpr = MEASURE <= PRODUCT and DEPTH >= 16
    UNROLLED: tl.constexpr = 2 if DEPTH == 2 else 4
    held = ()
    for part in tl.static_range(HELD if BY_MATRIX else 0):
        own = load_block(query_codes, first_query, part * DEPTH, HELD * DEPTH, QUERIES, DEPTH, TMA)
        held = held + (own,)  # type: ignore[assignment]  # noqa: RUF005
    if labels is not None:
        own_label = tl.load(named + rows[:, None])
    max_upper = tl.full((QUERIES, 4), -INFINITY, tl.float32)
    max_lower = max_upper

    for i in tl.range(0, tl.cdiv(count - run, runs), flatten=FLATTEN):
        entry = first + run + i * runs
        tile = entry if listed_tiles is None else tl.load(listed_tiles + entry)
        tile_factors = tiles + tile * TILE_STRIDE
        gain, error = gain_and_error(query, tile_factors)
        gap = error_weight * error
        gap += tl.load(tile_factors + (GROUP_SLACK if biases is None else SLACK))
        if biases is None:
            addend = error + tl.load(tile_factors + MAX_BIAS)
        raw = tl.zeros((QUERIES, TILE), tl.int32 if INTEGER else tl.float32)
        if not BY_MATRIX:
            query_start = query_codes + first_query.to(tl.int64) * width
            row_start = row_codes + tile.to(tl.int64) * TILE * width
            # As a constant, it spares arithmetic on addresses.
            known = DEPTH if HELD == 1 else width
            raw = _term_by_term(query_start, row_start, known, MEASURE, QUERIES, UNROLLED)
        elif HELD == 0:
            for column in range(0, width, DEPTH):
                raw = multiply(
                    load_block(query_codes, first_query, column, width, QUERIES, DEPTH, TMA),
                    load_block(row_codes, tile * TILE, column, width, TILE, DEPTH, TMA),
                    raw,
                )
        else:
            for part in tl.static_range(HELD):
                codes = load_block(
                    row_codes, tile * TILE, part * DEPTH, HELD * DEPTH, TILE, DEPTH, TMA
                )
                raw = multiply(held[part], codes, raw)
        if raws is not None:
            places = (rows[:, None].to(tl.int64) * tile_count + tile) * TILE + tl.arange(0, TILE)
            tl.store(
                raws + places, _narrow(raw, shift) if INTEGER else raw, rows[:, None] < query_count
            )
        if allowed is not None:
            kept = tl.load(allowed + tile * TILE + tl.arange(0, TILE)) != 0
        if labels is not None:
            passing = passes(
                tl.load(labels + tile * TILE + tl.arange(0, TILE))[None, :], own_label, INSIDE
            )

        if biases is None:
            if allowed is not None:
                raw = tl.where(kept[None, :], raw, NO_INT32)
            if labels is not None:
                raw = tl.where(passing, raw, NO_INT32)
            best = _group_maxima(raw, BY_MATRIX)
            upper, stored = best.to(tl.float32) * gain + addend, _narrow(best, shift)
            if allowed is not None or labels is not None:
                upper = tl.where(best == NO_INT32, -INFINITY, upper)
                stored = tl.where(best == NO_INT32, NO_INT16, stored).to(tl.int16)
        else:
            bias = tl.load(biases + tile * TILE + tl.arange(0, TILE))
            if allowed is not None:
                bias = tl.where(kept, bias, -INFINITY)
            scores = raw.to(tl.float32) * gain + bias[None, :]
            if labels is not None:
                scores = tl.where(passing, scores, -INFINITY)
            upper = _group_maxima(scores, BY_MATRIX) + error
            stored = upper
        tl.store(group_maxima + entry.to(tl.int64) * (stride * 4) + slots, stored)
        max_upper = tl.maximum(max_upper, upper)
        max_lower = tl.maximum(max_lower, upper - gap)

    out = run_bounds + rows.to(tl.int64) * 2 * runs + run
    tl.store(out, tl.max(max_upper, 1))
    tl.store(out + runs, tl.max(max_lower, 1))
