"""Batches of problems: each equals the plain model of that problem alone."""

import numpy as np
from support.answers import assert_identical, nearest

import surefoot as sf


def model(data, queries, k, metric):
    each = [None] * len(data) if queries is None else queries
    answers = [nearest(*problem, k, metric) for problem in zip(data, each, strict=True)]
    return [np.stack(column) for column in zip(*answers, strict=True)]


def check(rig, data, queries, k, metric="euclidean"):
    result = sf.knn(data, queries, k, metric, rig.device)
    assert_identical(result, model(data, queries, k, metric))
    assert result.report.device == rig.device.name
    rig.paths_checked += 1
    return result.report


def test_small_problems_with_heavy_ties(rig):
    data = (np.random.default_rng(0).integers(-1, 2, (3, 14, 3)) * 0.3).astype(np.float32)
    check(rig, data, None, 5)


def test_a_device_without_float64_scans(rig):
    problems, rows = (2, 70) if rig.slow else (5, 700)
    values = np.random.default_rng(0).random((problems, rows + 9, 3), np.float32)
    report = check(rig, values[:, 9:], values[:, :9], 4)
    on_host = rig.backend == "wgpu" or "no-float64" in rig.label
    assert (report.precision != "float64" or "on the host" in report.reason) == on_host
    assert rig.slow or "on the host" not in report.reason
