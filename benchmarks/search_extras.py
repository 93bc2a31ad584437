"""The figures of search that `surefoot bench knn` does not give.

    python benchmarks/search_extras.py DEVICE [PART ...]

Each line is a ratio within this run. On a GPU the data is on the card beforehand.
"""

import argparse
import os
import subprocess
import sys
from functools import partial

import numpy as np

import surefoot as sf
from surefoot._bench.knn_peers import CPU_PEERS, GPU_PEERS
from surefoot._bench.oracle import Oracle
from surefoot._bench.timing import timed
from surefoot._util.arrays import to_host


def uniform(device, rows, dims, seed=0):
    if device.startswith(("cpu", "wgpu")):
        return np.random.default_rng(seed).random((rows, dims), np.float32)
    import torch

    return torch.rand(
        rows, dims, device=device, generator=torch.Generator(device).manual_seed(seed)
    )


def sift(device):
    queries = 2000 if device == "cpu" else 10_000
    return uniform(device, 1_000_000, 128), uniform(device, queries, 128, 1)


def show(what, ours, other, against):
    print(
        f"{what}: {ours * 1e3:,.3f} ms; {against}: {other * 1e3:,.3f} ms; ratio {ours / other:.2f}"
    )


def radius_and_filter(device):
    data, queries = sift(device)
    index = sf.Index(data, device=device, copy=False)
    plain, result = timed(lambda: index.search(queries, 10), 0.3)
    r = float(np.median(to_host(result.distances[:, -1])))
    r = float(np.sort(to_host(index.radius(queries, r).distances))[10 * len(queries)])
    seconds, found = timed(lambda: index.radius(queries, r), 0.3)
    show(f"radius, {len(found.ids):,} pairs", seconds, plain, "k=10")
    mask = np.random.default_rng(0).random(len(data)) < 0.01
    seconds, found = timed(lambda: index.search(queries, 10, allow=mask), 0.3)
    assert mask[to_host(found.ids)].all()
    show("1% filter", seconds, plain, "no filter")


def groups(device):
    """1,500 labels, each a cluster, so that a query's own label holds its nearest rows."""
    data, queries = sift(device)
    labels, centres = np.arange(len(data)) % 1500, uniform(device, 1500, 128, 2)
    own = labels[: len(queries)]
    data, queries = data + centres[labels], queries + centres[own]
    index = sf.Index(data, device=device, copy=False, groups=labels)
    plain, nearest = timed(lambda: index.search(queries, 10), 0.3)
    for name in ("not_in_group", "in_group"):
        seconds, found = timed(partial(index.search, queries, 10, **{name: own}), 0.3)
        for i in (0, len(queries) - 1):
            allow = (labels == own[i]) == (name == "in_group")
            assert (index.search(queries[i : i + 1], 10, allow).ids[0] == found.ids[i]).all()
        show(f"{name}, 1,500 labels", seconds, plain, "no filter")
    seconds, found = timed(lambda: index.search(queries, 10, exclude=nearest.ids), 0.3)
    assert (index.search(queries, 20).ids[:, 10:] == found.ids).all()
    show("exclude, the 10 nearest", seconds, plain, "no filter")


def growth(device):
    rows, count = (200_000, 1000) if device == "cpu" else (1_000_000, 10_000)
    data, queries = uniform(device, 10 * rows, 100), uniform(device, 10 * count, 100, 1)
    small, large = (sf.Index(d, device=device, copy=False) for d in (data[:rows], data))
    base = timed(lambda: small.search(queries[:count], 10), 3)[0]
    against = f"{rows:,} rows, {count:,} queries"
    show("10x the rows", timed(lambda: large.search(queries[:count], 10), 0.3)[0], base, against)
    show("10x the queries", timed(lambda: small.search(queries, 10), 0.3)[0], base, against)


def manhattan(device):
    import faiss
    from sklearn.neighbors import NearestNeighbors

    data, queries = uniform("cpu", 200_000, 128), uniform("cpu", 500, 128, 1)
    index = sf.Index(data, "manhattan", device)
    ours, result = timed(lambda: index.search(queries, 10), 0.3)
    flat = faiss.IndexFlat(128, faiss.METRIC_L1)
    flat.add(data)
    show("manhattan", ours, timed(lambda: flat.search(queries, 10), 0.1)[0], "FAISS")
    model = NearestNeighbors(n_neighbors=10, algorithm="brute", metric="manhattan").fit(data)
    seconds, (distances, _) = timed(lambda: model.kneighbors(queries), 0.1)
    np.testing.assert_allclose(result.distances, distances, rtol=1e-6)
    show("manhattan", ours, seconds, "scikit-learn")


