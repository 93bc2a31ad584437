"""A k-d tree for a device without float64. The host builds it, and the device gets it in float32.

The device lists a few more rows than are wanted, and the host re-ranks them. A query whose list
may lack a neighbour is searched in the host's own tree. docs/exactness.md proves `Rounding.reach`.
"""

import contextlib
import math
import random
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from surefoot._backends.gpu_common.protocol import Buffer
from surefoot._backends.gpu_common.tree import (
    WALK_THREADS,
    Counted,
    DeviceTree,
    Walk,
    Walked,
    in_groups,
    level_sizes,
    of_children,
)
from surefoot._backends.host import choose_kernel
from surefoot._backends.host_tree import HostTree, HostTreeStore, build_host_tree
from surefoot._errors import DeviceFaultError, OutOfMemoryError
from surefoot._protocols.backend import CompileError
from surefoot._protocols.hosting import Feed, Host
from surefoot._protocols.metrics import Measure, widen
from surefoot._protocols.pruning import FANOUT, LEAF_ROWS, TreeAnswer, TreeRequest
from surefoot._protocols.search import Nearest, Ranges, Within
from surefoot._util.arrays import HostArray, spread_sample
from surefoot._util.settings import threads

HEADS = len(Counted._fields) + 2
"""A walk's words: a `Counted`, whose rows are those listed if any are; each list's last key; and
what makes each query's words add up to the nonce. Then come the lists of stored rows."""
FARTHEST, HIGHEST_KEY = 2.0**60, 2.0**127
"""Shaders may assume that no value is infinite."""
# So many more rows than k nearly always end with one that is clearly farther than the k-th.
_SPARE_ROWS = 3
# Threads that walk side by side share their reads. For shorter walks, putting the queries in order
# takes the host longer than it saves (3 dimensions, H200).
_STEPS_WORTH_ORDERING = 1000
_SAMPLE, _MOST_EXPONENT = 255, 500
_MOST_THREADS, _WORTH_SHARING = 4, 1 << 20


class Sent(NamedTuple):
    """A tree on a device."""

    rows: int
    measure: Measure
    leaves: Buffer
    nodes: Buffer
    tags: Buffer | None = None

    def params(self) -> dict[str, int]:
        """With the root's level and number."""
        sizes = level_sizes(self.rows)
        return {"rows": self.rows, "top": len(sizes) - 2, "root": sum(sizes[1:]) - 1}


class Job(NamedTuple):
    """A `Walk`, as a kernel reads it. Its arrays lie in one block of `size` bytes."""

    queries: int
    dims: int
    float64: bool
    listed: int
    """The lists' lengths in all. At 0 the rows are only counted."""
    inside: bool
    most_steps: int
    nonce: int

    @classmethod
    def of(cls, walk: Walk, sizes: int | HostArray, float64: bool = False) -> "Job":
        count, dims = walk.queries.shape
        listed = sizes * count if isinstance(sizes, int) else int(sizes.sum())
        nonce = random.SystemRandom().getrandbits(30) * 2 + 1
        return cls(count, dims, float64, listed, walk.inside, walk.most_steps, nonce)

    @property
    def size(self) -> int:
        return self._starts()[-1]

    def points(self, block: HostArray) -> HostArray:
        """(dims + 1, m): the queries' values, and then their limits."""
        real = np.float64 if self.float64 else np.float32
        return block[: self._starts()[0]].view(real).reshape(-1, self.queries)

    def asks(self, block: HostArray) -> HostArray:
        """(4, m) int32: named groups, the lists' starts and lengths, and each thread's query."""
        return block[slice(*self._starts()[:2])].view(np.int32).reshape(-1, self.queries)

    def words(self, block: HostArray) -> HostArray:
        """uint32: see HEADS. A list's unused places hold zeros. In float64 there are no lists."""
        return block[slice(*self._starts()[1:])].view(np.uint32)

    def write_asks(
        self, block: HostArray, walk: Walk, sizes: int | HostArray, measure: Measure
    ) -> None:
        asks = self.asks(block)
        asks[3] = np.arange(self.queries, dtype=np.int32)
        asks[0], asks[2] = -1 if walk.named is None else walk.named, sizes
        if isinstance(sizes, int):
            np.multiply(asks[3], sizes, out=asks[1])
        else:
            asks[1] = np.cumsum(sizes) - sizes
        if walk.most_steps >= _STEPS_WORTH_ORDERING and self.queries > WALK_THREADS:
            ids = asks[3].astype(np.int64)
            asks[3] = build_host_tree(choose_kernel(), walk.queries, ids, measure).stored_rows()

    def check(self, block: HostArray) -> None:
        if int(self.words(block).sum(dtype=np.uint32)) != self.queries * self.nonce % (1 << 32):
            raise DeviceFaultError("what a walk through a tree wrote does not match its checksum")

    def _starts(self) -> tuple[int, int, int]:
        asks = (8 if self.float64 else 4) * (self.dims + 1) * self.queries
        words = asks + 16 * self.queries
        return asks, words, words + 4 * (HEADS * self.queries + self.listed * (not self.float64))


