"""Memory, transfers, the cache of binaries, and the driver's failures."""

import os
import time
import weakref

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import assert_identical, nearest, within
from support.opencl_devices import opencl_backend, opencl_device

import surefoot as sf
from surefoot._backends.opencl import memory, programs, runtime, sources, store, transfers
from surefoot._backends.opencl.card import CardArray
from surefoot._errors import DeviceLostError, DeviceUnavailableError, OutOfMemoryError

RANDOM = np.random.default_rng(0)
DATA, QUERIES = RANDOM.random((3000, 100), np.float32), RANDOM.random((40, 100), np.float32)


def test_arrays_of_any_size_and_order_come_back_whole(kind, monkeypatch):
    monkeypatch.setattr(transfers, "_STAGE_BYTES", 1024)
    monkeypatch.setattr(transfers, "_SMALL_BYTES", 64)
    backend = opencl_backend(kind)

    @settings(max_examples=30)
    @given(
        rows=st.integers(1, 200),
        dims=st.integers(1, 300),
        dtype=st.sampled_from(["u1", "f2", "f8"]),
        order=st.sampled_from("CF"),
        part=st.slices(200),
    )
    def check(rows, dims, dtype, order, part):
        values = np.asarray(RANDOM.integers(256, size=(rows, dims)), dtype, order)
        own = backend.reserve(values.shape, dtype)
        backend.fill(own, rows // 2, values[rows // 2 :])
        backend.fill(own, 0, values[: rows // 2])
        positions = RANDOM.integers(rows, size=7)
        assert np.array_equal(own, values)
        assert np.array_equal(own[part], values[part])
        assert np.array_equal(own[positions], values[positions])

    check()


def test_many_rows_are_ordered_on_the_card(kind, monkeypatch):
    monkeypatch.setattr(store, "_SPLITTERS", 256)
    backend, rows = opencl_backend(kind), np.repeat(DATA, [500] + [1] * 2999, axis=0)
    own = backend.store(rows, range(len(rows)), sources.Measure.SQUARED, True)
    squares = (rows.astype(float) ** 2).sum(axis=1)
    assert own.compute_norms(np.zeros(100)) == pytest.approx(squares.max(), rel=2**-20)
    order = np.asarray(CardArray(backend.card, own._lists.order, (len(rows),), np.int32))
    assert np.array_equal(np.sort(order), np.arange(len(rows)))
    assert np.abs(squares[order] - np.sort(squares)).mean() < squares.std() / 20


def test_launches_that_are_cut_for_the_watchdog_give_the_same_answer(kind, monkeypatch):
    device, launch, offsets = opencl_device(kind), cl.enqueue_nd_range_kernel, {}

    def noted(queue, kernel, grid, workgroup, offset):
        offsets[kernel.function_name] = max(offset[0], offsets.get(kernel.function_name, 0))
        return launch(queue, kernel, grid, workgroup, offset)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", noted)
    monkeypatch.setattr(runtime, "_LAUNCH_SECONDS", 2e5 / device.backend.card.runtime.rate)
    index = sf.Index(DATA, device=device)
    assert_identical(index.search(QUERIES, 5), nearest(DATA, QUERIES, 5))
    assert_identical(index.radius(QUERIES[:4], 4.2), within(DATA, QUERIES[:4], 4.2))
    cut = {name for name, offset in offsets.items() if offset}
    assert cut >= {"pack_rows", "scan", "select_rows", "sort_pieces", "merge_pieces", "join_lists"}


@pytest.fixture
def held(monkeypatch):
    """The bytes that are allocated, after each allocation."""
    now, after_each, allocate = [0], [], memory.Memory.__init__

    def counted(self, runtime, size):
        allocate(self, runtime, size)
        now[0] += size
        after_each.append(now[0])
        weakref.finalize(self, lambda: now.__setitem__(0, now[0] - size))

    monkeypatch.setattr(memory.Memory, "__init__", counted)
    return after_each


@pytest.mark.parametrize("float64", [True, False])
def test_the_memory_limit_is_obeyed(kind, held, float64):
    data, limit = RANDOM.random((80_000, 64), np.float32), 4_500_000
    index = sf.Index(data, device=opencl_device(kind, float64=float64), memory_limit=limit)
    plain = sf.Index(data, device="cpu")
    for search in (
        lambda index: index.search(data[:100], 5),
        lambda index: index.search(data[:2], 3000),
        lambda index: index.radius(data[:20], 2.6),
    ):
        assert_identical(result := search(index), search(plain))
        assert "streamed" in result.report.reason
    assert limit / 8 < max(held) <= limit < data.size


def test_the_formula_over_more_rows_than_the_workspace_holds(kind):
    backend, ids = opencl_backend(kind), RANDOM.permutation(len(DATA))
    rows, allowed = DATA.round(), RANDOM.random(len(DATA)) < 0.9
    own = backend.store(rows, ids, sources.Measure.SQUARED, True)
    own.confine(40_000)
    queries, kept = rows[:2], (rows[allowed], rows[:2])
    expected = nearest(*kept, 700, "sqeuclidean", ids[allowed])
    assert_identical(own.compare_nearest(queries, allowed, 700), expected)
    offsets, *pairs = within(*kept, 45, "sqeuclidean", ids[allowed])
    assert_identical(own.compare_within(queries, allowed, 45), (np.diff(offsets), *pairs))


def test_scratch_is_used_again_and_released(kind, held):
    device = opencl_device(kind)
    index = sf.Index(DATA, device=device)
    index.search(QUERIES[:16], 5)
    allocations = len(held)
    index.search(QUERIES[16:32], 5)
    assert len(held) == allocations
    assert device.backend.card.pool.allocated > 0
    device.release()
    assert device.backend.card.pool.allocated == 0
    assert_identical(index.search(QUERIES, 5), nearest(DATA, QUERIES, 5))


def test_a_small_search_is_queued_again_only_if_nothing_but_its_queries_differs(kind, monkeypatch):
    index, take, taken = sf.Index(DATA, device=opencl_device(kind)), memory.ScratchPool.borrow, []
    monkeypatch.setattr(memory.ScratchPool, "borrow", lambda *a: taken.append(a[1]) or take(*a))
    even, alive = np.arange(len(DATA)) % 2 == 0, np.ones(len(DATA), bool)

    def search(queries, k, allow=None):
        kept = np.flatnonzero(alive if allow is None else alive & allow)
        taken.clear()
        result = index.search(queries, k, allow)
        assert_identical(result, nearest(DATA[kept], queries, k, ids=kept))
        return result, bool(taken)

    first, _ = search(QUERIES[:2], 5)
    assert not search(QUERIES[2:4], 5)[1]
    assert_identical(first, nearest(DATA, QUERIES[:2], 5))
    for other in [(QUERIES[:2], 6), (QUERIES[:2], 6, even), (QUERIES[:2].astype(float), 6)]:
        assert search(*other)[1]
    assert_identical(index.radius(QUERIES[:2], 3.5), within(DATA, QUERIES[:2], 3.5))
    search(QUERIES[:2], 5)
    index.remove(first.ids[0])
    alive[first.ids[0]] = False
    assert search(QUERIES[:2], 5)[1]


def test_a_buffer_that_is_too_large_is_out_of_memory(kind):
    card = opencl_backend(kind).card
    with pytest.raises(OutOfMemoryError, match="out of memory"):
        card.transfers.write(card.allocate(1 << 45), DATA)
        card.runtime.wait()


def test_a_command_that_fails_loses_the_device(kind):
    own = opencl_backend(kind).card.runtime
    event = cl.UserEvent(own.context)
    event.set_status(cl.status_code.OUT_OF_RESOURCES)
    with pytest.raises(DeviceLostError, match="OUT_OF_RESOURCES"):
        own.wait(event)


def test_a_long_wait_sleeps(monkeypatch):
    own, pauses, clock = opencl_backend("pocl").card.runtime, [], [0.0]
    event = cl.UserEvent(own.context)

    def now():
        clock[0] += 1e-5
        return clock[0]

    def sleep(seconds):
        pauses.append(seconds)
        clock[0] += seconds
        if clock[0] > 1:
            event.set_status(cl.command_execution_status.COMPLETE)

    monkeypatch.setattr(runtime, "time", type(time)("clock"))
    vars(runtime.time).update(perf_counter=now, sleep=sleep)
    own.wait(event)
    assert sum(pauses) > 0.98


def test_a_forked_child_is_refused(monkeypatch):
    device = opencl_device("pocl")
    index, child = sf.Index(DATA, device=device), os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    with pytest.raises(DeviceLostError, match="before a fork"):
        index.search(QUERIES, 5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_compiler_that_fuses_the_formula_is_refused(kind, monkeypatch, dtype):
    ranking = sources.ranking

    def fused(variant):
        program = ranking(variant)
        source = program.source.replace("+= (q - x) * (q - x)", "= fma(q - x, q - x, partial)")
        return program._replace(source=source)

    monkeypatch.setattr(sources, "ranking", fused)
    with pytest.raises(DeviceUnavailableError, match="fused or reordered"):
        sf.Index(DATA.astype(dtype), device=opencl_device(kind))


def test_build_options_of_the_environment_do_not_reach_the_kernels(kind, monkeypatch):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-fast-relaxed-math -Dkernel=broken")
    result = sf.knn(DATA, QUERIES, 5, device=opencl_device(kind))
    assert_identical(result, nearest(DATA, QUERIES, 5))


def test_binaries_are_cached_and_a_damaged_one_is_compiled_again(kind, monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "has_src_build_cache", lambda device: False)
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(tmp_path))
    make, from_source = cl._cl._Program, []

    def noted(context, *source):
        from_source.append(len(source) == 1)
        return make(context, *source)

    def gather():
        backend = opencl_backend(kind)
        backend.fill(own := backend.reserve(DATA.shape, "float32"), 0, DATA)
        assert np.array_equal(own[np.array([7, 3])], DATA[[7, 3]])

    monkeypatch.setattr(cl._cl, "_Program", noted)
    gather()
    gather()
    (kept,) = (tmp_path / "opencl").iterdir()
    kept.write_bytes(kept.read_bytes()[:-9])
    gather()
    gather()
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(kept))  # a file, in which nothing can be kept
    gather()
    assert from_source == [True, False, True, False, True]


def test_a_card_shares_a_search_with_the_cpu(kind, monkeypatch):
    from support import paced

    device = opencl_device(kind)
    paced.dictate(monkeypatch, {device.name: 2, "cpu": 1})
    result = sf.Index(DATA, device=[device, "cpu"]).search(QUERIES, 5)
    assert_identical(result, nearest(DATA, QUERIES, 5))
    assert result.report.shares == pytest.approx({device.name: 2 / 3, "cpu": 1 / 3})
