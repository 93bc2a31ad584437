"""Runs the checks in order."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from surefoot._devices import registry
from surefoot._devices.device import Device, IsolatedDevice
from surefoot._doctor import (
    arithmetic,
    displays,
    frameworks,
    idle,
    install,
    inventory,
    saved,
    speed,
    steps,
    workers,
)
from surefoot._doctor.privacy import Scrubber
from surefoot._doctor.results import Report, Result, Section, Status
from surefoot._doctor.text import Printer
from surefoot._doctor.workers import attempt
from surefoot._errors import DeviceUnavailableError
from surefoot._protocols.backend import DeviceInfo
from surefoot._util import settings

# How many deadlines a check of --full may take.
_FULL_DEADLINES = 10
# By name and not by prefix, so that no secret in the environment can reach a report.
_VARIABLES = (
    *(f"SUREFOOT_{name}" for name in ("DEVICE", "THREADS", "ISOLATE", "QUEUES", "CPU_KERNEL")),
    *(f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR")),
    *("GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"),
    *("GPU_MAX_HW_QUEUES", "HSA_OVERRIDE_GFX_VERSION", "OMP_NUM_THREADS"),
    *("CUDA_LAUNCH_BLOCKING", "NVIDIA_TF32_OVERRIDE", "VK_DRIVER_FILES", "VK_ICD_FILENAMES"),
    *("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES"),
)


@dataclass
class Doctor:
    names: Sequence[str] = ("all",)
    full: bool = False
    earlier: saved.Saved | None = None
    listener: Printer | None = None
    """Is called with each section and result as it is produced."""

    _report: Report = field(default_factory=Report, init=False)
    _scrub: Scrubber = field(default_factory=Scrubber, init=False)
    _displays: displays.Displays = field(default=displays.Displays(None, ""), init=False)
    _cpu_rates: speed.Rates | None = field(default=None, init=False)

    def run(self) -> Report:
        settings.check_environment()
        with settings.configure(isolate=True):  # so that no driver is ever loaded here
            self._run_checks()
        return self._report

    def _run_checks(self) -> None:
        self._note(_system_facts())
        self._section(Section("Install"), install.checks())
        self._section(Section("Devices"), self._devices())
        chosen = dict.fromkeys(info for name in self.names for info in inventory.resolve(name))
        if chosen and registry.cpu_info() not in chosen:
            self._time_the_cpu()
        for info in sorted(chosen, key=lambda info: info.name != "cpu"):  # it is the baseline
            self._section(Section(info.name, info.name, info.model), self._device(info))
        if self.full:
            cpu_only = all(info.kind in ("cpu", "software") for info in chosen)
            self._section(Section("Other libraries"), frameworks.checks(cpu_only, _FULL_DEADLINES))

    def _section(self, section: Section, results: Iterable[Result]) -> None:
        section, started = self._scrub(section), time.monotonic()
        self._report.sections.append(section)
        if self.listener:
            self.listener.section(section)
        for result in map(self._scrub, results):
            section.results.append(result)
            self._note(_facts_in(result, section.device))
            if self.listener:
                self.listener.result(result)
        section.seconds = round(time.monotonic() - started, 2)

    def _note(self, facts: dict[str, str]) -> None:
        self._report.facts.update(self._scrub(facts))

    def _devices(self) -> Iterator[Result]:
        yield inventory.listing()
        yield inventory.automatic()
        yield from inventory.missing(self.names)
        self._displays = _find_displays()
        yield displays.assess(self._displays)

    def _time_the_cpu(self) -> None:
        try:
            device = workers.open_isolated(registry.cpu_info())
        except (ImportError, DeviceUnavailableError):  # the install checks have said why
            return
        try:
            attempt("speed", partial(self._speed, device))
        finally:
            device.worker.end()

    def _device(self, info: DeviceInfo) -> Iterator[Result]:
        with workers.plain("telemetry") as worker:
            monitor = idle.Monitor(info, worker)
            at_start = attempt("idle", monitor.begin)[0]
            with monitor.first_opening():
                opening, device = _open(info)
            yield opening
            if device is None:
                yield from _not_run(["idle", *self._checks()], "does not open")
                return
            try:
                while_open, hung = attempt("idle", partial(monitor.measure_while_open, device))
                idle_failures = at_start + while_open
                yield from idle_failures
                for check, run in self._checks().items():
                    if hung:
                        yield from _not_run([check], "hung")
                    else:
                        results, hung = attempt(check, partial(run, device))
                        yield from results
            finally:
                device.worker.end()
            if not idle_failures:
                yield from attempt("idle", monitor.finish)[0]

    def _checks(self) -> dict[str, Callable[[IsolatedDevice], list[Result]]]:
        deadlines = _FULL_DEADLINES if self.full else 1
        return {
            "neighbours": lambda device: [workers.on_device(device, arithmetic.neighbours)],
            "products": lambda device: [
                workers.on_device(device, arithmetic.products, self.full, deadlines=deadlines)
            ],
            "precision": lambda device: [workers.on_device(device, arithmetic.precision)],
            "rounding": lambda device: [workers.on_device(device, arithmetic.rounding)],
            "small steps": self._steps,
            "speed": self._speed,
        }

    def _steps(self, device: IsolatedDevice) -> list[Result]:
        info = device.info
        if not registry.driver_of(info).runs_loops:
            return [Result("small steps", Status.NOT_APPLICABLE, f"{info.backend} runs no loops")]
        timings = workers.on_device(device, steps.measure)
        result = steps.assess(timings, self._displays, on_gpu=info.kind != "cpu")
        if self.earlier is None:
            return [result]
        model = self._scrub(info.model)
        return [result, saved.compare(self.earlier, info.name, model, result, self._report.facts)]

    def _speed(self, device: IsolatedDevice) -> list[Result]:
        info = device.info
        if info.kind == "cpu" and info != registry.cpu_info():
            return [Result("speed", Status.NOT_APPLICABLE, "it is not meant to be fast")]
        rates, baseline = workers.on_device(device, speed.measure), self._cpu_rates
        if info.name == "cpu":
            self._cpu_rates = rates
        return [speed.assess(info, rates, baseline)]


def _find_displays() -> displays.Displays:
    with workers.plain("the search for displays") as worker:
        try:
            return workers.call(worker, displays.read, displays.CONNECTORS)
        except Exception as error:  # a desktop's libraries fail in ways of their own
            return displays.Displays(None, str(error))


def _not_run(checks: Iterable[str], why: str) -> list[Result]:
    return [Result(check, Status.NOT_APPLICABLE, f"not run: the device {why}") for check in checks]


def _open(info: DeviceInfo) -> tuple[Result, IsolatedDevice | None]:
    started = time.monotonic()
    try:
        device = workers.open_isolated(info)
        driver = workers.on_device(device, _driver)
    except Exception as error:  # mismatched packages and drivers fail in every way there is
        return workers.failure("opens", error), None
    seconds = time.monotonic() - started
    figures = {"seconds": seconds, "driver": driver}
    summary = f"in {seconds:.1f} s, through {driver}"
    return Result("opens", Status.PASS, summary, figures=figures), device


def _driver(device: Device) -> str:
    return registry.driver_of(device.info).describe(device.backend)


def _system_facts() -> dict[str, str]:
    import psutil

    release = platform.mac_ver()[0] or platform.release()
    facts = {
        "system": f"{platform.system()} {release} {platform.machine()}",
        "Python": platform.python_version(),
        "threads": str(settings.threads()),
    }
    with suppress(AttributeError, OSError):  # not every system has the means to ask
        if battery := psutil.sensors_battery():
            facts["power source"] = "mains" if battery.power_plugged else "battery"
    return facts | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def _facts_in(result: Result, device: str | None) -> dict[str, str]:
    figures = result.figures
    if "versions" in figures:
        return dict(figures["versions"])
    if "driver" in figures:
        return {f"driver of {device}": figures["driver"]}
    if "list" in figures:
        return {"devices": "; ".join(each["model"] for each in figures["list"])}
    return {
        key: "; ".join(figures[key]) or "none" for key in ("drivers", "displays") if key in figures
    }
