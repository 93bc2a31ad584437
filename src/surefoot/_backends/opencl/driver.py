"""The devices that OpenCL reaches, and in which process each is found and run."""

import functools
import importlib.util
import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, cast

from surefoot._backends.gpu_common import benchmarks
from surefoot._backends.opencl import discovery
from surefoot._errors import DeviceUnavailableError
from surefoot._protocols.backend import (
    Backend,
    DeviceInfo,
    Driver,
    Findings,
    KernelBenchmarks,
    Kind,
)
from surefoot._util import forks, install_advice, pci, rocm, settings
from surefoot._util.locks import Lock

# Estimates: opening a card in this process; in a worker; uploading to an open card.
_START_SECONDS, _WORKER_START_SECONDS, _WARM_START_SECONDS = 0.7, 1.0, 0.005

_opening = Lock()
_backends: dict[tuple[Kind, str, int], Backend] = {}


class OpenCLDriver(Driver):
    name, prefixes, rank = "opencl", ("opencl",), 20
    rate, runs_loops = 5.5e13, False
    starts_early = releases_when_idle = True
    # ROCm's OpenCL ignores HIP's variables.
    obeys_visibility, visibility_exceptions = True, ("AMD", "Intel")

    def find(self) -> Findings:
        """CPU devices too, as software."""
        if obstacle := _obstacle():
            return obstacle
        return describe(discovery.devices())

    def finds_in_worker(self) -> bool:
        """Loading drivers can abort or hang, and starts runtimes that a fork would break."""
        return _obstacle() is None

    def find_at_once(self) -> Findings | None:
        """NVIDIA's cards, whose driver this process is about to load anyway."""
        if _obstacle() or settings.isolate(forks.inherited_a_runtime()) or _loads_every_driver():
            return None
        try:
            if not discovery.nvidia_can_load_alone():
                return None
            found = describe(discovery.devices(only_nvidia=True))
        except Exception:  # the worker that looks next will fail too, and say why
            return None
        return found if found.usable else None

    def open(self, info: DeviceInfo, twin: int) -> Backend:
        if forks.inherited_a_runtime():
            raise DeviceUnavailableError("a forked child can use a GPU only with isolate on")
        with _opening:
            if (key := (info.kind, info.model, twin)) not in _backends:
                _backends[key] = _open(info, twin)
            return _backends[key]

    def proves_slow(self, backend: Any) -> bool:
        return not backend.uses_matrix_units()

    def start_seconds(self) -> float | None:
        if any(key[0] != "software" for key in [*_backends]) and not forks.inherited_a_runtime():
            return _WARM_START_SECONDS
        return _cold_start_seconds()

    def isolates(self, info: DeviceInfo, host_data: bool) -> bool:
        # Only ending its context is sure to let an AMD card idle, and Intel's driver can hang.
        return info.vendor != "NVIDIA" or forks.inherited_a_runtime()

    def worker_environment(self) -> Mapping[str, str]:
        return rocm.for_new_process() if _wants_one_rocm_queue() else {}

    def vendors(self) -> Collection[str]:
        return install_advice.opencl_vendors()

    def remedies(self, vendors: Collection[str], found: Findings) -> list[str]:
        if found.remedy:
            return [found.remedy]
        missing = set(vendors) - {gpu.vendor for gpu in found.usable if gpu.kind != "software"}
        return [
            install_advice.for_opencl(vendor) for vendor in discovery.VENDORS if vendor in missing
        ]

    def describe(self, backend: Any) -> str:
        return str(backend.describe())

    def exercise(self, backend: Any, queues: int) -> tuple[str | None, int | None]:
        super().exercise(backend, queues)
        cards = _may_be(backend.device, pci.cards())
        return cards[0].address.partition(".")[0] if len(cards) == 1 else None, None

    def benchmarks(self) -> KernelBenchmarks:
        return cast(KernelBenchmarks, benchmarks)

    def uses_rocm(self, info: DeviceInfo) -> bool:
        return info.vendor == "AMD"


