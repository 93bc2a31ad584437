"""Stand-in devices of set speeds, and ways to dictate how work is divided."""

import itertools
import threading
import time
from pathlib import Path

from support.stand_ins import Sabotaged, gpu_info, misbehave
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._devices import partition
from surefoot._devices.device import Device
from surefoot._errors import DeviceLostError
from surefoot._matmul import speed as products
from surefoot._search.segment import Segment
from surefoot._search.sharded import ShardedFactory
from surefoot._search.speed import SearchSpeed

_serial = itertools.count()


def unique_info(name, memory=None):
    """Timings are kept for each model, so every stand-in is a model of its own."""
    return gpu_info(name, model=f"Stand-in {next(_serial)}", memory=memory)


class Paced(Device):
    """Searches on the CPU, and then sleeps until `rate` pairs a second would have finished.

    `before()` runs first, and may raise or wait.
    """

    def __init__(self, name, rate=float("inf"), per_query=0.0, memory=None):
        super().__init__(unique_info(name, memory), _Multiplying(self))
        self.rate, self.per_query = rate, per_query
        self.before = lambda: None
        self.built, self.searched = [], []
        """Rows; and (rows, queries, start, end)."""

    def host(self, factory, *arguments):
        hosted = super().host(factory, *arguments)
        if factory is not Segment:
            return hosted
        self.built.append(rows := len(arguments[0].rows))
        return _PacedSegment(self, hosted, rows)

    def pace(self, job, seconds):
        started = time.perf_counter()
        self.before()
        result = job()
        time.sleep(max(0, started + seconds - time.perf_counter()))
        return result

    def die(self):
        def fail():
            raise DeviceLostError("it was unplugged")

        self.before = fail

    def stall(self):
        """Returns the event that lets it go on."""
        gate = threading.Event()
        self.before = lambda: gate.wait(60)
        return gate


class _PacedSegment:
    def __init__(self, device, segment, rows):
        self._device, self._segment, self._rows = device, segment, rows
        self.read = segment.read

    def search(self, queries, *arguments):
        device, search, started = self._device, self._segment.search, time.perf_counter()
        seconds = len(queries) * (self._rows / device.rate + device.per_query)
        result = device.pace(lambda: search(queries, *arguments), seconds)
        device.searched.append((self._rows, len(queries), started, time.perf_counter()))
        return result


class _Multiplying(CpuBackend):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def multiplier(self):
        real, device = super().multiplier(), self._device
        multiply = real.multiply

        def paced(a, b, precision):
            terms = max(len(a), len(b)) * a.shape[1] * a.shape[2] * b.shape[2]
            return device.pace(lambda: multiply(a, b, precision), terms / device.rate)

        real.multiply = paced
        return real


class SabotagedThroughout(Sabotaged):
    """The trigger also strikes in a product."""

    def multiplier(self):
        return _Triggered(super().multiplier(), self._trigger)


class _Triggered:
    def __init__(self, real, trigger):
        self._real, self._trigger = real, Path(trigger)
        self.limits = real.limits

    def multiply(self, *arguments):
        if self._trigger.exists():
            how = self._trigger.read_text()
            self._trigger.unlink()
            misbehave(how)
        return self._real.multiply(*arguments)


def dictate(monkeypatch, weights):
    """Make the devices of these names take work in these proportions, however small the job."""

    def split(span, costs):
        return partition.cut(span, {device: weights[device.name] for device in costs})

    # So slow that no device ever takes over from another.
    searching = SearchSpeed(0.0, 0.0, 1e3, 1e3, float("inf"))
    multiplying = partition.CostModel(0.0, 1e3)

    def costs(devices, *_):
        return dict.fromkeys(devices.available(), multiplying) if devices.shared else {}

    monkeypatch.setattr(partition, "split", split)
    monkeypatch.setattr(
        ShardedFactory, "speeds", lambda f, *_: dict.fromkeys(f.devices.available(), searching)
    )
    monkeypatch.setattr(products, "costs", costs)
