"""Hamming beside FAISS's IndexBinaryFlat, and a Tanimoto self-search. Answers are checked.

    python benchmarks/bits.py hamming [--rows N] [--bits B ...] [--threads T] [--device D]
    python benchmarks/bits.py tanimoto [--rows N] [--bits B ...] [--device D ...]

Hamming searches random codes. Tanimoto searches made-up fingerprints, which like real ones are
sparse, clustered, of varied bit counts and heavily tied.
"""

import argparse
import time

import numpy as np

import surefoot as sf
from surefoot._bench.timing import timed

K, CHECKED = 10, 12


def fingerprints(rows, bits):
    """Each is the union of a scaffold, which it shares with a series of rows, and 1 to 4 fragments.

    A few bits, scaffolds and fragments are far commoner than the rest.
    """
    random = np.random.default_rng(0)

    def skewed(count, size, power):
        return (count * random.random(size) ** power).astype(np.intp)

    def parts(count, fewest, most):
        chosen, sizes = skewed(bits, (count, most), 2), random.integers(fewest, most + 1, count)
        chosen = np.where(np.arange(most) < sizes[:, None], chosen, chosen[:, :1])
        dense = np.zeros((count, bits), bool)
        np.put_along_axis(dense, random.permutation(bits)[chosen], True, 1)
        return np.packbits(dense, axis=1)

    scaffolds, fragments = parts(max(1, rows // 25), 8, 50), parts(2000, 3, 16)
    data, used = scaffolds[skewed(len(scaffolds), rows, 2)], skewed(len(fragments), rows, 3)
    for _ in range(4):
        data |= fragments[used]
        used = np.where(random.random(rows) < 0.65, skewed(len(fragments), rows, 3), used)
    return data


def ones(words):
    return np.bitwise_count(words).sum(-1, dtype=np.int32)


def check_tanimoto(data, result):
    """Some of the answers, against NumPy."""
    words = data.view(np.uint64)
    counts = ones(words)
    for row in np.linspace(0, len(data) - 1, CHECKED).astype(int):
        used = np.flatnonzero(words[row])
        common = ones(words[:, used] & words[row, used])
        either = counts + counts[row] - common
        distances = (either - common) / np.maximum(either, 1)
        distances[row] = np.inf
        near = np.flatnonzero(distances <= np.partition(distances, K)[K])
        near = near[np.argsort(distances[near], kind="stable")[:K]]
        assert (result.ids[row] == near).all() and (result.distances[row] == distances[near]).all()


def tanimoto(args, bits):
    data, first = fingerprints(args.rows, bits), None
    low, middle, high = np.percentile(ones(data.view(np.uint64)), [1, 50, 99])
    print(f"{args.rows:,} x {bits} bits, of which {low:.0f} to {high:.0f} are set ({middle:.0f})")
    for device in args.device:
        started = time.perf_counter()
        index = sf.Index(data, "tanimoto", device)
        built = time.perf_counter() - started
        index.search(data[:65_536], K + 1)  # compiles
        result = index.search(None, K)
        report = result.report
        if first is None:
            check_tanimoto(data, first := result)
        assert (result.ids == first.ids).all() and (result.distances == first.distances).all()
        print(
            f"{report.device}: {report.seconds:.2f} s, after {built:.2f} s to open it and build; "
            f"{report.retried / len(data):.1%} of the queries retried",
            flush=True,
        )
        index.close()


def hamming(args, bits):
    import faiss

    if args.threads:
        faiss.omp_set_num_threads(args.threads)
    random = np.random.default_rng(0)
    data, queries = (random.integers(0, 256, (n, bits // 8), np.uint8) for n in (args.rows, 1000))
    peer, index = faiss.IndexBinaryFlat(bits), sf.Index(data, "hamming", args.device[0])
    peer.add(data)
    for what, some in [("the first query", queries[:1]), ("1,000", queries), ("1", queries[:1])]:
        most = 1 if what == "the first query" else 25
        ours, result = timed(lambda some=some: index.search(some, K), 0.1, most)
        theirs, (distances, _) = timed(lambda some=some: peer.search(some, K), 0.1, most)
        assert (result.distances == distances).all()
        assert (ones(data[result.ids] ^ some[:, None]) == distances).all()
        print(
            f"{args.rows:,} x {bits} bits, {what}: {1e3 * ours:.2f} ms; "
            f"FAISS {1e3 * theirs:.2f} ms; {theirs / ours:.1f}x its speed",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("job", choices=["hamming", "tanimoto"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--bits", type=int, nargs="+", default=[1024], help="multiples of 64")
    parser.add_argument("--device", nargs="+", default=["cpu"])
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if args.threads:
        sf.configure(threads=args.threads)
    for bits in args.bits:
        {"hamming": hamming, "tanimoto": tanimoto}[args.job](args, bits)


if __name__ == "__main__":
    main()
