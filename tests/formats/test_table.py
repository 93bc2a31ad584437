"""Tables as people save them give the clean table's numbers, or a message naming the cause."""

import csv
import gzip
import io
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from surefoot._errors import BadTypeError, BadValueError
from surefoot.formats import _blocks, _cells, _records, _table, read

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)

ROWS = [[1234.5, -2.25], [3.0, 40000.0], [0.5, 6.0]]
CLEAN = "x,y\n1234.5,-2.25\n3,40000\n0.5,6\n"
BODY = CLEAN.removeprefix("x,y\n")
NAMED = "name,x,y\nZoë,1234.5,-2.25\nb,3,40000\nc,0.5,6\n"


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def write_and_read(text, name="table.csv", **options):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read(folder / name, **options)

    return write_and_read


SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "bars": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "numpy.savetxt": "# " + CLEAN.replace(",", " "),
    "quotes between spaces": '"a b" "x" "y"\n"p q" 1234.5 "-2.25"\n"" 3 40000\nr 0.5 6\n',
    "byte-order mark before Windows-1252": b"\xef\xbb\xbf"
    + "x,y,name\n1234.5,-2.25,Zoë\n3,40000,b\n0.5,6,c\n".encode("cp1252"),
    "byte-order mark": "\ufeff" + CLEAN,
    "UTF-16": NAMED.encode("utf-16"),
    "UTF-16 without a mark": NAMED.encode("utf-16-be"),
    "UTF-32": NAMED.encode("utf-32"),
    "Windows-1252": NAMED.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,\n"),
    "title": "Survey of 2024\n" + CLEAN,
    "title with a comma": "Survey, 2024\n" + CLEAN,
    "title padded by a spreadsheet": "Survey,,\n,,\n" + NAMED,
    "details above the table": "Exported by,me\nRows,3\n\n" + CLEAN,
    "comments": "# made by hand\n# x,y\n" + BODY,
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "quoted numbers": '"x","y"\n"1234.5","-2.25"\n"3","40000"\n"0.5","6"\n',
    "quoted decimal commas": 'x,y\n"1234,5","-2,25"\n3,40000\n"0,5",6\n',
    "thousands commas": 'x,y\n"1,234.5",-2.25\n3,"40,000"\n0.5,6\n',
    "thousands points": "x;y\n1.234,5;-2,25\n3;40.000\n0,5;6\n",
    "thousands spaces": "x;y\n1\u202f234,5;-2,25\n3;40 000\n0,5;6\n",
    "thousands apostrophes": "x;y\n1'234.5;-2.25\n3;40\u2019000\n0.5;6\n",
    "spaces around cells": ' x , y \n 1234.5 , "-2.25" \n\xa03\t,40000\n0.5,6\n',
    "other minus signs": CLEAN.replace("-", "\u2212"),
    "accountants' negatives": CLEAN.replace("-2.25", "(2.25)"),
    "exponents": "x,y\n1.2345E+03,-225e-2\n+3.,4e4\n.5,6\n",
    "letter case": CLEAN.upper(),
    "pandas index": ",x,y\n0,1234.5,-2.25\n1,3,40000\n2,0.5,6\n",
    "pandas index saved twice": ",Unnamed: 0,x,y\n0,7,1234.5,-2.25\n1,8,3,40000\n2,9,0.5,6\n",
    "id columns": "ID,x,y,userId\n7,1234.5,-2.25,1\n8,3,40000,1\n9,0.5,6,2\n",
    "text columns": 'a,x,b,y\n"p, q",1234.5,2024-01-05,-2.25\n"r\ns",3,,40000\n1_0,0.5,1.2.3,6\n',
    "a row of totals": NAMED + "Total,1238,40003.75\n",
    "a row of rounded means": NAMED + "\nAverage:,412.67,13334.58\n",
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters on rows alone": "x,y\n" + BODY.replace("\n", ",\n"),
}


@pytest.mark.parametrize("form", SAME)
@pytest.mark.parametrize("columns", [None, ["x", "y"]])
def test_same_as_the_clean_table(read_text, form, columns):
    vectors = read_text(SAME[form], columns=columns)
    assert_array_equal(vectors.rows, ROWS)
    assert vectors.notes[0].lower() == "using columns x, y"
    assert vectors.ids is None


