"""The GPUs that torch sees, and whether Triton can drive them."""

import functools
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from surefoot._errors import DeviceUnavailableError
from surefoot._protocols.backend import Backend, DeviceInfo, Driver, Findings, Kind
from surefoot._util import forks, install_advice, pci, rocm, settings, visibility
from surefoot._util.arrays import Array, is_tensor
from surefoot._util.install_advice import torch_build

VENDORS = install_advice.TORCH_BUILDS
_OLDEST_TRITON = (3, 6)
# Polaris and older, Vega with its APUs, and RDNA1 and 2.
_NO_MATRIX_UNITS = re.compile(r"gfx([678]|90[02469c]|10)")
_USE_WGPU = "use such a card through wgpu, which needs only its graphics driver"
# Estimates: importing torch and opening a card; only starting Triton; uploading to an open card.
_COLD_START_SECONDS, _TRITON_START_SECONDS, _WARM_START_SECONDS = 3.0, 1.0, 0.005


class TritonDriver(Driver):
    name, prefixes, rank = "triton", tuple(VENDORS), 10
    rate = 9e13
    obeys_visibility, most_queues = True, 2
    sees_hotplug = False  # torch fixes its list as it starts

    def find(self) -> Findings:
        if torch_build() is None:
            return Findings((), "torch is not installed")
        if torch_build() == "cpu":
            return Findings((), "torch is a CPU-only build")
        if not has_started():
            _limit_queues()
        return _probe()

    def finds_in_worker(self) -> bool:
        """Asking starts the vendor's runtime, which must then be kept out of this process too."""
        if torch_build() in (None, "cpu"):
            return False
        return _in_bad_fork() or (settings.isolate(torch_build() == "rocm") and not has_started())

    def open(self, info: DeviceInfo, twin: int) -> Backend:
        if _in_bad_fork():
            raise DeviceUnavailableError("a forked child can use a GPU only with isolate on")
        _limit_queues()
        return _backend(self.torch_device(info))

    def start_seconds(self) -> float | None:
        if has_started():
            return _WARM_START_SECONDS if _backend.cache_info().currsize else _TRITON_START_SECONDS
        return None if torch_build() in (None, "cpu") else _COLD_START_SECONDS

    def isolates(self, info: DeviceInfo, host_data: bool) -> bool:
        # Only ending its context is sure to let an AMD card idle, and that takes a process.
        return _in_bad_fork() or (torch_build() == "rocm" and host_data)

    def worker_environment(self) -> Mapping[str, str]:
        return rocm.for_new_process() if _wants_one_hip_queue() else {}

    def uses_rocm(self, info: DeviceInfo) -> bool:
        return info.name.startswith("rocm")

    def vendors(self) -> Collection[str]:
        return install_advice.triton_vendors()

    def holder(self, array: Array) -> str | None:
        if not is_tensor(array):
            return None
        kind = array.device.type
        return f"{_cuda_family() if kind == 'cuda' else kind}:{array.device.index}"

    def advice(self, prefix: str, found: Findings) -> str | None:
        if torch_build() in (prefix, "unknown"):
            return found.remedy
        return install_advice.for_triton(VENDORS[prefix], torch_build())

    def remedies(self, vendors: Collection[str], found: Findings) -> list[str]:
        if found.remedy:
            return [found.remedy]
        return [_remedy(vendor) for vendor in VENDORS.values() if vendor in vendors]

    def torch_device(self, info: DeviceInfo) -> str:
        return info.name.replace("rocm", "cuda")

    def describe(self, backend: Any) -> str:
        import torch

        for name, attribute in (("ROCm", "hip"), ("CUDA", "cuda"), ("oneAPI", "xpu")):
            if version := getattr(torch.version, attribute, None):
                return f"Triton and {name} {version}"
        return "Triton"

    def exercise(self, backend: Any, queues: int) -> tuple[str | None, int | None]:
        """An upload, a kernel and a download, none of which needs compiling."""
        import torch

        runtime = getattr(torch, (place := backend.card.device).type)
        torch.ones(1 << 20).to(place).sum().item()
        if queues > 1:
            with runtime.stream(runtime.Stream(place)):  # torch never destroys a stream
                torch.ones(1 << 20).to(place).sum().item()
        card = runtime.get_device_properties(place)
        return (_slot(card), None) if _slot(card) else (None, getattr(card, "device_id", None))


def _slot(card: Any) -> str | None:
    """Its PCI address, without the function."""
    if not hasattr(card, "pci_bus_id"):
        return None
    return f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}"


