"""scikit-learn's KMeans, with its own start and surefoot's Lloyd steps."""

# scikit-learn ships no types, so its classes are Any.
# mypy: allow-subclassing-any

import itertools
import math
import time
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.extmath import row_norms
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from surefoot._cluster.dataset import Dataset, check_rows
from surefoot._cluster.kmeans import as_weights
from surefoot._cluster.lloyd import Clustering, inertia, lloyd
from surefoot._cluster.placement import dataset_on
from surefoot._errors import BadValueError
from surefoot._index.results import SearchReport
from surefoot._protocols.metrics import METRICS, Measure
from surefoot._protocols.search import Nearest
from surefoot._util.arrays import HostArray
from surefoot._util.failures import host_errors
from surefoot.sklearn import _hooks
from surefoot.sklearn._estimators import _with_device
from surefoot.sklearn._search import SPARSE, named_device

_FLOATS = [np.float64, np.float32]


def dataset(X: HostArray, sample_weight: Any, device: Any, pairs: int) -> Dataset:
    """`pairs` is about how many rows times centres will be compared in all."""
    check_rows(X, "X", Measure.SQUARED)
    weights = as_weights(_check_sample_weight(sample_weight, X), len(X), "sample_weight")
    weighted = weights if (weights != 1).any() else None
    return dataset_on(device, X, weighted, METRICS["sqeuclidean"], pairs)


def single_run(
    data: Dataset, start: HostArray, max_iter: int, tol: float, verbose: bool
) -> Clustering:
    """In scikit-learn's types: centres of the start's dtype, and int32 labels by those centres."""
    check_rows(start, "init", Measure.SQUARED)
    with host_errors():
        run = lloyd(data, start.astype(np.float64), max_iter, tol, _printer(data, verbose))
        centres = run.centres.astype(start.dtype)
        last = run if centres.dtype == np.float64 else lloyd(data, centres.astype(np.float64), 0)
    if verbose and run.iterations < max_iter:
        why = f"center shift is within tolerance {tol}" if tol else "strict convergence"
        print(f"Converged at iteration {run.iterations - 1}: {why}.")
    return Clustering(centres, last.labels.astype(np.int32), last.inertia, run.iterations)


def _printer(data: Dataset, verbose: bool) -> Callable[[Nearest], None] | None:
    numbers = itertools.count()

    def show(nearest: Nearest) -> None:
        print(f"Iteration {next(numbers)}, inertia {inertia(data, nearest)}.")

    return show if verbose else None


@_with_device
class KMeans(cluster.KMeans):
    """`sklearn.cluster.KMeans`, with exact assignments on any device and exact sums.

    It has scikit-learn's parameters, attributes and methods, and these as well:

    device: as for `surefoot.Index`. With "auto", sparse input is left to scikit-learn. With a
        named device it is a ValueError.
    report_: where the fit ran, and why.
    """

    device: str

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the clusters, from the start that scikit-learn would take."""
        if self._leaves_to_sklearn(X):
            super().fit(X, y, sample_weight)
            self.report_ = SearchReport("scikit-learn", SPARSE, "float64", math.nan, 0, 0)
            return self
        started = time.perf_counter()
        _hooks.check_for_estimators()
        self._validate_params()
        X = validate_data(self, X, dtype=_FLOATS, order="C")
        self._check_params_vs_input(X)
        pairs = len(X) * self.n_clusters * self.max_iter
        data, start = dataset(X, sample_weight, self.device, pairs), self._starter(X, sample_weight)
        runs = (
            single_run(data, start(), self.max_iter, self._tol, self.verbose)
            for _ in range(self._n_init)
        )
        best = min(runs, key=lambda run: run.inertia)
        self.cluster_centers_, self.labels_, self.inertia_, self.n_iter_ = best
        self._n_features_out, self._n_threads = self.n_clusters, _hooks.sklearn_threads()
        self.report_ = data.log.report(started)
        if (used := np.count_nonzero(np.bincount(best.labels))) < self.n_clusters:
            message = f"only {used} of the {self.n_clusters} clusters have rows; X may have copies"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def predict(self, X: Any) -> Any:
        """Each row's nearest centre. Ties go to the lowest."""
        if self._leaves_to_sklearn(X):
            return super().predict(X)
        return self._assign(X, None).labels

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Minus the inertia of these rows."""
        if self._leaves_to_sklearn(X):
            return super().score(X, y, sample_weight)
        return -self._assign(X, sample_weight).inertia

    def _leaves_to_sklearn(self, X: Any) -> bool:
        if issparse(X) and (device := named_device(self.device)) is not None:
            raise BadValueError(
                f"{device} cannot do this, as {SPARSE}; device='auto' leaves it to scikit-learn"
            )
        return bool(issparse(X))

    def _starter(self, X: HostArray, sample_weight: Any) -> Callable[[], HostArray]:
        """Makes each run's first centres. scikit-learn draws them from centred rows."""
        if not isinstance(self.init, str) and not callable(self.init):
            given: HostArray = check_array(self.init, dtype=X.dtype)
            self._validate_center_shape(X, given)
            return lambda: given
        mean, random = X.mean(axis=0), check_random_state(self.random_state)
        centred, weights = X - mean, _check_sample_weight(sample_weight, X, dtype=X.dtype)
        squares = row_norms(centred, squared=True)
        return lambda: mean + self._init_centroids(centred, squares, self.init, random, weights)

    def _assign(self, X: Any, sample_weight: Any) -> Clustering:
        check_is_fitted(self)
        X, centres = self._check_test_data(X), np.asarray(self.cluster_centers_, np.float64)
        data = dataset(X, sample_weight, self.device, len(X) * len(centres))
        return single_run(data, centres, 0, 0, False)
