"""The patch: what it reaches, what it leaves to scikit-learn, and how it says so."""

import functools
import logging
import pickle
import subprocess
import sys
import threading

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.cluster import DBSCAN, OPTICS
from sklearn.datasets import make_blobs
from sklearn.manifold import TSNE, Isomap
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import (
    BallTree,
    KNeighborsClassifier,
    LocalOutlierFactor,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    _base,
)

import surefoot as sf
import surefoot.sklearn
from surefoot._errors import DeviceLostError
from surefoot.sklearn import _costs, patch, summary, unpatch

X, Y = make_blobs(200, 5, cluster_std=3, random_state=0)
ORIGINAL = NearestNeighbors.kneighbors


def gaussian(rows, dims):
    return np.random.default_rng(0).standard_normal((rows, dims))


def test_it_reaches_what_was_imported_and_fitted_before():
    estimator = NearestNeighbors().fit(X)
    before = estimator.kneighbors()
    with patch("reference", force=True):
        np.testing.assert_allclose(estimator.kneighbors(), before)
        assert b"surefoot" not in pickle.dumps(estimator)
    estimator.kneighbors()
    assert summary().served == {"reference": 1}
    assert NearestNeighbors.kneighbors is ORIGINAL


JOBS = {
    "DBSCAN": lambda: DBSCAN(4).fit_predict(X),
    "OPTICS": lambda: OPTICS().fit(X[:50]).reachability_,
    "LOF": lambda: LocalOutlierFactor().fit(X).negative_outlier_factor_,
    "Isomap": lambda: Isomap(n_neighbors=80).fit(X).dist_matrix_,
    "TSNE": lambda: TSNE(perplexity=5, max_iter=250, random_state=0).fit_transform(X[:60]),
    "k votes": lambda: KNeighborsClassifier(p=1, algorithm="brute").fit(X, Y).predict(X),
    "radius votes": lambda: (
        RadiusNeighborsClassifier(9, p=1, algorithm="brute").fit(X, Y).predict(X)
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_it_reaches_other_estimators(job):
    expected = JOBS[job]()
    with patch(force=True):
        np.testing.assert_allclose(JOBS[job](), expected, rtol=1e-6)
    assert summary().served["cpu"] and not summary().declined


@pytest.mark.parametrize("job", ["LOF", "k votes", "radius votes"])
def test_a_call_left_to_sklearn_is_counted_once(job):
    with patch():
        JOBS[job]()
    assert (summary().served, summary().declined) == ({}, {_costs.SMALL: 1})


def test_edits_after_fit_count_as_they_do_unpatched():
    rows = gaussian(2000, 20)
    estimator = NearestNeighbors(n_neighbors=1, algorithm="brute").fit(rows)
    queries = rows[:50].copy()
    for edit in (lambda: None, lambda: rows[7].fill(9), lambda: np.negative(rows, out=rows)):
        edit()
        with patch(force=True):
            found = estimator.kneighbors(queries, return_distance=False)
        assert summary().served == {"cpu": 1}
        np.testing.assert_array_equal(found, estimator.kneighbors(queries, return_distance=False))


@pytest.mark.parametrize(
    ("rows", "queries", "options", "outcome"),
    [
        (gaussian(30_000, 32), 1000, {}, "cpu"),
        (gaussian(30_000, 12), 1000, {}, "cpu"),
        (gaussian(30_000, 32), 200, {"p": 1}, "cpu"),
        (gaussian(30_000, 32), 8, {}, _costs.SMALL),
        (gaussian(100, 32), 100, {}, _costs.SMALL),
        (gaussian(100_000, 2), 5000, {}, _costs.TREE),
        (gaussian(100_000, 1) * np.ones(12), 1000, {}, _costs.TREE),
        (make_blobs(30_000, 32, cluster_std=1e-4, random_state=0)[0], 1000, {}, _costs.TIES),
    ],
    ids=["brute", "deep tree", "manhattan", "few queries", "few rows", "map", "line", "clusters"],
)
@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_the_faster_side_gets_the_search(monkeypatch, rows, queries, options, outcome, convert):
    monkeypatch.setattr(_costs, "sklearn_threads", lambda: 1)
    estimator = NearestNeighbors(**options).fit(rows)
    with patch("cpu"):
        estimator.kneighbors(convert(rows[:queries]))
    assert summary().served + summary().declined == {outcome: 1}


@pytest.mark.parametrize(("radius", "outcome"), [(4.0, "cpu"), (7.5, _costs.TIES)])
def test_a_radius_that_holds_many_rows_stays_with_sklearn(monkeypatch, radius, outcome):
    monkeypatch.setattr(_costs, "sklearn_threads", lambda: 1)
    rows = gaussian(20_000, 32)
    with patch("cpu"):
        NearestNeighbors(radius=radius).fit(rows).radius_neighbors(rows[:1000])
    assert summary().served + summary().declined == {outcome: 1}


@pytest.mark.parametrize(
    ("search", "size", "outcome"),
    [
        ("kneighbors", 5, "cpu"),
        ("radius_neighbors", 0.1, "cpu"),
        ("radius_neighbors", 0.8, _costs.TREE),
    ],
)
def test_few_dimensions_are_taken_from_the_tree(monkeypatch, search, size, outcome):
    monkeypatch.setattr(_costs, "sklearn_threads", lambda: 1)
    rows = gaussian(20_000, 3)
    with patch("cpu"):
        getattr(NearestNeighbors().fit(rows), search)(rows[:8000], size)
    assert summary().served + summary().declined == {outcome: 1}


def _haversine_in_degrees():
    return NearestNeighbors(metric="haversine").fit(X[:, :2] * 4).kneighbors()


def _ragged_sizes(radius):
    return list(map(len, NearestNeighbors().fit(X).radius_neighbors(X, radius)[1]))


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (lambda: NearestNeighbors().fit(sparse.csr_array(X)).kneighbors(), "sparse"),
        (lambda: NearestNeighbors(metric="canberra").fit(X).kneighbors(), "'canberra'"),
        (lambda: NearestNeighbors(metric=np.dot).fit(X[:9] ** 2).kneighbors(), "callable"),
        (lambda: NearestNeighbors().fit(BallTree(X, metric="l1")).kneighbors(), "another metric"),
        (lambda: _ragged_sizes(np.linspace(-1, 9, len(X))), "radius"),
        (_haversine_in_degrees, "radians"),
    ],
)
def test_unsupported_searches_are_logged_counted_and_warned_of(job, reason, caplog, recwarn):
    expected = job()
    with patch(force=True), caplog.at_level(logging.INFO, "surefoot.sklearn"):
        np.testing.assert_array_equal(job(), expected)
    assert not recwarn
    assert reason in caplog.text
    assert reason in str(summary())
    assert (summary().served.total(), summary().declined.total()) == (0, 1)
    with patch("cpu", force=True), pytest.warns(RuntimeWarning, match=f"instead of cpu.*{reason}"):
        np.testing.assert_array_equal(job(), expected)


