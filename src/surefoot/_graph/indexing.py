"""Padding, gathers and scatters in the forms that frameworks use, from `take` and `scatter_add`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from surefoot._errors import BadValueError
from surefoot._graph.builder import Value, apply, broadcast_shapes, concat, where
from surefoot._graph.maths import clip, identity_of
from surefoot._graph.shapes import place_axes, take_rows
from surefoot._graph.sorting import last_updates, scatter
from surefoot._protocols.ir import FLOATS
from surefoot._util.arrays import HostArray

Outside = Literal["clip", "drop", "poison"]
"""What a position out of range does. Where a framework would raise, a device cannot: "poison"
gives NaN instead, which the check of the state reports. Integers have no NaN, and are clipped."""


def pad(x: Value, axis: int, before: int, after: int, fill: Value, between: int = 0) -> Value:
    """A negative amount cuts."""

    def filler(of: Value, along: int, length: int) -> Value:
        return fill.broadcast((*of.shape[:along], max(0, length), *of.shape[along + 1 :]))

    head, length, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if between and length > 1:
        x = x.reshape((*head, length, 1, *tail))
        x = concat([x, filler(x, axis + 1, between)], axis + 1)
        length *= between + 1
        x = x.reshape((*head, length, *tail)).slice(axis, range(length - between))
    x = concat([filler(x, axis, before), x, filler(x, axis, after)], axis)
    return x.slice(axis, range(max(0, -before), x.shape[axis] - max(0, -after)))


def overwrite(x: Value, axis: int, positions: range, values: Value) -> Value:
    """x, with these ascending positions along an axis replaced."""
    if not positions:
        return x
    first, end, length = positions[0], positions[-1] + 1, x.shape[axis]
    if positions.step == 1:
        return concat(
            [x.slice(axis, range(first)), values, x.slice(axis, range(end, length))], axis
        )
    zero = x.builder.constant(0, x.dtype)
    chosen = x.builder.constant(np.isin(np.arange(length), positions))
    chosen = chosen.reshape((length, *[1] * (x.ndim - axis - 1)))
    return where(chosen, pad(values, axis, first, length - end, zero, positions.step - 1), x)


def fill_where(x: Value, mask: Value, value: Value) -> Value:
    """x after `x[mask] = value`, for a value of one element."""
    if mask.shape != x.shape[: mask.ndim]:
        raise BadValueError(f"a mask of shape {mask.shape} does not fit an array of {x.shape}")
    return where(place_axes(mask, range(mask.ndim), x.ndim), value.reshape(()), x)


def from_end(positions: Value, length: int) -> Value:
    """Python's meaning for negative positions."""
    positions = _widened(positions)
    return where(positions < 0, positions + length, positions)


def _widened(positions: Value) -> Value:
    return positions if positions.dtype == "int64" else positions.cast("int32")


