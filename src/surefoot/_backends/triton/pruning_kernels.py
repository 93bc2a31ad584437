"""The cell bound and the prefixes, in float64. `_protocols.card_pruning` describes both."""

import triton
import triton.language as tl

from surefoot._backends.triton.constants import (
    CHEBYSHEV,
    CHORD,
    FARTHEST,
    INFINITY,
    MANHATTAN,
    PRODUCT,
    SCALE,
)
from surefoot._backends.triton.formula import divisors
from surefoot._backends.triton.joined import starts_of
from surefoot._backends.triton.pack import normalized
from surefoot._protocols import card_pruning, pruning

VECTORS, PANEL = tl.constexpr(64), tl.constexpr(64)
"""`project` takes so many vectors to a program, through so many axes at a time."""
_DEPTH = tl.constexpr(16)
_BLOCK, _CELLS = tl.constexpr(card_pruning.BLOCK_QUERIES), tl.constexpr(16)
_DOWN, _CELL_TINY = tl.constexpr(1 - pruning.CELL_MARGIN), tl.constexpr(pruning.CELL_TINY)
_TAIL_UP = tl.constexpr(1 + pruning.TAIL_MARGIN)
_NUMBERS = ["count", "dims", "stride"]


@triton.jit
def _wide(value: tl.constexpr) -> tl.tensor:
    """A literal may be rounded to float32."""
    return tl.full((), value, tl.float64)