@pytest.mark.parametrize("name", ["table.csv", "table.txt", "table"])
@pytest.mark.parametrize(
    "text",
    [
        BODY,
        BODY.replace(",", " "),
        "A title\n\n" + BODY,
        NAMED.partition("\n")[2],
        NAMED.partition("\n")[2].replace(",", "\t"),
    ],
)
def test_no_header(read_text, name, text):
    vectors = read_text(text, name)
    assert_array_equal(vectors.rows, ROWS)
    assert vectors.columns is None and "no header" in " ".join(vectors.notes)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("width", [2, 3, 40])
def test_pandas_numbered_columns_are_a_header(read_text, index, width):
    pandas = pytest.importorskip("pandas")
    rows = np.random.default_rng(0).normal(size=(4, width)).round(0)
    assert_array_equal(read_text(pandas.DataFrame(rows).to_csv(index=index)).rows, rows)


@pytest.mark.parametrize(
    "text", ["0,1,2\n3,4,5\n", "1,2,3\n4.5,5.5,7.5\n", "0\n1.5\n", "0,1\n5,3\n"]
)
def test_rows_that_happen_to_count_are_rows(read_text, text):
    assert len(read_text(text).rows) == 2


def test_a_row_that_may_be_a_header_needs_the_option(read_text):
    text = "0,1,2\n5,3,9\n"
    with pytest.raises(BadValueError, match="may be a header or a row"):
        read_text(text)
    assert read_text(text, header=1).rows.tolist() == [[5, 3, 9]]
    assert read_text(text, header=0).rows.tolist() == [[0, 1, 2], [5, 3, 9]]


@pytest.mark.parametrize(
    ("cell", "point", "comma"), [("1,234", 1234, 1.234), ("1.234", 1.234, 1234)]
)
def test_an_ambiguous_separator_needs_the_option(read_text, cell, point, comma):
    text = f"x;y\n7;{cell}\n"
    with pytest.raises(BadValueError, match=f"line 2, column 'y' holds '{cell}', which may mean"):
        read_text(text)
    assert read_text(text, decimal=".").rows[0, 1] == point
    assert read_text(text, decimal=",").rows[0, 1] == comma


def test_the_whole_file_decides_and_not_its_start(read_text, monkeypatch):
    monkeypatch.setattr(_records, "PIECE_CHARACTERS", 50)
    assert read_text("x;y\n" + "1.234;1\n" * 500 + "0,5;1\n").rows[0, 0] == 1234
    late = "x,y\n" + "1,\n" * 500 + "1,2\n"
    with pytest.raises(BadValueError, match="line 2, column 'y' is empty"):
        read_text(late)
    assert read_text(late, skip_incomplete=True).ids.tolist() == [500]


