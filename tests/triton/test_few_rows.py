"""The nearest of few rows, by k-means' kernels."""

import numpy as np
import pytest
from support.answers import assert_identical
from support.devices import RIGS

import surefoot as sf

RANDOM = np.random.default_rng(0)


@pytest.fixture(params=["triton-interpreter", pytest.param("triton-gpu", marks=pytest.mark.gpu)])
def triton(request, monkeypatch):
    monkeypatch.setattr("surefoot._search.few_rows.FEWEST_QUERIES", 2)
    monkeypatch.setattr("surefoot._backends.triton.tuning.scans_as_centres", lambda *_: True)
    return next(rig for rig in RIGS if rig.label == request.param)


def both(rig, metric, rows, queries, ids=None):
    ours = rig.index(rows, metric, ids=ids).search(queries, 1)
    assert_identical(ours, sf.Index(rows, metric, "cpu", ids).search(queries, 1))
    return ours.report


def test_ties_go_to_the_lowest_id(triton, monkeypatch):
    rows, count = RANDOM.integers(0, 3, (9, 40)).astype(np.float32), 30_001 if triton.gpu else 3
    queries = RANDOM.integers(0, 3, (count, 40)).astype(np.float32)
    monkeypatch.delattr("surefoot._search.policy.ScanPolicy.settle")
    ours = triton.index(np.tile(rows, (2, 1)), ids=np.arange(18)[::-1] * 5).search(queries, 1)
    monkeypatch.undo()
    cpu = sf.Index(np.tile(rows, (2, 1)), device="cpu", ids=np.arange(18)[::-1] * 5)
    assert_identical(ours, cpu.search(queries, 1))
    assert (ours.report.precision, ours.report.faults) == ("int8", 0)


@pytest.mark.gpu
@pytest.mark.parametrize("triton", ["triton-gpu"], indirect=True)
def test_queries_and_rows_that_it_must_decline(triton):
    rows, queries = RANDOM.standard_normal((2, 300, 40), np.float32)
    assert both(triton, "cosine", rows, queries).precision == "int8"
    for index, value, metric in [(7, 0, "cosine"), (8, 1e30, "euclidean")]:
        odd = queries.copy()
        odd[index] = value
        assert both(triton, metric, rows, odd).faults == both(triton, metric, odd, rows).faults == 0
    queries[5, 3] = np.nan
    with pytest.raises(sf.SurefootError, match="row 5 of queries holds NaN"):
        triton.index(rows).search(queries, 1)


def test_a_wrong_answer_is_found_again(triton, monkeypatch):
    def wrong(store, queries):
        found = store.compare_nearest(queries, None, 1)
        return found._replace(ids=found.ids + 1), "int8"

    monkeypatch.setattr("surefoot._backends.triton.store.TritonStore.nearest_of_few", wrong)
    rows = RANDOM.standard_normal((5, 8), np.float32)
    with pytest.warns(RuntimeWarning, match="got 1 scans wrong"):
        assert both(triton, "euclidean", rows, rows[:2]).faults == 1
