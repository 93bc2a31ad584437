"""The search of a k-d tree on a GPU, but for its kernel.

The tree has the native core's shape (csrc/pruning/tree.h). Each thread takes one query, and goes
depth first, to the nearest box first. A *step* visits a node or a leaf. A *pass* starts at the
root, and finds the next TREE_LIST rows by (key, id), or fewer. So a thread holds one short list
whatever k is. A radius search counts each query's rows, and then asks for so many.

A thread gives up after a given number of steps, which bounds the time of a launch.
"""

import contextvars
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from surefoot._protocols.pruning import (
    FANOUT,
    LEAF_ROWS,
    MOST_TREE_DIMS,
    TREE_LIST,
    TreeAnswer,
    TreeRequest,
    most_tree_steps,
    tree_steps,
)
from surefoot._protocols.search import Nearest, Within
from surefoot._util.arrays import Array, HostArray, beside, join, namespace, take

_T = TypeVar("_T")

NO_ROWS, MIXED = -2, -3
"""A row's *tag* is its group, or NO_ROWS if it is not allowed. A box's is the one group of its
allowed rows, or one of these. Without groups, all rows are in group 0."""
STEP_SECONDS = 4e-6
"""For one thread (H200). A smaller card has fewer threads, but hardly slower ones."""
WORST_CASE = 4
"""If all its threads gave up, a launch might take so many times as long as a scan's. Usually they
need under a quarter of their steps, and a launch of fewer threads would leave the card idle."""
WALK_THREADS = 64
WALK_CONSTANTS = {
    "THREADS": WALK_THREADS,
    "LEAF": LEAF_ROWS,
    "FANOUT": FANOUT,
    "FANOUT_BITS": FANOUT.bit_length() - 1,
    "LEVELS": 9,  # for 2^31 rows
    "LIST": TREE_LIST,
}
_FEWEST_ROWS = 1024
# Nearly all queries take under this many times the usual steps, or under twice as many and so many
# spare ones. The rest get as much more again.
_STEP_GROWTH, _SPARE_STEPS = 8, 1500
# A step takes about as long as reading so many rows, since a node comes with each few leaves.
_ROWS_PER_STEP = 8


class Walk(NamedTuple):
    """What one launch is asked."""

    queries: Array
    limits: HostArray | float
    named: HostArray | None
    inside: bool
    """A tag passes if it is MIXED, or is not NO_ROWS and `(tag == named) == inside`."""
    tags: Any
    """From `_place_tags`, or None if all rows pass."""
    most_steps: int

    def of(self, some: slice | HostArray) -> "Walk":
        queries = self.queries[some] if isinstance(some, slice) else take(self.queries, some)
        limits = self.limits if isinstance(self.limits, float) else self.limits[some]
        named = None if self.named is None else self.named[some]
        return self._replace(queries=queries, limits=limits, named=named)


class Walked(NamedTuple):
    unsettled: HostArray
    """Ascending positions."""
    leaves: int
    """Those that the settled queries read, in all."""


class Counted(NamedTuple):
    """(m,) each. All are 0 for a query that gave up."""

    rows: HostArray
    steps: HostArray
    leaves: HostArray


def tree_rows(dims: int) -> int:
    """As in `Limits`."""
    return max(_FEWEST_ROWS, 2 * LEAF_ROWS << dims) if dims <= MOST_TREE_DIMS else 0


