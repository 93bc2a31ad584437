"""The float32 bound of the kernel for small ranges, on data that breaks such bounds."""

import numpy as np
import pytest
from support.answers import assert_identical, nearest
from support.devices import RIGS
from support.hard_cases import CASES

import surefoot as sf
from surefoot._protocols.batches import Batch
from surefoot._protocols.metrics import metric_named

pytest.importorskip("triton")

INTERPRETED = ["lat_lon", "tiny_scale", "offset_ip", "zero_rows_cos", "below_float32"]
# Too many rows tie as float32 sees them, or float32 cannot hold their squares.
MAY_BE_UNSETTLED = {
    *("timestamp", "far_clusters", "duplicates", "all_equal", "outlier_row", "sentinels"),
    *("heavy_norms_ip", "offset_ip", "tiny_scale", "huge_scale", "zero_rows_cos", "far_queries"),
}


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
    own, measure = map(backend.place, (data, queries)), metric_named(metric).measure
    found = backend.nearest_in_batch(*own, Batch.equal(1, rows, count), measure, k)
    if found is None:
        assert rows * data.shape[1] > 1 << 18
        return
    assert name in MAY_BE_UNSETTLED or not len(found.unsettled)
    settled = np.delete(np.arange(count), found.unsettled)
    keys, ids = (each.cpu().numpy()[settled] for each in found.nearest)
    expected = [each[settled] for each in nearest(data, queries, k, metric)]
    assert_identical((metric_named(metric).distances(keys), ids), expected)


@pytest.fixture(params=["triton-interpreter", pytest.param("triton-gpu", marks=pytest.mark.gpu)])
def device(request):
    return device_of(request.param)


def test_queries_with_too_many_ties_are_answered_another_way(device):
    data = np.zeros((1, 300, 3), np.float32)
    data[0, :20] = np.random.default_rng(0).random((20, 3)) + 5
    result = sf.knn(data, data[:, 19:21], 3, device=device)
    assert_identical([each[0] for each in result], nearest(data[0], data[0, 19:21], 3))


@pytest.mark.parametrize(("metric", "value"), [("chebyshev", np.nan), ("cosine", np.inf)])
def test_a_bad_value_is_noticed(device, metric, value):
    data = np.ones((1, 5, 3), np.float32)
    bad = data.copy()
    bad[0, 3, 1] = value
    for arguments, name in (((bad, data), "data"), ((data, bad), "queries")):
        with pytest.raises(ValueError, match=rf"row 3 of {name}\[0\] holds"):
            sf.knn(*arguments, 2, metric, device)
