"""The cell bound and the prefix bound hold for every row. A wrong one rarely loses a neighbour."""

import numpy as np
import pytest
from support.adverse import ADVERSE, QUERIES, ROWS, low_rank
from support.answers import assert_identical
from support.hard_cases import CASES
from support.pruning import LAYOUTS, pruned, scanned, segment_of

from surefoot._backends.host import kernel_names
from surefoot._protocols.bounds import least_score
from surefoot._protocols.metrics import METRICS, exact_keys, widen
from surefoot._protocols.search import Request
from surefoot._search.certify import _thresholds

PRODUCTS = ["euclidean", "cosine", "inner_product"]


def check_every_row(index, data, queries, metric):
    """With a threshold at any row's own key, that row and all nearer ones are listed.

    Every listed upper bound is no lower than its row's score.
    """
    scanner, measure, (count, dims) = (
        segment_of(index)._scanner,
        METRICS[metric].measure,
        data.shape,
    )
    store, rows, checked = scanner.store, widen(data, measure), 0
    for scan in scanner.scans:
        assert scanner.ensure_packed(scan.precision, 100)
        for query in queries:
            keys = exact_keys(widen(query, measure), rows, measure)
            prepared = store.prepare(np.tile(query, (count, 1)), scan.precision)
            if np.isnan(prepared.terms[0, 0]):  # too far ever to be certified
                continue
            request = Request(0, count, 1.0, _thresholds(keys, prepared.terms, dims), None)
            listed = store.shortlist(prepared, request)
            owners = np.repeat(np.arange(count), listed.counts)
            found = np.zeros((count, count), bool)
            found[owners, listed.rows] = True
            assert found.sum() == len(owners), "a row is listed twice"
            assert (found | (keys > keys[:, None])).all()
            scores = least_score(keys, prepared.terms, dims)
            assert (listed.upper_bounds >= scores[listed.rows]).all()
            checked += 1
    assert checked


def layouts_for(metric, dims):
    if metric in ("manhattan", "chebyshev"):
        return ["cells"]
    return [name for name, (_, whole) in LAYOUTS.items() if dims > 8 or not whole]


@pytest.mark.parametrize("name", CASES)
def test_hard_case(name):
    data, queries, k, metric = CASES[name](0, ROWS, QUERIES)
    data, queries, k = data[:ROWS, :200], queries[:, :200], min(k, 40)
    expected = scanned(data, metric).search(queries, k)
    for layout in layouts_for(metric, data.shape[1]):
        index = pruned(data, metric, layout)
        check_every_row(index, data, queries[:1], metric)
        assert_identical(index.search(queries, k), expected)


@pytest.mark.parametrize("metric", [*PRODUCTS, "manhattan", "chebyshev"])
@pytest.mark.parametrize("make", ADVERSE)
def test_data_built_to_defeat_the_bounds(make, metric):
    data, queries, sample = make(np.random.default_rng(0))
    plain = scanned(data, metric)
    expected = plain.search(queries, 40)
    radius = float(np.median(expected.distances[:, 5]))
    for layout in layouts_for(metric, data.shape[1]):
        index = pruned(data, metric, layout, sample=sample)
        check_every_row(index, data, queries[[3, -1]], metric)
        assert_identical(index.search(queries, 40), expected)
        assert_identical(index.radius(queries, radius), plain.radius(queries, radius))


@pytest.mark.parametrize("kernel", kernel_names())
@pytest.mark.parametrize("metric", [*PRODUCTS, "manhattan", "chebyshev"])
def test_rows_are_skipped_on_every_instruction_set(kernel, metric):
    random = np.random.default_rng(1)
    centres = np.repeat(3 * low_rank(random, 6, 71), 700, axis=0)
    data = (centres + 0.2 * low_rank(random, len(centres), 71)).astype(np.float32)
    queries = data[::40] * np.float32(1.001)
    expected = scanned(data, metric).search(queries, 5)
    for layout in layouts_for(metric, 71):
        index = pruned(data, metric, layout, kernel, cells=37)
        for some in (slice(None), slice(1), slice(1)):  # the last takes the short path
            found = index.search(queries[some], 5)
            assert_identical(found, [each[some] for each in expected])
            assert 0 < found.report.scanned < 0.6
        if layout == "prefix-own-centres":
            assert found.report.precision == "prefix"
