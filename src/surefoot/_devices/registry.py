"""Lists the devices of every driver, ranks them, and opens them."""

import contextlib
import functools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from surefoot._backends.drivers import DRIVERS
from surefoot._devices import discovery, rescan
from surefoot._devices.device import Device, IsolatedDevice
from surefoot._errors import DEVICE_FAILURES, DeviceUnavailableError
from surefoot._protocols.backend import DeviceInfo, Driver, Findings
from surefoot._util import settings, visibility
from surefoot._util.arrays import Array, on_host
from surefoot._util.eager import eager
from surefoot._util.failures import device_errors, warn
from surefoot._util.timing import Backoff

_KIND_RANKS = {"discrete": 0, "external": 0, "integrated": 1, "software": 2}
_FILLER = frozenset(("amd", "nvidia", "intel", "graphics", "gpu", "series"))


class CardKey(NamedTuple):
    """Identifies a card, whose name shifts as others come and go."""

    backend: str
    model: str
    twin: int
    """How many cards of this model come before it."""


generation = 0
"""Goes up whenever the devices may have changed."""
_fingerprint: frozenset[str] | None = None
_found: dict[str, Findings] = {}
_found_at_once: dict[str, Findings | None] = {}
_proved_slow: dict[DeviceInfo, bool] = {}
_keys: dict[DeviceInfo, CardKey] = {}
"""Each card's key when it was opened."""
_isolated: dict[tuple[DeviceInfo, int], IsolatedDevice] = {}
_leaving: dict[CardKey, int] = {}
"""Cards whose removal was requested, each with how many of its model there were then."""
_unopenable: dict[DeviceInfo, tuple[str, Backoff]] = {}


def drivers() -> list[Driver]:
    """Best first."""
    return sorted(DRIVERS, key=lambda driver: driver.rank)


def gpu_drivers(loops: bool = False) -> list[Driver]:
    return [each for each in drivers() if not each.on_host and (each.runs_loops or not loops)]


def keep_only(backend: str) -> None:
    """For benchmarks: go on as if no other GPU backend were installed."""
    DRIVERS[:] = [driver for driver in DRIVERS if driver.on_host or driver.name == backend]


def driver_of(info: DeviceInfo | CardKey) -> Driver:
    return next(driver for driver in DRIVERS if driver.name == info.backend)


def find(driver: Driver) -> Findings:
    """It is kept until `forget`."""
    return _found.get(driver.name) or _found.setdefault(driver.name, discovery.find_afresh(driver))


def has_looked(driver: Driver) -> bool:
    return driver.name in _found


def _findings(driver: Driver) -> Iterator[Findings]:
    """What it finds at once, if that spares a wait for the rest, and then all that it finds."""
    # A list that was made in this process does not follow the cards as they come and go.
    if discovery.is_to_open() and not generation and driver.name not in _found_at_once:
        known = has_looked(driver) and find(driver).usable
        _found_at_once[driver.name] = None if known else driver.find_at_once()
    if first := _found_at_once.get(driver.name):
        yield first
    yield find(driver)


def _found_with(like: DeviceInfo | CardKey) -> Findings:
    """Findings that hold all the driver's cards of this one's vendor, if it is still there."""
    findings = _findings(driver_of(like))
    having = (each for each in findings if any(gpu.model == like.model for gpu in each.usable))
    return next(having, Findings(()))


@eager
def devices() -> list[DeviceInfo]:
    """Every device that surefoot can use here: each GPU once, best first, and then the CPU.

    Each has a `name` to pass as `device`, a `kind` ("integrated", "discrete", "external",
    "software" or "cpu"), a `vendor`, a `model`, a `backend`, and `memory` in bytes or None.
    """
    settings.check_environment()
    return [*_each_once(gpu_drivers()), cpu_info()]


