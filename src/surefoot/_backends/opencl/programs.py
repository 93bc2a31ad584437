"""Compiles the `.cl` files, and keeps the binaries on disk.

pyopencl's public `Program.build` is avoided: it appends PYOPENCL_BUILD_OPTIONS, which can turn
fusion back on in the exact formula, and it raises when its cache cannot be written.
"""

import contextlib
import functools
import hashlib
from collections import defaultdict
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from surefoot._backends.opencl.runtime import Kernel, Runtime
from surefoot._protocols.backend import CompileError
from surefoot._util import heartbeat
from surefoot._util.cache import cache_folder
from surefoot._util.files import replacing
from surefoot._util.locks import Lock

BUILD_OPTIONS = "-cl-std=CL1.2 -w"  # NVIDIA's compiler prints its warnings' count on stderr
_DIGEST_BYTES = 32


@functools.cache
def read_source(*names: str) -> str:
    """These files of the folder `kernels`, one after another."""
    folder = resources.files(__package__) / "kernels"
    return "".join((folder / f"{name}.cl").read_text("utf-8") for name in names)


def defining(constants: Mapping[str, float], source: str) -> str:
    """Floats become float64 literals."""
    lines = (
        f"#define {name} {value.hex() if isinstance(value, float) else int(value)}\n"
        for name, value in constants.items()
    )
    return "".join(lines) + source


class Program(NamedTuple):
    source: str
    threads: Mapping[str, int]
    """For each of its kernels, the size of a workgroup."""


class Compiler:
    """Builds each program once. Several threads may build different ones at the same time."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._built: dict[str, dict[str, Kernel]] = {}
        self._building: dict[str, Lock] = defaultdict(Lock)
        self._lock = Lock()

    def build(self, program: Program) -> Mapping[str, Kernel]:
        """Raises CompileError."""
        if (source := program.source) in self._built:
            return self._built[source]
        with self._lock:
            building = self._building[source]
        with building, self._runtime:
            if source not in self._built:
                built = self._load_or_compile(source)
                kernels = {
                    name: self._kernel(built, name, n) for name, n in program.threads.items()
                }
                self._built[source] = kernels
                heartbeat.beat()
        return self._built[source]

    def _kernel(self, built: Any, name: str, threads: int) -> Kernel:
        handle, device = cl.Kernel(built, name), self._runtime.device
        most = handle.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        if most < threads:
            words = f"{name} needs workgroups of {threads} threads, and may have {most}"
            raise CompileError.of(self._runtime.name, words)
        return Kernel(handle, threads)

    def _load_or_compile(self, source: str) -> Any:
        """A binary that is damaged, or that cannot be read or written, is compiled again."""
        context, device = self._runtime.context, self._runtime.device
        if has_src_build_cache(device):
            return self._finish(cl._cl._Program(context, source))
        with contextlib.suppress(OSError, RuntimeError, cl.Error, CompileError):
            kept = self._path(source).read_bytes()
            digest, binary = kept[:_DIGEST_BYTES], kept[_DIGEST_BYTES:]
            if hashlib.sha256(binary).digest() == digest:
                return self._finish(cl._cl._Program(context, [device], [binary]))
        built = self._finish(cl._cl._Program(context, source))
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            (binary,), path = built.get_info(cl.program_info.BINARIES), self._path(source)
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(hashlib.sha256(binary).digest() + binary)
        return built

    def _finish(self, program: Any) -> Any:
        try:
            program._build(options=BUILD_OPTIONS.encode())
        except cl.Error as error:
            log = program.get_build_info(self._runtime.device, cl.program_build_info.LOG)
            raise CompileError.of(self._runtime.name, log or str(error)) from None
        return program

    def _path(self, source: str) -> Path:
        device = self._runtime.device
        identity = (device.name, device.driver_version, device.platform.version, BUILD_OPTIONS)
        name = hashlib.sha256(repr((identity, source)).encode()).hexdigest()[:32]
        return cache_folder() / "opencl" / name
