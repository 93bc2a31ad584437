"""The script that `surefoot bench cold` times. It imports no more than a user's script would."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import numpy as np

UNPATCHED = "scikit-learn"
CHECKED = 20
"""How many of the first queries' answers are printed."""
_SEED, _VALUES_PER_PIECE = 123, 1 << 22


def uniform(rows: int, dims: int, queries: int) -> tuple[Any, Any]:
    """The same data and queries in every process."""
    data = np.empty((rows, dims), np.float32)

    def fill(start: int) -> None:
        piece = data.reshape(-1)[start : start + _VALUES_PER_PIECE]
        np.random.default_rng([_SEED, 1, start]).random(dtype=np.float32, out=piece)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, data.size, _VALUES_PER_PIECE)))
    return data, np.random.default_rng(_SEED).random((queries, dims), np.float32)


class _WithoutTorch(PathFinder):
    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if fullname == "torch" else super().find_spec(fullname, path, target)


def _patch(route: str) -> None:
    if route not in ("auto", "triton"):
        sys.meta_path[sys.meta_path.index(PathFinder)] = _WithoutTorch
    from surefoot._devices import registry
    from surefoot.sklearn import patch

    if route != "auto":
        registry.keep_only(route)
    patch()


def main(route: str, rows: int, dims: int, count: int, k: int) -> dict[str, Any]:
    from sklearn.neighbors import NearestNeighbors

    data, queries = uniform(rows, dims, count)
    clock, answers = [time.perf_counter()], []
    if route != UNPATCHED:
        _patch(route)
    clock.append(time.perf_counter())
    model = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(data)
    clock.append(time.perf_counter())
    for _ in range(1 if route == UNPATCHED else 2):
        answers.append(model.kneighbors(queries)[1])
        clock.append(time.perf_counter())

    from surefoot.sklearn import summary

    return {
        **dict(zip(("patch", "fit", "first", "second"), np.diff(clock).tolist(), strict=False)),
        "device": ", ".join(summary().served) or UNPATCHED,
        "torch": "torch" in sys.modules,
        "ids": [ids[:CHECKED].tolist() for ids in answers],
    }


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], *map(int, sys.argv[2:]))))
