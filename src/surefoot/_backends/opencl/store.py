"""Rows on a device that has float64, where they are also packed and re-ranked."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from surefoot._backends.leases import Lease
from surefoot._backends.opencl import sources
from surefoot._backends.opencl.card import CardArray, Scratch
from surefoot._backends.opencl.memory import Memory
from surefoot._backends.opencl.ranking import (
    FLOAT64_COST,
    Ranking,
    Widened,
    sorting_bytes,
    widened_bytes,
)
from surefoot._backends.opencl.recording import Recording, Recordings
from surefoot._backends.opencl.runtime import Kernel
from surefoot._backends.opencl.scan import PackedQueries, PackedRows
from surefoot._backends.opencl.scans import Scans
from surefoot._backends.opencl.shortlists import Shortlister
from surefoot._backends.opencl.sources import CHUNK_WORDS, TILE, Variant, chunks_of, type_code
from surefoot._protocols.bounds import TILE_FACTORS, Normalization, Precision, rounding
from surefoot._protocols.metrics import PARTIALS, Measure
from surefoot._protocols.search import (
    Certificate,
    Nearest,
    Prepared,
    Ranges,
    Request,
    Shortlist,
    Within,
)
from surefoot._util.arrays import HostArray

# With so many, 10 million rows fall into buckets of about a tile.
_SPLITTERS = 1 << 16
_INFINITE_KEY = 0x7FF00000


class Format(NamedTuple):
    """The packing kernels' arguments after the matrix."""

    centre: Memory
    scale: np.float64
    grid: np.float64
    rounding: np.float64
    integer: bool
    chunks: int


class _Codes(NamedTuple):
    packed: PackedQueries
    widened: Widened
    scratch: Scratch
    lease: Lease[Recording] | None


