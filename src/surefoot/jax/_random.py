"""Rules for `jax.random`, with JAX's own bits. A key is held as uint32, with a last axis of 2."""

import math
from collections.abc import Callable
from typing import Any

import jax

from surefoot._graph import shapes
from surefoot._graph.builder import UnsupportedError, Value, concat
from surefoot._graph.maths import iota
from surefoot._graph.random import threefry2x32
from surefoot._protocols.ir import Spec

KEY = "key<fry>"
"""The dtype of JAX's default keys."""


def _words(keys: Value) -> tuple[Value, Value]:
    """Each with a last axis of 1."""
    return keys.slice(keys.ndim - 1, range(1)), keys.slice(keys.ndim - 1, range(1, 2))


def _counters(keys: Value, count: int) -> tuple[Value, Value]:
    """The hashes of 0, 1, 2... along a new last axis."""
    zero = keys.builder.constant(0, "uint32")
    return threefry2x32(*_words(keys), zero, iota(keys, [count], 0, "uint32"))


def _stream(keys: Value, count: int) -> Value:
    """The words that JAX draws without `jax_threefry_partitionable`."""
    half, axis = -(-count // 2), keys.ndim - 1
    low = iota(keys, [half], 0, "uint32")
    high = (low + half) * (low + half < count).cast("uint32")
    return concat(threefry2x32(*_words(keys), low, high), axis).slice(axis, range(count))


def _bits(p: dict[str, Any], spec: Spec, keys: Value) -> Value:
    count, partitionable = math.prod(p["shape"]), jax.config.jax_threefry_partitionable  # type: ignore[attr-defined, unused-ignore]
    if p["bit_width"] != 32 and (p["bit_width"] != 8 or not partitionable):
        raise UnsupportedError(f"of {p['bit_width']} bits")
    if not partitionable:
        return _stream(keys, count).reshape(spec.shape)
    first, second = _counters(keys, count)
    return (first ^ second).reshape(spec.shape)


def _split(p: dict[str, Any], spec: Spec, keys: Value) -> Value:
    count = math.prod(p["shape"])
    if not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined, unused-ignore]
        return _stream(keys, 2 * count).reshape(spec.shape)
    return shapes.stack(_counters(keys, count), keys.ndim).reshape(spec.shape)


def _fold_in(_: dict[str, Any], spec: Spec, keys: Value, data: Value) -> Value:
    zero, data = keys.builder.constant(0, "uint32"), data.reshape((*data.shape, 1))
    return concat(threefry2x32(*_words(keys), zero, data.cast("uint32")), len(spec.shape) - 1)


def _seed(_: dict[str, Any], spec: Spec, seeds: Value) -> Value:
    high = seeds >> 32 if seeds.dtype == "int64" else seeds * 0
    return shapes.stack([high.cast("uint32"), seeds.cast("uint32")], seeds.ndim)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("random_wrap", "random_unwrap", "random_clone"), lambda p, spec, x: x),
    "random_seed": _seed,
    "random_bits": _bits,
    "random_split": _split,
    "random_fold_in": _fold_in,
    "threefry2x32": lambda p, spec, *x: list(threefry2x32(*x)),
}