def _remedy(vendor: str) -> str:
    build = torch_build()
    if VENDORS.get(build or "") != vendor or vendor not in install_advice.triton_vendors():
        return f"for Triton on a recent {vendor} card: {install_advice.for_triton(vendor, build)}"
    if variables := visibility.variables_set(vendor):
        return f"see whether {' or '.join(variables)} hides the card from torch"
    return (
        f"torch is the build for {vendor} cards, so install or update {vendor}'s compute driver; "
        "a container must also be given the card"
    )


def has_started() -> bool:
    """Whether this process has already paid for importing torch and opening a GPU."""
    runtimes = (sys.modules.get("torch.cuda"), sys.modules.get("torch.xpu"))
    return any(getattr(runtime, "is_initialized", bool)() for runtime in runtimes)


def _in_bad_fork() -> bool:
    return forks.inherited_a_runtime()


def _probe() -> Findings:
    try:
        import torch

        cards = [
            (f"{family}:{i}", runtime.get_device_properties(i))
            for family, runtime in ((_cuda_family(), torch.cuda), ("xpu", torch.xpu))
            if runtime.is_available()
            for i in range(runtime.device_count())
        ]
        obstacle = _triton_problem() if cards else ("torch sees no GPU", None)
    except Exception as error:  # mismatched packages and drivers fail in every way there is
        problem = f"torch or Triton failed to start: {type(error).__name__}: {error}"
        return Findings((), problem, _reinstall())
    if obstacle:
        return Findings((), *obstacle)
    problems = {name: _card_problem(name, card) for name, card in cards}
    usable = tuple(_describe(name, card) for name, card in cards if not problems[name])
    if left_out := "; ".join(filter(None, problems.values())):
        return Findings(usable, left_out, _USE_WGPU)
    return Findings(usable, None)


def _reinstall() -> str | None:
    vendor = VENDORS.get(torch_build() or "")
    return install_advice.for_triton(vendor, torch_build()) if vendor else None


@functools.cache
def _backend(name: str) -> Backend:
    from triton.runtime import driver

    from surefoot._backends.triton.backend import TritonBackend

    # This builds Triton's launcher, so a broken compiler or driver shows now and not in a search.
    driver.active.get_current_target()
    return TritonBackend(name)


def _wants_one_hip_queue() -> bool:
    return torch_build() == "rocm" and settings.queues(on_rocm=True) == 1


def _limit_queues() -> None:
    if _wants_one_hip_queue():
        rocm.limit_this_process()


def _cuda_family() -> str:
    return "rocm" if sys.modules["torch"].version.hip else "cuda"


def _triton_problem() -> tuple[str, str | None] | None:
    """With its remedy."""
    try:
        import triton
    except ImportError as error:
        return f"triton cannot be imported: {error}", _reinstall()
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        return f"triton {triton.__version__} is older than {oldest}", _reinstall()
    if not _has_compiler():
        return "Triton needs a C compiler, and none is on PATH", install_advice.for_compiler()
    # As Triton does, since Debian's default scheme may lead to /usr/local.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not (Path(sysconfig.get_paths(scheme)["include"]) / "Python.h").exists():
        return "Triton needs Python.h, which is missing", install_advice.for_python_headers()
    return None


def _has_compiler() -> bool:
    names = [os.environ.get("CC", "gcc"), "gcc", "clang"]
    if install_advice.system().os == "win32":
        if torch_build() != "xpu":  # the Triton there is triton-windows, which brings a compiler
            return True
        names += ["cl", "icx"]
    return any(map(shutil.which, names))


def _card_problem(name: str, card: Any) -> str | None:
    if name.startswith("cuda") and card.major < 8:
        return f"{name} ({card.name}) is older than Ampere, where Triton's matrix support begins"
    if name.startswith("rocm") and _NO_MATRIX_UNITS.match(card.gcnArchName):
        return f"{name} ({card.name}) has no matrix units"
    if name.startswith("xpu") and not card.has_fp64:
        return f"{name} ({card.name}) has no float64"
    return None


def _is_integrated(name: str, card: Any) -> bool:
    if name.startswith("xpu") and not hasattr(card, "is_integrated_gpu"):  # only some torches tell
        place = pci.INTEL_INTEGRATED, getattr(card, "device_id", None)
        return any((seen.address, seen.device_id) == place for seen in pci.cards())
    return bool(getattr(card, "is_integrated", False) or getattr(card, "is_integrated_gpu", False))


def _describe(name: str, card: Any) -> DeviceInfo:
    kind: Kind = "discrete"
    if _is_integrated(name, card):
        kind = "integrated"
    elif any(seen.removable and seen.address.startswith(f"{_slot(card)}.") for seen in pci.cards()):
        kind = "external"
    return DeviceInfo(
        name, kind, VENDORS[name.partition(":")[0]], card.name, "triton", card.total_memory
    )
