"""Searches that skip rows on a GPU: their answers, and when the planner builds for them."""

import contextlib
import threading
import time
from unittest import mock

import numpy as np
import pytest
from support import paced
from support.answers import assert_identical
from support.opencl_devices import opencl_device
from support.pruning import CARDS, NO_FLOAT64, in_cells, scanned, segment_of, with_prefixes
from support.wgpu_devices import wgpu_device

import surefoot as sf
from surefoot._backends.gpu_common.store import GpuStore
from surefoot._backends.host_pruning import PrunableHostStore
from surefoot._index import query
from surefoot._protocols.backend import CompileError
from surefoot._search import segment
from surefoot._search.pruning import card_planner, cell_layout
from surefoot._util import progress
from surefoot._util.arrays import to_host


def clustered(count, dims=24, clusters=12):
    """In the order of their clusters, so that consecutive rows make a block that skips most."""
    random = np.random.default_rng(0)
    centres = 3 * random.standard_normal((clusters, dims), np.float32)
    spread = random.standard_normal((count, dims), np.float32)
    return centres[np.arange(count) * clusters // count] + spread


def low_rank(count, dims=64, rank=12):
    random = np.random.default_rng(0)
    spread = random.normal(size=(count, dims)) * np.where(np.arange(dims) < rank, 1, 0.05)
    return (spread @ np.linalg.qr(random.normal(size=(dims, dims)))[0]).astype(np.float32)


def assert_same_calls(ours, plain, queries, groups, most_scanned, kinds=slice(None)):
    radius = float(np.median(plain.search(queries, 4).distances[:, -1]))
    allow = plain.ids[plain.ids % 5 > 1]
    for search, size, filters in [
        ("search", 4, {}),
        ("radius", radius, {"allow": allow}),
        ("search", 4, {"not_in_group": groups[: len(queries)]}),
        ("radius", radius, {"in_group": groups[: len(queries)]}),
    ][kinds]:
        found, expected = (getattr(i, search)(queries, size, **filters) for i in (ours, plain))
        assert_identical(found, expected)
        assert found.report.faults == 0
        assert found.report.precision != "float64" or "reference" in found.report.device
        assert found.report.scanned < most_scanned


@pytest.mark.parametrize("card", CARDS + NO_FLOAT64)
@pytest.mark.parametrize("make, prune", [(clustered, in_cells), (low_rank, with_prefixes)])
def test_answers_keep_every_bit(card, make, prune):
    interpreted = card.label == "triton-interpreter"
    data = make(1200 if interpreted else 40_000 if card.gpu else 6000)
    groups = np.arange(len(data)) % 2
    # Those of several blocks, not in the order of their cells.
    queries = data[:2] if interpreted else np.random.default_rng(0).permutation(data[:900])[:300]
    others = ["cosine", "inner_product", *["manhattan", "chebyshev"] * (prune is in_cells)]
    for metric in ["euclidean", *(others if card.gpu else others[1:3] * (card.backend == "wgpu"))]:
        ours = prune(card.index(data, metric, groups=groups), data[::9], 16)
        plain = scanned(data, metric, groups=groups)
        most = 0.7 if metric in ("euclidean", "cosine") else 0.9  # the others' bounds are looser
        # Each kind of filter is another kernel to compile.
        kinds = slice(
            None if metric == "euclidean" and card.label != "opencl-pocl-no-float64" else 2
        )
        assert_same_calls(ours, plain, queries * np.float32(1.01), groups, most, kinds)


@pytest.mark.parametrize("card", [card for card in CARDS if card.id.startswith("triton")])
def test_whole_rows_set_a_prefixs_threshold(card, monkeypatch):
    """The best prefixes are not the nearest rows', so the selection's second turn must find those.

    For k=3 that goes on in another launch. The last search repeats the launches of the one before.
    """
    groups = {2: 128, 3: 0}
    monkeypatch.setattr("surefoot._backends.triton.tuning.second_turn_groups", groups.get)
    data = np.random.default_rng(0).normal(size=(3000, 24)) * np.where(np.arange(24) < 15, 1, 0.5)
    data /= np.linalg.norm(data, axis=1, keepdims=True)
    ours, plain = with_prefixes(card.index(data), data[::9]), scanned(data)
    for queries, k in ((-data[:1], 2), (-data[2:3], 3), (-data[:1], 3)):
        found = ours.search(queries, k)
        assert_identical(found, plain.search(queries, k))
        assert (found.report.precision, found.report.retried) == ("prefix", 0)


@pytest.mark.parametrize("card", [c for c in CARDS if c.id in ("triton-gpu", "opencl-pocl")])
def test_two_chunks_are_searched_at_once(card, monkeypatch):
    monkeypatch.setattr(query, "_MOST_QUERIES", 1000)
    monkeypatch.setattr(query, "_MOST_QUERIES_ON_CARD", 1000)
    monkeypatch.setattr(query, "overlapped", pairs := mock.Mock(wraps=query.overlapped))
    data = clustered(40_000 if card.gpu else 6000)
    ours, queries = in_cells(card.index(data), data[::9], 16), data[:3000] * np.float32(1.01)
    expected = scanned(data).search(queries, 4)
    with contextlib.ExitStack() as stack:
        if card.gpu:
            import torch

            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            stack.enter_context(torch.inference_mode())
            queries = torch.from_numpy(queries).cuda()
        else:  # only a card's tensors get this by themselves
            monkeypatch.setattr(query.Query, "_overlaps", lambda *_: True)
        found = ours.search(queries, 4)
        assert_identical(list(map(to_host, found)), expected)
        assert pairs.call_count == (2 if card.gpu else 1) and found.report.scanned < 0.7
        queries[1100, 0] = np.nan  # in the second chunk
        with pytest.raises(ValueError, match=r"row 1,?100"):
            ours.search(queries, 4)


def test_an_interrupt_stops_the_second_of_two_jobs():
    started, steps = threading.Event(), []

    def first():
        assert started.wait(30)
        raise KeyboardInterrupt

    def second():
        started.set()
        for step in range(3000):
            progress.advance(step, None)
            steps.append(time.sleep(0.01))

    with pytest.raises(KeyboardInterrupt):
        query.overlapped(first, second, np.empty(0))
    assert len(steps) < 3000


@pytest.fixture(scope="module")
def device():
    """The logic above the kernels is the same for all, and lavapipe is the quickest to run it."""
    return wgpu_device("lavapipe")


def test_a_wrong_guess_is_tried_again_with_the_cells_that_it_left_out(device):
    """Only far clusters have allowed rows: too few in reach, or none at all."""
    data = clustered(6000)
    ours, plain = in_cells(sf.Index(data, device=device), data[::9], 16), scanned(data)
    for allow in (np.r_[:3, 4000:6000], np.r_[:4, 4000:6000]):
        found = ours.search(data[:40], 4, allow)
        assert_identical(found, plain.search(data[:40], 4, allow))
        assert found.report.precision == "int8"
    assert ours.search(data[:40], 4, np.r_[4000:6000]).report.retried == 40
    assert not len(ours.radius(data[:3] + 100, 1).ids)


def test_an_answer_from_too_few_cells_does_not_stand(device, monkeypatch):
    """The rows lie in a plane, and a query at first reads only its own cell."""
    monkeypatch.setattr(cell_layout, "_GUESSED_SHARE", 0)
    data = np.pad(np.random.default_rng(0).random((6000, 2)), ((0, 0), (0, 22)))
    ours, plain, retried = in_cells(sf.Index(data, device=device), data, 16), scanned(data), 0
    for row in data[:12, None]:
        found = ours.search(row, 30)
        assert_identical(found, plain.search(row, 30))
        retried += found.report.retried
    assert 0 < retried < 12


def test_a_bad_query_is_named_by_its_own_row():
    """OpenCL finds it only after the queries have been sorted by cell."""
    data = clustered(6000)
    index = in_cells(sf.Index(data, device=opencl_device("pocl")), data[::9], 16)
    queries = data[::-20].copy()
    queries[7, 3] = np.nan
    with pytest.raises(ValueError, match="row 7"):
        index.search(queries, 4)


def test_cells_on_rows_that_lie_in_several_buffers():
    data = clustered(6000, 64)
    ours = in_cells(
        sf.Index(data, device=wgpu_device("lavapipe", binding_bytes=420_000)), data, 16, slice(1, 2)
    )
    assert len(segment_of(ours)._store._sent["float32"].rows.stripes) == 4
    found = ours.search(data[700:900], 4)
    assert_identical(found, scanned(data).search(data[700:900], 4))
    assert found.report.scanned < 0.5


@pytest.fixture
def soon(monkeypatch):
    """Any call of 32 queries repays a plan, on a device that takes long to scan a few rows."""
    monkeypatch.setattr(segment, "FEWEST_ROWS", 4000)
    monkeypatch.setattr(segment, "TRIAL_BYTES", 0)
    monkeypatch.setattr(card_planner, "_FEWEST_FOR_CELLS", 32)
    costs = GpuStore.costs
    monkeypatch.setattr(GpuStore, "costs", lambda store, work: costs(store, 1e7))


def test_nothing_is_built_until_the_queries_repay_it(device, monkeypatch):
    data = clustered(20_000)
    index, plain = sf.Index(data, device=device), scanned(data)
    assert index.search(data[:100], 3).report.scanned == 1
    found = index.search(data[:4000], 3)
    assert found.report.scanned < 0.3
    assert_identical(found, plain.search(data[:4000], 3))
    assert index.search(data[:100], 3).report.scanned == 1  # too few to fill blocks


def test_a_long_call_builds_at_its_first_chunk(device, monkeypatch):
    monkeypatch.setattr("surefoot._index.query._MOST_QUERIES", 1024)
    monkeypatch.setattr(card_planner, "_FIRST_LOOK", 0.2)
    data = clustered(20_000)
    first = next(sf.Index(data, device=device).iter_search(None, 3))
    assert first.report.scanned < 0.5


def test_uniform_rows_get_no_trial(device, soon, monkeypatch):
    monkeypatch.setattr(card_planner, "Trial", mock.Mock(side_effect=AssertionError))
    data = np.random.default_rng(0).random((5000, 64), np.float32)
    index = sf.Index(data, device=device)
    assert index.search(data[:40], 3).report.scanned == 1
    assert segment_of(index)._planner._due == 8 * 40


def test_a_prefix_serves_only_calls_like_the_one_that_it_was_chosen_for(device, soon):
    data = low_rank(8000, 128)
    index = sf.Index(data, device=device)
    reports = [index.search(data[:count], k).report for count, k in ((64, 4), (64, 40), (1, 4))]
    assert [report.precision for report in reports] == ["prefix", "int8", "int8"]
    assert reports[0].scanned < 0.5 and reports[1].scanned == 1


@pytest.mark.parametrize("make", [clustered, lambda count: low_rank(count, 128)])
@pytest.mark.parametrize("where", ["whole", "limit", "streamed", "shards"])
def test_changes_limits_shards_and_files(device, soon, monkeypatch, make, where, tmp_path):
    paced.dictate(monkeypatch, {device.info.name: 1, "reference": 0.01})
    data = make(12_000)
    groups, queries = np.arange(len(data)) % 2, data[:100] * np.float32(1.01)
    options = {
        "limit": {"device": device, "memory_limit": 1e9},
        "streamed": {"device": device, "memory_limit": 3e6},
        "shards": {"device": [device, "reference"]},
    }.get(where, {"device": device})
    ours = sf.Index(data[:11_000], groups=groups[:11_000], **options)
    plain = scanned(data[:11_000], groups=groups[:11_000])
    for index in (ours, plain):
        index.search(queries, 4)
        index.add(data[11_000:], groups=groups[11_000:])
        index.remove(np.arange(0, len(data), 7))
    if where == "whole":
        assert_same_calls(ours, plain, queries, groups, 0.7, slice(1))
        ours.save(tmp_path / "index.sfi")
        ours = sf.Index.load(tmp_path / "index.sfi", device=device)
    assert_same_calls(ours, plain, queries, groups, 1.01 if where == "streamed" else 0.9)


def _lose_a_cell(store, queries, table, asked):
    reached, beyond = PrunableHostStore.reach(store, queries, table, asked)
    return reached, beyond * 100


@pytest.mark.parametrize(
    ("method", "fault", "words"),
    [
        ("nearest_centres", mock.Mock(side_effect=CompileError("it is refused")), "it is refused"),
        ("reach", _lose_a_cell, "nearer than its cell's bound"),
    ],
)
def test_a_kernel_that_fails_leaves_the_plain_scan(device, soon, monkeypatch, method, fault, words):
    monkeypatch.setattr(GpuStore, method, fault)
    data = clustered(6000)
    index = sf.Index(data, device=device)
    with pytest.warns(RuntimeWarning, match=f"no rows are skipped, as .*{words}"):
        found = index.search(data[:100], 3)
    assert_identical(found, scanned(data).search(data[:100], 3))
    assert found.report.scanned == index.search(data[:100], 3).report.scanned == 1


def test_wrong_prefixes_are_found_before_they_are_used(device, soon, monkeypatch):
    prepare = GpuStore.prepare

    def of_the_wrong_queries(store, queries, precision):
        prepared = prepare(store, queries, precision)
        if precision == "prefix":
            wrong = prepare(store, queries[::-1], precision)
            prepared.codes.codes[:32] = wrong.codes.codes[:32]
        return prepared

    monkeypatch.setattr(GpuStore, "prepare", of_the_wrong_queries)
    data = low_rank(8000, 128)
    with pytest.warns(RuntimeWarning, match="no rows are skipped"):
        found = sf.Index(data, device=device).search(data[:64], 3)
    assert_identical(found, scanned(data).search(data[:64], 3))
