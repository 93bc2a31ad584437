import gc
import subprocess
import sys
import threading
import tracemalloc
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import answers, paced
from support.devices import RIGS

import surefoot as sf
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._devices import registry
from surefoot._devices.device import Device
from surefoot._errors import OutOfMemoryError
from surefoot._protocols.metrics import Measure
from surefoot._search import budget
from surefoot._util import timing
from surefoot._util.arrays import is_mapped

RIG = {rig.label: rig for rig in RIGS}


def clustered(random, rows, dims):
    """Too tight for int8, so that a finer copy is wanted."""
    centres = random.standard_normal((3, dims), np.float32) * 30
    return centres[random.integers(3, size=rows)] + random.standard_normal((rows, dims), np.float32)


def peak_of(job):
    """NumPy reports its arrays to tracemalloc."""
    gc.collect()
    tracemalloc.start()
    try:
        return job(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def second_scan(device):
    return registry.open_device(device).limits(Measure.SQUARED, 32).scans[1].precision


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize(("device", "rows"), [("cpu", 150_000), ("reference", 12_000)])
def test_the_host_backends_obey_the_limit(random, device, rows, hard, copy):
    data = clustered(random, rows, 32) if hard else random.random((rows, 32), np.float32)
    queries, limit = data[:70] + np.float32(0.01), 6_000_000

    def search(limit):
        return sf.Index(data, "euclidean", device, None, limit, copy).search(queries, 5)

    expected, unlimited = peak_of(lambda: search(None))
    result, peak = peak_of(lambda: search(limit))
    answers.assert_identical(result, expected)
    assert peak <= limit < unlimited
    assert result.report.precision == (second_scan(device) if hard else "int8")


def test_triton_streams_in_the_interpreter(random, monkeypatch):
    monkeypatch.setattr(budget.MemoryBudget, "window_rows", lambda self: 256)
    monkeypatch.setattr(budget.MemoryBudget, "resident", lambda self: 0)
    data = random.random((600, 20), np.float32)
    index = RIG["triton-interpreter"].index(data, memory_limit=20_000_000)
    result = index.search(data[:2], 3)
    answers.assert_identical(result, answers.nearest(data, data[:2], 3))
    assert "100% of the rows streamed" in result.report.reason


@pytest.mark.parametrize(
    "label", ["wgpu-lavapipe", pytest.param("wgpu-gpu", marks=pytest.mark.gpu)]
)
def test_wgpu_obeys_the_limit(random, monkeypatch, label):
    device, held, peaks = RIG[label].open(), [0], []
    allocate = device.backend.runtime._allocate

    def counted(size, usage):
        buffer = allocate(size, usage)
        held[0] += size
        peaks.append(held[0])
        weakref.finalize(buffer, lambda: held.__setitem__(0, held[0] - size))
        return buffer

    monkeypatch.setattr(device.backend.runtime, "_allocate", counted)
    data, limit = random.random((60_000, 64), np.float32), 2_500_000
    result = sf.Index(data, device=device, memory_limit=limit).search(data[:20], 5)
    answers.assert_identical(result, sf.knn(data, data[:20], 5, device="cpu"))
    assert limit / 8 < max(peaks) <= limit < data.size
    assert result.report.precision == "int8"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_mapped_file_of_four_times_the_limit(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "scaling.py"
    command = [
        sys.executable,
        script,
        "mapped",
        "--scale=0.05",
        "--queries=50",
        "--folder",
        tmp_path,
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "a file of 200,000,000 bytes under a limit of 50,000,000" in output
    assert "wrong answers: 0%" in output
    grew = int(output.split("grew by ")[1].split()[0].replace(",", ""))
    assert grew < 50_000_000


def test_what_fits_stays_and_only_the_rest_streams(random, monkeypatch):
    monkeypatch.setattr("surefoot._backends.cpu.backend._AMPLE_WORKSPACE", 200_000)
    device, data = paced.Paced("wgpu:0"), random.random((40_000, 16), np.float32)
    index = sf.Index(data, device=device, memory_limit=1_500_000)
    index.search(data[:5], 3)
    device.built.clear()
    result = index.search(data[:5], 3)
    answers.assert_identical(result, answers.nearest(data, data[:5], 3))
    assert 0.2 < sum(device.built) / len(data) < 0.7

    roomy = sf.Index(data, device=device, memory_limit=10_000_000)
    device.built.clear()
    assert "streamed" not in roomy.search(data[:5], 3).report.reason
    assert not device.built


def test_an_index_that_grows_stays_within_the_limit(random):
    data, limit = random.random((120_000, 32), np.float32), 6_000_000

    def grow():
        index = sf.Index(data[:0], device="cpu", memory_limit=limit)
        for start in range(0, len(data), 4000):
            index.add(data[start : start + 4000])
        return index.search(data[:9], 3)

    result, peak = peak_of(grow)
    answers.assert_identical(result, answers.nearest(data, data[:9], 3))
    assert peak <= limit


class Staging(CpuBackend):
    """Each scan but the last waits for the next block's upload to begin."""

    def __init__(self):
        super().__init__()
        self.begun, self.overlapped = threading.Semaphore(0), []

    def footprint(self, *arguments):
        return replace(super().footprint(*arguments), staged=64)

    def stage(self, rows):
        self.begun.release()
        return rows.copy()


def test_the_next_block_is_uploaded_during_the_search(random):
    backend, data = Staging(), random.random((8000, 16), np.float32)
    device = paced.Paced("wgpu:0")
    device.backend = backend

    def before():
        if sum(device.built) < len(data):
            backend.overlapped.append(backend.begun.acquire(timeout=30))

    device.before = before
    result = sf.knn(data, data[:5], 3, device=device, memory_limit=300_000)
    answers.assert_identical(result, answers.nearest(data, data[:5], 3))
    assert backend.overlapped == [True] * (len(device.built) - 1) != []


class Small(CpuBackend):
    """Holds so many packed rows in all, and does not say so."""

    def __init__(self, room):
        super().__init__()
        self.room, self.held = room, weakref.WeakKeyDictionary()

    def store(self, *arguments):
        store = super().store(*arguments)
        own, pack = weakref.ref(store), type(store).pack

        def limited(frame, precision):
            rows = len(own().rows)
            if sum(self.held.values()) + rows > self.room:
                raise OutOfMemoryError("the card is full")
            self.held[own()] = self.held.get(own(), 0) + rows
            pack(own(), frame, precision)

        store.pack = limited
        return store


def small_device(room):
    return Device(paced.unique_info("wgpu:0"), Small(room))


def test_running_out_of_memory_while_building_streams_the_rows(random):
    data = random.random((30_000, 16), np.float32)
    index = sf.Index(data[:2000], device=small_device(5000))
    index.add(data[2000:])
    result = index.search(data[-5:], 3)
    answers.assert_identical(result, answers.nearest(data, data[-5:], 3))
    assert result.report.device == "wgpu:0"
    assert "streamed" in result.report.reason


def test_running_out_of_memory_for_a_finer_copy_streams_the_rows(random):
    data = clustered(random, 30_000, 16)
    result = sf.Index(data, device=small_device(40_000)).search(data[:70], 3)
    answers.assert_identical(result, answers.nearest(data, data[:70], 3))
    assert result.report.precision == second_scan("cpu")


def test_a_device_with_no_memory_at_all_raises_and_recovers(random):
    data, device = random.random((3000, 16), np.float32), small_device(10**6)
    index = sf.Index(data[:1000], device=device)
    device.backend.room = 0
    with pytest.raises(MemoryError, match="the card is full"):
        index.add(data[1000:])
    assert len(index) == 1000
    device.backend.room = 10**6
    index.add(data[1000:])
    answers.assert_identical(index.search(data[-5:], 3), answers.nearest(data, data[-5:], 3))


def test_a_map_too_large_for_the_free_memory_streams_unasked(random, monkeypatch, tmp_path):
    monkeypatch.setattr(budget, "ALWAYS_FITS", 0)
    monkeypatch.setattr(budget, "free_memory", lambda: 1_000_000)
    data = random.random((40_000, 16), np.float32)
    sf.Index(data, device="cpu", copy=False).save(tmp_path / "index.sfi")
    index = sf.Index.load(tmp_path / "index.sfi", "cpu")
    result = index.search(data[:5], 3)
    answers.assert_identical(result, answers.nearest(data, data[:5], 3))
    assert "streamed" in result.report.reason
    assert all(is_mapped(rows) for rows, _ in index._segments.snapshot.blocks(10**6))


def test_a_copy_that_cannot_be_written_says_what_to_do(random, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    with pytest.raises(MemoryError, match="pass copy=False or a memory map, or set TMPDIR"):
        sf.Index(random.random((40_000, 16)), device="cpu", memory_limit=1_000_000)


@pytest.mark.parametrize(
    ("limit", "error", "message"),
    [
        (0, ValueError, "above 0"),
        (float("nan"), ValueError, "above 0"),
        ("1GB", TypeError, "number of bytes"),
        (True, TypeError, "number of bytes"),
        (1000, ValueError, "memory_limit is 1,000 bytes, but cpu needs at least"),
    ],
)
def test_bad_limits_are_refused(limit, error, message):
    with pytest.raises(error, match=message):
        sf.Index(np.ones((5, 3)), device="cpu", memory_limit=limit)


def test_a_halved_limit_comes_back_after_the_back_off(random, monkeypatch):
    monkeypatch.setattr(timing, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    data, device = random.random((30_000, 16), np.float32), small_device(5000)
    index = sf.Index(data, device=device)
    assert "streamed" in index.search(data[:5], 3).report.reason
    device.backend.room = 10**6
    assert "streamed" in index.search(data[:5], 3).report.reason
    clock.monotonic = lambda: timing.FIRST_BACKOFF_SECONDS
    result = index.search(data[:5], 3)
    answers.assert_identical(result, answers.nearest(data, data[:5], 3))
    assert "streamed" not in result.report.reason
