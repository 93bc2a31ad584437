"""Which backend would finish a job first, start-up counted. The estimates look for no device."""

import math

from surefoot._devices import registry
from surefoot._protocols.backend import DeviceInfo, Driver

# For a driver that expects no GPU, which is so asked only by a long job that has no other.
_UNLIKELY_START_SECONDS = 3.0
# An estimate of building a segment in a worker that is running.
_WARM_WORKER_SECONDS = 0.05


def soonest_first(work: float, loops: bool = False) -> list[Driver]:
    """The GPU drivers, for a job of about so many multiply-adds."""
    drivers = registry.gpu_drivers(loops)
    return drivers if math.isinf(work) else sorted(drivers, key=lambda each: seconds(each, work))


def for_short_jobs() -> DeviceInfo | None:
    """The GPU that a short job on host data takes. It is looked for, but not opened."""
    return next(registry.candidates(sorted(registry.gpu_drivers(), key=_cold_seconds)), None)


def seconds(driver: Driver, work: float) -> float:
    return start_seconds(driver) + work / driver.rate


def start_seconds(driver: Driver) -> float:
    estimate = _cold_seconds(driver)
    return min(estimate, _WARM_WORKER_SECONDS) if registry.has_worker(driver) else estimate


def _cold_seconds(driver: Driver) -> float:
    estimate = driver.start_seconds()
    return _UNLIKELY_START_SECONDS if estimate is None else estimate
