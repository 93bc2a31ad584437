"""torch's core operators as graph operations. torch's own decompositions supply the others.

A rule takes a `Result` and then the operator's own arguments, under torch's names. What it returns
is cast and broadcast to that result.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from surefoot._graph import maths, shapes
from surefoot._graph.builder import UnsupportedError, Value, apply, concat, where
from surefoot._graph.indexing import (
    Along,
    Fancy,
    Selection,
    fill_where,
    overwrite,
    pad,
    put_flat,
    take_flat,
)
from surefoot._graph.maths import ELEMENTWISE
from surefoot._graph.shapes import axes_of, axis_of
from surefoot._graph.sorting import sorting_order
from surefoot._protocols.ir import FLOATS, Spec
from surefoot._util.arrays import HostArray, dtype_name
from surefoot.torch import _layers, _spatial
from surefoot.torch._result import Result

_RENAMED = {
    **maths.ABBREVIATIONS,
    "bitwise_not": "bitwise_invert",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
}


def spec_of(tensor: Any) -> Spec:
    return Spec(tuple(map(int, tensor.shape)), dtype_name(tensor))


def rule_for(op: Any) -> Callable[..., Any] | None:
    if op.namespace not in ("aten", "prims"):  # another library's "add" may do anything
        return None
    name = op.overloadpacket.__name__
    if name not in _RULES and name != "index_copy":
        name = name.removesuffix("_copy")  # here a view is the same as its copy
    if name in _RULES:
        return _RULES[name]
    standard = _RENAMED.get(name, name)
    return partial(_elementwise, standard) if standard in ELEMENTWISE else None


def _common_dtype(*operands: Any) -> str:
    def example(x: Any) -> Any:
        if not isinstance(x, Value):
            return x
        return torch.empty((0,) * bool(x.ndim), dtype=getattr(torch, x.dtype))

    return str(torch.result_type(*map(example, operands))).removeprefix("torch.")


def _elementwise(name: str, r: Result, *operands: Any) -> Value:
    dtype = r.dtype
    if dtype == "bool":  # a comparison is not made in the dtype of its result
        dtype = _common_dtype(operands[0], operands[-1])
    return ELEMENTWISE[name](*(r.of(x, dtype) for x in operands))


def _divide(r: Result, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return maths.floor_divide(r.of(a), r.of(b))
    quotient = r.of(a) / r.of(b)
    return quotient if rounding_mode is None else maths.truncate(quotient)


def _clamp(r: Result, x: Value, min: Any = None, max: Any = None) -> Value:
    return maths.clip(r.of(x), *(None if end is None else r.of(end) for end in (min, max)))


def _axes(dim: Any, x: Value) -> list[int]:
    """torch takes no axes to mean all, and allows an axis of a scalar."""
    return axes_of(None if not x.ndim or dim in (None, [], ()) else dim, x.ndim)


def _reduce(
    op: str, r: Result, x: Value, dim: Any = None, keepdim: bool = False, **_: Any
) -> Value:
    x, axes = r.of(x), _axes(dim, x)
    return maths.mean(x, axes, keepdim) if op == "mean" else x.reduce(op, axes, keepdim)


def _position(op: str, _: Result, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None or not x.ndim:
        return maths.position_of(op, x.reshape([x.size]), 0)
    return maths.position_of(op, x, axis_of(dim, x.ndim), keepdim)


def _extreme(op: str, r: Result, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Value):
        return _elementwise(f"{op}imum", r, x, dim)
    best = _reduce(op, r, x, dim, keepdim)
    return best if dim is None else (best, _position(op, r, x, dim, keepdim))


def _variance(
    r: Result, x: Value, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Value:
    return maths.variance(x, _axes(dim, x), 1 if correction is None else correction, keepdim)


def _running(op: str, r: Result, x: Value, dim: int, **_: Any) -> Value:
    return maths.accumulate(op, r.of(x), axis_of(dim, x.ndim)) if x.ndim else x


def _swap(_: Result, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.transpose(order)


def _span(x: Value, dim: int, start: Any, end: Any, step: int = 1) -> tuple[int, range]:
    return axis_of(dim, x.ndim), range(x.shape[dim])[start:end:step]


def _slice(
    _: Result, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    return x.slice(*_span(x, dim, start, end, step))


def _slice_scatter(
    r: Result,
    x: Value,
    src: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Value:
    return overwrite(x, *_span(x, dim, start, end, step), r.of(src))


def _select(r: Result, x: Value, dim: int, index: int) -> Value:
    return _slice(r, x, dim, index, index + 1 or None).reshape(r.shape)


def _select_scatter(r: Result, x: Value, src: Value, dim: int, index: int) -> Value:
    shape = list(x.shape)
    shape[dim] = 1
    return _slice_scatter(r, x, src.reshape(shape), dim, index, index + 1 or None)


def _cat(r: Result, parts: Sequence[Value], dim: int = 0) -> Value:
    filled = [part for part in parts if part.size] or parts[:1]  # an empty one may have any shape
    return concat([r.of(part) for part in filled], axis_of(dim, len(r.shape)))


def _pad(r: Result, x: Value, amounts: Sequence[int], value: float = 0) -> Value:
    for n in range(len(amounts) // 2):
        x = pad(x, x.ndim - 1 - n, amounts[2 * n], amounts[2 * n + 1], r.of(value))
    return x


def _diagonal(_: Result, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    first, second = axes_of([dim1, dim2], x.ndim)
    rows, columns = x.shape[first], x.shape[second]
    x = x.transpose((*(a for a in range(x.ndim) if a not in (first, second)), first, second))
    count = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    start = offset if offset > 0 else -offset * columns
    positions = range(start, start + count * (columns + 1), columns + 1)
    return x.reshape((*x.shape[:-2], rows * columns)).slice(x.ndim - 2, positions)


def _diagonal_scatter(r: Result, x: Value, src: Value, *place: int) -> Value:
    return put_flat(x, torch.arange(x.size).view(x.shape).diagonal(*place).numpy(), r.of(src))


def _strided_positions(
    r: Result, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> HostArray:
    """Strides count in the memory of the first operand, whose elements may lie in any order."""
    x = r.arguments[0]
    start = x.storage_offset() if storage_offset is None else storage_offset
    layouts = (x.shape, x.stride(), x.storage_offset()), (size, stride, start)
    extent = max(
        first + sum(max(0, n - 1) * step for n, step in zip(shape, steps, strict=True)) + 1
        for shape, steps, first in layouts
    )
    own, wanted = (torch.arange(extent).as_strided(*layout).numpy() for layout in layouts)
    elements = np.full(extent, -1)
    elements[own] = np.arange(own.size).reshape(own.shape)
    if (elements[wanted] < 0).any():
        raise UnsupportedError("beyond its operand")
    return np.asarray(elements[wanted])


def _validation(*_: Any) -> Value:
    raise UnsupportedError("give torch.distributions validate_args=False")


def _arange(r: Result, *bounds: Any, **_: Any) -> Value:
    return r.of(torch.arange(*bounds, dtype=getattr(torch, r.dtype)).numpy())


def _corner(x: Value, shape: Sequence[int], whole: int | None = None) -> Value:
    """An index may be shorter than what it indexes, along any axis."""
    for axis, length in enumerate(shape):
        x = x if axis == whole else x.slice(axis, range(length))
    return x


def _gather(r: Result, x: Value, dim: int, index: Value, **_: Any) -> Value:
    x, index = x.reshape(x.shape or [1]), index.reshape(index.shape or [1])
    axis = axis_of(dim, x.ndim)
    return Along(_corner(x, index.shape, axis), axis, index).take().reshape(r.shape)


def _scatter(
    r: Result, x: Value, dim: int, index: Value, src: Any, reduce: str | None = None
) -> Value:
    x, index = x.reshape(x.shape or [1]), index.reshape(index.shape or [1])
    axis, src = axis_of(dim, x.ndim), r.of(src)
    if reduce not in (None, "add") or _corner(x, index.shape, axis) is not x:
        raise UnsupportedError("other than adding or writing, over all of the other axes")
    src = _corner(src, index.shape) if src.ndim else src.broadcast(index.shape)
    along = Along(x, axis, index)
    return (along.add(src) if reduce else along.put(src)).reshape(r.shape)


def _scatter_reduce(
    r: Result, x: Value, dim: int, index: Value, src: Value, reduce: str, include_self: bool = True
) -> Value:
    op = "sum" if reduce == "mean" else reduce.removeprefix("a")
    axis, src = axis_of(dim, x.ndim), _corner(src, index.shape)
    if _corner(x, index.shape, axis) is not x:
        raise UnsupportedError("other than over all of the other axes")
    counts = Along(r.of(0, "int32").broadcast(x.shape), axis, index).add(r.of(1, "int32"))
    start = x if include_self else where(counts > 0, maths.identity_of(op, x.dtype), x)
    result = Along(start, axis, index).combine(op, src)
    if reduce != "mean":
        return result
    counts = r.of(maths.clip(counts + int(include_self), 1, None))
    return result / counts if r.dtype in FLOATS else maths.floor_divide(result, counts)


def _fancy(x: Value, indices: Sequence[Value | None]) -> Fancy:
    positions = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in ("bool", "uint8") for index in positions.values()):
        raise UnsupportedError("a mask gives no fixed shape; use torch.where")
    return Fancy(x, positions, max(positions) - min(positions) < len(positions))


def _index_put(r: Result, x: Value, indices: Any, values: Value, accumulate: bool = False) -> Value:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == "bool" and values.size == 1:
        if accumulate:
            return x + fill_where(r.of(0).broadcast(x.shape), mask, r.of(values))
        return fill_where(x, mask, r.of(values))
    fancy = _fancy(x, indices)
    return fancy.add(r.of(values)) if accumulate else fancy.put(r.of(values))


def _index_select(r: Result, x: Value, dim: int, index: Value) -> Value:
    return _fancy(x, [*[None] * axis_of(dim, x.ndim), index]).take().reshape(r.shape)


def _sort(
    _: Result, x: Value, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Value]:
    if not x.ndim:
        return [x, x.builder.constant(0)]
    axis = axis_of(dim, x.ndim)
    order = sorting_order(x, axis, descending)
    return [Along(x, axis, order, "clip").take(), order]


def _topk(r: Result, x: Value, k: int, dim: int = -1, largest: bool = True, *_: Any) -> list[Value]:
    return [_corner(each, r.shape) for each in _sort(r, x, dim, largest)]


def _view(r: Result, x: Value, shape_or_dtype: Any) -> Value:
    return x.bitcast(r.dtype).reshape(r.shape)


def _write(_: Result, x: Value, src: Value, *__: Any) -> Value:
    """The trace ends by copying into its arguments, but returns the same values too."""
    return src


def _round(r: Result, x: Value, decimals: int = 0) -> Value:
    return maths.round_to(x, decimals) if x.dtype in FLOATS else x


_SAME = ("alias", "detach", "clone", "_to_copy", "lift_fresh", "expand", "convert_element_type")
_RESHAPES = ("_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
_ZEROS = ("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_SAME, lambda r, x, *_, **__: x),
    **dict.fromkeys(_RESHAPES, lambda r, x, *_: x.reshape(r.shape)),
    **dict.fromkeys(
        (*_ZEROS, *_EMPTY),
        lambda r, *_, **__: r.of(0),
    ),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda r, *_, **__: r.of(1)),
    **dict.fromkeys(("full", "full_like", "fill"), lambda r, _, value, **__: r.of(value)),
    **dict.fromkeys(("copy", "copy_"), _write),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), lambda r, a, b: maths.matmul(a, b)),
    **dict.fromkeys(("t", "transpose"), _swap),
    **{op: partial(_reduce, op) for op in ("sum", "prod", "mean")},
    **{f"a{op}": partial(_reduce, op) for op in ("max", "min")},
    **{f"arg{op}": partial(_position, op) for op in ("max", "min")},
    **{op: partial(_extreme, op) for op in ("max", "min")},
    **{f"cum{op}": partial(_running, op) for op in ("sum", "prod")},
    "logcumsumexp": partial(_running, "logsumexp"),
    **_layers.RULES,
    **_spatial.RULES,
    "view": _view,
    "unfold": lambda r, x, dim, size, step: x.windows(axis_of(dim, x.ndim), size, step, 1),
    "sort": _sort,
    "argsort": lambda *arguments, **named: _sort(*arguments, **named)[1],
    "topk": _topk,
    "scalar_tensor": lambda r, value, **_: r.of(value),
    "arange": _arange,
    "add": lambda r, a, b, alpha=1: r.of(a) + r.of(b) * r.of(alpha),
    "sub": lambda r, a, b, alpha=1: r.of(a) - r.of(b) * r.of(alpha),
    "div": _divide,
    "round": _round,
    "sign": lambda r, x: where(maths.isnan(x), 0, x if x.dtype == "bool" else maths.sign(x)),
    "relu": lambda r, x: apply("maximum", x, 0),
    "clamp": _clamp,
    "where": lambda r, condition, yes, no: where(condition.cast("bool"), r.of(yes), r.of(no)),
    "any": lambda r, x, *rest, **named: _reduce("max", r, x.cast("bool"), *rest, **named),
    "all": lambda r, x, *rest, **named: _reduce("min", r, x.cast("bool"), *rest, **named),
    "var": _variance,
    "permute": lambda r, x, order: x.transpose(axes_of(order, x.ndim)),
    "flip": lambda r, x, axes: x.flip(axes_of(axes, x.ndim)),
    "broadcast_in_dim": lambda r, x, shape, axes: shapes.place_axes(x, axes, len(shape)),
    "roll": lambda r, x, shifts, dims=(): shapes.roll(x, shifts, dims or None),
    "slice": _slice,
    "select": _select,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "split_with_sizes": lambda r, x, sizes, dim=0: shapes.split(x, axis_of(dim, x.ndim), sizes),
    "diagonal": _diagonal,
    "diagonal_scatter": _diagonal_scatter,
    "as_strided": lambda r, x, *layout: take_flat(x, _strided_positions(r, *layout)),
    "as_strided_scatter": lambda r, x, src, *layout: put_flat(
        x, _strided_positions(r, *layout), src
    ),
    "_is_all_true": _validation,
    "cat": _cat,
    "repeat": lambda r, x, repeats: shapes.tile(x, repeats),
    "constant_pad_nd": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": partial(_scatter, reduce="add"),
    "scatter_reduce": _scatter_reduce,
    "index": lambda r, x, indices: _fancy(x, indices).take(),
    "index_put": _index_put,
    "_unsafe_index_put": _index_put,
    "index_select": _index_select,
    "embedding": lambda r, table, rows, *_: Selection(table, {0: rows}, "poison").take(),
}
