"""Batches of point clouds against `torch.cdist` and `topk`, with the answers checked.

python benchmarks/batches.py cuda cpu
"""

import argparse
import statistics

import torch

import surefoot as sf
import surefoot.torch
from surefoot._bench.timing import timed

ROUNDS = 5
# (clouds, points, dimensions, k). The last is left out on the CPU, where the peer needs 9 GB.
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
    calls = [
        lambda: sf.knn(clouds, clouds, k, device=name),
        lambda: surefoot.torch.knn(clouds, clouds, k, device=name),
        lambda: peer(clouds, k),
    ]
    # In turns, as the host's speed drifts, and it decides the small cases.
    rounds = [[timed(call, budget / ROUNDS, 50) for call in calls] for _ in range(ROUNDS)]
    plain, layer, theirs = (
        1e3 * statistics.median(each[i][0] for each in rounds) for i in range(3)
    )
    wrong = [wrong_share(clouds, torch.as_tensor(found[1]), k) for _, found in rounds[-1]]
    if any(wrong[:2]):
        raise SystemExit(f"wrong neighbours for {shape}")
    print(
        f"{device:5} {' x '.join(map(str, shape)):15} k={k}: cdist + topk {theirs:7.3f} ms "
        f"({wrong[2]:.1%} of lists wrong); sf.knn {plain:7.3f} ms, {theirs / plain:.2f}x; "
        f"surefoot.torch.knn {layer:7.3f} ms, {theirs / layer:.2f}x",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="+", help="torch's names")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    arguments = parser.parse_args()
    for device in arguments.devices:
        for clouds, points, dims, k in CASES[: 3 if device == "cpu" else None]:
            compare(device, (clouds, points, dims), k, arguments.seconds)


if __name__ == "__main__":
    main()
