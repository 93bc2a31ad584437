"""JAX's primitives as graph operations.

Primitives are found by name, and some have several, as names drift between versions of JAX. A rule
takes the primitive's parameters `p`, the spec of its first result, and its operands. What it
returns is then cast and broadcast to the specs of the results.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from surefoot._graph import maths, shapes
from surefoot._graph.builder import Builder, UnsupportedError, Value, apply, concat, where
from surefoot._graph.indexing import Along, Outside, Selection, overwrite, pad, take_axis
from surefoot._graph.maths import ELEMENTWISE, iota
from surefoot._graph.sorting import integer_keys, sorting_order
from surefoot._protocols.ir import DTYPES, FLOATS, UNSIGNED, Shape, Spec
from surefoot.jax import _random, _windows

Parameters = dict[str, Any]

_RENAMED = {
    **maths.ABBREVIATIONS,
    "add_any": "add",
    "sub": "subtract",
    "div": "divide",
    "rem": "fmod",
    "max": "maximum",
    "min": "minimum",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "not": "bitwise_invert",
    "shift_left": "bitwise_left_shift",
    "erf_inv": "erfinv",
    "logistic": "sigmoid",
    "is_finite": "isfinite",
    **dict.fromkeys(("copy", "copy_p", "stop_gradient", "name", "sharding_constraint"), "positive"),
}
_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "max", "min": "min", "or": "max", "and": "min"}
_SCATTERS = {"add": "sum", "sub": "sum", "mul": "prod", "max": "max", "min": "min"}


def import_primitive(
    builder: Builder, name: str, p: Parameters, x: list[Value], specs: list[Spec]
) -> list[Value]:
    results: Value | list[Value]
    if name == "iota":
        results = iota(builder.constant(0), specs[0].shape, p["dimension"], specs[0].dtype)
    elif name == "platform_index":
        results = builder.constant(_branch_for_cpu(p["platforms"]), specs[0].dtype)
    elif name in ("empty", "empty2"):
        results = builder.constant(0, specs[0].dtype)
    elif name in _RULES:
        results = _RULES[name](p, specs[0], *x)
    elif function := ELEMENTWISE.get(_RENAMED.get(name, name)):
        results = function(*x)
    else:
        raise UnsupportedError
    return [results] if isinstance(results, Value) else results


def _branch_for_cpu(platforms: Sequence[Sequence[str] | None]) -> int:
    """The default is listed as None, or in older versions follows those that are listed."""
    suitable = (n for n, names in enumerate(platforms) if names is None or "cpu" in names)
    return next(suitable, len(platforms))


def select(which: Value, cases: Sequence[Value]) -> Value:
    if which.dtype == "bool":
        return where(which, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        result = where(which >= number, case, result)
    return result


def _convert(_: Parameters, spec: Spec, x: Value) -> Value:
    """XLA takes a float to the nearest integer that its dtype has, and a NaN to 0."""
    if x.dtype not in FLOATS or spec.dtype in ("bool", *FLOATS) or spec.dtype not in DTYPES:
        return x
    limits = np.iinfo(spec.dtype)
    if spec.dtype == "int64" and x.dtype == "float32":  # wgpu has no constant for its limits
        return where(maths.isnan(x), 0, x)
    too_large = x >= limits.max + 1
    inside = where(too_large | maths.isnan(x), 0, maths.clip(x, limits.min, None))
    return where(too_large, limits.max, inside.cast(spec.dtype))


def _reshape(p: Parameters, spec: Spec, x: Value) -> Value:
    return x.transpose(p.get("dimensions") or range(x.ndim)).reshape(spec.shape)


def _slice(p: Parameters, _: Spec, x: Value) -> Value:
    ends = zip(p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim, strict=True)
    for axis, bounds in enumerate(ends):
        x = x.slice(axis, range(*bounds))
    return x


def _pad(p: Parameters, _: Spec, x: Value, fill: Value) -> Value:
    for axis, (before, after, between) in enumerate(p["padding_config"]):
        x = pad(x, axis, int(before), int(after), fill, int(between))
    return x


def _window_start(x: Value, axis: int, start: Value, length: int) -> Value:
    """XLA moves a window so that it lies within the axis."""
    return maths.clip(start.cast("int32"), 0, x.shape[axis] - length)


def _dynamic_slice(_: Parameters, spec: Spec, x: Value, *starts: Value) -> Value:
    for axis, (start, length) in enumerate(zip(starts, spec.shape, strict=True)):
        if length < x.shape[axis]:
            positions = _window_start(x, axis, start, length) + iota(x, [length], 0)
            x = take_axis(x, axis, positions)
    return x


def _dynamic_update_slice(
    p: Parameters, spec: Spec, x: Value, part: Value, *starts: Value
) -> Value:
    inside = x.builder.constant(True)
    for axis, (start, length) in enumerate(zip(starts, part.shape, strict=True)):
        if 0 < length < x.shape[axis]:
            offsets = iota(x, [x.shape[axis]], 0) - _window_start(x, axis, start, length)
            inside = inside & shapes.place_axes((offsets >= 0) & (offsets < length), [axis], x.ndim)
            part = take_axis(part, axis, offsets)
    return where(inside, part, x) if part.size else x


class _Windows(Selection):
    """XLA's gather and scatter: a window of the operand at each vector of start positions."""

    def __init__(
        self, x: Value, starts: Value, numbers: Any, sizes: Sequence[int], shape: Shape, drops: bool
    ) -> None:
        """`shape` is that of all the windows together. `numbers` are the dimension numbers."""
        window_axes, dropped, mapped, *batching = map(tuple, numbers)
        shared, shared_in_starts = batching or ((), ())
        outside: Outside = "drop" if drops else "clip"
        spanned = [axis for axis in range(x.ndim) if axis not in (*dropped, *shared)]
        moving = [axis for axis in spanned if axis in mapped or sizes[axis] < x.shape[axis]]
        listed = [
            *shared_in_starts,
            *(a for a in range(starts.ndim - 1) if a not in shared_in_starts),
        ]
        starts = starts.transpose((*listed, starts.ndim - 1)).cast("int32")
        index_shape = (*starts.shape[:-1], *[1] * len(moving))

        positions, inside = {}, x.builder.constant(True)
        for axis in sorted({*mapped, *moving, *dropped}):
            first = x.builder.full(index_shape, 0, "int32")
            if axis in mapped:
                column = mapped.index(axis)
                given = shapes.pick(starts, starts.ndim - 1, column).reshape(index_shape)
                first = maths.clip(given, 0, x.shape[axis] - sizes[axis])
                inside = inside & apply("equal", first, given)
            if axis in moving:
                lengths = (*starts.shape[:-1], *(sizes[each] for each in moving))
                first = first + iota(x, lengths, len(listed) + moving.index(axis))
            positions[axis] = first
        if not positions:
            raise UnsupportedError("no positions")
        if outside == "drop":  # a window that is partly outside is dropped whole
            axis = min(positions)
            positions[axis] = where(inside, positions[axis], -1)
        super().__init__(x, positions, outside, shared)

        others = [axis for axis in range(len(shape)) if axis not in window_axes]
        windowed = [*moving, *(axis for axis in spanned if axis not in moving)]
        self._places = [others[a] for a in listed]
        self._places += [window_axes[spanned.index(a)] for a in windowed]


