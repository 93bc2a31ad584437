"""Convolution, pooling and resampling, from the `windows` view, products and takes."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from surefoot._graph.builder import Value, apply, where
from surefoot._graph.indexing import pad, take_axis
from surefoot._graph.maths import contract, identity_of, isnan
from surefoot._graph.shapes import pick, place_axes
from surefoot._protocols.ir import Shape
from surefoot._util.arrays import HostArray

# An image of this many pixels fills a product's tiles by itself.
_PIXELS = 48
_NOWHERE = (1 << 31) - 1


class Window(NamedTuple):
    """Along one axis. The array is first dilated by `spacing`, and then padded."""

    size: int
    step: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1
    spacing: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def fitted(self, length: int, count: int) -> "Window":
        """Padded or cut at the end, so that an axis of this length has `count` windows."""
        needed = (count - 1) * self.step + self.span
        return self._replace(after=needed - self.before - (length - 1) * self.spacing - 1)


Windows = Mapping[int, Window]
"""By ascending axis."""


def unfold(x: Value, windows: Windows, fill: Any = 0) -> Value:
    """Each axis counts its windows, and the windows' own axes come last."""
    filler = x.builder.constant(fill, x.dtype)
    for axis, window in windows.items():
        x = pad(x, axis, window.before, window.after, filler, window.spacing - 1)
    for axis, window in windows.items():
        x = x.windows(axis, window.size, window.step, window.dilation)
    return x


def fold(patches: Value, windows: Windows, shape: Shape) -> Value:
    """The transpose of `unfold` without spacing: overlapping windows are added up."""
    zero = patches.builder.constant(0, patches.dtype)
    for axis, window in reversed(list(windows.items())):
        last, count = patches.ndim - 1, patches.shape[axis]
        if window.dilation == 1 and window.step >= window.size:
            spaced = pad(patches, last, 0, window.step - window.size, zero)
            joined = (*patches.shape[:axis], count * window.step, *patches.shape[axis + 1 : last])
            order = (*range(axis + 1), last, *range(axis + 1, last))
            patches = spaced.transpose(order).reshape(joined)
        else:
            taps = (
                pad(pick(patches, last, k), axis, n, window.span - 1 - n, zero, window.step - 1)
                for k, n in enumerate(range(0, window.span, window.dilation))
            )
            patches = functools.reduce(operator.add, taps)
        after = shape[axis] + window.before - patches.shape[axis]
        patches = pad(patches, axis, -window.before, after, zero)
    return patches


def pool(op: str, x: Value, windows: Windows, fill: Any) -> Value:
    return unfold(x, windows, fill).reduce(op, range(x.ndim, x.ndim + len(windows)))


def flat_positions(like: Value, shape: Shape, axes: Sequence[int]) -> Value:
    """Counts through these axes of an array in C order, and has length 1 along the others."""
    lengths = [shape[axis] for axis in axes]
    counts = like.builder.constant(np.arange(math.prod(lengths)).reshape(lengths), "int32")
    return place_axes(counts, axes, len(shape))


