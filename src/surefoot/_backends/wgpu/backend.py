"""One wgpu adapter as a backend."""

from surefoot._arrays import Array, HostArray, to_host
from surefoot._backends.wgpu.adapters import list_adapters
from surefoot._backends.wgpu.runtime import Runtime
from surefoot._errors import DeviceUnavailableError


class WgpuBackend:
    def __init__(self, adapter_index: int) -> None:
        adapters = list_adapters()
        if not 0 <= adapter_index < len(adapters):
            raise DeviceUnavailableError(
                f"there is no wgpu adapter {adapter_index}; wgpu finds {len(adapters)}"
            )
        self.runtime = Runtime(adapters[adapter_index])

    def place(self, array: Array) -> HostArray:
        return to_host(array)

    def release(self) -> None:
        self.runtime.release()
