"""Waits for a device on the calling thread. This is the only use of wgpu-py's private names.

Its public waits hand over to a polling thread and back, which costs more than a small dispatch.
"""

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import ffi, lib, libf, new_struct

from surefoot._arrays import HostArray


def _note_status(status: int, message: object, outcome: object, unused: object) -> None:
    ffi.cast("int *", outcome)[0] = status


_ON_MAPPED = ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)", _note_status)


def wait(device: wgpu.GPUDevice) -> None:
    """Return when all that has been submitted has finished."""
    libf.wgpuDevicePoll(device._internal, True, ffi.NULL)


class Readback:
    """A buffer that the device copies into and the host reads. One thread at a time uses it."""

    def __init__(self, device: wgpu.GPUDevice, buffer: wgpu.GPUBuffer) -> None:
        self.buffer = buffer
        self._device = device
        self._status = ffi.new("int *")
        self._callback = new_struct(
            "WGPUBufferMapCallbackInfo",
            mode=lib.WGPUCallbackMode_AllowProcessEvents,
            callback=_ON_MAPPED,
            userdata1=self._status,
        )

    def read(self, into: HostArray) -> None:
        """Fill a byte array from the start of the buffer, once submitted work has finished."""
        handle, size = self.buffer._internal, len(into)
        self._status[0] = 0
        try:
            libf.wgpuBufferMapAsync(handle, lib.WGPUMapMode_Read, 0, size, self._callback)
        finally:  # the callback writes to this object, so even an interrupt must wait for it
            wait(self._device)
        if self._status[0] != lib.WGPUMapAsyncStatus_Success:
            raise RuntimeError(f"could not map a buffer (status {self._status[0]})")
        mapped = libf.wgpuBufferGetMappedRange(handle, 0, size)
        into[:] = np.frombuffer(ffi.buffer(mapped, size), np.uint8)
        libf.wgpuBufferUnmap(handle)
