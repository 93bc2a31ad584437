"""Arithmetic that the importers share, written in the graph's own few operations."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from surefoot._errors import BadValueError
from surefoot._graph.builder import UnsupportedError, Value, apply, broadcast_shapes, concat, where
from surefoot._protocols import ir
from surefoot._protocols.ir import FLOATS, REDUCTIONS, UNSIGNED

_MULTIPLIED_POWERS = 16
# Where erfc's tail starts, and where it has fallen below the smallest float64.
_ERFC_TAIL, _ERFC_ZERO = 2, 28
_ERFINV = (
    (
        *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
        *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
    ),
    (
        *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
        *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
    ),
)


def isnan(x: Value) -> Value:
    return apply("isnan", x) if x.dtype in FLOATS else x.builder.full(x.shape, False, "bool")


def isfinite(x: Value) -> Value:
    return apply("isfinite", x) if x.dtype in FLOATS else x.builder.full(x.shape, True, "bool")


def identity_of(op: str, dtype: str) -> Any:
    """The value that leaves a reduction unchanged."""
    if op in ("sum", "prod") or dtype == "bool":
        return op in ("prod", "min")
    if dtype in FLOATS:
        return math.inf if op == "min" else -math.inf
    limits = np.iinfo(dtype)
    return limits.max if op == "min" else limits.min


def sign(x: Value) -> Value:
    return where(x > 0, 1, x if x.dtype in UNSIGNED else where(x < 0, -1, x))


def truncate(x: Value) -> Value:
    return where(x < 0, apply("ceil", x), apply("floor", x))


def round_to(x: Value, decimals: int) -> Value:
    return apply("round", x * 10.0**decimals) / 10.0**decimals


def clip(x: Value, low: Any, high: Any) -> Value:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def remainder(a: Value, b: Value) -> Value:
    """With the sign of the divisor, as in Python."""
    left = apply("fmod", a, b)
    return where(_overshoots(left, b), left + b, left)


def floor_divide(a: Value, b: Value) -> Value:
    left = apply("fmod", a, b)
    return apply("round", (a - left) / b) - _overshoots(left, b).cast(a.dtype)


def _overshoots(left: Value, b: Value) -> Value:
    return apply("not_equal", left, 0) & apply("not_equal", left < 0, b < 0)


def power(x: Value, y: Value) -> Value:
    exponent = None if y.known is None or y.size != 1 else y.known.item()
    if exponent is not None and abs(exponent) <= _MULTIPLIED_POWERS and exponent % 1 == 0:
        return integer_power(x, int(exponent)).broadcast(broadcast_shapes(x.shape, y.shape))
    if x.dtype not in FLOATS:
        raise UnsupportedError("an integer to a power that is not a small constant")
    if exponent == 0.5:
        return apply("sqrt", x).broadcast(broadcast_shapes(x.shape, y.shape))
    return apply("pow", x, y)


def integer_power(x: Value, n: int) -> Value:
    if n < 0:
        return 1 / integer_power(x, -n)
    if n == 0:
        return x.builder.full(x.shape, 1, x.dtype)
    half = integer_power(x, n // 2)
    return half * half * x if n % 2 else half * half


def _logaddexp(a: Value, b: Value) -> Value:
    gap = where(apply("equal", a, b), 0, apply("abs", a - b))
    return apply("maximum", a, b) + apply("log1p", apply("exp", -gap))


def _hypot(a: Value, b: Value) -> Value:
    """Without squaring the operands, which overflows or underflows long before the result does."""
    a, b = apply("abs", a), apply("abs", b)
    larger = apply("maximum", a, b)
    ratio = where(apply("equal", a, b), 1, apply("minimum", a, b) / larger)
    return larger * apply("sqrt", ratio * ratio + 1)


def _erfc(x: Value) -> Value:
    """1 - erf(x) cancels to nothing in the tail, where Laplace's continued fraction takes over."""
    tail = clip(x, _ERFC_TAIL, _ERFC_ZERO)
    twice_square = tail * tail * 2
    terms = 24 if x.dtype == "float64" else 5  # enough for its precision at the start of the tail
    fraction = twice_square + (4 * terms + 1)
    for n in range(terms, 0, -1):
        fraction = twice_square + (4 * n - 3) - (2 * n - 1) * 2 * n / fraction
    small = apply("exp", twice_square * -0.5) * tail * (2 / math.sqrt(math.pi)) / fraction
    return where(x > _ERFC_TAIL, small, 1 - apply("erf", x))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The highest power comes first."""
    result = x.builder.constant(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        result = result * x + coefficient
    return result


def _erfinv(x: Value) -> Value:
    """Giles's approximation (2010), as in XLA. Newton's method takes it on to float64."""
    size = apply("abs", x)
    w = -apply("log1p", -(x * x))
    central, tail = _polynomial(w - 2.5, _ERFINV[0]), _polynomial(apply("sqrt", w) - 3, _ERFINV[1])
    y = where(w < 5, central, tail) * size
    for _ in range(8 if x.dtype == "float64" else 0):
        excess = where(size < 0.5, apply("erf", y) - size, 1 - size - _erfc(y))
        y = y - excess * apply("exp", y * y) * (math.sqrt(math.pi) / 2)
    y = where(apply("equal", size, 1), math.inf, y)
    return where(x < 0, -y, y)


def _nextafter(x: Value, towards: Value) -> Value:
    bits = x.bitcast(x.dtype.replace("float", "int"))
    outwards = apply("equal", x < towards, x > 0)
    moved = where(outwards, bits + 1, bits - 1).bitcast(x.dtype)
    least = np.finfo(x.dtype).smallest_subnormal
    from_zero = where(towards > 0, x.builder.constant(least, x.dtype), -least)
    moved = where(apply("equal", x, 0), from_zero, moved)
    return where(isnan(x), x, where(apply("equal", x, towards) | isnan(towards), towards, moved))


def _asinh(x: Value) -> Value:
    size = apply("abs", x)
    excess = size * (size / (_hypot(size, x.builder.constant(1, x.dtype)) + 1))
    return sign(x) * apply("log1p", where(isfinite(x), size + excess, size))


def _acosh(x: Value) -> Value:
    return apply("log1p", x - 1 + apply("sqrt", x - 1) * apply("sqrt", x + 1))


def _cosine_of_arcsine(x: Value) -> Value:
    return apply("sqrt", (1 - x) * (x + 1))


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **{op: partial(apply, op) for op in ir.ELEMENTWISE - {"cast", "bitcast", "where"}},
    "positive": lambda x: x,
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "logical_and": lambda a, b: a.cast("bool") & b.cast("bool"),
    "logical_or": lambda a, b: a.cast("bool") | b.cast("bool"),
    "logical_xor": lambda a, b: apply("not_equal", a.cast("bool"), b.cast("bool")),
    "logical_not": lambda x: ~x.cast("bool"),
    "isnan": isnan,
    "isfinite": isfinite,
    "isinf": lambda x: ~(isfinite(x) | isnan(x)),
    "sign": sign,
    "trunc": truncate,
    "remainder": remainder,
    "floor_divide": floor_divide,
    "pow": power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "hypot": _hypot,
    "exp2": lambda x: apply("pow", 2, x),
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "logaddexp": _logaddexp,
    "erfc": _erfc,
    "erfinv": _erfinv,
    "nextafter": _nextafter,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "atan": lambda x: apply("atan2", x, 1),
    "asin": lambda x: apply("atan2", x, _cosine_of_arcsine(x)),
    "acos": lambda x: apply("atan2", _cosine_of_arcsine(x), x),
    "sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) * 0.5,
    "cosh": lambda x: (apply("exp", x) + apply("exp", -x)) * 0.5,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (apply("log1p", x) - apply("log1p", -x)) * 0.5,
}
"""By the array API's names. Operands are values of one dtype."""

