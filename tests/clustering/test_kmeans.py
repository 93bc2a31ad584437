import math
import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import cluster_models, paced
from support.answers import assert_identical

import surefoot as sf
from surefoot._backends.reference.backend import ReferenceStore
from surefoot._cluster import assignment, dataset, placement, resident, searches, seeding
from surefoot._cluster.sums import ExactSums
from surefoot._protocols.metrics import Measure

pytestmark = pytest.mark.filterwarnings("ignore:only .* clusters have rows")


def assert_equals_model(data, init, iterations, device="cpu", **options):
    result = sf.kmeans(data, len(init), init=init, iterations=iterations, device=device, **options)
    expected = cluster_models.kmeans(data, init, iterations, **options)
    assert_identical(result, expected[:2])
    assert (result.inertia, result.iterations) == expected[2:]
    return result


def through_the_search(monkeypatch):
    monkeypatch.setattr(placement, "resident_on", lambda *_: None)


def blobs(random, count, groups, dims):
    means = random.normal(size=(groups, dims)) * 30
    return means[np.arange(count) % groups] + random.normal(size=(count, dims))


@settings(max_examples=100)
@given(
    st.integers(0, 2**32), st.sampled_from(["euclidean", "cosine"]), st.booleans(), st.booleans()
)
def test_equals_the_model_with_heavy_ties_and_empty_clusters(seed, metric, weighted, searching):
    random = np.random.default_rng(seed)
    count, dims = random.integers(1, 200), random.integers(1, 4)
    data = random.choice([-3, -1, 1, 2, 3, 5], (count, dims)) * random.choice([1, 0.1, 1e100])
    init = data[random.integers(count, size=random.integers(1, min(count, 30) + 1))]
    weights = np.append(random.choice([0, 0.1, 1, 7], count - 1), 1) if weighted else None
    with pytest.MonkeyPatch.context() as patch:  # so that few rows and centres use the bounds
        if searching:
            through_the_search(patch)
        patch.setattr(assignment, "_CANDIDATES", int(random.choice([1, 2, 8])))
        patch.setattr(assignment, "_ROWS_WORTH_CLASSES", random.choice([1, 1000]))
        assert_equals_model(data, init, random.integers(12), metric=metric, weights=weights)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_scan_gives_the_same_answer(device, random, metric):
    data = random.integers(1, 4, (1500, 10)).astype(np.float32)
    result = assert_equals_model(data, data[:600], 3, device, metric=metric)
    assert result.report.device == getattr(device, "name", device)
    assert result.report.precision != "float64"


def test_most_rows_are_not_searched_again_and_still_agree(random, monkeypatch):
    data, searched, search = random.random((3000, 2)) + 1e6, [], searches.KeyIndex.search

    def counted(self, queries, *arguments):
        searched.append(len(queries))
        return search(self, queries, *arguments)

    monkeypatch.setattr(searches.KeyIndex, "search", counted)
    through_the_search(monkeypatch)
    result = assert_equals_model(data, data[:30], 25)
    assert len(data) <= sum(searched) < len(data) * result.iterations / 2


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_devices_shards_threads_and_blocks_change_nothing(random, lavapipe, monkeypatch, init):
    data, weights = random.normal(size=(1200, 9)), random.random(1200)

    def run(device):
        return sf.kmeans(data, 40, init=init, iterations=4, weights=weights, device=device)

    expected = run("cpu")
    assert_identical(run(lavapipe), expected)
    paced.dictate(monkeypatch, {"cpu": 1, "reference": 1})
    shared = run(["cpu", "reference"])
    assert_identical(shared, expected)
    assert shared.report.shares.keys() == {"cpu", "reference"}
    monkeypatch.setattr(searches, "_MOST_QUERIES", 500)
    monkeypatch.setattr(dataset, "_VALUES_PER_READ", 1000)
    for threads in ("1", "3"):
        monkeypatch.setenv("SUREFOOT_THREADS", threads)
        assert_identical(run("cpu"), expected)


