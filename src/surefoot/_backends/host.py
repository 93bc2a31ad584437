"""Rows in host memory, packed and re-ranked by the native core.

The CPU backend adds a scan to this. So does any backend whose device cannot do float64.
"""

import functools
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

import surefoot._native as _native
from surefoot._backends.sparse import MOST_ROWS_TO_BEAT_SCANS
from surefoot._errors import DeviceFaultError, DeviceUnavailableError
from surefoot._protocols.bounds import TILE_FACTORS, Normalization, Precision, rounding
from surefoot._protocols.metrics import PARTIALS, Measure, reproduces_formula
from surefoot._protocols.search import Certificate, Nearest, Prepared, Ranges, Shortlist, Within
from surefoot._util.arrays import Array, HostArray, aligned_empty, to_host
from surefoot._util.copying import copied
from surefoot._util.settings import threads

TILE_ROWS: int = _native.TILE_ROWS
_ALL = 1 << 40
_BITS = {"int8": 8, "int16": 16, "float32": 32}
# Rows are held a second time, without their zeros, if no more than this share of them is left.
_SPARSE_SHARE = 1 / 8
# The sparse formula reads each column that is not zero in a row or in any of a block of queries.
# It beats the plain formula up to one share of the columns, and a float32 scan up to the other.
_SPARSE_QUERIES, _SHARE_TO_BEAT_FORMULA, SHARE_TO_BEAT_SCAN = 16, 1 / 2, 1 / 12


def kernel_names() -> list[str]:
    """The instruction sets that this processor can run, fastest first."""
    return [kernel.name for kernel in _native.kernels()]


def choose_kernel(name: str | None = None) -> Any:
    """The named kernel, or that of SUREFOOT_CPU_KERNEL, or the fastest."""
    name = name or os.environ.get("SUREFOOT_CPU_KERNEL")
    for kernel in _native.kernels():
        if not name or kernel.name == name:
            _check_formula(kernel)
            return kernel
    raise DeviceUnavailableError(
        f"this processor cannot run the kernel {name!r}; it can run {', '.join(kernel_names())}"
    )


@functools.cache
def _check_formula(kernel: Any) -> None:
    """Refuse a build whose compiler fused or reordered the exact formula."""

    def keys(query: HostArray, rows: HostArray, measure: Measure) -> Any:
        stored = (rows, np.arange(len(rows), dtype=np.int64), measure)
        return kernel.compare_all(*stored, query, None, len(rows), np.inf, 1)[1]

    if not reproduces_formula(keys):
        raise DeviceUnavailableError(
            f"this build of surefoot would not give exact answers: its {kernel.name} kernel "
            "rounds a known distance wrongly, so the compiler fused or reordered the "
            "arithmetic. Build it again without options such as -ffast-math, "
            "-ffp-contract=fast or /fp:fast, with GCC, clang or Visual Studio 2022 or later"
        )


def scan_format(measure: Measure, precision: Precision, dims: int, kernel: Any) -> Any:
    """The codes are laid out for the kernel's own scan, or are plain if it is None."""
    return _native.Format(measure, _BITS[precision], rounding(precision, dims), kernel)


