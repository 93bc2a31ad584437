"""A quick look at large host arrays, on the native core's threads, before `check_values`."""

import numpy as np

from surefoot._util.arrays import Array, on_host
from surefoot._util.settings import threads

_WORTH_THREADS = 1 << 18


def surely_searchable(matrix: Array) -> bool:
    """True only for a matrix that passes `check_values`, as any finite float32 does."""
    if not on_host(matrix) or matrix.size < _WORTH_THREADS or matrix.dtype != np.float32:
        return False
    from surefoot._native import all_finite

    plain = matrix.flags.c_contiguous and matrix.flags.aligned
    return bool(plain and all_finite(np.asarray(matrix), threads()))
