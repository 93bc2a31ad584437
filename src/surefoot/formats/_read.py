"""Calls a file's reader, and applies the options that all formats share."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from surefoot._errors import BadValueError
from surefoot.formats._collect import Collector
from surefoot.formats._columns import Columns, Kind
from surefoot.formats._detect import has_named_arrays, is_table, reader_for
from surefoot.formats._folders import Shards, open_input
from surefoot.formats._options import Options
from surefoot.formats._shards import read_shards
from surefoot.formats._source import Source
from surefoot.formats._spool import block_rows
from surefoot.formats._vectors import Vectors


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
    .ibin; HDF5 and .h5ad; Parquet and Arrow; CSV and TSV; JSON Lines; workbooks; safetensors and
    .pt; GloVe, word2vec and fastText vectors; FAISS's flat indexes; and saved surefoot indexes.
    Each may be compressed as .gz, .bz2 or .xz.

    Args:
        path: The file; or a folder or a glob pattern, whose files are read as one table.
        columns: The columns that make the vector, by name or by position from 0. The default is a
            table's column of lists, or else all its columns of numbers except ids.
        id_column: The column of a table whose text becomes `labels`.
        skip_incomplete: Leave out rows with a missing, non-numeric or infinite value. Otherwise
            such a cell in a table is an error.
        array: Which array, tensor or sheet to read from a file that has several.
        encoding: The text's encoding. Detected.
        delimiter: The character between cells, a space meaning any white space. Detected.
        decimal: The decimal mark. Detected.
        header: The line of the header, counting from 1, or 0 if there is none. Detected.

    Raises:
        ValueError: The file is damaged or ambiguous. The message names the place and the remedy.
        ImportError: The format needs a library that is not installed.
        OSError: The file cannot be opened.
    """
    options = Options(
        columns=None if columns is None else _column_list(columns),
        id_column=id_column,
        skip_incomplete=skip_incomplete,
        array=array,
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        header=header,
    )
    with open_input(path) as source:
        return read_source(source, options)


def _column_list(columns: Sequence[str | int]) -> list[str | int]:
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        return [columns]
    if not (listed := list(columns)):
        raise BadValueError("`columns` is empty")
    return listed


def read_source(source: Source, options: Options) -> Vectors:
    options.check()
    if isinstance(source, Shards):
        return read_shards(source, options, read_source)
    if options.array is not None and not has_named_arrays(source):
        raise source.error(f"this format has no named arrays or sheets like {options.array!r}")
    vectors = reader_for(source)(source, options)
    if is_table(source):
        return vectors
    return _select(source, options, _as_matrix(source, options, vectors))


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
    if options.id_column is not None and not options.inherits("id_column"):
        raise source.error(
            f"{options.spell('id_column')} needs a table, but this file is a matrix of numbers"
            + (". Take ids from another file with --labels" if options.command_line else "")
        )
    rows, notes = vectors.rows, vectors.notes
    count, width = rows.shape
    positions: slice | list[int] = slice(None)
    data = options.inherits("columns")
    fits_the_data_already = data is not None and data.rows.shape[1] == width
    if options.columns is not None and not fits_the_data_already:
        columns = Columns(source, replace(options, id_column=None), None, width)
        choice = columns.choose(lambda these: [Kind.NUMBER] * len(these))
        positions, notes = choice.positions, (*notes, *choice.notes)
        if positions == list(range(positions[0], positions[-1] + 1)):
            positions = slice(positions[0], positions[-1] + 1)
    step = block_rows(width)
    starts = range(0, count, step)
    # A slice of every row is a view, so a mapped file stays mapped.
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
