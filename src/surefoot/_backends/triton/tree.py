"""A k-d tree that is built on the card by sorting, and the launches that search it."""

from typing import Any

import numpy as np
import torch

from surefoot._backends.gpu_common.tree import (
    Counted,
    DeviceTree,
    DeviceTreeStore,
    Walk,
    Walked,
    in_groups,
    level_sizes,
    of_children,
)
from surefoot._backends.triton import transfer, tree_kernels
from surefoot._backends.triton.all_pairs import AllPairsStore
from surefoot._backends.triton.card import Card, cdiv
from surefoot._backends.triton.launcher import EXACT, launch
from surefoot._protocols.metrics import Measure
from surefoot._protocols.pruning import LEAF_ROWS, TREE_LIST, tree_list
from surefoot._protocols.search import Nearest, Within
from surefoot._util.arrays import HostArray

# A step takes a thread 4 us, and the scan does 3e12 pairs a second in 3 dimensions (H200).
STEP_PAIRS = 1e7
# For each dimension, a step takes a busy processor this long (H200). Cards for games have far fewer
# float64 units. A launch is sized for all its threads giving up, and usually takes far less.
_STEP_SECONDS, _SLOW_FLOAT64, _LAUNCH_SECONDS = 5e-9, 12, 0.2
# Each length of a list is a kernel to compile. A self-search asks for one more than its k.
_SLOTS = (2, 6, 11, 17, TREE_LIST)
# A thread reads so many rows of a leaf at once. With 8 it has too few registers, and takes 1.4
# times as long (benchmarks/gpu_trees.py, H200).
_LANES, _LOADED_BYTES, _PIECE = 32, 16, 4
# The interpreter takes as long for many lanes as for few.
_INTERPRETED_LANES = 1024
_UNIT_ROWS = 128
# From the leaves up, a node is cut into so many slabs at once, and then into the last number.
_SLABS = (2, 2, 2, 4, 4, 8)
# Fewer queries share too few leaves to repay a sort.
_WORTH_SORTING = 1 << 14
_HELD_BY_FLOAT32 = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int16,
    torch.int8,
    torch.uint8,
)


def tree_bytes(dims: int) -> int:
    """For each row, while the tree is built: three copies of it, and a sort's keys and places."""
    return 3 * 8 * dims + 64


class TritonTreeStore(DeviceTreeStore, AllPairsStore):
    def __init__(
        self, card: Card, rows: torch.Tensor, ids: HostArray | range, measure: Measure
    ) -> None:
        super().__init__(card, rows, ids, measure)
        self._id_range = ids if isinstance(ids, range) else None

    def build_tree(self) -> None:
        ids, workspace = self._id_range or self._ids, self._cap if self.confined else None
        self._device_tree = TritonTree(self.card, self.rows, ids, Measure(self.measure), workspace)


