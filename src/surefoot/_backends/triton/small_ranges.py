"""Launches `nearest_in_blocks`, for a store's ranges and for batches of problems."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from surefoot._backends.ranges import MOST_NARROWED_DIMS, blocks_of, runs_of
from surefoot._backends.triton import transfer
from surefoot._backends.triton.card import Card
from surefoot._backends.triton.launcher import EXACT, Launcher, launch
from surefoot._backends.triton.nearest import UNSETTLED, nearest_in_blocks
from surefoot._errors import DeviceFaultError
from surefoot._protocols.backend import CompileError
from surefoot._protocols.batches import Batch, Settled
from surefoot._protocols.metrics import Measure, Metric, exact_keys, widen
from surefoot._protocols.search import Nearest, Ranges
from surefoot._util.arrays import HostArray, to_host
from surefoot._util.failures import warn

# With k at this share of the columns, about as many rows are listed as there are columns.
_MOST_K, _K_PER_COLUMN = 160, 5 / 8
_FEW_DIMS = 8
# NumPy checks a kernel's first answers in a range of at most so many values.
_CHECKED_VALUES = 1 << 21
_WARPS_PER_PROCESSOR, _MOST_PLANS = 64, 16
_NONE = np.empty(0, np.int64)
_proven: set[Hashable] = set()
_uncompiled: set[Hashable] = set()


class Shape(NamedTuple):
    """Measured with benchmarks/batches.py on an H200."""

    queries: int
    columns: int
    warps: int
    registers: int | None = None
    """A cap for NVIDIA's compiler, which spends them on the rare steps at the cost of occupancy."""


