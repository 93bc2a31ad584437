"""Block shapes for matrix products.

Measured with `surefoot bench matmul` on an H100. Other cards get a split kernel that needs only
64 KiB of shared memory; none of them has been timed.
"""

from typing import NamedTuple

SPLIT_FROM_INNER = 512
"""With fewer terms, the split's error bound is not safely under float32's own."""
SPLIT_FROM_SIDE = 128
"""With fewer rows or columns, splitting the operands takes longer than multiplying them."""
SPLIT_FROM_WORK = 1 << 25
"""Multiply-adds for each processor. With fewer, the split's launches take longer than float32."""
SPLIT_PADDING = 64
SPLIT_BAND = 8
FEW_COLUMNS = 32
TRANSPOSE_FROM_SIDE = 256
"""A float32 product takes twice as long unless b's rows are contiguous, so b is copied first."""

FUSED = {"enable_fp_fusion": True}
"""The bounds on products hold either way. It is stated because Triton's default changes in 3.10."""

CHECK_ROWS, CHECK_PADDING = 64, 128
"""The second is a multiple of every side of a `CheckBlock`."""
CHECK_PROGRAMS = 2
"""For each processor."""
REPAIR_COLUMNS = 32

_MOST_CHECK_PIECES = 32
_SHORTEST_PIECE = 256
_PROGRAMS_PER_PROCESSOR = 8


class Block(NamedTuple):
    rows: int
    columns: int
    step: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        sides = {"ROWS": self.rows, "COLUMNS": self.columns, "STEP": self.step}
        return {**sides, "num_warps": self.warps, "num_stages": self.stages, **FUSED}


def split_block(hopper: bool) -> Block:
    return Block(128, 128, 64, warps=8, stages=3) if hopper else Block(128, 128, 32, 8, 2)


def split_pass(along_rows: bool) -> tuple[int, int]:
    """The rows and columns that one program scales and splits."""
    return (8, 512) if along_rows else (64, 64)


def plain_block(rows: int, columns: int, on_matrix_units: bool) -> Block:
    if columns <= FEW_COLUMNS:
        return Block(16 if rows <= 16 else 64, 16 if columns <= 16 else 32, 64, warps=4, stages=3)
    if min(rows, columns) < 128:
        return Block(64, 64, 32, warps=4, stages=2)
    return Block(128, 128, 64, 8, 3) if on_matrix_units else Block(128, 128, 16, 8, 3)


def piece_length(inner: int, tiles: int, processors: int) -> int:
    """Cuts the inner dimension up when the result alone has too few tiles to fill the card."""
    pieces = max(1, _PROGRAMS_PER_PROCESSOR * processors // tiles)
    return -(-inner // (pieces * _SHORTEST_PIECE)) * _SHORTEST_PIECE


class CheckBlock(NamedTuple):
    rows: int
    step: int
    warps: int
    stages: int

    def options(self, **more: object) -> dict[str, object]:
        sides = {"ROWS": self.rows, "STEP": self.step}
        return {**sides, "num_warps": self.warps, "num_stages": self.stages, **FUSED, **more}


def norm_block(hopper: bool) -> CheckBlock:
    """This and the next are by `benchmarks/checked_products.py --profile`, on an H200."""
    return CheckBlock(32, 128, warps=4, stages=4 if hopper else 2)


def projection_block(wide: bool, along_rows: bool, hopper: bool) -> CheckBlock:
    """wide: whether it multiplies float32 values."""
    if not hopper:
        return CheckBlock(CHECK_ROWS, 32 if wide else 64, warps=4, stages=2)
    if wide and not along_rows:  # four warps would use an instruction that cannot transpose TF32
        return CheckBlock(CHECK_ROWS, 32, warps=2, stages=4)
    return CheckBlock(CHECK_ROWS, 64 if wide else 128, warps=4, stages=3)


def check_piece(length: int, blocks: int, processors: int) -> int:
    """Cuts rows up when there are too few blocks of them to fill the card."""
    pieces = min(max(1, CHECK_PROGRAMS * processors // blocks), _MOST_CHECK_PIECES)
    return -(-length // (pieces * CHECK_PADDING)) * CHECK_PADDING
