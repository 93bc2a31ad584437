import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.vector_files import workbook

from surefoot._errors import BadValueError

pytest.importorskip("python_calamine")

TABLE = [["name", "x", "y"], ["007", 1.234, 980], ["b", 15.125, True]]
ROWS = [[1.234, 980], [15.125, 1]]
# openpyxl writes 16 digits.
numbers = st.floats(-1e30, 1e30, allow_subnormal=False).map(lambda value: float(f"{value:.15g}"))


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.lists(st.tuples(numbers, st.integers(0, 10**6).map(lambda it: it / 1000)), min_size=1),
    st.sampled_from([[], [[]], [["A title"], []]]),
    st.integers(0, 2),
)
def test_a_table_anywhere_on_a_sheet(read_content, rows, above, indent):
    day = datetime.date(2024, 3, 5)
    table = [["Name", "when", "x", "y"], *(["a\nb", day, *row] for row in rows)]
    content = workbook(data=[[None] * indent + row for row in above + table], notes=[["Hello"]])
    vectors = read_content(content, "nameless", id_column="name")
    assert vectors.rows.tolist() == list(map(list, rows))
    assert vectors.labels == ("a\nb",) * len(rows)


def test_choosing_a_sheet(read_content):
    content = workbook(first=TABLE, second=[["z"], [5]], blank=[])
    with pytest.raises(BadValueError, match=r"several sheets\. It has first, second; .*'first'"):
        read_content(content, "a.xlsx")
    with pytest.raises(BadValueError, match="no sheet 'third'"):
        read_content(content, "a.xlsx", array="third")
    vectors = read_content(content, "a.xlsx", array="first", id_column="name")
    assert vectors.rows.tolist() == ROWS and vectors.labels == ("007", "b")


def test_numbers_typed_as_text_do_not_change_the_others(read_content):
    content = workbook(data=[*TABLE, ["c", "2,5", 3]])
    with pytest.raises(BadValueError, match="decimal marks differ"):
        read_content(content, "a.xlsx", id_column="name")
    vectors = read_content(content, "a.xlsx", id_column="name", decimal=",")
    assert vectors.rows.tolist() == [*ROWS, [2.5, 3]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[], ["x", "y"], [1, 2], [], [3, "#DIV/0!"]], "line 5, column 'y' is empty"),
        ([["x", "y"], [1, "=A2*2"], [3, "=A3*2"]], "never calculated"),
        ([["x", "y"], [1, "1,234"]], "may mean 1234 or 1.234"),
        ([], "workbook is empty"),
    ],
)
def test_refusals(read_content, rows, message):
    with pytest.raises(BadValueError, match=message):
        read_content(workbook(data=rows), "a.xlsx")


def test_a_cut_workbook(read_content):
    with pytest.raises(BadValueError, match="workbook is cut short"):
        read_content(workbook(data=TABLE)[:-50], "a.xlsx")
