"""Asks a driver for its devices, in a process of its own if it may hang or abort."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from surefoot._devices.worker.supervisor import Worker
from surefoot._errors import DeviceLostError
from surefoot._protocols.backend import Driver, Findings

_kept: ContextVar[dict[str, Worker] | None] = ContextVar("surefoot_finders", default=None)


def find_afresh(driver: Driver) -> Findings:
    if not driver.finds_in_worker():
        return driver.find()
    worker = Worker(f"{driver.name}'s search for GPUs", driver.find, driver.worker_environment)
    with contextlib.ExitStack() as unless_kept:
        unless_kept.callback(worker.end)
        try:
            found: Findings = worker.opened()
        except DeviceLostError as error:
            return Findings((), f"{driver.name} failed to start: {error}")
        if found.usable and (kept := _kept.get()) is not None and driver.name not in kept:
            kept[driver.name] = worker
            unless_kept.pop_all()
        return found


@contextlib.contextmanager
def to_open() -> Iterator[None]:
    """Devices are looked for in order to open one, so a process that finds some is kept for that.

    It has loaded the driver already, which is most of what starting a worker costs.
    """
    kept: dict[str, Worker] = {}
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
        for worker in kept.values():
            worker.end()


def is_to_open() -> bool:
    return _kept.get() is not None


def take_worker(driver: Driver) -> Worker | None:
    """The process that has just found this driver's devices."""
    return (_kept.get() or {}).pop(driver.name, None)
