"""A CPU store whose scans skip cells, and may read only prefixes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import surefoot._native as _native
from surefoot._backends.cpu.store import CpuStore, precisions
from surefoot._backends.host import (
    TILE_ROWS,
    HostStore,
    PackedRows,
    RowPacker,
    packed_bytes,
    padded_vectors,
    scan_format,
)
from surefoot._backends.host_bounds import CellBound, Projection
from surefoot._protocols.bounds import Normalization, Precision
from surefoot._protocols.metrics import Measure
from surefoot._protocols.pruning import Cells, Layout, Prefix
from surefoot._protocols.search import Prepared, Request, Shortlist
from surefoot._util.arrays import HostArray, aligned_empty
from surefoot._util.settings import threads

_VALUES_AT_ONCE = 1 << 20
# A whole row takes about as long to bound as this many take to scan.
_WHOLE_ROW_COST, _FEWEST_WHOLE_ROWS = 12, 4096


class PrunableStore(CpuStore):
    """A `PruningStore`."""

    def least_keys(self, queries: HostArray, cells: Cells, gains: HostArray) -> HostArray:
        return CellBound(self._kernel, self.measure, cells)(queries, gains)[0]

    def pruned(self, layout: Layout) -> "PrunedStore":
        # A tile's rows must be about equally far from the centre that they are packed about.
        order = np.argsort(layout.nearest.keys) if layout.own_centres else self.order
        store = PrunedStore(self._kernel, self.rows, self._ids, self.measure, layout, order)
        if self._confined:
            store.confine(self.workspace)
        return store

    def pruned_bytes(self, prefix: Prefix | None) -> int:
        if not prefix:
            first = precisions(self._kernel, self.measure, self.rows.shape[1])[0]
            return packed_bytes(self.rows.shape[1], self._kernel)[first]
        whole = np.dtype(prefix.whole).itemsize * self.rows.shape[1]
        return int(4 * self.format("int8").words(len(prefix.tail)) + whole + 10)


class _WholeRows(NamedTuple):
    codes: HostArray
    """(tiles, TILE_ROWS, dims), as each row is read by itself."""
    bias: HostArray
    tiles: HostArray


@dataclass(frozen=True)
class _Copy:
    """What one precision's scan reads."""

    packed: PackedRows
    form: Any
    """For its queries, which `projection` has normalized."""
    projection: Projection
    centres: HostArray | None
    grid: float
    whole: _WholeRows | None


