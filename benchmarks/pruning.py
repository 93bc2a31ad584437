"""What skipping rows gains: beside trees, and beside the same index with no bounds.

    python benchmarks/pruning.py [--device NAME] [--vectors FILE] [CASE ...]

`trees` needs pykdtree, and `vectors` a file of embeddings. A GPU takes `patches`, `clusters`,
`uniform` and `vectors`; gpu_trees.py times its trees. Each time is a median, but a first call's.
Answers are compared bit for bit with the scan of all rows, or to 1e-5 with a tree's.
"""

import argparse
import os
import statistics
import time
import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
from scipy.spatial import cKDTree
from sklearn.neighbors import NearestNeighbors

import surefoot as sf
import surefoot.sklearn
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._bench.timing import timed, timed_once
from surefoot._cli.demo import photo_patches
from surefoot._devices import registry
from surefoot._devices.device import Device
from surefoot._search import segment
from surefoot._util.settings import threads
from surefoot.formats import read

POINTS, QUERIES, WARM_UP = 1_000_000, 2000, 6
GPU_QUERIES, HOST_QUERIES = 10_000, 100_000
random = np.random.default_rng(0)


def in_turn(*calls, rounds=5):
    """Each call's median seconds, and its last result."""
    seconds, results = [[] for _ in calls], [None] * len(calls)
    for _ in range(rounds):
        for i, call in enumerate(calls):
            results[i], started = None, time.perf_counter()
            results[i] = call()
            seconds[i].append(time.perf_counter() - started)
    return [statistics.median(each) for each in seconds], results


def scans_only():
    backend = CpuBackend()
    limits = backend.limits
    backend.limits = lambda *shape: replace(limits(*shape), tree_rows=0, prunes=False)
    return Device(registry.cpu_info(), backend)


def beside_trees(dims, k=16):
    """Self-searches, with the build. The peers find each point itself too."""
    from pykdtree.kdtree import KDTree

    points = random.random((POINTS, dims), np.float32)
    radius = (k / POINTS / {2: np.pi, 3: 4 / 3 * np.pi}[dims]) ** (1 / dims)

    def tree():
        return cKDTree(points, balanced_tree=False, compact_nodes=False)

    ours, found = timed(lambda: sf.Index(points, device="cpu").search(None, k), 2)
    scipy, theirs = timed(lambda: tree().query(points, k + 1, workers=threads()))
    pykdtree = timed(lambda: KDTree(points).query(points, k + 1))[0]
    np.testing.assert_allclose(found.distances, theirs[0][:, 1:], 1e-5)
    print(
        f"{dims}-D, k={k}: {ours:.2f} s; cKDTree {scipy:.2f}, pykdtree {pykdtree:.2f}; "
        f"{min(scipy, pykdtree) / ours:.1f}x"
    )
    del found, theirs
    ours, found = timed(lambda: sf.Index(points, device="cpu").radius(None, radius), 2)
    # Of cKDTree's ways, this is the quickest. It gives each pair once, unsorted, with no distance.
    pairs, theirs = timed(lambda: tree().query_pairs(radius, output_type="ndarray"), 2)
    assert abs(len(found.ids) / (2 * len(theirs)) - 1) < 1e-5
    (lists,), _ = in_turn(
        lambda: tree().query_ball_point(points, radius, workers=threads()), rounds=1
    )
    print(
        f"{dims}-D, radius: {ours:.2f} s; cKDTree's query_ball_point {lists:.2f}, "
        f"{lists / ours:.1f}x; its query_pairs {pairs:.2f}, {pairs / ours:.1f}x"
    )


def estimators():
    points = random.random((POINTS, 3))
    ours, found = timed(lambda: surefoot.sklearn.NearestNeighbors().fit(points).kneighbors())
    (theirs,), (expected,) = in_turn(
        lambda: NearestNeighbors(n_jobs=threads()).fit(points).kneighbors(), rounds=1
    )
    np.testing.assert_allclose(found[0], expected[0], 1e-5)
    print(
        f"NearestNeighbors in 3-D: {ours:.2f} s; scikit-learn's {theirs:.2f}; {theirs / ours:.1f}x"
    )


def growth():
    """The time in the program itself leaves out the system's, which is mostly for new pages."""
    figures = []
    for count in (POINTS, 10 * POINTS):
        points = random.random((count, 3), np.float32)

        def search(points=points):
            started = os.times().user
            sf.Index(points, device="cpu").search(None, 16)
            return os.times().user - started

        tracemalloc.start()
        figures.append((*timed(search, 10, 5), tracemalloc.get_traced_memory()[1] / 1e6))
        tracemalloc.stop()
        print(
            "{:,} points in 3-D, k=16: {:.2f} s, {:.2f} in the program, {:,.0f} MB".format(
                count, *figures[-1]
            )
        )
    print(
        "Ten times the points: {:.1f}, {:.1f} and {:.1f} times those".format(
            *np.divide(*figures[::-1])
        )
    )


