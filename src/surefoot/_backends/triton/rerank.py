"""Kernels that apply the float64 formula to shortlists, and to all rows."""

import triton
import triton.language as tl

from surefoot._backends.triton.constants import INFINITY
from surefoot._backends.triton.formula import exact_keys, paired_keys
from surefoot._backends.triton.joined import starts_of
from surefoot._backends.triton.sort_short import pad, place_by_counting, place_each


@triton.jit
def _apply_formula(
    queries: tl.tensor,
    asking: tl.tensor,
    gain: tl.tensor,
    stored: tl.tuple,
    shortlist: tl.tuple,
    listed: tl.tuple,
    dims: tl.tensor,
    MEASURE: tl.constexpr,
    UNROLLED: tl.constexpr,
) -> tl.tensor:
    """Stores some entries' keys and ids, and returns gain * key + upper bound."""
    matrix, stride, ids = stored
    rows, upper_bounds, live = shortlist
    row = tl.load(rows, mask=live, other=0).to(tl.int64)
    starts = matrix + row * stride
    keys = paired_keys(queries, asking, starts, live, dims, MEASURE, live.shape[0], UNROLLED)
    tl.store(listed[0], keys, mask=live)
    tl.store(listed[1], tl.load(ids + row), mask=live)
    implied = gain * keys + tl.load(upper_bounds, mask=live, other=0)
    implied = tl.where(implied == implied, implied, -INFINITY)  # a NaN must show as a fault
    return tl.where(live, implied, INFINITY)


@triton.jit
def _copy_terms(
    certificate: tl.tensor, terms: tl.tensor, thresholds: tl.tensor, me: tl.tensor, total: tl.tensor
) -> None:
    for i in tl.static_range(3):
        tl.store(certificate + i * total + me, tl.load(terms + i * total + me))
    tl.store(certificate + 3 * total + me, tl.load(thresholds + me))


@triton.jit(
    do_not_specialize=["split", "query_stride", "dims", "stride", "capacity", "k", "longest"],
    do_not_specialize_on_alignment=["head", "tail"],
)
def rerank(
    head: tl.tensor,
    tail: tl.tensor,
    split: tl.tensor,
    query_stride: tl.tensor,
    matrix: tl.tensor,
    ids: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    upper_bounds: tl.tensor,
    thresholds: tl.tensor,
    terms: tl.tensor,
    listed_keys: tl.tensor,
    listed_ids: tl.tensor,
    out_keys: tl.tensor,
    out_ids: tl.tensor,
    certificate: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    capacity: tl.tensor,
    k: tl.tensor,
    longest: tl.tensor,
    MEASURE: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLLED: tl.constexpr,
) -> None:
    """The grid is (query, slice). With `longest`, lists of up to that get their best k sorted.

    `certificate` is [6 + slices][query], so that one download serves the host: the three terms,
    the threshold, the k-th key, the list's length if it is left unsorted, and each slice's least
    gain * key + upper bound.
    """
    me, total = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    start, count = tl.load(starts + me), tl.load(counts + me).to(tl.int32)
    gain = tl.load(terms + total + me)
    query = starts_of(head, tail, split, query_stride, dims, me + tl.arange(0, 1))
    listed_keys += me * capacity
    listed_ids += me * capacity
    lowest = tl.full((ROWS,), INFINITY, tl.float64)
    for first in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        at = first + tl.arange(0, ROWS)
        shortlist = rows + start + at, upper_bounds + start + at, at < count
        listed, always = (listed_keys + at, listed_ids + at), tl.full((1,), 1, tl.int1)
        stored = matrix, stride, ids
        implied = _apply_formula(
            query, always, gain, stored, shortlist, listed, dims, MEASURE, UNROLLED
        )
        lowest = tl.minimum(lowest, implied)

    _copy_terms(certificate, terms, thresholds, me, total)
    tl.store(certificate + 4 * total + me, INFINITY)
    tl.store(certificate + (6 + tl.program_id(1)) * total + me, tl.min(lowest, 0))
    tl.store(certificate + 5 * total + me, count)
    if longest is not None:
        tl.debug_barrier()  # other threads wrote the keys
        if count <= longest:
            out = (out_keys + me * k, out_ids + me * k, certificate + 4 * total + me, k)
            place_by_counting(listed_keys, listed_ids, count, out, ROWS, min(ROWS, 32))
            pad(count, out, ROWS)
            tl.store(certificate + 5 * total + me, 0.0)


