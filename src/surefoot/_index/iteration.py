"""One call's answers, a block of queries at a time, so that they are never all in memory."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from surefoot._errors import ResultTooLargeError
from surefoot._index.query import Chunk, Query
from surefoot._index.results import RadiusResult, SearchResult
from surefoot._index.segments import SegmentList
from surefoot._protocols.search import PAIRS_AT_ONCE
from surefoot._util import progress
from surefoot._util.arrays import Array, release_pages
from surefoot._util.eager import eager

_Result = TypeVar("_Result", SearchResult, RadiusResult)

# Under a memory limit a block has a pair for so many of its bytes. With the copies that are made
# of it, and the block that the caller still holds, it takes about a tenth of the limit.
_LIMIT_BYTES_PER_PAIR, _FEWEST_PAIRS = 1024, 1 << 14
_FIRST_RADIUS_QUERIES = 256


class Iteration:
    """`segments` must not change. Bad arguments are refused before the first block is asked for."""

    def __init__(self, segments: SegmentList, query: Query) -> None:
        self._segments, self._query, self._bar = segments, query, progress.CallBar(" queries")
        self._pairs = PAIRS_AT_ONCE
        if limit := segments.workload.memory_limit:
            self._pairs = min(max(_FEWEST_PAIRS, limit // _LIMIT_BYTES_PER_PAIR), PAIRS_AT_ONCE)
        query.check_queries()
        query.start(segments.snapshot)

    def nearest(self, k: int) -> Iterator[SearchResult]:
        self._query.check_k(k)
        job, chunks = partial(self._query.nearest, k), self._query.chunks(k + 1, self._pairs)
        return self._reported(self._answer(SearchResult, job, chunk) for chunk in chunks)

    def within(self, radius: float) -> Iterator[RadiusResult]:
        return self._reported(self._within(radius))

    def _within(self, radius: float) -> Iterator[RadiusResult]:
        """A block's size follows the pairs that the last one had, and halves if they overflow."""
        size = _FIRST_RADIUS_QUERIES
        for rest in self._query.chunks(1):
            while count := len(rest.queries):
                size = min(size, count)
                room = self._pairs if size > 1 else None
                job = partial(self._query.within, radius, room=room)
                try:
                    result = self._answer(RadiusResult, job, rest.part(0, size))
                except ResultTooLargeError:
                    if size == 1:
                        raise
                    size //= 2
                    continue
                rest = rest.part(size, count)
                size = max(1, size * self._pairs // (2 * len(result.ids) + 1))
                yield result

    @eager
    def _answer(
        self, kind: type[_Result], job: Callable[..., tuple[Array, ...]], chunk: Chunk
    ) -> _Result:
        query, started = self._query, time.perf_counter()
        with progress.listening(self._bar.advance):
            arrays = self._segments.run(partial(job, only=chunk), query.work, searching=True)
        result = kind(tuple(arrays), query.report(started))
        result.start = chunk.start
        if self._segments.workload.memory_limit:
            release_pages(chunk.queries)
        return result

    def _reported(self, results: Iterator[_Result]) -> Iterator[_Result]:
        try:
            yield from results
        finally:
            self._bar.close()
