"""A segment's rows by group, and which of them pass each query's filter."""

from typing import NamedTuple

import numpy as np

from surefoot._protocols.search import Filter, Ranges
from surefoot._util.arrays import HostArray

NO_GROUP = -(2**63)
"""A group that no row has."""


class GroupFilter(NamedTuple):
    """Each query's rows must be inside, or else outside, the group that it names."""

    named: HostArray
    """(queries,) int64."""
    inside: bool


class Groups:
    """Groups are known here by their codes: 0 for the lowest, and so on."""

    def __init__(self, groups: HostArray) -> None:
        self._order = np.argsort(groups, kind="stable").astype(np.int32)
        ordered = groups[self._order]
        first = np.append(True, ordered[1:] != ordered[:-1])
        self._values = ordered[first]
        self.codes = np.empty(len(groups), np.int32)
        self.codes[self._order] = np.cumsum(first, dtype=np.int32) - 1
        self._latest: tuple[HostArray | None, HostArray, HostArray] | None = None

    def coded(self, wanted: GroupFilter) -> Filter:
        found = np.searchsorted(self._values, wanted.named).clip(max=len(self._values) - 1)
        named = np.where(self._values[found] == wanted.named, found, -1).astype(np.int32)
        return Filter(self.codes, named, wanted.inside)

    def ranges(self, named: HostArray, inside: bool, allowed: HostArray | None) -> Ranges:
        """The allowed rows that pass, for queries that name these codes."""
        rows, edges = self._listed(allowed)
        starts, stops = edges[named + 1], edges[named + 2]
        if inside:
            return Ranges(starts, stops - starts, rows)
        return Ranges(stops, edges[-1] - (stops - starts), rows)

    def _listed(self, allowed: HostArray | None) -> tuple[HostArray, HostArray]:
        """The rows by group, and the edges of the groups from code -1 on.

        The rows are listed twice, so that those outside a group are one range too.
        """
        latest = self._latest
        if latest is None or latest[0] is not allowed:
            rows = self._order if allowed is None else self._order[allowed[self._order]]
            sizes = np.bincount(self.codes[rows], minlength=len(self._values))
            edges = np.concatenate([[0, 0], np.cumsum(sizes)])
            latest = self._latest = allowed, np.tile(rows, 2), edges
        return latest[1:]


class GroupPlan(NamedTuple):
    """The queries, as ascending positions, that are cheaper to serve than by a scan of all rows."""

    by_formula: HostArray
    by_own_segment: list[HostArray]
    """Each array's queries name one group, whose rows are worth packing apart."""


def plan_groups(
    wanted: Filter,
    sizes: HostArray,
    formula_cost: float,
    shared_cost: float,
    segment_cost: float,
    pack_queries: int,
) -> GroupPlan:
    """`sizes` counts each query's passing rows. Costs are in scans of one row for one query.

    The formula's cost is mostly that of reading a row, which the queries that name one group share,
    down to `shared_cost` each.
    """
    rows, sharing = len(wanted.groups), np.bincount(wanted.named + 1)[wanted.named + 1]
    by_formula = sizes * np.maximum(formula_cost / sharing, min(shared_cost, formula_cost))
    least = np.minimum(by_formula, rows)
    apart = np.zeros(len(sizes), bool)
    if wanted.inside and least.sum() > segment_cost:
        apart = sizes + (pack_queries * sizes * formula_cost + segment_cost) / sharing < least
    positions = np.flatnonzero(apart)
    positions = positions[np.argsort(wanted.named[positions], kind="stable")]
    cuts = np.flatnonzero(np.diff(wanted.named[positions])) + 1
    own = np.split(positions, cuts) if len(positions) else []
    return GroupPlan(np.flatnonzero(~apart & (by_formula <= rows)), own)
