"""Every backend gives the formula's own bits, on data that breaks fast kNN."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import assert_identical, nearest
from support.hard_cases import CASES, wrong_queries
from support.shared import shared_file

import surefoot as sf
from surefoot._protocols.metrics import metric_named

METRICS = ["euclidean", "sqeuclidean", "cosine", "inner_product", "manhattan", "chebyshev"]


@functools.lru_cache(maxsize=1)
def _case(name, rows, queries):
    """The case, and the reference backend's answer once the independent checker has passed it."""
    case = CASES[name](0, rows // (8 if name == "d1537" else 1) + 100, queries)
    checked = min(queries, 20)
    expected = sf.knn(*case, device="cpu")
    reference = sf.knn(case[0], case[1][:checked], *case[2:], device="reference")
    assert wrong_queries(case[0], case[1][:checked], *case[2:], reference.ids) == 0
    assert_identical([array[:checked] for array in expected], reference)
    return case, expected


def check_scan_and_formula(rig, data, queries, metric="euclidean", path="scan"):
    assert_identical(rig.knn(data, queries, 3, metric, path), nearest(data, queries, 3, metric))
    few = data[:30], queries, 3, metric
    assert_identical(rig.knn(*few, path="formula"), nearest(*few))


@pytest.mark.parametrize("name", CASES)
def test_hard_case(name, rig):
    case, expected = _case(name, rig.rows, rig.queries)
    data, queries, k, metric = case
    limits = rig.device.backend.limits(metric_named(metric).measure, data.shape[1])
    repays_long_lists = 0 < limits.long_lists_from <= len(queries) * data.size
    skips_the_scan = 16 * k >= len(data) and not repays_long_lists
    assert_identical(rig.knn(*case, path="formula" if skips_the_scan else "rescue"), expected)


@pytest.mark.parametrize("metric", METRICS)
def test_ordinary_data_is_certified_on_the_first_try(rig, metric):
    random = np.random.default_rng(1)
    data = random.normal(size=(rig.rows, 43)).astype(np.float32)
    queries = random.normal(size=(rig.queries, 43)).astype(np.float32)
    result = rig.knn(data, queries, 5, metric)
    assert_identical([array[:10] for array in result], nearest(data, queries[:10], 5, metric))
    assert result.report.retried == 0


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "g", ">f4"]
)
def test_every_real_dtype(rig, dtype):
    random, kind = np.random.default_rng(2), np.dtype(dtype)
    shape = (rig.rows // 2 + 2, 19)
    if kind.kind in "iu":
        limits = np.iinfo(kind)
        rows = random.integers(limits.min, limits.max, shape, kind, endpoint=True)
    else:
        rows = (random.normal(size=shape) * (random.random(shape) < 0.5)).astype(kind)
        rows[:, 0] *= kind.type(1e-6)  # subnormal in float16
    check_scan_and_formula(rig, rows[2:], rows[:2])


def _in_records(matrix):
    records = np.zeros(matrix.shape, [("flag", "u1"), ("value", "f4")])
    records["value"] = matrix
    return records["value"]


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda m: m[::-1, ::-1],
        lambda m: np.repeat(m, 3, axis=1)[:, 1::3],
        lambda m: np.broadcast_to(m[:, :1], m.shape),
        _in_records,
    ],
    ids=["fortran", "reversed", "every-third", "broadcast", "unaligned"],
)
def test_any_strides(rig, view):
    rows = view(np.random.default_rng(3).normal(size=(rig.rows // 2, 20)).astype(np.float32))
    # A broadcast column is one dimension in twenty, which no coarse scan separates.
    check_scan_and_formula(rig, rows[2:], rows[:2], path="scan" if rows.strides[1] else "rescue")


@pytest.mark.parametrize(
    ("data_scale", "query_scale"), [(1e150, 1e150), (1e-150, 1e-150), (1, 1e15), (1e-100, 1e100)]
)
@pytest.mark.parametrize("metric", ["euclidean", "inner_product", "manhattan"])
def test_extreme_scales(rig, metric, data_scale, query_scale):
    random = np.random.default_rng(4)
    data = random.normal(size=(rig.rows // 2, 20)) * data_scale
    queries = random.normal(size=(2, 20)) * query_scale
    # From so far away the rows all but tie, or the query is beyond float32.
    path = "scan" if data_scale == query_scale else "rescue"
    check_scan_and_formula(rig, data, queries, metric, path)


def test_runs_of_several_tiles(rig):
    rows = np.random.default_rng(5).random((max(rig.rows, 2400), 20), np.float32)
    result = rig.knn(rows[2:], rows[:2], 2)
    assert_identical(result, nearest(rows[2:], rows[:2], 2))


@pytest.mark.parametrize("kind", ["apart", "some ties", "all ties", "outlier"])
def test_long_answers_are_in_order(rig, kind):
    random = np.random.default_rng(9)
    rows = random.normal(size=(max(1402, 2 * rig.rows), 20))
    rows = {"some ties": rows.round(), "all ties": np.ones_like(rows)}.get(kind, rows)
    rows[-1] *= 1e9 if kind == "outlier" else 1
    data, queries, ids = rows[2:], rows[:2], random.permutation(len(rows) - 2)
    index = rig.index(data, ids=ids)
    for k in (1100, len(data)):
        result = rig.ran(index.search(queries, k), "formula" if 16 * k >= len(data) else "rescue")
        assert_identical(result, nearest(data, queries, k, ids=ids))


def test_a_search_of_the_same_shape_reads_its_own_queries(rig):
    rows = np.random.default_rng(10).integers(256, size=(rig.rows, 20), dtype=np.uint8)
    index, kept = rig.index(rows), np.arange(len(rows)) % 3 > 0
    for queries in (rows[:2], rows[2:4], rows[4:6] + np.float32(0.25), rows[6:8] * np.float32(2)):
        assert_identical(rig.ran(index.search(queries, 3)), nearest(rows, queries, 3))
    expected = nearest(rows[kept], rows[:2], 3, ids=np.flatnonzero(kept))
    assert_identical(rig.ran(index.search(rows[:2], 3, allow=kept)), expected)


def test_self_search_leaves_self_out_by_id_among_copies(rig):
    distinct = np.random.default_rng(6).normal(size=(2 if rig.slow else 100, 20))
    data = np.tile(distinct, (6, 1))
    ids = np.arange(len(data))[::-1] * 3
    for k in (2, 8):
        result = rig.index(data, ids=ids).search(None, k)
        rig.ran(result, "formula" if rig.slow else "scan")
        assert_identical(result, nearest(data, None, k, ids=ids))


@pytest.mark.parametrize("path", ["rescue", "formula"])
def test_random_problems(rig, path):
    scanned = path == "rescue"

    @settings(max_examples=4 if rig.slow else 25)
    @given(
        seed=st.integers(0, 2**32),
        metric=st.sampled_from(METRICS),
        rows=st.integers(rig.rows // 2, rig.rows * 3 // 4) if scanned else st.integers(1, 64),
        dims=st.integers(1, 140),
        count=st.integers(1, min(rig.queries, 20)),
        k=st.integers(1, 40),
        levels=st.sampled_from([0, 2, 300]),
        spread=st.sampled_from([0, 3]),
    )
    def check(seed, metric, rows, dims, count, k, levels, spread):
        if scanned and not rig.slow:
            count = max(count, 21 // dims + 1)  # the CPU does not scan for a trivial search
        random, shape = np.random.default_rng(seed), (rows + count, dims)
        values = random.integers(levels, size=shape) if levels else random.normal(size=shape)
        values = values * random.lognormal(0, spread, (rows + count, 1))
        case = values[count:], values[:count], min(k, rows // 17 if scanned else rows), metric
        assert_identical(rig.knn(*case, path=path), nearest(*case))

    check()


def test_siftsmall_matches_its_published_truth_up_to_ties(rig):
    def vectors(name, dtype):
        raw = np.fromfile(shared_file(f"data/sift/siftsmall_{name}"), np.uint8)
        width = 4 + int(raw[:4].view("<i4")[0]) * np.dtype(dtype).itemsize
        return raw.reshape(-1, width)[:, 4:].copy().view(dtype)

    data, count = vectors("base.bvecs", "u1"), 1 if rig.slow else 100
    queries, truth = vectors("query.fvecs", "<f4")[:count], vectors("groundtruth.ivecs", "<i4")
    distances, ids = rig.knn(data, queries, 100, "sqeuclidean")
    for listed in (ids, truth[:count]):
        measured = ((data[listed] - queries[:, None].astype(float)) ** 2).sum(axis=2)
        np.testing.assert_array_equal(distances, measured)


def test_surplus_copies_are_set_aside_without_changing_an_answer(rig, monkeypatch):
    monkeypatch.setattr("surefoot._search.scanner.QUERIES_WORTH_A_PACK", 1)
    random = np.random.default_rng(7)
    data = random.normal(size=(3, 20))[random.integers(3, size=max(rig.rows, 2400))]
    data[::4] = random.normal(size=data[::4].shape)
    ids, queries = random.permutation(len(data)), data[1 : 3 if rig.slow else 40] + 0.01
    index = rig.index(data, ids=ids)
    assert_identical(rig.ran(index.search(queries, 4)), nearest(data, queries, 4, ids=ids))
    kept = ids % 3 == 1
    result = rig.ran(index.search(queries, 6, allow=ids[kept]))
    assert_identical(result, nearest(data[kept], queries, 6, ids=ids[kept]))
    assert result.report.retried == 0


@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
def test_a_zero_query_ties_with_every_row(rig, metric):
    random = np.random.default_rng(8)
    data, queries = random.normal(size=(rig.rows, 20)), random.normal(size=(2, 20))
    queries[0] = data[3] = 0
    ids = random.permutation(len(data))
    result = rig.ran(rig.index(data, metric, ids=ids).search(queries, 3, allow=ids[ids != 1]))
    assert result.ids[0].tolist() == [0, 2, 3]
    assert_identical(result, nearest(data[ids != 1], queries, 3, metric, ids[ids != 1]))
