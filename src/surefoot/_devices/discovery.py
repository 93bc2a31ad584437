"""Lists devices, and opens one by name."""

from surefoot._devices import host, torch_gpus
from surefoot._devices.device import Device
from surefoot._errors import DeviceUnavailableError
from surefoot._protocol import DeviceInfo


def devices() -> list[DeviceInfo]:
    """Every device that surefoot can use here: the GPUs, best first, and then the CPU."""
    return [*gpus(), host.cpu_info()]


def gpus() -> list[DeviceInfo]:
    return sorted(torch_gpus.find().usable, key=lambda gpu: gpu.kind == "integrated")


def why_no_gpu() -> str:
    return torch_gpus.find().problem or "no GPU was found"


def open_device(name: str) -> Device:
    if name == "cpu":
        return host.cpu()
    if name == "reference":
        return host.reference()
    for gpu in gpus():
        if name in (gpu.name, gpu.name.removesuffix(":0"), "gpu"):
            return torch_gpus.open_gpu(gpu)
    present = ", ".join(f"{device.name} ({device.model})" for device in devices())
    problem = torch_gpus.find().problem
    advice = f" For a GPU: {problem}; {torch_gpus.INSTALL}." if problem else ""
    raise DeviceUnavailableError(f"there is no device {name!r}. Present: {present}.{advice}")
