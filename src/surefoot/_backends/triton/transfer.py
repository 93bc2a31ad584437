"""Moves arrays between the host and the card, on the current stream only."""

import itertools
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from surefoot._arrays import HostArray
from surefoot._settings import threads

# Through pinned buffers that several threads fill, 4 GB takes a quarter of the time of a plain
# copy (H100). Below a few buffers' worth there is nothing to overlap.
_STAGE_BYTES, _MOST_FILLERS, _MOST_EMPTIERS = 8 << 20, 8, 12


def runtime(device: torch.device) -> Any:
    """torch.cuda or torch.xpu."""
    return getattr(torch, device.type)


def event(device: torch.device) -> Any:
    """An event recorded now. Where the driver allows, waiting for it sleeps instead of spinning."""
    made = torch.cuda.Event(blocking=True) if device.type == "cuda" else runtime(device).Event()
    made.record(runtime(device).current_stream(device))
    return made


def wait(device: torch.device) -> None:
    """Until the current stream's work is done."""
    if device.type != "cpu":
        event(device).synchronize()


def upload(array: HostArray, device: torch.device, dtype: Any = None) -> torch.Tensor:
    """A contiguous copy of a host array with any strides, converted to a NumPy dtype if given."""
    dtype = np.dtype(dtype or array.dtype)
    row_bytes = dtype.itemsize * int(np.prod(array.shape[1:]))
    if device.type == "cpu" or len(array) * row_bytes < 4 * _STAGE_BYTES:
        return torch.from_numpy(np.array(array, dtype, order="C")).to(device)

    step = max(1, _STAGE_BYTES // row_bytes)
    starts = range(0, len(array), step)
    kind = torch.from_numpy(np.empty(0, dtype)).dtype
    result = torch.empty(array.shape, dtype=kind, device=device)
    fillers = min(threads(), _MOST_FILLERS)
    stages = [
        torch.empty((step, *array.shape[1:]), dtype=kind, pin_memory=True)
        for _ in range(min(len(starts), 2 * fillers + 1))
    ]

    def fill(stage: torch.Tensor, start: int, emptied: Any) -> torch.Tensor:
        if emptied is not None:
            emptied.synchronize()
        source = array[start : start + step]
        np.copyto(stage.numpy()[: len(source)], source, casting="unsafe")
        return stage[: len(source)]

    with ThreadPoolExecutor(fillers) as pool:
        filling = [pool.submit(fill, *pair, None) for pair in zip(stages, starts, strict=False)]
        for start, slot in zip(starts, itertools.cycle(range(len(stages))), strict=False):
            result[start : start + step].copy_(filling[slot].result(), non_blocking=True)
            if (later := start + len(stages) * step) < len(array):
                filling[slot] = pool.submit(fill, stages[slot], later, event(device))
    return result


def download(tensor: torch.Tensor) -> HostArray:
    """Through pinned buffers that several threads empty, as the host's page faults are slow."""
    if tensor.device.type == "cpu" or tensor.nbytes < 4 * _STAGE_BYTES:
        return np.asarray(tensor.cpu())
    source, step = tensor.reshape(-1), _STAGE_BYTES // tensor.itemsize
    result = np.empty(len(source), str(tensor.dtype).removeprefix("torch."))

    def empty(stage: torch.Tensor, start: int, filled: Any) -> torch.Tensor:
        filled.synchronize()
        target = result[start : start + step]
        target[:] = stage.numpy()[: len(target)]
        return stage

    workers = min(threads(), _MOST_EMPTIERS)
    busy: deque[Future[torch.Tensor]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, len(source), step):
            if len(busy) > workers:
                stage = busy.popleft().result()
            else:
                stage = torch.empty(step, dtype=tensor.dtype, pin_memory=True)
            piece = source[start : start + step]
            stage[: len(piece)].copy_(piece, non_blocking=True)
            busy.append(pool.submit(empty, stage, start, event(tensor.device)))
        for emptying in busy:
            emptying.result()
    return result.reshape(tensor.shape)
