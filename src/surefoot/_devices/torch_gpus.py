"""The GPUs that torch sees, and whether Triton can drive them."""

import functools
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

from surefoot import _queues, _settings
from surefoot._arrays import Array
from surefoot._devices import pci
from surefoot._devices.device import Device
from surefoot._devices.findings import Findings
from surefoot._devices.isolated import IsolatedDevice
from surefoot._devices.worker.supervisor import in_fresh_process
from surefoot._errors import DeviceLostError, DeviceUnavailableError
from surefoot._protocol import DeviceInfo, Kind

INSTALL = "pip install 'surefoot[triton]', with the torch build for your vendor's GPU"
VENDORS = {"cuda": "NVIDIA", "rocm": "AMD", "xpu": "Intel"}
_OLDEST_TRITON = (3, 6)


@functools.cache
def build() -> str | None:
    """Which torch is installed: "cuda", "rocm", "xpu", "cpu", "unknown", or None.

    It is read from torch's files, which spares the seconds that importing it takes.
    """
    try:
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            return None
        text = Path(spec.origin).with_name("version.py").read_text()
    except (OSError, ValueError):
        return "unknown"
    for field, family in (("hip", "rocm"), ("cuda", "cuda"), ("xpu", "xpu")):
        if re.search(rf"^{field}\b[^=\n]*= *['\"]", text, re.MULTILINE):
            return family
    return "cpu"


def has_started() -> bool:
    """Whether this process has already paid for importing torch and opening a GPU."""
    return _any_runtime("is_initialized")


def is_open() -> bool:
    """Whether Triton has been started on a GPU of this process."""
    return _here.cache_info().currsize > 0


def _in_bad_fork() -> bool:
    return _any_runtime("_is_in_bad_fork")


def _any_runtime(question: str) -> bool:
    runtimes = (sys.modules.get("torch.cuda"), sys.modules.get("torch.xpu"))
    return any(getattr(runtime, question, bool)() for runtime in runtimes)


def name_of(tensor: Array) -> str:
    """The device that holds a tensor."""
    kind = tensor.device.type
    return f"{_cuda_family() if kind == 'cuda' else kind}:{tensor.device.index}"


@functools.cache
def find() -> Findings:
    if build() is None:
        return Findings((), "torch is not installed")
    if build() == "cpu":
        return Findings((), "torch is a CPU-only build")
    # Asking starts the driver, which must then be kept out of this process as well.
    if _in_bad_fork() or (_settings.isolate(build() == "rocm") and not has_started()):
        try:
            found: Findings = in_fresh_process("torch's search for GPUs", _probe)
        except DeviceLostError as error:
            return Findings((), f"torch failed to start: {error}")
        return found
    if not has_started():
        _limit_queues()
    return _probe()


def _probe() -> Findings:
    try:
        import torch

        cards = [
            (f"{family}:{i}", runtime.get_device_properties(i))
            for family, runtime in ((_cuda_family(), torch.cuda), ("xpu", torch.xpu))
            if runtime.is_available()
            for i in range(runtime.device_count())
        ]
        problem = _triton_problem() if cards else "torch sees no GPU"
    except Exception as error:  # mismatched packages and drivers fail in every way there is
        return Findings((), f"torch or Triton failed to start: {type(error).__name__}: {error}")
    if problem:
        return Findings((), problem)
    problems = {name: _card_problem(name, card) for name, card in cards}
    usable = tuple(_describe(name, card) for name, card in cards if not problems[name])
    return Findings(usable, "; ".join(filter(None, problems.values())) or None)


def open_gpu(info: DeviceInfo, host_data: bool = True) -> Device:
    # Only ending its context is sure to quieten an AMD card, and that takes a process of its own.
    if _settings.isolate(_in_bad_fork() or (build() == "rocm" and host_data)):
        return _isolated(info)
    if _in_bad_fork():
        raise DeviceUnavailableError("a forked child can use a GPU only with isolate on")
    return _here(info)


@functools.cache
def _isolated(info: DeviceInfo) -> Device:
    return IsolatedDevice(info, functools.partial(_backend, info.name), _worker_environment)


@functools.cache
def _here(info: DeviceInfo) -> Device:
    _limit_queues()
    return Device(info, _backend(info.name))


def _backend(name: str) -> Any:
    from triton.runtime import driver

    from surefoot._backends.triton.backend import TritonBackend

    # This builds Triton's launcher, so a broken compiler or driver shows now and not in a search.
    driver.active.get_current_target()
    return TritonBackend(name.replace("rocm", "cuda"))


def _wants_one_hip_queue() -> bool:
    return build() == "rocm" and _settings.queues(rocm=True) == 1


def _worker_environment() -> dict[str, str]:
    return _queues.for_new_process() if _wants_one_hip_queue() else {}


def _limit_queues() -> None:
    if _wants_one_hip_queue():
        _queues.limit_this_process()


def _cuda_family() -> str:
    return "rocm" if sys.modules["torch"].version.hip else "cuda"


def _triton_problem() -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"triton cannot be imported: {error}"
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < _OLDEST_TRITON:
        return f"triton {triton.__version__} is older than {_OLDEST_TRITON[0]}.{_OLDEST_TRITON[1]}"
    if not any(map(shutil.which, (os.environ.get("CC", "cc"), "gcc", "clang"))):
        return "Triton needs a C compiler, and none is on PATH"
    if not (Path(sysconfig.get_paths()["include"]) / "Python.h").exists():
        return "Triton needs Python.h; install your system's Python development package"
    return None


def _card_problem(name: str, card: Any) -> str | None:
    if name.startswith("cuda") and card.major < 8:
        return f"{name} ({card.name}) is older than Ampere, where Triton's matrix support begins"
    if name.startswith("rocm") and card.gcnArchName.startswith(("gfx10", "gfx900", "gfx906")):
        return f"{name} ({card.name}) has no matrix units"
    if name.startswith("xpu") and not card.has_fp64:
        return f"{name} ({card.name}) has no float64"
    return None


def _describe(name: str, card: Any) -> DeviceInfo:
    kind: Kind = "discrete"
    if getattr(card, "is_integrated", False) or getattr(card, "is_integrated_gpu", False):
        kind = "integrated"
    elif hasattr(card, "pci_bus_id"):
        slot = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}."
        if any(seen.removable and seen.address.startswith(slot) for seen in pci.cards()):
            kind = "external"
    return DeviceInfo(
        name, kind, VENDORS[name.partition(":")[0]], card.name, "triton", card.total_memory
    )