def _each_once(among: Sequence[Driver]) -> list[DeviceInfo]:
    refresh()
    listed: list[DeviceInfo] = []
    for slow in (False, True):
        for found in map(find, among):
            new = [gpu for gpu in found.usable if (gpu in found.slow) == slow]
            listed += [gpu for gpu in new if not any(alike(gpu, other) for other in listed)]
    return sorted(listed, key=_rank)


def every_gpu() -> list[DeviceInfo]:
    """Software adapters too, and a card once for each driver that reaches it."""
    return [gpu for driver in gpu_drivers() for gpu in find(driver).usable]


def gpus(loops: bool = False) -> list[DeviceInfo]:
    """Each real GPU that may be taken without being named, once, best first."""
    return list(filter(_may_be_taken, _each_once(gpu_drivers(loops))))


def candidates(among: Sequence[Driver] | None = None) -> Iterator[DeviceInfo]:
    """As `gpus`, but a card comes again for each driver, and a driver is asked only in need.

    among: the drivers to ask, in order. By default all, the fastest first.
    """
    refresh()
    later: dict[DeviceInfo, tuple[bool, bool]] = {}
    given: set[DeviceInfo] = set()
    for driver in gpu_drivers() if among is None else among:
        for found in _findings(driver):
            for gpu in sorted(filter(_may_be_taken, found.usable), key=_rank):
                if gpu.kind != "integrated" and gpu not in found.slow and gpu not in given:
                    given.add(gpu)
                    yield gpu
                elif gpu not in given:
                    later[gpu] = gpu.kind == "integrated", gpu in found.slow
    yield from sorted(later, key=later.__getitem__)


def _may_be_taken(gpu: DeviceInfo) -> bool:
    return gpu.kind != "software" and not reserved(gpu)


def _rank(gpu: DeviceInfo) -> tuple[int, int, bool, int]:
    rank = 0 if gpu.kind == "software" else driver_of(gpu).rank  # which is about real cards
    return _KIND_RANKS[gpu.kind], rank, gpu.kind == "external", -(gpu.memory or 0)


def cpu_info() -> DeviceInfo:
    return find(next(driver for driver in drivers() if driver.on_host)).usable[0]


def holder(array: Array) -> DeviceInfo | None:
    """The GPU in whose memory a user's array lies, if it can be used."""
    for driver in () if on_host(array) else gpu_drivers():
        if name := driver.holder(array):
            return next((gpu for gpu in find(driver).usable if gpu.name == name), None)
    return None


def torch_device(gpu: DeviceInfo) -> str | None:
    """torch's name for the same card, through whichever driver has one."""
    if gpu.kind in ("cpu", "software"):
        return None
    if name := driver_of(gpu).torch_device(gpu):
        return name
    return next(filter(None, (driver_of(each).torch_device(each) for each in aliases(gpu))), None)


def alike(a: DeviceInfo, b: DeviceInfo) -> bool:
    """Whether two drivers' entries are of one model, which is all that they have in common."""
    if a.vendor != b.vendor or (a.kind == "integrated") != (b.kind == "integrated"):
        return False
    words = _model_words(a.model), _model_words(b.model)
    # A card that a driver has no name for is "AMD Radeon Graphics" or "Intel(R) Graphics [0x56a0]".
    # No machine has two integrated GPUs from one vendor.
    unnamed = ["radeon"] in words or (a.vendor == "Intel" and [] in words)
    return words[0] == words[1] or unnamed or a.kind == "integrated"


def aliases(gpu: DeviceInfo, among: Sequence[Driver] | None = None) -> list[DeviceInfo]:
    """The other drivers' entries that may be the same card."""
    others = () if gpu.kind == "cpu" else candidates(among)
    return [other for other in others if other.backend != gpu.backend and alike(other, gpu)]


def _model_words(model: str) -> list[str]:
    """Without trademarks, Mesa's code names in brackets, and a partition's "MIG 1g.10gb"."""
    plain = re.sub(r"\(.*?\)|\[0x\w+\]|\bmig\b.*", " ", model.lower())
    return [word for word in re.findall(r"[a-z0-9]+", plain) if word not in _FILLER]


