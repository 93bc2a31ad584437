"""The formula over each query's own range of rows, asked of a store directly."""

import numpy as np
import pytest
from support.answers import all_distances, assert_identical

from surefoot._protocols.metrics import metric_named
from surefoot._protocols.search import Ranges
from surefoot._util.arrays import to_host


def model(data, ids, queries, ranges, metric):
    """Each query's sorted (keys, ids)."""
    for i, (keys, _) in enumerate(all_distances(data, queries, metric)):
        rows = ranges.rows[ranges.starts[i] :][: ranges.counts[i]]
        keys = keys[rows] * 2 if metric == "cosine" else keys[rows] + 0.0
        order = np.lexsort((ids[rows], keys))
        yield keys[order], ids[rows][order]


def check(rig, data, queries, ranges, k, metric, workspace=None, shuffled=True):
    ids = np.arange(len(data)) + 5
    ids = np.random.default_rng(1).permutation(ids << 33) if shuffled else ids
    backend = rig.device.backend
    store = backend.store(data, ids, metric_named(metric).measure, True)
    if workspace:
        store.confine(workspace)
    lists = list(model(data, ids, queries, ranges, metric))
    expected = np.full((len(queries), k), np.inf), np.full((len(queries), k), -1)
    for i, (keys, found) in enumerate(lists):
        expected[0][i, : len(keys)], expected[1][i, : len(keys)] = keys[:k], found[:k]
    placed = backend.place(queries)
    assert_identical([to_host(x) for x in store.nearest_in_ranges(placed, ranges, k)], expected)

    keys, found = map(np.concatenate, zip(*lists, strict=True))
    limit = float(np.sort(keys)[len(keys) // 3]) if len(keys) else 0.0
    counts = np.array([np.count_nonzero(each <= limit) for each, _ in lists], np.int64)
    expected = counts, keys[keys <= limit], found[keys <= limit]
    assert_identical(store.within_ranges(placed, ranges, limit), expected)
    rig.paths_checked += 1  # the store is called directly


def ranges_of(rows, *runs):
    """From (queries, start, count) for each run of queries."""
    sizes, starts, counts = np.array(runs, np.int64).T
    listed = np.random.default_rng(2).permutation(rows).astype(np.int32)
    return Ranges(np.repeat(starts, sizes), np.repeat(counts, sizes), listed)


@pytest.mark.parametrize(
    ("metric", "dims", "dtype", "k"),
    [
        ("sqeuclidean", 3, "float32", 5),
        ("cosine", 2, "float32", 20),
        ("inner_product", 19, "float32", 1),
        ("manhattan", 9, "float32", 200),
        ("chebyshev", 5, "float32", 7),
    ],
)
def test_ties_and_short_empty_and_overlapping_ranges(rig, metric, dims, dtype, k):
    values = np.random.default_rng(0).integers(-1, 2, (160, dims)) * 0.3
    ranges = ranges_of(150, (2, 0, 70), (1, 150, 0), (1, 147, 3), (1, 60, 90), (1, 0, 1))
    check(rig, values[:150].astype(dtype), values[150:156].astype(dtype), ranges, k, metric)


def test_no_query_has_a_row(rig):
    data = np.ones((4, 3), np.float32)
    check(rig, data, data[:2], ranges_of(4, (2, 0, 0)), 3, "sqeuclidean")


@pytest.mark.parametrize("workspace", [None, 40_000])
def test_long_ranges_and_many_queries(rig, workspace):
    long, many = (500, 2) if rig.slow else (10_000, 140)
    data = np.random.default_rng(0).normal(size=(long, 12)).round(1).astype(np.float32)
    ranges = ranges_of(long, (1, 1, long - 1), (many, 5, 40), (1, long - 9, 9), (1, 0, 0))
    check(rig, data, data[: many + 3], ranges, 10, "sqeuclidean", workspace, shuffled=False)
