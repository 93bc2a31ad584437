"""Parses `device=`, and makes the set of devices that it stands for."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from surefoot._devices import hotplug, registry, routes
from surefoot._devices.device import Device
from surefoot._devices.device_set import DeviceSet, Shares, notes, shared_as
from surefoot._errors import (
    BadTypeError,
    BadValueError,
    DeviceFaultError,
    DeviceLostError,
    DeviceUnavailableError,
    OutOfMemoryError,
)
from surefoot._protocols.backend import DeviceInfo, Driver
from surefoot._protocols.metrics import Measure
from surefoot._protocols.pruning import MOST_TREE_DIMS
from surefoot._util import settings
from surefoot._util.arrays import Array, on_host

Wanted = str | Sequence[str]
"""What users pass as `device`."""
Selection = Literal["auto", "all"] | tuple[str | Device, ...]

CORE_RATE = 5e10
"""One core's multiply-adds a second in the int8 scan, on the low side (AVX2)."""
# The same for pairs of bits, which a core scans packed (benchmarks/bits.py, Xeon with AVX-512:
# 7e11 for random codes, 4e12 for fingerprints). A GPU spends a multiply-add on each.
_CORE_BIT_RATE = 1.5e12
# A query in the CPU's k-d tree takes one core this long, times so much for each dimension (Zen 5,
# 1M uniform rows). The tree begins at so many rows, doubled for each dimension.
_TREE_SECONDS, _TREE_GROWTH, _TREE_ROWS = 3e-7, 1.7, 64
# In a GPU's tree, a query takes this share of a core's time, and its answer then takes this long to
# come back, and one core this long to write. The host still builds the tree, and uploads each row
# (benchmarks/gpu_trees.py, through OpenCL on an H200 with 16 cores).
_GPU_TREE_SHARE, _DOWNLOAD_SECONDS, _WRITE_SECONDS = 0.02, 2e-8, 3e-7
_ROW_UPLOAD_SECONDS, _GPU_CALL_SECONDS = 1e-8, 0.005
# No GPU starts sooner, so a job this short asks no driver.
_LEAST_START_SECONDS = 0.005
# Rows that are on a GPU go to a faster backend only to save this long, as moving them takes time.
_WORTH_A_MOVE_SECONDS = 1.0
_LIKELY_SPEED = ("discrete", "external", "cpu", "integrated", "software")


def parse(wanted: Wanted | Device) -> Selection:
    """Checks the form only. A string may hold several names, with commas."""
    if isinstance(wanted, Device):
        return (wanted,)
    if not isinstance(wanted, str | list | tuple):
        raise BadTypeError(f"device must be a name such as 'cuda:0', or a list, not {wanted!r}")
    if isinstance(wanted, str) and wanted in ("auto", "all"):
        return "auto" if wanted == "auto" else "all"
    entries = [name.strip() for name in wanted.split(",")] if isinstance(wanted, str) else wanted
    if not entries:
        raise BadValueError("the list of devices is empty")
    for entry in entries:
        if not isinstance(entry, str | Device):
            raise BadTypeError(f"a list of devices holds names such as 'cuda:0', not {entry!r}")
        if entry in ("auto", "all"):
            raise BadValueError(f"{entry!r} stands alone, and cannot be in a list of devices")
    _refuse_repeats([entry.name if isinstance(entry, Device) else entry for entry in entries])
    return tuple(entries)


def configured(wanted: Wanted | Device) -> Selection:
    """As `parse`, with "auto" replaced by the `device` setting if there is one."""
    selection = parse(wanted)
    return parse(settings.setting("device") or "auto") if selection == "auto" else selection


def check_names(wanted: Wanted) -> None:
    """Refuse what no machine could open, without looking at this one's devices."""
    forms = {
        prefix if driver.on_host else f"{prefix}:N": prefix
        + r"(:(0|[1-9]\d*))?" * (not driver.on_host)
        for driver in registry.drivers()
        for prefix in driver.prefixes
    }
    selection = parse(wanted)
    for name in () if isinstance(selection, str) else selection:
        if isinstance(name, str) and not re.fullmatch("|".join(["gpu", *forms.values()]), name):
            raise DeviceUnavailableError(
                f"there is no device {name!r}. Names are auto, all, gpu, {', '.join(forms)}"
            )


