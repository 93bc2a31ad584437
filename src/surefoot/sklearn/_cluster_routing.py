"""The patch's part in KMeans' Lloyd steps, and in `pairwise_distances_argmin` and `_argmin_min`."""

# mypy: allow-subclassing-any

import time
from collections.abc import Callable
from typing import Any, TypeVar

from scipy.sparse import issparse

from surefoot._errors import SurefootError
from surefoot._index.index import knn
from surefoot._index.results import SearchReport
from surefoot.sklearn import _costs, _kmeans, _summary
from surefoot.sklearn._methods import Method
from surefoot.sklearn._routing import PatchRouter
from surefoot.sklearn._search import METRIC_NAMES, SPARSE

_T = TypeVar("_T")
InForce = Callable[[], PatchRouter | None]


def lloyd_steps(in_force: InForce, name: str, original: Method) -> Method:
    """In the place of the function that makes one run of KMeans from a start."""

    def wrapper(X: Any, sample_weight: Any, centers_init: Any, **options: Any) -> Any:
        def run(device: Any) -> tuple[Any, SearchReport]:
            started, max_iter = time.perf_counter(), options.get("max_iter", 300)
            data = _kmeans.dataset(X, sample_weight, device, len(X) * len(centers_init) * max_iter)
            settings = max_iter, options.get("tol", 1e-4), options.get("verbose", False)
            centres, labels, inertia, count = _kmeans.single_run(data, centers_init, *settings)
            return (labels, inertia, centres, count), data.log.report(started)

        if router := in_force():
            call = f"KMeans, {X.shape[0]} x {X.shape[1]} into {len(centers_init)} clusters"
            if issparse(X):
                router.decline(call, SPARSE, unable=True)
            elif not (router.force or _costs.lloyd_pays(X, len(centers_init), router.on_gpu)):
                router.decline(call, _costs.FEW_CENTRES, unable=False)
            elif result := _served(router, call, run):
                return result
        return original(X, sample_weight, centers_init, **options)

    return wrapper


def argmin_reduction(in_force: InForce, name: str, original: Any) -> Any:
    """In the place of ArgKmin, which within `sklearn.metrics.pairwise` only the two argmins use."""

    class Routed(original):
        @classmethod
        def is_usable_for(cls, X: Any, Y: Any, metric: Any) -> bool:
            usable = bool(original.is_usable_for(X, Y, metric))
            if not usable and (router := in_force()):
                reason = "scikit-learn computes this argmin from whole blocks of distances"
                router.decline("argmin", reason, unable=True)
            return usable

        @classmethod
        def compute(cls, **arguments: Any) -> Any:
            router = in_force()
            if router is None or (found := _argmin(router, **arguments)) is None:
                return original.compute(**arguments)
            return tuple(found) if arguments["return_distance"] else found.ids

    return Routed


def _argmin(
    router: PatchRouter, X: Any, Y: Any, k: int, metric: str, metric_kwargs: Any, **others: Any
) -> Any:
    def run(device: Any) -> tuple[Any, SearchReport]:
        result = knn(Y, X, k, METRIC_NAMES[metric], device)
        return result, result.report

    call = f"argmin, {X.shape[0]} queries of {Y.shape[0]} x {Y.shape[1]}"
    if issparse(X) or issparse(Y):
        router.decline(call, SPARSE, unable=True)
    elif metric not in METRIC_NAMES:
        router.decline(call, f"the metric {metric!r} is not supported", unable=True)
    elif metric_kwargs:
        router.decline(call, "metric_kwargs are not supported", unable=True)
    elif router.force or _costs.argmin_pays(Y, len(X), METRIC_NAMES[metric], router.on_gpu):
        return _served(router, call, run)
    else:
        router.decline(call, _costs.SMALL, unable=False)
    return None


def _served(
    router: PatchRouter, call: str, run: Callable[[Any], tuple[_T, SearchReport]]
) -> _T | None:
    try:
        result, report = run(router.device)
    except SurefootError as error:
        router.decline(call, f"surefoot failed: {error}", unable=True)
        return None
    _summary.count_served(report.device)
    _summary.log.info("%s: ran on %s", call, report.device)
    return result