class TritonTree(DeviceTree):
    batch, step_pairs = 1 << 22, STEP_PAIRS

    def __init__(
        self,
        card: Card,
        rows: torch.Tensor,
        ids: torch.Tensor | range,
        measure: Measure,
        workspace: int | None,
    ) -> None:
        self._card, self._rows, self._measure = card, rows, measure
        count, dims = rows.shape
        with card.in_use():
            narrow = rows.dtype in _HELD_BY_FLOAT32 and measure is not Measure.CHORD
            points, by_id = rows.float() if narrow else self._widened(rows), None
            self._ids, self._first_id = card.empty(1, dtype=torch.int64), -1
            if isinstance(ids, range):
                self._first_id = ids.start
            else:
                self._ids, by_id = ids.sort()
                points = points[by_id]
            columns, ranks = _in_tree_order(points)
            del points
            super().__init__(ranks if by_id is None else by_id[ranks].int(), dims, workspace)
            columns, ranks = in_groups(columns, LEAF_ROWS), in_groups(ranks, LEAF_ROWS)
            self._leaves = columns.transpose(0, 1).contiguous()
            boxes = [of_children(columns, reduce) for reduce in (torch.amin, torch.amax)]
            self._boxes = torch.cat(boxes).transpose(0, 1).contiguous()
            self._ranks = torch.cat([ranks.flatten(), of_children(ranks, torch.amin).flatten()])
            sizes = level_sizes(count)
            levels = np.stack([np.cumsum([0, *sizes[1:-1]]), sizes[:-1]], axis=1)
            self._levels = transfer.upload(levels, card.device, np.int32)
            transfer.wait(card.device)  # the next search may be on another stream

    def _tags(self, allowed: HostArray | None, groups: HostArray | None) -> Any:
        with self._card.in_use():
            return super()._tags(allowed, groups)

    def _place_tags(self, tags: torch.Tensor) -> torch.Tensor:
        transfer.wait(self._card.device)
        return tags

    def _empty(self, count: int, k: int) -> Nearest:
        with self._card.in_use():
            return self._pairs(count, k)

    def _most_queries(self, most_steps: int) -> int:
        card = self._card
        each = most_steps * self.dims * _STEP_SECONDS * (1 if card.hopper else _SLOW_FLOAT64)
        return min(self.batch, card.processors * max(4 * _LANES, int(_LAUNCH_SECONDS / each)))

    def _bytes(self, listed: Any) -> Any:
        return 8 * self.dims + 80 + 16 * listed

    def _nearest(self, walk: Walk, out: Nearest) -> Walked:
        with self._card.in_use():
            _, steps, leaves = self._launch(walk, out.keys.shape[1], None, out)
            settled, read = torch.stack([steps.count_nonzero(), leaves.sum()]).tolist()
            if settled == len(steps):
                return Walked(np.empty(0, np.intp), read)
            return Walked(transfer.download((steps == 0).nonzero()[:, 0]), read)

    def _count(self, walk: Walk) -> Counted:
        with self._card.in_use():
            return Counted(*transfer.download(self._launch(walk, 0, None, Nearest(None, None))))

    def _within(self, walk: Walk, counts: HostArray) -> tuple[Within, HostArray]:
        with self._card.in_use():
            offsets = transfer.upload(np.append(0, np.cumsum(counts)), self._card.device)
            out = self._pairs(int(counts.sum()))
            listed = self._launch(walk, TREE_LIST, offsets, out)[0]
            failed = transfer.download((listed != offsets.diff()).nonzero()[:, 0])
            return Within(counts, *map(transfer.download, out)), failed

    def _pairs(self, *shape: int) -> Nearest:
        return Nearest(*(self._card.empty(*shape, dtype=t) for t in (torch.float64, torch.int64)))

    def _widened(self, rows: torch.Tensor) -> torch.Tensor:
        if self._measure is not Measure.CHORD:
            return rows.double().contiguous()
        out = self._card.empty(*rows.shape, dtype=torch.float64)
        arguments = (rows, *rows.shape, rows.stride(0), out, _UNIT_ROWS)
        launch(tree_kernels.unit_vectors, (cdiv(len(rows), _UNIT_ROWS),), *arguments, **EXACT)
        return out

    def _launch(
        self, walk: Walk, k: int, offsets: torch.Tensor | None, out: Nearest
    ) -> torch.Tensor:
        """Returns a `Counted`. With k at 0 it only counts."""
        device, count, top = self._card.device, len(walk.queries), len(self._levels) - 1
        queries, lanes = self._widened(walk.queries), _LANES
        if interpreted := not self._card.memory:
            lanes = min(_INTERPRETED_LANES, 1 << count.bit_length())
        grid, run = (cdiv(count, lanes),), _LOADED_BYTES // self._leaves.itemsize
        shape = {"DIMS": self.dims, "MEASURE": int(self._measure), "LANES": lanes, "RUN": run}
        if count < _WORTH_SORTING:
            order = torch.arange(count, dtype=torch.int32, device=device)
        elif walk.queries.data_ptr() == self._rows.data_ptr() and count == len(self.order):
            order = self.order
        else:
            homes = self._card.empty(count, dtype=torch.int32)
            arguments = (queries, count, self._boxes, self._levels, top, homes)
            launch(tree_kernels.locate, grid, *arguments, **shape, num_warps=1, **EXACT)
            order = homes.argsort().int()
        if isinstance(walk.limits, float):
            limits = queries.new_full((count,), walk.limits)
        else:
            limits = transfer.upload(walk.limits, device)
        named, tags = self._ranks, (0, self._ranks) if walk.tags is None else (1, walk.tags)
        if walk.named is not None:
            named = transfer.upload(walk.named, device, np.int32)
        elif walk.tags is not None:
            named = order.new_full((count,), -1)
        counted = order.new_zeros(len(Counted._fields), count)
        launch(
            tree_kernels.walk,
            grid,
            *(queries, order, count, limits, named, int(walk.inside), *tags, walk.most_steps),
            *((max(k, 1), self._ids) if offsets is None else (0, offsets)),
            *(self._leaves, self._boxes, self._ranks, self._levels),
            *(len(self.order), top, self._ids, self._first_id, *out, counted),
            **shape,
            SLOTS=k and next((slots for slots in _SLOTS if slots >= tree_list(k)), _SLOTS[-1]),
            PIECE=LEAF_ROWS if interpreted else _PIECE,
            num_warps=1,
            **EXACT,
        )
        return counted


def _in_tree_order(points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The points as (dims, rows), and where each was. Copies of a point keep their order.

    From the root down, each node is sorted along its widest side.
    """
    count, dims = points.shape
    spans = [LEAF_ROWS]
    while spans[-1] < count:
        spans.append(spans[-1] * _SLABS[min(len(spans), len(_SLABS)) - 1])
    moves = points[:, int((points.amax(0) - points.amin(0)).argmax())].argsort(stable=True)
    columns, places = points.T[:, moves], moves.int()
    for span in reversed(spans[1:-1]):
        nodes = in_groups(columns[:, :count], span)
        lows, highs = nodes.aminmax(dim=2)
        widest = (highs - lows).argmax(0)
        values = nodes.gather(0, widest[None, :, None].expand(1, -1, span))[0]
        values.view(-1)[count:] = torch.inf
        moves = values.argsort(stable=True)
        columns = nodes.gather(2, moves.expand(dims, -1, -1)).view(dims, -1)
        places = in_groups(places[:count], span).gather(1, moves).view(-1)
    return columns[:, :count], places[:count]
