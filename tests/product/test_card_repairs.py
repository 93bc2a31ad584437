"""Products that a card checks and repairs by itself, in Triton's interpreter and on a GPU."""

import contextlib
import warnings

import pytest
import torch
from support.devices import RIGS
from support.torch_faults import faulty_kernel, finite_error, nan_tile, normal, precision
from torch import nn

import surefoot as sf
from surefoot._matmul import framework, recompute
from surefoot._matmul.fused import FusedChecks
from surefoot.torch import _cards, checked

ON_A_GPU = pytest.mark.gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_A_GPU)])
def device(request, monkeypatch):
    """One that has not been wrong yet."""
    monkeypatch.setattr(_cards, "_cards", {})
    if request.param == "cpu":
        pytest.importorskip("triton", reason="triton is not installed")
        backend = next(rig for rig in RIGS if rig.label == "triton-interpreter").device.backend
        monkeypatch.setattr(backend.card, "processors", 2)  # so that sums are cut into pieces
        monkeypatch.setattr(_cards, "_checks_for", lambda _: _cards.fused_checks_of(backend))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(invalid value|overflow) encountered")
        yield request.param


@contextlib.contextmanager
def no_wait(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def spoil_last_entry(c):
    c.view(-1)[-1:].add_(200)


# The kernel, the operands' shapes, the call, and where the last entry is.
LAYOUTS = {
    "wide": ("mm", [(20, 40), (140, 40)], lambda a, b: a @ b.T, "rows 0:20, columns 128:140"),
    "layer": ("addmm", [(30, 150), (20, 150), (20,)], nn.functional.linear, "columns 0:20"),
    "batch": ("bmm", [(2, 40, 9), (2, 40, 7)], lambda a, b: a.mT @ b, "matrices 1:2, rows 0:9"),
    "vector": ("mv", [(30, 40), (40,)], torch.mv, "30 x 40 by 40 x 1 .* rows 0:30, columns 0:1"),
}


def repairs_before_any_use(layout, name, device):
    kernel, shapes, call, where = LAYOUTS[layout]
    with precision(name) as dtype:
        operands = [normal(*shape, device=device, dtype=dtype) for shape in shapes]
        if device == "cuda":  # the kernels prove themselves first, which takes a wait
            with checked(min_work=0):
                call(*operands)
        with (
            faulty_kernel(kernel, spoil_last_entry, [0], device),
            pytest.warns(RuntimeWarning, match=f"{where}.*, and was repaired$"),
            checked(min_work=0) as counts,
        ):
            with no_wait(device):
                used = call(*operands).clone()
            assert counts.tally["repaired"] == 0 and counts.repaired == counts.checked == 1
    expected = call(*(x.double() for x in operands))
    torch.testing.assert_close(used.double(), expected, atol=0.02, rtol=0.01)
    assert not _cards.card_of(used).may_repair


@pytest.mark.parametrize("name", ["float16", "float32"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_product_is_repaired_before_it_is_used_and_without_a_wait(layout, name, device):
    repairs_before_any_use(layout, name, device)


@ON_A_GPU
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("layout", ["wide", "layer"])
@pytest.mark.parametrize("name", ["bfloat16", "tf32"])
def test_so_it_is_in_the_other_precisions(name, layout, device):
    repairs_before_any_use(layout, name, device)


def test_the_card_finds_as_small_an_error_in_float32_as_the_host(device):
    a, b = normal(20, 300, device=device), normal(300, 9, device=device)
    sizes, unit = (a[-1].abs() @ b[:, -1].abs()).item(), 2.0**-24
    # More than its partial sums explain, and less than the worst order could give.
    error = 400 * unit * sizes
    for fused in (True, False):
        if not fused:
            _cards._cards[a.device] = None
        with (
            faulty_kernel("mm", lambda c: c[-1, -1:].add_(error), [0], device),
            pytest.warns(RuntimeWarning, match="was repaired"),
            checked(min_work=0),
        ):
            found = a @ b
        torch.testing.assert_close(found.double(), a.double() @ b.double(), atol=error / 9, rtol=0)


@pytest.mark.parametrize("lanes", [1, 2])
def test_the_rounding_of_equal_terms_is_left_alone_and_then_waited_for(lanes, device):
    def in_lanes(c):
        """With alternating signs, two lanes each round a long sum that one would cancel."""
        sums = (a[0] * b[:, 0]).cpu().numpy().reshape(-1, lanes).cumsum(0, "f")
        c.fill_(float(sums[-1].sum()))

    a = torch.ones(2 + lanes, 600, device=device)  # a layout that has not been flagged yet
    b = torch.full((600, 3), 1 + 2**-17, device=device)
    b[1::2] -= 2 * (lanes - 1)
    with faulty_kernel("mm", in_lanes, [0, 1], device), checked(min_work=0) as counts:
        on_the_card = a @ b
        assert counts.tally["checked"] == 0 and counts.checked == 1
        on_the_host = a @ b
        assert counts.tally["checked"] == 2
    assert counts.repaired == 0 and torch.equal(on_the_card, on_the_host)


def halves(device, *shapes):
    return (normal(*shape, device=device, dtype=torch.float16) for shape in shapes)


def test_a_card_that_has_been_wrong_is_waited_for(device):
    a, b = halves(device, (30, 40), (40, 20))
    with faulty_kernel("mm", nan_tile, [0, 1], device), checked(min_work=0) as counts:
        a @ b
        if device == "cuda":
            torch.cuda.synchronize()
        with (
            faulty_kernel("bmm", nan_tile, range(9), device),
            pytest.warns(RuntimeWarning) as caught,
        ):
            found = a @ b
    told = [str(each.message).partition(", and ")[2] for each in caught]
    assert list(filter(None, told)) == ["was repaired", "was repaired on the CPU"]
    assert counts.repaired == 2 and found.isfinite().all()


def test_a_repair_that_fails_the_check_is_an_error(device, monkeypatch):
    from surefoot._backends.triton.check import TritonCheck

    def faulty_projections(*arguments):
        stream, work = project(*arguments)
        work[-64 * 32 :] += 1000
        return stream, work

    a, b = halves(device, (30, 40), (40, 20))
    project, rounding = TritonCheck._project, framework.rounding_of("float16")
    _cards.card_of(a).checks.plan(a, b, a @ b, None, rounding, repairs=True)
    monkeypatch.setattr(TritonCheck, "_project", faulty_projections)
    with (
        pytest.raises(sf.SurefootError, match="and so was its repair"),
        faulty_kernel("mm", finite_error, [0], device),
        checked(min_work=0) as counts,
    ):
        a @ b
    assert counts.repaired == 0


def test_overflow_and_operands_that_are_not_finite_are_left_alone(device):
    a, b = halves(device, (30, 40), (40, 20))
    spoilt = a.clone()
    spoilt[3, 4] = torch.inf
    for x, y, outcome in [(a * 200, b * 200, (1, 0)), (spoilt, b, (0, 1))]:
        with checked(min_work=0) as counts:
            found = x @ y
        torch.testing.assert_close(found, x @ y, rtol=0, atol=0, equal_nan=True)
        assert not found.isfinite().all()
        assert (counts.checked, counts.uncheckable, counts.repaired) == (*outcome, 0)


@pytest.mark.parametrize("fused", [True, False])
def test_neither_a_large_column_nor_the_bias_of_a_dead_one_hides_an_error(fused, device):
    a, weight, bias = halves(device, (30, 40), (20, 40), (20,))
    weight[0] *= 1000
    weight[1] *= 1e-5
    weight[2], bias[2] = 0, 0
    if not fused:
        _cards._cards[a.device] = None
    with (
        faulty_kernel("addmm", lambda c: c[-1, -1:].add_(0.5), [0], device),
        pytest.warns(RuntimeWarning, match="was repaired"),
        checked(min_work=0),
    ):
        nn.functional.linear(a, weight, bias)


def test_kernels_that_see_no_error_are_not_used(device, monkeypatch):
    from surefoot._backends.triton.check import TritonCheck

    a, b = halves(device, (30, 40), (40, 20))
    _cards.card_of(a).checks = FusedChecks(_cards.card_of(a).checks._multiplier)
    monkeypatch.setattr(TritonCheck, "passes", lambda *_: True)
    with (
        faulty_kernel("mm", nan_tile, [0], device),
        pytest.warns(RuntimeWarning, match="was repaired"),
        pytest.warns(RuntimeWarning, match="failed a test with a known answer"),
        checked(min_work=0),
    ):
        assert (a @ b).isfinite().all()


@pytest.mark.parametrize(
    "formats", [("float32",), ("float32", "tf32"), ("bfloat16",), ("float16",)]
)
def test_the_kernels_bound_is_the_hosts(formats):
    x, y = (normal(*shape).double().numpy() for shape in ((5, 300), (300, 7)))
    rounding = framework.rounding_of(*formats)
    bound = recompute.entry_bound(rounding, 300)
    allowed = bound.most_of_sizes * (abs(x) @ abs(y)) + bound.of_value * abs(x @ y) + bound.constant
    assert recompute._wrong(x, y, x @ y + 1.01 * allowed, rounding).all()
    allowed -= (bound.most_of_sizes - bound.of_sizes) * (abs(x) @ abs(y))
    assert not recompute._wrong(x, y, x @ y + 0.99 * allowed, rounding).any()