@pytest.mark.parametrize(
    "cell", ["", " ", "n/a", "NaN", "inf", "1e999", "#DIV/0!", "abc", "1_000", "12 kg", "$5", "5%"]
)
@pytest.mark.parametrize("row", range(3))
@pytest.mark.parametrize("header", ["x,y\n", ""])
def test_a_faulty_cell_is_named(read_text, cell, row, header):
    lines = ["1,2\n", "3,4\n", "5,6\n"]
    lines[row] = f"7,{cell}\n"
    text = header + "".join(lines)
    column = "'y'" if header else "1"
    with pytest.raises(BadValueError, match=f"line {row + 1 + bool(header)}, column {column} "):
        read_text(text)
    vectors = read_text(text, skip_incomplete=True)
    assert vectors.skipped.tolist() == [row] and vectors.rows.shape == (2, 2)
    assert "skipped 1 of 3 rows" in vectors.notes[-1]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\nabc,def\n1,2\n3,4\n", {}, "line 2, column 'x' holds 'abc'"),
        (",x,y\n0,abc,def\n1,1,2\n2,3,4\n", {}, "line 2, column 'x' holds 'abc'"),
        ("a,x\n7,1\nb,2\nc,3\n", {"skip_incomplete": True}, "line 3, column 'a' .* more text"),
        ("x,y\n1,$5\n2,$6\n", {}, r"line 2, column 'y' holds '\$5'"),
        ('a,x\n"two\nlines",1\n\nb,\n', {}, "line 5, column 'x' is empty"),
        ('x\n1\n""\n2\n', {}, "line 3, column 'x' is empty"),
        ("x,y\n1,2\n3\n4,5\n", {}, "line 3 has 1 cell, but the header on line 1 has 2"),
        ("x,y\n1,2\n1,234,5\n", {"skip_incomplete": True}, "line 3 has 3 cells.*unquoted ','"),
        ("1,2,3\n4,5\n", {}, "line 2 has 2 cells, but line 1 has 3"),
        ("1,2\n3,4,5\n6,7,8\n9,1,2\n", {}, "line 2 has 3 cells, but line 1 has 2"),
        ('x,a\n1,"b\n2,c\n3,d\n', {}, "line 2 opens a quote"),
        ('x,a\n1,"b\n2,"c\n3,d\n', {}, "line 2 opens a quote"),
        ('x,a\n1,b\n2,"c', {}, "line 3 opens a quote"),
        ("x;y\n1.5;2\n3;4,5\n", {}, "line 2, column 'x' holds '1.5', but line 3, column 'y'"),
        ('v\n"(1,2)"\n"(3,4)"\n', {}, "line 2, column 'v' .* may be a pair or a negative"),
        ('"x" "y" "z"\n"1" 1.5 2 3\n"2" 4 5 6\n', {}, "may lack a name for the first column"),
        (gzip.compress(CLEAN.encode(), mtime=0), {}, "compressed; unpack it first"),
        ("x,y\n", {}, "no rows below the header"),
        ("\n\n", {}, "blank lines"),
        ("a,b\nc,d\n", {}, "no column of numbers"),
        ("x,y\n1,\n,2\n", {"skip_incomplete": True}, "every row is incomplete"),
        (CLEAN, {"columns": ["z"]}, "no column 'z'. The columns are x, y"),
        (CLEAN, {"columns": ["x", 0]}, "names a column twice"),
        (CLEAN, {"id_column": "z"}, "no column 'z'"),
        (BODY, {"columns": [2]}, "positions from 0 to 1"),
        ("x,x\n1,2\n", {"columns": ["x"]}, "columns 0 and 1 are both named 'x'"),
        (NAMED, {"columns": ["name", "x"]}, "line 2, column 'name' holds 'Zoë'"),
        (NAMED, {"encoding": "ascii"}, "is not ascii"),
        (NAMED.encode("utf-16")[:-1], {}, "cut short"),
        (CLEAN, {"encoding": "klingon"}, "no text encoding 'klingon'"),
        (CLEAN, {"decimal": ";"}, "is '.' or ','"),
        (CLEAN, {"delimiter": ",,"}, "one character"),
        (CLEAN, {"header": 9}, "no header starts on line 9"),
        ('v\n"[1, 2]"\n"[3]"\n', {}, "line 3, column 'v' has 1 values"),
        ("v\n[1 2 3]\n[1 ... 3]\n", {}, "line 3, column 'v' .* not a list of numbers"),
    ],
)
def test_refusals(read_text, text, options, message):
    with pytest.raises(BadValueError, match=message):
        read_text(text, **options)


@pytest.mark.parametrize("option", ["header", "delimiter", "decimal", "encoding", "array"])
def test_an_option_of_the_wrong_type_is_named(read_text, option):
    with pytest.raises(BadTypeError, match=f"`{option}` must be"):
        read_text(CLEAN, **{option: ["infer"]})


def test_an_open_file_is_not_a_path():
    with pytest.raises(BadTypeError, match="must be a file's name, not StringIO"):
        read(io.StringIO(CLEAN))


@pytest.mark.parametrize("columns", ["y", 1, np.int64(1), np.array([1]), iter(["y"])])
def test_one_column_or_any_iterable(read_text, columns):
    assert read_text(CLEAN, columns=columns).columns == ("y",)


def test_an_index_that_no_name_gives_away_is_pointed_out(read_text):
    assert "counts the rows" in read_text("0,1.5\n1,2.5\n2,0.5\n").notes[-1]
    assert "counts the rows" not in read_text("0,1.5\n1,2.5\n3,0.5\n").notes[-1]


def test_ids_stay_text(read_text):
    vectors = read_text("Zip Code,x\n00501,1\n 1e5 ,2\n1.50,3\n", id_column="zip_code")
    assert vectors.labels == ("00501", "1e5", "1.50") and vectors.columns == ("x",)


def test_columns_come_in_the_order_asked_for(read_text):
    text = "a,b,c,d\n1,2,3,5\n"
    assert read_text(text, columns=["D", "0-1", 2]).rows.tolist() == [[5, 1, 2, 3]]


@pytest.mark.parametrize(
    "cell",
    ['"[{}, {}]"', '"[np.float32({}), np.float64({})]"', "[{} {}]", '"{{{},{}}}"', '"[ {}\n {}]"'],
)
def test_a_vector_in_one_cell(read_text, cell):
    text = "n,embedding\n" + "".join(f"5,{cell.format(*row)}\n" for row in ROWS)
    assert_array_equal(read_text(text).rows, ROWS)


