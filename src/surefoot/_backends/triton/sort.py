"""Sorts long lists by (key, id), and keeps the first k of each.

Entries are scattered into buckets of equal width between a list's extremes, and ranked within each
by counting. That moves an entry twice, where a radix sort of float64 keys moves it eight times. A
list with too many keys in one bucket is reported, and left to a general sort.
"""

import torch
import triton
import triton.language as tl

from surefoot._backends.triton.card import cdiv
from surefoot._backends.triton.constants import INFINITY
from surefoot._backends.triton.launcher import EXACT
from surefoot._backends.triton.recording import Scratch
from surefoot._protocols.search import Nearest

_BLOCK = tl.constexpr(512)
_FULLEST_BUCKET = tl.constexpr(1024)
_FEWEST_BUCKETS, _BLOCKS_PER_EXTREME = 1024, 8
_NUMBERS = ["width", "slices", "shortest", "buckets", "k", "id_stride", "lists"]


def sort_lists(
    scratch: Scratch,
    listed: Nearest,
    counts: torch.Tensor,
    shortest: int,
    out: Nearest,
    status: torch.Tensor,
) -> None:
    """Fill `out` for each list of at least `shortest` entries.

    List i is the first `counts[i]` entries in row i of `listed`. In its column of `status`, (2,
    lists) float64, go its k-th key if it has one, and its length if it is left unsorted or else 0.
    """
    (lists, width), k = listed.keys.shape, out.keys.shape[1]
    buckets = max(_FEWEST_BUCKETS, min(2 * k, width // 2))
    extremes, launch = scratch.empty(lists, 2, dtype=torch.int64), scratch.launch
    edges = scratch.empty(lists * buckets + 1, dtype=torch.int32)
    scattered = scratch.empty(lists * width, 2, dtype=torch.int64)
    scratch.apply(extremes.fill_, -(1 << 63))
    scratch.apply(edges.zero_)
    slices = cdiv(min(width, 2 * k), _BLOCK.value)
    few = cdiv(slices, _BLOCKS_PER_EXTREME)
    shape = (counts, width, few, shortest, extremes)
    launch(find_extremes, (lists * few,), listed.keys, *shape, status, lists, **EXACT)
    grid, shape = (lists * slices,), (counts, width, slices, shortest, extremes)
    launch(count_buckets, grid, listed.keys, *shape, edges, buckets, **EXACT)
    scratch.apply(edges.cumsum_, 0)
    launch(scatter, grid, *listed, listed.ids.stride(0), *shape, edges, buckets, scattered, **EXACT)
    launch(place, grid, scattered, *shape, edges, buckets, *out, k, status, lists, **EXACT)


@triton.jit
def _share(
    counts: tl.tensor, slices: tl.tensor, shortest: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's list, its first entry there, and the list's length; 0 if it is too short.

    Neighbouring programs share a list, so that its buckets stay in the cache.
    """
    me = (tl.program_id(0) // slices).to(tl.int64)
    count = tl.load(counts + me).to(tl.int32)
    return me, tl.program_id(0) % slices * _BLOCK, tl.where(count < shortest, 0, count)


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Between a float64's bits and an integer in the same order; its own inverse."""
    return bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)


@triton.jit
def _bucket(keys: tl.tensor, me: tl.tensor, extremes: tl.tensor, buckets: tl.tensor) -> tl.tensor:
    """It never falls as keys rise, and is in range even for a faulty device's NaN."""
    low = -_flip(tl.load(extremes + 2 * me)).to(tl.float64, bitcast=True)
    high = _flip(tl.load(extremes + 2 * me + 1)).to(tl.float64, bitcast=True)
    position = (keys - low) * (buckets / (high - low))
    position = tl.where(position > 0, position, 0.0)
    return me * buckets + tl.where(position < buckets, position, buckets - 1).to(tl.int32)


@triton.jit(do_not_specialize=_NUMBERS)
def find_extremes(
    keys: tl.tensor,
    counts: tl.tensor,
    width: tl.tensor,
    slices: tl.tensor,
    shortest: tl.tensor,
    extremes: tl.tensor,
    status: tl.tensor,
    lists: tl.tensor,
) -> None:
    """Each list's greatest negated key and greatest key, as ordered integers."""
    me, start, count = _share(counts, slices, shortest)
    low = tl.full((_BLOCK,), INFINITY, tl.float64)
    high = -low
    for first in range(start, count, slices * _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        key = tl.load(keys + me * width + tl.minimum(at, count - 1))
        low, high = tl.minimum(low, key), tl.maximum(high, key)
    tl.atomic_max(extremes + 2 * me, _flip(tl.max(-low, 0).to(tl.int64, bitcast=True)))
    tl.atomic_max(extremes + 2 * me + 1, _flip(tl.max(high, 0).to(tl.int64, bitcast=True)))
    tl.store(status + lists + me, 0.0)


@triton.jit(do_not_specialize=_NUMBERS)
def count_buckets(
    keys: tl.tensor,
    counts: tl.tensor,
    width: tl.tensor,
    slices: tl.tensor,
    shortest: tl.tensor,
    extremes: tl.tensor,
    edges: tl.tensor,
    buckets: tl.tensor,
) -> None:
    me, start, count = _share(counts, slices, shortest)
    for first in range(start, count, slices * _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        key = tl.load(keys + me * width + at, mask=at < count, other=0)
        bucket = _bucket(key, me, extremes, buckets)
        tl.atomic_add(edges + bucket, 1, mask=at < count, sem="relaxed")


@triton.jit(do_not_specialize=_NUMBERS)
def scatter(
    keys: tl.tensor,
    ids: tl.tensor,
    id_stride: tl.tensor,
    counts: tl.tensor,
    width: tl.tensor,
    slices: tl.tensor,
    shortest: tl.tensor,
    extremes: tl.tensor,
    edges: tl.tensor,
    buckets: tl.tensor,
    scattered: tl.tensor,
) -> None:
    """Fills each bucket from its end, which turns `edges` from their ends into their starts.

    An entry of `scattered` is a key's bits and an id, side by side, so that one store places both.
    """
    me, start, count = _share(counts, slices, shortest)
    for first in range(start, count, slices * _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        live = at < count
        key = tl.load(keys + me * width + at, mask=live, other=0)
        own = tl.load(ids + me * id_stride + at, mask=live, other=0)
        bucket = _bucket(key, me, extremes, buckets)
        slot = tl.atomic_add(edges + bucket, -1, mask=live, sem="relaxed") - 1
        entry = tl.join(key.to(tl.int64, bitcast=True), own)
        pairs = scattered + 2 * slot[:, None] + tl.arange(0, 2)[None, :]
        tl.store(pairs, entry, mask=live[:, None])


@triton.jit(do_not_specialize=_NUMBERS)
def place(
    scattered: tl.tensor,
    counts: tl.tensor,
    width: tl.tensor,
    slices: tl.tensor,
    shortest: tl.tensor,
    extremes: tl.tensor,
    edges: tl.tensor,
    buckets: tl.tensor,
    out_keys: tl.tensor,
    out_ids: tl.tensor,
    k: tl.tensor,
    status: tl.tensor,
    lists: tl.tensor,
) -> None:
    me, start, count = _share(counts, slices, shortest)
    base = tl.load(edges + me * buckets)
    keys, ids = scattered.to(tl.pointer_type(tl.float64)), scattered + 1
    for first in range(start, count, slices * _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        key = tl.load(keys + 2 * (base + at), mask=at < count, other=0)
        own = tl.load(ids + 2 * (base + at), mask=at < count, other=0)
        bucket = _bucket(key, me, extremes, buckets)
        others = tl.load(edges + bucket)
        rank = others - base
        size = tl.where((at < count) & (rank < k), tl.load(edges + bucket + 1) - others, 0)
        fullest = tl.max(size, 0)
        if fullest > _FULLEST_BUCKET:
            tl.store(status + lists + me, count)
        else:
            for i in range(0, fullest):
                other_key = tl.load(keys + 2 * (others + i), mask=i < size, other=INFINITY)
                tied = other_key == key
                other_id = tl.load(ids + 2 * (others + i), mask=tied, other=0)
                rank += ((other_key < key) | (tied & (other_id < own))).to(tl.int32)
            placed = (size > 0) & (rank < k)
            tl.store(out_keys + me * k + rank, key, mask=placed)
            tl.store(out_ids + me * k + rank, own, mask=placed)
            tl.store(status + me + rank * 0, key, mask=placed & (rank == k - 1))
    if tl.load(counts + me) >= shortest:
        for first in range(count + start, k, slices * _BLOCK):
            at = first + tl.arange(0, _BLOCK)
            tl.store(out_keys + me * k + at, INFINITY, mask=at < k)
            tl.store(out_ids + me * k + at, -1, mask=at < k)
