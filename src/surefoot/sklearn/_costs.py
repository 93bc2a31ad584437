"""Predicts whether scikit-learn would finish a search sooner than the engine.

The prediction counts work, and never reads a clock, so a program takes the same path each time.
Costs are nanoseconds of one core of a 2 GHz Xeon without int8 dot instructions, the engine's worst
case. `benchmarks/sklearn_patch.py jobs` checks the outcome.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from scipy.spatial.distance import cdist
from sklearn.utils import _safe_indexing

from surefoot._protocols.metrics import METRICS, sphere_points
from surefoot._protocols.pruning import MOST_TREE_DIMS
from surefoot._util.arrays import HostArray
from surefoot._util.settings import threads
from surefoot.sklearn import _trees
from surefoot.sklearn._bits import BIT_METRICS
from surefoot.sklearn._hooks import sklearn_threads
from surefoot.sklearn._search import Search

SMALL = "the call is so small that packing the rows takes longer than it saves"
TREE = "its tree is faster"
TIES = "so many rows are about equally near that a scan saves nothing"
FEW_CENTRES = "its Lloyd steps are faster with so few centres"

_MARGIN = 1.25
# The engine gains about 9 times from 16 cores, on calls near the break-even point.
_SCALING = 0.8
_FEWEST_QUERIES, _FEWEST_PAIRS = 4, 1 << 17
# A tree in few dimensions is so quick that its cost is sampled only for a large call.
_FEWEST_TREE_QUERIES, _FEWEST_SHALLOW_TREE_QUERIES, _SHALLOW_DIMS = 256, 4096, 5
_TREE_SAMPLE, _FEWEST_TREE_ROWS, _FEWEST_GPU_TREE_QUERIES = 8, 256, 4096
# Only so few bits let a ball tree skip enough of so many rows.
_SHALLOW_BITS, _MANY_ROWS = 15, 1 << 17
# Its Hamming, which is quicker than its Jaccard, keeps up with the engine to so many pairs of bits.
_FEWEST_HAMMING_BITS = 1e7
# The share of scikit-learn's time that may be spent on sampling the data.
_SAMPLING_SHARE, _SAMPLE_QUERIES, _SAMPLE_ROWS = 0.01, 16, 1 << 14
# The assumed speed of any GPU, in CPU cores, and its overhead for a call.
_GPU_CORES, _GPU_START = 64, 3e7
# How many centres a scan is assumed to leave to re-rank for each row.
_NEAR_CENTRES = 32
_LLOYD_STEPS = 15
_BY_PRODUCT = ("euclidean", "sqeuclidean", "cosine")


@dataclass(frozen=True)
class _Job:
    rows: int
    dims: int
    queries: int
    dtype: np.dtype[Any]
    by_radius: bool
    metric: str
    on_gpu: bool
    their_threads: int

    @property
    def in_our_tree(self) -> bool:
        """A GPU's is taken to be as quick as the CPU's, as the host has much of its work."""
        built = not self.on_gpu or self.queries >= _FEWEST_GPU_TREE_QUERIES
        return self.dims <= MOST_TREE_DIMS and self.rows >= _FEWEST_TREE_ROWS and built

    def brute(self, found: float) -> float:
        """scikit-learn's time without a tree, when each query finds so many rows."""
        pair = 90 if self.metric == "haversine" else 6
        pair_by_dims = (0.07 if self.metric in _BY_PRODUCT else 0.9) * self.dims
        shared = self.rows * (50 + 2.5 * self.dims + self.queries * (pair + pair_by_dims))
        # These miss its compiled loop, and NumPy goes over the whole distance matrix on one core.
        serial = 8 if self.metric == "cosine" or self.dtype not in (np.float32, np.float64) else 0
        shared += self.queries * found * 150
        return self.queries * self.rows * serial + shared / self.their_threads

    def tree(self, distances: float, jobs: int) -> float:
        """scikit-learn's time with a tree that computes so many distances for each query."""
        each = 90 if self.metric == "haversine" else 15 + 2 * self.dims
        return self.queries * (1500 + distances * each) / jobs

    def engine(self, found: float, near: float) -> float:
        """surefoot's time, when each query has `near` candidates to re-rank in float64."""
        cores = min(threads(), self.their_threads) ** _SCALING
        scan = self.rows * (0.7 + (0.015 if self.metric in _BY_PRODUCT else 0.07) * self.dims)
        serial = self.queries * found * (30 if self.in_our_tree else 400 if self.by_radius else 50)
        if self.dtype == np.float64:  # Its range is checked on one core.
            serial += (self.rows + self.queries) * (30 + 2 * self.dims)
        if self.in_our_tree:
            search = self.queries * (min(300 * 1.7**self.dims, 1000 + scan) + 60 * found)
            build = self.rows * (120 + 20 * self.dims)
            start = _GPU_START if self.on_gpu else 1e6
            return float(start + serial + self.queries * 100 + (search + build) / cores)
        exact = min(max(found, near) * (400 + 3 * self.dims), self.rows * (12 + 0.5 * self.dims))
        search = self.queries * (4000 + 60 * self.dims + scan + exact)
        pack = self.rows * (150 + 7 * self.dims)
        serial += 4e6 + self.rows * 50 + self.queries * 500
        if self.on_gpu:
            return _GPU_START + serial + self.rows * self.dims + (search + pack) / _GPU_CORES
        return float(serial + (search + pack) / cores)