def select(
    wanted: Wanted | Device,
    data: Array = None,
    all_has_cpu: bool = True,
    work: float = math.inf,
    loops: bool = False,
    bits: bool = False,
) -> DeviceSet:
    """The devices for a job on `data`. Every one that is named must open.

    work: about how many multiply-adds it is, by which "gpu" chooses a backend.
    loops: whether it is a loop, which not every backend runs.
    bits: whether it searches packed bits. Its work, here and in `begin`, then counts their bytes.
    """
    settings.check_environment()
    selection = configured(wanted)
    if selection == "auto":
        return Automatic(data, loops, bits)
    reason = "asked for all" if selection == "all" else "asked for by name"
    if isinstance(wanted, str) and wanted == "auto":
        reason = "set by configure or SUREFOOT_DEVICE"
    if selection == "all":
        if not all_has_cpu and not registry.gpus(loops):
            raise DeviceUnavailableError(f"no GPU can be used: {registry.why_no_gpu()}")
        cpu = [registry.open_cpu()] if all_has_cpu else []
        return Listed(cpu, reason, every_gpu=True, loops=loops)
    if loops:
        _refuse_without_loops(selection)
    host_data = data is None or on_host(data) or len(selection) > 1
    among = None
    if "gpu" in selection:
        among = routes.soonest_first(work * (8 if bits else 1) if host_data else math.inf, loops)
    devices = [
        e if isinstance(e, Device) else registry.open_device(e, host_data, among) for e in selection
    ]
    _refuse_repeats([device.name for device in devices])  # "gpu" and "cuda:0" may be one card
    return Named(devices[0], reason) if len(devices) == 1 else Listed(devices, reason)


def _refuse_without_loops(entries: Sequence[str | Device]) -> None:
    for driver in (driver for driver in registry.drivers() if not driver.runs_loops):
        for name in (entry.name if isinstance(entry, Device) else entry for entry in entries):
            if name.partition(":")[0] in driver.prefixes:
                raise DeviceUnavailableError(
                    f"{name} cannot run loops, as the {driver.name} backend only searches and "
                    'multiplies; pass device="gpu", or another name that `surefoot devices` shows'
                )


def _refuse_repeats(names: list[str]) -> None:
    if twice := [name for name in names if names.count(name) > 1]:
        raise BadValueError(f"{twice[0]} is in the list of devices twice")


class Named(DeviceSet):
    """One device, which does the work or fails the call."""

    def __init__(self, device: Device, reason: str) -> None:
        super().__init__(reason)
        self._devices = (device,)

    def available(self) -> tuple[Device, ...]:
        return self._devices

    def _has_fallback(self, failed: Device) -> bool:
        return False


