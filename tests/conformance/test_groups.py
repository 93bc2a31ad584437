"""Filters for each query, on every backend."""

import numpy as np
import pytest
from support.answers import assert_identical
from support.filtered import Model

from surefoot._search import scanner, segment

ABSENT, TINY = 999, -7


def _problem(rig, metric, tied=False):
    """Three large groups, each around a centre of its own, and one of two rows."""
    rng = np.random.default_rng(0)
    rows, count = min(rig.rows, 6000 + 34_000 * rig.gpu), max(rig.queries, 4)
    groups = rng.integers(3, size=rows) * 10**12
    data = rng.normal(size=(rows, 24)) + rng.normal(size=(3, 24))[groups // 10**12]
    data = (np.round(data / 2) if tied else data).astype(np.float32)
    groups[[5, rows - 1]] = TINY
    chosen = rng.choice(rows, count)
    named = groups[chosen]
    named[:2] = ABSENT, TINY
    ids = rng.permutation(2 * rows)[:rows]
    index = rig.index(data, metric, ids=ids, groups=groups)
    return index, Model(data, metric, ids, groups), data[chosen], named, ids


@pytest.mark.parametrize("name", ["in_group", "not_in_group"])
@pytest.mark.parametrize(
    ("metric", "tied"), [("euclidean", True), ("inner_product", False), ("manhattan", False)]
)
def test_large_groups_are_filtered_in_the_scan(rig, monkeypatch, name, metric, tied):
    monkeypatch.setattr(segment, "_SEGMENT_SECONDS", np.inf)
    index, model, queries, named, ids = _problem(rig, metric, tied)
    found = index.search(queries, 3, **{name: named})
    assert_identical(found, model.search(queries, 3, **{name: named}))
    rig.ran(index.search(queries[2:], 3, **{name: named[2:]}))
    filters = {name: named, "allow": ids[::2]}
    r = float(np.median(found.distances[2:, -1]))
    assert_identical(index.radius(queries, r, **filters), model.radius(queries, r, **filters))


def test_small_groups_take_the_formula_over_their_own_rows(rig):
    rng = np.random.default_rng(1)
    data = rng.integers(3, size=(min(rig.rows, 4000), 20)).astype(np.float32)
    groups = rng.integers(len(data) // 4, size=len(data))
    index, model = rig.index(data, "cosine", groups=groups), Model(data, "cosine", None, groups)
    queries, named = data[: rig.queries], np.append(groups[: rig.queries - 1], -1)
    found = rig.ran(index.search(queries, 16, in_group=named), "formula")
    assert_identical(found, model.search(queries, 16, in_group=named))
    within = index.radius(queries, 0.4, in_group=named)
    assert_identical(within, model.radius(queries, 0.4, in_group=named))


def test_a_group_that_many_queries_name_is_packed_apart(rig, monkeypatch):
    monkeypatch.setattr(segment, "_SEGMENT_SECONDS", 0)
    monkeypatch.setattr(segment, "QUERIES_WORTH_A_PACK", 0)
    monkeypatch.setattr(scanner, "QUERIES_WORTH_A_PACK", 0)
    built, of_rows = [], segment.Segment._of_rows
    monkeypatch.setattr(
        segment.Segment, "_of_rows", lambda self, at: built.append(len(at)) or of_rows(self, at)
    )
    index, model, queries, named, ids = _problem(rig, "euclidean")
    index.remove(ids[10:20])
    filters = {"in_group": named, "allow": np.delete(ids, np.s_[10:20])}
    assert_identical(index.search(queries, 3, in_group=named), model.search(queries, 3, **filters))
    assert len(built) == len(set(named[2:]))
    rig.ran(index.search(queries[2:], 3, in_group=named[2:]))


def test_excluded_ids_give_way_to_the_next_nearest(rig):
    index, model, queries, named, _ = _problem(rig, "euclidean")
    exclude = model.search(queries, 8)[1]
    exclude[:, ::3] = -1
    filters = {"exclude": exclude, "not_in_group": np.roll(named, 1)}
    assert_identical(index.search(queries, 3, **filters), model.search(queries, 3, **filters))
    found = rig.ran(index.search(queries, 3, exclude=exclude))
    assert_identical(found, model.search(queries, 3, exclude=exclude))


def test_upserted_rows_are_read_back_and_searched_in_blocks(rig):
    index, _, queries, _, ids = _problem(rig, "euclidean")
    before = index.get(ids[[7, 3]])
    index.upsert(queries[2:4] + 1, ids[[3, 4]], [TINY, TINY])
    assert_identical([index.get(ids[[7, 3]])], [np.stack([before[0], queries[2] + 1])])
    model = Model(index.get(index.ids), "euclidean", index.ids, index.groups)
    (block,) = index.iter_search(queries, 3, not_in_group=0)
    assert_identical(rig.ran(block), model.search(queries, 3, not_in_group=[0] * len(queries)))
