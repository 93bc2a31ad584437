"""The private parts of scikit-learn and joblib that this package relies on, and a check of them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import joblib
import numpy as np
import sklearn
from sklearn import cluster, metrics, neighbors

from surefoot._errors import SurefootError

_PARAMETERS = {
    "kneighbors": ["self", "X", "n_neighbors", "return_distance"],
    "radius_neighbors": ["self", "X", "radius", "return_distance", "sort_results"],
    "predict_proba": ["self", "X"],
    "_fit": ["self", "X", "y"],
    "__reduce__": ["self"],
    "_kmeans_single_lloyd": [
        "X",
        "sample_weight",
        "centers_init",
        "max_iter",
        "verbose",
        "tol",
        "n_threads",
    ],
}
_FITTED = ("_fit_X", "_fit_method", "_tree", "effective_metric_", "effective_metric_params_")


def search_methods() -> list[tuple[type, str]]:
    """Each class and method through which scikit-learn's neighbour searches pass."""
    return [
        (neighbors._base.KNeighborsMixin, "kneighbors"),
        (neighbors._base.RadiusNeighborsMixin, "radius_neighbors"),
        (neighbors.KNeighborsClassifier, "predict_proba"),
        (neighbors.RadiusNeighborsClassifier, "predict_proba"),
    ]


def fitting_method() -> tuple[type, str]:
    """Through which every neighbours estimator is fitted."""
    return neighbors._base.NeighborsBase, "_fit"


def lloyd_function() -> tuple[Any, str]:
    """The module and name under which `KMeans.fit` looks up one run from a start."""
    return cluster._kmeans, "_kmeans_single_lloyd"


def argmin_class() -> tuple[Any, str]:
    """The same for the class behind `pairwise_distances_argmin` and `_argmin_min`."""
    return metrics.pairwise, "ArgKmin"


def batch_class() -> Any:
    """What joblib pickles to send work to another process."""
    return joblib.parallel.BatchedCalls


def sklearn_threads() -> int:
    return int(sklearn.utils._openmp_helpers._openmp_effective_n_threads())


def check_for_patch() -> None:
    """Raise unless everything is where it is expected."""
    _check(lambda: _find_problem() or _find_patch_problem())


@functools.cache
def check_for_estimators() -> None:
    _check(_find_problem)


def _check(find_problem: Callable[[], str | None]) -> None:
    try:
        problem = find_problem()
    except AttributeError as error:
        problem = str(error)
    if problem:
        raise SurefootError(
            f"surefoot does not fit scikit-learn {sklearn.__version__} with joblib "
            f"{joblib.__version__}: {problem}. Upgrade surefoot, or install scikit-learn 1.6 to 1.9"
        )


def _moved(owner: type, name: str) -> str | None:
    if name not in vars(owner):
        return f"{owner.__name__}.{name} has moved"
    if list(inspect.signature(vars(owner)[name]).parameters) != _PARAMETERS[name]:
        return f"{owner.__name__}.{name} has other parameters"
    return None


def _find_patch_problem() -> str | None:
    module, name = argmin_class()
    if name not in vars(module):
        return f"{name} has moved"
    return _moved(batch_class(), "__reduce__") or _moved(*lloyd_function())


def _find_problem() -> str | None:
    for owner, name in [*search_methods(), fitting_method()]:
        if problem := _moved(owner, name):
            return problem
    for owner, name in search_methods()[:2]:
        if getattr(neighbors.NearestNeighbors, name) is not vars(owner)[name]:
            return f"NearestNeighbors no longer takes {name} from {owner.__name__}"
    if "enable_cython_pairwise_dist" not in sklearn.get_config():
        return "the setting enable_cython_pairwise_dist is gone"
    fitted = neighbors.NearestNeighbors(algorithm="kd_tree").fit(np.eye(2))
    for name in _FITTED:
        if not hasattr(fitted, name):
            return f"a fitted estimator has no {name}"
    sklearn_threads()
    return None
