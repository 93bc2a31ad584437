"""Stable sorts, and the scatters that are made from them: no atomics, and one order of sums."""

import math

import numpy as np

from surefoot._graph.builder import Value, apply, concat, where
from surefoot._graph.maths import clip, identity_of, iota, isnan
from surefoot._graph.shapes import take_rows
from surefoot._protocols.ir import FLOATS, REDUCTIONS

# Runs up to this long are sorted by comparing every pair, which takes two stages.
_RUN = 256
# The terms that one pass of a segmented scan combines.
_RADIX = 16
# A scatter compares every row with every update while that is little work, or there are few rows.
_LITTLE_WORK, _FEW_ROWS = 1 << 23, 64


def sorting_order(x: Value, axis: int, descending: bool = False) -> Value:
    """int32 positions. Equal values keep their order, and NaN is the greatest value."""
    if x.shape[axis] <= 1:
        return x.builder.full(x.shape, 0, "int32")
    order = [*(other for other in range(x.ndim) if other != axis), axis]
    keys = integer_keys(x).transpose(order)
    rows = (~keys if descending else keys).reshape((x.size // x.shape[axis], x.shape[axis]))
    positions = x.builder.add("argsort", [rows], rows.shape, "int32")
    return positions.reshape(keys.shape).untranspose(order)


def integer_keys(x: Value) -> Value:
    """Integers that compare as the values sort."""
    if x.dtype not in FLOATS:
        return x.cast("int32") if x.dtype == "bool" else x
    bits = x.bitcast(x.dtype.replace("float", "int"))
    most = np.iinfo(bits.dtype).max
    size = bits & most
    return where(isnan(x), most, where(bits < 0, -size, size))


def merge_sort(keys: Value) -> Value:
    """The IR's argsort, in operations that fuse. Each doubling of the runs is one stage."""
    groups, length = keys.shape
    merges = (-(-length // _RUN) - 1).bit_length()
    run = -(-length // (1 << merges))
    padded = run << merges
    most = np.iinfo("int32" if keys.dtype == "int64" else keys.dtype).max
    keys = concat([keys, keys.builder.full((groups, padded - length), most, keys.dtype)], 1)
    keys = keys.reshape((groups << merges, run))
    within = _sort_by_ranks(keys)
    keys = _at(keys, within)
    starts = iota(keys, (1, 1 << merges, 1), 1) * run
    order = within.reshape((groups, 1 << merges, run)) + starts
    for level in range(1, merges + 1):
        pairs = (groups << (merges - level), run << level)
        keys, order = keys.reshape(pairs), order.reshape(pairs)
        sources = _merged(keys)
        keys, order = _at(keys, sources), _at(order, sources)
    return order.reshape((groups, padded)).slice(1, range(length))


def _sort_by_ranks(keys: Value) -> Value:
    groups, length = keys.shape
    own, other = (groups, length, 1), (groups, 1, length)
    a, b = keys.reshape(own), keys.reshape(other)
    place, other_place = iota(keys, own, 1), iota(keys, other, 2)
    precedes = (b < a) | (apply("equal", a, b) & (other_place < place))
    ranks = precedes.cast("int32").reduce("sum", [2])
    return where(apply("equal", ranks.reshape(other), place), other_place, 0).reduce("sum", [2])


def _merged(keys: Value) -> Value:
    """Where each element comes from when a row's sorted halves merge, by a search along its
    diagonal of the merge path (Odeh et al., 2012)."""
    half = keys.shape[1] // 2
    place = iota(keys, keys.shape, 1)
    left, most = clip(place - half, 0, None), clip(place, None, half)
    for bit in reversed(range(half.bit_length())):
        more = left + (1 << bit)
        fits = (more <= most) & (_at(keys, more - 1) <= _at(keys, place - more + half))
        left = where(fits, more, left)
    right = place - left + half
    first = (left < half) & ((right >= 2 * half) | (_at(keys, left) <= _at(keys, right)))
    return where(first, left, right)


def _at(rows: Value, positions: Value) -> Value:
    """Elements of each row of a matrix, at positions that are clipped to it."""
    shape = (rows.shape[0], positions.shape[1])
    positions = clip(positions, 0, rows.shape[1] - 1).broadcast(shape)
    return take_rows(rows.reshape((*rows.shape, 1)), positions).reshape(shape)


def _compares_all(length: int, updates: int) -> bool:
    return length <= _FEW_ROWS or length * updates <= _LITTLE_WORK


def _last_of_each(ordered: Value, length: int) -> tuple[Value, Value]:
    """For each number below `length`: its last place in each sorted row, and whether it has one."""
    count, wanted = ordered.shape[1], iota(ordered, (1, length), 1)
    last = ordered.builder.full((1, length), 0, "int32")
    for bit in reversed(range((count - 1).bit_length())):
        later = last + (1 << bit)
        last = where((later < count) & (_at(ordered, later) <= wanted), later, last)
    return last, apply("equal", _at(ordered, last), wanted)


def last_updates(positions: Value, length: int) -> Value:
    """For (g, j) positions, the last j that names each of `length` rows, or else -1."""
    groups, count = positions.shape
    if _compares_all(length, positions.size) or count <= _FEW_ROWS:
        shape = (groups, length, count)
        hits = apply("equal", positions.reshape((groups, 1, count)), iota(positions, shape, 1))
        return where(hits, iota(positions, shape, 2), -1).reduce("max", [2])
    order = sorting_order(positions, 1)
    last, found = _last_of_each(_at(positions, order), length)
    return where(found, _at(order, last), -1)


def scatter(op: str, rows: Value, positions: Value, updates: Value) -> Value:
    """As the IR's scatter_add, for any reduction."""
    (groups, count, width), length = updates.shape, rows.shape[1]
    nothing = identity_of(op, rows.dtype)
    if _compares_all(length, updates.size) or count <= _RADIX:
        targets = iota(rows, (groups, length, count, width), 1)
        matches = apply("equal", positions.reshape((groups, 1, count, 1)), targets)
        terms = where(matches, updates.reshape((groups, 1, count, width)), nothing)
        return apply(REDUCTIONS[op], rows, terms.reduce(op, [2]))
    order = sorting_order(positions, 1)
    ordered = _at(positions, order)
    totals = _segmented_scan(op, ordered, take_rows(updates, order))
    last, found = _last_of_each(ordered, length)
    combined = apply(REDUCTIONS[op], rows, take_rows(totals, last))
    return where(found.reshape((groups, length, 1)), combined, rows)


def _segmented_scan(op: str, ordered: Value, values: Value) -> Value:
    """Each row of values combined with the earlier ones that have the same sorted position."""
    (groups, count, width), distance = values.shape, 1
    while distance < count:
        terms = min(_RADIX, math.ceil(count / distance))
        shape = (groups, count, terms)
        earlier = iota(values, shape, 1) - iota(values, shape, 2) * distance
        flat = clip(earlier, 0, None).broadcast(shape).reshape((groups, count * terms))
        same = apply(
            "equal", _at(ordered, flat).reshape(shape), ordered.reshape((groups, count, 1))
        )
        taken = take_rows(values, flat).reshape((*shape, width))
        counted = (same & (earlier >= 0)).reshape((*shape, 1))
        values = where(counted, taken, identity_of(op, values.dtype)).reduce(op, [2])
        distance *= terms
    return values
