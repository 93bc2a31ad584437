"""Paths that a card takes only at sizes beyond the interpreter, forced at small ones."""

import numpy as np
import pytest
from support.answers import assert_identical, nearest
from support.devices import RIGS


@pytest.mark.parametrize(
    ("choice", "forced", "dims"),
    [("keeps_every_value", True, 20), ("keeps_every_value", True, 8), ("rerank_slices", 3, 20)],
)
def test_forced_path(monkeypatch, choice, forced, dims):
    rig = next(rig for rig in RIGS if rig.label == "triton-interpreter")
    monkeypatch.setattr(f"surefoot._backends.triton.tuning.{choice}", lambda *_: forced)
    rows = np.random.default_rng(0).normal(size=(1402, dims))
    result = rig.knn(rows[2:], rows[:2], 70)
    assert_identical(result, nearest(rows[2:], rows[:2], 70))
    assert result.report.precision != "float64"
    assert result.report.retried == 0
