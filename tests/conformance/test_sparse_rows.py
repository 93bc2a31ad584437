"""The formula leaves out the zeros of sparse rows, whose keys tie but for rounding."""

import numpy as np
import pytest
from support.answers import assert_identical, nearest, within
from support.opencl_devices import STAND_INS

from surefoot._backends import host, sparse


@pytest.fixture
def used(rig, monkeypatch):
    """Grows with each use of the sparse formula."""
    if rig.backend in ("reference", "toy") or rig.label.removeprefix("opencl-") in STAND_INS:
        pytest.skip("it has no sparse formula of its own")
    calls, beside, compare = [], sparse.SparseCopy.beside, host.HostStore._compare_sparse

    def on_a_card(*given):
        calls.extend([1] * bool(lists := beside(*given)))
        return lists

    monkeypatch.setattr(sparse, "QUERIES_WORTH_A_COPY", 1)
    monkeypatch.setattr(sparse.SparseCopy, "beside", on_a_card)
    monkeypatch.setattr(
        host.HostStore, "_compare_sparse", lambda *x: calls.append(1) or compare(*x)
    )
    return calls


def documents(seed, count, words, dtype=np.float32):
    """Low columns are common, so that a partial sum often has several terms."""
    random, rows = np.random.default_rng(seed), np.zeros((count, 603), dtype)
    columns = (604 ** random.random((count, words))).astype(int) - 1
    rows[np.arange(count)[:, None], columns] = random.normal(0, 30, columns.shape)
    return rows


@pytest.mark.parametrize(
    ("metric", "dtype"),
    [
        ("cosine", "float32"),
        ("euclidean", "float64"),
        ("inner_product", "float32"),
        ("manhattan", "int16"),
        ("chebyshev", "float32"),
    ],
)
def test_keys_keep_their_bits(rig, used, metric, dtype):
    rows, queries = documents(0, 31, 20, dtype), documents(1, 3, 12, dtype)
    rows[5], queries[1], rows[7, 602], rows[8] = 0, 0, -0.0, rows[9]
    ids, allow = np.arange(31)[::-1] * 2, np.arange(62) % 3 > 0
    index, kept = rig.index(rows, metric, ids=ids), allow[ids]
    expected = nearest(rows[kept], queries, 15, metric, ids[kept])
    assert_identical(rig.ran(index.search(queries, 15, allow), "formula"), expected)
    r = expected[0][0, 9]
    assert_identical(index.radius(queries, r), within(rows, queries, r, metric, ids))
    assert len(used) == 2


def test_queries_that_no_scan_settles_take_it_and_dense_ones_do_not(rig, used):
    rows, queries = documents(0, 3000 if rig.gpu else 600, 6), np.zeros((2, 603), np.float32)
    rows[:, 0], rows[:, -2:], queries[:, -2:] = np.arange(len(rows)) + 1, 0, [[1, 2], [3, 0]]
    index = rig.index(rows, "cosine")
    found = rig.ran(index.search(queries, 3), "rescue")
    assert_identical(found, nearest(rows, queries, 3, "cosine"))
    assert found.report.precision == "float64" and used
    many = np.tile(queries, (16, 1))
    if not rig.slow:  # once so many have tied, the scan is left out
        assert_identical(index.search(many, 3), rig.ran(index.search(many, 3), "formula"))
    used.clear()
    few, dense = np.arange(9), queries + 1
    assert_identical(index.search(dense, 3, few), nearest(rows[few], dense, 3, "cosine"))
    assert not used
