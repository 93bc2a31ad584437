"""A spread of loops: every operation in every dtype, and steps that take each kind of schedule."""

import numpy as np

from surefoot._graph import control
from surefoot._graph.builder import Builder, apply
from surefoot._graph.maths import matmul
from surefoot._graph.windows import Window, convolve, max_pool
from surefoot._loop.frontend import Flat, Frontend
from surefoot._loop.program import trace
from surefoot._protocols import ir

_UNARY = {"negative", "abs", "bitwise_invert", "isnan", "isfinite"}
_UNARY |= ir.ROUNDINGS | (ir.FUNCTIONS - {"pow", "atan2"})
_FOR_FLOATS = ir.FUNCTIONS | ir.ROUNDINGS | {"isnan", "isfinite"}
_FOR_BITS = {op for op in ir.ELEMENTWISE if op.startswith("bitwise_")}
_FOR_NUMBERS = {"negative", "abs", "subtract", "divide", "fmod"}
_FOR_NUMBERS |= {"bitwise_left_shift", "bitwise_right_shift"}
_WORDS = ("int32", "uint32", "float32")
_DTYPES = [dtype for dtype in ir.DTYPES if dtype != "float64"]


def graphs():
    """(name, graph) pairs."""
    for dtype in _DTYPES:
        yield f"operations-{dtype}", _every_operation(dtype)
    yield "convolution", _convolution()
    for width in (8, 200_000):
        yield f"inner-loops-{width}", _inner_loops(width)
    frontend = Frontend()
    for step, state, x in _steps():
        flat = Flat.of(frontend, state, "state"), Flat.of(frontend, x, "input")
        yield step.__name__, trace(frontend, step, *flat).graph


def _every_operation(dtype):
    builder = Builder()
    x, y = (builder.source(source, ir.Spec((4, 40), dtype)) for source in ("state", "input"))
    unfit = _FOR_BITS if dtype == "float32" else _FOR_FLOATS
    unfit = unfit | {"where", "cast", "bitcast"} | (_FOR_NUMBERS if dtype == "bool" else set())
    results = [
        apply(op, x) if op in _UNARY else apply(op, x, y) for op in sorted(ir.ELEMENTWISE - unfit)
    ]
    results += [x.cast(other) for other in _DTYPES]
    if dtype in _WORDS:
        results += [x.bitcast(other) for other in _WORDS]
    results += [x.reduce(op, [1]) for op in ir.REDUCTIONS]
    return builder.finish([x], [y], [apply("where", x < y, x, y)], results)


def _convolution():
    """Tiles of several sizes, which read their operands through windows."""
    builder = Builder()
    x, w, wide = (
        builder.source("state", ir.Spec(shape, "float32"))
        for shape in ((64, 30, 17, 17), (50, 30, 3, 3), (2000, 2000))
    )
    y = convolve(x, w, [Window(3, 2, 1, 1)] * 2, [range(4)] * 3)
    state = [x, w, wide]
    return builder.finish(state, [], state, [max_pool(y, {2: Window(2, 2)})[0], matmul(wide, wide)])


def _inner_loops(width):
    """A while loop within a scan: as the whole step, or as one dispatch among others."""
    builder = Builder()
    x, stack = (builder.source("state", ir.Spec(s, "float32")) for s in ((width,), (6, 5)))

    def halve(inner, fixed, state):
        return [state[1].reduce("max", [0]) > 1, state[1] / 2], []

    def accumulate(inner, fixed, now):
        total = control.while_loop(halve, [], [inner.constant(True), now[0] + now[1]])[1]
        return [total], [total]

    results = control.scan(builder, accumulate, [], [x.slice(0, range(5))], [stack], 6)
    return builder.finish([x, stack], [], [x * 2, results[1]], [])


def _steps():
    def ones(*shape):
        return np.ones(shape, np.float32)

    matrix = np.arange(200 * 200, dtype=np.float32).reshape(200, 200)

    def pendulum(state, _):
        """One small kernel, which repeats within a dispatch."""
        angle, speed = state
        return (angle + 0.01 * speed, speed - 0.01 * np.sin(angle)), None

    def power_iteration(v, _):
        """Several small stages, with barriers between them."""
        w = matrix @ v
        return w / np.linalg.norm(w), w.max()

    def recurrence(h, x):
        """Repeats, with a state too large for workgroup memory."""
        h = np.tanh(h + x)
        return h - h.mean(), None

    def heat(grid, _):
        """Wide, with windows and mirrored indices."""
        edged = np.pad(grid, 1)
        return edged[2:, 1:-1] + edged[:-2, 1:-1] + np.roll(grid, 1, 1) + grid[::-1], None

    def training(weights, batch):
        """Many dispatches, with long sums and the tiled product."""
        (first, second), (x, labels) = weights, batch
        hidden = np.maximum(x @ first, 0)
        scores = hidden @ second
        chances = np.exp(scores - scores.max(1, keepdims=True))
        error = chances / chances.sum(1, keepdims=True) - (labels[:, None] == np.arange(10))
        back = error @ second.T * (hidden > 0)
        return (first - x.T @ back, second - hidden.T @ error), (back * back).sum()

    def lookups(table, rows):
        """Gathers, scatters and infinite constants."""
        table = table.copy()
        np.add.at(table, rows, table[rows[::-1]])
        return table, np.where(table > 0, table, -np.inf).argmax(1)

    def rows_apart(w, x):
        """Stages that several workgroups share, and a long sort."""
        hidden = np.tanh(x @ w)
        hidden -= hidden.mean(1, keepdims=True)
        return w - x.T @ hidden, np.sort(x[:, :5], None)

    yield rows_apart, ones(64, 64), ones(128, 64)
    yield pendulum, (ones(), ones()), None
    yield power_iteration, ones(200), None
    yield recurrence, ones(5000), ones(5000)
    yield heat, ones(700, 700), None
    yield training, (ones(512, 512), ones(512, 10)), (ones(256, 512), np.zeros(256, np.int32))
    yield lookups, ones(50, 8), np.zeros(20, np.int32)
