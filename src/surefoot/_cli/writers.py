"""Writes neighbours as they are found, in the format that the output's suffix names."""

import itertools
import re
import struct
import zipfile
from collections.abc import Callable, Collection
from functools import partial
from pathlib import PurePath
from typing import IO, Any, NamedTuple

import numpy as np

from surefoot._cli.inputs import Inputs, ids_of
from surefoot._cli.messages import say
from surefoot._cli.neighbours import Neighbours, names_of
from surefoot._cli.npz import flat_blocks, write_array, write_labels
from surefoot._errors import BadValueError
from surefoot._util.arrays import release_pages
from surefoot._util.progress import advance, progress_bar
from surefoot.formats import Vectors
from surefoot.formats._hdf5 import METRIC_NAMES
from surefoot.formats._optional import require
from surefoot.formats._spool import Spool, block_rows

_COLUMNS = ("query", "rank", "neighbor", "distance")
# Where a format has one array after another, the later ones wait on disk once they are this large.
_SPOOL_BYTES = 1 << 22
_VIBE_METRICS = {
    "inner_product": "ip",
    **{name: name for name in ("euclidean", "cosine", "hamming")},
}
# What a spreadsheet would run, also behind apostrophes, so that adding one can be undone.
_FORMULA = re.compile(r"'*(?:\s*[-+=@\uff0d\uff0b\uff1d\uff20]|[\t\r])")
_NUMBER = re.compile(r"-\d+(\.\d+)?")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^ | $')


