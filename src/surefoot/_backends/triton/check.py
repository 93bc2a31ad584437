"""Plans and launches the kernels of Freivalds' check."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from triton.runtime import driver

from surefoot._backends.triton import check_kernels as kernels
from surefoot._backends.triton import product_tuning as tuning
from surefoot._backends.triton.card import Card, cdiv
from surefoot._backends.triton.launcher import launch
from surefoot._backends.triton.repair_kernel import repair_rows
from surefoot._protocols.matmul import VECTORS, CheckBounds, along_rows

# The padding of many tiny matrices could otherwise take more memory than they do.
_AMPLE_WORK_VALUES, _MOST_WORK_VALUES = 1 << 22, 1 << 29
_AS_IT_IS = contextlib.nullcontext()
_address = torch.Tensor.data_ptr


class _Launch:
    """A kernel with its last arguments. Once it has a binary, it calls that one's launcher.

    A training step makes hundreds of these launches, and `Launcher` takes twice as long for each.
    """

    def __init__(self, kernel: Any, grid: tuple[int, int], *fixed: Any, **options: Any) -> None:
        self._kernel, self._grid, self._fixed, self._options = kernel, grid, fixed, options
        self._ready: Any = None

    def __call__(self, stream: int, tensors: tuple[Any, ...], *more: Any) -> None:
        if self._ready:
            run, handles, last = self._ready
            run(stream, *handles, *map(_address, tensors), *more, *last)
            return
        arguments = *tensors, *more, *self._fixed
        if binary := launch(self._kernel, self._grid, *arguments, **self._options):
            constants = [self._options[name] for name in self._kernel.arg_names[len(arguments) :]]
            handles = binary.function, binary.packed_metadata, None, None, None  # and no hooks
            self._ready = partial(binary.run, *self._grid, 1), handles, (*self._fixed, *constants)


class Arrivals:
    """Counts of finished pieces, which are zero between kernels. Each stream has its own."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._by_stream: dict[int, torch.Tensor] = {}

    def of(self, stream: int) -> torch.Tensor:
        if stream not in self._by_stream:
            most = tuning.CHECK_PROGRAMS * self._card.processors
            self._by_stream[stream] = torch.zeros(most, dtype=torch.int32, device=self._card.device)
        return self._by_stream[stream]


