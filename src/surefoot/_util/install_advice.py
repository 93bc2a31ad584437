"""What to install, and how, on this operating system and processor.

Triton is never advised by itself. Each GPU build of torch brings its own, all of which are imported
as `triton`, so installing PyPI's overwrites AMD's or Intel's. Nor is an extra of surefoot's
advised, as pip could not find surefoot by name.
"""

import contextlib
import functools
import importlib.util
import platform
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

TORCH_BUILDS = {"cuda": "NVIDIA", "rocm": "AMD", "xpu": "Intel"}
"""The vendor whose cards each GPU build of torch drives."""
TRITON_PACKAGES = re.compile(r"(pytorch-)?triton(-rocm|-xpu|-windows)?")

_TORCH_PAGE = "pytorch.org/get-started/locally"
_TORCH_XPU_PAGE = "pytorch.org/docs/stable/notes/get_start_xpu.html"
# The vendors for which a build of torch comes with a Triton.
_HAS_TRITON = {
    ("linux", "x86_64"): ("NVIDIA", "AMD", "Intel"),
    ("linux", "arm64"): ("NVIDIA",),
    ("win32", "x86_64"): ("Intel",),
}
_REQUIREMENTS = {
    "dask": '"dask[array,distributed]"',
    "distributed": '"dask[array,distributed]"',
    "faiss": "faiss-cpu",
    "pynvml": "nvidia-ml-py",
    "sklearn": "scikit-learn",
}
# The last releases for Intel Macs. That torch was built against NumPy 1.
_ON_INTEL_MACS = {"torch": 'torch==2.2.2 "numpy<2"', "jax": "jax==0.4.38 jaxlib==0.4.38"}
_NEWEST_PYTHON_ON_INTEL_MACS = {"torch": (3, 12), "jax": (3, 13)}


class System(NamedTuple):
    os: str
    """As `sys.platform`."""
    processor: str
    """Either "x86_64", "arm64", or what the system calls it."""
    distributions: tuple[str, ...] = ()
    """The Linux distribution, and then those that it derives from."""
    wsl: bool = False
    python: tuple[int, int] = sys.version_info[:2]


class _Packages(NamedTuple):
    """A Linux distribution's names. One is empty where not every release has the package."""

    command: str
    compiler: str
    python_headers: str
    vulkan_loader: str
    vulkan_amd: str
    vulkan_intel: str
    opencl_amd: str
    opencl_intel: str


_MESA = "mesa-vulkan-drivers"
_DISTRIBUTIONS = {
    "debian": _Packages(
        "apt install", "g++", "python{}.{}-dev", "libvulkan1", _MESA, _MESA, "", "intel-opencl-icd"
    ),
    "fedora": _Packages(
        "dnf install",
        "gcc-c++",
        "python{}.{}-devel",
        "vulkan-loader",
        _MESA,
        _MESA,
        "rocm-opencl",
        "intel-compute-runtime",
    ),
    "arch": _Packages(
        "pacman -S",
        "gcc",
        "python",
        "vulkan-icd-loader",
        "vulkan-radeon",
        "vulkan-intel",
        "rocm-opencl-runtime",
        "intel-compute-runtime",
    ),
    "suse": _Packages(
        "zypper install",
        "gcc-c++",
        "python{}{}-devel",
        "libvulkan1",
        "libvulkan_radeon",
        "libvulkan_intel",
        "",
        "intel-opencl",
    ),
}


def system() -> System:
    machine = platform.machine().lower()
    processor = {"amd64": "x86_64", "aarch64": "arm64"}.get(machine, machine)
    if platform.system() != "Linux":
        return System(sys.platform, processor)
    release: dict[str, str] = {}
    with contextlib.suppress(OSError):
        release = platform.freedesktop_os_release()
    distributions = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split()
    wsl = "microsoft" in platform.release().lower()
    return System("linux", processor, tuple(distributions), wsl)


def for_module(module: str) -> str:
    """How to get a module, where any build of it will do."""
    name, here = module.partition(".")[0], system()
    if (here.os, here.processor) == ("darwin", "x86_64") and name in _ON_INTEL_MACS:
        command, newest = f"pip install {_ON_INTEL_MACS[name]}", _NEWEST_PYTHON_ON_INTEL_MACS[name]
        if here.python > newest:
            return f"{command} (on an Intel Mac it needs Python {newest[0]}.{newest[1]} or older)"
        return command
    return f"pip install {_REQUIREMENTS.get(name, name)}"


def import_error(user: str, module: str, error: ImportError) -> ImportError:
    """To raise in place of `error`, when one of surefoot's modules lacks a library."""
    kind = ModuleNotFoundError if isinstance(error, ModuleNotFoundError) else ImportError
    return kind(cannot_import(f"{user} needs", module, error), name=error.name)


def cannot_import(who_needs: str, module: str, error: ImportError) -> str:
    return (
        f"{who_needs} {module.partition('.')[0]}, which cannot be imported ({error}). "
        f"Install it with: {for_module(module)}"
    )


def triton_vendors() -> tuple[str, ...]:
    """The vendors whose cards Triton can drive on this system."""
    here = system()
    return _HAS_TRITON.get((here.os, here.processor), ())


