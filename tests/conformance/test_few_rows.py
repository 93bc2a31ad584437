"""Many queries against few rows, or with a large k, get a scan on every GPU."""

import numpy as np
import pytest
from support.answers import assert_identical
from support.opencl_devices import STAND_INS

import surefoot as sf
from surefoot._search import host_scan


@pytest.fixture(autouse=True)
def only_gpus(rig, monkeypatch):
    if rig.backend not in ("wgpu", "opencl") or rig.label.removeprefix("opencl-") in STAND_INS:
        pytest.skip("tests/native and tests/triton have the other backends' paths")
    if rig.backend == "opencl":
        monkeypatch.setattr("surefoot._backends.opencl.backend._LONG_LISTS_TERMS", 1 << 20)


def on_host(result):
    return "searched on the host" in result.report.reason


@pytest.mark.parametrize(
    ("rows", "k", "metric"), [(200, 1, "euclidean"), (200, 10, "cosine"), (700, 60, "manhattan")]
)
def test_they_are_scanned_where_they_are_ranked(rig, rows, k, metric, monkeypatch):
    random = np.random.default_rng(k)
    data, queries = (random.standard_normal((n, 64), "f") for n in (rows, 130))
    monkeypatch.setattr(host_scan, "FEWEST_QUERIES", 130)
    monkeypatch.setattr(host_scan, "_VALUES_PER_ROW", 0)  # so that one core is enough
    ids, allow = random.permutation(rows), random.random(rows) < 0.9
    index, cpu = rig.index(data, metric, ids=ids), sf.Index(data, metric, "cpu", ids)
    rig.ran(index.search(queries[:1], k), "formula")
    for given in (None, allow):
        found = rig.ran(index.search(queries, k, given))
        assert_identical(found, cpu.search(queries, k, given))
        assert on_host(found) == (rig.backend == "wgpu" or "no-float64" in rig.label)


def test_the_card_keeps_few_queries_many_rows_and_a_memory_limit(rig, monkeypatch):
    data = np.random.default_rng(0).standard_normal((1000, 20), np.float32)
    monkeypatch.setattr(host_scan, "FEWEST_QUERIES", 10)
    assert not on_host(rig.ran(rig.index(data).search(data[:9], 1)))
    assert not on_host(rig.ran(rig.index(data, memory_limit=64 << 20).search(data[:10], 1)))
    monkeypatch.setattr(host_scan, "_VALUES_PER_ROW", 1e6)
    assert not on_host(rig.ran(rig.index(data).search(data[:10], 1)))
