"""Encodings, and the ways in which a whole vector is printed into a cell."""

import base64
import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surefoot._errors import BadValueError
from surefoot.formats import _cells

NAMES = {
    "cp1252": ["Müller", "São Paulo", "café", "Tromsø"],
    "cp1251": ["Москва", "Санкт-Петербург", "Казань"],
    "gbk": ["北京", "上海", "广州"],
    "shift_jis": ["東京", "大阪", "ソニー"],
    "utf-8": ["東京", "À", "😀"],
    "utf-16": ["東京" * 40, "Zoë"],
    "utf-16-le": ["Zoë", "上海"],
    "utf-32": ["Москва", "a"],
}


@pytest.mark.parametrize("encoding", NAMES)
@pytest.mark.parametrize(
    ("plain_rows", "repeats", "width"), [(0, 1, 2), (0, 1, 200), (3000, 99, 2)]
)
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.vec", " ")])
def test_names_in_any_encoding(read_content, encoding, plain_rows, repeats, width, name, delimiter):
    names = ["plain"] * plain_rows + NAMES[encoding] * repeats
    text = "".join(delimiter.join([it, *["0.25"] * width]) + "\n" for it in names)
    options = {"id_column": 0} if name == "a.csv" else {}
    vectors = read_content(text.encode(encoding), name, **options)
    assert list(vectors.labels) == names and vectors.rows.shape == (len(names), width)
    assert ("not UTF-8" in " ".join(vectors.notes)) == (not encoding.startswith("utf"))


def table(name, cells, delimiter=","):
    text = io.StringIO()
    rows = [("n_tokens", name), *((at + 5, cell) for at, cell in enumerate(cells))]
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def spelled(template, separator, item="{!r}"):
    return lambda row: template.replace("@", separator.join(map(item.format, row)))


SURE = [
    spelled("tensor([@])", ", "),
    spelled("tensor([[@]], device='cuda:0', grad_fn=<AddBackward0>)", ",\n   "),
    spelled("array([@], dtype=float32)", ", "),
    spelled("array('d', [@])", ", "),
    spelled("DenseVector([@])", ","),
    spelled("tf.Tensor([@], shape=(2,), dtype=float32)", " "),
    spelled("<tf.Tensor: shape=(2,), dtype=float32, numpy=array([@], dtype=float32)>", ", "),
    spelled("[[@]]", " "),
    spelled("[@]", "; "),
    spelled("[@]", ", ", "tensor({!r})"),
    spelled("[@]", ", ", '"{!r}"'),
]
DOUBTFUL = [
    *(spelled("@", separator) for separator in (" ", ",", ", ", ";", "|")),
    spelled("(@)", ", "),
    spelled("c(@)", ", "),
    spelled("WrappedArray(@)", ", "),
]
values = st.floats(-1e20, 1e20)
matrices = st.integers(2, 5).flatmap(
    lambda width: st.lists(st.lists(values, min_size=width, max_size=width), min_size=2, max_size=4)
)
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


@seeded
@given(matrices, st.sampled_from(SURE + DOUBTFUL), st.sampled_from(",;\t"))
def test_vectors_in_any_spelling_are_read_or_asked_about(read_content, rows, spell, delimiter):
    cells = list(map(spell, rows))
    assert read_content(table("embedding", cells, delimiter), "a.csv").rows.tolist() == rows
    text = table("data", cells, delimiter)
    if spell in SURE:
        assert read_content(text, "a.csv").rows.tolist() == rows
    else:
        with pytest.raises(BadValueError, match="'data' may hold the vectors"):
            read_content(text, "a.csv")
        assert read_content(text, "a.csv", columns="data").rows.tolist() == rows


