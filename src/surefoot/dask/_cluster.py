"""A cluster standing in for a device: rows stay on its workers, and queries go to them.

Each task is tied to one worker, or Dask would move rows to even out its queues. A worker that has
gone is therefore noticed here, and its rows are built again on another from where they came.
"""

import concurrent.futures
import functools
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import distributed
import numpy as np

from surefoot._arrays import Array, HostArray, join, span, to_host
from surefoot._errors import DeviceLostError
from surefoot._locks import Lock
from surefoot._metrics import METRICS, Measure
from surefoot._protocol import Limits, Nearest, Within
from surefoot._scaling.budget import UNLIMITED
from surefoot._scaling.division import cut
from surefoot._scaling.site import Scaled
from surefoot._scaling.spread import gather_within
from surefoot._search.segment import Segment
from surefoot._search.source import Source
from surefoot._search.tally import Tally
from surefoot.dask._arrays import is_lazy
from surefoot.dask._shard import FAN_IN, Answer, Recipe, Shard, merge, merged_as_a_tree, total

# Dividing the queries also divides the selection and re-ranking, which every shard would repeat.
_WORTH_REPLICATING = 512 << 20
# Anything larger goes to a worker directly, and not through the scheduler's graph.
_SMALL = 4 << 20
_POLL_SECONDS, _FETCH_SECONDS, _NEW_WORKER_SECONDS = 0.5, 120, 60
_LOSSES_IN_A_CALL = 5
_WORKER_FAILURES = (
    concurrent.futures.CancelledError,
    ConnectionError,
    TimeoutError,
    distributed.KilledWorker,
    distributed.comm.CommClosedError,
)


