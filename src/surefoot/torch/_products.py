"""Each of torch's product operators as stacks of matrices, checked on their device."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from surefoot._matmul import framework
from surefoot._matmul.floats import FORMATS, Rounding, cast, summed_in
from surefoot._matmul.framework import ProductCounts
from surefoot._matmul.freivalds import project_on_host
from surefoot._matmul.tiles import Tile
from surefoot._util import settings
from surefoot._util.arrays import dtype_name, to_host
from surefoot._util.failures import warn

_DEVICES = ("cpu", "cuda", "mps", "xpu")
_TRIES_ON_THE_DEVICE = 2


@dataclass(frozen=True)
class Call:
    """One call of an operator. `run` makes it as torch would."""

    run: Callable[[], Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    counts: Sequence[ProductCounts]

    def count(self, outcome: str) -> None:
        for counts in self.counts:
            setattr(counts, outcome, getattr(counts, outcome) + 1)

    def unchecked(self) -> Any:
        self.count("uncheckable")
        return self.run()

    def can_be_checked(self) -> bool:
        tensors = [each for each in self.args if isinstance(each, torch.Tensor)]
        last = tensors[-1]
        if last.is_cuda and torch.cuda.is_current_stream_capturing():
            warn("matrix products in a CUDA graph are not checked, as a graph cannot wait")
            return False
        return last.device.type in _DEVICES and all(
            each.layout == torch.strided and not each.is_nested and dtype_name(each) in FORMATS
            for each in tensors
        )

    def verify(self, a: Any, b: Any, multiply: Callable[[], Any], bias: Any = None) -> Any:
        """Returns what `multiply` does, which should be `a @ b + bias`, repaired if it is not.

        The device has been idle since the last check, so the product is started first.
        """
        side = _side_stream(a) if a.is_cuda else None
        c = multiply()
        if not self.can_be_checked():
            self.count("uncheckable")
            return c
        x, y, z = (_stack(each) for each in (a, b, c))
        row = None if bias is None else bias.reshape(1, 1, -1)
        rounding = _rounding(a, c)
        # A product on the matrix units ends before the check's launches do.
        with side.after_operands() if side and not rounding.terms else contextlib.nullcontext():
            passes = framework.quick_check(x, y, rounding, _project, row)
        if not passes(z):
            if row is not None:  # as one more term of each sum
                x = torch.cat([x, x.new_ones((*x.shape[:2], 1))], 2)
                y = torch.cat([y, row.expand(len(y), 1, -1)], 1)
            if not framework.has_finite_values(x, y):
                self.count("uncheckable")
                return c
            tiles = _repair(x, y, z, rounding)
            if tiles:
                self.count("repaired")
                on_cpu = len(tiles) > _TRIES_ON_THE_DEVICE
                framework.warn_of_repair(str(c.device), _stack(a), _stack(b), tiles[0], on_cpu)
        self.count("checked")
        return c


class _SideStream:
    """Runs the half of a check that needs only the operands while their product is being made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = None
        self._operands_ready = torch.cuda.Event()

    def mark_operands(self) -> None:
        self._operands_ready.record(torch.cuda.current_stream(self._device))

    @contextlib.contextmanager
    def after_operands(self) -> Iterator[None]:
        """The caller waits for the device before it drops any tensor that was used here."""
        if settings.queues(on_rocm=bool(torch.version.hip)) < 2:
            yield
            return
        # With priority, its small kernels do not wait for all of the product's blocks to start.
        self._stream = self._stream or torch.cuda.Stream(self._device, priority=-1)
        self._stream.wait_event(self._operands_ready)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)


_side_streams = threading.local()


def _side_stream(operand: Any) -> _SideStream:
    """This thread's for the operand's card, marked with the work that is queued so far."""
    streams, name = vars(_side_streams), str(operand.get_device())
    side: _SideStream = streams.get(name) or streams.setdefault(name, _SideStream(operand.device))
    side.mark_operands()
    return side


def _repair(x: Any, y: Any, z: Any, rounding: Rounding) -> list[Tile]:
    def on_the_device(*operands: Any) -> Any:
        p, q = (torch.as_tensor(each, device=z.device).to(z.dtype) for each in operands)
        product = torch.matmul(p, q)
        return product if z.is_cuda else to_host(product)

    ways = [on_the_device] * _TRIES_ON_THE_DEVICE + [framework.on_the_cpu]
    if z.is_cuda:
        return framework.repair(x, y, z, rounding, _project, ways)
    a, b, c = map(to_host, (x, y, z))  # as the device may lack float64
    tiles = framework.repair(a, b, c, rounding, project_on_host, ways)
    for tile in map(tuple, tiles):
        z[tile] = torch.from_numpy(c[tile].copy()).to(z.device)
    return tiles


def _stack(x: Any) -> Any:
    """A vector is a column."""
    return x if x.ndim == 3 else x[None] if x.ndim == 2 else x[None, :, None]


def _project(x: Any, vectors: Any) -> Any:
    """In no less precision than the product was made in. float16 lacks the range."""
    multiply = torch.bmm if x.shape[0] == vectors.shape[0] else torch.matmul  # which costs more
    if x.is_cuda and x.dtype == torch.bfloat16:  # as widening x would take longer than this
        return multiply(x, vectors.bfloat16()).float()
    return multiply(cast(x, summed_in(dtype_name(x))), vectors)


