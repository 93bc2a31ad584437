"""Each of torch's product operators as stacks of matrices, checked on their device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from surefoot._matmul import framework
from surefoot._matmul.floats import FORMATS, Rounding, cast, summed_in
from surefoot._matmul.framework import ProductCounts
from surefoot._matmul.freivalds import project_on_host
from surefoot._matmul.fused import as_stack
from surefoot._matmul.tiles import Tile
from surefoot._util.arrays import dtype_name, to_host
from surefoot._util.failures import warn
from surefoot.torch._cards import card_of

_DEVICES = ("cpu", "cuda", "mps", "xpu")
_TYPES = {getattr(torch, name) for name in FORMATS}
_CUDA_FLAGS = torch.backends.cuda.matmul
_TRIES_ON_THE_DEVICE = 2
# Whether cuBLAS can make a float32 result of 16-bit operands, on the matrix units.
_WIDENS = "dtype" in torch.ops.aten.mm.overloads() and not torch.version.hip


class Call(NamedTuple):
    """One call of an operator. `run` makes it as torch would."""

    run: Callable[[], Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    counts: Sequence[ProductCounts]

    def record(self, outcome: str) -> None:
        for counts in self.counts:
            counts.tally[outcome] += 1

    def unchecked(self) -> Any:
        self.record("uncheckable")
        return self.run()

    def can_be_checked(self) -> bool:
        for each in self.args:
            if isinstance(each, torch.Tensor):
                if each.dtype not in _TYPES or each.layout is not torch.strided or each.is_nested:
                    return False
                last = each
        if not last.is_cuda:
            return last.device.type in _DEVICES
        if capturing := torch.cuda.is_current_stream_capturing():
            warn("matrix products in a CUDA graph are not checked")
        return not capturing

    def verify(self, a: Any, b: Any, c: Any, bias: Any = None) -> Any:
        """Returns c, which should be `a @ b + bias`, and is repaired if it is not."""
        if not self.can_be_checked() or _is_one_of(c, a, b):
            self.record("uncheckable")
            return c
        rounding, card = _rounding(a, c), card_of(c)
        if card:
            card.poll()
        if card and (fused := card.checks.plan(a, b, c, bias, rounding, card.may_repair)):
            if fused.repairs and card.queue(fused, a, b, c, bias, self.counts):
                return c
            passed = fused.passes(a, b, c, bias)
        else:
            row = None if bias is None else bias.reshape(1, 1, -1)
            x, y, z = map(as_stack, (a, b, c))
            passed = framework.quick_check(x, y, z, rounding, _project, row)
        if passed:
            self.record("checked")
        else:
            self._examine(as_stack(a), as_stack(b), as_stack(c), bias, rounding)
        return c

    def _examine(self, a: Any, b: Any, c: Any, bias: Any, rounding: Rounding) -> None:
        """For stacks of which some rows were flagged."""
        x, y = a, b
        if bias is not None:  # as one more term of each sum
            x = torch.cat([a, a.new_ones((*a.shape[:2], 1))], 2)
            y = torch.cat([b, bias.reshape(1, 1, -1).expand(len(b), 1, -1)], 1)
        if not framework.has_finite_values(x, y):
            self.record("uncheckable")
            return
        tiles = _repair(x, y, c, rounding)
        self.record("checked")
        if tiles:
            self.record("repaired")
            if card := card_of(c):
                card.may_repair = False
            fault = framework.describe_fault(str(c.device), a.shape, b.shape, tiles[0])
            framework.warn_of_repair(fault, on_cpu=len(tiles) > _TRIES_ON_THE_DEVICE)


def _is_one_of(result: Any, a: Any, b: Any) -> bool:
    """Whether `out` has overwritten an operand."""
    return result.data_ptr() in (a.data_ptr(), b.data_ptr())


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


def _project(x: Any, vectors: Any) -> Any:
    """In no less precision than the product was made in. float16 lacks the range."""
    multiply = torch.bmm if x.shape[0] == vectors.shape[0] else torch.matmul  # which costs more
    if x.is_cuda and x.dtype == torch.bfloat16:  # as widening x would take longer than this
        return multiply(x, vectors.bfloat16()).float()
    return multiply(cast(x, summed_in(dtype_name(x))), vectors)


def _rounding(a: Any, c: Any) -> Rounding:
    """What torch's settings allow for a product of these types on this device."""
    operands, stored, summed = dtype_name(a), dtype_name(c), None
    flags: Any = _CUDA_FLAGS if a.is_cuda else getattr(torch.backends.mkldnn, "matmul", None)
    if operands == "float16" and getattr(flags, "allow_fp16_accumulation", False):
        summed = operands
    if operands == "float32" and not a.is_mps:
        # Before 2.9 there is one setting for every backend.
        setting = getattr(flags, "fp32_precision", None) or torch.get_float32_matmul_precision()
        lowest = "tf32" if a.is_cuda else "bfloat16"
        operands = {"tf32": "tf32", "high": "tf32", "bf16": lowest, "medium": lowest}.get(
            setting, operands
        )
    return framework.rounding_of(stored, operands if operands != stored else None, summed)


def _product(call: Call) -> Any:
    return call.verify(call.args[0], call.args[1], call.run())


def _sum_and_product(multiply: str, call: Call, in_place: bool, activated: bool = False) -> Any:
    """`beta * addend + alpha * a @ b`. Unless it is a layer with a bias, it takes two steps."""
    addend, a, b, *out_dtype = call.args
    alpha, beta = call.kwargs.get("alpha", 1), call.kwargs.get("beta", 1)
    out = addend if in_place else call.kwargs.get("out")
    if alpha == 1 and multiply != "addbmm" and not activated:
        if beta == 0:
            return call.verify(a, b, call.run())
        if beta == 1 and out is not addend and _is_row(addend, b):
            return call.verify(a, b, call.run(), addend)
    dtype = out_dtype[0] if out_dtype else a.dtype
    alike = a.dtype == b.dtype and (out_dtype or addend.dtype == dtype)
    alike = alike and (out is None or out.dtype == dtype)
    if alpha == 0 or not (alike and call.can_be_checked()):  # at 0, torch may not read a and b
        return call.unchecked()
    if multiply == "addbmm":
        a, b, multiply = a.permute(1, 0, 2).flatten(1), b.flatten(0, 1), "mm"
    # A product of float16 may overflow until alpha has scaled it.
    made_in = torch.float32 if dtype == torch.float16 else dtype
    if made_in != a.dtype and a.is_cuda and _WIDENS and multiply != "mv":
        result = call.verify(a, b, getattr(torch, multiply)(a, b, out_dtype=made_in))
    else:
        a, b = a.to(made_in), b.to(made_in)
        result = call.verify(a, b, getattr(torch, multiply)(a, b))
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
    call.verify(_rows(x), weight.T, _rows(result), bias)
    return result


def _linear_backward(call: Call) -> Any:
    x, grad, weight, _ = call.args
    if not (weight.ndim == 2 and call.can_be_checked()):
        return call.unchecked()
    grads = [each if each is None else each.contiguous() for each in call.run()]
    if grads[0] is not None:
        call.verify(_rows(grad), weight, _rows(grads[0]))
    if grads[1] is not None:
        call.verify(_rows(grad).T, _rows(x), grads[1])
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
