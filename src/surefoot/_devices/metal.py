"""What Metal knows of a Mac's GPUs. wgpu calls an external one discrete, and gives no memory."""

import sys
from dataclasses import dataclass
from typing import Any

from surefoot._protocol import Kind


@dataclass(frozen=True)
class MetalCard:
    model: str
    kind: Kind
    memory: int | None


def cards() -> list[MetalCard]:
    """In Metal's order, which is also wgpu's among cards of one model. Empty on other systems."""
    if sys.platform == "darwin":
        import Metal

        return [describe(device) for device in Metal.MTLCopyAllDevices()]
    else:
        return []


def describe(device: Any) -> MetalCard:
    """`device` is an MTLDevice."""
    kind: Kind = "discrete"
    if device.isRemovable():
        kind = "external"
    elif device.isLowPower() or device.hasUnifiedMemory():  # Apple silicon is not "low power"
        kind = "integrated"
    return MetalCard(str(device.name()), kind, int(device.recommendedMaxWorkingSetSize()) or None)
