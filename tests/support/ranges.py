"""Checks a store's searches in ranges of rows against the plain model."""

import numpy as np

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
