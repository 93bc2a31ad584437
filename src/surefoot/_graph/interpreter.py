"""Runs a graph one operation at a time, on any library that follows the array API."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from surefoot._protocols.ir import FLOATS, REDUCTIONS, SOURCES, VIEWS, Graph, Node
from surefoot._protocols.loop import ArrayLibrary
from surefoot._util import heartbeat
from surefoot._util.arrays import Array, HostArray

Operation: TypeAlias = Callable[..., Array]
_Make: TypeAlias = Callable[[Node, Any], Operation]
_MayRepeat: TypeAlias = Callable[[Node, int], bool]

# A recording holds about this many operations: enough to hide the cost of replaying it.
_RECORDED_OPERATIONS, _MOST_RECORDED_OPERATIONS = 1000, 100_000
_RECORDED_BYTES = 16 << 20
# A guess for a loop whose length depends on the data.
_USUAL_REPEATS = 10


def operation(node: Node, xp: Any) -> Operation:
    """The function from a node's operands to its value."""
    function = _operation(node, xp)
    if node.dtype == "uint32" and xp.uint32 == xp.int64 and node.op not in (*VIEWS, "result"):
        return lambda *operands: function(*operands) & 0xFFFFFFFF
    return function


def _operation(node: Node, xp: Any) -> Operation:
    op, shape, parameters = node.op, node.shape, node.parameters
    dtype = getattr(xp, node.dtype)
    if op in ("sum", "prod"):
        add_up = getattr(xp, op)
        return lambda x: add_up(x, axis=parameters, dtype=dtype)
    if op in REDUCTIONS or op == "flip":
        along = getattr(xp, op)
        return lambda x: along(x, axis=parameters)
    if op == "slice":
        key = tuple(
            slice(start, start + count * step, step)
            for (start, step), count in zip(parameters, shape, strict=True)
        )
        return lambda x: x[key]
    if op == "windows":
        axis, step, dilation = parameters
        span = (shape[-1] - 1) * dilation + 1
        return lambda x: xp.windows(x, axis, span, step)[..., ::dilation]
    if op in ("divide", "fmod") and node.dtype not in FLOATS:

        def divide(a: Array, b: Array) -> Array:
            b = xp.where(b == 0, xp.ones_like(b), b)
            return xp.fmod(a, b) if op == "fmod" else (a - xp.fmod(a, b)) // b

        return divide
    if op == "sigmoid" and not hasattr(xp, op):
        return lambda x: xp.reciprocal(xp.exp(-x) + xp.ones_like(x))
    special: dict[str, Operation] = {
        "reshape": lambda x: xp.reshape(x, shape),
        "broadcast": lambda x: xp.broadcast_to(x, shape),
        "transpose": lambda x: xp.permute_dims(x, parameters),
        "concat": lambda *parts: xp.concat(parts, axis=parameters[0]),
        "cast": lambda x: xp.astype(x, dtype),
        "bitcast": lambda x: xp.bitcast(x, node.dtype),
        "argsort": lambda x: xp.astype(xp.argsort(x, stable=True), dtype),
        "result": lambda arrays: arrays[parameters[0]],
        "take": xp.take_rows,
        "scatter_add": xp.add_rows,
    }
    return special.get(op) or getattr(xp, op)


def _always(loop: Node, repeats: int) -> bool:
    return True


def node_function(
    node: Node, library: ArrayLibrary, make: _Make = operation, may_repeat: _MayRepeat = _always
) -> Operation:
    """As `operation`, for a loop too. The options are those of `Interpreter`."""
    if node.op != "loop":
        return make(node, library.xp)
    body = Interpreter(node.parameters[0], library, make, may_repeat)
    return partial(body.repeat, library.xp, node.parameters[1], partial(may_repeat, node))


