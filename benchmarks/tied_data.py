"""Data on which most rows tie in a scan, on each device beside the CPU and torch's float32.

    python benchmarks/tied_data.py cuda:0 opencl:0 wgpu:0 [--cases tf_idf]

Times are of a repeated search, in ms, with the scan that ran. Answers must equal the CPU's.
torch and a `cuda` device are given tensors on the card. `cpu_shapes.py` has the same data.
"""

import argparse
from typing import NamedTuple

import numpy as np

import surefoot as sf
from surefoot._bench.timing import timed
from surefoot._util.arrays import to_host

BUDGET, K = 0.05, 10
random = np.random.default_rng(0)


class Case(NamedTuple):
    rows: np.ndarray
    queries: np.ndarray
    metric: str = "euclidean"
    radius: float | None = None


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def tf_idf():
    """Documents of about 30 words and queries of two, so most rows tie at a product of 0."""
    queries, rows = np.zeros((500, 3000), np.float32), np.zeros((10_000, 3000), np.float32)
    queries[np.arange(500)[:, None], random.integers(3000, size=(500, 2))] = 1
    columns = (3000 ** random.random((len(rows), 30)) ** 5).astype(int) - 1
    rows[np.arange(len(rows))[:, None], columns] = np.log(3 + columns)
    return Case(unit(rows), unit(queries), "cosine")


def marks():
    rows = random.standard_normal((41_000, 128), np.float32)
    rows[::100, 5] = -3.4e38
    return Case(rows[:40_000], rows[39_000:])


def copies():
    rows = unit(random.standard_normal((5080, 384), np.float32))
    rows[3080:] = rows[0]
    return Case(rows, rows, radius=0.5)


def on_the_card(case, device):
    import torch

    rows, queries = (torch.from_numpy(each).to(device) for each in case[:2])
    return case._replace(rows=rows, queries=queries)


def ours(case, device):
    index = sf.Index(case.rows, case.metric, device)
    if case.radius:
        return lambda: index.radius(case.queries, case.radius)
    return lambda: index.search(case.queries, K)


def torchs(case):
    """Its radius search does not sort."""
    rows, queries, _, radius = case
    squares = rows.square().sum(1)

    def search():
        keys = squares.addmm(queries, rows.T, alpha=-2)
        if not radius:
            return keys.topk(K, largest=False)
        keys += queries.square().sum(1, keepdim=True)
        pairs = (keys <= radius**2).nonzero(as_tuple=True)
        return keys[pairs], pairs

    return search


def compare(case, devices):
    cells, expected = [], None
    for device in ("cpu", *devices):
        is_torchs = device.startswith("cuda")
        given = on_the_card(case, device) if is_torchs else case
        seconds, found = timed(ours(given, device), BUDGET)
        expected = expected or found
        assert all(map(np.array_equal, map(to_host, found), expected)), f"{device} differs"
        cells.append(f"{device} {seconds * 1e3:,.1f} {found.report.precision}")
        if is_torchs:
            cells.append(f"torch {timed(torchs(given), BUDGET)[0] * 1e3:,.1f}")
    return "; ".join(cells)


CASES = {make.__name__: make for make in (tf_idf, marks, copies)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("devices", nargs="+")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    for name in args.cases:
        print(f"{name}: {compare(CASES[name](), args.devices)}", flush=True)
