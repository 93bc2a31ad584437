"""Backends and hosted objects that misbehave on request. A worker imports them from here."""

import functools
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import psutil

from surefoot._backends.cpu.backend import CpuBackend
from surefoot._devices.device import IsolatedDevice
from surefoot._protocols.backend import DeviceInfo
from surefoot._util import heartbeat, progress
from surefoot._util import settings as _settings


class DriverError(Exception):
    """Stands for an exception of a package that the parent should not have to import."""


KILLED = r"was killed \(SIGKILL\)" if psutil.POSIX else "exited with code 15"
"""What an error says of a worker that psutil killed. Windows has only exit codes."""


def misbehave(how):
    if how == "kill":
        psutil.Process().kill()
    elif how == "stop":
        psutil.Process().suspend()
    elif how == "spin":
        while True:
            pass
    elif how == "abort":
        if psutil.POSIX:
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print("the driver panicked", file=sys.stderr, flush=True)
        os.abort()
    elif how == "exhaust":
        import resource

        most = psutil.Process().memory_info().vms + 2**24
        resource.setrlimit(resource.RLIMIT_AS, (most, resource.getrlimit(resource.RLIMIT_AS)[1]))
        hoard = []
        while True:
            hoard.append(np.ones(2**20))
    elif how == "raise":
        raise DriverError("queue 0 is on fire")
    raise AssertionError(f"{how!r} should not have returned")


class Sabotaged(CpuBackend):
    """A scan that finds the file `trigger` does what it says, once.

    Memory stays short until the file is removed, as a search may try again with less.
    """

    def __init__(self, trigger):
        super().__init__()
        self._trigger = Path(trigger)

    def store(self, *arguments):
        store = super().store(*arguments)

        def sabotaged(scan, *arguments):
            if self._trigger.exists():
                how = self._trigger.read_text()
                if how != "exhaust":
                    self._trigger.unlink()
                misbehave(how)
            return scan(*arguments)

        store.shortlist = functools.partial(sabotaged, store.shortlist)
        store.scan_dense = functools.partial(sabotaged, store.scan_dense)
        return store


def gpu_info(name="wgpu:0", kind="discrete", vendor="AMD", model="Stand-in", memory=None):
    prefix = name.partition(":")[0]
    backend = prefix if prefix in ("wgpu", "opencl") else "triton"
    return DeviceInfo(name, kind, vendor, model, backend, memory)


def isolated(opener=CpuBackend, *arguments, info=None):
    return IsolatedDevice(info or gpu_info(), functools.partial(opener, *arguments))


class Servant:
    """A hosted object that does as it is told."""

    def __init__(self, backend, kept=None):
        self._kept = kept
        self._count = 0

    def kept(self):
        return self._kept

    def count(self):
        self._count += 1
        return self._count

    def apply(self, function, *arguments, **keywords):
        return function(*arguments, **keywords)

    def apply_to_kept(self, function):
        return function(self._kept)


class Stateful(Servant):
    stateful = True


def same(value):
    return value


def work(seconds, started=None):
    """A long, honest job. It creates the file `started` as it begins."""
    if started:
        Path(started).touch()
    stop = time.monotonic() + seconds
    while time.monotonic() < stop:
        time.sleep(0.01)
        heartbeat.beat()
    return "done"


def hang(started):
    Path(started).touch()
    time.sleep(600)


def report_and_warn():
    progress.advance(1, 2)
    warnings.warn("mind the gap", RuntimeWarning, stacklevel=1)


def settings():
    return _settings.threads(), _settings.queues(on_rocm=False)


def hardware_queues(backend):
    return os.environ.get("GPU_MAX_HW_QUEUES")


def mapped_files():
    return Path("/proc/self/maps").read_text()


def any_card(name):
    return CpuBackend()


class Pieced(CpuBackend):
    """A `Filler`."""

    def reserve(self, shape, dtype):
        return np.empty(shape, dtype)

    def fill(self, own, start, rows):
        own[start : start + len(rows)] = rows
