"""Kernels that apply the float64 formula to shortlists, and to all rows."""

import triton
import triton.language as tl

from surefoot._backends.triton.constants import INFINITY
from surefoot._backends.triton.formula import exact_keys, paired_keys
from surefoot._backends.triton.joined import starts_of
from surefoot._backends.triton.sort_short import pad, place_by_counting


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
        live = at < count
        row = tl.load(rows + start + at, mask=live, other=0).to(tl.int64)
        keys = paired_keys(
            query,
            tl.full((1,), 1, tl.int1),
            matrix + row * stride,
            live,
            dims,
            MEASURE,
            ROWS,
            UNROLLED,
        )
        tl.store(listed_keys + at, keys, mask=live)
        tl.store(listed_ids + at, tl.load(ids + row), mask=live)
        implied = gain * keys + tl.load(upper_bounds + start + at, mask=live, other=0)
        implied = tl.where(implied == implied, implied, -INFINITY)  # a NaN must show as a fault
        lowest = tl.minimum(lowest, tl.where(live, implied, INFINITY))

    for i in tl.static_range(3):
        tl.store(certificate + i * total + me, tl.load(terms + i * total + me))
    tl.store(certificate + 3 * total + me, tl.load(thresholds + me))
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
