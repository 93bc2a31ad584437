"""Sorts lists by (key, id) within one program, and keeps the first k of each."""

import triton
import triton.language as tl

from surefoot._backends.triton.constants import INFINITY

LONGEST_COUNTED = 768
"""Counting is quadratic."""
_FULLEST_BUCKET = tl.constexpr(8)


@triton.jit
def _precedes(key: tl.tensor, own: tl.tensor, other_key: tl.tensor, other: tl.tensor) -> tl.tensor:
    return (key < other_key) | ((key == other_key) & (own < other))


@triton.jit
def _place(out: tl.tuple, rank: tl.tensor, live: tl.tensor, key: tl.tensor, own: tl.tensor) -> None:
    """`out` is (keys, ids, the place for the k-th key, k)."""
    out_keys, out_ids, bound, k = out
    tl.store(out_keys + rank, key, mask=live & (rank < k))
    tl.store(out_ids + rank, own, mask=live & (rank < k))
    tl.store(bound + rank * 0, key, mask=live & (rank == k - 1))


@triton.jit
def pad(count: tl.tensor, out: tl.tuple, BLOCK: tl.constexpr) -> None:
    out_keys, out_ids, _, k = out
    for first in range(count, k, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(out_keys + at, INFINITY, mask=at < k)
        tl.store(out_ids + at, -1, mask=at < k)


@triton.jit
def place_by_counting(
    keys: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    out: tl.tuple,
    RANKED: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    """Counts, for RANKED entries at a time, those that come before each."""
    for first in range(0, count, RANKED):
        at = first + tl.arange(0, RANKED)
        key = tl.load(keys + at, mask=at < count, other=INFINITY)
        own = tl.load(ids + at, mask=at < count, other=0)
        before = tl.zeros((RANKED, OTHERS), tl.int32)
        for first_other in range(0, count, OTHERS):
            others = first_other + tl.arange(0, OTHERS)[None, :]
            other_key = tl.load(keys + others, mask=others < count, other=INFINITY)
            other = tl.load(ids + others, mask=others < count, other=0)
            before += _precedes(other_key, other, key[:, None], own[:, None]).to(tl.int32)
        _place(out, tl.sum(before, 1), at < count, key, own)


@triton.jit
def _sorted(words: tl.tensor) -> tl.tensor:
    """A bitonic sort. As a loop it compiles in a tenth of the time that `tl.sort` takes."""
    at, size = tl.arange(0, words.shape[0]), 2
    while size <= words.shape[0]:
        step = size // 2
        while step > 0:
            others = tl.gather(words, at ^ step, 0)
            lower = ((at & step) == 0) == ((at & size) == 0)
            words = tl.where(lower, tl.minimum(words, others), tl.maximum(words, others))
            step //= 2
        size *= 2
    return words


@triton.jit
def _place_by_sorting(
    keys: tl.tensor, ids: tl.tensor, count: tl.tensor, out: tl.tuple, WIDTH: tl.constexpr
) -> tl.tensor:
    """Sorts 32-bit words that hold an entry's bucket and its place, and then ranks in each bucket.
    Buckets are of equal width between the extremes. Returns False if one is too full.
    """
    BUCKETS: tl.constexpr = 2**30 // WIDTH
    at = tl.arange(0, WIDTH)
    live = at < count
    key = tl.load(keys + tl.maximum(tl.minimum(at, count - 1), 0))
    low = tl.min(key, 0)
    position = (key - low) * (BUCKETS / (tl.max(key, 0) - low))
    position = tl.where(position > 0, position, 0.0)  # in range even for a NaN
    bucket = tl.where(position < BUCKETS, position, BUCKETS).to(tl.int32)
    words = _sorted(tl.where(live, bucket, BUCKETS + 1 + at) * WIDTH + at)

    key = tl.load(keys + words % WIDTH, mask=live, other=0)
    own = tl.load(ids + words % WIDTH, mask=live, other=0)
    rank, step, shared = at, 1, tl.full((), 1, tl.int1)
    while shared & (step <= _FULLEST_BUCKET):
        for side in tl.static_range(-1, 2, 2):
            beside = at + side * step
            others = tl.gather(words, beside & (WIDTH - 1), 0)
            same = (beside >= 0) & (beside < WIDTH) & (others // WIDTH == words // WIDTH)
            other_key = tl.load(keys + others % WIDTH, mask=same, other=0)
            other = tl.load(ids + others % WIDTH, mask=same, other=0)
            if side < 0:
                rank -= (same & _precedes(key, own, other_key, other)).to(tl.int32)
            else:
                rank += (same & _precedes(other_key, other, key, own)).to(tl.int32)
                shared = tl.max(same.to(tl.int32), 0) > 0
        step += 1
    if not shared:
        _place(out, rank, live, key, own)
    return not shared


@triton.jit(do_not_specialize=["capacity", "k", "longest"])
def sort_short(
    keys: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    out_keys: tl.tensor,
    out_ids: tl.tensor,
    certificate: tl.tensor,
    capacity: tl.tensor,
    k: tl.tensor,
    longest: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Follows a `rerank` that sorted nothing, and completes its certificate.

    A list of over WIDTH entries, or with many ties, is left unsorted unless it is within `longest`.
    """
    me, total = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    count = tl.load(counts + me).to(tl.int32)
    keys += me * capacity
    ids += me * capacity
    out = (out_keys + me * k, out_ids + me * k, certificate + 4 * total + me, k)
    done = count == 0
    if (count > 0) & (count <= WIDTH // 2):
        done = _place_by_sorting(keys, ids, count, out, WIDTH // 2)
    elif (count > 0) & (count <= WIDTH):
        done = _place_by_sorting(keys, ids, count, out, WIDTH)
    if (not done) & (count <= longest):
        place_by_counting(keys, ids, count, out, max(16, min(WIDTH // 8, 128)), 16)
        done = count > 0
    if done:
        pad(count, out, 128)
        tl.store(certificate + 5 * total + me, 0.0)