class Walker(Protocol):
    """A backend's `walker`. Nodes and leaves are the native core's, in words of 32 bits."""

    def buffer(self, size: int) -> Buffer: ...

    def write(self, buffer: Buffer, array: HostArray, offset: int) -> None: ...

    def walk(self, tree: Sent, job: Job, block: HostArray) -> None:
        """Writes the job's words."""


def tree_bytes(dims: int, word: int = 4) -> int:
    """On the device, for each row, with its tag."""
    nodes = (2 * dims + 2) * FANOUT / (FANOUT - 1) / LEAF_ROWS
    return math.ceil(word * (dims + 1 + nodes)) + 4


class Rounding(NamedTuple):
    """How vectors become float32, and what that can do to their keys."""

    measure: Measure
    centre: HostArray
    scale: float

    @classmethod
    def of(cls, tree: HostTree, measure: Measure) -> "Rounding":
        if measure is Measure.PRODUCT:
            dims = tree.leaves.shape[1] - 1
            centre, size = np.zeros(dims), np.abs(tree.nodes[-1, :-1]).max()
        else:
            sample = tree.leaves[spread_sample(len(tree.leaves), _SAMPLE), :-1, 0]
            centre = np.median(sample, axis=0)
            gaps = np.abs(sample - centre).max(axis=1)
            size = np.median(gaps[gaps > 0]) if gaps.any() else 1.0
        return cls(measure, centre, 2.0 ** -max(math.frexp(size)[1], -_MOST_EXPONENT))

    def narrow(self, values: HostArray, out: HostArray) -> None:
        """Both are (..., dims, count)."""
        with np.errstate(all="ignore"):
            moved = np.subtract(values, self.centre[:, None], order="C")
            moved *= self.scale
            np.clip(moved, -FARTHEST, FARTHEST, out=out)

    def reach(self, keys: HostArray | float, queries: HostArray) -> HostArray:
        """No row with a key up to this gets a higher one in float32, and nor does a box around it.

        `queries` are narrowed. The result is no lower for being rounded to float32.
        """
        lengths, scale = np.abs(queries).sum(axis=0, dtype=np.float64), self.scale
        with np.errstate(all="ignore"):
            if self.measure is Measure.PRODUCT:
                reach = (keys + 2.0**-1000) * scale * scale + 2.0**-19 * lengths + 2.0**-60
                reach[lengths >= FARTHEST] = np.inf
            else:
                distances = np.sqrt(keys + 2.0**-1000) if self.measure.biased else keys
                reach = (1 + 2.0**-19) * (distances * scale + 2.0**-22 * lengths) + 2.0**-60
                reach *= reach if self.measure.biased else 1
            return np.asarray(np.clip(reach, -HIGHEST_KEY, HIGHEST_KEY))


class _Listed(NamedTuple):
    counted: Counted
    ranges: Ranges
    last: HostArray
    """The key of each list's last row."""
    queries: HostArray
    """As they were narrowed."""


