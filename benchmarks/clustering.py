"""k-means and duplicates beside FAISS on the CPU, and on a GPU beside FlashLib if it is there.

    python benchmarks/clustering.py [FILE] [--device D ...] [--rows N] [--centres K ...]

Without FILE, the rows are patches of scikit-learn's two photos. Both libraries start from the same
centres, use every row and make the same updates. On the CPU the whole call is timed. On a GPU a
round is the mean of the first few, without the upload and the packing, which a call makes once.
"""

import argparse
import time
from functools import partial
from importlib.util import find_spec

import numpy as np

import surefoot as sf
import surefoot.formats
from surefoot._cli.demo import photo_patches
from surefoot._util.arrays import to_host


def timed(function, runs=2):
    """The least time, and the last result."""
    least = np.inf
    for _ in range(runs):
        started = time.perf_counter()
        result = function()
        least = min(least, time.perf_counter() - started)
    return least, result


def show(what, ours, peer=None, theirs=None, check=""):
    beside = f"; {peer} {1e3 * theirs:,.1f} ms; {theirs / ours:.2f}x its speed" if peer else ""
    print(f"{what}: {1e3 * ours:,.1f} ms{beside}; {check}", flush=True)


def against_faiss(rows, k, iterations):
    import faiss

    run = partial(sf.kmeans, rows, k, init=rows[:k], iterations=iterations, device="cpu")
    ours, result = timed(run)
    every_row = {"max_points_per_centroid": len(rows), "min_points_per_centroid": 1}
    peer = faiss.Kmeans(rows.shape[1], k, niter=result.iterations, **every_row)

    def train_and_assign():
        peer.train(rows, init_centroids=rows[:k])
        return peer.assign(rows)[0]

    theirs, distances = timed(train_and_assign)
    ratio = result.inertia / distances.sum(dtype=np.float64)
    assert ratio < 1.02, ratio
    what = f"cpu, {k:,} centres, {result.iterations} updates"
    show(what, ours, "FAISS", theirs, f"inertia {ratio:.4f} of its")


def duplicates_against_faiss(rows):
    """At a radius that gives a tenth of the rows a neighbour. FAISS only lists the pairs."""
    import faiss

    r = float(np.quantile(sf.knn(rows, rows[:500], 2, device="cpu").distances[:, 1], 0.1))
    ours, result = timed(lambda: sf.duplicates(rows, r, device="cpu"), 1)
    peer = faiss.IndexFlatL2(rows.shape[1])
    peer.add(rows)
    theirs, (offsets, _, _) = timed(lambda: peer.range_search(rows, r * r), 1)
    grouped = np.bincount(result.labels)[result.labels] > 1
    agreed = np.mean(grouped == (np.diff(offsets) > 1))
    assert agreed > 0.98, agreed  # FAISS rounds distances to float32
    what, check = f"cpu, duplicates within {r:.3g}", f"{agreed:.2%} agree on having a neighbour"
    show(what, ours, "FAISS", theirs, check)


def flashlib_rounds(rows, k, iterations):
    """Seconds for a round in float32, and the inertia of its last centres."""
    import torch
    from flashlib import flash_kmeans

    rows = placed(rows, "cuda")

    def run():
        start = {"init_centroids": rows[None, :k].clone(), "backend": "triton"}
        centres = flash_kmeans(rows, k, max_iters=iterations, **start)[1]
        torch.cuda.synchronize()
        return centres

    seconds, centres = timed(run)
    return seconds / iterations, sf.kmeans(rows, k, init=centres, iterations=0).inertia


def placed(rows, device):
    """Triton gets its rows on the card, as FlashLib does."""
    if not device.startswith("cuda"):
        return rows
    import torch

    return torch.from_numpy(rows).cuda()


def rounds(rows, device, k, iterations, peer=None):
    """`peer` is FlashLib's seconds and inertia."""
    run = partial(sf.kmeans, placed(rows, device), k, device=device)
    whole, result = timed(partial(run, init=rows[:k], iterations=iterations))
    fixed, _ = timed(partial(run, init=rows[:k], iterations=0))
    seeded, _ = timed(partial(run, iterations=0), 1)
    centres, labels = map(to_host, result)
    assert (sf.knn(centres, rows[:500], 1, device="cpu").ids[:, 0] == labels[:500]).all()
    assert peer is None or result.inertia < 1.001 * peer[1]
    check = f"inertia {result.inertia:.9g}; {1e3 * fixed:.0f} ms for each call"
    check += f", and {1e3 * (seeded - fixed):.0f} for k-means++"
    what, each = f"{device}, a round with {k:,} centres", (whole - fixed) / result.iterations
    show(what, each, peer and "FlashLib", peer and peer[0], check)


def nearest_centres(rows, device, k):
    data = placed(rows, device)
    centres = to_host(sf.kmeans(data, k, init=rows[:k], iterations=3, device=device).centres)
    index = sf.Index(centres := centres.astype(np.float32), device=device)
    seconds, found = timed(lambda: index.search(data, 1), 4)
    assert (sf.knn(centres, rows[:500], 1, device="cpu").ids == to_host(found.ids[:500])).all()
    show(f"{device}, a search for each row's nearest of {k:,}", seconds, check="checked")


def duplicates_on(device, rows, r):
    """Some rows' groups are checked by a radius search on the CPU."""
    data = placed(rows, device)
    seconds, result = timed(lambda: sf.duplicates(data, r, "cosine", device))
    labels, keep = map(to_host, result)
    found = sf.Index(rows, "cosine", "cpu", copy=False).radius(rows[-200:], r)
    for row, near in enumerate(np.split(found.ids, found.offsets[1:-1]), len(rows) - 200):
        assert (labels[near] == labels[row]).all() and keep[row] != keep[near[near < row]].any()
    show(f"{device}, duplicates within cosine {r}", seconds, check=f"{keep.sum():,} rows kept")


def copies(device, row):
    rows = np.tile(row, (1_000_000, 1))
    seconds, result = timed(lambda: sf.duplicates(rows, 0, device=device), 1)
    assert result.keep.sum() == 1
    show(f"{device}, a million copies of one row", seconds, check="one is kept")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--device", nargs="+", default=["cpu"], help="cpu, or any GPUs")
    parser.add_argument("--rows", type=int, help="the default is 50,000, or on a GPU all")
    parser.add_argument("--centres", type=int, nargs="*")
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--radius", type=float, default=0.05, help="on a GPU, as a cosine distance")
    args = parser.parse_args()
    on_cpu = args.device == ["cpu"]
    rows = surefoot.formats.read(args.file).rows if args.file else photo_patches()
    order = np.random.default_rng(0).permutation(len(rows))[
        : args.rows or (50_000 if on_cpu else None)
    ]
    rows = rows[order].astype(np.float32, copy=False)
    print(f"{len(rows):,} rows of {rows.shape[1]}")
    for k in args.centres or ([100, 1000, 4000] if on_cpu else [1024, 16384]):
        if on_cpu:
            against_faiss(rows, k, args.iterations)
            continue
        peer = flashlib_rounds(rows, k, args.iterations) if find_spec("flashlib") else None
        for device in args.device:
            rounds(rows, device, k, args.iterations, peer)
            nearest_centres(rows, device, k)
    for device in args.device:
        duplicates_against_faiss(rows) if on_cpu else duplicates_on(device, rows, args.radius)
        copies(device, rows[0])


if __name__ == "__main__":
    main()