def is_tiny(queries: int, rows: int) -> bool:
    return queries < _FEWEST_QUERIES or queries * rows < _FEWEST_PAIRS


def argmin_pays(rows: HostArray, queries: int, metric: str, on_gpu: bool) -> bool:
    count, dims = rows.shape
    job = _Job(count, dims, queries, rows.dtype, False, metric, on_gpu, sklearn_threads())
    return not is_tiny(queries, count) and job.brute(1) > _MARGIN * job.engine(1, _NEAR_CENTRES)


def lloyd_pays(rows: HostArray, centres: int, on_gpu: bool) -> bool:
    """For one step of a short run, with its share of the run's checks and packing."""
    (count, dims), cores = rows.shape, sklearn_threads()
    theirs = count * (50 + 2 * dims + centres * (3 + 0.006 * rows.itemsize * dims)) / cores
    shared = count * (120 + 3 * dims + centres * (0.6 + 0.025 * dims))
    serial = 5e5 + count * (10 + 0.2 * dims)
    if on_gpu:
        ours = serial + _GPU_START / _LLOYD_STEPS + shared / _GPU_CORES
    else:
        ours = serial + (shared + 40 * centres * dims) / min(threads(), cores) ** _SCALING
    return bool(theirs > _MARGIN * ours)


def why_sklearn_is_faster(search: Search, on_gpu: bool) -> str | None:
    """None if the engine is clearly faster. The cheapest estimates are tried first."""
    estimator = search.estimator
    rows, dims = estimator._fit_X.shape
    if is_tiny(search.count, rows):
        return SMALL
    if search.metric in BIT_METRICS:  # scikit-learn spends on a bit what the engine does on a row.
        if search.metric == "hamming" and search.count * rows * dims < _FEWEST_HAMMING_BITS:
            return SMALL
        shallow = dims <= _SHALLOW_BITS and rows > _MANY_ROWS
        few = search.count < _FEWEST_TREE_QUERIES
        return TREE if estimator._tree is not None and (shallow or few) else None
    job = _Job(
        rows=rows,
        dims=dims,
        queries=search.count,
        dtype=search.rows.dtype,
        by_radius=not search.k,
        metric=search.metric,
        on_gpu=on_gpu,
        their_threads=sklearn_threads(),
    )
    ours = _MARGIN * job.engine(search.k, 0)
    try:
        theirs = job.brute(search.k) if estimator._tree is None else _tree_time(search, job, ours)
        if theirs < ours:
            return SMALL if estimator._tree is None else TREE
        if job.in_our_tree and search.k:  # ties cost a tree nothing
            return None
        if job.in_our_tree and estimator._tree is not None:
            return TREE if theirs < _MARGIN * job.engine(_found_in_tree(search), 0) else None
        near = _near_rows(search, theirs)
    except (TypeError, ValueError):
        return None  # The queries are bad, and their own check will say how.
    return TIES if theirs < _MARGIN * job.engine(search.k or near, near) else None


