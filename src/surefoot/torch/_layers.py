"""Rules for attention, and for the operators that every training step is full of.

torch could decompose most of them, but that takes longer than the rest of a trace. Its attention
would also get other strides, on which a later `view` may depend.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from surefoot._graph import maths
from surefoot._graph.builder import UnsupportedError, Value, apply, where
from surefoot._graph.shapes import axes_of
from surefoot.torch._result import Result

_GELU_SLOPE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715


def _axis(x: Value, dim: int) -> list[int]:
    return axes_of(dim if x.ndim else None, x.ndim)


def _softmax(_: Result, x: Value, dim: int, *__: Any) -> Value:
    powers = apply("exp", x - x.reduce("max", _axis(x, dim), keep=True))
    return powers / powers.reduce("sum", _axis(x, dim), keep=True)


def _log_softmax(_: Result, x: Value, dim: int, *__: Any) -> Value:
    x = x - x.reduce("max", _axis(x, dim), keep=True)
    return x - apply("log", apply("exp", x).reduce("sum", _axis(x, dim), keep=True))


def _softmax_backward(_: Result, grad: Value, y: Value, dim: int, *__: Any) -> Value:
    return y * (grad - (grad * y).reduce("sum", _axis(y, dim), keep=True))


def _log_softmax_backward(_: Result, grad: Value, y: Value, dim: int, *__: Any) -> Value:
    return grad - apply("exp", y) * grad.reduce("sum", _axis(y, dim), keep=True)


def _addmm(r: Result, x: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    product = maths.matmul(a, b) * r.of(alpha)
    return product + x * r.of(beta) if beta else product


def _lerp(r: Result, start: Value, end: Value, weight: Any) -> Value:
    start, end, weight = r.of(start), r.of(end), r.of(weight)
    gap = end - start
    return where(apply("abs", weight) < 0.5, start + weight * gap, end - (1 - weight) * gap)


def _gate(x: Value, approximate: str) -> Value:
    """gelu(x) is x (1 + this) / 2."""
    if approximate == "tanh":
        return apply("tanh", (x + x * x * x * _GELU_CUBE) * _GELU_SLOPE)
    return apply("erf", x * math.sqrt(0.5))


def _gelu_backward(_: Result, grad: Value, x: Value, approximate: str = "none") -> Value:
    gate = _gate(x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * (x * x * (3 * _GELU_CUBE) + 1)
    else:
        slope = apply("exp", x * x * -0.5)
    return grad * (gate + 1 + x * slope * _GELU_SLOPE) * 0.5


def _layer_norm(
    _: Result, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    axes = range(x.ndim - len(shape), x.ndim)
    mean = maths.mean(x, axes, keep=True)
    scale = 1 / apply("sqrt", maths.variance(x, axes, 0, keep=True) + eps)
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return [y if bias is None else y + bias, mean, scale]


def _layer_norm_backward(
    _: Result,
    grad: Value,
    x: Value,
    shape: Sequence[int],
    mean: Value,
    scale: Value,
    weight: Value | None,
    *__: Any,
) -> list[Value]:
    rows, axes = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    y = (x - mean) * scale
    inner = grad if weight is None else grad * weight
    centred = inner - maths.mean(inner, axes, True) - y * maths.mean(inner * y, axes, True)
    return [centred * scale, (grad * y).reduce("sum", rows), grad.reduce("sum", rows)]


def _weight_norm_backward(
    _: Result, grad: Value, direction: Value, length: Value, norms: Value, dim: int
) -> list[Value]:
    others = [axis for axis in range(grad.ndim) if axis != dim]
    along = (grad * direction).reduce("sum", others, keep=True) / norms
    return [length / norms * (grad - direction * (along / norms)), along]


def _shrink_backward(_: Result, grad: Value, x: Value, threshold: float) -> Value:
    return where(apply("abs", x) <= threshold, 0, grad)


def _turned(x: Value) -> Value:
    return x.transpose((0, 1, 3, 2))


def _for_each_head(x: Value, heads: int) -> Value:
    """Several heads of queries may share one of keys and values."""
    batch, own, *rest = x.shape
    copies = x.reshape((batch, own, 1, *rest)).broadcast((batch, own, heads // own, *rest))
    return copies.reshape((batch, heads, *rest))


def _attention_weights(
    query: Value,
    key: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value, Value, float]:
    """The weights, the logarithm of each row's divisor, and the scale. A masked row is zero."""
    if dropout_p:
        raise UnsupportedError("with dropout")
    scale = query.shape[3] ** -0.5 if scale is None else scale
    scores = maths.matmul(query, _turned(_for_each_head(key, query.shape[1]))) * scale
    if attn_mask is not None:
        scores = scores + attn_mask.cast(scores.dtype)
    if is_causal:
        rows, columns = (maths.iota(scores, scores.shape, axis) for axis in (2, 3))
        scores = where(columns <= rows, scores, -math.inf)
    most = scores.reduce("max", [3], keep=True)
    masked = ~maths.isfinite(most) & (most < 0)
    most = where(masked, 0, most)
    powers = apply("exp", scores - most)
    total = where(masked, 1, powers.reduce("sum", [3], keep=True))
    return powers / total, (most + apply("log", total)).reshape(scores.shape[:3]), scale


def _attention(
    _: Result, query: Value, key: Value, value: Value, *options: Any, **named: Any
) -> list[Value]:
    weights, logarithms, _scale = _attention_weights(query, key, *options, **named)
    return [maths.matmul(weights, _for_each_head(value, query.shape[1])), logarithms]


def _attention_backward(_: Result, grad: Value, *arguments: Any, **named: Any) -> list[Value]:
    """The builder finds that the weights are those of the forward pass."""
    query, key, value, output, _logarithms, *options = arguments
    weights, _logarithms, scale = _attention_weights(query, key, *options, **named)
    (batch, heads, *_rest), shared = query.shape, key.shape[1]

    def summed(x: Value) -> Value:
        return x.reshape((batch, shared, heads // shared, *x.shape[2:])).reduce("sum", [2])

    of_weights = maths.matmul(grad, _turned(_for_each_head(value, heads)))
    of_scores = weights * (of_weights - (grad * output).reduce("sum", [3], keep=True)) * scale
    return [
        maths.matmul(of_scores, _for_each_head(key, heads)),
        summed(maths.matmul(_turned(of_scores), query)),
        summed(maths.matmul(_turned(weights), grad)),
    ]


def _older_attention_backward(result: Result, *arguments: Any, **named: Any) -> list[Value]:
    """torch 2.2 passes the CPU's kernel the arguments of CUDA's, which has ragged batches too."""
    return _attention_backward(result, *arguments[:6], *arguments[10:12], **named)


RULES: dict[str, Callable[..., Any]] = {
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "addmm": _addmm,
    "addcmul": lambda r, x, a, b, value=1: r.of(x) + r.of(value) * r.of(a) * r.of(b),
    "addcdiv": lambda r, x, a, b, value=1: r.of(x) + r.of(value) * r.of(a) / r.of(b),
    "lerp": _lerp,
    "threshold_backward": lambda r, grad, x, threshold: where(x <= threshold, 0, grad),
    "gelu": lambda r, x, approximate="none": x * 0.5 * (_gate(x, approximate) + 1),
    "gelu_backward": _gelu_backward,
    "_weight_norm_interface_backward": _weight_norm_backward,
    **dict.fromkeys(("softshrink_backward", "hardshrink_backward"), _shrink_backward),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "_scaled_dot_product_flash_attention_backward": _older_attention_backward,
}
