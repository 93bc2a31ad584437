"""Makes a function an operator of torch's, so that tracing and `vmap` treat it as one step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from surefoot._devices.selection import Wanted, parse

REGISTERS = hasattr(torch.library, "register_vmap")
"""From torch 2.5 on."""


def register(
    name: str,
    schema: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    vmap: Callable[..., Any],
) -> Callable[..., Any]:
    """Returns the operator, or in an older torch the function itself."""
    if not REGISTERS:
        return function
    # A search waits for the device, which a CUDA graph cannot record.
    tags = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    torch.library.define(f"surefoot::{name}", schema, tags=tags)
    torch.library.impl(f"surefoot::{name}", "default", function)
    torch.library.register_fake(f"surefoot::{name}", fake)
    torch.library.register_vmap(f"surefoot::{name}", vmap)
    operator: Callable[..., Any] = getattr(torch.ops.surefoot, name).default
    return operator


def one_by_one(
    operator: Callable[..., Any], count: int, axes: Sequence[int | None], arguments: Sequence[Any]
) -> list[Any]:
    """The operator's result for each of the problems that `vmap` maps over."""
    pairs = list(zip(arguments, axes, strict=True))
    return [
        operator(*(each if axis is None else each.select(axis, at) for each, axis in pairs))
        for at in range(count)
    ]


def device_string(device: Wanted | torch.device) -> str:
    """`device=` in the one form that a schema can hold."""
    if isinstance(device, str | torch.device):
        return str(device)
    return ",".join(each if isinstance(each, str) else each.name for each in parse(device))
