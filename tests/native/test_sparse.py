"""The formula that skips zeros gives the plain formula's bits."""

import numpy as np
import pytest
from support.answers import assert_identical, nearest, within

import surefoot as sf
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._backends.host import choose_kernel, kernel_names
from surefoot._devices import registry
from surefoot._devices.device import Device


def counts(random, rows, words, dims=1003):
    matrix = np.zeros((rows, dims), np.float32)
    matrix[np.arange(rows)[:, None], random.integers(dims, size=(rows, words))] = random.normal(
        size=(rows, words)
    )
    matrix[3] = 0
    return matrix


def forbid_the_plain_formula(monkeypatch):
    for name in ("nearest_of_all", "compare_all"):
        monkeypatch.setattr(type(choose_kernel()), name, None)


@pytest.mark.parametrize("kernel", kernel_names())
def test_every_metric(kernel, monkeypatch):
    random = np.random.default_rng(0)
    data, queries = counts(random, 250, 40), counts(random, 5, 12)
    allow = random.random(250) < 0.8
    device = Device(registry.cpu_info(), CpuBackend(kernel))
    forbid_the_plain_formula(monkeypatch)
    for metric in ("euclidean", "cosine", "inner_product", "manhattan", "chebyshev"):
        index = sf.Index(data, metric, device)
        expected = nearest(data[allow], queries, 150, metric, np.flatnonzero(allow))
        assert_identical(index.search(queries, 150, allow), expected)
        r = expected[0][0, 50]
        assert_identical(index.radius(queries, r), within(data, queries, r, metric))


@pytest.mark.parametrize("asked", [1, 35])
def test_rows_that_tie_at_a_product_of_zero_need_no_finer_copy(asked, monkeypatch):
    random = np.random.default_rng(1)
    data, queries = counts(random, 1200, 6), counts(random, 35, 2)[:asked]
    index = sf.Index(data, "cosine", "cpu")
    expected = nearest(data, queries, 20, "cosine")
    forbid_the_plain_formula(monkeypatch)
    assert_identical(index.search(queries, 20), expected)
    assert "float32" not in index._segments.snapshot.entries[0].segment._scanner.packed
