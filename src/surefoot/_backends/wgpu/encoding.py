"""Records and submits commands through wgpu's C interface.

wgpu-py's own classes build a descriptor and an object at each step, which takes longer than a small
search does on the card.
"""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import wgpu
from wgpu.backends.wgpu_native._api import ffi, lib, libf

from surefoot._util.arrays import HostArray

Buffer: TypeAlias = wgpu.GPUBuffer

# Finishing a dispatch takes about three times as long as recording it.
_FINISHING_THREADS = 4


class Span(NamedTuple):
    """Part of a buffer, in bytes."""

    buffer: Buffer
    offset: int
    size: int


@dataclass(frozen=True, eq=False)
class Pipeline:
    handle: Any
    layout: Any
    bindings: Mapping[str, int]
    """Each declared buffer's name and number, in the order of the numbers."""


class Dispatch(NamedTuple):
    """Made by `Runtime.dispatch`. It can be submitted any number of times."""

    pipeline: Pipeline
    group: Any
    grid: tuple[int, ...]


class Copy(NamedTuple):
    source: Span
    target: Buffer
    offset: int = 0


Command: TypeAlias = Dispatch | Copy


def record(device: wgpu.GPUDevice, commands: Iterable[Command]) -> Any:
    """An encoder that holds them, for `finish`."""
    made = libf.wgpuDeviceCreateCommandEncoder(device._internal, ffi.NULL)
    encoder, compute = ffi.gc(made, lib.wgpuCommandEncoderRelease), None
    for command in commands:
        if isinstance(command, Dispatch):
            if compute is None:
                made = libf.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
                compute = ffi.gc(made, lib.wgpuComputePassEncoderRelease)
            pipeline, group, grid = command
            # These only record. An error comes from the calls that end the pass and the encoder.
            lib.wgpuComputePassEncoderSetPipeline(compute, pipeline.handle._internal)
            lib.wgpuComputePassEncoderSetBindGroup(compute, 0, group._internal, 0, ffi.NULL)
            lib.wgpuComputePassEncoderDispatchWorkgroups(compute, *(*grid, 1, 1)[:3])
            continue
        if compute is not None:
            libf.wgpuComputePassEncoderEnd(compute)
            compute = None
        (source, offset, size), target, place = command
        libf.wgpuCommandEncoderCopyBufferToBuffer(
            encoder, source._internal, offset, target._internal, place, size
        )
    if compute is not None:
        libf.wgpuComputePassEncoderEnd(compute)
    return encoder


def finish(encoder: Any) -> Any:
    """A command buffer, to be submitted once. wgpu validates and translates the commands here."""
    return ffi.gc(libf.wgpuCommandEncoderFinish(encoder, ffi.NULL), lib.wgpuCommandBufferRelease)


def finish_in_threads(encoders: Iterable[Any]) -> list[Any]:
    """Each is finished while the iterable records the next."""
    with ThreadPoolExecutor(_FINISHING_THREADS, "surefoot-encoding") as pool:
        return list(pool.map(finish, encoders))


def submit(device: wgpu.GPUDevice, buffers: list[Any]) -> int:
    """Returns the submission's index."""
    return int(libf.wgpuQueueSubmitForIndex(device.queue._internal, len(buffers), buffers))


def write(device: wgpu.GPUDevice, buffer: Buffer, offset: int, data: HostArray) -> None:
    """`data` is contiguous bytes, a multiple of 4."""
    queue = device.queue._internal
    libf.wgpuQueueWriteBuffer(queue, buffer._internal, offset, ffi.from_buffer(data), len(data))
