"""The devices that every machine has."""

import functools
import platform
from pathlib import Path

from surefoot._devices.device import Device
from surefoot._memory import total_memory
from surefoot._protocol import DeviceInfo

_VENDORS = ("Intel", "AMD", "Apple")


@functools.cache
def cpu_info() -> DeviceInfo:
    model = _cpu_model()
    vendor = next((vendor for vendor in _VENDORS if vendor in model), platform.machine())
    return DeviceInfo("cpu", "cpu", vendor, model, "cpu", total_memory())


def cpu(kernel: str | None = None) -> Device:
    from surefoot._backends.cpu import CpuBackend

    return Device(cpu_info(), CpuBackend(kernel))


def reference() -> Device:
    from surefoot._backends.reference import ReferenceBackend

    info = DeviceInfo("reference", "cpu", "NumPy", "plain NumPy", "reference", None)
    return Device(info, ReferenceBackend())


def _cpu_model() -> str:
    try:
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    except OSError:
        pass
    return platform.processor() or platform.machine()
