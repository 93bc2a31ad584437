"""A bitonic sort of int32 words [depth][LANES], in the order of lane * depth + their depth.

Most steps then stay within a lane's registers. The others are a loop, which keeps the code short:
`tl.sort` takes several times as long to compile.
"""

import triton
import triton.language as tl

LANES = tl.constexpr(32)
_MOST_DEPTH_BITS = tl.constexpr(8)


@triton.jit
def _merge_in_lanes(words: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Sorts bitonic sequences of SIZE words, each within one lane."""
    DEPTH: tl.constexpr = words.shape[0]
    first = tl.arange(0, 2)[None, :, None, None] == 0
    for bit in tl.static_range(_MOST_DEPTH_BITS - 1, -1, -1):
        if 2 << bit <= SIZE:
            pairs = tl.reshape(words, (DEPTH >> bit + 1, 2, 1 << bit, LANES))
            low, high = tl.min(pairs, 1, keep_dims=True), tl.max(pairs, 1, keep_dims=True)
            words = tl.reshape(tl.where(first, low, high), (DEPTH, LANES))
    return words


@triton.jit
def _merge(words: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Sorts bitonic sequences that each fill so many lanes."""
    lane, step = tl.arange(0, LANES)[None, :], lanes // 2
    while step > 0:
        others = tl.gather(words, tl.broadcast_to(lane ^ step, words.shape), 1)
        words = tl.where(lane & step == 0, tl.minimum(words, others), tl.maximum(words, others))
        step //= 2
    return _merge_in_lanes(words, words.shape[0])


@triton.jit
def _where_set(values: tl.tensor, bit: tl.tensor) -> tl.tensor:
    """All ones there. Words that are to descend are sorted as their complements."""
    return tl.where(values & bit == 0, 0, -1)


@triton.jit
def sorted_words(words: tl.tensor, descending: tl.tensor) -> tl.tensor:
    DEPTH: tl.constexpr = words.shape[0]
    depth, lane = tl.arange(0, DEPTH)[:, None], tl.arange(0, LANES)[None, :]
    reverse = tl.where(descending, -1, 0)
    words ^= reverse
    for bit in tl.static_range(1, _MOST_DEPTH_BITS):
        if 1 << bit < DEPTH:
            flips = _where_set(depth, 1 << bit)
            words = _merge_in_lanes(words ^ flips, 1 << bit) ^ flips
    lanes = 1
    while lanes <= LANES:
        own_flips = _where_set(lane, lanes)
        words = _merge(words ^ own_flips, lanes) ^ own_flips
        lanes *= 2
    return words ^ reverse


@triton.jit
def lowest_of_both(ascending: tl.tensor, descending: tl.tensor) -> tl.tensor:
    """The lower half of all their words, ascending."""
    return _merge(tl.minimum(ascending, descending), tl.full((), LANES, tl.int32))
