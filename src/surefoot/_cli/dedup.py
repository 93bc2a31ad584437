"""`surefoot dedup`: the groups of near-duplicates in a file, or the rows to keep."""

import argparse
import math

import numpy as np

from surefoot._cli import inputs, row_tables
from surefoot._cli.destinations import check_destinations
from surefoot._cli.knn import unscaled
from surefoot._cli.messages import count, say
from surefoot._cluster.duplicates import find_duplicates
from surefoot._errors import BadValueError
from surefoot._util.progress import progress_bar

_EPILOG = """\
output:
  A line for each row that has a duplicate: row, group, keep and, if rows have them, name. A group
  is named by its first row, and keep is 1 if no earlier kept row is within R.

examples:
  groups of near-duplicate sentences
    surefoot dedup vectors.npy --metric cosine --radius 0.02 --labels texts.csv --id-column text
  the rows that are left without exact copies
    surefoot dedup embeddings/ --radius 0 --keep -o kept.parquet
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA --radius R [--keep] [-o OUT] [options]"
    parser.epilog = _EPILOG
    parser.add_argument(
        "--radius",
        type=float,
        required=True,
        metavar="R",
        help="duplicates are within this distance; for inner_product, of at least this product",
    )
    parser.add_argument(
        "--keep", action="store_true", help="write every row to keep, instead of the groups"
    )
    row_tables.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if math.isnan(args.radius):
        raise BadValueError("--radius needs a number")
    check_destinations(args, [] if args.output is None else [args.output])
    row_tables.check_output(args.output)
    given = inputs.load(args)
    if args.radius < 0 and given.metric != "inner_product":
        raise BadValueError(f"--radius is {args.radius:g}, but no distance is negative")
    data, radius = given.data, unscaled(args.radius, given.scale)
    with progress_bar("searching", " rows"):
        labels, keep = result = find_duplicates(data.rows, radius, given.metric, args.device)
    row_tables.say_where_it_ran(result.report, given.metric)

    sizes = np.bincount(labels)
    grouped = np.flatnonzero(sizes[labels] > 1)
    say(
        f"found {count(len(grouped), 'row')} in {count(int((sizes > 1).sum()), 'group')}; "
        f"{keep.sum():,} of {count(len(keep), 'row')} to keep"
    )
    if args.keep:
        table = row_tables.table_of(data, np.flatnonzero(keep))
    else:
        by_group = grouped[np.argsort(labels[grouped], kind="stable")]
        groups = inputs.ids_of(data)[labels]
        table = row_tables.table_of(data, by_group, group=groups, keep=keep.astype(np.int64))
    row_tables.write(table, args.output)
    return 0
