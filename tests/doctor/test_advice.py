"""Advice on what to install fits the system, and never harms a vendor's Triton."""

import getpass
import importlib
import platform
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from doctor import planted
from hypothesis import given
from hypothesis import strategies as st
from support import planted_drivers

import surefoot as sf
from surefoot._backends.triton import driver as triton_driver
from surefoot._cli.main import main
from surefoot._doctor import packages
from surefoot._doctor.packages import Package
from surefoot._doctor.privacy import Scrubber
from surefoot._protocols.backend import Findings
from surefoot._util import install_advice as advice
from surefoot._util import pci
from surefoot._util.install_advice import System

UBUNTU = System("linux", "x86_64", ("ubuntu", "debian"), python=(3, 12))
ROCKY = System("linux", "x86_64", ("rocky", "rhel", "centos", "fedora"), python=(3, 12))
ARCH = System("linux", "x86_64", ("arch",))
ARM = System("linux", "arm64", ("nixos",))
WSL = UBUNTU._replace(wsl=True)
WINDOWS = System("win32", "x86_64")
MAC, INTEL_MAC = System("darwin", "arm64"), System("darwin", "x86_64", python=(3, 12))
SYSTEMS = [UBUNTU, ROCKY, ARCH, ARM, WSL, WINDOWS, System("win32", "arm64"), MAC, INTEL_MAC]
TRITONS = {"cuda": ["triton"], "rocm": ["triton-rocm"], "xpu": ["triton-xpu"]}
HARMFUL = re.compile(r"surefoot\[|pip install [^`]*triton")


def pretend(monkeypatch, system, build=None):
    monkeypatch.setattr(advice, "system", lambda: system)
    monkeypatch.setattr(advice, "_installed_tritons", lambda: TRITONS.get(build, []))
    planted_drivers.torch_is(monkeypatch, build)


@given(
    st.sampled_from(SYSTEMS),
    st.sampled_from(["NVIDIA", "AMD", "Intel"]),
    st.sampled_from([None, "cpu", "unknown", *TRITONS]),
)
def test_advice_on_triton_is_safe_everywhere(system, vendor, build):
    with pytest.MonkeyPatch.context() as monkeypatch:
        pretend(monkeypatch, system, build)
        text, possible = advice.for_triton(vendor, build), vendor in advice.triton_vendors()
    assert not HARMFUL.search(text)
    assert ("install" in text) == possible
    assert ("pip install" in text) == (vendor == "NVIDIA" and system.os == "linux")
    if possible and build:
        assert f"pip uninstall {' '.join(['torch', *TRITONS.get(build, [])])}`" in text
    assert Scrubber().text(text) == text


@pytest.mark.parametrize(
    ("system", "vendor", "build", "words"),
    [
        (UBUNTU, "NVIDIA", None, 'run `pip install "torch>=2.11"`'),
        (UBUNTU, "AMD", "cuda", "is for NVIDIA cards; in another environment, or after"),
        (UBUNTU, "AMD", "cpu", "ROCm build"),
        (WINDOWS, "Intel", None, "XPU build"),
        (WINDOWS, "NVIDIA", "cuda", "use wgpu, or run under WSL 2"),
        (ARM, "AMD", None, "no Triton for AMD cards on Linux (arm64)"),
        (INTEL_MAC, "AMD", "cpu", "Metal"),
    ],
)
def test_advice_on_triton(monkeypatch, system, vendor, build, words):
    pretend(monkeypatch, system, build)
    assert words in advice.for_triton(vendor, build)


@pytest.mark.parametrize(
    ("system", "vendors", "said", "unsaid"),
    [
        (UBUNTU, {"AMD", "Intel"}, "`apt install libvulkan1 mesa-vulkan-drivers`", "NVIDIA"),
        (UBUNTU, {"NVIDIA"}, "NVIDIA_DRIVER_CAPABILITIES", "mesa"),
        (ROCKY, {"AMD"}, "`dnf install vulkan-loader mesa-vulkan-drivers`", "apt"),
        (ARCH, {"Intel"}, "`pacman -S vulkan-icd-loader vulkan-intel`", "radeon"),
        (ARM, set(), "Vulkan loader and Mesa's", "apt"),
        (WSL, set(), "use Triton", "apt"),
        (WINDOWS, {"Intel"}, "Intel's current graphics driver", "container"),
        (MAC, set(), "Metal", "Vulkan"),
    ],
)
def test_advice_on_graphics_drivers(monkeypatch, system, vendors, said, unsaid):
    pretend(monkeypatch, system)
    assert said in advice.for_wgpu(vendors) and unsaid not in advice.for_wgpu(vendors)


@pytest.mark.parametrize(
    ("system", "module", "command"),
    [
        (UBUNTU, "pyarrow.parquet", "pip install pyarrow"),
        (UBUNTU, "faiss", "pip install faiss-cpu"),
        (MAC, "torch", "pip install torch"),
        (INTEL_MAC, "torch", 'pip install torch==2.2.2 "numpy<2"'),
        (INTEL_MAC, "jax", "pip install jax==0.4.38 jaxlib==0.4.38"),
        (INTEL_MAC._replace(python=(3, 13)), "torch", "needs Python 3.12 or older)"),
    ],
)
def test_advice_on_modules(monkeypatch, system, module, command):
    pretend(monkeypatch, system)
    assert advice.for_module(module).endswith(command)


def test_advice_is_not_scrubbed_when_the_user_is_root(monkeypatch):
    pretend(monkeypatch, UBUNTU)
    monkeypatch.setattr(getpass, "getuser", lambda: "root")
    text = advice.for_wgpu(())
    assert "as root" in text and Scrubber().text(text) == text


