"""Hamming and Jaccard, on every backend."""

import numpy as np
import pytest
from support.answers import assert_identical
from support.bits import fingerprints
from support.devices import RIGS
from support.filtered import Model
from support.opencl_devices import STAND_INS

import surefoot as sf

METRICS = ["hamming", "jaccard"]
# Bits reach a GPU's kernels as ordinary bytes, so the emulated matrix units add nothing here.
_EMULATED = {f"opencl-{name}" for name in STAND_INS}
on_each_backend = pytest.mark.parametrize(
    "backend",
    [
        pytest.param(rig, id=rig.label, marks=[pytest.mark.gpu] * rig.gpu)
        for rig in RIGS
        if rig.label not in _EMULATED
    ],
)


def _problem(rig, metric):
    rng, bits = np.random.default_rng(0), 166 if rig.gpu or not rig.slow else 30
    rows = min(rig.rows, 1500 + 20_000 * rig.gpu)
    data = fingerprints(rng, rows, bits)
    queries = data[rng.choice(rows, min(rig.queries, 10 + 60 * rig.gpu))]
    queries[1::2] ^= rng.random(queries[1::2].shape) < 0.03
    if len(queries) > 4:
        queries[2], queries[3], queries[4] = False, True, np.arange(bits) == 5
    ids, groups = rng.permutation(2 * rows)[:rows], rng.integers(3, size=rows)
    groups[:2] = 7
    index = rig.index(data, metric, ids=ids, groups=groups)
    return index, Model(data, metric, ids, groups), queries, ids


@on_each_backend
@pytest.mark.parametrize("metric", METRICS)
def test_nearest_and_within(backend, metric):
    index, model, queries, _ = _problem(backend, metric)
    found = backend.ran(index.search(queries, 3), "rescue")
    assert_identical(found, model.search(queries, 3))
    r = float(np.median(found.distances[:, -1]))
    assert_identical(index.radius(queries, r), model.radius(queries, r))


@on_each_backend
@pytest.mark.parametrize("metric", METRICS)
def test_filters(backend, metric):
    index, model, queries, ids = _problem(backend, metric)
    named = np.resize([0, 7, 1, 2, 99], len(queries))
    filters = {"not_in_group": named, "allow": ids[len(ids) // 4 :]}
    found = backend.ran(index.search(queries, 3, **filters), "rescue")
    assert_identical(found, model.search(queries, 3, **filters))
    if backend.slow:
        return
    filters = {"in_group": named, "exclude": found.ids}
    assert_identical(index.search(queries, 3, **filters), model.search(queries, 3, **filters))
    r = float(np.median(found.distances[:, -1]))
    assert_identical(index.radius(queries, r, **filters), model.radius(queries, r, **filters))


@pytest.mark.parametrize("metric", METRICS)
def test_a_self_search_of_wide_rows(gpu_rig, metric):
    data = np.packbits(fingerprints(np.random.default_rng(0), 30_000, 1024), axis=1)
    found = gpu_rig.ran(gpu_rig.index(data, metric).search(None, 10))
    assert_identical(found, sf.knn(data, None, 10, metric, "cpu"))
