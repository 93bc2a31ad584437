"""k-means' rounds in the native core. The rows are the queries of a dense scan of the centres."""

import math
from typing import Any

import numpy as np

import surefoot._native as _native
from surefoot._backends.cpu.pairs import pair_keys
from surefoot._backends.cpu.store import CpuStore, dense_precisions, spare_keys
from surefoot._backends.host import packed_bytes
from surefoot._errors import OutOfMemoryError
from surefoot._protocols.assignment import Digits
from surefoot._protocols.bounds import MARGIN, TINY, choose_normalization
from surefoot._protocols.metrics import PARTIALS, Measure, widen
from surefoot._protocols.search import Nearest, Prepared
from surefoot._util.arrays import HostArray
from surefoot._util.settings import threads
from surefoot._util.system import free_memory
from surefoot._util.validation import peak_range

_ROWS_FOR_A_CENTRE = 63
# Packed factors and terms, two labels, two bounds, and the arrays of `nearest`.
_BYTES_PER_ROW = 80
_ALWAYS_FITS = 64 << 20
# A longer normalized centre could overflow float32 in the scan.
_LONGEST_CENTRE = 2.0**55
_NO_LIMIT = 1 << 62
# Seeding brings a few centres at a time. It is no guide to the precision that the rounds need.
_FEWEST_CENTRES = 128


class CpuAssigner:
    """An `Assigner`. It takes a finer precision once the formula is left too much to do."""

    def __init__(
        self, kernel: Any, rows: HostArray, weights: HostArray | None, measure: Measure
    ) -> None:
        self._kernel, self._rows, self._measure = kernel, rows, measure
        self._weights = None if weights is None else np.ascontiguousarray(weights)
        count, dims = rows.shape
        sizes = packed_bytes(dims, kernel)
        offered = dense_precisions(kernel, measure, dims)
        if not (fitting := [each for each in offered if self._fits(_BYTES_PER_ROW + sizes[each])]):
            raise OutOfMemoryError("a packed copy of the rows does not fit in the host's memory")
        self.precision, *self._finer = fitting
        sample = rows[np.linspace(0, count - 1, _ROWS_FOR_A_CENTRE).astype(int)]
        centre, squares = np.median(widen(sample, measure), axis=0), np.empty(count)
        kernel.compute_norms(
            rows, measure, np.pad(centre, (0, -dims % PARTIALS)), squares, threads()
        )
        self._normalization = choose_normalization(centre, False, float(squares.max()))
        self._packed: Prepared | None = None
        self._labels = np.empty(count, np.int32)
        self._bounds = np.empty((2, count), np.float32)
        self._bounded_for: HostArray | None = None
        """The centres for which `_labels` and `_bounds` hold."""
        self._sums: Any = None
        self._centres, self._labelled, self._in_sums = np.empty((0, dims)), False, False

    def assign(self, centres: HostArray) -> None:
        if len(centres) != len(self._centres):
            self._sums = self._bounded_for = None
        self._centres, self._labelled = centres, False

    def centres(self) -> HostArray:
        return self._centres

    def nearest(self) -> Nearest:
        labels = self._label().astype(np.int64)
        return Nearest(self._keys(self._rows, labels), labels)

    def empty(self) -> HostArray:
        return np.flatnonzero(self._rounded()[:, -1] == 0)

    def relabel(self, rows: HostArray, clusters: HostArray) -> None:
        self._label()[rows] = clusters
        self._bounds[1, rows] = 0
        self._in_sums = False

    def digits(self) -> Digits:
        return Digits(*self._sum().digits())

    def update(self) -> bool:
        before, after = self._centres, np.empty(self._centres.shape)
        rule = self._measure is Measure.CHORD, *peak_range(after.shape[1])
        moved = _native.means(self._kernel, self._rounded(), before, *rule, after, threads())
        self.assign(after)
        return bool(moved)

    def _label(self) -> HostArray:
        if self._labelled:
            return self._labels
        centres = self._centres
        store = CpuStore(self._kernel, centres, range(len(centres)), self._measure, False)
        longest = math.sqrt(store.compute_norms(self._normalization.centre))
        if longest * self._normalization.scale > _LONGEST_CENTRE:
            self._labels[:] = store.compare_nearest(self._rows, None, 1).ids[:, 0]
            self._bounded_for = None
        else:
            while not self._scan(store):
                self.precision, self._packed = self._finer.pop(0), None
        self._labelled, self._in_sums = True, False
        return self._labels

    def _scan(self, store: CpuStore) -> bool:
        """Label the rows, unless a finer scan would do it sooner."""
        count, dims = self._rows.shape
        before, self._bounded_for, most_keys = self._bounded_for, None, _NO_LIMIT
        if self._finer:
            spare = spare_keys(max(len(self._centres), _FEWEST_CENTRES), dims)
            if spare < 1:
                return False
            most_keys = int(count * (spare + 1))
        centres = store.pack_rows(self._normalization, self.precision)
        self._packed = packed = self._packed or store.prepare(self._rows, self.precision)
        done: bool = _native.assign(
            *(self._kernel, store.format(self.precision), self._rows),
            *(packed.codes.codes, packed.codes.start, packed.codes.factors, packed.terms),
            *(self._labels, self._bounds),
            *(self._centres, store.order, centres.codes, centres.bias, centres.tiles),
            None if before is None else self._moves(before),
            *(most_keys, threads()),
        )
        self._bounded_for = self._centres if done else None
        return done

    def _moves(self, before: HostArray) -> HostArray:
        """For each centre, no less than its normalized distance from where it was."""
        underflow = (before.shape[1] + 8) * 2.0**-1022
        keys = self._keys(before, np.arange(len(before), dtype=np.int64))
        scale = self._normalization.scale * (1 + MARGIN)
        return np.asarray(np.sqrt(keys + underflow) * scale + TINY, np.float32)

    def _keys(self, vectors: HostArray, labels: HostArray) -> HostArray:
        """Between each vector and the centre that it is labelled with."""
        offsets = np.arange(len(labels) + 1, dtype=np.int64)
        return pair_keys(self._centres, vectors, self._measure, offsets, labels)[0]

    def _sum(self) -> Any:
        """Only rows whose label has changed since the last call are read."""
        labels = self._label()
        if self._sums is None:
            count, dims = self._centres.shape
            self._sums = _native.ClusterSums(self._kernel, count, dims)
            self._summed = np.full(len(labels), -1, np.int32)
            self._totals = np.empty((count, dims + 1))
        if not self._in_sums:
            unit = self._measure is Measure.CHORD
            self._sums.move(self._rows, unit, self._weights, self._summed, labels, threads())
            self._summed[:], self._in_sums = labels, True
        return self._sums

    def _rounded(self) -> HostArray:
        sums = self._sum()
        sums.round(self._totals, threads())
        return self._totals

    def _fits(self, bytes_per_row: int) -> bool:
        size = bytes_per_row * len(self._rows)
        return size <= _ALWAYS_FITS or size <= free_memory() // 2
