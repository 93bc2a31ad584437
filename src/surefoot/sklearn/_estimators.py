"""scikit-learn's neighbours estimators, with their searches done by an index that they keep."""

# scikit-learn ships no types, so its classes are Any.
# mypy: allow-subclassing-any

import inspect
import math
from typing import Any, TypeVar

import numpy as np
from scipy.sparse import issparse
from sklearn import neighbors
from sklearn.utils.validation import check_is_fitted

from surefoot._errors import BadValueError
from surefoot._index.index import Index
from surefoot._index.results import RadiusResult, SearchReport, SearchResult
from surefoot._util.arrays import is_file_map
from surefoot._util.locks import Lock
from surefoot.sklearn import _hooks, _methods
from surefoot.sklearn._bits import NOT_BITS, as_searched, has_other_values
from surefoot.sklearn._search import BAD_RADIUS, METRIC_NAMES, Search, named_device, unsupported_fit
from surefoot.sklearn._summary import log

_Class = TypeVar("_Class", bound=type)

_TREES = ("kd_tree", "ball_tree")
_DOC = """`sklearn.neighbors.{name}`, with exact searches on any device.

It has scikit-learn's parameters, attributes and methods, and these as well:

device: as for `surefoot.Index`. With "auto", scikit-learn does the searches that surefoot cannot
    (sparse input, other metrics), and those for which `algorithm` names a tree. A named device
    does every search, or raises a ValueError.
report_: where the latest search ran, and why; None before the first.
"""


class _Searcher:
    """A fitted estimator's router. Its index is left out of pickles, and rebuilt when needed."""

    def __init__(self, report: SearchReport | None = None) -> None:
        self.report = report
        self._built: tuple[Any, Index] | None = None
        self._building = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Searcher, (self.report,)

    def index(self, estimator: Any) -> Index:
        with self._building:
            if self._built is None or self._built[0] != estimator.device:
                metric = METRIC_NAMES[estimator.effective_metric_]
                rows = as_searched(estimator._fit_X, metric)
                index = Index(rows, metric, estimator.device, copy=False)
                self._built = estimator.device, index
            return self._built[1]

    def declines_early(self, estimator: Any, X: Any) -> bool:
        return False

    def declines(self, search: Search) -> bool:
        estimator = search.estimator
        problem = search.unsupported() or search.tree_disagrees()
        if problem == BAD_RADIUS and search.needs_the_engine:
            raise BadValueError(f"{problem}: there are {search.count} queries")
        if reason := _why_not(estimator, problem):
            log.info("%s: left to scikit-learn, as %s", search, reason)
            self.report = SearchReport("scikit-learn", reason, "float64", math.nan, 0, 0)
        return bool(reason)

    def needs_adjusting(self, estimator: Any, X: Any) -> bool:
        return False

    def serve(self, search: Search) -> SearchResult | RadiusResult:
        queries = search.queries()
        result = search.run(self.index(search.estimator), queries)
        self.report = result.report
        return result


def _why_not(estimator: Any, problem: str | None) -> str | None:
    """Why scikit-learn does the search. A named device allows no such reason."""
    device = named_device(estimator.device)
    if problem and device is not None:
        raise BadValueError(
            f"{device} cannot do this search, as {problem}; device='auto' leaves it to scikit-learn"
        )
    if problem:
        return problem
    return f"algorithm is {estimator.algorithm}" if _wants_tree(estimator) else None


def _wants_tree(estimator: Any) -> bool:
    return estimator.algorithm in _TREES and named_device(estimator.device) is None


