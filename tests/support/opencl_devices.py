"""OpenCL devices in this process: PoCL, with any micro-kernel's stand-in, and a real card."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from surefoot._devices.device import Device
from surefoot._protocols.backend import DeviceInfo

STAND_INS = {
    "ampere": "AMPERE",
    "turing": "TURING",
    "rdna3": "RDNA3",
    "rdna4": "RDNA4",
    "cdna2": "CDNA",
    "cdna3": "CDNA",
    "intel-max": "INTEL_MAX",
    "arc-a": "ARC_A",
}
"""For each file of tests/opencl/stand_ins, the micro-kernel that it serves."""
_FOLDER = Path(__file__).parents[1] / "opencl" / "stand_ins"


def find_opencl(kind):
    """pyopencl's device: "pocl", or "card" for the first GPU."""
    if sys.platform == "darwin" or (kind == "pocl" and sys.platform != "linux"):
        pytest.skip("OpenCL is not used on macOS, and PoCL is installed only on Linux")
    import pyopencl as cl

    for platform in cl.get_platforms():
        for device in platform.get_devices():
            pocl = platform.name == "Portable Computing Language"
            if pocl if kind == "pocl" else device.type & cl.device_type.GPU:
                return device
    raise AssertionError(f"OpenCL finds no {kind}")


def stand_in(name):
    """The micro-kernel with its instruction emulated. Barriers need one team to a workgroup."""
    from surefoot._backends.opencl import micro_kernels

    kernel = getattr(micro_kernels, STAND_INS[name])
    own, exchange, after = ((_FOLDER / f"{n}.cl").read_text() for n in (name, "exchange", "after"))
    alone = {"teams": 1, "across": 1}
    return replace(
        kernel,
        source=own + exchange + kernel.source + after,
        shapes=tuple(shape._replace(**alone) for shape in kernel.shapes),
        few=kernel.few and kernel.few._replace(**alone),
    )


def opencl_backend(kind, micro_kernel=None, float64=True):
    """Its thresholds are lower on PoCL, so that a few thousand rows take the paths of millions."""
    device = find_opencl(kind)
    from surefoot._backends.opencl.backend import OpenCLBackend
    from surefoot._backends.opencl.micro_kernels import PORTABLE

    if isinstance(micro_kernel, str):
        micro_kernel = PORTABLE if micro_kernel == "portable" else stand_in(micro_kernel)
    backend = OpenCLBackend(device, f"the OpenCL {kind}", micro_kernel, float64)
    limits = backend.limits

    def lowered(measure, dims):
        usual = limits(measure, dims)
        return replace(usual, scans=tuple(replace(scan, least=256) for scan in usual.scans))

    if kind == "pocl":
        backend.limits = lowered
    return backend


def opencl_device(kind, micro_kernel=None, float64=True):
    backend = opencl_backend(kind, micro_kernel, float64)
    label = micro_kernel if isinstance(micro_kernel, str) else "own"
    name = f"opencl-{kind}-{label}" + "-no-float64" * (not float64)
    sort = "software" if kind == "pocl" else "discrete"
    return Device(DeviceInfo(name, sort, "OpenCL", backend.device.name, "opencl", None), backend)
