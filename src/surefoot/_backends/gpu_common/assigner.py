"""The host's side of k-means on a card that has float64. A round is a few launches and one wait.

Rows and centres are both packed as queries are (see `_protocols.bounds`). A centre has a `size`,
and two ratios hold for all centres, so that one error term serves a row against every centre:

    centre.residual + g centre.length <= size * RESIDUAL_RATIO
    centre.length                     <= size * LENGTH_RATIO
    error       = row.length * RESIDUAL_RATIO + row.residual * LENGTH_RATIO
    upper bound = size * (raw * row.step + error) + bias

The size is the centre's step. Each of four kernels leaves fewer rows in doubt for the next:

    scan_best           keeps a row's two highest upper bounds, and is sure if they are far apart
    certify             is sure if the runner-up's bound is below the best centre's exact score
    list_candidates     scans again, and sets a bit for each centre whose bound reaches that score
    compare_candidates  applies the formula to those centres
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np

from surefoot._errors import DeviceFaultError
from surefoot._protocols.assignment import DIGIT_BITS, Digits, digit_exponent
from surefoot._protocols.bounds import (
    Normalization,
    Precision,
    choose_centre,
    choose_normalization,
    rounding,
    score_tolerance,
)
from surefoot._protocols.metrics import Measure, widen
from surefoot._protocols.search import Nearest
from surefoot._util.arrays import Array, HostArray, spread_sample, take, to_host
from surefoot._util.validation import peak_range

Buffer = Any
TILE = 128
"""Centres are padded to so many. A row's candidates take a bit for each."""
BLOCK = 256
"""Rows are padded to so many."""
_SAMPLE_ROWS, _LARGEST_BATCH = 255, 1 << 21
# Atomic additions to one address take turns, so small sums are kept in several copies.
_FEWEST_SUMS, _MOST_COPIES = 1 << 17, 256


class Status(IntEnum):
    """Places in an int32 buffer that the kernels write, and that is zeroed for new centres."""

    MOVED = 0
    FAULT = 1
    DOUBTFUL = 2
    """How many rows `scan_best` has listed."""
    UNCERTIFIED = 3
    """How many rows `certify` has listed."""
    RESIDUAL_RATIO = 4
    LENGTH_RATIO = 5
    """Both hold the bits of a float32."""
    EMPTY = 8
    """From here on, 1 for each centre whose rows have no weight."""


class Number(IntEnum):
    """Places in a float64 buffer that the kernels read."""

    ROUNDING = 0
    GAIN = 1
    RELATIVE = 2
    ABSOLUTE = 3
    """`least_score` is offset - gain * key - relative * (offset + gain * key) - absolute."""
    SMALLEST = 4
    LARGEST = 5
    """Those of `peak_range`."""


class Packed(NamedTuple):
    codes: Buffer
    factors: Buffer
    """float32 (step, length, residual, unused) for each vector."""
    terms: Buffer
    """float64 that begins with each vector's offset, which is NaN if it is too far."""


class AssignmentKernels(Protocol):
    """One matrix of rows on a card. Buffers are flat, and calls take effect in their order."""

    rows: Array
    precision: Precision
    workspace: int
    """Bytes for the bits of candidates."""

    def in_use(self) -> AbstractContextManager[object]:
        """Around every other call. It translates the driver's errors."""

    def empty(self, count: int, dtype: str) -> Buffer: ...

    def clear(self, buffer: Buffer) -> None:
        """Set every byte to zero."""

    def upload(self, array: HostArray) -> Buffer: ...

    def download(self, buffer: Buffer, count: int, dtype: str) -> HostArray: ...

    def longest(self, centre: HostArray) -> float:
        """As `Store.compute_norms`, without the ordering."""

    def packer(self, normalization: Normalization) -> Callable[[Buffer | None, int, int], Packed]:
        """`pack(centres, count, padded)`, where None means the rows. Padding has zero codes."""

    def launch(self, name: str, items: int, centres: int, *arguments: Any) -> None:
        """Run a kernel for so many items, with the rows' matrix before its other arguments."""


