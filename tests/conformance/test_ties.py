"""Data on which a plain scan would leave every query to the formula over all rows."""

import numpy as np
import pytest
from support.answers import assert_identical, nearest, within

from surefoot._search import scanner, segment
from surefoot._search.duplicates import Copies


@pytest.fixture(autouse=True)
def eager(rig, monkeypatch):
    """A slow rig has too few queries to repay a second look at the rows."""
    if rig.backend not in ("reference", "cpu", "toy") and rig.label != "triton-gpu":
        pytest.skip("this is done above the backends, and other rigs have each kind of array")
    monkeypatch.setattr(segment, "QUERIES_WORTH_A_PACK", 1)
    monkeypatch.setattr(scanner, "QUERIES_WORTH_A_PACK", 1)


@pytest.mark.parametrize(
    ("metric", "share"), [("euclidean", 0.01), ("manhattan", 0.6), ("inner_product", 0.01)]
)
def test_extreme_marks_for_missing_data_do_not_spoil_the_scan(rig, metric, share):
    count, asked, random = (
        rig.rows if rig.gpu else min(rig.rows, 6000),
        10,
        np.random.default_rng(0),
    )
    rows = random.standard_normal((count + asked, 20), np.float32)
    marked = np.append(np.flatnonzero(random.random(count) < share), count)
    rows[marked, marked % 20] = -3.4e38
    data, queries, ids = rows[:count], rows[count:], random.permutation(count)
    index, allow = rig.index(data, metric, ids=ids), np.arange(count) % 4 > 0
    assert_identical(rig.ran(index.search(queries, 4)), nearest(data, queries, 4, metric, ids))
    kept = allow[ids]
    expected = nearest(data[kept], queries, 4, metric, ids[kept])
    assert_identical(rig.ran(index.search(queries, 4, allow)), expected)
    if metric != "inner_product":
        r = expected[0][-1, -1]
        assert_identical(rig.ran(index.radius(queries, r)), within(data, queries, r, metric, ids))
    few = ids[np.append(marked[:3], np.setdiff1d(np.arange(50), marked)[0])]
    assert sorted(index.search(queries, 4, few).ids[-1]) == sorted(few)


def test_copies_within_a_radius_are_measured_once(rig, monkeypatch):
    count, asked, random = max(rig.rows, 6000 * (rig.backend == "toy")), 3, np.random.default_rng(1)
    restored, restore = [], Copies.restored
    monkeypatch.setattr(Copies, "restored", lambda *given: restored.append(1) or restore(*given))
    data = random.integers(-9, 10, (count, 12)).astype(np.float32)
    # Two sets of copies, and one more row, at one distance from the query.
    data[1::3], data[2::3], data[3] = np.eye(12)[:3]
    queries, ids = np.zeros((asked, 12)), random.permutation(2 * count)[:count]
    queries[1::3, 0] = 0.25
    queries[2::3] = data[: 3 * len(queries[2::3]) : 3]
    index, allow = rig.index(data, ids=ids), random.random(2 * count) < 0.9
    for kept, given in ((slice(None), None), (allow[ids], allow)):
        expected = within(data[kept], queries, 1.5, ids=ids[kept])
        found = index.radius(queries, 1.5, given)
        assert_identical(found if given is allow else rig.ran(found, "rescue"), expected)
        assert restored
        restored.clear()