class Automatic(DeviceSet):
    """One device at a time: the CPU until a job is worth a GPU, then the best GPU that is left.

    Of the backends whose start the job repays, it takes the one that would finish first.
    """

    def __init__(self, data: Array, loops: bool = False, bits: bool = False) -> None:
        super().__init__("")
        self._home = None if data is None else registry.holder(data)
        self._loops, self._bits = loops, bits
        self._work = 0.0 if self._home is None else math.inf
        """The largest job so far."""
        self._drivers: list[Driver] = []
        """Those that a job has been worth, the soonest first."""
        self._chosen: tuple[Device, ...] = ()
        self._chosen_without: set[DeviceInfo] = set()

    def begin(self, work: float) -> None:
        super().begin(work)
        work *= 8 if self._bits else 1
        if self._may_reopen() or self._has_sooner_route(work):
            with self._lock:
                self._work, self._chosen = max(self._work, work), ()
        self._work = max(self._work, work)

    def _has_sooner_route(self, work: float) -> bool:
        current = self._chosen[0].info if self._chosen else None
        if current is None or current.kind == "cpu":
            unasked = (driver for driver in self._all() if driver not in self._drivers)
            return any(self._is_worth(work, driver) for driver in unasked)
        if work <= self._work:
            return False
        to_beat = work / registry.driver_of(current).rate - _WORTH_A_MOVE_SECONDS
        return to_beat > 0 and any(routes.seconds(each, work) < to_beat for each in self._all())

    def available(self) -> tuple[Device, ...]:
        with self._lock:
            if not self._chosen or self._chosen_without != self.failures.keys():
                device, reason = self._choose()
                self._chosen, self._chosen_without = (device,), set(self.failures)
                self._unopened = registry.backing_off()
                self.reason = "; then ".join(notes(self.failures)) or reason
            return self._chosen

    def _has_fallback(self, failed: Device) -> bool:
        """Nothing comes after the CPU, but a new worker is worth one try."""
        if failed.info.kind != "cpu":
            return True
        if not failed.isolated or self._backoffs[failed.info].failures > 1:
            return False
        self.failures = {i: error for i, error in self.failures.items() if i != failed.info}
        return True

    def _choose(self) -> tuple[Device, str]:
        self._drivers = [
            driver
            for driver in routes.soonest_first(self._work, self._loops)
            if driver in self._drivers or self._is_worth(self._work, driver)
        ]
        if not self._drivers:
            ahead = "a GPU would" if self._bits else "a GPU would start"
            return registry.open_cpu(), f"the CPU finishes before {ahead}"
        if self._home and self._home not in self.failures | registry.backing_off():
            with contextlib.suppress(DeviceUnavailableError):  # the next choice says why
                device = registry.open_found(self._home, host_data=False, optional=True)
                return device, "the data is already there"
        unless = set(self.failures)
        for info, error in self.failures.items():
            if isinstance(error, OutOfMemoryError | DeviceFaultError):  # the card may be the cause
                unless.update(registry.aliases(info))
        if (best := registry.open_best(unless=unless, among=self._drivers)) is None:
            whys = () if self.failures else map(self._why_not, self._all())
            return registry.open_cpu(), f"no GPU can be used: {'; '.join(filter(None, whys))}"
        taken = best.info.backend
        for driver in itertools.takewhile(lambda each: each.name != taken, self._all()):
            vendors = driver.vendors()
            suits = vendors is None or best.info.vendor in vendors
            if suits and (why := self._why_not(driver, taken)):
                return best, f"the best GPU, through {taken} because {why}"
        return best, "the best GPU"

    def _is_worth(self, work: float, driver: Driver) -> bool:
        if self._bits:  # The CPU may well outrun a GPU, so only the time that one saves counts.
            share = 1 - _CORE_BIT_RATE * settings.threads() / driver.rate
            return share > 0 and worth_a_gpu(work * share * CORE_RATE / _CORE_BIT_RATE, driver)
        return worth_a_gpu(work, driver)

    def _all(self) -> list[Driver]:
        return registry.gpu_drivers(self._loops)

    def _why_not(self, driver: Driver, taken: str | None = None) -> str | None:
        """Without starting a driver that the choice itself has not asked."""
        if driver in itertools.takewhile(lambda each: each.name != taken, self._drivers):
            return registry.why_not(driver)
        too_late = f"{driver.name} takes too long to start for a job this short"
        if registry.has_looked(driver):
            return registry.why_not(driver) or too_late
        if driver.start_seconds() is not None:
            return too_late
        return None if driver.finds_in_worker() else registry.why_not(driver)


def search_work(rows: int, dims: int, queries: int, measure: Measure) -> float:
    """The `work` of a search. In a tree, that of a scan that lasts as long as a GPU would save."""
    if dims > MOST_TREE_DIMS or measure.on_bits or rows < _TREE_ROWS << dims:
        return float(rows) * dims * queries
    cores, walk = settings.threads(), _TREE_SECONDS * _TREE_GROWTH**dims
    each = (walk - _WRITE_SECONDS) / cores - walk * _GPU_TREE_SHARE - _DOWNLOAD_SECONDS
    saved = queries * each - rows * _ROW_UPLOAD_SECONDS - _GPU_CALL_SECONDS
    return max(0.0, saved) * CORE_RATE * cores