@st.composite
def tables(draw):
    """A table's values and names, and its bytes under a random choice of conventions."""
    width = draw(st.integers(1, 4))
    cents = st.lists(st.integers(-(10**9), 10**9), min_size=width, max_size=width)
    rows = [[it / 100 for it in row] for row in draw(st.lists(cents, min_size=1, max_size=8))]
    name = st.text('ab é,;"\t\n', max_size=6).map(lambda text: f"n{text}n")
    names = [draw(name) for _ in rows]
    delimiter = draw(st.sampled_from(",;\t|"))
    mark, group = draw(st.sampled_from([(".", ""), (".", ","), (",", ""), (",", "."), (",", " ")]))
    spelling = str.maketrans({".": mark, ",": group})
    pad = draw(st.sampled_from(["", " "]))
    records = [
        [name, *(f"{pad}{value:,.2f}{pad}".translate(spelling) for value in row)]
        for name, row in zip(names, rows, strict=True)
    ]
    records.insert(0, ["Name", *(f"c{at}" for at in range(width))])
    if draw(st.booleans()):
        records = [[at - 1 if at else "", *record] for at, record in enumerate(records)]
    if draw(st.booleans()):
        records.insert(draw(st.integers(0, len(records))), [])
    if draw(st.booleans()):
        records.insert(0, ["A title"])
    text = io.StringIO()
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    ending = draw(st.sampled_from(["\n", "\r\n"]))
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending).writerows(records)
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    return rows, names, text.getvalue().encode(encoding), encoding


@seeded
@given(tables(), st.integers(1, 200))
def test_any_mix_of_conventions(read_text, table, piece):
    rows, names, content, encoding = table
    # No code page can be told from a few random letters; test_text.py has real names.
    known = {"encoding": encoding} if encoding == "cp1252" else {}
    with mock.patch.object(_records, "PIECE_CHARACTERS", piece):
        assert_array_equal(read_text(content).rows, rows)
        assert list(read_text(content, id_column="name", **known).labels) == names


@settings(seeded, max_examples=400)
@given(
    st.lists(
        st.sampled_from(["1,2", "3.5, 4", "5,", ",", "", " ", "6", "7,8,9", '"1\n",2', "a,b"])
    ),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 12),
    st.booleans(),
)
def test_the_outcome_does_not_depend_on_where_pieces_end(read_text, lines, ending, piece, skip):
    def outcome():
        try:
            text = ending.join(["x,y", *lines])
            vectors = read_text(text, columns=["x", "y"], delimiter=",", skip_incomplete=skip)
        except BadValueError as error:
            return str(error)
        return vectors.rows.tolist(), vectors.notes

    whole = outcome()
    with mock.patch.object(_records, "PIECE_CHARACTERS", piece):
        assert outcome() == whole


@seeded
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=12))
def test_every_float_is_read_exactly(read_text, values):
    text = "x,y\n" + "".join(f"{value!r},{value:.17e}\n" for value in values)
    assert read_text(text).rows.tolist() == [[value, value] for value in values]


@settings(seeded, max_examples=600)
@given(st.text('0123,,,;\t .-e"x[]\n\n\r\0', max_size=40), st.booleans())
def test_any_text_gives_finite_rows_or_a_message(read_text, text, skip):
    try:
        rows = read_text(text, skip_incomplete=skip).rows
    except BadValueError as error:
        assert "table.csv: " in str(error)
    else:
        assert rows.size and np.isfinite(rows).all()


@settings(seeded, max_examples=400)
@given(
    st.lists(st.sampled_from(["1", "-2.5", "1.234", "1e3", "a"]), min_size=2, max_size=2),
    st.lists(
        st.sampled_from(
            ["3", ".5", "0,5", "1.234", "1,234", "", "b", "nan", "1e999", "1_0", "\xa07", "8\0"]
        ),
        max_size=6,
    ),
    st.sampled_from(";\t "),
    st.booleans(),
)
def test_one_pass_gives_what_two_would(read_text, early, late, delimiter, skip):
    lines = [("x", "y"), early, early, *((early[0], cell) for cell in late)]
    text = "".join(delimiter.join(cells) + "\n" for cells in lines)

    def outcome():
        try:
            vectors = read_text(text, delimiter=delimiter, header=1, skip_incomplete=skip)
        except BadValueError as error:
            return str(error)
        return vectors.rows.tolist(), vectors.notes

    with mock.patch.object(_records, "PIECE_CHARACTERS", 1):
        quick = outcome()
        with (
            mock.patch.object(_table._Table, "read_in_one_pass", return_value=None),
            mock.patch.object(_blocks.Grid, "of", return_value=None),
        ):
            assert outcome() == quick


