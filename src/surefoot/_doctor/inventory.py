"""Which devices there are, which one "auto" takes, and which ones the doctor examines."""

from collections.abc import Sequence
from dataclasses import asdict

from surefoot._devices import registry, remedies, routes, selection
from surefoot._doctor.results import Result, Status
from surefoot._errors import SurefootError
from surefoot._protocols.backend import DeviceInfo
from surefoot._util import settings


def listing() -> Result:
    listed = registry.devices()
    devices = dict.fromkeys([*listed, *registry.every_gpu()])  # each card's second name too
    details = []
    for device in devices:
        memory = f", {device.memory / 2**30:.1f} GiB" if device.memory else ""
        note = registry.reserved(device) if device in listed else "a second way to a card above"
        line = f"{device.name}: {device.model}, {device.kind}{memory}"
        details.append(f"{line} ({note})" if note else line)
    gpus = sum(device.kind not in ("cpu", "software") for device in listed)
    summary = f"{gpus} GPU{'s' * (gpus > 1)} and the CPU"
    figures = {"list": [*map(asdict, devices)]}
    if registry.gpus():
        return Result("devices", Status.PASS, summary, details, figures=figures)
    summary = f"no GPU can be used: {registry.why_no_gpu()}"
    return Result("devices", Status.WARN, summary, details, remedies.for_no_gpu(), figures)


def automatic() -> Result:
    configured = settings.setting("device")
    found = resolve("auto")
    if not found:
        summary = f"SUREFOOT_DEVICE is {configured!r}, and there is no such device"
        return Result("auto", Status.FAIL, summary, remedies=["Unset it, or name a device above."])
    name = ", ".join(device.name for device in found)
    if configured not in (None, "auto"):
        summary = f"takes {name}, because SUREFOOT_DEVICE says so"
    elif name == "cpu":
        summary = "takes cpu, as no GPU can be used"
    elif len(found) > 1:
        name = found[0].name
        summary = (
            f"takes {name} for long jobs, {found[1].name} for shorter ones on host data, and cpu "
            "for those that finish before a GPU would start"
        )
    else:
        summary = f"takes {name}, and cpu for jobs that finish before a GPU would start"
    return Result("auto", Status.PASS, summary, figures={"device": name})


def resolve(name: str) -> list[DeviceInfo]:
    """The devices that a name stands for; none if it is not there. It opens no GPU."""
    try:
        wanted = selection.configured(name)
        if wanted == "all":
            listed = [device for device in registry.devices() if device.kind != "software"]
            return _with_quickest(listed[:-1]) + listed[-1:]
        best = list(registry.candidates())[:1]
        if wanted == "auto":
            return _with_quickest(best) or [registry.cpu_info()]
        return [best[0] if each == "gpu" else registry.named(str(each)) for each in wanted]
    except (SurefootError, IndexError):
        return []


def _with_quickest(gpus: list[DeviceInfo]) -> list[DeviceInfo]:
    """Short jobs may reach a card under another name than the one that it is listed by."""
    return list(dict.fromkeys(filter(None, [*gpus, routes.for_short_jobs()])))


def missing(names: Sequence[str]) -> list[Result]:
    remedy = "Name a device that is listed, or see above why its backend is missing."
    return [
        Result("--device", Status.FAIL, f"there is no device {name!r}", remedies=[remedy])
        for name in names
        if not resolve(name)
    ]
