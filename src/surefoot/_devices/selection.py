"""Decides where a job runs, and says why."""

from dataclasses import dataclass

from surefoot._arrays import Array, on_host
from surefoot._devices import discovery, host, torch_gpus
from surefoot._devices.device import Device
from surefoot._errors import BadTypeError, DeviceUnavailableError
from surefoot._settings import setting, threads

# One core's multiply-adds a second in the int8 scan, on the low side (AVX2).
_CORE_RATE = 5e10
# Importing torch and opening a card, against uploading to one that is open (H100).
_COLD_START_SECONDS, _WARM_START_SECONDS = 3.0, 0.005


@dataclass(frozen=True)
class Placement:
    device: Device
    reason: str
    movable: bool = False
    """Whether "auto" chose it, so that work may move elsewhere."""
    provisional: bool = False
    """Whether it was chosen only because the job was small."""


def place(wanted: str | Device, data: Array, work: float) -> Placement:
    """Choose for `data`, on which about `work` multiply-adds will be spent."""
    if isinstance(wanted, Device):
        return Placement(wanted, "asked for by name")
    if not isinstance(wanted, str):
        raise BadTypeError(f"device must be a name such as 'auto' or 'cuda:0', not {wanted!r}")
    if wanted != "auto":
        return Placement(discovery.open_device(wanted), "asked for by name")
    if (configured := setting("device")) not in (None, "auto"):
        return Placement(discovery.open_device(configured), "set by configure or SUREFOOT_DEVICE")
    if not on_host(data):
        return _automatic(torch_gpus.name_of(data), "the data is already there")
    return for_work(work)


def for_work(work: float) -> Placement:
    """The automatic choice for host data."""
    if not worth_a_gpu(work):
        return Placement(host.cpu(), "the CPU finishes before a GPU would start", True, True)
    if not discovery.gpus():
        return Placement(host.cpu(), f"no GPU can be used: {discovery.why_no_gpu()}", True)
    return _automatic("gpu", "the best GPU")


def worth_a_gpu(work: float) -> bool:
    start = _WARM_START_SECONDS if torch_gpus.has_started() else _COLD_START_SECONDS
    return work > _CORE_RATE * _WARM_START_SECONDS and work > _CORE_RATE * threads() * start


def after_failure(placement: Placement, error: Exception) -> Placement | None:
    """Where the job goes next, or None if it may not move."""
    if not placement.movable or placement.device.info.name == "cpu":
        return None
    return Placement(host.cpu(), f"{placement.device.info.name} failed: {error}", True)


def _automatic(name: str, reason: str) -> Placement:
    try:
        return Placement(discovery.open_device(name), reason, True)
    except DeviceUnavailableError as error:
        return Placement(host.cpu(), f"no GPU can be used: {error}", True)
