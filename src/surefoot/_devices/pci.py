"""What Linux knows of the GPUs on its PCI buses."""

from dataclasses import dataclass
from pathlib import Path

DEVICES = Path("/sys/bus/pci/devices")
_GPU_CLASSES = (0x03, 0x12)  # display controllers, and accelerators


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
        if (_number(folder / "class") or 0) >> 16 in _GPU_CLASSES
    ]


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
