"""k-means on a card without float64. It keeps the packed rows and scans; the host sums."""

import functools
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from surefoot._backends.cpu.assigner import CpuAssigner
from surefoot._backends.cpu.pairs import pair_keys
from surefoot._backends.gpu_common import submissions
from surefoot._backends.gpu_common.protocol import Step
from surefoot._backends.gpu_common.speed import Rates
from surefoot._backends.host import TILE_ROWS, HostStore, PackedRows, choose_kernel
from surefoot._backends.wgpu.runtime import Buffer, Pipeline, Runtime, read_wgsl
from surefoot._errors import DeviceFaultError, OutOfMemoryError
from surefoot._protocols.bounds import HUGE, MARGIN, TILE_FACTORS, TINY, Precision, is_certified
from surefoot._protocols.metrics import Measure
from surefoot._util import heartbeat
from surefoot._util.arrays import HostArray
from surefoot._util.settings import threads

RECORD = np.dtype([("bounds", "f4", 4), ("centres", "u4", 3), ("tag", "u4")])
MOST_DIMS = 1 << 14
# Lavapipe ends a thread's loops after 65,535 iterations in all.
_MOST_ITERATIONS = 1 << 15
_SUBMISSION_SECONDS = 0.02
_PART_VALUES, _MOST_PART_ROWS = 1 << 25, 1 << 20
# With more of the rows left to the host, a float32 scan is quicker than one in int8.
_MOST_UNCERTIFIED = 1 / 8
_STEP, _RESIDUAL, _LENGTH, _SLACK = map(TILE_FACTORS.index, ("step", "residual", "length", "slack"))


def scan_kernel(runtime: Runtime, precision: Precision) -> Pipeline:
    source = read_wgsl("shaders", "common", precision, "assign")
    return runtime.pipeline(source, {"MANHATTAN": False, "CHEBYSHEV": False})


class _Part(NamedTuple):
    """Some consecutive rows, packed."""

    span: slice
    buffers: dict[str, Buffer]
    factors: HostArray
    terms: HostArray


