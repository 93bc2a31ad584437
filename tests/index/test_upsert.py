"""`upsert`, `get`, `ids` and `in`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import assert_identical
from support.filtered import Model

import surefoot as sf
import surefoot.formats
from surefoot._index.segments import SegmentList

ROWS = np.random.default_rng(0).random((40, 2))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 30), unique=True)), max_size=8))
def test_changes_follow_a_dict(changes):
    rng, held = np.random.default_rng(1), {}
    index = sf.Index(np.empty((0, 3)), device="cpu")
    for removing, ids in changes:
        rows, groups = rng.integers(3, size=(len(ids), 3)), rng.integers(2, size=len(ids))
        present = [id_ for id_ in ids if held.pop(id_, None)]
        if removing:
            index.remove(present)
        else:
            index.upsert(rows, ids, groups)
            held |= zip(ids, zip(rows, groups, strict=True), strict=True)
        assert index.ids.tolist() == list(held)
        assert [id_ for id_ in range(-1, 32) if id_ in index] == sorted(held)
    if held:
        rows, groups = map(np.array, zip(*held.values(), strict=True))
        np.testing.assert_array_equal(index.get(list(held)[::-1]), rows[::-1])
        expected = Model(rows, ids=list(held), groups=groups).search(rows, 1, not_in_group=groups)
        assert_identical(index.search(rows, 1, not_in_group=groups), expected)


@pytest.mark.parametrize("metric", ["cosine", "haversine"])
def test_get_gives_a_copy_of_the_rows_as_they_were_given(metric):
    index = sf.Index(ROWS, metric, "cpu")
    ids = index.search(ROWS[:5], 3).ids
    assert_identical([index.get(ids), index.get(7)], [ROWS[ids], ROWS[7]])
    index.get(np.arange(40))[:] = index.ids[:] = 0
    assert_identical([index.get(index.ids)], [ROWS])
    assert index.get([]).shape == (0, 2)
    for missing in (40, -1):
        with pytest.raises(ValueError, match=f"id {missing} is not in the index"):
            index.get([3, missing])


def test_in_takes_one_id():
    index = sf.Index(ROWS, device="cpu")
    assert all(id_ in index for id_ in (3, np.uint64(3), np.array(3), 3.0))
    assert not any(id_ in index for id_ in (40, 2**70, 3.5, "3", None))
    with pytest.raises(TypeError, match="one id"):
        _ = [1, 2] in index


def test_an_upsert_that_fails_changes_nothing(monkeypatch):
    index = sf.Index(ROWS, device="cpu")
    with pytest.raises(ValueError, match="row 1"):
        index.upsert([[0, 0], [np.nan, 0]], [3, 4])
    with monkeypatch.context() as patch:
        patch.setattr(SegmentList, "_merged", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            index.upsert(ROWS[:2], [3, 4])
    index.remove([0])
    assert_identical([index.get(index.ids)], [ROWS[1:]])


def test_a_replaced_row_keeps_its_label(tmp_path):
    index, path = sf.Index(ROWS[:3], device="cpu"), tmp_path / "index.sfi"
    index.save(path, labels=["a", "b", "c"])
    index.remove([2])
    index.upsert(ROWS[5:7], [0, 2])
    index.save(path)
    assert surefoot.formats.read(path).labels == ("b", "a", "2")