@triton.jit
def _block(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    positions: tl.tensor,
    MEASURE: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """This program's vectors. The last one stands in for those past the end."""
    rows = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    if positions is not None:
        rows = tl.load(positions + rows).to(tl.int64)
    rows = tl.minimum(rows, count - 1)
    starts, live = matrix + rows * stride, rows >= 0
    return rows, (starts, dims, divisors(starts, live, dims, MEASURE, _BLOCK)[0])


@triton.jit
def _keys(
    vectors: tl.tuple, centres: tl.tensor, cells: tl.tensor, MEASURE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[cell][vector], to the centres from this address on, and for a product the squares."""
    starts, dims, divisor = vectors
    keys, squares = tl.zeros((_CELLS, _BLOCK), tl.float64), tl.zeros((1, _BLOCK), tl.float64)
    for column in range(dims):
        own = tl.load(starts[None, :] + column)
        if own.dtype.is_bf16() or own.dtype.is_fp16():
            own = own.to(tl.float32)
        own = own.to(tl.float64)
        if MEASURE == CHORD:
            own /= divisor[None, :]
        centre = tl.load(centres + column * cells + tl.arange(0, _CELLS)[:, None])
        if MEASURE == PRODUCT:
            keys -= own * centre
            squares += own * own
        elif MEASURE == MANHATTAN:
            keys += tl.abs(own - centre)
        elif MEASURE == CHEBYSHEV:
            keys = tl.maximum(keys, tl.abs(own - centre))
        else:
            keys = tl.fma(own - centre, own - centre, keys)
    return keys, squares


@triton.jit(do_not_specialize=_NUMBERS, do_not_specialize_on_alignment=["matrix"])
def nearest_centres(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    centres: tl.tensor,
    cells: tl.tensor,
    least_keys: tl.tensor,
    homes: tl.tensor,
    MEASURE: tl.constexpr,
) -> None:
    rows, vectors = _block(matrix, count, dims, stride, None, MEASURE)
    least, home = tl.full((_BLOCK,), INFINITY, tl.float64), tl.zeros((_BLOCK,), tl.int32)
    for first in range(0, cells, _CELLS):
        keys, _ = _keys(vectors, centres + first, cells, MEASURE)
        key, place = tl.min(keys, 0, return_indices=True)
        home = tl.where(key < least, first + place, home)
        least = tl.where(key < least, key, least)
    tl.store(least_keys + rows, least)
    tl.store(homes + rows, home)


@triton.jit(do_not_specialize=_NUMBERS, do_not_specialize_on_alignment=["matrix"])
def least_leads(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    centres: tl.tensor,
    cells: tl.tensor,
    positions: tl.tensor,
    own: tl.tensor,
    out: tl.tensor,
    MEASURE: tl.constexpr,
) -> None:
    rows, vectors = _block(matrix, count, dims, stride, positions, MEASURE)
    own_key = tl.load(own + rows)[None, :]
    out += tl.program_id(0).to(tl.int64) * cells + tl.arange(0, _CELLS)
    for first in range(0, cells, _CELLS):
        keys, _ = _keys(vectors, centres + first, cells, MEASURE)
        tl.store(out + first, tl.min(keys * _wide(_DOWN) - _wide(_CELL_TINY) - own_key, 1))


@triton.jit(do_not_specialize=[*_NUMBERS, "homes"], do_not_specialize_on_alignment=["matrix"])
def reach_cells(
    matrix: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    stride: tl.tensor,
    table: tl.tensor,
    cells: tl.tensor,
    homes: tl.tensor,
    asked: tl.tensor,
    out: tl.tensor,
    MEASURE: tl.constexpr,
) -> None:
    """`out` is each query's least key that it does not reach, and then [block][cell] bytes.

    `cells` counts the table's columns, and `homes` its rows of leads.
    """
    rows, vectors = _block(matrix, count, dims, stride, None, MEASURE)
    home_key, wanted = tl.load(asked + rows)[None, :], tl.load(asked + 2 * count + rows)[None, :]
    radii = table + dims * cells
    leads = radii + (1 + tl.load(asked + count + rows).to(tl.int32)[None, :]) * cells
    flags = (out + count).to(tl.pointer_type(tl.uint8)) + tl.program_id(0) * cells
    unreached = tl.full((_BLOCK,), INFINITY, tl.float64)
    for first in range(0, cells, _CELLS):
        some = first + tl.arange(0, _CELLS)
        keys, squares = _keys(vectors, table + first, cells, MEASURE)
        radius = tl.load(radii + some[:, None])
        if MEASURE == PRODUCT:
            least = keys - tl.sqrt(squares) * radius
        else:
            keys = tl.maximum(keys * _wide(_DOWN) - _wide(_CELL_TINY), 0.0)
            # Loads along the cells would take each query's keys from its thread.
            own_leads = tl.max_contiguous(leads + some[:, None], (1, 1))
            plane = keys - home_key + tl.load(own_leads)
            plane *= tl.load(own_leads + homes * cells)
            ball = (tl.sqrt(keys) if MEASURE <= CHORD else keys) - radius
            least = tl.maximum(tl.maximum(ball, plane), 0.0)
            least *= least * _wide(_DOWN) if MEASURE <= CHORD else _wide(_DOWN)
        least -= _wide(_CELL_TINY)
        reached = tl.max(tl.where(least > wanted, 0, 1), 1)
        least = tl.where(reached[:, None] == 0, least, INFINITY)
        unreached = tl.minimum(unreached, tl.min(least, 0))
        tl.store(flags + some, reached.to(tl.uint8))
    tl.store(out + rows, unreached)


@triton.jit(do_not_specialize=[*_NUMBERS, "split"], do_not_specialize_on_alignment=["head", "tail"])
def project(
    head: tl.tensor,
    tail: tl.tensor,
    split: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    normalization: tl.tensor,
    axes: tl.tensor,
    width: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    terms: tl.tensor,
    slacks: tl.tensor,
    own_slack: tl.tensor,
    least_slack: tl.tensor,
    MEASURE: tl.constexpr,
) -> None:
    """The prefixes of the rows at these `positions`, or of the queries that have these `terms`.

    `axes` has the prefix's tail as its last row. The last two are its `slack`.
    """
    CENTRED: tl.constexpr = MEASURE != PRODUCT or terms is None
    rows = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)
    live = rows < count
    scale = tl.load(normalization + SCALE) + tl.zeros((VECTORS,), tl.float64)
    at = rows if positions is None else tl.load(positions + rows, mask=live, other=0).to(tl.int64)
    starts = starts_of(head, tail, split, stride, dims, at)
    if not CENTRED:
        scale = tl.load(terms + count + rows, mask=live, other=0) / scale
    divisor, zero = divisors(starts, live, dims, MEASURE, VECTORS)
    vectors = (starts, live, dims, normalization, divisor, scale)
    out += rows[:, None] * width

    whole, kept = tl.zeros((VECTORS,), tl.float64), tl.zeros((VECTORS,), tl.float64)
    for first_axis in range(0, width, PANEL):
        some = first_axis + tl.arange(0, PANEL)[None, :]
        sums = tl.zeros((VECTORS, PANEL), tl.float64)
        squares = tl.zeros((VECTORS, _DEPTH), tl.float64)
        for first in range(0, dims, _DEPTH):
            columns = first + tl.arange(0, _DEPTH)
            values = normalized(vectors, columns, MEASURE, CENTRED)
            if head.dtype.element_ty.primitive_bitwidth < 32:
                # Triton lays out an operand for the type that it was loaded in, and then has no
                # float64 product for that layout. It does not look back past a sum.
                values = tl.sum(values[:, :, None], 2)
            present = (columns[:, None] < dims) & (some < width)
            panel = tl.load(axes + columns[:, None] * width + some, mask=present, other=0)
            sums = tl.dot(values, panel, sums, input_precision="ieee", out_dtype=tl.float64)
            squares = tl.fma(values, values, squares)
        tl.store(out + some, sums, mask=live[:, None] & (some < width))
        whole, kept = tl.sum(squares, 1), kept + tl.sum(sums * sums, 1)
    whole = tl.where(zero, whole + scale * scale, whole)
    rest = tl.sqrt(tl.maximum(whole * _wide(_TAIL_UP) - kept, 0.0) + _wide(2.0**-900))

    tl.debug_barrier()  # other threads stored the sums
    for first_axis in range(0, width, PANEL):
        some = first_axis + tl.arange(0, PANEL)[None, :]
        present = live[:, None] & (some < width)
        last = tl.load(axes + dims * width + some, mask=some < width)
        tl.store(out + some, tl.load(out + some, mask=present) + rest[:, None] * last, mask=present)
    if terms is not None:
        # A prefix is a little longer than its query, and so may be the first to be too far.
        near = whole <= FARTHEST * FARTHEST / 2
        tl.store(terms + rows, float("nan"), mask=live & ~near)
        slack = rest * tl.maximum(rest * own_slack, least_slack)
        tl.store(slacks + rows, tl.where(near, slack, 0.0), mask=live)
