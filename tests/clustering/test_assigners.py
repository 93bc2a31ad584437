"""k-means equals the plain model on every backend, and a backend's own kernels do the work.

With SUREFOOT_TEST_STAND_INS=1, the scans also run on every vendor's emulated matrix instruction.
"""

import math
import os

import numpy as np
import pytest
from support import cluster_models
from support.answers import assert_identical, nearest

import surefoot as sf
from surefoot._cluster.assignment import SearchedDataset
from surefoot._cluster.sums import ExactSums
from surefoot._protocols.assignment import AssignerBackend, means, terms
from surefoot._protocols.metrics import Measure

pytestmark = pytest.mark.filterwarnings("ignore:only .* clusters have rows")
METRICS = {Measure.SQUARED: "sqeuclidean", Measure.CHORD: "cosine"}


def assigner_for(rig, rows, weights=None, measure=Measure.SQUARED):
    backend = rig.device.backend
    assigner = isinstance(backend, AssignerBackend) and backend.assigner(rows, weights, measure)
    return assigner or pytest.skip("k-means goes through this backend's search")


def ordinary(rig):
    """Stand-ins for other vendors differ only in the scan, which one test can cover."""
    if rig.backend == "opencl" and not rig.gpu and rig.label != "opencl-pocl":
        pytest.skip("the same kernels run on opencl-pocl")
    return rig


def assert_assigns(assigner, rows, centres, measure=Measure.SQUARED):
    assigner.assign(centres)
    keys, labels = assigner.nearest()
    distances, ids = nearest(centres, rows, 1, METRICS[measure])
    scale = 2 if measure is Measure.CHORD else 1
    assert_identical((keys / scale, labels), (distances[:, 0], ids[:, 0]))
    return labels


def exact_totals(rows, weights, measure, labels, k):
    values = terms(rows, weights, measure)
    return np.array([[math.fsum(column) for column in values[labels == c].T] for c in range(k)])


def test_near_ties_copies_and_far_centres(rig, random):
    count, k = (3000, 700) if rig.gpu else (3 if rig.backend == "triton" else 300, 270)
    if not os.environ.get("SUREFOOT_TEST_STAND_INS"):
        ordinary(rig)
    dims = 40 if rig.backend == "triton" and rig.slow else 70
    rows = random.normal(size=(count, dims)).astype(np.float32)
    centres = random.normal(size=(k, dims)) * 0.3
    centres[-(9 if rig.slow else 200) :] = rows[0]
    centres[1::7] = centres[::7][: len(centres[1::7])] * (1 + 1e-9)
    assigner = assigner_for(rig, rows)
    assert_assigns(assigner, rows, centres)
    assert_assigns(assigner, rows, centres[:1])
    assert_assigns(assigner, rows, centres[:3] * [[1e100], [1e12], [1e40]])


@pytest.mark.parametrize(
    ("dims", "dtype", "measure"),
    [
        (2, np.float64, Measure.CHORD),
        (40, np.float32, Measure.SQUARED),
        (40, np.uint8, Measure.SQUARED),
    ],
)
def test_rounds_follow_the_specification(rig, random, dims, dtype, measure):
    count, k = (6, 3) if rig.slow else (1000, 150) if rig.gpu else (300, 30)
    rows = random.integers(1, 4, (count, dims)).astype(dtype)
    weights = random.choice([0, 1e-300, 0.1, 1, 7, 1e90], count)
    if rig.label == "triton-interpreter" and dims > 2:
        pytest.skip("one case is all that the interpreter has time for")
    if dtype is not np.uint8:
        rows *= random.choice([1, -1, 1 + 2.0**-23, 2.0**-53, 1e-20], rows.shape)
    elif rig.backend != "cpu" and not rig.gpu:
        pytest.skip("another type takes long to compile")
    assigner = assigner_for(ordinary(rig), rows, weights, measure)
    centres = rows[random.integers(count, size=k)].astype(np.float64)
    centres[-1] = centres[0]
    labels = assert_assigns(assigner, rows, centres, measure)
    for _ in range(2):
        totals = exact_totals(rows, weights, measure, labels, k)
        assert_identical([assigner.empty()], [np.flatnonzero(totals[:, -1] == 0)])
        moved, labels = np.array([5, 2]), labels.copy()
        labels[moved] = k - 1, 1
        assigner.relabel(moved, labels[moved])
        totals = exact_totals(rows, weights, measure, labels, k)
        assert_identical([ExactSums.of(assigner.digits()).rounded()], [totals])
        with np.errstate(all="ignore"):
            before, centres = centres, means(totals, centres, measure)
        assert assigner.update() == (before != centres).any()
        assert assigner.centres().tobytes() == centres.tobytes()
        labels = assigner.nearest().ids
        assert_identical([labels], [nearest(centres, rows, 1, METRICS[measure])[1][:, 0]])


def test_equals_the_model(rig, random, monkeypatch):
    count, k = (120, 6) if rig.slow else (300, 20)
    rows = random.integers(0, 3, (count, 40)).astype(np.float32)
    init = rows[random.integers(k // 2, size=k)]  # so that half the clusters start empty
    if rig.label == "triton-interpreter":
        pytest.skip("its kernels are held to the specification above")
    backend = ordinary(rig).device.backend
    if isinstance(backend, AssignerBackend) and backend.assigner(rows, None, Measure.SQUARED):
        monkeypatch.delattr(SearchedDataset, "_search")
    result = sf.kmeans(rows, k, init=init, iterations=3, device=rig.device)
    expected = cluster_models.kmeans(rows, init, 3)
    assert_identical(result, expected[:2])
    assert (result.inertia, result.iterations) == expected[2:]
    assert (result.report.device, result.report.faults) == (rig.device.name, 0)


@pytest.mark.parametrize(
    ("dims", "k", "metric"), [(384, 1100, "euclidean"), (3, 5, "cosine"), (700, 130, "cosine")]
)
def test_a_card_gives_the_cpus_bits(gpu_rig, random, dims, k, metric):
    rows = random.standard_normal((20_011, dims), np.float32) * random.random(dims, np.float32) ** 4
    ours, cpu = (
        sf.kmeans(rows, k, iterations=3, metric=metric, device=device)
        for device in (gpu_rig.device, "cpu")
    )
    assert_identical(ours, cpu)
    assert (ours.inertia, ours.report.faults, ours.report.fallbacks) == (cpu.inertia, 0, ())
