"""Fills large host arrays on several threads. Those that copy never wait for Python's lock."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from surefoot._util.arrays import Array, HostArray, is_tensor, namespace, to_host
from surefoot._util.settings import threads

_WORTH_THREADS, _STAGE_BYTES = 2 << 20, 64 << 20
_NATIVE_TYPES = "?bhilqBHILQefd"


def copy_into(target: HostArray, source: HostArray) -> None:
    """`target` is in C order and of the same shape. It may have another dtype."""
    matrix = None
    if source.nbytes >= _WORTH_THREADS and source.dtype == target.dtype:
        if source.flags.c_contiguous:
            matrix = source.reshape(-1).view(np.uint8)[:, None]
        elif source.ndim == 2 and source.dtype.isnative and source.dtype.char in _NATIVE_TYPES:
            matrix = source
    if matrix is None:
        np.copyto(target, source, casting="unsafe")
    else:
        from surefoot._native import copy

        copy(matrix, target.reshape(-1).view(np.uint8), threads())


def download_into(target: HostArray, source: Array) -> None:
    """From a matrix anywhere. A GPU's comes through pinned memory, which threads then empty."""
    if not is_tensor(source) or source.is_cpu:
        copy_into(target, to_host(source))
        return
    step = max(1, _STAGE_BYTES // (source.shape[1] * source.itemsize))
    shape = min(step, len(source)), source.shape[1]
    stage = namespace(source).empty(shape, dtype=source.dtype, device="cpu", pin_memory=True)
    for start in range(0, len(source), step):
        part = target[start : start + step]
        copy_into(part, stage[: len(part)].copy_(source[start : start + step]).numpy())


def copied(source: HostArray) -> HostArray:
    """A copy in C order."""
    target = np.empty(source.shape, source.dtype)
    copy_into(target, source)
    return target


def in_threads(fill: Callable[[slice], None], rows: int, most: int) -> None:
    """Calls `fill` for up to `most` parts of so many rows, all at once."""
    if (parts := min(most, threads())) <= 1:
        fill(slice(None))
        return
    ends = itertools.pairwise(rows * i // parts for i in range(parts + 1))
    with ThreadPoolExecutor(parts, "surefoot-filling") as pool:
        list(pool.map(fill, itertools.starmap(slice, ends)))
