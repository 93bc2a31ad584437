"""One step of a loop as a graph of array operations: plain data, which every layer may read.

Shapes are fixed, arrays are in C order, and nothing is written in place. Operations take their
names and meanings from the array API standard, except where this module says otherwise.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from surefoot._util.arrays import HostArray

Shape: TypeAlias = tuple[int, ...]

FLOATS = ("float32", "float64")
DTYPES = ("bool", "uint8", "int8", "int16", "int32", "uint32", "int64", *FLOATS)
UNSIGNED = ("bool", "uint8", "uint32")

SOURCES = frozenset(("state", "input", "constant"))

VIEWS = frozenset(("reshape", "broadcast", "transpose", "slice", "flip", "windows"))
"""Parameters: the order of the axes for transpose, (start, step) of each axis for slice, the axes
for flip, and (axis, step, dilation) for windows. There the axis counts windows, which may overlap,
and a new last axis runs through each."""

FUNCTIONS = frozenset(
    ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "pow", "atan2")
)
ROUNDINGS = frozenset(("floor", "ceil", "round"))
PREDICATES = frozenset(("equal", "not_equal", "less", "less_equal", "isnan", "isfinite"))
ELEMENTWISE = frozenset(
    {"negative", "abs", "add", "subtract", "multiply", "divide", "fmod", "maximum", "minimum"}
    | {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", "where", "cast"}
    | {"bitwise_left_shift", "bitwise_right_shift", "bitcast"}
    | FUNCTIONS
    | ROUNDINGS
    | PREDICATES
)
"""Operands broadcast, and share a dtype. Integers divide towards zero; a zero divisor acts as 1.
A shift by a negative count, or by the width or more, shifts every bit out. A bitcast keeps the bits
and the width."""

REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
"""Each with the operation that it repeats. The parameters are the axes, which are dropped."""

# The rest:
#   concat       along the axis that is its parameter
#   matmul       (g, m, k) and (g, k, n) give (g, m, n)
#   take         rows (g, n, r) at positions (g, j) give (g, j, r)
#   scatter_add  rows (g, n, r), positions (g, j) and additions (g, j, r) give (g, n, r)
#   argsort      integers (g, n) give the int32 positions (g, n) that sort each row stably
#   loop         repeats a graph without inputs, from the state that is its operands, while the
#                first array of that state is true. Its parameters are the graph, and the number of
#                repeats or None. With a number, the second array counts them from 0, and the graph
#                may have outputs. Only `result` reads a loop.
#   result       the array, numbered by its parameter, of a loop's last state and stacked outputs
# Positions are always in range.


class Spec(NamedTuple):
    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Node(NamedTuple):
    op: str
    operands: tuple[int, ...]
    """Indices into `Graph.nodes`, all before this node's own."""
    shape: Shape
    dtype: str
    parameters: tuple[Any, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)


@dataclass(frozen=True)
class Graph:
    """(state, inputs) -> (next_state, outputs). Each of the four holds indices into `nodes`."""

    nodes: tuple[Node, ...]
    constants: Mapping[int, HostArray] = field(compare=False)
    """Their nodes hold a hash of their values."""
    state: tuple[int, ...]
    inputs: tuple[int, ...]
    next_state: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def changing(self) -> list[int]:
        """Which arrays of the state a step replaces. The others are only uploaded."""
        return [i for i, node in enumerate(self.state) if self.next_state[i] != node]

    def all_nodes(self) -> Iterator[Node]:
        """Those within its loops too."""
        for node in self.nodes:
            yield node
            if node.op == "loop":
                yield from node.parameters[0].all_nodes()

    def specs(self, node_ids: tuple[int, ...]) -> list[Spec]:
        return [self.nodes[node_id].spec for node_id in node_ids]
