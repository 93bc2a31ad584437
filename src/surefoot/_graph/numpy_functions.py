"""NumPy's functions as graph operations. Each takes the `Tracing`, and then NumPy's arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from surefoot._graph import maths, shapes
from surefoot._graph.builder import UnsupportedError, Value, apply, concat, where
from surefoot._graph.indexing import Along, Fancy, from_end, pad, take_flat
from surefoot._graph.maths import ELEMENTWISE
from surefoot._graph.shapes import axes_of, axis_of
from surefoot._graph.sorting import sorting_order
from surefoot._protocols.ir import FLOATS


class Tracing(Protocol):
    """Turns a function's arguments into graph values."""

    real: str

    def value(self, x: Any, dtype: Any = None) -> Value: ...

    def promoted(self, *operands: Any) -> list[Value]: ...


_RENAMED = {
    "absolute": "abs",
    "fabs": "abs",
    "power": "pow",
    "rint": "round",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    "arctan": "atan",
    "arctan2": "atan2",
    "arcsin": "asin",
    "arccos": "acos",
    "arcsinh": "asinh",
    "arccosh": "acosh",
    "arctanh": "atanh",
    "expit": "sigmoid",
}
UFUNCS: dict[str, Callable[..., Value]] = {
    **ELEMENTWISE,
    **{name: ELEMENTWISE[standard] for name, standard in _RENAMED.items()},
    "matmul": maths.matmul,
}


def _summand(t: Tracing, a: Any, dtype: Any) -> Value:
    x = t.value(a, dtype)
    return x if dtype is not None or x.dtype in FLOATS else x.cast("int64")


def _real(t: Tracing, a: Any, dtype: Any = None) -> Value:
    x = t.value(a, dtype)
    return x if x.dtype in FLOATS else x.cast("float64")


