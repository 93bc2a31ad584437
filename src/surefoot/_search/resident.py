"""Segments that stay on one device, in this process or in the device's worker."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from surefoot._devices.device import Device, IsolatedDevice
from surefoot._devices.device_set import DeviceSet, Shares
from surefoot._devices.worker.supervisor import Proxy, arguments_of
from surefoot._errors import OutOfMemoryError
from surefoot._protocols.backend import Backend, Filler
from surefoot._protocols.hosting import Feed
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Limits
from surefoot._search.bits import bit_segment
from surefoot._search.budget import MemoryBudget, fits_on_host, shape_of
from surefoot._search.reductions import Answer, Reduction
from surefoot._search.searcher import Searcher
from surefoot._search.segment import Segment
from surefoot._search.source import Source
from surefoot._search.stats import Stats
from surefoot._util.arrays import Array, HostArray, is_mapped, on_host, take
from surefoot._util.copying import copy_into

_T = TypeVar("_T")

# A smaller mask is sent again more quickly than it is hosted.
_WORTH_HOSTING = 1 << 16
# Fewer bytes reach a device too soon for any compiling to overlap, and are quickest sent whole.
_LARGE_BYTES = 16 << 20


def segment_on(
    device: Device, source: Source, copy: bool, budget: MemoryBudget | None = None
) -> Searcher:
    if not isinstance(device, IsolatedDevice):
        return device.host(_kind(source), source, copy, budget)
    if device.front is None:
        return RemoteSegment(device, source, copy, budget)
    if copy and on_host(source.rows) and not fits_on_host(source.rows.nbytes):
        raise OutOfMemoryError("a copy of the rows does not fit in the host's memory")
    return _kind(source)(device.front, source, copy, budget)


class RemoteSegment:
    """A `Searcher`: a `Segment` in a worker."""

    def __init__(
        self, device: IsolatedDevice, source: Source, copy: bool, budget: MemoryBudget | None
    ) -> None:
        self._worker = device.worker
        rows = source.rows
        self._in_place = rows if is_mapped(rows) and not copy else None
        # Rows that are sent whole are copied, and both processes then read that one copy.
        whole = copy or is_mapped(rows) or source.measure.on_bits
        if not whole and is_large(rows) and device.takes_pieces:
            self._in_place, source = rows, replace(source, rows=fed(device, rows))
        self._segment = device.worker.host(_kind(source), source, False, budget, files=not copy)
        self._last_mask: tuple[HostArray, Proxy] | None = None

    def search(
        self, queries: Array, reduction: Reduction[Answer], allowed: HostArray | None
    ) -> tuple[Answer, Stats]:
        found: tuple[Answer, Stats] = self._segment.search(queries, reduction, self._mask(allowed))
        return found

    def read(self, positions: HostArray | range) -> Array:
        """Needs no worker, so that the rows can be moved off a device that is lost."""
        rows = arguments_of(self._segment)[0].rows if self._in_place is None else self._in_place
        return take(rows, positions)

    def _mask(self, allowed: HostArray | None) -> HostArray | Proxy | None:
        """A mask never changes, and the same one comes with every search after a removal."""
        if allowed is None or len(allowed) < _WORTH_HOSTING:
            return allowed
        last = self._last_mask
        if last is None or last[0] is not allowed:
            last = self._last_mask = (allowed, self._worker.host(_as_given, allowed))
        return last[1]


def _kind(source: Source) -> Callable[..., Searcher]:
    return bit_segment if source.measure.on_bits else Segment


def is_large(rows: Array) -> bool:
    return on_host(rows) and rows.nbytes >= _LARGE_BYTES


def fed(device: IsolatedDevice, rows: HostArray) -> Array:
    """A handle to the rows on the device. They are read again whenever a new worker needs them."""

    def make(start: int, piece: HostArray) -> None:
        copy_into(piece, rows[start : start + len(piece)])

    feed = Feed(rows.shape, rows.dtype, make, _fill)
    return device.host(_reserve, rows.shape, rows.dtype.name, feed=feed)


def _reserve(backend: Filler, shape: tuple[int, int], dtype: str) -> Array:
    return backend.reserve(shape, dtype)


def _fill(backend: Filler, own: Array, start: int, rows: HostArray) -> None:
    backend.fill(own, start, rows)


def _as_given(backend: Backend, value: _T) -> _T:
    return value


class DeviceFactory:
    """A `SegmentFactory` for the one device of a set that is in use. Its rows stay there."""

    streams = False

    def __init__(self, devices: DeviceSet, device: Device) -> None:
        self.devices, self.device = devices, device
        self._limits = functools.cache(device.limits)

    def build(self, source: Source, copy: bool) -> Searcher:
        if is_large(source.rows):
            self.device.warm(*shape_of(source.rows, source.measure))
        return segment_on(self.device, source, copy)

    def limits(self, measure: Measure, dims: int) -> Limits:
        return self._limits(measure, dims)

    def is_bulky(self, rows: Array) -> bool:
        return False

    def describe(self, stats: Stats) -> tuple[str, str, Shares]:
        return self.device.name, "; ".join([self.devices.reason, *stats.notes()]), ()

    def location(self) -> str:
        return self.device.name

    def release(self) -> None:
        self.device.release()
