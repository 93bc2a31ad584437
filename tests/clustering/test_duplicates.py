import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cluster_models
from support.answers import assert_identical

import surefoot as sf
from surefoot._cluster import duplicates as module
from surefoot._cluster.searches import KeyIndex
from surefoot._util import progress

RADII = {
    "euclidean": (0, 1, 2**0.5, np.inf),
    "sqeuclidean": (0, 1, 2),
    "manhattan": (0, 1, 2),
    "chebyshev": (0, 1),
    "cosine": (0, 0.01, 0.1, 1),
    "inner_product": (-1, 0, 9, 14),
}


@pytest.fixture
def searched(monkeypatch):
    """The number of queries and of pairs in each search."""
    sizes, search = [], KeyIndex.search

    def counted(self, queries, *arguments):
        answer = search(self, queries, *arguments)
        sizes.append((len(queries), len(answer.ids)))
        return answer

    monkeypatch.setattr(KeyIndex, "search", counted)
    return sizes


@settings(max_examples=80)
@given(st.integers(0, 2**32), st.sampled_from(sorted(RADII)), st.booleans())
def test_equals_the_model_with_heavy_ties(seed, metric, small_limits):
    random = np.random.default_rng(seed)
    data = random.integers(-1, 4, (random.integers(1, 150), random.integers(1, 5)))
    r = float(random.choice(RADII[metric]))
    with pytest.MonkeyPatch.context() as patch:
        if small_limits:
            patch.setattr(module, "_MOST_PAIRS", 1)
            patch.setattr(module, "_LARGE_GROUP", 3)
            patch.setattr(module, "_FEWEST_ROWS_IN_A_STAGE", 20)
        result = sf.duplicates(data, r, metric, "cpu")
    assert_identical(result, cluster_models.duplicates(data, r, metric))


@pytest.mark.parametrize(("metric", "r"), [("euclidean", 2.0), ("cosine", 0.05)])
def test_a_scan_gives_the_same_answer(device, random, metric, r):
    data = random.integers(0, 3, (2000, 16)).astype(np.float32)
    data[random.choice(2000, 500), 4:] = 1  # one large group, with many copies
    result = sf.duplicates(data, r, metric, device)
    assert_identical(result, cluster_models.duplicates(data, r, metric))
    assert result.report.device == getattr(device, "name", device)
    assert result.report.precision != "float64"


def test_several_devices_and_a_files_map(random, tmp_path):
    data = random.integers(0, 4, (700, 6)).astype(np.float16)
    np.save(tmp_path / "rows.npy", data)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    result = sf.duplicates(mapped, 1, device=["cpu", "reference"])
    assert_identical(result, cluster_models.duplicates(data, 1))


def test_a_chain_is_one_group_but_keeps_every_other_row():
    labels, keep = result = sf.duplicates([[0], [1], [2], [3], [9]], 1)
    assert labels.tolist() == [0, 0, 0, 0, 4]
    assert keep.tolist() == [True, False, True, False, True]
    copy = pickle.loads(pickle.dumps(result))
    assert_identical((copy.labels, copy.keep), result)
    assert copy.report == result.report


def test_places_on_a_sphere():
    places = np.radians([[0, 179.999], [50, 0], [0, -179.999]])
    assert sf.duplicates(places, 1e-4, "haversine").labels.tolist() == [0, 1, 0]


def test_no_rows():
    assert_identical(sf.duplicates(np.empty((0, 3)), 1), (np.empty(0, np.int64), np.empty(0, bool)))


def test_a_million_copies_take_one_query(searched):
    labels, keep = sf.duplicates(np.ones((1_000_000, 4), np.float32), 0, device="cpu")
    assert (labels.max(), keep.sum(), searched) == (0, 1, [(1, 1_000_000)])


def test_near_copies_do_not_list_their_pairs(searched, random):
    data = random.random((6000, 2)) + 10 * (np.arange(6000) % 2)[:, None]
    labels, keep = sf.duplicates(data, 2, device="cpu")
    assert labels.tolist() == [0, 1] * 3000
    assert np.flatnonzero(keep).tolist() == [0, 1]
    assert sum(pairs for _, pairs in searched) < 5 * len(data)


def test_progress_only_rises(random):
    seen = []
    with progress.listening(lambda *counts: seen.append(counts)):
        module.find_duplicates(random.random((2000, 2)), 0.3, "euclidean", "cpu")
    assert seen == sorted(seen)
    assert seen[-1] == (2000, 2000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0.0], [np.nan]], 1), "row 1 of data holds NaN"),
        (([0, 1], 1), "must have shape"),
        (([[0]], -1), "r must be a distance"),
        (([[0]], np.nan), "r must be a distance"),
        (([[0]], "1"), "r must be a number"),
        (([[0]], 1, "l2"), "unknown metric"),
        (([[50, 8]], 1, "haversine"), "radians"),
        (([[0]], 1, "euclidean", "tpu"), "no device 'tpu'"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(sf.SurefootError, match=message):
        sf.duplicates(*arguments)


def test_a_long_chain_in_one_batch():
    labels, keep = sf.duplicates(np.arange(999.0)[:, None], 1, device="cpu")
    assert (labels.max(), keep.tolist()) == (0, [row % 2 == 0 for row in range(999)])


def test_a_card_gives_the_cpus_answer(gpu_rig, random):
    data = random.standard_normal((12_000, 48), np.float32)[random.integers(12_000, size=40_000)]
    data[::2] += 0.3 * random.standard_normal((20_000, 48), np.float32)
    data[random.choice(40_000, 900)] = data[0]
    result = sf.duplicates(data, 0.05, "cosine", gpu_rig.device)
    assert_identical(result, sf.duplicates(data, 0.05, "cosine", "cpu"))
    assert (result.report.device, result.report.precision) == (gpu_rig.device.name, "int8")


def test_a_similarity_given_as_the_radius_is_questioned():
    with pytest.warns(RuntimeWarning, match="a similarity of 0.95 is r=0.05"):
        sf.duplicates([[1, 0], [0, 1]], 0.95, "cosine")
