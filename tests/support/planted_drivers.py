"""Dictates what the drivers find and open."""

from surefoot._backends.triton import driver as triton_driver
from surefoot._devices import registry
from surefoot._protocols.backend import Findings
from surefoot._util import install_advice, visibility


def driver_named(name):
    return next(driver for driver in registry.drivers() if driver.name == name)


def bare_registry(monkeypatch):
    """Nothing has been found or opened, and no scheduler hides a card."""
    for name in (
        "_found",
        "_found_at_once",
        "_proved_slow",
        "_keys",
        "_isolated",
        "_leaving",
        "_unopenable",
    ):
        monkeypatch.setattr(registry, name, {})
    monkeypatch.setattr(registry, "_fingerprint", None)
    for variable in set().union(*visibility.VARIABLES.values()):
        monkeypatch.delenv(variable, raising=False)


def finds(monkeypatch, backend, find):
    """`find()` gives this backend's Findings from now on."""
    driver = type(driver_named(backend))
    monkeypatch.setattr(driver, "find", lambda self: find())
    monkeypatch.setattr(driver, "finds_in_worker", lambda self: False)
    monkeypatch.setattr(driver, "find_at_once", lambda self: None)
    monkeypatch.setattr(registry, "_found", {})


def opens(monkeypatch, open_gpu):
    """`open_gpu(info)` gives each GPU's device."""
    real = registry._device

    def device(info, *arguments):
        return real(info, *arguments) if info.kind == "cpu" else open_gpu(info)

    monkeypatch.setattr(registry, "_device", device)


def plant(monkeypatch, *entries, no_triton=None, slow=()):
    """Entries are open devices, or bare infos, which fail to open. `slow` holds names."""
    devices = {getattr(entry, "info", entry): entry for entry in entries}

    def open_gpu(info):
        if devices[info] is info:
            raise RuntimeError("the driver is too old")
        return devices[info]

    for backend in (driver.name for driver in registry.gpu_drivers()):
        usable = tuple(info for info in devices if info.backend == backend)
        problem = no_triton if backend == "triton" else None
        problem = problem or (None if usable else f"{backend} finds no GPU")
        found = Findings(usable, problem, slow=frozenset(i for i in usable if i.name in slow))
        finds(monkeypatch, backend, lambda found=found: found)
    opens(monkeypatch, open_gpu)


def torch_is(monkeypatch, build):
    for module in (install_advice, triton_driver):
        monkeypatch.setattr(module, "torch_build", lambda: build)
