"""One step that several devices take together, each in a thread of its own."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from surefoot._devices.device import Device
from surefoot._devices.device_set import DeviceSet
from surefoot._devices.executor import Executor, Task
from surefoot._errors import DeviceFaultError, NoFloat64Error
from surefoot._graph.check import Check
from surefoot._graph.replica import CompiledStages, Replica
from surefoot._graph.stages import Partition, Stage
from surefoot._loop.shares import BatchShares
from surefoot._protocols.ir import Graph
from surefoot._util.arrays import HostArray
from surefoot._util.failures import warn

_T = TypeVar("_T")

# An optimiser's first step starts from zeros, which can hide a wrong kernel.
_CHECKED_STEPS = 3
_CANCEL_SECONDS = 0.2


class StepsLostError(Exception):
    """A device has failed and is now left out. The steps since `begin` must be taken again."""


class _Exchange:
    """Combines the devices' parts of each array, always in the same order."""

    def __init__(self, partition: Partition, devices: int) -> None:
        self._partition, self._devices = partition, devices
        self._parts: defaultdict[int, dict[int, HostArray]] = defaultdict(dict)
        self._changed = threading.Condition()
        self._abandoned = False
        self.whole: dict[int, HostArray] = {}

    def send(self, share: range, parts: Mapping[int, HostArray]) -> None:
        for node_id, part in parts.items():
            with self._changed:
                self._parts[node_id][share.start] = part
                if len(self._parts[node_id]) < self._devices:
                    continue
                ordered = sorted(self._parts.pop(node_id).items())
            whole = self._partition.combine(node_id, [each for _, each in ordered])
            with self._changed:
                self.whole[node_id] = whole
                self._changed.notify_all()

    def wait_for(self, node_ids: set[int], task: Task) -> bool:
        """False if a device has failed, or the caller was interrupted."""
        with self._changed:
            while not (self._abandoned or task.cancelled):
                if node_ids <= self.whole.keys():
                    return True
                self._changed.wait(_CANCEL_SECONDS)
            return False

    def abandon(self) -> None:
        with self._changed:
            self._abandoned = True
            self._changed.notify_all()


class _Share:
    """Some rows of the batch on one device."""

    def __init__(self, partition: Partition, device: Device, rows: range) -> None:
        self._partition, self.device, self.rows = partition, device, rows
        self._step = partition.for_share(rows)
        self._compiled: CompiledStages | None = None
        self.replica: Replica | None = None
        self.unchecked = 0 if device.info.kind == "cpu" else _CHECKED_STEPS
        self._loaded: Sequence[HostArray] = ()

    def load(self, state: Sequence[HostArray]) -> None:
        """A replica that is there already keeps the arrays that no step changes."""
        which: Sequence[int] = self._partition.graph.changing
        if self.replica is None:
            self._compiled = self._compiled or self.device.host(CompiledStages, self._step)
            self.replica, which = self.device.host(Replica, self._compiled), range(len(state))
        self.replica.load({self._step.state[i]: state[i] for i in which})
        self._loaded = state

    def read(self) -> list[HostArray]:
        assert self.replica is not None
        return self.replica.read([self._step.state[i] for i in self._partition.graph.changing])

    def take_step(
        self, inputs: Sequence[HostArray], exchange: _Exchange, task: Task
    ) -> float | None:
        """Returns the seconds spent on the device, unless the step was checked or abandoned."""
        step, replica, seconds = self._step, self.replica, 0.0
        given = dict(zip(step.inputs, self._partition.share_of(inputs, self.rows), strict=True))
        known = dict(zip(step.state, self._loaded, strict=True))
        awaited = dict(step.receives)
        running: Stage | None = None

        def advance(number: int | None, arrays: dict[int, HostArray]) -> None:
            nonlocal running, seconds
            assert replica is not None
            done, running = running, None if number is None else step.stages[number]
            wanted = [] if not done else done.writes if self.unchecked else [*done.sends.values()]
            started = time.perf_counter()
            known.update(zip(wanted, replica.advance(wanted, arrays, number), strict=True))
            seconds += time.perf_counter() - started
            known.update(arrays)
            if done:
                if self.unchecked:
                    self._check(done, known)
                exchange.send(self.rows, {n: known[key] for n, key in done.sends.items()})

        for number, stage in enumerate(step.stages):
            needed = {node_id for node_id, key in awaited.items() if key in stage.reads}
            if running and not needed.isdisjoint(running.sends):
                advance(None, {})
            if not exchange.wait_for(needed, task):
                return None
            given |= {awaited.pop(n): exchange.whole[n] for n in [*awaited] if n in exchange.whole}
            advance(number, given)
            given = {}
        advance(None, {})
        checked, self.unchecked = self.unchecked, max(0, self.unchecked - 1)
        return None if checked else seconds

    def _check(self, stage: Stage, known: Mapping[int, HostArray]) -> None:
        """Each stage is checked alone, as an exchange would spread one device's error to all."""
        inputs, found = ([known[key] for key in keys] for keys in (stage.reads, stage.writes))
        if wrong := Check(stage.graph, (), inputs).mismatch(found):
            raise DeviceFaultError(
                f"{self.device.name} ({self.device.info.model}) computes the step wrongly: it "
                f"gives {wrong.found} at {list(wrong.element)} in an array of shape "
                f"{found[wrong.array].shape}, where the CPU gives {wrong.expected}"
            )


