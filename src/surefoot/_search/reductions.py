"""What a search keeps of the distances: the top k, or those within a radius.

A reduction chooses the store's call, and combines answers: from different rows by the one merge on
(key, id), and for different queries end to end. So no other code needs to tell the two apart.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from surefoot._errors import ResultTooLargeError
from surefoot._protocols.metrics import Metric
from surefoot._protocols.pruning import TreeAnswer, TreeRequest, TreeStore
from surefoot._protocols.search import (
    Certificate,
    Nearest,
    Prepared,
    Ranges,
    Shortlist,
    Store,
    Within,
)
from surefoot._search.groups import GroupFilter
from surefoot._util.arrays import (
    Array,
    HostArray,
    as_positions,
    beside,
    computable,
    filled,
    in_host_memory,
    join,
    joined_ranges,
    namespace,
    on_host,
    sort_pairs,
    span,
    to_host,
)
from surefoot._util.copying import copied, download_into, in_threads

Answer = TypeVar("Answer", Nearest, Within)

# A radius search by the formula may match every pair that it compares; each takes up to 48 bytes.
_PAIRS_PER_BATCH, _FEWEST_PAIRS = 1 << 23, 1 << 20
_VALUES_WORTH_THREADS = 1 << 19


class Collector(Protocol[Answer]):
    """Gathers one call's answers as its queries are settled, in any order."""

    def keep(self, positions: HostArray, answer: Answer, settled: HostArray) -> None:
        """Record the settled entries of an answer for the queries at these ascending positions."""

    def result(self) -> Answer: ...


class Reduction(ABC, Generic[Answer]):
    """Immutable and picklable."""

    k: int
    """0 if any number of rows is kept."""
    limit: float
    """A key above which no row is wanted."""
    known: HostArray | None = None
    """For each query, a key above which rows may be left out."""
    groups: GroupFilter | None = None
    """Only for segments whose rows have groups."""
    coming: int = 0
    """How many more queries the same call has, for a choice of what is worth building."""

    @abstractmethod
    def rerank(
        self, store: Store, prepared: Prepared, shortlist: Shortlist
    ) -> tuple[Answer, Certificate]:
        """An answer for each query, from its listed rows."""

    @abstractmethod
    def compare(self, store: Store, queries: Array, allowed: HostArray | None) -> Answer:
        """An answer from all rows, by the formula alone."""

    @abstractmethod
    def compare_ranges(self, store: Store, queries: Array, ranges: Ranges) -> Answer:
        """An answer from each query's own rows, by the formula alone."""

    @abstractmethod
    def search_tree(
        self, store: TreeStore, queries: Array, request: TreeRequest
    ) -> TreeAnswer[Answer]: ...

    def compare_batch(self, queries: int, rows: int) -> int:
        """How many of so many queries `compare` may be given at once."""
        return queries

    @abstractmethod
    def collector(self, queries: int) -> Collector[Answer]: ...

    def over(self, rows: int) -> Self:
        """For a block that has only so many allowed rows."""
        return self

    def for_queries(self, some: slice | HostArray) -> Self:
        if self.groups is None:
            return self
        return self.filtered(self.groups._replace(named=self.groups.named[some]))

    @abstractmethod
    def filtered(self, groups: GroupFilter | None) -> Self: ...

    def after(self, answer: Answer) -> Self:
        """For the rest of a call, while this answer is held."""
        return self

    def fold(self, answers: list[Answer]) -> tuple[list[Answer], Self]:
        """Between blocks of rows: what to hold of the answers so far, and what they tell."""
        return answers, self

    @abstractmethod
    def merge(self, answers: Sequence[Answer], queries: int) -> Answer:
        """Answers to the same queries, from any number of different blocks of rows."""

    @abstractmethod
    def put_back(self, answer: Answer, order: Array) -> Answer:
        """From the answer to all the queries, taken in this order."""

    @abstractmethod
    def concatenate(self, answers: Sequence[Answer]) -> Answer:
        """Answers to consecutive blocks of queries."""


