"""A `CardPruningStore` for a device that has float64."""

import copy
import functools
from typing import Any, Self

import numpy as np

from surefoot._backends.opencl import sources
from surefoot._backends.opencl.card import SLACK_BYTES, CardArray, Scratch
from surefoot._backends.opencl.memory import Memory
from surefoot._backends.opencl.micro_kernels import CDNA, nvidia_capability
from surefoot._backends.opencl.programs import Program, defining, read_source
from surefoot._backends.opencl.ranking import Widened
from surefoot._backends.opencl.recording import Recordings
from surefoot._backends.opencl.scan import PackedQueries
from surefoot._backends.opencl.sources import TILE, Variant, type_code
from surefoot._backends.opencl.store import CardStore
from surefoot._protocols.bounds import Normalization, Precision
from surefoot._protocols.card_pruning import (
    BLOCK_QUERIES,
    MOST_CELLS,
    CardCosts,
    CellTable,
    centre_columns,
)
from surefoot._protocols.metrics import Measure
from surefoot._protocols.pruning import CELL_MARGIN, CELL_TINY, TAIL_MARGIN, Prefix
from surefoot._protocols.search import Nearest
from surefoot._util.arrays import HostArray

_VECTORS = 16
_PROJECTED_BYTES = 64 << 20
# Mostly the host's, and the transfers.
_QUERY_SECONDS = 3e-7
# Of float64, in `Runtime.rate`'s operations, on a card for games.
_MULTIPLY_ADD_COST = 8
# NVIDIA's cards for servers, whose float64 is about half as fast as float32.
_FAST_FLOAT64 = ((6, 0), (7, 0), (8, 0), (9, 0), (10, 0))


@functools.cache
def bounding(variant: Variant) -> Program:
    constants = {
        "BLOCK_QUERIES": BLOCK_QUERIES,
        "MOST_CELLS": MOST_CELLS,
        "CELL_MARGIN": CELL_MARGIN,
        "CELL_TINY": CELL_TINY,
    }
    source = defining(variant.constants() | constants, read_source("common", "formula", "cells"))
    names = "nearest_centres", "least_leads", "reach_cells"
    return Program(source, dict.fromkeys(names, BLOCK_QUERIES))


@functools.cache
def projecting(variant: Variant) -> Program:
    source = sources.packing(variant).source + read_source("prefixes")
    constants = {"VECTORS": _VECTORS, "TAIL_MARGIN": TAIL_MARGIN}
    return Program(defining(constants, source), {"project": 8 * _VECTORS})


