"""Rules for torch's convolutions, pooling, upsampling and padding, forward and backward."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from surefoot._graph.builder import Value
from surefoot._graph.indexing import Along, take_axis
from surefoot._graph.shapes import place_axes
from surefoot._graph.windows import (
    Taps,
    Window,
    Windows,
    convolve,
    first_maximum,
    flat_positions,
    fold,
    max_pool,
    pool,
    resample,
    unpool,
)
from surefoot._protocols.ir import Shape
from surefoot.torch._result import Result

_Numbers: TypeAlias = int | Sequence[int]
"""One for each spatial axis, or one for all."""
_Resampling: TypeAlias = Callable[..., list[Taps]]
"""Takes the spatial shapes of the operand and the result, and the operator's own options."""

_CUBIC = -0.75


def _windows(
    rank: int, size: _Numbers, stride: _Numbers, padding: _Numbers, dilation: _Numbers
) -> list[Window]:
    each = (np.broadcast_to(n, rank).tolist() for n in (size, stride, padding, padding, dilation))
    return [Window(*numbers) for numbers in zip(*each, strict=True)]


def _fitted(windows: Sequence[Window], lengths: Shape, counts: Shape) -> list[Window]:
    return [w.fitted(*pair) for w, *pair in zip(windows, lengths, counts, strict=True)]


def _forward(x: Value, w: Value, windows: Sequence[Window], groups: int, shape: Shape) -> Value:
    axes = [range(x.ndim)] * 3
    return convolve(x, w, _fitted(windows, x.shape[2:], shape[2:]), axes, groups)


