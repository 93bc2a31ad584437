"""Keeps an index's rows on the devices that were asked for: streaming, failover and moves."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from surefoot._devices.device import Device
from surefoot._devices.device_set import Attempt, DeviceSet
from surefoot._devices.selection import Wanted, search_work, select
from surefoot._errors import OutOfMemoryError
from surefoot._index.entry import Entry
from surefoot._index.segments import SegmentList, Snapshot, contents
from surefoot._protocols.metrics import Metric
from surefoot._search.budget import outgrows
from surefoot._search.resident import DeviceFactory
from surefoot._search.searcher import SegmentFactory, Workload
from surefoot._search.sharded import ShardedFactory
from surefoot._search.source import Source
from surefoot._search.streamed import StreamedFactory, StreamedSegment
from surefoot._util.arrays import Array, to_host
from surefoot._util.failures import OutOfMemoryRetry

_T = TypeVar("_T")


def segments_on(
    wanted: Wanted | Device, data: Array, metric: Metric, workload: Workload
) -> SegmentList:
    """An empty list, on the devices that suit `data`."""
    count, dims = data.shape
    work = search_work(count, dims, workload.queries, metric.measure)
    devices = select(wanted, data, work=work, bits=metric.measure.on_bits)
    devices.begin(work)
    if devices.shared:  # each sharded segment fails over by itself
        return SegmentList(ShardedFactory(devices, workload), metric, dims, workload, devices)
    return _OnOneDevice(devices, metric, dims, workload)


class _OnOneDevice(SegmentList):
    """Rows are resident if they fit, and streamed if not. They move when the device changes."""

    def __init__(self, devices: DeviceSet, metric: Metric, dims: int, workload: Workload) -> None:
        self._devices, self._device, self.workload = devices, devices.available()[0], workload
        super().__init__(self._factory(self._device, False), metric, dims, workload)

    @property
    def awaits_device(self) -> bool:
        return bool(self._devices.failures)

    def run(self, job: Callable[[Snapshot], _T], work: float, searching: bool) -> _T:
        self._devices.begin(work)
        while True:
            with Attempt(self._devices) as device:
                if device is not self._device:
                    self._move(device)
                retry = OutOfMemoryRetry(partial(self._stream, searching))
                while True:
                    with retry:
                        return job(self.snapshot)

    def _factory_for(self, rows: Array, copy: bool) -> SegmentFactory:
        factory, measure = self.snapshot.factory, self.metric.measure
        if isinstance(factory, StreamedFactory) or not outgrows(self._device, rows, measure, copy):
            return factory
        return self._factory(self._device, True)

    def _factory(self, device: Device, streamed: bool) -> DeviceFactory:
        if streamed or self.workload.memory_limit is not None:
            return StreamedFactory(self._devices, device, self.workload)
        return DeviceFactory(self._devices, device)

    def _move(self, device: Device) -> None:
        factories = [self._factory(device, False)]

        def stream() -> bool:
            factories.append(self._factory(device, True))
            return not factories[-2].streams

        retry = OutOfMemoryRetry(stream)
        with self.writing:
            # Another thread may have moved the rows, or found this device failed too.
            while device != self._device and device == self._devices.available()[0]:
                with retry:
                    entries = self._rebuilt_by(factories[-1])
                    self.snapshot = Snapshot(factories[-1], entries, self.snapshot.next_id)
                    self._device = device

    def _rebuilt_by(self, factory: DeviceFactory) -> tuple[Entry, ...]:
        entries: list[Entry] = []
        for entry in self.snapshot.entries:
            source = contents([entry], self.metric.measure)
            if not factory.streams and outgrows(factory.device, source.rows, source.measure, False):
                raise OutOfMemoryError(f"the rows do not fit on {factory.device.name}")
            entries += self.build(factory, source, False)
        return tuple(entries)

    def _stream(self, old_rows_too: bool) -> bool:
        """After running out of memory, let rows pass through the device. False if they do now."""
        with self.writing:
            before = self.snapshot
            factory = before.factory
            if not isinstance(factory, StreamedFactory):
                factory = StreamedFactory(self._devices, self._device, self.workload)
            entries = list(before.entries)
            for i, entry in enumerate(entries if old_rows_too else ()):
                if not isinstance(entry.segment, StreamedSegment):
                    rows = to_host(entry.segment.read(np.arange(len(entry.ids))))
                    # Not loaded yet, as the old segment still holds its memory.
                    source = Source(rows, entry.ids, self.metric.measure, groups=entry.groups)
                    segment = factory.build(source, False, load=False)
                    bulky = entry.bulky or factory.is_bulky(rows)
                    entries[i] = replace(entry, segment=segment, bulky=bulky)
            self.snapshot = Snapshot(factory, tuple(entries), before.next_id)
            return factory is not before.factory or tuple(entries) != before.entries
