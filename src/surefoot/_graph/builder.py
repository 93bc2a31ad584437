"""Builds graphs, with constant folding and common-subexpression and dead-code elimination."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from surefoot._errors import BadTypeError, BadValueError, SurefootError
from surefoot._graph.interpreter import operation
from surefoot._graph.numpy_library import NUMPY
from surefoot._protocols.ir import (
    DTYPES,
    FLOATS,
    PREDICATES,
    ROUNDINGS,
    UNSIGNED,
    VIEWS,
    Graph,
    Node,
    Shape,
    Spec,
)
from surefoot._util.arrays import HostArray, aligned_empty

# A constant may grow to this many values by folding. Beyond it, computing beats loading.
_FOLDED_SIZE = 1 << 12
_MOST_NODES = 100_000
_ON_BOOLEANS = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "multiply": "bitwise_and",
    "minimum": "bitwise_and",
}


class UnsupportedError(SurefootError, TypeError):
    """The step uses something that a loop cannot run."""


def about_dtype(dtype: str) -> str:
    """Names one that a step may not use."""
    advice = "float32, and leave autocast out" if "float" in dtype else "int32 or float32"
    return f"the dtype {dtype} (cast it to {advice})"


def _operator(op: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda a, b: apply(op, b, a) if swapped else apply(op, a, b)


class Value:
    """A node of a graph that is being built. Python scalar operands take its dtype."""

    __slots__ = ("builder", "dtype", "known", "ndim", "node", "node_id", "shape", "size")

    def __init__(self, builder: "Builder", index: int, node: Node, known: HostArray | None) -> None:
        self.builder, self.node_id, self.node = builder, index, node
        self.shape, self.dtype = node.shape, node.dtype
        self.ndim, self.size = len(node.shape), node.size
        self.known = known
        """Its value, if that is known at trace time."""

    @property
    def operands(self) -> list["Value"]:
        return [self.builder.values[node_id] for node_id in self.node.operands]

    __add__ = _operator("add")
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", swapped=True)
    __mul__ = _operator("multiply")
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", swapped=True)
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("less", swapped=True)
    __ge__ = _operator("less_equal", swapped=True)
    __and__ = _operator("bitwise_and")
    __or__ = _operator("bitwise_or")
    __xor__ = _operator("bitwise_xor")
    __lshift__ = _operator("bitwise_left_shift")
    __rshift__ = _operator("bitwise_right_shift")

    def __neg__(self) -> "Value":
        return apply("negative", self)

    def __invert__(self) -> "Value":
        return apply("bitwise_invert", self)

    def cast(self, dtype: str) -> "Value":
        if dtype == self.dtype:
            return self
        if self.node.op == "broadcast":
            return self.operands[0].cast(dtype).broadcast(self.shape)
        return self.builder.add("cast", [self], self.shape, dtype)

    def bitcast(self, dtype: str) -> "Value":
        if np.dtype(dtype).itemsize != np.dtype(self.dtype).itemsize:
            raise UnsupportedError(f"from {self.dtype} to {dtype}, which differ in width")
        if dtype not in FLOATS and self.dtype not in FLOATS:
            return self.cast(dtype)
        return (
            self if dtype == self.dtype else self.builder.add("bitcast", [self], self.shape, dtype)
        )

    def reshape(self, shape: Iterable[int]) -> "Value":
        shape = tuple(shape)
        if math.prod(shape) != self.size:
            raise BadValueError(f"an array of shape {self.shape} cannot be reshaped to {shape}")
        if shape == self.shape:
            return self
        if self.node.op == "reshape":
            return self.operands[0].reshape(shape)
        return self._view("reshape", shape, ())

    def broadcast(self, shape: Iterable[int]) -> "Value":
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if broadcast_shapes(self.shape, shape) != shape:
            raise BadValueError(f"an array of shape {self.shape} cannot be broadcast to {shape}")
        if math.prod(shape) == self.size:
            return self.reshape(shape)
        source = self.operands[0] if self.node.op == "broadcast" else self
        return self.builder.add("broadcast", [source], shape, self.dtype)

    def transpose(self, order: Iterable[int]) -> "Value":
        order = tuple(order)
        shape = tuple(self.shape[axis] for axis in order)
        moved = [axis for axis in order if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(shape)
        if self.node.op == "transpose":
            return self.operands[0].transpose(self.node.parameters[axis] for axis in order)
        return self._view("transpose", shape, order)

    def untranspose(self, order: Sequence[int]) -> "Value":
        """Undoes `transpose(order)`."""
        return self.transpose(order.index(axis) for axis in range(self.ndim))

    def slice(self, axis: int, positions: range) -> "Value":
        """Along one axis. The positions are within it, and may descend."""
        if positions.step < 0:
            return self.slice(axis, positions[::-1]).flip([axis])
        if len(positions) == self.shape[axis]:
            return self
        if positions and self.node.op == "concat" and self.node.parameters == (axis,):
            start, last = positions[0], positions[-1]
            for part in self.operands:
                if start >= 0 and last < part.shape[axis]:
                    return part.slice(axis, range(start, last + 1, positions.step))
                start, last = start - part.shape[axis], last - part.shape[axis]
        shape, steps = list(self.shape), [(0, 1)] * self.ndim
        shape[axis], steps[axis] = len(positions), (positions.start, positions.step)
        return self._view("slice", tuple(shape), tuple(steps))

    def flip(self, axes: Iterable[int]) -> "Value":
        axes = tuple(sorted(axis for axis in axes if self.shape[axis] > 1))
        return self._view("flip", self.shape, axes) if axes else self

    def windows(self, axis: int, size: int, step: int, dilation: int) -> "Value":
        """As many as fit along an axis. A new last axis runs through each."""
        count = max(0, (self.shape[axis] - (size - 1) * dilation - 1) // step + 1)
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :], size)
        if size == 1:
            return self.slice(axis, range(0, self.shape[axis], step)).reshape(shape)
        return self._view("windows", shape, (axis, step, dilation))

    def reduce(self, op: str, axes: Iterable[int], keep: bool = False) -> "Value":
        axes = sorted(axes)
        shape = tuple(n for axis, n in enumerate(self.shape) if axis not in axes)
        extent = math.prod(self.shape[axis] for axis in axes)
        if extent == 0:
            if op not in ("sum", "prod"):
                raise BadValueError(f"an empty axis has no {op}")
            result = self.builder.full(shape, op == "prod", self.dtype)
        elif extent == 1:
            result = self.reshape(shape)
        elif self.dtype == "bool":
            op = "max" if op in ("max", "sum") else "min"
            result = self.cast("int32").reduce(op, axes).cast("bool")
        else:
            result = self.builder.add(op, [self], shape, self.dtype, tuple(axes))
        if keep:
            return result.reshape(1 if axis in axes else n for axis, n in enumerate(self.shape))
        return result

    def _view(self, op: str, shape: Shape, parameters: tuple[Any, ...]) -> "Value":
        if self.node.op == "broadcast" and self.operands[0].size == 1:
            return self.operands[0].reshape(()).broadcast(shape)
        return self.builder.add(op, [self], shape, self.dtype, parameters)


class Builder:
    def __init__(self, outer: "Builder | None" = None) -> None:
        """With `outer`, it builds a loop's body, and leaves refusals to that builder."""
        self.values: list[Value] = []
        self._made: dict[Node, Value] = {}
        self._unsupported: dict[str, None] = {} if outer is None else outer._unsupported
        self._is_outermost = outer is None

    def source(self, op: str, spec: Spec) -> Value:
        """A new array of the state, or a new input."""
        return self._intern(Node(op, (), spec.shape, spec.dtype, (len(self.values),)), None)

    def constant(self, array: Any, dtype: str | None = None) -> Value:
        """The array is copied, so later edits do not reach the graph."""
        with np.errstate(all="ignore"):
            given = np.asarray(array)
            allocate = aligned_empty if given.size > _FOLDED_SIZE else np.empty  # for vector loads
            array = allocate(given.shape, dtype or given.dtype.name)
            array[...] = given
        if array.size > 1 and array.tobytes() == array.flat[0].tobytes() * array.size:
            return self.constant(array.flat[0]).broadcast(array.shape)
        digest = hashlib.blake2b(array.tobytes(), digest_size=16).digest()
        return self._intern(Node("constant", (), array.shape, array.dtype.name, (digest,)), array)

    def full(self, shape: Iterable[int], value: Any, dtype: str) -> Value:
        return self.constant(value, dtype).broadcast(shape)

    def add(
        self,
        op: str,
        operands: Sequence[Value],
        shape: Shape,
        dtype: str,
        parameters: tuple[Any, ...] = (),
    ) -> Value:
        """The caller has checked the shapes."""
        node = Node(op, tuple(operand.node_id for operand in operands), shape, dtype, parameters)
        if node in self._made:
            return self._made[node]
        if node.size == 0:
            return self.constant(np.zeros(shape, dtype))
        arrays = [operand.known for operand in operands]
        if op == "loop" or dtype not in DTYPES or any(array is None for array in arrays):
            return self._intern(node, None)
        if op not in VIEWS and node.size > max(_FOLDED_SIZE, *(o.size for o in operands)):
            return self._intern(node, None)
        with NUMPY.in_use():
            known = np.asarray(operation(node, NUMPY.xp)(*arrays))
        if op in VIEWS and node.size > 1:
            return self._intern(node, known)
        return self.constant(known, dtype)

    def unsupported(self, name: str, spec: Spec | None = None) -> Value:
        """Record an unsupported operation. Returns a placeholder, so that tracing finds others."""
        self._unsupported[name] = None
        return self.source("unsupported", spec or Spec((), "float32"))

    def refuse_unsupported(self) -> None:
        if self._unsupported:
            raise UnsupportedError(
                f"the step uses what loops do not support: {', '.join(self._unsupported)}"
            )

    def finish(
        self,
        state: Sequence[Value],
        inputs: Sequence[Value],
        next_state: Sequence[Value],
        outputs: Sequence[Value],
    ) -> Graph:
        live = self.needed([*state, *inputs, *next_state, *outputs])
        kept = [value for value in self.values if value.node_id in live]
        for value in kept:
            if value.dtype not in DTYPES and value.node.op != "unsupported":
                self._unsupported[about_dtype(value.dtype)] = None
        if self._is_outermost:
            self.refuse_unsupported()
        new = {value.node_id: node_id for node_id, value in enumerate(kept)}
        return Graph(
            tuple(v.node._replace(operands=tuple(new[o] for o in v.node.operands)) for v in kept),
            {
                new[v.node_id]: v.known
                for v in kept
                if v.node.op == "constant" and v.known is not None
            },
            *(tuple(new[v.node_id] for v in part) for part in (state, inputs, next_state, outputs)),
        )

    def needed(self, results: Sequence[Value]) -> set[int]:
        """The node ids of these values, and of all that they are computed from."""
        live = {value.node_id for value in results}
        for value in reversed(self.values):
            if value.node_id in live:
                live.update(value.node.operands)
        return live

    def _intern(self, node: Node, known: HostArray | None) -> Value:
        if node not in self._made:
            if len(self.values) >= _MOST_NODES:
                raise UnsupportedError(
                    f"the step has over {_MOST_NODES:,} operations once its Python loops are "
                    "unrolled; make the inner loop's body the step"
                )
            self._made[node] = Value(self, len(self.values), node, known)
            self.values.append(self._made[node])
        return self._made[node]


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise BadValueError(f"the shapes {listed} cannot be broadcast together") from None


