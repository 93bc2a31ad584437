"""Right products are right, and are left alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.products import assert_right, honest_operands, normal

import surefoot as sf
from surefoot._util.blas_threads import blas_threads
from surefoot._util.settings import threads

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_honest_products_need_no_repair(bench):
    """The target is under 1% of 1,000. None is the standard here."""
    count, sides, inners = 1000, [1, 2, 7, 33, 64], [1, 2, 3, 17, 64, 257, 1000, 4099]
    if bench.rig.gpu:
        sides, inners = [1, 48, 144, 272], [16, 528, 1024, 4112]  # few, as each may compile
    elif bench.interpreted:
        count, inners = 25, inners[:-2]
    elif bench.rig.backend == "reference":  # whose products are the CPU backend's
        count = 50
    elif bench.rig.backend in ("wgpu", "opencl"):
        count, inners = 200, inners[:-1]

    def operands(seed):
        dtype = np.float64 if seed % 10 == 0 and bench.float64 else np.float32
        return tuple(honest_operands(seed, sides, inners, dtype))

    # At a card's sizes the operands and the oracle would take one core over a minute.
    with blas_threads(1), ThreadPoolExecutor(threads()) as pool:
        verdicts = [
            pool.submit(assert_right, bench.honest(a, b), a, b)
            for first in range(0, count, 25)
            for a, b in pool.map(operands, range(first, first + 25))
        ]
    for verdict in verdicts:
        verdict.result()


def test_small_products_on_the_cpu_have_numpys_bits():
    for seed in range(200):
        a, b = honest_operands(seed, [1, 7, 64], [1, 17, 256], [np.float32, np.float64][seed % 2])
        np.testing.assert_array_equal(sf.matmul(a, b), a @ b, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nan_and_infinity_propagate_as_in_numpy(bench, dtype):
    if dtype == np.float64 and not bench.float64:
        with pytest.raises(TypeError, match="has no float64"):
            bench.matmul(normal(1, 2, 2, dtype=dtype), normal(2, 2, 2))
        return
    a, b = normal(1, 2, 20, 30, dtype=dtype), normal(2, 30, 25, dtype=dtype)
    a[0, 1, 2], a[0, 3, 4], a[1, 5, 6], a[1, 5, 7] = np.nan, np.inf, np.inf, -np.inf
    b[4, 9], b[10, 11], b[12, 13] = 0, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = a @ b
    np.testing.assert_allclose(bench.honest(a, b), expected, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_overflow_and_underflow_are_no_faults(bench, dtype):
    dtype = dtype if bench.float64 or dtype == np.float16 else np.float32
    a, b = abs(normal(1, 20, 30, dtype=dtype)), abs(normal(2, 30, 25, dtype=dtype))
    root, eps = np.sqrt(np.finfo(dtype).max), np.finfo(dtype).eps
    a[:5] *= 2 * root
    b[:, :5] *= -2 * root
    a[-5:] /= 100 * root
    b[:, -5:] /= 100 * root
    c = bench.honest(a, b)
    assert (c[:5, :5] == -np.inf).all()
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(c, a @ b, rtol=30 * eps, atol=30 * np.finfo(dtype).tiny)


def test_subnormal_and_zero_operands_are_no_faults(bench):
    a, b = normal(1, 20, 30), normal(2, 30, 25)
    assert not bench.honest(a, 0 * b).any()
    assert not bench.honest(0 * a, b).any()
    tiny = np.float32(1e-41) * a
    assert abs(bench.honest(tiny, np.float32(1e30) * b)).max() < 1e-9  # a GPU may make it zero


def test_a_long_sum_of_equal_terms_is_no_fault(bench):
    inner = 3000 if bench.interpreted else 32_000
    a, b = np.full((3, inner), 0.1, np.float32), np.full((inner, 3), 0.7, np.float32)
    assert_right(bench.honest(a, b), a, b)
