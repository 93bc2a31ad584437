"""Whether a card goes idle while a program holds it open and waits."""

import os
import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

from surefoot._devices import registry
from surefoot._devices.device import Device, IsolatedDevice
from surefoot._devices.worker.supervisor import Worker
from surefoot._doctor import telemetry, workers
from surefoot._doctor.results import Result, Status
from surefoot._doctor.telemetry import SUSPENDED, Card, Trace
from surefoot._protocols.backend import DeviceInfo
from surefoot._util import rocm, settings

BEFORE, ONE, TWO, AFTER = "before opening", "one queue", "two queues", "after release"

# NVML averages over as much as a second. A card that still looks busy is given longer.
SETTLE_SECONDS, WINDOW_SECONDS, LONGEST_SECONDS = 1.0, 0.4, 4.0
# Per cent. A desktop's compositor stays under the first; the ROCm fault reads 100.
_BUSY, _STUCK = 25, 75
# Power drifts with temperature, so a rise counts only beyond both of these.
_POWER_FACTOR, _POWER_WATTS = 1.25, 5.0

_RELEASE = (
    "Let surefoot end an idle context: sf.configure(isolate=True, idle_timeout=60). The next call "
    "then takes seconds longer, to open the card and load the data again."
)
_ROCM_REMEDIES = [
    f"Set {rocm.VARIABLE}=1, as surefoot does by default, or start a program with `surefoot "
    "run -- COMMAND`. Its streams then no longer overlap.",
    "Use Vulkan instead: a wgpu device here, or a program's Vulkan build. surefoot then has no "
    "matrix units.",
    "Boot with amdgpu.sched_policy=2. That covers every program, but the console lags.",
    "On RDNA4 (gfx12) only, MES firmware 0x8b or later ends the fault.",
]


@dataclass(frozen=True)
class Phase:
    name: str
    start: float
    end: float


@dataclass(frozen=True)
class Level:
    """The medians at the end of a phase."""

    load: float | None
    watts: float | None
    memory: float | None


class Monitor:
    """Records a card from before it is opened until after it is released.

    The other checks run between `measure_while_open` and `finish`, so it is opened only once.
    """

    def __init__(self, info: DeviceInfo, worker: Worker) -> None:
        """`worker` hosts the recorder, as a driver that hangs can hang its telemetry too."""
        self._info = info
        self._recorder: Any = None
        self._why_not = "it is not a GPU"
        self._card: Card | None = None
        self._phases: list[Phase] = []
        self._worker = worker

    def begin(self) -> None:
        if self._info.kind in ("cpu", "software"):
            return
        vendor = self._info.vendor
        try:
            recorder = self._worker.host(telemetry.Recorder, vendor, telemetry.sysfs_cards(vendor))
        except telemetry.NoTelemetryError as error:
            self._why_not = str(error)
        else:
            self._phases.append(_wait_for_idle(BEFORE, recorder, None))
            self._recorder = recorder

    def first_opening(self) -> AbstractContextManager[None]:
        return _queues_allowed(1) if self._recorder else nullcontext()

    def measure_while_open(self, device: IsolatedDevice) -> None:
        """The device must have been opened within `first_opening`, and have done no work."""
        if not self._recorder:
            return
        with _queues_allowed(1):
            card = workers.on_device(device, _work, 1)
        self._phases.append(_wait_for_idle(ONE, self._recorder, card))
        if registry.driver_of(self._info).most_queues > 1:
            with _queues_allowed(2), ExitStack() as stack:
                if _is_rocm(self._info):  # HIP fixes the number of its queues as it starts
                    device.worker.end()
                    stack.callback(device.worker.end)
                workers.on_device(device, _work, 2)
                self._phases.append(_wait_for_idle(TWO, self._recorder, card))
        self._card = card

    def finish(self) -> list[Result]:
        """The device's worker must have ended."""
        if self._card is None:
            return [Result("idle", Status.NOT_APPLICABLE, self._why_not)]
        after = _wait_for_idle(AFTER, self._recorder, self._card, like=self._phases[0])
        phases = [*self._phases, after]
        trace = _identify(self._recorder.traces(), self._card, phases)
        if trace is None:
            why = f"this card cannot be identified in the {self._info.vendor} telemetry"
            remedy = "End the other programs on these cards, and run the doctor again."
            return [Result("idle", Status.NOT_APPLICABLE, why, remedies=[remedy])]
        return assess(self._info, trace, phases)


