"""Launches the walk through a k-d tree that the host has built: with the formula, or in float32."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from surefoot._backends.gpu_common.float32_tree import HEADS, Float32TreeStore, Job, Sent
from surefoot._backends.gpu_common.tree import (
    STEP_SECONDS,
    WORST_CASE,
    Counted,
    DeviceTree,
    DeviceTreeStore,
    Walk,
    Walked,
)
from surefoot._backends.host import choose_kernel
from surefoot._backends.host_tree import build_host_tree
from surefoot._backends.opencl import sources
from surefoot._backends.opencl.card import Card, CardArray, Scratch
from surefoot._backends.opencl.host_store import HostRankedStore
from surefoot._backends.opencl.memory import Memory
from surefoot._backends.opencl.micro_kernels import CDNA, micro_kernel_for, nvidia_capability
from surefoot._backends.opencl.ranking import FLOAT64_COST
from surefoot._backends.opencl.scans import Scans
from surefoot._backends.opencl.store import CardStore
from surefoot._protocols.hosting import LocalHost
from surefoot._protocols.metrics import Measure, widen
from surefoot._protocols.pruning import LEAF_ROWS
from surefoot._protocols.search import Nearest, Within
from surefoot._util.arrays import HostArray, as_positions

# For each value that a step reads, with its share of the list's upkeep.
_FLOAT32_COST = 8
_OPERATIONS_PER_PAIR = 4


class CardTreeStore(DeviceTreeStore, CardStore):
    def __init__(
        self, rows: CardArray, scans: Scans, ids: HostArray | range, measure: Measure
    ) -> None:
        super().__init__(rows, scans, ids, measure)
        self._given_ids = ids

    def build_tree(self) -> None:
        arguments = (self._given_ids, self._measure, self._scratch, self._confined)
        self._device_tree = OpenCLTree(self.rows, *arguments)


class HostRankedTreeStore(Float32TreeStore, HostRankedStore):
    def build_tree(self) -> None:
        self._host = LocalHost(SimpleNamespace(walker=OpenCLWalker(self._card, self._scratch)))
        super().build_tree()


class OpenCLWalker:
    """A `gpu_common.float32_tree.Walker`."""

    def __init__(self, card: Card, scratch: Scratch) -> None:
        self._card, self._scratch = card, scratch
        device = card.runtime.device
        self._float64_cost = _FLOAT32_COST if _has_quick_float64(device) else FLOAT64_COST
        self.buffer, self.write = card.allocate, card.transfers.write

    def walk(self, tree: Sent, job: Job, block: HostArray, out: Sequence[HostArray] = ()) -> None:
        """A job in float64 writes its lists' keys and ids to `out`."""
        card, scratch, words = self._card, self._scratch, job.words(block)
        kernel = card.compiler.build(sources.walking(job.dims, tree.measure, job.float64))["walk"]
        written = [scratch.take(each.nbytes) for each in (words, *out)]
        arguments = (
            *(tree.leaves, tree.nodes, tree.tags, *tree.params().values()),
            *(scratch.holding(job.points(block)), scratch.holding(job.asks(block)), job.queries),
            *(job.listed > 0, job.inside, job.most_steps, job.nonce, *[*written, None, None][:3]),
        )
        values = job.most_steps * LEAF_ROWS * job.dims
        cost = values * (self._float64_cost if job.float64 else _FLOAT32_COST) / WORST_CASE
        card.runtime.launch_threads(kernel, job.queries, cost, arguments)
        for memory, array in zip(written, (words, *out), strict=True):
            card.transfers.read(memory, [array])


class OpenCLTree(DeviceTree):
    """The device gets the native core's own arrays, and its lists are answers."""

    batch, threads = 1 << 18, 3

    def __init__(
        self,
        rows: CardArray,
        ids: HostArray | range,
        measure: Measure,
        scratch: Scratch,
        confined: bool,
    ) -> None:
        self._card = card = rows.card
        tree = build_host_tree(choose_kernel(), rows[:], as_positions(ids), measure)
        super().__init__(tree.stored_rows(), rows.shape[1], scratch.workspace if confined else None)
        self.step_pairs = step_pairs(card)
        self._walker = OpenCLWalker(card, scratch)
        self._sent = Sent(len(rows), measure, card.upload(tree.leaves), card.upload(tree.nodes))
        card.runtime.wait()  # memory is taken at its first use

    def _place_tags(self, tags: HostArray) -> Memory:
        return self._card.upload(tags)

    def _empty(self, count: int, k: int) -> Nearest:
        return Nearest(np.empty((count, k)), np.empty((count, k), np.int64))

    def _bytes(self, listed: Any) -> Any:
        """With an eighth more, as the pool rounds sizes up."""
        return 9 * (self.dims + 1) + 5 * (4 + HEADS) + 18 * listed

    def _nearest(self, walk: Walk, out: Nearest) -> Walked:
        counted = self._run(walk, out.keys.shape[1], out)
        return Walked(np.flatnonzero(counted.steps == 0), int(counted.leaves.sum()))

    def _count(self, walk: Walk) -> Counted:
        return self._run(walk, 0, ())

    def _within(self, walk: Walk, counts: HostArray) -> tuple[Within, HostArray]:
        found = Within(counts, np.empty(counts.sum()), np.empty(counts.sum(), np.int64))
        return found, np.flatnonzero(self._run(walk, counts, found[1:]).rows != counts)

    def _run(self, walk: Walk, sizes: int | HostArray, out: Sequence[HostArray]) -> Counted:
        job, queries = Job.of(walk, sizes, float64=True), walk.queries
        if self._sent.measure is Measure.CHORD:
            queries = widen(queries, Measure.CHORD)
        points = job.points(block := np.empty(job.size, np.uint8))
        points[:-1], points[-1] = queries.T, walk.limits
        job.write_asks(block, walk, sizes, self._sent.measure)
        self._walker.walk(self._sent._replace(tags=walk.tags), job, block, out)
        job.check(block)
        return Counted(*job.words(block).view(np.int32).reshape(HEADS, -1)[:-2])


def step_pairs(card: Card) -> float:
    return card.runtime.rate * STEP_SECONDS / _OPERATIONS_PER_PAIR


def _has_quick_float64(device: Any) -> bool:
    """As NVIDIA's and AMD's cards for data centres have, from the P100 to the B200."""
    major, minor = nvidia_capability(device)
    return (6 <= major <= 10 and not minor) or micro_kernel_for(device, lambda: False) is CDNA