@dataclass(frozen=True, eq=False)
class TopK(Reduction[Nearest]):
    """Short answers are padded with (infinity, -1)."""

    k: int
    known: HostArray | None = None
    groups: GroupFilter | None = None
    coming: int = 0
    limit = np.inf

    def rerank(
        self, store: Store, prepared: Prepared, shortlist: Shortlist
    ) -> tuple[Nearest, Certificate]:
        return store.rerank_nearest(prepared, shortlist, self.k)

    def compare(self, store: Store, queries: Array, allowed: HostArray | None) -> Nearest:
        return store.compare_nearest(queries, allowed, self.k)

    def compare_ranges(self, store: Store, queries: Array, ranges: Ranges) -> Nearest:
        starts, counts, rows = ranges
        order = np.argsort(starts, kind="stable")
        # Queries that have one range share the reading of it, if they follow one another.
        if np.count_nonzero(np.diff(starts[order])) >= np.count_nonzero(np.diff(starts)):
            return store.nearest_in_ranges(queries, ranges, self.k)
        together = queries[beside(order, queries)], Ranges(starts[order], counts[order], rows)
        found, back = map(computable, store.nearest_in_ranges(*together, self.k)), order.argsort()
        return Nearest(*(each[beside(back, each)] for each in found))

    def search_tree(
        self, store: TreeStore, queries: Array, request: TreeRequest
    ) -> TreeAnswer[Nearest]:
        return store.nearest_in_tree(queries, request, self.k)

    def collector(self, queries: int) -> "_NearestCollector":
        return _NearestCollector((queries, self.k))

    def over(self, rows: int) -> Self:
        return self if self.k <= rows else replace(self, k=rows)

    def for_queries(self, some: slice | HostArray) -> Self:
        part = super().for_queries(some)
        return part if self.known is None else replace(part, known=self.known[some])

    def filtered(self, groups: GroupFilter | None) -> Self:
        return replace(self, groups=groups)

    def fold(self, answers: list[Nearest]) -> tuple[list[Nearest], Self]:
        best = self.merge(answers, len(answers[0].keys))
        return [best], replace(self, known=to_host(best.keys[:, -1]))

    def merge(self, answers: Sequence[Nearest], queries: int) -> Nearest:
        if len(answers) == 1:
            keys, ids = answers[0]
        elif answers:
            # They meet in the memory of the first, and a GPU sorts far faster than the host.
            answers = sorted(answers, key=lambda answer: on_host(answer.keys))
            keys, ids = sort_pairs(*(join(each, axis=1) for each in zip(*answers, strict=True)))
        else:
            keys, ids = np.empty((queries, 0)), np.empty((queries, 0), np.int64)
        if (missing := self.k - keys.shape[1]) > 0:
            padding = blank((queries, missing), keys)
            return Nearest(join([keys, padding.keys], axis=1), join([ids, padding.ids], axis=1))
        return Nearest(keys[:, : self.k], ids[:, : self.k]) if missing else Nearest(keys, ids)

    def put_back(self, answer: Nearest, order: Array) -> Nearest:
        keys, ids = map(computable, answer)
        order, result = beside(order, keys), Nearest(*map(namespace(keys).empty_like, (keys, ids)))
        result.keys[order], result.ids[order] = keys, ids
        return result

    def concatenate(self, answers: Sequence[Nearest]) -> Nearest:
        return Nearest(*map(join, zip(*answers, strict=True)))


def blank(shape: tuple[int, int], other: Array) -> Nearest:
    """All padding, in the memory that holds `other`."""
    return Nearest(filled(shape, np.inf, "float64", other), filled(shape, -1, "int64", other))


def distances_of(metric: Metric, keys: Array) -> Array:
    """May overwrite `keys`: new pages for a large answer take longer than its square roots."""
    # Arcsines always come from the host, and so do square roots unless a GPU holds the keys:
    # torch does not promise to round those correctly on the CPU.
    if metric.on_sphere or in_host_memory(keys):
        keys = to_host(keys)
        if metric.name == "euclidean" and keys.flags.owndata and keys.flags.writeable:
            if keys.size < _VALUES_WORTH_THREADS:
                return np.sqrt(keys, out=keys)
            write_distances(metric, keys, keys)
            return keys
    return metric.distances(keys)


