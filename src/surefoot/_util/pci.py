"""What Linux knows of the GPUs on its PCI buses."""

from dataclasses import dataclass
from pathlib import Path

DEVICES = Path("/sys/bus/pci/devices")
VENDORS = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x8086: "Intel"}
INTEL_INTEGRATED = "0000:00:02.0"
"""Where Intel's processors put their GPU."""
_DISPLAY_CONTROLLER, _ACCELERATOR = 0x03, 0x12
_PONTE_VECCHIO = (0x0B69, 0x0B6E, *range(0x0BD0, 0x0BDC))


@dataclass(frozen=True)
class PciCard:
    address: str
    """As in "0000:03:00.0"."""
    vendor_id: int
    device_id: int
    removable: bool
    """False too where the kernel does not say."""
    memory: int | None
    """Only amdgpu tells."""

    @property
    def is_intel_max(self) -> bool:
        return VENDORS.get(self.vendor_id) == "Intel" and self.device_id in _PONTE_VECCHIO


def cards() -> list[PciCard]:
    """In the order of their addresses. Empty on other systems."""
    return [
        PciCard(
            folder.name,
            _number(folder / "vendor") or 0,
            _number(folder / "device") or 0,
            _text(folder / "removable") == "removable",
            _number(folder / "mem_info_vram_total") or None,
        )
        for folder in sorted(DEVICES.glob("*"))
        if _is_gpu(folder)
    ]


def _is_gpu(folder: Path) -> bool:
    """AMD's Instinct cards are of the class of accelerators, but so are others' NPUs and FPGAs."""
    kind = (_number(folder / "class") or 0) >> 16
    vendor = VENDORS.get(_number(folder / "vendor") or 0)
    return kind == _DISPLAY_CONTROLLER or (kind == _ACCELERATOR and vendor == "AMD")


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    try:
        return int(_text(path), 0)
    except ValueError:
        return None