def _is_rocm(info: DeviceInfo) -> bool:
    return registry.driver_of(info).uses_rocm(info)


@contextmanager
def _queues_allowed(count: int) -> Iterator[None]:
    was_set = rocm.VARIABLE in os.environ
    with settings.configure(queues=count):
        if not was_set:  # `configure` sets it for this process, and later workers would inherit it
            os.environ.pop(rocm.VARIABLE, None)
        yield


def _work(device: Device, queues: int) -> Card:
    driver = registry.driver_of(device.info)
    return Card(driver.name, *driver.exercise(device.backend, queues))


def _wait_for_idle(name: str, recorder: Any, card: Card | None, like: Phase | None = None) -> Phase:
    """Wait, up to a limit, until the card is idle and its power is as it was in `like`."""
    start = time.monotonic()
    time.sleep(0 if name == BEFORE else SETTLE_SECONDS)
    while True:
        time.sleep(WINDOW_SECONDS)
        phase = Phase(name, start, time.monotonic())
        traces = [trace for trace in recorder.traces() if card is None or _may_be(trace.card, card)]
        busy = any(
            (level(trace, phase).load or 0) >= _BUSY
            or (like is not None and _risen(level(trace, like).watts, level(trace, phase).watts))
            for trace in traces
        )
        if not busy or phase.end - start >= LONGEST_SECONDS:
            return phase


def _may_be(a: Card, b: Card) -> bool:
    pairs = ((a.address, b.address), (a.device_id, b.device_id))
    return all(x == y or None in (x, y) for x, y in pairs)


def _identify(traces: list[Trace], card: Card, phases: list[Phase]) -> Trace | None:
    """Without an address, among identical cards take the one whose memory use rose."""
    traces = [trace for trace in traces if _may_be(trace.card, card)]
    if len(traces) > 1:
        used = [[level(trace, phase).memory or 0 for phase in phases] for trace in traces]
        traces = [t for t, u in zip(traces, used, strict=True) if u[0] < u[1] > u[-1]]
    return traces[0] if len(traces) == 1 else None


def level(trace: Trace, phase: Phase) -> Level:
    window = [r for r in trace.readings if phase.end - WINDOW_SECONDS <= r.time <= phase.end]

    def median(quantity: str) -> float | None:
        known = [value for r in window if (value := getattr(r, quantity)) is not None]
        # Never the mean of two, which would blend a suspended card's readings with others.
        return float(statistics.median_low(known)) if known else None

    return Level(median("load"), median("watts"), median("memory"))


def _risen(before: float | None, after: float | None) -> bool:
    if before is None or after is None:
        return False
    return after > max(before * _POWER_FACTOR, before + _POWER_WATTS)


def assess(info: DeviceInfo, trace: Trace, phases: list[Phase]) -> list[Result]:
    levels = {phase.name: level(trace, phase) for phase in phases}
    zero = phases[0].start
    history = {
        "source": trace.card.source,
        "phases": [
            {"name": p.name, "start": p.start - zero, "end": p.end - zero, **asdict(levels[p.name])}
            for p in phases
        ],
        "readings": [[round(r.time - zero, 3), r.load, r.watts] for r in trace.readings],
    }
    loads = {name: each.load for name, each in levels.items()}
    watts = {name: each.watts for name, each in levels.items()}
    load = _assess_load(info, loads, trace, history)
    power = _assess_power(info, watts, levels, trace)
    if power.remedies and power.remedies == load.remedies:
        power = replace(power, remedies=["As for the load."])
    return [load, power]


