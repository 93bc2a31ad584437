"""scikit-learn's search methods, written once for the estimators and for the patch.

Each asks a router whether the engine takes the call, and otherwise runs scikit-learn's `original`.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import sklearn
from scipy.sparse import csr_array

from surefoot._index.results import RadiusResult, SearchResult
from surefoot._util.arrays import HostArray
from surefoot.sklearn import _rounding
from surefoot.sklearn._search import Search

Method = Callable[..., Any]

# The estimator whose call fell back to scikit-learn, so that its inner calls are not routed again.
_falling_back: ContextVar[Any] = ContextVar("handed_back", default=None)


class Router(Protocol):
    def declines_early(self, estimator: Any, X: Any) -> bool:
        """A fast path of `declines`; False if that must decide."""

    def declines(self, search: Search) -> bool:
        """Whether scikit-learn is to do the search. If so, the router has recorded why."""

    def needs_adjusting(self, estimator: Any, X: Any) -> bool:
        """Whether a declined search must round as the engine does, which may serve similar ones."""

    def serve(self, search: Search) -> SearchResult | RadiusResult | None:
        """The answer, or None if scikit-learn is to do the search after all."""


def kneighbors(
    router: Router,
    original: Method,
    estimator: Any,
    X: Any = None,
    n_neighbors: Any = None,
    return_distance: bool = True,
) -> Any:
    search = None
    if _needs_routing(router, estimator, X):
        search = Search.nearest(estimator, X, n_neighbors)
    taken = _takes(router, search)
    if (result := router.serve(search) if search and taken else None) is None:
        answer = _fall_back(original, estimator, X, n_neighbors, return_distance)
        if return_distance and not taken and router.needs_adjusting(estimator, X):
            return _rounding.kneighbors(estimator, X, *answer)
        return answer
    distances, ids = map(np.ascontiguousarray, result)
    return (distances, ids) if return_distance else ids


def radius_neighbors(
    router: Router,
    original: Method,
    estimator: Any,
    X: Any = None,
    radius: Any = None,
    return_distance: bool = True,
    sort_results: bool = False,
) -> Any:
    invalid = sort_results and not return_distance  # scikit-learn raises its own error.
    search = None
    plain = radius is None or isinstance(radius, int | float)
    if not invalid and (not plain or _needs_routing(router, estimator, X)):
        search = Search.within(estimator, X, radius)
    taken = _takes(router, search)
    if (result := router.serve(search) if search and taken else None) is None:

        def theirs(radius: Any, return_distance: bool) -> Any:
            return _fall_back(original, estimator, X, radius, return_distance, sort_results)

        everything = plain and radius == math.inf  # as OPTICS asks, for each row
        if invalid or taken or everything or not router.needs_adjusting(estimator, X):
            return theirs(radius, return_distance)
        options = return_distance, sort_results
        return _rounding.radius_neighbors(theirs, estimator, X, radius, *options)
    offsets, distances, ids = result
    if not sort_results:  # Programs have come to rely on the order of a brute-force search.
        shape = len(offsets) - 1, estimator.n_samples_fit_
        graph = csr_array((distances, ids, offsets), shape)
        graph.sort_indices()
        distances, ids = graph.data, graph.indices.astype(np.intp, copy=False)
    if return_distance:
        return _ragged(distances, offsets), _ragged(ids, offsets)
    return _ragged(ids, offsets)


def predict_proba(router: Router, original: Method, estimator: Any, X: Any) -> Any:
    """With uniform weights, scikit-learn may vote in its own search, bypassing the two above."""
    if estimator.weights != "uniform" or getattr(estimator, "_fit_method", None) != "brute":
        return original(estimator, X)
    by_count = hasattr(estimator, "kneighbors")
    search = (Search.nearest if by_count else Search.within)(estimator, X, None)
    if not _takes(router, search):
        return _fall_back(original, estimator, X)
    with sklearn.config_context(enable_cython_pairwise_dist=False):
        return original(estimator, X)


def _needs_routing(router: Router, estimator: Any, X: Any) -> bool:
    return estimator is not _falling_back.get() and not router.declines_early(estimator, X)


def _takes(router: Router, search: Search | None) -> bool:
    if search is None or search.estimator is _falling_back.get():
        return False
    return not router.declines(search)


def _fall_back(original: Method, estimator: Any, *arguments: Any) -> Any:
    token = _falling_back.set(estimator)
    try:
        return original(estimator, *arguments)
    finally:
        _falling_back.reset(token)


def _ragged(values: HostArray, offsets: HostArray) -> HostArray:
    pieces = (values[start:end] for start, end in pairwise(offsets.tolist()))
    return np.fromiter(pieces, object, len(offsets) - 1)
