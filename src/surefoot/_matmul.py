"""Checked matrix products: the public functions, and where their work runs."""

import math
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from surefoot import _progress
from surefoot._arrays import Array, beside, filled, namespace, on_host
from surefoot._blas_threads import blas_threads
from surefoot._devices import host, selection
from surefoot._devices.roster import Roster
from surefoot._devices.selection import Placement, Wanted
from surefoot._errors import (
    BadTypeError,
    BadValueError,
    DeviceFaultError,
    DeviceLostError,
    OutOfMemoryError,
    ResultTooLargeError,
)
from surefoot._inputs import as_array
from surefoot._memory import free_memory
from surefoot._product.audit import BadTile, bad_tiles
from surefoot._product.floats import FORMATS, Rounding, cast, dtype_name, summed_in
from surefoot._product.operands import Operands, common_dtype
from surefoot._product.runner import Runner, Tally, arithmetic
from surefoot._product.screen import project_on_host
from surefoot._product.tiles import Tile
from surefoot._product_protocol import ProductPrecision
from surefoot._scaling.products import Sharing, multiplier_of
from surefoot._scaling.shares import Shares, described, shares_of
from surefoot._settings import threads

# One core's multiply-adds in the time that one value takes to cross PCIe.
_CROSSING = 20
_NARROW = ("float16", "bfloat16")


@dataclass(frozen=True)
class ProductReport:
    """Where a product was made, and how it went."""

    device: str
    """If the work moved, where it ended. If several shared it, their names with commas."""
    reason: str
    """Why it ran there."""
    precision: str
    """The arithmetic of most of the work: "float32", "float64", or "float16x3" for the split."""
    seconds: float
    checked: bool
    repairs: int
    """How many times a tile was found wrong. Each was made again."""
    _shares: Shares = field(default=(), repr=False)

    @property
    def shares(self) -> dict[str, float]:
        """The part of the result that each device made."""
        return dict(self._shares) or {self.device: 1.0}


def matmul(
    a: Any,
    b: Any,
    device: Wanted = "auto",
    precision: ProductPrecision = "auto",
    check: bool = True,
    out: Any = None,
    return_report: bool = False,
) -> Any:
    """The matrix product `a @ b`, checked, and repaired where the device got it wrong.

    Shapes, types, NaN and overflow follow `numpy.matmul`. The result is float16, float32 or
    float64: a tensor on the GPU if an operand is there, and otherwise a NumPy array.

    Args:
        a: A vector, a matrix or a batch of matrices, with any strides and of any size.
        b: Likewise.
        device: A name from `surefoot.devices()`, "gpu", "auto", "all", or a list of names to
            share the work among. Only the last three let work move.
        precision: "auto" lets matrix units make a float32 product from three float16 ones, where
            that is no less accurate. "ieee" always multiplies in the type itself.
        check: False skips the check, and with it the repairs.
        out: An array or tensor of the result's shape to write into. It may be an operand. Only
            values that have passed the check are written to it.
        return_report: Return `(product, report)`. The report has `device`, `reason`, `precision`,
            `seconds`, `checked`, `repairs` and `shares`.

    Raises:
        ValueError: The shapes do not fit, or the device is not there.
        TypeError: The types cannot be multiplied, or not on the device that was named.
        SurefootError: The device failed, or kept making wrong products, and work may not move.

    Warns:
        RuntimeWarning: Once a call, if a tile was repaired or the work moved.
    """
    started = time.perf_counter()
    if not isinstance(precision, str) or precision not in ("auto", "ieee"):
        raise BadValueError(f"precision must be 'auto' or 'ieee', not {precision!r}")
    for name, flag in (("check", check), ("return_report", return_report)):
        if not isinstance(flag, bool | np.bool_):
            raise BadTypeError(f"{name} must be True or False, not {flag!r}")
    a, b = _as_operand(a, "a"), _as_operand(b, "b")
    operands = Operands.of(a, b)
    target = None if out is None else _as_output(out, operands)
    shape = operands.shape
    if target is None or _is_contiguous(target):
        operands = operands.folded()
        target = None if target is None else target.reshape(operands.shape)
    placement = selection.place(device, operands.home, _worth(operands))

    settings = operands, placement, precision, bool(check)
    job = _SharedJob(placement.roster, *settings) if placement.roster else _Job(*settings)
    with blas_threads(), arithmetic():
        if target is None or _overlaps(target, a) or _overlaps(target, b):
            product = _collect(job.tiles(), operands)
            if target is not None:  # only now, so that a failure leaves the operands as they were
                target[...] = beside(cast(product, dtype_name(target)), target)
        else:
            _write(job.tiles(), operands, target)
    if news := job.news():
        warnings.warn(news, RuntimeWarning, stacklevel=2)

    # As in NumPy, the product of two vectors is a scalar.
    product = product.reshape(shape)[()] if out is None else out
    return (product, job.report(time.perf_counter() - started)) if return_report else product


