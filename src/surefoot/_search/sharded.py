"""Segments whose rows are split among several devices, in proportion to their speed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from surefoot._devices.device import Device
from surefoot._devices.device_set import DeviceSet, Shares
from surefoot._devices.executor import Executor, Task
from surefoot._devices.partition import assign
from surefoot._devices.timer import DeviceTimer
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Limits
from surefoot._search.block_cache import BlockCache
from surefoot._search.budget import UNLIMITED, shape_of
from surefoot._search.reductions import Answer, Reduction
from surefoot._search.searcher import MaskSlice, Searcher, Workload
from surefoot._search.source import Source
from surefoot._search.speed import SearchSpeed, time_search
from surefoot._search.stats import Stats
from surefoot._search.streamed import StreamedSegment, is_bulky, kept_source
from surefoot._util.arrays import Array, HostArray, take, to_host
from surefoot._util.failures import device_errors

TIMER: DeviceTimer[SearchSpeed] = DeviceTimer()
# One core does so many multiply-adds in less time than it takes to time a device.
WORTH_TIMING = 2e9
# An index is built to last, so it waits this long for a device's timing.
_PATIENCE_SECONDS = 10.0


class ShardedFactory:
    """A `SegmentFactory` for a set of devices that share the work."""

    def __init__(self, devices: DeviceSet, workload: Workload) -> None:
        self.devices, self.workload = devices, workload
        self._caches: dict[Device, BlockCache] = {}
        self._pairs_per_second = 0.0

    def cache(self, device: Device) -> BlockCache:
        return self._caches.get(device) or self._caches.setdefault(
            device, BlockCache(device, self.workload.memory_limit)
        )

    def speeds(self, source: Source, queries: int) -> dict[Device, SearchSpeed]:
        """Empty if there is no choice to make, or if the job is shorter than the timings."""
        (rows, dims), topic = source.rows.shape, shape_of(source.rows, source.measure)
        devices = self.devices.available()
        known = {device: speed for device in devices if (speed := TIMER.known(device, topic))}
        if len(devices) == 1 or float(rows) * dims * queries < WORTH_TIMING:
            return known if len(known) > 1 else {}
        for device, speed in known.items():
            if rows > 8 * speed.good_for:
                TIMER.forget(device, topic)

        def patience(speed: SearchSpeed) -> float:
            return 0.1 * speed.pair * rows * queries if self.workload.once else _PATIENCE_SECONDS

        speeds = TIMER.take(
            self.devices, topic, lambda device: time_search(self.cache(device), source), patience
        )
        self._pairs_per_second = sum(1 / speed.pair for speed in speeds.values())
        return speeds

    def build(self, source: Source, copy: bool) -> Searcher:
        caches = [self.cache(device) for device in self.devices.available()]
        source = kept_source(source, copy, self.workload.once, caches, on_host_only=True)
        segment = ShardedSegment(self, source)
        if not self.workload.once:
            segment.load()
        return segment

    def limits(self, measure: Measure, dims: int) -> Limits:
        """Rows that stream are read again for each chunk of queries, so those are made large."""
        rereads = self.workload.once or any(c.streaming for c in list(self._caches.values()))
        work = UNLIMITED if rereads else self._pairs_per_second * dims or 1e12
        return Limits((), UNLIMITED, work)

    def is_bulky(self, rows: Array) -> bool:
        return is_bulky(rows, map(self.cache, self.devices.available()))

    def describe(self, stats: Stats) -> tuple[str, str, Shares]:
        return self.devices.describe(stats.pairs, *stats.notes())

    def location(self) -> str:
        return ", ".join(device.name for device in self.devices.available())

    def release(self) -> None:
        for device in list(self._caches):
            device.release()


class _Shard(NamedTuple):
    segment: StreamedSegment
    mask: MaskSlice


_Shards = dict[tuple[Device, range], _Shard]


class ShardedSegment:
    """A `Searcher`. The split changes only when a device fails, comes back, or is first timed."""

    def __init__(self, factory: ShardedFactory, source: Source) -> None:
        self._factory, self._devices, self._source = factory, factory.devices, source
        self._shards: _Shards = {}
        self._split_among: tuple[set[Device], set[Device]] = set(), set()
        """The devices that were available at the last split, and those that were timed."""

    def load(self) -> None:
        """Put the rows on their devices now, as far as they can stay there."""

        def prepare(shard: _Shard, task: Task) -> Callable[[], None]:
            # A backup has nothing to do, and by ending it spares the caller the wait.
            return (lambda: None) if task.backup else shard.segment.load

        executor, pieces, finish = self._plan(self._factory.workload.queries, 0, prepare)
        finish(executor.run(pieces))

    def search(
        self, queries: Array, reduction: Reduction[Answer], allowed: HostArray | None
    ) -> tuple[Answer, Stats]:
        def prepare(shard: _Shard, task: Task) -> Callable[[], tuple[Answer, Stats]]:
            arguments = queries, reduction, shard.mask.of(allowed)[0], lambda: task.cancelled
            return partial(shard.segment.search, *arguments)

        executor, pieces, finish = self._plan(len(queries), reduction.k, prepare)
        if len(pieces) > 1:
            queries = to_host(queries)  # other threads do not follow this one's stream
        finish(done := executor.run(pieces))
        answers: list[Answer] = [answer for _, (answer, _) in done]
        if len(answers) > 1 and self._factory.workload.memory_limit is not None:
            answers = [type(answer)(*map(to_host, answer)) for answer in answers]
        with device_errors(done[0][0].device.name):
            return reduction.merge(answers, len(queries)), Stats.total(s for _, (_, s) in done)

    def read(self, positions: HostArray | range) -> Array:
        return take(self._source.rows, positions)

    def _plan(
        self, queries: int, k: int, prepare: Callable[[_Shard, Task], Callable[[], Any]]
    ) -> tuple[Executor[Any], list[tuple[Device, range]], Callable[[list[tuple[Task, Any]]], None]]:
        """An executor, the pieces to run on it, and what to do with its result."""
        expected = max(self._factory.workload.queries, queries)
        speeds = self._factory.speeds(self._source, expected)
        shards = dict(self._split(speeds, expected, k))
        pieces = list(shards)

        def shard_for(task: Task) -> _Shard:
            if task.backup:
                return self._shard(task.device, task.span, keep=False)
            if (task.device, task.span) not in shards:
                shards[task.device, task.span] = self._shard(task.device, task.span)
            return shards[task.device, task.span]

        def finish(done: list[tuple[Task, Any]]) -> None:
            """After a failure, rows stay with the devices that took them over."""
            if lost := {device for device, _ in pieces} - set(self._devices.available()):
                taken = ((task.device, task.span) for task, _ in done)
                self._shards = {piece: shards.get(piece) or self._shard(*piece) for piece in taken}
                self._split_among = self._split_among[0] - lost, self._split_among[1] - lost

        costs = {device: speed.cost(queries, k, 0) for device, speed in speeds.items()}
        executor = Executor(
            self._devices,
            lambda task: prepare(shard_for(task), task),
            lambda span: assign(span, self._devices.available(), costs),
            costs,
        )
        return executor, pieces, finish

    def _split(self, speeds: dict[Device, SearchSpeed], queries: int, k: int) -> _Shards:
        devices, shards = self._devices.available(), self._shards
        unchanged = set(devices) <= self._split_among[0] and speeds.keys() <= self._split_among[1]
        if unchanged and shards and all(device in devices for device, _ in shards):
            return shards
        costs, segments = {}, [shard.segment for shard in shards.values()]
        for device, speed in speeds.items():
            room = self._factory.cache(device).room(self._source, segments)
            costs[device] = speed.cost(queries, k, 0 if self._factory.workload.once else room)
        pieces = assign(range(len(self._source.rows)), devices, costs).items()
        self._shards = {piece: shards.get(piece) or self._shard(*piece) for piece in pieces}
        self._split_among = set(devices), set(speeds)
        return self._shards

    def _shard(self, device: Device, span: range, keep: bool = True) -> _Shard:
        segment = StreamedSegment(self._factory.cache(device), self._source.part(span), keep)
        return _Shard(segment, MaskSlice(span))
