"""The headers-and-numbers formats of the TEXMEX corpus and of big-ann-benchmarks."""

import numpy as np

from surefoot.formats._options import Options
from surefoot.formats._source import Source
from surefoot.formats._spool import block_rows
from surefoot.formats._vectors import Vectors

VECS = {".fvecs": "<f4", ".bvecs": "u1", ".ivecs": "<i4"}
BIN = {".fbin": "<f4", ".f16bin": "<f2", ".u8bin": "u1", ".i8bin": "i1", ".ibin": "<i4"}


def read_vecs(source: Source, options: Options) -> Vectors:
    """Each row is its own length as an int32, then its values."""
    dtype = np.dtype(VECS[source.suffix])
    (width,) = source.unpack("<i", 0)
    stride = 4 + width * dtype.itemsize
    if width < 1 or stride > source.size:
        raise source.error(
            f"the file is cut short, or is not {source.suffix}: its first row promises "
            f"{width:,} values, but the file holds {source.size:,} bytes"
        )
    count, left_over = divmod(source.size, stride)
    lead = 4 // dtype.itemsize
    table = source.map(0, dtype, (count, lead + width))
    step = block_rows(width)
    for start in range(0, count, step):
        lengths = np.array(table[start : start + step, :lead]).view("<i4").ravel()
        if len(wrong := np.flatnonzero(lengths != width)):
            raise _unequal(source, start + wrong[0], lengths[wrong[0]], width)
    if left_over:
        length = source.unpack("<i", count * stride)[0] if left_over >= 4 else width
        if length != width:
            raise _unequal(source, count, length, width)
        raise source.error(
            f"the file is cut short: row {count:,} has {left_over:,} of its {stride:,} bytes"
        )
    return Vectors(table[:, lead:])


def _unequal(source: Source, row: int, length: int, width: int) -> Exception:
    return source.error(
        f"rows of unequal length: row {row:,} promises {length:,} values, but row 0 has "
        f"{width:,}. Is the file really {source.suffix}?"
    )


def read_bin(source: Source, options: Options) -> Vectors:
    """The numbers of rows and of columns as uint32, then the values."""
    rows = source.map(8, BIN[source.suffix], source.unpack("<II", 0))
    extra = source.size - 8 - rows.nbytes
    # big-ann-benchmarks' ground truth has a float32 distance for each id, after all the ids.
    if extra and not (source.suffix == ".ibin" and extra == rows.nbytes):
        raise source.error(
            f"the header promises {rows.shape[0]:,} x {rows.shape[1]:,} {rows.dtype.name} values, "
            f"but {extra:,} more bytes follow them. Is the file really {source.suffix}?"
        )
    return Vectors(rows)