def check_product(a: Any, b: Any, c: Any) -> list[BadTile]:
    """The tiles in which `c` is not `a @ b`, allowing for rounding. Empty if `c` is right.

    Each has `batch`, `rows` and `columns`, and `c[tile.index]` is its block of up to 128 x 128.
    Rounding is that of the narrower of `c`'s type and the operands'; float16 and bfloat16 products
    are taken to be summed in float32. Tensors are checked on their GPU.
    """
    stored = str(getattr(c, "dtype", "")).removeprefix("torch.")  # before bfloat16 is widened
    a, b, c = _as_operand(a, "a"), _as_operand(b, "b"), _as_operand(c, "c")
    operands = Operands.of(a, b)
    if tuple(c.shape) != operands.shape:
        raise BadValueError(f"c has shape {tuple(c.shape)}, but a @ b has shape {operands.shape}")
    if dtype_name(c) not in FORMATS:
        raise BadTypeError(f"c must hold floating-point numbers, not {dtype_name(c)}")
    if operands.whole.size == 0:
        return []
    summed = FORMATS["float64" if operands.dtype == dtype_name(c) == "float64" else "float32"]
    rounding = Rounding(summed, FORMATS[stored] if stored in _NARROW else summed)

    tensor, project = None, project_on_host
    home = operands.home if on_host(c) else c
    if not on_host(home):
        device = selection.place("auto", home, 0).device
        multiplier = None if device.isolated else device.host(multiplier_of)
        if multiplier and multiplier.limits(0).tensors == str(home.device):
            tensor, project = home, multiplier.project
    with blas_threads(), arithmetic():
        return bad_tiles(operands, c, summed_in(common_dtype(a, b, c)), rounding, tensor, project)


class _Job:
    """Takes a product's tiles from one device, and under "auto" from the next if that fails."""

    def __init__(
        self, operands: Operands, placement: Placement, precision: ProductPrecision, check: bool
    ) -> None:
        self._operands, self._placement = operands, placement
        self._precision, self._check = precision, check
        self._tally = Tally()
        self._moved = False

    def tiles(self) -> Iterator[tuple[Tile, Array]]:
        whole, done = self._operands.whole, 0
        pending = deque([whole] if whole.size and self._operands.inner else [])
        while pending:
            try:
                runner = self._runner()
                for tile, values in runner.drain(pending):
                    yield tile, values
                    del values  # the next tile needs its memory
                    done += tile.size
                    _progress.advance(done, whole.size)
            except (DeviceFaultError, DeviceLostError, OutOfMemoryError) as error:
                self._move(error)

    def news(self) -> str | None:
        repairs, news = self._tally.repairs, []
        if repairs:
            times = f"{len(repairs)} times, first " * (len(repairs) > 1)
            news.append(f"a matrix product was wrong and was repaired ({times}on {repairs[0]})")
        if self._moved:
            news.append(
                f"{self._placement.reason}; went on with {self._placement.device.info.name}"
            )
        return "; ".join(news) or None

    def report(self, seconds: float) -> ProductReport:
        methods, placement = self._tally.methods, self._placement
        method = methods.most_common(1)[0][0] if methods else summed_in(self._operands.dtype)
        name, repairs = placement.device.info.name, len(self._tally.repairs)
        return ProductReport(name, placement.reason, method, seconds, self._check, repairs)

    def _runner(self) -> Runner:
        device = self._placement.device
        name, multiplier = device.info.name, device.host(multiplier_of)
        settings = self._precision, self._check, self._tally
        runner = Runner(name, multiplier, self._operands, *settings, device.isolated)
        if runner.limits.float64 or self._operands.dtype != "float64":
            return runner
        if not self._placement.movable:
            raise BadTypeError(
                f"{name} has no float64; convert the operands to float32, or use device='auto'"
            )
        reason = f"{self._placement.reason}; then " * self._moved + f"{name} has no float64"
        self._placement = Placement(host.cpu(), reason, True, failed=self._placement.failed)
        return self._runner()

    def _move(self, error: Exception) -> None:
        left = self._placement
        name = left.device.info.name
        if isinstance(error, DeviceFaultError) and left.movable and name != "cpu":
            # Another backend might reach the same faulty card.
            refuge: Placement | None = Placement(
                host.cpu(), str(error), True, failed=left.failed | {name}
            )
        else:
            refuge = selection.after_failure(left, error)
        if refuge is None:
            raise error
        self._placement, self._moved = refuge, True