def test_a_device_that_fails_midway_is_left_out_once(random, monkeypatch):
    data, calls, compare = random.normal(size=(500, 4)), [], ReferenceStore.compare_nearest

    def failing(*arguments):
        calls.append(None)
        if len(calls) > 1:
            raise sf.DeviceLostError("it went away")
        return compare(*arguments)

    expected = sf.kmeans(data, 30, init=data[:30], iterations=6, device="cpu")
    paced.dictate(monkeypatch, {"cpu": 1, "reference": 1})
    monkeypatch.setattr(ReferenceStore, "compare_nearest", failing)
    with pytest.warns(RuntimeWarning, match="it went away") as warned:
        result = sf.kmeans(data, 30, init=data[:30], iterations=6, device=["cpu", "reference"])
    assert_identical(result, expected)
    assert (len(warned), len(calls)) == (1, 2)
    with pytest.raises(sf.DeviceLostError):
        sf.kmeans(data, 30, device="reference")


def test_the_order_of_the_rows_changes_no_bit(random):
    data = random.normal(size=(900, 3)) * 10.0 ** random.integers(-9, 9, (900, 1))
    order, init = random.permutation(900), data[:5]
    first, second = (sf.kmeans(rows, 5, init=init, iterations=5) for rows in (data, data[order]))
    assert_identical(second, (first.centres, first.labels[order]))
    assert first.inertia == second.inertia


TIES = st.sampled_from([1.0, -1.0, 2.0**-53, -(2.0**-53), 2.0**-52, 2.0**-200, -(2.0**-200), 3.0])


@settings(max_examples=200)
@given(arrays(float, (7, 3), elements=st.floats(-1e280, 1e280) | TIES, fill=TIES))
def test_sums_are_those_of_fsum(values):
    sums, other, none = ExactSums(2, 3), ExactSums(2, 3), np.full(7, -1)
    sums.move(values.copy(), none, none + 1)
    other.move(values[5:].copy(), none[5:] + 1, none[5:] + 2)
    sums += other
    expected = [[math.fsum(column) for column in part.T] for part in (values[:5], values[5:])]
    assert sums.rounded().tolist() == expected


def test_an_empty_cluster_takes_the_farthest_row():
    centres, labels = sf.kmeans([[0], [1], [2], [9]], 2, init=[[1], [100]], iterations=1)
    assert (centres.tolist(), labels.tolist()) == ([[1], [9]], [0, 0, 0, 1])


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_too_few_distinct_rows_end_soon_with_a_warning(init):
    with pytest.warns(RuntimeWarning, match="only 2 of the 5 clusters have rows"):
        result = sf.kmeans([[0.1], [0.7]] * 3, 5, init=init)
    assert result.iterations < 9
    assert result.inertia < 1e-30


@pytest.mark.parametrize("seed", range(3))
def test_plus_plus_finds_every_separate_group(random, seed):
    data = np.concatenate([blobs(random, 6000, 60, 16), np.full((2, 16), 500)])
    labels = sf.kmeans(data, 61, iterations=0, seed=seed).labels
    assert len({*labels[:60], labels[-1]}) == 61


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_seeds_differ_and_avoid_rows_without_weight(random, init):
    data, weights = np.arange(100.0)[:, None], np.arange(100) % 2
    starts = [
        sf.kmeans(data, 9, init=init, iterations=0, seed=seed, weights=weights).centres.ravel()
        for seed in (0, 1)
    ]
    assert set(starts[0]) != set(starts[1])
    assert all(len(set(start)) == 9 and (start % 2 == 1).all() for start in starts)


def test_extreme_values_and_numpys_error_settings():
    with np.errstate(all="raise"), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert sf.kmeans([[4e153], [-4e153]] * 9, 1).inertia == math.inf
        assert sf.kmeans([[4e153], [-4e153], [0]] * 9, 3).inertia < 1e280
        assert sf.kmeans([[3e-154], [-2e-154]], 1).centres.tolist() == [[0]]


