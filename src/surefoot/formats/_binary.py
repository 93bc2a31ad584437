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
    # Some ground truth of big-ann-benchmarks is named .fbin.
    if options.role == "answers" and is_ground_truth(source):
        return read_ground_truth(source, options)
    rows = source.map(8, BIN[source.suffix], source.unpack("<II", 0))
    extra = source.size - 8 - rows.nbytes
    if extra and not (source.suffix == ".ibin" and extra == rows.nbytes):
        raise source.error(
            f"the header promises {rows.shape[0]:,} x {rows.shape[1]:,} {rows.dtype.name} values, "
            f"but {extra:,} more bytes follow them. Is the file really {source.suffix}?"
        )
    return Vectors(rows)


def _header(source: Source) -> tuple[int, ...]:
    return source.unpack("<II", 0) if source.size > 8 else (0, 0)


def is_ground_truth(source: Source) -> bool:
    """big-ann-benchmarks' files have any name: the header, int32 ids, then float32 distances."""
    count, k = _header(source)
    if not count * k or source.size != 8 + 8 * count * k:
        return False
    # A matrix of float64 has the same size.
    ids, distances = (
        source.map(8 + 4 * count * k * at, dtype, (count, k))[: block_rows(k)]
        for at, dtype in enumerate(("<i4", "<f4"))
    )
    before, after = distances[:, :-1], distances[:, 1:]
    # Tools that work in float32 leave near ties out of order.
    in_order = max(np.sum(before <= after), np.sum(before >= after)) >= 0.9 * before.size
    return bool(in_order and ids.min() >= -1)


def read_ground_truth(source: Source, options: Options) -> Vectors:
    ids = source.map(8, "<i4", _header(source))
    return Vectors(ids, notes=("this is ground truth; using its ids and not its distances",))


def read_untyped_bin(source: Source, options: Options) -> Vectors:
    """A .bin file does not say what its values are, but answers can only be ids."""
    count, width = _header(source)
    if options.role == "answers" and source.size == 8 + 4 * count * width:
        return Vectors(source.map(8, "<i4", (count, width)))
    raise source.error(
        "a .bin file is taken to be word2vec's or ground truth, but this one is cut short or has "
        "no such header. Matrices for DiskANN need their suffix: .fbin, .u8bin, .i8bin or .ibin"
    )


def is_range_truth(source: Source) -> bool:
    """The header, each query's number of neighbours, and then all ids and all distances."""
    queries, total = _header(source)
    if not queries or source.size != 8 + 4 * queries + 8 * total:
        return False
    return bool(source.map(8, "<i4", (queries,)).sum(dtype=np.int64) == total)
