"""2,000 mixed calls from eight threads, each checked against a plain model, with flat memory.

    python tests/soak.py [DEVICE]

The threads share one index. Each adds and removes only rows of its own, and filters its searches
to those and the shared ones, so it knows the right answer whatever the others are doing.
"""

import gc
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from support.answers import assert_identical, nearest, within

import surefoot as sf

THREADS, ROUNDS, CALLS, DIMS = 8, 5, 50, 24
SHARED = np.random.default_rng(0).normal(size=(6000, DIMS))
SLACK_MB = 64


def one_thread(index, device, seed, folder):
    random = np.random.default_rng(seed)
    rows, ids = SHARED, np.arange(len(SHARED))
    for _ in range(CALLS):
        call, queries = random.integers(5), random.normal(size=(random.integers(1, 5), DIMS))
        if call == 0:
            new = random.normal(size=(random.integers(1, 500), DIMS))
            rows, ids = np.vstack([rows, new]), np.append(ids, index.add(new))
        elif call == 1:
            gone = (ids >= len(SHARED)) & (random.random(len(ids)) < 0.5)
            index.remove(ids[gone])
            rows, ids = rows[~gone], ids[~gone]
        elif call == 2:
            assert_identical(index.search(queries, 7, ids), nearest(rows, queries, 7, ids=ids))
        elif call == 3:
            assert_identical(index.radius(queries, 5, ids), within(rows, queries, 5, ids=ids))
        else:
            index.save(folder / str(seed))
            with sf.Index.load(folder / str(seed), device) as loaded:
                assert_identical(loaded.search(queries, 7, ids), nearest(rows, queries, 7, ids=ids))
    index.remove(ids[len(SHARED) :])


def memory_mb():
    """(host, with any workers; device)."""
    gc.collect()
    me, torch = psutil.Process(), sys.modules.get("torch")
    host = sum(process.memory_info().rss for process in (me, *me.children()))
    on_card = torch.cuda.memory_allocated() if torch and torch.cuda.is_initialized() else 0
    return np.array([host, on_card]) / 2**20


def main(device="cpu"):
    levels = []
    with (
        tempfile.TemporaryDirectory() as folder,
        sf.Index(SHARED, device=device) as index,
        ThreadPoolExecutor(THREADS) as pool,
    ):
        for round_ in range(ROUNDS):
            seeds = range(round_ * THREADS, (round_ + 1) * THREADS)
            list(pool.map(lambda seed: one_thread(index, device, seed, Path(folder)), seeds))
            assert len(index) == len(SHARED)
            levels.append(memory_mb())
            print(f"{len(levels) * THREADS * CALLS} calls: host {levels[-1][0]:.0f} MB, ", end="")
            print(f"device {levels[-1][1]:.0f} MB", flush=True)
    assert (levels[-1] < levels[1] + SLACK_MB).all(), "memory grew"


if __name__ == "__main__":
    main(*sys.argv[1:])
