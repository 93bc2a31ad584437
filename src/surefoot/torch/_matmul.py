"""`surefoot.matmul` as an autograd function."""

from typing import Any

import torch

from surefoot._devices.selection import Wanted
from surefoot._errors import BadTypeError
from surefoot._matmul import functions
from surefoot._matmul.operands import Operands
from surefoot._protocols.matmul import ProductPrecision
from surefoot._util.eager import eager


@eager
def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    device: Wanted = "auto",
    precision: ProductPrecision = "auto",
) -> torch.Tensor:
    """`torch.matmul`, with the product and its gradients' products made by `surefoot.matmul`.

    The result is on the operands' device, wherever `device` has it computed.
    """
    for name, operand in (("a", a), ("b", b)):
        if not isinstance(operand, torch.Tensor):
            raise BadTypeError(f"{name} must be a tensor, not {type(operand).__name__}")
    # Its errors name the shapes as they were given.
    Operands.of(*(torch.empty(x.shape, dtype=x.dtype, device="meta") for x in (a, b)))
    x, y = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    product: torch.Tensor = _Product.apply(x, y, (device, precision))  # type: ignore[no-untyped-call, unused-ignore]
    product = product.squeeze(-2) if a.ndim == 1 else product
    return product.squeeze(-1) if b.ndim == 1 else product


class _Product(torch.autograd.Function):
    """Of matrices, or batches of them that broadcast."""

    @staticmethod
    def forward(a: Any, b: Any, options: Any) -> Any:
        product = torch.as_tensor(functions.matmul(a.detach(), b.detach(), *options))
        # Detached, as autograd forbids changing a function's result in place if it is a view.
        return product.to(b.device if a.is_cpu else a.device, torch.result_type(a, b)).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        a, b, ctx.options = inputs
        ctx.layouts = [(x.shape, x.device, x.dtype) for x in (a, b)]
        # As in torch, an operand that no gradient needs is not kept, and may change.
        of_a, of_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if of_b else None, b if of_a else None)
        ctx.save_for_forward(a, b)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (grad,), (a, b) = grads, ctx.saved_tensors
        (a_shape, *like_a), (b_shape, *like_b) = ctx.layouts
        of_a = of_b = None
        if ctx.needs_input_grad[0]:
            of_a = matmul(grad, b.mT, *ctx.options).sum_to_size(a_shape).to(*like_a)
        if ctx.needs_input_grad[1]:
            if len(b_shape) == 2:  # one product, rather than a gradient for each matrix of a batch
                a, grad = a.flatten(0, -2), grad.flatten(0, -2)
            of_b = matmul(a.mT, grad, *ctx.options).sum_to_size(b_shape).to(*like_b)
        return of_a, of_b, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        a, b = ctx.saved_tensors
        pairs = (tangents[0], b), (a, tangents[1])
        return sum(matmul(x, y, *ctx.options) for x, y in pairs if x is not None and y is not None)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> Any:
        *operands, options = inputs
        a, b = (
            x[None] if axis is None else x.movedim(axis, 0)
            for x, axis in zip(operands, in_dims, strict=False)
        )
        ndim = max(a.ndim, b.ndim)
        a, b = (x[(slice(None), *[None] * (ndim - x.ndim))] for x in (a, b))
        return matmul(a, b, *options), 0
