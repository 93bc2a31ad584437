"""What `dedup` and `kmeans` share: one DATA file in, and a table of its rows out."""

import argparse
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import IO

import numpy as np

from surefoot._cli.arguments import add_input_arguments
from surefoot._cli.destinations import unwind_on_sigterm
from surefoot._cli.inputs import ids_of
from surefoot._cli.messages import count, say
from surefoot._cli.npz import write_array, write_labels
from surefoot._cli.writers import csv_cell
from surefoot._errors import BadValueError
from surefoot._index.results import SearchReport
from surefoot._util.arrays import HostArray
from surefoot._util.files import replacing
from surefoot.formats import Vectors
from surefoot.formats._optional import require

Table = dict[str, HostArray]
"""Columns by name: integers, or text as objects."""

_BLOCK_ROWS = 1 << 16


def add_arguments(parser: argparse.ArgumentParser, hidden: tuple[str, ...] = ()) -> None:
    """`hidden` names those of `knn`'s input options that the command refuses."""
    parser.add_argument("data", metavar="DATA", help="the vectors, in any format that knn reads")
    parser.add_argument(
        "-o",
        "--output",
        type=lambda path: None if path == "-" else path,
        metavar="OUT",
        help=f"the file to write: {', '.join(_WRITERS)}. The default is CSV on standard output",
    )
    add_input_arguments(parser)
    parser.set_defaults(queries=None)
    for action in parser._actions:
        if action.dest in ("query_columns", "query_id_column", *hidden):
            action.help = argparse.SUPPRESS


def check_output(path: str | None) -> None:
    """Raise whatever can be known before any file is read."""
    if path is not None:
        if (suffix := PurePath(path).suffix.lower()) not in _WRITERS:
            raise BadValueError(f"{path}: the name must end in one of {', '.join(_WRITERS)}")
        if suffix == ".parquet":
            require("pyarrow", suffix)


def table_of(data: Vectors, positions: HostArray, **columns: HostArray) -> Table:
    """These rows' ids, their values in each column, and their names if they have any."""
    if data.labels is not None:
        columns["name"] = np.array(data.labels, object)
    return {name: column[positions] for name, column in {"row": ids_of(data), **columns}.items()}


def write(table: Table, path: str | None) -> None:
    if path is None:
        _write_csv(sys.stdout.buffer, table)
        return
    with new_file(path) as file:
        _WRITERS[PurePath(path).suffix.lower()](file, table)
    say(f"wrote {count(len(table['row']), 'row')} to {path}")


@contextmanager
def new_file(path: str) -> Iterator[IO[bytes]]:
    with unwind_on_sigterm(), replacing(path) as file:
        yield file


def say_where_it_ran(report: SearchReport, metric: str) -> None:
    say(f"ran ({metric}) in {report.seconds:.3g} s on device {report.device}: {report.reason}")


def _write_csv(file: IO[bytes], table: Table) -> None:
    file.write(f"{','.join(table)}\n".encode())
    for start in range(0, len(table["row"]), _BLOCK_ROWS):
        block = (column[start : start + _BLOCK_ROWS] for column in table.values())
        cells = (map(csv_cell if it.dtype == object else str, it.tolist()) for it in block)
        file.write("\n".join([*map(",".join, zip(*cells, strict=True)), ""]).encode())


def _write_npz(file: IO[bytes], table: Table) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, column in table.items():
            (write_labels if column.dtype == object else write_array)(archive, name, column)


def _write_parquet(file: IO[bytes], table: Table) -> None:
    pa, parquet = require("pyarrow", "Parquet"), require("pyarrow.parquet", "Parquet")
    types = [pa.string() if column.dtype == object else pa.int64() for column in table.values()]
    parquet.write_table(pa.table(table, pa.schema(zip(table, types, strict=True))), file)


_WRITERS: dict[str, Callable[[IO[bytes], Table], None]] = {
    ".csv": _write_csv,
    ".npz": _write_npz,
    ".parquet": _write_parquet,
}
