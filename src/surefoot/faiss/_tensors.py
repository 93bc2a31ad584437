"""Results as torch tensors, which a program asks for by importing `contrib.torch_utils`."""

import sys
from typing import Any

import numpy as np

from surefoot._util.arrays import Array, HostArray, beside, is_tensor


def _asked_for() -> bool:
    modules = sys.modules
    return "faiss.contrib.torch_utils" in modules or "surefoot.faiss.contrib.torch_utils" in modules


def like(queries: Any, result: Array) -> Array:
    """On the device of the queries, if they are a tensor."""
    if not (is_tensor(queries) and _asked_for()) or is_tensor(result):
        return result
    return beside(result.astype(np.int64) if result.dtype == np.uint64 else result, queries)


def reconstructed(rows: HostArray) -> Array:
    """With no argument to show what is wanted, FAISS then returns a tensor of floats."""
    as_tensor = _asked_for() and rows.dtype == np.float32
    return sys.modules["torch"].from_numpy(rows) if as_tensor else rows