@pytest.mark.filterwarnings("error")
def test_small_and_precomputed_searches_do_not_warn():
    with patch("cpu"):
        graph = NearestNeighbors().fit(X).kneighbors_graph(X, 9, mode="distance")
        NearestNeighbors(metric="precomputed").fit(graph).kneighbors()
    assert summary().declined.total() == 2


def test_a_lost_device_does_not_break_the_program(monkeypatch):
    def lose(*arguments):
        raise DeviceLostError("the card is gone")

    monkeypatch.setattr(sf.Index, "search", lose)
    expected = JOBS["k votes"]()
    with patch("cpu", force=True), pytest.warns(RuntimeWarning, match="the card is gone"):
        np.testing.assert_array_equal(JOBS["k votes"](), expected)


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        (np.full((5000, 12), np.nan),),
        (np.zeros((5000, 3)),),
        (np.zeros(5000),),
        ([["a"] * 12] * 5000,),
        (np.zeros((0, 12)),),
        (3.0,),
        (None, 0),
        (None, 2.5),
        (None, 5000),
    ],
)
def test_bad_calls_get_sklearns_own_errors(arguments, force):
    estimator = NearestNeighbors().fit(gaussian(5000, 12))
    with pytest.raises((TypeError, ValueError)) as expected:
        estimator.kneighbors(*arguments)
    with patch(force=force), pytest.raises(expected.type) as caught:
        estimator.kneighbors(*arguments)
    assert str(caught.value) == str(expected.value)


def test_a_missing_device_is_an_error_at_once():
    with pytest.raises(sf.SurefootError, match="cuda:99"):
        patch("cuda:99")
    assert NearestNeighbors.kneighbors is ORIGINAL


def test_patches_nest_and_reach_every_thread():
    search = NearestNeighbors().fit(X).kneighbors
    patch("cpu", force=True)
    with patch("reference", force=True):
        thread = threading.Thread(target=JOBS["LOF"])
        thread.start()
        thread.join()
    JOBS["LOF"]()
    unpatch()
    unpatch()
    search()
    assert summary().served == {"reference": 1, "cpu": 1}