class Selection:
    """Positions along some axes of an array, as rows of a (groups, rows, rest) array.

    The positions broadcast together. Their leading axes pair up with the array's `shared` axes.
    What is selected has the positions' shape, followed by the axes that are not named.
    A subclass may rearrange those axes, by setting `_places`.
    """

    def __init__(
        self, x: Value, positions: Mapping[int, Value], outside: Outside, shared: Sequence[int] = ()
    ) -> None:
        self._x, self._outside = x, outside
        rest = [axis for axis in range(x.ndim) if axis not in positions and axis not in shared]
        self._order = [*shared, *positions, *rest]
        groups, rows, width = (
            math.prod(x.shape[axis] for axis in axes) for axes in (shared, positions, rest)
        )
        self._rows = x.transpose(self._order).reshape((groups, rows, width))
        index_shape = broadcast_shapes(*(p.shape for p in positions.values()))
        index_shape = (*(x.shape[axis] for axis in shared), *index_shape[len(shared) :])
        self._shape = (*index_shape, *(x.shape[axis] for axis in rest))
        self._places = list(range(len(self._shape)))
        """For each axis of `_shape`, its place in the values that are taken or given."""
        self._flat_shape = (groups, math.prod(index_shape[len(shared) :]), width)
        if rows == 0 and 0 not in index_shape:
            raise BadValueError(f"nothing can be selected from an empty axis of shape {x.shape}")
        flat, inside = x.builder.constant(0, "int32"), None
        for axis, given in positions.items():
            clipped = clip(_widened(given), 0, x.shape[axis] - 1)
            flat = flat * x.shape[axis] + clipped.cast("int32")
            fits = apply("equal", clipped, _widened(given))
            if outside == "poison" and fits.known is not None and not fits.known.all():
                raise BadValueError(f"an index is out of range for axis {axis} of shape {x.shape}")
            inside = fits if inside is None else inside & fits
        inside = x.builder.constant(True) if inside is None else inside
        self._flat = flat.broadcast(index_shape).reshape(self._flat_shape[:2])
        self._inside = inside.broadcast(index_shape).reshape((*self._flat_shape[:2], 1))

    def take(self, fill: Any = None) -> Value:
        """Dropped positions give `fill`."""
        taken = self._marked(take_rows(self._rows, self._flat), fill)
        return taken.reshape(self._shape).untranspose(self._places)

    def add(self, values: Value) -> Value:
        values = self._marked(self._flattened(values), 0)
        rows = self._rows
        if not values.size:
            return self._x
        added = rows.builder.add("scatter_add", [rows, self._flat, values], rows.shape, rows.dtype)
        return self._restored(added)

    def combine(self, op: str, values: Value) -> Value:
        """As `add`, for any reduction."""
        if op == "sum":
            return self.add(values)
        values = self._marked(self._flattened(values), identity_of(op, values.dtype))
        return (
            self._restored(scatter(op, self._rows, self._flat, values)) if values.size else self._x
        )

    def put(self, values: Value) -> Value:
        """Where a position is repeated, its last value wins."""
        values = self._flattened(values)
        if not values.size:
            return self._x
        (groups, count, _), rows = self._flat_shape, self._rows.shape[1]
        flat = self._flat
        if self._outside == "drop":
            flat = where(self._inside.reshape(flat.shape), flat, -1)
        else:
            values = self._marked(values, None)
        if flat.known is not None:
            table = np.full((groups, rows + 1), -1, np.int32)
            table[np.arange(groups)[:, None], flat.known] = np.arange(count)
            last = flat.builder.constant(table[:, :rows])
        else:
            last = last_updates(flat, rows)
        written = (last >= 0).reshape((groups, rows, 1))
        return self._restored(where(written, take_rows(values, clip(last, 0, None)), self._rows))

    def _flattened(self, values: Value) -> Value:
        shape = (length for _, length in sorted(zip(self._places, self._shape, strict=True)))
        return values.broadcast(shape).transpose(self._places).reshape(self._flat_shape)

    def _marked(self, values: Value, dropped: Any) -> Value:
        if self._outside == "drop":
            return where(self._inside, values, dropped)
        if self._outside == "poison" and values.dtype in FLOATS:
            return where(self._inside, values, math.nan)
        return values

    def _restored(self, rows: Value) -> Value:
        turned = rows.reshape(self._x.shape[axis] for axis in self._order)
        return turned.untranspose(self._order)


def take_flat(x: Value, positions: HostArray) -> Value:
    """The elements at fixed positions in the flattened array."""
    if np.array_equal(positions.ravel(), np.arange(x.size)):
        return x.reshape(positions.shape)
    return Selection(x.reshape([x.size]), {0: x.builder.constant(positions)}, "clip").take()


def put_flat(x: Value, positions: HostArray, values: Value) -> Value:
    """x, with the elements at fixed positions in the flattened array replaced."""
    selection = Selection(x.reshape([x.size]), {0: x.builder.constant(positions)}, "clip")
    return selection.put(values).reshape(x.shape)


def take_axis(x: Value, axis: int, positions: Value) -> Value:
    """The positions, which are clipped, take the place of the axis."""
    taken, rank = Selection(x, {axis: positions}, "clip").take(), positions.ndim
    return taken.transpose(
        (*range(rank, rank + axis), *range(rank), *range(rank + axis, taken.ndim))
    )


class Along(Selection):
    """One position along an axis for each element, as in `take_along_axis`."""

    def __init__(self, x: Value, axis: int, positions: Value, outside: Outside = "poison") -> None:
        others = [other for other in range(x.ndim) if other != axis]
        super().__init__(x, {axis: positions.transpose([*others, axis])}, outside, others)
        self._places = [*others, axis]


class Fancy(Selection):
    """NumPy's and torch's indexing by arrays. `adjacent` ones stay in place, and others lead."""

    def __init__(self, x: Value, positions: Mapping[int, Value], adjacent: bool) -> None:
        wrapped = {axis: from_end(given, x.shape[axis]) for axis, given in positions.items()}
        super().__init__(x, wrapped, "poison")
        rank = len(self._shape) - (x.ndim - len(positions))
        before = min(positions) if adjacent else 0
        self._places[: before + rank] = [*range(before, before + rank), *range(before)]
