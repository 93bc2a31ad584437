"""Self-searches in few dimensions on a GPU, with the tree's build.

    python benchmarks/gpu_trees.py [--device NAME] [--points N] [CASE ...]

Through Triton the points and the answers are on the card, and otherwise on the host. Each time is
a median. Of each answer, 2,000 queries are compared bit for bit with the CPU's.
"""

import argparse

import numpy as np

import surefoot as sf
from surefoot._bench.timing import timed
from surefoot._util.arrays import to_host

CHECKED, NEIGHBOURS = 2000, 16
random = np.random.default_rng(0)


def uniform(count, dims=3):
    return random.random((count, dims), np.float32)


def surface(count):
    points = random.standard_normal((count, 3), np.float32)
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def cities(count):
    """300 of them, from 1 down to 0.01 across, of which the widest are the most crowded."""
    city = (300 * random.random((count, 1)) ** 4).astype(int)
    return 100 * np.sin(city * [1.0, 2.3, 5.1]) + random.normal(size=(count, 3)) * 0.985**city


def copies(count):
    """Half of the rows are one point."""
    return np.where(random.random((count, 1)) < 0.5, np.float32(0.25), uniform(count))


def placed(points, device):
    """On the card, if torch knows it by that name."""
    if not device.startswith(("cuda", "rocm", "xpu")):
        return points
    import torch

    return torch.from_numpy(points).to(device.replace("rocm", "cuda"))


def show(name, seconds, report, count):
    rows = f"{report.scanned * count:,.0f} rows read a query, {report.retried:,} retried"
    print(f"{name}, {count:,} points on {report.device}: {seconds * 1e3:,.1f} ms; {rows}")


def nearest(name, points, device, k=NEIGHBOURS):
    own = placed(points, device)
    seconds, found = timed(lambda: sf.knn(own, None, k, device=device), 0.3, 9)
    some = np.arange(0, len(points), len(points) // CHECKED)
    expected = sf.Index(points, device="cpu").search(points[some], k, exclude=some[:, None])
    assert all(np.array_equal(to_host(a[some]), b) for a, b in zip(found, expected, strict=True))
    show(name, seconds, found.report, len(points))
    return seconds


def within(points, device):
    own, radius = placed(points, device), (NEIGHBOURS / len(points) / (4 / 3 * np.pi)) ** (1 / 3)
    seconds, found = timed(lambda: sf.Index(own, device=device).radius(None, radius), 0.3, 9)
    first = np.arange(CHECKED)
    expected = sf.Index(points, device="cpu").radius(points[first], radius, exclude=first[:, None])
    for ours, theirs in zip(found, expected, strict=True):
        assert np.array_equal(to_host(ours[: len(theirs)]), theirs)
    show("Radius", seconds, found.report, len(points))


def growth(count, device):
    seconds, peaks = [], []
    for size in (count, 10 * count):
        points = uniform(size)
        seconds.append(nearest("Uniform", points, device))
        if (own := placed(points, device)) is not points:
            import torch

            torch.accelerator.reset_peak_memory_stats()
            sf.knn(own, None, NEIGHBOURS, device=device)
            peaks.append(torch.accelerator.max_memory_allocated() / 1e6)
        del own
    memory = f"; {peaks[0]:,.0f} and {peaks[1]:,.0f} MB on the card" if peaks else ""
    print(f"Ten times the points: {seconds[1] / seconds[0]:.1f} times the time{memory}")


CASES = {
    "growth": growth,
    "surface": lambda count, device: nearest("A sphere's surface", surface(count), device),
    "cities": lambda count, device: nearest("Cities, in float64", cities(count), device),
    "copies": lambda count, device: nearest("Copies", copies(count), device),
    "8-d": lambda count, device: nearest("8-D", uniform(count, 8), device),
    "k-100": lambda count, device: nearest("k=100", uniform(count), device, 100),
    "radius": lambda count, device: within(uniform(count), device),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--device", metavar="NAME", default=None)
    parser.add_argument("--points", metavar="N", type=int, default=1_000_000)
    args = parser.parse_args()
    for name in args.cases or CASES:
        CASES[name](args.points, args.device or sf.devices()[0].name)


if __name__ == "__main__":
    main()
