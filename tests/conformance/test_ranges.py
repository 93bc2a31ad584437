"""The formula over each query's own range of rows, asked of a store directly."""

import numpy as np
from support.ranges import check, ranges_of

CASES = [
    ("cosine", 2, 20),
    ("sqeuclidean", 3, 5),
    ("inner_product", 19, 1),
    ("manhattan", 9, 200),
    ("chebyshev", 5, 7),
]


def test_ties_and_short_empty_and_overlapping_ranges(rig):
    ranges = ranges_of(150, (5, 0, 70), (1, 150, 0), (1, 147, 3), (1, 60, 90), (1, 0, 1))
    if rig.label == "triton-interpreter":  # which takes seconds for each run of queries
        ranges = ranges_of(150, (8, 140, 9), (1, 150, 0))
    for metric, dims, k in CASES[:1] if rig.slow else CASES:
        values = (np.random.default_rng(0).integers(-1, 2, (159, dims)) * 0.3).astype(np.float32)
        check(rig, values[:150], values[150:], ranges, k, metric)
    check(rig, values[:150], values[:2], ranges_of(150, (2, 0, 0)), 3, metric)
