"""The GPUs that torch sees, and whether Triton can drive them."""

import functools
import importlib.metadata
import importlib.util
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot._arrays import Array
from surefoot._devices.device import Device
from surefoot._errors import DeviceUnavailableError
from surefoot._protocol import DeviceInfo

INSTALL = "pip install 'surefoot[triton]', with the torch build for your vendor's GPU"
_VENDORS = {"cuda": "NVIDIA", "rocm": "AMD", "xpu": "Intel"}
_OLDEST_TRITON = (3, 6)


@dataclass(frozen=True)
class Findings:
    usable: tuple[DeviceInfo, ...]
    problem: str | None
    """Why there are none, or why some are left out."""


def has_started() -> bool:
    """Whether this process has already paid for importing torch and opening a GPU."""
    torch = sys.modules.get("torch")
    return torch is not None and (torch.cuda.is_initialized() or torch.xpu.is_initialized())


def name_of(tensor: Array) -> str:
    """The device that holds a tensor."""
    kind = tensor.device.type
    return f"{_cuda_family() if kind == 'cuda' else kind}:{tensor.device.index}"


def find() -> Findings:
    return _find(os.getpid())


@functools.cache
def _find(process: int) -> Findings:
    """Cached by process, as a forked child cannot use the GPUs that its parent opened."""
    if importlib.util.find_spec("torch") is None:
        return Findings((), "torch is not installed")
    if _is_cpu_build():  # spares the seconds that importing it takes
        return Findings((), "torch is a CPU-only build")
    try:
        import torch

        if torch.cuda._is_in_bad_fork() or torch.xpu._is_in_bad_fork():
            return Findings((), "a forked child cannot use the GPU; start processes with 'spawn'")
        cards = [
            (f"{family}:{i}", runtime.get_device_properties(i))
            for family, runtime in ((_cuda_family(), torch.cuda), ("xpu", torch.xpu))
            if runtime.is_available()
            for i in range(runtime.device_count())
        ]
    except Exception as error:  # mismatched packages and drivers fail in every way there is
        return Findings((), f"torch failed to start: {type(error).__name__}: {error}")
    if not cards:
        return Findings((), "torch sees no GPU")
    if problem := _triton_problem():
        return Findings((), problem)
    problems = {name: _card_problem(name, card) for name, card in cards}
    usable = tuple(_describe(name, card) for name, card in cards if not problems[name])
    return Findings(usable, "; ".join(filter(None, problems.values())) or None)


def open_gpu(info: DeviceInfo) -> Device:
    return _open(info, os.getpid())


@functools.cache
def _open(info: DeviceInfo, process: int) -> Device:
    try:
        from surefoot._backends.triton.backend import TritonBackend

        return Device(info, TritonBackend(info.name.replace("rocm", "cuda")))
    except Exception as error:
        raise DeviceUnavailableError(
            f"Triton failed to start on {info.name}: {type(error).__name__}: {error}"
        ) from error


def _is_cpu_build() -> bool:
    try:
        return importlib.metadata.version("torch").endswith("+cpu")
    except importlib.metadata.PackageNotFoundError:
        return False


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
    integrated = getattr(card, "is_integrated", False) or getattr(card, "is_integrated_gpu", False)
    vendor = _VENDORS[name.partition(":")[0]]
    return DeviceInfo(
        name,
        "integrated" if integrated else "discrete",
        vendor,
        card.name,
        "triton",
        card.total_memory,
    )