def worth_a_gpu(work: float, driver: Driver) -> bool:
    """Whether the CPU would take longer than this driver's start-up. It looks for no device."""
    if work <= CORE_RATE * _LEAST_START_SECONDS:
        return False
    return work > CORE_RATE * settings.threads() * routes.start_seconds(driver)


def open_early(wanted: Wanted, work: float) -> Callable[[], Device | None] | None:
    """What opens the GPU that such a job on host data would take, and may run on another thread.

    None unless the choice is surefoot's, and falls on a driver that `starts_early`.
    """
    if configured(wanted) != "auto":
        return None
    worthwhile = (driver for driver in routes.soonest_first(work) if worth_a_gpu(work, driver))
    early = list(itertools.takewhile(lambda driver: driver.starts_early, worthwhile))
    return functools.partial(registry.open_best, among=early) if early else None


class Listed(DeviceSet):
    """Several devices, which share the work. It follows their cards as they come and go."""

    shared = True

    def __init__(
        self, listed: Sequence[Device], reason: str, every_gpu: bool = False, loops: bool = False
    ) -> None:
        super().__init__(reason)
        self._listed = [(device, registry.key_when_opened(device)) for device in listed]
        self._every_gpu, self._loops = every_gpu, loops
        self._present = _by_likely_speed(listed)
        self._absent: list[str] = []
        self._generation = -1 if every_gpu else registry.generation
        self._follows = every_gpu or any(key for _, key in self._listed)
        if self._follows:
            hotplug.listen()

    def available(self) -> tuple[Device, ...]:
        with self._lock:
            self._follow()
            if not self._present:
                raise DeviceLostError(f"no device is left: {'; '.join(self._absent)}")
            left = tuple(device for device in self._present if device.info not in self.failures)
            if not left:  # the cards that worked have gone
                self.failures = {}
            return left or self._present

    def _has_fallback(self, failed: Device) -> bool:
        self._follow()
        return any(device.info not in self.failures for device in self._present)

    def why(self, shares: Shares = ()) -> str:
        split = [shared_as(shares)] if shares and len(self._present) > 1 else []
        return "; ".join([self.reason, *split, *self._absent, *notes(self.failures)])

    def _follow(self) -> None:
        if self._follows:
            registry.refresh()
            if self._generation != (generation := registry.generation) or self._may_reopen():
                self._absent, self.failures = [], {}
                self._present = _by_likely_speed(self._reopen())
                self._generation, self._unopened = generation, registry.backing_off()

    def _reopen(self) -> list[Device]:
        kept, wanted = [], registry.gpus(self._loops) if self._every_gpu else []
        for device, key in self._listed:
            if key is None:
                kept.append(device)
            elif gpu := registry.card_at(key):
                wanted.append(gpu)
            else:
                self._absent.append(f"{device.name} ({device.info.model}) was removed")
        # Workers start side by side. A library is loaded into this process on this thread alone.
        isolated = [g for g in wanted if settings.isolate(registry.driver_of(g).isolates(g, True))]
        with ThreadPoolExecutor(max(1, len(isolated))) as pool:
            starting = {gpu: pool.submit(self._open, gpu) for gpu in isolated}
            opened = [starting[g].result() if g in starting else self._open(g) for g in wanted]
        return [*filter(None, opened), *kept]

    def _open(self, gpu: DeviceInfo) -> Device | None:
        try:
            return registry.open_found(gpu, optional=True)
        except DeviceUnavailableError as error:
            self._absent.append(str(error))
        if self._every_gpu:  # another driver may still reach the card
            with contextlib.suppress(IndexError, DeviceUnavailableError):
                aliases = registry.aliases(gpu, registry.gpu_drivers(self._loops))
                return registry.open_found(aliases[registry.twin_of(gpu)])
        return None


def _by_likely_speed(devices: Sequence[Device]) -> tuple[Device, ...]:
    ranks = {driver.name: driver.rank for driver in registry.drivers()}

    def key(device: Device) -> tuple[int, int]:
        return _LIKELY_SPEED.index(device.info.kind), ranks.get(device.info.backend, 0)

    return tuple(sorted(devices, key=key))
