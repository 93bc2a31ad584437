"""Finds the vendors' OpenCL libraries, and loads them.

The loader reads its list of libraries once in a process, and starts every one. Any but NVIDIA's may
hang, or bring an LLVM that clashes with Triton's, so the user's process is given NVIDIA's alone.
"""

import contextlib
import ctypes
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from surefoot._util import forks
from surefoot._util.locks import Lock

REGISTRY = Path("/etc/OpenCL/vendors")
ROOT = Path("/")


class _Vendor(NamedTuple):
    platform: str
    """How the name of its own platform begins."""
    library: str
    folders: tuple[str, ...]
    """Where its packages put that. With none, the dynamic linker finds it."""
    nodes: tuple[str, ...]
    """One of these is there if a card is."""


_SYSTEM_FOLDERS = ("usr/lib", "usr/lib64", "usr/lib/*-linux-gnu", "usr/local/lib")
VENDORS = {
    "NVIDIA": _Vendor("NVIDIA CUDA", "libnvidia-opencl.so.1", (), ("dev/nvidiactl",)),
    "AMD": _Vendor(
        "AMD Accelerated",
        "libamdocl64.so*",
        ("opt/rocm/lib", "opt/rocm*/lib", "opt/rocm*/opencl/lib", *_SYSTEM_FOLDERS),
        ("dev/kfd", "dev/dxg"),
    ),
    "Intel": _Vendor(
        "Intel(R) OpenCL",
        "libigdrcl.so",
        tuple(f"{folder}/intel-opencl" for folder in _SYSTEM_FOLDERS),
        ("dev/dri/renderD*", "dev/dxg"),
    ),
}

_log = logging.getLogger("surefoot")
_loading = Lock()
_devices: list[Any] | None = None


def registered() -> list[str]:
    """The libraries that the loader would take by itself, outside Windows."""
    chosen = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")
    names = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    place = Path(chosen or REGISTRY)
    if chosen and not place.is_dir() and place.suffix != ".icd":
        names.append(chosen)
    else:  # conda's loader has a folder of its own
        own = () if chosen else Path(sys.prefix, "etc/OpenCL/vendors").glob("*.icd")
        for file in [REGISTRY / place] if place.suffix == ".icd" else [*place.glob("*.icd"), *own]:
            with contextlib.suppress(OSError):
                names.append(os.fsdecode(file.read_bytes()).strip())
    return list(filter(None, names))


def libraries() -> dict[str, str]:
    """The library of each vendor that seems to have a card here, with or without an .icd file.

    Nothing is loaded. A user who has set OCL_ICD_VENDORS gets only what that names.
    """
    known, found = registered(), {}
    for name, vendor in VENDORS.items():
        if any(next(ROOT.glob(node), None) for node in vendor.nodes):
            stem = vendor.library.partition(".")[0]
            paths = [path for path in known if stem in Path(path).name]
            if not paths and not os.environ.get("OCL_ICD_VENDORS"):
                patterns = (f"{folder}/{vendor.library}" for folder in vendor.folders)
                paths = [str(path) for pattern in patterns for path in sorted(ROOT.glob(pattern))]
                paths += [vendor.library] * (not vendor.folders)
            if paths:
                found[name] = paths[0]
    return found


def nvidia_can_load_alone() -> bool:
    """Not if the program uses pyopencl itself, as it would then see no other platform."""
    if sys.platform != "linux" or ("pyopencl" in sys.modules and _devices is None):
        return False
    try:
        ctypes.CDLL(libraries()["NVIDIA"])
    except (KeyError, OSError):
        return False
    return True


def devices(only_nvidia: bool = False) -> list[Any]:
    """pyopencl's devices, in an order that is the same in every process: NVIDIA's GPUs, AMD's,
    Intel's, and then CPUs. The first call in a process decides which libraries are loaded."""
    global _devices
    with _loading:
        if _devices is None:
            alone = only_nvidia and nvidia_can_load_alone()
            shared = "pyopencl" in sys.modules
            with _variables(_for_the_loader(alone)):
                import pyopencl as cl

                if not shared:  # its cache of wrappers fails in a home that cannot be written
                    cl._PYOPENCL_NO_CACHE = True
                forks.note_opencl()
                _devices = distinct(_unless_none(cl.get_platforms))
        return _devices


def has_loaded() -> bool:
    return _devices is not None


def distinct(platforms: list[Any]) -> list[Any]:
    """A GPU counts only on its vendor's platform, which alone reaches the matrix units."""
    import pyopencl as cl

    gpus, cpus, seen = [], [], set()
    for platform in sorted(platforms, key=lambda each: each.name):
        found = _unless_none(platform.get_devices)
        if found and platform.name not in seen:  # a library may be registered twice
            seen.add(platform.name)
            cpus += [device for device in found if device.type & cl.device_type.CPU]
            gpus += [each for each in found if each.type & cl.device_type.GPU and vendor_of(each)]
    return [*sorted(gpus, key=lambda gpu: list(VENDORS).index(str(vendor_of(gpu)))), *cpus]


def vendor_of(device: Any) -> str | None:
    """None unless the device is on a GPU vendor's own platform."""
    named = (
        name for name, each in VENDORS.items() if device.platform.name.startswith(each.platform)
    )
    return next(named, None)


def _unless_none(ask: Any) -> list[Any]:
    """OpenCL reports an empty list as an error."""
    import pyopencl as cl

    try:
        return list(ask())
    except cl.Error as error:
        if error.code not in (
            cl.status_code.PLATFORM_NOT_FOUND_KHR,
            cl.status_code.DEVICE_NOT_FOUND,
        ):
            raise
        return []


def _for_the_loader(only_nvidia: bool) -> dict[str, str]:
    if sys.platform != "linux":
        return {}
    if only_nvidia:
        _log.info("loading only NVIDIA's OpenCL into this process")
        no_files = str(Path(__file__).parent)
        return {"OCL_ICD_VENDORS": no_files, "OCL_ICD_FILENAMES": libraries()["NVIDIA"]}
    known = registered()
    unregistered = [path for path in libraries().values() if path not in known]
    names = filter(None, [os.environ.get("OCL_ICD_FILENAMES"), *unregistered])
    return {"OCL_ICD_FILENAMES": os.pathsep.join(names)} if unregistered else {}


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    """For C code only. `os.environ` stays as it is, so a worker that starts meanwhile gets none."""
    for name, value in values.items():
        os.putenv(name, value)
    try:
        yield
    finally:
        for name in values:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)
