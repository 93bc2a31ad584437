"""The k-d tree gives the formula's own bits, reads few rows, and holds every row in its boxes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import assert_identical, nearest, within
from support.hard_cases import CASES
from support.pruning import GPU_TREES, by_tree, scanned, walks_in_float32, with_trees

import surefoot as sf
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._backends.host import kernel_names
from surefoot._devices import registry, selection
from surefoot._devices.device import Device
from surefoot._protocols.metrics import METRICS, Measure, exact_keys, widen
from surefoot._protocols.pruning import TreeRequest

NAMES = ["euclidean", "cosine", "inner_product", "manhattan", "chebyshev"]


@pytest.fixture(params=[pytest.param(None, id="cpu"), *GPU_TREES])
def device(request, monkeypatch):
    return with_trees(monkeypatch, request.param) if request.param else registry.open_device("cpu")


@pytest.mark.parametrize("kernel", kernel_names())
@pytest.mark.parametrize("metric", NAMES)
def test_every_width_on_every_instruction_set(kernel, metric):
    random, device = np.random.default_rng(0), Device(registry.cpu_info(), CpuBackend(kernel))
    for dims in range(1, 9):
        data, queries = random.normal(size=(20_011, dims)), random.normal(size=(6, dims))
        index, expected = sf.Index(data, metric, device), nearest(data, queries, 200, metric)
        assert (index.search(queries, 1).report.scanned < 1) == (dims <= 4)
        index.search(data[:1100], 1)  # enough to repay a tree
        for k in (1, 17, 200):
            found = by_tree(index.search(queries, k))
            assert_identical(found, [each[:, :k] for each in expected])
        radius = float(np.median(expected[0][:, 20]))
        assert_identical(index.radius(queries, radius), within(data, queries, radius, metric))


@pytest.mark.parametrize("name", CASES)
def test_hard_case_in_three_dimensions(name, device):
    data, queries, k, metric = CASES[name](0, 5000, 100)
    data, queries = data[:, :3], queries[:, :3]
    found = sf.knn(data, queries, k, metric, device)
    assert found.report.precision == "float64"
    assert (
        found.report.retried == 0 or walks_in_float32(device) or (k > 999 and device.name != "cpu")
    )
    assert_identical(found, scanned(data, metric).search(queries, k))


@settings(max_examples=60)
@given(
    seed=st.integers(0, 1 << 30),
    rows=st.integers(600, 3000),
    dims=st.integers(1, 3),
    levels=st.sampled_from([1, 2, 5, 40]),
    k=st.sampled_from([1, 2, 31, 97, 500]),
    metric=st.sampled_from(NAMES),
)
def test_ties_across_boxes_go_to_the_lowest_id(seed, rows, dims, levels, k, metric):
    random = np.random.default_rng(seed)
    data = random.integers(levels, size=(rows, dims)) - levels // 2
    queries = (random.integers(2 * levels, size=(70, dims)) - levels) / 2
    ids = random.permutation(2 * rows)[:rows]
    index = sf.Index(data, metric, "cpu", ids=ids)
    assert_identical(index.search(queries, k), nearest(data, queries, k, metric, ids))
    assert_identical(index.radius(queries[:9], 1), within(data, queries[:9], 1, metric, ids))


@pytest.mark.parametrize("metric", NAMES)
@pytest.mark.parametrize("name", ["gaussian", "timestamp", "sentinels", "below_float32"])
def test_no_box_has_a_higher_key_than_a_row_in_it(name, metric, device):
    """A limit of exactly a row's key must reach that row, through every box around it."""
    size = (700, 2) if device.name == "cpu" else (300, 1)
    data, queries = (each[:, :3] for each in CASES[name](0, *size)[:2])
    measure = METRICS[metric].measure
    store = device.backend.store(data, range(len(data)), measure, False)
    store.build_tree()
    for query in queries:
        keys = exact_keys(widen(query, measure), widen(data, measure), measure)
        request = TreeRequest(keys, len(data), None, None)
        copies = device.backend.place(np.tile(query, (len(data), 1)))
        found = store.within_tree(copies, request, len(data) ** 2)
        assert found.settled.all() and not found.retried
        np.testing.assert_array_equal(found.answer.counts, (keys <= keys[:, None]).sum(1))


