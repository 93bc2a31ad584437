"""`surefoot knn` writes a graph four times the size of its memory limit. Linux only.

    python benchmarks/large_graph.py [--memory-limit MB] [--suffixes npz parquet]

It fails if the whole process's peak is over the limit, or if a sample of the graph is wrong.
"""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import surefoot as sf

K, DIMENSIONS, BYTES_PER_PAIR = 400, 16, 16
COMMAND = """
import re, sys
from surefoot._cli.main import main
code = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(code)
"""


def last_ids(path, count):
    """The neighbours of the last `count` rows."""
    if path.suffix == ".parquet":
        from pyarrow.parquet import ParquetFile

        file = ParquetFile(path)
        tail = file.read_row_groups(range(file.num_row_groups)[-4:], ["neighbor"])
        return tail["neighbor"].to_numpy()[-count * K :].reshape(count, K)
    with zipfile.ZipFile(path) as archive, archive.open("ids.npy") as member:
        member.seek(-8 * count * K, 2)
        return np.frombuffer(member.read(), np.int64).reshape(count, K)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--memory-limit", type=int, default=250, metavar="MB")
    parser.add_argument("--suffixes", nargs="+", choices=["npz", "parquet"], default=["npz"])
    args = parser.parse_args()
    limit = args.memory_limit * 10**6
    shape = 4 * limit // (K * BYTES_PER_PAIR) + 1, DIMENSIONS
    rows = np.random.default_rng(0).standard_normal(shape, np.float32)
    expected = sf.knn(rows, rows[-50:], K + 1, device="reference").ids[:, 1:]
    with tempfile.TemporaryDirectory() as folder:
        np.save(data := Path(folder, "rows.npy"), rows)
        for suffix in args.suffixes:
            graph = Path(folder, f"graph.{suffix}")
            options = ["-k", str(K), "--device", "cpu", "--memory-limit", str(limit), "-o", graph]
            printed = subprocess.check_output(
                [sys.executable, "-c", COMMAND, "knn", data, *options]
            )
            peak = 1024 * int(printed)
            print(f"{suffix}: wrote {graph.stat().st_size / 1e6:,.0f} MB, peak {peak / 1e6:.0f} MB")
            if not np.array_equal(last_ids(graph, 50), expected):
                raise SystemExit("the graph is wrong")
            if peak > limit:
                raise SystemExit(f"the peak is over the limit of {args.memory_limit} MB")


if __name__ == "__main__":
    main()
