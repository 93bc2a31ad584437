"""Segments on a cluster: rows stay on its workers, and queries go to them.

Each task is tied to one worker, or Dask would move rows to even out its queues. A worker that has
gone or paused is therefore noticed here, and its rows are moved to another or built again there.
"""

import concurrent.futures
import functools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask
import distributed
import numpy as np

from surefoot._devices.device_set import Shares, shared_as, shares_of
from surefoot._devices.partition import cut
from surefoot._errors import DeviceLostError
from surefoot._protocols.metrics import METRICS, Measure
from surefoot._protocols.search import Limits
from surefoot._search import reductions
from surefoot._search.budget import UNLIMITED
from surefoot._search.reductions import Reduction
from surefoot._search.searcher import Searcher
from surefoot._search.source import Source
from surefoot._search.stats import Stats
from surefoot._util.arrays import Array, HostArray, as_positions, span, to_host
from surefoot._util.failures import warn
from surefoot._util.locks import Lock
from surefoot.dask import _workers
from surefoot.dask._arrays import is_lazy
from surefoot.dask._blocks import (
    Block,
    Checksums,
    agreed,
    blocks_of,
    cropped,
    joined,
    optimized,
    overlapping,
)
from surefoot.dask._shard import FAN_IN, Answer, Recipe, Shard, merge, merged_as_a_tree

# Dividing the queries also divides the selection and re-ranking, which every shard would repeat.
_WORTH_REPLICATING = 512 << 20
# Anything larger goes to a worker directly, and not through the scheduler's graph.
_SMALL = 4 << 20
_LOSSES_IN_A_CALL = 5
_WORKER_FAILURES = (
    concurrent.futures.CancelledError,
    ConnectionError,
    TimeoutError,
    distributed.KilledWorker,
    distributed.comm.CommClosedError,
)


