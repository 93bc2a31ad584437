"""Compares one step on a device with the interpreter on the CPU.

No fixed tolerance will do: Adam divides a gradient of pure rounding error by its own size, and a
tie can fall either way. So where the two differ, the step is run again with errors of a few dozen
roundings added to every inexact operation, in pairs of opposite sign. Each element may then
differ by a multiple of how far those errors moved it.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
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


class Check:
    """Of one step. Each run on the CPU is made once it is needed, unless it was made `ahead`."""

    def __init__(self, graph: Graph, state: Sequence[HostArray], inputs: Sequence[HostArray]):
        self._graph, self._state, self._inputs = graph, state, inputs
        self._expected: list[HostArray] = []
        self._allowed: list[HostArray] = []
        self._runs = 0
        self._longest: dict[int, int] = defaultdict(int)
        self._abandoned = False

    @contextlib.contextmanager
    def ahead(self) -> Iterator[None]:
        """Makes runs on another thread for as long as the block lasts, as a device compiles."""
        waiting = True

        def work() -> None:
            while waiting and self._runs <= 2 * _PAIRS:
                self._run_next()

        with ThreadPoolExecutor(1, "surefoot-check") as pool:
            runs = pool.submit(work)
            try:
                yield
                waiting = False
                runs.result()
            except BaseException:
                waiting, self._abandoned = False, True
                raise

    def mismatch(self, found: Sequence[HostArray]) -> Mismatch | None:
        """`found` is the device's next state, followed by its outputs."""
        if not self._runs:
            self._run_next()
        with NUMPY.in_use():
            gaps = dict(enumerate(map(_distance, found, self._expected)))
        while gaps := {i: gap for i, gap in gaps.items() if (gap > self._allowed[i]).any()}:
            if self._runs > 2 * _PAIRS:
                i = min(gaps)
                element = tuple(np.argwhere(gaps[i] > self._allowed[i])[0].tolist())
                return Mismatch(
                    i, element, found[i][element].item(), self._expected[i][element].item()
                )
            self._run_next()
        return None

    def _run_next(self) -> None:
        """The exact run, and after it one with errors."""
        trial = self._runs - 1
        make: Any = _Noise(trial // 2, (-1) ** trial) if self._runs else operation
        with NUMPY.in_use():
            interpreter = Interpreter(self._graph, NUMPY, make, self._may_repeat)
            after, outputs = interpreter.step(self._state, self._inputs)
            arrays = [np.asarray(array) for array in (*after, *outputs)]
            if not self._runs:
                self._expected, self._allowed = arrays, list(map(_least_tolerance, arrays))
            else:
                for i, moved in enumerate(map(_distance, arrays, self._expected)):
                    self._allowed[i] = np.maximum(self._allowed[i], _MARGIN * moved)
        self._runs += 1

    def _may_repeat(self, loop: Node, repeats: int) -> bool:
        if not self._runs:
            self._longest[id(loop)] = max(self._longest[id(loop)], repeats)
        return not self._abandoned and repeats <= 2 * self._longest[id(loop)] + _EXTRA_REPEATS


def _distance(a: HostArray, b: HostArray) -> HostArray:
    """Values that are not finite count as alike: GPUs do not agree on which kind they make."""
    if a.dtype.kind != "f":
        return np.where(a == b, 0, np.maximum(1, np.abs(a.astype(float) - b)))
    finite = np.isfinite(a), np.isfinite(b)
    if finite[0].all() and finite[1].all():
        return np.asarray(np.abs(np.subtract(a, b, dtype=float)))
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
        if node.op == "cast" and node.dtype not in ("bool", *FLOATS):
            return partial(self._cast, exact, np.iinfo(node.dtype))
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

    def _cast(self, exact: Operation, limits: Any, x: HostArray) -> Any:
        """Processors differ on a float that the integer cannot hold."""
        result = exact(x)
        if x.dtype.kind != "f":
            return result
        fits = (x > limits.min - 1.0) & (x < limits.max + 1.0)
        return np.where(fits, result, result.dtype.type(limits.max if self._sign > 0 else 0))

    def _draws(self, count: int) -> HostArray:
        """Of sizes from 1/2 to 1. Each call takes another stretch of the same ones, for speed."""
        if len(self._drawn) < count + _STRETCHES:
            self._drawn = self._random.random(count + _STRETCHES, np.float32) - 0.5
            self._drawn += np.copysign(0.5, self._drawn)
        start = self._random.integers(_STRETCHES)
        return self._drawn[start : start + count]