def test_our_estimators_keep_their_own_device():
    with patch("reference", force=True):
        estimator = surefoot.sklearn.KNeighborsClassifier(device="cpu").fit(X, Y)
        estimator.predict(X)
    assert estimator.report_.device == "cpu"


def test_another_librarys_wrapper_survives_unpatch():
    patch(force=True)
    inner = _base.KNeighborsMixin.kneighbors
    outer = functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs))
    _base.KNeighborsMixin.kneighbors = outer
    unpatch()
    JOBS["LOF"]()
    survivor, _base.KNeighborsMixin.kneighbors = _base.KNeighborsMixin.kneighbors, inner
    assert survivor is outer
    assert not summary().served


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (_base, "KNeighborsMixin", None),
        (_base.RadiusNeighborsMixin, "radius_neighbors", None),
        (_base.KNeighborsMixin, "kneighbors", lambda self, X, k: None),
        (NearestNeighbors, "kneighbors", lambda self: None),
        (_base.NeighborsBase, "_fit", lambda self, X, y=None: self),
        (joblib.parallel, "BatchedCalls", None),
    ],
)
def test_a_moved_hook_is_an_error_at_patch_time(monkeypatch, owner, name, replacement):
    if replacement is None:
        monkeypatch.delattr(owner, name)
    else:
        monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(sf.SurefootError, match=r"does not fit scikit-learn \d"):
        patch()
    monkeypatch.undo()
    assert NearestNeighbors.kneighbors is ORIGINAL


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("backend", ["loky", "multiprocessing", "threading"])
def test_it_reaches_joblibs_workers_and_leaves_them_again(backend):
    def scores():
        return cross_val_score(KNeighborsClassifier(), X, Y, cv=4, n_jobs=2).tolist()

    with joblib.parallel_config(backend):
        expected = scores()  # loky's workers now exist, and are used again
        with sf.configure(device="reference"), patch(force=True):
            JOBS["LOF"]()
            assert scores() == expected
        assert summary().served == {"reference": 5}
        assert scores() == expected
        assert summary().served == {"reference": 5}


def test_workers_are_unpatched_with_their_parent():
    def patched_in_workers():
        def probe():
            from sklearn.neighbors import NearestNeighbors

            return hasattr(NearestNeighbors.kneighbors, "__wrapped__")

        return joblib.Parallel(2)(joblib.delayed(probe)() for _ in range(6))

    with patch():
        assert patched_in_workers() == [True] * 6
    assert patched_in_workers() == [False] * 6


SCRIPT = """
import sys
import beside
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

class Mine(KNeighborsClassifier):
    pass

if __name__ == "__main__":
    rows, labels = [[i] for i in range(40)], [0, 1] * 20
    cross_val_score(Mine(), rows, labels, cv=2, n_jobs=2, error_score="raise")
    print(*sys.argv[1:])
    sys.exit(3)
"""


def run_module(*arguments, cwd=None):
    command = [sys.executable, "-m", "surefoot.sklearn", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


def test_running_a_script(tmp_path):
    (tmp_path / "beside.py").touch()
    (tmp_path / "job.py").write_text(SCRIPT)
    run = run_module("--force", "--device", "reference", tmp_path / "job.py", "--quiet", "-m", "x")
    assert (run.returncode, run.stdout) == (3, "--quiet -m x\n"), run.stderr
    assert run.stderr == "surefoot did 2 of 2 neighbour searches\n        2 on reference\n"


def test_running_a_module(tmp_path):
    (tmp_path / "job.py").write_text("import sys; print(__name__, *sys.argv[1:])")
    run = run_module("--quiet", "-m", "job", "--force", "--", "x", cwd=tmp_path)
    assert (run.returncode, run.stdout, run.stderr) == (0, "__main__ --force -- x\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "no file missing.py"),
        (["--", "missing.py"], "no file missing.py"),
        (["-m", "missing.job"], "no module missing.job"),
        (["--device", "cuda:99", __file__], "cuda:99"),
    ],
)
def test_bad_command_lines(arguments, message):
    run = run_module(*arguments)
    assert run.returncode == 2
    assert message in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.gpu
def test_on_a_gpu():
    rows = gaussian(200_000, 64)
    estimator = NearestNeighbors().fit(rows)
    expected = estimator.kneighbors(rows[:4000] + 1)
    with patch("gpu"):
        np.testing.assert_allclose(estimator.kneighbors(rows[:4000] + 1), expected)
    assert summary().served == {sf.devices()[0].name: 1}
