"""Small searches on the CPU that go straight from an index to the native core."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import assert_identical, nearest
from support.hard_cases import CASES

import surefoot as sf
from surefoot._search.segment import Segment

metrics = pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product", "manhattan"])
dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


def normal(count, dims, dtype="float32"):
    return np.random.default_rng(count).normal(size=(count, dims)).astype(dtype)


def counting_long_searches():
    return mock.patch.object(Segment, "search", autospec=True, side_effect=Segment.search)


@metrics
@dtypes
def test_many_queries_take_it_once_their_scan_is_packed(metric, dtype):
    rows, queries = normal(200, 40, dtype), normal(60, 40, dtype)
    index = sf.Index(rows, metric, "cpu")
    with counting_long_searches() as search:
        first, again = index.search(queries, 3), index.search(queries, 3)
    assert search.call_count == 1
    assert_identical(again, nearest(rows, queries, 3, metric))
    assert again.report.precision == first.report.precision != "float64"


@metrics
@dtypes
@pytest.mark.parametrize(
    ("count", "dims", "queries", "k", "scanned"),
    [
        (3000, 100, 1, 10, True),
        (16_383, 17, 20, 1, True),
        (3000, 100, 3, 1000, False),
        (200, 1100, 1, 5, False),
        (300, 1100, 2, 300, False),
    ],
)
def test_a_few_queries_take_it_from_the_first(metric, dtype, count, dims, queries, k, scanned):
    rows, asked = normal(count, dims, dtype), normal(queries, 2 * dims, dtype)[:, ::2]
    ids = np.random.default_rng(0).permutation(count)
    index = sf.Index(rows, metric, "cpu", ids)
    with counting_long_searches() as search:
        found = index.search(asked, k)
    assert not search.called
    assert_identical(found, nearest(rows, asked, k, metric, ids))
    scan = "float32" if metric == "manhattan" else "int8"
    assert found.report.precision == (scan if scanned else "float64")


@metrics
@dtypes
@pytest.mark.parametrize(("count", "k"), [(60, 3), (8, 3), (8, 500)])
def test_a_bad_query_is_named(metric, dtype, count, k):
    for bad in [np.nan, np.inf] + [1e-200] * (dtype == "float64"):
        index, queries = sf.Index(normal(1000, 40, dtype), metric, "cpu"), normal(count, 40, dtype)
        index.search(queries, k)
        queries[7] = bad
        with pytest.raises(ValueError, match="row 7 of queries"):
            index.search(queries, k)


def test_a_fault_is_reported_and_the_search_done_again():
    rows, queries = normal(3000, 100), normal(2, 100)
    index = sf.Index(rows, device="cpu")
    fault = IndexError("a row scored above its own upper bound")
    with (
        mock.patch("surefoot._native.dense_search", side_effect=fault),
        pytest.warns(RuntimeWarning, match="cpu got a scan wrong, as a row scored above"),
    ):
        found = index.search(queries, 3)
    assert_identical(found, nearest(rows, queries, 3))


def test_hard_data():
    for name, make in CASES.items():
        rows, queries, k, metric = make(0, 2500, 4)
        if metric != "haversine" and not name.startswith("k"):
            index = sf.Index(rows, metric, "cpu")
            for query in queries[:, None]:
                assert_identical(index.search(query, k), nearest(rows, query, k, metric))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 700), st.integers(9, 900), st.integers(1, 20), st.integers(2, 99))
def test_any_small_search_gives_the_formulas_answer(data, count, dims, queries, levels):
    k = data.draw(st.integers(1, count))
    values = np.random.default_rng(k).integers(levels, size=(count + queries, dims)) / 3
    rows, asked = values[queries:], values[:queries]
    index, expected = sf.Index(rows, device="cpu"), nearest(rows, asked, k, "euclidean")
    for _ in range(2):
        assert_identical(index.search(asked, k), expected)
