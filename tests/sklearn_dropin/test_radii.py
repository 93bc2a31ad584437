"""Radius searches: at a distance that another call returned, and with a radius for each query."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.neighbors import BallTree, KDTree, NearestNeighbors
from support.answers import BINARY_METRICS

import surefoot as sf
import surefoot.sklearn
from surefoot._protocols.metrics import METRICS
from surefoot.sklearn import _costs, _trees, patch, summary

SEARCHES = [
    *((metric, "brute") for metric in METRICS if metric not in ("inner_product", *BINARY_METRICS)),
    *((metric, "kd_tree") for metric in ("euclidean", "manhattan", "chebyshev")),
    *((metric, "ball_tree") for metric in ("euclidean", "manhattan", "chebyshev", "haversine")),
]


def sample(metric, dtype, dims, count, seed=0):
    random = np.random.default_rng(seed)
    if metric == "haversine":
        return random.uniform(-1.5, 1.5, (count, 2)).astype(dtype)
    return (random.standard_normal((count, dims)) * 10 + 30).astype(dtype)


@pytest.mark.parametrize("moved", ["kneighbors", "radius_neighbors", "neither"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, np.int32])
@pytest.mark.parametrize(("metric", "algorithm"), SEARCHES)
def test_a_neighbours_distance_reaches_it(monkeypatch, metric, algorithm, dtype, moved):
    def why_not(search, on_gpu):
        return None if moved == ("kneighbors" if search.k else "radius_neighbors") else "slower"

    monkeypatch.setattr(_costs, "is_tiny", lambda queries, rows: False)
    monkeypatch.setattr(_costs, "why_sklearn_is_faster", why_not)
    for dims in (1, 3, 20):
        rows, queries = np.split(sample(metric, dtype, dims, 312), [300])
        model = NearestNeighbors(metric=metric, algorithm=algorithm).fit(rows)
        with patch("cpu"):
            distances, ids = model.kneighbors(queries)
            assert (np.diff(distances) >= 0).all()
            for i, radius in enumerate(distances[:, -1]):
                found, near = model.radius_neighbors(queries[i : i + 1], radius, sort_results=True)
                assert set(ids[i]) <= set(near[0])
                assert (np.diff(found[0]) >= 0).all()
                assert found[0].max() <= found[0].dtype.type(radius)
        served = {"kneighbors": 1, "radius_neighbors": len(queries), "neither": 0}[moved]
        assert summary().served.total() == served


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, np.ndarray.tolist])
def test_only_the_large_call_moves(monkeypatch, convert):
    monkeypatch.setattr(_costs, "sklearn_threads", lambda: 1)
    rows, queries = np.split(sample("manhattan", float, 20, 20_300), [20_000])
    model = NearestNeighbors(metric="manhattan").fit(rows)
    with patch("cpu"):
        distances, ids = model.kneighbors(queries)
        for i in range(30):
            near = model.radius_neighbors(convert(queries[i : i + 1]), distances[i, -1], False)
            assert near[0].tolist() == sorted(ids[i])
    assert (summary().served, summary().declined) == ({"cpu": 1}, {_costs.SMALL: 30})


@pytest.mark.parametrize("dtype", [">f8", np.longdouble, np.int64, bool])
@pytest.mark.parametrize("count", [1, 40])
def test_distances_are_the_formulas_for_any_type_of_array(dtype, count):
    rows = (sample("euclidean", float, 20, 60) // 15 - 1).astype(dtype)
    with patch():
        distances, ids = NearestNeighbors().fit(rows).kneighbors(rows[:count])
    assert not summary().served
    assert np.array_equal(distances, sf.knn(rows, rows[:count], 5).distances)
    gaps = rows[ids].astype(float) - rows[:count, None].astype(float)
    assert np.array_equal(distances, np.linalg.norm(gaps, axis=2))


def test_looking_farther_lets_no_farther_row_in():
    rows = np.array([[0.0], [1.0], [np.nextafter(1, 2)]])
    with patch():
        for algorithm in ("brute", "kd_tree", "ball_tree"):
            model = NearestNeighbors(algorithm=algorithm).fit(rows)
            assert model.radius_neighbors(rows[:1], 1.0, False)[0].tolist() == [0, 1]
    assert not summary().served


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from(SEARCHES), st.booleans(), st.booleans())
def test_a_radius_for_each_query(seed, search, own, patched):
    (metric, algorithm), random = search, np.random.default_rng(seed)
    rows = sample(metric, float, 4, 60, seed)
    queries = None if own else sample(metric, float, 4, 25, seed + 1)
    distances, ids = sf.knn(rows, queries, len(rows) - own, metric, "reference")
    radii = distances[np.arange(len(ids)), random.integers(0, 20, len(ids))]
    radii[:2] = 0, np.inf
    options = {"metric": metric, "algorithm": algorithm}
    if patched:
        with patch("cpu", force=algorithm != "brute"):  # unpatched, brute force refuses
            model = NearestNeighbors(**options).fit(rows)
            found = model.radius_neighbors(queries, radii, sort_results=True)
        assert summary().served == {"cpu": 1}
    else:
        model = surefoot.sklearn.NearestNeighbors(device="cpu", **options).fit(rows)
        found = model.radius_neighbors(queries, radii.tolist(), sort_results=True)
    for i, radius in enumerate(radii):
        assert found[0][i].tolist() == distances[i][distances[i] <= radius].tolist()
        assert found[1][i].tolist() == ids[i][distances[i] <= radius].tolist()


def test_a_tree_that_keeps_the_search_takes_each_querys_radius():
    rows, queries = np.split(sample("euclidean", float, 9, 340), [300])
    model = NearestNeighbors(algorithm="kd_tree").fit(rows)
    with patch():
        distances, ids = model.kneighbors(queries)
        near = model.radius_neighbors(queries, distances[:, -1], sort_results=True)[1]
    assert np.array_equal(np.stack(near), ids)
    assert not summary().served


def test_one_large_radius_does_not_widen_the_other_searches(monkeypatch):
    asked, radius = [], sf.Index.radius

    def spied(index, queries, r):
        asked.append((len(queries), r))
        return radius(index, queries, r)

    monkeypatch.setattr(sf.Index, "radius", spied)
    rows = np.arange(50.0)[:, None]
    model = surefoot.sklearn.NearestNeighbors().fit(rows)
    graph = model.radius_neighbors_graph(rows[:3], [1, 99, 2])
    assert np.diff(graph.indptr).tolist() == [2, 50, 5]
    assert asked == [(2, 2), (1, 99)]


@pytest.mark.parametrize("radii", [[1, 2, 3], [1, -1], [1, np.nan], [[1], [2]], ["a", "b"]])
def test_bad_radii_are_named(radii):
    model = surefoot.sklearn.NearestNeighbors().fit(np.eye(4))
    with pytest.raises(ValueError, match="one for each query: there are 2 queries"):
        model.radius_neighbors(np.eye(4)[:2], radii)


@pytest.mark.parametrize("kind", [KDTree, BallTree])
def test_a_trees_work_is_read_from_its_arrays(kind):
    calls = []

    class Uncounted(kind):
        def get_n_calls(self):
            calls.append(self)

    line = np.arange(4096.0)[:, None]
    tree, metric = kind(line, leaf_size=16), METRICS["euclidean"]
    work = [
        _trees.radius_work(tree, metric, line[2000:2001], np.array([radius]))
        for radius in (0, 500, np.inf)
    ]
    assert work == pytest.approx([32, 1024, 4096], rel=0.2)

    rows = sample("euclidean", float, 12, 20_000)
    model = NearestNeighbors().fit(rows)
    model._tree = Uncounted(rows)
    with patch("cpu"):
        model.kneighbors(rows[:1000])
    assert summary().served == {"cpu": 1}
    assert not calls
