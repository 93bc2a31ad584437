"""Time exact Euclidean search beside whichever peers are installed, and check everyone's answers.

The data is uniform float32. Indexes are built before the clock starts. Where torch can reach a GPU,
the data and queries of the GPU shapes are on it beforehand, except for a device that takes only
host arrays. "wrong" is the share of the first queries whose neighbours are not float64's.
"""

import argparse
import functools
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from surefoot._bench import knn_peers
from surefoot._bench.oracle import Oracle
from surefoot._bench.table import format_table, publish
from surefoot._bench.timing import timed
from surefoot._devices import registry
from surefoot._errors import BadValueError
from surefoot._index.index import Index
from surefoot._protocols.backend import DeviceInfo
from surefoot._util.arrays import Array, to_host
from surefoot._util.settings import threads


@dataclass(frozen=True)
class Shape:
    rows: int
    dims: int
    queries: int
    k: int


SHAPES = {
    "headline": Shape(10_000_000, 100, 10_000, 100),
    "sift": Shape(1_000_000, 128, 10_000, 10),
    "embed": Shape(1_000_000, 768, 10_000, 10),
    "single": Shape(10_000_000, 100, 1, 10),
    "cpu-headline": Shape(1_000_000, 100, 2000, 100),
    "cpu-sift": Shape(1_000_000, 128, 2000, 10),
    "cpu-embed": Shape(200_000, 768, 2000, 10),
    "cpu-single": Shape(1_000_000, 128, 1, 10),
}
_SEED = 123
_CHECKED_ON_GPU, _CHECKED_ON_CPU = 500, 50
# Long enough for the last contender's threads to stop spinning.
REST_SECONDS = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        metavar="SHAPE",
        help=f"{', '.join(SHAPES)}, or ROWS,DIMS,QUERIES,K; by default those that suit the device",
    )
    parser.add_argument(
        "--device",
        action="append",
        help="may be repeated; by default the CPU for cpu-* shapes, else the best device",
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the rows by this")


def run(args: argparse.Namespace) -> int:
    shapes = {name: _shape(name, args.scale) for name in args.shapes}
    if not shapes:
        on_cpu = _devices(args.device, "")[0].kind == "cpu"
        shapes = {n: _shape(n, args.scale) for n in SHAPES if n.startswith("cpu-") == on_cpu}
    runs = (_measure(n, s, _devices(args.device, n), not args.no_peers) for n, s in shapes.items())
    results = publish(runs, _describe, args.json, knn_peers.PACKAGES, threads=threads())
    return int(any(ours["wrong"] for result in results for ours in result["surefoot"]))


def _devices(named: list[str] | None, shape: str) -> list[DeviceInfo]:
    if named:
        return [registry.open_device(name).info for name in named]
    best = None if shape.startswith("cpu-") else registry.open_best()
    return [(best or registry.open_device("cpu")).info]


def _shape(name: str, scale: float) -> Shape:
    shape = SHAPES.get(name)
    if shape is None:
        sizes = name.split(",")
        if len(sizes) != 4 or not all(size.isdecimal() and int(size) for size in sizes):
            raise BadValueError(
                f"unknown shape {name!r}; give one of {', '.join(SHAPES)}, or ROWS,DIMS,QUERIES,K"
            )
        shape = Shape(*map(int, sizes))
    if not 0 < scale < np.inf:
        raise BadValueError(f"--scale must be above 0, not {scale}")
    return replace(shape, rows=max(1, round(shape.rows * scale)))


def uniform(shape: Shape, where: str | None) -> tuple[Array, Array]:
    sizes = (shape.rows, shape.dims), (shape.queries, shape.dims)
    if where is None:
        random = np.random.default_rng(_SEED)
        return random.random(sizes[0], np.float32), random.random(sizes[1], np.float32)
    import torch

    seeded = torch.Generator(where).manual_seed(_SEED)
    data, queries = (torch.rand(size, device=where, generator=seeded) for size in sizes)
    return data, queries


def _measure(
    name: str, shape: Shape, devices: list[DeviceInfo], with_peers: bool
) -> dict[str, Any]:
    where = registry.torch_device(devices[0])
    data, queries = uniform(shape, where)
    oracle = Oracle(data, queries[: _CHECKED_ON_GPU if where else _CHECKED_ON_CPU], shape.k)
    on_host = functools.cache(lambda: (to_host(data), to_host(queries)))
    ours = []
    for device in devices:
        takes_tensors = registry.driver_of(device).torch_device(device)
        rows, asked = (data, queries) if takes_tensors else on_host()
        time.sleep(REST_SECONDS)
        ours.append(_time_ours(rows, asked, shape.k, device, oracle))
        if name == "headline" and takes_tensors:
            ours[-1]["seconds_from_host"] = _from_host(*on_host(), shape.k, device)
    peers: list[dict[str, Any]] = []
    notes = []
    chosen = (knn_peers.GPU_PEERS if where else knn_peers.CPU_PEERS) if with_peers else {}
    for peer, build in chosen.items():
        time.sleep(REST_SECONDS)
        try:
            seconds, ids = timed(build(data, queries, shape.k))
        except ImportError as error:
            notes.append(f"{peer} is not installed ({error})")
        except Exception as error:  # one peer's failure must not cost the others' figures
            notes.append(f"{peer} failed: {type(error).__name__}: {str(error)[:200]}")
        else:
            peers.append({"contender": peer, "seconds": seconds, "wrong": oracle.wrong_share(ids)})
    for entry in ours:
        entry["speedup"] = min(p["seconds"] for p in peers) / entry["seconds"] if peers else None
    return {"shape": name, **asdict(shape), "surefoot": ours, "peers": peers, "notes": notes}


def _time_ours(
    data: Array, queries: Array, k: int, device: DeviceInfo, oracle: Oracle
) -> dict[str, Any]:
    with Index(data, device=device.name, copy=False) as index:
        seconds, answer = timed(lambda: index.search(queries, k))
    wrong = oracle.wrong_share(answer.ids)
    timing = {"contender": f"surefoot, {device.name}", "seconds": seconds, "wrong": wrong}
    how = {"precision": answer.report.precision, "retried": answer.report.retried}
    return {**timing, "device": asdict(device), **how}


def _from_host(data: Array, queries: Array, k: int, device: DeviceInfo) -> float:
    return timed(lambda: Index(data, device=device.name).search(queries, k))[0]


def _describe(result: dict[str, Any]) -> str:
    rows = [
        (
            entry["contender"],
            f"{entry['seconds'] * 1e3:,.2f}",
            f"{entry['wrong']:.1%}",
            f"{entry['speedup']:.1f}x" if entry.get("speedup") else "",
        )
        for entry in (*result["surefoot"], *result["peers"])
    ]
    lines = [
        "{shape}: {rows:,} x {dims}, {queries:,} queries, k={k}".format(**result),
        format_table(("", "ms", "wrong", "against the fastest peer"), rows),
    ]
    for ours in result["surefoot"]:
        lines.append(
            "{device[name]} is {device[model]}: {precision}, {retried} retried".format(**ours)
        )
        if "seconds_from_host" in ours:
            lines.append(f"from NumPy, building the index too: {ours['seconds_from_host']:.3f} s")
    return "\n".join([*lines, *result["notes"], ""])
