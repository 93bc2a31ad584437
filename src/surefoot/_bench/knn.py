"""Time exact Euclidean search beside whichever peers are installed, and check everyone's answers.

The data is uniform float32. Indexes are built before the clock starts. Where torch can reach a GPU,
the data and queries of the GPU shapes are on it beforehand, except for a device that takes only
host arrays. "wrong" is the share of the first queries whose neighbours are not float64's.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from surefoot._arrays import Array, to_host
from surefoot._bench import knn_peers
from surefoot._bench.oracle import Oracle
from surefoot._bench.table import format_table, versions, write_json
from surefoot._bench.timing import timed
from surefoot._devices import discovery
from surefoot._errors import BadValueError
from surefoot._index.index import Index
from surefoot._protocol import DeviceInfo
from surefoot._settings import threads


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
_CHECKED_ON_GPU, _CHECKED_ON_CPU = 500, 100
# Long enough for the last contender's threads to stop spinning.
_REST_SECONDS = 0.25


@dataclass(frozen=True)
class Timing:
    contender: str
    seconds: float
    wrong: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        metavar="SHAPE",
        help=f"{', '.join(SHAPES)}, or ROWS,DIMS,QUERIES,K; by default those that suit the device",
    )
    parser.add_argument("--device", help="by default the CPU for cpu-* shapes, else the best one")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the rows by this")
    parser.add_argument("--json", metavar="FILE", help="also write the results here; - for stdout")
    parser.add_argument("--no-peers", action="store_true", help="time surefoot alone")


def run(args: argparse.Namespace) -> int:
    best = discovery.open_device(args.device or ("gpu" if _has_gpu() else "cpu")).info
    names = args.shapes or [n for n in SHAPES if n.startswith("cpu-") == (best.kind == "cpu")]
    shapes = {name: _shape(name, args.scale) for name in names}
    out = sys.stderr if args.json == "-" else sys.stdout
    results = []
    for name, shape in shapes.items():
        on_cpu = name.startswith("cpu-") and not args.device
        device = discovery.open_device("cpu").info if on_cpu else best
        result = _measure(name, shape, device, not args.no_peers)
        print(_describe(result), file=out, flush=True)
        results.append(result)
    if args.json:
        packages = versions(("surefoot", "numpy", "wgpu", *knn_peers.PACKAGES))
        write_json(args.json, {"versions": packages, "threads": threads(), "results": results})
    return int(any(result["timings"][0]["wrong"] for result in results))


def _has_gpu() -> bool:
    return any(device.kind not in ("cpu", "software") for device in discovery.devices())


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


def _torch_device(device: DeviceInfo) -> str | None:
    """Where the GPU peers can run on the same card, if anywhere."""
    same_card = [
        d for d in discovery.devices() if d.model == device.model and d.backend == "triton"
    ]
    chosen = device if device.backend == "triton" else next(iter(same_card), None)
    return chosen.name.replace("rocm", "cuda") if chosen else None


def _uniform(shape: Shape, where: str | None) -> tuple[Array, Array]:
    sizes = (shape.rows, shape.dims), (shape.queries, shape.dims)
    if where is None:
        random = np.random.default_rng(_SEED)
        return random.random(sizes[0], np.float32), random.random(sizes[1], np.float32)
    import torch

    seeded = torch.Generator(where).manual_seed(_SEED)
    data, queries = (torch.rand(size, device=where, generator=seeded) for size in sizes)
    return data, queries


def _measure(name: str, shape: Shape, device: DeviceInfo, with_peers: bool) -> dict[str, Any]:
    where = None if device.kind == "cpu" else _torch_device(device)
    data, queries = _uniform(shape, where)
    ours = (data, queries) if device.backend == "triton" else (to_host(data), to_host(queries))
    with Index(ours[0], device=device.name, copy=False) as index:
        seconds, answer = timed(lambda: index.search(ours[1], shape.k))
    oracle = Oracle(data, queries[: _CHECKED_ON_GPU if where else _CHECKED_ON_CPU], shape.k)
    timings = [Timing("surefoot", seconds, oracle.wrong_share(answer.ids))]
    notes: list[str] = []
    if with_peers:
        peers = knn_peers.GPU_PEERS if where else knn_peers.CPU_PEERS
        timings += _time_peers(peers, data, queries, shape.k, oracle, notes)
    result = {
        "shape": name,
        **asdict(shape),
        "device": asdict(device),
        "precision": answer.report.precision,
        "retried": answer.report.retried,
        "timings": [asdict(timing) for timing in timings],
        "speedup": min(t.seconds for t in timings[1:]) / seconds if timings[1:] else None,
        "notes": notes,
    }
    if name == "headline":
        result["seconds_from_host"] = _from_host(to_host(data), to_host(queries), shape.k, device)
    return result


def _time_peers(
    peers: dict[str, knn_peers.Peer],
    data: Array,
    queries: Array,
    k: int,
    oracle: Oracle,
    notes: list[str],
) -> Iterator[Timing]:
    for name, build in peers.items():
        time.sleep(_REST_SECONDS)
        try:
            seconds, ids = timed(build(data, queries, k))
        except ImportError as error:
            notes.append(f"{name} is not installed ({error})")
        except Exception as error:  # one peer's failure must not cost the others' figures
            notes.append(f"{name} failed: {type(error).__name__}: {str(error)[:200]}")
        else:
            yield Timing(name, seconds, oracle.wrong_share(ids))


def _from_host(data: Array, queries: Array, k: int, device: DeviceInfo) -> float:
    return timed(lambda: Index(data, device=device.name).search(queries, k))[0]


def _describe(result: dict[str, Any]) -> str:
    ours = result["timings"][0]["seconds"]
    rows = [
        (
            t["contender"],
            f"{t['seconds'] * 1e3:,.2f}",
            f"{t['seconds'] / ours:.1f}x",
            f"{t['wrong']:.1%}",
        )
        for t in result["timings"]
    ]
    lines = [
        "{shape}: {rows:,} x {dims}, {queries:,} queries, k={k}, on {device[name]} "
        "({device[model]}), {precision} scan, {retried} retried".format(**result),
        format_table(("", "ms", "time", "wrong"), rows),
        *result["notes"],
    ]
    if "seconds_from_host" in result:
        lines.append(f"from NumPy, building the index too: {result['seconds_from_host']:.3f} s")
    return "\n".join(lines) + "\n"
