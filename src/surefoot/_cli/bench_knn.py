"""Time exact search beside whichever peers are installed, and check everyone's answers.

Give shapes of uniform float32 data, or a file of vectors in any format that `surefoot knn` reads.
"ms" is the batch of queries once its time is steady, and "first" is a new index's first batch.
"wrong" is the share of the checked queries whose neighbours are not float64's, and "recall" the
share of their neighbours that are. Ties are forgiven.
"""

import argparse
import itertools
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from surefoot._bench import knn_peers, knn_problems, knn_table, recall_chart
from surefoot._bench.knn import measure
from surefoot._bench.knn_peers import Peer
from surefoot._bench.knn_problems import SHAPES, Choices, Problem, Shape, shape_named
from surefoot._bench.table import publish
from surefoot._cli import inputs
from surefoot._cli.arguments import add_reading_arguments, positive_integer
from surefoot._cli.destinations import check_destinations
from surefoot._devices import registry
from surefoot._errors import BadValueError
from surefoot._protocols.backend import DeviceInfo
from surefoot._protocols.metrics import METRICS
from surefoot._util.settings import threads
from surefoot.formats._folders import is_pattern

Job = tuple[Problem, list[DeviceInfo]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [SHAPE ... | DATA [QUERIES]] [options]"
    add = parser.add_argument
    add(
        "shapes",
        nargs="*",
        metavar="SHAPE",
        help=f"{', '.join(SHAPES)}, or ROWS,DIMS,QUERIES,K; by default those that suit the device. "
        "Or a file of vectors, and one of queries unless rows are to be held out",
    )
    add(
        "--device",
        action="append",
        help="may be repeated; by default the CPU for cpu-* shapes, else the best device",
    )
    add("--scale", type=float, default=1.0, help="multiply the rows by this; a file's are sampled")
    add("-k", type=positive_integer, help="by default the shape's, or 10")
    add(
        "--queries",
        dest="query_count",
        type=positive_integer,
        metavar="COUNT",
        help="by default the shape's, or all of QUERIES; or else 2,000 rows on the CPU and 10,000 "
        "on a GPU, but at most a tenth of DATA",
    )
    add(
        "--approximate",
        action=argparse.BooleanOptionalAction,
        help="include the peers that are slow to build: the approximate ones, and Panorama. "
        "This is the default for a file or a chart",
    )
    add("--peers", nargs="+", metavar="NAME", help="only these")
    add("--chart", metavar="FILE", help="draw speed against recall in this SVG file")
    add_reading_arguments(parser, with_labels=False)


def run(args: argparse.Namespace) -> int:
    choices = Choices(args.scale, args.query_count, args.k)
    shapes = {name: shape for name in args.shapes if (shape := shape_named(name))}
    files = [name for name in args.shapes if name not in shapes]
    _check_files(files, bool(shapes))
    args.data, args.queries = [*files, None, None][:2]
    # After a shape, the JSON may go to a device such as /dev/stderr.
    json_file = args.json if files and args.json != "-" else None
    check_destinations(args, [path for path in (args.chart, json_file) if path])
    jobs = _from_files(args, choices) if files else _from_shapes(args, shapes, choices)
    runs = itertools.starmap(partial(_measure, args), jobs)
    results = publish(runs, knn_table.describe, args.json, knn_peers.PACKAGES, threads=threads())
    if args.chart:
        Path(args.chart).write_text(recall_chart.chart(results[0], threads()), "utf-8")
    return int(any(ours["wrong"] for result in results for ours in result["surefoot"]))


def _check_files(files: list[str], with_shapes: bool) -> None:
    for name in files:
        path = inputs.split_argument(name)[0]
        if not (name == inputs.STANDARD_INPUT or os.path.exists(path) or is_pattern(path)):
            raise BadValueError(
                f"unknown shape {name!r}; give one of {', '.join(SHAPES)}, or ROWS,DIMS,QUERIES,K. "
                "There is no file of that name either"
            )
    if len(files) > 2 or (files and with_shapes):
        raise BadValueError("give either shapes, or one file of data and at most one of queries")


def _from_shapes(
    args: argparse.Namespace, shapes: dict[str, Shape], choices: Choices
) -> Iterator[Job]:
    reading = argparse.ArgumentParser()
    add_reading_arguments(reading, with_labels=False)
    for option, default in vars(reading.parse_args([])).items():
        if option != "metric" and getattr(args, option) != default:
            raise BadValueError(f"--{option.replace('_', '-')} is for a file, not for a shape")
    metric = _timeable(args.metric or "euclidean")
    if METRICS[metric].on_sphere:
        raise BadValueError(f"--metric {metric} is for a file, not for a shape")
    if not shapes:
        on_cpu = _devices(args.device)[0].kind == "cpu"
        shapes = {name: SHAPES[name] for name in SHAPES if name.startswith("cpu-") == on_cpu}
    if args.chart and len(shapes) > 1:
        raise BadValueError("--chart draws one search, so name one shape or a file")
    shapes = {name: knn_problems.adjusted(name, shape, choices) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        devices = _devices(args.device, on_cpu=name.startswith("cpu-"))
        where = registry.torch_device(devices[0])
        yield Problem(name, *knn_problems.uniform(shape, where), shape.k, metric), devices


def _from_files(args: argparse.Namespace, choices: Choices) -> Iterator[Job]:
    # What can be refused is refused before a long read.
    devices = _devices(args.device)
    _candidates(args, devices)
    _timeable(args.metric or "euclidean")
    given = inputs.load(argparse.Namespace(**{**vars(args), "device": "auto"}))
    metric, where = _timeable(given.metric), registry.torch_device(devices[0])
    queries = (_base_name(args.queries), given.queries.rows) if given.queries else None
    name, rows = _base_name(args.data), given.data.rows
    yield knn_problems.from_vectors(name, rows, queries, metric, choices, where), devices


def _base_name(argument: str) -> str:
    """A chart that is passed on should not show the user's folders."""
    return (
        "standard input" if argument == inputs.STANDARD_INPUT else Path(argument).name or argument
    )


def _timeable(metric: str) -> str:
    if METRICS[metric].measure.on_bits:
        raise BadValueError(
            f"this benchmark has no peers and no check for {metric}, a metric of bits"
        )
    return metric


def _devices(named: list[str] | None, on_cpu: bool = False) -> list[DeviceInfo]:
    if named:
        return [registry.open_device(name).info for name in named]
    best = None if on_cpu else registry.open_best()
    return [(best or registry.open_device("cpu")).info]


def _candidates(args: argparse.Namespace, devices: list[DeviceInfo]) -> dict[str, Peer]:
    if registry.torch_device(devices[0]):
        peers = knn_peers.GPU_PEERS | knn_peers.GPU_INDEXES
    else:
        peers = knn_peers.CPU_PEERS | knn_peers.CPU_INDEXES
    if unknown := set(args.peers or ()) - peers.keys():
        raise BadValueError(
            f"{min(unknown)} is no peer on {devices[0].name}: {', '.join(peers)} are"
        )
    return peers


def _measure(
    args: argparse.Namespace, problem: Problem, devices: list[DeviceInfo]
) -> dict[str, Any]:
    peers = {} if args.no_peers else _candidates(args, devices)
    trained = bool(args.data or args.chart) if args.approximate is None else args.approximate
    names = args.peers or [
        name
        for name, peer in peers.items()
        if peer.dims[0] <= problem.shape.dims <= peer.dims[1] and (trained or not peer.trained)
    ]
    return measure(problem, devices, {name: peers[name] for name in names})
