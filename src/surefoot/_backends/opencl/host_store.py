"""Rows for a device without float64. It scans and selects; the host packs and re-ranks."""

from typing import Self

import numpy as np

from surefoot._backends.host import choose_kernel
from surefoot._backends.host_pruning import PrunableHostStore, host_costs
from surefoot._backends.opencl.card import Card, Scratch
from surefoot._backends.opencl.layout import in_chunks, upload_queries
from surefoot._backends.opencl.scan import PackedRows
from surefoot._backends.opencl.scans import Scans
from surefoot._backends.opencl.shortlists import Shortlister
from surefoot._backends.opencl.sources import CHUNK_WORDS, TILE
from surefoot._protocols.bounds import Normalization, Precision, codes_of
from surefoot._protocols.card_pruning import CardCosts
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Prepared, Request, Shortlist
from surefoot._util.arrays import Array, HostArray, to_host

_COPIED_BYTES = 16 << 20


class HostRankedStore(PrunableHostStore):
    def __init__(
        self,
        card: Card,
        scans: Scans,
        rows: Array,
        ids: HostArray | range,
        measure: Measure,
        copy: bool,
    ) -> None:
        super().__init__(choose_kernel(), rows, ids, measure, copy)
        self._card, self._scans, self._scratch = card, scans, Scratch(card)

    def confine(self, workspace: int) -> None:
        super().confine(workspace)
        self._scratch.confine(workspace)

    def compute_norms(self, centre: HostArray) -> float:
        longest = super().compute_norms(centre)
        order = self._card.upload(self.order)
        self._lists = Shortlister(self._card, self._scans, self._scratch, self.measure, order)
        return longest

    def costs(self, work: float) -> CardCosts:
        return host_costs(*self._lists.costs())

    def in_cells(self, labels: HostArray) -> Self:
        other = super().in_cells(labels)
        other._lists = self._lists.in_order(other.order)
        return other

    def pack(self, normalization: Normalization, precision: Precision) -> None:
        card, packed = self._card, self.pack_rows(normalization, precision)
        count, kind = len(self.rows), codes_of(precision)
        chunks = -(-packed.codes.shape[1] // CHUNK_WORDS[kind])
        tiles, tile_bytes = -(-count // TILE), 4 * TILE * chunks * CHUNK_WORDS[kind]
        codes, step = card.allocate(tiles * tile_bytes), _COPIED_BYTES // tile_bytes + 1
        for first in range(0, tiles, step):
            halves = _in_pairs(packed.codes[2 * first : 2 * (first + step)])
            words = halves.swapaxes(1, 2).reshape(len(halves) // 2, TILE, -1)
            card.transfers.write(codes, in_chunks(words, kind), first * tile_bytes)
        factors, biases = card.upload(_in_pairs(packed.tiles)), card.upload(_in_pairs(packed.bias))
        card.runtime.wait()
        self._lists.packed[precision] = PackedRows(kind, count, chunks, codes, factors, biases)

    def batch(self, precision: Precision, k: int, capacity: int, queries: int) -> int:
        return self._lists.batch(precision, k, capacity, 8 * capacity)

    def shortlist(self, prepared: Prepared, request: Request) -> Shortlist:
        precision, packed = prepared.precision, prepared.codes
        queries = upload_queries(self._scratch, packed.codes, packed.factors, codes_of(precision))
        if packed.slacks is not None:
            queries = queries._replace(slacks=self._scratch.holding(packed.slacks))
        lists = self._lists.shortlist(self._scratch, precision, queries, request)
        counts = to_host(lists.counts).astype(np.int64)
        longest, stride = max(1, int(counts.max())), len(lists.rows) // len(counts)
        rows, upper_bounds = (each.first_of_each(stride, longest) for each in lists[2:4])
        starts = np.arange(0, len(rows), longest)
        return Shortlist(starts, counts, rows, upper_bounds, to_host(lists.thresholds))


def _in_pairs(halves: HostArray) -> HostArray:
    """The native core's tiles are half of the kernels'. Zeros complete the last pair."""
    return np.concatenate([halves, np.zeros_like(halves[:1])]) if len(halves) % 2 else halves