def describe(devices: list[Any]) -> Findings:
    from surefoot._backends.opencl.micro_kernels import has_matrix_units

    cards = pci.cards()
    infos = tuple(_describe(f"opencl:{i}", device, cards) for i, device in enumerate(devices))
    slow = frozenset(
        i for i, device in zip(infos, devices, strict=True) if not has_matrix_units(device)
    )
    if any(info.kind != "software" for info in infos):
        return Findings(infos, slow=slow)
    problem = "OpenCL finds only software devices" if infos else "OpenCL finds no GPU"
    return Findings(infos, problem, slow=slow)


def _describe(name: str, device: Any, cards: list[pci.PciCard]) -> DeviceInfo:
    import pyopencl as cl

    vendor = discovery.vendor_of(device) or device.platform.name
    kind: Kind = "discrete"
    if not device.type & cl.device_type.GPU:
        kind = "software"
    elif device.host_unified_memory:
        kind = "integrated"
    elif (possible := _may_be(device, cards)) and all(card.removable for card in possible):
        kind = "external"
    memory = None if kind == "software" else device.global_mem_size
    return DeviceInfo(name, kind, vendor, _model(device), "opencl", memory)


def _model(device: Any) -> str:
    """AMD's driver names a device after its architecture."""
    has_board = "cl_amd_device_attribute_query" in device.extensions.split()
    return str((has_board and device.board_name_amd) or device.name).strip()


def _may_be(device: Any, cards: list[pci.PciCard]) -> list[pci.PciCard]:
    """The cards on the PCI bus that this device may be. pyopencl gives no address for Intel's."""
    vendor, extensions = discovery.vendor_of(device), device.extensions.split()
    own = [card for card in cards if vendor and pci.VENDORS.get(card.vendor_id) == vendor]
    if "cl_nv_device_attribute_query" in extensions:
        bus, slot = device.pci_bus_id_nv, device.pci_slot_id_nv >> 3
    elif "cl_amd_device_attribute_query" in extensions:
        bus, slot = device.topology_amd.bus & 0xFF, device.topology_amd.device
    else:
        integrated = bool(device.host_unified_memory)
        return [card for card in own if (card.address == pci.INTEL_INTEGRATED) == integrated]
    return [card for card in own if f":{bus:02x}:{slot:02x}." in card.address]


def _open(info: DeviceInfo, twin: int) -> Backend:
    """By model, since a card that comes or goes before a worker restarts shifts the numbers."""
    alone = info.vendor == "NVIDIA" and not _loads_every_driver()
    if not alone and not discovery.has_loaded() and _wants_one_rocm_queue():
        rocm.limit_this_process()
    twins = [device for device in discovery.devices(alone) if _model(device) == info.model]
    if twin >= len(twins):
        raise DeviceUnavailableError(
            f"{info.model} is not among the OpenCL devices of this process"
        )

    from surefoot._backends.opencl.backend import OpenCLBackend

    return OpenCLBackend(twins[twin], info.name)


def _loads_every_driver() -> bool:
    """With isolation off, this process must be able to open any device later."""
    return not settings.isolate(True)


def _wants_one_rocm_queue() -> bool:
    return rocm.KFD_DEVICE.exists() and settings.queues(on_rocm=True) == 1


def _obstacle() -> Findings | None:
    if sys.platform == "darwin":
        return Findings((), "OpenCL is not used on macOS")
    if "pyopencl" not in sys.modules and importlib.util.find_spec("pyopencl") is None:
        remedy = f"run `{install_advice.for_module('pyopencl')}`"
        return Findings((), "pyopencl is not installed", remedy)
    if sys.platform == "win32":
        there = Path(os.environ.get("SYSTEMROOT", ""), "System32", "OpenCL.dll").exists()
    else:
        there = bool(discovery.registered() or discovery.libraries())
    return None if there else Findings((), "no OpenCL driver is installed")


@functools.cache
def _cold_start_seconds() -> float | None:
    """Cached, as every job of middling size asks."""
    if _obstacle():
        return None
    if sys.platform == "win32":
        return _WORKER_START_SECONDS
    if vendors := discovery.libraries():
        return _START_SECONDS if "NVIDIA" in vendors else _WORKER_START_SECONDS
    return None