class WgpuAssigner(CpuAssigner):
    """The card gives each row three candidates and a bound on all other centres.

    The host applies the formula where the first does not stand out, and scans for itself the few
    rows that the bound leaves open. `precisions` are the card's, cheapest first.
    """

    def __init__(
        self,
        runtime: Runtime,
        rates: Rates,
        precisions: list[Precision],
        rows: HostArray,
        weights: HostArray | None,
        measure: Measure,
    ) -> None:
        super().__init__(choose_kernel(), rows, weights, measure)
        self._runtime, self._rates = runtime, rates
        self.precision, *self._finer_on_card = precisions
        self._parts: list[_Part] = []

    def _scan(self, store: Any) -> bool:
        centres = HostStore(self._kernel, self._centres, range(0), self._measure, False)
        centres.order = store.order
        while True:
            packed = centres.pack_rows(self._normalization, self.precision)
            self._parts = self._parts or self._upload_rows(centres)
            self._launch(packed)
            with ThreadPoolExecutor(min(threads(), len(self._parts))) as pool:
                settle = functools.partial(self._settle, packed, store.order)
                left = np.concatenate(list(pool.map(settle, self._parts)))
            if not self._finer_on_card or len(left) <= _MOST_UNCERTIFIED * len(self._rows):
                break
            self.precision, self._parts = self._finer_on_card.pop(0), []
        size = max(1, _PART_VALUES // self._rows.shape[1])
        for start in range(0, len(left), size):
            at = left[start : start + size]
            on_host = CpuAssigner(self._kernel, self._rows[at], None, self._measure)
            on_host.assign(self._centres)
            self._labels[at] = on_host.nearest().ids
            heartbeat.beat()
        return True

    def _upload_rows(self, centres: HostStore) -> list[_Part]:
        runtime, (count, dims), parts = self._runtime, self._rows.shape, []
        values = min(_PART_VALUES, runtime.limits.binding_bytes // 4)
        size = max(1, min(values // max(dims, 8), _MOST_PART_ROWS) // TILE_ROWS) * TILE_ROWS
        for start in range(0, count, size):
            span = slice(start, min(count, start + size))
            prepared = centres.prepare(self._rows[span], self.precision)
            codes, factors = prepared.codes.codes, prepared.codes.factors
            padding = 0, -len(codes) % TILE_ROWS
            blocks = np.pad(codes, (padding, (0, 0))).reshape(-1, TILE_ROWS, codes.shape[1])
            buffers = {
                "codes": runtime.upload(blocks.swapaxes(1, 2)),
                "factors": runtime.upload(np.pad(factors.T, (padding, (0, 1)))),
                "records": runtime.buffer(len(blocks) * TILE_ROWS * RECORD.itemsize),
            }
            parts.append(_Part(span, buffers, factors, prepared.terms))
        return parts

    def _launch(self, centres: PackedRows) -> None:
        runtime, (tiles, words, _) = self._runtime, centres.codes.shape
        if centres.codes.nbytes > runtime.limits.binding_bytes:
            raise OutOfMemoryError("the centres do not fit in one binding")
        kernel = scan_kernel(runtime, self.precision)
        shared = {
            "centres": runtime.upload(centres.codes),
            "biases": runtime.upload(np.maximum(centres.bias, np.float32(-HUGE))),
            "tiles": runtime.upload(centres.tiles[:, [_STEP, _RESIDUAL, _LENGTH, _SLACK]]),
        }
        self._nonce, steps = secrets.randbits(32), []
        rate = self._rates.int8 if self.precision == "int8" else self._rates.float32
        run = min(tiles, max(1, _MOST_ITERATIONS // (words + 1)))
        # Keeping the highest bounds costs about as much as sixteen more words.
        block_cost = run * (words + 16) * TILE_ROWS**2 / (rate * _SUBMISSION_SECONDS)
        most = max(1, min(int(1 / block_cost), runtime.limits.grid))
        for part in self._parts:
            blocks = -(-part.factors.shape[1] // TILE_ROWS)
            for first in range(0, tiles, run):
                own = {"words": words, "first": first, "last": min(tiles, first + run)}
                for block in range(0, blocks, most):
                    params = {**own, "first_slot": block, "nonce": self._nonce}
                    grid = min(most, blocks - block)
                    buffers = {**shared, **part.buffers}
                    steps.append(Step(kernel, buffers, params, (grid,), grid * block_cost))
        submissions.run(runtime, steps)

    @np.errstate(all="ignore")
    def _settle(self, centres: PackedRows, order: HostArray, part: _Part) -> HostArray:
        """Label the part's rows. Returns those whose nearest centre may not be a candidate."""
        (_, length, residual), dims = part.factors, self._rows.shape[1]
        records = self._runtime.download(part.buffers["records"], RECORD, len(length))
        tags = np.arange(len(length), dtype=np.uint32) + np.uint32(self._nonce)
        best = records["centres"][:, 0]
        if (records["tag"] - tags != len(centres.tiles)).any() or best.max() >= len(order):
            raise DeviceFaultError("it left some of a scan undone")
        labels, bounds = self._labels[part.span], records["bounds"]
        labels[:] = order[best]

        tile = centres.tiles.take(best // TILE_ROWS, axis=0)
        error = length * tile[:, _RESIDUAL] + residual * tile[:, _LENGTH]
        # Far more than the rounding of these lines, and the formula's own rounding and underflow.
        slack = 3 * tile[:, _SLACK] + 4 * MARGIN * length * length + (dims + 16) * TINY
        doubtful = ~(bounds[:, 0] - (2 + 8 * MARGIN) * error - slack > bounds[:, 1])
        at = np.flatnonzero(doubtful)
        # With under three centres, the rest are padding. In order of id, ties go to the lowest.
        listed = np.sort(order[np.minimum(records["centres"][at], len(order) - 1)], axis=1)
        offsets = np.append(0, 3 * np.cumsum(doubtful))
        arguments = (
            self._rows[part.span],
            self._measure,
            offsets,
            listed.astype(np.int64, order="C"),
        )
        keys = pair_keys(self._centres, *arguments)[0]
        nearest = np.arange(len(at)), keys.argmin(axis=1)
        labels[at] = listed[nearest]
        certified = is_certified(keys[nearest], bounds[at, 3], part.terms[:, at], dims)
        return np.asarray(at[~certified] + part.span.start)
