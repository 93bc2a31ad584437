"""What a memory limit, a memory map, a second device and a second Dask worker cost or gain.

python benchmarks/scaling.py limit --device cuda:0     the headline, with and without a 1 GB limit
python benchmarks/scaling.py large --device cuda:0     100M x 100 on one card
python benchmarks/scaling.py mixed --device cuda:0,cpu each device alone, and all together
python benchmarks/scaling.py mapped                    a file of four times the limit, on the CPU
python benchmarks/scaling.py dask                      cpu-headline on one worker and on two
"""

import argparse
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import surefoot as sf
from surefoot._bench.oracle import Oracle
from surefoot._bench.timing import timed

DIMS, K = 100, 100


def uniform(rows, seed=0, out=None):
    out = np.empty((rows, DIMS), np.float32) if out is None else out
    step = 100_000

    def fill(start):
        random = np.random.default_rng([seed, start])
        random.random(dtype=np.float32, out=out[start : start + step])

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, rows, step)))
    return out


def agrees(result, expected):
    return "identical" if all(map(np.array_equal, result, expected)) else "DIFFERENT"


def card_peak():
    """Since it was last asked."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return ""
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return f"peak {peaks[0] / 1e9:.2f} GB allocated, {peaks[1] / 1e9:.2f} GB reserved"


def limit(args):
    data, queries = uniform(int(1e7 * args.scale)), uniform(10_000, 1)
    size = int(1e9 * args.scale)

    def once(memory_limit):
        return sf.knn(data, queries, K, device=args.device, memory_limit=memory_limit)

    def indexed(memory_limit, copy):
        return sf.Index(data, "euclidean", args.device, None, memory_limit, copy).search(queries, K)

    free, expected = timed(lambda: once(None))
    print(f"knn, no limit: {free:.3f} s, {card_peak()}")

    def show(name, call):
        seconds, result = timed(call)
        print(f"{name}: {seconds:.3f} s, {seconds / free:.2f}x, {agrees(result, expected)}", end="")
        print(f", {card_peak()}; {result.report.reason}")

    show(f"knn, limit {size:,}", lambda: once(size))
    with sf.configure(queues=1):
        show("the same with one queue", lambda: once(size))
    show("Index(copy=False) and search", lambda: indexed(size, False))
    show("Index(copy=True) and search", lambda: indexed(size, True))
    with sf.Index(data, device=args.device, memory_limit=4 * size, copy=False) as index:
        show(f"search alone, limit {4 * size:,}", lambda: index.search(queries, K))


def large(args):
    data, queries = uniform(int(1e8 * args.scale)), uniform(10_000, 1)
    sf.knn(data[: len(data) // 100], queries, K, device=args.device)  # compiles the kernels
    started = time.perf_counter()
    with sf.Index(data, device=args.device) as index:
        print(f"{len(data):,} rows: built from the host in {time.perf_counter() - started:.2f} s")
        seconds, result = timed(lambda: index.search(queries, K))
        print(f"searched in {seconds:.3f} s, {card_peak()}; {result.report.reason}")
    size = int(8e9 * args.scale)
    card_peak()  # so that the next is not that of the closed index
    started = time.perf_counter()
    streamed = sf.knn(data, queries, K, device=args.device, memory_limit=size)
    seconds = time.perf_counter() - started
    print(f"streamed under {size:,}: {seconds:.2f} s, {agrees(streamed, result)}, {card_peak()}")
    on_cpu = sf.knn(data, queries[:64], K, device="cpu", memory_limit=size)
    print(f"64 queries on the CPU: {agrees(on_cpu, [array[:64] for array in result])}")


def mixed(args):
    data, queries = uniform(int(2e6 * args.scale)), uniform(4000, 1)
    a = uniform(int(4096**2 * args.scale) // DIMS + 1).reshape(-1)
    side = int(np.sqrt(4096**2 * args.scale))
    a, expected = a[: side * side].reshape(side, side), None
    names = args.device.split(",")
    for device in [*names, names[1:], names] if len(names) > 2 else [*names, names]:
        with sf.Index(data, device=device) as index:
            seconds, result = timed(lambda index=index: index.search(queries, K), 0.6)
        expected = expected or result
        print(f"search on {device}: {seconds * 1e3:.1f} ms, {agrees(result, expected)}", end="; ")
        print(result.report.reason)
        seconds, (_, report) = timed(lambda d=device: sf.matmul(a, a, d, return_report=True), 1.5)
        print(f"product on {device}: {seconds * 1e3:.1f} ms; {report.reason}")


def private_bytes():
    """Linux's count of what is resident and belongs to no file."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * (int(status["RssAnon"].split()[0]) + int(status["RssShmem"].split()[0]))


def mapped(args):
    size, queries = int(1e9 * args.scale), uniform(args.queries, 1)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        path = Path(folder, "rows.npy")
        rows = 4 * size // (4 * DIMS)
        uniform(rows, out=np.lib.format.open_memmap(path, "w+", np.float32, (rows, DIMS)))
        data, peak, done = np.load(path, mmap_mode="r"), [0], threading.Event()

        def follow():
            while not done.wait(0.002):
                peak[0] = max(peak[0], private_bytes())

        before = private_bytes()
        threading.Thread(target=follow, daemon=True).start()
        started = time.perf_counter()
        with sf.Index(data, device="cpu", memory_limit=size) as index:
            result = index.search(queries, K)
        seconds = time.perf_counter() - started
        done.set()
        print(f"a file of {data.nbytes:,} bytes under a limit of {size:,}: {seconds:.2f} s")
        print(f"private memory grew by {peak[0] - before:,} to {peak[0]:,}; {result.report.reason}")
        print(f"wrong answers: {Oracle(data, queries[:16], K).wrong_share(result.ids):.0%}")


def dask(args):
    from distributed import Client, LocalCluster

    import surefoot.dask

    data, queries = uniform(int(1e6 * args.scale)), uniform(2000, 1)
    with sf.configure(threads=1), sf.Index(data, device="cpu") as index:
        seconds, expected = timed(lambda: index.search(queries, K), 1.5)
    print(f"one thread, without Dask: {seconds:.3f} s")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    times = {}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster) as client:
        for workers, replicate in ((1, None), (2, None), (2, False)):
            cluster.scale(workers)
            client.wait_for_workers(workers)
            with surefoot.dask.Index(data, device="cpu", replicate=replicate) as index:
                times[workers], result = timed(lambda index=index: index.search(queries, K), 1.5)
            print(
                f"{workers} workers: {times[workers]:.3f} s, {times[1] / times[workers]:.2f}x",
                end="",
            )
            print(f", {agrees(result, expected)}; {result.report.reason}")


def main():
    cases = {case.__name__: case for case in (limit, large, mixed, mapped, dask)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("case", choices=cases)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows and limits")
    parser.add_argument("--queries", type=int, default=2000, help="for the mapped file")
    parser.add_argument("--folder", help="where the mapped file goes")
    args = parser.parse_args()
    cases[args.case](args)


if __name__ == "__main__":
    main()