def _assess_load(
    info: DeviceInfo, readings: dict[str, float | None], trace: Trace, figures: dict[str, Any]
) -> Result:
    def result(status: Status, finding: str, remedies: list[str]) -> Result:
        return Result("idle load", status, finding, details, remedies, figures)

    loads = {name: value for name, value in readings.items() if value is not None}
    details = [_by_phase(loads, "%")] if loads else []
    busy = {name: load for name, load in loads.items() if load >= _BUSY}
    if BEFORE in busy:
        remedy = "End the other programs on the card, and run the doctor again."
        if info.vendor == "AMD":
            remedy = (
                "Another program is using the card. If that one should be idle, restart it with "
                "`surefoot run -- COMMAND`."
            )
        return result(Status.WARN, "the card is busy before surefoot opens it", [remedy])
    # Either shows that the load is not another program's.
    if busy and (BEFORE in loads or (AFTER in loads and AFTER not in busy)):
        first = next(iter(busy))
        status = Status.FAIL if max(busy.values()) >= _STUCK else Status.WARN
        when = first if first == AFTER else f"with {first}"
        finding = f"the card stays at {busy[first]:.0f}% load {when}, with nothing to do"
        return result(status, finding, _remedies(info, first))
    if len(loads) < len(readings):
        return result(Status.NOT_APPLICABLE, _unreadable(trace, "load"), [])
    if TWO not in loads:
        details.append(f"{info.backend} has only one queue")
    elif _is_rocm(info) and rocm.VARIABLE in os.environ:
        details.append(f"with your {rocm.VARIABLE}={os.environ[rocm.VARIABLE]} throughout")
    return result(Status.PASS, f"the card rests while it is open ({trace.card.source})", [])


def _assess_power(
    info: DeviceInfo, readings: dict[str, float | None], levels: dict[str, Level], trace: Trace
) -> Result:
    watts = {name: value for name, value in readings.items() if value is not None}
    details = [_by_phase(watts, " W")] if watts else []
    if len(watts) < len(readings):
        return Result("idle power", Status.NOT_APPLICABLE, _unreadable(trace, "watts"), details)
    memory = {name: each.memory / 2**20 for name, each in levels.items() if each.memory is not None}
    details += [_by_phase(memory, " MiB")] if memory else []
    status, remedies = Status.WARN, []
    if (levels[BEFORE].load or 0) >= _BUSY:
        status, finding = Status.NOT_APPLICABLE, "the card was busy before surefoot opened it"
    elif _includes_the_cpu(info, trace.card):
        status, finding = Status.NOT_APPLICABLE, "an APU's power includes its CPU's"
        remedies = ["Go by the idle load, which is the GPU's alone."]
    elif _risen(watts[ONE], watts.get(TWO)):
        finding = f"a second queue costs {watts[TWO] - watts[ONE]:.0f} W while idle"
        remedies = _remedies(info, TWO)
    elif watts[BEFORE] == SUSPENDED != watts[AFTER]:
        status = Status.NOT_APPLICABLE
        finding = "the card was suspended before, and is not yet again, so nothing is compared"
        remedies = ["Go by the idle load. By default amdgpu suspends a card after five seconds."]
    elif _risen(watts[BEFORE], watts[AFTER]):
        finding = f"it draws {watts[AFTER] - watts[BEFORE]:.0f} W more after release than before"
        remedies = _remedies(info, AFTER)
    else:
        status, finding = Status.PASS, "release brings the power back"
        if _risen(watts[BEFORE], watts[ONE]):
            finding += f"; an open context costs {watts[ONE] - watts[BEFORE]:.0f} W until then"
    return Result("idle power", status, finding, details, remedies, {"watts": watts})


def _includes_the_cpu(info: DeviceInfo, card: Card) -> bool:
    return card.apu or (info.vendor == "AMD" and info.kind == "integrated")


def _by_phase(values: dict[str, float], unit: str) -> str:
    return ", ".join(f"{name} {value:,.0f}{unit}" for name, value in values.items())


def _unreadable(trace: Trace, quantity: str) -> str:
    why = trace.problems.get(quantity, f"{trace.card.source} gave no reading in time")
    return f"it cannot be read ({why})"


def _remedies(info: DeviceInfo, phase: str) -> list[str]:
    if phase == AFTER:
        return [
            "No process of the doctor's held the card by then. Some cards take longer to slow "
            "down; otherwise look for another program on it, or update the driver."
        ]
    if phase == TWO:
        return _ROCM_REMEDIES if _is_rocm(info) else ["Set SUREFOOT_QUEUES=1.", _RELEASE]
    return [_RELEASE, *(_ROCM_REMEDIES[1:] if _is_rocm(info) else [])]
