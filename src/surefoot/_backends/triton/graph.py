"""torch on one card as the interpreter's array library, with CUDA graphs to replay steps."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot._backends.triton.card import Card
from surefoot._util import settings
from surefoot._util.arrays import HostArray


class _Namespace:
    """Where torch departs from the array API standard."""

    permute_dims = staticmethod(torch.permute)
    astype = staticmethod(Tensor.to)
    equal = staticmethod(torch.eq)
    bitwise_invert = staticmethod(torch.bitwise_not)
    max = staticmethod(torch.amax)
    min = staticmethod(torch.amin)
    windows = staticmethod(Tensor.unfold)
    uint32 = torch.int64  # torch's own has almost no operations

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(tuple(shape), dtype=dtype, device=self._device)

    @staticmethod
    def bitcast(x: Tensor, dtype: str) -> Tensor:
        if dtype == "uint32":
            return x.view(torch.int32).long()
        return (x.int() if dtype == "float32" else x).view(getattr(torch, dtype))

    @staticmethod
    def flip(x: Tensor, axis: Sequence[int]) -> Tensor:
        return x.flip(tuple(axis))

    @staticmethod
    def prod(x: Tensor, axis: Sequence[int], dtype: torch.dtype) -> Tensor:
        for each in reversed(axis):
            x = x.prod(each, dtype=dtype)
        return x

    @staticmethod
    def matmul(a: Tensor, b: Tensor) -> Tensor:
        # The program may have let torch round products to TF32, which is not the step's meaning.
        if a.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return (a.double() @ b.double()).to(a.dtype)
        if len(a) > 1:
            return a @ b
        # cuBLAS has quicker kernels for vectors than for matrices with one row or column.
        if b.shape[2] == 1:
            return torch.mv(a[0], b[0, :, 0])[None, :, None]
        if a.shape[1] == 1:
            return torch.mv(b[0].T, a[0, 0])[None, None]
        return torch.mm(a[0], b[0])[None]

    @staticmethod
    def take_rows(rows: Tensor, positions: Tensor) -> Tensor:
        return rows.gather(1, positions.long()[:, :, None].expand(-1, -1, rows.shape[2]))

    @staticmethod
    def add_rows(rows: Tensor, positions: Tensor, additions: Tensor) -> Tensor:
        return rows.scatter_add(1, positions.long()[:, :, None].expand_as(additions), additions)


class TorchLibrary:
    name = "torch"

    def __init__(self, card: Card) -> None:
        self._card = card
        self.xp = _Namespace(card.device)
        self.has_float64 = (
            card.device.type != "xpu" or torch.xpu.get_device_properties(card.device).has_fp64
        )

    def in_use(self) -> AbstractContextManager[None]:
        return self._card.in_use()

    def upload(self, array: HostArray) -> Tensor:
        dtype = np.int64 if array.dtype == np.uint32 else array.dtype
        return torch.from_numpy(np.array(array, dtype, order="C")).to(self._card.device)

    def download(self, array: Tensor) -> HostArray:
        return np.asarray(array.to("cpu", copy=True).contiguous().numpy())

    def can_record(self) -> bool:
        """Recording needs a stream of its own."""
        return self._card.device.type == "cuda" and settings.queues(bool(torch.version.hip)) > 1

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        work()  # libraries load their kernels at the first call, which cannot be recorded
        graph = torch.cuda.CUDAGraph()
        stream = _recording_stream(self._card.device)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


@functools.cache
def _recording_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
