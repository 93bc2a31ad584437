"""What only a GPU's k-d tree does. tests/pruning/test_tree.py runs on GPUs too."""

from dataclasses import replace

import numpy as np
import pytest
from support.answers import assert_identical, nearest
from support.pruning import (
    FLOAT32_TREES,
    GPU_TREES,
    INTERPRETED_TREE,
    OPENCL_TREES,
    POCL_IN_FLOAT32,
    by_tree,
    scanned,
    segment_of,
    walks_in_float32,
    with_trees,
)
from support.wgpu_devices import ADAPTERS, adapter_index

import surefoot as sf
from surefoot._backends.gpu_common import float32_tree
from surefoot._backends.gpu_common.tree import DeviceTree
from surefoot._devices import registry
from surefoot._devices.device import Device
from surefoot._protocols.backend import CompileError
from surefoot._protocols.metrics import METRICS, exact_keys, widen
from surefoot._protocols.pruning import TreeRequest
from surefoot._search.pruning import tree


@pytest.fixture(params=GPU_TREES)
def device(request, monkeypatch):
    return with_trees(monkeypatch, request.param)


def _both(device, data, metric="euclidean", **options):
    return sf.Index(data, metric, device, **options), scanned(data, metric, **options)


@pytest.mark.parametrize(
    ("dims", "metric"),
    [(1, "chebyshev"), (7, "manhattan"), (8, "euclidean")],
)
def test_other_widths(device, dims, metric):
    random = np.random.default_rng(0)
    data, queries = random.normal(size=(20_011, dims)), random.normal(size=(70, dims))
    index, plain = _both(device, data, metric)
    expected, on_host = plain.search(queries, 16), 70 * (dims > 5 and walks_in_float32(device))
    assert_identical(by_tree(index.search(queries, 16), on_host=on_host), expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product", "manhattan"])
@pytest.mark.parametrize("rig_", GPU_TREES + POCL_IN_FLOAT32)
def test_ties_go_to_the_lowest_id_in_every_pass(rig_, metric, monkeypatch):
    random, device = np.random.default_rng(1), with_trees(monkeypatch, rig_)
    data, queries = random.integers(-3, 4, (3001, 3)) * 1.0, random.integers(-8, 9, (70, 3)) / 2
    queries[0] = 0
    index, plain = _both(device, data, metric, ids=random.permutation(6000)[:3001] << 32)
    for k in (21, 24, 47, 96):
        found = by_tree(index.search(queries, k), on_host=70 * walks_in_float32(device))
        assert_identical(found, plain.search(queries, k))
    assert_identical(index.radius(queries[:9], 1), plain.radius(queries[:9], 1))


@pytest.mark.parametrize("rig_", INTERPRETED_TREE)
@pytest.mark.parametrize(("metric", "dims"), [("cosine", 3), ("inner_product", 2)])
def test_tritons_kernels_in_the_interpreter(rig_, metric, dims, monkeypatch):
    monkeypatch.setattr("surefoot._backends.triton.tree._WORTH_SORTING", 20)
    monkeypatch.setattr(tree.Tree, "_is_proven", lambda *_: True)
    monkeypatch.setattr(tree.Tree, "_check_canaries", lambda *_: None)
    random, device = np.random.default_rng(2), with_trees(monkeypatch, rig_)
    data, queries = (random.integers(-9, 10, (n, dims)).astype("f") for n in (1100, 20))
    data[7] = queries[3] = 0
    ids, groups = random.permutation(1100), random.integers(3, size=1100)
    options = {"ids": ids, "groups": groups} if metric == "cosine" else {}
    index, plain = _both(device, data, metric, **options)
    if options:
        monkeypatch.setattr("surefoot._backends.triton.tree._SLOTS", (2,))  # for two passes
        filters = {"allow": ids[::2], "not_in_group": groups[:20]}
        found, expected = (each.search(queries, 3, **filters) for each in (index, plain))
    else:
        queries = np.array([[0.5, 0.5], [-0.5, 0.5], [0.1, 0.1], [0.25, -0.75]])
        found, expected = (each.radius(queries, 8.9) for each in (index, plain))
    assert_identical(by_tree(found), expected)


@pytest.mark.parametrize("where", ["resident", "limited", "sharded"])
def test_changes_filters_limits_shards_and_files(device, where, tmp_path):
    random = np.random.default_rng(3)
    data, groups = random.random((60_000, 2)), random.integers(3, size=60_000)
    queries, options = random.random((80, 2)), {"device": device, "groups": groups[:50_000]}
    if where == "limited":
        options["memory_limit"] = 4 * device.backend.footprint(0, 2, "float64").least_workspace
    elif where == "sharded":
        options["device"] = [device, Device(replace(device.info, name="twin"), device.backend)]
    indexes = sf.Index(data[:50_000], **options), scanned(data[:50_000], groups=groups[:50_000])
    for index in indexes:
        index.add(data[50_000:], groups=groups[50_000:])
        index.remove(np.arange(0, 60_000, 7))
    indexes[0].save(tmp_path / "index.sfi")
    loaded = [sf.Index.load(tmp_path / "index.sfi", device)] * (where == "resident")
    for filters in (
        {},
        {"allow": np.arange(1, 60_000, 7)},
        {"not_in_group": groups[:80]},
        {"exclude": np.arange(160).reshape(80, 2)},
    ):
        for search, size in (("search", 5), ("radius", 0.01)):
            expected = getattr(indexes[1], search)(queries, size, **filters)
            for index in (indexes[0], *loaded):
                found = getattr(index, search)(queries, size, **filters)
                assert_identical(by_tree(found, 0.9), expected)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_worker_writes_its_lists_to_shared_memory_also_after_a_restart(adapter, monkeypatch):
    monkeypatch.setattr(tree.Tree, "_beats_a_scan", lambda *_: True)
    data, name = np.random.default_rng(4).random((12_000, 3)), f"wgpu:{adapter_index(adapter)}"
    index, device = sf.Index(data, device=name), registry.open_device(name)
    expected = sf.Index(data, device="cpu").search(None, 16)
    for _ in range(2):
        assert_identical(by_tree(index.search(None, 16)), expected)
        device.worker.end()
    assert segment_of(index)._store._sent_tree._blocks


def test_haversine(device):
    places = np.random.default_rng(4).uniform(-1.5, 1.5, (5000, 2))
    index, plain = _both(device, places, "haversine")
    assert_identical(by_tree(index.search(None, 5)), plain.search(None, 5))


@pytest.mark.parametrize("rig_", GPU_TREES)
def test_a_tree_is_built_for_many_queries_and_a_large_k_is_scanned(rig_):
    data = np.random.default_rng(5).random((50_000, 3))
    index, plain = _both(rig_.device, data)
    for queries, k, walked in [(data[:40], 5, False), (data, 5, True), (data[:5], 3000, False)]:
        found = index.search(queries, k)
        assert (found.report.scanned < 0.1) == walked
        assert_identical([each[:40] for each in found], plain.search(queries[:40], k))


def test_queries_that_need_more_steps_get_them(device, monkeypatch):
    monkeypatch.setattr("surefoot._backends.gpu_common.tree.tree_steps", lambda *_: 2)
    data = np.random.default_rng(6).random((50_000, 3))
    found = sf.knn(data, data[:3000], 5, device=device)
    by_tree(found, 0.01, on_host=3000 * walks_in_float32(device))
    assert_identical([each[::99] for each in found], nearest(data, data[:3000:99], 5))


@pytest.mark.parametrize(
    "metric", ["euclidean", "cosine", "inner_product", "manhattan", "chebyshev"]
)
@pytest.mark.parametrize("rig_", FLOAT32_TREES)
def test_float32_reaches_every_row_at_every_scale(rig_, metric):
    """Gaps from far below float32's resolution to far beyond its range, on and off the centre."""
    random, measure = np.random.default_rng(7), METRICS[metric].measure
    centres = random.normal(size=(20, 3)) * np.logspace(-40, 40, 20)[:, None]
    data = np.repeat(centres, 12, axis=0)
    data *= 1 + random.normal(size=data.shape) * np.tile(np.logspace(-11, 0, 12), 20)[:, None]
    store = rig_.device.backend.store(data, range(len(data)), measure, False)
    store.build_tree()
    for query in centres[::3]:
        keys = exact_keys(widen(query, measure), widen(data, measure), measure)
        request = TreeRequest(keys, len(data), None, None)
        found = store.within_tree(np.tile(query, (len(data), 1)), request, len(data) ** 2)
        assert found.settled.all() and not found.retried
        np.testing.assert_array_equal(found.answer.counts, (keys <= keys[:, None]).sum(1))


@pytest.fixture
def searched(device):
    data = np.random.default_rng(8).random((5000, 3))
    index = sf.Index(data, device=device)
    by_tree(index.search(data[:50], 5))
    return index, data[:50], nearest(data, data[:50], 5)


def test_a_tree_that_loses_rows_is_a_fault(searched, monkeypatch):
    index, queries, expected = searched
    store, calls = segment_of(index)._store, iter([True, False, False, True, True, True])
    search = store.nearest_in_tree

    def losing(queries, request, k):
        hidden = np.arange(len(store.rows)) < 8 if next(calls) else None
        return search(queries, request._replace(allowed=hidden), k)

    monkeypatch.setattr(store, "nearest_in_tree", losing)
    monkeypatch.setattr("surefoot._backends.gpu_common.tree.tree_steps", lambda *_: 100)
    with pytest.warns(RuntimeWarning, match="wrong"):
        found = index.search(queries, 5)
    assert found.report.faults == 1
    assert_identical(found, expected)
    with pytest.raises(sf.DeviceFaultError, match="did not find itself"):
        index.search(queries, 5)


@pytest.mark.parametrize("rig_", FLOAT32_TREES)
def test_a_damaged_list_is_a_fault(rig_, monkeypatch):
    data, walk = np.random.default_rng(8).random((5000, 3)), float32_tree._walk

    def damaging(*arguments):
        block = walk(*arguments)
        block[-4] ^= 1
        return block

    monkeypatch.setattr(float32_tree, "_walk", damaging)
    with pytest.raises(sf.DeviceFaultError, match="checksum"):
        sf.knn(data, data[:50], 5, device=with_trees(monkeypatch, rig_))


@pytest.mark.parametrize("rig_", OPENCL_TREES)
def test_a_launch_that_does_not_run_is_a_fault(rig_, monkeypatch):
    data, device = np.random.default_rng(8).random((5000, 3)), with_trees(monkeypatch, rig_)
    index = sf.Index(data, device=device)
    by_tree(index.search(data[:50], 5))
    monkeypatch.setattr(tree.Tree, "_check_canaries", lambda *_: None)
    monkeypatch.setattr(device.backend.card.runtime, "launch_threads", lambda *_: None)
    with pytest.raises(sf.DeviceFaultError, match="checksum"):
        index.search(data[:50], 5)


@pytest.mark.parametrize("failure", ["wrong", "uncompiled"])
def test_a_kernel_that_fails_leaves_its_queries_to_the_scan(device, failure, monkeypatch):
    search = DeviceTree.nearest

    def failing(*arguments):
        if failure == "uncompiled":
            raise CompileError("it was refused")
        found = search(*arguments)
        found.answer.keys[:, -1] *= 1 + 2.0**-52
        return found

    monkeypatch.setattr(DeviceTree, "nearest", failing)
    monkeypatch.setattr(tree, "_records", {})
    data = np.random.default_rng(9).random((5000, 3))
    with pytest.warns(RuntimeWarning, match="k-d tree is not used"):
        found = sf.knn(data, data[:50], 5, device=device)
    assert found.report.scanned == 1 and "k-d tree" in found.report.fallbacks[-1]
    assert_identical(found, nearest(data, data[:50], 5))
