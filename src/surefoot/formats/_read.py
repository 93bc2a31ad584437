"""Tells a file's format, calls its reader, and applies the options that all formats share."""

import codecs
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from surefoot import _storage
from surefoot._errors import BadValueError
from surefoot.formats import _binary, _faiss, _words
from surefoot.formats._arrow import read_arrow
from surefoot.formats._cells import MARKS
from surefoot.formats._collect import Collector
from surefoot.formats._columns import Columns, Kind
from surefoot.formats._hdf5 import MARK as HDF5_MARK
from surefoot.formats._hdf5 import read_hdf5
from surefoot.formats._numpy import read_npy, read_npz
from surefoot.formats._options import Options
from surefoot.formats._source import Source, open_source
from surefoot.formats._spool import block_rows
from surefoot.formats._table import read_table
from surefoot.formats._vectors import Vectors

Reader = Callable[[Source, Options], Vectors]


def read(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str | int] | None = None,
    id_column: str | int | None = None,
    skip_incomplete: bool = False,
    array: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: int | None = None,
) -> Vectors:
    """Read the vectors in a file, memory-mapped where the format allows it.

    The formats are .npy and .npz; .fvecs, .bvecs and .ivecs; .fbin, .f16bin, .u8bin, .i8bin and
    .ibin; HDF5; Parquet and Arrow; CSV and TSV; GloVe, word2vec and fastText vectors; FAISS's flat
    indexes; and saved surefoot indexes. Each may be compressed as .gz, .bz2 or .xz.

    Args:
        path: The file.
        columns: The columns that make the vector, by name or by position from 0. The default is a
            table's column of lists, or else all its columns of numbers except ids.
        id_column: The column of a table whose text becomes `labels`.
        skip_incomplete: Leave out rows with a missing, non-numeric or infinite value. Otherwise
            such a cell in a table is an error.
        array: Which array of an .npz or HDF5 file to read.
        encoding: The text's encoding. By default UTF-8, UTF-16 or Windows-1252 is detected.
        delimiter: The character between cells, a space meaning any white space. Detected.
        decimal: The decimal mark. Detected.
        header: The line of the header, counting from 1, or 0 if there is none. Detected.

    Raises:
        ValueError: The file is damaged or ambiguous. The message names the place and the remedy.
        ImportError: The format needs h5py or pyarrow.
        OSError: The file cannot be opened.
    """
    if isinstance(columns, str | int):
        columns = [columns]
    if columns is not None and not len(columns):
        raise BadValueError("`columns` is empty")
    options = Options(
        columns=None if columns is None else list(columns),
        id_column=id_column,
        skip_incomplete=skip_incomplete,
        array=array,
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        header=header,
    )
    with open_source(path) as source:
        return read_source(source, options)


def read_source(source: Source, options: Options) -> Vectors:
    _check_options(options)
    reader = _reader_for(source)
    if options.array is not None and reader not in (read_npz, read_hdf5):
        raise source.error(f"only .npz and HDF5 files hold named arrays like {options.array!r}")
    vectors = reader(source, options)
    if reader in _TABLE_READERS:
        return vectors
    return _select(source, options, _as_matrix(source, options, vectors))


def is_table(source: Source) -> bool:
    return _reader_for(source) in _TABLE_READERS


def is_index(source: Source) -> bool:
    return _reader_for(source) in (_read_faiss, _read_saved_index)


def _check_options(options: Options) -> None:
    if options.decimal not in (None, *MARKS):
        raise BadValueError(f"{options.spell('decimal')} is '.' or ',', not {options.decimal!r}")
    delimiter = options.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise BadValueError(
            f"{options.spell('delimiter')} is one character other than a quote or a line end, "
            f"not {delimiter!r}"
        )
    if options.header is not None and options.header < 0:
        raise BadValueError(f"{options.spell('header')} is a line number from 1, or 0 for none")
    if options.encoding is not None:
        try:
            "".encode(codecs.lookup(options.encoding).name)
        except LookupError:
            raise BadValueError(f"there is no text encoding {options.encoding!r}") from None


def _read_faiss(source: Source, options: Options) -> Vectors:
    index = _faiss.parse_flat_index(source)
    return Vectors(index.rows, index.ids, metric=index.metric)


def _read_saved_index(source: Source, options: Options) -> Vectors:
    index = _storage.read_index(source.name, source.file)
    counting = np.array_equal(index.ids, np.arange(len(index.ids)))
    return Vectors(index.rows, None if counting else index.ids, index.labels, metric=index.metric)


