"""Time and peak memory of `surefoot.formats.read` at 100,000 and 1,000,000 rows.

    python benchmarks/read_scaling.py [--dimensions 16] [--formats csv npy ...]
    python benchmarks/read_scaling.py --shards [--memory-limit 500]

Each file is read in a fresh process, which then sums the values so that a mapped file's pages are
touched too. Time is that process's CPU time, which other work on the machine disturbs least.
Memory is how far its peak resident size rose; it includes mapped pages, which the system can drop.

With --shards, `surefoot knn` searches 20 and then 200 Parquet shards, which together are four times
its memory limit. It fails if an answer is wrong or the whole process's peak is over the limit.
"""

import argparse
import contextlib
import importlib
import io
import json
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import surefoot as sf
from surefoot._cli.main import main as command_line
from surefoot.formats import read

SIZES = (100_000, 1_000_000)


def write_lines(path, rows, header, label, delimiter, mark="."):
    template = delimiter.join([label, *["%.6f"] * rows.shape[1]]) + "\n"
    with path.open("w") as file:
        file.write(header)
        for number, row in enumerate(rows):
            file.write((template % (number, *row.tolist())).replace(".", mark))


def write_csv(path, rows, delimiter=",", mark="."):
    names = ["name", *(f"x{column}" for column in range(rows.shape[1]))]
    write_lines(path, rows, delimiter.join(names) + "\n", "row%d", delimiter, mark)


def write_word2vec(path, rows):
    body = b"".join(b"w%d %b" % (number, row.tobytes()) for number, row in enumerate(rows))
    path.write_bytes(b"%d %d\n%b" % (*rows.shape, body))


def write_hdf5(path, rows):
    import h5py

    with h5py.File(path, "w") as file:
        file.create_dataset("train", data=rows, compression="gzip")


def write_parquet(path, rows, **options):
    import pyarrow as pa
    from pyarrow import parquet

    column = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
    parquet.write_table(pa.table({"vector": column}), path, **options)


def write_json_lines(path, rows):
    with path.open("w") as file:
        for row in rows:
            file.write(json.dumps({"vector": row.astype(float).round(6).tolist()}) + "\n")


def write_safetensors(path, rows):
    from safetensors.numpy import save_file

    save_file({"vectors": rows}, path)


def write_fvecs(path, rows):
    np.insert(rows.view(np.int32), 0, rows.shape[1], axis=1).tofile(path)


def write_fbin(path, rows):
    path.write_bytes(struct.pack("<II", *rows.shape) + rows.tobytes())


# Name: (suffix, writer, a library whose import is not part of the reading).
FORMATS = {
    "npy": (".npy", np.save, None),
    "npz-compressed": (".npz", np.savez_compressed, None),
    "fvecs": (".fvecs", write_fvecs, None),
    "fbin": (".fbin", write_fbin, None),
    "hdf5-gzip": (".hdf5", write_hdf5, "h5py"),
    "parquet": (".parquet", write_parquet, "pyarrow.parquet"),
    "safetensors": (".safetensors", write_safetensors, "safetensors"),
    "json-lines": (".jsonl", write_json_lines, None),
    "word2vec": (".bin", write_word2vec, None),
    "glove": (".txt", lambda path, rows: write_lines(path, rows, "", "w%d", " "), None),
    "csv": (".csv", write_csv, None),
    "csv-decimal-comma": (".csv", lambda path, rows: write_csv(path, rows, ";", ","), None),
}


def peak_bytes():
    # Linux's ru_maxrss starts from the parent's peak, which would hide a small read.
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(name, path):
    if library := FORMATS[name][2]:
        importlib.import_module(library)
    before, start = peak_bytes(), time.process_time()
    rows = read(path).rows
    total = float(rows.sum(dtype=np.float64))
    print(json.dumps([time.process_time() - start, peak_bytes() - before, len(rows), total]))


def measure_search(*arguments):
    """After a search of the queries themselves, which imports and starts all that is needed."""
    data, queries, output, limit = arguments
    options = [queries, "-k", "10", "--device", "cpu", "-o", output, "--memory-limit", limit]
    importlib.import_module("pyarrow.parquet")
    with contextlib.redirect_stderr(io.StringIO()):
        command_line(["knn", queries, *options])
    start = time.process_time()
    if code := command_line(["knn", data, *options]):
        raise SystemExit(code)
    print(json.dumps([time.process_time() - start, peak_bytes()]))


def search_shards(limit, dimensions=384):
    height = 4 * limit // (200 * 4 * dimensions) + 1
    random = np.random.default_rng(0)
    queries = random.standard_normal((100, dimensions), np.float32)
    print("| Shards | Rows, MB | CPU seconds | Peak memory, MB |\n|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        shards, asked, answer = (Path(folder, name) for name in ("shards", "q.npy", "a.npz"))
        shards.mkdir()
        np.save(asked, queries)
        distances, ids = [], []
        for count in range(1, 201):
            rows = random.standard_normal((height, dimensions), np.float32)
            write_parquet(shards / f"part-{count}.parquet", rows, use_dictionary=False)
            nearest = sf.knn(rows, queries, 10, device="cpu")
            distances.append(nearest.distances)
            ids.append(nearest.ids + (count - 1) * height)
            if count not in (20, 200):
                continue
            command = [sys.executable, __file__, "--search", shards, asked, answer, str(limit)]
            seconds, peak = json.loads(subprocess.check_output(command))
            print(
                f"| {count} | {count * rows.nbytes / 1e6:.0f} | {seconds:.2f} | {peak / 1e6:.0f} |"
            )
            order = np.hstack(distances).argsort(axis=1, kind="stable")[:, :10]
            with np.load(answer) as found:
                if not np.array_equal(found["ids"], np.take_along_axis(np.hstack(ids), order, 1)):
                    raise SystemExit("the neighbours are not those of the shards one by one")
            if peak > limit:
                raise SystemExit(f"the peak is over the limit of {limit / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dimensions", type=int, default=16)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--shards", action="store_true")
    parser.add_argument("--memory-limit", type=int, default=500, metavar="MB")
    parser.add_argument("--search", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.search:
        return measure_search(*args.search)
    if args.shards:
        return search_shards(args.memory_limit * 10**6)
    if args.measure:
        return measure(*args.measure)

    print("| Format | Rows | File, MB | CPU seconds | Peak memory, MB |\n|---|--:|--:|--:|--:|")
    for name in args.formats:
        suffix, write, _ = FORMATS[name]
        for size in SIZES:
            rows = np.random.default_rng(0).random((size, args.dimensions), np.float32)
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"vectors{suffix}")
                write(path, rows)
                command = [sys.executable, __file__, "--measure", name, path]
                seconds, memory, count, total = json.loads(subprocess.check_output(command))
                megabytes = path.stat().st_size / 1e6
            if count != size or not np.isclose(total, rows.sum(dtype=np.float64), rtol=1e-6):
                raise SystemExit(f"{name} was misread")
            print(f"| {name} | {size:,} | {megabytes:.0f} | {seconds:.3f} | {memory / 1e6:.0f} |")
            sys.stdout.flush()


if __name__ == "__main__":
    main()
