"""Reads the files that `knn` and `verify` search."""

import argparse
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import surefoot as sf
from surefoot._cli.messages import count, say
from surefoot._errors import BadValueError
from surefoot._index.bits import BitWidth, stays_below
from surefoot._index.index import retire_ids
from surefoot._protocols.metrics import METRICS
from surefoot._util.progress import progress_bar
from surefoot.formats import Vectors
from surefoot.formats._detect import has_magic, is_index, is_table
from surefoot.formats._folders import Shards, is_pattern, matches_of, open_input
from surefoot.formats._options import Options
from surefoot.formats._read import read_source
from surefoot.formats._records import DelimitedText
from surefoot.formats._source import Source, open_standard_input

STANDARD_INPUT = "-"
# The mean radius of the WGS 84 ellipsoid.
_EARTH_RADIUS_KM = 6371.0088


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
            rows, ids = self.data.rows, self.data.ids
            index = make(
                rows, self.metric, device, ids, memory_limit, False, groups=self.data.groups
            )
        except BadValueError as error:
            raise BadValueError(f"{self.data_name}: {error}") from error
        retire_ids(index, self.data._next_id)
        return index


def split_argument(argument: str) -> tuple[str, str | None]:
    """The path and the array's name in `FILE` or `FILE:ARRAY`."""
    path, _, array = argument.rpartition(":")
    found = os.path.exists(path) or (is_pattern(path) and matches_of(path))
    if found and not os.path.exists(argument) and path != os.path.splitdrive(argument)[0][:-1]:
        return path, array
    return argument, None


@contextmanager
def opened(argument: str, options: Options) -> Iterator[tuple[Source, Options]]:
    """The file that an argument names, and `options` with the array that it names."""
    path, array = split_argument(argument)
    opening = open_standard_input() if argument == STANDARD_INPUT else open_input(path)
    with progress_bar(f"reading {os.path.basename(path)}", unit=None), opening as source:
        yield source, replace(options, array=array, command_line=True)


def _announce_rows(argument: str, vectors: Vectors) -> None:
    rows, dimensions = vectors.rows.shape
    _announce(argument, f"{count(rows, 'row')} of {count(dimensions, 'dimension')}", vectors.notes)


def _announce(argument: str, content: str, notes: Sequence[str]) -> None:
    say("\n  ".join([f"{argument}: {content}", *notes]))


def load(args: argparse.Namespace, memory_limit: int | None = None) -> Inputs:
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
        needs_metric=not (args.metric or args.degrees),
        # A shard and the table that it joins are in memory together, and stay for the search.
        memory_bytes=memory_limit and memory_limit // 16,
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
    metric = METRICS[metric].name
    if data.metric and METRICS[data.metric].name != metric:
        say(f"{args.data}: made for the {data.metric} metric, but searched with {metric}")
    if on_bits := METRICS[metric].measure.on_bits:
        data = _as_bits(args.data, data, metric, may_be_single=not data.metric)
    queries = None
    if args.queries is not None:
        options = replace(
            options, role="queries", coordinates=metric == "haversine", needs_metric=False
        )
        queries = _queries(args, options, data, passed_on)
        if on_bits:
            like_data = data.rows.dtype == bool and data.rows.shape[1] == queries.rows.shape[1]
            queries = _as_bits(args.queries, queries, metric, like_data)
            queries = _like_bits(args.queries, queries, data)
        _check_width(args, data, queries)
    if metric == "haversine":
        data = _in_radians(args.data, data, args.degrees)
        queries = queries and _in_radians(args.queries, queries, args.degrees)
    return Inputs(args.data, data, queries, metric, _EARTH_RADIUS_KM if args.degrees else 1.0)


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
    return queries


def _check_width(args: argparse.Namespace, data: Vectors, queries: Vectors) -> None:
    ours, theirs = data.rows.shape[1], queries.rows.shape[1]
    if ours != theirs:
        raise BadValueError(
            f"{args.queries} has {count(theirs, 'dimension')}, but {args.data} has {ours:,}. "
            "If only some columns belong to the vector, name them with --columns and "
            "--query-columns"
        )


def _as_bits(argument: str, vectors: Vectors, metric: str, may_be_single: bool) -> Vectors:
    """A table has no booleans, so other numbers that are all 0 or 1 stand for them.

    So do such bytes, if they `may_be_single` bits. As packed bits they give the same distances.
    """
    rows = vectors.rows
    if rows.dtype == np.uint8:
        if may_be_single and stays_below(rows, 2):
            return replace(vectors, rows=rows.view(bool))
        say(f"{argument}: each byte is taken as eight packed bits")
    if rows.dtype in (np.uint8, bool):
        return vectors
    bits = rows == 1
    if np.count_nonzero(bits) != np.count_nonzero(rows):
        row, column = np.unravel_index((rows != bits).argmax(), rows.shape)
        raise BadValueError(
            f"{argument}: {metric} needs bits, but row {ids_of(vectors)[row]:,} (counting from 0) "
            f"holds {rows[row, column]:g}. Give a column of 0 and 1 for each bit, not a string of "
            "them, or packed bits as uint8"
        )
    return replace(vectors, rows=bits)


def _like_bits(argument: str, queries: Vectors, data: Vectors) -> Vectors:
    """Booleans if the data's rows are, and otherwise packed."""
    if queries.rows.dtype == data.rows.dtype:
        return queries
    width = BitWidth.of(data.rows, "data")
    return replace(queries, rows=width.as_given(width.packed(queries.rows, f"{argument}'s rows")))


def _labels(args: argparse.Namespace, options: Options, data: Vectors) -> tuple[str, ...]:
    rows = len(data.rows) + len(data.skipped)
    with opened(args.labels, replace(options, needs_metric=False)) as (source, options):
        if args.id_column is None:
            labels, notes = _lines_as_labels(source, options, rows)
        elif is_table(source):
            table = text_column(source, options, args.id_column)
            labels, notes = list(table.labels or ()), list(table.notes)
        else:
            raise source.error("--id-column needs a table, but this file is a matrix of numbers")
    _announce(args.labels, count(len(labels), "label"), notes)
    if len(labels) != rows:
        hint = "" if args.id_column else ". If it is a table, choose a column with --id-column"
        raise BadValueError(
            f"{args.labels} has {count(len(labels), 'label')}, but {args.data} has "
            f"{count(rows, 'row')}{hint}"
        )
    skipped = set(data.skipped.tolist())
    return tuple(label for row, label in enumerate(labels) if row not in skipped)


def _lines_as_labels(source: Source, options: Options, rows: int) -> tuple[list[str], list[str]]:
    """The labels, and notes on how they were read."""
    if has_magic(source) or isinstance(source, Shards):
        raise source.error("--labels takes lines of text, or a table and its --id-column")
    text = DelimitedText(source, options)
    labels = [line.strip() for line in text.lines()]
    # Editors leave blank lines at the end, but a row's own label may be blank too.
    return (labels if any(labels[rows:]) else labels[:rows]), text.notes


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
    if len(outside := np.argwhere(np.abs(rows) > limits)):
        row, column = outside[0]
        remedy = (
            "Latitude comes first; --columns sets the order"
            if degrees
            else "The haversine metric takes radians; add --degrees for degrees"
        )
        raise BadValueError(
            f"{argument}: row {ids_of(vectors)[row]:,} (counting from "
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
