"""Drives the four kernels that turn a batch of queries into shortlists.

    scan         every row against every slot; keeps the maxima of groups and the bounds of runs
    list_groups  a threshold for each query from its runs, and the groups that reach it
    rescan       the upper bound of each row in those groups
    list_rows    a tighter threshold, and the rows that reach it

A *group* is half a tile of rows, a *run* is every R-th tile, and a *slot* holds one query.
The host reads the number of groups in between, so it knows the size and cost of every dispatch.
For a few queries that wait would take longer than the work, so all four go at once, with room for
the longest lists.
"""

from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from surefoot._backends.gpu_common import checks, submissions
from surefoot._backends.gpu_common import plan as sizes
from surefoot._backends.gpu_common.checks import GROUP_REPORT, ROW_REPORT, checksum
from surefoot._backends.gpu_common.listed_tiles import parts_of
from surefoot._backends.gpu_common.plan import Plan, default_max_groups, make_plan, max_groups_limit
from surefoot._backends.gpu_common.protocol import RESCAN_THREADS, Buffer, Step
from surefoot._backends.gpu_common.rows import GROUP_ROWS, DeviceRows, Tables
from surefoot._backends.gpu_common.slots import Slots, scores_of
from surefoot._backends.gpu_common.workspace import Workspace
from surefoot._backends.host import TILE_ROWS, PackedQueries
from surefoot._errors import OutOfMemoryError
from surefoot._protocols.search import Request, Shortlist
from surefoot._util.arrays import HostArray

TASK = np.dtype([(name, np.uint32) for name in ("slot", "first", "count", "threshold")])
MOST_LISTED = 1 << 26
"""The rows in all the shortlists of a batch. The host holds each in 8 bytes, and then copies it."""

# Watchdogs fire from 640 ms. This leaves room for a card that runs far below its timed rate.
_SUBMISSION_SECONDS = 0.04
# Costs are in the scan's operations, one word of a row against one of a query. A word that is
# fetched for a single use costs this many: cards do 20 to 150 operations in the time of a fetch.
_FETCH = 64
# What a tile's maxima cost to finish and store, in words of the tile.
_EPILOGUE_WORDS = 4
# A download of this size takes no longer than an empty one.
_SMALL_DOWNLOAD = 64 << 10
_FEW_QUERIES = 8


class ListsTooLongError(OutOfMemoryError):
    """Fewer queries would help, and a smaller workspace would not."""


class _Shortlists:
    """A batch's shortlists, as they come back. Thresholds only rise."""

    def __init__(self, lower_bounds: HostArray) -> None:
        self.thresholds = lower_bounds.copy()
        self._starts, self._counts = np.zeros((2, len(lower_bounds)), np.int64)
        self._pairs = [np.empty((0, 2), np.uint32)]

    def add(self, queries: HostArray, reports: HostArray, pairs: HostArray) -> None:
        held = sum(map(len, self._pairs))
        if held and held + len(pairs) > MOST_LISTED:
            raise ListsTooLongError("the shortlists of this many queries do not fit in memory")
        overflowed = reports["written"] < reports["count"]
        self.thresholds[queries] = np.where(overflowed, np.inf, scores_of(reports["threshold"]))
        self._starts[queries] = reports["start"].astype(np.int64) + held
        self._counts[queries] = reports["written"]
        self._pairs.append(pairs)

    def joined(self) -> Shortlist:
        rows, upper_bounds = (np.concatenate([p[:, i] for p in self._pairs]) for i in range(2))
        listed = rows.view(np.int32), upper_bounds.view(np.float32)
        return Shortlist(self._starts, self._counts, *listed, self.thresholds)


def build_shortlists(
    workspace: Workspace,
    rows: DeviceRows,
    tables: Tables,
    rate: float,
    queries: PackedQueries,
    request: Request,
) -> Shortlist:
    """Call it under the workspace's lock. `rate` is the scan's operations a second."""
    lists, count = _Shortlists(request.lower_bounds), len(request.lower_bounds)
    parts: Iterable[tuple[HostArray, DeviceRows, Tables]] = [(np.arange(count), rows, tables)]
    if request.tiles:
        parts = parts_of(request.tiles, count, rows, tables, rate)
    for part in parts:
        _list_part(workspace, *part, rate, queries, request, lists)
    return lists.joined()


