"""The one list of backends."""

from surefoot._backends.cpu.driver import CpuDriver
from surefoot._backends.opencl.driver import OpenCLDriver
from surefoot._backends.reference.driver import ReferenceDriver
from surefoot._backends.triton.driver import TritonDriver
from surefoot._backends.wgpu.driver import WgpuDriver
from surefoot._protocols.backend import Driver

DRIVERS: list[Driver] = [
    TritonDriver(),
    OpenCLDriver(),
    WgpuDriver(),
    CpuDriver(),
    ReferenceDriver(),
]
