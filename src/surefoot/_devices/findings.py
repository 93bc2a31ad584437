"""What one backend's search for GPUs turned up."""

from dataclasses import dataclass

from surefoot._protocol import DeviceInfo


@dataclass(frozen=True)
class Findings:
    usable: tuple[DeviceInfo, ...]
    problem: str | None
    """Why there are none, or why some are left out."""