class CardStore:
    def __init__(
        self, rows: CardArray, scans: Scans, ids: HostArray | range, measure: Measure
    ) -> None:
        self.rows = rows
        self._card, self._scans, self._measure = rows.card, scans, measure
        self._scratch = Scratch(rows.card)
        self._ranking = Ranking(rows, ids, measure, self._scratch)
        self._recordings, self._confined = Recordings(rows.card), False
        self._formats: dict[Precision, Format] = {}

    def confine(self, workspace: int) -> None:
        self._scratch.confine(workspace)
        self._confined, self._ranking.sparse.is_possible = True, False

    def compute_norms(self, centre: HostArray) -> float:
        """Only the leading bits of the greatest, as its exponent is all that is used."""
        card, (count, dims) = self._card, self.rows.shape
        keys, highest = card.allocate(4 * count), self._scratch.holding(np.zeros(1, np.uint32))
        matrix = self._matrix(self.rows, self._measure)
        arguments = (*matrix, self._upload_centre(centre), keys, highest)
        self._launch("compute_norms", count, FLOAT64_COST * dims, arguments)
        order = self._sort(CardArray(card, keys, (count,), np.uint32))
        self._lists = Shortlister(card, self._scans, self._scratch, self._measure, order)
        key = int(card.download(highest, np.uint32, 1)[0])
        return math.inf if key >= _INFINITE_KEY else float(np.uint64(key << 32).view(np.float64))

    def _sort(self, keys: CardArray) -> Memory:
        card, count = self._card, len(keys)
        if count <= _SPLITTERS:
            return card.upload(keys[:].argsort().astype(np.int32))
        splitters = np.sort(keys[np.random.default_rng(0).integers(count, size=_SPLITTERS)])
        sizes = self._scratch.holding(np.zeros(_SPLITTERS + 1, np.int32))
        places, order = card.allocate(4 * count), card.allocate(4 * count)
        bounds = (self._scratch.holding(splitters), _SPLITTERS)
        self._launch("count_buckets", count, 512, (keys.memory, count, *bounds, sizes, places))
        counted = card.download(sizes, np.int32, _SPLITTERS + 1)
        starts = self._scratch.holding(np.cumsum(counted, dtype=np.int32) - counted)
        self._launch("fill_order", count, 128, (keys.memory, count, starts, places, order))
        return order

    def pack(self, normalization: Normalization, precision: Precision) -> None:
        dims = self.rows.shape[1]
        form, packed = self._format(normalization, precision, dims), self._empty(precision, dims)
        self._pack_into(packed, self.rows, self._measure, form, self._lists.order, 0)
        self._formats[precision], self._lists.packed[precision] = form, packed

    def _format(self, normalization: Normalization, precision: Precision, dims: int) -> Format:
        numbers = np.array([normalization.scale, normalization.grid, rounding(precision, dims)])
        centre = self._upload_centre(normalization.centre)
        return Format._make((centre, *numbers, precision == "int8", chunks_of(precision, dims)))

    def _empty(self, precision: Precision, dims: int) -> PackedRows:
        count, chunks = len(self.rows), chunks_of(precision, dims)
        words = TILE * chunks * CHUNK_WORDS[precision], 2 * len(TILE_FACTORS), TILE
        buffers = (self._card.allocate(4 * -(-count // TILE) * each) for each in words)
        return PackedRows(precision, count, chunks, *buffers)

    def _pack_into(
        self,
        packed: PackedRows,
        rows: CardArray,
        measure: Measure,
        form: Format,
        order: Memory | None,
        first: int,
    ) -> None:
        """From the `first` packed position on."""
        count, dims = rows.shape
        outputs = (packed.codes, order, first, packed.biases, packed.factors)
        kernel, runtime = self._kernels(rows, measure)["pack_rows"], self._card.runtime
        arguments = (*self._matrix(rows, measure), *form, *outputs)
        threads, cost = count + -count % TILE, 2 * FLOAT64_COST * dims
        # Memory is taken at its first use, so only now is it sure that there was enough.
        runtime.wait(runtime.launch_threads(kernel, threads, cost, arguments))

    def batch(self, precision: Precision, k: int, capacity: int, queries: int) -> int:
        other = self._bytes_to_pack(precision) + sorting_bytes(capacity, k)
        return self._lists.batch(precision, k, capacity, other + 16 * capacity * (not k))

    def _bytes_to_pack(self, precision: Precision) -> int:
        return 2 * widened_bytes(self.rows.shape[1])

    def prepare(self, queries: HostArray | CardArray, precision: Precision) -> Prepared:
        # Under a memory limit nothing is kept between calls.
        lease = None
        if isinstance(queries, np.ndarray) and not self._confined:
            lease = self._recordings.lease(queries, precision)
        scratch, matrix = (lease.value, lease.value.queries) if lease else (self._scratch, queries)
        packed, widened, terms = scratch.stage(
            "prepare", None, lambda: self._pack_queries(scratch, matrix, precision)
        )
        return Prepared(queries, precision, terms, _Codes(packed, widened, scratch, lease))

    def _pack_queries(
        self, scratch: Scratch, queries: HostArray | CardArray, precision: Precision
    ) -> tuple[PackedQueries, Widened, CardArray]:
        return self._encode(scratch, queries, self._measure, self._formats[precision])

    def _encode(
        self, scratch: Scratch, queries: HostArray | CardArray, measure: Measure, form: Format
    ) -> tuple[PackedQueries, Widened, CardArray]:
        (count, dims), take = queries.shape, scratch.take
        padded = -(-count // TILE) * TILE
        words = form.chunks * CHUNK_WORDS["int8" if form.integer else "float32"]
        codes = take(4 * padded * max(1, words))
        factors, terms = take(16 * padded), take(24 * count)
        values = take(count * widened_bytes(dims))
        inputs = (*self._matrix(queries, measure), *form)
        kernel, cost = self._kernels(queries, measure)["pack_queries"], 3 * FLOAT64_COST * dims
        scratch.launch(kernel, count, cost, (*inputs, codes, values, factors, terms))
        own_terms = CardArray(self._card, terms, (3, count), np.float64)
        return PackedQueries(count, codes, factors), Widened(count, values, terms), own_terms

    def shortlist(self, prepared: Prepared, request: Request) -> Shortlist:
        own: _Codes = prepared.codes
        return self._lists.shortlist(own.scratch, prepared.precision, own.packed, request)

    def rerank_nearest(
        self, prepared: Prepared, shortlist: Shortlist, k: int
    ) -> tuple[Nearest, Certificate]:
        return self._ranking.nearest(prepared.codes.scratch, prepared.codes.widened, shortlist, k)

    def rerank_within(
        self, prepared: Prepared, shortlist: Shortlist, limit: float
    ) -> tuple[Within, Certificate]:
        return self._ranking.within(prepared.codes.widened, shortlist, limit)

    def formula_beats_scans(self, queries: HostArray) -> bool:
        return self._ranking.sparse.beats_scans(queries)

    def compare_nearest(self, queries: HostArray, allowed: HostArray | None, k: int) -> Nearest:
        return self._ranking.compare_nearest(queries, allowed, k)

    def compare_within(self, queries: HostArray, allowed: HostArray | None, limit: float) -> Within:
        return self._ranking.compare_within(queries, allowed, limit)

    def nearest_in_ranges(self, queries: HostArray, ranges: Ranges, k: int) -> Nearest:
        return self._ranking.nearest_in_ranges(queries, ranges, k)

    def within_ranges(self, queries: HostArray, ranges: Ranges, limit: float) -> Within:
        return self._ranking.within_ranges(queries, ranges, limit)

    def _matrix(self, matrix: HostArray | CardArray, measure: Measure) -> tuple[Any, ...]:
        """The first arguments of the packing kernels."""
        (count, dims), memory = matrix.shape, self._scratch.holding(matrix)
        return memory, type_code(matrix.dtype), dims, count, measure

    def _upload_centre(self, centre: HostArray) -> Memory:
        return self._card.upload(np.pad(centre, (0, -len(centre) % PARTIALS)))

    def _kernels(self, matrix: HostArray | CardArray, measure: Measure) -> Mapping[str, Kernel]:
        return self._card.compiler.build(sources.packing(Variant.of(matrix.dtype, measure)))

    def _launch(self, name: str, threads: int, cost: float, arguments: tuple[Any, ...]) -> Any:
        kernel = self._kernels(self.rows, self._measure)[name]
        return self._card.runtime.launch_threads(kernel, threads, cost, arguments)