def reserved(gpu: DeviceInfo) -> str | None:
    """Why a scheduler may have given this card to someone else, if it may."""
    driver = driver_of(gpu)
    obeys = driver.obeys_visibility and gpu.vendor not in driver.visibility_exceptions
    for variable in () if obeys else visibility.variables_set(gpu.vendor):
        present = sum(other.vendor == gpu.vendor for other in _found_with(gpu).usable)
        if gpu.kind != "cpu" and len(set(visibility.visible_cards(variable))) < present:
            return f"{variable} hides {gpu.vendor} cards, and {driver.name} cannot tell which"
    return None


def why_not(driver: Driver) -> str | None:
    """Why a driver does not drive every card."""
    found = next(_findings(driver))
    failures = [why for gpu, (why, _) in _unopenable.items() if gpu.backend == driver.name]
    slow = [_slow_note(gpu) for gpu in found.usable if _proved_slow.get(gpu)]
    reasons = [found.problem, *map(reserved, found.usable), *failures, *slow]
    return "; ".join(dict.fromkeys(filter(None, reasons))) or None


def why_no_gpu(among: Sequence[Driver] | None = None) -> str:
    return "; ".join(filter(None, map(why_not, gpu_drivers() if among is None else among)))


def has_worker(driver: Driver) -> bool:
    """Whether one is running, for a real GPU of this driver's."""
    running = (device.info for device in list(_isolated.values()) if device.worker.pid)
    return any(gpu.backend == driver.name and gpu.kind != "software" for gpu in running)


def forget() -> None:
    """Look again next time, as after a card has come or gone."""
    global generation
    _found.clear()
    _found_at_once.clear()
    _proved_slow.clear()
    _unopenable.clear()
    for key, count in list(_leaving.items()):
        if len(_of_model(key)) != count:
            del _leaving[key]
            _bar(key, None)
    generation += 1


def refresh() -> None:
    """Forget what was found, if the system's list of cards has changed since."""
    global _fingerprint
    before, _fingerprint = _fingerprint, rescan.fingerprint()
    if before not in (None, _fingerprint):
        forget()


def key_when_opened(device: Device) -> CardKey | None:
    """None unless it is a GPU that was opened here."""
    return _keys.get(device.info)


def card_at(key: CardKey) -> DeviceInfo | None:
    return next(iter(_of_model(key)[key.twin :]), None)


def twin_of(gpu: DeviceInfo) -> int:
    if gpu not in (twins := _of_model(gpu)):
        raise DeviceUnavailableError(f"{gpu.name} ({gpu.model}) is no longer there")
    return twins.index(gpu)


def _of_model(like: DeviceInfo | CardKey) -> list[DeviceInfo]:
    return [gpu for gpu in _found_with(like).usable if gpu.model == like.model]


def drain(key: CardKey) -> None:
    """Let a card's worker finish its call and end, and start no other until the card has gone."""
    global generation
    _leaving[key] = len(_of_model(key))
    generation += 1
    _bar(key, "is being removed")


def _bar(key: CardKey, why: str | None) -> None:
    for device in list(_isolated.values()):
        if key_when_opened(device) == key:
            device.worker.barred = why
            if why:
                device.worker.end()


def named(name: str) -> DeviceInfo:
    """The device of this name, or DeviceUnavailableError. It is not opened."""
    prefix, advice = name.partition(":")[0], ""
    for driver in (driver for driver in drivers() if prefix in driver.prefixes):
        if driver.sees_hotplug and not driver.on_host:
            refresh()
        for found in _findings(driver):
            for info in found.usable:
                if info.name in (name, f"{name}:0"):
                    return info
        advice = "; ".join(filter(None, [found.problem, driver.advice(prefix, found)]))
    raise DeviceUnavailableError(
        f"there is no device {name!r}{advice and ': '}{advice}. {present()}"
    )


