"""Waits for a device on the calling thread, through wgpu's C interface.

wgpu-py's own waits hand over to a polling thread and back, which costs more than a small dispatch.
"""

import time
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import ffi, lib, libf, new_struct

from surefoot._util.arrays import HostArray

# A pause is a tenth of the time waited so far, within these. wgpu's own wait on Metal pauses 1 ms.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 5e-5, 1e-3
_unanswered: set[Any] = set()
"""Keeps alive what a callback has yet to write to, even if the wait for it is interrupted."""


def _note_status(status: int, message: object, outcome: object, unused: object) -> None:
    ffi.cast("int *", outcome)[0] = status


_ON_MAPPED = ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)", _note_status)


def wait(device: wgpu.GPUDevice, blocking: bool) -> None:
    """Return when all that has been submitted has ended.

    On Metal a `blocking` wait never returns if a command buffer fails; the other kind does.
    """
    if blocking:
        libf.wgpuDevicePoll(device._internal, True, ffi.NULL)
        return
    start = time.perf_counter()
    # The header declares 32 bits, but the library sets only the lowest byte.
    while not libf.wgpuDevicePoll(device._internal, False, ffi.NULL) & 0xFF:
        time.sleep(min(max(_SHORTEST_PAUSE, (time.perf_counter() - start) / 10), _LONGEST_PAUSE))


def wait_for(device: wgpu.GPUDevice, submission: int) -> None:
    """A blocking wait for the submission of that index. Later ones may still be running."""
    libf.wgpuDevicePoll(device._internal, True, [submission])


class Readback:
    """A buffer that the device copies into and the host reads. One thread at a time uses it."""

    def __init__(self, device: wgpu.GPUDevice, buffer: wgpu.GPUBuffer, blocking: bool) -> None:
        self.buffer = buffer
        self._device = device
        self._blocking = blocking
        self._status = ffi.new("int *")
        self._callback = new_struct(
            "WGPUBufferMapCallbackInfo",
            mode=lib.WGPUCallbackMode_AllowProcessEvents,
            callback=_ON_MAPPED,
            userdata1=self._status,
        )

    def read(self, *parts: HostArray) -> None:
        """Fill byte arrays in turn from the buffer, once submitted work has ended."""
        handle, size = self.buffer._internal, sum(map(len, parts))
        self._status[0] = 0
        _unanswered.add(self._status)
        libf.wgpuBufferMapAsync(handle, lib.WGPUMapMode_Read, 0, size, self._callback)
        wait(self._device, self._blocking)
        _unanswered.discard(self._status)
        if self._status[0] != lib.WGPUMapAsyncStatus_Success:
            raise RuntimeError(f"could not map a buffer (status {self._status[0]})")
        mapped = libf.wgpuBufferGetMappedRange(handle, 0, size)
        data = np.frombuffer(ffi.buffer(mapped, size), np.uint8)
        for part in parts:
            part[:], data = data[: len(part)], data[len(part) :]
        libf.wgpuBufferUnmap(handle)
