"""What matrix products need from a backend. Tiling, checks and repairs live above it.

Every array is a stack of matrices, (count, rows, columns), with any strides and no empty axis. An
operand whose count is 1 is shared by the whole stack. A backend never writes to an argument, and
may be called from several threads at once.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from surefoot._util.arrays import Array

LONGEST_SIDE = 32_640
"""Apple's libraries read past their operands from 32,767 on. A multiple of 128."""
MOST_VALUES = 1 << 30
"""In one array, so that 32-bit offsets are safe even after padding."""

VECTORS = 16
"""The random vectors of Freivalds' check."""
MOST_LANES = 64
"""Vector units keep up to so many interleaved sums."""
REPORT_FIELDS = 4

ProductPrecision = Literal["auto", "ieee"]


@dataclass(frozen=True)
class ProductLimits:
    float64: bool
    tile_bytes: int
    """The most that each operand, and the result, may take."""
    tensors: str | None = None
    """The torch device whose tensors it takes. Otherwise it is given NumPy arrays only."""
    concurrent: bool = False
    """Whether the host's cores are free while it multiplies."""


class Product(NamedTuple):
    values: Array
    """New, and a NumPy array if the operands were. float64 if they were, and otherwise float32."""
    method: str
    """"float32" or "float64" for that type's own arithmetic; or "float16x3" for the split."""


class EntryBound(NamedTuple):
    """The error that rounding can give an entry whose terms' magnitudes add up to S.

    It is min(of_sizes S + of_partial_sums P, most_of_sizes S) + of_value |entry| + constant, where
    P is the total magnitude of the partial sums.
    """

    of_sizes: float
    of_value: float
    of_partial_sums: float
    most_of_sizes: float
    constant: float
    least_factor: float
    """Added to the magnitude of each factor in S, as a subnormal one may count as zero."""
    overflow: float
    """Where S and the error reach this, the entry may be NaN or infinite."""


class CheckBounds(NamedTuple):
    tolerance: float
    """The error of a row, as a share of its size, above which it is flagged."""
    least: float
    """The size that each entry has at least, as a subnormal one has few digits."""
    coarse: bool
    """Whether TF32 is precise enough to project the product, and float32 to recompute it."""
    entries: EntryBound | None
    """Only `FusedCheck.repair` needs it. A product that is not coarse must then be of float32."""


class FusedCheck(Protocol):
    """Freivalds' check of `c = a @ b + bias` in a few kernels, on the current stream.

    Only the tensors' addresses are read. A seed is in [0, 2^31).
    """

    def passes(self, a: Array, b: Array, c: Array, bias: Array | None, seed: int) -> bool:
        """Whether no row is flagged. It waits for the device."""

    def repair(
        self, a: Array, b: Array, c: Array, bias: Array | None, seed: int, reports: Array, slot: int
    ) -> None:
        """Queues the check, the recomputation of flagged rows, and the repair of c.

        reports: int64 (slots, REPORT_FIELDS), in pinned memory. Only if there is something to
            tell, it sets `reports[0, 0]`, and in `reports[slot]`: 1 plus the position in C order
            of the corner of a block that was wrong; whether an operand was not finite; whether
            the repaired rows failed the check too; and, unless it is coarse, whether any row was
            flagged.
        """


class Multiplier(Protocol):
    """A backend's `multiplier()` returns one."""

    def limits(self, wanted_bytes: int) -> ProductLimits:
        """Its current limits, for tiles of up to `wanted_bytes`."""

    def multiply(self, a: Array, b: Array, precision: ProductPrecision) -> Product:
        """`a @ b`, for operands that are both float16, both float32 or both float64.

        An entry is within the error bound of a plain sum in the result's type. Under "ieee" it is
        such a sum, in some order. The result starts as NaN, so that work left undone shows.
        """


class TensorMultiplier(Multiplier, Protocol):
    """One whose limits name a torch device."""

    def project(self, x: Array, vectors: Array) -> Array:
        """`x @ vectors` for tensors, with few columns and about the accuracy of their type.

        The check reads tensors through this. It shares no intermediate value with `multiply`.
        """

    def check_for(
        self, a: Array, b: Array, c: Array, bias: Array | None, bounds: CheckBounds
    ) -> FusedCheck | None:
        """For all tensors that differ from these only in address, by multiples of 16 bytes.

        No tensor is float64. The result is None if the check would take too much memory.
        """


def along_rows(x: Array) -> bool:
    """Whether the values of a row are nearer to each other in memory than those of a column."""
    down, across = (x.strides if hasattr(x, "strides") else x.stride())[-2:]
    return bool(x.shape[-2] == 1 or (x.shape[-1] > 1 and abs(across) <= abs(down)))
