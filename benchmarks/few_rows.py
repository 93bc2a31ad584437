"""Many queries against few rows, from and to host arrays, on each device beside the CPU.

    python benchmarks/few_rows.py opencl:0 wgpu:0 [--queries 1000000] [-k 1 10]

Times are of a repeated search, in ms, with the scan that ran. Answers must equal the CPU's.
"""

import argparse
import itertools

import numpy as np

import surefoot as sf
from surefoot._bench.timing import timed

BUDGET = 0.02


def compare(devices, rows, queries, k):
    cells, expected = [], None
    for device in ("cpu", *devices):
        index = sf.Index(rows, device=device)
        seconds, found = timed(lambda index=index: index.search(queries, k), BUDGET)
        expected = expected or found
        assert all(map(np.array_equal, found, expected)), f"{device} differs from the CPU"
        where = " on the host" * ("on the host" in found.report.reason)
        cells.append(f"{device} {seconds * 1e3:8,.1f} {found.report.precision + where:19}")
    return " ".join(cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("devices", nargs="+")
    parser.add_argument("--queries", type=int, default=32_000)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 1000, 10_000])
    parser.add_argument("--dims", type=int, nargs="+", default=[16, 128])
    parser.add_argument("-k", type=int, nargs="+", default=[1, 10, 100])
    args = parser.parse_args()
    random = np.random.default_rng(0)
    for dims in args.dims:
        queries = random.standard_normal((args.queries, dims), np.float32)
        for count, k in itertools.product(args.rows, args.k):
            times = compare(args.devices, random.standard_normal((count, dims), "f"), queries, k)
            print(f"{count:6,} x {dims:3}, k={k:<3} {times}", flush=True)


if __name__ == "__main__":
    main()