ABBREVIATIONS = {
    "neg": "negative",
    "mul": "multiply",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
"""What both JAX and torch call some of them."""


def iota(like: Value, shape: Sequence[int], axis: int, dtype: str = "int32") -> Value:
    """Counts along one axis of `shape`, and has length 1 along the others."""
    counts = like.builder.constant(np.arange(shape[axis]), dtype)
    return counts.reshape(n if i == axis else 1 for i, n in enumerate(shape))


def mean(x: Value, axes: Sequence[int], keep: bool = False) -> Value:
    return x.reduce("sum", axes, keep) / math.prod(x.shape[axis] for axis in axes)


def variance(x: Value, axes: Sequence[int], correction: float, keep: bool) -> Value:
    deviation = x - mean(x, axes, keep=True)
    count = math.prod(x.shape[axis] for axis in axes)
    return (deviation * deviation).reduce("sum", axes, keep) / max(0, count - correction)


def position_of(op: str, x: Value, axis: int, keep: bool = False) -> Value:
    """The first "max" or "min" along an axis, as int32. A NaN counts as either."""
    found = apply("equal", x, x.reduce(op, [axis], keep=True)) | isnan(x)
    return where(found, iota(x, x.shape, axis), x.shape[axis] - 1).reduce("min", [axis], keep)


def accumulate(op: str, x: Value, axis: int) -> Value:
    """An inclusive prefix scan, by Hillis and Steele's doubling. `op` may also be "logsumexp"."""
    combine = _logaddexp if op == "logsumexp" else partial(apply, REDUCTIONS[op])
    length, distance = x.shape[axis], 1
    while distance < length:
        earlier, later = range(length - distance), range(distance, length)
        combined = combine(x.slice(axis, earlier), x.slice(axis, later))
        x = concat([x.slice(axis, range(distance)), combined], axis)
        distance *= 2
    return x


def contract(
    a: Value,
    b: Value,
    summed: tuple[Sequence[int], Sequence[int]],
    shared: tuple[Sequence[int], Sequence[int]] = ((), ()),
) -> Value:
    """Any product of two arrays. The result has the shared axes, then a's others, then b's."""
    lengths = [
        [[x.shape[axis] for axis in axes[side]] for axes in (shared, summed)]
        for side, x in enumerate((a, b))
    ]
    if lengths[0] != lengths[1]:
        raise BadValueError(f"arrays of shapes {a.shape} and {b.shape} cannot be multiplied")
    rows, columns = (
        [axis for axis in range(x.ndim) if axis not in (*summed[side], *shared[side])]
        for side, x in enumerate((a, b))
    )
    parts = lengths[0][0], [a.shape[i] for i in rows], [b.shape[i] for i in columns]
    (count, m, n), inner = (math.prod(part) for part in parts), math.prod(lengths[0][1])
    a = a.transpose((*shared[0], *rows, *summed[0])).reshape((count, m, inner))
    b = b.transpose((*shared[1], *summed[1], *columns)).reshape((count, inner, n))
    if inner > 1 and a.dtype in FLOATS:
        product = a.builder.add("matmul", [a, b], (count, m, n), a.dtype)
    else:  # torch has no product of integers on a GPU
        product = product_by_sums(a, b)
    return product.reshape(length for part in parts for length in part)


def product_by_sums(a: Value, b: Value) -> Value:
    (count, m, inner), n = a.shape, b.shape[2]
    return (a.reshape((count, m, inner, 1)) * b.reshape((count, 1, inner, n))).reduce("sum", [2])


def matmul(a: Value, b: Value) -> Value:
    """With NumPy's rules for vectors and stacks."""
    if not a.ndim or not b.ndim:
        raise BadValueError("a matrix product cannot take a scalar")
    if b.ndim <= 2 or a.ndim == 1:
        return contract(a, b, ([a.ndim - 1], [max(0, b.ndim - 2)]))
    stack = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = a.broadcast(stack + a.shape[-2:]), b.broadcast(stack + b.shape[-2:])
    shared = range(len(stack))
    return contract(a, b, ([len(stack) + 1], [len(stack)]), (shared, shared))