def _rounding(a: Any, c: Any) -> Rounding:
    """What torch's settings allow for a product of these types on this device."""
    backends: Any = torch.backends
    flags = backends.cuda.matmul if a.is_cuda else getattr(backends.mkldnn, "matmul", None)
    operands, summed = dtype_name(a), None
    if operands == "float16" and getattr(flags, "allow_fp16_accumulation", False):
        summed = operands
    if operands == "float32" and a.device.type != "mps":
        # Before 2.9 there is one setting for every backend.
        setting = getattr(flags, "fp32_precision", None) or torch.get_float32_matmul_precision()
        lowest = "tf32" if a.is_cuda else "bfloat16"
        operands = {"tf32": "tf32", "high": "tf32", "bf16": lowest, "medium": lowest}.get(
            setting, operands
        )
    narrowed = operands if operands != dtype_name(c) else None
    return framework.rounding_of(dtype_name(c), narrowed, summed)


def _product(call: Call) -> Any:
    return call.verify(call.args[0], call.args[1], call.run)


def _sum_and_product(multiply: str, call: Call, in_place: bool, activated: bool = False) -> Any:
    """`beta * addend + alpha * a @ b`. Unless it is a layer with a bias, it takes two steps."""
    addend, a, b, *out_dtype = call.args
    alpha, beta = call.kwargs.get("alpha", 1), call.kwargs.get("beta", 1)
    out = addend if in_place else call.kwargs.get("out")
    if alpha == 1 and multiply != "addbmm" and not activated:
        if beta == 0:
            return call.verify(a, b, call.run)
        if beta == 1 and out is not addend and _is_row(addend, b):
            return call.verify(a, b, call.run, addend)
    alike = a.dtype == b.dtype and (out_dtype or addend.dtype == a.dtype)
    if not (alike and call.can_be_checked()):
        return call.unchecked()
    dtype = out_dtype[0] if out_dtype else a.dtype
    if multiply == "addbmm":
        a, b, multiply = a.permute(1, 0, 2).flatten(1), b.flatten(0, 1), "mm"
    # A product of float16 may overflow until alpha has scaled it.
    a, b = (x.to(torch.float32 if dtype == torch.float16 else dtype) for x in (a, b))
    result = call.verify(a, b, partial(getattr(torch, multiply), a, b))
    if alpha != 1:
        result *= alpha
    if beta != 0:
        result.add_(addend, alpha=beta)
    if activated and call.kwargs.get("use_gelu"):
        result = torch.nn.functional.gelu(result, approximate="tanh" if a.is_cuda else "none")
    elif activated:
        result.relu_()
    if out is None:
        return result.to(dtype)
    return (out if in_place else out.resize_(result.shape)).copy_(result)


def _is_row(addend: Any, b: Any) -> bool:
    return bool(
        b.ndim > 1 and not b.is_nested and addend.shape[-1:] == b.shape[-1:] == (addend.numel(),)
    )


def _rows(x: Any) -> Any:
    return x.reshape(-1, x.shape[-1])


def _linear(call: Call) -> Any:
    x, weight, *rest = call.args
    bias = rest[0] if rest else None
    is_layer = weight.ndim == 2 and (bias is None or _is_row(bias, weight.T))
    if not (is_layer and call.can_be_checked()):
        return call.unchecked()
    result = call.run().contiguous()
    call.verify(_rows(x), weight.T, partial(_rows, result), bias)
    return result


def _linear_backward(call: Call) -> Any:
    x, grad, weight, _ = call.args
    if not (weight.ndim == 2 and call.can_be_checked()):
        return call.unchecked()
    grads = [each if each is None else each.contiguous() for each in call.run()]
    if grads[0] is not None:
        call.verify(_rows(grad), weight, partial(_rows, grads[0]))
    if grads[1] is not None:
        call.verify(_rows(grad).T, _rows(x), lambda: grads[1])
    return tuple(grads)


class Operator(NamedTuple):
    """A product's multiply-adds are the size of one argument times an axis of another."""

    make: Callable[[Call], Any]
    left: int
    right: int
    axis: int | None = -1


def _with_addend(name: str, multiply: str, axis: int | None = -1) -> dict[str, Operator]:
    return {
        name + "_" * in_place: Operator(
            partial(_sum_and_product, multiply, in_place=in_place), 1, 2, axis
        )
        for in_place in (False, True)
    }


OPERATORS = {
    "mm": Operator(_product, 0, 1),
    "bmm": Operator(_product, 0, 1),
    "mv": Operator(_product, 0, 1, None),
    **_with_addend("addmm", "mm"),
    **_with_addend("baddbmm", "bmm"),
    **_with_addend("addbmm", "addbmm"),
    **_with_addend("addmv", "mv", None),
    "_addmm_activation": Operator(
        partial(_sum_and_product, "mm", in_place=False, activated=True), 1, 2
    ),
}
"""By name. Every other product, from `matmul` to `einsum`, is made of these."""

MPS_OPERATORS = {
    "linear": Operator(_linear, 0, 1, 0),
    "linear_backward": Operator(_linear_backward, 0, 2, 0),
}
"""Only on mps do these have kernels of their own."""
