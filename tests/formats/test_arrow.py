from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from surefoot._errors import BadValueError
from surefoot.formats import _spool, read

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

ROWS = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]


@pytest.fixture(params=["parquet", "file", "stream"])
def read_table(request, tmp_path):
    def write_and_read(content, **options):
        table, path = pa.table(content), tmp_path / "table"
        if request.param == "parquet":
            parquet.write_table(table, path, row_group_size=2)
        else:
            with getattr(pa.ipc, f"new_{request.param}")(str(path), table.schema) as writer:
                writer.write_table(table, max_chunksize=2)
        return read(path, **options)

    return write_and_read


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float32()), pa.large_list(pa.float32()), pa.list_(pa.float32(), 2)]
)
def test_a_list_column_is_the_vector(read_table, kind):
    columns = {"key": ["007", "08", None], "year": [1, 2, 3], "v": pa.array(ROWS, kind)}
    vectors = read_table(columns, id_column="KEY")
    assert_array_equal(vectors.rows, np.float32(ROWS), strict=True)
    assert vectors.labels == ("007", "08", "") and vectors.columns == ("v",)


def test_a_tensor_column(read_table):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(ROWS))
    assert_array_equal(read_table({"v": tensors}).rows, ROWS)


def test_numeric_columns(read_table):
    columns = {
        "id": [2**62, 2**62 + 1, 9],
        "x": pa.array([1, 3, 5], pa.int8()),
        "name": ["a", "b", "c"],
        "flag": [True, False, True],
        "y": [Decimal("2.0"), Decimal("4.0"), Decimal("6.0")],
    }
    vectors = read_table(columns)
    assert_array_equal(vectors.rows, [[1, 1, 2], [3, 0, 4], [5, 1, 6]])
    assert vectors.notes == (
        "using columns x, flag, y",
        "left out name (not numbers); id (an id or index)",
    )
    vectors = read_table(columns, columns=["flag", "x"], id_column="id")
    assert vectors.rows.tolist() == [[1, 1], [0, 3], [1, 5]]
    assert vectors.labels[1] == str(2**62 + 1)


def test_a_pandas_index_is_left_out(tmp_path):
    pandas = pytest.importorskip("pandas")
    index = pandas.Index([9, 4, 7], name="sample")
    pandas.DataFrame(ROWS, index, ["x", "y"]).to_parquet(tmp_path / "a.parquet")
    assert_array_equal(read(tmp_path / "a.parquet").rows, ROWS)


@pytest.mark.parametrize("hole", [None, [], [1.0, None], [np.nan, 1.0]])
@pytest.mark.parametrize("block", [1, 1 << 20])
def test_a_hole_in_a_list_is_named_or_skipped(read_table, monkeypatch, hole, block):
    monkeypatch.setattr(_spool, "BLOCK_VALUES", block)
    with pytest.raises(BadValueError, match=r"row 3 \(counting from 0\), column 'v'"):
        read_table({"v": [*ROWS, hole]})
    columns = {"v": [hole, hole, ROWS[0], hole, *ROWS[1:]], "name": list("abcdef")}
    vectors = read_table(columns, skip_incomplete=True, id_column="name")
    assert_array_equal(vectors.rows, ROWS)
    assert vectors.ids.tolist() == [2, 4, 5] and vectors.labels == ("c", "e", "f")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"x": [1, 2, 3], "y": [1, 2, None]}, {}, r"row 2 .*column 'y' holds a missing value"),
        ({"v": [*ROWS, [1.0]]}, {}, "row 3 .* has 1 values, but earlier rows have 2"),
        ({"u": ROWS, "v": ROWS}, {}, "several columns hold lists of numbers: u, v"),
        ({"s": ["a"]}, {}, "no column of numbers"),
        ({"s": ["a"], "x": [1]}, {"columns": ["s"]}, "column 's' holds string"),
        ({"x": pa.array([], pa.float32())}, {}, "no rows"),
    ],
)
def test_refusals(read_table, columns, options, message):
    with pytest.raises(BadValueError, match=message):
        read_table(columns, **options)


SPARK = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }.items()
)
HALVES = [[0.5, 0.0], [1.5, 2.5], [0.0, 3.5]]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([{"type": 1, "values": row} for row in HALVES], SPARK),
        pa.array(
            [
                {"type": 0, "size": 2, "indices": [0], "values": [0.5]},
                {"type": 1, "values": [1.5, 2.5]},
                {"type": 0, "size": 2, "indices": [1], "values": [3.5]},
            ],
            SPARK,
        ),
        pa.array(map(str, HALVES)),
        pa.array(map(str, HALVES)).dictionary_encode(),
        pa.array([[row] for row in HALVES]),
        pa.array([list(map(str, row)) for row in HALVES]),
    ],
    ids=["Spark", "Spark's sparse", "JSON", "categories", "batch of one", "list of text"],
)
def test_vectors_in_other_types_are_preferred_to_a_label(read_table, column):
    assert_array_equal(read_table({"label": [0, 1, 0], "features": column}).rows, HALVES)


@pytest.mark.parametrize(
    ("column", "readable"),
    [
        (pa.array([{"values": row, "model": "m"} for row in HALVES]), True),
        (pa.array([{"a": a, "b": b} for a, b in HALVES]), True),
        (pa.array([[row, row] for row in HALVES]), False),
        (pa.array([np.full(32, row[0], "f4").tobytes() for row in HALVES]), False),
        (pa.array([[(0, row[0])] for row in HALVES], pa.map_(pa.int32(), pa.float64())), False),
    ],
    ids=["record", "coordinates", "matrix", "bytes", "map"],
)
def test_what_may_be_vectors_is_not_passed_over(read_table, column, readable):
    table = {"label": [0, 1, 0], "data": column}
    with pytest.raises(BadValueError, match=r"'data' may hold the vectors; .* is label"):
        read_table(table)
    assert read_table(table, columns=["label"]).rows.shape == (3, 1)
    if readable:
        assert_array_equal(read_table(table, columns=["data"]).rows, HALVES)
    else:
        with pytest.raises(BadValueError, match=r"row 0 .* not a list of numbers"):
            read_table(table, columns=["data"])


def test_numbers_kept_as_text(read_table):
    assert read_table({"x": ["1.5", "2"], "y": ["3", "4"]}).rows.tolist() == [[1.5, 3], [2, 4]]
    assert read_table({"x": [1.5, 2], "zip": ["00501", "4"]}).columns == ("x",)
    with pytest.raises(BadValueError, match="'version' holds numbers as text"):
        read_table({"x": [1.5, 2], "version": ["1.2", "1.3"]})


def test_times_beyond_pythons_range_are_left_alone(read_table):
    times = pa.array([2**62], pa.timestamp("us"))
    table = {"x": [1.5], "at": times, "event": pa.StructArray.from_arrays([times], ["at"])}
    assert read_table(table).columns == ("x",)


@pytest.mark.parametrize("kind", [pa.decimal128(20, 6), pa.decimal256(50, 20)])
def test_decimals_become_the_nearest_float64(read_table, kind):
    numbers = np.random.default_rng(0).integers(-(10**12), 10**12, 60).tolist()
    values = [Decimal(number).scaleb(-6) for number in numbers]
    expected = [[float(str(value))] for value in values]
    assert read_table({"x": pa.array(values, kind)}).rows.tolist() == expected
    lists = pa.array([[value] for value in values], pa.list_(kind))
    assert read_table({"x": lists}).rows.tolist() == expected
