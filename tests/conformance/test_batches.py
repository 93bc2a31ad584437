"""Batches of problems: each equals the plain model of that problem alone."""

import numpy as np
from support.answers import assert_identical, nearest


def model(data, queries, k, metric):
    each = [None] * len(data) if queries is None else queries
    answers = [nearest(*problem, k, metric) for problem in zip(data, each, strict=True)]
    return [np.stack(column) for column in zip(*answers, strict=True)]


def test_heavy_ties_and_an_honest_report(rig):
    """A device without float64 must scan, as otherwise the host would do all the work."""
    on_host = rig.backend == "wgpu" or "no-float64" in rig.label
    shape = (5, 700, 3) if on_host else (2, 4, 3) if rig.slow else (5, 100, 3)
    data = (np.random.default_rng(0).integers(-4, 4, shape) * 0.3).astype(np.float32)
    queries = data[:, :6] if on_host else None
    result = rig.knn(data, queries, 3, path="scan" if on_host else "formula")
    assert_identical(result, model(data, queries, 3, "euclidean"))
    assert "on the host" not in result.report.reason
    if on_host:
        assert "on the host" in rig.knn(data[:, :5], None, 3, path="formula").report.reason