def _skewed(kind, count, random):
    points = random.normal(size=(count, 3))
    if kind == "surface":
        return points / np.linalg.norm(points, axis=1, keepdims=True)
    if kind == "cities":
        city = (300 * random.random(count) ** 4).astype(int)
        return 1e3 * np.sin(city[:, None] * [1.0, 2.3, 5.1]) + points * 0.97 ** city[:, None]
    if kind == "copies":
        return np.where(random.random((count, 1)) < 0.999, 0.25, points)
    if kind == "marks":
        return np.where(random.random((count, 3)) < 0.1, -3.4e38, points)
    if kind == "line":
        return np.sort(points[:, :1], axis=0) * [1, 2, 3]
    return points


@pytest.mark.parametrize("kind", ["surface", "cities", "copies", "marks", "line", "far"])
def test_the_rows_that_a_query_reads_hardly_grow_with_skewed_data(kind, device):
    random, read = np.random.default_rng(1), []
    on_host = 300 if walks_in_float32(device) and kind not in ("surface", "line") else 0
    for count in (20_000, 200_000):
        data, queries = _skewed(kind, count, random), _skewed(kind, 300, random)
        queries *= np.logspace(1, 20, 300)[:, None] if kind == "far" else 1
        found = by_tree(sf.knn(data, queries, 8, device=device), on_host=on_host)
        assert_identical([each[::60] for each in found], nearest(data, queries[::60], 8))
        read.append(found.report.scanned * count)
    assert read[1] < min(2.5 * read[0], 2000)


@pytest.mark.parametrize("kind", ["surface", "copies", "line"])
def test_many_threads_share_the_first_splits(kind, monkeypatch):
    monkeypatch.setattr("surefoot._backends.host_tree.threads", lambda: 7)
    data = _skewed(kind, 300_001, np.random.default_rng(8))
    store = CpuBackend().store(data, range(len(data)), Measure.SQUARED, False)
    store.build_tree()
    order = store.host_tree.positions
    np.testing.assert_array_equal(np.sort(order), np.arange(len(data)))
    rows = np.column_stack([data[order], order])  # copies are split by their positions
    for lower, upper in [np.split(rows, [1 << 18]), np.split(rows[: 1 << 18], 2)]:
        assert (lower.max(axis=0) <= upper.min(axis=0))[: 3 + (kind == "copies")].any()


@pytest.mark.parametrize("how", ["remove", "allow", "in_group", "not_in_group"])
def test_a_region_that_is_filtered_out_is_not_read(how, device):
    random = np.random.default_rng(7)
    data, queries = random.random((100_000, 3)), random.random((100, 3)) * [0.4, 1, 1]
    passes = data[:, 0] > 0.45
    index, filters = sf.Index(data, device=device, groups=passes * 1), {}
    if how == "remove":
        index.remove(np.flatnonzero(~passes))
    else:
        named = np.full(len(queries), int(how == "in_group"))
        filters[how] = np.flatnonzero(passes) if how == "allow" else named
    found = by_tree(index.search(queries, 4, **filters), 0.03)
    expected = nearest(data[passes], queries[:9], 4, ids=np.flatnonzero(passes))
    assert_identical([each[:9] for each in found], expected)


def test_a_query_that_is_near_every_box_is_scanned_instead(device):
    data = _skewed("surface", 200_000, np.random.default_rng(2))
    queries = np.vstack([data[:20], np.random.default_rng(3).normal(size=(30, 3)) * 1e-3])
    found = sf.knn(data, queries, 3, device=device)
    assert found.report.retried == 30 and 0.6 <= found.report.scanned < 0.61
    assert found.report.precision == "float32" or device.name != "cpu"
    assert_identical([each[::7] for each in found], nearest(data, queries[::7], 3))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "haversine"])
