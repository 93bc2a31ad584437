"""Paths that a card takes only at sizes beyond the interpreter, forced at small ones."""

import numpy as np
import pytest
from support.answers import assert_identical, nearest, within
from support.devices import RIGS
from support.filtered import Model

BACKEND = "surefoot._backends.triton"


@pytest.fixture
def interpreter():
    return next(rig for rig in RIGS if rig.label == "triton-interpreter")


@pytest.mark.parametrize(
    ("choice", "forced", "dims"),
    [
        ("keeps_every_value", True, 20),
        ("keeps_every_value", True, 8),
        ("adds_each_bias", True, 20),
        ("rerank_shape", {"slices": 3, "counted": False}, 20),
        ("rerank_shape", {}, 20),
        ("selects_of_few", True, 20),
        ("pack_options", {"ROWS": 1, "COLUMNS": 512}, 20),
    ],
)
def test_forced_path(interpreter, monkeypatch, choice, forced, dims):
    from surefoot._backends.triton.tuning import RerankShape

    forced = RerankShape(**forced) if choice == "rerank_shape" else forced
    monkeypatch.setattr(f"{BACKEND}.tuning.{choice}", lambda *_: forced)
    rows = np.random.default_rng(0).normal(size=(1402, dims))
    result = interpreter.knn(rows[2:], rows[:2], 70)
    assert_identical(result, nearest(rows[2:], rows[:2], 70))
    assert result.report.precision != "float64"
    assert result.report.retried == 0


def test_selection_in_slices(interpreter, monkeypatch):
    for choice in ("keeps_every_value", "selects_in_slices"):
        monkeypatch.setattr(f"{BACKEND}.tuning.{choice}", lambda *_: True)
    random = np.random.default_rng(0)
    rows, query = random.normal(size=(2300, 20)), random.normal(size=(1, 20))
    groups, allowed = random.integers(3, size=len(rows)), random.random(len(rows)) < 0.9
    filters = {"not_in_group": [1], "allow": np.flatnonzero(allowed)}
    result = interpreter.ran(interpreter.index(rows, groups=groups).search(query, 40, **filters))
    assert_identical(result, Model(rows, "euclidean", None, groups).search(query, 40, **filters))
    assert result.report.retried == 0


@pytest.mark.parametrize("longest", [1, 4], ids=["queued", "afterwards"])
def test_a_recorded_search_sorts_its_long_lists(interpreter, monkeypatch, longest):
    monkeypatch.setattr(f"{BACKEND}.ranking.LONGEST_COUNTED", longest)
    rows = np.random.default_rng(0).normal(size=(303, 20)).repeat(5, axis=0)[::2][:400]
    index = interpreter.index(rows)
    for query in rows[:9:3, None] + 0.5:  # found, recorded, and launched again
        assert_identical(interpreter.ran(index.search(query, 4)), nearest(rows, query, 4))


def test_long_and_short_lists_in_one_batch(interpreter, monkeypatch):
    monkeypatch.setattr(f"{BACKEND}.ranking.LONGEST_COUNTED", 20)
    rows = np.random.default_rng(0).normal(size=(900, 20))
    queries = rows[:3] * [[0.3], [1.25], [9]]
    result = interpreter.ran(interpreter.index(rows).radius(queries, 4))
    assert_identical(result, within(rows, queries, 4))
    assert result.report.precision == "int8"
    counts = np.diff(result.offsets)
    assert counts[0] > 20 > counts[1] > counts[2] == 0
