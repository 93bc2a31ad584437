"""The arguments that `knn` and `verify` share, and the reading of the files that they name."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import surefoot as sf
from surefoot._cli.progress import progress_bar
from surefoot._errors import BadValueError
from surefoot._index.results import SearchReport
from surefoot._metrics import METRICS
from surefoot.formats import Vectors
from surefoot.formats._options import Options
from surefoot.formats._read import is_index, is_table, read_source
from surefoot.formats._records import DelimitedText
from surefoot.formats._source import Source, open_source

# The mean radius of the WGS 84 ellipsoid.
EARTH_RADIUS_KM = 6371.0088

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--metric",
        choices=METRICS,
        metavar="METRIC",
        help=f"{', '.join(METRICS)}. The default is the one that DATA names, or else euclidean",
    )
    parser.add_argument(
        "--degrees",
        action="store_true",
        help="rows are latitude and longitude in degrees, and distances are great-circle km",
    )
    parser.add_argument(
        "--device",
        default="auto",
        help="auto, cpu, gpu, all, or names from `surefoot devices` with commas",
    )
    group = parser.add_argument_group("columns, by name or by position from 0")
    group.add_argument(
        "--columns",
        type=_column_list,
        metavar="A,B",
        help="the columns that make the vector, such as x,y or 2-9. The default is a column of "
        "lists, or else every column of numbers that is not an id",
    )
    group.add_argument("--id-column", metavar="C", help="the column whose text names each row")
    group.add_argument(
        "--query-columns",
        type=_column_list,
        metavar="A,B",
        help="the same for QUERIES, where its columns are not named like those of DATA",
    )
    group.add_argument("--query-id-column", metavar="C", help="the same for QUERIES")
    group.add_argument(
        "--labels",
        metavar="FILE",
        help="name DATA's rows from another file: its lines, or with --id-column that column",
    )
    group.add_argument(
        "--skip-incomplete",
        action="store_true",
        help="leave out rows with an empty, non-numeric or infinite value, instead of stopping",
    )
    group = parser.add_argument_group("text files, where detection needs help")
    group.add_argument(
        "--header", type=int, metavar="LINE", help="the header's line from 1, or 0 for no header"
    )
    group.add_argument(
        "--delimiter",
        type=lambda text: _DELIMITER_NAMES.get(text, text),
        metavar="CHAR",
        help="a character, tab or space",
    )
    group.add_argument("--decimal", metavar="CHAR", help="the decimal mark: . or ,")
    group.add_argument("--encoding", metavar="NAME", help="such as cp1251 or shift_jis")


def _column_list(text: str) -> list[str]:
    items = [item.strip() for item in text.split(",") if item.strip()]
    if not items:
        raise argparse.ArgumentTypeError("needs at least one column")
    return items


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 up, not {text!r}")
    return int(text)


def say(message: str) -> None:
    print(message, file=sys.stderr)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


@dataclass(frozen=True)
class Inputs:
    """What is to be searched. Coordinates are in radians by now."""

    data_name: str
    data: Vectors
    queries: Vectors | None
    metric: str
    # What turns a distance of the index into one for the user.
    scale: float

    def index(
        self, device: str, memory_limit: int | None = None, scheduler: str | None = None
    ) -> sf.Index:
        make: Callable[..., sf.Index] = sf.Index
        if scheduler is not None:
            try:
                from surefoot.dask import Index
            except ImportError as error:
                raise BadValueError(f"--scheduler needs Dask: {error}") from None
            make = functools.partial(Index, client=scheduler)
        try:
            return make(self.data.rows, self.metric, device, self.data.ids, memory_limit, False)
        except BadValueError as error:
            raise BadValueError(f"{self.data_name}: {error}") from error


def split_argument(argument: str) -> tuple[str, str | None]:
    """The path and the array's name in `FILE` or `FILE:ARRAY`."""
    if argument == "-":
        return "/dev/stdin", None
    path, _, array = argument.rpartition(":")
    if os.path.isfile(path) and not os.path.exists(argument):
        return path, array
    return argument, None


@contextmanager
def opened(argument: str, options: Options) -> Iterator[tuple[Source, Options]]:
    """The file that an argument names, and `options` with the array that it names."""
    path, array = split_argument(argument)
    with progress_bar(f"reading {os.path.basename(path)}", unit=None), open_source(path) as source:
        yield source, replace(options, array=array, command_line=True)


def _announce_rows(argument: str, vectors: Vectors) -> None:
    rows, dimensions = vectors.rows.shape
    _announce(argument, f"{count(rows, 'row')} of {count(dimensions, 'dimension')}", vectors.notes)


def _announce(argument: str, content: str, notes: Sequence[str]) -> None:
    say("\n  ".join([f"{argument}: {content}", *notes]))