class SharedStep:
    """Call `begin`, then `step` any number of times, then `state`.

    Every device holds the state and updates it. Devices that round differently would drift apart,
    so each `begin` gives them all the same copy again.

    about_float64: the message for a device of that name which lacks the type.
    """

    def __init__(
        self,
        graph: Graph,
        batch_inputs: int,
        rows: int,
        devices: DeviceSet,
        speeds: BatchShares[Device],
        about_float64: Callable[[str], str],
    ) -> None:
        self._graph, self._rows, self._devices, self._speeds = graph, rows, devices, speeds
        self._batch_inputs, self._about_float64 = batch_inputs, about_float64
        self._partitions: dict[int, Partition] = {}
        self._shares: dict[Device, _Share] = {}
        self._state: Sequence[HostArray] = ()
        self._fresh = False
        """Whether the devices have yet to be sent `_state`."""
        self.split: dict[Device, range] = {}

    @property
    def is_checked(self) -> bool:
        """Whether the next step is compared with the CPU's. It must directly follow `begin`."""
        return any(share.unchecked for share in self._shares.values())

    def begin(self, state: Sequence[HostArray]) -> None:
        devices, rows = self._devices, self._rows
        devices.begin(math.inf)
        self._speeds.reconsider(rows, devices.available())
        split = self.split = self._speeds.split(range(rows), devices.available())
        self._partition = partition = self._partitioned(rows if len(split) > 1 else 1)
        kept = {d: share for d, share in self._shares.items() if share.rows == split.get(d)}
        self._shares = {d: kept.get(d) or _Share(partition, d, split[d]) for d in split}
        self._state, self._fresh = state, True

    def step(self, inputs: Sequence[HostArray]) -> list[HostArray]:
        exchange = _Exchange(self._partition, len(self.split))
        fresh, self._fresh = self._fresh, False

        def take(task: Task) -> float | None:
            share = self._shares[task.device]
            try:
                if fresh:
                    share.load(self._state)
                return share.take_step(inputs, exchange, task)
            except BaseException as error:
                exchange.abandon()
                if isinstance(error, NoFloat64Error):
                    raise NoFloat64Error(self._about_float64(task.device.name)) from None
                raise

        for device, seconds in self._on_each(self.split, take).items():
            if seconds is not None:
                self._speeds.observe(device, len(self.split[device]), seconds)
        return [exchange.whole[node_id] for node_id in self._graph.outputs]

    def state(self) -> list[HostArray]:
        first = dict(list(self.split.items())[:1])
        (changed,) = self._on_each(first, lambda task: self._shares[task.device].read()).values()
        state = list(self._state)
        for i, array in zip(self._graph.changing, changed, strict=True):
            state[i] = array
        return state

    def end(self) -> None:
        """Drop the devices' copies of the state, which keep their workers from ending."""
        for share in self._shares.values():
            share.replica = None

    def _partitioned(self, rows: int) -> Partition:
        if rows not in self._partitions:
            self._partitions[rows] = Partition(self._graph, self._batch_inputs, rows)
            if whole := self._partitions[rows].unsplit_operations():
                warn(
                    f"the step's {' and '.join(sorted(whole))} cannot be split by rows, so every "
                    "device computes that part for the whole batch"
                )
        return self._partitions[rows]

    def _on_each(
        self, split: Mapping[Device, range], work: Callable[[Task], _T]
    ) -> dict[Device, _T]:
        # No device can take over in the middle of a step.
        executor = Executor(self._devices, lambda task: partial(work, task), lambda _: {}, {})
        done = executor.run(split.items())
        if len(done) < len(split):
            self.end()
            raise StepsLostError
        return {task.device: result for task, result in done}
