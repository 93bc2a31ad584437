"""What only a real card can show: device tensors, streams, sizes beyond int32, and memory."""

import gc
import multiprocessing
from contextlib import nullcontext, suppress
from unittest import mock

import numpy as np
import pytest
from support.answers import assert_identical, nearest, within

import surefoot as sf

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def card(torch):
    return torch.accelerator.current_accelerator()


def on_host(result):
    assert all(array.device.type != "cpu" for array in result)
    return [array.cpu().numpy() for array in result]


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_device_tensors_in_and_out(torch, card, dtype):
    rows = torch.randn(40, 9000, device=card).to(getattr(torch, dtype)).T
    host = rows.float().cpu().numpy()
    index = sf.Index(OnlyDlpack(rows[50:]))
    result = index.search(OnlyDlpack(rows[:50]), 5)
    assert result.report.reason == "the data is already there"
    assert_identical(on_host(result), nearest(host[50:], host[:50], 5))
    assert_identical(index.search(host[:50], 5), on_host(result))
    assert_identical(on_host(index.radius(rows[:50], 6)), within(host[50:], host[:50], 6))
    assert_identical(on_host(index.search(None, 3)), sf.knn(host[50:], None, 3, device="cpu"))
    assert_identical(on_host(sf.knn(rows[50:], rows[:50], 5, device="cpu")), on_host(result))


def test_views_at_any_offset_give_their_own_answers(torch, card):
    rows = torch.randn(9000, 48, device=card)
    index, host = sf.Index(rows), rows.cpu().numpy()
    for offset in (0, 1, 4, 0, 3):
        queries = rows.ravel()[offset : offset + 2 * 48].view(2, 48)
        assert_identical(on_host(index.search(queries, 5)), nearest(host, queries.cpu().numpy(), 5))


def test_a_repeated_search_follows_the_stream_and_the_mode(torch, card):
    rows, runtime = torch.randn(9000, 24, device=card), getattr(torch, card.type)
    index, host, found = sf.Index(rows), rows.cpu().numpy(), []
    for context in (torch.inference_mode(), nullcontext(), runtime.stream(runtime.Stream())):
        with context:
            for _ in range(3):
                found.append(index.search(rows[len(found)][None] * 1.5, 3))
    runtime.synchronize()
    for query, result in zip(host * np.float32(1.5), found, strict=False):
        assert_identical(on_host(result), nearest(host, query[None], 3))
    with pytest.raises(ValueError, match="row 0 of queries holds NaN"):
        index.search(rows[:1] * float("nan"), 3)


def test_a_repeated_search_of_a_tensor_checks_what_the_first_did(torch, card):
    rows = torch.randn(9000, 24, device=card)
    index, host, queries = sf.Index(rows), rows.cpu().numpy(), rows[:40] * 1.5
    expected = nearest(host, queries.cpu().numpy(), 3)
    for _ in range(2):
        index.search(queries, 3)
    with mock.patch("surefoot._index.index.Query", None):
        for same in (queries, queries.T.contiguous().T):
            assert_identical(on_host(index.search(same, 3)), expected)
    for same in (torch._neg_view(-queries), queries.clone().requires_grad_(), queries.double()):
        assert_identical(on_host(index.search(same, 3)), expected)
    with pytest.raises(ValueError, match="squares underflow"):
        index.search(queries.double() * 1e-200, 3)
    with pytest.raises(ValueError, match="have 23 dimensions"):
        index.search(queries[:, 1:], 3)
    index.remove(gone := np.unique(expected[1]))
    assert not np.isin(on_host(index.search(queries, 3))[1], gone).any()


def test_bad_values_on_the_device_are_named(torch, card):
    rows = torch.rand(9000, 40, device=card)
    index = sf.Index(rows)
    rows[7001, 3] = float("nan")
    with pytest.raises(ValueError, match="row 7001 of data holds NaN"):
        sf.Index(rows)
    with pytest.raises(ValueError, match="row 1 of queries holds NaN"):
        index.search(rows[7000:7003], 1)
    assert index.search(rows[:1], 1).ids.tolist() == [[0]]


def test_work_follows_the_current_stream(torch, card):
    runtime = getattr(torch, card.type)
    with runtime.stream(runtime.Stream()):
        busy = torch.rand(8192, 8192, device=card)
        rows = (busy @ busy @ busy)[:, :40] % 7  # still being computed when the search is launched
        result = on_host(sf.knn(rows, rows[:50], 5))
        host = rows.cpu().numpy()
    assert_identical(result, nearest(host, host[:50], 5))


def test_staged_upload_of_a_strided_array(card):
    data = np.random.default_rng(0).random((1_500_000, 80), np.float32)[::-1, ::2]
    queries = data[::50_000] + np.float32(0.01)
    assert_identical(sf.knn(data, queries, 5, device="gpu"), sf.knn(data, queries, 5, device="cpu"))


@pytest.mark.parametrize(("rows", "dims"), [(33_000, 65_536), (22_000_000, 100)])
def test_more_than_two_to_the_31_values(torch, card, rows, dims):
    data = torch.randint(256, (rows, dims), device=card, dtype=torch.uint8)
    wanted = torch.linspace(0, rows - 1, 200, device=card, dtype=torch.float64).long()
    queries = data[wanted]
    queries[:, -1] ^= 1
    result = sf.knn(data, queries, 1)
    assert result.report.precision == "int8"
    assert result.ids[:, 0].tolist() == wanted.tolist()
    assert (result.distances == 1).all()


@pytest.mark.parametrize("k", [1, 100, 3000])
def test_a_large_search_equals_the_cpu(k):
    rows = np.random.default_rng(0).random((1_000_300, 100), np.float32)
    result = sf.knn(rows[300:], rows[:300], k, device="gpu")
    assert_identical(result, sf.knn(rows[300:], rows[:300], k, device="cpu"))
    assert (result.report.precision, result.report.retried) == ("int8", 0)


def test_memory_returns_after_close_and_after_a_failed_add(torch, card):
    from surefoot._backends.triton.store import TritonStore

    runtime, rows = getattr(torch, card.type), np.random.default_rng(0).random((9000, 40))
    levels, attempts = [], []

    def too_much(store, *_):
        attempts.append(1)
        with store.card.in_use():
            store.card.empty(1 << 42, dtype=torch.uint8)

    for round_ in range(200):
        with sf.Index(rows, device="gpu") as index:
            if round_ == 100:
                with mock.patch.object(TritonStore, "pack", too_much), suppress(MemoryError):
                    index.add(rows + 9)  # it fails, or its rows pass through the card from then on
                assert attempts
            assert index.search(rows[:3], 1).ids.tolist() == [[0], [1], [2]]
        if round_ in (0, 199):
            gc.collect()
            levels.append(runtime.memory_allocated())
    assert levels[1] <= levels[0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_why_not():
    rows = np.random.default_rng(0).random((5000, 32))
    index = sf.Index(rows, device="gpu")
    index.search(rows[:1], 1)

    def child():
        with pytest.raises(sf.SurefootError, match="spawn"):
            index.search(rows[:1], 1)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(20)
    assert process.exitcode == 0