def for_triton(vendor: str, build: str | None) -> str:
    """How to get a sound torch and Triton for a vendor's cards. `build` is the torch now here."""
    here = system()
    if here.os == "darwin":
        return "Triton does not run on macOS, where wgpu drives the GPU through Metal"
    if vendor not in triton_vendors():
        where = "Windows" if here.os == "win32" else here.os.capitalize()
        text = f"torch brings no Triton for {vendor} cards on {where} ({here.processor}); use wgpu"
        in_wsl = here.os == "win32" and vendor in _HAS_TRITON.get(("linux", here.processor), ())
        return f"{text}, or run under WSL 2" if in_wsl else text
    install = {
        "NVIDIA": 'run `pip install "torch>=2.11"`',
        "AMD": f"install torch's ROCm build as {_TORCH_PAGE} says",
        "Intel": f"install torch's XPU build as {_TORCH_XPU_PAGE} says",
    }[vendor] + ", which brings its own Triton"
    # pip keeps a torch of any build, and a Triton of another name would be overwritten.
    present = ["torch"] * (build is not None) + _installed_tritons()
    if not present:
        return install
    remove = f"`pip uninstall {' '.join(present)}`"
    if TORCH_BUILDS.get(build or "", vendor) != vendor:
        return (
            f"the torch here is for {TORCH_BUILDS[str(build)]} cards; in another environment, "
            f"or after {remove}, {install}"
        )
    return f"after {remove}, {install}"


def _installed_tritons() -> list[str]:
    from importlib import metadata

    names = (str(each.name).lower().replace("_", "-") for each in metadata.distributions())
    return sorted(set(filter(TRITON_PACKAGES.fullmatch, names)))


def for_compiler() -> str:
    if system().os == "win32":
        return "install Visual Studio's C++ build tools, and work in their command prompt"
    packages = _packages()
    return _run(packages, [packages.compiler]) if packages else "install GCC or Clang"


def for_python_headers() -> str:
    if packages := _packages():
        return _run(packages, [packages.python_headers.format(*system().python)])
    return "install this Python's development files"


def opencl_vendors() -> tuple[str, ...]:
    """The vendors whose OpenCL surefoot uses on this system."""
    here = system()
    return () if here.os == "darwin" else ("NVIDIA", "AMD", "Intel")[here.wsl :]


def for_opencl(vendor: str) -> str:
    """How to get a vendor's own OpenCL driver."""
    if system().os == "win32":
        return f"install {vendor}'s current graphics driver, which brings OpenCL"
    if vendor == "NVIDIA":
        return (
            "NVIDIA's OpenCL comes with its driver, and reaches a container whose "
            "NVIDIA_DRIVER_CAPABILITIES include compute"
        )
    step = "install " + ("ROCm's OpenCL runtime" if vendor == "AMD" else "Intel's compute runtime")
    if packages := _packages():
        name = packages.opencl_amd if vendor == "AMD" else packages.opencl_intel
        step = _run(packages, [name]) if name else step
    nodes = "/dev/kfd and /dev/dri" if vendor == "AMD" else "/dev/dri"
    return f"for {vendor}'s OpenCL, {step}; a container needs {nodes}"


def for_wgpu(vendors: Collection[str], has_mesa: bool = False) -> str:
    """How to get the graphics driver that wgpu needs for these vendors' cards.

    has_mesa: whether lavapipe is there, and so the Vulkan loader too.
    """
    here = system()
    if here.os == "darwin":
        return "Metal is part of macOS, so update that; a virtual machine may be given no GPU"
    if here.os == "win32":
        whose = " and ".join(f"{vendor}'s" for vendor in sorted(vendors)) or "the card's"
        return f"install {whose} current graphics driver, which brings Direct3D 12 and Vulkan"
    if here.wsl:
        return "WSL's GPU drivers bring no Vulkan; use Triton here, or run surefoot on Windows"
    steps = [] if has_mesa else ["install the Vulkan loader"]
    if packages := _packages():
        mesa = {"AMD": packages.vulkan_amd, "Intel": packages.vulkan_intel}
        wanted = [name for vendor, name in mesa.items() if vendor in vendors or not vendors]
        there = (packages.vulkan_loader, _MESA) if has_mesa else ()
        missing = [name for name in (packages.vulkan_loader, *wanted) if name not in there]
        steps = [f"for Vulkan, {_run(packages, missing)}"] if missing else []
    elif set(vendors) != {"NVIDIA"} and not has_mesa:
        steps = ["install the Vulkan loader and Mesa's Vulkan drivers"]
    if "NVIDIA" in vendors or not vendors:
        steps.append(
            "NVIDIA's Vulkan comes with its full driver, and reaches a container with "
            "NVIDIA_DRIVER_CAPABILITIES=all"
        )
    if set(vendors) != {"NVIDIA"}:
        steps.append("a container needs /dev/dri for an AMD or Intel card")
    return "; ".join(steps)


def for_kernel_driver(vendor: str) -> str:
    """Linux only."""
    if vendor == "NVIDIA":
        return "install NVIDIA's driver from your distribution, and restart"
    module = "amdgpu" if vendor == "AMD" else "xe or i915"
    return f"update the kernel and its firmware package, until its {module} module knows the card"


def _packages() -> _Packages | None:
    known = (_DISTRIBUTIONS[name] for name in system().distributions if name in _DISTRIBUTIONS)
    return next(known, None)


def _run(packages: _Packages, names: Iterable[str]) -> str:
    return f"run `{packages.command} {' '.join(dict.fromkeys(names))}` as root"


def sentence(text: str) -> str:
    """Names that are spelt in lower case stay so."""
    return f"{text if text.startswith(('torch', 'wgpu')) else text[0].upper() + text[1:]}."


@functools.cache
def torch_build() -> str | None:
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