def test_the_system_is_read_from_platform(monkeypatch):
    replies = {"system": "Linux", "machine": "aarch64", "release": "6.6.87-microsoft-standard-WSL2"}
    replies["freedesktop_os_release"] = {"ID": "linuxmint", "ID_LIKE": "ubuntu debian"}
    for name in replies:
        monkeypatch.setattr(platform, name, lambda name=name: replies[name])
    assert advice.system() == System("linux", "arm64", ("linuxmint", "ubuntu", "debian"), True)
    replies.update(system="Windows", machine="AMD64")
    assert advice.system() == System(sys.platform, "x86_64")


@pytest.mark.parametrize(
    ("name", "command"), [("torch", "torch"), ("jax", "jax"), ("dask", r'"dask\[array,distri')]
)
def test_a_module_whose_library_is_missing_says_what_to_install(monkeypatch, name, command):
    for hidden in (name, "dask.array"):
        monkeypatch.setitem(sys.modules, hidden, None)
    monkeypatch.delitem(sys.modules, f"surefoot.{name}", raising=False)
    with pytest.raises(
        ModuleNotFoundError, match=f"surefoot.{name} needs .* pip install {command}"
    ):
        importlib.import_module(f"surefoot.{name}")


def test_no_message_or_page_advises_an_extra_by_surefoots_name():
    root = Path(__file__).parents[2]
    files = [*root.glob("src/**/*.py"), *root.glob("docs/*.md"), root / "README.md"]
    assert len(files) > 100
    advises = re.compile(r"install ['\"]?surefoot(\[|['\"`]|$)", re.MULTILINE)
    assert [path.name for path in files if advises.search(path.read_text("utf-8"))] == []


@pytest.mark.parametrize("build", ["rocm", "xpu"])
@pytest.mark.parametrize(
    "installed",
    [
        {"torch 2.11.0": ["triton-{}==3.6.0"], "triton-{} 3.5.0": []},
        {"torch 2.11.0": [], "triton-{} 3.6.0": [], "triton 3.6.0": []},
        {"torch 2.11.0": ["triton==3.6.0"], "triton 3.5.0+git1": []},
        {"surefoot 0.1.0": ["torch>=2.11"], "torch 2.9.0": []},
    ],
)
def test_a_vendors_torch_and_triton_are_mended_together(monkeypatch, build, installed):
    pretend(monkeypatch, UBUNTU, build)
    found = {
        key.split()[0].format(build): Package(key.split()[1], [n.format(build) for n in needs])
        for key, needs in installed.items()
    }
    (remedy,) = packages.assess(found, build).remedies
    assert f"pip uninstall torch triton-{build}" in remedy and "pip install" not in remedy


def test_the_tritons_that_are_installed_are_found(machine):
    planted.distribution(machine.site, "pytorch_triton_xpu", "3.5.0")
    planted.distribution(machine.site, "tritonclient", "2.0")
    assert set(advice._installed_tritons()) - {"triton"} == {"pytorch-triton-xpu"}


@pytest.mark.parametrize(
    ("system", "version", "missing", "words"),
    [
        (UBUNTU, "3.5.1", None, "pip uninstall torch triton-xpu"),
        (UBUNTU, "3.6.0", "compiler", "`apt install g++`"),
        (WINDOWS, "3.6.0", "compiler", "Visual Studio"),
        (UBUNTU, "3.6.0", "headers", "`apt install python3.12-dev`"),
        (ROCKY, "3.6.0", "headers", "`dnf install python3.12-devel`"),
    ],
)
def test_what_triton_lacks_comes_with_a_remedy(
    monkeypatch, tmp_path, system, version, missing, words
):
    pretend(monkeypatch, system, "xpu")
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=version))
    monkeypatch.setattr(triton_driver.shutil, "which", lambda name: missing != "compiler")
    monkeypatch.setattr(triton_driver.sysconfig, "get_paths", lambda scheme: {"include": tmp_path})
    assert words in triton_driver._triton_problem()[1]


def test_a_device_that_is_asked_for_and_the_list_of_devices_advise_too(
    machine, monkeypatch, capsys
):
    pretend(monkeypatch, UBUNTU, "cuda")
    with pytest.raises(ValueError, match=r"no device 'xpu:0'.*XPU build"):
        sf.Index([[0.0]], device="xpu:0")
    planted.pci_card(machine.pci)
    main(["devices"])
    printed = capsys.readouterr().out
    assert "mesa-vulkan-drivers" in printed and "ROCm build" in printed

    pretend(monkeypatch, INTEL_MAC)
    machine.finds("wgpu", None, planted.RADEON_BY_WGPU)
    main(["devices"])
    assert "Triton" not in capsys.readouterr().out


@pytest.mark.parametrize(("system", "said"), [(UBUNTU, None), (ARCH, "`pacman -S vulkan-radeon`")])
def test_what_lavapipe_shows_to_be_installed_is_not_advised(monkeypatch, system, said):
    pretend(monkeypatch, system)
    lavapipe = sf.DeviceInfo("wgpu:0", "software", "Mesa", "llvmpipe", "wgpu", None)
    (text,) = planted_drivers.driver_named("wgpu").remedies(["AMD"], Findings((lavapipe,)))
    assert "mesa" not in text.lower() and "loader" not in text and "/dev/dri" in text
    assert said in text if said else "install" not in text


def test_an_intel_max_is_sent_to_opencl_and_not_to_vulkan(machine, monkeypatch, capsys):
    pretend(monkeypatch, UBUNTU)
    monkeypatch.setattr(pci, "cards", lambda: [pci.PciCard("0000:29:00.0", 0x8086, 0xBDA, 0, None)])
    main(["devices"])
    out = capsys.readouterr().out
    assert "no Vulkan" in out and "`apt install intel-opencl-icd`" in out and "mesa" not in out
