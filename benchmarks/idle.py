"""A card's load, power and memory: before opening, with an index idle, and after release.

It needs the card to itself:

    python benchmarks/idle.py wgpu:0
"""

import argparse
import time
from pathlib import Path

import numpy as np
import psutil

import surefoot as sf
from surefoot._doctor import telemetry

# NVML averages load and power over as much as a second.
SETTLE_SECONDS = 1.5


def cpu_seconds(workers):
    """From Linux's count of nanoseconds. In ticks of 10 ms, one would be a quarter of a percent."""
    threads = [task for w in workers for task in Path(f"/proc/{w.pid}/task").iterdir()]
    nanoseconds = sum(int((task / "schedstat").read_text().split()[0]) for task in threads)
    return nanoseconds / 1e9 + time.process_time()


def measure(label, card, seconds):
    time.sleep(SETTLE_SECONDS)
    workers = psutil.Process().children(recursive=True)
    before = cpu_seconds(workers)
    time.sleep(seconds)  # in one piece, so that taking samples is not counted as CPU use
    share = (cpu_seconds(workers) - before) / seconds
    readings = []
    for _ in range(5):
        readings.append(card.read())
        time.sleep(0.05)
    _, loads, watts, used = np.array(readings, float).T  # NaN where it cannot be read
    print(
        f"{label:<20} load {loads.max():3.0f}%  {np.median(watts[1:]):6.1f} W  "
        f"{used[-1] / 2**20:6.0f} MiB  CPU {share:.2%} of a core  "
        f"workers {len(workers)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--seconds", type=float, default=5.0, help="of each idle measurement")
    parser.add_argument(
        "--vendor", default="NVIDIA", help="or AMD or Intel; its first card is read"
    )
    args = parser.parse_args()
    card = telemetry.meters(args.vendor)[0]
    rows = np.random.default_rng(0).random((1_000_000, 100), np.float32)
    print(f"{args.device}, read through {card.card.source}, {len(rows):,} x 100")

    measure("before opening", card, 0.5)
    idle_timeout = SETTLE_SECONDS + args.seconds + 1
    with sf.configure(isolate=True, queues=1, idle_timeout=idle_timeout):
        index = sf.Index(rows, device=args.device)
        first = index.search(rows[:100], 10)
        measure("index loaded, idle", card, args.seconds)
        time.sleep(1)
        measure("after idle release", card, args.seconds / 2)
        again = index.search(rows[:100], 10)
    same = all(map(np.array_equal, first, again))
    print(f"the next search took {again.report.seconds:.2f} s; the same answers: {same}")
    index.close()
    measure("after close()", card, 0.5)


if __name__ == "__main__":
    main()
