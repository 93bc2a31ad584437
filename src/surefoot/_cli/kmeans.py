"""`surefoot kmeans`: each row's cluster, and the centres."""

import argparse
import os
from dataclasses import replace

import numpy as np

from surefoot._cli import inputs, row_tables
from surefoot._cli.arguments import positive_integer
from surefoot._cli.destinations import check_destinations
from surefoot._cli.messages import count, say
from surefoot._cluster.kmeans import SEEDINGS, Job, objective_of
from surefoot._errors import BadValueError
from surefoot._util.arrays import HostArray
from surefoot._util.progress import progress_bar
from surefoot.formats._options import Options
from surefoot.formats._read import read_source

_EPILOG = """\
output:
  A line for each row: row, cluster and, if rows have them, name.

examples:
  topics among sentences
    surefoot kmeans vectors.npy -k 50 --metric cosine --labels texts.csv --id-column text
  train on one file, and then assign the rows of another
    surefoot kmeans sample.npy -k 1000 --centres centres.npy -o sample.npz
    surefoot kmeans embeddings/ -k 1000 --init centres.npy --iterations 0 -o clusters.parquet
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA -k K [-o OUT] [--centres FILE] [options]"
    parser.epilog = _EPILOG
    parser.add_argument("-k", type=positive_integer, required=True, help="how many clusters")
    parser.add_argument("--centres", metavar="FILE", help="also write the centres, as .npy")
    parser.add_argument(
        "--init", default="k-means++", help="k-means++ (the default), random, or a file of centres"
    )
    parser.add_argument(
        "--iterations", type=int, default=100, metavar="N", help="the most updates (default 100)"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the first centres (default 0)")
    parser.add_argument("--weights", metavar="FILE", help="a number for each row of DATA")
    row_tables.add_arguments(parser, hidden=("degrees",))
    (metric,) = (action for action in parser._actions if action.dest == "metric")
    metric.help = "euclidean or cosine. The default is the one that DATA names, or else euclidean"


def run(args: argparse.Namespace) -> int:
    if args.degrees or args.metric:
        objective_of("haversine" if args.degrees else args.metric)
    init_file = None if args.init in SEEDINGS else args.init
    destinations = [path for path in (args.output, args.centres) if path is not None]
    for also_read in (init_file, args.weights):
        check_destinations(argparse.Namespace(**vars(args) | {"queries": also_read}), destinations)
    row_tables.check_output(args.output)
    if args.centres is not None and not args.centres.lower().endswith(".npy"):
        raise BadValueError(f"{args.centres}: the name of the centres must end in .npy")
    if init_file and not os.path.splitext(init_file)[1] and not os.path.exists(init_file):
        raise BadValueError(f"--init must be k-means++, random or a file, not {init_file}")
    as_text = Options(encoding=args.encoding, decimal=args.decimal)
    weights = None if args.weights is None else _weights(args.weights, as_text)

    given = inputs.load(args)
    data = given.data
    init = args.init
    if init_file is not None:  # a table's columns are matched to the data's by name
        like_data = replace(as_text, role="queries", data=data, inherited=["columns"])
        init = _matrix(init_file, replace(like_data, columns=args.columns))
    if weights is not None:
        rows = len(data.rows) + len(data.skipped)
        if weights.shape not in ((rows,), (rows, 1), (1, rows)):
            raise BadValueError(
                f"{args.weights} needs one number for each of {count(rows, 'row')}, but has shape "
                f"{weights.shape}"
            )
        weights = np.delete(weights, data.skipped)
    settings = args.k, init, args.iterations, args.seed, given.metric, weights
    job = Job.checked(data.rows.shape, *settings)
    with progress_bar("clustering", " iterations"):
        centres, labels = result = job.run_here(data.rows, args.device)
    row_tables.say_where_it_ran(result.report, given.metric)
    say(f"inertia {result.inertia:.9g} after {count(result.iterations, 'update')}")

    if args.centres is not None:
        with row_tables.new_file(args.centres) as file:
            np.save(file, centres)
        say(f"wrote {count(len(centres), 'centre')} to {args.centres}")
    row_tables.write(row_tables.table_of(data, np.arange(len(labels)), cluster=labels), args.output)
    return 0


def _weights(argument: str, options: Options) -> HostArray:
    """An .npy may have one axis, which vectors may not."""
    if not argument.lower().endswith(".npy"):
        return _matrix(argument, options)
    try:
        return np.asarray(np.load(argument))
    except (EOFError, ValueError) as error:
        raise BadValueError(f"{argument}: {error}") from None


def _matrix(argument: str, options: Options) -> HostArray:
    with inputs.opened(argument, options) as (source, for_file):
        vectors = read_source(source, for_file)
    if vectors.notes:
        say("\n  ".join([f"{argument}:", *vectors.notes]))
    return np.asarray(vectors.rows)
