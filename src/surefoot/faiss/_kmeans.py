"""FAISS's `Kmeans`, on surefoot's Lloyd steps."""

import sys
import time
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from surefoot._cluster import seeding
from surefoot._cluster.dataset import Dataset, check_rows
from surefoot._cluster.kmeans import as_weights, objective_of
from surefoot._cluster.lloyd import lloyd
from surefoot._cluster.placement import dataset_on
from surefoot._index.results import SearchReport
from surefoot._protocols.metrics import widen
from surefoot._protocols.search import Nearest
from surefoot._util.arrays import Array, HostArray
from surefoot._util.failures import host_errors
from surefoot._util.validation import as_integer
from surefoot.faiss._conventions import FaissError, ShapeError, as_vectors, rounded
from surefoot.faiss._gpu import first_gpus, get_num_gpus
from surefoot.faiss._indexes import IndexFlatIP, IndexFlatL2
from surefoot.faiss._routing import chosen_device, count_served

ClusteringInitMethod_RANDOM = 0
ClusteringInitMethod_KMEANS_PLUS_PLUS = 1
_SEEDINGS = {
    ClusteringInitMethod_RANDOM: seeding.random_rows,
    ClusteringInitMethod_KMEANS_PLUS_PLUS: seeding.plus_plus,
}
_UNSUPPORTED = ("int_centroids", "frozen_centroids", "early_stop_threshold", "use_super_kmeans")


@dataclass
class ClusteringParameters:
    niter: int = 25
    nredo: int = 1
    verbose: bool = False
    spherical: bool = False
    seed: int = 1234
    """A negative one gives another start each time."""
    min_points_per_centroid: int = 39
    max_points_per_centroid: int = 256
    init_method: int = ClusteringInitMethod_RANDOM
    # These change nothing here.
    update_index: bool = False
    decode_block_size: int = 32768
    check_input_data_for_NaNs: bool = True
    use_faster_subsampling: bool = False
    # These are refused unless they are left as they are.
    int_centroids: bool = False
    frozen_centroids: bool = False
    early_stop_threshold: float = 0.0
    use_super_kmeans: bool = False