class _OnDevice:
    """Goes before the scikit-learn class that it extends."""

    algorithm: str
    device: str
    effective_metric_: Any

    @property
    def report_(self) -> SearchReport | None:
        check_is_fitted(self, "_searcher")
        return self._searcher.report

    def _fit(self, X: Any, y: Any = None) -> Any:
        _hooks.check_for_estimators()
        algorithm = self.algorithm
        if _needs_no_tree(self, X):
            self.algorithm = "brute"
        try:
            super()._fit(X, y)  # type: ignore[misc]
        finally:
            self.algorithm = algorithm
        self._searcher = _Searcher()
        problem, metric = unsupported_fit(self), self.effective_metric_
        if not problem and has_other_values(self._fit_X, metric):
            problem = NOT_BITS
        if not _why_not(self, problem):
            rows = self._fit_X if is_file_map(self._fit_X) else np.array(self._fit_X)
            self._fit_X: Any = as_searched(rows, metric)
            self._searcher.index(self)
        return self

    def _route(self, name: str, *arguments: Any) -> Any:
        original = getattr(super(), name).__func__
        if not hasattr(self, "_searcher"):
            return original(self, *arguments)
        return getattr(_methods, name)(self._searcher, original, self, *arguments)


def _needs_no_tree(estimator: Any, X: Any) -> bool:
    """Whether the engine will do the searches, as far as can be told before the fit."""
    metric = estimator.metric
    if not isinstance(metric, str) or estimator.metric_params or issparse(X):
        return False
    if metric == "minkowski":
        supported = estimator.p in (1, 2, math.inf)
    else:
        supported = metric in METRIC_NAMES and metric in neighbors.VALID_METRICS["brute"]
        supported = supported and not has_other_values(X, metric)
    return supported and not _wants_tree(estimator)


class _Nearest(_OnDevice):
    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """The nearest rows to each row of X, as in scikit-learn. Ties go to the lowest index."""
        return self._route("kneighbors", X, n_neighbors, return_distance)


class _Within(_OnDevice):
    def radius_neighbors(
        self,
        X: Any = None,
        radius: Any = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """The rows within the radius of each row of X, as in scikit-learn.

        radius: a number, or one for each query.
        """
        return self._route("radius_neighbors", X, radius, return_distance, sort_results)


class _Voting(_OnDevice):
    def predict_proba(self, X: Any) -> Any:
        """Each class's share of the neighbours' votes, as in scikit-learn."""
        return self._route("predict_proba", X)


def _with_device(cls: _Class) -> _Class:
    """Add `device` to the parameters of the installed scikit-learn's class, whatever they are."""
    base: Any = cls.__bases__[-1]

    def __init__(self: Any, *args: Any, device: str = "auto", **kwargs: Any) -> None:
        base.__init__(self, *args, **kwargs)
        self.device = device

    signature = inspect.signature(base.__init__)
    device = inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY, default="auto")
    parameters = [*signature.parameters.values(), device]
    vars(__init__)["__signature__"] = signature.replace(parameters=parameters)
    members = {
        "__init__": __init__,
        "__doc__": cls.__doc__ or _DOC.format(name=cls.__name__),
        "__module__": "surefoot.sklearn",  # Pickles name it, so it must be the public one.
        "_parameter_constraints": {**base._parameter_constraints, "device": [str, list, tuple]},
    }
    for name, member in members.items():
        setattr(cls, name, member)
    return cls


@_with_device
class NearestNeighbors(_Nearest, _Within, neighbors.NearestNeighbors): ...


@_with_device
class KNeighborsClassifier(_Nearest, _Voting, neighbors.KNeighborsClassifier): ...


@_with_device
class KNeighborsRegressor(_Nearest, neighbors.KNeighborsRegressor): ...


@_with_device
class KNeighborsTransformer(_Nearest, neighbors.KNeighborsTransformer): ...


@_with_device
class RadiusNeighborsClassifier(_Within, _Voting, neighbors.RadiusNeighborsClassifier): ...


@_with_device
class RadiusNeighborsRegressor(_Within, neighbors.RadiusNeighborsRegressor): ...


@_with_device
class RadiusNeighborsTransformer(_Within, neighbors.RadiusNeighborsTransformer): ...


@_with_device
class LocalOutlierFactor(_Nearest, neighbors.LocalOutlierFactor): ...
