"""`matmul` and `check_product`."""

import sys
import time
from typing import Any

import numpy as np

from surefoot._devices.selection import Wanted, select
from surefoot._errors import BadTypeError, BadValueError
from surefoot._matmul import whole
from surefoot._matmul.audit import BadTile, bad_tiles
from surefoot._matmul.floats import FORMATS, Rounding, cast, summed_in
from surefoot._matmul.freivalds import project_on_host
from surefoot._matmul.job import Job, ProductReport
from surefoot._matmul.operands import Operands, common_dtype
from surefoot._matmul.output import Output, as_output, is_contiguous, overlaps
from surefoot._matmul.runner import Options, multiplier_of
from surefoot._protocols.matmul import ProductPrecision
from surefoot._util.arrays import Array, beside, dtype_name, is_tensor, namespace, on_host
from surefoot._util.blas_threads import blas_threads
from surefoot._util.eager import eager
from surefoot._util.failures import device_errors, host_errors, warn
from surefoot._util.settings import threads
from surefoot._util.validation import as_array

# One core's multiply-adds in the time that one value takes to cross PCIe.
_CROSSING = 20
_FLAGS = bool | np.bool_
_NARROW = ("float16", "bfloat16")


@eager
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
        RuntimeWarning: If a tile was repaired, for each device that the work left, and if an
            operand requires a gradient.
    """
    started = time.perf_counter()
    check_precision(precision)
    for name, flag in (("check", check), ("return_report", return_report)):
        if not isinstance(flag, _FLAGS):
            raise BadTypeError(f"{name} must be True or False, not {flag!r}")
    devices = first = None
    if out is None and not return_report and whole.suits_numpy(a, b, device):
        small = whole.by_numpy(a, b, check)
        if not isinstance(small, whole.FirstTry):
            return small
        first = small
    if any(is_tensor(x) and x.requires_grad and namespace(x).is_grad_enabled() for x in (a, b)):
        warn(
            "an operand requires a gradient, which surefoot.matmul does not pass on; use "
            "surefoot.torch.matmul, or detach the operand"
        )
    a, b = _as_operand(a, "a"), _as_operand(b, "b")
    if out is None and whole.suits_a_card(a, b):
        devices, first = whole.on_their_card(a, b, device, precision, check)
        if first and first.passed:
            product, method = first.product.values[0].contiguous(), first.product.method
            if not return_report:
                return product
            name, reason, _ = devices.describe({first.device.name: 1})
            seconds = time.perf_counter() - started
            return product, ProductReport(name, reason, method, seconds, bool(check), repairs=0)
    operands = Operands.of(a, b)
    target = None if out is None else as_output(out, operands)
    shape = operands.shape
    if target is None or is_contiguous(target):
        operands = operands.folded()
        target = None if target is None else target.reshape(operands.shape)
    devices = devices or select(device, operands.home, work=_worth(operands))
    devices.begin(_worth(operands))
    in_place = target is not None and not (overlaps(target, a) or overlaps(target, b))
    output = Output(operands, target if in_place else None)
    job = Job(devices, operands, Options(precision, bool(check)), output, first)
    with blas_threads(), host_errors():
        job.run()
        product = output.result()
        if target is not None and not in_place:  # only now, so that a failure spares the operands
            target[...] = beside(cast(product, dtype_name(target)), target)

    # As in NumPy, the product of two vectors is a scalar.
    product = product.reshape(shape)[()] if out is None else out
    return (product, job.report(time.perf_counter() - started)) if return_report else product


@eager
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
        device = select("auto", home).available()[0]
        multiplier: Any = None if device.isolated else device.host(multiplier_of)
        if multiplier and multiplier.limits(0).tensors == str(home.device):
            tensor, project = home, multiplier.project
    with blas_threads(), device_errors("the GPU") if tensor is not None else host_errors():
        return bad_tiles(operands, c, summed_in(common_dtype(a, b, c)), rounding, tensor, project)


def check_precision(precision: Any) -> None:
    if not isinstance(precision, str) or precision not in ("auto", "ieee"):
        raise BadValueError(f"precision must be 'auto' or 'ieee', not {precision!r}")


def _worth(operands: Operands) -> float:
    """The multiply-adds that a GPU would spare the CPU, less what the transfers cost."""
    count, rows, columns = operands.whole.shape
    moved = rows * columns + operands.inner * (rows + columns)
    return count * max(0, rows * operands.inner * columns - _CROSSING * threads() * moved)


def _as_operand(value: Any, name: str) -> Array:
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.core.Tracer):
        raise BadTypeError(
            f"{name} is being traced by JAX and has no values yet; use surefoot.jax.matmul"
        )
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind == "f" and dtype.itemsize > 8:
        raise BadTypeError(f"{name} is {dtype}, but products are made in at most float64")
    return as_array(value, name)
