"""`kmeans`: its arguments, and its result."""

import time
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from surefoot._cluster import seeding
from surefoot._cluster.dataset import Dataset, check_rows
from surefoot._cluster.lloyd import lloyd
from surefoot._cluster.placement import dataset_on
from surefoot._cluster.results import KMeansResult
from surefoot._devices.selection import Wanted, check_names
from surefoot._errors import BadValueError
from surefoot._protocols.metrics import METRICS, Metric, metric_named, widen
from surefoot._util import progress
from surefoot._util.arrays import Array, HostArray, beside, is_tensor, to_host
from surefoot._util.eager import eager
from surefoot._util.failures import host_errors, warn
from surefoot._util.frames import check_column_order, column_names
from surefoot._util.validation import as_array, as_integer, as_matrix

SEEDINGS = {"k-means++": seeding.plus_plus, "random": seeding.random_rows}
# Times any value that can be searched, and added over all rows, it stays within float64.
_LARGEST_WEIGHT = 1e100


@eager
def kmeans(
    data: Any,
    k: int,
    *,
    init: Any = "k-means++",
    iterations: int = 100,
    seed: int = 0,
    metric: str = "euclidean",
    weights: Any = None,
    device: Wanted = "auto",
) -> KMeansResult:
    """Lloyd's algorithm, as (centres, labels) with `.inertia`, `.iterations` and `.report`.

    Each row goes to its exactly nearest centre, and sums are exact, so the result has the same
    bits on every device. An empty cluster takes the row that is farthest from its own centre.

    data, device: as for `Index`. A file's `numpy.memmap` is read a block at a time.
    init: "k-means++", "random", or the first centres, of shape (k, dimensions).
    iterations: the most updates to make. It stops sooner once an update moves no centre.
    metric: "euclidean", or "cosine" for spherical k-means, whose centres have unit length.
    weights: a non-negative number for each row.
    """
    check_column_order(init, "init", column_names(data))
    data = as_matrix(data, "data")
    job = Job.checked(data.shape, k, init, iterations, seed, metric, weights)
    with progress.CallBar(" iterations"):
        return job.run_here(data, device)


@dataclass(frozen=True)
class Job:
    """`kmeans`' arguments, once they are checked."""

    k: int
    init: str | HostArray
    iterations: int
    seed: int
    metric: Metric
    weights: HostArray | None

    @classmethod
    def checked(
        cls,
        shape: tuple[int, ...],
        k: Any,
        init: Any,
        iterations: Any,
        seed: Any,
        metric: str,
        weights: Any,
    ) -> Self:
        (count, dims), k = shape, _at_least(1, k, "k")
        if k > count:
            raise BadValueError(f"k is {k}, but data has only {count} rows")
        objective = objective_of(metric)
        weights = None if weights is None else as_weights(weights, count)
        if not isinstance(init, str):
            init = to_host(as_matrix(init, "init"))
            if init.shape != (k, dims):
                raise BadValueError(
                    f"init must be {k} centres of {dims} dimensions, but has shape {init.shape}"
                )
            check_rows(init, "init", objective.measure)
        elif init not in SEEDINGS:
            raise BadValueError(f"init must be 'k-means++', 'random' or an array, not {init!r}")
        elif weights is not None and k > (weighted := np.count_nonzero(weights)):
            raise BadValueError(f"k is {k}, but only {weighted} rows have a weight above zero")
        iterations, seed = _at_least(0, iterations, "iterations"), _at_least(0, seed, "seed")
        return cls(k, init, iterations, seed, objective, weights)

    def run_here(self, data: Array, device: Wanted) -> KMeansResult:
        """On a matrix in this process. The result's arrays go beside it."""
        started = time.perf_counter()
        check_names(device)
        with host_errors():
            stays = is_tensor(data) and not data.is_cpu and data.is_floating_point()
            rows = data if stays else to_host(data)
            check_rows(rows, "data", self.metric.measure)
            pairs = len(rows) * self.k * (self.iterations + 1)
            result = self.run(dataset_on(device, rows, self.weights, self.metric, pairs), started)
        arrays = beside(result.centres, data), beside(result.labels, data)
        return KMeansResult(arrays, **vars(result))

    def run(self, data: Dataset, started: float) -> KMeansResult:
        with np.errstate(all="ignore"):
            if isinstance(self.init, str):
                centres = SEEDINGS[self.init](data, self.k, np.random.default_rng(self.seed))
            else:
                centres = widen(self.init, self.metric.measure)
        centres, labels, inertia, iterations = lloyd(data, centres, self.iterations)
        used = np.count_nonzero(np.bincount(labels))
        if used < self.k and iterations < self.iterations:
            warn(f"only {used} of the {self.k} clusters have rows, as too few rows are distinct")
        report = data.log.report(started)
        return KMeansResult(
            (centres, labels), inertia=inertia, iterations=iterations, report=report
        )


def objective_of(metric: str) -> Metric:
    """The metric whose distances add up to the inertia."""
    if metric_named(metric).name not in ("euclidean", "sqeuclidean", "cosine"):
        raise BadValueError(f"k-means needs the metric euclidean or cosine, not {metric}")
    return METRICS["cosine" if metric == "cosine" else "sqeuclidean"]


def as_weights(value: Any, count: int, name: str = "weights") -> HostArray:
    weights = to_host(as_array(value, name)).astype(np.float64)
    if weights.shape != (count,):
        raise BadValueError(
            f"{name} must have one number for each of the {count} rows, not shape {weights.shape}"
        )
    if not (valid := (weights >= 0) & (weights <= _LARGEST_WEIGHT)).all():
        row = valid.argmin()
        raise BadValueError(
            f"{name} must lie between 0 and {_LARGEST_WEIGHT:g}, but row {row} has {weights[row]:g}"
        )
    if not weights.any():
        raise BadValueError(f"{name} are all zero")
    return weights


def _at_least(least: int, value: Any, name: str) -> int:
    if (number := as_integer(value, name)) < least:
        raise BadValueError(f"{name} must be at least {least}, not {number}")
    return number