class Cluster(Scaled):
    def __init__(self, client: Any, recipe: Recipe, replicate: bool | None) -> None:
        self.client = client
        self.recipe = recipe
        self._replicate = replicate
        self._replicated = False

    def limits(self, measure: Measure, dims: int) -> Limits:
        return Limits((), UNLIMITED, float(UNLIMITED))

    def segment(self, source: Source, copy: bool) -> Segment:
        rows = source.rows
        if not is_lazy(rows):
            rows = np.array(to_host(rows)) if copy else to_host(rows)
        metric = next(name for name in METRICS if METRICS[name].measure is source.measure)
        recipe = self.recipe._replace(metric=metric, label=source.label)
        replicate = self._worth_replicating(rows) if self._replicate is None else self._replicate
        self._replicated |= replicate
        return cast(Segment, _Resident(self, rows, source.ids, recipe, replicate))

    def release(self) -> None:
        """Workers free a shard when the last future of it goes."""

    def is_bulky(self, rows: Array) -> bool:
        return is_lazy(rows) or rows.nbytes > _SMALL

    def notes(self) -> list[str]:
        return ["rows are replicated"] if self._replicated else []

    def workers(self) -> dict[str, int]:
        """The threads of each. A cluster that has none is given time to start one."""
        if not (workers := self.client.nthreads()):
            try:
                self.client.wait_for_workers(1, _NEW_WORKER_SECONDS)
            except TimeoutError:
                raise DeviceLostError("the Dask cluster has no workers") from None
            return self.workers()
        return dict(sorted(workers.items()))

    def _worth_replicating(self, rows: Array) -> bool:
        self.workers()
        limits = self.client.run(_memory_limit, on_error="ignore").values()
        least = min(filter(None, [*limits, self.recipe.needs.memory_limit, UNLIMITED]))
        return bool(rows.nbytes <= min(_WORTH_REPLICATING, least // 4))


def _memory_limit(dask_worker: Any) -> int | None:
    limit: int | None = dask_worker.memory_manager.memory_limit
    return limit


@dataclass(eq=False)
class _Piece:
    rows: range
    home: str
    shard: Any = None


class _Resident:
    """It has a `Segment`'s methods. Thread-safe."""

    def __init__(
        self, cluster: Cluster, rows: Array, ids: HostArray | range, recipe: Recipe, replicate: bool
    ) -> None:
        self._cluster, self._client = cluster, cluster.client
        self._rows, self._ids, self._recipe, self._replicated = rows, ids, recipe, replicate
        self._repairing = Lock()
        self._threads: dict[str, int] = {}
        whole, workers = range(len(rows)), cluster.workers()
        spans = dict.fromkeys(workers, whole) if replicate else cut(whole, workers)
        self._pieces = [_Piece(rows, home) for home, rows in spans.items()]
        self._surviving(lambda pieces: [self._submit(p.home, id, p.shard) for p in pieces])

    def nearest(self, queries: Array, k: int, allowed: HostArray | None) -> tuple[Nearest, Tally]:
        answers = self._ask(Shard.nearest, to_host(queries), allowed, k)
        if not self._replicated:
            return merge(*answers)
        found = zip(*(answer.found for answer in answers), strict=True)
        return Nearest(*map(join, found)), total([answer.tally for answer in answers])

    def within(
        self, queries: Array, limit: float, allowed: HostArray | None, room: int
    ) -> tuple[Within, Tally]:
        answers = self._ask(Shard.within, to_host(queries), allowed, limit, room)
        found = gather_within([answer.found for answer in answers], self._replicated, room)
        return found, total([answer.tally for answer in answers])

    def read(self, positions: HostArray) -> HostArray:
        rows = self._rows[span(positions)]
        return np.asarray(self._client.compute(rows).result() if is_lazy(rows) else rows)

    def _ask(
        self,
        method: Callable[..., Answer],
        queries: HostArray,
        allowed: HostArray | None,
        *goal: Any,
    ) -> list[Answer]:
        def search(piece: _Piece, some: Any) -> Any:
            bits = None
            if allowed is not None:
                bits = self._send(np.packbits(allowed[piece.rows.start : piece.rows.stop]), piece)
            return self._submit(piece.home, method, piece.shard, some, *goal, bits)

        def submit(pieces: list[_Piece]) -> list[Any]:
            if self._replicated:
                threads = self._threads
                spans = cut(range(len(queries)), {p: threads.get(p.home, 1) for p in pieces})
                return [
                    search(p, self._send(queries[s.start : s.stop], p)) for p, s in spans.items()
                ]
            shared = self._send(queries, pieces[0], len(pieces))
            merging = functools.partial(self._client.submit, merge, pure=False)
            return merged_as_a_tree([search(piece, shared) for piece in pieces], merging, FAN_IN)

        return self._surviving(submit)

    def _surviving(self, submit: Callable[[list[_Piece]], list[Any]]) -> list[Any]:
        """The results of some futures, submitted again if a worker goes meanwhile."""
        for losses in range(_LOSSES_IN_A_CALL):
            futures: list[Any] = []
            try:
                pieces = self._repaired()
                homes = {piece.home for piece in pieces}
                futures = submit(pieces)
                return self._results(futures, homes)
            except _WORKER_FAILURES as error:
                problem = f"{type(error).__name__}: {error}"
                time.sleep(_POLL_SECONDS * losses)  # the scheduler may not have noticed yet
            finally:
                for future in futures:
                    future.release()
        raise DeviceLostError(f"Dask workers failed {_LOSSES_IN_A_CALL} times, last with {problem}")

    def _results(self, futures: list[Any], homes: set[str]) -> list[Any]:
        while True:
            try:
                for future in futures:
                    future.exception(_POLL_SECONDS)  # which waits, and fetches nothing
                return [future.result(_FETCH_SECONDS) for future in futures]
            except TimeoutError:
                if gone := homes - self._client.nthreads().keys():
                    raise ConnectionError(f"{min(gone)} has gone") from None

    def _repaired(self) -> list[_Piece]:
        with self._repairing:
            self._threads = workers = self._cluster.workers()
            present = [piece for piece in self._pieces if piece.home in workers]
            for piece in [piece for piece in self._pieces if piece.home not in workers]:
                message = f"the Dask worker {piece.home} has gone; going on with the others"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
                if not (self._replicated and present):
                    load = Counter(dict.fromkeys(workers, 0))
                    for other in present:
                        load[other.home] += len(other.rows)
                    present.append(
                        _Piece(piece.rows, min(load, key=lambda w: load[w] / workers[w]))
                    )
            if self._replicated:  # a worker that has joined takes a share of the queries
                homes = {piece.home for piece in present}
                present += [_Piece(present[0].rows, home) for home in workers if home not in homes]
            self._pieces = present
            for piece in present:
                if piece.shard is None or piece.shard.status in ("lost", "cancelled", "error"):
                    piece.shard = self._build(piece)
            return present

    def _build(self, piece: _Piece) -> Any:
        where = slice(piece.rows.start, piece.rows.stop)
        rows, ids = self._rows[where], self._ids[where]
        if is_lazy(rows):
            rows = self._client.compute(rows, workers=[piece.home], allow_other_workers=True)
        else:
            rows = self._send(np.ascontiguousarray(rows), piece)
        ids = ids if isinstance(ids, range) else self._send(ids, piece)
        return self._submit(piece.home, Shard, rows, ids, where.start, self._recipe)

    def _send(self, array: HostArray, piece: _Piece, uses: int = 1) -> Any:
        if array.nbytes * uses <= _SMALL:
            return array
        return self._client.scatter(array, workers=[piece.home], hash=False)

    def _submit(self, home: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._client.submit(function, *arguments, workers=[home], pure=False)