class Interpreter:
    """`make` gives each node's function, so that a check can add rounding errors of its own.

    Those errors can keep a loop from converging, so `may_repeat` can end one. It is given the
    loop's node and the repeats so far.
    """

    def __init__(
        self,
        graph: Graph,
        library: ArrayLibrary,
        make: _Make = operation,
        may_repeat: _MayRepeat = _always,
    ) -> None:
        self._graph = graph
        self._start: list[Array] = [None] * len(graph.nodes)
        for node_id, constant in graph.constants.items():
            self._start[node_id] = library.upload(constant)
        last_use = {o: node_id for node_id, node in enumerate(graph.nodes) for o in node.operands}
        for node_id in (*graph.next_state, *graph.outputs):
            last_use.pop(node_id, None)
        self._program = [
            (
                node_id,
                node_function(node, library, make, may_repeat),
                node.operands,
                [o for o in node.operands if last_use.get(o) == node_id],
            )
            for node_id, node in enumerate(graph.nodes)
            if node.op not in SOURCES
        ]

    def step(
        self, state: Sequence[Array], inputs: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """The results may share memory with the arguments and with each other."""
        graph, values = self._graph, self._start.copy()
        for node_id, array in zip(graph.state + graph.inputs, (*state, *inputs), strict=True):
            values[node_id] = array
        for node_id, function, operands, dead in self._program:
            values[node_id] = function(*[values[o] for o in operands])
            for operand in dead:
                values[operand] = None
        return [values[p] for p in graph.next_state], [values[p] for p in graph.outputs]

    def repeat(
        self, xp: Any, length: int | None, may_repeat: Callable[[int], bool], *start: Array
    ) -> list[Array]:
        """A loop of fixed length reads no value, and so can be recorded."""
        state, done = list(start), 0
        stacks = _stacks(xp, self._graph, self._graph.outputs, length or 0)
        while (state[0] and may_repeat(done)) if length is None else done < length:
            state, outputs = self.step(state, ())
            for stack, output in zip(stacks, outputs, strict=True):
                stack[done] = output
            done += 1
            heartbeat.beat()
        return [*state, *stacks]


def _stacks(xp: Any, graph: Graph, node_ids: tuple[int, ...], steps: int) -> list[Array]:
    return [
        xp.zeros((steps, *shape), dtype=getattr(xp, dtype))
        for shape, dtype in graph.specs(node_ids)
    ]


def _operations(graph: Graph) -> float:
    """How many a step takes: infinity if that depends on the data."""
    loops = [node.parameters for node in graph.nodes if node.op == "loop"]
    return len(graph.nodes) + sum(
        (length or math.inf) * _operations(body) for body, length in loops
    )


class InterpretedRunner:
    """A `Runner`. Where the library can record its work, several steps are replayed at a time."""

    def __init__(self, graph: Graph, library: ArrayLibrary) -> None:
        self._graph, self._library = graph, library
        with library.in_use():
            self._interpreter = Interpreter(graph, library)
        self._changing = graph.changing
        self._state: list[Array] = []
        self._recordings: dict[int, tuple[Callable[[], None], list[Array], list[Array]]] = {}
        streamed = sum(8 * graph.nodes[node_id].size for node_id in graph.inputs + graph.outputs)
        operations = _operations(graph)
        self._fits_recording = operations <= _MOST_RECORDED_OPERATIONS
        self._batch_steps = max(
            1, min(int(_RECORDED_OPERATIONS / (operations + 1)), _RECORDED_BYTES // (streamed + 1))
        )
        self.method = f"interpreted in {library.name}"

    def load(self, state: Sequence[HostArray]) -> None:
        with self._library.in_use():
            if self._recordings:  # which refer to these very arrays
                for own, array in zip(self._state, state, strict=True):
                    own[...] = self._library.upload(array)
            else:
                self._state = [self._library.upload(array) for array in state]

    def advance(
        self, steps: int, inputs: Sequence[HostArray]
    ) -> tuple[list[HostArray], list[HostArray]]:
        library = self._library
        with library.in_use():
            xs = [library.upload(x) for x in inputs]
            ys = self._stacks(self._graph.outputs, steps)
            if self._fits_recording and library.can_record():
                self._replay(steps, xs, ys)
                self.method = f"interpreted in {library.name}, recorded and replayed"
            else:
                self._recordings.clear()
                self._state = self._run(steps, self._state, xs, ys)
                self.method = f"interpreted in {library.name}"
            graph = self._graph
            state = [self._download(self._state[i], graph.state[i]) for i in self._changing]
            return state, list(map(self._download, ys, graph.outputs))

    def _download(self, array: Array, node_id: int) -> HostArray:
        return self._library.download(array).astype(self._graph.nodes[node_id].dtype, copy=False)

    def _stacks(self, node_ids: tuple[int, ...], steps: int) -> list[Array]:
        return _stacks(self._library.xp, self._graph, node_ids, steps)

    def _run(self, steps: int, state: list[Array], xs: list[Array], ys: list[Array]) -> list[Array]:
        for step in range(steps):
            state, outputs = self._interpreter.step(state, [x[step] for x in xs])
            for y, output in zip(ys, outputs, strict=True):
                y[step] = output
            heartbeat.beat()
        return state

    def _replay(self, steps: int, xs: list[Array], ys: list[Array]) -> None:
        done = 0
        while done < steps:
            count = self._batch_steps if steps - done >= self._batch_steps else 1
            replay, own_xs, own_ys = self._recordings.get(count) or self._record(count)
            for own, x in zip(own_xs, xs, strict=True):
                own[...] = x[done : done + count]
            replay()
            for y, own in zip(ys, own_ys, strict=True):
                y[done : done + count] = own
            done += count

    def _record(self, count: int) -> tuple[Callable[[], None], list[Array], list[Array]]:
        if not self._recordings:
            self._state = [self._copy(array) for array in self._state]
        state, changing, copy, run = self._state, self._changing, self._copy, self._run
        xs, ys = self._stacks(self._graph.inputs, count), self._stacks(self._graph.outputs, count)

        def work() -> None:
            after = run(count, state, xs, ys)
            # Copied first, since one array's next value may be a view of another's last.
            for i, array in [(i, copy(after[i])) for i in changing]:
                state[i][...] = array

        before = [copy(state[i]) for i in changing]
        self._recordings[count] = self._library.record(work), xs, ys
        for i, array in zip(changing, before, strict=True):
            state[i][...] = array
        return self._recordings[count]

    def _copy(self, array: Array) -> Array:
        copy = self._library.xp.zeros(array.shape, dtype=array.dtype)
        copy[...] = array
        return copy


def host_seconds(graph: Graph) -> float:
    """Roughly what a step takes in NumPy: a cost for each call, element and multiply-add."""
    nodes = graph.nodes
    computed = [node for node in nodes if node.op not in SOURCES]
    products = sum(n.size * nodes[n.operands[0]].shape[2] for n in computed if n.op == "matmul")
    elements = np.sum([n.size for n in computed if n.op not in ("reshape", "transpose")])
    loops = [node.parameters for node in computed if node.op == "loop"]
    inner = sum((length or _USUAL_REPEATS) * host_seconds(body) for body, length in loops)
    return float(1e-6 * len(computed) + 5e-10 * elements + 5e-11 * products + inner)
