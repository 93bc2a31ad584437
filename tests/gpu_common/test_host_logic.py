"""The shared host logic, on a runtime and kernels in plain NumPy."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.numpy_gpu import NumpyKernels, NumpyRuntime

from surefoot._backends.gpu_common import speed
from surefoot._backends.gpu_common.backend import GpuBackend
from surefoot._backends.gpu_common.workspace import Workspace
from surefoot._errors import DeviceFaultError, OutOfMemoryError
from surefoot._protocols.bounds import choose_normalization, is_certified
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Request
from surefoot._util import timing
from surefoot._util.cache import cache_folder

DATA = np.random.default_rng(0).standard_normal((1500, 8), np.float32)
QUERIES = np.random.default_rng(1).standard_normal((20, 8), np.float32)
K, NO_CAP = 5, 1 << 40


def assert_exact(runtime, rate=1e9, allowed=None):
    backend = GpuBackend(runtime, NumpyKernels, lambda: speed.Rates(0, rate), discrete=False)
    store, centre = backend.store(DATA, range(len(DATA)), Measure.SQUARED, False), np.zeros(8)
    store.pack(choose_normalization(centre, False, store.compute_norms(centre)), "float32")
    prepared = store.prepare(QUERIES, "float32")
    request = Request(K, 256, 1.0, np.full(len(QUERIES), -np.inf, np.float32), allowed)
    found, certificate = store.rerank_nearest(prepared, store.shortlist(prepared, request), K)
    expected = store.compare_nearest(QUERIES, allowed, K)
    assert np.array_equal(found.ids, expected.ids) and np.array_equal(found.keys, expected.keys)
    assert is_certified(certificate.bounds, certificate.thresholds, certificate.terms, 8).all()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_it_imports_no_gpu_api():
    code = "import sys, surefoot._backends.gpu_common.backend; sys.exit('wgpu' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("allowed", [None, np.arange(len(DATA)) % 3 == 0], ids=["all", "filtered"])
def test_a_search_is_exact(allowed):
    assert_exact(NumpyRuntime(), allowed=allowed)


def test_rows_larger_than_a_binding_are_striped():
    assert_exact(NumpyRuntime(binding_bytes=DATA.nbytes // 2))


def test_a_slow_device_gets_short_submissions():
    runtime = NumpyRuntime()
    assert_exact(runtime, rate=2e7)
    costs = runtime.submitted_costs
    assert len(costs) > 10 and all(sum(each) <= 1 or len(each) == 1 for each in costs)


def test_a_dropped_submission_is_a_fault():
    runtime = NumpyRuntime()
    runtime.submit = lambda commands: None
    with pytest.raises(DeviceFaultError, match="did not finish"):
        assert_exact(runtime)


def test_memory_that_never_suffices_is_an_error_after_every_halving():
    runtime = NumpyRuntime()
    runtime.most_bytes = DATA.nbytes + 2048  # the rows fit, and their re-scan does not
    with pytest.raises(OutOfMemoryError, match="planted"):
        assert_exact(runtime)
    assert runtime.refusals == 5  # from 128 MB down to 8


def budget_at(seconds, clock, workspace, cap=NO_CAP):
    clock.now += seconds
    workspace.begin(cap)
    return workspace.budget


def test_a_halved_budget_comes_back_after_a_pause_that_doubles(clock):
    workspace, pause = Workspace(NumpyRuntime(), discrete=True), timing.FIRST_BACKOFF_SECONDS
    full = budget_at(0, clock, workspace)
    for pauses in (1, 2):
        assert workspace.shrink() and workspace.shrink()
        assert budget_at(pauses * pause - 1, clock, workspace) == full // 4
        assert budget_at(1, clock, workspace) == full
    budget_at(0, clock, workspace)  # the search before this one had enough memory
    assert workspace.shrink()
    assert budget_at(pause, clock, workspace) == full


def test_a_cap_lasts_for_one_search_and_a_release_restores_the_budget(clock):
    workspace = Workspace(NumpyRuntime(), discrete=True)
    full = budget_at(0, clock, workspace)
    assert workspace.shrink()
    assert budget_at(0, clock, workspace, cap=5 << 20) == 1 << 20
    assert budget_at(0, clock, workspace) == full // 2
    workspace.release()
    assert budget_at(0, clock, workspace) == full


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no XDG folders")
def test_the_cache_folder_and_its_overrides(monkeypatch, tmp_path):
    monkeypatch.delenv("SUREFOOT_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    usual = "Library/Caches" if sys.platform == "darwin" else ".cache"
    assert cache_folder() == tmp_path / usual / "surefoot"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "xdg" / "surefoot"
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(tmp_path / "own"))
    assert cache_folder() == tmp_path / "own"
