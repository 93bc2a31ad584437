"""Every finding comes with a next step. conftest.py asserts it of each one that any test makes."""

import ast
from pathlib import Path

import pytest
from doctor import planted
from hypothesis import given
from hypothesis import strategies as st
from support import planted_drivers

from surefoot import _doctor
from surefoot._devices import registry
from surefoot._doctor import arithmetic, install, inventory, saved, speed, steps
from surefoot._doctor.displays import Displays
from surefoot._doctor.results import Status
from surefoot._util import install_advice
from surefoot._util.install_advice import System

_seconds = st.floats(1e-6, 1)


def assessed(wait, batched):
    return steps.assess(steps.Timings([wait] * 30, batched), Displays(None, ""), True)


def test_no_result_that_may_warn_or_fail_is_made_without_remedies():
    calls = [
        (path.name, node)
        for path in Path(_doctor.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Result"
    ]
    assert len(calls) > 40
    without = {
        name
        for name, call in calls
        if ast.unparse(call.args[1]) not in ("Status.PASS", "Status.NOT_APPLICABLE")
        and len(call.args) < 5
        and "remedies" not in [keyword.arg for keyword in call.keywords]
    }
    assert without == {"displays.py"}  # whose status is one of those two


@given(_seconds, _seconds, _seconds)
def test_timings_of_any_size(wait, batched, before):
    now = assessed(wait, batched)
    earlier = saved.Saved({}, [saved.Latency("wgpu:0", "Radeon", before, before, before)])
    rates = speed.Rates(1 / wait, 1, 1 / batched, 1), speed.Rates(1 / before, 1, 1 / before, 1)
    compared = saved.compare(earlier, "wgpu:0", "Radeon", now, {})
    for result in (now, compared, speed.assess(planted.RADEON, *rates)):
        assert result.remedies or result.status is Status.PASS


@pytest.mark.parametrize(
    ("wait", "batched", "loop", "compare"),
    [
        (1e-4, 3e-6, False, False),
        (2e-3, 1e-5, True, True),
        (2e-3, 1.9e-3, False, True),
        (1 / 60, 1e-5, True, True),
    ],
)
def test_slow_submissions_point_to_loops_and_to_compare(wait, batched, loop, compare):
    remedies = " ".join(assessed(wait, batched).remedies)
    assert ("sf.loop" in remedies, "--compare" in remedies) == (loop, compare)


def test_small_products_point_to_full(monkeypatch):
    planted.shrink(monkeypatch.setattr)
    monkeypatch.setattr(arithmetic, "FULL_SIDE", 300)
    small, full = (arithmetic.products(registry.open_cpu(), each) for each in (False, True))
    assert small.status is full.status is Status.PASS
    assert "--full" in small.remedies[0] and not full.remedies


def test_no_usable_gpu_is_a_warning_with_the_cause(machine, monkeypatch):
    monkeypatch.setattr(install_advice, "system", lambda: System("linux", "x86_64", ("debian",)))
    planted_drivers.torch_is(monkeypatch, None)
    bare = inventory.listing()
    assert bare.status is Status.WARN
    causes = "torch is not installed; no OpenCL driver is installed; wgpu finds no GPU"
    assert bare.summary == f"no GPU can be used: {causes}"
    assert "nothing is wrong" in bare.remedies[0] and "torch" not in " ".join(bare.remedies)

    planted.pci_card(machine.pci, 0x8086)
    vulkan, opencl, triton = inventory.listing().remedies
    assert "mesa-vulkan-drivers" in vulkan and "intel-opencl-icd" in opencl
    assert "XPU build" in triton

    machine.finds("wgpu", None, planted.RADEON_BY_WGPU)
    assert inventory.listing().status is Status.PASS
    monkeypatch.setenv("GPU_DEVICE_ORDINAL", "")
    hidden = inventory.listing()
    assert hidden.status is Status.WARN and "GPU_DEVICE_ORDINAL hides" in hidden.summary
    assert "unset GPU_DEVICE_ORDINAL, or name it: wgpu:0" in hidden.remedies[0]


@pytest.mark.parametrize(
    ("system", "build", "variable", "words"),
    [
        (("linux", "x86_64"), "cuda", None, "ROCm build"),
        (("linux", "x86_64"), "rocm", None, "AMD's compute driver"),
        (("linux", "x86_64"), "rocm", "HIP_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES hides"),
        (("darwin", "x86_64"), "cpu", None, None),
        (("win32", "x86_64"), None, None, None),
    ],
)
def test_a_radeon_that_triton_does_not_drive(machine, monkeypatch, system, build, variable, words):
    monkeypatch.setattr(install, "_IN_A_WORKER", {})
    monkeypatch.setattr(install_advice, "system", lambda: System(*system))
    planted_drivers.torch_is(monkeypatch, build)
    machine.finds("triton", "torch sees no GPU")
    machine.finds("wgpu", None, planted.RADEON_BY_WGPU)
    if variable:
        monkeypatch.setenv(variable, "-1")
    triton, *_ = install.checks()
    assert triton.status is (Status.WARN if words else Status.NOT_APPLICABLE)
    assert [words in remedy for remedy in triton.remedies] == [True] * bool(words)
