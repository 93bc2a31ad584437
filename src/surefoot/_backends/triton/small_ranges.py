"""Launches `nearest_in_blocks`, for a store's ranges and for batches of problems."""

from typing import Any, NamedTuple

import numpy as np
import torch

from surefoot._backends.triton import transfer
from surefoot._backends.triton.card import Card
from surefoot._backends.triton.launcher import EXACT, Launcher, launch
from surefoot._backends.triton.nearest import UNSETTLED, nearest_in_blocks
from surefoot._protocols.batches import Batch, Settled
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Nearest, Ranges
from surefoot._util.arrays import HostArray, to_host

# With k at this share of the columns, about as many rows are listed as there are columns.
_MOST_K, _K_PER_COLUMN = 160, 5 / 8
# The error bound grows with the dimensions, and must stay a small part of a key.
_MOST_DIMS, _FEW_DIMS = 1 << 13, 8
# One program passes over so many values in about the time of the other path's launches.
_SHORT_RANGE_VALUES = 1 << 18
_WARPS_PER_PROCESSOR = 64
_NONE = np.empty(0, np.int64)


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
            self._latest[key] = self._plan(np.stack(runs), *key[1:], 1 << 62)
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
        starts, counts, listed = ranges
        first = np.flatnonzero(np.diff(starts, prepend=-1) | np.diff(counts, prepend=-1))
        runs = np.stack([first, np.diff(first, append=len(starts)), starts[first], counts[first]])
        if listed.nbytes > workspace // 2 or not counts.any():
            return None
        if (plan := self._plan(runs, measure, rows.shape[1], k, workspace // 2)) is None:
            return None
        if self._listed is None or self._listed[0] is not listed:
            self._listed = listed, transfer.upload(listed, self._card.device)
        return self._run(plan, queries, rows, self._listed[1], ids, k, 0)

    def _plan(
        self, runs: HostArray, measure: Measure, dims: int, k: int, workspace: int
    ) -> _Plan | None:
        """`runs` is as the kernel's blocks, but transposed, and with any number of queries each."""
        if k > _MOST_K or dims > _MOST_DIMS:
            return None
        dot = measure is Measure.PRODUCT or (measure.by_product and dims > _FEW_DIMS)
        card, shape = self._card, shape_for(dot, dims <= _FEW_DIMS, k, runs[1].mean())
        pieces = -(-runs[1] // shape.queries)
        blocks = np.repeat(runs.T, pieces, axis=0)
        done = (
            np.arange(len(blocks)) - np.repeat(pieces.cumsum() - pieces, pieces)
        ) * shape.queries
        blocks[:, 0] += done
        blocks[:, 1] = np.minimum(blocks[:, 1] - done, shape.queries)
        longest = int(blocks[:, 3].max())
        if (
            longest * dims > _SHORT_RANGE_VALUES
            and 4 * blocks[:, 3].sum() < longest * card.processors
        ):
            return None  # most of the card would be idle
        capacity = 4 * shape.columns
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
        if flag.item():
            return Settled(nearest, np.flatnonzero(to_host(nearest.ids[:, 0] == UNSETTLED.value)))
        self._unsettled = flag
        return Settled(nearest, _NONE)
