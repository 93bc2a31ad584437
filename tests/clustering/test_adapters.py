"""k-means through scikit-learn's, FAISS's and Dask's interfaces."""

import itertools
import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client
from scipy import sparse
from sklearn import cluster
from sklearn.metrics import pairwise, pairwise_distances_argmin, pairwise_distances_argmin_min
from sklearn.utils.estimator_checks import check_estimator
from support import answers
from support.answers import assert_identical
from threadpoolctl import threadpool_limits

import surefoot as sf
import surefoot.dask
import surefoot.faiss
from surefoot.sklearn import KMeans, patch, summary

X = np.random.default_rng(0).normal(size=(600, 5)) + 3
WEIGHTS = np.random.default_rng(1).random(600)
FAR_START = np.vstack([X[:11], np.full(5, 99)])  # its last cluster is empty


@pytest.fixture(scope="module", autouse=True)
def _one_openmp_thread():
    """On a busy machine, its threads would spend seconds waiting for each other."""
    with threadpool_limits(1):
        yield


def assert_same_fit(ours, theirs):
    assert ours.n_iter_ == theirs.n_iter_
    assert_identical([ours.labels_], [theirs.labels_])
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, 1e-12, strict=True)
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-12)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize(
    "options",
    [
        {"tol": 0},
        {"tol": 0.02},
        {"max_iter": 2},
        {"init": "random", "n_init": 2},
        {"init": FAR_START},
        {"init": lambda rows, k, random_state: rows[:k].copy()},
    ],
)
def test_the_estimator_follows_sklearn(options, weights):
    ours, theirs = (
        kind(12, random_state=0, **options).fit(X, sample_weight=weights)
        for kind in (KMeans, cluster.KMeans)
    )
    assert_same_fit(ours, theirs)
    assert_identical([ours.predict(X + 0.5)], [theirs.predict(X + 0.5)])
    assert ours.score(X, None, weights) == pytest.approx(theirs.score(X, None, weights))


