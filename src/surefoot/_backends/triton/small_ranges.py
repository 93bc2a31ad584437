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
from surefoot._protocols.batches import Batch, Settled
from surefoot._protocols.metrics import Measure, exact_keys, widen
from surefoot._protocols.search import Nearest, Ranges
from surefoot._util.arrays import HostArray, to_host

# With k at this share of the columns, about as many rows are listed as there are columns.
_MOST_K, _K_PER_COLUMN = 160, 5 / 8
_FEW_DIMS = 8
# NumPy checks a kernel's first answers in a range of at most so many values.
_CHECKED_VALUES = 1 << 21
_WARPS_PER_PROCESSOR = 64
_NONE = np.empty(0, np.int64)
_proven: set[Hashable] = set()


class Shape(NamedTuple):
    """Measured with benchmarks/batches.py on an H100."""

    queries: int
    columns: int
    warps: int


def shape_for(dot: bool, few_dims: bool, k: int, sharing: float) -> Shape:
    """`sharing` is how many queries a range has, on average."""
    columns = max(64, 1 << (int(k / _K_PER_COLUMN) - 1).bit_length())
    if dot and sharing > 16:
        return Shape(4096 // columns, columns, 4)
    return Shape(4 if few_dims and not dot else 16, columns, columns // 64)


class _Plan(NamedTuple):
    blocks: torch.Tensor
    block_count: int
    programs: int
    scratch: int
    options: dict[str, Any]


class SmallRanges:
    """Use it under `Card.in_use`. A method returns None for work that the kernel does not suit."""

    def __init__(self, card: Card) -> None:
        self._card = card
        # On AMD cards the choice of binary follows the tensors' sizes.
        self._launch = launch if torch.version.hip else Launcher()
        self._unsettled: torch.Tensor | None = None
        self._latest: dict[tuple[Batch, Measure, int, int], _Plan | None] = {}
        self._listed: tuple[HostArray, torch.Tensor] | None = None

    def in_batch(
        self,
        rows: torch.Tensor,
        queries: torch.Tensor | None,
        batch: Batch,
        measure: Measure,
        k: int,
    ) -> Settled | None:
        wanted = k + (queries is None)
        if (key := (batch, measure, rows.shape[1], wanted)) not in self._latest:
            runs = (
                batch.query_edges[:-1],
                batch.query_counts,
                batch.row_edges[:-1],
                batch.row_counts,
            )
            if len(self._latest) >= 16:
                self._latest.clear()
            self._latest[key] = self._plan(np.stack(runs, 1), *key[1:], 1 << 62)
        if (plan := self._latest[key]) is None:
            return None
        return self._run(
            plan, rows if queries is None else queries, rows, None, None, k, wanted - k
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
        if (plan := self._plan(runs_of(ranges), measure, rows.shape[1], k, room)) is None:
            return None
        if self._listed is None or self._listed[0] is not listed:
            self._listed = listed, transfer.upload(listed, self._card.device)
        return self._run(plan, queries, rows, self._listed[1], ids, k, 0)

    def _plan(
        self, runs: HostArray, measure: Measure, dims: int, k: int, workspace: int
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
            "DOT": ("tf32x3" if card.splits_float32 else "ieee") if dot else None,
            "QUERIES": shape.queries,
            "COLUMNS": shape.columns,
            "CAPACITY": capacity,
            "PAIRS": max(shape.queries, 32 * shape.warps) if card.memory else 32 * shape.queries,
            "num_warps": shape.warps,
            "num_stages": 1,
            **EXACT,
        }
        table = transfer.upload(blocks, card.device)
        return _Plan(table, len(blocks), programs, words * programs, options)

    def _run(
        self,
        plan: _Plan,
        queries: torch.Tensor,
        rows: torch.Tensor,
        listed: torch.Tensor | None,
        ids: torch.Tensor | None,
        k: int,
        skips_own: int,
    ) -> Settled:
        empty, (count, dims) = self._card.empty, queries.shape
        nearest = Nearest(empty(count, k, dtype=torch.float64), empty(count, k, dtype=torch.int64))
        # The flag is used again while it stays clear, which saves a launch.
        flag, self._unsettled = self._unsettled, None
        if flag is None:
            flag = torch.zeros(1, dtype=torch.int32, device=self._card.device)
        self._launch(
            nearest_in_blocks,
            (plan.programs,),
            *(queries, rows, listed, ids, plan.blocks, empty(plan.scratch, dtype=torch.int64)),
            *(*nearest, flag, plan.block_count, dims, queries.stride(0), rows.stride(0)),
            *(k, skips_own),
            **plan.options,
        )
        unsettled = _NONE
        if flag.item():
            unsettled = np.flatnonzero(to_host(nearest.ids[:, 0] == UNSETTLED.value))
        else:
            self._unsettled = flag
        variant = self._card.device, queries.dtype, rows.dtype, ids is None, *plan.options.values()
        if variant not in _proven and self._proves(
            plan, queries, (rows, listed, ids), nearest, skips_own
        ):
            _proven.add(variant)
        return Settled(nearest, unsettled)

    def _proves(
        self, plan: _Plan, queries: torch.Tensor, stored: Any, nearest: Nearest, skips_own: int
    ) -> bool:
        """Compare some answers with NumPy's. False if none can be, and an error if one differs."""
        (rows, listed, ids), blocks = stored, to_host(plan.blocks)
        lengths = blocks[:, 3] * (blocks[:, 3] * rows.shape[1] <= _CHECKED_VALUES)
        if not lengths.any():
            return False
        first, size, start, count = blocks[lengths.argmax()].tolist()
        where = slice(start, start + count) if listed is None else listed[start : start + count]
        measure, compared = Measure(plan.options["MEASURE"]), False
        names = np.arange(count) if ids is None else to_host(ids[where])
        for at in {first, first + size // 2, first + size - 1}:
            keys, found = (to_host(each[at]) for each in nearest)
            if found[0] == UNSETTLED.value:
                continue
            vectors = (widen(to_host(each), measure) for each in (queries[at], rows[where]))
            exact = exact_keys(next(vectors), next(vectors), measure)
            order = np.lexsort((names, exact))
            order = (order[order != at - start] if skips_own else order)[: len(keys)]
            if (found[: len(order)] != names[order]).any() or (
                keys[: len(order)] != exact[order]
            ).any():
                raise DeviceFaultError(
                    f"{self._card.device} got a small problem's neighbours wrong"
                )
            compared = True
        return compared
