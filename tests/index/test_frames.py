"""Tables' columns have names and types, which are not lost silently."""

import datetime

import pytest

import surefoot as sf


@pytest.fixture(params=["pandas.DataFrame", "polars.DataFrame", "pyarrow.table"])
def table(request):
    library, name = request.param.split(".")
    return getattr(pytest.importorskip(library), name)


def test_columns_in_another_order(table):
    x, y = [0.0, 5.0], [5.0, 0.0]
    data, swapped = table({"x": x, "y": y}), table({"y": y, "x": x})
    index = sf.Index(data, device="cpu")
    for call in (
        lambda: sf.knn(data, swapped, 1, device="cpu"),
        lambda: index.search(swapped, 1),
        lambda: index.radius(swapped, 1),
        lambda: index.add(swapped),
    ):
        with pytest.raises(ValueError, match="column 0 is 'y', but the data's is 'x'"):
            call()
    for queries in (data, table({"a": x, "b": y})):
        assert index.search(queries, 1)[1].tolist() == [[0], [1]]


@pytest.mark.parametrize("table", ["pandas.DataFrame", "polars.DataFrame"], indirect=True)
@pytest.mark.parametrize(
    "cell", ["a", datetime.datetime(2020, 1, 1), datetime.date(2020, 1, 1), datetime.timedelta(1)]
)
def test_a_column_that_is_not_numbers_is_named(table, cell):
    with pytest.raises(TypeError, match="column 't'"):
        sf.knn(table({"x": [0.0, 1.0], "t": [cell, cell]}), None, 1, device="cpu")
