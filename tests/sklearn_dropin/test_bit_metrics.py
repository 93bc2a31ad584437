"""Hamming and Jaccard, against scikit-learn's own."""

import pickle

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.cluster import DBSCAN
from support.bits import fingerprints

from surefoot.sklearn import KNeighborsClassifier, NearestNeighbors, patch, summary

ROWS = fingerprints(np.random.default_rng(0), 1800, 49, density=0.2)
QUERIES = np.concatenate([ROWS[:119] ^ (np.arange(49) == 3), np.zeros((1, 49), bool)])
METRICS = ["hamming", "jaccard"]


def assert_scipys(model, queries, metric):
    distances = cdist(QUERIES, ROWS, metric)
    order = np.argsort(distances, axis=1, kind="stable")[:, :5]
    found, ids = model.kneighbors(queries, 5)
    np.testing.assert_array_equal(ids, order)
    np.testing.assert_array_equal(found, np.take_along_axis(distances, order, 1))
    # 1 / 49 * 49 is under 1, so a radius must not be scaled by multiplying.
    for radius in (1 / 49, np.nextafter(3 / 49, 0), found[:, -1], np.inf):
        within, ids = model.radius_neighbors(queries, radius)
        expected = np.nonzero(distances <= np.reshape(radius, (-1, 1)))
        np.testing.assert_array_equal(np.concatenate(ids), expected[1])
        np.testing.assert_array_equal(np.concatenate(within), distances[expected])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
@pytest.mark.parametrize("metric", METRICS)
def test_an_estimator_gives_scipys_distances(metric, dtype):
    model = NearestNeighbors(metric=metric, device="cpu").fit(ROWS.astype(dtype))
    assert_scipys(pickle.loads(pickle.dumps(model)), QUERIES.astype(dtype), metric)


@pytest.mark.parametrize("metric", METRICS)
def test_the_patch_takes_a_search_that_is_not_tiny(metric):
    expected = DBSCAN(eps=0.1, metric=metric).fit_predict(ROWS)
    with patch():
        model = neighbors.NearestNeighbors(metric=metric).fit(ROWS.view(np.uint8))
        assert_scipys(model, QUERIES, metric)
        np.testing.assert_array_equal(DBSCAN(eps=0.1, metric=metric).fit_predict(ROWS), expected)
    assert (summary().served, summary().declined) == ({"cpu": 6}, {})


@pytest.mark.parametrize("algorithm", ["brute", "ball_tree"])
@pytest.mark.parametrize("metric", METRICS)
def test_a_declined_radius_reaches_what_the_engine_found(metric, algorithm):
    model = neighbors.NearestNeighbors(metric=metric, algorithm=algorithm, leaf_size=2).fit(ROWS)
    distances = cdist(QUERIES[:30], ROWS, metric)
    with patch():
        for query, row in zip(QUERIES, distances, strict=False):
            radius = model.kneighbors([query], 5)[0][0, -1]
            (ids,) = model.radius_neighbors([query], radius, return_distance=False)
            assert sorted(ids) == np.flatnonzero(row <= radius).tolist()
    assert not summary().served


def test_jaccard_counts_any_value_but_zero_as_set():
    model = NearestNeighbors(metric="jaccard", device="cpu").fit(ROWS * 7.5)
    assert_scipys(model, QUERIES * -2, "jaccard")


def test_hamming_between_other_values_is_scikit_learns():
    categories, labels = ROWS * np.arange(49) % 3, np.arange(len(ROWS)) % 2
    for rows, queries in [(categories, ROWS[:9]), (ROWS, categories[:9])]:
        ours = KNeighborsClassifier(metric="hamming").fit(rows, labels)
        theirs = neighbors.KNeighborsClassifier(metric="hamming").fit(rows, labels)
        np.testing.assert_array_equal(ours.kneighbors(queries)[0], theirs.kneighbors(queries)[0])
        assert ours.report_.device == "scikit-learn"
        with pytest.raises(ValueError, match="only for booleans, or values that are all 0 or 1"):
            KNeighborsClassifier(metric="hamming", device="cpu").fit(rows, labels).predict(queries)
