"""One entry of an index's list: a segment, the ids of its rows, and which of them were removed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from surefoot._errors import BadValueError
from surefoot._protocols.metrics import Metric, sphere_points
from surefoot._search.searcher import Searcher, SegmentFactory
from surefoot._search.source import Source
from surefoot._util.arrays import Array, HostArray, is_mapped, pinned, take, to_host

_NEVER = np.iinfo(np.uint32).max


class _Removals:
    """The version at which each row was removed. Every version of an entry shares it.

    A removal so costs in proportion to its size, and changes no earlier version.
    """

    def __init__(self, rows: int) -> None:
        self.versions = np.full(rows, _NEVER, np.uint32)
        self._latest = np.empty(0, np.intp)

    def record(self, positions: HostArray, version: int) -> None:
        latest = self._latest
        self.versions[latest[self.versions[latest] == version]] = _NEVER  # one that failed
        self._latest = positions
        self.versions[positions] = version


@dataclass(frozen=True, eq=False)
class Entry:
    """Immutable: `without` makes the next version."""

    segment: Searcher
    ids: HostArray | range
    by_id: Callable[[], HostArray]
    """The positions in the order of their ids, sorted at first need."""
    live: int
    bulky: bool
    """Whether the rows are a file's, or as many, and so are never copied to compact them."""
    angles: HostArray | None
    """Haversine's rows, as they were given."""
    groups: HostArray | None
    removals: _Removals | None = None
    version: int = 0

    @classmethod
    def build(cls, factory: SegmentFactory, metric: Metric, source: Source, copy: bool) -> "Entry":
        """`source` holds the rows as the user gave them."""
        rows, ids = source.rows, source.ids
        bulky = (is_mapped(rows) and not copy) or factory.is_bulky(rows)
        angles = None
        if metric.on_sphere:
            angles = np.array(to_host(rows))
            rows, copy = sphere_points(angles), False
        segment = factory.build(replace(source, rows=pinned(rows)), copy)
        by_id = cache(partial(np.argsort, ids))
        return cls(segment, ids, by_id, len(ids), bulky, angles, source.groups)

    def without(self, positions: HostArray) -> "Entry":
        """Only the latest version may be asked, by one thread at a time."""
        removals = self.removals or _Removals(len(self.ids))
        removals.record(positions, self.version + 1)
        live = self.live - len(positions)
        return replace(self, live=live, removals=removals, version=self.version + 1)

    @cached_property
    def alive(self) -> HostArray | None:
        """A mask of the rows that are there, or None if all are."""
        return None if self.removals is None else self.removals.versions > self.version

    def positions(self) -> HostArray:
        return np.arange(len(self.ids)) if self.alive is None else np.flatnonzero(self.alive)

    def rows(self, positions: HostArray | range) -> Array:
        """As the user gave them, on the host or the device. Positions ascend."""
        if self.angles is not None:
            return take(self.angles, positions)
        return self.segment.read(positions)

    def ids_at(self, positions: HostArray) -> HostArray:
        if isinstance(self.ids, range):
            return positions + self.ids.start
        return np.asarray(self.ids[positions])

    def find_alive(self, ids: HostArray) -> HostArray:
        """The positions of those of these ids that are here."""
        if isinstance(self.ids, range):
            positions = ids[(ids >= self.ids.start) & (ids <= self.ids[-1])] - self.ids.start
        else:
            order = self.by_id()
            positions = order[np.searchsorted(self.ids, ids, sorter=order).clip(max=len(order) - 1)]
            positions = positions[self.ids[positions] == ids]
        if self.removals is not None:
            positions = positions[self.removals.versions[positions] > self.version]
        return np.asarray(positions)

    def allowed(self, allow: HostArray) -> HostArray:
        """A mask of the live rows that a filter lets through."""
        mask = np.zeros(len(self.ids), bool)
        if allow.dtype != bool:
            mask[self.find_alive(allow)] = True
        elif isinstance(self.ids, range) and self.ids.stop <= len(allow):
            alive = True if self.alive is None else self.alive
            np.logical_and(allow[self.ids.start : self.ids.stop], alive, out=mask)
        else:
            positions = self.positions()
            ids = self.ids_at(positions)
            if ids.max() >= len(allow):
                raise BadValueError(
                    f"allow is a mask of {len(allow)} ids, but the index holds id {ids.max()}"
                )
            mask[positions] = allow[ids]
        return mask
