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
from surefoot._graph.indexing import Outside, Selection, overwrite, pad
from surefoot._graph.maths import ELEMENTWISE, iota
from surefoot._protocols.ir import Shape, Spec

_Parameters = dict[str, Any]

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
    "logistic": "sigmoid",
    "is_finite": "isfinite",
    **dict.fromkeys(("copy", "copy_p", "stop_gradient", "name", "sharding_constraint"), "positive"),
}
_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "max", "min": "min", "or": "max", "and": "min"}
_CALLS = frozenset(
    {"pjit", "jit", "closed_call", "core_call", "remat", "remat2", "checkpoint"}
    | {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}
)


def import_jaxpr(builder: Builder, closed: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, constant in zip(jaxpr.constvars, constants, strict=True):
        values[variable] = _constant(builder, constant, variable)

    def read(atom: Any) -> Value:
        return _constant(builder, atom.val, atom) if hasattr(atom, "val") else values[atom]

    for equation in jaxpr.eqns:
        name, specs = equation.primitive.name, [_spec(each) for each in equation.outvars]
        operands = [read(atom) for atom in equation.invars]
        try:
            results = _import(builder, name, equation.params, operands, specs)
        except UnsupportedError as error:
            label = f"{name} ({error})" if str(error) else name
            builder.unsupported(label)  # it may have no results
            results = [builder.unsupported(label, spec) for spec in specs]
        results = [results] if isinstance(results, Value) else results
        for variable, result, spec in zip(equation.outvars, results, specs, strict=True):
            values[variable] = result.cast(spec.dtype).broadcast(spec.shape)
    return [read(atom) for atom in jaxpr.outvars]


def _spec(variable: Any) -> Spec:
    aval = variable.aval
    dtype = str(getattr(aval, "dtype", "bool"))
    # float0 is the gradient of an integer, which holds nothing.
    dtype = "bool" if "float0" in dtype else dtype
    return Spec(tuple(getattr(aval, "shape", ())), dtype)


def _constant(builder: Builder, array: Any, variable: Any) -> Value:
    spec = _spec(variable)
    if spec.dtype.startswith("key"):
        return builder.unsupported("random keys", spec)
    return builder.constant(np.asarray(array), spec.dtype)


def _import(
    builder: Builder, name: str, p: _Parameters, x: list[Value], specs: list[Spec]
) -> Value | list[Value]:
    if name in _CALLS:
        inner = next(p[key] for key in ("jaxpr", "call_jaxpr", "fun_jaxpr") if key in p)
        return import_jaxpr(builder, inner, x)
    if name == "scan":
        return _scan(builder, p, x, specs)
    if name == "iota":
        return iota(builder.constant(0), specs[0].shape, p["dimension"], specs[0].dtype)
    if name == "platform_index":
        return builder.constant(_branch_for_cpu(p["platforms"]), specs[0].dtype)
    if name in ("empty", "empty2"):
        return builder.constant(0, specs[0].dtype)
    if any(value.dtype.startswith("key") for value in x):
        raise UnsupportedError
    if name in _RULES:
        return _RULES[name](p, specs[0], *x)
    if function := ELEMENTWISE.get(_RENAMED.get(name, name)):
        return function(*x)
    raise UnsupportedError


def _scan(builder: Builder, p: _Parameters, x: list[Value], specs: list[Spec]) -> list[Value]:
    """Fully unrolled."""
    body, length = p["jaxpr"], p["length"]
    if "num_consts" in p:
        fixed, carried = p["num_consts"], p["num_carry"]
    else:
        fixed, carried = (len(part) for part in p["ft_in"].unpack()[:2])
    constants, carry, rows = x[:fixed], x[fixed : fixed + carried], x[fixed + carried :]
    order = range(length)[:: -1 if p["reverse"] else 1]
    stacks: dict[int, list[Value]] = {}
    for i in order:
        row = [shapes.pick(each, 0, i) for each in rows]
        results = import_jaxpr(builder, body, [*constants, *carry, *row])
        carry, stacks[i] = results[:carried], results[carried:]
    if not length:
        return [*carry, *(builder.full(spec.shape, 0, spec.dtype) for spec in specs[carried:])]
    columns = zip(*(stacks[i] for i in range(length)), strict=True)
    return [*carry, *(shapes.stack(column, 0) for column in columns)]


def _branch_for_cpu(platforms: Sequence[Sequence[str] | None]) -> int:
    """The default is listed as None, or in older versions follows those that are listed."""
    suitable = (n for n, names in enumerate(platforms) if names is None or "cpu" in names)
    return next(suitable, len(platforms))


def _cond(p: _Parameters, _: Spec, which: Value, *x: Value) -> list[Value]:
    """Every branch is computed, unless the choice is fixed."""
    if which.known is not None:
        return import_jaxpr(which.builder, p["branches"][int(which.known)], x)
    branches = [import_jaxpr(which.builder, branch, x) for branch in p["branches"]]
    return [_select(which, cases) for cases in zip(*branches, strict=True)]


def _select(which: Value, cases: Sequence[Value]) -> Value:
    if which.dtype == "bool":
        return where(which, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        result = where(which >= number, case, result)
    return result


def _reshape(p: _Parameters, spec: Spec, x: Value) -> Value:
    return x.transpose(p.get("dimensions") or range(x.ndim)).reshape(spec.shape)


def _slice(p: _Parameters, _: Spec, x: Value) -> Value:
    ends = zip(p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim, strict=True)
    for axis, bounds in enumerate(ends):
        x = x.slice(axis, range(*bounds))
    return x


def _pad(p: _Parameters, _: Spec, x: Value, fill: Value) -> Value:
    for axis, (before, after, between) in enumerate(p["padding_config"]):
        x = pad(x, axis, int(before), int(after), fill, int(between))
    return x


def _window_start(x: Value, axis: int, start: Value, length: int) -> Value:
    """XLA moves a window so that it lies within the axis."""
    return maths.clip(start.cast("int32"), 0, x.shape[axis] - length)


def _take_clipped(x: Value, axis: int, positions: Value) -> Value:
    taken = Selection(x, {axis: positions}, "clip").take()
    return taken.transpose((*range(1, axis + 1), 0, *range(axis + 1, x.ndim)))


def _dynamic_slice(_: _Parameters, spec: Spec, x: Value, *starts: Value) -> Value:
    for axis, (start, length) in enumerate(zip(starts, spec.shape, strict=True)):
        if length < x.shape[axis]:
            positions = _window_start(x, axis, start, length) + iota(x, [length], 0)
            x = _take_clipped(x, axis, positions)
    return x


def _dynamic_update_slice(
    p: _Parameters, spec: Spec, x: Value, part: Value, *starts: Value
) -> Value:
    inside = x.builder.constant(True)
    for axis, (start, length) in enumerate(zip(starts, part.shape, strict=True)):
        if 0 < length < x.shape[axis]:
            offsets = iota(x, [x.shape[axis]], 0) - _window_start(x, axis, start, length)
            inside = inside & shapes.place_axes((offsets >= 0) & (offsets < length), [axis], x.ndim)
            part = _take_clipped(part, axis, offsets)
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


def _gather(p: _Parameters, spec: Spec, x: Value, starts: Value) -> Value:
    fills = p["mode"].name == "FILL_OR_DROP"
    windows = _Windows(x, starts, p["dimension_numbers"], p["slice_sizes"], spec.shape, fills)
    return windows.take(p["fill_value"])


def _scatter(op: str, p: _Parameters, _: Spec, x: Value, starts: Value, values: Value) -> Value:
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
    return windows.add(values if op == "add" else -values)


def _round(p: _Parameters, _: Spec, x: Value) -> Value:
    if p["rounding_method"].name == "TO_NEAREST_EVEN":
        return apply("round", x)
    whole = maths.truncate(x)
    return where(apply("abs", x - whole) >= 0.5, whole + maths.sign(x), whole)


def _running(op: str, p: _Parameters, _: Spec, x: Value) -> Value:
    turned = [p["axis"]] if p["reverse"] else []
    return maths.accumulate(op, x.flip(turned), p["axis"]).flip(turned)


def _dot_general(p: _Parameters, spec: Spec, a: Value, b: Value) -> Value:
    return maths.contract(a.cast(spec.dtype), b.cast(spec.dtype), *p["dimension_numbers"])


def _reduce(op: str, p: _Parameters, _: Spec, x: Value) -> Value:
    if op in ("or", "and") and x.dtype != "bool":
        raise UnsupportedError("of integers")
    return x.reduce(_REDUCTIONS[op], p["axes"])


def _while(*_: Any) -> Value:
    raise UnsupportedError("a loop inside the step needs a fixed length, as lax.scan has")


_RULES: dict[str, Callable[..., Value | list[Value]]] = {
    **{f"reduce_{op}": partial(_reduce, op) for op in _REDUCTIONS},
    **{f"cum{op}": partial(_running, op) for op in ("sum", "prod", "max", "min")},
    "argmax": lambda p, spec, x: maths.position_of("max", x, p["axes"][0]),
    "argmin": lambda p, spec, x: maths.position_of("min", x, p["axes"][0]),
    "convert_element_type": lambda p, spec, x: x,
    "device_put": lambda p, spec, *x: list(x),
    "optimization_barrier": lambda p, spec, *x: list(x),
    "integer_pow": lambda p, spec, x: maths.integer_power(x, p["y"]),
    "pow": lambda p, spec, x, y: maths.power(x, y.cast(x.dtype)),
    "round": _round,
    "clamp": lambda p, spec, low, x, high: maths.clip(x, low, high),
    "select_n": lambda p, spec, which, *cases: _select(which, cases),
    "one_minus_square": lambda p, spec, x: (1 - x) * (x + 1),
    "cond": _cond,
    "while": _while,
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
    **{f"scatter{c}{op}": partial(_scatter, op) for op in ("add", "sub") for c in "-_"},
}
