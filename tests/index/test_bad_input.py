import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support.answers import assert_identical, nearest

import surefoot as sf

ROWS = np.random.default_rng(0).normal(size=(30, 4))


def refused(kind, message):
    """Every refusal is both surefoot's own error and the built-in one."""
    return pytest.raises(
        kind, match=message, check=lambda error: isinstance(error, sf.SurefootError)
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize(("rows", "metric"), [(30, "euclidean"), (600, "cosine")])
def test_non_finite_values_are_named_by_row(rig, dtype, value, word, rows, metric):
    data = np.random.default_rng(0).normal(size=(rows, 4)).astype(dtype)
    data[rows - 2, 1] = value
    with refused(ValueError, f"row {rows - 2} of data holds {word}"):
        rig.index(data, metric)
    index = rig.index(data[:5], metric)
    with refused(ValueError, f"row 1 of queries holds {word}"):
        index.search(data[-3:], 1)
    with refused(ValueError, f"row 2 of rows holds {word}"):
        index.add(data[-4:])
    assert len(index) == 5


@pytest.mark.parametrize(("scale", "word"), [(1e160, "overflow"), (1e-170, "underflow")])
@pytest.mark.parametrize("rows", [30, 3000])
def test_squares_must_stay_in_range(scale, word, rows):
    data = np.random.default_rng(0).normal(size=(rows, 4))
    data[17] *= scale
    with refused(ValueError, f"row 17 of data .* squares {word} float64"):
        sf.Index(data)
    with refused(ValueError, f"row 17 of queries .* squares {word} float64"):
        sf.knn(ROWS, data, 1)


def test_a_tiny_value_beside_ordinary_ones_is_fine():
    data = ROWS.copy()
    data[:, 0] = 1e-300
    assert_identical(sf.knn(data, data[:3], 2), nearest(data, data[:3], 2))


@pytest.mark.parametrize(
    ("data", "kind", "message"),
    [
        (ROWS[0], ValueError, r"shape \(rows, dimensions\), not \(4,\)"),
        (ROWS[None], ValueError, r"not \(1, 30, 4\)"),
        (ROWS[:, :0], ValueError, "at least one dimension"),
        ([[1, 2], [3]], ValueError, "not a rectangular array"),
        (ROWS.astype(complex), TypeError, "complex"),
        (ROWS.astype(str), TypeError, "text"),
        ("vectors.npy", TypeError, "text"),
        (None, TypeError, "real numbers"),
        (pd.DataFrame({"a": [1.0, 2.0], "b": [3, "4"]}), TypeError, "row 1 holds text"),
        (pd.Series([[1, 2], [3]]), ValueError, r"row 1 has shape \(1,\), but row 0 has \(2,\)"),
        (pd.Series([None, [1, 2]]), ValueError, "row 0 of .* is missing"),
        (pd.Series([ROWS[0], np.nan]), ValueError, "row 1 of .* is missing"),
        (pd.Series([[1, 2], ["a", "b"]]), TypeError, "row 1 of .* must hold real numbers"),
        (pd.Series(["[1, 2]"]), TypeError, "row 0 holds text"),
        (pd.DataFrame({"n": [1], "v": [[1, 2]]}), TypeError, "whole vectors in column 1"),
        (np.zeros((3, 4), "datetime64[s]"), TypeError, "datetime64"),
        (np.ma.masked_less(ROWS, 0), ValueError, "masked"),
        (scipy.sparse.csr_array(ROWS), TypeError, "sparse"),
    ],
)
def test_what_is_not_a_matrix_of_numbers(data, kind, message):
    with refused(kind, message):
        sf.Index(data)
    with refused(kind, message):
        sf.Index(ROWS).search([None] if data is None else data, 1)


def test_a_complex_tensor():
    import torch

    data = torch.zeros(3, 4, dtype=torch.complex64)
    test_what_is_not_a_matrix_of_numbers(data, TypeError, "complex")


@pytest.mark.parametrize(
    ("queries", "k", "kind", "message"),
    [
        (ROWS[:, :3], 1, ValueError, "3 dimensions, but the index has 4"),
        (ROWS, 0, ValueError, "at least 1, not 0"),
        (ROWS, 31, ValueError, "k is 31, but the index has only 30 rows"),
        (None, 30, ValueError, "29 others"),
        pytest.param(ROWS, 10**5000, ValueError, "far too large", id="huge"),
        (ROWS, 2.0, TypeError, "integer"),
        (ROWS, True, TypeError, "integer"),
    ],
)
def test_bad_searches(queries, k, kind, message):
    with refused(kind, message):
        sf.knn(ROWS, queries, k)


@pytest.mark.parametrize(("r", "kind"), [(-1, ValueError), (np.nan, ValueError), ("1", TypeError)])
def test_bad_radii(r, kind):
    with refused(kind, "r must be"):
        sf.Index(ROWS).radius(ROWS, r)


@pytest.mark.parametrize("digits", [400, 5000])
def test_numbers_beyond_float64(digits):
    for call in (
        lambda huge: sf.Index(ROWS).radius(ROWS, huge),
        lambda huge: sf.Index(ROWS, "inner_product").radius(ROWS, -huge),
        lambda huge: sf.Index(ROWS, memory_limit=huge),
        lambda huge: sf.configure(deadline=huge),
    ):
        with refused(ValueError, "beyond float64's range"):
            call(10**digits)


@pytest.mark.parametrize(
    ("ids", "kind", "message"),
    [
        (range(29), ValueError, "29 ids for 30 rows"),
        ([*range(29), 7], ValueError, "7 appears more than once"),
        (range(-1, 29), ValueError, "holds -1"),
        (np.arange(30, dtype=np.uint64) + 2**63, ValueError, "between 0 and"),
        (np.arange(30.0), TypeError, "integers"),
    ],
)
def test_bad_ids(ids, kind, message):
    with refused(kind, message):
        sf.Index(ROWS, ids=ids)


def test_a_short_mask_is_refused():
    with refused(ValueError, "mask of 29 ids, but the index holds id 29"):
        sf.Index(ROWS).search(ROWS, 1, allow=np.ones(29, bool))


def test_degrees_are_refused():
    with refused(ValueError, r"row 1 of data is \(51.5, -0.1\).*radians"):
        sf.Index([[0.9, 0.0], [51.5, -0.1]], "haversine")
    with refused(ValueError, "two columns"):
        sf.Index(ROWS, "haversine")


def test_unknown_metric_lists_the_known():
    with refused(ValueError, "unknown metric 'l2'; choose one of euclidean, "):
        sf.Index(ROWS, "l2")


def test_a_missing_device_lists_those_present_and_what_to_install():
    advice = "(install torch's ROCm build|no Triton for AMD|Triton does not run on macOS)"
    with refused(ValueError, rf"no device 'rocm:7'.*{advice}.*Present:.* cpu \("):
        sf.Index(ROWS, device="rocm:7")


def test_zero_queries_give_empty_results(rig):
    index = rig.index(ROWS)
    assert_identical(index.search(ROWS[:0], 3), (np.empty((0, 3)), np.empty((0, 3), np.int64)))
    assert [array.tolist() for array in index.radius(ROWS[:0], 1)] == [[0], [], []]


def test_a_closed_index_says_so():
    with sf.Index(ROWS) as index:
        pass
    with refused(ValueError, "closed"):
        index.search(ROWS, 1)


def test_results_too_large_for_memory_are_refused(monkeypatch):
    huge = np.broadcast_to(np.uint8(0), (10**9, 4))
    with refused(MemoryError, "search fewer queries"):
        sf.knn(ROWS, huge, 30, device="cpu")
    monkeypatch.setattr(
        "psutil.virtual_memory", lambda: type("Memory", (), {"available": 10**6, "total": 10**9})
    )
    rows = np.random.default_rng(0).random((3000, 4))
    index = sf.Index(rows, device="cpu")
    with refused(MemoryError, "use a smaller radius"):
        index.radius(rows, 10)
    assert len(index.radius(rows, 0).ids) == 3000


def test_a_set_of_ids_is_taken_with_a_warning_that_it_has_no_order():
    with pytest.warns(RuntimeWarning, match="ids is a set"):
        index = sf.Index(np.eye(3), ids={100, 7, 50})
    assert set(index.search(np.eye(3), 1).ids.ravel()) == {100, 7, 50}


@pytest.mark.parametrize("wrap", [lambda ids: np.array(ids, object), list, dict.fromkeys])
def test_python_integers_are_ids_to_the_last_digit(wrap):
    ids = [2**63 - 1, 2**53 + 1, np.uint64(7)]
    given = wrap(ids)
    given = given.keys() if isinstance(given, dict) else given
    index = sf.Index(np.eye(3), ids=given)
    assert index.search(np.eye(3), 1, allow=given).ids.ravel().tolist() == ids
    index.remove(given)
    assert len(index) == 0


def test_objects_as_ids_and_masks():
    index = sf.Index(np.eye(3))
    assert index.search(np.eye(3)[:1], 1, np.array([False, True, False], object)).ids == [[1]]
    with pytest.raises(ValueError, match=f"but holds {2**64}"):
        index.remove([1, 2**64])
    with pytest.raises(TypeError, match=r"must be integers, not float such as 1\.5"):
        index.remove(np.array([1, 1.5], object))


def test_the_types_that_users_meet_are_exported():
    index = sf.Index(np.eye(3))
    assert type(index.search(np.eye(3), 1)) is sf.SearchResult
    assert type(index.radius(np.eye(3), 1)) is sf.RadiusResult
    assert type(index.radius(np.eye(3), 1).report) is sf.SearchReport
    assert type(sf.matmul(np.eye(3), np.eye(3), return_report=True)[1]) is sf.ProductReport
    with pytest.raises(sf.DeviceUnavailableError):
        sf.Index(np.eye(3), device="abacus:0")
    for name in sf.__all__:
        assert getattr(sf, name).__name__ == name