class CardAssigner:
    """An `Assigner`. Sums are brought up to date when a result needs them.

    A `normalization` of the centres' own may be given, under which a row may then be too far.
    """

    def __init__(
        self,
        kernels: AssignmentKernels,
        weights: HostArray | None,
        measure: Measure,
        normalization: Normalization | None = None,
    ) -> None:
        self._kernels, self._measure, self.precision = kernels, measure, kernels.precision
        count, dims = self._count, self._dims = kernels.rows.shape
        with kernels.in_use(), np.errstate(all="ignore"):
            if normalization is None:
                centre, integers = sample_centre(kernels.rows, measure)
                normalization = choose_normalization(centre, integers, kernels.longest(centre))
            # Means of integers are not integers, so they are not packed on the rows' grid.
            self._pack = kernels.packer(replace(normalization, grid=0.0))
            self._numbers = kernels.upload(_numbers(kernels.precision, dims, normalization.scale))
            padded = _padded(count, BLOCK)
            self._rows = kernels.packer(normalization)(None, count, padded)
            self._weights = None if weights is None else kernels.upload(weights)
            self._divisors = None
            if measure is Measure.CHORD:
                self._divisors = kernels.empty(count, "float64")
                kernels.launch("find_divisors", count, 0, self._divisors)
            self._labels, self._summed, self._doubtful, self._uncertified = (
                kernels.empty(padded, "int32") for _ in range(4)
            )
            self._bounds = kernels.empty(2 * padded, "float32")
            self._keys = kernels.empty(padded, "float64")
        self._k, self._lowest, self._planes = 0, 0, 0
        self._digits: Buffer | None = None
        self._status: HostArray | None = None
        """As it was after the sums of the current labels."""

    def assign(self, centres: HostArray) -> None:
        with self._kernels.in_use():
            own = self._kernels.upload(centres.reshape(-1))
        self.assign_own(own, len(centres))

    def assign_own(self, centres: Buffer, k: int) -> None:
        kernels = self._kernels
        with kernels.in_use():
            if k != self._k:
                self._k, self._digits = k, None
                self._flags = kernels.empty(int(Status.EMPTY) + k, "int32")
                self._columns = kernels.empty(2 * _padded(k, TILE), "float32")
                row_bytes = _padded(k, TILE) // 8
                fitting = max(1, kernels.workspace // row_bytes // BLOCK) * BLOCK
                self._batch = min(fitting, _padded(self._count, BLOCK), _LARGEST_BATCH)
                self._candidates = kernels.empty(self._batch * row_bytes // 4, "int32")
            self._centres = centres
            kernels.clear(self._flags)
            self._label()

    def centres(self) -> HostArray:
        with self._kernels.in_use():
            values = self._kernels.download(self._centres, self._k * self._dims, "float64")
        return values.reshape(self._k, self._dims)

    def nearest(self) -> Nearest:
        (keys, labels, _), download = self.nearest_own(), self._kernels.download
        self.check()
        with self._kernels.in_use():
            ids = download(labels, self._count, "int32").astype(np.int64)
            return Nearest(download(keys, self._count, "float64"), ids)

    def nearest_own(self) -> tuple[Buffer, Buffer, Buffer]:
        """Keys, labels and the rows' offsets, which hold until the centres change."""
        with self._kernels.in_use():
            arguments = self._divisors, self._widened, self._labels, self._keys
            self._launch("find_keys", self._count, *arguments)
        return self._keys, self._labels, self._rows.terms

    def check(self) -> None:
        """Raises DeviceFaultError if a kernel has seen that the labels cannot be trusted."""
        with self._kernels.in_use():
            self._read_status()

    def empty(self) -> HostArray:
        with self._kernels.in_use():
            return np.flatnonzero(self._sum()[Status.EMPTY :])

    def relabel(self, rows: HostArray, clusters: HostArray) -> None:
        with self._kernels.in_use():
            pairs = self._kernels.upload(np.stack([rows, clusters], 1).astype(np.int32).ravel())
            self._launch("set_labels", len(rows), pairs, len(rows), self._labels)
        self._status = None

    def digits(self) -> Digits:
        with self._kernels.in_use():
            self._sum()
            shape = self._copies, self._planes, self._k, self._dims + 1
            copies = self._kernels.download(self._digits, math.prod(shape), "int64").reshape(shape)
        return Digits(self._lowest, copies.sum(axis=0) if len(copies) > 1 else copies[0])

    def update(self) -> bool:
        kernels, k = self._kernels, self._k
        with kernels.in_use():
            self._sum()
            kernels.clear(self._flags)
            before, self._centres = self._centres, kernels.empty(k * self._dims, "float64")
            outputs = self._centres, self._flags
            self._launch("move_centres", k, self._totals, before, k, self._numbers, *outputs)
            self._label()
            return bool(self._sum()[Status.MOVED])

    def _launch(self, name: str, items: int, *arguments: Any) -> None:
        self._kernels.launch(name, items, self._k, *arguments)

    def _label(self) -> None:
        count, k, flags, rows = self._count, self._k, self._flags, self._rows
        padded, self._widened, self._status = _padded(k, TILE), self._centres, None
        if self._measure is Measure.CHORD:
            self._widened = self._kernels.empty(k * self._dims, "float64")
            self._launch("widen_centres", k, self._centres, k, self._widened)
        centres = self._pack(self._centres, k, padded)
        sources = centres.factors, centres.terms, k, self._numbers
        self._launch("size_centres", padded, *sources, self._columns, flags)

        scan = rows.codes, rows.factors, centres.codes, self._columns, padded // TILE, flags
        formula = self._divisors, self._widened, self._labels, self._keys, flags
        self._launch("scan_best", count, *scan, self._labels, self._bounds, self._doubtful)
        lists = self._doubtful, self._uncertified
        self._launch("certify", count, *formula, rows.terms, self._numbers, self._bounds, *lists)
        for first in range(0, count, self._batch):
            items = min(self._batch, count - first)
            batch = self._uncertified, first, self._candidates
            self._launch("list_candidates", items, *scan, self._bounds, *batch)
            self._launch("compare_candidates", items, *formula, k, *batch, items)

    def _sum(self) -> HostArray:
        """Bring the sums up to date, by the rows whose labels have changed. Returns the status."""
        if self._status is None:
            kernels, count, sums = self._kernels, self._count, self._k * (self._dims + 1)
            if self._digits is None:
                self._start_sums(sums)
            digits = self._digits, self._k, self._planes, self._copies, self._lowest
            # The two lists of the assignment are free for the changed rows and their old labels.
            changes = self._doubtful, self._changed, self._uncertified
            kernels.clear(self._changed)
            self._launch("list_changes", count, self._labels, self._summed, *changes)
            terms = self._divisors, self._weights
            self._launch("move_rows", count, *terms, self._labels, *changes, *digits)
            self._launch("round_sums", sums, *digits, self._totals, self._flags)
            self._status = self._read_status()
        return self._status

    def _start_sums(self, sums: int) -> None:
        kernels = self._kernels
        if not self._planes:
            bits = kernels.upload(np.array([1 << 20, -1 << 20], np.int32))
            self._launch("find_bits", self._count, self._divisors, self._weights, bits)
            low, high = kernels.download(bits, 2, "int32").tolist()
            low, high = (low, high) if low <= high else (0, 0)  # no row here has any weight
            self._lowest = digit_exponent(low)
            self._planes = (high - self._lowest) // DIGIT_BITS + 1
        self._copies = min(max(1, _FEWEST_SUMS // sums), _MOST_COPIES, -(-self._count // BLOCK))
        digits = kernels.empty(self._copies * self._planes * sums, "int64")
        self._totals, self._changed = kernels.empty(sums, "float64"), kernels.empty(1, "int32")
        kernels.clear(digits)
        kernels.clear(self._summed)  # which holds each label plus one
        self._digits = digits

    def _read_status(self) -> HostArray:
        status = self._kernels.download(self._flags, Status.EMPTY + self._k, "int32")
        if status[Status.FAULT]:
            raise DeviceFaultError("a row is nearer to its centre than the scan's bound allows")
        return status


def sample_centre(rows: Array, measure: Measure) -> tuple[HostArray, bool]:
    sample = take(rows, spread_sample(len(rows), _SAMPLE_ROWS))
    return choose_centre(widen(to_host(sample), measure))


def _padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _numbers(precision: Precision, dims: int, scale: float) -> HostArray:
    gain = scale * scale / 2
    relative, absolute = score_tolerance(dims)
    return np.array([rounding(precision, dims), gain, relative, gain * absolute, *peak_range(dims)])
