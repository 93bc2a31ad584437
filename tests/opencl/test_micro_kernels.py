"""Which micro-kernel a card gets, and what happens when that one is wrong there."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.answers import assert_identical, nearest
from support.opencl_devices import find_opencl, opencl_device, stand_in

import surefoot as sf
from surefoot._backends.opencl import micro_kernels as kernels
from surefoot._backends.opencl import scans
from surefoot._backends.opencl.runtime import AMD, INTEL, NVIDIA

XMX = "cl_khr_fp16 cl_intel_subgroup_matrix_multiply_accumulate"
RANDOM = np.random.default_rng(0)
DATA, QUERIES = RANDOM.random((3000, 100), np.float32), RANDOM.random((40, 100), np.float32)


def nvidia(major, minor):
    capability = {"compute_capability_major_nv": major, "compute_capability_minor_nv": minor}
    return SimpleNamespace(vendor_id=NVIDIA, extensions="cl_nv_compiler_options", **capability)


def card(vendor, name="", extensions=""):
    return SimpleNamespace(vendor_id=vendor, name=name, extensions=extensions)


@pytest.mark.parametrize(
    ("device", "eight_lanes", "expected"),
    [
        (nvidia(7, 0), False, kernels.PORTABLE),
        (nvidia(7, 5), False, kernels.TURING),
        (nvidia(8, 6), False, kernels.AMPERE),
        (nvidia(12, 0), False, kernels.AMPERE),
        (card(NVIDIA, "NV172"), False, kernels.PORTABLE),  # through Mesa, which takes no PTX
        (card(AMD, "gfx1030"), False, kernels.PORTABLE),
        (card(AMD, "gfx906:sramecc+:xnack-"), False, kernels.PORTABLE),
        (card(AMD, "gfx1103"), False, kernels.RDNA3),
        (card(AMD, "gfx1151"), False, kernels.RDNA3),
        (card(AMD, "gfx1201"), False, kernels.RDNA4),
        (card(AMD, "gfx90a:sramecc+:xnack-"), False, kernels.CDNA),
        (card(AMD, "gfx942:sramecc+:xnack-"), False, kernels.CDNA),
        (card(INTEL, extensions=XMX), False, kernels.INTEL_MAX),
        (card(INTEL, extensions=XMX), True, kernels.ARC_A),
        (card(INTEL, extensions="cl_intel_subgroups"), True, kernels.PORTABLE),
    ],
)
def test_each_card_gets_its_own(device, eight_lanes, expected):
    assert kernels.micro_kernel_for(device, lambda: eight_lanes) is expected
    assert kernels.has_matrix_units(device) == (expected is not kernels.PORTABLE)


def planted(micro_kernel, right, wrong):
    assert right in micro_kernel.source
    return replace(micro_kernel, source=micro_kernel.source.replace(right, wrong))


def assert_gives_way(device, cause):
    with pytest.warns(RuntimeWarning, match=f"micro-kernel is not used, as .*{cause}"):
        result = sf.knn(DATA, QUERIES, 5, device=device)
    assert_identical(result, nearest(DATA, QUERIES, 5))
    assert result.report.precision == "int8"
    assert "the portable micro-kernel runs" in device.backend.describe()
    assert cause in device.backend.describe()
    assert not device.backend.uses_matrix_units()
    with warnings.catch_warnings(action="error"):
        sf.knn(DATA, QUERIES, 5, device=device)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("rdna3", "(2 * v + lane / 16)", "(lane / 16 * 8 + v)"),  # sums laid out as on RDNA4
        ("ampere", "queries.s2637 : queries.s0415", "queries.s2367 : queries.s0145"),
    ],
)
def test_the_known_answer_catches_a_wrong_layout(name, right, wrong):
    device = opencl_device("pocl", planted(stand_in(name), right, wrong))
    assert_gives_way(device, "fails its known-answer test")


@pytest.mark.gpu
def test_the_known_answer_catches_a_wrong_layout_on_a_card():
    own = opencl_device("card").backend.scans.micro_kernel
    wrong = planted(own, "int query_of(int lane) { return", "int query_of(int lane) { return 1 ^")
    assert_gives_way(opencl_device("card", wrong), "fails its known-answer test")


@pytest.mark.gpu
def test_a_card_with_matrix_units_uses_them():
    backend = opencl_device("card").backend
    assert backend.uses_matrix_units() == kernels.has_matrix_units(find_opencl("card"))
    assert backend.scans.fallback is None


def test_one_that_does_not_compile_gives_way():
    assert_gives_way(opencl_device("pocl", kernels.RDNA3), "target is not gfx11")


def test_a_failure_in_the_background_is_warned_of_by_the_search():
    device = opencl_device("pocl", kernels.RDNA3)
    with warnings.catch_warnings(action="error"):
        assert not device.backend.uses_matrix_units()
    assert_gives_way(device, "target is not gfx11")


def test_if_the_portable_one_fails_too_float32_takes_over(monkeypatch):
    passes = scans.known_answer.passes
    monkeypatch.setattr(
        scans.known_answer, "passes", lambda *test: test[1] != "int8" and passes(*test)
    )
    with pytest.warns(RuntimeWarning, match="the int8 scan is not used, as .*known-answer"):
        result = sf.knn(DATA, QUERIES, 5, device=opencl_device("pocl"))
    assert_identical(result, nearest(DATA, QUERIES, 5))
    assert result.report.precision == "float32"
