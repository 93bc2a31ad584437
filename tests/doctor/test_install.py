import os

import pytest
from doctor import planted
from support import planted_drivers

from surefoot._doctor import drivers, install, packages
from surefoot._doctor.drivers import Nvidia
from surefoot._doctor.packages import Package
from surefoot._doctor.results import Status

NO_NVIDIA = Nvidia(None, None, "NVML does not start")


@pytest.fixture
def only(monkeypatch):
    """Runs one of the checks that need a worker, and those of the backends."""

    def run(*names):
        monkeypatch.setattr(install, "_IN_A_WORKER", {n: install._IN_A_WORKER[n] for n in names})
        return {result.check: result for result in install.checks()}

    return run


def test_mismatched_packages_fail_the_command(machine, monkeypatch):
    planted_drivers.torch_is(monkeypatch, "cuda")
    planted.distribution(machine.site, "torch", "2.11.0", "triton==3.6.0")
    planted.distribution(machine.site, "triton", "3.2.0")
    outcome = machine.doctor("--device", "cuda:0")
    assert (outcome.code, outcome.having("fail")) == (1, {"packages", "--device"})
    assert "torch 2.11.0 needs triton==3.6.0, but 3.2.0 is here" in outcome["packages"]["details"]
    assert 'pip install "triton==3.6.0"' in outcome["packages"]["remedies"]
    assert outcome["triton backend"]["summary"] == "torch is not installed"
    assert outcome["scikit-learn"]["figures"] == {"patched_by": None}


@pytest.mark.parametrize(
    ("installed", "status"),
    [
        ({"torch 2.11.0": ["triton==3.6.0"], "triton 3.6.0+git1": []}, Status.PASS),
        ({"torch 2.11.0": ["triton==3.6.0"]}, Status.PASS),
        (
            {"torch 2.11.0": ["numpy<1; extra == 'old'", "not valid !"], "numpy 2.0": []},
            Status.PASS,
        ),
        ({"torch 2.11.0": ["NumPy<1; python_version > '3'"], "numpy 2.0": []}, Status.FAIL),
        ({"jax 0.11": ["jaxlib>=0.10"], "jaxlib 0.11.dev1": []}, Status.PASS),
        ({"jax 0.11": ["jaxlib>=0.10"], "jaxlib nightly": []}, Status.PASS),
        ({"jaxlib 0.11.0": [], "jax-cuda12-plugin 0.10.2": []}, Status.FAIL),
        ({"intel-sycl-rt 2025.1.0": [], "dpcpp-cpp-rt 2025.1.1": []}, Status.PASS),
        ({"intel-sycl-rt 2025.1.0": [], "dpcpp-cpp-rt 2024.2.0": []}, Status.FAIL),
        ({"scikit-learn-intelex 2026.2": [], "daal 2025.9": []}, Status.FAIL),
        ({"triton 3.6.0": [], "pytorch-triton-rocm 3.6.0": []}, Status.WARN),
    ],
)
def test_what_counts_as_a_mismatch(installed, status):
    found = {key.split()[0]: Package(key.split()[1], needs) for key, needs in installed.items()}
    result = packages.assess(found)
    assert result.status is status
    assert bool(result.remedies) == (status is not Status.PASS)


def test_a_driver_that_hangs_does_not_stop_the_other_install_checks(machine, monkeypatch, only):
    machine.nvml("hang")
    monkeypatch.setenv("SUREFOOT_DEADLINE", "1.5")
    results = only("drivers", "cpu backend")
    assert results["drivers"].summary == "no answer in 1.5 s; it was in nvmlInit (pynvml.py)"
    assert results["cpu backend"].status is Status.PASS


@pytest.mark.parametrize(
    ("fault", "torch_cuda", "status", "words"),
    [
        (None, 12, Status.PASS, "NVIDIA 580.1"),
        (None, 13, Status.FAIL, "built for CUDA 13"),
        ("mismatch", 12, Status.FAIL, "version mismatch"),
    ],
)
def test_nvidia_drivers(machine, fault, torch_cuda, status, words):
    machine.nvml(fault)
    built_for = drivers.cuda_of_torch(f"hip = None\ncuda: Optional[str] = '{torch_cuda}.0'\n")
    result = drivers.assess(drivers.ask_nvidia(), built_for)
    assert result.status is status
    assert words in result.summary


@pytest.mark.skipif(os.name != "posix", reason="plants the links of Linux's /sys")
def test_kernel_drivers_and_permissions(machine, monkeypatch):
    assert drivers.assess(NO_NVIDIA, None).status is Status.NOT_APPLICABLE
    card = planted.pci_card(machine.pci)
    assert "has no kernel driver" in drivers.assess(NO_NVIDIA, None).summary
    planted.write_files(machine.dev / "amdgpu" / "module", version="6.12.1")
    (card / "driver").symlink_to(machine.dev / "amdgpu")
    (machine.dev / "kfd").touch()
    assert drivers.assess(NO_NVIDIA, None).summary == "kernel module amdgpu 6.12.1"
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may open anything
    denied = drivers.assess(NO_NVIDIA, None)
    assert denied.status is Status.WARN
    assert "render" in denied.remedies[0]


def test_a_missing_backend_matters_only_where_there_is_a_card(machine, only):
    assert {result.status for result in only().values()} == {Status.NOT_APPLICABLE}
    planted.pci_card(machine.pci)
    results = only()
    assert {result.status for result in results.values()} == {Status.WARN}
    assert "Vulkan" in results["wgpu backend"].remedies[0]
    machine.finds("triton", None, planted.RADEON)
    assert "ROCm's OpenCL" in results["opencl backend"].remedies[0]
    triton, *others = (result.status for result in only().values())
    assert (triton, others) == (Status.PASS, [Status.NOT_APPLICABLE] * 2)
    machine.finds("wgpu", "wgpu failed to start: it died of signal 6")
    assert only()["wgpu backend"].status is Status.FAIL


def test_an_npu_is_no_card_that_lacks_a_backend_or_a_driver(machine, only):
    planted.write_files(planted.pci_card(machine.pci, 0x8086), **{"class": "0x120000"})
    assert {result.status for result in only().values()} == {Status.NOT_APPLICABLE}
    assert drivers.assess(NO_NVIDIA, None).status is Status.NOT_APPLICABLE


def test_a_native_core_that_does_not_load(machine, monkeypatch, only):
    monkeypatch.setenv("SUREFOOT_CPU_KERNEL", "abacus")
    assert only("cpu backend")["cpu backend"].status is Status.FAIL


@pytest.mark.parametrize(
    ("code", "status", "owner"),
    [
        ("import surefoot.sklearn as s; s.patch()", Status.PASS, "surefoot"),
        (
            "import sklearn.neighbors as n; n.NearestNeighbors.__module__ = 'sklearnex.neighbors'",
            Status.WARN,
            "sklearnex",
        ),
        ("import sklearn.neighbors as n; del n._base.NeighborsBase._fit", Status.FAIL, None),
    ],
)
def test_whether_scikit_learn_is_patched(machine, monkeypatch, only, code, status, owner):
    (machine.site / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(machine.site), prepend=os.pathsep)
    result = only("scikit-learn")["scikit-learn"]
    assert (result.status, result.figures["patched_by"]) == (status, owner)
