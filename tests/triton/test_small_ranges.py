"""The float32 bound of the kernel for small ranges, on data that breaks such bounds."""

import numpy as np
import pytest
from support import hard_cases
from support.answers import assert_identical, nearest
from support.devices import RIGS

import surefoot as sf
from surefoot._protocols.backend import CompileError
from surefoot._protocols.batches import Batch
from surefoot._protocols.metrics import metric_named

pytest.importorskip("triton")

INTERPRETED = ["finer_queries", "offset_ip"]


def _finer_queries(seed, rows, count):
    """float32 cannot hold the query on which the rows are centred."""
    data = (2**24 + 2 * np.arange(rows)).astype(np.float32)[:, None]
    return data, 2**24 + 40.9 - 7.35 * np.arange(count)[:, None] % 40, 1, "euclidean"


CASES = {**hard_cases.CASES, "finer_queries": _finer_queries}


def device_of(label):
    return next(rig for rig in RIGS if rig.label == label).device


def cases(label, names, marks=()):
    return [pytest.param(label, name, marks=marks) for name in names]


@pytest.mark.parametrize(
    ("label", "name"),
    cases("triton-interpreter", INTERPRETED)
    + cases("triton-gpu", [name for name in CASES if name[0] != "k"], pytest.mark.gpu),
)
def test_what_the_kernel_settles_is_exact(label, name):
    backend, (rows, count) = device_of(label).backend, (3000, 70) if "gpu" in label else (90, 3)
    data, queries, k, metric = CASES[name](0, rows, count)
    own = map(backend.place, (data, queries))
    found = backend.nearest_in_batch(*own, Batch.equal(1, rows, count), metric_named(metric), k)
    if found is None:
        assert rows * data.shape[1] > 1 << 18
        return
    assert len(found.unsettled) == count * (name == "huge_scale")
    settled = np.delete(np.arange(count), found.unsettled)
    got = [each.cpu().numpy()[settled] for each in found.nearest]
    expected = [each[settled] for each in nearest(data, queries, k, metric)]
    assert_identical(got, expected)


@pytest.fixture(params=["triton-interpreter", pytest.param("triton-gpu", marks=pytest.mark.gpu)])
def device(request):
    return device_of(request.param)


@pytest.mark.parametrize(("rows", "scale"), [(200, 1), (24, 1e18)])
def test_more_ties_than_a_list_holds_and_squares_beyond_float32(device, rows, scale):
    data = np.zeros((1, rows, 3), np.float32)
    data[0, :20] = (np.random.default_rng(0).random((20, 3)) + 5) * scale
    data[0, -2, 0] = 1e-5  # nearer to the last query, by less than float32 can be sure of
    queries = np.append(data[0, 19:21], np.eye(1, 3, dtype=np.float32), axis=0)
    result = sf.knn(data, queries[None], 3, device=device)
    assert_identical([each[0] for each in result], nearest(data[0], queries, 3))


def test_a_kernel_that_does_not_compile_gives_way(device, monkeypatch):
    def refuse(*_, **__):
        raise CompileError("no")

    monkeypatch.setattr("surefoot._backends.triton.small_ranges._uncompiled", set())
    monkeypatch.setattr("surefoot._backends.triton.small_ranges.Launcher", lambda: refuse)
    monkeypatch.setattr(device.backend._small_ranges, "_launch", refuse)
    data = np.float32([[[0], [1], [3]]])
    with pytest.warns(RuntimeWarning, match="slower way"):
        assert sf.knn(data, data[:, 2:], 2, device=device).ids.tolist() == [[[2, 1]]]


def test_a_kernel_must_first_agree_with_numpy(device, monkeypatch):
    module = "surefoot._backends.triton.small_ranges"
    monkeypatch.setattr(f"{module}._proven", set())
    monkeypatch.setattr(f"{module}.exact_keys", lambda *_: np.zeros(3))
    with pytest.raises(sf.DeviceFaultError, match="neighbours wrong"):
        sf.knn(np.eye(3, dtype=np.float32)[None], None, 2, device=device)


@pytest.mark.parametrize(
    ("metric", "name", "value"), [("chebyshev", "data", np.nan), ("cosine", "queries", np.inf)]
)
def test_a_bad_value_is_noticed(device, metric, name, value):
    given = {each: np.ones((1, 4, 3), np.float32) for each in ("data", "queries")}
    given[name][0, 3, 1] = value
    with pytest.raises(ValueError, match=rf"row 3 of {name}\[0\] holds"):
        sf.knn(**given, k=2, metric=metric, device=device)