@pytest.mark.parametrize("fits", [True, False])
def test_a_file_is_read_a_block_at_a_time(random, tmp_path, monkeypatch, fits):
    monkeypatch.setattr(resident, "outgrows", lambda *_: not fits)
    data = random.integers(0, 9, (8000, 512), np.uint8).astype(np.float64)
    np.save(tmp_path / "rows.npy", data)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    expected = sf.kmeans(data, 6, init="random", iterations=1, device="cpu")
    monkeypatch.setattr(searches, "_MOST_QUERIES", 1000)
    tracemalloc.start()
    result = sf.kmeans(mapped, 6, init="random", iterations=1, device="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_identical(result, expected)
    assert peak < data.nbytes * 0.6


def test_other_types_and_strides_give_the_same_bits(random):
    data = random.integers(0, 2, (60, 8))
    expected = sf.kmeans(data.astype(np.float64), 5)
    for dtype in (bool, np.uint8, np.float16, np.int64, ">f4"):
        assert_identical(sf.kmeans(np.asfortranarray(data.astype(dtype)), 5), expected)


def test_results_pickle():
    result = sf.kmeans([[0], [1], [5]], 2)
    copy = pickle.loads(pickle.dumps(result))
    assert_identical(copy, result)
    assert (copy.inertia, copy.report) == (0.5, result.report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 4}, "k is 4, but data has only 3 rows"),
        ({"k": 0}, "k must be at least 1"),
        ({"k": 2.0}, "k must be an integer"),
        ({"data": [[1], [np.inf], [2]]}, "row 1 of data holds infinity"),
        ({"data": [1, 2, 3]}, "must have shape"),
        ({"data": [[1], [0], [2]], "metric": "cosine"}, "row 1 of data is zero"),
        ({"metric": "manhattan"}, "euclidean or cosine, not manhattan"),
        ({"init": "kmeans++"}, "init must be 'k-means..', 'random' or an array"),
        ({"init": [[1, 2], [3, 4]]}, "2 centres of 1 dimensions"),
        ({"init": [[1], [np.nan]]}, "row 1 of init holds NaN"),
        ({"iterations": -1}, "iterations must be at least 0"),
        ({"seed": None}, "seed must be an integer"),
        ({"weights": [1, 1]}, "one number for each of the 3 rows"),
        ({"weights": [1, -1, 1]}, "row 1 has -1"),
        ({"weights": [1, np.nan, 1]}, "row 1 has nan"),
        ({"weights": [0, 0, 0]}, "all zero"),
        ({"weights": [0, 1, 0]}, "only 1 rows have a weight"),
        ({"device": "tpu"}, "no device 'tpu'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(sf.SurefootError, match=message):
        sf.kmeans(**{"data": [[1], [2], [3]], "k": 2, **options})


def test_thinning_draws_as_plain_k_means_plus_plus_does(random, monkeypatch):
    """From a centre at 0 and one at 10, the next is 3 or 11 with odds of 9 to 1."""
    monkeypatch.setattr(seeding, "_THINNED_AT_ONCE", 5)
    points, thirds = np.array([[3.0], [11.0]]), []
    for _ in range(300):
        drawn = np.concatenate([[[10.0]], points[random.choice(2, 60, p=[9 / 130, 121 / 130])]])
        chosen = drawn[seeding._thin(drawn, drawn[:, 0] ** 2, Measure.SQUARED, random), 0]
        assert len(set(chosen)) == len(chosen)
        thirds += chosen[1:2].tolist()
    assert 0.84 < np.mean(np.equal(thirds, 3)) < 0.96


def test_plus_plus_finds_many_separate_groups(random):
    labels = sf.kmeans(blobs(random, 4000, 400, 16), 400, iterations=0).labels
    assert len(set(labels[:400])) >= 398


def test_first_centres_with_the_columns_in_another_order():
    frame = pytest.importorskip("pandas").DataFrame({"x": [0.0, 1.0], "y": [5.0, 9.0]})
    with pytest.raises(sf.SurefootError, match="columns in another order"):
        sf.kmeans(frame, 2, init=frame[["y", "x"]])
