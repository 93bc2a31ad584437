"""Tells a file's format from its first bytes and its suffix."""

import re
import zipfile
from collections.abc import Callable

from surefoot._index.file import MAGIC
from surefoot.formats import _binary, _faiss, _hdf5, _json, _tensors, _unread, _words, _workbook
from surefoot.formats._arrow import read_arrow
from surefoot.formats._faiss import read_faiss
from surefoot.formats._hdf5 import read_hdf5
from surefoot.formats._json import read_json
from surefoot.formats._numpy import read_npy, read_npz
from surefoot.formats._options import Options
from surefoot.formats._saved_index import read_saved_index
from surefoot.formats._source import Source
from surefoot.formats._table import read_table
from surefoot.formats._tensors import read_safetensors, read_torch
from surefoot.formats._text import LONGEST_LINE, ascii_head
from surefoot.formats._vectors import Vectors
from surefoot.formats._workbook import read_workbook

Reader = Callable[[Source, Options], Vectors]

_HEAD_BYTES = 32
_ZIP = (b"PK\3\4", b"PK\5\6")
_BY_CONTENT: tuple[tuple[tuple[bytes, ...], Reader], ...] = (
    ((b"\x93NUMPY",), read_npy),
    (_ZIP, read_npz),
    ((_hdf5.MAGIC,), read_hdf5),
    ((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff"), read_arrow),
    (_faiss.KINDS, read_faiss),
    ((MAGIC[:4],), read_saved_index),
    ((_tensors.OLD_TORCH_MAGIC,), read_torch),
    ((b"\xd0\xcf\x11\xe0",), read_workbook),
)
# For files whose first bytes are not as they should be, so that the right reader says so.
_BY_SUFFIX: dict[str, Reader] = {
    ".npy": read_npy,
    ".npz": read_npz,
    **dict.fromkeys((".h5", ".hdf5", ".h5ad"), read_hdf5),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), read_arrow),
    **dict.fromkeys((".faiss", ".index"), read_faiss),
    **dict.fromkeys((".pt", ".pth"), read_torch),
    ".safetensors": read_safetensors,
    **dict.fromkeys(_workbook.SUFFIXES, read_workbook),
    **dict.fromkeys(_words.SUFFIXES, _words.read_words),
    **dict.fromkeys(_json.SUFFIXES, read_json),
    **dict.fromkeys((".csv", ".tsv"), read_table),
}
_JSON_START = re.compile(rb'\s*+(?:\{\s*+"[^"\n]*+"\s*+:|\[\s*+(?:\{|\[\s*+[-\d"\[])|\[ *+\r?\n)')
_JSON_VALUE = rb'\s*+(?:-?\d[-+.\deE]*+|true|false|null|NaN|"(?:[^"\\]|\\.)*+"|\[[^\]]*+\])\s*+'
_JSON_ARRAY = re.compile(rb"\s*+\[(?:%b,)++%b\] *+(?:[\r\n]|\Z)" % (_JSON_VALUE, _JSON_VALUE))


def reader_for(source: Source) -> Reader:
    head = source.bytes_at(0, _HEAD_BYTES)
    # These begin with a count, not a magic number, so the suffix decides, except for Git LFS.
    if source.suffix in (*_binary.VECS, *_binary.BIN) and not head.startswith(b"version https"):
        return _binary.read_vecs if source.suffix in _binary.VECS else _binary.read_bin
    for magic, reader in _BY_CONTENT:
        if head.startswith(magic):
            return _zip_reader(source) if magic is _ZIP else reader
    if _tensors.is_safetensors(source):
        return read_safetensors
    if _binary.is_ground_truth(source):
        return _binary.read_ground_truth
    if _binary.is_range_truth(source):
        raise source.error("this is the ground truth of a range search, which is not a matrix")
    if problem := _unread.named_by_content(source):
        raise source.error(problem)
    by_suffix = _BY_SUFFIX.get(source.suffix)
    if by_suffix in (None, read_table) and _looks_like_json(source):
        return read_json
    if by_suffix is not None:
        return by_suffix
    if problem := _unread.named_by_suffix(source):
        raise source.error(problem)
    if source.suffix == ".bin" and not _words.has_header(source):
        return _binary.read_untyped_bin
    words = source.suffix == ".bin" or _words.looks_like_words(source)
    return _words.read_words if words else read_table


def _zip_reader(source: Source) -> Reader:
    try:
        with zipfile.ZipFile(source.file) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, OSError, RuntimeError, UnicodeError):  # Its reader will say so.
        reader = _BY_SUFFIX.get(source.suffix)
        return reader if reader in (read_torch, read_workbook) else read_npz
    if any(name.endswith("/data.pkl") for name in names):
        return read_torch
    is_workbook = any(name.startswith("xl/workbook.") or name == "content.xml" for name in names)
    return read_workbook if is_workbook else read_npz


def _looks_like_json(source: Source) -> bool:
    head = ascii_head(source, 4096)
    if _JSON_START.match(head):
        return True
    bracket = head.lstrip().startswith(b"[")
    return bracket and bool(_JSON_ARRAY.match(ascii_head(source, LONGEST_LINE)))


def is_table(source: Source) -> bool:
    return reader_for(source) in (read_table, read_arrow, read_json, read_workbook)


def is_text_table(source: Source) -> bool:
    """Whether it is a table whose header has to be told from its rows."""
    return reader_for(source) in (read_table, read_workbook)


def is_index(source: Source) -> bool:
    return reader_for(source) in (read_faiss, read_saved_index)


def has_named_arrays(source: Source) -> bool:
    return reader_for(source) in (read_npz, read_hdf5, read_safetensors, read_torch, read_workbook)


def has_magic(source: Source) -> bool:
    """Whether the file begins with the magic number of a binary format."""
    head = source.bytes_at(0, _HEAD_BYTES)
    known = any(head.startswith(magic) for magic, _ in _BY_CONTENT)
    return known or _tensors.is_safetensors(source)
