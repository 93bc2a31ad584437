import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support.torch_faults import faulty_kernel, finite_error, nan_tile, normal, precision
from torch import nn

import surefoot as sf
import surefoot.torch
from surefoot._matmul import framework
from surefoot.torch import _cards, _checked, _products, checked

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FAULTS = [nan_tile, finite_error]


@pytest.fixture(autouse=True)
def cards_that_have_not_been_wrong(monkeypatch):
    monkeypatch.setattr(_cards, "_cards", {})


def repairing():
    return pytest.warns(RuntimeWarning, match="was wrong in .*and was repaired")


# The kernel that ends up making the product, and a call of a, b and a matrix of the result's shape.
CALLS = {
    "matmul": ("mm", lambda a, b, m: a[None] @ b),
    "wide": ("mm", lambda a, b, m: b.T @ a.T),
    "out": ("mm.out", lambda a, b, m: torch.mm(a, b, out=m)),
    "linear": ("addmm", lambda a, b, m: nn.functional.linear(a, b.T, m[0])),
    "no addend": ("addmm", lambda a, b, m: torch.addmm(m * torch.nan, a, b, beta=0)),
    "scaled": ("mm", lambda a, b, m: torch.addmm(m, a, b, beta=0.5, alpha=-2)),
    "in place": ("mm", lambda a, b, m: (m.addmm_(a, b), m)[1]),
    "added out": ("mm", lambda a, b, m: torch.addmm(m, a, b, out=m.new_empty(0))),
    "einsum": ("bmm", lambda a, b, m: torch.einsum("gik,gkj->gij", a[None], b[None])),
    "mask": ("bmm", lambda a, b, m: torch.baddbmm(m.where(m > 0, -torch.inf), a[None], b[None])),
    "addbmm": ("mm", lambda a, b, m: torch.addbmm(m, a.expand(2, -1, -1), b.expand(2, -1, -1))),
    "vector": ("mv", lambda a, b, m: a @ b[:, 0]),
    "addmv": ("mv", lambda a, b, m: torch.addmv(m[:, 0], a, b[:, 0])),
    "gelu": ("mm", lambda a, b, m: torch._addmm_activation(m[0], a, b, use_gelu=True)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_product_is_repaired(name, device):
    kernel, call = CALLS[name]
    a, b, m = (normal(*shape, device=device) for shape in ((70, 50), (50, 45), (70, 45)))
    expected = call(a, b, m.clone())
    for fault in FAULTS:
        with faulty_kernel(kernel, fault, [0], device), repairing(), checked(min_work=0) as counts:
            found = call(a, b, m.clone())
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-5)
        assert (counts.checked, counts.repaired) == (1, 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["float64", "tf32", "medium", "bfloat16", "float16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_every_precision_is_repaired(fault, name, device):
    with precision(name) as dtype:
        a, b = (normal(*shape, device=device, dtype=dtype) for shape in ((300, 90), (90, 140)))
        with faulty_kernel("mm", fault, [0], device), repairing(), checked(min_work=0):
            found = a @ b
    torch.testing.assert_close(found.double(), a.double() @ b.double(), atol=0.3, rtol=0)


def honest_operands(number, side, device, dtype):
    """Of signed, positive, equal, cancelling, sparse and unevenly scaled values in turn."""
    random = torch.Generator(device).manual_seed(number)
    rows, inner, columns = np.random.default_rng(number).integers(side // 8, side, 3).tolist()
    a, b = (torch.randn(n, inner, generator=random, device=device) for n in (rows, columns))
    a, b = [
        lambda: (a, b),
        lambda: (a.relu(), b.abs()),
        lambda: (a[:1, :1].expand_as(a), b[:1, :1].expand_as(b)),
        lambda: (a.abs() + 30, b - b.mean(1, keepdim=True)),
        lambda: (a * (a > 2), b),
        lambda: (a * (2 * a[:, :1]).exp(), b * b[:1].exp()),
        lambda: (a * 1e-3, b * 1e-4),
    ][number % 7]()
    return a.to(dtype), b.to(dtype)


def honest_products_raise_no_alarm(count, side, name, device):
    with precision(name) as dtype:
        for number in range(count):
            a, b = honest_operands(number, side, device, dtype)
            bias = b[:, 0] if number % 2 else None
            with checked(min_work=0) as counts:
                found = nn.functional.linear(a, b, bias)
            assert (counts.checked, counts.repaired) == (1, 0), number
            expected = nn.functional.linear(a, b, bias)  # where float16 overflows, it may be NaN
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["float32", "medium", "bfloat16", "float16"])
def test_honest_products_keep_their_bits(name):
    honest_products_raise_no_alarm(42, 200, name, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["float32", "tf32", "bfloat16", "float16"])
def test_a_thousand_honest_products_on_a_card(name):
    honest_products_raise_no_alarm(1000, 2048, name, "cuda")


@pytest.mark.parametrize("scale", [1e-4, 150])
def test_pieces_of_a_sum_may_leave_the_range_of_float16(scale):
    a, b = ((normal(*shape) * scale).half() for shape in ((70, 400), (400, 45)))
    pieces = (a[:, k : k + 8].float() @ b[k : k + 8].float() for k in range(0, 400, 8))
    total = sum(piece.half().float() for piece in pieces)
    with faulty_kernel("mm", lambda c: c.copy_(total), [0]), checked(min_work=0) as counts:
        a @ b
    assert (counts.checked, counts.repaired) == (1, 0)


def test_tf32_is_allowed_for_only_where_it_was_asked_for():
    def truncated(x):
        return (x.view(torch.int32) & -(1 << 13)).view(torch.float32).numpy()

    def in_tf32(c):
        c.copy_(torch.from_numpy(truncated(a) @ truncated(b).T))

    with faulty_kernel("mm", in_tf32, range(15)), checked(min_work=0) as counts:
        for number in range(14):
            a, b = honest_operands(number, 400, "cpu", torch.float32)
            with precision("tf32"):
                a @ b.T
        assert (counts.checked, counts.repaired) == (14, 0)
        a, b = normal(70, 50), normal(45, 50)
        with repairing():
            a @ b.T


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_that_stays_wrong_is_replaced_by_the_cpu(device):
    a, b = normal(70, 50, device=device), normal(50, 45, device=device)
    if card := _cards.card_of(a):  # as after its first repair, which its own kernel makes
        card.may_repair = False
    with (
        faulty_kernel("mm", nan_tile, [0], device),
        faulty_kernel("bmm", nan_tile, range(9), device),
        pytest.warns(RuntimeWarning, match="70 x 50 by 50 x 45 on .* repaired on the CPU"),
        checked(min_work=0),
    ):
        found = a @ b
    torch.testing.assert_close(found, a @ b, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", ["kernels", "autocast", "old torch"])
def test_the_backward_pass_is_repaired(way, device, monkeypatch):
    def gradient():
        with torch.autocast(device, torch.bfloat16, enabled=way == "autocast"):
            loss = (x @ weight).tanh().sum()
        return torch.autograd.grad(loss, weight)[0]

    monkeypatch.setattr(_checked, "_REDISPATCHES", way != "old torch")
    x, weight = normal(70, 50, device=device), normal(50, 45, device=device).requires_grad_()
    with faulty_kernel("mm", nan_tile, [1], device), repairing(), checked(min_work=0) as counts:
        found = gradient()
    torch.testing.assert_close(found, gradient(), atol=0.05 if way == "autocast" else 1e-4, rtol=0)
    assert (counts.checked, counts.repaired) == (2, 1)


@pytest.mark.gpu
def test_a_scaled_product_of_float16_is_repaired_and_does_not_overflow():
    a, b = (100 * normal(2, *shape, device="cuda").half() for shape in ((70, 50), (50, 45)))
    mask = normal(70, 45, device="cuda").half()
    expected = torch.baddbmm(mask, a, b, alpha=1e-4)
    with faulty_kernel("bmm.dtype", nan_tile, [0], "cuda"), repairing(), checked(min_work=0):
        found = torch.baddbmm(mask, a, b, alpha=1e-4)
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0.002)


@pytest.mark.gpu
def test_a_cuda_graph_is_left_unchecked():
    a, graph = normal(70, 70, device="cuda"), torch.cuda.CUDAGraph()
    with checked(min_work=0) as counts:
        expected = a @ a
        with pytest.warns(RuntimeWarning, match="CUDA graph"), torch.cuda.graph(graph):
            found = a @ a
        graph.replay()
        assert torch.equal(found, expected) and torch.equal(a @ a, expected)
    assert (counts.checked, counts.uncheckable) == (2, 1)


def test_the_layer_that_mps_computes_whole():
    x, weight, bias, grad = normal(2, 35, 50), normal(45, 50), normal(45), normal(2, 35, 45)
    right = [x @ weight.T + bias, grad @ weight, torch.einsum("gro,gri->oi", grad, x)]
    wrong, counts = [each.clone() for each in right], framework.ProductCounts()
    for each in wrong:
        finite_error(each)
    forward, backward = (each.make for each in _products.MPS_OPERATORS.values())
    with repairing():
        y = forward(_products.Call(lambda: wrong[0], (x, weight, bias), {}, [counts]))
        call = _products.Call(lambda: (*wrong[1:], None), (x, grad, weight, []), {}, [counts])
        torch.testing.assert_close([y, *backward(call)[:2]], right, atol=1e-4, rtol=0)
    assert counts.repaired == 3


def test_counts_of_nested_blocks_and_other_threads():
    a = normal(40, 40)
    with checked() as outer:
        with checked(min_work=40**3) as inner:
            a[1:] @ a
            thread = threading.Thread(target=torch.inference_mode()(lambda: a @ a))
            thread.start()
            thread.join()
            for x, y in ((a.long(), a.long()), (a.to_sparse(), a), (a / 0, a)):
                torch.mm(x, y)
            a.to("meta") @ a.to("meta")
        a @ a
    a @ a
    assert repr(inner) == "ProductCounts(checked=1, repaired=0, small=1, uncheckable=3)"
    assert outer.checked == 0 and outer.small >= 6
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")


def test_operands_that_torch_ignores_or_overwrites_are_not_checked():
    a, m = normal(40, 40), normal(1, 40, 40)[0]
    with checked(min_work=0) as counts:
        assert torch.equal(torch.addmm(m, a * torch.nan, a, alpha=0), m)
        torch.mm(a, m, out=a)
    assert (counts.checked, counts.uncheckable) == (0, 2)


def test_torchs_errors_and_bad_arguments():
    with checked(min_work=0), pytest.raises(RuntimeError, match="cannot be multiplied"):
        normal(3, 4) @ normal(5, 6)
    with pytest.raises(sf.SurefootError, match="min_work must be at least 0"), checked(min_work=-1):
        pass


TRAINING = """
import sys, threading, torch
torch.manual_seed(0)
layers = torch.nn.Linear(512, 512), torch.nn.Tanh(), torch.nn.Linear(512, 512)
model = torch.nn.Sequential(*layers).to(sys.argv[1])
x, y = torch.randn(2, 512, 512).to(sys.argv[1])
for _ in range(3):
    loss = (model(x) - y).square().mean()
    model.zero_grad()
    loss.backward()
    for parameter in model.parameters():
        parameter.data -= 5 * parameter.grad
    print(loss.item())
late = threading.Timer(0.05, lambda: x @ y)
late.start()
"""
FAULTY_MACHINE = """
import runpy, sys
from support.torch_faults import *
device = sys.argv[-1]
with faulty_kernel("addmm", finite_error, [1], device), faulty_kernel("mm", nan_tile, [4], device):
    runpy.run_module("surefoot.torch", run_name="__main__")
"""


@pytest.mark.parametrize("device", DEVICES)
def test_an_unedited_script_is_repaired(device, tmp_path, capsys, monkeypatch):
    script = tmp_path / "train.py"
    script.write_text(TRAINING)
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-c", FAULTY_MACHINE, script, device],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        check=True,
    )
    monkeypatch.setattr(sys, "argv", ["", device])
    exec(TRAINING + "late.join()", {})
    losses = [np.array(text.split(), float) for text in (done.stdout, capsys.readouterr().out)]
    np.testing.assert_allclose(*losses, rtol=2e-6)
    assert done.stderr.count("was repaired") == 2
    assert "surefoot: 16 matrix products checked, 2 repaired" in done.stderr


def test_a_compiled_function_is_checked():
    def function(a, b):
        c = (a @ b).tanh()
        torch._dynamo.graph_break()
        return c @ b.T

    a, b, compiled = normal(70, 50), normal(50, 45), torch.compile(function, backend="eager")
    with faulty_kernel("mm", nan_tile, [0]), repairing(), checked(min_work=0) as counts:
        found = compiled(a, b)
    torch.testing.assert_close(found, function(a, b), atol=1e-4, rtol=0)
    assert (counts.checked, counts.repaired) == (2, 1)


def test_a_lost_gradient_is_named():
    weight = normal(5, 4).requires_grad_()
    with pytest.warns(RuntimeWarning, match=r"use surefoot\.torch\.matmul"):
        sf.matmul(normal(3, 5), weight)
    with torch.no_grad():
        sf.matmul(normal(3, 5), weight)


@pytest.mark.parametrize(
    "shapes", [((3,), (3,)), ((3,), (2, 3, 1)), ((2, 1, 3, 3), (3, 2)), ((2, 1, 3, 3), (2, 3, 1))]
)
def test_matmul_has_torchs_values_and_derivatives(shapes):
    operands = [normal(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    torch.testing.assert_close(surefoot.torch.matmul(*operands).mul_(1), torch.matmul(*operands))
    options = {"fast_mode": True, "check_forward_ad": True}
    assert torch.autograd.gradcheck(surefoot.torch.matmul, operands, **options)
    assert torch.autograd.gradgradcheck(surefoot.torch.matmul, operands, fast_mode=True)


def test_matmul_keeps_no_operand_that_the_gradient_does_not_need():
    x, weight = normal(3, 5).requires_grad_(), normal(5, 4)
    hidden = x * 1
    product = surefoot.torch.matmul(hidden, weight)
    hidden.zero_()
    product.sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(1).expand(3, 5))


@pytest.mark.parametrize("device", DEVICES)
def test_matmul_keeps_types_and_maps(device):
    a, b = (normal(*s, device=device, dtype=torch.bfloat16) for s in ((6, 2, 4, 5), (5, 6, 3)))
    found, expected = (
        torch.vmap(torch.func.grad(lambda x, y, f=f: f(x, y).sum(), 1), (0, 1))(a, b)
        for f in (surefoot.torch.matmul, torch.matmul)
    )
    torch.testing.assert_close(found, expected)
    with pytest.raises(ValueError, match=r"b has shape \(3,\)"):
        surefoot.torch.matmul(a, b[0, 0])
