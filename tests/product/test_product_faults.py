"""A faulty device gives a repaired product or an error."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import product_faults as faults
from support.product_faults import ALWAYS, FAULTS, faulty
from support.products import assert_right, normal

import surefoot as sf
from surefoot._devices import registry, selection
from surefoot._devices.device import Device
from surefoot._errors import DeviceFaultError, OutOfMemoryError
from surefoot._matmul import freivalds, whole
from surefoot._matmul.runner import REPAIRS

A, B = normal(1, 70, 90), normal(2, 90, 60)


def repaired(call, *arguments, **options):
    with pytest.warns(RuntimeWarning, match="wrong and was repaired") as caught:
        result = call(*arguments, **options)
    assert len(caught) == 1
    return result


@pytest.fixture
def automatic(monkeypatch):
    """Makes "auto" choose a stand-in for a GPU."""

    def choose(*arguments, **options):
        cpu = registry.open_device("reference")
        card = faulty(
            Device(replace(cpu.info, name="card", kind="discrete"), cpu.backend),
            *arguments,
            **options,
        )
        monkeypatch.setattr(selection, "worth_a_gpu", lambda *_: True)
        monkeypatch.setattr(whole, "SMALL_SIDE", 0)
        monkeypatch.setattr(registry, "open_best", lambda unless=(), **_: None if unless else card)
        monkeypatch.setattr(registry, "aliases", lambda info: [])
        return card

    return choose


@pytest.fixture
def quick_examination(bench, monkeypatch):
    """The kernels still flag a product, but the interpreter is spared the second look at it."""
    if bench.interpreted and bench.tensors:
        multiplier = bench.device.backend.multiplier()
        monkeypatch.setattr(multiplier, "project", lambda x, vectors: x @ vectors)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_small_product_on_the_cpu_is_repaired(dtype, fault, monkeypatch):
    def once_wrong(a, b, out):
        monkeypatch.setattr(np, "matmul", matmul)
        fault(matmul(a, b, out), len(b))

    matmul, a, b = np.matmul, A.astype(dtype), B.astype(dtype)
    assert freivalds.small_product_passes(a, b, a @ b)
    monkeypatch.setattr(np, "matmul", once_wrong)
    assert_right(repaired(sf.matmul, a, b), a, b)


@pytest.mark.usefixtures("quick_examination")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_and_repaired(bench, fault):
    c, report = repaired(bench.matmul, A, B, faulty(bench.device, fault))
    assert (report.device, report.repairs) == (bench.device.info.name, 1)
    assert_right(c, A, B)


@pytest.mark.usefixtures("quick_examination")
@pytest.mark.parametrize("fault", [faults.one_nan, faults.zeroed_tile, faults.flipped_bit])
def test_a_named_device_that_always_fails_raises_and_writes_nothing(bench, fault):
    a, b, out = A.copy(), B.copy(), np.full((70, 60), 7, np.float32)
    device = faulty(bench.device, fault, ALWAYS)
    with pytest.raises(DeviceFaultError, match=f"{device.info.name} made a wrong matrix product"):
        bench.matmul(a, b, device, out=out)
    assert len(device.backend.calls) == 1 + REPAIRS
    assert (a == A).all() and (b == B).all() and (out == 7).all()


@pytest.mark.parametrize("fault", FAULTS)
def test_auto_leaves_a_device_that_always_fails(automatic, fault):
    automatic(fault, ALWAYS)
    with pytest.warns(RuntimeWarning, match="going on with cpu") as caught:
        c, report = sf.matmul(A, B, return_report=True)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert (report.device, report.repairs) == ("cpu", 1 + REPAIRS)
    assert "card made a wrong matrix product" in report.reason
    assert_right(c, A, B)


def test_the_cpu_is_checked_too_when_it_is_the_last_resort(automatic, monkeypatch):
    automatic(faults.one_nan, ALWAYS)
    cpu = faulty(registry.open_cpu(), faults.zeroed_row, ALWAYS)
    monkeypatch.setattr(registry, "open_cpu", lambda: cpu)
    with pytest.raises(DeviceFaultError, match="cpu made a wrong"):
        sf.matmul(A, B)


def test_a_lost_device_keeps_its_finished_tiles(automatic, monkeypatch):
    def lose_the_third(c, inner):
        if len(card.backend.calls) == 3:
            raise sf.DeviceLostError("unplugged")

    card, cpu = (
        automatic(lose_the_third, ALWAYS, tile_bytes=4 * 128 * 128),
        faulty(registry.open_cpu()),
    )
    monkeypatch.setattr(registry, "open_cpu", lambda: cpu)
    a, b = normal(1, 256, 20), normal(2, 20, 256)
    with pytest.warns(RuntimeWarning, match="card failed: unplugged"):
        assert_right(sf.matmul(a, b), a, b)
    assert sum(rows * columns for _, rows, _, columns in cpu.backend.calls) == 2 * 128 * 128


def test_auto_takes_float64_to_the_cpu_if_the_gpu_has_none(automatic):
    automatic(float64=False)
    c, report = sf.matmul(A.astype(float), B, return_report=True)
    assert (report.device, report.reason) == ("cpu", "card has no float64")
    assert_right(c, A.astype(float), B)


@pytest.mark.parametrize("shape", [(600, 500), (500, 600)])
def test_only_the_bad_tile_is_made_again(shape):
    def spoil(c, inner):
        c[300, 200] += 1

    a, b, device = (
        normal(1, 3, shape[0], 40),
        normal(2, 3, 40, shape[1]),
        faulty(registry.open_cpu(), spoil),
    )
    with pytest.warns(RuntimeWarning, match="matrices 2:3, rows 256:384, columns 128:256"):
        assert_right(sf.matmul(a, b, device), a, b)
    assert device.backend.calls[1:] == [(1, 128, 40, 128)]


def test_many_repairs_warn_once_and_are_all_counted():
    def every_other(c, inner):
        if len(device.backend.calls) % 2:
            faults.one_nan(c, inner)

    device = faulty(registry.open_cpu(), every_other, ALWAYS, tile_bytes=4 * 128 * 128)
    a, b = normal(1, 256, 256), normal(2, 256, 256)
    c, report = repaired(sf.matmul, a, b, device, return_report=True)
    assert report.repairs == 8
    assert_right(c, a, b)


def test_every_check_draws_new_vectors(monkeypatch):
    monkeypatch.undo()
    seeds, draw = [], freivalds.fresh_seed
    monkeypatch.setattr(freivalds, "fresh_seed", lambda: seeds.append(draw()) or seeds[-1])
    repaired(sf.matmul, A, B, faulty(registry.open_cpu(), faults.one_nan, times=2))
    assert len(set(seeds)) == len(seeds) >= 3


def test_without_the_check_a_fault_comes_through():
    c, report = sf.matmul(
        A, B, faulty(registry.open_cpu(), faults.one_nan), check=False, return_report=True
    )
    assert np.isnan(c[-1, -1]) and not report.checked


def test_a_failure_leaves_an_operand_that_is_also_out_untouched():
    def fail_late(c, inner):
        if len(device.backend.calls) > 4:
            faults.all_zeros(c, inner)

    a = normal(1, 256, 256)
    before, device = (
        a.copy(),
        faulty(registry.open_cpu(), fail_late, ALWAYS, tile_bytes=4 * 128 * 128),
    )
    with pytest.raises(DeviceFaultError):
        sf.matmul(a, a, device, out=a)
    assert (a == before).all()


def test_a_fault_among_small_rows_and_columns_is_not_hidden_by_large_ones(bench):
    a, b = A.copy(), B.copy()
    a[35:] *= 1e-12
    b[:, 30:] *= 1e-12
    c, _ = repaired(bench.matmul, a, b, faulty(bench.device, faults.zeroed_tile))
    assert_right(c, a, b)


@pytest.mark.parametrize("fault", [faults.one_nan, faults.zeroed_tile, faults.all_zeros])
def test_a_fault_is_told_from_nan_and_infinity_in_the_operands(bench, fault):
    a, b = A.copy(), B.copy()
    a[3, 4], b[5, 6], b[7, 8] = np.nan, np.nan, np.inf
    c, _ = repaired(bench.matmul, a, b, faulty(bench.device, fault))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(c, a @ b, atol=1e-4)


def test_a_fault_is_found_among_false_alarms():
    """Large terms that cancel make every row a suspect."""
    half = np.random.default_rng(0).random((200, 2000), np.float32)
    a, b = np.hstack([half, half]), np.vstack([half.T, -half.T + 0.01])
    assert_right(repaired(sf.matmul, a, b, faulty(registry.open_cpu(), faults.zeroed_row)), a, b)


@settings(max_examples=150)
@given(st.data(), st.sampled_from([np.float32, np.float64]), st.floats(-12, 12))
def test_any_single_error_above_the_threshold_is_caught(data, dtype, exponent):
    rows, inner, columns = (data.draw(st.integers(8, 300)) for _ in range(3))
    at = data.draw(st.integers(0, rows - 1)), data.draw(st.integers(0, columns - 1))
    a = normal(1, rows, inner + 30, dtype=dtype) * dtype(10**exponent)
    b = normal(2, inner + 30, columns, dtype=dtype)

    def spoil(c, inner):
        c[at] += faults.documented_threshold(c, inner)

    assert_right(repaired(sf.matmul, a, b, faulty(registry.open_cpu(), spoil)), a, b)


def test_running_out_of_memory_makes_the_tiles_smaller():
    def small_memory(c, inner):
        if c.size > 300_000:
            raise OutOfMemoryError("full")

    a, b = normal(1, 1100, 30), normal(2, 30, 1000)
    with warnings.catch_warnings(action="error"):
        assert_right(sf.matmul(a, b, faulty(registry.open_cpu(), small_memory, ALWAYS)), a, b)

    def no_memory(c, inner):
        raise OutOfMemoryError("full")

    with pytest.raises(MemoryError, match="full"):
        sf.matmul(a, b, faulty(registry.open_cpu(), no_memory, ALWAYS))


def test_the_check_that_runs_beside_a_gpu_catches_faults_too():
    a, b = normal(1, 1501, 1500), normal(2, 1400, 1500).T
    with sf.configure(threads=2):
        device = faulty(registry.open_cpu(), faults.flipped_bit, concurrent=True)
        assert_right(repaired(sf.matmul, a, b, device), a, b)
    assert device.backend.calls[1:] == [(1, 128, 1500, 128)]
