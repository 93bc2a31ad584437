"""Segments under a memory limit: what fits stays on the device, and the rest passes through it."""

import contextvars
import math
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

from surefoot._devices.device import Device
from surefoot._devices.device_set import DeviceSet
from surefoot._protocols.backend import Stager
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Limits
from surefoot._search.block_cache import Block, BlockCache
from surefoot._search.budget import UNLIMITED, NeedsSpareError, fits_on_host
from surefoot._search.reductions import Answer, Reduction, TopK
from surefoot._search.resident import DeviceFactory, segment_on
from surefoot._search.searcher import MaskSlice, Searcher, Workload
from surefoot._search.source import Source
from surefoot._search.stats import Stats
from surefoot._util.arrays import (
    Array,
    HostArray,
    in_host_memory,
    on_host,
    release_pages,
    take,
    to_host,
)
from surefoot._util.failures import OutOfMemoryRetry, device_errors
from surefoot._util.progress import Portion


class StreamedSegment:
    """A `Searcher`. Without `keep`, none of its rows stay on the device."""

    def __init__(self, cache: BlockCache, source: Source, keep: bool = True) -> None:
        self._cache, self._source, self._keep = cache, source, keep

    def load(self) -> None:
        """Put the rows on the device now, if all of them can stay there."""
        if len(self._source.rows) <= self._cache.room(self._source, [self]):
            self.search(self._source.rows[:0], TopK(1), None)
        else:
            self._cache.start_streaming(self._source)

    def search(
        self,
        queries: Array,
        reduction: Reduction[Answer],
        allowed: HostArray | None,
        cancelled: Callable[[], bool] = bool,
    ) -> tuple[Answer, Stats]:
        """Once `cancelled()`, it stops after the current block, with an incomplete answer."""
        cache, source = self._cache, self._source
        retry = OutOfMemoryRetry(lambda: cache.halve(self, source))
        with cache.lock:
            cache.recover()
            while True:
                try:
                    with retry, device_errors(cache.device.name), closing(self._blocks()) as blocks:
                        return self._search_blocks(blocks, queries, reduction, allowed, cancelled)
                    continue
                except NeedsSpareError as error:
                    cache.spare = max(cache.spare, error.args[0])
                cache.drop(self, source)  # out here, nothing refers to the blocks any more

    def read(self, positions: HostArray | range) -> Array:
        return take(self._source.rows, positions)

    def _search_blocks(
        self,
        blocks: Iterable[Block],
        queries: Array,
        reduction: Reduction[Answer],
        allowed: HostArray | None,
        cancelled: Callable[[], bool],
    ) -> tuple[Answer, Stats]:
        """The k-th keys so far go with the queries, so that later blocks list only what counts."""
        device, count, stats, rest = self._cache.device, len(queries), Stats(), reduction
        rows, size = len(self._source.rows), self._cache.budget(self._source).queries(reduction.k)
        batches = [slice(start, start + size) for start in range(0, count, size)]
        held: list[list[Answer]] = [[] for _ in batches]
        narrowed = [reduction.for_queries(batch) for batch in batches]
        if len(batches) == 1 and not device.isolated:  # so that they are sent once for all blocks
            queries = device.backend.place(queries)
        for block in blocks:
            mask, live = block.mask.of(allowed)
            for i, batch in enumerate(batches if live else ()):
                start = block.span.start + len(block.span) * i / len(batches)
                with Portion(start / rows, (start + len(block.span) / len(batches)) / rows):
                    part = narrowed[i].over(live)
                    answer, counted = block.segment.search(queries[batch], part, mask)
                stats.add(counted)
                rest = rest.after(answer)
                held[i].append(answer)
                if len(batches) > 1 or block.span.stop < rows:
                    held[i], narrowed[i] = narrowed[i].fold(held[i])
                if len(batches) > 1:
                    held[i] = [type(each)(*map(to_host, each)) for each in held[i]]
            stats.streamed += 0 if block.size else len(block.span) * count
            if self._cache.pages_through(self._source):
                release_pages(self._source.part(block.span).rows)
            del block  # the next one needs its memory
            if cancelled():
                break
        stats.pairs[device.name] = rows * count
        sizes = (len(range(count)[batch]) for batch in batches)
        merged = [reduction.merge(*each) for each in zip(held, sizes, strict=True)]
        return reduction.concatenate(merged) if merged else reduction.merge([], 0), stats

    def _blocks(self) -> Generator[Block, None, None]:
        """The resident ones, then new ones that stay while there is room, then the rest."""
        cache, source = self._cache, self._source
        rest, done = range(len(source.rows)), 0
        if not cache.streaming and (len(rest) > cache.room(source, [self]) or not self._keep):
            cache.start_streaming(source)
        while rest:
            if done == len(cache.blocks(self)):
                budget, room = cache.budget(source), cache.room(source)
                # A tiny block would cost every search a launch, and spare it next to nothing.
                if not self._keep or room < min(len(rest), budget.window_rows() // 2):
                    break
                span = rest[: min(room, _even(len(rest), budget.most_rows))]
                cache.keep(self, self._build(span, source.part(span).rows, budget.size(len(span))))
            rest = rest[len(cache.blocks(self)[done].span) :]
            yield cache.blocks(self)[done]
            done += 1
        if rest:
            budget = cache.budget(source)
            size = _even(len(rest), budget.window_rows())
            spans = [rest[start : start + size] for start in range(0, len(rest), size)]
            with closing(Prefetcher(cache.device, source, spans, budget.footprint.staged)) as rows:
                for span in spans:
                    yield self._build(span, rows.take(), 0)

    def _build(self, span: range, rows: Array, size: int) -> Block:
        source, cache = replace(self._source.part(span), rows=rows), self._cache
        budget = replace(cache.budget(source), streaming=not size)
        segment = segment_on(
            cache.device, source, False, None if cache.limit == UNLIMITED else budget
        )
        return Block(span, segment, MaskSlice(span), size)


def _even(rows: int, most: int) -> int:
    """The length of nearly equal blocks, whose memory an allocator can use again."""
    return -(-rows // -(-rows // most))


class Prefetcher:
    """Uploads the next block's rows while this one is searched, if the backend can."""

    def __init__(self, device: Device, source: Source, spans: list[range], staged: int) -> None:
        self._rows = (source.part(span).rows for span in spans)
        backend = device.backend
        # Calls to a worker take turns, so nothing would overlap.
        overlaps = staged and on_host(source.rows) and not device.isolated
        self._stager = backend if overlaps and isinstance(backend, Stager) else None
        self._pool = ThreadPoolExecutor(1, "surefoot-upload")
        # The first is staged too, as an allocator shares no memory between queues.
        self._next = self._upload()

    def take(self) -> Array:
        if self._next is None:
            return next(self._rows)
        rows = self._next.result()
        self._next = self._upload()
        return rows

    def close(self) -> None:
        self._next = None
        self._pool.shutdown()

    def _upload(self) -> Future[Array] | None:
        if self._stager is None or (rows := next(self._rows, None)) is None:
            return None
        return self._pool.submit(contextvars.copy_context().run, self._stager.stage, rows)


class StreamedFactory(DeviceFactory):
    streams = True

    def __init__(self, devices: DeviceSet, device: Device, workload: Workload) -> None:
        super().__init__(devices, device)
        self._cache, self._once = BlockCache(device, workload.memory_limit), workload.once

    def build(self, source: Source, copy: bool, load: bool = True) -> Searcher:
        """Without `load`, the rows go to the device only at the first search."""
        source = kept_source(source, copy, self._once, [self._cache])
        segment = StreamedSegment(self._cache, source)
        if load and (not self._once or len(source.rows) > self._cache.room(source)):
            segment.load()
        return segment

    def limits(self, measure: Measure, dims: int) -> Limits:
        """Rows that stream are read again for each chunk of queries, so those are made large."""
        work = UNLIMITED if self._cache.streaming else self.device.limits(measure, dims).work
        return Limits((), UNLIMITED, work)

    def is_bulky(self, rows: Array) -> bool:
        return is_bulky(rows, [self._cache])


def kept_source(
    source: Source, copy: bool, once: bool, caches: list[BlockCache], on_host_only: bool = False
) -> Source:
    """The rows that blocks are built from: checked, and copied to the host if need be."""
    if not on_host(source.rows) and (copy or on_host_only):
        copy = copy and in_host_memory(source.rows)
        source = replace(source, rows=to_host(source.rows))
    if not once:  # the one search reads every row, and so finds a bad one itself
        source.check(release=any(cache.pages_through(source) for cache in caches))
    if not copy:
        return source
    if any(cache.device.info.kind != "cpu" for cache in caches):
        return source.copied() if fits_on_host(source.rows.nbytes) else source.spilled()
    # On the CPU alone, the copy is in the memory that the limit is on.
    if not caches[0].has_room_for_copy(source):
        return source.spilled()
    caches[0].count_copy(source := source.copied())
    return source


def is_bulky(rows: Array, caches: Iterable[BlockCache]) -> bool:
    return bool(8 * math.prod(rows.shape) * rows.dtype.itemsize > min(c.limit for c in caches))