def _total(
    op: str, t: Tracing, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Value:
    x = (_real if op == "mean" else _summand)(t, a, dtype)
    axes = axes_of(axis, x.ndim)
    return maths.mean(x, axes, keepdims) if op == "mean" else x.reduce(op, axes, keepdims)


def _extreme(
    op: str, dtype: Any, t: Tracing, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Value:
    x = t.value(a, dtype)
    return x.reduce(op, axes_of(axis, x.ndim), keepdims)


def _var(
    t: Tracing,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
) -> Value:
    x = _real(t, a, dtype)
    return maths.variance(x, axes_of(axis, x.ndim), ddof, keepdims)


def _flattened(x: Value, axis: int | None) -> tuple[Value, int]:
    return (x.reshape([x.size]), 0) if axis is None else (x, axis_of(axis, x.ndim))


def _position(op: str, t: Tracing, a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    found = maths.position_of(op, *_flattened(t.value(a), axis), keepdims).cast("int64")
    return found.reshape([1] * a.ndim) if keepdims and axis is None else found


def _argsort(t: Tracing, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    """Stable, whatever the kind."""
    return sorting_order(*_flattened(t.value(a), axis)).cast("int64")


def _sort(t: Tracing, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    x, axis = _flattened(t.value(a), axis)
    return Along(x, axis, sorting_order(x, axis), "clip").take()


def _running(op: str, t: Tracing, a: Any, axis: Any = None, dtype: Any = None) -> Value:
    return maths.accumulate(op, *_flattened(_summand(t, a, dtype), axis))


def _norm(t: Tracing, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    value = _real(t, x)
    axes = axes_of(axis, value.ndim)
    if ord in (None, "fro") or (ord == 2 and len(axes) == 1):
        return apply("sqrt", (value * value).reduce("sum", axes, keepdims))
    if ord not in (1, math.inf) or len(axes) != 1:
        raise UnsupportedError(f"ord={ord}")
    return apply("abs", value).reduce("sum" if ord == 1 else "max", axes, keepdims)


def _reshaped(name: str, t: Tracing, a: Any, *arguments: Any, **named: Any) -> Value:
    """NumPy works out the shape, on an array that takes no memory."""
    if named.get("order", "C") != "C" or any(isinstance(each, str) for each in arguments):
        raise UnsupportedError("an order other than C")
    x = t.value(a)
    return x.reshape(getattr(np, name)(np.broadcast_to(0, x.shape), *arguments, **named).shape)


def _permuted(name: str, t: Tracing, a: Any, *arguments: Any, **named: Any) -> Value:
    """NumPy works out the order, on an empty array whose axes are as long as their numbers."""
    x = t.value(a)
    return x.transpose(getattr(np, name)(np.empty(range(x.ndim)), *arguments, **named).shape)


def _rearranged(name: str, t: Tracing, a: Any, *arguments: Any, **named: Any) -> Value:
    """For a function that only moves elements and adds zeros. NumPy moves their numbers."""
    x = t.value(a)
    numbers = getattr(np, name)(np.arange(1, x.size + 1).reshape(x.shape), *arguments, **named)
    return where(t.value(numbers > 0), take_flat(x, numbers - 1), 0)


def _trace(t: Tracing, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1)


def _concatenate(t: Tracing, arrays: Sequence[Any], axis: Any = 0) -> Value:
    parts = [_flattened(part, axis) for part in t.promoted(*arrays)]
    return concat([part for part, _ in parts], parts[0][1])


def _stack(t: Tracing, arrays: Sequence[Any], axis: int = 0) -> Value:
    parts = t.promoted(*arrays)
    return shapes.stack(parts, axis_of(axis, parts[0].ndim + 1))


def _hstack(t: Tracing, tup: Sequence[Any]) -> Value:
    parts = [part.reshape(part.shape or [1]) for part in t.promoted(*tup)]
    return concat(parts, int(parts[0].ndim > 1))


def _vstack(t: Tracing, tup: Sequence[Any]) -> Value:
    return concat([p.reshape((1, 1, *p.shape)[min(2, p.ndim) :]) for p in t.promoted(*tup)], 0)


def _column_stack(t: Tracing, tup: Sequence[Any]) -> Value:
    return concat([p if p.ndim > 1 else p.reshape((p.size, 1)) for p in t.promoted(*tup)], 1)


def _split(t: Tracing, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    axis = axis_of(axis, ary.ndim)
    pieces = np.split(np.arange(ary.shape[axis]), indices_or_sections)
    ends = [(piece[0], piece[-1] + 1) if len(piece) else (0, 0) for piece in pieces]
    return [ary[(*[slice(None)] * axis, slice(*pair))] for pair in ends]


def _gather(x: Value, axis: int, positions: Value) -> Value:
    return Fancy(x, {axis: positions}, adjacent=True).take()


def _pad(
    t: Tracing, array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0
) -> Value:
    x = t.value(array)
    for axis, (before, after) in enumerate(np.broadcast_to(pad_width, (x.ndim, 2)).tolist()):
        if mode == "constant" and np.ndim(constant_values) == 0:
            x = pad(x, axis, before, after, t.value(constant_values, x.dtype))
        elif mode in ("edge", "wrap", "reflect", "symmetric"):
            positions = np.pad(np.arange(x.shape[axis]), (before, after), mode)  # type: ignore[call-overload]
            x = _gather(x, axis, t.value(positions))
        else:
            raise UnsupportedError(f"mode={mode!r}")
    return x


def _take(t: Tracing, a: Any, indices: Any, axis: Any = None) -> Value:
    x, axis = _flattened(t.value(a), axis)
    return _gather(x, axis, t.value(indices))


def _take_along_axis(t: Tracing, arr: Any, indices: Any, axis: Any = -1) -> Value:
    x, axis = _flattened(t.value(arr), axis)
    positions = from_end(t.value(indices), x.shape[axis])
    shape = [n if i == axis or n > 1 else positions.shape[i] for i, n in enumerate(x.shape)]
    return Along(x.broadcast(shape), axis, positions).take()


def _repeat(t: Tracing, a: Any, repeats: Any, axis: Any = None) -> Value:
    x, axis = _flattened(t.value(a), axis)
    return _gather(x, axis, t.value(np.repeat(np.arange(x.shape[axis]), repeats)))


def _dot(t: Tracing, a: Any, b: Any) -> Value:
    x, y = t.promoted(a, b)
    if not x.ndim or not y.ndim:
        return apply("multiply", x, y)
    return maths.contract(x, y, ([x.ndim - 1], [max(0, y.ndim - 2)]))


def _outer(t: Tracing, a: Any, b: Any) -> Value:
    x, y = t.promoted(a, b)
    return apply("multiply", x.reshape((x.size, 1)), y.reshape((1, y.size)))


def _inner(t: Tracing, a: Any, b: Any) -> Value:
    return _tensordot(t, a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else _dot(t, a, b)


def _cross(t: Tracing, a: Any, b: Any) -> Value:
    x, y = t.promoted(a, b)
    if x.shape[-1:] != (3,) or y.shape[-1:] != (3,):
        raise UnsupportedError("vectors of other than 3 elements")
    return shapes.roll(x * shapes.roll(y, -1, -1) - shapes.roll(x, -1, -1) * y, -1, -1)


def _tensordot(t: Tracing, a: Any, b: Any, axes: Any = 2) -> Value:
    x, y = t.promoted(a, b)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    return maths.contract(x, y, (axes_of(left, x.ndim), axes_of(right, y.ndim)))


def _einsum(t: Tracing, subscripts: str, *operands: Any, optimize: Any = False) -> Value:
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    words = given.split(",")
    if "." in given or any(len(set(word)) < len(word) for word in words):
        raise UnsupportedError("an ellipsis or a diagonal")
    if not arrow:
        result = "".join(sorted(c for c in given if c != "," and given.count(c) == 1))
    values = t.promoted(*operands)
    x, letters = values[0], words[0]
    for n, (y, word) in enumerate(zip(values[1:], words[1:], strict=True), start=2):
        later = result + "".join(words[n:])
        both = [c for c in letters if c in word]
        groups = [c for c in both if c not in later], [c for c in both if c in later]
        summed, shared = (([*map(letters.index, g)], [*map(word.index, g)]) for g in groups)
        x = maths.contract(x, y, summed, shared)
        letters = "".join([*groups[1], *(c for c in letters + word if c not in both)])
    x = x.reduce("sum", [axis for axis, c in enumerate(letters) if c not in result])
    return x.transpose(map([c for c in letters if c in result].index, result))


def _full_like(
    t: Tracing, a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None
) -> Value:
    fill = t.value(fill_value, dtype or a.dtype)
    return fill.broadcast(a.shape if shape is None else np.atleast_1d(shape).tolist())


def _clip(
    t: Tracing, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


def _where(t: Tracing, condition: Any, x: Any, y: Any) -> Value:
    if type(x) is float and type(y) is float:
        x, y = t.value(x, t.real), t.value(y, t.real)
    else:
        x, y = t.promoted(x, y)
    return where(t.value(condition, bool), x, y)


def _nan_to_num(
    t: Tracing, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Value:
    value = t.value(x)
    if value.dtype not in FLOATS:
        return value
    largest = np.finfo(value.dtype).max
    above = t.value(largest if posinf is None else posinf, value.dtype)
    below = t.value(-largest if neginf is None else neginf, value.dtype)
    other = where(maths.isnan(value), t.value(nan, value.dtype), where(value > 0, above, below))
    return where(maths.isfinite(value), value, other)


def _round(t: Tracing, a: Any, decimals: int = 0) -> Value:
    x = t.value(a)
    if decimals and x.dtype not in FLOATS:
        raise UnsupportedError("decimals of integers")
    return maths.round_to(x, decimals)


def _diff(t: Tracing, a: Any, n: int = 1, axis: int = -1) -> Any:
    before = [slice(None)] * axis_of(axis, a.ndim)
    for _ in range(n):
        later, earlier = a[(*before, slice(1, None))], a[(*before, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: partial(_total, op) for op in ("sum", "prod", "mean")},
    **{name: partial(_extreme, op, None) for op in ("max", "min") for name in (op, f"a{op}")},
    **{f"arg{op}": partial(_position, op) for op in ("max", "min")},
    **{f"cum{op}": partial(_running, op) for op in ("sum", "prod")},
    **{name: partial(_reshaped, name) for name in ("reshape", "ravel", "squeeze", "expand_dims")},
    **{name: partial(_permuted, name) for name in ("transpose", "swapaxes", "moveaxis")},
    **{name: partial(_rearranged, name) for name in ("diag", "diagonal", "tril", "triu")},
    "count_nonzero": lambda t, a, *rest, **named: np.sum(a != 0, *rest, **named),
    "sort": _sort,
    "argsort": _argsort,
    "trace": _trace,
    "any": partial(_extreme, "max", bool),
    "all": partial(_extreme, "min", bool),
    "var": _var,
    "std": lambda *arguments, **named: apply("sqrt", _var(*arguments, **named)),
    "linalg.norm": _norm,
    "flip": lambda t, m, axis=None: t.value(m).flip(axes_of(axis, m.ndim)),
    "broadcast_to": lambda t, array, shape: t.value(array).broadcast(np.atleast_1d(shape).tolist()),
    "concatenate": _concatenate,
    "stack": _stack,
    "hstack": _hstack,
    "vstack": _vstack,
    "column_stack": _column_stack,
    "append": lambda t, arr, values, axis=None: _concatenate(t, (arr, values), axis),
    "tile": lambda t, a, reps: shapes.tile(t.value(a), np.atleast_1d(reps).tolist()),
    "split": _split,
    "roll": lambda t, a, shift, axis=None: shapes.roll(t.value(a), shift, axis),
    "pad": _pad,
    "repeat": _repeat,
    "diff": _diff,
    "take": _take,
    "take_along_axis": _take_along_axis,
    "dot": _dot,
    "inner": _inner,
    "outer": _outer,
    "cross": _cross,
    "tensordot": _tensordot,
    "einsum": _einsum,
    "where": _where,
    "clip": _clip,
    "nan_to_num": _nan_to_num,
    "round": _round,
    "copy": lambda t, a: t.value(a),
    "astype": lambda t, x, dtype: t.value(x, dtype),
    "full_like": _full_like,
    "zeros_like": lambda t, a, *arguments, **named: _full_like(t, a, 0, *arguments, **named),
    "empty_like": lambda t, a, *arguments, **named: _full_like(t, a, 0, *arguments, **named),
    "ones_like": lambda t, a, *arguments, **named: _full_like(t, a, 1, *arguments, **named),
    "shape": lambda t, a: a.shape,
    "ndim": lambda t, a: a.ndim,
    "size": lambda t, a, axis=None: a.size if axis is None else a.shape[axis],
}
