"""Batches of point clouds against `torch.cdist` and `topk`, with the answers checked.

python benchmarks/batches.py cuda cpu
"""

import argparse
import statistics

import torch

import surefoot as sf
from surefoot._bench.timing import timed

ROUNDS = 5
# (clouds, points, dimensions, k)
CASES = [(32, 2048, 3, 20), (512, 30, 3, 20), (32, 2048, 64, 20), (8, 16384, 3, 20)]


def peer(clouds: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.cdist(clouds, clouds).topk(k, largest=False)


def wrong_share(clouds: torch.Tensor, ids: torch.Tensor, k: int) -> float:
    """Of some queries of the first and last cloud, against plain differences in float64."""
    ends = clouds[[0, -1]].double()
    squares = (ends[:, :256, None] - ends[:, None]).square().sum(-1)
    expected = squares.sort(stable=True).indices[..., :k]
    return float((ids[[0, -1], :256] != expected).any(-1).double().mean())


def compare(device: str, shape: tuple[int, int, int], k: int, budget: float) -> None:
    clouds = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device)
    name = device if device == "cpu" else "auto"
    calls = (lambda: sf.knn(clouds, clouds, k, device=name)), (lambda: peer(clouds, k))
    # In turns, as the host's speed drifts, and it decides the small cases.
    rounds = [[timed(call, budget / ROUNDS, 50) for call in calls] for _ in range(ROUNDS)]
    ours, theirs = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
    (_, found), (_, (_, their_ids)) = rounds[-1]
    if wrong_share(clouds, torch.as_tensor(found.ids), k):
        raise SystemExit(f"wrong neighbours for {shape}")
    print(
        f"{found.report.device:7} {' x '.join(map(str, shape)):16} k={k}: {ours * 1e3:8.3f} ms "
        f"({found.report.precision}); cdist + topk {theirs * 1e3:8.3f} ms, "
        f"{wrong_share(clouds, their_ids, k):.1%} of its lists wrong; {theirs / ours:.2f}x",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="+", help="torch's names")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    arguments = parser.parse_args()
    for device in arguments.devices:
        for clouds, points, dims, k in CASES:
            compare(device, (clouds, points, dims), k, arguments.seconds)


if __name__ == "__main__":
    main()
