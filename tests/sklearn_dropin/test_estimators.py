"""The estimators of surefoot.sklearn, alone and inside other people's tools."""

import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn import neighbors
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.exceptions import NotFittedError
from sklearn.manifold import TSNE
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import surefoot as sf
from surefoot import sklearn as ours

NAMES = [name for name in ours.__all__ if name[0].isupper() and name != "KMeans"]
X, Y = make_classification(300, 6, n_informative=4, n_classes=3, random_state=0)
TRAIN, QUERIES, LABELS = X[:250], X[250:], Y[:250]
METRICS = [
    {},
    {"p": 1},
    {"p": np.inf},
    {"metric": "l2"},
    {"metric": "cityblock"},
    {"metric": "infinity"},
    {"metric": "sqeuclidean"},
    {"metric": "cosine"},
]


def outputs(estimator):
    estimator.fit(TRAIN, LABELS)
    methods = ("predict", "predict_proba", "transform", "score_samples", "kneighbors_graph")
    results = [getattr(estimator, name)(QUERIES) for name in methods if hasattr(estimator, name)]
    return [result.toarray() if sparse.issparse(result) else result for result in results]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [*(getattr(ours, name)() for name in NAMES), ours.LocalOutlierFactor(novelty=True)],
    ids=repr,
)
def test_check_estimator(estimator):
    results = check_estimator(estimator)
    assert sum(result["status"] == "passed" for result in results) > 30


@pytest.mark.parametrize("name", NAMES)
def test_parameters_are_sklearns_and_device(name):
    estimator = getattr(ours, name)(device="cpu")
    assert estimator.get_params() == {**getattr(neighbors, name)().get_params(), "device": "cpu"}
    assert repr(clone(estimator)) == f"{name}(device='cpu')"
    assert "device" in inspect.signature(type(estimator)).parameters


@pytest.mark.parametrize("metric", METRICS, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_results_match_sklearn(name, metric):
    options = dict(metric)
    if name.startswith("Radius"):
        options["radius"] = 0.5 if metric.get("metric") == "cosine" else 14.0
    if name == "LocalOutlierFactor":
        options["novelty"] = True
    estimator = getattr(ours, name)(device="cpu", **options)
    expected = outputs(getattr(neighbors, name)(**options))
    for found, wanted in zip(outputs(estimator), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9)
    assert estimator.report_.device == "cpu"


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.integers(2, 400), st.integers(1, 12), st.booleans())
def test_radius_matches_sklearn_at_the_boundary(seed, rows, dims, own):
    grid = np.random.default_rng(seed).integers(4, size=(rows + 5, dims)).astype(float)
    queries = None if own else grid[:5]
    found, wanted = (
        module.NearestNeighbors(radius=2.0, algorithm="brute")
        .fit(grid[5:])
        .radius_neighbors(queries)
        for module in (ours, neighbors)
    )
    for our_lists, their_lists in zip(found, wanted, strict=True):
        assert (our_lists.dtype, our_lists.shape) == (object, their_lists.shape)
        assert our_lists[0].dtype == their_lists[0].dtype
        assert [a.tolist() for a in our_lists] == [a.tolist() for a in their_lists]


def test_answers_are_exact_where_sklearns_cancel():
    rows = np.array([[30, 40], [6, 8], [3, 4], [0, 0]]) + 2.0**40
    distances, ids = ours.NearestNeighbors(n_neighbors=4).fit(rows).kneighbors(rows[3:])
    assert (distances.tolist(), ids.tolist()) == ([[0, 5, 10, 50]], [[3, 2, 1, 0]])


def test_haversine_takes_radians_and_refuses_degrees():
    places = np.random.default_rng(0).uniform(-80, 80, (200, 2))
    found, wanted = (
        module.NearestNeighbors(metric="haversine").fit(np.radians(places)).kneighbors()
        for module in (ours, neighbors)
    )
    np.testing.assert_allclose(found, wanted, rtol=1e-9)
    with pytest.raises(ValueError, match="radians"):
        ours.NearestNeighbors(metric="haversine").fit(places)


def test_report():
    estimator = ours.KNeighborsClassifier(device="reference", metric="manhattan")
    with pytest.raises(NotFittedError):
        _ = estimator.report_
    assert estimator.fit(TRAIN, LABELS).report_ is None
    estimator.predict(QUERIES)
    assert estimator.report_.device == "reference"
    estimator.set_params(device="cpu").predict(QUERIES)
    assert estimator.report_.device == "cpu"


def test_no_tree_is_built_for_the_engine():
    estimator = ours.NearestNeighbors().fit(TRAIN)
    assert (estimator._tree, estimator.algorithm) == (None, "auto")


def test_a_tree_that_is_asked_for_is_used_unless_a_device_is_named():
    for device, expected in [("auto", "scikit-learn"), ("cpu", "cpu")]:
        estimator = ours.NearestNeighbors(algorithm="kd_tree", device=device).fit(TRAIN)
        estimator.kneighbors()
        assert estimator.report_.device == expected


