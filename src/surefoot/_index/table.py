"""An index's rows as a list of parts, in the order that they were added.

Adding builds a new part, and removing only clears flags, so both cost in proportion to the change.
Parts of like size are merged, and half-empty ones rebuilt, which keeps their number logarithmic at
an amortised cost. A search reads a snapshot, and never waits for a change that is under way.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from surefoot._arrays import Array, HostArray, distinct, join_exactly, to_host
from surefoot._devices.device import Device
from surefoot._devices.roster import Roster
from surefoot._devices.selection import Placement
from surefoot._errors import BadValueError, DeviceLostError, OutOfMemoryError
from surefoot._index.ids import LARGEST_ID
from surefoot._index.part import Part
from surefoot._locks import Lock
from surefoot._metrics import Metric
from surefoot._protocol import Shortcut
from surefoot._scaling.fleet import Fleet, Needs, outgrows
from surefoot._scaling.site import Site
from surefoot._search.segment import Segment


@dataclass(frozen=True)
class Snapshot:
    placement: Placement
    site: Site
    parts: tuple[tuple[Part, HostArray | None], ...]
    """Each with the mask of its rows that are there, or None for all."""
    count: int
    next_id: int

    @functools.cached_property
    def shortcut(self) -> Shortcut | None:
        """A whole search in one native call, if the rows are few and all in one place."""
        if len(self.parts) != 1 or self.parts[0][1] is not None:
            return None
        segment = self.parts[0][0].segment
        return segment.shortcut if type(segment) is Segment else None

    def blocks(self, size: int) -> Iterator[tuple[Array, HostArray]]:
        """The rows and their ids, in order, at most `size` at a time."""
        for part, alive in self.parts:
            positions = None if alive is None else part.positions(alive)
            count = len(part.ids if positions is None else positions)
            for start in range(0, count, size):
                stop = min(count, start + size)
                block = np.arange(start, stop) if positions is None else positions[start:stop]
                yield part.rows(block), part.ids_at(block)


class Table:
    """A change that raises leaves it as it was."""

    def __init__(
        self,
        placement: Placement,
        metric: Metric,
        dims: int,
        needs: Needs,
        site: Site | None = None,
    ) -> None:
        self.placement = placement
        self.needs = needs
        self.site = site or self._site_at(placement)
        self.metric = metric
        self.dims = dims
        self.next_id = 0
        self._parts: list[Part] = []
        self._writing = Lock()  # held for the whole of a change
        self._publishing = Lock()  # held only while a change takes effect
        self._snapshot: Snapshot | None = None

    def __len__(self) -> int:
        with self._publishing:
            return sum(part.live for part in self._parts)

    def snapshot(self) -> Snapshot:
        if (latest := self._snapshot) is not None:
            return latest
        with self._publishing:
            if self._snapshot is None:
                parts = tuple((part, part.alive()) for part in self._parts)
                self._snapshot = Snapshot(self.placement, self.site, parts, len(self), self.next_id)
            return self._snapshot

    def add(self, rows: Array, ids: HostArray | None, copy: bool, label: str) -> HostArray | range:
        with self._writing:
            given = self._fresh_ids(len(rows)) if ids is None else self._unused(ids)
            if isinstance(self.site, Device) and outgrows(self.site, rows, self.metric, copy):
                self.site = self._fleet_at(self.placement)
            parts = self._parts + self._build(self.site, rows, given, copy, label)
            last = given[-1] if isinstance(given, range) else int(given.max())
            with self._publishing:
                self.next_id = max(self.next_id, last + 1)
                self._publish(parts)
            self._merge_tail()
            return given

    def remove(self, ids: HostArray) -> None:
        ids = distinct(ids)
        with self._writing:
            found = [(part, part.find_alive(ids)) for part in self._parts]
            if sum(len(positions) for _, positions in found) < len(ids):
                present = [part.ids_at(positions) for part, positions in found]
                missing = np.setdiff1d(ids, np.concatenate([ids[:0], *present]))
                raise BadValueError(f"id {missing[0]} is not in the index; nothing was removed")
            with self._publishing:
                for part, positions in found:
                    if len(positions):
                        part.drop(positions)
                self._publish([part for part in self._parts if part.live])
            for i, part in enumerate(self._parts):
                if 2 * part.live < len(part.ids) and not part.mapped:
                    self._rebuild(i, i + 1)

    def move(self, source: Placement, target: Placement) -> None:
        """Rebuild on another device, unless another thread has moved it already."""
        with self._writing:
            if self.placement is not source:
                return
            parts, site = self._parts, self.site
            if target.device.info != source.device.info:
                site = self._site_at(target)
                try:
                    parts = self._moved(parts, site)
                except OutOfMemoryError:
                    if isinstance(site, Fleet):
                        raise
                    site = self._fleet_at(target)
                if parts is self._parts:  # out here, the memory of the failed try is free
                    parts = self._moved(parts, site)
            with self._publishing:
                self.placement, self.site = target, site
                self._publish(parts)

    def stream(self, old_rows_too: bool) -> bool:
        """After running out of memory, let rows pass through the device. False if they do now."""
        with self._writing:
            site, changed = self.site, isinstance(self.site, Device)
            if changed:
                site = self._fleet_at(self.placement)
            parts: list[Part] = []
            for part in self._parts:
                if old_rows_too and isinstance(site, Fleet) and not part.scaled:
                    rows, ids = self._contents([part])
                    with site.deferring():  # until the old part has given up its memory
                        parts += self._build(site, to_host(rows), ids, False, "data")
                    changed = True
                else:
                    parts.append(part)
            with self._publishing:
                self.site = site
                self._publish(parts)
            return changed

    def _site_at(self, placement: Placement) -> Site:
        plain = placement.roster is None and self.needs.memory_limit is None
        return placement.device if plain else self._fleet_at(placement)

    def _fleet_at(self, placement: Placement) -> Fleet:
        return Fleet(placement.roster or Roster([placement.device]), self.needs)

    def _moved(self, parts: list[Part], site: Site) -> list[Part]:
        moved: list[Part] = []
        for part in parts:
            rows, ids = self._contents([part])
            if isinstance(site, Device) and outgrows(site, rows, self.metric, False):
                raise OutOfMemoryError(f"the rows do not fit on {site.info.name}")
            moved += self._build(site, rows, ids, False, "data")
        return moved

    def _publish(self, parts: list[Part]) -> None:
        with self._publishing:
            self._parts, self._snapshot = parts, None

    def _fresh_ids(self, count: int) -> range:
        if self.next_id + count > LARGEST_ID:
            raise BadValueError("the ids after the largest one so far are used up; pass ids")
        return range(self.next_id, self.next_id + count)

    def _unused(self, ids: HostArray) -> HostArray:
        if ids.min() < self.next_id:
            for part in self._parts:
                if len(taken := part.find_alive(ids)):
                    raise BadValueError(f"id {part.ids_at(taken)[0]} is already in the index")
        return ids

    def _most_rows(self, site: Site) -> int:
        dims = 3 if self.metric.on_sphere else self.dims
        return site.limits(self.metric.measure, dims).rows

    def _build(
        self, site: Site, rows: Array, ids: HostArray | range, copy: bool, label: str
    ) -> list[Part]:
        count = -(-len(rows) // self._most_rows(site))
        edges = [len(rows) * i // count for i in range(count + 1)]
        return [
            Part(site, self.metric, rows[a:b], ids[a:b], copy, label, a)
            for a, b in itertools.pairwise(edges)
        ]

    def _merge_tail(self) -> None:
        first, total = len(self._parts) - 1, self._parts[-1].live
        most = self._most_rows(self.site)
        while first > 0 and not (self._parts[first].mapped or self._parts[first - 1].mapped):
            before = self._parts[first - 1].live
            if before > 2 * total or before + total > most:
                break
            first, total = first - 1, total + before
        if first < len(self._parts) - 1:
            self._rebuild(first, len(self._parts))

    def _rebuild(self, first: int, last: int) -> None:
        # The change has been made. This only tidies up, so its failure is not the caller's.
        with contextlib.suppress(MemoryError, DeviceLostError):
            rows, ids = self._contents(self._parts[first:last])
            rebuilt = self._build(self.site, rows, ids, True, "data")
            self._publish(self._parts[:first] + rebuilt + self._parts[last:])

    def _contents(self, parts: Sequence[Part]) -> tuple[Array, HostArray | range]:
        with self._publishing:
            kept = [(part, part.positions(part.alive())) for part in parts]
        rows = join_exactly([part.rows(positions) for part, positions in kept])
        ids = np.concatenate([part.ids_at(positions) for part, positions in kept])
        consecutive = bool((np.diff(ids) == 1).all()) and ids[-1] < LARGEST_ID
        return rows, range(int(ids[0]), int(ids[-1]) + 1) if consecutive else ids