_TABLE_READERS = (read_table, read_arrow)
_BY_CONTENT: tuple[tuple[tuple[bytes, ...], Reader], ...] = (
    ((b"\x93NUMPY",), read_npy),
    ((b"PK\3\4", b"PK\5\6"), read_npz),
    ((HDF5_MARK,), read_hdf5),
    ((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff"), read_arrow),
    (_faiss.KINDS, _read_faiss),
    ((_storage.MAGIC[:4],), _read_saved_index),
)
# For files whose first bytes are not as they should be, so that the right reader says so.
_BY_SUFFIX: dict[str, Reader] = {
    ".npy": read_npy,
    ".npz": read_npz,
    **dict.fromkeys((".h5", ".hdf5"), read_hdf5),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), read_arrow),
    **dict.fromkeys((".faiss", ".index"), _read_faiss),
    **dict.fromkeys(_words.SUFFIXES, _words.read_words),
    **dict.fromkeys((".csv", ".tsv"), read_table),
}
_REFUSED = {
    (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"): (
        "this is a Python pickle, which is never loaded because loading can run code. Save the "
        "array with numpy.save instead"
    ),
    (b"\xba\x16\x4f\x2f",): "this is a whole fastText model; use the .vec file that goes with it",
    (b"\xd0\xcf\x11\xe0",): "this is an Excel workbook; save it as CSV",
    (b"version https://git-lfs",): "this is a Git LFS pointer; fetch the file with `git lfs pull`",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "this is a web page, perhaps from a failed download",
    (b'{"', b"[{", b"[[", b"{\n", b"[\n"): "this is JSON; save it as CSV, Parquet or .npy",
}


def _reader_for(source: Source) -> Reader:
    head = source.bytes_at(0, 32)
    # These begin with a count, which may look like anything, so only a long mark overrules them.
    if source.suffix in (*_binary.VECS, *_binary.BIN) and not head.startswith(b"version https"):
        return _binary.read_vecs if source.suffix in _binary.VECS else _binary.read_bin
    for marks, reader in _BY_CONTENT:
        if head.startswith(marks):
            return reader
    for marks, problem in _REFUSED.items():
        if head.startswith(marks):
            raise source.error(problem)
    if source.suffix in _BY_SUFFIX:
        return _BY_SUFFIX[source.suffix]
    if source.suffix == ".bin" and not _words.has_header(source):
        raise source.error(
            "a .bin file is taken to be word2vec's, but this one is cut short or has no such "
            "header. Matrices for DiskANN need their suffix: .fbin, .u8bin, .i8bin or .ibin"
        )
    words = source.suffix == ".bin" or _words.looks_like_words(source)
    return _words.read_words if words else read_table


def _as_matrix(source: Source, options: Options, vectors: Vectors) -> Vectors:
    rows = vectors.rows
    if rows.ndim == 1 and options.data is not None and len(rows) == options.data.rows.shape[1]:
        return replace(vectors, rows=rows[None])
    if rows.ndim != 2 or not rows.shape[1]:
        raise source.error(
            f"the array has shape {rows.shape}, but vectors need the shape (rows, dimensions), "
            "with at least one dimension"
        )
    return vectors


def _select(source: Source, options: Options, vectors: Vectors) -> Vectors:
    """Apply `columns` and `skip_incomplete` to a format that is one whole matrix."""
    rows = vectors.rows
    count, width = rows.shape
    if options.id_column is not None and not options.inherits("id_column"):
        raise source.error(
            f"{options.spell('id_column')} needs a table, but this file is a matrix of numbers"
            + (". Take ids from another file with --labels" if options.command_line else "")
        )
    positions: slice | list[int] = slice(None)
    notes = vectors.notes
    data = options.inherits("columns")
    if options.columns is not None and not (data and data.rows.shape[1] == width):
        columns = Columns(source, replace(options, id_column=None), None, width)
        choice = columns.choose(lambda these: [Kind.NUMBER] * len(these))
        positions, notes = choice.positions, (*notes, *choice.notes)
        if positions == list(range(positions[0], positions[-1] + 1)):
            positions = slice(positions[0], positions[-1] + 1)
    step = block_rows(width)
    starts = range(0, count, step)
    if isinstance(positions, slice) and (
        not options.skip_incomplete
        or all(np.isfinite(rows[start : start + step, positions]).all() for start in starts)
    ):
        return replace(vectors, rows=rows[:, positions], notes=notes)

    collector = Collector(source, options)
    for start in starts or [0]:
        collector.add(
            rows[start : start + step, positions],
            vectors.labels and vectors.labels[start : start + step],
            lambda row: f"row {collector.seen + row:,} (counting from 0) holds NaN or infinity",
        )
    kept = collector.finish(None, notes)
    ids = kept.ids
    if vectors.ids is not None:
        ids = vectors.ids if ids is None else vectors.ids[ids]
    return replace(kept, ids=ids, metric=vectors.metric)
