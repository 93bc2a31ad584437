"""A store's packed copies, and its queries' codes: allocates for `pack`'s kernels."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from surefoot._backends.triton import constants, pack, transfer, tuning
from surefoot._backends.triton.card import Card, cdiv
from surefoot._backends.triton.joined import Queries, parts_of
from surefoot._backends.triton.launcher import EXACT, launch
from surefoot._backends.triton.ranking import Ranking
from surefoot._backends.triton.recording import Scratch
from surefoot._protocols.bounds import Normalization, Precision, rounding
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Prepared, Request
from surefoot._util.arrays import HostArray, dtype_name

_TILE: int = constants.TILE.value
_NORM_ROWS = 64


@dataclass(frozen=True)
class PackedRows:
    normalization: torch.Tensor
    codes: torch.Tensor
    biases: torch.Tensor
    tiles: torch.Tensor
    depth: int
    exact: bool
    """Whether the rows look like bytes, which int8 holds without loss."""
    largest_code: int = 128

    @property
    def shift(self) -> int:
        """The bits that an int8 scan's sums drop, to be at most 2^14. A query's codes reach 2^7."""
        return max(0, (self.largest_code * self.codes.shape[1] - 1).bit_length() - 7)


@dataclass(frozen=True)
class PackedQueries:
    codes: torch.Tensor
    factors: torch.Tensor
    shape: tuning.ScanShape
    whole: tuple[Any, ...] = (None,) * 7
    """For prefixes: the arguments of `select` from `slacks` to `whole_width`."""


class Masks(NamedTuple):
    """A request's mask and its filter's groups in the packed order, and the groups it names."""

    allowed: torch.Tensor | None = None
    labels: torch.Tensor | None = None
    named: torch.Tensor | None = None


class Packing(Ranking):
    _in_cells = False
    """Whether the rows lie cell by cell, and requests have lists of tiles."""

    def __init__(
        self, card: Card, rows: torch.Tensor, ids: HostArray | range, measure: Measure
    ) -> None:
        super().__init__(card, rows, ids, measure)
        self._tile_count = cdiv(self.count, _TILE)
        self._packed: dict[Precision, PackedRows] = {}
        self._by_position: dict[str, tuple[HostArray, torch.Tensor]] = {}

    def compute_norms(self, centre: HostArray) -> float:
        with self.card.in_use():
            squares = self.card.empty(len(self.rows), dtype=torch.float64)
            normalization = self._upload_normalization(Normalization(centre, 1.0, 0.0), 0.0)
            pack.compute_norms[(cdiv(len(squares), _NORM_ROWS),)](
                *matrix_of(self.rows), normalization, squares, self.measure, _NORM_ROWS, **EXACT
            )
            leading_bits = squares.view(torch.int32)[1::2]
            self._order = leading_bits.argsort(stable=True).int()
            return float(squares.max())

    def pack(self, normalization: Normalization, precision: Precision) -> None:
        with self.card.in_use():
            packed = self._empty(normalization, precision)
            self._pack_into(packed, self.rows, self._order, self.measure, 0)
            if packed.exact and precision == "int8":  # small counts are not scaled to fill a byte
                low, high = torch.stack(packed.codes.aminmax()).tolist()
                packed = replace(packed, largest_code=max(-low, high))
            transfer.wait(self.card.device)  # the next search may be on another stream
            self._packed[precision] = packed

    def _empty(self, normalization: Normalization, precision: Precision) -> PackedRows:
        dims, padded = len(normalization.centre), self._tile_count * _TILE
        width, depth = tuning.layout(precision, dims)
        return PackedRows(
            self._upload_normalization(normalization, rounding(precision, dims)),
            self.card.empty(padded, width, dtype=getattr(torch, precision)),
            self.card.empty(padded, dtype=torch.float32),
            self.card.empty(self._tile_count, constants.TILE_STRIDE.value, dtype=torch.float32),
            depth,
            normalization.grid > 0,
        )

    def _pack_into(
        self, packed: PackedRows, rows: torch.Tensor, order: torch.Tensor, measure: int, first: int
    ) -> None:
        """From the `first` packed position on."""
        codes, biases = packed.codes[first:], packed.biases[first:]
        tiles = packed.tiles[first // _TILE :]
        launch(
            pack.pack_rows,
            (cdiv(len(rows), _TILE),),
            *(*matrix_of(rows), packed.normalization, order, codes, codes.shape[1], biases, tiles),
            measure,
            num_warps=8,
            **EXACT,
        )

    def _prepare(self, scratch: Scratch, queries: Queries, precision: Precision) -> Prepared:
        rows = self._packed[precision]
        codes, terms = self._encode(scratch, queries, rows, self.measure)
        return Prepared(queries, precision, terms, codes)

    def _encode(
        self, scratch: Scratch, queries: Queries, rows: PackedRows, measure: int
    ) -> tuple[PackedQueries, torch.Tensor]:
        """The queries' codes, and their terms."""
        width = rows.codes.shape[1]
        count, precision = queries.shape[0], cast(Precision, dtype_name(rows.codes))
        light = count > 16 and tuning.is_light(count * self.count * width)
        problem = precision, Measure(measure), width, count
        shape = tuning.scan_shape(*problem, self.card.hopper and not light, self._in_cells)
        padded = cdiv(count, shape.queries) * shape.queries
        options = tuning.pack_options(padded, shape, queries.shape[1], self.card.processors)
        codes = scratch.empty(padded, width, dtype=rows.codes.dtype)
        factors = scratch.empty(padded, 4, dtype=torch.float32)
        terms = scratch.empty(3, count, dtype=torch.float64)
        scratch.launch(
            pack.pack_queries,
            (padded // options["ROWS"],),
            *(*parts_of(queries), *queries.shape, rows.normalization, codes, width, factors, terms),
            MEASURE=measure,
            **options,
            **EXACT,
        )
        return PackedQueries(codes, factors, shape), terms

    def _upload_normalization(self, normalization: Normalization, error: float) -> torch.Tensor:
        values = np.append([normalization.scale, normalization.grid, error], normalization.centre)
        return transfer.upload(values, self.card.device)

    def _masks(self, request: Request, padded: int) -> Masks:
        """For so many queries, with their padding."""
        mask, passing = request.allowed, request.filter
        allowed = None if mask is None else self._in_packed_order("allowed", mask, np.uint8)
        if passing is None:
            return Masks(allowed)
        named = transfer.upload(np.resize(passing.named, padded), self.card.device, np.int32)
        return Masks(allowed, self._in_packed_order("labels", passing.groups, np.int32), named)

    def _in_packed_order(self, name: str, values: HostArray, dtype: type) -> torch.Tensor:
        """A value for each row, padded with zeros. The last array of each name is kept."""
        kept = self._by_position.get(name)
        if kept is None or kept[0] is not values:
            stored = transfer.upload(values, self.card.device, dtype)
            kept = values, stored.new_zeros(self._tile_count * _TILE)
            kept[1][: len(values)] = stored[self._order]
            transfer.wait(self.card.device)
            self._by_position[name] = kept
        return kept[1]


def matrix_of(matrix: torch.Tensor) -> tuple[torch.Tensor, int, int, int]:
    return matrix, matrix.shape[0], matrix.shape[1], matrix.stride(0)
