"""The host's part of a `CardPruningStore`, for a device without float64."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from surefoot._backends.host import (
    TILE_ROWS,
    HostStore,
    PackedRows,
    RowPacker,
    scan_format,
)
from surefoot._backends.host_bounds import CellBound, Projection
from surefoot._protocols.bounds import FARTHEST, Normalization, Precision
from surefoot._protocols.card_pruning import BLOCK_QUERIES, CardCosts, CellTable
from surefoot._protocols.metrics import Measure
from surefoot._protocols.pruning import CELL_MARGIN, CELL_TINY, Cells, Prefix
from surefoot._protocols.search import Nearest, Prepared
from surefoot._util.arrays import HostArray
from surefoot._util.settings import threads

_VALUES_AT_ONCE = 1 << 20
# The seconds of `CardCosts` that have these names; the first two on one thread (Zen 5).
_FLOAT64, _RANKED, _QUERY, _CELL = 1e-10, 1e-9, 1e-6, 2e-8


def host_costs(scanned: float, finer: float, fetched: float, width_step: int) -> CardCosts:
    """With those of the device."""
    return CardCosts(
        scanned,
        finer,
        fetched,
        _FLOAT64 / threads(),
        _RANKED / threads(),
        _QUERY,
        width_step,
        cell=_CELL,
    )


@dataclass(frozen=True)
class _PrefixPacker(RowPacker):
    projection: Projection

    @property
    def words(self) -> int:
        return int(self.form.words(self.projection.dims))

    def pack(self, positions: HostArray, out: PackedRows | None = None) -> PackedRows:
        out = out or PackedRows.empty(-(-len(positions) // TILE_ROWS), self.words)
        step = max(1, _VALUES_AT_ONCE // (self.projection.dims * TILE_ROWS))
        values = np.empty((min(len(positions), step * TILE_ROWS), self.projection.dims))
        packer = RowPacker(self.kernel, values, self.order, self.form, self.normalization)
        for tiles in (slice(first, first + step) for first in range(0, len(out.bias), step)):
            some = positions[tiles.start * TILE_ROWS : tiles.stop * TILE_ROWS]
            self.projection.of_rows(self.rows, some, values[: len(some)])
            part = PackedRows(out.codes[tiles], out.bias[tiles], out.tiles[tiles])
            packer.pack(np.arange(len(some), dtype=np.int32), part)
        return out


class PrunableHostStore(HostStore):
    """A subclass adds `costs`, packs "prefix" as int8, and extends `in_cells`."""

    _prefix: Prefix

    def with_prefixes(self, prefix: Prefix) -> Self:
        other = copy.copy(self)
        other._prefix = prefix
        return other

    def in_cells(self, labels: HostArray) -> Self:
        other = copy.copy(self)
        other.order = self.order[labels[self.order].argsort(kind="stable")]
        return other

    def nearest_centres(self, vectors: HostArray, centres: HostArray, measure: Measure) -> Nearest:
        stored = HostStore(self._kernel, centres, range(len(centres)), measure, False)
        keys, homes = stored.compare_nearest(vectors, None, 1)
        return Nearest(keys[:, 0], homes[:, 0])

    def least_leads(
        self, rows: HostArray, positions: HostArray, own: HostArray, centres: HostArray
    ) -> HostArray:
        blocks = self._keys(lambda some: rows[positions[some]], len(positions), centres)
        return np.array([(keys - own[positions[some], None]).min(0) for some, keys in blocks])

    def reach(
        self, queries: HostArray, table: CellTable, asked: HostArray
    ) -> tuple[HostArray, HostArray]:
        (count, dims), cells = queries.shape, len(table.centres)
        radii, leads, weights = np.split(table.values[dims:, :cells], [1, 1 + cells])
        (own, homes, wanted), squared = asked, self.measure.biased
        reached, beyond = [], np.empty(count)
        for some, least in self._keys(queries.__getitem__, count, table.centres):
            if self.measure is Measure.PRODUCT:
                least -= np.linalg.norm(queries[some].astype(np.float64), axis=1)[:, None] * radii
            else:
                home, keys = homes[some].astype(np.intp), np.maximum(least, 0)
                with np.errstate(over="ignore", under="ignore"):
                    plane = (keys - own[some, None] + leads[home]) * weights[home]
                    least = np.maximum((np.sqrt(keys) if squared else keys) - radii, plane).clip(0)
                    least = (least * least if squared else least) * (1 - CELL_MARGIN)
            least -= CELL_TINY
            reached.append((least <= wanted[some, None]).any(0))
            beyond[some] = least[:, ~reached[-1]].min(1, initial=np.inf)
        return np.array(reached), beyond

    def _keys(
        self, vectors: Callable[[slice], HostArray], count: int, centres: HostArray
    ) -> Iterator[tuple[slice, HostArray]]:
        """Each block, with its keys to the centres, rounded down by more than `CellTable` asks.

        They are the native core's bounds for cells that hold nothing but their centres.
        """
        cells = Cells(centres, np.zeros(len(centres)), np.full((len(centres),) * 2, np.inf))
        bound, scale = CellBound(self._kernel, self.measure, cells), self._normalization[1]
        gain = scale * scale / 2 if self.measure.biased else scale  # brings keys within float32
        step = max(1, _VALUES_AT_ONCE // (BLOCK_QUERIES * max(centres.shape))) * BLOCK_QUERIES
        for first in range(0, count, step):
            some = vectors(slice(first, first + step))
            least = bound(some, np.full(len(some), gain))[0]
            for at in range(0, len(some), BLOCK_QUERIES):
                with np.errstate(over="ignore", under="ignore"):
                    keys = least[at : at + BLOCK_QUERIES] / np.float64(gain)
                yield slice(first + at, first + at + BLOCK_QUERIES), keys

    def packer(self, normalization: Normalization, precision: Precision) -> RowPacker:
        if precision != "prefix":
            return super().packer(normalization, precision)
        self._projection = Projection(self._kernel, self.measure, normalization, self._prefix)
        form, unchanged = self._short(Measure.SQUARED if self.measure.biased else self.measure)
        return _PrefixPacker(self._kernel, self.rows, self.order, form, unchanged, self._projection)

    def prepare(self, queries: HostArray, precision: Precision) -> Prepared:
        if precision != "prefix":
            return super().prepare(queries, precision)
        terms = super().prepare(queries, "int8").terms
        with np.errstate(all="ignore"):
            short = self._projection.of_queries(queries, terms[1])
            # A prefix is a little longer than its query, and so may be the first to be too far.
            far = ~(np.einsum("ij,ij->i", short, short) <= FARTHEST * FARTHEST / 2)
            short[far], terms[0, far] = 0, np.nan
            tails, (own, least) = np.einsum("ij,j->i", short, self._prefix.tail), self._prefix.slack
            slacks = (tails * np.maximum(own * tails, least)).astype(np.float32)
        packed = self._pack_queries(short, *self._short(Measure.SQUARED))[0]
        return Prepared(queries, precision, terms, replace(packed, slacks=slacks))

    def _short(self, measure: Measure) -> tuple[Any, tuple[HostArray, float, float]]:
        """The format of prefixes, and a normalization that leaves them as they are."""
        width = len(self._prefix.tail)
        return scan_format(measure, "int8", width, None), (np.zeros(width), 1.0, 0.0)
