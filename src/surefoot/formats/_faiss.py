"""FAISS's flat index files, with or without an id map around them. FAISS itself is not needed.

A file is a four-letter kind, a common header, and then the rows. An id map has the same header,
then a whole inner index, then the ids.
"""

import struct
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.formats._options import Options
from surefoot.formats._source import Source
from surefoot.formats._vectors import Vectors

Wrapper = Literal["IndexIDMap", "IndexIDMap2"]

_FLAT = (b"IxF2", b"IxFI", b"IxFl", b"IBxF")
_WRAPPERS: dict[bytes, Wrapper] = {
    **dict.fromkeys((b"IxMp", b"IBMp"), "IndexIDMap"),
    **dict.fromkeys((b"IxM2", b"IBM2"), "IndexIDMap2"),
}
KINDS = (*_FLAT, *_WRAPPERS)

# Kind, dimensions, rows, two unused numbers, whether it is trained, metric.
_HEADER = "<4siq16x?i"
# Kind, bits, bytes, rows, whether it is trained, and a metric that means nothing.
BINARY_HEADER = "<4siiq?i"
METRIC_NAMES = {0: "inner_product", 1: "sqeuclidean", 2: "manhattan", 3: "chebyshev"}


class FlatIndex(NamedTuple):
    rows: NDArray[Any]  # float32 or packed bits. Memory-mapped, read-only, and not aligned.
    metric: str  # surefoot's name for it. FAISS's L2 is "sqeuclidean".
    ids: NDArray[np.int64] | None  # As stored: FAISS allows repeated and negative ids.
    wrapper: Wrapper | None


def read_faiss(source: Source, options: Options) -> Vectors:
    index = parse_flat_index(source)
    return Vectors(index.rows, index.ids, metric=index.metric)


def parse_flat_index(source: Source) -> FlatIndex:
    """Any other kind of FAISS index is a `BadValueError`."""
    wrapper = _WRAPPERS.get(source.bytes_at(0, 4))
    offset = _header(source, 0)[3] if wrapper else 0
    kind = source.bytes_at(offset, 4)
    if len(kind) == 4 and kind not in _FLAT:
        raise source.error(
            f"this is not a flat FAISS index: its kind is {kind.decode('latin-1')!r}. Only "
            "IndexFlat and IndexBinaryFlat, alone or in an id map, are read; save the vectors "
            "themselves instead"
        )
    dimensions, count, metric, offset = _header(source, offset)
    dtype = "u1" if metric == "hamming" else "<f4"
    rows, offset = _vector(source, offset, dtype, (count, dimensions))
    ids = None
    if wrapper:
        mapped_ids, offset = _vector(source, offset, "<i8", (count,))
        ids = np.array(mapped_ids, np.int64)
    if offset != source.size:
        raise source.error(f"{source.size - offset:,} bytes follow the end of the FAISS index")
    return FlatIndex(rows, metric, ids, wrapper)


def _header(source: Source, offset: int) -> tuple[int, int, str, int]:
    """Dimensions, rows, metric, and the offset of what follows. Bits count as bytes."""
    if source.bytes_at(offset, 2) == b"IB":
        _, bits, size, count, *_ = source.unpack(BINARY_HEADER, offset)
        if bits != 8 * size:
            raise source.error(f"the FAISS index is damaged: its {bits} bits take {size} bytes")
        return size, count, "hamming", offset + struct.calcsize(BINARY_HEADER)
    _, dimensions, count, _, code = source.unpack(_HEADER, offset)
    if code not in METRIC_NAMES:
        raise source.error(
            f"the index uses FAISS's metric number {code}; only inner product, L2, L1 and Linf "
            "are supported"
        )
    # Metrics after the first two are followed by a float32 argument.
    end = offset + struct.calcsize(_HEADER) + (4 if code > 1 else 0)
    return dimensions, count, METRIC_NAMES[code], end


def _vector(
    source: Source, offset: int, dtype: str, shape: tuple[int, ...]
) -> tuple[NDArray[Any], int]:
    """An array that is stored after its own length, and the offset of what follows."""
    (length,) = source.unpack("<Q", offset)
    values = source.map(offset + 8, dtype, shape)
    if length != values.size:
        raise source.error(
            f"the FAISS index is damaged: its header promises {values.size:,} values, but "
            f"{length:,} are stored"
        )
    return values, offset + 8 + values.nbytes