def apply(op: str, *arguments: Any) -> Value:
    """An elementwise operation. For "where", the condition comes first."""
    builder = next(a.builder for a in arguments if isinstance(a, Value))
    alike = arguments[1:] if op == "where" else arguments
    dtypes = {a.dtype for a in alike if isinstance(a, Value)}
    if len(dtypes) != 1:
        raise BadTypeError(f"{op} needs operands of one dtype, not {sorted(dtypes)}")
    (dtype,) = dtypes
    values = [a if isinstance(a, Value) else builder.constant(a, dtype) for a in arguments]
    shape = broadcast_shapes(*(value.shape for value in values))
    # Work on a broadcast array is done once, before it is broadcast.
    values = [v.operands[0] if v.node.op == "broadcast" else v for v in values]
    if dtype == "bool" and op in ("less", "less_equal"):
        values = [value.cast("int32") for value in values]
    op = _ON_BOOLEANS.get(op, op) if dtype == "bool" else op
    result = _simplified(op, values)
    if result is None:
        inner = broadcast_shapes(*(value.shape for value in values))
        result = builder.add(op, values, inner, "bool" if op in PREDICATES else dtype)
    return result.broadcast(shape)


def _simplified(op: str, values: Sequence[Value]) -> Value | None:
    """The operand that is also the result, if there is one. Gradients are full of these."""

    def equals(value: Value, number: int) -> bool:
        return value.known is not None and value.size == 1 and value.known.item() == number

    first, last = values[0], values[-1]
    if op in ROUNDINGS and first.dtype not in FLOATS:
        return first
    if op == "abs" and first.dtype in UNSIGNED:
        return first
    if op == "where" and (equals(first, 0) or equals(first, 1)):
        return values[1] if equals(first, 1) else last
    if op in ("multiply", "divide", "pow") and equals(last, 1):
        return first
    if op in ("add", "subtract") and equals(last, 0):
        return first
    if (op == "multiply" and equals(first, 1)) or (op == "add" and equals(first, 0)):
        return last
    return None


def where(condition: Value, yes: Any, no: Any) -> Value:
    return apply("where", condition, yes, no)


def concat(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    kinds = {(p.ndim, p.shape[:axis], p.shape[axis + 1 :], p.dtype) for p in parts}
    if len(kinds) > 1:
        listed = ", ".join(str(part.node.spec) for part in parts)
        raise BadValueError(f"{listed} cannot be joined along axis {axis}")
    parts = [part for part in parts if part.shape[axis]] or [first]
    if len(parts) == 1:
        return parts[0]
    shape = (*first.shape[:axis], sum(p.shape[axis] for p in parts), *first.shape[axis + 1 :])
    return first.builder.add("concat", parts, shape, first.dtype, (axis,))