def _gather(p: Parameters, spec: Spec, x: Value, starts: Value) -> Value:
    fills = p["mode"].name == "FILL_OR_DROP"
    windows = _Windows(x, starts, p["dimension_numbers"], p["slice_sizes"], spec.shape, fills)
    return windows.take(p["fill_value"])


def _scatter(op: str, p: Parameters, _: Spec, x: Value, starts: Value, values: Value) -> Value:
    numbers = p["dimension_numbers"]
    single = (*numbers.inserted_window_dims, *getattr(numbers, "operand_batching_dims", ()))
    lengths = (values.shape[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in single else next(lengths) for axis in range(x.ndim)]
    if op == "put" and starts.known is not None and starts.shape == (1,) and x.ndim:
        (axis,), first = numbers.scatter_dims_to_operand_dims, int(starts.known[0])
        rest_whole = all(n == x.shape[a] for a, n in enumerate(sizes) if a != axis)
        if rest_whole and 0 <= first <= x.shape[axis] - sizes[axis]:
            return overwrite(x, axis, range(first, first + sizes[axis]), values.reshape(sizes))
    windows = _Windows(x, starts, numbers, sizes, values.shape, p["mode"].name != "CLIP")
    if op == "put":
        return windows.put(values)
    return windows.combine(_SCATTERS[op], -values if op == "sub" else values)


def _round(p: Parameters, _: Spec, x: Value) -> Value:
    if p["rounding_method"].name == "TO_NEAREST_EVEN":
        return apply("round", x)
    whole = maths.truncate(x)
    return where(apply("abs", x - whole) >= 0.5, whole + maths.sign(x), whole)


def _running(op: str, p: Parameters, _: Spec, x: Value) -> Value:
    turned = [p["axis"]] if p["reverse"] else []
    return maths.accumulate(op, x.flip(turned), p["axis"]).flip(turned)


def _dot_general(p: Parameters, spec: Spec, a: Value, b: Value) -> Value:
    return maths.contract(a.cast(spec.dtype), b.cast(spec.dtype), *p["dimension_numbers"])


def _reduce(op: str, p: Parameters, _: Spec, x: Value) -> Value:
    if op in ("or", "and") and x.dtype != "bool":
        raise UnsupportedError("of integers")
    return x.reduce(_REDUCTIONS[op], p["axes"])


def _shift_right(logical: bool, _: Parameters, spec: Spec, x: Value, count: Value) -> Value:
    if logical == (x.dtype in UNSIGNED):
        return x >> count
    if not logical:
        signed = x.dtype.removeprefix("u")
        return x.cast(signed) >> count.cast(signed)
    width = 8 * np.dtype(x.dtype).itemsize
    copies_of_sign = (x >> (width - 1)) << (width - count)
    return where((count >= 0) & (count < width), (x >> count) ^ copies_of_sign, 0)


def _sort(p: Parameters, _: Spec, *x: Value) -> list[Value]:
    """By each key in turn, the last one first."""
    axis, arrays = p["dimension"], list(x)
    for key in reversed(range(p["num_keys"])):
        order = sorting_order(arrays[key], axis)
        arrays = [Along(each, axis, order, "clip").take() for each in arrays]
    return arrays


def _top_k(p: Parameters, _: Spec, x: Value) -> list[Value]:
    axis = p.get("axis", -1) % x.ndim
    order = sorting_order(x, axis, descending=True).slice(axis, range(p["k"]))
    return [Along(x, axis, order, "clip").take(), order]


_RULES: dict[str, Callable[..., Value | list[Value]]] = {
    **{f"reduce_{op}": partial(_reduce, op) for op in _REDUCTIONS},
    **{f"cum{op}": partial(_running, op) for op in ("sum", "prod", "max", "min", "logsumexp")},
    "argmax": lambda p, spec, x: maths.position_of("max", x, p["axes"][0]),
    "argmin": lambda p, spec, x: maths.position_of("min", x, p["axes"][0]),
    "convert_element_type": _convert,
    "device_put": lambda p, spec, *x: list(x),
    "optimization_barrier": lambda p, spec, *x: list(x),
    "integer_pow": lambda p, spec, x: maths.integer_power(x, p["y"]),
    "pow": lambda p, spec, x, y: maths.power(x, y.cast(x.dtype)),
    "round": _round,
    "clamp": lambda p, spec, low, x, high: maths.clip(x, low, high),
    "select_n": lambda p, spec, which, *cases: select(which, cases),
    "one_minus_square": lambda p, spec, x: (1 - x) * (x + 1),
    "bitcast_convert_type": lambda p, spec, x: x.bitcast(spec.dtype),
    "shift_right_logical": partial(_shift_right, True),
    "shift_right_arithmetic": partial(_shift_right, False),
    "sort": _sort,
    "lt_to": lambda p, spec, a, b: integer_keys(a) < integer_keys(b),
    "le_to": lambda p, spec, a, b: integer_keys(a) <= integer_keys(b),
    "top_k": _top_k,
    "broadcast_in_dim": lambda p, spec, x: shapes.place_axes(
        x, p["broadcast_dimensions"], len(spec.shape)
    ),
    "reshape": _reshape,
    "squeeze": lambda p, spec, x: x.reshape(spec.shape),
    "expand_dims": lambda p, spec, x: x.reshape(spec.shape),
    "transpose": lambda p, spec, x: x.transpose(p["permutation"]),
    "rev": lambda p, spec, x: x.flip(p["dimensions"]),
    "slice": _slice,
    "split": lambda p, spec, x: shapes.split(x, p["axis"], p["sizes"]),
    "stack": lambda p, spec, *x: shapes.stack(x, p["axis"]),
    "unstack": lambda p, spec, x: [shapes.pick(x, p["axis"], i) for i in range(x.shape[p["axis"]])],
    "tile": lambda p, spec, x: shapes.tile(x, p["reps"]),
    "concatenate": lambda p, spec, *x: concat(x, p["dimension"]),
    "pad": _pad,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "dot_general": _dot_general,
    "gather": _gather,
    "scatter": partial(_scatter, "put"),
    **{f"scatter{c}{op}": partial(_scatter, op) for op in _SCATTERS for c in "-_"},
    **_random.RULES,
    **_windows.RULES,
}
