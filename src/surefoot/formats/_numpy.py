"""NumPy's .npy and .npz. Nothing is ever unpickled."""

import io
import struct
import tokenize
import zipfile
import zlib
from math import prod
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from surefoot.formats._options import Options
from surefoot.formats._source import Source
from surefoot.formats._spool import BLOCK_VALUES, Spool
from surefoot.formats._vectors import Vectors

# NumPy refuses headers over 10,000 bytes, but only after it has read as many as they promise.
_HEADER_BYTES = 1 << 14


class _Header(NamedTuple):
    shape: tuple[int, ...]
    order: Literal["C", "F"]
    dtype: np.dtype[Any]
    size: int


def map_npy(source: Source) -> tuple[NDArray[Any], int]:
    """The array, and how many bytes follow it."""
    source.file.seek(0)
    header = _header(source, source.file)
    _require_numbers(source, header)
    array = source.map(header.size, header.dtype, header.shape, header.order)
    return array, source.size - header.size - array.nbytes


def read_npy(source: Source, options: Options) -> Vectors:
    rows, extra = map_npy(source)
    if extra:
        raise source.error(
            f"{extra:,} bytes follow the array of shape {rows.shape}. If several arrays were "
            "saved one after another, join them into one"
        )
    return Vectors(rows)


def read_npz(source: Source, options: Options) -> Vectors:
    try:
        with zipfile.ZipFile(source.file) as archive:
            return _read_member(source, options, archive)
    # zipfile has no one exception for damage, and encryption is a RuntimeError.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, UnicodeError) as error:
        raise source.error(f"the .npz archive is cut short or damaged ({error})") from error


def _read_member(source: Source, options: Options, archive: zipfile.ZipFile) -> Vectors:
    headers = {}
    for entry in archive.namelist():
        if entry.endswith(".npy"):
            with archive.open(entry) as member:
                headers[entry.removesuffix(".npy")] = _header(source, member)
    if not headers:
        raise source.error(
            "this zip archive holds no NumPy array, tensor or workbook; unpack it first"
        )
    if {"format", "shape", "data"} <= headers.keys() and options.array is None:
        raise source.error("this is a SciPy sparse matrix; save its `toarray()` instead")
    shapes = {name: it.shape for name, it in headers.items() if it.dtype.kind in "biuf"}
    if options.array in headers or not shapes:
        _require_numbers(source, headers.get(options.array or "") or next(iter(headers.values())))
    name = options.choose_array(source, shapes)
    header, info = headers[name], archive.getinfo(f"{name}.npy")
    promised = header.size + prod(header.shape) * header.dtype.itemsize
    if promised != info.file_size:
        raise source.error(
            f"array {name} is cut short or damaged: its header promises shape {header.shape}, "
            f"which takes {promised:,} bytes, but it holds {info.file_size:,}"
        )
    if info.compress_type == zipfile.ZIP_STORED:
        # A member follows its local header: 30 bytes, the last four being two more lengths.
        lengths = source.unpack("<HH", info.header_offset + 26)
        start = info.header_offset + 30 + sum(lengths) + header.size
        rows = source.map(start, header.dtype, header.shape, header.order)
    else:
        with archive.open(info) as member:
            rows = _inflate(member, header, options.spool())
    return Vectors(rows, notes=(f"using array {name}",))


def _inflate(member: IO[bytes], header: _Header, spool: Spool) -> NDArray[Any]:
    member.read(header.size)
    while block := member.read(BLOCK_VALUES):
        spool.append(np.frombuffer(block, np.uint8))
    if spool.count != prod(header.shape) * header.dtype.itemsize:
        raise EOFError("an array ends early")
    return spool.finish().reshape(-1).view(header.dtype).reshape(header.shape, order=header.order)


def _header(source: Source, stream: IO[bytes]) -> _Header:
    start = io.BytesIO(stream.read(_HEADER_BYTES))
    try:
        major, _ = npy.read_magic(start)
        parse = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran, dtype = parse(start)
        if any(side < 0 for side in shape):
            raise ValueError(f"shape {shape}")
    except (ValueError, TypeError, SyntaxError, struct.error, tokenize.TokenError) as error:
        problem = str(error)[:120]
        raise source.error(f"the .npy header is cut short or damaged ({problem})") from error
    return _Header(shape, "F" if fortran else "C", dtype, start.tell())


def _require_numbers(source: Source, header: _Header) -> None:
    if header.dtype.hasobject:
        raise source.error(
            "the array holds pickled Python objects, which are never loaded because loading can "
            "run code. Save a plain array instead, such as numpy.stack(rows)"
        )
    if header.dtype.kind not in "biuf":
        raise source.error(f"the array holds {header.dtype} values, not real numbers")
