"""The index file, as docs/index-file.md lays it out."""

import os
import stat
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from surefoot._errors import BadValueError
from surefoot._index.bits import BitWidth
from surefoot._index.packed_labels import Labels
from surefoot._protocols.metrics import METRICS
from surefoot._util.arrays import HostArray
from surefoot._util.files import Path, path_name

# As in PNG, a transfer that strips the high bit or changes line ends spoils the first bytes.
MAGIC = b"\x89SFI\r\n\x1a\n"
VERSION = 2

# The magic, the version and the place of the header's checksum are the same in every version.
_HEADER = struct.Struct("<8sII16s8sQQQQ52x")
_CHECKSUM = struct.Struct("<I")
_HEADER_BYTES = _HEADER.size + _CHECKSUM.size
_ALIGNMENT = 64
_HAS_LABELS, _HAS_GROUPS = 1, 2
_FLAGS_OF_VERSION = {1: _HAS_LABELS, 2: _HAS_LABELS | _HAS_GROUPS}
_DTYPES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
# Booleans under a binary metric are stored packed, and the dimensions count their bits.
_BIT = "bit"
_BYTES_PER_CHECK = 1 << 26  # so that Ctrl-C is heard


class _Header(NamedTuple):
    magic: bytes
    version: int
    flags: int
    metric: bytes
    dtype: bytes
    rows: int
    dims: int
    next_id: int
    text_bytes: int


@dataclass(frozen=True)
class SavedIndex:
    """What a file holds. The arrays are read-only views of its bytes."""

    rows: HostArray
    ids: HostArray
    metric: str
    next_id: int
    packed_labels: Labels | None
    groups: HostArray | None = None
    width: BitWidth | None = None
    """Of binary rows, which `rows` holds packed."""

    @property
    def labels(self) -> tuple[str, ...] | None:
        return None if self.packed_labels is None else self.packed_labels.decode()


def write_index(
    file: IO[bytes],
    blocks: Iterable[HostArray],
    *,
    dtype: np.dtype[Any],
    dims: int,
    ids: HostArray,
    metric: str,
    next_id: int,
    labels: Labels | None,
    groups: HostArray | None = None,
    width: BitWidth | None = None,
) -> None:
    """Write rows that arrive in blocks, one row for each id, without holding them all.

    The version is the lowest that can hold them, so that older releases read what they can.
    """
    flags, text_bytes = (0, 0) if labels is None else (_HAS_LABELS, len(labels.text))
    flags |= 0 if groups is None else _HAS_GROUPS
    version = min(number for number, known in _FLAGS_OF_VERSION.items() if not flags & ~known)
    code, dims = (_BIT, width.bits) if width and width.boolean else (dtype.str[1:], dims)
    names = metric.encode(), code.encode()
    header = _HEADER.pack(MAGIC, version, flags, *names, len(ids), dims, next_id, text_bytes)
    file.write(header + _CHECKSUM.pack(zlib.crc32(header)))
    sections = [(blocks, dtype.newbyteorder("<")), ([ids], np.dtype("<i8"))]
    if labels is not None:
        sections += [([labels.ends], np.dtype("<i8")), ([labels.text], np.dtype("u1"))]
    if groups is not None:
        sections.append(([groups], np.dtype("<i8")))
    checksum = size = 0
    for arrays, stored_as in sections:
        for array in arrays:
            data = np.ascontiguousarray(array, stored_as).reshape(-1).view(np.uint8).data
            file.write(data)
            checksum, size = zlib.crc32(data, checksum), size + len(data)
        padding = bytes(-size % _ALIGNMENT)
        file.write(padding)
        checksum, size = zlib.crc32(padding, checksum), 0
    file.write(_CHECKSUM.pack(checksum))


def read_index(path: Path, file: IO[bytes] | None = None) -> SavedIndex:
    """Map and verify the file at `path`, or else `file`, which `path` then only names."""
    name = path_name(path)
    if file is None:
        with open(name, "rb") as opened:
            return read_index(name, opened)
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode) or not status.st_size:
        return parse_index(file.read(), name)
    return parse_index(np.memmap(file, mode="r"), name)


def parse_index(buffer: bytes | HostArray, name: str) -> SavedIndex:
    try:
        return _parse(
            np.frombuffer(buffer, np.uint8) if isinstance(buffer, bytes) else np.asarray(buffer)
        )
    except BadValueError as error:
        raise BadValueError(f"{name}: {error}") from None