class _SharedJob(_Job):
    """Takes them from several devices at once."""

    def __init__(
        self,
        roster: Roster,
        operands: Operands,
        placement: Placement,
        precision: ProductPrecision,
        check: bool,
    ) -> None:
        super().__init__(operands, placement, precision, check)
        self._sharing = Sharing(roster, operands, precision, check)
        self._tally = self._sharing.tally

    def tiles(self) -> Iterator[tuple[Tile, Array]]:
        return self._sharing.tiles()

    def news(self) -> str | None:
        losses = [f"{loss}; went on with the other devices" for loss in self._sharing.losses]
        return "; ".join(filter(None, [super().news(), *losses])) or None

    def report(self, seconds: float) -> ProductReport:
        report, sharing = super().report(seconds), self._sharing
        if not (shares := shares_of(sharing.work)):
            return report
        notes = [*described(shares, self._placement.roster), *sharing.notes, *sharing.losses]
        names = ", ".join(name for name, _ in shares)
        return replace(
            report, device=names, reason="; ".join([report.reason, *notes]), _shares=shares
        )


def _worth(operands: Operands) -> float:
    """The multiply-adds that a GPU would spare the CPU, less what the transfers cost."""
    count, rows, columns = operands.whole.shape
    moved = rows * columns + operands.inner * (rows + columns)
    return count * max(0, rows * operands.inner * columns - _CROSSING * threads() * moved)


def _collect(tiles: Iterator[tuple[Tile, Array]], operands: Operands) -> Array:
    """The product in a new array; or in the device's own, if one tile is all of it."""
    home, shape, dtype = operands.home, operands.shape, operands.dtype
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    if on_host(home) and needed > 1 << 28 and needed > free_memory():
        raise ResultTooLargeError(
            f"a product of shape {shape} takes {needed / 1e9:.1f} GB, and "
            f"{free_memory() / 1e9:.1f} GB are free; pass a numpy.memmap as `out`"
        )
    product = None
    for tile, values in tiles:
        if tile == operands.whole:
            product = _contiguous(beside(cast(values, dtype), home)).reshape(shape)
            continue
        if product is None:
            product = _empty(shape, dtype, home)
        operands.stack_of(product).write(tile, values)
        del values
    return filled(shape, 0, dtype, home) if product is None else product


def _write(tiles: Iterator[tuple[Tile, Array]], operands: Operands, target: Array) -> None:
    if operands.inner == 0:
        target[...] = 0
    for tile, values in tiles:
        operands.stack_of(target).write(tile, cast(values, operands.dtype))
        del values


def _empty(shape: tuple[int, ...], dtype: str, home: Array) -> Array:
    if on_host(home):
        return np.empty(shape, dtype)
    return home.new_empty(shape, dtype=getattr(namespace(home), dtype))


def _is_contiguous(array: Array) -> bool:
    return bool(array.flags.c_contiguous if on_host(array) else array.is_contiguous())


def _contiguous(array: Array) -> Array:
    return np.ascontiguousarray(array) if on_host(array) else array.contiguous()


def _as_operand(value: Any, name: str) -> Array:
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind == "f" and dtype.itemsize > 8:
        raise BadTypeError(f"{name} is {dtype}, but products are made in at most float64")
    return as_array(value, name)


def _as_output(out: Any, operands: Operands) -> Array:
    """A view of `out`: never a copy."""
    torch = sys.modules.get("torch")
    if not isinstance(out, np.ndarray) and not (torch and isinstance(out, torch.Tensor)):
        raise BadTypeError(f"out must be a NumPy array or a tensor, not {type(out).__name__}")
    if dtype_name(out) not in ("float16", "float32", "float64"):
        raise BadTypeError(f"out must be float16, float32 or float64, not {dtype_name(out)}")
    if tuple(out.shape) != operands.shape:
        raise BadValueError(
            f"out has shape {tuple(out.shape)}, but a @ b has shape {operands.shape}"
        )
    if not on_host(out):
        tensor: Any = out
        return tensor.detach().numpy() if tensor.device.type == "cpu" else tensor.detach()
    if not out.flags.writeable:
        raise BadValueError("out is read-only")
    return np.asarray(out)


def _overlaps(x: Array, y: Array) -> bool:
    """Whether they may share memory."""
    if on_host(x) or on_host(y):
        return on_host(x) and on_host(y) and np.may_share_memory(x, y)
    (p, m), (q, n) = (
        (s.data_ptr(), s.nbytes()) for s in (x.untyped_storage(), y.untyped_storage())
    )
    return bool(x.device == y.device and p < q + n and q < p + m)
