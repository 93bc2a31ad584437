"""What is particular to the Triton and WGSL kernels."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.products import BENCHES, assert_right, normal


def on(backend):
    chosen = [b for b in BENCHES if b.rig.backend == backend and b.tensors == (backend == "triton")]
    cases = [pytest.param(b, id=b.label, marks=[pytest.mark.gpu] * b.rig.gpu) for b in chosen]
    return pytest.mark.parametrize("card", cases)


@pytest.fixture(autouse=True)
def small_products_are_split(request, monkeypatch):
    if "card" in request.fixturenames and request.getfixturevalue("card").tensors:
        monkeypatch.setattr("surefoot._backends.triton.product_tuning.SPLIT_FROM_WORK", 0)


def relative_error(c, a, b):
    exact = a.astype(float) @ b.astype(float)
    return np.linalg.norm((c - exact) / abs(exact).max(axis=-1, keepdims=True)) / np.sqrt(c.size)


@on("triton")
def test_the_split_keeps_float32s_accuracy_at_any_scale_of_rows_and_columns(card):
    random = np.random.default_rng(0)
    a = (normal(1, 2, 130, 515) * 10 ** random.uniform(-30, 15, (2, 130, 1))).astype(np.float32)
    b = (normal(2, 515, 128) * 10 ** random.uniform(0, 15, 128)).astype(np.float32)
    a[0, 5], b[:, 7] = 0, 0
    c, report = card.matmul(a, b)
    assert (report.precision, report.repairs) == ("float16x3", 0)
    assert_right(c, a, b)
    assert relative_error(c[1], a[1], b) < 1e-7


def faint_terms_matter(a, b):
    a[:, 0], b[0] = 1e12, 0


def selects_faint_values(a, b):
    a[:] = np.eye(*a.shape)
    b[3, 4] = 1.2345678e-9


def too_small_to_scale(a, b):
    a[3] *= 1e-36
    b *= 1e10


@on("triton")
@pytest.mark.parametrize("change", [faint_terms_matter, selects_faint_values, too_small_to_scale])
def test_data_that_the_split_cannot_hold_takes_the_plain_product(card, change):
    a, b = 1 + abs(normal(1, 128, 512)), normal(2, 512, 128)
    change(a, b)
    c, report = card.matmul(a, b, check=False)
    assert report.precision == "float32"
    assert_right(c, a, b)


@on("triton")
def test_infinity_is_not_split(card):
    a, b = normal(1, 128, 512), abs(normal(2, 512, 128))
    a[3, 4] = np.inf
    c = card.honest(a, b)
    assert (c[3] == np.inf).all() and np.isfinite(np.delete(c, 3, 0)).all()


@on("triton")
def test_ieee_keeps_every_bit(card):
    a = normal(1, 128, 512)
    c, report = card.matmul(a, np.eye(512, 128, dtype=np.float32), precision="ieee")
    assert report.precision == "float32" and (c == a[:, :128]).all()


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942", "gfx1100"])
def test_the_triton_kernels_compile_to_matrix_instructions_and_no_tf32(target):
    script = Path(__file__).with_name("compile_product_kernels.py")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    pytest.importorskip("triton", reason="triton is not installed")
    command = [sys.executable, script, target, *["bfloat16", "float32"] * (target == "gfx1100")]
    done = subprocess.run(command, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@on("wgpu")
@pytest.mark.parametrize("work", [1, 2 * 128**3, 4 * 128**3, 13 * 128**3])
def test_wgsl_submissions_of_any_size_cover_the_product(card, work, monkeypatch):
    multiplier = card.device.backend.multiplier()
    monkeypatch.setattr(type(multiplier), "_work", property(lambda _: work, lambda *_: None), False)
    a, b = normal(1, 3, 200, 20), normal(2, 3, 20, 260)
    assert_right(card.honest(a, b, check=False), a, b)


@on("wgpu")
def test_work_that_a_wgpu_device_drops_shows_as_nan_and_is_repaired(card, monkeypatch):
    multiplier, a, b = card.device.backend.multiplier(), normal(1, 20, 30), normal(2, 30, 9)
    run, dropped = multiplier._run, iter([True, True, False])
    monkeypatch.setattr(multiplier, "_run", lambda *part: next(dropped) or run(*part))
    assert np.isnan(card.matmul(a, b, check=False)[0]).all()
    with pytest.warns(RuntimeWarning, match="repaired"):
        assert_right(card.matmul(a, b)[0], a, b)


@on("wgpu")
def test_the_wgsl_kernel_reads_and_writes_views_of_buffers(card):
    from surefoot._backends.wgpu.product import Matrices, product_dispatch

    runtime, x = card.device.backend.runtime, normal(1, 40, 50)
    source, target = runtime.upload(x), runtime.upload(np.full((30, 20), 7, np.float32))
    a, b = Matrices(source, 51, 0, 100, 2), Matrices(source, 3, 0, 1, 50)
    c = Matrices(target, 21, 0, 1, 20)
    runtime.submit([product_dispatch(runtime, a, b, c, (1, 11, 19, 23))])
    written = runtime.download(target, np.float32, 600).reshape(30, 20)
    assert_right(written[1:24, 1:12].T, x[1:23:2, 1:39:2], x[:23, 3:22].T)
    assert (written == 7).sum() == 600 - 11 * 23
