"""Many queries against few rows, where a program takes a block of queries."""

import numpy as np
import pytest
from support.answers import assert_identical
from support.hard_cases import CASES

import surefoot as sf

RANDOM = np.random.default_rng(0)
BLOCKS = {"list_in_blocks", "rerank_blocks"}


@pytest.fixture
def count(anywhere, monkeypatch):
    """Enough queries for blocks, and no whole number of them."""
    if anywhere.gpu:
        return 20_011
    real = "surefoot._backends.triton.tuning.takes_blocks"
    monkeypatch.setattr(
        real, lambda queries, k, capacity, _: queries > 16 and k and capacity <= 256
    )
    return 19


def check(rig, rows, queries, k, metric="euclidean", groups=None, **filters):
    ours, cpu = (sf.Index(rows, metric, each, groups=groups) for each in (rig.device, "cpu"))
    found = rig.ran(ours.search(queries, k, **filters), "rescue")
    assert_identical(found, cpu.search(queries, k, **filters))
    return found


@pytest.mark.parametrize(
    ("dims", "k", "metric"),
    [(3, 1, "euclidean"), (20, 16, "inner_product"), (40, 1, "cosine"), (9, 2, "euclidean")],
)
def test_plain_searches(anywhere, count, launched, dims, k, metric):
    rows, queries = RANDOM.normal(size=(201, dims)), RANDOM.normal(size=(count, dims))
    assert check(anywhere, rows, queries, k, metric).report.retried == 0
    assert set(launched) >= BLOCKS


def test_masks_and_filters(anywhere, count, launched):
    rows, queries = RANDOM.normal(size=(201, 5)), RANDOM.normal(size=(count, 5))
    groups, allow = RANDOM.integers(3, size=201), RANDOM.random(201) < 0.9
    named = RANDOM.integers(4, size=count)
    check(anywhere, rows, queries, 3, groups=groups, allow=allow, not_in_group=named)
    assert set(launched) >= BLOCKS


def test_ties_go_to_the_lowest_id(anywhere, count, launched):
    rows, queries = (RANDOM.integers(4, size=(size, 4)).astype(np.float32) for size in (130, count))
    assert check(anywhere, rows, queries, 5).report.retried == 0
    assert set(launched) >= BLOCKS


def test_a_list_that_overflows_leaves_the_others_whole(anywhere, count, launched, monkeypatch):
    monkeypatch.setattr("surefoot._search.certify._LEAST_CAPACITY", 16)
    ring = np.exp(2j * np.pi * np.arange(60) / 60)
    rows = np.stack([ring.real, ring.imag], 1)
    queries = rows[RANDOM.integers(60, size=count)] * 1.5
    queries[7] = 0
    assert check(anywhere, rows, queries, 1).report.retried == 1
    assert set(launched) >= BLOCKS


def test_later_rows_need_only_beat_the_earlier(anywhere, count, launched):
    rows, queries = RANDOM.normal(size=(290, 6)), RANDOM.normal(size=(count, 6))
    index = anywhere.index(rows[:230])
    index.add(rows[230:])
    assert len(index._segments.snapshot.entries) == 2
    assert_identical(anywhere.ran(index.search(queries, 4)), sf.knn(rows, queries, 4, device="cpu"))
    assert launched.count("list_in_blocks") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("anywhere", [True], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_hard_cases(anywhere, name):
    data, queries, k, metric = CASES[name](0, 3000, 150)
    index, k = anywhere.index(data, metric), min(k, 10)
    expected = [np.tile(each, (60, 1)) for each in sf.knn(data, queries, k, metric, "cpu")]
    for _ in range(3):
        assert_identical(index.search(np.tile(queries, (60, 1)), k), expected)
