"""Freivalds' check of tensors by a backend's own few kernels, rather than by forty of torch's."""

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from surefoot._matmul import framework, freivalds
from surefoot._matmul.floats import FORMATS, Rounding
from surefoot._matmul.recompute import entry_bound
from surefoot._protocols.backend import CompileError
from surefoot._protocols.matmul import REPORT_FIELDS, CheckBounds, FusedCheck, TensorMultiplier
from surefoot._util.arrays import Array, beside, dtype_name, namespace, to_host

_MOST_REMEMBERED = 1024
# Rows, inner dimension and columns. The kernels cut sums of this length into pieces.
_KNOWN_SHAPE = 64, 256, 32


class PlannedCheck:
    """The check of products of one layout. Where it says False, check the product another way."""

    def __init__(
        self, owner: "FusedChecks", kernels: FusedCheck, transposed: bool, repairs: bool
    ) -> None:
        self._owner, self._kernels = owner, kernels
        self.transposed = transposed
        """As in `Check`."""
        self.repairs = repairs
        """Whether `repair` applies, and is the quicker way."""

    def passes(self, a: Array, b: Array, c: Array, bias: Array | None = None) -> bool:
        x, y = (b, a) if self.transposed else (a, b)
        try:
            return not self._owner.problem and self._kernels.passes(x, y, c, bias, _seed())
        except CompileError as error:
            return self._owner.give_up(str(error))

    def repair(
        self, a: Array, b: Array, c: Array, bias: Array | None, reports: Array, slot: int
    ) -> bool:
        """Whether `FusedCheck.repair` has been queued."""
        x, y = (b, a) if self.transposed else (a, b)
        try:
            self._kernels.repair(x, y, c, bias, _seed(), reports, slot)
        except CompileError as error:
            return self._owner.give_up(str(error))
        return True


class FusedChecks:
    """Those of one device. They first prove themselves there, in each precision."""

    def __init__(self, multiplier: TensorMultiplier) -> None:
        self.problem: str | None = None
        """Why the kernels are not used."""
        self._multiplier = multiplier
        self._planned: dict[Hashable, PlannedCheck | None] = {}
        self._proven: set[Hashable] = set()

    def plan(
        self, a: Array, b: Array, c: Array, bias: Array | None, rounding: Rounding, repairs: bool
    ) -> PlannedCheck | None:
        """For stacks, matrices or columns, and a bias row. None if the kernels do not apply.

        repairs: whether `repair` is wanted, whose kernel must then be compiled and proven too.
        """
        key = rounding, repairs, _layout(a), _layout(b), _layout(c), bias is None or _layout(bias)
        try:
            return self._planned[key]
        except KeyError:
            if self.problem or "float64" in map(dtype_name, (a, b, c)):
                return None
        repairs &= bool(rounding.terms) or {dtype_name(a), dtype_name(c)} == {"float32"}
        if (precision := (a.dtype, c.dtype, rounding, repairs)) not in self._proven:
            if not self._finds_a_known_error(a, c, rounding, repairs):
                self.give_up(f"the check's kernels failed a test with a known answer on {c.device}")
                return None
            self._proven.add(precision)
        if len(self._planned) >= _MOST_REMEMBERED:
            self._planned.clear()
        self._planned[key] = planned = self._plan(a, b, c, bias, rounding, repairs)
        return planned

    def passes(self, a: Array, b: Array, c: Array, rounding: Rounding) -> bool:
        """Whether the kernels apply, and flag no row."""
        check = self.plan(a, b, c, None, rounding, repairs=False)
        return check is not None and check.passes(a, b, c)

    def give_up(self, problem: str) -> bool:
        if not self.problem:
            self.problem = problem
            self._planned.clear()
            framework.warn_of_slow_checks(problem)
        return False

    def _plan(
        self, a: Array, b: Array, c: Array, bias: Array | None, rounding: Rounding, repairs: bool
    ) -> PlannedCheck | None:
        a, b, c = map(as_stack, (a, b, c))
        if transposed := bias is None and a.shape[1] < b.shape[2]:
            a, b, c = b.mT, a.mT, c.mT
        inner, columns = b.shape[1:]
        tiny = rounding.stored.tiny
        bounds = CheckBounds(
            freivalds.tolerance(rounding, inner, columns),
            least=tiny if tiny > FORMATS["float32"].tiny else 0.0,
            coarse=bool(rounding.terms),
            entries=entry_bound(rounding, inner) if repairs else None,
        )
        kernels = self._multiplier.check_for(a, b, c, bias, bounds)
        if kernels is None:
            return None
        return PlannedCheck(self, kernels, transposed, repairs)

    def _finds_a_known_error(
        self, operand: Array, result: Array, rounding: Rounding, repairs: bool
    ) -> bool:
        """In a product of signs, which every type holds exactly."""
        (rows, inner, columns), random = _KNOWN_SHAPE, np.random.default_rng(0)
        x, y = (random.choice(np.array([-1, 1], "f"), (n, inner)) for n in (rows, columns))
        a, b = (beside(each, operand).to(operand.dtype) for each in (x, y.T.copy()))
        c = beside(x @ y.T, result).to(result.dtype)
        check = self._plan(a, b, c, None, rounding, repairs)
        if check is None or not check.passes(a, b, c):
            return False
        c[-1, -1] += inner
        if not repairs:
            return not check.passes(a, b, c)
        reports = c.new_zeros((2, REPORT_FIELDS), dtype=namespace(c).int64)
        return (
            not check.passes(a, b, c)
            and check.repair(a, b, c, None, reports, 1)
            and reports[1, :3].bool().tolist() == [True, False, False]
            and np.array_equal(to_host(c), x @ y.T)
        )


_by_backend: weakref.WeakKeyDictionary[Any, FusedChecks] = weakref.WeakKeyDictionary()


def fused_checks_of(backend: Any) -> FusedChecks:
    """Of a backend in this process whose multiplier takes tensors."""
    if backend not in _by_backend:
        _by_backend[backend] = FusedChecks(backend.multiplier())
    return _by_backend[backend]


def as_stack(x: Array) -> Array:
    """A vector is a column."""
    return x if x.ndim == 3 else x[None] if x.ndim == 2 else x[None, :, None]


def _layout(x: Array) -> Hashable:
    return x.shape, x.stride(), x.dtype, x.data_ptr() % 16


def _seed() -> int:
    return freivalds.fresh_seed() % (1 << 31)
