"""Matrix products on a GPU that Triton drives.

Every float32 product goes through a kernel that names its precision, so no setting of torch or of
the driver can turn it into TF32.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from surefoot._backends.triton import product_kernels as kernels
from surefoot._backends.triton import product_tuning as tuning
from surefoot._backends.triton import transfer
from surefoot._backends.triton.card import Card
from surefoot._backends.triton.check import Arrivals, TritonCheck, strides_of
from surefoot._backends.triton.launcher import Launcher
from surefoot._protocols.matmul import (
    CheckBounds,
    Product,
    ProductLimits,
    ProductPrecision,
    along_rows,
)
from surefoot._util.arrays import Array, HostArray, dtype_name, on_host

# Two operands, their split copies and the result.
_ARRAYS = 5
# Asking for memory would add a tenth to the time of a product of such arrays.
_SMALL_BYTES = 8 << 20
# A row whose greatest magnitude is below 2^-113 cannot be scaled up by one float32 factor.
_LEAST_PEAK_BITS, _INFINITY_BITS = 14 << 23, 255 << 23


class _Split(NamedTuple):
    """One line for each row of each matrix."""

    high: torch.Tensor
    low: torch.Tensor
    peaks: torch.Tensor
    size_counts: torch.Tensor


class TritonMultiplier:
    def __init__(self, card: Card) -> None:
        self._card, self._arrivals = card, Arrivals(card)
        self._launch = Launcher()
        nvidia = card.device.type == "cuda" and not torch.version.hip
        self._projection = "tf32x3" if nvidia else "ieee"
        # MI100 and MI200 flush float16 subnormals, on which the split's bound relies.
        self._may_split = not (
            card.device.type == "cuda"
            and torch.version.hip
            and torch.cuda.get_device_properties(card.device).gcnArchName.startswith("gfx90")
        )

    def limits(self, wanted_bytes: int) -> ProductLimits:
        tile_bytes = wanted_bytes
        if wanted_bytes > _SMALL_BYTES:
            with self._card.in_use():
                tile_bytes = self._card.workspace(_ARRAYS * wanted_bytes) // _ARRAYS
        return ProductLimits(True, tile_bytes, str(self._card.device), concurrent=True)

    def multiply(self, a: Array, b: Array, precision: ProductPrecision) -> Product:
        with self._card.in_use():
            x, y = self._place(a), self._place(b)
            c, method = None, "float16x3"
            if precision == "auto" and x.dtype == torch.float32 and self._may_split:
                c = self._split_product(x, y)
            if c is None:
                c = self._plain(x, y, "ieee")
                method = dtype_name(c)
            return Product(transfer.download(c) if on_host(a) else c, method)

    def project(self, x: Array, vectors: Array) -> Array:
        with self._card.in_use():
            return self._plain(x, vectors, self._projection)

    def check_for(
        self, a: Array, b: Array, c: Array, bias: Array | None, bounds: CheckBounds
    ) -> TritonCheck | None:
        check = TritonCheck(self._card, self._arrivals, self._projection, (a, b, c, bias), bounds)
        return check if check.fits else None

    def _place(self, x: Array) -> Any:
        """Uploads in the order of the host's memory: the kernels read any strides."""
        if not on_host(x):
            return x
        if not along_rows(x):
            return self._place(x.swapaxes(1, 2)).mT
        if len(x) == 1:
            return transfer.upload(x[0], self._card.device)[None]
        return transfer.upload(x, self._card.device)

    def _poisoned(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.full(shape, torch.nan, dtype=dtype, device=self._card.device)

    def _plain(self, a: torch.Tensor, b: torch.Tensor, precision: str) -> torch.Tensor:
        count, rows, inner, columns = _sides(a, b)
        if a.dtype == torch.float64:  # which no setting of torch narrows
            return torch.bmm(
                *(x.expand(count, -1, -1) for x in (a, b)),
                out=self._poisoned(count, rows, columns, dtype=a.dtype),
            )
        if rows <= tuning.FEW_COLUMNS < columns:
            return self._plain(b.mT, a.mT, precision).mT
        on_matrix_units = precision != "ieee" or b.dtype == torch.float16
        large = min(rows, columns) >= tuning.TRANSPOSE_FROM_SIDE
        if large and not on_matrix_units and not along_rows(b):
            b = b.contiguous()
        block = tuning.plain_block(rows, columns, on_matrix_units)
        tiles = count * -(-rows // block.rows) * -(-columns // block.columns)
        piece = tuning.piece_length(inner, tiles, self._card.processors)
        pieces = -(-inner // piece)
        c = self._poisoned(count, pieces, rows, columns)
        self._launch(
            kernels.plain_product,
            (tiles, pieces),
            *(a, b, c, rows, columns, inner, piece, *strides_of(a), *strides_of(b)),
            PRECISION=precision,
            **block.options(),
        )
        return c[:, 0] if pieces == 1 else c.sum(1)

    def _split_product(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor | None:
        """None if the split would be slower, or less accurate, than float32 itself."""
        count, rows, inner, columns = _sides(a, b)
        if inner < tuning.SPLIT_FROM_INNER or min(rows, columns) < tuning.SPLIT_FROM_SIDE:
            return None
        if count * rows * inner * columns < tuning.SPLIT_FROM_WORK * self._card.processors:
            return None
        x, y = self._split(a), self._split(b.mT)
        # Nearly all data suits the split, so the product starts before that is checked.
        summary = torch.cat([x.peaks, y.peaks, x.size_counts, y.size_counts]).to(
            "cpu", non_blocking=True
        )
        downloaded = None if a.device.type == "cpu" else transfer.event(a.device)
        c = self._poisoned(count, rows, columns)
        block = tuning.split_block(self._card.hopper)
        parts = zip((*x[:2], *y[:2]), 2 * [block.rows] + 2 * [block.columns], strict=True)
        tiles = count * -(-rows // block.rows) * -(-columns // block.columns)
        self._launch(
            kernels.split_product,
            (tiles,),
            *(TensorDescriptor.from_tensor(part, [lines, block.step]) for part, lines in parts),
            *(x.peaks, y.peaks, c, rows, columns, x.high.shape[1]),
            *(rows * (len(a) > 1), columns * (len(b) > 1)),
            BAND=tuning.SPLIT_BAND,
            **block.options(),
        )
        if downloaded is not None:
            downloaded.synchronize()
        return (
            c if _split_is_accurate(summary.numpy().reshape(2, -1), len(x.peaks), inner) else None
        )

    def _split(self, x: torch.Tensor) -> _Split:
        count, rows, inner = x.shape
        padded = -(-inner // tuning.SPLIT_PADDING) * tuning.SPLIT_PADDING
        high, low = self._card.empty(2, count * rows, padded, dtype=torch.float16)
        peaks, size_counts = torch.zeros((2, count * rows), dtype=torch.int32, device=x.device)
        height, width = tuning.split_pass(along_rows(x))
        options = {"ROWS": height, "STEP": width, "num_warps": 4, **tuning.FUSED}
        bands = count * -(-rows // height)
        grid, strides = (bands * -(-inner // width),), strides_of(x)
        self._launch(kernels.find_peaks, grid, x, peaks, rows, inner, *strides, **options)
        self._launch(
            kernels.split_rows,
            (bands * -(-padded // width),),
            *(x, peaks, high, low, size_counts, rows, inner, padded, *strides),
            **options,
        )
        return _Split(high, low, peaks, size_counts)


def _split_is_accurate(summary: HostArray, lines_of_a: int, inner: int) -> bool:
    """Whether every entry's error stays within float32's own bound, inner * u * sum |a b|.

    `summary` has a row of peaks and a row of size counts, with a's lines before b's.

    With u = 2^-24, two parts hold a value to 2u of itself and the product of the low parts, which
    is left out, is at most 4u of a term. Truncation in a step of 64 terms costs at most 130u, and
    adding up the steps inner / 64 u. From 512 terms on, all that is under 0.3 of the bound.

    A *small* value is held only to 2^-25, in units where no value exceeds 2^15, so each adds up to
    2^-10. If every row and column are both *large* at `shared` places, then sum |a b| is at least
    shared * 2^12. Small values may cost sqrt(inner) u times that, which is what a float32 sum
    loses in practice.
    """
    peaks, size_counts = (np.split(each, [lines_of_a]) for each in summary)
    small, shared = 0, -inner
    for bits, counts in zip(peaks, size_counts, strict=True):
        used = bits > 0
        if (bits >= _INFINITY_BITS).any() or (bits[used] < _LEAST_PEAK_BITS).any():
            return False
        small += int((counts >> 16).max())
        shared += int((counts[used] & 0xFFFF).min(initial=inner))
    return bool(4 * small <= inner**0.5 * max(shared, 0))


def _sides(a: torch.Tensor, b: torch.Tensor) -> tuple[int, int, int, int]:
    (a_count, rows, inner), (b_count, _, columns) = a.shape, b.shape
    return max(a_count, b_count), rows, inner, columns
