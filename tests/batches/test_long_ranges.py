"""Ranges that are narrowed in float32, split among threads, or cut to fit a workspace."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.devices import RIGS
from support.hard_cases import CASES
from support.ranges import check, ranges_of

import surefoot as sf
from surefoot._backends.host import kernel_names

RIG = {rig.label: rig for rig in RIGS}
CARDS = [pytest.param(label, marks=pytest.mark.gpu) for label in ("triton-gpu", "opencl-gpu")]
HARD = ["lat_lon", "zero_rows_cos", "offset_ip", "manhattan", "all_equal", "tiny_scale"]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    kernel=st.sampled_from(kernel_names()),
    metric=st.sampled_from(["sqeuclidean", "cosine", "inner_product", "manhattan", "chebyshev"]),
    dims=st.integers(1, 20) | st.sampled_from([128, 129]),
    k=st.sampled_from([1, 20, 33, 101]),
    count=st.sampled_from([71, 72, 136, 700, 2100]),
    levels=st.sampled_from([2, 1000]),
)
def test_the_native_core(kernel, metric, dims, k, count, levels):
    data = np.random.default_rng(dims).integers(levels, size=(count, dims)) * 0.1
    ranges = ranges_of(count, (4, 0, count), (1, 1, count - 1))
    with sf.configure(threads=3):
        check(RIG[f"cpu-{kernel}"], data, data[:5], ranges, k, metric)


@pytest.mark.parametrize("workspace", [None, 40_000])
@pytest.mark.parametrize("label", ["opencl-pocl", *CARDS])
def test_long_ranges_and_many_queries(label, workspace):
    data = np.random.default_rng(0).normal(size=(3000, 12)).round(1).astype(np.float32)
    data[2000:] = 0
    ranges = ranges_of(3000, (1, 1, 2999), (70, 5, 300), (1, 2991, 9), (1, 0, 0))
    check(RIG[label], data, data[1928:2001], ranges, 10, "sqeuclidean", workspace)


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize("label", CARDS)
def test_data_that_breaks_float32(label, name):
    data, queries, k, metric = CASES[name](0, 1000, 70)
    ranges = ranges_of(1000, (69, 3, 990), (1, 0, 20))
    check(RIG[label], data, queries, ranges, k, {"euclidean": "sqeuclidean"}.get(metric, metric))
