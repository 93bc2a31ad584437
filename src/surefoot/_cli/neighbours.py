"""The search of `surefoot knn`, which runs as its answer is written."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import surefoot as sf
from surefoot._cli.inputs import Inputs, ids_of
from surefoot._cli.messages import say_where_it_ran
from surefoot._util.progress import progress_bar
from surefoot.formats import Vectors

_BLOCK_PAIRS = 1 << 16


class Block(NamedTuple):
    """The answers to consecutive queries: (queries, k) arrays, or flat ones for a radius."""

    start: int
    counts: NDArray[np.int64]
    distances: NDArray[np.float64]
    ids: NDArray[np.int64]


class Neighbours:
    """Exactly one of `k` and `radius` is given. The radius is in the index's own units."""

    def __init__(
        self, index: sf.Index, inputs: Inputs, k: int | None, radius: float | None, bar: bool
    ) -> None:
        self.inputs, self.k, self.data = inputs, k, inputs.data
        self.queries = inputs.queries or inputs.data
        self.count = 0
        """The neighbours that have been found so far."""
        self._index, self._radius = index, radius
        self.blocks = self._search(bar)
        """To be read once. Bad queries are refused before the first block."""

    def _search(self, bar: bool) -> Generator[Block, None, None]:
        seconds, devices = 0.0, Counter[str]()
        with progress_bar("searching", shown=bar):
            for result in self._results():
                report, ids = result.report, result.ids
                counts = np.diff(result[0]) if self.k is None else np.full(len(ids), self.k)
                seconds += report.seconds
                devices.update({name: share * len(counts) for name, share in report.shares.items()})
                self.count += ids.size
                yield Block(result.start, counts, result.distances * self.inputs.scale, ids)
        names = ", ".join(name for name, _ in devices.most_common())
        whole = replace(report, device=names, seconds=seconds)
        say_where_it_ran(whole, len(self.queries.rows), self.inputs.metric)

    def positions(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """The rows of the data that have these ids."""
        if self.data.ids is None:
            return ids
        return self._by_id[np.searchsorted(self.data.ids, ids, sorter=self._by_id)]

    def pairs(self) -> Iterator[tuple[NDArray[Any], ...]]:
        """Blocks of (query, rank, neighbour, distance). Rows go by their text, if any."""
        query_names, data_names = names_of(self.queries), names_of(self.data)
        for first, counts, distances, ids in self.blocks:
            offsets = np.concatenate([[0], np.cumsum(counts)])
            for start in range(0, ids.size, _BLOCK_PAIRS):
                pair = np.arange(start, min(start + _BLOCK_PAIRS, ids.size))
                query = np.searchsorted(offsets, pair, side="right") - 1
                found = data_names[self.positions(ids.ravel()[pair])]
                rank = pair - offsets[query] + 1
                yield query_names[first + query], rank, found, distances.ravel()[pair]

    def _results(self) -> Iterable[sf.SearchResult | sf.RadiusResult]:
        """At least one, which gives an empty answer its shape."""
        queries, index = self.inputs.queries and self.inputs.queries.rows, self._index
        some = len(self.queries.rows) > 0
        if (radius := self._radius) is not None:
            return index.iter_radius(queries, radius) if some else [index.radius(queries, radius)]
        assert self.k is not None
        return index.iter_search(queries, self.k) if some else [index.search(queries, self.k)]

    @cached_property
    def _by_id(self) -> NDArray[np.int64]:
        return np.argsort(ids_of(self.data))


def names_of(vectors: Vectors) -> NDArray[Any]:
    return ids_of(vectors) if vectors.labels is None else np.array(vectors.labels, object)