def first_maximum(patches: Value, positions: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The maximum over some axes, and the least of the positions that have it."""
    best = patches.reduce("max", axes, keep=True)
    found = apply("equal", patches, best) | isnan(patches)
    first = where(found, positions, _NOWHERE).reduce("min", axes)
    return best.reshape(first.shape), first


def max_pool(x: Value, windows: Windows) -> tuple[Value, Value]:
    """The maxima, and their `flat_positions`."""
    positions = unfold(flat_positions(x, x.shape, list(windows)), windows, _NOWHERE)
    patches = unfold(x, windows, identity_of("max", x.dtype))
    return first_maximum(patches, positions, range(x.ndim, patches.ndim))


def unpool(values: Value, chosen: Value, windows: Windows, shape: Shape) -> Value:
    """Adds each window's value at the position that `max_pool` chose."""
    positions = unfold(flat_positions(values, shape, list(windows)), windows, _NOWHERE)
    spread = (*values.shape, *[1] * len(windows))
    hits = apply("equal", positions, chosen.cast("int32").reshape(spread))
    return fold(where(hits, values.reshape(spread), 0), windows, shape)


def convolve(
    x: Value,
    kernel: Value,
    windows: Sequence[Window],
    axes: Sequence[Sequence[int]],
    feature_groups: int = 1,
    batch_groups: int = 1,
) -> Value:
    """XLA's general convolution, as one product whose result needs no transposing if it can.

    `axes` has three lists: the (batch, feature, *spatial) axes of x, the (output feature, input
    feature, *spatial) axes of the kernel, and the (batch, feature, *spatial) axes of the result.
    """
    places = [f"place{n}" for n in range(len(windows))]
    taps = [f"tap{n}" for n in range(len(windows))]
    roles = (["batch", "in", *places], ["out", "in", *taps], ["batch", "out", *places])
    of_x, of_kernel, of_result = (
        [name for _, name in sorted(zip(each, names, strict=True))]
        for each, names in zip(axes, roles, strict=True)
    )
    # The sum runs through x in the order of its memory.
    summed = [name.replace("place", "tap") for name in of_x if name != "batch"]
    patches = _Named(
        unfold(x, dict(sorted(zip(axes[0][2:], windows, strict=True)))),
        [*of_x, *(name for name in summed if name != "in")],
    )
    groups = feature_groups * batch_groups
    patches = patches.grouped("batch" if batch_groups > 1 else "in", groups)
    weights = _Named(kernel, of_kernel).grouped("out", groups)
    lengths = weights.lengths() | patches.lengths()

    shared, pixels = ["group"], [name for name in of_result if name != "out"]
    if of_result[:2] == ["batch", "out"] and math.prod(lengths[n] for n in places) >= _PIXELS:
        shared, pixels = ["batch", "group"], pixels[1:]
        repeated = weights.value.broadcast((lengths["batch"], *weights.value.shape))
        weights = _Named(repeated, ["batch", *weights.names])
    sides = [(weights, ["out"]), (patches, pixels)][:: -1 if of_result[-1] == "out" else 1]
    a, b = (side.ordered([*shared, *summed, *own]) for side, own in sides)
    leading, inner = range(len(shared)), range(len(shared), len(shared) + len(summed))
    product = contract(a, b, (inner, inner), (leading, leading))

    at = of_result.index("out")
    result = _Named(product, [*shared, *sides[0][1], *sides[1][1]])
    lengths["out"] *= groups
    ordered = result.ordered([*of_result[:at], "group", *of_result[at:]])
    return ordered.reshape(lengths[name] for name in of_result)


class _Named(NamedTuple):
    """An array with a name for each axis."""

    value: Value
    names: list[str]

    def lengths(self) -> dict[str, int]:
        return dict(zip(self.names, self.value.shape, strict=True))

    def ordered(self, names: Sequence[str]) -> Value:
        return self.value.transpose(map(self.names.index, names))

    def grouped(self, name: str, groups: int) -> "_Named":
        at, shape = self.names.index(name), self.value.shape
        value = self.value.reshape((*shape[:at], groups, shape[at] // groups, *shape[at + 1 :]))
        return _Named(value, [*self.names[:at], "group", *self.names[at:]])


class Taps(NamedTuple):
    """A sparse matrix. Element n of a result is the sum of `weights[n] * x[positions[n]]`."""

    positions: HostArray
    weights: HostArray

    def transposed(self, length: int) -> "Taps":
        """`length` is that of x."""
        rows, taps = np.nonzero(self.weights)
        order = np.argsort(self.positions[rows, taps], kind="stable")
        rows, taps = rows[order], taps[order]
        columns = self.positions[rows, taps]
        ranks = np.arange(len(columns)) - np.searchsorted(columns, columns)
        shape = (length, ranks.max(initial=0) + 1)
        result = Taps(np.zeros(shape, int), np.zeros(shape))
        result.positions[columns, ranks] = rows
        result.weights[columns, ranks] = self.weights[rows, taps]
        return result


def resample(x: Value, axis: int, taps: Taps) -> Value:
    taken = take_axis(x, axis, x.builder.constant(taps.positions, "int32"))
    weights, used = (
        place_axes(x.builder.constant(taps.weights, dtype), [axis, axis + 1], taken.ndim)
        for dtype in (x.dtype, "bool")
    )
    terms = taken if (taps.weights == 1).all() else where(used, taken * weights, 0)
    return terms.reduce("sum", [axis + 1])