@pytest.mark.parametrize("where", [{}, {"memory_limit": 600_000}, {"device": ["cpu", "reference"]}])
def test_changes_filters_limits_shards_and_files(metric, where, tmp_path):
    random = np.random.default_rng(4)
    data = random.integers(-20, 20, (12_000, 2)) / 16
    groups, queries = random.integers(3, size=len(data)), data[:80] + 1 / 32
    indexes = (
        sf.Index(data[:9000], metric, **{"device": "cpu", **where}, groups=groups[:9000]),
        scanned(data[:9000], metric, groups=groups[:9000]),
    )
    for index in indexes:
        index.add(data[9000:], groups=groups[9000:])
        index.remove(np.arange(0, 12_000, 7))
    indexes[0].search(data[:9000], 1)  # under a budget, a tree waits for queries that repay it
    indexes[0].save(tmp_path / "index.sfi")
    for index in (indexes[0], sf.Index.load(tmp_path / "index.sfi", device="cpu")):
        for filters in (
            {},
            {"allow": np.arange(1, 12_000, 7)},
            {"not_in_group": groups[:80]},
            {"exclude": np.arange(160).reshape(80, 2)},
        ):
            for search, size in (("search", 9), ("radius", 0.01)):
                found, expected = (getattr(i, search) for i in (index, indexes[1]))
                found = found(queries, size, **filters)
                assert_identical(found, expected(queries, size, **filters))
                assert found.report.scanned < 1 or "reference" in found.report.device


def test_a_self_search_in_several_chunks(device, monkeypatch):
    if device.name != "cpu":
        limits = device.backend.limits
        monkeypatch.setattr(device.backend, "limits", lambda *s: replace(limits(*s), pairs=200_000))
    data = np.random.default_rng(5).random((70_000, 2), np.float32)
    data[-100:], on_host = data[-101], 200 * walks_in_float32(device)
    found = by_tree(sf.Index(data, device=device).search(None, 4), 0.01, on_host)
    some = np.r_[:5, 69_890:69_910, 69_995:70_000]
    distances, ids = nearest(data, data[some], 5)
    others = np.argsort(ids == some[:, None], axis=1, kind="stable")[:, :4]
    expected = [np.take_along_axis(each, others, 1) for each in (distances, ids)]
    assert_identical([each[some] for each in found], expected)


def test_a_radius_past_the_room_is_refused(device):
    store = device.backend.store(np.zeros((500, 2)), range(500), Measure.SQUARED, False)
    store.build_tree()
    queries, request = device.backend.place(np.zeros((100, 2))), TreeRequest(1.0, 5000, None, None)
    assert store.within_tree(queries, request, 49_999) is None
    assert len(store.within_tree(queries, request, 50_000).answer.ids) == 50_000


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e200])
def test_bad_values_are_refused(bad, device):
    data = np.random.default_rng(6).random((5000, 2))
    with pytest.raises(ValueError, match="row 0 of queries"):
        sf.Index(data, device=device).search(np.array([[0, bad]]), 1)
    data[4321, 1] = bad
    with pytest.raises(ValueError, match="row 4321 of data"):
        sf.Index(data, device=device)


@pytest.mark.parametrize(
    ("cores", "rows", "dims", "queries", "worth"),
    [
        (16, 10**6, 3, 10**6, False),
        (16, 10**8, 3, 10**4, False),
        (16, 10**8, 3, 10**8, True),
        (2, 10**7, 3, 10**7, True),
        (16, 10**6, 8, 10**6, True),
        (128, 10**8, 2, 10**8, False),
    ],
)
def test_auto_starts_a_gpu_only_if_its_tree_saves_as_long(
    cores, rows, dims, queries, worth, monkeypatch
):
    monkeypatch.setattr(selection.settings, "threads", lambda: cores)
    monkeypatch.setattr(selection.routes, "start_seconds", lambda _: 0.7)
    work = selection.search_work(rows, dims, queries, Measure.SQUARED)
    assert selection.worth_a_gpu(work, None) == worth


def test_without_a_tree_the_work_is_that_of_a_scan():
    assert selection.search_work(10**8, 9, 10**8, Measure.SQUARED) == 9e16
    assert selection.search_work(100, 3, 10**8, Measure.SQUARED) == 3e10
