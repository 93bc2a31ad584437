"""Rows on a GPU: allocates for the packing and scanning kernels, and launches them."""

from dataclasses import dataclass

import numpy as np
import torch
from triton import cdiv

from surefoot._arrays import HostArray
from surefoot._backends.triton import constants, pack, transfer, tuning
from surefoot._backends.triton.card import Card
from surefoot._backends.triton.ranking import EXACT, Ranking
from surefoot._backends.triton.scan import scan
from surefoot._backends.triton.select import select
from surefoot._bounds import Frame, Precision, rounding
from surefoot._metrics import Measure
from surefoot._protocol import Prepared, Request, Shortlist

_TILE: int = constants.TILE.value
_PACKED_QUERIES, _SURVEYED_ROWS = 16, 64


@dataclass(frozen=True)
class _PackedRows:
    frame: torch.Tensor
    codes: torch.Tensor
    biases: torch.Tensor
    tiles: torch.Tensor
    depth: int


@dataclass(frozen=True)
class _PackedQueries:
    codes: torch.Tensor
    factors: torch.Tensor
    shape: tuning.ScanShape


class TritonStore(Ranking):
    def __init__(
        self, card: Card, rows: torch.Tensor, ids: HostArray | range, measure: Measure
    ) -> None:
        super().__init__(card, rows, ids, measure)
        self._tile_count: int = cdiv(len(rows), _TILE)
        self._packed: dict[Precision, _PackedRows] = {}
        self._filter: tuple[HostArray, torch.Tensor] | None = None

    def survey(self, centre: HostArray) -> float:
        with self.card.in_use():
            squares = self.card.empty(len(self.rows), dtype=torch.float64)
            frame = self._frame(Frame(centre, 1.0, 0.0), 0.0)
            pack.survey[(cdiv(len(squares), _SURVEYED_ROWS),)](
                *_matrix(self.rows), frame, squares, self.measure, _SURVEYED_ROWS, **EXACT
            )
            leading_bits = squares.view(torch.int32)[1::2]
            self._order = leading_bits.argsort(stable=True).int()
            return float(squares.max())

    def pack(self, frame: Frame, precision: Precision) -> None:
        dims, padded = self.rows.shape[1], self._tile_count * _TILE
        width, depth = tuning.layout(precision, dims)
        with self.card.in_use():
            packed = _PackedRows(
                self._frame(frame, rounding(precision, dims)),
                self.card.empty(padded, width, dtype=getattr(torch, precision)),
                self.card.empty(padded, dtype=torch.float32),
                self.card.empty(self._tile_count, constants.TILE_STRIDE.value, dtype=torch.float32),
                depth,
            )
            pack.pack_rows[(self._tile_count,)](
                *_matrix(self.rows),
                *(packed.frame, self._order, packed.codes, width, packed.biases, packed.tiles),
                self.measure,
                num_warps=8,
                **EXACT,
            )
            transfer.wait(self.card.device)  # the next search may be on another stream
            self._packed[precision] = packed

    def batch(self, precision: Precision, capacity: int, queries: int) -> int:
        kept = 4 + _TILE * tuning.keeps_every_value(len(self.rows), capacity // 16)
        maxima = kept * self._tile_count * (2 if precision == "int8" else 4)
        runs = tuning.run_count(self._tile_count, capacity // 16, 1, self.card.processors)
        each = maxima + 8 * runs + 24 * _room(capacity) + 48 * capacity + 4 * self.rows.shape[1]
        fitting = self.workspace(each * queries) // each
        if fitting < queries:  # a batch is padded to whole blocks, after its canaries have joined
            fitting = fitting // 128 * 128 - 16 if fitting >= 128 else min(fitting // 2, 16)
        return max(1, fitting)

    def prepare(self, queries: torch.Tensor, precision: Precision) -> Prepared:
        rows, count = self._packed[precision], len(queries)
        width = rows.codes.shape[1]
        measure = Measure(self.measure)
        shape = tuning.scan_shape(precision, measure, width > rows.depth, count, self.card.hopper)
        padded = cdiv(count, shape.queries) * shape.queries
        with self.card.in_use():
            codes = self.card.empty(padded, width, dtype=rows.codes.dtype)
            factors = self.card.empty(padded, 4, dtype=torch.float32)
            terms = self.card.empty(3, count, dtype=torch.float64)
            pack.pack_queries[(padded // _PACKED_QUERIES,)](
                *_matrix(queries),
                *(rows.frame, codes, width, factors, terms, self.measure, _PACKED_QUERIES),
                **EXACT,
            )
        return Prepared(queries, precision, terms, _PackedQueries(codes, factors, shape))

    def shortlist(self, prepared: Prepared, request: Request) -> Shortlist:
        rows, queries = self._packed[prepared.precision], prepared.codes
        count, (padded, width), shape = len(prepared.queries), queries.codes.shape, queries.shape
        blocks, tiles, room = padded // shape.queries, self._tile_count, _room(request.capacity)
        runs = tuning.run_count(tiles, request.k, blocks, self.card.processors)
        shift = (width - 1).bit_length()  # a sum is at most 2^14 * width
        shared = (tiles, runs, width, shift, 1 + request.caution)
        kind = torch.int16 if prepared.precision == "int8" else torch.float32
        dense = tuning.keeps_every_value(len(self.rows), request.k)
        empty = self.card.empty
        with self.card.in_use():
            allowed = self._packed_filter(request.allowed)
            raws = empty(padded, tiles * _TILE, dtype=kind) if dense else None
            maxima = empty(tiles, padded, 4, dtype=kind)
            run_bounds = empty(padded, 2, runs, dtype=torch.float32)
            floors = self._floors(request.floors)
            scan[(blocks * runs,)](
                _operand(queries.codes, shape.queries, rows.depth, shape.tma),
                queries.factors,
                _operand(rows.codes, _TILE, rows.depth, shape.tma),
                *(rows.tiles, allowed, raws, maxima, run_bounds, *shared),
                MEASURE=max(self.measure, int(Measure.PRODUCT)),  # products share one kernel
                QUERIES=shape.queries,
                DEPTH=rows.depth,
                WIDE=width > rows.depth,
                TMA=shape.tma,
                FLATTEN=shape.flatten,
                num_warps=shape.warps,
                num_stages=shape.stages,
                enable_fp_fusion=True,
            )
            scratch = empty(count * 6 * room, dtype=torch.float32)
            summary = empty(2, count, dtype=torch.int64)
            cutoffs = empty(count, dtype=torch.float32)
            select[(count,)](
                *(queries.codes, queries.factors, rows.codes, rows.tiles, rows.biases, self._order),
                *(
                    allowed,
                    raws,
                    maxima,
                    run_bounds,
                    floors,
                    scratch,
                    summary,
                    cutoffs,
                    padded,
                    *shared,
                ),
                *(request.k, request.capacity, room),
                MEASURE=max(self.measure, int(Measure.PRODUCT)),
                DEPTH=rows.depth,
                enable_fp_fusion=True,
                **tuning.select_options(dense),
            )
        listed = scratch.view(torch.int32), scratch[room:]
        return Shortlist(summary[0], summary[1], *listed, cutoffs, request.capacity)

    def _frame(self, frame: Frame, error: float) -> torch.Tensor:
        values = np.concatenate([[frame.scale, frame.grid, error], frame.centre])
        return transfer.upload(values, self.card.device)

    def _floors(self, floors: HostArray) -> torch.Tensor | None:
        return None if floors.max() == -np.inf else transfer.upload(floors, self.card.device)

    def _packed_filter(self, allowed: HostArray | None) -> torch.Tensor | None:
        if allowed is None:
            return None
        if self._filter is None or self._filter[0] is not allowed:
            packed = self.card.empty(self._tile_count * _TILE, dtype=torch.uint8).zero_()
            packed[: len(allowed)] = transfer.upload(allowed, self.card.device)[self._order]
            transfer.wait(self.card.device)
            self._filter = allowed, packed
        return self._filter[1]


def _matrix(matrix: torch.Tensor) -> tuple[torch.Tensor, int, int, int]:
    return matrix, matrix.shape[0], matrix.shape[1], matrix.stride(0)


def _room(capacity: int) -> int:
    """A list is longer before its cutoff is raised than after."""
    return int(cdiv(3 * capacity, 16) * 16)


def _operand(codes: torch.Tensor, rows: int, depth: int, tma: bool) -> object:
    if not tma:
        return codes
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(codes, [rows, depth])
