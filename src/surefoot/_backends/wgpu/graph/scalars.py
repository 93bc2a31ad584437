"""WGSL for one scalar instruction. Functions that are not built in are in maths.wgsl."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from surefoot._errors import BadValueError
from surefoot._protocols.loop import Let, Slot

_COMMON = {
    "negative": "-{0}",
    "abs": "abs({0})",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "where": "select({2}, {1}, {0})",
}
_INTEGER = _COMMON | {
    "fmod": "select({0} - {0} / {1} * {1}, 0, {1} == 0)",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_invert": "~{0}",
    "bitwise_left_shift": "select(0, {0} << u32({1}), u32({1}) < 32u)",
}
_BUILT_IN = ("sqrt", "floor", "ceil", "round")
_OWN_UNARY = ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid")
_OWN_BINARY = ("pow", "atan2", "fmod", "maximum", "minimum", "not_equal")
_TEMPLATES = {
    "f32": _COMMON
    | {op: op + "({0})" for op in _BUILT_IN}
    | {op: f"real_{op}({{0}})" for op in (*_OWN_UNARY, "isnan", "isfinite")}
    | {op: f"real_{op}({{0}}, {{1}})" for op in _OWN_BINARY},
    "i32": _INTEGER | {"bitwise_right_shift": "{0} >> min(u32({1}), 31u)"},
    "u32": _INTEGER
    | {"negative": "0u - {0}", "bitwise_right_shift": "select(0u, {0} >> {1}, {1} < 32u)"},
    "bool": _COMMON | {"bitwise_xor": "{0} != {1}", "bitwise_invert": "!{0}"},
}
_LONG = {
    "add": "long_add({0}, {1})",
    "subtract": "long_subtract({0}, {1})",
    "multiply": "long_multiply({0}, {1})",
    "negative": "long_subtract(0, {0})",
    "abs": "narrow(abs({0}), {0} < -2147483647)",
    "divide": "narrow({0} / {1}, ({0} < -2147483647) & ({1} == -1))",
    "bitwise_left_shift": "long_shift({0}, {1})",
}
_TOO_LONG = {
    "uint32": "{0} > 0x7fffffffu",
    "float32": "real_isfinite({0}) & (({0} >= 2147483648.0) | ({0} < -2147483648.0))",
}
# Narrow integers are held in 32 bits, and wrapped after each operation.
_WRAPS = {"uint8": "({}) & 255", "int8": "(({}) << 24u) >> 24u", "int16": "(({}) << 16u) >> 16u"}


def scalar_type(dtype: str) -> str:
    return {"float32": "f32", "bool": "bool", "index": "u32", "uint32": "u32"}.get(dtype, "i32")


def literal(value: Any, dtype: str) -> str:
    """Through a function, as WGSL refuses a constant expression that overflows or is NaN."""
    if dtype == "bool":
        return str(bool(value)).lower()
    if dtype == "uint32":
        return f"natural({value:#x}u)"
    if dtype != "float32":
        if not -(1 << 31) <= value < 1 << 31:
            raise BadValueError(f"wgpu holds integers in 32 bits, and the step uses {value}")
        return f"whole({value & 0xFFFFFFFF:#x}u)"
    bits = f"{int(np.float32(value).view(np.uint32)):#x}u"
    return f"real({bits})" if math.isfinite(value) else f"special({bits})"


def identity(op: str, dtype: str) -> str:
    if op in ("add", "multiply"):
        return literal(int(op == "multiply"), dtype)
    if dtype == "float32":
        return literal(math.inf if op == "minimum" else -math.inf, dtype)
    limits = np.iinfo("int32" if dtype == "int64" else dtype)
    return literal(limits.max if op == "minimum" else limits.min, dtype)


def arithmetic(op: str, dtype: str, *operands: str) -> str:
    """`dtype` is that of the operands."""
    if dtype == "int64" and op in _LONG:
        return _LONG[op].format(*operands)
    text = _TEMPLATES[scalar_type(dtype)][op].format(*operands)
    compares = op in ("equal", "not_equal", "less", "less_equal")
    return text if compares else _WRAPS.get(dtype, "{}").format(text)


def to_word(name: str, dtype: str) -> str:
    return f"u32({name})" if dtype == "bool" else f"bitcast<u32>({name})"


def from_word(word: str, dtype: str) -> str:
    return f"{word} != 0u" if dtype == "bool" else f"bitcast<{scalar_type(dtype)}>({word})"


def expression(let: Let, element: Callable[[Slot, int, str], str]) -> str:
    """`element` names the word of a slot at an offset and an index."""
    op, operands, detail = let.op, let.operands, let.detail
    x = operands[0] if operands else ""
    match op:
        case "literal":
            return literal(detail, let.dtype)
        case "load":
            return from_word(element(detail[0], detail[1], x), let.dtype)
        case "before":
            return f"{x} < {detail}u"
        case "linear":
            pairs = zip(operands, detail[0], strict=True)
            terms = [name if factor == 1 else f"{name} * {factor}u" for name, factor in pairs]
            return " + ".join(terms + [f"{detail[1]}u"] * (detail[1] > 0 or not terms))
        case "digit":
            quotient = x if detail[0] == 1 else f"{x} / {detail[0]}u"
            return f"{quotient} % {detail[1]}u" if detail[1] else quotient
        case "mirror":
            return f"{detail}u - {x}"
        case "window":
            return f"min(max({x}, {detail[0]}u) - {detail[0]}u, {detail[1] - 1}u)"
        case "lookup":
            return f"min(u32({x}), {detail}u)"
        case "bitcast":
            return f"bitcast<{scalar_type(let.dtype)}>({x})"
        case "cast" if let.dtype == "bool":
            return arithmetic("not_equal", detail, x, literal(0, detail))
        case "cast" if let.dtype == "int64" and detail in _TOO_LONG:
            return f"narrow(i32({x}), {_TOO_LONG[detail].format(x)})"
        case "cast":
            return _WRAPS.get(let.dtype, "{}").format(f"{scalar_type(let.dtype)}({x})")
    return arithmetic(op, detail, *operands)
