"""The float64 "scan": the formula for every pair of a block of queries and a block of rows.

A value that is loaded serves several pairs, so it takes a fifth of the re-rank's time for each
pair. That wins where the rows are few, or a large share of them is wanted. Every row is listed, and
so the certificate of any finite query holds.

Queries and rows are first *widened*: to float64 [block][dims + 1][vector], with cosine's division
done. The extra value is 1 for a zero vector.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from surefoot._backends.triton import transfer, tuning
from surefoot._backends.triton.card import cdiv
from surefoot._backends.triton.constants import CHEBYSHEV, CHORD, INFINITY
from surefoot._backends.triton.formula import divided, divisors, keys_of_sums, load_wide, with_terms
from surefoot._backends.triton.joined import Queries, parts_of, starts_of
from surefoot._backends.triton.launcher import EXACT
from surefoot._backends.triton.ranking import Lists
from surefoot._backends.triton.recording import Scratch
from surefoot._backends.triton.store import TritonStore
from surefoot._protocols.bounds import Normalization, Precision
from surefoot._protocols.search import Nearest, Prepared, Request, Shortlist

_OPTIONS = {"QUERIES": 16, "ROWS": 128, "num_warps": 4, "UNROLLED": 2, "STAGES": 3}
_EVERY_ROW = Shortlist(None, None, None, None, None)


class _Widened(NamedTuple):
    values: torch.Tensor
    counts: torch.Tensor
    certificate: torch.Tensor


class AllPairsStore(TritonStore):
    """For requests of the nearest rows, with no mask or filter."""

    _wide_rows: torch.Tensor

    @property
    def _steps(self) -> int:
        """The terms in each of the formula's partial sums, with padding."""
        return cdiv(self.rows.shape[1], 8 * _OPTIONS["UNROLLED"]) * _OPTIONS["UNROLLED"]

    def pack(self, normalization: Normalization, precision: Precision) -> None:
        if precision != "float64":
            super().pack(normalization, precision)
            return
        with self.card.in_use():
            widened = self._widen(self.scratch, self.rows, _OPTIONS["ROWS"])
            transfer.wait(self.card.device)  # the next search may be on another stream
            self._wide_rows = widened.values

    def _bytes_per_query(
        self, precision: Precision, k: int, capacity: int, ranked: int = 48
    ) -> int:
        if precision != "float64":
            return super()._bytes_per_query(precision, k, capacity, ranked)
        return (ranked - 8) * self.count + 8 * self.rows.shape[1] + 8 * k + 512

    def _prepare(self, scratch: Scratch, queries: Queries, precision: Precision) -> Prepared:
        if precision != "float64":
            return super()._prepare(scratch, queries, precision)
        widened = self._widen(scratch, queries, _OPTIONS["QUERIES"])
        return Prepared(queries, precision, widened.certificate[:3], widened)

    def _shortlist(self, scratch: Scratch, prepared: Prepared, request: Request) -> Shortlist:
        if prepared.precision != "float64":
            return super()._shortlist(scratch, prepared, request)
        assert request.k and request.allowed is None and request.filter is None
        return _EVERY_ROW

    def _queue_nearest(
        self, scratch: Scratch, prepared: Prepared, shortlist: Shortlist, nearest: Nearest
    ) -> Lists:
        if prepared.precision != "float64":
            return super()._queue_nearest(scratch, prepared, shortlist, nearest)
        count, (queries, counts, certificate) = len(prepared.queries), prepared.codes
        keys = scratch.empty(count, self.count, dtype=torch.float64)
        scratch.launch(
            compare_blocks,
            (len(queries) * len(self._wide_rows),),
            *(queries, self._wide_rows, keys, self._steps, count, self.count),
            MEASURE=self.measure,
            **_OPTIONS,
            num_stages=1,
            **EXACT,
        )
        listed = Nearest(keys, self._ids.expand(count, -1))
        width = tuning.sorted_width(nearest.keys.shape[1], self.count)
        return self._queue_sort(scratch, Lists(listed, counts, certificate), nearest, width)

    def _widen(self, scratch: Scratch, matrix: Queries, block: int) -> _Widened:
        count, dims = matrix.shape
        widened = _Widened(
            scratch.empty(cdiv(count, block), 8 * self._steps + 1, block, dtype=torch.float64),
            scratch.empty(count, dtype=torch.int64),
            scratch.empty(7, count, dtype=torch.float64),
        )
        arguments = *parts_of(matrix), count, dims, *widened, self._steps, self.count
        options = {"MEASURE": self.measure, "VECTORS": block, **EXACT}
        scratch.launch(widen, (len(widened.values),), *arguments, **options)
        return widened


