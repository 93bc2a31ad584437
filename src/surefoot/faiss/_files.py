"""FAISS's own index files. `surefoot.formats` has the parser."""

import io
import struct
from collections.abc import Iterator
from os import PathLike
from typing import Any, cast

import numpy as np

from surefoot._util.arrays import HostArray
from surefoot._util.files import Path, path_name, replacing
from surefoot.faiss._base import AnyIndex, Flat, IdMap, IdMap2
from surefoot.faiss._binary import IndexBinary, IndexBinaryFlat, IndexBinaryIDMap, IndexBinaryIDMap2
from surefoot.faiss._conventions import METRIC_CODES, METRIC_INNER_PRODUCT, METRIC_L2, FaissError
from surefoot.faiss._indexes import (
    Index,
    IndexFlat,
    IndexIDMap,
    IndexIDMap2,
    flat_index,
)
from surefoot.faiss._missing import full_name, not_supported
from surefoot.faiss._streams import (
    BLOCK_BYTES,
    IOReader,
    IOWriter,
    as_faiss_errors,
    parsed_bytes,
    parsed_stream,
)
from surefoot.formats._faiss import BINARY_HEADER, FlatIndex, parse_flat_index
from surefoot.formats._source import Source

IO_FLAG_READ_ONLY = 2
IO_FLAG_MMAP = 0x646F0008
IO_FLAG_MMAP_IFC = 1 << 9

_FLAT_KINDS = {METRIC_L2: b"IxF2", METRIC_INNER_PRODUCT: b"IxFI"}
# What FAISS writes in two fields of the header that it never reads.
_UNUSED = 1 << 20


def read_index(fname: Path | IOReader, io_flags: int = 0, *, device: str = "auto") -> Index:
    """Read a flat index from a file or a reader. It is read whole, whatever the flags."""
    return cast(Index, _read(fname, device, binary=False))


def read_index_binary(
    fname: Path | IOReader, io_flags: int = 0, *, device: str = "auto"
) -> IndexBinary:
    """As `read_index`, for an index of bits."""
    return cast(IndexBinary, _read(fname, device, binary=True))


def _read(fname: Path | IOReader, device: str, binary: bool) -> AnyIndex:
    # FAISS's own readers have this method too, and so has a pathlib.Path.
    if not isinstance(fname, str | PathLike) and hasattr(fname, "read_bytes"):
        with parsed_stream(fname) as saved:
            return _built(saved, device, binary)
    name = path_name(cast(Path, fname))
    with as_faiss_errors(), open(name, "rb") as file:
        return _built(parse_flat_index(Source(name, "", file)), device, binary)


def write_index(index: AnyIndex, fname: Path | IOWriter, io_flags: int = 0) -> None:
    """Write what FAISS would, to a writer or to a file. A file appears whole or not at all."""
    if not isinstance(fname, str | PathLike) and hasattr(fname, "write_bytes"):
        with as_faiss_errors():
            for piece in _pieces(index):
                for start in range(0, len(piece), BLOCK_BYTES):
                    block = bytes(piece[start : start + BLOCK_BYTES])
                    if fname.write_bytes(block) != len(block):
                        raise OSError("the writer took only a part of the index")
        return
    with as_faiss_errors(), replacing(cast(Path, fname)) as file:
        file.writelines(_pieces(index))


def serialize_index(index: AnyIndex, io_flags: int = 0) -> HostArray:
    """The bytes of `write_index`, as uint8."""
    file = io.BytesIO()
    file.writelines(_pieces(index))
    return np.frombuffer(file.getbuffer(), np.uint8)


def deserialize_index(data: Any, io_flags: int = 0, *, device: str = "auto") -> Index:
    """The reverse of `serialize_index`."""
    with parsed_bytes(data) as saved:
        return cast(Index, _built(saved, device, binary=False))


def deserialize_index_binary(data: Any, *, device: str = "auto") -> IndexBinary:
    """The same, for an index of bits."""
    with parsed_bytes(data) as saved:
        return cast(IndexBinary, _built(saved, device, binary=True))


def _built(saved: FlatIndex, device: str, binary: bool) -> AnyIndex:
    if binary != (saved.metric == "hamming"):
        held, reader = ("floats", "read_index") if binary else ("bits", "read_index_binary")
        raise FaissError(f"this index holds {held}, so it is read with {reader}")
    flat: Flat
    maps: tuple[type[IdMap], type[IdMap]]
    if binary:
        flat = IndexBinaryFlat(8 * saved.rows.shape[1], device=device)
        maps = IndexBinaryIDMap, IndexBinaryIDMap2
    else:
        flat = flat_index(saved.rows.shape[1], METRIC_CODES[saved.metric], device)
        maps = IndexIDMap, IndexIDMap2
    if saved.wrapper is None:
        flat.add(saved.rows)
        return flat
    mapped = maps[saved.wrapper == "IndexIDMap2"](flat)
    mapped.add_with_ids(saved.rows, saved.ids)
    return mapped


def _pieces(index: AnyIndex) -> Iterator[bytes | memoryview]:
    """An index that cannot be written raises before the first piece."""
    if isinstance(index, IdMap):
        ids, family = index._ids(), b"IB" if isinstance(index, IndexBinary) else b"Ix"
        yield _header(family + (b"M2" if isinstance(index, IdMap2) else b"Mp"), index)
        yield from _pieces(index.index)
        yield struct.pack("<Q", index.ntotal)
        yield _bytes_of(ids, "<i8")
    elif isinstance(index, IndexFlat):
        yield _header(_FLAT_KINDS.get(index.metric_type, b"IxFl"), index)
        yield struct.pack("<Q", index.ntotal * index.d)
        yield from (_bytes_of(block, "<f4") for block in index._rows.blocks())
    elif isinstance(index, IndexBinaryFlat):
        yield _header(b"IBxF", index)
        yield struct.pack("<Q", index.ntotal * index.code_size)
        yield from (_bytes_of(block, "u1") for block in index._rows.blocks())
    else:
        raise not_supported(full_name(index))


def _bytes_of(values: HostArray, dtype: str) -> memoryview:
    return np.ascontiguousarray(values, dtype).ravel().view(np.uint8).data


def _header(kind: bytes, index: Any) -> bytes:
    metric = index.metric_type
    if isinstance(index, IndexBinary):
        return struct.pack(
            BINARY_HEADER, kind, index.d, index.code_size, index.ntotal, True, metric
        )
    header = struct.pack("<4siqqq?i", kind, index.d, index.ntotal, _UNUSED, _UNUSED, True, metric)
    return header if metric in _FLAT_KINDS else header + struct.pack("<f", index.metric_arg)
