"""One call of `kneighbors` or `radius_neighbors`: whether the engine can serve it, and how."""

import numbers
from collections.abc import Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.metrics import DistanceMetric
from sklearn.utils.validation import validate_data

from surefoot._index.index import Index
from surefoot._index.results import RadiusResult, SearchResult
from surefoot._util.arrays import HostArray
from surefoot._util.settings import setting
from surefoot.sklearn._bits import (
    BIT_METRICS,
    NOT_BITS,
    as_searched,
    differing_bits,
    has_other_values,
)
from surefoot.sklearn._radii import within_each

METRIC_NAMES = {
    **dict.fromkeys(("euclidean", "l2"), "euclidean"),
    **dict.fromkeys(("manhattan", "cityblock", "l1"), "manhattan"),
    **dict.fromkeys(("chebyshev", "infinity"), "chebyshev"),
    **{name: name for name in ("sqeuclidean", "cosine", "haversine", *BIT_METRICS)},
}
PRECOMPUTED = "the distances are precomputed"
BAD_RADIUS = "the radius is neither a non-negative number nor one for each query"
_MINKOWSKI = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}
# In more dimensions than this, scikit-learn builds no tree unless it is told to.
_TREE_DIMS = 15
SPARSE = "the input is sparse"


def named_device(device: Any) -> Any:
    """What the user named, here or in the settings; None if the choice is surefoot's."""
    if device == "auto":
        device = setting("device")
    return None if device == "auto" else device


def expected_metric(estimator: Any, dims: int) -> str | None:
    """Before `fit`: the metric of its searches, if they will be brute force and can be served."""
    metric = estimator.metric
    brute = estimator.algorithm == "brute" or (estimator.algorithm == "auto" and dims > _TREE_DIMS)
    if not brute or not isinstance(metric, str) or estimator.metric_params or metric in BIT_METRICS:
        return None
    return _MINKOWSKI.get(estimator.p) if metric == "minkowski" else METRIC_NAMES.get(metric)


def unsupported_fit(estimator: Any) -> str | None:
    """Why the engine can serve no search of this fitted estimator."""
    metric = estimator.effective_metric_
    if not isinstance(metric, str):
        return "the metric is a callable or an object"
    if metric == "precomputed":
        return PRECOMPUTED
    if issparse(estimator._fit_X):
        return SPARSE
    if metric == "minkowski":
        return "minkowski is supported only without weights, and with p of 1, 2 or infinity"
    if metric not in METRIC_NAMES:
        return f"the metric {metric!r} is not supported"
    if estimator.effective_metric_params_:
        return "metric_params are not supported"
    return None


@dataclass(frozen=True)
class Search:
    """Of the k nearest rows, or with k = 0 of those within `radius`."""

    estimator: Any
    X: Any
    """As the user gave it. None stands for the fitted rows."""
    count: int
    k: int
    radius: Any = None

    @classmethod
    def nearest(cls, estimator: Any, X: Any, k: Any) -> Self | None:
        """None if the call is wrong, so that scikit-learn raises its own error."""
        k = estimator.n_neighbors if k is None else k
        count = _query_count(estimator, X)
        valid = count and isinstance(k, numbers.Integral)
        if valid and 0 < int(k) <= estimator.n_samples_fit_ - (X is None):
            return cls(estimator, X, count, int(k))
        return None

    @classmethod
    def within(cls, estimator: Any, X: Any, radius: Any) -> Self | None:
        radius = estimator.radius if radius is None else radius
        count = _query_count(estimator, X)
        return cls(estimator, X, count, 0, radius) if count and radius is not None else None

    def __str__(self) -> str:
        rows, dims = self.estimator._fit_X.shape
        return f"{type(self.estimator).__name__}, {self.count} queries of {rows} x {dims}"

    @property
    def metric(self) -> str:
        return METRIC_NAMES[self.estimator.effective_metric_]

    @property
    def rows(self) -> HostArray:
        return as_searched(np.asarray(self.estimator._fit_X), self.metric)

    @cached_property
    def radii(self) -> HostArray | None:
        """One for each query, or None if the radius is not valid."""
        try:
            radii = np.asarray(self.radius)
            if radii.dtype.kind not in "fiu" and not isinstance(self.radius, numbers.Real):
                return None
            radii = radii.astype(np.float64)
            return np.broadcast_to(radii, self.count) if (radii >= 0).all() else None
        except ValueError:
            return None

    @property
    def needs_the_engine(self) -> bool:
        """scikit-learn takes a radius for each query only with a tree."""
        return not self.k and self.estimator._tree is None and np.ndim(self.radius) > 0

    def unsupported(self) -> str | None:
        """Why the engine cannot serve it."""
        if reason := unsupported_fit(self.estimator):
            return reason
        if issparse(self.X):
            return SPARSE
        if not self.k and self.radii is None:
            return BAD_RADIUS
        if any(has_other_values(each, self.metric) for each in (self.estimator._fit_X, self.X)):
            return NOT_BITS
        return None

    def tree_disagrees(self) -> str | None:
        """`fit` also takes a ready-made tree, and then searches by that tree's metric."""
        tree = self.estimator._tree
        if tree is None:
            return None
        if self.metric in tree.valid_metrics:
            expected = type(DistanceMetric.get_metric(self.metric))
            if expected in map(type, tree.__getstate__()):
                return None
        return "the estimator was fitted on a tree with another metric"

    def queries(self) -> HostArray | None:
        """Checked as scikit-learn checks them, with its errors and its warnings on column names."""
        if self.X is None:
            return None
        checked = np.asarray(validate_data(self.estimator, self.X, reset=False))
        return as_searched(checked, self.metric)

    def run(self, index: Index, queries: HostArray | None) -> SearchResult | RadiusResult:
        radii = None if self.k else self.radii
        if self.metric != "hamming":
            return self._run(index, queries, radii)
        bits = self.estimator._fit_X.shape[1]
        result = self._run(index, queries, None if radii is None else differing_bits(radii, bits))
        return type(result)((*result[:-2], result.distances / bits, result.ids), result.report)

    def _run(
        self, index: Index, queries: HostArray | None, radii: HostArray | None
    ) -> SearchResult | RadiusResult:
        if radii is None:
            return index.search(queries, self.k)
        if radii.min() == radii.max():
            return index.radius(queries, float(radii[0]))
        return within_each(index, self.rows if queries is None else queries, radii, queries is None)


def _query_count(estimator: Any, X: Any) -> int:
    """0 if the estimator is not fitted, or X has no rows."""
    if not hasattr(estimator, "_fit_method") or not hasattr(estimator, "n_samples_fit_"):
        return 0
    if X is None:
        return int(estimator.n_samples_fit_)
    if not hasattr(X, "shape") and isinstance(X, Sized):
        return len(X)
    shape = X.shape if hasattr(X, "shape") else np.asarray(X).shape
    return int(shape[0]) if shape else 0
