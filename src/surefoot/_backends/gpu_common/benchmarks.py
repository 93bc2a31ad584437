"""The part of `KernelBenchmarks` that is the same for every `GpuMultiplier`."""

from functools import partial
from typing import Any

import numpy as np

from surefoot._util.arrays import HostArray


def product(backend: Any, a: HostArray, b: HostArray) -> tuple[Any, Any] | None:
    """Filling the result with NaN, and the gaps between submissions, count in its time."""
    multiplier, size = backend.multiplier(), len(a)
    if a.nbytes > multiplier.limits(a.nbytes).tile_bytes:
        return None
    runtime = multiplier._runtime
    x, y, c = multiplier.place(a[None]), multiplier.place(b[None]), runtime.buffer(a.nbytes)
    multiply = partial(multiplier.multiply_into, c, x, y, (1, size, size, size))
    return multiply, lambda n: runtime.download(c, np.float32, n * size).reshape(n, size)
