"""Compares one step on a device with the interpreter on the CPU.

No fixed tolerance will do: Adam divides a gradient of pure rounding error by its own size, and a
tie can fall either way. So where the two differ, the step is run again with errors of a few dozen
roundings added to every inexact operation, in pairs of opposite sign. Each element may then
differ by a multiple of how far those errors moved it.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from surefoot._graph.interpreter import Interpreter, Operation, operation
from surefoot._graph.numpy_library import NUMPY
from surefoot._protocols.ir import FLOATS, FUNCTIONS, Graph, Node
from surefoot._util.arrays import HostArray

# The roundings added to each operation, the multiple of their effect that is allowed, and the
# pairs of runs with them.
_NOISE, _MARGIN, _PAIRS = 32, 8, 4
# With those errors, a loop is ended after twice its own repeats and this many more.
_EXTRA_REPEATS = 8
_STRETCHES = 1 << 12
_SUMS = frozenset(("sum", "matmul", "scatter_add"))
_INEXACT = FUNCTIONS | _SUMS | {"add", "subtract", "multiply", "divide", "fmod", "prod"}


class Mismatch(NamedTuple):
    array: int
    """An index into the next state followed by the outputs."""
    element: tuple[int, ...]
    found: Any
    expected: Any


def find_mismatch(
    graph: Graph,
    state: Sequence[HostArray],
    inputs: Sequence[HostArray],
    found: Sequence[HostArray],
) -> Mismatch | None:
    """`found` is the device's next state, followed by its outputs."""

    longest: dict[int, int] = defaultdict(int)

    def may_repeat(exact: bool, loop: Node, repeats: int) -> bool:
        if exact:
            longest[id(loop)] = max(longest[id(loop)], repeats)
        return repeats <= 2 * longest[id(loop)] + _EXTRA_REPEATS

    def run(make: Any) -> list[HostArray]:
        interpreter = Interpreter(graph, NUMPY, make, partial(may_repeat, make is operation))
        after, outputs = interpreter.step(state, inputs)
        return [np.asarray(array) for array in (*after, *outputs)]

    with NUMPY.in_use():
        expected = run(operation)
        gaps = [_distance(a, b) for a, b in zip(found, expected, strict=True)]
        allowed = [_least_tolerance(array) for array in expected]
        for trial in range(2 * _PAIRS + 1):
            wrong = [i for i, gap in enumerate(gaps) if (gap > allowed[i]).any()]
            if not wrong:
                return None
            if trial < 2 * _PAIRS:
                noisy = run(_Noise(trial // 2, (-1) ** trial))
                for i in wrong:
                    allowed[i] = np.maximum(allowed[i], _MARGIN * _distance(noisy[i], expected[i]))
    first = wrong[0]
    element = tuple(np.argwhere(gaps[first] > allowed[first])[0].tolist())
    return Mismatch(first, element, found[first][element].item(), expected[first][element].item())


def _distance(a: HostArray, b: HostArray) -> HostArray:
    """Values that are not finite count as alike: GPUs do not agree on which kind they make."""
    if a.dtype.kind != "f":
        return np.where(a == b, 0, np.maximum(1, np.abs(a.astype(float) - b)))
    finite = np.isfinite(a), np.isfinite(b)
    apart = np.where(finite[0] | finite[1], np.inf, 0)
    return np.where(finite[0] & finite[1], np.abs(a.astype(float) - b), apart)


def _least_tolerance(expected: HostArray) -> HostArray:
    if expected.dtype.kind != "f":
        return np.zeros(expected.shape)
    limits = np.finfo(expected.dtype)
    size = np.where(np.isfinite(expected), np.abs(expected), 0).astype(float)
    # GPUs flush subnormal numbers, whose square roots are this large.
    return np.asarray(_NOISE * limits.eps * size + np.sqrt(limits.tiny))


class _Noise:
    """Makes operations that add errors. With the other sign, a seed gives the opposite errors."""

    def __init__(self, seed: int, sign: int) -> None:
        self._random, self._sign = np.random.default_rng(seed), sign
        self._drawn = np.zeros(0, np.float32)

    def __call__(self, node: Node, xp: Any) -> Operation:
        exact = operation(node, xp)
        if node.op not in _INEXACT or node.dtype not in FLOATS:
            return exact
        limits = np.finfo(node.dtype)
        unit = self._sign * _NOISE * float(limits.eps)

        def perturbed(*operands: HostArray) -> Any:
            result = exact(*operands)
            error = np.asarray(
                np.abs(exact(*map(np.abs, operands)) if node.op in _SUMS else result)
            )
            if node.op in ("sin", "cos"):  # an error in reducing the angle is not relative
                error += np.abs(operands[0]) / _NOISE
            np.fmin(error, limits.max, out=error)  # so that an infinity stays what it is
            error *= unit
            error *= self._draws(node.size).reshape(node.shape)
            error += result
            return error

        return perturbed

    def _draws(self, count: int) -> HostArray:
        """Of sizes from 1/2 to 1. Each call takes another stretch of the same ones, for speed."""
        if len(self._drawn) < count + _STRETCHES:
            self._drawn = self._random.random(count + _STRETCHES, np.float32) - 0.5
            self._drawn += np.copysign(0.5, self._drawn)
        start = self._random.integers(_STRETCHES)
        return self._drawn[start : start + count]