def present() -> str:
    return f"Present: {', '.join(f'{device.name} ({device.model})' for device in devices())}."


def open_device(name: str, host_data: bool = True, among: Sequence[Driver] | None = None) -> Device:
    """By its name, or "gpu" for the first of `candidates`. Raises DeviceUnavailableError."""
    if name != "gpu":
        with discovery.to_open():
            return open_found(named(name), host_data)
    if device := open_best(host_data, among=among):
        return device
    raise DeviceUnavailableError(f"no GPU can be used: {why_no_gpu(among)}. {present()}")


def open_cpu() -> Device:
    return open_found(cpu_info())


def open_best(
    host_data: bool = True,
    unless: Collection[DeviceInfo] = (),
    among: Sequence[Driver] | None = None,
) -> Device | None:
    """The first of `candidates` that opens, but for these. One that did not is left out a while."""
    slow: Device | None = None
    with discovery.to_open():
        for gpu in candidates(among):
            if slow and gpu.kind == "integrated" != slow.info.kind:
                break
            if gpu not in unless and gpu not in backing_off():
                with contextlib.suppress(DeviceUnavailableError):
                    device = open_found(gpu, host_data, optional=True)
                    if not _proves_slow(device):
                        return device
                    slow = slow or device
    return slow


def _proves_slow(device: Device) -> bool:
    if device.info not in _proved_slow:
        try:
            with device_errors(device.name):
                _proved_slow[device.info] = device.run(driver_of(device.info).proves_slow)
        except DEVICE_FAILURES as error:
            raise _unavailable(device.info, error, optional=True) from error
        if _proved_slow[device.info] and device.info not in _found_with(device.info).slow:
            warn(f"{_slow_note(device.info)}; `surefoot doctor --device {device.name}` says why")
    return _proved_slow[device.info]


def _slow_note(gpu: DeviceInfo) -> str:
    return f"{gpu.name} ({gpu.model}) cannot use its matrix units"


def backing_off() -> dict[DeviceInfo, Backoff]:
    """The devices that failed to open, and are not yet due another try."""
    return {info: wait for info, (_, wait) in list(_unopenable.items()) if not wait.is_over()}


def open_found(info: DeviceInfo, host_data: bool = True, optional: bool = False) -> Device:
    """optional: the caller will go on without it, so a failure is also a warning."""
    key = CardKey(info.backend, info.model, twin_of(info))
    if info.kind != "cpu":
        _keys[info] = key
    if key in _leaving:
        raise DeviceUnavailableError(f"{info.name} ({info.model}) is being removed")
    try:
        device = _device(info, key.twin, host_data)
        if isinstance(device, IsolatedDevice):
            device = _isolated.setdefault((info, key.twin), device)
            device.worker.start()
    except Exception as error:  # mismatched packages and drivers fail in every way there is
        if isinstance(error, Warning):  # one that the user's filters turned into an error
            raise
        raise _unavailable(info, error, optional) from error
    _unopenable.pop(info, None)
    return device


def _unavailable(info: DeviceInfo, error: Exception, optional: bool) -> DeviceUnavailableError:
    why = f"{info.name} ({info.model}) cannot be opened: {error}"
    _, backoff = _unopenable.get(info, (why, Backoff()))
    backoff.fail()
    _unopenable[info] = why, backoff
    if optional:
        warn(f"{why}; going on without it")
    return DeviceUnavailableError(why)


def _device(info: DeviceInfo, twin: int, host_data: bool) -> Device:
    driver = driver_of(info)
    if not settings.isolate(driver.isolates(info, host_data)):
        return Device(info, driver.open(info, twin), driver.releases_when_idle)
    opener = functools.partial(driver.open, info, twin)
    return _isolated.get((info, twin)) or IsolatedDevice(
        info, opener, driver.worker_environment, discovery.take_worker(driver)
    )