class Float32Tree(DeviceTree):
    batch = 1 << 17

    def __init__(self, host: Host, store: "Float32TreeStore", workspace: int | None) -> None:
        tree, (count, dims) = store.host_tree, store.rows.shape
        super().__init__(tree.stored_rows(), dims, workspace)
        self.threads = min(threads(), _MOST_THREADS)
        # The store's memory is freed by its last reference, so there must be no cycle.
        self._host, self._store = host, weakref.proxy(store)
        self._blocks: deque[tuple[HostArray, Any]] = deque()
        self._rounding = rounding = Rounding.of(tree, store.measure)
        rows = in_groups(self.order, LEAF_ROWS)

        def sent(values: HostArray, labels: HostArray) -> Any:
            def make(start: int, piece: HostArray) -> None:
                part = slice(start, start + len(piece))
                for first in range(0, values.shape[1] - 1, dims):
                    columns = slice(first, first + dims)
                    rounding.narrow(values[part, columns], piece[:, columns])
                piece.view(np.int32)[:, -1] = labels[part]

            feed = Feed(values.shape, np.dtype(np.float32), make, _write)
            return host.host(_reserve, 4 * values.size, feed=feed)

        leaves, nodes = sent(tree.leaves, rows), sent(tree.nodes, of_children(rows, np.amin))
        self._sent = Sent(count, store.measure, leaves, nodes)

    def _beats_a_scan(self, queries: int, most_steps: int) -> bool:
        """No query gets another try, as the host's tree is next, and most lacked precision."""
        return False

    def _place_tags(self, tags: HostArray) -> Any:
        return self._host.host(_upload, tags)

    def _empty(self, count: int, k: int) -> Nearest:
        return Nearest(np.empty((count, k)), np.empty((count, k), np.int64))

    def _bytes(self, listed: Any) -> Any:
        """Twice, as a download has a buffer of its own."""
        return 4 * (self.dims + 5) + 8 * (HEADS + _SPARE_ROWS + listed)

    def _nearest(self, walk: Walk, out: Nearest) -> Walked:
        k = out.keys.shape[1]
        with self._run(walk, k + _SPARE_ROWS) as (counted, ranges, last, queries):
            self._store.rank_into(out, walk.queries, ranges)
            reach = self._rounding.reach(np.minimum(out.keys[:, -1], walk.limits), queries)
            settled = (counted.steps > 0) & ((counted.rows < k + _SPARE_ROWS) | (last > reach))
            return Walked(np.flatnonzero(~settled), int(counted.leaves.sum(where=settled)))

    def _count(self, walk: Walk) -> Counted:
        with self._run(walk, 0) as listed:
            return Counted(*map(np.copy, listed.counted))

    def _within(self, walk: Walk, counts: HostArray) -> tuple[Within, HostArray]:
        with self._run(walk, counts) as (counted, ranges, _, _):
            failed = np.flatnonzero(counted.rows != counts)
            ranges.counts[failed] = 0
            found = self._store.within_ranges(walk.queries, ranges, float(np.max(walk.limits)))
        if not isinstance(walk.limits, float):
            owners = np.repeat(np.arange(len(counts)), found.counts)
            kept = found.keys <= walk.limits[owners]
            sizes = np.bincount(owners[kept], minlength=len(counts))
            found = Within(sizes, found.keys[kept], found.ids[kept])
        return found, failed

    @contextlib.contextmanager
    def _run(self, walk: Walk, sizes: int | HostArray) -> Iterator[_Listed]:
        """The arrays that it gives are in a block that the next launch may use."""
        job = Job.of(walk, sizes)
        block, there = self._block(job.size)
        points, queries = job.points(block), walk.queries
        if self._sent.measure is Measure.CHORD:
            queries = widen(queries, Measure.CHORD)
        self._rounding.narrow(queries.T, points[:-1])
        unlimited = isinstance(walk.limits, float) and walk.limits == math.inf
        points[-1] = HIGHEST_KEY if unlimited else self._rounding.reach(walk.limits, points[:-1])
        job.write_asks(block, walk, sizes, self._sent.measure)
        sent, apart = self._sent._replace(tags=walk.tags), there is None
        returned = self._host.run(_walk, sent, job, block if apart else there, apart)
        if isinstance(returned, Exception):
            raise returned
        yield _checked(job, returned if apart else block, sent.rows)
        if not apart:
            self._blocks.append((block, there))

    def _block(self, size: int) -> tuple[HostArray, Any]:
        """Here, and beside the backend if it is worth sharing."""
        if size < _WORTH_SHARING:
            return np.empty(size, np.uint8), None
        with contextlib.suppress(IndexError):
            if len((kept := self._blocks.pop())[0]) >= size:
                return kept
        return self._host.shared(size + size // 8)


def _checked(job: Job, block: HostArray, stored: int) -> _Listed:
    words, (_, starts, sizes, _) = job.words(block), job.asks(block)
    heads, rows = words[: HEADS * job.queries].reshape(HEADS, -1), words[HEADS * job.queries :]
    job.check(block)
    if job.listed and ((heads[0] > sizes).any() or rows.max() >= stored):
        raise DeviceFaultError("a tree listed a row that does not exist")
    counted = Counted(*heads[:-2].view(np.int32))
    ranges = Ranges(starts.astype(np.int64), counted.rows.astype(np.int64), rows.view(np.int32))
    return _Listed(counted, ranges, heads[-2].view(np.float32), job.points(block)[:-1])


class Float32TreeStore(HostTreeStore):
    """A `TreeStore`. The backend at `_host` has a `walker`."""

    _host: Host
    _cap: int | None = None

    def confine(self, workspace: int) -> None:
        super().confine(workspace)
        self._cap = workspace

    def build_tree(self) -> None:
        super().build_tree()
        self._sent_tree = Float32Tree(self._host, self, self._cap)

    def rank_into(self, out: Nearest, queries: HostArray, ranges: Ranges) -> None:
        """As `nearest_in_ranges`."""
        stored, k = (self.rows, self._ids, self.measure), out.keys.shape[1]
        self._kernel.compare_ranges(*stored, queries, *ranges, k, np.inf, *out, threads())

    def nearest_in_tree(
        self, queries: HostArray, request: TreeRequest, k: int
    ) -> TreeAnswer[Nearest]:
        answer, settled, read, _ = found = self._sent_tree.nearest(queries, request, k)
        if not len(left := np.flatnonzero(~settled)):
            return found
        rest = super().nearest_in_tree(queries[left], request.for_queries(left), k)
        answer.keys[left], answer.ids[left], settled[left] = *rest.answer, rest.settled
        return TreeAnswer(answer, settled, read + rest.read, int(rest.settled.sum()))

    def within_tree(
        self, queries: HostArray, request: TreeRequest, room: int
    ) -> TreeAnswer[Within] | None:
        if not (found := self._sent_tree.within(queries, request, room)):
            # The device's count includes the rows that are only nearly within the limit.
            whole = super().within_tree(queries, request, room)
            return whole and whole._replace(retried=int(whole.settled.sum()))
        if not len(left := np.flatnonzero(~found.settled)):
            return found
        (counts, *pairs), settled = found.answer, found.settled
        rest = super().within_tree(queries[left], request.for_queries(left), room - len(pairs[0]))
        if not rest:
            return None
        places = np.repeat(np.cumsum(counts)[left], rest.answer.counts)
        keys, ids = map(np.insert, pairs, (places, places), rest.answer[1:])
        counts[left], settled[left] = rest.answer.counts, rest.settled
        read, retried = found.read + rest.read, int(rest.settled.sum())
        return TreeAnswer(Within(counts, keys, ids), settled, read, retried)


def _reserve(backend: Any, size: int) -> Buffer:
    return backend.walker.buffer(size)


def _write(backend: Any, buffer: Buffer, start: int, piece: HostArray) -> None:
    backend.walker.write(buffer, piece, start * piece[0].nbytes)


def _upload(backend: Any, array: HostArray) -> Buffer:
    _write(backend, buffer := _reserve(backend, array.nbytes), 0, array)
    return buffer


def _walk(backend: Any, tree: Sent, job: Job, block: HostArray, apart: bool) -> Any:
    """Returns the errors that the search can get past, as raising them would end the worker."""
    try:
        backend.walker.walk(tree, job, block)
        return block if apart else None
    except (CompileError, OutOfMemoryError) as error:
        return type(error)(*error.args)
