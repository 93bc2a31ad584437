"""The backend protocol in plain NumPy: slow, and the specification that the others are held to."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from surefoot._backends.blas import DriverlessBackend
from surefoot._protocols.bounds import FARTHEST, MARGIN, TINY, Normalization, Precision, rounding
from surefoot._protocols.metrics import Measure, exact_keys, widen
from surefoot._protocols.search import (
    Certificate,
    Footprint,
    Limits,
    Nearest,
    Prepared,
    Ranges,
    Request,
    Scan,
    Shortlist,
    Within,
)
from surefoot._util.arrays import Array, HostArray, to_host

_BLOCK_VALUES = 1 << 20


class ReferenceBackend(DriverlessBackend):
    def limits(self, measure: Measure, dims: int) -> Limits:
        fine = Scan("float32", capacity_share=1 / 8, least=64, most=1 << 20)
        coarse = Scan("int8", capacity_share=1 / 16, least=64, most=1 << 20)
        return Limits(
            (coarse, fine) if measure.by_product else (fine,),
            rows=1 << 30,
            work=1e9,
            formula_work=5e7,
        )

    def footprint(self, measure: Measure, dims: int, dtype: str) -> Footprint:
        # Packing holds several float64 copies of the rows at once.
        codes = 4 * dims + 20
        return Footprint(48 * dims + 96, {"int8": codes, "float32": codes}, 32 << 10, 16 << 20)

    def store(
        self, rows: Array, ids: HostArray | range, measure: Measure, copy: bool
    ) -> "ReferenceStore":
        host = to_host(rows)
        return ReferenceStore(host.copy() if copy else host, np.asarray(ids, np.int64), measure)


@dataclass(frozen=True)
class _Codes:
    """Vectors as a scan sees them, each one a tile of its own. All arrays are float32."""

    codes: HostArray
    step: HostArray
    length: HostArray
    residual: HostArray


class ReferenceStore:
    def __init__(self, rows: HostArray, ids: HostArray, measure: Measure) -> None:
        self.rows = rows
        self._ids = ids
        self._measure = measure
        self._listed = _BLOCK_VALUES
        self._packed: dict[Precision, _Codes] = {}

    def confine(self, workspace: int) -> None:
        self._listed = min(_BLOCK_VALUES, workspace // 32)

    def compute_norms(self, centre: HostArray) -> float:
        with np.errstate(invalid="ignore"):
            return float(self._normalize(self.rows, Normalization(centre, 1.0, 0.0))[1].max())

    def pack(self, normalization: Normalization, precision: Precision) -> None:
        self._normalization = normalization
        vectors, squares = self._normalize(self.rows, normalization)
        packed = self._round(vectors, squares, precision, normalization.grid)
        if self._measure.by_product:
            length = packed.length.astype(np.float64)
            residual = packed.residual + rounding(precision, len(normalization.centre)) * length
            packed = _Codes(packed.codes, packed.step, packed.length, _rounded_up(residual))
        squares *= self._measure.biased
        self._bias = (TINY - (1 - MARGIN) * squares / 2).astype(np.float32)
        self._slack = _rounded_up(2 * TINY + 2 * MARGIN * squares)
        self._packed[precision] = packed

    def batch(self, precision: Precision, k: int, capacity: int, queries: int) -> int:
        return max(1, self._listed // capacity)

    def prepare(self, queries: HostArray, precision: Precision) -> Prepared:
        normalization, count = self._normalization, len(queries)
        gain = np.full(count, normalization.scale)
        if self._measure is Measure.PRODUCT:
            vectors = widen(queries, self._measure)
            own_scale = np.ldexp(1.0, -np.frexp(np.abs(vectors).max(axis=1))[1])
            vectors *= own_scale[:, None]
            squares = (vectors * vectors).sum(axis=1)
            products = vectors * (normalization.centre * normalization.scale)
            terms = [-products.sum(axis=1), gain * own_scale, np.abs(products).sum(axis=1)]
        else:
            with np.errstate(over="ignore"):
                vectors, squares = self._normalize(queries, normalization)
            if self._measure.biased:
                terms = [squares / 2, gain * normalization.scale / 2, squares / 2]
            else:
                terms = [np.zeros(count), gain, np.zeros(count)]
        far = ~(squares <= FARTHEST**2)
        vectors[far], squares[far], terms[0][far] = 0, 0, np.nan
        grid = 0.0 if self._measure is Measure.PRODUCT else normalization.grid
        codes = self._round(vectors, squares, precision, grid)
        return Prepared(queries, precision, np.stack(terms), codes)

    def shortlist(self, prepared: Prepared, request: Request) -> Shortlist:
        rows, queries = self._packed[prepared.precision], prepared.codes
        allowed = for_all = self._positions(request.allowed)
        listed, listed_bounds, thresholds = [], [], request.lower_bounds.copy()
        for i in range(len(thresholds)):
            if request.filter is not None:
                groups, named, inside = request.filter
                allowed = for_all[(groups[for_all] == named[i]) == inside]
            error = queries.length[i] * rows.residual + queries.residual[i] * rows.length
            raw = self._raw(queries.codes[i], rows.codes, prepared.precision)
            uppers = raw * (queries.step[i] * rows.step) + self._bias + error
            lowers = (uppers - np.float32(1 + request.caution) * error - self._slack)[allowed]
            if 0 < request.k <= len(lowers):
                thresholds[i] = max(thresholds[i], np.partition(lowers, -request.k)[-request.k])
            reaching = allowed[uppers[allowed] >= thresholds[i]]
            if len(reaching) > request.capacity:
                reaching, thresholds[i] = reaching[:0], np.inf
            listed.append(reaching.astype(np.int32))
            listed_bounds.append(uppers[reaching])
        counts = np.array([len(part) for part in listed])
        joined = np.concatenate(listed), np.concatenate(listed_bounds)
        return Shortlist(np.cumsum(counts) - counts, counts, *joined, thresholds)

    def rerank_nearest(
        self, prepared: Prepared, shortlist: Shortlist, k: int
    ) -> tuple[Nearest, Certificate]:
        ranked, lowest = self._rerank(prepared, shortlist)
        nearest = _first(ranked, k)
        bounds = nearest.keys[:, -1]
        return nearest, Certificate(shortlist.thresholds, prepared.terms, bounds, lowest)

    def rerank_within(
        self, prepared: Prepared, shortlist: Shortlist, limit: float
    ) -> tuple[Within, Certificate]:
        ranked, lowest = self._rerank(prepared, shortlist)
        within, bounds = _up_to(ranked, limit), np.full(len(lowest), limit)
        return within, Certificate(shortlist.thresholds, prepared.terms, bounds, lowest)

    def compare_nearest(self, queries: HostArray, allowed: HostArray | None, k: int) -> Nearest:
        rows = self._positions(allowed)
        ranked = (self._ranked(self._keys(query, rows), rows) for query in queries)
        return _first([(keys[:k].copy(), ids[:k].copy()) for keys, ids in ranked], k)

    def compare_within(self, queries: HostArray, allowed: HostArray | None, limit: float) -> Within:
        rows = self._positions(allowed)
        return _up_to([self._ranked(self._keys(query, rows), rows) for query in queries], limit)

    def nearest_in_ranges(self, queries: HostArray, ranges: Ranges, k: int) -> Nearest:
        ranked = self._ranked_in(queries, ranges)
        return _first([(keys[:k].copy(), ids[:k].copy()) for keys, ids in ranked], k)

    def within_ranges(self, queries: HostArray, ranges: Ranges, limit: float) -> Within:
        return _up_to(list(self._ranked_in(queries, ranges)), limit)

    def _ranked_in(
        self, queries: HostArray, ranges: Ranges
    ) -> Iterator[tuple[HostArray, HostArray]]:
        for query, start, count in zip(queries, ranges.starts, ranges.counts, strict=True):
            rows = ranges.rows[start : start + count]
            yield self._ranked(self._keys(query, rows), rows)

    def _positions(self, allowed: HostArray | None) -> HostArray:
        return np.arange(len(self.rows)) if allowed is None else np.flatnonzero(allowed)

    def _normalize(
        self, rows: HostArray, normalization: Normalization
    ) -> tuple[HostArray, HostArray]:
        """Normalized vectors, and their squared lengths.

        A zero vector under cosine counts as a unit vector along an axis of its own.
        """
        widened = widen(rows, self._measure)
        vectors = (widened - normalization.centre) * normalization.scale
        squares = (vectors * vectors).sum(axis=1)
        if self._measure is Measure.CHORD:
            squares += ~widened.any(axis=1) * normalization.scale**2
        return vectors, squares

    def _round(
        self, vectors: HostArray, squares: HostArray, precision: Precision, grid: float
    ) -> _Codes:
        step = np.ones(len(vectors), np.float32)
        if precision == "int8":
            high, low = vectors.max(axis=1), vectors.min(axis=1)
            fits = (grid > 0) & (high <= 127 * grid) & (low >= -128 * grid)
            step[:] = np.where(fits, grid, np.maximum(np.maximum(high, -low) / 127, TINY))
            codes = np.clip(np.rint(vectors / step[:, None]), -128, 127).astype(np.float32)
        else:
            codes = np.where(np.abs(vectors) < TINY, 0, vectors).astype(np.float32)
        lost = vectors - codes.astype(np.float64) * step[:, None]
        if self._measure.by_product:
            residual = np.linalg.norm(lost, axis=1)
            return _Codes(
                codes, step, _rounded_up(np.sqrt(squares) + residual), _rounded_up(residual)
            )
        order = 1 if self._measure is Measure.MANHATTAN else np.inf
        share = rounding(precision, vectors.shape[1]) * np.linalg.norm(vectors, order, axis=1)
        residual = np.linalg.norm(lost, order, axis=1) + share
        return _Codes(codes, step, np.ones_like(step), _rounded_up(residual))

    def _raw(self, query: HostArray, rows: HostArray, precision: Precision) -> HostArray:
        if self._measure is Measure.MANHATTAN:
            return np.asarray(-np.abs(rows - query).sum(axis=1))
        if self._measure is Measure.CHEBYSHEV:
            return np.asarray(-np.abs(rows - query).max(axis=1))
        exact = np.float64 if precision == "int8" else np.float32  # float64 holds any int32 sum
        return np.einsum("ij,j->i", rows, query, dtype=exact).astype(np.float32)  # type: ignore[no-any-return]

    def _keys(self, query: HostArray, rows: HostArray) -> HostArray:
        widened = widen(query, self._measure)
        blocks = np.array_split(rows, 1 + len(rows) * len(query) // _BLOCK_VALUES)
        return np.concatenate(
            [exact_keys(widened, widen(self.rows[b], self._measure), self._measure) for b in blocks]
        )

    def _ranked(self, keys: HostArray, rows: HostArray) -> tuple[HostArray, HostArray]:
        order = np.lexsort((self._ids[rows], keys))
        return keys[order], self._ids[rows][order]

    def _rerank(
        self, prepared: Prepared, shortlist: Shortlist
    ) -> tuple[list[tuple[HostArray, HostArray]], HostArray]:
        ranked, lowest = [], np.empty(len(prepared.queries))
        for i, query in enumerate(prepared.queries):
            part = slice(shortlist.starts[i], shortlist.starts[i] + shortlist.counts[i])
            keys = self._keys(query, shortlist.rows[part])
            with np.errstate(over="ignore"):
                implied_offsets = prepared.terms[1, i] * keys + shortlist.upper_bounds[part]
            lowest[i] = implied_offsets.min(initial=np.inf)
            ranked.append(self._ranked(keys, shortlist.rows[part]))
        return ranked, lowest


def _rounded_up(values: HostArray) -> HostArray:
    return np.asarray(values * (1 + MARGIN), np.float32)


def _first(ranked: list[tuple[HostArray, HostArray]], k: int) -> Nearest:
    nearest = Nearest(np.full((len(ranked), k), np.inf), np.full((len(ranked), k), -1))
    for i, (keys, ids) in enumerate(ranked):
        nearest.keys[i, : len(keys)], nearest.ids[i, : len(ids)] = keys[:k], ids[:k]
    return nearest


def _up_to(ranked: list[tuple[HostArray, HostArray]], limit: float) -> Within:
    kept = [(keys[keys <= limit], ids[keys <= limit]) for keys, ids in ranked]
    counts = np.array([len(keys) for keys, _ in kept])
    return Within(counts, *(np.concatenate(column) for column in zip(*kept, strict=True)))
