"""The containers that users pass, and what comes back."""

import pickle

import numpy as np
import pandas as pd
import pytest
from support.answers import assert_identical, nearest, within
from support.shared import shared_file

import surefoot as sf

ROWS = np.random.default_rng(0).integers(-50, 50, (400, 6)).astype(np.float32)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


@pytest.mark.parametrize(
    "wrap",
    [
        np.ndarray.tolist,
        memoryview,
        OnlyDlpack,
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).astype({0: "Int64", 1: "int8"}),
        lambda rows: pytest.importorskip("torch").tensor(rows, requires_grad=True),
        lambda rows: pytest.importorskip("torch").tensor(rows).bfloat16(),
    ],
    ids=["list", "buffer", "dlpack", "table", "mixed-table", "tensor", "bfloat16"],
)
def test_containers(wrap):
    assert_identical(sf.knn(wrap(ROWS), wrap(ROWS[:9]), 4), nearest(ROWS, ROWS[:9], 4))


def _library(name):
    return pytest.importorskip(name)


def _arrow_lists(rows, size=-1):
    pa = _library("pyarrow")
    return pa.array(rows.tolist(), pa.list_(pa.float32(), size))


VECTOR_COLUMNS = {
    "pandas arrays": lambda rows: pd.Series(list(rows), index=range(len(rows), 0, -1)),
    "pandas lists": lambda rows: pd.Series(rows.tolist()),
    "pandas batches of one": lambda rows: pd.Series(list(rows[:, None])),
    "pandas tensors": lambda rows: pd.Series(list(_library("torch").tensor(rows))),
    "pandas table": lambda rows: pd.DataFrame({"embedding": list(rows)}),
    "pandas on Arrow": lambda rows: pd.Series(pd.arrays.ArrowExtensionArray(_arrow_lists(rows))),
    "Arrow list": _arrow_lists,
    "Arrow slice": lambda rows: _arrow_lists(np.vstack([rows[-2:], rows]), 6)[2:],
    "Arrow chunks": lambda rows: _library("pyarrow").chunked_array(
        [_arrow_lists(rows[:3]), _arrow_lists(rows[3:])]
    ),
    "Arrow table": lambda rows: _library("pyarrow").table({"v": _arrow_lists(rows)}),
    "Arrow tensor": lambda rows: _library("pyarrow").FixedShapeTensorArray.from_numpy_ndarray(rows),
    "polars list": lambda rows: _library("polars").Series(rows.tolist()),
    "polars array": lambda rows: _library("polars").Series(rows),
    "polars table": lambda rows: _library("polars").DataFrame({"v": rows}),
}


@pytest.mark.parametrize("kind", VECTOR_COLUMNS)
def test_a_column_of_vectors(kind):
    column = VECTOR_COLUMNS[kind]
    index = sf.Index(column(ROWS[:300]), device="cpu")
    index.add(column(ROWS[300:]))
    assert_identical(index.search(column(ROWS[:9]), 4), nearest(ROWS, ROWS[:9], 4))


def test_a_copy_guards_against_later_edits(rig):
    data = ROWS.copy()
    index = rig.index(data)
    data[:] = 0
    assert_identical(index.search(ROWS[:2], 4), nearest(ROWS, ROWS[:2], 4))


def test_a_result_is_a_pair_with_a_report():
    distances, ids = result = sf.knn(ROWS, ROWS[:9], 4)
    assert (result.distances, result.ids) == (distances, ids)
    assert (result.report.device, result.report.retried) == ("cpu", 0)
    assert "before a GPU would start" in result.report.reason
    assert 0 < result.report.seconds < 60
    assert pickle.loads(pickle.dumps(result)).report == result.report


def test_many_chunks_give_the_same_answer(monkeypatch):
    monkeypatch.setattr("surefoot._index.query._MOST_QUERIES", 70)
    index = sf.Index(ROWS)
    for queries in (None, ROWS[:150] + 1):
        assert_identical(index.search(queries, 4), nearest(ROWS, queries, 4))
        assert_identical(index.radius(queries, 45), within(ROWS, queries, 45))


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_identical_sentences_are_exactly_zero_apart(metric):
    sentences = np.load(shared_file("data/text/banking77_test_minilm.npy"))
    rows = np.concatenate([sentences, sentences[::50]])
    _, group, sizes = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    offsets, distances, ids = sf.Index(rows, metric).radius(None, 0)
    np.testing.assert_array_equal(np.diff(offsets), sizes[group] - 1)
    np.testing.assert_array_equal(group[ids], np.repeat(group, np.diff(offsets)))
    assert not distances.any()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product", "chebyshev"])
@pytest.mark.parametrize("dims", [5, 16])
@pytest.mark.parametrize("dtype", ["f4", "i8", ">f8", "g"])
def test_the_shortcut_for_tiny_searches_changes_no_bit(metric, dims, dtype):
    rows = np.random.default_rng(0).integers(3, size=(1000, dims)).astype(np.float32)
    index, queries = sf.Index(rows, metric, ids=np.arange(1000)[::-1]), rows[:3].astype(dtype)
    assert index._segments.snapshot.shortcut(rows[:3], 7) is not None
    expected = nearest(rows, queries, 7, metric, np.arange(1000)[::-1])
    assert_identical(index.search(queries, 7), expected)
    index.remove(expected[1][0, 0])
    assert expected[1][0, 0] not in index.search(queries, 7).ids