def _transposed(x: Value, w: Value, windows: Sequence[Window], groups: int, shape: Shape) -> Value:
    features, per_group, *taps = w.shape
    w = w.reshape((groups, features // groups, per_group, *taps))
    w = w.transpose((0, 2, 1, *range(3, w.ndim))).reshape((shape[1], features // groups, *taps))
    spaced = [v._replace(step=1, before=v.span - 1 - v.before, spacing=v.step) for v in windows]
    return _forward(x, w.flip(range(2, w.ndim)), spaced, groups, shape)


def _kernel_gradient(x: Value, grad: Value, windows: Sequence[Window], groups: int) -> Value:
    """A convolution of x by the gradient, in which the batch is summed as features are."""
    swapped = [
        Window(n, v.dilation, v.before, 0, v.step)
        for v, n in zip(windows, grad.shape[2:], strict=True)
    ]
    fitted = _fitted(swapped, x.shape[2:], tuple(v.size for v in windows))
    return convolve(x, grad, fitted, [(1, 0, *range(2, x.ndim))] * 3, batch_groups=groups)


def _convolution(r: Result, x: Value, w: Value, bias: Value | None, *options: Any) -> Value:
    stride, padding, dilation, transposed, _, groups = options
    windows = _windows(x.ndim - 2, w.shape[2:], stride, padding, dilation)
    y = (_transposed if transposed else _forward)(x, w, windows, groups, r.shape)
    return y if bias is None else y + place_axes(bias, [1], y.ndim)


def _convolution_backward(_: Result, grad: Value, x: Value, w: Value, *options: Any) -> list[Value]:
    stride, padding, dilation, transposed, _, groups = options[1:-1]
    windows = _windows(x.ndim - 2, w.shape[2:], stride, padding, dilation)
    large, small = (grad, x) if transposed else (x, grad)
    return [
        (_forward if transposed else _transposed)(grad, w, windows, groups, x.shape),
        _kernel_gradient(large, small, windows, groups),
        grad.reduce("sum", [0, *range(2, grad.ndim)]),
    ]


def _pooling(
    rank: int,
    shapes: tuple[Shape, Shape],
    size: _Numbers,
    stride: _Numbers = (),
    padding: _Numbers = 0,
    dilation: _Numbers = 1,
    ceil_mode: bool = False,
) -> Windows:
    """`shapes` are those before and after pooling, which settle what `ceil_mode` would."""
    windows = _windows(rank, size, stride or size, padding, dilation)
    fitted = _fitted(windows, *(shape[-rank:] for shape in shapes))
    return dict(enumerate(fitted, start=len(shapes[0]) - rank))


def _max_pool(rank: int, r: Result, x: Value, *options: Any) -> tuple[Value, Value]:
    return max_pool(x, _pooling(rank, (x.shape, r.shape), *options))


def _max_pool_backward(rank: int, _: Result, grad: Value, x: Value, *options: Any) -> Value:
    windows = _pooling(rank, (x.shape, grad.shape), *options[:-1])
    return unpool(grad, options[-1], windows, x.shape)


def _averaging(
    rank: int,
    shapes: tuple[Shape, Shape],
    size: _Numbers,
    stride: _Numbers = (),
    padding: _Numbers = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[Windows, Any]:
    """The windows, and what the sum of each is divided by."""
    windows, divisors = _pooling(rank, shapes, size, stride, padding), np.ones(())
    for axis, window in windows.items():
        starts = np.arange(shapes[1][axis]) * window.step - window.before
        margin = window.before * count_include_pad
        ends = np.minimum(starts + window.size, shapes[0][axis] + margin)
        divisors = np.multiply.outer(divisors, ends - np.maximum(starts, -margin))
    return windows, divisor_override or divisors


def _average_pool(rank: int, r: Result, x: Value, *options: Any) -> Value:
    windows, divisors = _averaging(rank, (x.shape, r.shape), *options)
    return pool("sum", x, windows, 0) / r.of(divisors)


def _average_pool_backward(rank: int, r: Result, grad: Value, x: Value, *options: Any) -> Value:
    windows, divisors = _averaging(rank, (x.shape, grad.shape), *options)
    shares = (grad / r.of(divisors)).reshape((*grad.shape, *[1] * rank))
    patches = shares.broadcast((*grad.shape, *(window.size for window in windows.values())))
    return fold(patches, windows, x.shape)


def _adaptive(lengths: Shape, counts: Shape, *_: Any) -> list[Taps]:
    def along(length: int, count: int) -> Taps:
        n = np.arange(count)[:, None]
        starts, ends = n * length // count, -(-(n + 1) * length // count)
        positions = starts + np.arange((ends - starts).max())
        return Taps(np.minimum(positions, ends - 1), (positions < ends) / (ends - starts))

    return list(map(along, lengths, counts))


def _adaptive_max_pool(rank: int, r: Result, x: Value, _: Any) -> tuple[Value, Value]:
    first = x.ndim - rank
    taps = _adaptive(x.shape[first:], r.shape[first:])
    positions = flat_positions(x, x.shape, range(first, x.ndim))
    for axis, each in reversed(list(enumerate(taps, start=first))):
        x, positions = (take_axis(v, axis, r.of(each.positions, "int32")) for v in (x, positions))
    return first_maximum(x, positions, range(first + 1, x.ndim, 2))


def _adaptive_max_pool_backward(rank: int, r: Result, grad: Value, x: Value, at: Value) -> Value:
    def flat(v: Value) -> Value:
        return v.reshape((math.prod(v.shape[:-rank]), math.prod(v.shape[-rank:])))

    return Along(flat(r.of(0).broadcast(x.shape)), 1, flat(at)).add(flat(grad)).reshape(x.shape)


def _copies(positions: Any) -> Taps:
    return Taps(positions[:, None], np.ones((len(positions), 1)))


def _ratios(lengths: Shape, counts: Shape, scales: Sequence[float | None]) -> list[float]:
    """The distance in the operand from one result to the next."""
    scales = [*scales, *[None] * (len(lengths) - len(scales))]
    return [1 / s if s else n / m for n, m, s in zip(lengths, counts, scales, strict=True)]


def _nearest(centre: float, lengths: Shape, counts: Shape, *scales: float | None) -> list[Taps]:
    """torch finds the positions in float32, whatever the dtype."""

    def along(length: int, count: int, ratio: float) -> Taps:
        if not centre and count in (length, 2 * length):  # then it ignores the scale
            ratio = length / count
        places = (np.arange(count) + centre).astype(np.float32) * np.float32(ratio)
        return _copies(np.minimum(places.astype(int), length - 1))

    return list(map(along, lengths, counts, _ratios(lengths, counts, scales)))


def _interpolating(
    cubic: bool, lengths: Shape, counts: Shape, align_corners: bool, *scales: float | None
) -> list[Taps]:
    def along(length: int, count: int, ratio: float) -> Taps:
        n = np.arange(count, dtype=float)[:, None]
        places = n * (length - 1) / max(1, count - 1) if align_corners else (n + 0.5) * ratio - 0.5
        if length == count and not cubic:
            places = n
        positions = np.floor(places) + (np.arange(-1, 3) if cubic else np.arange(2))
        d = np.abs(positions - places)
        weights = 1 - d
        if cubic:  # Keys's kernel
            near, far = ((_CUBIC + 2) * d - _CUBIC - 3) * d * d + 1, ((d - 5) * d + 8) * d - 4
            weights = np.where(d <= 1, near, _CUBIC * far)
        return Taps(positions.clip(0, length - 1).astype(int), weights)

    return list(map(along, lengths, counts, _ratios(lengths, counts, scales)))


def _resampled(
    rank: int, taps_of: _Resampling, r: Result, x: Value, _: Any, *options: Any
) -> Value:
    every = taps_of(x.shape[-rank:], r.shape[-rank:], *options)
    for axis, taps in enumerate(every, start=x.ndim - rank):
        x = resample(x, axis, taps)
    return x


def _resampled_backward(
    rank: int, taps_of: _Resampling, r: Result, grad: Value, *rest: Any
) -> Value:
    """Its own options follow the two shapes."""
    every = taps_of(r.shape[-rank:], grad.shape[-rank:], *rest[2:])
    for axis, taps in enumerate(every, start=grad.ndim - rank):
        grad = resample(grad, axis, taps.transposed(r.shape[axis]))
    return grad


def _edges(mode: Any, x: Value, padding: Sequence[int]) -> dict[int, Taps]:
    taps = {}
    for n, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        positions = np.pad(np.arange(x.shape[-1 - n]), (max(0, before), max(0, after)), mode)
        taps[x.ndim - 1 - n] = _copies(positions[max(0, -before) : len(positions) + min(0, after)])
    return taps


def _pad(mode: str, _: Result, x: Value, padding: Sequence[int]) -> Value:
    for axis, taps in _edges(mode, x, padding).items():
        x = resample(x, axis, taps)
    return x


def _pad_backward(mode: str, _: Result, grad: Value, x: Value, padding: Sequence[int]) -> Value:
    for axis, taps in _edges(mode, x, padding).items():
        grad = resample(grad, axis, taps.transposed(x.shape[axis]))
    return grad


def _rules_of_rank(rank: int) -> dict[str, Callable[..., Any]]:
    rules: dict[str, Callable[..., Any]] = {
        f"max_pool{rank}d_with_indices": partial(_max_pool, rank),
        f"max_pool{rank}d_with_indices_backward": partial(_max_pool_backward, rank),
        f"avg_pool{rank}d": partial(_average_pool, rank),
        f"avg_pool{rank}d_backward": partial(_average_pool_backward, rank),
        f"adaptive_max_pool{rank}d": partial(_adaptive_max_pool, rank),
        f"adaptive_max_pool{rank}d_backward": partial(_adaptive_max_pool_backward, rank),
    }
    for name, mode in (("reflection", "reflect"), ("replication", "edge")):
        rules[f"{name}_pad{rank}d"] = partial(_pad, mode)
        rules[f"{name}_pad{rank}d_backward"] = partial(_pad_backward, mode)
    resamplings: dict[str, _Resampling] = {
        f"_adaptive_avg_pool{rank}d": _adaptive,
        f"upsample_nearest{rank}d": partial(_nearest, 0),
        f"_upsample_nearest_exact{rank}d": partial(_nearest, 0.5),
        f"upsample_{('', 'bi', 'tri')[rank - 1]}linear{rank}d": partial(_interpolating, False),
        f"upsample_bicubic{rank}d": partial(_interpolating, True),
    }
    for name, taps_of in resamplings.items():
        rules[name] = partial(_resampled, rank, taps_of)
        rules[f"{name}_backward"] = partial(_resampled_backward, rank, taps_of)
    return rules


RULES: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **{name: rule for rank in (1, 2, 3) for name, rule in _rules_of_rank(rank).items()},
}
