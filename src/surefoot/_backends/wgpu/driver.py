"""The GPUs that wgpu sees, with what the operating system adds about each."""

import functools
import os
import warnings
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from surefoot._backends.wgpu import benchmarks
from surefoot._errors import DeviceLostError, DeviceUnavailableError
from surefoot._protocols.backend import (
    Backend,
    DeviceInfo,
    Driver,
    Findings,
    KernelBenchmarks,
    Kind,
)
from surefoot._util import install_advice, metal, pci

if TYPE_CHECKING:
    from surefoot._backends.wgpu.adapters import Adapter

_VENDORS = {
    0x1002: "AMD",
    0x106B: "Apple",
    0x10DE: "NVIDIA",
    0x13B5: "Arm",
    0x1414: "Microsoft",
    0x14E4: "Broadcom",
    0x5143: "Qualcomm",
    0x8086: "Intel",
    0x10005: "Mesa",
}
_KINDS: dict[str, Kind] = {"CPU": "software", "IntegratedGPU": "integrated"}
_AFTER_A_FORK = "wgpu would hang in a forked child of a process that has used it; leave isolate on"
_NO_VULKAN = "Intel's Max cards have no Vulkan, so use them through OpenCL or Triton"
# An estimate of finding and opening an adapter.
_START_SECONDS = 1.3

_opened_in: int | None = None
"""The process that has opened an adapter."""


class WgpuDriver(Driver):
    name, prefixes, rank = "wgpu", ("wgpu",), 30
    rate, starts_early = 8e12, True

    def find(self) -> Findings:
        """Software adapters too."""
        from surefoot._backends.wgpu.adapters import list_adapters

        try:
            metal_cards = metal.cards()
        except ImportError as error:
            metal_cards = []
            warnings.warn(f"external GPUs will show as discrete: {error}", RuntimeWarning, 1)
        infos = describe(list_adapters(), metal_cards, pci.cards())
        if any(info.kind != "software" for info in infos):
            return Findings(infos)
        return Findings(
            infos, "wgpu finds only software adapters" if infos else "wgpu finds no GPU"
        )

    def finds_in_worker(self) -> bool:
        """Loading drivers can abort or hang, makes a later fork hang, and fixes the list."""
        return True

    def open(self, info: DeviceInfo, twin: int) -> Backend:
        global _opened_in
        if _opened_in not in (None, os.getpid()):
            raise DeviceUnavailableError(_AFTER_A_FORK)
        _opened_in = os.getpid()
        return _backend(info.model, twin)

    def start_seconds(self) -> float:
        return _START_SECONDS

    def isolates(self, info: DeviceInfo, host_data: bool) -> bool:
        """An error in a submission aborts the process."""
        return True

    def remedies(self, vendors: Collection[str], found: Findings) -> list[str]:
        has_mesa = any(gpu.vendor == "Mesa" for gpu in found.usable)  # lavapipe
        intel = [card for card in pci.cards() if pci.VENDORS.get(card.vendor_id) == "Intel"]
        if "Intel" not in vendors or not intel or not all(card.is_intel_max for card in intel):
            return [install_advice.for_wgpu(vendors, has_mesa)]
        others = [vendor for vendor in vendors if vendor != "Intel"]
        return [_NO_VULKAN, *([install_advice.for_wgpu(others, has_mesa)] if others else [])]

    def describe(self, backend: Any) -> str:
        adapter = backend.runtime.adapter
        return f"{adapter.api}, driver {adapter.driver}" if adapter.driver else str(adapter.api)

    def exercise(self, backend: Any, queues: int) -> tuple[None, int]:
        super().exercise(backend, queues)
        return None, backend.runtime.adapter.device_id

    def benchmarks(self) -> KernelBenchmarks:
        return benchmarks


def describe(
    adapters: Sequence["Adapter"],
    metal_cards: Sequence[metal.MetalCard],
    pci_cards: Sequence[pci.PciCard],
) -> tuple[DeviceInfo, ...]:
    """Adapters have no address, so the n-th of a model is taken for the system's n-th."""
    unclaimed: list[metal.MetalCard | pci.PciCard] = [*metal_cards, *pci_cards]
    infos = []
    for adapter in adapters:
        kind, memory = _KINDS.get(adapter.type, "discrete"), None
        if card := next((card for card in unclaimed if _is_like(card, adapter)), None):
            unclaimed.remove(card)
            memory = card.memory
            if isinstance(card, metal.MetalCard):
                kind = card.kind
            elif card.removable:
                kind = "external"
            elif kind == "integrated":
                memory = None  # amdgpu gives only the small part that the firmware set aside
        name = f"wgpu:{adapter.index}"
        infos.append(DeviceInfo(name, kind, _vendor(adapter), adapter.model, "wgpu", memory))
    return tuple(infos)


def _is_like(card: metal.MetalCard | pci.PciCard, adapter: "Adapter") -> bool:
    if isinstance(card, metal.MetalCard):
        return adapter.api == "Metal" and card.model == adapter.model
    return (card.vendor_id, card.device_id) == (adapter.vendor_id, adapter.device_id)


def _vendor(adapter: "Adapter") -> str:
    named = (vendor for vendor in _VENDORS.values() if vendor.lower() in adapter.model.lower())
    return _VENDORS.get(adapter.vendor_id) or next(named, "unknown")


@functools.cache
def _backend(model: str, twin: int) -> Backend:
    """By model, since a card that comes or goes before a worker restarts shifts the numbers."""
    from surefoot._backends.wgpu.adapters import list_adapters
    from surefoot._backends.wgpu.backend import WgpuBackend

    numbers = [adapter.index for adapter in list_adapters() if adapter.model == model]
    if twin >= len(numbers):
        raise DeviceUnavailableError(f"{model} is no longer there")
    backend = WgpuBackend(numbers[twin])

    def refuse(*arguments: Any) -> None:
        raise DeviceLostError(_AFTER_A_FORK)

    def disable() -> None:
        """Every use of an inherited index begins with one of these."""
        vars(backend).update(place=refuse, store=refuse, release=lambda: None)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=disable)
    return backend
