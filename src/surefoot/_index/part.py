"""A segment on a device, with the ids of its rows and which of them are still there."""

from functools import cached_property

import numpy as np

from surefoot._arrays import Array, HostArray, is_mapped, take, to_host
from surefoot._errors import BadValueError
from surefoot._metrics import Metric, sphere_points
from surefoot._scaling.site import Scaled, Site
from surefoot._search.source import Source


class Part:
    """Only `drop` changes it. Its table calls that and `alive` under one lock."""

    def __init__(
        self,
        site: Site,
        metric: Metric,
        rows: Array,
        ids: HostArray | range,
        copy: bool,
        label: str = "data",
        first_row: int = 0,
    ) -> None:
        self.ids = ids
        self.live = len(ids)
        self.scaled = isinstance(site, Scaled)
        """Whether its rows can be shared out or streamed."""
        mapped = is_mapped(rows)
        self.mapped = mapped or (isinstance(site, Scaled) and site.is_bulky(rows))
        """Whether the rows are a file's, or as bulky, and so are never copied to tidy up."""
        self._angles = None
        if metric.on_sphere:
            self._angles = np.array(to_host(rows))
            rows, copy = sphere_points(self._angles), False
        copy = copy and not mapped
        self.segment = site.segment(Source(rows, ids, metric.measure, label, first_row), copy)
        self._alive: HostArray | None = None
        self._frozen: HostArray | None = None

    def rows(self, positions: HostArray) -> Array:
        """As the user gave them, on the host or the device. Positions ascend."""
        if self._angles is not None:
            return take(self._angles, positions)
        return self.segment.read(positions)

    def ids_at(self, positions: HostArray) -> HostArray:
        if isinstance(self.ids, range):
            return positions + self.ids.start
        return np.asarray(self.ids[positions])

    def positions(self, alive: HostArray | None) -> HostArray:
        return np.arange(len(self.ids)) if alive is None else np.flatnonzero(alive)

    def alive(self) -> HostArray | None:
        """A mask that later removals leave alone, or None if every row is there."""
        if self._frozen is None and self._alive is not None:
            self._frozen = self._alive.copy()
        return self._frozen

    def find_alive(self, ids: HostArray) -> HostArray:
        """The positions of those of these ids that are here now."""
        positions = self._find(ids)
        return positions if self._alive is None else positions[self._alive[positions]]

    def drop(self, positions: HostArray) -> None:
        if self._alive is None:
            self._alive = np.ones(len(self.ids), bool)
        self._alive[positions] = False
        self._frozen = None
        self.live -= len(positions)

    def allowed(self, allow: HostArray, alive: HostArray | None) -> HostArray:
        """A mask of the live rows that a filter lets through."""
        if allow.dtype != bool:
            mask = np.zeros(len(self.ids), bool)
            mask[self._find(allow)] = True
        elif isinstance(self.ids, range) and self.ids.stop <= len(allow):
            mask = allow[self.ids.start : self.ids.stop].copy()
        else:
            positions = self.positions(alive)
            ids = self.ids_at(positions)
            if ids.max() >= len(allow):
                raise BadValueError(
                    f"allow is a mask of {len(allow)} ids, but the index holds id {ids.max()}"
                )
            mask = np.zeros(len(self.ids), bool)
            mask[positions] = allow[ids]
        return mask if alive is None else mask & alive

    def _find(self, ids: HostArray) -> HostArray:
        if isinstance(self.ids, range):
            return np.asarray(ids[(ids >= self.ids.start) & (ids <= self.ids[-1])] - self.ids.start)
        ranks = np.minimum(np.searchsorted(self.ids, ids, sorter=self._by_id), len(self.ids) - 1)
        positions = self._by_id[ranks]
        return np.asarray(positions[self.ids[positions] == ids])

    @cached_property
    def _by_id(self) -> HostArray:
        return np.argsort(self.ids)
