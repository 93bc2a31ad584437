"""k-means' rounds in each kernel of the native core."""

import math
from fractions import Fraction

import numpy as np
import pytest
import surefoot._native as _native
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import assert_identical

from surefoot._backends.cpu.backend import CpuBackend
from surefoot._backends.host import kernel_names
from surefoot._protocols.assignment import DIGIT_BITS, digit_exponent, means, terms
from surefoot._protocols.metrics import Measure


@pytest.mark.parametrize("kernel", kernel_names())
@pytest.mark.parametrize(
    ("dims", "k", "spread", "precision"),
    [(2, 30, 0, "float32"), (3, 2100, 0, "float32"), (40, 70, 0, "int8"), (40, 70, 1e6, "float32")],
)
def test_rounds_of_k_means_give_the_formulas_labels(kernel, dims, k, spread, precision):
    """Later rounds skip rows by their bounds. Two far groups are too fine for int8."""
    random = np.random.default_rng(dims)
    rows = random.integers(-20, 20, (3000, dims)) + spread * random.choice([-1, 1], (3000, 1))
    assigner = CpuBackend(kernel).assigner(rows, None, Measure.SQUARED)
    assigner.assign(rows[:k])
    for _ in range(3 if k > 1000 else 12):
        centres = CpuBackend(kernel).store(assigner.centres(), range(k), Measure.SQUARED, False)
        keys, labels = centres.compare_nearest(rows, None, 1)
        assert_identical(assigner.nearest(), (keys[:, 0], labels[:, 0]))
        assigner.relabel(np.array([7]), np.array([1]))
        assigner.update()
    assert assigner.precision == precision


@pytest.mark.parametrize(("k", "dims", "cores"), [(3, 100, 1), (3, 100, 4), (400, 100, 4)])
def test_sums_are_exact_on_any_threads(k, dims, cores, monkeypatch):
    monkeypatch.setattr("surefoot._backends.cpu.assigner.threads", lambda: cores)
    random = np.random.default_rng(k)
    rows = random.normal(size=(3000, dims)) * 2.0 ** random.integers(-40, 40, (3000, 1))
    rows[:, 0] = random.integers(-5, 5, 3000) * 5e-324
    weights = random.choice([0, 0.1, 1, 3], 3000)
    assigner = CpuBackend().assigner(rows, weights, Measure.SQUARED)
    assigner.assign(rows[:k])
    assigner.update()
    before, labels = assigner.centres(), assigner.nearest().ids
    assigner.update()
    values = terms(rows, weights, Measure.SQUARED)
    totals = np.array([list(map(math.fsum, values[labels == c].T.tolist())) for c in range(k)])
    assert_identical([assigner.centres()], [means(totals, before, Measure.SQUARED)])


DIGITS = st.one_of(
    st.integers(-(2**62), 2**62),
    st.builds(lambda bit, step: (1 << bit) + step, st.integers(0, 61), st.integers(-1, 1)),
    st.integers(-1, 1),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(DIGITS, min_size=1, max_size=5), st.integers(-1060, 700))
def test_digits_round_to_the_nearest_float64(digits, bit):
    lowest = digit_exponent(bit)
    exact = sum(digit * Fraction(2) ** (lowest + p * DIGIT_BITS) for p, digit in enumerate(digits))
    planes = np.array(digits, np.int64).reshape(-1, 1, 1)
    assert _native.round_digits(lowest, planes, 1).item() == float(exact)