class Kmeans:
    """k-means with exact assignments. The keywords are `gpu` and those of `ClusteringParameters`.

    device: as for `surefoot.Index`. FAISS has no such argument, nor the attribute `report`.
    """

    def __init__(
        self, d: int, k: int, *, gpu: int = False, device: str = "auto", **cp: Any
    ) -> None:
        if unknown := cp.keys() - {field.name for field in fields(ClusteringParameters)}:
            raise AttributeError(f"surefoot.faiss.Kmeans has no parameter {min(unknown)!r}")
        self.d, self.cp, self._device = d, ClusteringParameters(**cp), device
        self.gpu = get_num_gpus() if gpu is True or gpu == -1 else gpu
        if self.gpu:
            self._device = first_gpus(self.gpu)
        self.reset(k)
        self.set_index()

    def set_index(self) -> None:
        kind = IndexFlatIP if self.cp.spherical else IndexFlatL2
        self.index = kind(self.d, device=self._device)

    def reset(self, k: int | None = None) -> None:
        """Forget the training, and with `k` change the number of clusters."""
        if k is not None:
            self.k = int(k)
        self.centroids: HostArray | None = None
        self.obj: HostArray | None = None
        self.iteration_stats: list[dict[str, float]] | None = None
        self.report: SearchReport | None = None

    def train(self, x: Any, weights: Any = None, init_centroids: Any = None) -> float:
        """Returns the objective before the last update, as `obj` has it before each."""
        started, cp = time.perf_counter(), self.cp
        self._check_parameters()
        random = np.random.default_rng(cp.seed if cp.seed >= 0 else None)
        data, lengths = self._training_set(as_vectors(x, self.d, "x"), weights, random)
        given = np.empty((0, self.d))
        if init_centroids is not None:
            given = as_vectors(init_centroids, self.d, "init_centroids")[: self.k]
            check_rows(given, "init_centroids", data.metric.measure)
        runs = []
        with host_errors():
            for _ in range(cp.nredo):
                start = widen(given, data.metric.measure)
                if missing := self.k - len(start):
                    start = np.concatenate(
                        [start, _SEEDINGS[cp.init_method](data, missing, random)]
                    )
                history = _History(self.k, lengths, cp.verbose)
                runs.append((lloyd(data, start, cp.niter, observe=history.add), history.stats))
        best, self.iteration_stats = min(runs, key=lambda run: run[0].inertia)
        self.centroids, self.report = rounded(best.centres), data.log.report(started)
        self.obj = np.array([stats["obj"] for stats in self.iteration_stats])
        count_served(self.report.device)
        self.index.reset()
        self.index.add(self.centroids)
        return float(self.obj[-1]) if len(self.obj) else 0.0

    def assign(self, x: Any) -> tuple[Array, Array]:
        """Each row's squared distance from its nearest centroid, or product with it, and its id."""
        if self.centroids is None:
            raise ShapeError("call train before assign")
        self.index.reset()
        self.index.add(self.centroids)
        distances, ids = self.index.search(x, 1)
        return distances.ravel(), ids.ravel()

    def _check_parameters(self) -> None:
        cp = self.cp
        for name in _UNSUPPORTED:
            if getattr(cp, name):
                raise FaissError(f"{name} is not supported by surefoot.faiss.Kmeans")
        if cp.init_method not in _SEEDINGS:
            raise FaissError("init_method must be that of RANDOM or of KMEANS_PLUS_PLUS")
        numbers = {"k": self.k, **vars(cp)}
        for name, least in (("k", 1), ("niter", 0), ("nredo", 1), ("max_points_per_centroid", 1)):
            if as_integer(numbers[name], name) < least:
                raise FaissError(f"{name} must be at least {least}, not {numbers[name]}")

    def _training_set(
        self, x: HostArray, weights: Any, random: np.random.Generator
    ) -> tuple[Dataset, HostArray | None]:
        """With the rows' lengths if it is spherical: FAISS adds the rows as they are."""
        cp, lengths = self.cp, None
        weights = None if weights is None else as_weights(weights, len(x))
        if cp.spherical:
            lengths = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64))
            weights = lengths if weights is None else weights * lengths
        used = np.arange(len(x)) if lengths is None else np.flatnonzero(lengths)
        if len(used) < self.k:
            raise FaissError(f"there are {len(used)} training points, fewer than {self.k} clusters")
        if len(used) > (most := self.k * cp.max_points_per_centroid):
            used = np.sort(random.choice(used, most, replace=False))
        elif len(used) < (fewest := self.k * cp.min_points_per_centroid):
            print(
                f"warning: {self.k} centroids want {fewest} points, not {len(x)}", file=sys.stderr
            )
        if len(used) < len(x):
            x = x[used]
            weights, lengths = (None if it is None else it[used] for it in (weights, lengths))
        if weights is not None and (weighted := np.count_nonzero(weights)) < self.k:
            raise FaissError(
                f"{weighted} training points have weight, fewer than {self.k} clusters"
            )
        metric = objective_of("cosine" if cp.spherical else "euclidean")
        pairs = len(x) * self.k * (cp.niter + 1) * cp.nredo
        check_rows(x, "x", metric.measure)
        return dataset_on(chosen_device(self._device), x, weights, metric, pairs), lengths


class _History:
    """FAISS's `iteration_stats`. Its objective ignores weights, and if spherical adds products."""

    def __init__(self, k: int, lengths: HostArray | None, verbose: bool) -> None:
        self.stats: list[dict[str, float]] = []
        self._k, self._lengths, self._verbose = k, lengths, verbose
        self._started = time.perf_counter()

    def add(self, nearest: Nearest) -> None:
        keys, sizes = nearest.keys, np.bincount(nearest.ids, minlength=self._k).astype(np.float64)
        objective = float(np.sum(keys if self._lengths is None else self._lengths * (1 - keys / 2)))
        if self._verbose:
            print(f"  Iteration {len(self.stats)}: objective={objective:g}")
        self.stats.append(
            {
                "obj": objective,
                "time": time.perf_counter() - self._started,
                "imbalance_factor": float(self._k * np.square(sizes / len(keys)).sum()),
                "nsplit": int(np.count_nonzero(sizes == 0)),
            }
        )
