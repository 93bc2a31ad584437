"""Rules for JAX's convolutions and windowed reductions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from surefoot._graph.builder import UnsupportedError, Value, apply, where
from surefoot._graph.maths import identity_of
from surefoot._graph.windows import (
    Window,
    Windows,
    convolve,
    flat_positions,
    max_pool,
    pool,
    unfold,
    unpool,
)
from surefoot._protocols.ir import Spec


def _windows(sizes: Any, p: dict[str, Any], dilation: str, spacing: str) -> list[Window]:
    """The last two are names among the parameters."""
    dilations, spacings = (p.get(name) or [1] * len(sizes) for name in (dilation, spacing))
    each = zip(sizes, p["window_strides"], p["padding"], dilations, spacings, strict=True)
    return [Window(*map(int, (size, step, *ends, *rest))) for size, step, ends, *rest in each]


def _convolution(p: dict[str, Any], spec: Spec, x: Value, kernel: Value) -> Value:
    axes = p["dimension_numbers"]
    sizes = [kernel.shape[axis] for axis in axes.rhs_spec[2:]]
    windows = _windows(sizes, p, "rhs_dilation", "lhs_dilation")
    groups = p["feature_group_count"], p["batch_group_count"]
    return convolve(x.cast(spec.dtype), kernel.cast(spec.dtype), windows, axes, *groups)


def _pooling(p: dict[str, Any]) -> Windows:
    windows = _windows(p["window_dimensions"], p, "window_dilation", "base_dilation")
    return {axis: window for axis, window in enumerate(windows) if window != Window(1)}


def _reduce(op: str, p: dict[str, Any], _: Spec, x: Value) -> Value:
    return pool(op, x, _pooling(p), identity_of(op, x.dtype))


def _selected(p: dict[str, Any], x: Value) -> Value:
    """The position of each window's first maximum or minimum."""
    if p["select_prim"].name not in ("ge", "le"):
        raise UnsupportedError(f"by {p['select_prim'].name}")
    return max_pool(x if p["select_prim"].name == "ge" else -x, _pooling(p))[1]


def _select_and_gather(p: dict[str, Any], _: Spec, tangents: Value, x: Value) -> Value:
    windows = _pooling(p)
    positions = unfold(flat_positions(x, x.shape, list(windows)), windows, -1)
    chosen = _selected(p, x)
    hits = apply("equal", positions, chosen.reshape((*chosen.shape, *[1] * len(windows))))
    return where(hits, unfold(tangents, windows), 0).reduce("sum", range(x.ndim, hits.ndim))


RULES: dict[str, Callable[..., Value]] = {
    "conv_general_dilated": _convolution,
    **{f"reduce_window_{op}": partial(_reduce, op) for op in ("sum", "max", "min")},
    "select_and_scatter_add": lambda p, spec, grad, x: unpool(
        grad, _selected(p, x), _pooling(p), x.shape
    ),
    "select_and_gather_add": _select_and_gather,
}