def packed_bytes(dims: int, kernel: Any = None) -> dict[Precision, int]:
    """What `pack_rows` makes of a row: codes, a bias, and its share of the tile's factors.

    The codes are plain, or laid out for a kernel's own scan.
    """
    int8 = _native.Format(Measure.SQUARED, 8, 0.0, kernel).words(dims)
    return {"int8": 4 * int8 + 5, "int16": 4 * -(-dims // 2) + 5, "float32": 4 * dims + 5}


@dataclass(frozen=True)
class PackedRows:
    """Tiles of TILE_ROWS rows. A word is four int8 codes, two of int16, or one float32."""

    codes: HostArray
    """(tiles, words, TILE_ROWS) uint32."""
    bias: HostArray
    """(tiles, TILE_ROWS) float32; -infinity past the last row."""
    tiles: HostArray
    """(tiles, 6) float32, in the order of TILE_FACTORS."""

    @staticmethod
    def empty(tiles: int, words: int) -> "PackedRows":
        return PackedRows(
            aligned_empty((tiles, words, TILE_ROWS), np.uint32),
            np.empty((tiles, TILE_ROWS), np.float32),
            np.empty((tiles, len(TILE_FACTORS)), np.float32),
        )


@dataclass(frozen=True)
class PackedQueries:
    codes: HostArray
    """(m, words) uint32."""
    start: HostArray
    """int32, (m,) for plain codes: what each sum starts from, to cancel the rows' offset."""
    factors: HostArray
    """(3, m) float32: step, length, residual."""
    slacks: HostArray | None = None
    """(m,) float32: see `Prefix.slack`."""

    def __getitem__(self, some: HostArray) -> "PackedQueries":
        slacks = None if self.slacks is None else self.slacks[some]
        return PackedQueries(self.codes[some], self.start[some], self.factors[:, some], slacks)


@dataclass(frozen=True)
class RowPacker:
    """Packs any of a store's rows for one scan. It does not keep the store alive."""

    kernel: Any
    rows: HostArray
    order: HostArray
    form: Any
    normalization: tuple[HostArray, float, float]

    @property
    def tiles(self) -> int:
        return -(-len(self.order) // TILE_ROWS)

    @property
    def words(self) -> int:
        return int(self.form.words(self.rows.shape[1]))

    def pack(self, positions: HostArray, out: PackedRows | None = None) -> PackedRows:
        """The rows at these int32 positions, in that order."""
        out = out or PackedRows.empty(-(-len(positions) // TILE_ROWS), self.words)
        arrays = (positions, out.codes, out.bias, out.tiles)
        self.kernel.pack_rows(self.rows, self.form, *self.normalization, *arrays, threads())
        return out


class HostStore:
    """All of a Store but `pack`, `batch` and `shortlist`.

    Without `plain_codes`, int8 codes are laid out for the kernel's own scan.
    """

    order: HostArray
    """Set by `compute_norms`: (rows,) int32, the stored row at each packed position."""

    def __init__(
        self,
        kernel: Any,
        rows: Array,
        ids: HostArray | range,
        measure: Measure,
        copy: bool,
        plain_codes: bool = True,
    ) -> None:
        host = to_host(rows)
        self.rows = copied(host) if copy and host is rows else host
        self.measure = measure
        self.workspace, self._confined = _ALL, False
        self._kernel = kernel
        self._ids = np.arange(ids.start, ids.stop) if isinstance(ids, range) else ids
        self._scanner = None if plain_codes else kernel

    def confine(self, workspace: int) -> None:
        self.workspace, self._confined = workspace, True

    def compute_norms(self, centre: HostArray) -> float:
        squares = np.empty(len(self.rows))
        self._kernel.compute_norms(
            self.rows, self.measure, padded_vectors(centre), squares, threads()
        )
        longest = float(squares.max())
        # One sort of words that hold a length's leading bits above the row's number is several
        # times quicker than argsort. The likeliest neighbours come first.
        words = squares.view(np.uint64)
        if self.measure is Measure.PRODUCT:
            np.invert(words, out=words)
        row_bits = np.uint64((1 << len(words).bit_length()) - 1)
        words &= ~row_bits
        words |= np.arange(len(words), dtype=np.uint64)
        words.sort()
        words &= row_bits
        self.order = words.astype(np.int32)
        return longest

    def pack_rows(self, normalization: Normalization, precision: Precision) -> PackedRows:
        return self.packer(normalization, precision).pack(self.order)

    def packer(self, normalization: Normalization, precision: Precision) -> RowPacker:
        self._normalization = (
            padded_vectors(normalization.centre),
            normalization.scale,
            normalization.grid,
        )
        form = self.format(precision)
        return RowPacker(self._kernel, self.rows, self.order, form, self._normalization)

    def format(self, precision: Precision) -> Any:
        return scan_format(self.measure, precision, self.rows.shape[1], self._scanner)

    def prepare(self, queries: HostArray, precision: Precision) -> Prepared:
        packed, terms = self._pack_queries(queries, self.format(precision), self._normalization)
        return Prepared(queries, precision, terms, packed)

    def _pack_queries(
        self, queries: HostArray, form: Any, normalization: tuple[HostArray, float, float]
    ) -> tuple[PackedQueries, HostArray]:
        count, dims = queries.shape
        words = form.words(dims)
        packed = PackedQueries(
            aligned_empty((count, words), np.uint32),
            np.empty(count * form.starts(words), np.int32),
            np.empty((3, count), np.float32),
        )
        terms = np.empty((3, count))
        arrays = (packed.codes, packed.start, packed.factors, terms)
        self._kernel.pack_queries(queries, form, *normalization, *arrays, threads())
        return packed, terms

    def rerank_nearest(
        self, prepared: Prepared, shortlist: Shortlist, k: int
    ) -> tuple[Nearest, Certificate]:
        *ranked, lowest = self._rerank(prepared, shortlist, k, np.inf)
        nearest = padded_to(Within(*ranked), k)
        bounds = nearest.keys[:, -1]
        return nearest, Certificate(shortlist.thresholds, prepared.terms, bounds, lowest)

    def rerank_within(
        self, prepared: Prepared, shortlist: Shortlist, limit: float
    ) -> tuple[Within, Certificate]:
        *ranked, lowest = self._rerank(prepared, shortlist, _ALL, limit)
        bounds = np.full(len(lowest), limit)
        return Within(*ranked), Certificate(shortlist.thresholds, prepared.terms, bounds, lowest)

    def formula_beats_scans(self, queries: HostArray) -> bool:
        """Those of a card."""
        few = len(self.rows) <= MOST_ROWS_TO_BEAT_SCANS
        return few and self._share_of_terms(queries) <= SHARE_TO_BEAT_SCAN

    def compare_nearest(self, queries: HostArray, allowed: HostArray | None, k: int) -> Nearest:
        if self._share_of_terms(queries) <= _SHARE_TO_BEAT_FORMULA:
            return padded_to(self._compare_sparse(queries, allowed, k, np.inf), k)
        nearest = Nearest(np.empty((len(queries), k)), np.empty((len(queries), k), np.int64))
        stored = (self.rows, self._ids, self.measure)
        chosen = None if allowed is None else np.flatnonzero(allowed)
        self._kernel.nearest_of_all(*stored, queries, chosen, k, *nearest, threads())
        return nearest

    def compare_within(self, queries: HostArray, allowed: HostArray | None, limit: float) -> Within:
        if self._share_of_terms(queries) <= _SHARE_TO_BEAT_FORMULA:
            return self._compare_sparse(queries, allowed, len(self.rows), limit)
        stored = (self.rows, self._ids, self.measure)
        chosen = None if allowed is None else np.flatnonzero(allowed)
        found = self._kernel.compare_all(*stored, queries, chosen, _ALL, limit, threads())
        return Within(*found[:3])

    def nearest_in_ranges(self, queries: HostArray, ranges: Ranges, k: int) -> Nearest:
        nearest = Nearest(np.empty((len(queries), k)), np.empty((len(queries), k), np.int64))
        stored = (self.rows, self._ids, self.measure)
        self._kernel.compare_ranges(*stored, queries, *ranges, k, np.inf, *nearest, threads())
        return nearest

    def within_ranges(self, queries: HostArray, ranges: Ranges, limit: float) -> Within:
        arguments = (self.rows, self._ids, self.measure, queries, *ranges, _ALL, limit)
        return Within(*self._kernel.compare_ranges(*arguments, None, None, threads())[:3])

    def _compare_sparse(
        self, queries: HostArray, allowed: HostArray | None, k: int, limit: float
    ) -> Within:
        return Within(*self._sparse.compare(self._ids, queries, allowed, k, limit, threads())[:3])

    def _share_of_terms(self, queries: HostArray) -> float:
        """The share of the columns that the sparse formula would read."""
        if self._nonzero_share > _SPARSE_SHARE or not len(queries):
            return 1.0
        used = _sample(queries, _SPARSE_QUERIES).any(axis=0)
        return self._nonzero_share + float(used.mean())

    @functools.cached_property
    def _nonzero_share(self) -> float:
        """Of the rows' values; 1 where a sparse copy would not pay, or is under a memory limit."""
        rows, sample = self.rows, _sample(self.rows, _SPARSE_QUERIES)
        if self._confined or np.count_nonzero(sample) > _SPARSE_SHARE * sample.size:
            return 1.0
        return (np.count_nonzero(rows) + 2 * len(rows)) / rows.size  # a row's ends count too

    @functools.cached_property
    def _sparse(self) -> Any:
        return _native.SparseRows(self._kernel, self.rows, self.measure, threads())

    def _rerank(
        self, prepared: Prepared, shortlist: Shortlist, k: int, limit: float
    ) -> tuple[HostArray, ...]:
        stored = (self.rows, self._ids, self.measure)
        listed = (*shortlist[:4], prepared.terms[1])
        try:
            ranked = self._kernel.rerank(*stored, prepared.queries, *listed, k, limit, threads())
        except IndexError as error:
            raise DeviceFaultError(str(error)) from None
        return tuple(ranked)


def _sample(matrix: HostArray, most: int) -> HostArray:
    return matrix[:: -(-len(matrix) // most)]


def padded_vectors(vectors: HostArray) -> HostArray:
    """With zeros on the last axis, as the native core reads float64 vectors."""
    zeros = np.zeros((*vectors.shape[:-1], -vectors.shape[-1] % PARTIALS))
    return np.concatenate([vectors, zeros], axis=-1)


def padded_to(ranked: Within, k: int) -> Nearest:
    counts, keys, ids = ranked
    if len(keys) == len(counts) * k:
        return Nearest(keys.reshape(-1, k), ids.reshape(-1, k))
    nearest = Nearest(np.full((len(counts), k), np.inf), np.full((len(counts), k), -1))
    present = np.arange(k) < counts[:, None]
    nearest.keys[present], nearest.ids[present] = keys, ids
    return nearest
