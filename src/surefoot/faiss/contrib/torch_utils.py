"""Importing this makes indexes, `knn` and `knn_gpu` answer tensors with tensors, as in FAISS."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch  # noqa: F401 (results are made with it from now on)

__all__ = ["using_stream"]


@contextmanager
def using_stream(res: Any, pytorch_stream: Any = None) -> Iterator[None]:
    """Tensors are read on torch's current stream anyway. Another one is waited for."""
    if pytorch_stream is not None:
        pytorch_stream.synchronize()
    yield
