"""Runs a graph in NumPy as the Python loop that one would write for it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from surefoot._graph.interpreter import node_function
from surefoot._graph.numpy_library import NUMPY
from surefoot._graph.python_source import PythonSource, listed
from surefoot._protocols.ir import FLOATS, SOURCES, VIEWS, Graph, Node, Shape
from surefoot._util import heartbeat
from surefoot._util.arrays import HostArray

# On scalars an operator takes a tenth of its function's time.
_OPERATORS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "negative": "-{}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
}
# Python's parser refuses deeply nested brackets.
_LONGEST_EXPRESSION = 200
_NAME = re.compile(r"v\d+")


class NumpyRunner:
    """A `Runner`."""

    method = "interpreted in NumPy"

    def __init__(self, graph: Graph) -> None:
        self._graph, self._changing = graph, graph.changing
        self._steps = _Writer(graph).function()
        self._state: Sequence[Any] = ()

    def load(self, state: Sequence[HostArray]) -> None:
        self._state = [array[()] for array in state]

    def advance(
        self, steps: int, inputs: Sequence[HostArray]
    ) -> tuple[list[HostArray], list[HostArray]]:
        specs = self._graph.specs(self._graph.outputs)
        stacks: list[HostArray] = [np.empty((steps, *shape), dtype) for shape, dtype in specs]
        with NUMPY.in_use():
            self._state = self._steps(steps, self._state, inputs, stacks)
        heartbeat.beat()
        return [NUMPY.download(self._state[i]) for i in self._changing], stacks


class _Term(NamedTuple):
    """A node's elements, perhaps in another shape than its own."""

    text: str
    shape: Shape
    steady: bool = False
    """Whether it is named before the loop, as it is the same at every step."""


class _Writer:
    """A value that is read once stays within its reader's expression, so that NumPy can reuse its
    memory. A reshape is left to its readers, which often undo it."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._source = graph, PythonSource()
        self._before: list[str] = []
        self._body: list[str] = []
        self._terms: dict[int, _Term] = {}

    def function(self) -> Callable[..., Any]:
        graph, terms = self._graph, self._terms
        changing = {graph.state[i]: graph.next_state[i] for i in graph.changing}
        readers = Counter(operand for node in graph.nodes for operand in node.operands)
        readers.update([*changing.values(), *graph.outputs])
        for n, node in enumerate(graph.nodes):
            if node.op in SOURCES:
                name = self._source.name_of(graph.constants[n]) if n in graph.constants else f"v{n}"
                terms[n] = _Term(name, node.shape, node.op != "input" and n not in changing)
                continue
            term = terms[node.operands[0]] if node.op == "reshape" else self._term(node)
            if not term.text.isidentifier() and (
                readers[n] > 1 or node.op == "loop" or len(term.text) > _LONGEST_EXPRESSION
            ):
                self._body.append(f"v{n} = {term.text}")
                term = term._replace(text=f"v{n}")
            terms[n] = term
        self._body += [f"y{i}[i] = {self._value(n)}" for i, n in enumerate(graph.outputs)]
        if changing:
            after = ", ".join(map(self._value, changing.values()))
            self._body.append(f"{', '.join(f'v{n}' for n in changing)} = {after}")
        state = listed(f"v{n}" for n in graph.state)
        loop = "for i in range(steps):"
        if graph.inputs:
            loop = f"for i, {', '.join(f'v{n}' for n in graph.inputs)} in zip(range(steps), *xs):"
        return self._source.function(
            ["steps", "state", "xs", "ys"],
            [
                f"{state} = state",
                f"{listed(f'y{i}' for i in range(len(graph.outputs)))} = ys",
                *self._before,
                loop,
                *(f"    {line}" for line in _with_deletions(self._body) or ["pass"]),
                f"return {state}",
            ],
        )

    def _term(self, node: Node) -> _Term:
        if node.op == "matmul" and node.shape[0] == 1:
            (_, rows, inner), columns = self._graph.nodes[node.operands[0]].shape, node.shape[2]
            down, across = (() if length == 1 else (length,) for length in (rows, columns))
            a, b = map(self._value, node.operands, [(*down, inner), (inner, *across)])
            return _Term(f"({a} @ {b})", (*down, *across))
        operands = [self._value(operand) for operand in node.operands]
        template = _OPERATORS.get(node.op)
        template = "{} / {}" if node.op == "divide" and node.dtype in FLOATS else template
        if template:
            if not node.shape:  # where a scalar is quicker than an array of no dimensions
                steady = (self._terms[operand].steady for operand in node.operands)
                pairs = zip(operands, steady, strict=True)
                operands = [self._hoisted(f"{x}[()]") if is_steady else x for x, is_steady in pairs]
            return _Term(f"({template.format(*operands)})", node.shape)
        text = f"{self._source.name_of(node_function(node, NUMPY))}({', '.join(operands)})"
        steady_view = node.op in VIEWS and self._terms[node.operands[0]].steady
        return _Term(self._hoisted(text) if steady_view else text, node.shape, steady_view)

    def _value(self, node_id: int, shape: Shape | None = None) -> str:
        """By default in the node's own shape."""
        term = self._terms[node_id]
        shape = self._graph.nodes[node_id].shape if shape is None else shape
        if shape == term.shape:
            return term.text
        text = f"{term.text}.reshape({shape})" if shape else f"{term.text}.flat[0]"
        return self._hoisted(text) if term.steady else text

    def _hoisted(self, text: str) -> str:
        self._before.append(f"s{len(self._before)} = {text}")
        return f"s{len(self._before) - 1}"


def _with_deletions(lines: list[str]) -> list[str]:
    """Each value is dropped after the last line that reads it."""
    made = {line.partition(" = ")[0] for line in lines[:-1]}
    result = []
    for line in reversed(lines):
        if dead := made.intersection(_NAME.findall(line)):
            made -= dead
            result.append(f"del {', '.join(sorted(dead))}")
        result.append(line)
    return result[::-1]
