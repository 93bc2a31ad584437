"""Flax's NNX modules among a function's arguments, which may not change under another's trace."""

import sys
from collections.abc import Callable
from typing import Any

import jax


def call_with_modules(
    traced_call: Callable[..., Any], function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """`traced_call(function, *args, **kwargs)`, on copies of the modules, which it then updates."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return traced_call(function, *args, **kwargs)
    kinds = nnx.Variable, nnx.Module, nnx.Optimizer, nnx.Rngs, nnx.Metric
    given = dict(enumerate(args)) | kwargs

    def is_module(x: Any) -> bool:
        return isinstance(x, kinds)

    keys = [key for key, x in given.items() if any(map(is_module, jax.tree.leaves(x, is_module)))]
    if not keys:
        return traced_call(function, *args, **kwargs)
    leaves, structure = jax.tree.flatten([given[key] for key in keys], is_module)
    modules = list(filter(is_module, leaves))
    graph, state = nnx.split(modules)

    def on_copies() -> tuple[Any, Any]:
        copies = nnx.merge(graph, jax.tree.map(lambda x: x, state))
        each = iter(copies)
        copied = jax.tree.unflatten(structure, [next(each) if is_module(x) else x for x in leaves])
        named = given | dict(zip(keys, copied, strict=True))
        positional = [named.pop(n) for n in range(len(args))]
        return function(*positional, **named), nnx.state(copies)

    result, state = traced_call(on_copies)
    nnx.update(modules, state)
    return result