@triton.jit(
    do_not_specialize=["split", "query_stride", "dims", "stride", "capacity", "k", "total"],
    do_not_specialize_on_alignment=["head", "tail"],
)
def rerank_blocks(
    head: tl.tensor,
    tail: tl.tensor,
    split: tl.tensor,
    query_stride: tl.tensor,
    matrix: tl.tensor,
    ids: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    upper_bounds: tl.tensor,
    thresholds: tl.tensor,
    terms: tl.tensor,
    listed_keys: tl.tensor,
    listed_ids: tl.tensor,
    out_keys: tl.tensor,
    out_ids: tl.tensor,
    certificate: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    capacity: tl.tensor,
    k: tl.tensor,
    total: tl.tensor,
    MEASURE: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLLED: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """As `rerank`, for so many of `total` queries in each program. It sorts every list."""
    PAIRS: tl.constexpr = QUERIES * ROWS
    first_query, slot = tl.program_id(0).to(tl.int64) * QUERIES, tl.arange(0, PAIRS) % ROWS
    # The last query stands in for any past the end, which read and write nothing.
    asking = first_query + tl.arange(0, PAIRS) // ROWS < total
    me = tl.minimum(first_query + tl.arange(0, PAIRS) // ROWS, total - 1)
    start, count = tl.load(starts + me), tl.load(counts + me, mask=asking, other=0).to(tl.int32)
    gain, longest = tl.load(terms + total + me), tl.max(count, 0)
    query = starts_of(head, tail, split, query_stride, dims, me)
    # One after another, as lists that lay far apart would each cost an access to memory.
    own = first_query * capacity + (tl.cumsum(tl.where(slot == 0, count, 0), 0) - count)
    listed_keys += own
    listed_ids += own
    lowest = tl.full((PAIRS,), INFINITY, tl.float64)
    for first in range(0, longest, ROWS):
        at = first + slot
        shortlist = rows + start + at, upper_bounds + start + at, at < count
        listed = listed_keys + at, listed_ids + at
        stored = matrix, stride, ids
        implied = _apply_formula(
            query, at < count, gain, stored, shortlist, listed, dims, MEASURE, UNROLLED
        )
        lowest = tl.minimum(lowest, implied)

    each = first_query + tl.arange(0, QUERIES)
    _copy_terms(certificate, terms, thresholds, tl.minimum(each, total - 1), total)
    lowest = tl.min(tl.reshape(lowest, (QUERIES, ROWS)), 1)
    tl.store(certificate + 5 * total + each, 0.0, mask=each < total)
    tl.store(certificate + 6 * total + each, lowest, mask=each < total)
    tl.debug_barrier()  # other threads wrote the keys
    out = (out_keys + me * k, out_ids + me * k, certificate + 4 * total + me, k)
    for first in range(0, tl.maximum(longest, k), ROWS):
        place_each(listed_keys, listed_ids, first + slot, asking, count, longest, out)


@triton.jit(do_not_specialize=["dims", "query_stride", "stride", "query_count", "count"])
def compare(
    queries: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    dims: tl.tensor,
    query_stride: tl.tensor,
    stride: tl.tensor,
    query_count: tl.tensor,
    count: tl.tensor,
    MEASURE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The keys [query][count] of these rows. Neighbouring programs share rows in the cache."""
    me = (tl.program_id(0) % query_count).to(tl.int64)
    at = tl.program_id(0) // query_count * ROWS + tl.arange(0, ROWS)
    live = at < count
    starts = matrix + tl.load(rows + at, mask=live, other=0) * stride
    keys = exact_keys(queries + me * query_stride, starts, live, dims, MEASURE, ROWS)
    tl.store(out + me * count + at, keys, mask=live)