def write_distances(metric: Metric, keys: Array, out: Array) -> None:
    """As `distances_of`, into part of a result, with no other copy where that can be helped."""
    rooted = metric.name == "euclidean"
    if on_host(keys) and on_host(out):

        def write(part: slice) -> None:
            if rooted:
                np.sqrt(keys[part], out=out[part])
            else:
                out[part] = metric.distances(keys[part])

        in_threads(write, len(keys), keys.size // _VALUES_WORTH_THREADS)
    elif on_host(out):
        download_into(out, distances_of(metric, keys))
    elif rooted and not in_host_memory(keys) and keys.device == out.device:
        namespace(keys).sqrt(keys, out=out)
    else:
        out[:] = beside(distances_of(metric, keys), out)


def without_self(answer: Nearest, own_ids: HostArray | range, may_be_view: bool = False) -> Nearest:
    """Drop each query's own row, or its last one if its own is not among them."""
    keys, ids = answer
    where = namespace(ids).where
    if on_host(ids):
        own, differs = as_positions(own_ids), np.empty(len(ids), bool)

        def compare(part: slice) -> None:
            differs[part] = ids[part, 0] != own[part]

        in_threads(compare, len(ids), ids.size // _VALUES_WORTH_THREADS)
    else:
        if isinstance(own_ids, range):
            own = namespace(ids).arange(own_ids.start, own_ids.stop, device=ids.device)
        else:
            own = beside(own_ids, ids)
        differs = ids[:, 0] != own
    (late,) = where(differs)
    others = Nearest(keys[:, 1:], ids[:, 1:])
    if len(late) or not may_be_view:
        others = Nearest(*(copied(each) if on_host(each) else each.clone() for each in others))
    if len(late):
        past = (ids[late, :-1] == own[late, None]).cumsum(1) > 0
        for given, kept in zip(answer, others, strict=True):
            kept[late] = where(past, given[late, 1:], given[late, :-1])
    return others


class _NearestCollector:
    def __init__(self, shape: tuple[int, int]) -> None:
        self._shape = shape
        self._answer: Nearest | None = None

    def keep(self, positions: HostArray, answer: Nearest, settled: HostArray) -> None:
        # Unsettled entries are copied too, which is cheaper: a later try overwrites them.
        keys, ids = answer
        if keys.shape[0] > len(positions):
            keys, ids = keys[: len(positions)], ids[: len(positions)]
        if len(positions) == self._shape[0]:
            self._answer = Nearest(keys, ids)
            return
        if self._answer is None:
            self._answer = blank(self._shape, keys)
        where = span(positions)
        if not isinstance(where, slice):
            where = beside(where, self._answer.keys)
        for kept, new in zip(self._answer, (keys, ids), strict=True):
            kept[where] = beside(new, kept)  # a first try may have come to the host already

    def result(self) -> Nearest:
        assert self._answer is not None
        return self._answer


@dataclass(frozen=True)
class Radius(Reduction[Within]):
    """More than `room` pairs in all raise ResultTooLargeError."""

    limit: float
    room: int
    groups: GroupFilter | None = None
    coming: int = 0
    k = 0

    def rerank(
        self, store: Store, prepared: Prepared, shortlist: Shortlist
    ) -> tuple[Within, Certificate]:
        return store.rerank_within(prepared, shortlist, self.limit)

    def compare(self, store: Store, queries: Array, allowed: HostArray | None) -> Within:
        return store.compare_within(queries, allowed, self.limit)

    def compare_ranges(self, store: Store, queries: Array, ranges: Ranges) -> Within:
        return store.within_ranges(queries, ranges, self.limit)

    def search_tree(
        self, store: TreeStore, queries: Array, request: TreeRequest
    ) -> TreeAnswer[Within]:
        if found := store.within_tree(queries, request, self.room):
            return found
        raise no_room()

    def compare_batch(self, queries: int, rows: int) -> int:
        return max(1, min(_PAIRS_PER_BATCH, max(self.room, _FEWEST_PAIRS)) // max(1, rows))

    def filtered(self, groups: GroupFilter | None) -> Self:
        return replace(self, groups=groups)

    def collector(self, queries: int) -> "_WithinCollector":
        return _WithinCollector(self, queries)

    def after(self, answer: Within) -> Self:
        self._check_room([answer])
        return replace(self, room=self.room - len(answer.ids))

    def merge(self, answers: Sequence[Within], queries: int) -> Within:
        if len(answers) == 1:
            return answers[0]
        self._check_room(answers)
        counts = sum((answer.counts for answer in answers), np.zeros(queries, np.int64))
        if not answers:
            return Within(counts, np.empty(0), counts[:0])
        owners = np.concatenate([np.repeat(np.arange(queries), a.counts) for a in answers])
        _, keys, ids = self.concatenate(answers)
        mixed = any(((a.counts > 0) & (a.counts < counts)).any() for a in answers)
        order = np.lexsort((ids, keys, owners)) if mixed else np.argsort(owners, kind="stable")
        return Within(counts, keys[order], ids[order])

    def put_back(self, answer: Within, order: Array) -> Within:
        (counts, keys, ids), back = answer, to_host(order.argsort())
        pairs = joined_ranges((counts.cumsum() - counts)[back], counts[back])
        return Within(counts[back], keys[pairs], ids[pairs])

    def concatenate(self, answers: Sequence[Within]) -> Within:
        self._check_room(answers)
        return Within(*map(join, zip(*answers, strict=True)))

    def _check_room(self, answers: Sequence[Within]) -> None:
        if sum(len(answer.ids) for answer in answers) > self.room:
            raise no_room()


def no_room() -> ResultTooLargeError:
    return ResultTooLargeError(
        "the rows within this radius do not fit in the memory that is free; "
        "use a smaller radius, fewer queries to a call, or iter_radius"
    )


class _WithinCollector:
    def __init__(self, radius: Radius, queries: int) -> None:
        self._whole = self._rest = radius
        self._queries = queries
        self._pieces: list[Within] = []

    def keep(self, positions: HostArray, answer: Within, settled: HostArray) -> None:
        listed = answer.counts[: len(positions)]
        counts = np.zeros(self._queries, np.int64)
        counts[positions] = listed * settled
        kept = slice(listed.sum()) if settled.all() else np.flatnonzero(np.repeat(settled, listed))
        self._pieces.append(Within(counts, answer.keys[kept], answer.ids[kept]))
        self._rest = self._rest.after(self._pieces[-1])

    def result(self) -> Within:
        return self._whole.merge(self._pieces, self._queries)