def _tree_time(search: Search, job: _Job, to_beat: float) -> float:
    """From the number of distances that the tree computes for a few of the queries."""
    tree, jobs = search.estimator._tree, effective_n_jobs(search.estimator.n_jobs)
    fewest = _FEWEST_SHALLOW_TREE_QUERIES if job.dims <= _SHALLOW_DIMS else _FEWEST_TREE_QUERIES
    if job.queries < fewest or job.tree(job.rows, jobs) < to_beat:
        return 0
    queries = _some_queries(search, _TREE_SAMPLE)
    metric = METRICS[search.metric]
    if search.k:
        return job.tree(_trees.nearest_work(tree, metric, queries, search.k), jobs)
    return job.tree(
        _trees.radius_work(tree, metric, queries, _some_radii(search, len(queries))), jobs
    )


def _found_in_tree(search: Search) -> float:
    """How many rows a radius search finds for each of a few queries."""
    queries = _some_queries(search, _TREE_SAMPLE)
    radii = _some_radii(search, len(queries))
    return float(search.estimator._tree.query_radius(queries, radii, count_only=True).mean())


def _near_rows(search: Search, budget: float) -> float:
    """From a sample: how many candidates for each query a float32 scan leaves to re-rank."""
    rows = search.rows
    count, dims = rows.shape
    size = _SAMPLING_SHARE * budget / (_SAMPLE_QUERIES * (dims + 8))
    sample = rows[_sample(count, int(min(max(size, 64), _SAMPLE_ROWS)), seed=0)].astype(np.float64)
    queries = _some_queries(search, _SAMPLE_QUERIES)
    distances, resolution = _sample_distances(queries, sample, search.metric)
    if search.k:
        near = (distances <= distances.min(axis=1, keepdims=True) + resolution).sum(axis=1) - 1
    else:
        radii = _on_sample_scale(_some_radii(search, len(queries)), search.metric)
        near = (distances <= radii[:, None] + resolution).sum(axis=1)
    return float(near.mean() * count / len(sample))


def _sample_distances(
    queries: HostArray, rows: HostArray, metric: str
) -> tuple[HostArray, HostArray]:
    """Distances as the scan sees them, and for each query the gap that it cannot resolve."""
    if metric == "haversine":
        queries, rows = sphere_points(queries), sphere_points(rows)
    scanned = {"manhattan": "cityblock", "chebyshev": "chebyshev", "cosine": "cosine"}
    distances = np.nan_to_num(cdist(queries, rows, scanned.get(metric, "sqeuclidean")), nan=1)
    return distances, np.median(distances, axis=1, keepdims=True) * (rows.shape[1] + 4) * 2.0**-22


def _on_sample_scale(radius: HostArray, metric: str) -> HostArray:
    return radius * radius if metric in ("euclidean", "haversine") else radius


def _some_queries(search: Search, size: int) -> HostArray:
    source = search.rows if search.X is None else search.X
    queries = np.asarray(_safe_indexing(source, _sample(search.count, size, seed=1)), np.float64)
    if queries.shape[1:] != search.rows.shape[1:] or not np.isfinite(queries).all():
        raise ValueError("the queries have the wrong shape, or are not finite")
    return queries


def _some_radii(search: Search, size: int) -> HostArray:
    """Those of `_some_queries`."""
    return np.asarray(np.asarray(search.radii)[_sample(search.count, size, seed=1)])


def _sample(count: int, size: int, seed: int) -> HostArray:
    return np.random.default_rng(seed).choice(count, min(count, size), replace=False, shuffle=False)