@triton.jit(
    do_not_specialize=["split", "stride", "count", "dims", "steps", "row_count"],
    do_not_specialize_on_alignment=["head", "tail"],
)
def widen(
    head: tl.tensor,
    tail: tl.tensor,
    split: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    certificate: tl.tensor,
    steps: tl.tensor,
    row_count: tl.tensor,
    MEASURE: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Also gives each vector, as a query, its list's length and what `rerank` would certify."""
    COLUMNS: tl.constexpr = 1024 // VECTORS
    block, within = tl.program_id(0).to(tl.int64), tl.arange(0, VECTORS)
    at = block * VECTORS + within
    live, starts = at < count, starts_of(head, tail, split, stride, dims, at)
    out += block * (8 * steps + 1) * VECTORS + within
    divisor, zero = divisors(starts, live, dims, MEASURE, VECTORS)
    offsets = tl.zeros((VECTORS, COLUMNS), tl.float64)
    for first in range(0, 8 * steps, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        values = load_wide(starts, live, columns, dims)
        offsets += values * 0  # a NaN, if the value is not finite
        if MEASURE == CHORD:
            values = divided(values, divisor)
        places = (columns % 8 * steps + columns // 8)[None, :]
        tl.store(out[:, None] + places * VECTORS, values, mask=columns[None, :] < 8 * steps)
    tl.store(out + 8 * steps * VECTORS, zero.to(tl.float64))

    tl.store(counts + at, row_count, mask=live)
    fields = tl.sum(offsets, 1), 1.0, 0.0, -INFINITY, INFINITY, row_count, INFINITY
    for i in tl.static_range(7):
        tl.store(certificate + i * count + at, fields[i], mask=live)


@triton.jit
def _add(left: tl.tensor, right: tl.tensor, MEASURE: tl.constexpr) -> tl.tensor:
    return tl.maximum(left, right) if MEASURE == CHEBYSHEV else left + right


@triton.jit
def _sums(
    queries: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    MEASURE: tl.constexpr,
    UNROLLED: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """The formula's eight partial sums, one after another, joining its tree as each is done."""
    none = tl.zeros((rows.shape[0], queries.shape[1], rows.shape[2]), tl.float64)
    one, two, four, eight = none, none, none, none
    partial, step = 0, 0
    for first in tl.range(0, 8 * steps, UNROLLED, num_stages=STAGES):
        for i in tl.static_range(UNROLLED):
            q = tl.load(queries + (first + i) * queries.numel)
            one = with_terms(one, q, tl.load(rows + (first + i) * rows.numel), MEASURE)
        step += UNROLLED
        if step == steps:
            one, two = none, _add(two, one, MEASURE)
            if partial & 1 == 1:
                two, four = none, _add(four, two, MEASURE)
            if partial & 3 == 3:
                four, eight = none, _add(eight, four, MEASURE)
            partial, step = partial + 1, 0
    return eight


@triton.jit(do_not_specialize=["steps", "count", "row_count"])
def compare_blocks(
    queries: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    count: tl.tensor,
    row_count: tl.tensor,
    MEASURE: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLLED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The keys [query][row] of widened vectors."""
    blocks = tl.cdiv(row_count, ROWS)
    own, others = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    # In three dimensions, so that a thread has several rows as well as several queries.
    down = tl.arange(0, QUERIES)[None, :, None]
    across = tl.arange(0, ROWS // 32)[:, None, None] * 32 + tl.arange(0, 32)[None, None, :]
    queries += own * (8 * steps + 1) * QUERIES + down
    rows += others * (8 * steps + 1) * ROWS + across
    sums = _sums(queries, rows, steps, MEASURE, UNROLLED, STAGES)
    zero = tl.load(queries + 8 * steps * QUERIES) + tl.load(rows + 8 * steps * ROWS) > 0
    query, row = own * QUERIES + down, others * ROWS + across
    inside = (query < count) & (row < row_count)
    tl.store(out + query * row_count + row, keys_of_sums(sums, zero, MEASURE), mask=inside)
