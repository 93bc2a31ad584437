"""Batches of problems in one call: which are compared directly and which scanned, and where."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from surefoot._devices.device import Device
from surefoot._devices.device_set import Attempt, DeviceSet
from surefoot._devices.executor import Executor, Task
from surefoot._devices.reselection import remembered, select_and_remember
from surefoot._devices.selection import Wanted
from surefoot._errors import BadValueError
from surefoot._index.batch_plan import Piece, plan_batch
from surefoot._index.query import check_room
from surefoot._index.results import SearchReport, SearchResult, report_of
from surefoot._protocols.batches import Batch
from surefoot._protocols.metrics import METRICS, Metric, sphere_points
from surefoot._protocols.search import PAIRS_AT_ONCE, Limits, Nearest
from surefoot._search.batch import compare_batch
from surefoot._search.budget import as_memory_limit
from surefoot._search.reductions import blank, distances_of
from surefoot._search.stats import Stats
from surefoot._util import progress
from surefoot._util.arrays import (
    Array,
    HostArray,
    beside,
    in_host_memory,
    is_tensor,
    namespace,
    synchronize,
    to_host,
)
from surefoot._util.validation import (
    RAGGED_ADVICE,
    as_array,
    as_integer,
    check_angles,
    check_values,
)

IndexFor = Callable[..., Any]
"""`index_for`, whose module imports this one."""

# For "auto", which sizes a job in the scan's multiply-adds: a pair of short vectors costs so many.
_LEAST_WORK_PER_PAIR = 64
# A card compares so many sooner than it would build an index.
_TERMS_AT_ONCE = 4e9


def as_matrix_or_stack(data: Any) -> Array:
    """As `as_array`, with advice for what was likely meant as a batch."""
    listed = data if isinstance(data, list | tuple) else ()
    if len(sizes := {len(each) for each in listed if getattr(each, "ndim", 0) == 2}) > 1:
        raise BadValueError(
            f"data holds matrices of {min(sizes)} to {max(sizes)} rows; {RAGGED_ADVICE}"
        )
    array = as_array(data, "data")
    if array.ndim > 3:
        raise BadValueError(
            "data must have shape (rows, dimensions) or (problems, rows, dimensions), not "
            f"{tuple(array.shape)}"
        )
    return array


def knn_of_stack(
    data: Array,
    queries: Array | None,
    k: Any,
    metric: Metric,
    device: Wanted,
    memory_limit: int | None,
    index_for: IndexFor,
) -> SearchResult:
    """`knn` for data of shape (problems, rows, dimensions)."""
    k, (problems, rows, dims) = as_integer(k, "k"), data.shape
    _check_stack(data.shape, None if queries is None else queries.shape, k)
    count = rows if queries is None else queries.shape[1]
    flat = matrix = data.reshape(problems * rows, dims)
    if queries is not data:
        flat = None if queries is None else queries.reshape(problems * count, dims)
    batch = Batch.equal(problems, rows, count)
    job = BatchSearch(matrix, flat, batch, k, metric, index_for)
    try:
        distances, ids = result = job.run(device, memory_limit)
    except BadValueError as error:
        stacks = [("data", data)] + [("queries", queries)] * (queries is not None)
        parts = (
            (f"{name}[{at}]", x) for name, each in stacks for at, x in enumerate(to_host(each))
        )
        raise _located(error, parts, metric) from None
    shape = problems, count, k
    return SearchResult((distances.reshape(shape), ids.reshape(shape)), result.report)


def _located(error: Exception, parts: Iterable[tuple[str, Array]], metric: Metric) -> Exception:
    """A device numbers a bad row within the piece that it was given, and not as the user does."""
    try:
        for name, matrix in parts:
            (check_angles if metric.on_sphere else check_values)(matrix, name)
    except BadValueError as by_row:
        return by_row
    return error


def _check_stack(data: tuple[int, ...], queries: tuple[int, ...] | None, k: int) -> None:
    """Refuse shapes that do not make a batch of problems with k neighbours each."""
    problems, rows, dims = data
    if queries is not None and (len(queries) != 3 or queries[0] != problems or queries[2] != dims):
        raise BadValueError(
            f"data has shape {tuple(data)}, so queries must have shape ({problems}, queries, "
            f"{dims}), not {tuple(queries)}"
        )
    if dims == 0:
        raise BadValueError(f"data has shape {tuple(data)}: vectors need at least one dimension")
    check_k(k, rows, queries is None, True)


def check_k(k: int, rows: int, skips_own: bool, several: bool) -> None:
    if k < 1:
        raise BadValueError(f"k must be at least 1, not {k}")
    if k > rows - int(skips_own):  # torch's symbolic sizes take no bool
        own = ", and a row is not its own neighbour" if k == rows else ""
        whose = "each problem" if several else "data"
        raise BadValueError(f"k is {k}, but {whose} has only {rows} rows{own}")


class BatchSearch:
    """One call. Ids count within each problem, and short answers are padded."""

    def __init__(
        self,
        rows: Array,
        queries: Array | None,
        batch: Batch,
        k: int,
        metric: Metric,
        index_for: IndexFor,
    ) -> None:
        self._started = time.perf_counter()
        self._home, self._arcs = rows if queries is None else queries, None
        if metric.on_sphere:
            rows, queries = _points(rows, "data"), _points(queries, "queries")
            self._arcs, metric = metric, METRICS["sqeuclidean"]
        self._rows, self._queries, self._batch, self._k = rows, queries, batch, k
        self._metric, self._dims, self._index_for = metric, rows.shape[1], index_for

    def run(self, device: Wanted, memory_limit: int | None) -> SearchResult:
        known = remembered(device, self._rows)
        if known and memory_limit is None and (result := self._at_once(known)):
            return result
        self._limit, batch = as_memory_limit(memory_limit), self._batch
        self._done, self._bar = 0, progress.CallBar(" queries")
        self._notes: set[str] = set()
        if in_host_memory(self._home):
            check_room(batch.queries, self._k)
        work = batch.pairs * max(self._dims, _LEAST_WORK_PER_PAIR)
        devices = known or select_and_remember(device, self._rows, work)
        devices.begin(work)
        everything = range(len(batch.row_counts))
        try:
            with self._bar:
                if devices.shared:
                    found, stats = self._shared(devices, everything, device)
                else:
                    found, stats = self._with_failover(devices, everything)
        except BadValueError as error:
            queries = [] if self._queries is None else [("queries", self._queries)]
            raise _located(error, [("data", self._rows), *queries], self._metric) from None
        distances = found.keys if self._arcs is None else distances_of(self._arcs, found.keys)
        names, reason, shares = devices.describe(stats.pairs, *sorted(self._notes))
        shares, seconds = shares if devices.shared else (), time.perf_counter() - self._started
        report = report_of(stats, names, reason, shares, seconds)
        return SearchResult((beside(distances, self._home), beside(found.ids, self._home)), report)

    def _at_once(self, devices: DeviceSet) -> SearchResult | None:
        """For small problems on their own card, where making a plan would be much of the time."""
        batch, metric, k = self._batch, self._metric, self._k
        terms = batch.pairs * (self._dims + k)
        small = 0 < terms < _TERMS_AT_ONCE and batch.queries * k < PAIRS_AT_ONCE
        if small and not metric.measure.on_bits and self._is_at_home():
            with Attempt(devices) as device:
                arguments = self._rows, self._queries, batch, metric.name, k, None
                arrays = device.run(compare_batch, *arguments)
                seconds = time.perf_counter() - self._started
                report = SearchReport(device.name, devices.reason, "float64", seconds, 0, 0)
                return SearchResult(arrays, report)
        return None

    def _is_at_home(self) -> bool:
        home, rows = self._home, self._rows
        return home is rows or (is_tensor(home) and home.device == rows.device)

    def _with_failover(self, devices: DeviceSet, problems: range) -> tuple[Nearest, Stats]:
        while True:
            with Attempt(devices) as device:
                self._done = 0
                return self._on(device, problems)

    def _shared(self, devices: DeviceSet, problems: range, wanted: Wanted) -> tuple[Nearest, Stats]:
        """Each device takes whole problems, unless there are too few, whose rows are then split."""
        available = devices.available()
        plan = self._plan(self._limits(available[0]), problems)
        if len(problems) < len(available) and any(piece.scanned for piece in plan):
            pieces = (problems[at : at + 1] for at in problems)
            return self._joined(problems, ((each, self._scan(wanted, each)) for each in pieces))

        def assign(span: range) -> dict[Device, range]:
            left = devices.available()
            speeds = np.cumsum([0, *(self._limits(device).work for device in left)])
            pairs = np.cumsum(self._pairs(span))
            cuts = np.searchsorted(pairs - self._pairs(span) / 2, pairs[-1] * speeds / speeds[-1])
            parts = (span[a:b] for a, b in itertools.pairwise([*cuts[:-1], len(span)]))
            return {device: part for device, part in zip(left, parts, strict=True) if part}

        def prepare(task: Task) -> Callable[[], tuple[Nearest, Stats]]:
            def work() -> tuple[Nearest, Stats]:
                found = self._on(task.device, task.span)
                synchronize(found[0].keys)
                return found

            return work

        synchronize(self._rows)
        synchronize(self._home)
        executor = Executor(devices, prepare, assign, {})
        done = executor.run(assign(problems).items() if problems else ())
        return self._joined(problems, ((task.span, found) for task, found in done))

    def _on(self, device: Device, problems: range) -> tuple[Nearest, Stats]:
        """With distances in place of keys."""
        limits = self._limits(device)

        def answer(piece: Piece) -> tuple[Nearest, Stats]:
            found, stats = (self._scan if piece.scanned else self._compare)(device, piece.problems)
            if limits.scans and not limits.formula_work and "float64" in stats.settled:
                self._notes.add("what was not scanned was compared on the host")
            self._done += found.ids.shape[0]
            self._advance(0)
            return found, stats

        pieces = self._plan(limits, problems)
        if len(pieces) == 1 and not pieces[0].scanned:
            return answer(pieces[0])
        return self._joined(problems, ((piece.problems, answer(piece)) for piece in pieces))

    def _joined(
        self, problems: range, answers: Iterator[tuple[range, tuple[Nearest, Stats]]]
    ) -> tuple[Nearest, Stats]:
        edges = self._batch.query_edges - self._batch.query_edges[problems.start]
        shape, whole, total = (int(edges[problems.stop]), self._k), None, Stats()
        for piece, (found, stats) in answers:
            if piece == problems and found.ids.shape == shape:
                return found, stats
            whole = whole or blank(shape, self._home)
            where = slice(edges[piece.start], edges[piece.stop]), slice(found.ids.shape[1])
            whole.keys[where], whole.ids[where] = (beside(each, self._home) for each in found)
            total.add(stats)
        return whole or blank(shape, self._home), total

    def _advance(self, more: int) -> None:
        self._bar.advance(min(self._done + more, self._batch.queries), self._batch.queries)

    def _limits(self, device: Device) -> Limits:
        return device.limits(self._metric.measure, self._dims)

    def _pairs(self, problems: range) -> HostArray:
        cut = slice(problems.start, problems.stop)
        return self._batch.row_counts[cut].astype(np.float64) * self._batch.query_counts[cut]

    def _plan(self, limits: Limits, problems: range) -> tuple[Piece, ...]:
        sizes = self._dims, self._k, self._limit, self._metric.measure.on_bits
        return plan_batch(self._batch, problems, limits, *sizes)

    def _part(self, problems: range) -> tuple[Array, Array | None, Batch]:
        batch, cut = self._batch, slice(problems.start, problems.stop)
        if len(problems) == len(batch.row_counts):
            return self._rows, self._queries, batch
        rows = self._rows[batch.row_edges[cut.start] : batch.row_edges[cut.stop]]
        asking = slice(batch.query_edges[cut.start], batch.query_edges[cut.stop])
        queries = None if self._queries is None else self._queries[asking]
        return rows, queries, Batch(batch.row_counts[cut], batch.query_counts[cut])

    def _compare(self, device: Device, problems: range) -> tuple[Nearest, Stats]:
        rows, queries, batch = self._part(problems)
        workspace = self._limit and self._limit // 2
        arguments = rows, queries, batch, self._metric.name, self._k, workspace
        stats = Stats({"float64": batch.queries}, pairs={device.name: max(1, int(batch.pairs))})
        stats.considered = int(batch.pairs)
        return device.run(compare_batch, *arguments), stats

    def _scan(self, device: Wanted | Device, problems: range) -> tuple[Nearest, Stats]:
        rows, queries, batch = self._part(problems)
        k = min(self._k, int(batch.row_counts.max()) - (queries is None))
        if k < 1 or not batch.queries:
            check_values(rows, "data")
            return blank((batch.queries, self._k), self._home), Stats()
        numbers = np.arange(len(problems))
        owners, several = np.repeat(numbers, batch.query_counts), len(problems) > 1
        groups = np.repeat(numbers, batch.row_counts) if several else None
        index = self._index_for(rows, self._metric.name, device, batch.queries, self._limit, groups)
        with progress.listening(lambda done, _: self._advance(done)):
            distances, ids = result = index.search(queries, k, in_group=owners if several else None)
        report = result.report
        pairs = {name: max(1, int(share * batch.pairs)) for name, share in report.shares.items()}
        settled = {report.precision: batch.queries}
        stats = Stats(settled, report.retried, report.faults, pairs, fallbacks=report.fallbacks)
        stats.considered = int(batch.pairs)
        stats.skipped = max(0, int(batch.pairs - report.scanned * len(rows) * batch.queries))
        if several:
            starts = beside(batch.row_edges[owners], ids)[:, None]
            ids = namespace(ids).where(ids < 0, ids, ids - starts)
        return Nearest(distances, ids), stats


def _points(angles: Array | None, name: str) -> HostArray | None:
    if angles is None:
        return None
    check_angles(to_host(angles), name)
    return sphere_points(to_host(angles))
