"""Keeps k-means' rows on the devices that were asked for: the split among them, and failover."""

import functools
import operator
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from surefoot._cluster.assignment import SearchedDataset
from surefoot._cluster.dataset import Dataset, HostUpdates, read_rows
from surefoot._cluster.resident import check_sample, resident_on
from surefoot._cluster.searches import SearchLog
from surefoot._cluster.sums import ExactSums
from surefoot._devices import partition
from surefoot._devices.device import Device
from surefoot._devices.device_set import Attempt, DeviceSet, shares_of
from surefoot._devices.executor import Executor, Task
from surefoot._devices.selection import Named, Wanted, select
from surefoot._errors import DeviceFaultError, OutOfMemoryError
from surefoot._protocols.assignment import Assigner, Digits
from surefoot._protocols.backend import CompileError
from surefoot._protocols.metrics import Metric
from surefoot._protocols.search import Nearest
from surefoot._search.searcher import Workload
from surefoot._search.sharded import ShardedFactory
from surefoot._search.source import Source
from surefoot._search.stats import Stats
from surefoot._util.arrays import Array, HostArray, to_host
from surefoot._util.failures import device_errors, warn

_T = TypeVar("_T")
_Step = Callable[[Assigner], _T]


def dataset_on(
    wanted: Wanted, rows: Array, weights: HostArray | None, metric: Metric, pairs: int
) -> Dataset:
    """For checked rows. `pairs` is about how many rows times centres to expect in all."""
    work = float(pairs) * rows.shape[1]
    devices = select(wanted, rows, work=work)
    devices.begin(work)
    if devices.shared:
        rows, queries = to_host(rows), max(1, pairs // len(rows))
        timer = ShardedFactory(devices, Workload(None, queries, once=True))
        speeds = timer.speeds(Source(rows, range(len(rows)), metric.measure), queries)
        costs = {device: speed.cost(queries, 1, 0) for device, speed in speeds.items()}

        def split(span: range) -> dict[Device, range]:
            return partition.assign(span, devices.available(), costs)

        if list(split(range(len(rows)))) != [devices.available()[0]]:
            return _Sharded(rows, weights, metric, devices, split)
    return _OnOneDevice(rows, weights, metric, devices)


class _OnOneDevice:
    """A `Dataset` whose centres and sums stay with the rows, if the backend has an `Assigner`.

    After a failure, the steps since the host last had the centres are taken again.
    """

    def __init__(
        self, rows: Array, weights: HostArray | None, metric: Metric, devices: DeviceSet
    ) -> None:
        self.shape, self.weights, self.metric = (len(rows), rows.shape[1]), weights, metric
        self.log = SearchLog()
        self._rows, self._devices = rows, devices
        self._placed: tuple[Device, Assigner] | None = None
        self._searching: set[Device] = set()
        """Those whose own `Assigner` has failed."""
        self._steps: list[_Step[object]] = []
        self._centres: HostArray | None = None
        self._k = 0

    @property
    def precision(self) -> str:
        return self.log.stats.precision

    def take(self, positions: HostArray) -> HostArray:
        return read_rows(self._rows, positions)

    def assign(self, centres: HostArray) -> None:
        self._steps, self._k = [], len(centres)
        self._change(lambda assigner: assigner.assign(centres))
        self._centres = centres
        self._count_pass()

    def has(self, centres: HostArray) -> bool:
        return centres is self._centres

    def centres(self) -> HostArray:
        if self._centres is None:
            self._centres = centres = self._run(lambda assigner: assigner.centres())
            self._steps = [lambda assigner: assigner.assign(centres)]
        return self._centres

    def nearest(self) -> Nearest:
        def checked(assigner: Assigner) -> Nearest:
            found, centres = assigner.nearest(), self._centres
            if centres is not None and not isinstance(assigner, SearchedDataset):
                check_sample(self._rows, centres, found, self.metric.measure)
            return found

        return self._run(checked)

    def empty(self) -> HostArray:
        return self._run(lambda assigner: assigner.empty())

    def relabel(self, rows: HostArray, clusters: HostArray) -> None:
        self._change(lambda assigner: assigner.relabel(rows, clusters))

    def digits(self) -> Digits:
        return self._run(lambda assigner: assigner.digits())

    def update(self) -> bool:
        moved, self._centres = self._change(lambda assigner: assigner.update()), None
        self._count_pass()
        return moved

    def _change(self, step: _Step[_T]) -> _T:
        result = self._run(step)
        self._steps.append(step)
        return result

    def _count_pass(self) -> None:
        assert self._placed is not None
        (device, assigner), count = self._placed, self.shape[0]
        if not isinstance(assigner, SearchedDataset):  # which counts its own searches
            self.log.stats.add(Stats({assigner.precision: count}))
        self.log.work[device.name] += count * self._k
        self.log.reason = self._devices.why(shares_of(self.log.work))

    def _run(self, step: _Step[_T]) -> _T:
        while True:
            with Attempt(self._devices) as device:
                try:
                    with device_errors(device.name):
                        return self._run_on(device, step)
                except (OutOfMemoryError, CompileError, DeviceFaultError) as error:
                    if device in self._searching:
                        raise
                    self._searching.add(device)
                    self._note(device, error)

    def _run_on(self, device: Device, step: _Step[_T]) -> _T:
        """An assigner that has raised is never used again."""
        placed, self._placed = self._placed, None
        if placed is None or placed[0] is not device:
            del placed  # the next one may need its memory
            placed = device, self._place(device)
            for earlier in self._steps:
                earlier(placed[1])
        result, self._placed = step(placed[1]), placed
        if isinstance(placed[1], SearchedDataset):
            self.log.stats.add(placed[1].log.stats)
            placed[1].log.stats = Stats()
        return result

    def _place(self, device: Device) -> Assigner:
        rows, weights, metric = self._rows, self.weights, self.metric
        if device not in self._searching:
            if resident := resident_on(device, rows, weights, metric.measure):
                return resident
            self._searching.add(device)
        return SearchedDataset(to_host(rows), weights, metric, device)

    def _note(self, device: Device, error: Exception) -> None:
        if not isinstance(error, OutOfMemoryError):  # rows that do not fit are streamed, as ever
            words = f"k-means on {device.name} goes through its ordinary search, as {error}"
            fault = isinstance(error, DeviceFaultError)
            self.log.stats.add(Stats(faults=fault, fallbacks=() if fault else (words,)))
            warn(f"{words}; it stays exact, but is slower")


class _Sharded(HostUpdates):
    """Each device keeps some of the rows, and the host adds up their sums."""

    def __init__(
        self,
        rows: HostArray,
        weights: HostArray | None,
        metric: Metric,
        devices: DeviceSet,
        split: Callable[[range], dict[Device, range]],
    ) -> None:
        super().__init__((len(rows), rows.shape[1]), weights, metric)
        self._rows, self._devices, self._split = rows, devices, split
        self._pieces = list(split(range(len(rows))).items())
        self._shards: dict[tuple[Device, range], _OnOneDevice] = {}

    def take(self, positions: HostArray) -> HostArray:
        return read_rows(self._rows, positions)

    def _find_nearest(self) -> Nearest:
        parts = self._on_each(lambda shard: shard.nearest())
        return Nearest(*map(np.concatenate, zip(*parts, strict=True)))

    def _find_sums(self) -> ExactSums:
        parts = self._on_each(lambda shard: ExactSums.of(shard.digits()))
        total: ExactSums = functools.reduce(operator.add, parts)
        return total

    def _on_each(self, step: _Step[_T]) -> list[_T]:
        def prepare(task: Task) -> Callable[[], _T]:
            return functools.partial(self._on, self._shard(task.device, task.span), step)

        done = Executor(self._devices, prepare, self._split, {}).run(self._pieces)
        self._pieces = [(task.device, task.span) for task, _ in done]
        self._shards = {piece: self._shards[piece] for piece in self._pieces}
        for shard in self._shards.values():
            self.log.add(shard.log)
            shard.log = SearchLog()
        self.log.reason = self._devices.why(shares_of(self.log.work))
        return [result for _, result in done]

    def _on(self, shard: _OnOneDevice, step: _Step[_T]) -> _T:
        if not shard.has(self._centres):
            shard.assign(self._centres)
        return step(shard)

    def _shard(self, device: Device, span: range) -> _OnOneDevice:
        if (device, span) not in self._shards:
            part = slice(span.start, span.stop)
            weights = None if self.weights is None else self.weights[part]
            shard = _OnOneDevice(self._rows[part], weights, self.metric, Named(device, ""))
            self._shards[device, span] = shard
        return self._shards[device, span]