def _list_part(
    workspace: Workspace,
    part: HostArray,
    rows: DeviceRows,
    tables: Tables,
    rate: float,
    queries: PackedQueries,
    request: Request,
    lists: _Shortlists,
) -> None:
    """The few queries with very many groups are scanned twice, so that other lists can be short."""

    def select(chosen: HostArray, max_groups: int) -> HostArray:
        plan = make_plan(rows, len(chosen), request.k, max_groups, workspace.budget)
        return _Selection(workspace, rows, tables, rate, request, plan, lists).run(queries, chosen)

    most = max_groups_limit(rows, request.capacity, workspace.budget)
    max_groups = min(most, default_max_groups(len(part), request.k, workspace.budget))
    groups = select(part, max_groups)
    unlisted = groups > max_groups
    again = np.flatnonzero(unlisted & (groups <= most))
    if len(again):
        max_groups = int(groups[again].max())
        unlisted[again] = select(part[again], max_groups) > max_groups
    lists.thresholds[part[unlisted]] = np.inf


class _Selection:
    def __init__(
        self,
        workspace: Workspace,
        rows: DeviceRows,
        tables: Tables,
        rate: float,
        request: Request,
        plan: Plan,
        lists: _Shortlists,
    ) -> None:
        self._runtime = workspace.runtime
        self._workspace = workspace
        self._rows = rows
        self._capacity = request.capacity
        self._plan = plan
        self._lists = lists
        self._submission_work = rate * _SUBMISSION_SECONDS
        self._filter = request.filter
        self._buffers = {"tiles": tables.tiles.buffer, "groups": rows.groups}
        self._every_tile, listed = tables.tiles.buffer, tables.listed
        read = slice(None) if listed is None else listed
        self._answers = rows.canaries.totals + checksum(tables.tiles.checksums[read])
        if tables.labels is not None:
            self._buffers["labels"] = tables.labels.buffer
            self._answers += checksum(tables.labels.checksums[read])
        if listed is not None:
            self._send("tiles", cast(HostArray, tables.tiles.records)[listed])
        self._params = {
            "words": rows.words,
            "tiles": rows.tiles,
            "stripes": len(rows.stripes),
            "runs": plan.runs,
            "block": plan.block,
            "max_groups": plan.max_groups,
            "capacity": request.capacity,
            "k": request.k,
            "caution": request.caution,
        }

    def run(self, queries: PackedQueries, chosen: HostArray) -> HostArray:
        """Returns how many groups each chosen query has. Those within `max_groups` get lists."""
        plan, thresholds, groups = self._plan, self._lists.thresholds, []
        size = plan.listed_blocks * (plan.block - 1)
        for part in (chosen[first : first + size] for first in range(0, len(chosen), size)):
            passing = self._filter and self._filter._replace(named=self._filter.named[part])
            rotation = self._workspace.rotation()
            slots = Slots(
                self._rows, queries[part], thresholds[part], passing, plan.block, rotation
            )
            if self._fits_at_once(len(chosen)):
                return self._all_at_once(slots, part)
            reports = self._list_groups(slots)[slots.real]
            thresholds[part] = scores_of(reports["threshold"])
            groups.append(reports["count"])
            waiting = np.flatnonzero((groups[-1] > 0) & (groups[-1] <= plan.max_groups))
            for piece in self._pieces(groups[-1][waiting]):
                ready = waiting[piece]
                self._lists.add(part[ready], *self._list_rows(slots.real[ready], reports[ready]))
        return np.concatenate(groups)

    def _fits_at_once(self, queries: int) -> bool:
        plan = self._plan
        if queries > _FEW_QUERIES or plan.block * plan.max_groups > plan.rescanned_groups:
            return False
        each = _FETCH * (GROUP_ROWS * (self._rows.words + 2) + sizes.RESCANNED_BYTES)
        return queries * plan.max_groups * each <= self._submission_work

    def _all_at_once(self, slots: Slots, chosen: HostArray) -> HostArray:
        """For one block. `list_groups` gives every slot a task, which for a canary is empty."""
        count, most = len(slots.queries), self._plan.max_groups
        first, nonces = self._group_steps(slots)
        most_pairs = len(chosen) * min(GROUP_ROWS * most, self._capacity)
        second, nonce, head_bytes = self._row_steps(
            count, count * most, most_pairs, len(chosen) / count
        )
        submissions.run(self._runtime, first + second)
        found, head = self._runtime.download_heads(
            (self._buffers["group_reports"], count * GROUP_REPORT.itemsize),
            (self._buffers["output"], head_bytes),
        )
        group_reports = self._checked_groups(slots, found.view(GROUP_REPORT), nonces)
        groups = group_reports["count"][slots.real]
        if groups.max() > most:  # its task was left empty
            unlisted = group_reports["count"] > most
            group_reports["count"][unlisted] = group_reports["groups"][unlisted] = 0
        reports, pairs = self._checked_rows(head, nonce, group_reports)
        self._lists.add(chosen, reports[slots.real], pairs)
        return np.asarray(groups)

    def _list_groups(self, slots: Slots) -> HostArray:
        steps, nonces = self._group_steps(slots)
        submissions.run(self._runtime, steps)
        reports = self._runtime.download(self._buffers["group_reports"], GROUP_REPORT, len(nonces))
        return self._checked_groups(slots, reports, nonces)

    def _group_steps(self, slots: Slots) -> tuple[list[Step], HostArray]:
        """Those of the first two kernels, and each slot's nonce."""
        plan, rows, count = self._plan, self._rows, len(slots.queries)
        size = min(count, plan.scanned_blocks * plan.block)
        self._send("codes", slots.codes)
        self._send("queries", slots.queries)
        self._reserve("maxima", size * rows.tiles * sizes.MAXIMA_BYTES[rows.precision])
        self._reserve("runs", size * plan.runs * sizes.RUN_BYTES)
        self._reserve("lists", count * plan.max_groups * sizes.ENTRY_BYTES)
        self._reserve("tasks", count * TASK.itemsize)
        self._reserve("group_reports", count * GROUP_REPORT.itemsize)

        steps: list[Step] = []
        nonces = np.empty(count, np.uint32)
        for first in range(0, count, size):
            held = min(size, count - first)
            nonces[first : first + held] = nonce = self._workspace.nonce()
            params = {**self._params, "first_slot": first, "slots": held, "nonce": nonce}
            steps += self._scan_steps(params, held // plan.block)
            steps += self._list_groups_steps(params, held)
        return steps, nonces

    def _checked_groups(self, slots: Slots, reports: HostArray, nonces: HostArray) -> HostArray:
        answers = np.full(len(reports), -1)
        answers[slots.spare] = self._answers[slots.kinds]
        checks.check_group_reports(reports, nonces, self._plan.runs, slots.checksums, answers)
        return reports

    def _scan_steps(self, params: dict[str, float], blocks: int) -> Iterator[Step]:
        plan, rows = self._plan, self._rows
        kernel = rows.kernels.scan(plan.block, self._filter is not None)
        workgroups = plan.runs // plan.teams // len(rows.stripes)
        tile_cost = TILE_ROWS * (rows.words + _EPILOGUE_WORDS) * max(plan.block, _FETCH)
        cost = blocks * plan.teams * -(-rows.tiles // plan.runs) * tile_cost / self._submission_work
        for stripe, codes in enumerate(rows.stripes):
            buffers = {**self._buffers, "rows": codes}
            for first, count in self._cut(workgroups, cost):
                own = {**params, "stripe": stripe, "first": first}
                yield Step(kernel, buffers, own, (blocks, count), count * cost)

    def _list_groups_steps(self, params: dict[str, float], slots: int) -> Iterator[Step]:
        plan, rows = self._plan, self._rows
        opened = min(rows.tiles, plan.max_groups * -(-rows.tiles // plan.runs))  # at the worst
        cost = _FETCH * (4 * plan.runs + opened) / self._submission_work
        for first, count in self._cut(slots, cost):
            own = {**params, "first": first}
            yield Step(rows.kernels.list_groups(), self._buffers, own, (count,), count * cost)

    def _pieces(self, groups: HostArray) -> Iterator[slice]:
        """Ranges of queries whose groups the workspace holds, and `list_rows` takes, at once."""
        affordable = int(self._submission_work / (_FETCH * sizes.RESCANNED_BYTES))
        most = min(self._plan.rescanned_groups, affordable)
        ends = np.cumsum(groups, dtype=np.int64)
        first = 0
        while first < len(groups):
            last = int(np.searchsorted(ends, ends[first] - groups[first] + most, "right"))
            last = max(last, first + 1)
            yield slice(first, last)
            first = last

    def _list_rows(self, slots: HostArray, group_reports: HostArray) -> tuple[HostArray, HostArray]:
        """A report for each slot, and the (row, upper bound) pairs that the reports point into."""
        capacity, groups = self._capacity, group_reports["count"].astype(np.int64)
        tasks = np.empty(len(slots), TASK)
        tasks["slot"], tasks["first"] = slots, np.cumsum(groups) - groups
        tasks["count"], tasks["threshold"] = groups, group_reports["threshold"]
        self._send("tasks", tasks)
        most_pairs = int(np.minimum(GROUP_ROWS * groups, capacity).sum())
        steps, nonce, head_bytes = self._row_steps(len(tasks), int(groups.sum()), most_pairs)
        submissions.run(self._runtime, steps)
        head = self._runtime.download(self._buffers["output"], np.uint8, head_bytes)
        return self._checked_rows(head, nonce, group_reports)

    def _row_steps(
        self, tasks: int, groups: int, most_pairs: int, in_use: float = 1
    ) -> tuple[list[Step], int, int]:
        """Those of the last two kernels, their nonce, and how many bytes to download at first.

        in_use: the most of the room for `groups` that the tasks can fill, as a share.
        """
        report_bytes, most_bytes = tasks * ROW_REPORT.itemsize, most_pairs * sizes.PAIR_BYTES
        self._send("used", np.zeros(1, np.uint32))
        self._reserve("rescanned", groups * sizes.RESCANNED_BYTES)
        self._reserve("output", report_bytes + most_bytes)

        nonce = self._workspace.nonce()
        params = {**self._params, "tasks": tasks, "nonce": nonce}
        cost = in_use * groups * _FETCH * sizes.RESCANNED_BYTES / self._submission_work
        last = Step(self._rows.kernels.list_rows(), self._buffers, params, (tasks,), cost)
        steps = [*self._rescan_steps(params, groups, in_use), last]
        return steps, nonce, report_bytes + min(most_bytes, _SMALL_DOWNLOAD)

    def _checked_rows(
        self, head: HostArray, nonce: int, group_reports: HostArray
    ) -> tuple[HostArray, HostArray]:
        output, report_bytes = self._buffers["output"], len(group_reports) * ROW_REPORT.itemsize
        reports, data = head[:report_bytes].view(ROW_REPORT), head[report_bytes:]
        checks.check_row_reports(reports, nonce, group_reports, self._capacity)
        size = int(reports["written"].sum()) * sizes.PAIR_BYTES
        if size > len(data):
            data = self._runtime.download(output, np.uint8, size, report_bytes)
        pairs = data[:size].view(np.uint32).reshape(-1, 2)
        checks.check_pairs(pairs, reports)
        return reports, pairs

    def _rescan_steps(self, params: dict[str, float], groups: int, in_use: float) -> Iterator[Step]:
        rows = self._rows
        kernel = rows.kernels.rescan(self._filter is not None)
        work = in_use * RESCAN_THREADS * GROUP_ROWS * (rows.words + 2) * _FETCH
        cost = work / self._submission_work
        for stripe, codes in enumerate(rows.stripes):
            buffers = {**self._buffers, "rows": codes, "tiles": self._every_tile}
            for first, count in self._cut(-(-groups // RESCAN_THREADS), cost):
                own = {**params, "stripe": stripe, "first": first * RESCAN_THREADS, "last": groups}
                yield Step(kernel, buffers, own, (count,), count * cost)

    def _cut(self, workgroups: int, cost: float) -> Iterator[tuple[int, int]]:
        """(first, count) of nearly equal dispatches, each of which fits in a submission."""
        most = max(1, int(min(1 / cost, self._runtime.limits.grid)))
        size = -(-workgroups // -(-workgroups // most))
        return ((first, min(size, workgroups - first)) for first in range(0, workgroups, size))

    def _reserve(self, name: str, size: int) -> Buffer:
        self._buffers[name] = self._workspace.buffer(name, size)
        return self._buffers[name]

    def _send(self, name: str, array: HostArray) -> None:
        self._runtime.write(self._reserve(name, array.nbytes), array)