class PrunableCardStore(CardStore):
    _prefix: Prefix
    _axes: Memory

    def costs(self, work: float) -> CardCosts:
        runtime = self._card.runtime
        fast = nvidia_capability(runtime.device) in _FAST_FLOAT64
        fast |= self._scans.micro_kernel is CDNA
        float64 = (1 if fast else _MULTIPLY_ADD_COST) / runtime.rate
        scanned, finer, fetched, step = self._lists.costs()
        ranked = 4 * fetched + 3 * float64
        return CardCosts(scanned, finer, fetched, float64, ranked, _QUERY_SECONDS, step)

    def in_cells(self, labels: HostArray) -> Self:
        order = self._card.download(self._lists.order, np.int32, len(labels))
        other = self._twin()
        other._lists = self._lists.in_order(order[labels[order].argsort(kind="stable")])
        return other

    def with_prefixes(self, prefix: Prefix) -> Self:
        other = self._twin()
        other._prefix = prefix
        other._axes = self._card.upload(np.vstack([prefix.axes, prefix.tail]))
        return other

    def nearest_centres(
        self, vectors: HostArray | CardArray, centres: HostArray, measure: Measure
    ) -> Nearest:
        count, columns = len(vectors), centre_columns(centres, measure)
        out, work = self._scratch.take(16 * count), (count, len(centres))
        self._against_cells("nearest_centres", vectors, measure, columns, work, out)
        keys, homes = self._card.download(out, np.float64, 2 * count).reshape(2, -1)
        return Nearest(keys, homes.astype(np.int16))

    def least_leads(
        self, rows: HostArray | CardArray, positions: HostArray, own: HostArray, centres: HostArray
    ) -> HostArray:
        columns, holding = centre_columns(centres, self._measure), self._scratch.holding
        least = np.empty((len(positions) // BLOCK_QUERIES, columns.shape[1]))
        out, work = self._scratch.take(least.nbytes), (least.size // 8, 8 * BLOCK_QUERIES)
        rest = holding(positions), len(least), holding(own), out
        self._against_cells("least_leads", rows, self._measure, columns, work, *rest)
        self._card.transfers.read(out, [least])
        return least

    def reach(
        self, queries: HostArray | CardArray, table: CellTable, asked: HostArray
    ) -> tuple[HostArray, HostArray]:
        count, cells, take = len(queries), table.values.shape[1], self._scratch.take
        bits = np.empty((-(-count // BLOCK_QUERIES), cells // 8), np.uint8)
        beyond, flags = take(8 * count), take(bits.nbytes)
        rest = len(table.centres), self._scratch.holding(asked), beyond, flags
        work = count, cells
        self._against_cells("reach_cells", queries, self._measure, table.values, work, *rest)
        self._card.transfers.read(flags, [bits])
        reached = np.unpackbits(bits, axis=1, bitorder="little").view(bool)
        return reached, self._card.download(beyond, np.float64, count)

    def pack(self, normalization: Normalization, precision: Precision) -> None:
        if precision != "prefix":
            super().pack(normalization, precision)
            return
        count, width = len(self.rows), len(self._prefix.tail)
        self._whole = self._format(normalization, "int8", 0)
        self._short = self._format(Normalization(np.zeros(width), 1.0, 0.0), "int8", width)
        measure = Measure.SQUARED if self._measure.biased else self._measure
        packed = self._empty("int8", width)
        step = max(1, min(_PROJECTED_BYTES, self._scratch.workspace // 2) // (8 * width * TILE))
        for first in range(0, count, step * TILE):
            some = min(step * TILE, count - first), (self._lists.order, first, None, None)
            short = self._project(self._scratch, self.rows, *some)
            self._pack_into(packed, short, measure, self._short, None, first)
        self._lists.packed[precision] = packed

    def _bytes_to_pack(self, precision: Precision) -> int:
        short = 20 * len(self._prefix.tail) if precision == "prefix" else 0
        return super()._bytes_to_pack(precision) + short

    def _pack_queries(
        self, scratch: Scratch, queries: HostArray | CardArray, precision: Precision
    ) -> tuple[PackedQueries, Widened, CardArray]:
        if precision != "prefix":
            return super()._pack_queries(scratch, queries, precision)
        own = CardArray(self._card, self._scratch.holding(queries), queries.shape, queries.dtype)
        _, widened, terms = self._encode(scratch, own, self._measure, self._whole)
        slacks = scratch.take(4 * len(own))
        short = self._project(scratch, own, len(own), (None, 0, terms.memory, slacks))
        packed = self._encode(scratch, short, Measure.SQUARED, self._short)[0]
        return packed._replace(slacks=slacks), widened, terms

    def _project(
        self, scratch: Scratch, matrix: CardArray, count: int, which: tuple[Any, ...]
    ) -> CardArray:
        """`which` is the kernel's arguments from `order` to `slacks`."""
        dims, width = self._prefix.axes.shape
        out = scratch.take(8 * count * width + SLACK_BYTES)
        program = projecting(Variant.of(matrix.dtype, self._measure))
        vectors = (matrix.memory, type_code(matrix.dtype), dims, count, self._measure)
        form = (self._whole.centre, self._whole.scale, self._axes, width)
        arguments = (*vectors, *form, out, *which, *self._prefix.slack)
        cost = _VECTORS * dims * width * _MULTIPLY_ADD_COST
        kernel = self._card.compiler.build(program)["project"]
        scratch.launch(kernel, -(-count // _VECTORS), cost, arguments)
        return CardArray(self._card, out, (count, width), np.float64)

    def _against_cells(
        self,
        name: str,
        vectors: HostArray | CardArray,
        measure: Measure,
        table: HostArray,
        work: tuple[int, int],
        *rest: Memory | int,
    ) -> None:
        """`work` is the threads, and the keys that each computes."""
        kernel = self._card.compiler.build(bounding(Variant.of(vectors.dtype, measure)))[name]
        cells = self._scratch.holding(table), table.shape[1] // 8
        cost = 2 * work[1] * (vectors.shape[1] + 32) * _MULTIPLY_ADD_COST
        arguments = *self._matrix(vectors, measure), *cells, *rest
        self._card.runtime.launch_threads(kernel, work[0], cost, arguments)

    def _twin(self) -> Self:
        other = copy.copy(self)
        other._recordings = Recordings(self._card)
        return other