def beside_scans(name, rows, k=10):
    held_out = random.choice(len(rows), QUERIES, replace=False)
    data, queries = np.delete(rows, held_out, axis=0), rows[held_out]
    builds, indexes = in_turn(
        *(lambda d=d: sf.Index(data, device=d, copy=False) for d in ("cpu", scans_only())), rounds=3
    )
    searches = [lambda index=index: index.search(queries, k) for index in indexes]
    firsts = np.sum([in_turn(*searches, rounds=1)[0] for _ in range(WARM_UP)], axis=0)
    (ours, plain), (found, expected) = in_turn(*searches, rounds=7)
    assert all(map(np.array_equal, found, expected))
    singles, _ = in_turn(
        *(lambda i=i: [i.search(q[None], k) for q in queries[:100]] for i in indexes), rounds=3
    )
    print(
        f"{name}, {len(data):,} x {data.shape[1]}: {ours * 1e3:,.0f} ms, {plain / ours:.2f}x; "
        f"one query {singles[0] * 10:.2f} ms, {singles[1] / singles[0]:.2f}x; "
        f"the first {WARM_UP} calls {firsts[1] / firsts[0]:.2f}x; "
        f"the build {builds[1] / builds[0]:.2f}x; "
        f"{found.report.scanned:.1%} scanned"
    )


def beside_scans_on_gpu(device, name, rows, many_k=10):
    """A long call, the first on its index, and then batches for k=10.

    Through Triton the rows are on the card, and the long call is a self-search.
    """
    held_out = random.choice(len(rows), GPU_QUERIES, replace=False)
    data, queries = np.delete(rows, held_out, axis=0), rows[held_out]
    many, words = data[:HOST_QUERIES], f"{HOST_QUERIES:,} queries"
    if where := registry.torch_device(registry.open_device(device).info):
        import torch

        data, queries = (torch.from_numpy(each).to(where) for each in (data, queries))
        many, words = None, "self-search"

    def build(fewest_rows):
        with mock.patch.object(segment, "FEWEST_ROWS", fewest_rows):
            return sf.Index(data, device=device, copy=False)

    def measure(fewest_rows):
        with build(fewest_rows) as index:  # this one waits for the compiler
            for _ in range(WARM_UP):
                if index.search(many, many_k).report.scanned < 1 or fewest_rows == np.inf:
                    break
            index.search(queries, 10)
        building, index = timed(lambda: build(fewest_rows), most=3)
        first, found = timed_once(lambda: index.search(many, many_k))
        for _ in range(WARM_UP * (fewest_rows < np.inf)):
            found = found if found.report.scanned < 1 else index.search(many, many_k)
        later, found = timed(lambda: index.search(many, many_k), 0.5, 3)
        batch, answer = timed(lambda: index.search(queries, 10), 0.3)
        return np.array([building, first, later, batch]) * 1e3, found, answer

    (ours, *found), (plain, *expected) = measure(segment.FEWEST_ROWS), measure(np.inf)
    assert all(
        (a == b).all()
        for pair in zip(found, expected, strict=True)
        for a, b in zip(*pair, strict=True)
    )
    assert expected[0].report.scanned == 1
    print(f"{name}, {len(data):,} x {data.shape[1]}, on {device}:")
    labels = "the build", f"the first {words}", f"a later {words}", f"{GPU_QUERIES:,} queries"
    notes = ["", "", *(f"; {r.report.precision}, {r.report.scanned:.1%} scanned" for r in found)]
    for label, mine, theirs, note in zip(labels, ours, plain, notes, strict=True):
        print(f"  {label}: {mine:,.2f} ms against {theirs:,.2f}, {theirs / mine:.2f}x{note}")


def clusters():
    rows = random.standard_normal((POINTS, 50), np.float32)
    rows += 2 * random.standard_normal((40, 50), np.float32)[random.integers(40, size=POINTS)]
    return rows / np.sqrt(np.arange(1, 51, dtype=np.float32))


def main():
    def beside(name, rows, many_k=10):
        if args.device == "cpu":
            beside_scans(name, rows)
        else:
            beside_scans_on_gpu(args.device, name, rows, many_k)

    cases = {
        "trees-2d": lambda: beside_trees(2),
        "trees-3d": lambda: beside_trees(3),
        "estimators": estimators,
        "growth": growth,
        "patches": lambda: beside("Photo patches", photo_patches()),
        "clusters": lambda: beside("40 clusters", clusters()),
        "uniform": lambda: beside("Uniform", random.random((500_000, 100), np.float32)),
        "uniform-8d": lambda: beside("Uniform", random.random((POINTS, 8), np.float32)),
        "vectors": lambda: beside("Vectors", np.array(read(args.vectors).rows), 15),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--vectors", metavar="FILE")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    usual = list(cases) if args.device == "cpu" else ["patches", "clusters", "uniform", "vectors"]
    for name in args.cases or [name for name in usual if args.vectors or name != "vectors"]:
        cases[name]()


if __name__ == "__main__":
    main()
