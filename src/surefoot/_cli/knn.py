"""`surefoot knn`: neighbours, duplicates and ground truth from files."""

import argparse
import math
import re
import sys
from contextlib import closing

import numpy as np

from surefoot._cli import inputs, writers
from surefoot._cli.arguments import add_input_arguments, positive_integer
from surefoot._cli.destinations import check_destinations, unwind_on_sigterm
from surefoot._cli.inputs import Inputs
from surefoot._cli.messages import count, say
from surefoot._cli.neighbours import Neighbours
from surefoot._errors import BadValueError
from surefoot._util.files import replacing

# Under a smaller memory limit, Python and its libraries alone take the other half.
_WORTH_SHARING = 200 * 10**6

_EPILOG = """\
input formats:
  .npy .npz .fvecs .bvecs .ivecs .fbin .f16bin .u8bin .i8bin .ibin, HDF5, .h5ad, Parquet, Arrow,
  CSV, TSV, JSON Lines, .xlsx, safetensors, .pt, GloVe, word2vec, fastText, FAISS flat indexes and
  saved surefoot indexes; each also as .gz, .bz2 or .xz. A folder, or a pattern in quotes, is one
  table of all its files. FILE:NAME picks an array or a sheet, and - is standard input.

examples:
  ground truth for a benchmark
    surefoot knn base.fvecs queries.fvecs -k 100 -o truth.ivecs
  a folder of shards that is larger than memory
    surefoot knn embeddings/ queries.npy -k 10 --id-column id --memory-limit 2GB
  the ten words nearest to each word
    surefoot knn glove.txt -k 10 --metric cosine
  near-duplicates, named by the sentences that they were made from
    surefoot knn vectors.npy --metric cosine --radius 0.02 --labels texts.csv --id-column text
  the three shops nearest to each customer, in km
    surefoot knn shops.csv customers.csv -k 3 --degrees --columns lat,lon --id-column name
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA [QUERIES] (-k K | --radius R) [-o OUT] [options]"
    parser.epilog = _EPILOG
    parser.add_argument("data", metavar="DATA", help="the vectors to search")
    parser.add_argument(
        "queries",
        metavar="QUERIES",
        nargs="?",
        help="the vectors to find neighbours for; without it, each row of DATA, itself left out",
    )
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("-k", type=positive_integer, help="how many neighbours to find")
    extent.add_argument(
        "--radius",
        type=float,
        metavar="R",
        help="find every row within this distance; for inner_product, of at least this product",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        help=f"the file to write: {writers.SUFFIXES}. The default is CSV on standard output",
    )
    parser.add_argument(
        "--harness",
        choices=writers.HARNESSES,
        help="write OUT as the ground truth that this benchmark expects, whatever its name",
    )
    parser.add_argument(
        "--save-index", metavar="FILE", help="save DATA as an index, to be given as DATA later"
    )
    parser.add_argument(
        "--memory-limit",
        type=_size,
        metavar="SIZE",
        help="the most memory to take on each device, such as 500MB or 2GiB",
    )
    parser.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="search on the workers of this Dask scheduler, such as tcp://head:8786",
    )
    add_input_arguments(parser)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None or not float(match[1]):
        raise argparse.ArgumentTypeError(f"needs a size such as 500MB or 2GiB, not {text!r}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def run(args: argparse.Namespace) -> int:
    searching = args.k is not None or args.radius is not None
    output = None if args.output == "-" else args.output
    if not searching and (args.save_index is None or args.queries or args.output):
        raise BadValueError("say how many neighbours to find with -k, or how far with --radius")
    if args.radius is not None and math.isnan(args.radius):
        raise BadValueError("--radius needs a number")
    check_destinations(args, [path for path in (output, args.save_index) if path is not None])
    if args.harness and output is None:
        raise BadValueError("--harness needs a file to write, named with -o")
    by_radius = args.radius is not None
    writer = None if output is None else writers.writer_for(output, by_radius, args.harness)

    given = inputs.load(args, args.memory_limit)
    _check_extent(args, given)
    if output and writer:
        writers.check_fit(output, writer, given)
    with given.index(args.device, _limit_for_index(args, given), args.scheduler) as index:
        if args.save_index:
            with unwind_on_sigterm():
                index.save(args.save_index, labels=given.data.labels)
            say(f"saved the index as {args.save_index}")
        if not searching:
            return 0
        radius = None if args.radius is None else unscaled(args.radius, given.scale)
        # A bar would be drawn among the lines of an answer that goes to the terminal.
        found = Neighbours(index, given, args.k, radius, bool(output) or not sys.stdout.isatty())
        with closing(found.blocks):
            if output and writer:
                with unwind_on_sigterm(), replacing(output) as file:
                    writer.write(file, found)
                say(f"wrote {count(found.count, 'neighbour')} to {output}")
            else:
                writers.write_csv(sys.stdout.buffer, found)
    return 0


def _limit_for_index(args: argparse.Namespace, given: Inputs) -> int | None:
    """On the CPU, a large index leaves half to Python and to the pages of the rows."""
    limit: int | None = args.memory_limit
    in_this_process = not args.scheduler and {"auto", "all", "cpu"} & set(args.device.split(","))
    if limit is None or not in_this_process:
        return limit
    if not _WORTH_SHARING <= limit < 4 * given.data.rows.nbytes:
        return limit
    return limit // 2


def _check_extent(args: argparse.Namespace, given: Inputs) -> None:
    rows = len(given.data.rows)
    most = rows if given.queries else rows - 1
    if args.k is not None and args.k > most:
        besides = "" if given.queries else ", and a row is not its own neighbour"
        raise BadValueError(f"-k is {args.k:,}, but {args.data} has {count(rows, 'row')}{besides}")
    if args.radius is not None and args.radius < 0 and given.metric != "inner_product":
        raise BadValueError(f"--radius is {args.radius:g}, but no distance is negative")


def unscaled(radius: float, scale: float) -> float:
    """The largest distance within `radius` once scaled, so a printed distance finds its row."""
    if scale == 1 or math.isinf(radius):
        return radius
    near = radius / scale
    candidates = (np.nextafter(near, np.inf), near, np.nextafter(near, 0))
    return float(next(distance for distance in candidates if distance * scale <= radius))