@pytest.mark.parametrize("line", ["n,1.5,2", '"n",1.5,2', "n;1,5;2", "n 1.5 2"])
def test_plain_numbers_are_read_once(read_text, monkeypatch, line):
    monkeypatch.setattr(_records, "PIECE_CHARACTERS", 50)
    monkeypatch.delattr(_table._Table, "read_in_two_passes")
    vectors = read_text(f"{line}\n" * 100, "table.tsv", id_column=0)
    assert vectors.rows.tolist() == [[1.5, 2]] * 100 and vectors.labels == ("n",) * 100


@pytest.mark.parametrize("cell", ["{}.125", "{}.5", "{}"])
def test_a_hole_or_three_decimals_do_not_slow_every_cell(read_text, monkeypatch, cell):
    number = mock.Mock(wraps=_cells.number)
    monkeypatch.setattr(_cells, "number", number)
    lines = (f"{cell.format(row % 900 + 1)},{cell.format(7)}\n" for row in range(5000))
    assert len(read_text(f"x,y\n{''.join(lines)}1,\n", skip_incomplete=True).rows) == 5000
    assert number.call_count < 500


@pytest.mark.parametrize("delimiter", ["\t", "|", " "])
@pytest.mark.parametrize(
    "text", ["x,y\n1.200,1\n980,2\n15.000,7\n", "x,y,z\n1.200,980,15.000\n", "x\n1.234\n980\n"]
)
def test_a_point_that_may_set_off_thousands_needs_the_option(read_text, text, delimiter):
    text = text.replace(",", delimiter)
    with pytest.raises(
        BadValueError, match=r"line 2, column 'x' holds '1\.2.*may mean 1\.2.* or 12"
    ):
        read_text(text)
    assert read_text(text, decimal=",").rows[0, 0] in (1200, 1234)
    assert read_text(text, decimal=".").rows[0, 0] in (1.2, 1.234)


def test_three_decimals_as_programs_write_them(read_text):
    assert read_text("x\tn\n48.857\t3\n2.350\t4\n").rows.tolist() == [[48.857, 3], [2.35, 4]]
    assert read_text("x,n\n1.200,3\n980,4\n").rows.tolist() == [[1.2, 3], [980, 4]]


@pytest.mark.parametrize("name", ["table.csv", "table.txt"])
@pytest.mark.parametrize(
    "text",
    [
        "sample,400.5,401.0\nA,0.11,0.12\nB,0.13,0.1\n",
        "sample 400.5 401.0\nA 0.11 0.12\nB 0.13 0.1\n",
        "Probe;400,5;401,0\nA;0,11;0,12\nB;0,13;0,1\n",
        "id,101,57\nA,3,400\nB,500,1\n",
        ",0.5,1.5\nA,0.7,2.2\nB,1.9,0.1\n",
        "400.5,401,401.5\n0.11,0.12,0.1\n0.3,0.1,0.2\n",
        "10,20,30,40,50,60,70,80\n5,95,3,8,1,70,9,2\n15,9,33,8,1,7,90,2\n",
    ],
)
def test_numbers_that_may_name_the_columns_need_the_option(read_text, text, name):
    with pytest.raises(BadValueError, match=r"line 1 .* may be a header or a row"):
        read_text(text, name)
    assert len(read_text(text, name, header=1).rows) == 2
    assert len(read_text(text, name, header=0).rows) == 3


@pytest.mark.parametrize("spell", [str, str.upper, str.lower])
@pytest.mark.parametrize("header", ["name,x,red,blue\n", ""])
def test_booleans_are_ones_and_zeros(read_text, spell, header):
    text = header + spell("a,1.5,True,False\nb,2.5,False,True\n")
    assert read_text(text).rows.tolist() == [[1.5, 1, 0], [2.5, 0, 1]]


def test_a_row_named_total_that_is_none_stays(read_text):
    assert len(read_text(NAMED + "Total,7,8\n").rows) == 4
    with pytest.raises(BadValueError, match=r"line 6 .* subtotals"):
        read_text("n,x\na,1\nb,2\nc,4\nSubtotal,7\nTotal,7\n")


def test_dates_that_became_numbers_are_not_silently_searched(read_text):
    text = "Order date,x\n45356,1.5\n45401,2.5\n"
    with pytest.raises(BadValueError, match="'Order date' seems to hold dates"):
        read_text(text)
    assert read_text(text, columns=["order date", "x"]).rows[0, 0] == 45356
