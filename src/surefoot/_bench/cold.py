"""Time a scikit-learn script under the patch, in new processes, through each route to the GPU.

The script fits NearestNeighbors(algorithm="brute") to uniform float32 rows and calls kneighbors
twice. Each route runs it with empty kernel caches, and again with what that run has cached. "auto"
has every backend that is installed. The others have only their own, and all but "triton" cannot
import torch. "wrong" is the share of the checked queries whose neighbours are not float64's.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from surefoot._bench import cold_script
from surefoot._bench.cold_script import UNPATCHED
from surefoot._bench.knn_problems import SHAPES, Shape
from surefoot._bench.oracle import Oracle
from surefoot._bench.table import format_table, publish
from surefoot._devices import registry
from surefoot._errors import BadValueError, SurefootError
from surefoot._util.settings import threads

# Where surefoot, Triton and each vendor's driver keep compiled kernels.
_CACHE_VARIABLES = (
    "SUREFOOT_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "__GL_SHADER_DISK_CACHE_PATH",
    "MESA_SHADER_CACHE_DIR",
    "AMD_COMGR_CACHE_DIR",
    "NEO_CACHE_DIR",
    "XDG_CACHE_HOME",
)
# scikit-learn needs a minute or more for all the queries.
_PEER_SHARE = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--route",
        action="append",
        choices=["auto", *(driver.name for driver in registry.gpu_drivers()), "cpu"],
        help="may be repeated; by default auto, and each backend that finds a GPU",
    )
    for name, size in asdict(SHAPES["headline"]).items():
        parser.add_argument(f"--{name}", type=int, default=size, help=f"default {size:,}")
    parser.add_argument("--repeat", type=int, default=1, help="runs with full caches (default 1)")


def run(args: argparse.Namespace) -> int:
    shape = Shape(args.rows, args.dims, args.queries, args.k)
    if min(args.repeat, *asdict(shape).values()) < 1 or shape.k > shape.rows:
        raise BadValueError("sizes and --repeat must be at least 1, and --k at most --rows")
    if importlib.util.find_spec("sklearn") is None:
        raise SurefootError("this benchmark needs scikit-learn: pip install scikit-learn")
    found = (gpu.backend for gpu in registry.every_gpu() if gpu.kind != "software")
    routes = args.route or ["auto", *dict.fromkeys(found)]
    data, queries = cold_script.uniform(shape.rows, shape.dims, shape.queries)
    oracle = Oracle(data, queries[: cold_script.CHECKED], shape.k)
    del data
    runs = [each for route in routes for each in _runs(route, shape, args.repeat, oracle)]
    result = {**asdict(shape), "runs": runs, "peer": None if args.no_peers else _peer(shape)}
    publish([result], _describe, args.json, ("scikit-learn", "pyopencl"), threads=threads())
    return int(any(each.get("error") or each["wrong"] for each in runs))


def _runs(route: str, shape: Shape, repeat: int, oracle: Oracle) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for caches in ["empty", *["full"] * repeat]:
            timed = _script(route, shape, shape.queries, dict.fromkeys(_CACHE_VARIABLES, folder))
            if "ids" in timed:
                timed["wrong"] = max(oracle.wrong_share(np.array(ids)) for ids in timed.pop("ids"))
            yield {"route": route, "caches": caches, **timed}


def _peer(shape: Shape) -> dict[str, Any]:
    count = -(-shape.queries // _PEER_SHARE)
    timed = _script(UNPATCHED, shape, count, {})
    if "error" in timed:
        return timed
    return {"queries": count, "scaled_seconds": timed["first"] * shape.queries / count}


def _script(route: str, shape: Shape, queries: int, variables: dict[str, str]) -> dict[str, Any]:
    sizes = map(str, (shape.rows, shape.dims, queries, shape.k))
    command = [sys.executable, "-m", cold_script.__name__, route, *sizes]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, check=False)
    complaints = done.stderr.decode(errors="replace")
    sys.stderr.write(complaints)
    if done.returncode:
        return {"error": (complaints.splitlines() or [f"exit status {done.returncode}"])[-1]}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _describe(result: dict[str, Any]) -> str:
    peer, steps = result["peer"] or {}, ("patch", "fit", "first", "second")
    theirs = peer.get("scaled_seconds")
    rows = [
        (
            *(each["route"], each["caches"], each["device"], "yes" if each["torch"] else "no"),
            *(f"{each[step]:.2f}" for step in steps),
            f"{each['wrong']:.0%}",
            f"{theirs / each['first']:.1f}x" if theirs and each["device"] != UNPATCHED else "",
        )
        for each in result["runs"]
        if "error" not in each
    ]
    header = ("route", "caches", "ran on", "imports torch", *steps, "wrong")
    lines = [
        "{rows:,} x {dims}, {queries:,} queries, k={k}; in seconds".format(**result),
        format_table((*header, "against scikit-learn" if theirs else ""), rows),
        *("{route} failed: {error}".format(**each) for each in result["runs"] if "error" in each),
    ]
    if any(each.get("device") == UNPATCHED for each in result["runs"]):
        lines.append("The patch leaves a job with scikit-learn if no device would be quicker")
    if theirs:
        lines.append(f"scikit-learn alone: {theirs:.2f}, scaled from {peer['queries']:,} queries")
    elif peer:
        lines.append(f"scikit-learn alone failed: {peer['error']}")
    return "\n".join([*lines, ""])