@pytest.mark.parametrize("name", ["data", "embedding"])
@pytest.mark.parametrize(
    "cell",
    [
        "tensor([0.1, 0.2,  ..., 0.9])",
        "[[0.1, 0.2], [0.3, 0.4]]",
        "(5,[0,2],[1.0,2.5])",
        "{1:0.5,3:2.5}/5",
        "1:0.5 3:2.5",
        "POINT (2.35 48.85)",
        "[0,5; 1,5]",
        "Embedding(embedding=[0.1, 0.2], index=0, object='embedding')",
        "values: [0.1, 0.2]",
        "'[0.1, 0.2]'",
        "<0.1, 0.2>",
        "0.1:0.2:0.3",
        base64.b64encode(np.arange(40, dtype="f4").tobytes()).decode(),
        repr(np.arange(4, dtype="f4").tobytes()),
    ],
)
def test_vectors_that_cannot_be_read_are_not_passed_over(read_content, name, cell):
    with pytest.raises(BadValueError, match=f"column '{name}'"):
        read_content(table(name, [cell] * 3), "a.csv")


@pytest.mark.parametrize("cell", ["", "<Embedding object at 0x7f>"])
def test_a_column_named_embedding_is_not_passed_over(read_content, cell):
    with pytest.raises(BadValueError, match="'text_embedding' is named like the vectors"):
        read_content(table("text_embedding", [cell] * 3), "a.csv")


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-01-05 10:00:00.5", "01 23 45 67 89", "+33 1 23 45 67", "10.0.0.1", "1.5-2.5"),
        *(
            "(1.5, 2.5]",
            "12.5 (3.4)",
            "Paris (75)",
            "['a', 'b']",
            "ab" * 32,
            "We saw it at (1.5, 2.5) on the way to the old town",
            "ACGT" * 50,
        ),
    ],
)
def test_ordinary_text_is_no_vector(read_content, cell):
    assert read_content(table("note", [cell] * 3), "a.csv").columns == ("n_tokens",)


@pytest.mark.parametrize("line", ["(0.5, 1.5, 2.5)", "[0.5 1.5 2.5]", "tensor([0.5, 1.5, 2.5])"])
@pytest.mark.parametrize("header", ["", "v\n"])
def test_one_vector_to_a_line_keeps_its_ends(read_content, line, header):
    assert read_content(header + f"{line}\n" * 3, "a.csv").rows.tolist() == [[0.5, 1.5, 2.5]] * 3


@pytest.mark.parametrize(
    "line",
    [
        "a,[0.5, 1.5, 2.5, 3.5]",
        "[0.5, 1.5, 2.5, 3.5],",
        "{'id': 1, 'v': [0.5, 1.5, 2.5]}",
        "word 0.51234,1.5,2.5",
    ],
)
def test_a_vector_that_the_delimiter_splits_is_refused(read_content, line):
    with pytest.raises(BadValueError, match="first or last value of vectors"):
        read_content(f"{line}\n" * 3, "a.csv")


def test_booleans_in_lists_and_printed_scalars(read_content):
    assert read_content(table("v", ["[True, False]"]), "a.csv").rows.tolist() == [[1, 0]]
    text = table("v", ["np.float64(0.5)", "tensor(-2.)", "Decimal('1.5')"])
    assert read_content(text, "a.csv").rows.tolist() == [[5, 0.5], [6, -2], [7, 1.5]]


@pytest.mark.parametrize("start", ["b'", "f(", "<", "[", "{", "tensor([", "<tf.Tensor:", ""])
def test_a_long_unfinished_cell_is_no_list(start):
    """A pattern that backtracks would never finish these."""
    for piece in ["\\x00a", "[1],", "[1 ", "1.5 ", "(", "1", "a.", '"1', "1:1 "]:
        assert _cells.classify(start + piece * 3000 + "!") is not _cells.Cell.LIST


@pytest.mark.parametrize(
    "line",
    [
        "Paris, France\t1000.5\t2.5\t3.5\t4.5",
        "a|b,1000.5,2.5,3.5,4.5",
        "1,000.5;2.5;3.5;4.5",
        "word\t1000.5,2.5,3.5,4.5",
        "word,1000.5 2.5 3.5 4.5",
    ],
)
def test_the_delimiter_is_told_from_the_separators_in_a_cell(read_content, line):
    assert read_content(f"{line}\n" * 3, "a.csv").rows.tolist() == [[1000.5, 2.5, 3.5, 4.5]] * 3
