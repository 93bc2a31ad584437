"""The scan that comes between int8 and float32 on x86."""

import numpy as np
import pytest
from support.answers import assert_identical, nearest

import surefoot as sf
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._backends.host import choose_kernel, kernel_names
from surefoot._devices import registry
from surefoot._devices.device import Device


@pytest.mark.parametrize(
    "kernel", [name for name in kernel_names() if choose_kernel(name).has_int16]
)
def test_bytes_that_differ_by_little_need_no_float_scan(kernel):
    """As in the flat parts of a photo: a few shades, each with many rows one or two apart."""
    random = np.random.default_rng(0)
    shades = random.choice([2, 60, 130, 190, 253], (6020, 1))
    rows = (shades + random.integers(-2, 3, (6020, 75))).astype(np.uint8)
    data, queries, backend = rows[:6000], rows[6000:], CpuBackend(kernel)
    found = sf.knn(data, queries, 5, device=Device(registry.cpu_info(), backend))
    assert_identical(found, nearest(data, queries, 5))
    assert found.report.precision == ("int16" if backend.kernel.narrow_sums else "int8")