def level_sizes(rows: int) -> list[int]:
    """How many leaves there are, and then how many nodes on each level, up to the root."""
    sizes = [-(-rows // LEAF_ROWS)]
    while len(sizes) == 1 or sizes[-1] > 1:
        sizes.append(-(-sizes[-1] // FANOUT))
    return sizes


def in_groups(values: Array, size: int) -> Array:
    """The last axis as (groups, size). A short group repeats its last value."""
    *rest, count = values.shape
    if missing := -count % size:
        last = namespace(values).broadcast_to(values[..., -1:], (*rest, missing))
        values = join([values, last], axis=-1)
    return values.reshape(*rest, -1, size)


def of_children(leaves: Array, reduce: Callable[..., Array]) -> Array:
    """From (..., leaves, LEAF_ROWS) to (..., nodes, FANOUT), by `amin` or `amax`."""
    levels = [in_groups(reduce(leaves, -1), FANOUT)]
    while levels[-1].shape[-2] > 1:
        levels.append(in_groups(reduce(levels[-1], -1), FANOUT))
    return join(levels, axis=-2)


def tags_of(order: Array, allowed: HostArray | None, groups: HostArray | None) -> Array:
    """Those of the rows at these positions, in whole leaves, and then of each node's children."""
    xp = namespace(order)
    stored = np.zeros(len(order), np.int32) if groups is None else groups
    if allowed is not None:
        stored = np.where(allowed, stored, np.int32(NO_ROWS))
    rows = in_groups(beside(stored, order)[order], LEAF_ROWS)
    highest = of_children(rows, xp.amax)
    lowest = of_children(xp.where(rows == NO_ROWS, np.iinfo(np.int32).max, rows), xp.amin)
    children = xp.where(lowest < highest, MIXED, highest)
    return join([rows.reshape(-1), children.reshape(-1)])


class DeviceTree(ABC):
    """A subclass launches the kernel. Thread-safe."""

    batch: int
    """The most queries that are on the device at once."""
    threads = 1
    """How many launches to prepare and to finish at once, where the host has much of the work."""
    step_pairs: float
    """As in `Limits.tree_step_pairs`."""

    def __init__(self, order: Array, dims: int, workspace: int | None) -> None:
        """`order` has the stored row at each place. `workspace` is from `Store.confine`."""
        self.order, self.dims, self._workspace = order, dims, workspace
        self._tagged: tuple[HostArray | None, HostArray | None, Any] = None, None, None

    @abstractmethod
    def _place_tags(self, tags: Array) -> Any: ...

    @abstractmethod
    def _empty(self, count: int, k: int) -> Nearest: ...

    @abstractmethod
    def _bytes(self, listed: Any) -> Any:
        """The scratch on the device for a query that lists so many rows, or for each of some."""

    @abstractmethod
    def _nearest(self, walk: Walk, out: Nearest) -> Walked: ...

    @abstractmethod
    def _count(self, walk: Walk) -> Counted: ...

    @abstractmethod
    def _within(self, walk: Walk, counts: HostArray) -> tuple[Within, HostArray]:
        """For queries with so many rows each. Those that list another number are given too."""

    def nearest(self, queries: Array, request: TreeRequest, k: int) -> TreeAnswer[Nearest]:
        answer, leaves = self._empty(len(queries), k), 0

        def attempt(walk: Walk, positions: HostArray | None) -> HostArray:
            nonlocal leaves
            count = len(walk.queries)
            out = answer if positions is None else self._empty(count, k)

            def launch(part: slice) -> Walked:
                walked = self._nearest(walk.of(part), Nearest(out.keys[part], out.ids[part]))
                return walked._replace(unsettled=walked.unsettled + part.start)

            parts = self._each(launch, self._batches(walk, k))
            if positions is not None:
                where = beside(positions, out.keys)
                answer.keys[where], answer.ids[where] = out
            leaves += sum(part.leaves for part in parts)
            return np.concatenate([part.unsettled for part in parts])

        settled = np.ones(len(queries), bool)
        settled[self._with_ever_more_steps(attempt, queries, request, k)] = False
        return TreeAnswer(answer, settled, leaves * LEAF_ROWS)

    def within(self, queries: Array, request: TreeRequest, room: int) -> TreeAnswer[Within] | None:
        counted = np.zeros((len(Counted._fields), len(queries)), np.int64)

        def attempt(walk: Walk, positions: HostArray | None) -> HostArray:
            parts = self._each(lambda part: self._count(walk.of(part)), self._batches(walk, 0))
            found = np.concatenate([np.stack(part) for part in parts], axis=1)
            counted[:, slice(None) if positions is None else positions] = found
            return np.flatnonzero(Counted(*found).steps == 0)

        self._with_ever_more_steps(attempt, queries, request, TREE_LIST)
        counts, steps, leaves = counted
        # No pass takes more steps than the count did, as it skips at least the same boxes.
        steps *= np.maximum(1, -(-counts // TREE_LIST))
        settled = (steps > 0) & (steps <= most_tree_steps(self.dims))
        settled &= self._bytes(counts) <= self._room
        counted *= settled
        if counts.sum() > room:
            return None
        walk = self._walk(queries, request, 0)

        def launch(part: slice) -> Within:
            if not counts[part].any():
                return Within(counts[part], np.empty(0), counts[:0])
            some = walk.of(part)._replace(most_steps=int(steps[part].max()))
            found, failed = self._within(some, counts[part])
            settled[failed + part.start] = False
            return found

        parts = self._each(launch, self._uneven_batches(counts, steps))
        answer = Within(*map(join, zip(*parts, strict=True)))
        return TreeAnswer(answer, settled, int(leaves[settled].sum()) * LEAF_ROWS)

    def _with_ever_more_steps(
        self,
        attempt: Callable[[Walk, HostArray | None], HostArray],
        queries: Array,
        request: TreeRequest,
        k: int,
    ) -> HostArray:
        """Returns the queries that are left, once a scan would be quicker than another try."""
        usual, most = tree_steps(self.dims, k), most_tree_steps(self.dims)
        walk = self._walk(
            queries, request, int(min(_STEP_GROWTH * usual, 2 * usual + _SPARE_STEPS, most))
        )
        left, most = attempt(walk, None), min(request.most_rows // _ROWS_PER_STEP, most)
        while len(left) and walk.most_steps < most:
            walk = walk._replace(most_steps=min(_STEP_GROWTH * walk.most_steps, most))
            if not self._beats_a_scan(len(left), walk.most_steps):
                break
            left = left[attempt(walk.of(left), left)]
        return left

    def _beats_a_scan(self, queries: int, most_steps: int) -> bool:
        """Whether another try does. Most queries will need far fewer steps than they are given."""
        return most_steps * self.step_pairs <= _STEP_GROWTH * queries * len(self.order)

    def _walk(self, queries: Array, request: TreeRequest, most_steps: int) -> Walk:
        """The last tags are kept, as removed rows bring the same mask to every search."""
        groups, named, inside = request.filter or (None, None, False)
        allowed, last, tags = request.allowed, self._tagged, None
        if allowed is not None or groups is not None:
            if last[0] is not allowed or last[1] is not groups:
                last = self._tagged = allowed, groups, self._tags(allowed, groups)
            tags = last[2]
        return Walk(queries, request.limits, named, inside, tags, most_steps)

    def _tags(self, allowed: HostArray | None, groups: HostArray | None) -> Any:
        return self._place_tags(tags_of(self.order, allowed, groups))

    @property
    def _room(self) -> int:
        """For one launch."""
        ample = self.batch * self._bytes(TREE_LIST)
        return min(self._workspace or ample, ample)

    def _most_queries(self, most_steps: int) -> int:
        """In a batch. A backend whose runtime does not cut long launches allows fewer."""
        return self.batch

    def _batches(self, walk: Walk, listed: int) -> list[slice]:
        count, fitting = len(walk.queries), max(1, self._room // self._bytes(listed))
        parts = -(-count // min(self._most_queries(walk.most_steps), fitting))
        return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]

    def _uneven_batches(self, counts: HostArray, steps: HostArray) -> list[slice]:
        ends, start, batches = np.cumsum(self._bytes(counts)), 0, []
        while start < len(counts):
            stop = int(ends.searchsorted(self._room + (start and ends[start - 1]), "right"))
            most = self._most_queries(int(steps[start:stop].max(initial=1)))
            batches.append(slice(start, min(max(stop, start + 1), start + most)))
            start = batches[-1].stop
        return batches

    def _each(self, launch: Callable[[slice], _T], batches: list[slice]) -> list[_T]:
        if min(self.threads, len(batches)) == 1 or self._workspace:
            return list(map(launch, batches))
        contexts = [contextvars.copy_context() for _ in batches]
        with ThreadPoolExecutor(self.threads, "surefoot-tree") as pool:
            return list(pool.map(lambda own, part: own.run(launch, part), contexts, batches))


class DeviceTreeStore:
    """Two of a `TreeStore`'s methods, once `build_tree` has set the tree."""

    _device_tree: DeviceTree

    def nearest_in_tree(self, queries: Array, request: TreeRequest, k: int) -> TreeAnswer[Nearest]:
        return self._device_tree.nearest(queries, request, k)

    def within_tree(
        self, queries: Array, request: TreeRequest, room: int
    ) -> TreeAnswer[Within] | None:
        return self._device_tree.within(queries, request, room)