def escape_formula(text: str) -> str:
    """`text`, behind an apostrophe if a spreadsheet would otherwise run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def csv_cell(text: str) -> str:
    text = escape_formula(text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def write_csv(file: IO[bytes], found: Neighbours) -> None:
    pairs = found.pairs()
    first = list(itertools.islice(pairs, 1))  # a search that is refused leaves no header
    file.write(f"{','.join(_COLUMNS)}\n".encode())
    for block in itertools.chain(first, pairs):
        # A Python float prints in the fewest digits that read back exactly.
        cells = (map(csv_cell if it.dtype == object else repr, it.tolist()) for it in block)
        file.write("\n".join([*map(",".join, zip(*cells, strict=True)), ""]).encode())


def _write_parquet(file: IO[bytes], found: Neighbours) -> None:
    pa, parquet = require("pyarrow", "Parquet"), require("pyarrow.parquet", "Parquet")
    query, neighbor = (
        pa.int64() if it.labels is None else pa.string() for it in (found.queries, found.data)
    )
    schema = pa.schema(zip(_COLUMNS, (query, pa.int64(), neighbor, pa.float64()), strict=True))
    with parquet.ParquetWriter(file, schema) as writer:
        for block in found.pairs():
            writer.write_table(pa.table(list(block), schema=schema))


def _write_npz(file: IO[bytes], found: Neighbours) -> None:
    counts, distances, ids, positions = (Spool(_SPOOL_BYTES) for _ in range(4))
    for block in found.blocks:
        counts.append(block.counts)
        distances.append(block.distances)
        ids.append(block.ids)
        if found.data.labels is not None:
            positions.append(found.positions(block.ids))
    with progress_bar("writing", unit=None), zipfile.ZipFile(file, "w") as archive:
        write_array(archive, "distances", distances.finish())
        write_array(archive, "ids", ids.finish())
        write_array(archive, "query_ids", ids_of(found.queries))
        if found.k is None:
            write_array(archive, "offsets", np.concatenate([[0], np.cumsum(counts.finish())]))
        if found.data.labels is not None:
            write_labels(archive, "labels", names_of(found.data), positions.finish())
        if found.queries.labels is not None:
            write_labels(archive, "query_labels", names_of(found.queries))


def _write_ivecs(file: IO[bytes], found: Neighbours) -> None:
    for block in found.blocks:
        file.write(np.insert(block.ids.astype("<i4"), 0, block.ids.shape[1], axis=1).tobytes())


def _write_ibin(file: IO[bytes], found: Neighbours) -> None:
    file.write(struct.pack("<II", len(found.queries.rows), found.k))
    for block in found.blocks:
        file.write(block.ids.astype("<i4").tobytes())


def _write_big_ann(file: IO[bytes], found: Neighbours) -> None:
    counts, ids, distances = spools = [Spool(_SPOOL_BYTES) for _ in range(3)]
    for block in found.blocks:
        if found.k is None:
            if found.count >= 2**31:
                raise BadValueError("this format holds under 2**31 neighbours; write .npz instead")
            counts.append(block.counts.astype("<i4"))
        ids.append(block.ids.astype("<i4"))
        with np.errstate(over="ignore"):
            distances.append(block.distances.astype("<f4"))
    file.write(struct.pack("<II", len(found.queries.rows), found.k or found.count))
    with progress_bar("writing", unit=None):
        for spool in spools:
            file.writelines(values.tobytes() for values in flat_blocks(spool.finish()))


def _write_hdf5(file: IO[bytes], found: Neighbours, vibe: bool = False) -> None:
    h5py = require("h5py", "HDF5")
    metric, train = found.inputs.metric, found.data.rows
    with h5py.File(file, "w") as out:
        out.attrs["type"] = "dense"
        out.attrs["distance"] = (_VIBE_METRICS if vibe else METRIC_NAMES).get(metric, metric)
        out.attrs["dimension"] = train.shape[1]
        out.attrs["point_type"] = "float" if train.dtype.kind == "f" else train.dtype.name
        with progress_bar("writing", unit=None):
            _write_vectors(h5py, out, "train", found.data)
            _write_vectors(h5py, out, "test", found.queries)
        shape = len(found.queries.rows), found.k
        # ann-benchmarks uses these to index `train`, whatever ids its rows have.
        positions = out.create_dataset("neighbors", shape, "i4" if len(train) < 2**31 else "i8")
        distances = out.create_dataset("distances", shape, "f8")
        # VIBE counts every answer up to the k-th distance as right, so smaller must be nearer.
        negated = vibe and metric == "inner_product"
        for block in found.blocks:
            where = slice(block.start, block.start + len(block.ids))
            positions[where] = found.positions(block.ids)
            distances[where] = -block.distances if negated else block.distances


def _write_vectors(h5py: Any, out: Any, name: str, vectors: Vectors) -> None:
    rows, step = vectors.rows, block_rows(vectors.rows.shape[1])
    dataset = out.create_dataset(name, rows.shape, rows.dtype)
    for start in range(0, len(rows), step):
        dataset[start : start + step] = rows[start : start + step]
        release_pages(rows[start : start + step])
        advance(start, len(rows))
    if vectors.ids is not None:
        out[f"{name}_ids"] = vectors.ids
    if vectors.labels is not None:
        # HDF5's strings end at a NUL.
        labels = [label.replace("\0", "\ufffd") for label in vectors.labels]
        out.create_dataset(f"{name}_labels", data=labels, dtype=h5py.string_dtype())


class Writer(NamedTuple):
    write: Callable[[IO[bytes], Neighbours], None]
    library: str | None = None
    any_length: bool = True  # Whether queries may have different numbers of neighbours.
    int32_only: bool = False
    metrics: Collection[str] | None = None  # Those that it can name, if not all.


_WRITERS = {
    ".csv": Writer(write_csv),
    ".npz": Writer(_write_npz),
    ".parquet": Writer(_write_parquet, "pyarrow"),
    ".ivecs": Writer(_write_ivecs, any_length=False, int32_only=True),
    ".ibin": Writer(_write_ibin, any_length=False, int32_only=True),
    ".bin": Writer(_write_big_ann, int32_only=True),
    ".hdf5": Writer(_write_hdf5, "h5py", any_length=False),
    ".h5": Writer(_write_hdf5, "h5py", any_length=False),
}
SUFFIXES = ", ".join(_WRITERS)
HARNESSES = {
    "big-ann": _WRITERS[".bin"],
    "vibe": Writer(
        partial(_write_hdf5, vibe=True), "h5py", any_length=False, metrics=_VIBE_METRICS
    ),
}


def writer_for(path: str, radius: bool, harness: str | None = None) -> Writer:
    """The writer for `path`. This raises whatever can be known before any file is read."""
    suffix = harness or PurePath(path).suffix.lower()
    if (writer := (HARNESSES if harness else _WRITERS).get(suffix)) is None:
        raise BadValueError(
            f"{path}: the output's name must end in one of {SUFFIXES}, unless --harness is given"
        )
    if radius and not writer.any_length:
        raise BadValueError(
            f"{path}: {suffix} holds the same number of neighbours for every query, which "
            "--radius does not give. Write .csv, .parquet or .npz"
        )
    if writer.library:
        require(writer.library, suffix)
    return writer


def check_fit(path: str, writer: Writer, inputs: Inputs) -> None:
    """Raise if the format cannot hold the metric or the ids, and say what it will leave out."""
    if writer.metrics is not None and inputs.metric not in writer.metrics:
        raise BadValueError(f"{path}: that benchmark has no {inputs.metric} distance")
    if not writer.int32_only:
        return
    data = inputs.data
    largest = len(data.rows) - 1 if data.ids is None else int(data.ids.max())
    if largest >= 2**31:
        raise BadValueError(
            f"{path}: this format holds 32-bit ids, but {inputs.data_name} has the id "
            f"{largest:,}. Write .csv, .parquet or .npz"
        )
    if data.labels is not None:
        say(f"{path}: this format holds no text, so rows are named by number, counting from 0")
    if len((inputs.queries or data).skipped):
        say(f"{path}: the queries that were skipped have no row in it, so later rows move up")
