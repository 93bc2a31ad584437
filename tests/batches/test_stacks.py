"""`knn` on a stack of problems: every metric, route and form of `device`."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import assert_identical

import surefoot as sf
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._devices import registry
from surefoot._devices.device import Device
from surefoot._index.batches import BatchSearch
from surefoot._index.index import index_for
from surefoot._protocols.batches import Batch
from surefoot._protocols.metrics import METRICS


def one_by_one(data, queries, k, metric="euclidean"):
    each = [None] * len(data) if queries is None else queries
    answers = [sf.knn(*problem, k, metric, "reference") for problem in zip(data, each, strict=True)]
    return [np.stack(column) for column in zip(*answers, strict=True)]


def cpu_with(name="cpu", **limits):
    backend = CpuBackend()
    own = backend.limits
    backend.limits = lambda *shape: replace(own(*shape), **limits)
    return Device(replace(registry.cpu_info(), name=name), backend)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scanned", [False, True])
def test_every_metric(metric, scanned):
    values = np.random.default_rng(0).integers(0, 2, (3, 25, 2 if metric == "haversine" else 9))
    values = values.astype(bool if metric in ("hamming", "jaccard", "tanimoto") else np.float32)
    device = cpu_with(formula_work=0) if scanned else "cpu"
    for queries in (None, values[:, :4]):
        result = sf.knn(values[:, 4:], queries, 6, metric, device)
        assert_identical(result, one_by_one(values[:, 4:], queries, 6, metric))


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 4)), max_size=6),
    k=st.integers(1, 8),
    own=st.booleans(),
    limits=st.sampled_from([{}, {"formula_work": 0}, {"formula_work": 1e3}, {"pairs": 40}]),
    devices=st.integers(1, 3),
)
def test_ragged_problems_by_any_route(sizes, k, own, limits, devices):
    counts = np.array(sizes, np.int64).reshape(-1, 2).T
    batch = Batch(counts[0], counts[0 if own else 1])
    random = np.random.default_rng(len(sizes))
    rows, queries = (random.integers(3, size=(n, 2)) for n in (counts[0].sum(), batch.queries))
    expected = np.full((batch.queries, k), np.inf), np.full((batch.queries, k), -1)
    for at in range(len(sizes)):
        mine, asking = (
            slice(*edges[at : at + 2]) for edges in (batch.row_edges, batch.query_edges)
        )
        if (width := min(k, counts[0, at] - own)) > 0 and batch.query_counts[at]:
            found = sf.knn(rows[mine], None if own else queries[asking], width, device="reference")
            expected[0][asking, :width], expected[1][asking, :width] = found
    job = BatchSearch(rows, None if own else queries, batch, k, METRICS["euclidean"], index_for)
    listed = [cpu_with(f"cpu{at}", **limits) for at in range(devices)]
    assert_identical(job.run(listed, None), expected)


def test_small_problems_build_no_index_and_large_ones_are_scanned(monkeypatch):
    data = np.random.default_rng(0).random((2, 3000, 64), np.float32)
    large = sf.knn(data, data[:, :200], 3, device=cpu_with(formula_work=1e9))
    assert large.report.precision == "int8"
    monkeypatch.setattr("surefoot._index.index.index_for", None)
    small = sf.knn(data, data[:, :2], 3, device="cpu")
    assert small.report.precision == "float64"
    assert_identical(small, [each[:, :2] for each in large])


DATA = np.random.default_rng(0).random((6, 40, 3), np.float32)


@pytest.mark.parametrize(("isolate", "limit"), [(True, None), (False, 2e5), (False, 6e5)])
def test_in_a_worker_and_under_a_memory_limit(isolate, limit):
    with sf.configure(isolate=isolate):
        result = sf.knn(DATA, None, 30, memory_limit=limit)
    assert_identical(result, one_by_one(DATA, None, 30))


def test_a_bad_row_is_numbered_through_all_pieces():
    rows, batch = BAD.reshape(-1, 3), Batch.equal(6, 40, 40)
    job = BatchSearch(rows, None, batch, 1, METRICS["euclidean"], index_for)
    with pytest.raises(ValueError, match="row 167 of data holds NaN"):
        job.run([cpu_with(pairs=40)], None)


def test_a_list_shares_the_problems_and_survives_a_failure():
    devices = [cpu_with("first"), cpu_with("second")]
    assert sf.knn(DATA, None, 3, device=devices).report.shares == {"first": 0.5, "second": 0.5}

    def lost(*_):
        raise sf.DeviceLostError("unplugged")

    devices[1].backend.place = lost
    with pytest.warns(RuntimeWarning, match="second failed: unplugged"):
        result = sf.knn(DATA, None, 3, device=devices)
    assert result.report.device == "first"
    assert_identical(result, one_by_one(DATA, None, 3))
    with pytest.raises(sf.DeviceLostError, match="unplugged"):
        sf.knn(DATA, None, 3, device=devices[1:])


def test_no_problems_or_no_queries():
    assert sf.knn(DATA[:0], None, 3).ids.shape == (0, 40, 3)
    assert sf.knn(DATA, DATA[:, :0], 3).distances.shape == (6, 0, 3)


BAD = DATA.copy()
BAD[4, 7, 1] = np.nan


@pytest.mark.parametrize(
    ("data", "queries", "k", "words"),
    [
        (DATA, DATA, 41, "each problem has only 40 rows"),
        (DATA, None, 40, "not its own neighbour"),
        (DATA, None, 0, "at least 1"),
        (DATA, DATA[0], 1, r"must have shape \(6, queries, 3\), not \(40, 3\)"),
        (DATA, DATA[1:], 1, r"must have shape \(6, queries, 3\)"),
        ([DATA[0], DATA[1, 1:]], None, 1, "39 to 40 rows; join problems"),
        (DATA[None], None, 1, r"or \(problems, rows, dimensions\)"),
        (DATA[..., :0], None, 1, "at least one dimension"),
        (BAD, None, 1, r"row 7 of data\[4\] holds NaN"),
        (DATA, BAD, 1, r"row 7 of queries\[4\] holds NaN"),
        (DATA.astype(float) * 1e200, None, 1, "squares overflow"),
    ],
)
def test_bad_input(data, queries, k, words):
    with pytest.raises(ValueError, match=words):
        sf.knn(data, queries, k)