class PrunedStore(CpuStore):
    """Rows lie cell by cell. Each cell's last is repeated, and masked, to fill its last tile."""

    def __init__(
        self,
        kernel: Any,
        rows: HostArray,
        ids: HostArray,
        measure: Measure,
        layout: Layout,
        order: HostArray,
    ) -> None:
        super().__init__(kernel, rows, ids, measure, False)
        self._prefix, self._own_centres = layout.prefix, layout.own_centres
        self._bound = CellBound(kernel, measure, layout.cells)
        self._plain = HostStore(kernel, rows, ids, measure, False)
        """Packs the whole rows and queries that follow up a prefix's hits."""
        self._copies: dict[Precision, _Copy] = {}
        self._masked: dict[Precision, tuple[HostArray, HostArray]] = {}

        labels, count = layout.nearest.ids, len(layout.cells.radii)
        order = order[np.argsort(labels[order].astype(np.int16), kind="stable")].astype(np.int32)
        sizes = np.bincount(labels, minlength=count)
        places = np.repeat(sizes.cumsum(), -sizes % TILE_ROWS)
        self.order = self._plain.order = np.insert(order, places, order[places - 1])
        self._padding = places + np.arange(len(places))
        tiles = -(-sizes // TILE_ROWS)
        self._edges = np.append(0, tiles.cumsum()).astype(np.int32)

    def pack(self, normalization: Normalization, precision: Precision) -> None:
        prefix = self._prefix if precision == "prefix" else None
        codes: Precision = "int8" if prefix else precision
        projection = Projection(self._kernel, self.measure, normalization, prefix)
        measure = Measure.SQUARED if self.measure is Measure.CHORD else self.measure
        form = scan_format(measure, codes, projection.dims, self._kernel)
        centres = self._centres(normalization)
        normalized = projection.of_centres(centres)
        wholes = self._plain.packer(normalization, prefix.whole if prefix else codes)
        packed = PackedRows.empty(int(self._edges[-1]), form.words(projection.dims))
        if prefix:
            values = np.empty((self._step * TILE_ROWS, projection.dims))
            packer = RowPacker(self._kernel, values, self.order, form, wholes.normalization)
            for cell, positions, out in self._pieces(packed):
                projection.of_rows(self.rows, positions, values[: len(positions)])
                listed = np.arange(len(positions), dtype=np.int32)
                replace(packer, normalization=(normalized[cell], 1.0, 0.0)).pack(listed, out)
        else:
            packer, (_, scale, grid) = self.packer(normalization, codes), wholes.normalization
            padded = padded_vectors(centres)
            for cell, positions, out in self._pieces(packed):
                replace(packer, normalization=(padded[cell], scale, grid)).pack(positions, out)
        packed.bias.reshape(-1)[self._padding] = -np.inf
        self._copies[precision] = _Copy(
            *(packed, form, projection, normalized if self._own_centres else None),
            0.0 if prefix else normalization.grid,
            prefix and self._pack_whole(wholes, np.dtype(prefix.whole)),
        )

    def batch(self, precision: Precision, k: int, capacity: int, queries: int) -> int:
        most = self._scratch // (16 * (len(self._edges) + 2 * self.rows.shape[1]))
        return max(1, min(most, super().batch(precision, k, capacity, queries)))

    def dense_scans(self, k: int, queries: int) -> tuple[Precision, ...]:
        return ()

    def prepare(self, queries: HostArray, precision: Precision) -> Prepared:
        whole = self._plain.prepare(queries, "int16" if precision == "prefix" else "float32")
        with np.errstate(all="ignore"):  # a query that is too far reaches no cell
            vectors = self._copies[precision].projection.of_queries(queries, whole.terms[1])
        if self._from_keys(precision):
            whole.terms[::2] *= 0  # the offset and its size; NaN stays
        return Prepared(queries, precision, whole.terms, (vectors, whole.codes))

    def shortlist(self, prepared: Prepared, request: Request) -> Shortlist:
        (count, dims), copy = self.rows.shape, self._copies[prepared.precision]
        (vectors, queries), (offsets, gains, _), whole = prepared.codes, prepared.terms, None
        if copy.whole:
            most = max(count // _WHOLE_ROW_COST, _FEWEST_WHOLE_ROWS)
            asking = queries.codes, queries.start, queries.factors
            whole = copy.whole.codes.view(np.uint8), dims, *copy.whole[1:], asking, most
        bias = self._bias(prepared.precision, request.allowed)
        read = np.empty((len(gains), 2), np.int64)
        found = _native.pruned_shortlist(
            *(self._kernel, copy.form, (self.order, copy.packed.codes, bias, copy.packed.tiles)),
            (
                vectors,
                copy.projection.dims,
                copy.centres,
                copy.grid,
                self._from_keys(prepared.precision),
            ),
            *(request.k, request.capacity, request.caution, request.lower_bounds),
            request.filter and self._in_packed_order(request.filter),
            (self._edges, *self._bound(prepared.queries, gains), offsets),
            *(whole, read, threads()),
        )
        rows = read[:, 0] * (copy.projection.dims / dims) + read[:, 1]
        return Shortlist(*found)._replace(read=np.minimum(rows, count))

    def _from_keys(self, precision: Precision) -> bool:
        """Whether scores leave out the query's length, so that float32 resolves far clusters."""
        return self._own_centres and self.measure.biased and precision != "prefix"

    def _centres(self, normalization: Normalization) -> HostArray:
        """What each cell's rows are packed about. Integers stay integers."""
        own = self._bound.centres
        if not self._own_centres:
            return np.broadcast_to(normalization.centre, own.shape)
        return own.round() if normalization.grid and self.measure is not Measure.CHORD else own

    @property
    def _step(self) -> int:
        """The tiles that are packed at once."""
        return max(1, _VALUES_AT_ONCE // int(self.rows.shape[1] * TILE_ROWS))

    def _pieces(self, packed: PackedRows) -> Iterator[tuple[int, HostArray, PackedRows]]:
        """A cell, some of its rows' positions, and their tiles."""
        for cell, (start, stop) in enumerate(itertools.pairwise(self._edges.tolist())):
            for first in range(start, stop, self._step):
                some = slice(first, min(stop, first + self._step))
                positions = self.order[some.start * TILE_ROWS : some.stop * TILE_ROWS]
                tiles = PackedRows(packed.codes[some], packed.bias[some], packed.tiles[some])
                yield cell, positions, tiles

    def _pack_whole(self, packer: RowPacker, kind: np.dtype[Any]) -> _WholeRows:
        dims, factors = self.rows.shape[1], PackedRows.empty(packer.tiles, 0)
        codes = aligned_empty((packer.tiles, TILE_ROWS, dims), kind)
        by_word, first = PackedRows.empty(self._step, packer.words).codes, 0
        for _, positions, out in self._pieces(factors):
            words = packer.pack(positions, replace(out, codes=by_word[: len(out.bias)])).codes
            by_row = np.ascontiguousarray(words.swapaxes(1, 2)).view(kind)
            codes[first : (first := first + len(words))] = by_row[..., :dims]
        return _WholeRows(codes, factors.bias, factors.tiles)

    def _bias(self, precision: Precision, allowed: HostArray | None) -> HostArray:
        """A mask's is kept, as applying it takes longer than a query that skips most cells."""
        bias, known = self._copies[precision].packed.bias, self._masked.get(precision)
        if allowed is None:
            return bias
        if known is None or known[0] is not allowed:
            masked = np.where(allowed[self.order], bias.reshape(-1), np.float32(-np.inf))
            known = self._masked[precision] = allowed, masked
        return known[1]
