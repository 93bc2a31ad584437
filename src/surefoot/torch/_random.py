"""torch's random operators, from a generator that gives the same numbers on every device.

Each step has a key from torch's own generator. The step's random elements are numbered in order,
and an element's bits are a hash of its number and the key. The hash is two rounds of MurmurHash3's
finaliser, each after one word of the key. It takes a sixth of Threefry's operations, which lets
NumPy keep up with torch's own generator when the step runs on the CPU.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot._graph.builder import Value, apply
from surefoot._graph.maths import iota
from surefoot._protocols.ir import Shape
from surefoot._util.arrays import HostArray
from surefoot.torch._tape import named_arguments

Kind = Literal["uniform", "normal", "integer"]
"""float32 in [0, 1), standard normal float32, or int32 in [0, 2^31)."""
Source = Callable[[Kind, Shape], Tensor]

# Taking a remainder favours small integers by the range over 2^31.
_WIDEST_RANGE = 1 << 24
_HOST_ELEMENTS = 1 << 15  # at a time, to stay in the cache


class Draw(NamedTuple):
    kind: Kind
    start: int
    """The number of its first element."""
    shape: Shape


def new_keys(steps: int, generator: torch.Generator | None) -> HostArray:
    words = torch.empty(steps, dtype=torch.int64, device="cpu").random_(generator=generator)
    return np.asarray(words.numpy().view(np.uint32).reshape(steps, 2))


def _mix(x: Any) -> Any:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def _elements(kind: Kind, numbers: Any, key: Any, cast: Any, call: Any) -> Any:
    """For uint32 arrays, or values of a graph."""

    def bits(numbers: Any) -> Any:
        return _mix(_mix(numbers + key[0]) ^ key[1])

    def uniform(numbers: Any) -> Any:
        return cast(cast(bits(numbers) >> 8, "int32"), "float32") * 2.0**-24

    if kind == "integer":
        return cast(bits(numbers) >> 1, "int32")
    if kind == "uniform":
        return uniform(numbers)
    radius = call("sqrt", call("log", 1 - uniform(numbers)) * -2)  # Box and Muller's
    return radius * call("cos", uniform(numbers ^ 0x80000000) * (2 * math.pi))


def in_graph(draw: Draw, key: Value) -> Value:
    numbers = key.builder.constant(draw.start, "uint32")
    for axis in range(len(draw.shape)):
        numbers = numbers + iota(key, draw.shape, axis, "uint32") * math.prod(
            draw.shape[axis + 1 :]
        )
    words = [key.slice(0, range(i, i + 1)).reshape(()) for i in (0, 1)]
    result: Value = _elements(draw.kind, numbers.broadcast(draw.shape), words, Value.cast, apply)
    return result


def on_host(draw: Draw, keys: HostArray) -> Iterator[Tensor]:
    """For each key in turn. Small draws are made for many keys at once."""
    size = math.prod(draw.shape)
    rows = max(1, _HOST_ELEMENTS // max(1, size))
    for first in range(0, len(keys), rows):
        key = keys[first : first + rows].T[:, :, None]
        made = np.empty((key.shape[1], size), "int32" if draw.kind == "integer" else "float32")
        for start in range(0, size, _HOST_ELEMENTS):
            part = made[:, start : start + _HOST_ELEMENTS]
            numbers = np.arange(part.shape[1], dtype=np.uint32) + np.uint32(draw.start + start)
            part[...] = _elements(
                draw.kind, numbers, key, np.ndarray.astype, lambda name, x: getattr(np, name)(x)
            )
        yield from torch.from_numpy(made).view(len(made), *draw.shape).unbind()


def replacement(func: Any, args: Any, kwargs: Any, source: Source) -> Any:
    """The operator's result, made from the source's numbers, or None if it has no rule here."""
    name, named = func.overloadpacket.__name__, named_arguments(func, args, kwargs)
    rule = _RULES.get(name.removesuffix("_").removesuffix("_like"))
    if rule is None or named.pop("generator", None) is not None:
        return None
    x, out = named.get("self", named.get("input")), named.pop("out", None)
    if name in ("multinomial", "native_dropout", "randperm"):
        result = rule(source, x, **named)
    else:
        tensors = [each for each in named.values() if isinstance(each, Tensor)]
        shape = named.get("size", torch.broadcast_shapes(*(each.shape for each in tensors)))
        default = torch.int64 if name == "randint" else torch.get_default_dtype()
        dtype = named.get("dtype") or (tensors[0].dtype if tensors else default)
        real = torch.float64 if dtype == torch.float64 else torch.float32

        def draw(kind: Kind) -> Tensor:
            drawn = source(kind, tuple(shape))
            return drawn if kind == "integer" or drawn.dtype == real else drawn.to(real)

        if name == "bernoulli_":
            named.setdefault("p", 0.5)
        result = None if dtype.is_complex else rule(draw, **named)
        out = x if name.endswith("_") else out
        if result is not None and out is None and result.dtype != dtype:
            result = result.to(dtype)
    return result if out is None or result is None else out.copy_(result)


def _integers(draw: Any, low: Any = 0, high: Any = None, **named: Any) -> Tensor | None:
    low, high = named.get("from", low), named.get("to", high)
    if not isinstance(high, int) or not 0 < high - low <= _WIDEST_RANGE:
        return None
    return (draw("integer") % (high - low)).long() + low  # type: ignore[no-any-return]


def _uniform(draw: Any, to: float = 1.0, **named: Any) -> Any:
    low = named.get("from", 0.0)
    return draw("uniform") * (to - low) + low


def _exponential(draw: Any, lambd: float = 1.0, **_: Any) -> Any:
    """Never 0, as Gumbel noise is its logarithm."""
    return torch.log1p(-draw("uniform")).clamp(max=-(2.0**-25)) / -lambd


def _dropout(source: Source, x: Tensor, p: float, train: bool | None, **_: Any) -> Any:
    if train is False:
        return None
    kept = source("uniform", tuple(x.shape)) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _multinomial(
    source: Source, weights: Tensor, num_samples: int, replacement: bool = False, **_: Any
) -> Any:
    """Gumbel's trick: the samples are the classes whose weights over exponentials are largest."""
    shape = (*weights.shape[:-1], num_samples if replacement else 1, weights.shape[-1])
    scores = weights.unsqueeze(-2) / _exponential(lambda kind: source(kind, shape))
    if replacement or num_samples == 1:
        return scores.argmax(-1)
    return scores.squeeze(-2).topk(num_samples).indices


def _permutation(source: Source, _: None, n: int, dtype: Any = None, **__: Any) -> Tensor:
    return source("integer", (n,)).argsort(stable=True).to(dtype or torch.int64)


# A rule takes the operator's arguments under torch's names. An "_like" or in-place operator shares
# the rule of the plain one.
_RULES: dict[str, Callable[..., Any]] = {
    "rand": lambda draw, **_: draw("uniform"),
    "randn": lambda draw, **_: draw("normal"),
    "randint": _integers,
    "random": _integers,
    "uniform": _uniform,
    "normal": lambda draw, mean=0.0, std=1.0, **_: draw("normal") * std + mean,
    "log_normal": lambda draw, mean=1.0, std=2.0, **_: (draw("normal") * std + mean).exp(),
    "exponential": _exponential,
    "bernoulli": lambda draw, self, p=None, **_: draw("uniform") < (self if p is None else p),
    "native_dropout": _dropout,
    "multinomial": _multinomial,
    "randperm": _permutation,
}
