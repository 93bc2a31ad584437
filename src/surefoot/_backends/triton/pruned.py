"""A `CardPruningStore` in Triton."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from surefoot._backends.triton import constants, transfer
from surefoot._backends.triton import pruning_kernels as kernels
from surefoot._backends.triton.all_pairs import AllPairsStore
from surefoot._backends.triton.card import cdiv
from surefoot._backends.triton.joined import Queries, parts_of
from surefoot._backends.triton.launcher import EXACT, launch
from surefoot._backends.triton.packing import matrix_of
from surefoot._backends.triton.recording import Scratch
from surefoot._protocols.bounds import Normalization, Precision
from surefoot._protocols.card_pruning import BLOCK_QUERIES, CardCosts, CellTable, centre_columns
from surefoot._protocols.metrics import Measure
from surefoot._protocols.pruning import Prefix
from surefoot._protocols.search import Nearest, Prepared
from surefoot._util.arrays import Array, HostArray

_TILE: int = constants.TILE.value
_PROJECTED_BYTES = 256 << 20
# Seconds, times the card's processors (H200). Other cards are taken to scan and fetch half as fast,
# and those for games to be 16 times slower in float64.
_SCANNED, _FETCHED, _FLOAT64, _RANKED, _QUERY = 2.1e-13, 4e-11, 2e-11, 3e-10, 1e-5
_SLOWER, _SLOWER_FLOAT64 = 2, 16
# Other scans take so many times as long as int8's.
_FLOAT16, _WITHOUT_PRODUCTS = 2, 64
_PRODUCT_CODES = 128


class PrunableStore(AllPairsStore):
    _prefix: Prefix
    _axes: torch.Tensor
    _table: tuple[HostArray, torch.Tensor] | None = None
    """The last values that `reach` was given, and their copy on the card."""

    def costs(self, work: float) -> CardCosts:
        card, integer = self.card, "int8" in self._packed
        time = (1 if card.hopper else _SLOWER) / card.processors
        time_in_float64 = (1 if card.has_fast_float64 else _SLOWER_FLOAT64) / card.processors
        floats = _FLOAT16 if Measure(self.measure).by_product else _WITHOUT_PRODUCTS
        return CardCosts(
            _SCANNED * time * (1 if integer else floats),
            _FLOAT16,
            _FETCHED * time,
            _FLOAT64 * time_in_float64,
            _RANKED * time_in_float64,
            _QUERY * time,
            width_step=_PRODUCT_CODES * integer,
            bounds_whole_rows=True,
        )

    def in_cells(self, labels: HostArray) -> Self:
        other = self._twin()
        with self.card.in_use():
            other._order = self._order[self._upload(labels)[self._order].argsort(stable=True)]
        other._packed, other._by_position, other._in_cells = {}, {}, True
        return other

    def with_prefixes(self, prefix: Prefix) -> Self:
        other = self._twin()
        with self.card.in_use():
            other._prefix, other._axes = prefix, self._upload(np.vstack([prefix.axes, prefix.tail]))
        return other

    def nearest_centres(self, vectors: Array, centres: HostArray, measure: Measure) -> Nearest:
        count, columns = vectors.shape[0], centre_columns(centres, measure)
        with self.card.in_use():
            keys = self.card.empty(count, dtype=torch.float64)
            found = Nearest(keys, self.card.empty(count, dtype=torch.int32))
            self._in_blocks(kernels.nearest_centres, count, vectors, measure, columns, *found)
        return found

    def least_leads(
        self, rows: Array, positions: HostArray, own: HostArray, centres: HostArray
    ) -> HostArray:
        count, columns = len(positions), centre_columns(centres, Measure(self.measure))
        with self.card.in_use():
            least = self.card.empty(count // BLOCK_QUERIES, columns.shape[1], dtype=torch.float64)
            rest = self._upload(positions), self._upload(own), least
            self._in_blocks(kernels.least_leads, count, rows, self.measure, columns, *rest)
            return transfer.download(least)

    def reach(self, queries: Array, table: CellTable, asked: Array) -> tuple[HostArray, HostArray]:
        count, cells = queries.shape[0], table.values.shape[1]
        flags = cdiv(count, BLOCK_QUERIES) * cells
        with self.card.in_use():
            out = self.card.empty(count + flags // 8, dtype=torch.float64)
            rest = len(table.centres), asked.contiguous(), out
            if self._table is None or self._table[0] is not table.values:
                self._table = table.values, self._upload(table.values)
            values = self._table[1]
            self._in_blocks(kernels.reach_cells, count, queries, self.measure, values, *rest)
            found = transfer.download(out)
        return found[count:].view(bool).reshape(-1, cells), found[:count]

    def pack(self, normalization: Normalization, precision: Precision) -> None:
        if precision != "prefix":
            super().pack(normalization, precision)
            return
        width = len(self._prefix.tail)
        measure = int(Measure.SQUARED) if Measure(self.measure).biased else self.measure
        with self.card.in_use():
            packed = self._empty(Normalization(np.zeros(width), 1.0, 0.0), "int8")
            step = max(1, self.workspace(_PROJECTED_BYTES) // (8 * width * _TILE)) * _TILE
            as_they_lie = torch.arange(min(step, self.count), device=self.card.device).int()
            for first in range(0, self.count, step):
                positions = self._order[first : first + step]
                which = positions, None, None
                short = self._project(self.scratch, self.rows, len(positions), *which)
                self._pack_into(packed, short, as_they_lie, measure, first)
                del short
            transfer.wait(self.card.device)  # the next search may be on another stream
            self._packed[precision] = packed

    def _bytes_per_query(self, precision: Precision, *rest: int) -> int:
        short = 8 * len(self._prefix.tail) if precision == "prefix" else 0
        return super()._bytes_per_query(precision, *rest) + short

    def _prepare(self, scratch: Scratch, queries: Queries, precision: Precision) -> Prepared:
        if precision != "prefix":
            return super()._prepare(scratch, queries, precision)
        count, rows = queries.shape[0], self._packed["int8"]
        whole, terms = self._encode(scratch, queries, rows, self.measure)
        slacks = scratch.empty(count, dtype=torch.float32)
        short = self._project(scratch, queries, count, None, terms, slacks)
        codes, _ = self._encode(scratch, short, self._packed[precision], int(Measure.SQUARED))
        arrays = slacks, whole.codes, whole.factors, rows.codes, rows.tiles, rows.biases
        codes = replace(codes, whole=(*arrays, rows.codes.shape[1]))
        return Prepared(queries, precision, terms, codes)

    def _project(
        self, scratch: Scratch, matrix: Queries, count: int, *which: torch.Tensor | None
    ) -> torch.Tensor:
        """`which` is the kernel's arguments from `positions` to `slacks`."""
        dims, width = self._prefix.axes.shape
        out = scratch.empty(count, width, dtype=torch.float64)
        scratch.launch(
            kernels.project,
            (cdiv(count, kernels.VECTORS.value),),
            *(*parts_of(matrix), count, dims, self._packed["int8"].normalization),
            *(self._axes, width, out, *which, *self._prefix.slack),
            MEASURE=self.measure,
            num_warps=8,
            **EXACT,
        )
        return out

    def _in_blocks(
        self, kernel: Any, count: int, vectors: Array, measure: int, table: Array, *rest: Any
    ) -> None:
        """Launches a kernel of the cells for so many vectors."""
        inputs = *matrix_of(self.card.place(vectors)), self.card.place(table), table.shape[1]
        launch(kernel, (cdiv(count, BLOCK_QUERIES),), *inputs, *rest, int(measure), **EXACT)

    def _upload(self, array: HostArray) -> torch.Tensor:
        return transfer.upload(array, self.card.device)

    def _twin(self) -> Self:
        other = copy.copy(self)
        other._repeated = self.card.pool()
        return other
