"""Writes neighbours in the format that the output's suffix names."""

import re
import struct
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import PurePath
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot._cli.inputs import Inputs, ids_of, positions_of
from surefoot._cli.messages import say
from surefoot._errors import BadValueError
from surefoot._util.progress import advance
from surefoot.formats import Vectors
from surefoot.formats._hdf5 import METRIC_NAMES
from surefoot.formats._optional import require
from surefoot.formats._spool import block_rows

_COLUMNS = ("query", "rank", "neighbor", "distance")
_BLOCK_PAIRS = 1 << 16
# In an .npz, labels are padded to the longest unless that takes this many times their own length,
# and more characters than this in all.
_MOST_PADDING, _FEW_CHARACTERS = 16, 1 << 20
_VIBE_METRICS = {
    "inner_product": "ip",
    **{name: name for name in ("euclidean", "cosine", "hamming")},
}
# What a spreadsheet would run, also behind apostrophes, so that adding one can be undone.
_FORMULA = re.compile(r"'*(?:\s*[-+=@\uff0d\uff0b\uff1d\uff20]|[\t\r])")
_NUMBER = re.compile(r"-\d+(\.\d+)?")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^ | $')


@dataclass(frozen=True)
class Neighbours:
    """A search's answer: arrays of shape (queries, k), or flat ones with `offsets` for a radius."""

    inputs: Inputs
    distances: NDArray[np.float64]
    ids: NDArray[np.int64]
    offsets: NDArray[np.int64] | None = None

    @property
    def data(self) -> Vectors:
        return self.inputs.data

    @property
    def queries(self) -> Vectors:
        return self.inputs.queries or self.inputs.data

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        return self.ids if self.data.ids is None else positions_of(self.data, self.ids)

    def pairs(self) -> Iterator[tuple[NDArray[Any], ...]]:
        """Blocks of the four `_COLUMNS`, naming rows by their text where they have any."""
        offsets = self.offsets
        if offsets is None:
            offsets = np.arange(len(self.ids) + 1) * self.ids.shape[1]
        query_names, data_names = _names(self.queries), _names(self.data)
        positions, distances = self.positions.ravel(), self.distances.ravel()
        for start in range(0, len(positions), _BLOCK_PAIRS):
            pair = np.arange(start, min(start + _BLOCK_PAIRS, len(positions)))
            query = np.searchsorted(offsets, pair, side="right") - 1
            rank = pair - offsets[query] + 1
            yield query_names[query], rank, data_names[positions[pair]], distances[pair]
            advance(start + len(pair), len(positions))


def _names(vectors: Vectors) -> NDArray[Any]:
    return ids_of(vectors) if vectors.labels is None else np.array(vectors.labels, object)


def escape_formula(text: str) -> str:
    """`text`, behind an apostrophe if a spreadsheet would otherwise run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def csv_cell(text: str) -> str:
    text = escape_formula(text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def write_csv(file: IO[bytes], found: Neighbours) -> None:
    file.write(f"{','.join(_COLUMNS)}\n".encode())
    for block in found.pairs():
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
    arrays: dict[str, Any] = {
        "distances": found.distances,
        "ids": found.ids,
        "query_ids": ids_of(found.queries),
    }
    if found.offsets is not None:
        arrays["offsets"] = found.offsets
    if found.data.labels is not None:
        arrays |= label_arrays("labels", _names(found.data)[found.positions])
    if found.queries.labels is not None:
        arrays |= label_arrays("query_labels", _names(found.queries))
    np.savez(file, **arrays)


def label_arrays(key: str, labels: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Text in a form that, unlike an array of objects, loads without pickle."""
    lengths = np.fromiter(map(len, labels.flat), np.int64, labels.size)
    padded = labels.size * int(lengths.max(initial=0))
    # Every label comes with an id and a distance, which take as much as four characters.
    if padded <= max(_FEW_CHARACTERS, _MOST_PADDING * int(np.sum(lengths + 4))):
        return {key: labels.astype(str)}
    say(f"a few labels are very long, so {key} is written as {key}_utf8 and {key}_offsets")
    encoded = [label.encode() for label in labels.flat]
    return {
        f"{key}_utf8": np.frombuffer(b"".join(encoded), np.uint8),
        f"{key}_offsets": np.cumsum([0, *map(len, encoded)], dtype=np.int64),
    }


def _write_ivecs(file: IO[bytes], found: Neighbours) -> None:
    file.write(np.insert(found.ids.astype("<i4"), 0, found.ids.shape[1], axis=1).tobytes())


def _write_ibin(file: IO[bytes], found: Neighbours) -> None:
    file.write(struct.pack("<II", *found.ids.shape))
    file.write(found.ids.astype("<i4").tobytes())


def _write_big_ann(file: IO[bytes], found: Neighbours) -> None:
    if found.offsets is None:
        _write_ibin(file, found)
    else:
        file.write(struct.pack("<ii", len(found.offsets) - 1, len(found.ids)))
        file.write(np.diff(found.offsets).astype("<i4").tobytes())
        file.write(found.ids.astype("<i4").tobytes())
    with np.errstate(over="ignore"):
        file.write(found.distances.astype("<f4").tobytes())


def _write_hdf5(file: IO[bytes], found: Neighbours, vibe: bool = False) -> None:
    h5py = require("h5py", "HDF5")
    metric, train = found.inputs.metric, found.data.rows
    with h5py.File(file, "w") as out:
        out.attrs["type"] = "dense"
        out.attrs["distance"] = (_VIBE_METRICS if vibe else METRIC_NAMES).get(metric, metric)
        out.attrs["dimension"] = train.shape[1]
        out.attrs["point_type"] = "float" if train.dtype.kind == "f" else train.dtype.name
        for name, vectors in (("train", found.data), ("test", found.queries)):
            rows = vectors.rows
            dataset = out.create_dataset(name, rows.shape, rows.dtype)
            step = block_rows(rows.shape[1])
            for start in range(0, len(rows), step):
                dataset[start : start + step] = rows[start : start + step]
                advance(start, len(rows))
            if vectors.ids is not None:
                out[f"{name}_ids"] = vectors.ids
            if vectors.labels is not None:
                # HDF5's strings end at a NUL.
                labels = [label.replace("\0", "\ufffd") for label in vectors.labels]
                out.create_dataset(f"{name}_labels", data=labels, dtype=h5py.string_dtype())
        # ann-benchmarks uses these to index `train`, whatever ids its rows have.
        out["neighbors"] = found.positions.astype(np.int32 if len(train) < 2**31 else np.int64)
        # VIBE counts every answer up to the k-th distance as right, so smaller must be nearer.
        negated = vibe and metric == "inner_product"
        out["distances"] = -found.distances if negated else found.distances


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
