"""Makes a search that scikit-learn does agree with one that the engine does.

The two round differently, and the patch may split a program's calls between them. A distance from
`kneighbors` must still reach its row as a radius. So those distances are always the exact
formula's, and a radius search never leaves out a row that the formula puts within the radius.
"""

import math
import platform
from collections.abc import Callable
from typing import Any

import numpy as np

from surefoot._devices.host_formula import pair_keys
from surefoot._protocols.metrics import METRICS, Measure, Metric, sphere_points
from surefoot._util.arrays import HostArray
from surefoot.sklearn import _trees
from surefoot.sklearn._search import METRIC_NAMES

_FLOATS = frozenset(map(np.dtype, "efd"))
_EPS32, _EPS64 = 2.0**-23, 2.0**-52
# The formula adds so many terms from left to right, as scikit-learn's trees do.
_SAME_SUM_DIMS = 3
# Elsewhere, compilers fuse scikit-learn's squares with its sums.
_SQUARES_ARE_ROUNDED = platform.machine().lower() in ("x86_64", "amd64")


def kneighbors(estimator: Any, X: Any, distances: HostArray, ids: HostArray) -> Any:
    """scikit-learn's answer, with the formula's distances."""
    if _on_bits(estimator) or (_sums_as_the_formula(estimator) and _SQUARES_ARE_ROUNDED):
        return distances, ids
    offsets = np.arange(0, ids.size + 1, ids.shape[1], dtype=np.int64)
    queries = _queries(estimator, X)
    exact, ordered, finite = _exact(estimator, queries, offsets, ids, sort=True)
    if finite:
        return exact, ordered
    overflowed = ~np.isfinite(exact).all(axis=1)
    exact[overflowed] = distances[overflowed]
    return exact, ordered


def radius_neighbors(
    search: Callable[[Any, bool], Any],
    estimator: Any,
    X: Any,
    radius: Any,
    return_distance: bool,
    sort_results: bool,
) -> Any:
    """`search(radius, return_distance)` is scikit-learn's. It is asked to look a little farther."""
    if radius is None and not return_distance and _sums_as_the_formula(estimator):
        # This is DBSCAN on a map. It finds what it would unpatched, without the cost of distances.
        return search(radius, return_distance)
    if _on_bits(estimator) and estimator._tree is None:
        return search(radius, return_distance)
    try:
        radii = _as_radii(estimator.radius if radius is None else radius)
        queries = _queries(estimator, X)
        each = isinstance(radii, np.ndarray)
        least = radii.min() if each else radii
        valid = 0 <= least < math.inf and (not each or radii.shape == (len(queries),))
        wider = _widened(estimator, queries, radii) if valid else None
    except (TypeError, ValueError):  # scikit-learn raises its own error.
        wider = None
    if wider is None:
        return search(radius, return_distance)

    distances, ids = search(wider if each else float(wider), True)
    # For many short arrays, this takes a third of the time of np.concatenate.
    found = np.frombuffer(b"".join(distances.tolist()), distances[0].dtype)
    # Seldom does a row lie between the two radii.
    if len(found) and (each or float(found.max()) > radii):
        radii = np.broadcast_to(radii, len(ids))
        _drop_beyond(estimator, queries, radii, distances, ids, sort_results)
    return (distances, ids) if return_distance else ids


def _drop_beyond(
    estimator: Any,
    queries: HostArray,
    radii: HostArray,
    distances: HostArray,
    ids: HostArray,
    sort_results: bool,
) -> None:
    """Drop the rows that both scikit-learn and the formula put beyond the radius, in place."""
    counts = np.fromiter(map(len, ids), np.intp, len(ids))
    offsets = np.append(0, counts.cumsum())
    found = np.concatenate(distances, dtype=np.float64)
    doubtful = np.flatnonzero(found > radii.repeat(counts))
    if not len(doubtful):
        return
    starts = np.searchsorted(doubtful, offsets).astype(np.int64, copy=False)
    if not _on_bits(estimator):
        found[doubtful] = _exact(estimator, queries, starts, np.concatenate(ids)[doubtful])[0]
    for i in np.flatnonzero(np.diff(starts)):
        own = found[offsets[i] : offsets[i + 1]]
        kept = np.flatnonzero(own <= radii[i])
        if sort_results:
            kept = kept[np.argsort(own[kept], kind="stable")]
        distances[i], ids[i] = own[kept].astype(distances[i].dtype), ids[i][kept]


