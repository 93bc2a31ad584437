"""Axes, and the ways of rearranging arrays that the importers share."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from surefoot._errors import BadValueError
from surefoot._graph.builder import Value, concat


def axis_of(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise BadValueError(f"there is no axis {axis} in an array of {ndim} dimensions")
    return int(axis) % ndim


def axes_of(axes: int | Sequence[int] | None, ndim: int) -> list[int]:
    if axes is None:
        return list(range(ndim))
    return [axis_of(axis, ndim) for axis in np.atleast_1d(axes).tolist()]


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([p.reshape((*p.shape[:axis], 1, *p.shape[axis:])) for p in parts], axis)


def split(x: Value, axis: int, lengths: Iterable[int]) -> list[Value]:
    ends = itertools.accumulate(map(int, lengths), initial=0)
    return [x.slice(axis, range(*pair)) for pair in itertools.pairwise(ends)]


def pick(x: Value, axis: int, position: int) -> Value:
    """One position along an axis, which is dropped."""
    part = x.slice(axis, range(position, position + 1))
    return part.reshape((*x.shape[:axis], *x.shape[axis + 1 :]))


def take_rows(rows: Value, positions: Value) -> Value:
    """The IR's take."""
    shape = (*positions.shape, rows.shape[2])
    if rows.shape[1] == 1:
        return rows.broadcast(shape)
    return rows.builder.add("take", [rows, positions], shape, rows.dtype)


def tile(x: Value, counts: Sequence[int]) -> Value:
    """The shorter of the shape and the counts gains leading ones."""
    ndim = max(x.ndim, len(counts))
    counts, lengths = ((1,) * (ndim - len(each)) + tuple(each) for each in (counts, x.shape))
    pairs = list(zip(counts, lengths, strict=True))
    spaced = x.reshape(n for length in lengths for n in (1, length))
    copies = spaced.broadcast(n for pair in pairs for n in pair)
    return copies.reshape(count * length for count, length in pairs)


def place_axes(x: Value, axes: Sequence[int], ndim: int) -> Value:
    """x's axes become these ascending ones among `ndim`, and the others have length 1."""
    lengths = dict(zip(axes, x.shape, strict=True))
    return x.reshape(lengths.get(axis, 1) for axis in range(ndim))


def roll(x: Value, shifts: Any, axes: Any) -> Value:
    """With no axes, as if the array were flat."""
    if axes is None:
        return roll(x.reshape([x.size]), shifts, 0).reshape(x.shape)
    for shift, axis in zip(*np.broadcast_arrays(shifts, axes_of(axes, x.ndim)), strict=True):
        axis, length = int(axis), x.shape[axis]
        cut = -int(shift) % max(1, length)
        x = concat([x.slice(axis, range(cut, length)), x.slice(axis, range(cut))], axis)
    return x
