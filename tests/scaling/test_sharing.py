"""Lists of devices: every operation, every failure, and bad lists."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import answers, paced, stand_ins
from support.paced import Paced

import surefoot as sf
from surefoot._protocols.metrics import METRICS
from surefoot._search import sharded
from surefoot._util import timing

NAMES = ["wgpu:0", "wgpu:1", "wgpu:2"]


@pytest.fixture
def devices(dictate):
    dictate(dict(zip(NAMES, (3, 2, 1), strict=True)))
    return [Paced(name) for name in NAMES]


@pytest.fixture
def data(random):
    return random.standard_normal((3000, 12), np.float32)


@settings(max_examples=40)
@given(
    st.integers(0, 2**32),
    st.sampled_from(sorted(METRICS)),
    st.lists(st.integers(1, 300), min_size=3, max_size=3),
    st.sampled_from([None, 140_000]),
)
def test_any_split_behaves_as_one_device(seed, metric, weights, limit):
    random = np.random.default_rng(seed)
    count, dims = int(random.integers(4, 2500)), 2 if metric == "haversine" else 10
    data, more, queries = (random.integers(-3, 4, (n, dims)) / 2 for n in (count, 30, 9))
    data, more, queries = (answers.rows_for(metric, x) for x in (data, more, queries))
    ids, k = random.permutation(2 * count)[:count], int(random.integers(1, min(count, 60)))

    def story(index):
        told = [index.search(queries, k), index.search(queries, k, allow=ids[count // 2 :: 3])]
        index.add(more)
        index.remove(ids[: count // 3])
        r = abs(float(told[0].distances[0, -1]))
        told += [index.radius(queries, r), index.radius(queries, r, allow=ids[-1:])]
        return [*told, index.search(None, 2)] if count < 400 else told

    expected = story(sf.Index(data, metric, "cpu", ids))
    with pytest.MonkeyPatch.context() as patch:
        paced.dictate(patch, dict(zip(NAMES, weights, strict=True)))
        told = story(sf.Index(data, metric, [Paced(name) for name in NAMES], ids, limit))
    for mine, theirs in zip(told, expected, strict=True):
        answers.assert_identical(mine, theirs)


def test_keys_that_round_to_one_distance_keep_their_order(devices):
    data = np.array([[1, 2.0**-26], [9, 9], [9, 9], [9, 9], [9, 9], [1, 0]])
    result = sf.knn(data, [[0, 0]], 2, device=devices)
    assert result.distances.tolist() == [[1, 1]]
    assert result.ids.tolist() == [[5, 0]]


def test_devices_fail_one_after_another(data, devices, dictate):
    dictate(dict.fromkeys(NAMES, 1))
    index, expected = sf.Index(data, device=devices), answers.nearest(data, data[:9], 4)
    for i in (0, 1):
        devices[i].die()
        with pytest.warns(RuntimeWarning, match=f"wgpu:{i} failed: it was unplugged"):
            answers.assert_identical(index.search(data[:9], 4), expected)
        built = len(devices[2].built)
        result = index.search(data[:9], 4)
        answers.assert_identical(result, expected)
        assert set(result.report.shares) == set(NAMES[i + 1 :])
        assert f"wgpu:{i} failed" in result.report.reason
        assert len(devices[2].built) == built  # the rows stayed where they were taken over

    devices[2].die()
    with pytest.raises(sf.DeviceLostError, match="unplugged"):
        index.search(data[:9], 4)
    devices[2].before = lambda: None
    answers.assert_identical(index.search(data[:9], 4), expected)


def test_a_lost_device_is_tried_again_later(data, devices, monkeypatch):
    monkeypatch.setattr(timing, "FIRST_BACKOFF_SECONDS", 0.0)
    index = sf.Index(data, device=devices)
    devices[0].die()
    with pytest.warns(RuntimeWarning):
        assert "wgpu:0" not in index.search(data[:9], 4).report.shares
    devices[0].before = lambda: None
    assert index.search(data[:9], 4).report.shares["wgpu:0"] == 0.5


def test_a_device_that_fails_its_timing_is_left_out(data, monkeypatch):
    monkeypatch.setattr(sharded, "WORTH_TIMING", 0)
    devices = [Paced(name) for name in NAMES[:2]]
    devices[0].die()
    with pytest.warns(RuntimeWarning, match="wgpu:0 failed"):
        result = sf.knn(data, data[:9], 4, device=devices)
    answers.assert_identical(result, answers.nearest(data, data[:9], 4))


def test_a_worker_killed_in_mid_scan_and_in_mid_product(data, devices, tmp_path):
    trigger = tmp_path / "trigger"
    info = paced.unique_info("wgpu:0")
    devices[0] = stand_ins.isolated(paced.SabotagedThroughout, trigger, info=info)
    with sf.Index(data, device=devices) as index:
        trigger.write_text("kill")
        with pytest.warns(RuntimeWarning, match=f"wgpu:0 failed.*{stand_ins.KILLED}"):
            result = index.search(data[:40], 4)
    answers.assert_identical(result, answers.nearest(data, data[:40], 4))

    a, out = np.round(data * 4), np.full((3000, 50), np.nan, np.float32)
    trigger.write_text("kill")
    with pytest.warns(RuntimeWarning, match=f"wgpu:0 failed.*{stand_ins.KILLED}"):
        _, report = sf.matmul(a, a[:50].T, devices, out=out, return_report=True)
    np.testing.assert_array_equal(out, a @ a[:50].T)
    assert report.shares == pytest.approx({"wgpu:1": 1 / 3 + 1 / 3, "wgpu:2": 1 / 6 + 1 / 6})


@pytest.mark.parametrize(
    "shapes", [((7, 5), (5, 90)), ((40, 3, 5), (40, 5, 2)), ((5,), (5,)), ((2, 0), (0, 3))]
)
def test_products_of_any_shape_are_shared(devices, random, shapes):
    a, b = (random.integers(-8, 8, shape).astype(np.float32) for shape in shapes)
    np.testing.assert_array_equal(sf.matmul(a, b, devices), a @ b, strict=True)


def test_threads_share_one_index(data, devices):
    index, expected = sf.Index(data, device=devices), answers.nearest(data, data[:9], 4)
    with ThreadPoolExecutor(6) as pool:
        for result in pool.map(lambda _: index.search(data[:9], 4), range(30)):
            answers.assert_identical(result, expected)


def test_later_edits_of_the_array_do_not_count(data, devices):
    index, expected = sf.Index(data, device=devices), answers.nearest(data, data[:9], 4)
    queries = data[:9].copy()
    data[:] = 0
    answers.assert_identical(index.search(queries, 4), expected)


def test_a_bad_row_is_named_wherever_it_lies(data, devices):
    data[2900, 3] = np.nan
    with pytest.raises(ValueError, match="row 2900 of data holds NaN"):
        sf.Index(data, device=devices)
    with pytest.raises(ValueError, match="row 2900 of data holds NaN"):
        sf.knn(data, data[:1], 1, device=devices)


def test_lists_reach_every_entry_point(data, dictate, monkeypatch):
    from surefoot.sklearn import NearestNeighbors

    dictate({"cpu": 9, "reference": 1})
    both, shares = ["cpu", "reference"], {"cpu": 0.9, "reference": 0.1}
    index = pickle.loads(pickle.dumps(sf.Index(data, device=both, memory_limit=10**7)))
    assert index.search(data[:2], 1).report.shares == shares
    assert "on cpu, reference" in repr(index)
    with sf.configure(device=both):
        assert sf.knn(data, data[:2], 1).report.shares == shares
    estimator = NearestNeighbors(n_neighbors=1, device=both).fit(data)
    assert estimator.kneighbors(data[:2])[1].tolist() == [[0], [1]]
    assert estimator.report_.shares == shares
    monkeypatch.setenv("SUREFOOT_DEVICE", "cpu, reference")
    assert sf.matmul(data, data[:12], return_report=True)[1].shares == shares


def test_a_small_job_is_not_shared(data):
    result = sf.knn(data, data[:2], 1, device=[Paced("wgpu:0"), "cpu"])
    assert result.report.shares == {"cpu": 1}


@pytest.mark.parametrize(
    ("wanted", "error", "message"),
    [
        ([], ValueError, "empty"),
        (["cpu", "cpu"], ValueError, "cpu is in the list of devices twice"),
        (["cpu", "auto"], ValueError, "'auto' stands alone"),
        (["cpu", 0], TypeError, "not 0"),
        (["cpu", "cuda:9"], ValueError, "there is no device 'cuda:9'"),
        ({"cpu"}, TypeError, "or a list"),
    ],
)
def test_bad_lists_are_refused(data, wanted, error, message):
    with pytest.raises(error, match=message):
        sf.Index(data, device=wanted)