def one_off(device):
    data, queries = uniform("cpu", 1_000_000, 100), uniform("cpu", 100, 100, 1)
    ours = timed(lambda: sf.Index(data, device=device).search(queries, 10))[0]
    theirs = timed(lambda: CPU_PEERS["scikit-learn"](data, queries, 10)())[0]
    show("build 1M x 100 and search 100 queries", ours, theirs, "scikit-learn")


def tiny(device):
    data, query = uniform("cpu", 1000, 16), uniform("cpu", 1, 16, 1)
    index = sf.Index(data, device=device)
    calls = lambda: index.search(query, 10), CPU_PEERS["FAISS"](data, query, 10)
    turns = [[timed(call, 0.01, 1000)[0] for call in calls] for _ in range(50)]
    show("1,000 x 16, one query", *np.median(turns, axis=0), "FAISS")


def small(device):
    """A host's speed drifts, so surefoot and torch take turns."""
    for rows, dims, count, k in [
        (100_000, 384, 1, 10),
        (10_000, 384, 100, 10),
        (1_000_000, 128, 32, 10),
        (1_000_000, 128, 1, 1000),
        (1_000_000, 128, 1, 10_000),
        (1_000_000, 128, 32, 1000),
    ]:
        data, queries = uniform(device, rows, dims), uniform(device, count, dims, 1)
        index = sf.Index(data, device=device, copy=False)
        calls = partial(index.search, queries, k), GPU_PEERS["torch"](data, queries, k)
        turns = [[timed(call, 0.02, 1000)[0] for call in calls] for _ in range(9)]
        assert Oracle(data, queries[:2], k).wrong_share(calls[0]().ids[:2]) == 0
        show(f"{rows:,} x {dims}, {count} queries, k={k:,}", *np.median(turns, axis=0), "torch")


def self_search(device):
    """Peers get a tenth of the rows as queries, and their time is multiplied by ten."""
    data = uniform(device, 1_000_000, 128)
    index = sf.Index(data, device=device, copy=False)
    ours, result = timed(lambda: index.search(None, 10), 0.1)
    with_self = np.c_[np.arange(100), to_host(result.ids[:100])]
    assert Oracle(data, data[:100], 11).wrong_share(with_self) == 0
    for name in ("torch", "FlashLib fp16"):
        theirs = timed(GPU_PEERS[name](data, data[:100_000], 11), 0.1)[0]
        show("self-search of 1M x 128", ours, 10 * theirs, name)


_FIRST_ANSWER = """
import sys, time, torch
data = torch.rand(100_003, int(sys.argv[2]), device=sys.argv[1])
started = time.perf_counter()
import surefoot as sf
sf.knn(data, data[:1001], int(sys.argv[3])).ids.cpu()
print(time.perf_counter() - started)
"""


def first_answer(device):
    """From a tensor on the card to an answer, in a new process, and what that compiles."""
    from triton import knobs

    for dims, k in [(100, 10), (117, 23)]:
        before = len(os.listdir(knobs.cache.dir))
        command = [sys.executable, "-c", _FIRST_ANSWER, device, str(dims), str(k)]
        seconds = float(subprocess.run(command, capture_output=True, check=True).stdout)
        added = len(os.listdir(knobs.cache.dir)) - before
        print(f"first answer, {dims} dimensions, k={k}: {seconds:.2f} s; {added} kernels compiled")


CPU_PARTS = [radius_and_filter, groups, growth, manhattan, one_off, tiny]
GPU_PARTS = [radius_and_filter, groups, growth, small, self_search, first_answer]


def main():
    parts = {part.__name__: part for part in CPU_PARTS + GPU_PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    args = parser.parse_args()
    usual = CPU_PARTS if args.device.startswith(("cpu", "wgpu")) else GPU_PARTS
    for part in [parts[name] for name in args.parts] or usual:
        part(args.device)


if __name__ == "__main__":
    main()