@pytest.mark.filterwarnings("ignore")
def test_check_estimator():
    """scikit-learn's own KMeans fails these two: its start is drawn by position."""
    names = (f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse"))
    expected = dict.fromkeys(names, "a weight is not the same draw as repeated rows")
    results = check_estimator(KMeans(2, max_iter=5), expected_failed_checks=expected)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_float32_labels_are_those_of_the_rounded_centres():
    rows = (X + 1e6).astype(np.float32)
    model = pickle.loads(pickle.dumps(KMeans(12, random_state=0, device="cpu").fit(rows)))
    assert (model.cluster_centers_.dtype, model.report_.device) == (np.float32, "cpu")
    expected = answers.nearest(model.cluster_centers_, rows, 1)[1].ravel()
    assert model.labels_.tolist() == model.predict(rows).tolist() == expected.tolist()


def test_verbose_says_how_it_ended(capsys):
    KMeans(2, init=[[0], [1]], tol=0, verbose=1).fit([[0], [1], [2]])
    assert capsys.readouterr().out.splitlines() == [
        "Iteration 0, inertia 1.0.",
        "Iteration 1, inertia 0.5.",
        "Converged at iteration 1: strict convergence.",
    ]


def test_sparse_rows_are_sklearns_unless_a_device_is_named():
    assert KMeans(2).fit(sparse.csr_array(X)).report_.device == "scikit-learn"
    with pytest.raises(ValueError, match="the input is sparse"):
        KMeans(2, device="cpu").fit(sparse.csr_array(X))


def test_the_patch_serves_lloyd_steps():
    def fit():
        return cluster.KMeans(12, random_state=0).fit(X, sample_weight=WEIGHTS)

    with patch(force=True):
        ours = fit()
    assert summary().served == {"cpu": 1}
    assert_same_fit(ours, fit())
    with patch("cpu"):
        fit()
        with pytest.warns(RuntimeWarning, match="the input is sparse"):
            cluster.KMeans(2).fit(sparse.csr_array(X))
    assert (summary().served.total(), summary().declined.total()) == (0, 2)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_the_patch_serves_argmin_through_names_imported_before(metric):
    rows, queries, original = X[:50].round() + 1e9, X.round() + 1e9, pairwise.ArgKmin
    distances, ids = (each.ravel() for each in answers.nearest(rows, queries, 1, metric))
    with patch(force=True):
        both = pairwise_distances_argmin_min(queries, rows, metric=metric)
        alone = pairwise_distances_argmin(rows, queries, axis=0, metric=metric)
    assert_identical((*both, alone), (ids, distances, ids))
    assert summary().served == {"cpu": 2}
    assert pairwise.ArgKmin is original


@pytest.mark.filterwarnings("ignore:Some metric_kwargs")
@pytest.mark.parametrize(
    "options",
    [{}, {"metric": "cosine"}, {"metric": "canberra"}, {"metric_kwargs": {"squared": False}}],
)
def test_other_argmins_are_left_to_sklearn(options):
    with patch():
        patched = pairwise_distances_argmin_min(X, X[:9], **options)
    assert_identical(patched, pairwise_distances_argmin_min(X, X[:9], **options))
    assert (summary().served.total(), summary().declined.total()) == (0, 1)


@pytest.mark.parametrize("spherical", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_kmeans_follows_faiss(spherical, weighted):
    faiss = pytest.importorskip("faiss")
    rows = (X - 3).astype(np.float32)
    weights = (WEIGHTS * (np.arange(len(X)) % 9 != 8)).astype(np.float32) if weighted else None
    ours, theirs = (it.Kmeans(5, 8, niter=4, spherical=spherical) for it in (surefoot.faiss, faiss))
    assert ours.train(rows, weights, rows[:8]) == pytest.approx(
        theirs.train(rows, weights, rows[:8])
    )
    np.testing.assert_allclose(ours.centroids, theirs.centroids, atol=1e-5, strict=True)
    np.testing.assert_allclose(ours.obj, theirs.obj, 1e-5, strict=True)
    for mine, other in zip(ours.assign(rows), theirs.assign(rows), strict=True):
        np.testing.assert_allclose(mine, other, atol=1e-4, strict=True)
    for name in ("imbalance_factor", "nsplit"):
        assert ours.iteration_stats[-1][name] == pytest.approx(theirs.iteration_stats[-1][name])


def test_faiss_sampling_restarts_and_partial_starts():
    def trained(init=None, **options):
        means = surefoot.faiss.Kmeans(5, 8, **options)
        means.train(X, init_centroids=init)
        return means

    assert trained(nredo=5).obj[-1] < trained().obj[-1]
    assert trained(max_points_per_centroid=1).obj.tolist() == [0]
    assert trained(X[:2], niter=0).centroids[:2].tolist() == X[:2].astype(np.float32).tolist()
    assert trained(init_method=1).index.ntotal == 8
    with pytest.raises(RuntimeError, match="frozen_centroids is not supported"):
        trained(frozen_centroids=True)
    with pytest.raises(AttributeError, match="no parameter 'iters'"):
        trained(iters=3)
    with pytest.raises(RuntimeError, match="3 training points, fewer than 8"):
        trained().train(X[:3])
    with pytest.raises(AssertionError, match="call train"):
        surefoot.faiss.Kmeans(5, 8).assign(X)


@pytest.mark.parametrize(
    "options",
    [{"weights": WEIGHTS}, {"init": "random", "metric": "cosine"}, {"init": FAR_START}],
)
def test_any_chunks_give_one_machines_result(options):
    rows = da.from_array(X, ((1, 0, 300, 40, 9, 100, 150), 3))
    with dask.config.set(scheduler="sync"):
        result = surefoot.dask.kmeans(rows, 12, iterations=3, **options)
    expected = sf.kmeans(X, 12, iterations=3, **options)
    assert_identical(result, expected)
    assert (result.inertia, result.report.device) == (expected.inertia, "cpu")


def test_a_dask_client_with_lazy_weights():
    private = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with Client(processes=False, n_workers=2, set_as_default=False, **private) as client:
        rows, weights = da.from_array(X, 200), da.from_array(WEIGHTS, 250)
        result = surefoot.dask.kmeans(rows, 4, iterations=2, weights=weights, client=client)
    assert_identical(result, sf.kmeans(X, 4, iterations=2, weights=WEIGHTS))


def test_chunks_that_are_bad_or_change_between_passes():
    rows, calls = da.from_array(X, 200), itertools.count()
    with dask.config.set(scheduler="sync"):
        with pytest.raises(ValueError, match="changed"):
            surefoot.dask.kmeans(rows.map_blocks(lambda block: block + next(calls)), 3)
        with pytest.raises(ValueError, match="row 600 of data holds NaN"):
            surefoot.dask.kmeans(da.vstack([rows, np.full((1, 5), np.nan)]), 3)
