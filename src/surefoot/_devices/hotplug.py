"""Tells of GPUs that come and go, and lets go of one that is about to be removed."""

import logging
import os
import queue
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, Self

from surefoot._devices import registry
from surefoot._devices.registry import CardKey
from surefoot._errors import BadTypeError
from surefoot._protocols.backend import DeviceInfo
from surefoot._util import metal
from surefoot._util.eager import eager, eager_methods
from surefoot._util.locks import Lock

RESCAN_SECONDS = 1.0

_log = logging.getLogger("surefoot")


@dataclass(frozen=True)
class DeviceEvent:
    kind: Literal["added", "removal requested", "removed"]
    device: DeviceInfo


class Holder(Protocol):
    def vacate(self, device: DeviceInfo) -> None:
        """Finish what is under way on this device, and drop what is on it."""


holders: weakref.WeakSet[Holder] = weakref.WeakSet()


@eager_methods
class Watch:
    """What `surefoot.watch` returns. It is also a context manager."""

    def __init__(self, callback: Callable[[DeviceEvent], object]) -> None:
        self._callback = callback

    def stop(self) -> None:
        """Once this returns, the callback is not called again. A callback may call it."""
        _monitor.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


@eager
def watch(callback: Callable[[DeviceEvent], object]) -> Watch:
    """Call `callback(event)`, on a background thread, whenever a GPU comes or goes.

    `event.kind` is "added", "removal requested" or "removed", and `event.device` is as in
    `surefoot.devices()`. Only macOS asks before a removal; by the time of that event surefoot has
    let the card go. Returns a handle with `stop()`.
    """
    if not callable(callback):
        raise BadTypeError(f"callback must be a function of one event, not {callback!r}")
    handle = Watch(callback)
    _monitor.add(handle)
    return handle


def listen() -> None:
    """Follow Metal's notices from now on. Elsewhere `registry.refresh` is enough."""
    _monitor.listen()


class Monitor:
    """One thread, which sleeps until Metal speaks, or rescans while anyone is watching."""

    def __init__(self) -> None:
        self._watches: list[Watch] = []
        self._notices: queue.SimpleQueue[metal.Notice | None] = queue.SimpleQueue()
        self._observer: object | None = None
        self._thread: threading.Thread | None = None
        self._present: list[DeviceInfo] = []
        self._most_seen: Counter[str] = Counter()
        self._generation = -1
        self._lock = Lock()

    def listen(self) -> None:
        with self._lock:
            if self._observer is None:
                self._observer = metal.observe(self._notices.put)
            if self._thread is None and (self._observer is not None or self._watches):
                self._thread = threading.Thread(None, self._serve, "surefoot-watch", daemon=True)
                self._thread.start()

    def add(self, handle: Watch) -> None:
        with self._lock:
            self.listen()  # first, so that nothing can fall between the list and the notices
            if not self._watches:
                self._present, self._generation = self._inventory(), registry.generation
            self._watches.append(handle)
            self.listen()

    def remove(self, handle: Watch) -> None:
        with self._lock:
            if handle in self._watches:
                self._watches.remove(handle)
                self._notices.put(None)

    def _serve(self) -> None:
        while True:
            try:
                notice = self._notices.get(timeout=None if self._observer else RESCAN_SECONDS)
            except queue.Empty:
                notice = None
            with self._lock:
                if self._observer is None and not self._watches:
                    self._thread = None
                    return
            try:
                self._handle(notice)
            except Exception:
                _log.exception("a change of devices could not be followed")

    def _handle(self, notice: metal.Notice | None) -> None:
        if notice is not None and notice.kind == "removal requested":
            for driver in (each for each in registry.gpu_drivers() if each.sees_hotplug):
                if gpu := registry.card_at(key := CardKey(driver.name, notice.model, notice.twin)):
                    registry.drain(key)
                    for holder in list(holders):
                        holder.vacate(gpu)
                    self._tell(DeviceEvent("removal requested", gpu))
            return
        if notice is None:
            registry.refresh()
        else:
            registry.forget()
        with self._lock:
            if self._watches and self._generation != registry.generation:
                self._generation = registry.generation
                before, self._present = self._present, self._inventory()
                for gpu in _missing(before, self._present):
                    self._tell(DeviceEvent("removed", gpu))
                for gpu in _missing(self._present, before):
                    self._tell(DeviceEvent("added", gpu))

    def _inventory(self) -> list[DeviceInfo]:
        """Where a driver's list is fixed, the other drivers' lists tell which cards are left."""
        listed, present = registry.devices()[:-1], []
        current = [gpu for gpu in registry.every_gpu() if registry.driver_of(gpu).sees_hotplug]
        for gpu in listed:
            if not registry.driver_of(gpu).sees_hotplug:
                counts = Counter(other.backend for other in current if registry.alike(gpu, other))
                seen = max(counts.values(), default=0)
                most = self._most_seen[gpu.model] = max(self._most_seen[gpu.model], seen)
                later = sum(other.model == gpu.model for other in listed[listed.index(gpu) :])
                if later <= most - seen:
                    continue
            present.append(gpu)
        return present

    def _tell(self, event: DeviceEvent) -> None:
        _log.info("%s: %s (%s)", event.kind, event.device.name, event.device.model)
        with self._lock:
            for handle in list(self._watches):
                try:
                    if handle in self._watches:
                        handle._callback(event)
                except Exception:
                    _log.exception("a callback given to surefoot.watch failed")


def _missing(these: list[DeviceInfo], those: list[DeviceInfo]) -> list[DeviceInfo]:
    """Matched by model and kind, since names shift as cards come and go."""
    unmatched = Counter((gpu.backend, gpu.model, gpu.kind) for gpu in those)
    missing = []
    for gpu in these:
        unmatched[gpu.backend, gpu.model, gpu.kind] -= 1
        if unmatched[gpu.backend, gpu.model, gpu.kind] < 0:
            missing.append(gpu)
    return missing


def _start_afresh() -> None:
    """A forked child has neither the thread nor the observer."""
    global _monitor
    _monitor = Monitor()


_monitor = Monitor()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
