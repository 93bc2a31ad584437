"""Full-size products on a real GPU, through Triton and through wgpu."""

import numpy as np
import pytest
from support.product_faults import FAULTS, faulty
from support.products import BENCHES

import surefoot as sf

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::RuntimeWarning")]

TRITON, WGPU = (next(b for b in BENCHES if b.label == n) for n in ("triton-gpu", "wgpu-gpu"))
SIDE = 10_000


@pytest.fixture(scope="module")
def case():
    """Operands on the GPU, and their product in float64."""
    import torch

    where = TRITON.device.backend.card.device
    generator = torch.Generator(where).manual_seed(0)
    a, b = torch.randn(2, SIDE, SIDE, device=where, generator=generator)
    return a, b, a.double() @ b.double().T


def test_a_hundred_products_through_triton(case):
    a, b, exact = case
    plain = (a @ b.T - exact).norm()
    for _ in range(100):
        c, report = sf.matmul(a, b.T, return_report=True)
        assert (report.precision, report.device) == ("float16x3", TRITON.device.info.name)
        errors = c - exact
        assert errors.abs().max() < 1e-3 and errors.norm() <= plain


@pytest.mark.parametrize("quarter", range(4))
def test_a_hundred_products_through_wgpu(case, quarter):
    import torch

    a, b = case[0].cpu().numpy(), case[1].cpu().numpy()
    for _ in range(25):
        c = torch.from_numpy(WGPU.honest(a, b.T)).to(case[2].device)
        assert (c - case[2]).abs().max() < 1e-2


def test_host_arrays_through_triton(case):
    a, b, _ = case
    c = TRITON.honest(a.cpu().numpy(), b.cpu().numpy().T)
    assert (c == sf.matmul(a, b.T).cpu().numpy()).all()


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_repaired_at_full_size(case, fault):
    a, b, exact = case
    with pytest.warns(RuntimeWarning, match="repaired"):
        c = sf.matmul(a, b.T, faulty(TRITON.device, fault))
    assert (c - exact).abs().max() < 1e-2


def test_torchs_products_are_checked_on_the_gpu_and_its_tf32_setting_is_ignored(case, monkeypatch):
    import torch

    a, b, exact = case
    c = a @ b.T
    assert sf.check_product(a, b.T, c) == []
    assert sf.check_product(a.half(), b.half().T, a.half() @ b.half().T) == []
    assert sf.check_product(a.bfloat16(), b.bfloat16().T, a.bfloat16() @ b.bfloat16().T) == []
    c[5000, 7000] += 1
    assert [(t.rows.start, t.columns.start) for t in sf.check_product(a, b.T, c)] == [(4992, 6912)]
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert (sf.matmul(a, b.T, precision="ieee") - exact).abs().max() < 1e-2


def test_tensors_and_host_arrays_mix(case):
    a, b, exact = case[0][:300], case[1][:200].T, case[2][:300, :200]
    for device in ("auto", "cpu", WGPU.device):
        c = sf.matmul(a.cpu().numpy(), b, device)
        assert c.device == a.device and (c - exact).abs().max() < 1e-2
    out = a.new_zeros(200, 300).T
    assert sf.matmul(a, b, out=out) is out and (out - exact).abs().max() < 1e-2


def test_offsets_past_2_to_the_31_in_an_operand(case):
    import torch

    weights = 1 + torch.arange(33_000, device=case[0].device) % 7
    a = weights[:, None].float().repeat(1, 65_536)
    assert sf.matmul(a, a.new_ones(65_536)).equal(65_536 * weights.float())


def test_offsets_past_2_to_the_31_in_the_result(case):
    a = case[0].new_ones(46_400, 2)
    assert [float(value) for value in sf.matmul(a, a.T).aminmax()] == [2, 2]


@pytest.mark.parametrize("device", ["cpu", "triton", "wgpu"])
def test_offsets_past_2_to_the_31_on_the_host(device):
    device = {"cpu": "cpu", "triton": TRITON.device, "wgpu": WGPU.device}[device]
    weights = 1 + np.arange(33_000, dtype=np.float32) % 7
    a = np.empty((33_000, 65_536), np.float32)
    a[:] = weights[:, None]
    assert (sf.matmul(a, np.ones(65_536, np.float32), device) == 65_536 * weights).all()
    a = np.ones((46_400, 2), np.float32)
    c = sf.matmul(a, a.T, device)
    assert c.min() == c.max() == 2


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_ten_thousand_repeats_are_the_same(case, device):
    a, b = case[0].new_ones(1, 2045), case[0].new_ones(2045, 2051)
    if device == "cpu":
        a, b = a.cpu().numpy(), b.cpu().numpy()
    for _ in range(10_000):
        assert (sf.matmul(a, b, device) == 2045).all()