def _as_radii(radius: Any) -> Any:
    """One float, whose arithmetic is quicker than an array's, or an array with several."""
    if isinstance(radius, float):
        return radius
    radii = np.asarray(radius, np.float64)
    return radii if radii.ndim else float(radii)


def _metric(estimator: Any) -> Metric:
    return METRICS[METRIC_NAMES[estimator.effective_metric_]]


def _on_bits(estimator: Any) -> bool:
    """Both libraries then make the same one division. Only a tree's bounds are rounded."""
    return _metric(estimator).measure.on_bits


def _sums_as_the_formula(estimator: Any) -> bool:
    if estimator._tree is None or (metric := _metric(estimator)).on_sphere:
        return False
    return metric.measure is Measure.CHEBYSHEV or estimator._fit_X.shape[1] <= _SAME_SUM_DIMS


def _queries(estimator: Any, X: Any) -> HostArray:
    queries = np.asarray(estimator._fit_X if X is None else X)
    if queries.ndim != 2 or queries.dtype.kind == "c":
        raise ValueError("the queries are not a real matrix")
    return queries if queries.dtype in _FLOATS else queries.astype(np.float64)


def _exact(
    estimator: Any, queries: HostArray, offsets: HostArray, ids: HostArray, sort: bool = False
) -> tuple[HostArray, HostArray, bool]:
    """The formula's distances to the rows in `ids`, those rows, and whether all are finite.

    `offsets` and `sort` are as for `pair_keys`, so `ids` may be reordered.
    """
    metric, rows = _metric(estimator), np.asarray(estimator._fit_X)
    listed, gathered = ids.astype(np.int64, "C", copy=False), None
    if metric.on_sphere or rows.dtype not in _FLOATS:
        if ids.size < len(rows):  # Convert only the rows that are needed.
            gathered = ids.ravel()
            rows, listed = rows[gathered], np.arange(ids.size, dtype=np.int64).reshape(ids.shape)
        if metric.on_sphere:
            rows, queries = sphere_points(rows), sphere_points(queries)
        rows = rows.astype(np.float64, copy=False)
    keys, finite = pair_keys(rows, queries, metric.measure, offsets, listed, sort)
    return metric.distances(keys), listed if gathered is None else gathered[listed], finite


def _widened(estimator: Any, queries: HostArray, radii: Any) -> Any:
    """Radii at which scikit-learn finds every row that the formula puts within `radii`."""
    metric, tree = _metric(estimator), estimator._tree
    narrow = tree is None and min(queries.itemsize, estimator._fit_X.dtype.itemsize) < 8
    roundings = 2 * (queries.shape[1] + 8)
    error = roundings * (_EPS32 if narrow else _EPS64)
    with np.errstate(all="ignore"):
        if tree is not None:  # A node's bound is a difference of two long distances.
            radii = radii + error * _trees.diameter(tree)
        if metric.on_sphere:  # The error is small in the chord, but not in an arc near pi.
            arcs = 2 * np.arcsin(np.minimum(np.sin(np.minimum(radii, np.pi) / 2) + error, 1))
            return np.maximum(arcs, radii)
        if metric.measure is Measure.CHORD:
            return radii + error
        if metric.measure is Measure.SQUARED and tree is None:
            # It takes |q|^2 - 2 q.x + |x|^2 in float64, and |x| is at most |q| + the radius.
            squared = metric.name == "sqeuclidean"
            keys = radii if squared else radii * radii
            longest = np.einsum("ij,ij->i", queries, queries, dtype=np.float64).max()
            if math.isnan(longest):
                raise ValueError("the queries are not finite")
            keys = keys + roundings * _EPS64 * (8 * longest + 2 * keys)
            radii = keys if squared else np.sqrt(keys)
        return radii * (1 + error)