class ClusterFactory:
    """A `SegmentFactory`."""

    def __init__(self, client: Any, recipe: Recipe, replicate: bool | None) -> None:
        self.client = client
        self.recipe = recipe
        self._replicate = replicate
        self._replicated = False

    def limits(self, measure: Measure, dims: int) -> Limits:
        return Limits((), UNLIMITED, float(UNLIMITED))

    def build(self, source: Source, copy: bool) -> Searcher:
        rows = source.rows
        if not is_lazy(rows):
            rows = np.array(to_host(rows)) if copy else to_host(rows)
        metric = next(name for name in METRICS if METRICS[name].measure is source.measure)
        recipe = self.recipe._replace(metric=metric, label=source.label)
        with _workers.seceded():
            resident = ClusterSegment(self.client, rows, source.ids, recipe, source.groups)
            replicate = self._replicate
            replicate = self._worth_replicating(rows) if replicate is None else replicate
            resident.distribute(replicate)
        self._replicated |= replicate
        return resident

    def release(self) -> None:
        """Workers free a shard when the last future of it goes."""

    def is_bulky(self, rows: Array) -> bool:
        return is_lazy(rows) or rows.nbytes > _SMALL

    def describe(self, stats: Stats) -> tuple[str, str, Shares]:
        shares = shares_of(stats.pairs)
        notes = [shared_as(shares)] * (len(shares) > 1) if shares else []
        notes += ["rows are replicated"] * self._replicated + stats.notes()
        names = ", ".join(name for name, _ in shares) or "cpu"
        return names, "; ".join([self.location(), *notes]), shares

    def location(self) -> str:
        return f"the Dask cluster at {self.client.scheduler.address}"

    def _worth_replicating(self, rows: Array) -> bool:
        _workers.at_least_one(self.client)
        limits = self.client.run(_memory_limit, on_error="ignore").values()
        least = min(filter(None, [*limits, self.recipe.workload.memory_limit, UNLIMITED]))
        return bool(rows.nbytes <= min(_WORTH_REPLICATING, least // 4))


def _memory_limit(dask_worker: Any) -> int | None:
    limit: int | None = dask_worker.memory_manager.memory_limit
    return limit


@dataclass(eq=False)
class _Piece:
    rows: range
    home: str
    shard: Any = None

    @property
    def is_built(self) -> bool:
        return self.shard is not None and self.shard.status == "finished"


def _shard_of_rows(
    span: range, ids: HostArray | range, recipe: Recipe, groups: HostArray | None, rows: Array
) -> Shard:
    return Shard(Block(rows, span.start, {}), ids, recipe, groups)


def _shard_of_blocks(
    span: range, ids: HostArray | range, recipe: Recipe, groups: HostArray | None, *blocks: Block
) -> Shard:
    return Shard(joined(span, *blocks), ids, recipe, groups)


class ClusterSegment:
    """A `Searcher`."""

    def __init__(
        self,
        client: Any,
        rows: Array,
        ids: HostArray | range,
        recipe: Recipe,
        groups: HostArray | None = None,
    ) -> None:
        self._client, self._rows, self._ids, self._recipe = client, rows, ids, recipe
        self._groups = groups
        self._repairing = Lock()
        self._threads: dict[str, int] = {}
        self._pieces: list[_Piece] = []
        self._replicated = False
        self._checksums: Checksums = {}
        self._graph = blocks_of(optimized(rows)[0], recipe.label, True) if is_lazy(rows) else {}
        self._computed: dict[range, Any] = {}
        """Futures of blocks, held only until the shards have them."""
        # Before workers are chosen, as this is what makes an adaptive cluster grow.
        self._compute(list(self._graph))

    def distribute(self, replicate: bool) -> None:
        whole, workers = range(len(self._rows)), _workers.at_least_one(self._client)
        spans = dict.fromkeys(workers, whole) if replicate else cut(whole, workers)
        self._replicated = replicate
        self._pieces = [_Piece(rows, home) for home, rows in spans.items()]
        self._with_retries(lambda pieces: [])

    def search(
        self, queries: Array, reduction: Reduction[reductions.Answer], allowed: HostArray | None
    ) -> tuple[reductions.Answer, Stats]:
        answers = self._ask(to_host(queries), reduction, allowed)
        if not self._replicated:
            return merge(reduction, *answers)[:2]
        found = reduction.concatenate([answer.found for answer in answers])
        return found, Stats.total(answer.stats for answer in answers)

    def read(self, positions: HostArray | range) -> HostArray:
        if not self._graph:
            return np.asarray(self._rows[span(positions)])
        wanted = as_positions(positions)

        def submit(pieces: list[_Piece]) -> list[Any]:
            futures = []
            for piece in pieces[:1] if self._replicated else pieces:
                first, last = np.searchsorted(wanted, [piece.rows.start, piece.rows.stop])
                if last > first or not len(positions):
                    some = self._send(wanted[first:last], piece)
                    futures.append(self._submit(piece.home, Shard.read, piece.shard, some))
            return futures

        return np.concatenate([answer.found for answer in self._with_retries(submit)])

    def _ask(
        self, queries: HostArray, reduction: Reduction[Any], allowed: HostArray | None
    ) -> list[Answer]:
        def search(piece: _Piece, some: Any, wanted: Reduction[Any]) -> Any:
            bits = None
            if allowed is not None:
                bits = self._send(np.packbits(allowed[piece.rows.start : piece.rows.stop]), piece)
            return self._submit(piece.home, Shard.search, piece.shard, some, wanted, bits)

        def submit(pieces: list[_Piece]) -> list[Any]:
            if self._replicated:
                spans = cut(range(len(queries)), {p: self._threads.get(p.home, 1) for p in pieces})
                parts = {piece: slice(each.start, each.stop) for piece, each in spans.items()}
                return [
                    search(piece, self._send(queries[part], piece), reduction.for_queries(part))
                    for piece, part in parts.items()
                ]
            shared = self._send(queries, pieces[0], len(pieces))
            merging = functools.partial(self._client.submit, merge, reduction, pure=False)
            answers = [search(piece, shared, reduction) for piece in pieces]
            return merged_as_a_tree(answers, merging, FAN_IN)

        return self._with_retries(submit)

    def _with_retries(self, submit: Callable[[list[_Piece]], list[Any]]) -> list[Answer]:
        """The results of some futures, submitted again if a worker goes or pauses meanwhile."""
        with _workers.seceded():
            for losses in range(_LOSSES_IN_A_CALL):
                try:
                    pieces = self._repaired()
                    return self._answers(submit(pieces), pieces, [p.shard for p in pieces])
                except _WORKER_FAILURES as error:
                    problem = f"{type(error).__name__}: {error}"
                    time.sleep(_workers.POLL_SECONDS * losses)  # the scheduler may not know yet
        raise DeviceLostError(f"Dask workers failed {_LOSSES_IN_A_CALL} times, last with {problem}")

    def _answers(self, futures: list[Any], pieces: list[_Piece], shards: list[Any]) -> list[Answer]:
        """`futures` run at the homes of `pieces`, and need `shards`."""
        homes = {piece.home for piece in pieces}

        def cannot_finish(paused: set[str]) -> bool:
            gone = homes - self._client.nthreads().keys()
            lost = any(shard.status == "lost" for shard in shards)
            return bool(gone or lost or _workers.stalled(self._client, homes & paused))

        try:
            if not _workers.wait(self._client, futures, cannot_finish):
                raise ConnectionError("a worker has gone or paused")
            answers = _workers.fetch(futures)
        finally:
            for future in futures:
                future.release()
        agreed(self._checksums, *(answer.checksums for answer in answers))
        return answers

    def _repaired(self) -> list[_Piece]:
        """Pieces on running workers that have all the rows, in order, or each a replica."""
        with self._repairing:
            workers = self._running()
            pieces = self._placed(workers)
            if unbuilt := [piece for piece in pieces if piece.shard is None]:
                self._build(unbuilt)
            if self._replicated and (out := [p for p in self._pieces if p.home not in workers]):
                present = self._client.nthreads()  # a paused worker keeps its replica
                self._pieces = pieces + [piece for piece in out if piece.home in present]
            else:
                self._pieces = pieces
            self._threads = workers
            return pieces

    def _running(self) -> dict[str, int]:
        """A paused worker is given a moment to resume, if its rows would have to move."""
        stop = time.monotonic() + _workers.PAUSE_SECONDS
        while True:
            workers = _workers.at_least_one(self._client)
            out = {piece.home for piece in self._pieces} - workers.keys()
            if not out or self._replicated or time.monotonic() > stop:
                return workers
            if not out & self._client.nthreads().keys():
                return workers
            time.sleep(_workers.POLL_SECONDS / 5)

    def _placed(self, workers: dict[str, int]) -> list[_Piece]:
        """A home among these workers for all the rows. Pieces without a shard are to be built."""
        for home in sorted({p.home for p in self._pieces} & self._threads.keys() - workers.keys()):
            state = "is paused or retiring" if home in self._client.nthreads() else "has gone"
            warn(f"the Dask worker {home} {state}; going on with the others")
        if self._replicated:  # a worker that has joined takes a share of the queries
            built = {piece.home: piece for piece in self._pieces if piece.is_built}
            return [built.get(home) or _Piece(range(len(self._rows)), home) for home in workers]
        load: Counter[str] = Counter()
        for piece in self._pieces:
            load[piece.home] += len(piece.rows)
        pieces = []
        for piece in self._pieces:
            home = piece.home
            if home not in workers:
                home = min(workers, key=lambda worker: load[worker] / workers[worker])
                load[home] += len(piece.rows)
            stays = home == piece.home and piece.is_built
            pieces.append(piece if stays else _Piece(piece.rows, home))
        return pieces

    def _build(self, pieces: list[_Piece]) -> None:
        """A Dask array's rows are taken from a shard that has them, before they are recomputed.

        Dask hands the shard of a worker that retires to another, so only a death loses one.
        """
        held = {p.rows: p.shard for p in self._pieces if p.is_built} if self._graph else {}
        blocks = self._blocks({piece.rows for piece in pieces} - held.keys())
        for piece in pieces:
            if piece.rows in held:
                piece.shard = self._submit(piece.home, _workers.same, held[piece.rows])
                continue
            where = slice(piece.rows.start, piece.rows.stop)
            ids = self._ids[where]
            ids = ids if isinstance(ids, range) else self._send(ids, piece)
            groups = None if self._groups is None else self._send(self._groups[where], piece)
            build: Callable[..., Shard] = _shard_of_blocks
            sources = blocks[piece.rows]
            if not self._graph:
                build = _shard_of_rows
                sources = [self._send(np.ascontiguousarray(self._rows[where]), piece)]
            arguments = piece.rows, ids, self._recipe, groups, *sources
            piece.shard = self._submit(piece.home, build, *arguments)
        probes = [self._submit(p.home, Shard.read, p.shard, np.empty(0, np.intp)) for p in pieces]
        answers = self._answers(probes, pieces, list(held.values()))
        for piece in pieces:  # its probe's result may have come before the news of its own
            piece.shard.exception(_workers.PAUSE_SECONDS)
        self._checksums = agreed(self._checksums, *(answer.checksums for answer in answers))
        self._computed = {}

    def _blocks(self, spans: set[range]) -> dict[range, list[Any]]:
        """For each span, futures of blocks that hold its rows and no others."""
        needed = {rows: overlapping(list(self._graph), rows) for rows in spans}
        pairs = [(rows, each) for rows in spans for each in needed[rows]]
        self._compute([each for _, each in pairs])
        futures = {(rows, each): self._computed[each] for rows, each in pairs}
        if partial := [(r, e) for r, e in pairs if e.start < r.start or e.stop > r.stop]:
            crops = [dask.delayed(cropped)(rows, futures[rows, each]) for rows, each in partial]
            futures |= zip(partial, _workers.persist(self._client, crops), strict=True)
        return {rows: [futures[rows, each] for each in needed[rows]] for rows in spans}

    def _compute(self, spans: list[range]) -> None:
        done = {each: f for each, f in self._computed.items() if f.status == "finished"}
        if missing := [each for each in dict.fromkeys(spans) if each not in done]:
            futures = _workers.persist(self._client, [self._graph[each] for each in missing])
            self._computed = done | dict(zip(missing, futures, strict=True))

    def _send(self, array: HostArray, piece: _Piece, uses: int = 1) -> Any:
        if array.nbytes * uses <= _SMALL:
            return array
        try:
            return self._client.scatter(array, workers=[piece.home], hash=False)
        except KeyError:  # the scheduler's word for a worker that it does not know
            raise ConnectionError(f"{piece.home} has gone") from None

    def _submit(self, home: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._client.submit(function, *arguments, workers=[home], pure=False)
