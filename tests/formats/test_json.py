import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surefoot._errors import BadValueError
from surefoot.formats import _json

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
numbers = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(2**70), 2**70)
matrices = st.integers(2, 4).flatmap(
    lambda n: st.lists(st.lists(numbers, min_size=n, max_size=n), min_size=1, max_size=5)
)
# Name: (a row and its label -> JSON, the id column).
SHAPES = {
    "array": (lambda row, label: row, None),
    "labelled array": (lambda row, label: [label, *row], 0),
    "pair": (lambda row, label: [label, row], 0),
    "record": (lambda row, label: {"name": label, "n_tokens": 7, "values": row}, "name"),
    "quoted": (lambda row, label: {"name": label, "n": 7, "v": json.dumps(row)}, "name"),
    "fields": (lambda row, label: {"name": label, **{f"x{i}": x for i, x in enumerate(row)}}, 0),
    "nested": (lambda row, label: {"a": {"b": label}, "data": [{"index": 0, "v": row}]}, "a.b"),
    "Spark": (lambda row, label: {"label": 1.0, "features": {"type": 1, "values": row}}, None),
}


@settings(seeded, max_examples=300)
@given(
    matrices,
    st.text(max_size=5).map("n {}".format),
    st.sampled_from(list(SHAPES)),
    st.sampled_from(["\n", "\r\n", "\n\n", "document", "indented"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["a.jsonl", "a.csv", "a.txt", "a"]),
    st.integers(1, 200),
)
def test_rows_come_back(read_content, rows, label, shape, layout, encoding, name, block):
    make, id_column = SHAPES[shape]
    records = [make(row, label) for row in rows]
    if layout.isalpha():
        text = json.dumps(records, indent=1 if layout == "indented" else None)
    else:
        text = layout.join(json.dumps(record, ensure_ascii=False) for record in records)
    with mock.patch.object(_json, "BLOCK_CHARACTERS", block):
        vectors = read_content(text.encode(encoding), name, id_column=id_column)
    assert vectors.rows.tolist() == [list(map(float, row)) for row in rows]
    assert vectors.labels == (None if id_column is None else (label,) * len(rows))


anything = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.sampled_from([0, 1, 10**400, "", "1.5", "[1]", "a"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "values", "size", "indices"]), inner)
    ),
    max_leaves=8,
)


@seeded
@given(st.lists(anything, min_size=1, max_size=3), st.booleans(), st.booleans())
def test_any_json_gives_finite_rows_or_a_message(read_content, values, wrap, skip):
    text = "\n".join(json.dumps({"v": value} if wrap else value) for value in values)
    try:
        rows = read_content(text, "a.jsonl", skip_incomplete=skip).rows
    except BadValueError as error:
        assert "a.jsonl: " in str(error)
    else:
        assert rows.size and np.isfinite(rows).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1, 2]\n\n[3]\n", "line 3 has 1 values, but line 1 has 2"),
        ('{"v": [1, 2]}\n{"v": [3]}\n', "line 2, column 'v' has 1 values"),
        ('{"v": [1, 2]}\n{"v": [3, 4', "cut short or damaged: line 2"),
        ("[[1, 2],\n[3, 4],\n[5", "cut short or damaged: line 3"),
        ('{"v": [1, 2]}\n[3, 4]\n', "line 2 holds .* all arrays or all records"),
        ('{"v": [1, 2]}\n{"w": 1}\n', "line 2, column 'v' is empty"),
        ('[{"v": [1, 2]}, {"v": [1, null]}]', "item 2, column 'v'"),
        ('{"x": 1}\n{"x": "1,234"}\n', "line 2, column 'x' .* `decimal`"),
        ('{"u": [1, 2]}\n{"u": [1, 2], "v": [3, 4]}\n', "several columns hold lists"),
        ('{"n": 5, "embedding": null}\n' * 2, "'embedding' is named like the vectors"),
        ('{"x": {"0": 1, "1": 2}, "y": {"0": 3, "1": 4}}', 'orient="records"'),
        ("".join(f'{{"{key}": 1}}\n' for key in range(2000)), "keys seem to be data"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "no rows"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals(read_content, text, message):
    with pytest.raises(BadValueError, match=message):
        read_content(text, "a.json")


def test_fields_go_by_name_and_ids_keep_every_digit(read_content):
    text = f'{{"id": {2**63 + 1}, "x": 1, "y": true}}\n{{"x": null}}\n{{"y": false, "x": "2.5"}}\n'
    vectors = read_content(text, "a.jsonl", id_column="id", skip_incomplete=True)
    assert vectors.rows.tolist() == [[1, 1], [2.5, 0]]
    assert vectors.labels == (str(2**63 + 1), "") and vectors.skipped.tolist() == [1]


def test_rows_inside_one_object(read_content):
    data = [{"index": at, "embedding": [at, 0.5]} for at in range(2)]
    text = json.dumps({"data": data, "usage": {"total_tokens": 5}})
    assert read_content(text, "a.json").rows.tolist() == [[0, 0.5], [1, 0.5]]
    with pytest.raises(BadValueError, match="several parts"):
        read_content('{"columns": ["id", "x"], "data": [[1, 2], [3, 4]]}', "a.json")
