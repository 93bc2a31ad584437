"""k-means and duplicates beside FAISS, in CPU seconds on one thread.

    python benchmarks/clustering.py [--rows N] [--centres K ...] [--iterations I] [FILE]

Without FILE, the rows are patches of scikit-learn's two photos. Both libraries start from the same
centres, use every row and make the same number of updates.
"""

import argparse
import time

import faiss
import numpy as np
from threadpoolctl import threadpool_limits

import surefoot as sf
import surefoot.formats
from surefoot._cli.demo import photo_patches


def cpu_seconds(function):
    started = time.process_time()
    result = function()
    return time.process_time() - started, result


def show(what, ours, theirs, check):
    print(f"{what}: {ours:.2f} s; FAISS {theirs:.2f} s; {theirs / ours:.2f}x its speed; {check}")


def kmeans(rows, k, iterations):
    init = rows[np.random.default_rng(0).choice(len(rows), k, replace=False)]
    ours, result = cpu_seconds(lambda: sf.kmeans(rows, k, init=init, iterations=iterations))
    every_row = {"max_points_per_centroid": len(rows), "min_points_per_centroid": 1}
    peer = faiss.Kmeans(rows.shape[1], k, niter=result.iterations, **every_row)

    def train_and_assign():
        peer.train(rows, init_centroids=init)
        return peer.assign(rows)[0]

    theirs, distances = cpu_seconds(train_and_assign)
    ratio = result.inertia / distances.sum(dtype=np.float64)
    assert ratio < 1.02, ratio
    show(f"{k} centres, {result.iterations} updates", ours, theirs, f"inertia {ratio:.4f} of its")


def duplicates(rows):
    """At a radius that gives a tenth of the rows a neighbour. FAISS only lists the pairs."""
    r = float(np.quantile(sf.knn(rows, rows[:500], 2).distances[:, 1], 0.1))
    ours, result = cpu_seconds(lambda: sf.duplicates(rows, r))
    peer = faiss.IndexFlatL2(rows.shape[1])
    peer.add(rows)
    theirs, (offsets, _, _) = cpu_seconds(lambda: peer.range_search(rows, r * r))
    grouped = np.bincount(result.labels)[result.labels] > 1
    agreed = np.mean(grouped == (np.diff(offsets) > 1))
    assert agreed > 0.98, agreed  # FAISS rounds distances to float32
    show(f"duplicates within {r:.3g}", ours, theirs, f"{agreed:.2%} agree on having a neighbour")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--centres", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--iterations", type=int, default=25)
    args = parser.parse_args()
    rows = surefoot.formats.read(args.file).rows if args.file else photo_patches()
    rows = np.random.default_rng(0).permutation(rows)[: args.rows].astype(np.float32)
    print(f"{len(rows):,} rows of {rows.shape[1]}")
    sf.configure(device="cpu", threads=1)
    sf.kmeans(rows[:100], 2)  # imports are not timed
    sf.duplicates(rows[:100], 0)
    with threadpool_limits(1):
        for k in args.centres:
            kmeans(rows, k, args.iterations)
        duplicates(rows)


if __name__ == "__main__":
    main()