class TritonCheck:
    """For tensors with the shapes, strides, types and alignments of those that it was made for."""

    def __init__(
        self,
        card: Card,
        arrivals: Arrivals,
        exactly: str,
        tensors: Sequence[Any],
        bounds: CheckBounds,
    ) -> None:
        """exactly: the precision of `tl.dot` that is about float32's own."""
        self._card, self._arrivals = card, arrivals
        self._index = card.device.index  # None in the interpreter
        self._is_only_card = self._index is not None and torch.accelerator.device_count() == 1
        a, b, c, bias = tensors
        (count, rows, columns), inner = c.shape, a.shape[2]
        a_strides, b_strides, c_strides = map(strides_of, (a, b, c))
        bias_stride = -1 if bias is None else bias.stride(-1)

        coarse = bounds.coarse
        bfloat16 = coarse and a.dtype == b.dtype == c.dtype == torch.bfloat16
        precision = "tf32" if coarse and exactly == "tf32x3" else exactly
        narrow = {"BFLOAT16": bfloat16}
        wide = a.itemsize > 2 or not coarse
        measuring = tuning.norm_block(card.hopper)
        of_b, of_rows = (
            tuning.projection_block(wide, all(map(along_rows, each)), card.hopper)
            for each in ([b], [a, c])
        )
        height, padding = tuning.CHECK_ROWS, tuning.CHECK_PADDING

        padded_inner, padded_columns = (cdiv(n, padding) * padding for n in (inner, columns))
        column_blocks, inner_blocks = padded_columns // measuring.rows, padded_inner // height
        blocks = cdiv(rows, height)
        norm_piece, image_piece, row_piece = (
            tuning.check_piece(length, count * n, card.processors)
            for length, n in (
                (inner, column_blocks),
                (columns, inner_blocks),
                (inner + columns, blocks),
            )
        )
        norm_pieces, image_pieces = cdiv(inner, norm_piece), cdiv(columns, image_piece)
        a_pieces, c_pieces = cdiv(inner, row_piece), cdiv(columns, row_piece)
        sizes = [
            max(2 * norm_pieces * padded_columns, VECTORS * image_pieces * padded_inner),
            VECTORS * padded_columns,
            2 * VECTORS * padded_inner,
            2 * VECTORS * column_blocks,
            VECTORS * c_pieces * blocks * height,
            2 * VECTORS * a_pieces * blocks * height,
        ]
        vectors, images, shifts, found, expected, self._size = (count * np.cumsum(sizes)).tolist()
        values = sum(x.numel() for x in (a, b, c))
        self.fits = self._size <= min(max(_AMPLE_WORK_VALUES, values), _MOST_WORK_VALUES)
        self._programs = count * blocks

        self._draw = _Launch(
            kernels.draw_vectors,
            (count * column_blocks, norm_pieces),
            *(inner, columns, *b_strides, bias_stride, column_blocks, norm_piece),
            *(0, vectors, shifts),
            **narrow,
            **measuring.options(STAGES=measuring.stages),
        )
        self._project_operand = _Launch(
            kernels.project_operand,
            (count * inner_blocks, image_pieces),
            *(inner, columns, *b_strides, inner_blocks, image_piece, padded_columns),
            *(0, vectors, images),
            **narrow,
            **of_b.options(PRECISION=precision),
        )
        self._project_rows = _Launch(
            kernels.project_rows,
            (self._programs, a_pieces + c_pieces),
            *(rows, inner, columns, *a_strides, *c_strides, blocks, row_piece, c_pieces),
            *(padded_inner, padded_columns, vectors, images, found, expected),
            **narrow,
            **of_rows.options(PRECISION=precision),
        )
        pieces = blocks, column_blocks, a_pieces, c_pieces
        results = shifts, found, expected, bounds.tolerance, bounds.least
        self._compare = _Launch(
            kernels.compare_rows,
            (self._programs, 1),
            *(rows, *pieces, *results),
            **{"ROWS": height, "num_warps": 8, **tuning.FUSED},
        )
        self._repair = _Launch(
            repair_rows,
            (self._programs, 1),
            *(rows, inner, columns, *a_strides, *b_strides, *c_strides, bias_stride),
            *(*pieces, padded_columns, vectors, *results, *(bounds.entries or ())),
            **narrow,
            **{"PRECISION": exactly, "ROWS": height, "COLUMNS": tuning.REPAIR_COLUMNS},
            **{"COARSE": coarse, "STEP": 32 if coarse else 8},
            **{"num_warps": 4 if coarse else 8, "num_stages": 1, **tuning.FUSED},
        )

    def passes(self, a: Any, b: Any, c: Any, bias: Any, seed: int) -> bool:
        with self._current():
            stream, work = self._project(a, b, c, bias, seed)
            stamps = self._card.empty(self._programs, dtype=torch.int32)
            self._compare(stream, (work, stamps), seed)
            return bool((stamps.cpu().numpy() == seed).all())

    def repair(self, a: Any, b: Any, c: Any, bias: Any, seed: int, reports: Any, slot: int) -> None:
        with self._current():
            stream, work = self._project(a, b, c, bias, seed)
            self._repair(stream, (a, b, c, c if bias is None else bias, work), reports, slot)

    def _current(self) -> Any:
        if self._index is None or self._is_only_card:
            return _AS_IT_IS
        return torch.accelerator.device_index(self._index)

    def _project(self, a: Any, b: Any, c: Any, bias: Any, seed: int) -> tuple[int, torch.Tensor]:
        stream = 0 if self._index is None else driver.active.get_current_stream(self._index)
        work = torch.empty(self._size, dtype=torch.float32, device=self._card.device)
        arrivals = self._arrivals.of(stream)
        self._draw(stream, (b, c if bias is None else bias, work, arrivals), seed)
        self._project_operand(stream, (b, work, arrivals), seed)
        self._project_rows(stream, (a, c, work))
        return stream, work


def strides_of(x: torch.Tensor) -> tuple[int, ...]:
    """One matrix is shared by the whole stack."""
    matrix, row, column = x.stride()
    return (matrix * (x.shape[0] > 1), row, column)