def _parse(data: HostArray) -> SavedIndex:
    header = _header(data)
    metric = header.metric.rstrip(b"\0").decode("latin-1")
    code = header.dtype.rstrip(b"\0").decode("latin-1")
    unknown_flags = header.flags & ~_FLAGS_OF_VERSION[header.version]
    on_bits = metric in METRICS and METRICS[metric].measure.on_bits
    codes = (_BIT, "u1") if on_bits else _DTYPES
    if metric not in METRICS or code not in codes or unknown_flags:
        raise BadValueError(
            f"this surefoot does not know the file's metric {metric!r}, its element type {code!r} "
            f"or its flags {header.flags:#x}; upgrade surefoot"
        )
    if not 0 < header.dims < 2**56 or header.next_id > 2**63:
        raise _damaged(f"it claims {header.dims} dimensions and the next id {header.next_id}")
    width, dims = None, header.dims
    if on_bits:
        width = BitWidth(dims, True) if code == _BIT else BitWidth(8 * dims, False)
        code, dims = "u1", -(-width.bits // 8)
    layout = [(f"<{code}", header.rows * dims), ("<i8", header.rows)]
    if header.flags & _HAS_LABELS:
        layout += [("<i8", header.rows), ("u1", header.text_bytes)]
    if header.flags & _HAS_GROUPS:
        layout.append(("<i8", header.rows))
    rows, ids, *label_arrays = _sections(data, layout)
    groups = label_arrays.pop() if header.flags & _HAS_GROUPS else None
    _check_ids(ids, header.next_id)
    labels = Labels(*label_arrays) if label_arrays else None
    if labels and (np.diff(labels.ends, prepend=0, append=len(labels.text)) < 0).any():
        raise _damaged("its labels overlap")
    rows = rows.reshape(header.rows, dims)
    return SavedIndex(rows, ids, metric, header.next_id, labels, groups, width)


def _header(data: HostArray) -> _Header:
    head = data[:_HEADER_BYTES].tobytes()
    if not head:
        raise BadValueError("the file is empty")
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise BadValueError(
            "this is not a saved surefoot index; surefoot.formats.read reads other vector files"
        )
    if len(head) < _HEADER_BYTES:
        raise BadValueError(f"the file is cut short: it ends in its header, at {len(head)} bytes")
    if _CHECKSUM.unpack_from(head, _HEADER.size) != (zlib.crc32(head[: _HEADER.size]),):
        raise _damaged("its header does not match its checksum")
    header = _Header(*_HEADER.unpack_from(head))
    if header.version not in _FLAGS_OF_VERSION:
        raise BadValueError(
            f"the file has format version {header.version}, and this surefoot reads versions 1 "
            f"to {VERSION}; upgrade surefoot"
        )
    return header


def _sections(data: HostArray, layout: list[tuple[str, int]]) -> list[HostArray]:
    """The arrays of these dtypes and lengths, once the file's size and checksum are right."""
    spans, end = [], _HEADER_BYTES
    for dtype, count in layout:
        size = np.dtype(dtype).itemsize * count
        spans.append((end, end + size, dtype))
        end += size + -size % _ALIGNMENT
    expected = end + _CHECKSUM.size
    if len(data) < expected:
        raise BadValueError(f"the file is cut short: it has {len(data):,} of {expected:,} bytes")
    if len(data) > expected:
        raise _damaged(f"{len(data) - expected:,} bytes follow the end of the index")
    checksum = 0
    for start in range(_HEADER_BYTES, end, _BYTES_PER_CHECK):
        checksum = zlib.crc32(data[start : min(start + _BYTES_PER_CHECK, end)].data, checksum)
    if _CHECKSUM.unpack(data[end:].tobytes()) != (checksum,):
        raise _damaged("its contents do not match their checksum")
    return [data[start:stop].view(dtype) for start, stop, dtype in spans]


def _check_ids(ids: HostArray, next_id: int) -> None:
    ordered = ids if (ids[1:] > ids[:-1]).all() else np.sort(ids)
    if len(ids) and not 0 <= int(ordered[0]) <= int(ordered[-1]) < next_id:
        raise _damaged(f"it holds ids outside 0 to {next_id - 1}")
    if (ordered[1:] == ordered[:-1]).any():
        raise _damaged("it holds an id twice")


def _damaged(problem: str) -> BadValueError:
    return BadValueError(f"the file is damaged: {problem}")