@pytest.mark.parametrize(
    ("options", "convert", "reason"),
    [
        ({}, sparse.csr_array, "sparse"),
        ({"metric": "canberra"}, np.asarray, "'canberra' is not supported"),
        ({"p": 3}, np.asarray, "p of 1, 2 or infinity"),
        ({"metric_params": {"w": np.arange(6.0)}}, np.asarray, "without weights"),
        ({"metric": lambda a, b: abs(a - b).sum(), "algorithm": "brute"}, np.asarray, "callable"),
    ],
)
def test_unsupported_searches_go_to_sklearn_or_raise(options, convert, reason):
    rows, queries = convert(TRAIN), convert(QUERIES)
    estimator = ours.KNeighborsClassifier(**options).fit(rows, LABELS)
    expected = neighbors.KNeighborsClassifier(**options).fit(rows, LABELS).predict(queries)
    np.testing.assert_array_equal(estimator.predict(queries), expected)
    assert estimator.report_.device == "scikit-learn"
    assert reason in estimator.report_.reason
    with pytest.raises(sf.SurefootError, match=f"cpu cannot do this search.*{reason}"):
        ours.KNeighborsClassifier(device="cpu", **options).fit(rows, LABELS)
    with sf.configure(device="cpu"), pytest.raises(ValueError, match=reason):
        estimator.predict(queries)


@pytest.mark.parametrize(("algorithm", "device"), [("auto", "cpu"), ("ball_tree", "scikit-learn")])
def test_a_radius_for_each_query(algorithm, device):
    rows = np.arange(4.0)[:, None]
    model = ours.NearestNeighbors(algorithm=algorithm).fit(rows)
    assert list(map(len, model.radius_neighbors(rows[:2], [0.5, 1.5])[1])) == [1, 3]
    assert model.report_.device == device


def test_a_missing_device_is_an_error_at_fit():
    with pytest.raises(sf.SurefootError, match="cuda:99"):
        ours.NearestNeighbors(device="cuda:99").fit(TRAIN)


def test_edits_after_fit_do_not_reach_the_estimator():
    rows = TRAIN.copy()
    estimator = ours.NearestNeighbors().fit(rows)
    before = estimator.kneighbors(QUERIES)
    rows[:] = rows[::-1].copy()
    for twin in (estimator, copy.deepcopy(estimator)):
        np.testing.assert_array_equal(twin.kneighbors(QUERIES), before)


def test_data_frames():
    frame = pd.DataFrame(X, columns=list("abcdef")).astype({"a": "Float64", "b": "float32"})
    labels = pd.Series(np.array(["x", "y", "z"])[Y])
    estimator = ours.KNeighborsClassifier(1).fit(frame, labels)
    assert estimator.predict(frame).tolist() == labels.tolist()
    assert estimator.report_.device == "cpu"
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(frame[list("fedcba")])
    with pytest.warns(UserWarning, match="feature names") as caught:
        estimator.predict(X)
    assert len(caught) == 1


def test_grid_search_over_a_pipeline_in_two_processes():
    def search(classifier):
        grid = {"kneighborsclassifier__n_neighbors": [1, 5, 9]}
        pipeline = make_pipeline(StandardScaler(), classifier)
        return GridSearchCV(pipeline, grid, cv=3, n_jobs=2, error_score="raise").fit(X, Y)

    found, wanted = search(ours.KNeighborsClassifier()), search(neighbors.KNeighborsClassifier())
    scores = [it.cv_results_["mean_test_score"].tolist() for it in (found, wanted)]
    assert scores[0] == scores[1]
    assert found.score(X, Y) == wanted.score(X, Y)
    assert found.best_estimator_[-1].report_.device == "cpu"


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_pickled_classifier_predicts_in_a_fresh_interpreter(device):
    estimator = ours.KNeighborsClassifier(device=device).fit(TRAIN, LABELS)
    labels = estimator.predict(QUERIES)
    program = (
        "import pickle, sys\n"
        "estimator, queries = pickle.load(sys.stdin.buffer)\n"
        "print(*estimator.set_params(device='cpu').predict(queries), estimator.report_.device)\n"
    )
    data = pickle.dumps((estimator, QUERIES))
    assert len(data) < 2 * X.nbytes
    output = subprocess.check_output([sys.executable, "-c", program], input=data)
    assert output.decode().split() == [*map(str, labels), "cpu"]


def test_as_the_graph_source_for_tsne():
    options = {"perplexity": 5, "init": "random", "random_state": 0, "max_iter": 250}
    found, wanted = (
        make_pipeline(
            module.KNeighborsTransformer(n_neighbors=16), TSNE(metric="precomputed", **options)
        ).fit_transform(X[:80].round(0) + np.arange(80)[:, None] / 1024)
        for module in (ours, neighbors)
    )
    np.testing.assert_allclose(found, wanted, atol=1e-3)


def test_what_umap_needs():
    """UMAP(precomputed_knn=(ids, distances)) wants each row first, and writes to both arrays."""
    distances, ids = ours.NearestNeighbors(n_neighbors=15).fit(X).kneighbors(X)
    assert ids[:, 0].tolist() == list(range(len(X)))
    assert not distances[:, 0].any()
    assert (np.diff(distances) >= 0).all()
    for array in (distances, ids):
        assert (type(array), array.shape) == (np.ndarray, (len(X), 15))
        assert array.flags.c_contiguous and array.flags.writeable


def test_what_scanpy_needs():
    """scanpy reads `n_neighbors`, then reshapes a csr_matrix with each row first in its own row."""
    transformer = ours.KNeighborsTransformer(n_neighbors=15)
    graph = transformer.fit_transform(X.astype(np.float32))
    assert transformer.get_params()["n_neighbors"] == 15
    assert type(graph) is type(neighbors.KNeighborsTransformer().fit_transform(X))
    assert set(np.diff(graph.indptr)) == {16}
    assert graph.indices.reshape(-1, 16)[:, 0].tolist() == list(range(len(X)))
    assert not graph.data.reshape(-1, 16)[:, 0].any()
    assert (np.diff(graph.data.reshape(-1, 16)) >= 0).all()
