"""Fills large host arrays on several threads. Those that copy never wait for Python's lock."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from surefoot._util.arrays import HostArray
from surefoot._util.settings import threads

_WORTH_THREADS = 2 << 20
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
