"""When rows are skipped, and that it then works with everything else that an index does."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from support import paced
from support.answers import assert_identical
from support.pruning import pruned, scanned, segment_of

import surefoot as sf
from surefoot._backends.cpu.pruned import PrunedStore
from surefoot._search.pruning import costs, planner

ROWS = 40_000


def clustered(count=ROWS, dims=48):
    random = np.random.default_rng(0)
    centres = 4 * random.standard_normal((24, dims), np.float32)
    return centres[random.integers(24, size=count)] + random.standard_normal((count, dims), "f4")


def low_rank(count=ROWS, dims=256):
    random = np.random.default_rng(0)
    spread = random.standard_normal((count, dims), np.float32) * np.where(
        np.arange(dims) < 40, 1, 0.03
    )
    return (spread @ np.linalg.qr(random.normal(size=(dims, dims)))[0]).astype(np.float32)


@pytest.fixture
def soon(monkeypatch):
    """A few hundred queries repay any plan."""
    monkeypatch.setattr(planner, "least_building", lambda *_: 1e8)
    plan = costs.Plan
    monkeypatch.setattr(costs, "Plan", lambda *parts: plan(*parts[:-1], 0.0))


@pytest.fixture
def trials(monkeypatch):
    made, trial = [], planner.Trial
    monkeypatch.setattr(planner, "Trial", lambda *parts: made.append(parts) or trial(*parts))
    return made


def test_nothing_is_built_until_the_queries_repay_it(trials):
    data = clustered()
    index = sf.Index(data, device="cpu")
    assert index.search(data[:2000], 5).report.scanned == 1 and not trials
    found = index.search(None, 5)
    assert found.report.scanned < 0.15 and len(trials) == 1
    assert_identical(found, scanned(data).search(None, 5))


@pytest.mark.parametrize("dims", [32, 100, 400])
def test_uniform_rows_get_no_trial(soon, trials, dims):
    data = np.random.default_rng(0).random((20_000, dims), np.float32)
    index = sf.Index(data, device="cpu")
    assert index.search(data[:300], 5).report.scanned == 1
    assert not trials and segment_of(index)._planner._due > 1e9


@pytest.mark.parametrize(
    ("make", "metric", "precision"),
    [
        *((clustered, metric, "int8") for metric in ("euclidean", "cosine", "inner_product")),
        *((clustered, metric, "float32") for metric in ("manhattan", "chebyshev")),
        *((low_rank, metric, "prefix") for metric in ("euclidean", "cosine", "inner_product")),
    ],
)
@pytest.mark.parametrize("by_radius", [False, True])
def test_the_sample_chooses_a_bound_that_suits_the_data(soon, make, metric, precision, by_radius):
    data = make()
    plain, queries = scanned(data[100:], metric), data[:100]
    size = float(np.median(plain.search(queries, 5).distances[:, -1])) if by_radius else 5
    found, expected = (
        (index.radius if by_radius else index.search)(queries, size)
        for index in (sf.Index(data[100:], metric, "cpu"), plain)
    )
    assert_identical(found, expected)
    assert found.report.precision == precision and found.report.scanned < 0.7


def test_own_centres_let_int8_separate_tight_clusters():
    random = np.random.default_rng(0)
    data = random.normal(size=(20, 40))[random.integers(20, size=ROWS)]
    data += 1e-7 * random.normal(size=data.shape)
    found = pruned(data[99:], "euclidean", "own-centres", cells=200).search(data[:99], 5)
    assert found.report.precision == "int8" and found.report.retried < 10
    assert_identical(found, scanned(data[99:]).search(data[:99], 5))


def test_single_queries_from_many_threads_add_up(soon):
    data = clustered()
    index, expected = sf.Index(data, device="cpu"), scanned(data).search(data[:200], 3)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda row: index.search(row[None], 3), data[:200]))
    assert_identical([np.vstack(each) for each in zip(*found, strict=True)], expected)
    assert index.search(data[:1], 3).report.scanned < 0.15


def test_queries_that_a_prefix_does_not_suit_go_back_to_whole_rows():
    data = np.random.default_rng(0).standard_normal((12_000, 64), np.float32)
    index, expected = pruned(data, "euclidean", "prefix"), scanned(data).search(data[:64] + 1, 5)
    first, second = (index.search(data[:64] + 1, 5) for _ in range(2))
    assert_identical(first, expected)
    assert [(r.report.precision, r.report.retried) for r in (first, second)] == [
        ("int8", 64),
        ("int8", 0),
    ]


@pytest.mark.parametrize("make", [clustered, low_rank])
@pytest.mark.parametrize("where", [{}, {"memory_limit": 2e9}, {"device": ["cpu", "reference"]}])
def test_changes_filters_limits_shards_and_files(soon, monkeypatch, make, where, tmp_path):
    paced.dictate(monkeypatch, {"cpu": 1, "reference": 0.01})
    data = make(24_000)
    groups, queries = np.arange(len(data)) % 2, data[:100] * 1.01
    ours = sf.Index(data[:23_000], **{"device": "cpu", **where}, groups=groups[:23_000])
    plain = scanned(data[:23_000], groups=groups[:23_000])
    for index in (ours, plain):
        index.search(queries, 1)
        index.add(data[23_000:], groups=groups[23_000:])
        index.remove(np.arange(0, len(data), 7))
    ours.save(tmp_path / "index.sfi")
    radius = float(np.median(plain.search(queries, 9).distances[:, -1]))
    for index in (ours, sf.Index.load(tmp_path / "index.sfi", device="cpu")):
        for filters in (
            {},
            {"allow": np.flatnonzero(np.arange(len(data)) % 7 > 3)},
            {"in_group": groups[:100]},
            {"not_in_group": groups[:100]},
            {"exclude": np.arange(200).reshape(100, 2)},
        ):
            for search, size in (("search", 9), ("radius", radius)):
                found, expected = (
                    getattr(i, search)(queries, size, **filters) for i in (index, plain)
                )
                assert_identical(found, expected)
                assert found.report.scanned < 0.9


def test_a_tight_memory_limit_leaves_the_rows_as_they_are(soon):
    data = clustered()
    found = sf.Index(data, device="cpu", memory_limit=20e6).search(data[:300], 5)
    assert found.report.scanned == 1
    assert_identical(found, scanned(data).search(data[:300], 5))


def test_a_search_goes_on_if_there_is_no_memory_for_the_cells(soon, monkeypatch):
    data = clustered()
    monkeypatch.setattr(PrunedStore, "pack", mock.Mock(side_effect=MemoryError))
    found = sf.Index(data, device="cpu").search(data[:100], 5)
    assert PrunedStore.pack.called and found.report.scanned == 1
    assert_identical(found, scanned(data).search(data[:100], 5))


def test_the_report_counts_what_small_groups_and_batches_skip():
    data, groups = clustered(), np.arange(ROWS) // 40
    found = sf.Index(data, device="cpu", groups=groups).search(data[:9], 3, in_group=groups[:9])
    assert found.report.scanned == pytest.approx(40 / ROWS)
    assert sf.knn(data[:, :3].reshape(2, -1, 3), None, 3, device="cpu").report.scanned < 0.1
    assert sf.knn(data[:400].reshape(20, 20, -1), None, 3, device="cpu").report.scanned == 1


def test_an_interrupted_build_loses_nothing(soon, monkeypatch):
    data, divide = clustered(), planner.Centres.divide

    def interrupted(centres, rows):
        if len(rows) == ROWS:
            monkeypatch.setattr(planner.Centres, "divide", divide)
            raise KeyboardInterrupt
        return divide(centres, rows)

    monkeypatch.setattr(planner.Centres, "divide", interrupted)
    index = sf.Index(data, device="cpu")
    with pytest.raises(KeyboardInterrupt):
        index.search(data[:100], 5)
    found = index.search(data[:9], 5)
    assert found.report.scanned < 0.15
    assert_identical(found, scanned(data).search(data[:9], 5))