def load(args: argparse.Namespace) -> Inputs:
    """Read DATA and QUERIES, and say on standard error what was taken from them."""
    if args.degrees and args.metric not in (None, "haversine"):
        raise BadValueError(
            f"--degrees measures on a sphere, so it rules out --metric {args.metric}"
        )
    if args.queries is None and (args.query_columns or args.query_id_column):
        raise BadValueError("--query-columns and --query-id-column need a QUERIES file")
    if args.device != "auto":
        # A device that is not there should say so before a long read, not after it.
        sf.Index(np.empty((0, 1)), device=args.device).close()
    options = Options(
        columns=args.columns,
        id_column=None if args.labels else args.id_column,
        skip_incomplete=args.skip_incomplete,
        encoding=args.encoding,
        delimiter=args.delimiter,
        decimal=args.decimal,
        header=args.header,
        coordinates=args.degrees or args.metric == "haversine",
    )
    with opened(args.data, options) as (source, for_data):
        passed_on = [] if args.queries is None else _only_for_queries(source, options)
        cleared: dict[str, Any] = dict.fromkeys(passed_on)
        data = read_source(source, replace(for_data, **cleared))
    _announce_rows(args.data, data)
    if not len(data.rows):
        raise BadValueError(f"{args.data}: there are no rows to search")
    if args.labels:
        data = replace(data, labels=_labels(args, options, data))
    metric = "haversine" if args.degrees else args.metric or data.metric or "euclidean"
    if data.metric and data.metric != metric:
        say(f"{args.data}: made for the {data.metric} metric, but searched with {metric}")
    queries = None
    if args.queries is not None:
        options = replace(options, role="queries", coordinates=metric == "haversine")
        queries = _queries(args, options, data, passed_on)
    if metric == "haversine":
        data = _in_radians(args.data, data, args.degrees)
        queries = queries and _in_radians(args.queries, queries, args.degrees)
    return Inputs(args.data, data, queries, metric, EARTH_RADIUS_KM if args.degrees else 1.0)


def _only_for_queries(data: Source, options: Options) -> list[str]:
    """The column options that can mean nothing in this data, and so must be meant for queries."""
    if is_table(data):
        return []
    named = any(not str(item).replace("-", "").isdecimal() for item in options.columns or ())
    return ["id_column", "columns"] if named or is_index(data) else ["id_column"]


def _queries(
    args: argparse.Namespace, options: Options, data: Vectors, passed_on: list[str]
) -> Vectors:
    shared = [name for name in ("columns", "id_column") if name not in passed_on]
    options = replace(
        options,
        data=data,
        columns=args.query_columns or options.columns,
        id_column=args.query_id_column or options.id_column,
        inherited=[name for name in shared if not getattr(args, f"query_{name}")],
    )
    with opened(args.queries, options) as (source, options):
        queries = read_source(source, options)
    _announce_rows(args.queries, queries)
    ours, theirs = data.rows.shape[1], queries.rows.shape[1]
    if ours != theirs:
        raise BadValueError(
            f"{args.queries} has {count(theirs, 'dimension')}, but {args.data} has {ours:,}. "
            "If only some columns belong to the vector, name them with --columns and "
            "--query-columns"
        )
    return queries


def _labels(args: argparse.Namespace, options: Options, data: Vectors) -> tuple[str, ...]:
    with opened(args.labels, options) as (source, options):
        if args.id_column is None:
            text = DelimitedText(source, options)
            labels, notes = [line.strip() for line in text.lines()], text.notes
        elif is_table(source):
            table = text_column(source, options, args.id_column)
            labels, notes = list(table.labels or ()), list(table.notes)
        else:
            raise source.error("--id-column needs a table, but this file is a matrix of numbers")
    _announce(args.labels, count(len(labels), "label"), notes)
    if len(labels) != len(data.rows) + len(data.skipped):
        hint = "" if args.id_column else ". If it is a table, choose a column with --id-column"
        raise BadValueError(
            f"{args.labels} has {count(len(labels), 'label')}, but {args.data} has "
            f"{count(len(data.rows) + len(data.skipped), 'row')}{hint}"
        )
    skipped = set(data.skipped.tolist())
    return tuple(label for row, label in enumerate(labels) if row not in skipped)


def text_column(source: Source, options: Options, column: str) -> Vectors:
    """One column of a table, as the labels of rows that have no dimensions."""
    return read_source(
        source,
        replace(options, columns=(), id_column=column, skip_incomplete=False, coordinates=False),
    )


def _in_radians(argument: str, vectors: Vectors, degrees: bool) -> Vectors:
    if vectors.rows.shape[1] != 2:
        raise BadValueError(
            f"{argument}: places on a sphere need two columns, latitude and longitude, not "
            f"{vectors.rows.shape[1]:,}. Name them with --columns"
        )
    if vectors.metric == "haversine":  # A saved index, whose rows were converted before.
        return vectors
    rows = np.asarray(vectors.rows, np.float64)
    # float32's nearest to a right angle in radians lies a little above it.
    limits = (90, 360) if degrees else (np.pi / 2 + 1e-6, 2 * np.pi + 1e-6)
    for row, column in np.argwhere(np.abs(rows) > limits)[:1]:
        remedy = (
            "Latitude comes first; --columns sets the order"
            if degrees
            else "The haversine metric takes radians; add --degrees for degrees"
        )
        raise BadValueError(
            f"{argument}: row {row if vectors.ids is None else vectors.ids[row]:,} (counting from "
            f"0) has a {('latitude', 'longitude')[column]} of {rows[row, column]:g}. {remedy}"
        )
    return replace(vectors, rows=np.radians(rows) if degrees else rows)


def positions_of(vectors: Vectors, ids: NDArray[np.int64]) -> NDArray[np.int64]:
    """The row of `vectors.rows` that has each id, or -1 where none has."""
    if vectors.ids is None:
        return np.where((ids >= 0) & (ids < len(vectors.rows)), ids, -1)
    order = np.argsort(vectors.ids, kind="stable")
    found = order[np.searchsorted(vectors.ids[order], ids).clip(max=len(order) - 1)]
    return np.where(vectors.ids[found] == ids, found, -1)


def ids_of(vectors: Vectors) -> NDArray[np.int64]:
    return np.arange(len(vectors.rows), dtype=np.int64) if vectors.ids is None else vectors.ids


def say_where_it_ran(report: SearchReport, queries: int, metric: str) -> None:
    say(
        f"searched {count(queries, 'query', 'queries')} ({metric}) in {report.seconds:.3g} s "
        f"on device {report.device}: {report.reason}"
    )