def shape_for(dot: bool, few_dims: bool, k: int, sharing: float) -> Shape:
    """`sharing` is how many queries a range has, on average."""
    columns = max(64, 1 << (int(k / _K_PER_COLUMN) - 1).bit_length())
    if dot and sharing > 16:
        return Shape(4096 // columns, columns, 4)
    if few_dims and not dot:
        return Shape(8, columns, columns // 64, 128)
    return Shape(16, columns, columns // 64)


class _Plan(NamedTuple):
    blocks: torch.Tensor
    block_count: int
    programs: int
    scratch: int
    options: dict[str, Any]


class _Job(NamedTuple):
    """See the kernel's parameters."""

    queries: torch.Tensor
    rows: torch.Tensor
    listed: torch.Tensor | None
    ids: torch.Tensor | None
    k: int
    skips_own: int = 0


class SmallRanges:
    """Use it under `Card.in_use`. A method returns None for work that the kernel does not suit."""

    def __init__(self, card: Card) -> None:
        self._card = card
        # On AMD cards the choice of binary follows the tensors' sizes.
        self._launch = launch if torch.version.hip else Launcher()
        self._clear_flag: torch.Tensor | None = None
        self._plans: dict[tuple[Batch, Measure, int, int, bool], _Plan] = {}
        self._listed: tuple[HostArray, torch.Tensor] | None = None

    def in_batch(
        self, rows: torch.Tensor, queries: torch.Tensor | None, batch: Batch, metric: Metric, k: int
    ) -> Settled | None:
        skips_own, roots = int(queries is None), metric.name == "euclidean"
        key = batch, metric.measure, rows.shape[1], k + skips_own, roots
        if (plan := self._plans.get(key)) is None:
            asking = batch.query_edges[:-1], batch.query_counts
            runs = np.stack([*asking, batch.row_edges[:-1], batch.row_counts], 1)
            if not batch.pairs or (plan := self._plan(runs, *key[1:], 1 << 62)) is None:
                return None
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        job = _Job(rows if queries is None else queries, rows, None, None, k, skips_own)
        found = self._run(plan, job)
        if roots or found is None:
            return found
        return found._replace(
            nearest=Nearest(metric.distances(found.nearest.keys), found.nearest.ids)
        )

    def in_ranges(
        self,
        rows: torch.Tensor,
        ids: torch.Tensor,
        measure: Measure,
        queries: torch.Tensor,
        ranges: Ranges,
        k: int,
        workspace: int,
    ) -> Settled | None:
        listed = ranges.rows
        room = workspace - listed.nbytes - 16 * k * len(queries)
        if (plan := self._plan(runs_of(ranges), measure, rows.shape[1], k, False, room)) is None:
            return None
        if self._listed is None or self._listed[0] is not listed:
            self._listed = listed, transfer.upload(listed, self._card.device)
        return self._run(plan, _Job(queries, rows, self._listed[1], ids, k))

    def _plan(
        self, runs: HostArray, measure: Measure, dims: int, k: int, roots: bool, workspace: int
    ) -> _Plan | None:
        if k > _MOST_K or dims > MOST_NARROWED_DIMS:
            return None
        dot = measure is Measure.PRODUCT or (measure.by_product and dims > _FEW_DIMS)
        card, shape = self._card, shape_for(dot, dims <= _FEW_DIMS, k, runs[:, 1].mean())
        if (blocks := blocks_of(runs, shape.queries, dims, card.processors)) is None:
            return None
        capacity = 2 * shape.columns
        words = 2 * capacity * shape.queries
        programs = min(len(blocks), card.processors * _WARPS_PER_PROCESSOR // shape.warps)
        room = card.workspace(min(8 * words * programs + blocks.nbytes, workspace)) - blocks.nbytes
        if (programs := room // (8 * words)) < 1:
            return None
        options = {
            "MEASURE": int(measure),
            "FEW": dims if dims <= _FEW_DIMS and not dot else 0,
            "DOT": ("tf32x3" if card.has_tf32 else "ieee") if dot else None,
            "QUERIES": shape.queries,
            "COLUMNS": shape.columns,
            "CAPACITY": capacity,
            # The interpreter takes as long for any size.
            "PAIRS": 32 * (shape.warps if card.memory else shape.queries),
            "ROOTS": roots,
            "num_warps": shape.warps,
            "num_stages": 1,
            **({"maxnreg": shape.registers} if card.has_tf32 else {}),
            **EXACT,
        }
        table = transfer.upload(blocks, card.device)
        return _Plan(table, len(blocks), programs, words * programs, options)

    def _run(self, plan: _Plan, job: _Job) -> Settled | None:
        empty, queries, rows = self._card.empty, job.queries, job.rows
        count, dims = queries.shape
        keys, ids = empty(count, job.k, dtype=torch.float64), empty(count, job.k, dtype=torch.int64)
        # The flag is used again while it stays clear, which saves a launch.
        flag, self._clear_flag = self._clear_flag, None
        if flag is None:
            flag = torch.zeros(1, dtype=torch.int32, device=self._card.device)
        variant = self._card, queries.dtype, rows.dtype, job.ids is None, *plan.options.values()
        if _uncompiled and variant in _uncompiled:
            return None
        try:
            self._launch(
                nearest_in_blocks,
                (plan.programs,),
                *(*job[:4], plan.blocks, empty(plan.scratch, dtype=torch.int64), keys, ids, flag),
                *(plan.block_count, dims, queries.stride(0), rows.stride(0), *job[4:]),
                **plan.options,
            )
        except CompileError as error:
            _uncompiled.add(variant)
            warn(f"{error}; small problems and groups take a slower way")
            return None
        nearest = Nearest(keys, ids)
        if variant not in _proven and self._proves(plan, job, nearest):
            _proven.add(variant)
        if flag.item():
            return Settled(nearest, np.flatnonzero(to_host(ids[:, 0] == UNSETTLED.value)))
        self._clear_flag = flag
        return Settled(nearest, _NONE)

    def _proves(self, plan: _Plan, job: _Job, nearest: Nearest) -> bool:
        """Compare some answers with NumPy's. False if none can be, and an error if one differs."""
        blocks, measure = to_host(plan.blocks), Measure(plan.options["MEASURE"])
        lengths = blocks[:, 3] * (blocks[:, 3] * job.rows.shape[1] <= _CHECKED_VALUES)
        first, size, start, count = blocks[lengths.argmax()].tolist()
        asked = to_host(nearest.ids[first : first + size, 0] != UNSETTLED.value).nonzero()[0]
        if not lengths.any() or not len(asked):
            return False
        span = slice(start, start + count)
        where = span if job.listed is None else job.listed[span]
        names = np.arange(count) if job.ids is None else to_host(job.ids[where])
        rows = widen(to_host(job.rows[where]), measure)
        for at in set((first + asked[[0, len(asked) // 2, -1]]).tolist()):
            exact = exact_keys(widen(to_host(job.queries[at]), measure), rows, measure)
            order = np.lexsort((names, exact))
            order = (order[order != at - start] if job.skips_own else order)[: job.k]
            keys, ids = (to_host(each[at, : len(order)]) for each in nearest)
            expected = np.sqrt(exact[order]) if plan.options["ROOTS"] else exact[order]
            if (ids != names[order]).any() or (keys != expected).any():
                raise DeviceFaultError(f"{self._card.device} got a query's neighbours wrong")
        return True
