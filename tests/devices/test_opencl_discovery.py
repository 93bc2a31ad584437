"""Which OpenCL libraries are loaded, and in which process. PoCL stands in for a vendor's."""

import os
import sys
from types import SimpleNamespace

import pytest
from support import planted_drivers
from support.stand_ins import gpu_info

import surefoot as sf
from surefoot._backends.opencl import discovery, driver
from surefoot._devices import registry
from surefoot._devices.worker import supervisor
from surefoot._util import pci, rocm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's files")


@pytest.fixture
def root(tmp_path, monkeypatch):
    """root(*paths) makes empty files in a system that has none."""

    def make(*paths):
        for path in paths:
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).touch()
        return tmp_path

    monkeypatch.setattr(discovery, "ROOT", tmp_path)
    monkeypatch.setattr(discovery, "REGISTRY", tmp_path)
    for name in ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES", "OPENCL_VENDOR_PATH"):
        monkeypatch.delenv(name, raising=False)
    return make


def test_a_library_counts_without_an_icd_file_if_its_card_is_there(root, monkeypatch):
    amd, intel = "opt/rocm-6.4/lib/libamdocl64.so.2", "usr/lib64/intel-opencl/libigdrcl.so"
    folder = root(amd, intel)
    assert discovery.libraries() == {}
    root("dev/kfd", "dev/dri/renderD128", "dev/nvidiactl")
    (folder / "own.icd").write_text("/elsewhere/libigdrcl.so\n")
    expected = {"AMD": str(folder / amd), "Intel": "/elsewhere/libigdrcl.so"}
    assert discovery.libraries() == {"NVIDIA": "libnvidia-opencl.so.1", **expected}
    added = discovery._for_the_loader(False)
    assert added == {"OCL_ICD_FILENAMES": f"libnvidia-opencl.so.1:{folder / amd}"}
    monkeypatch.setenv("OCL_ICD_VENDORS", str(folder))
    assert list(discovery.libraries()) == ["Intel"]


def test_nvidias_library_alone_is_loaded_here_and_a_forked_child_takes_a_worker(root, script):
    process = script(
        """
        import os, sys
        from pathlib import Path
        from surefoot._backends.opencl import discovery
        from surefoot._devices import registry

        discovery.ROOT = Path(sys.argv[1])
        own = discovery.VENDORS["NVIDIA"]._replace(platform="Portable", library="libpocl.so.2")
        discovery.VENDORS["NVIDIA"], discovery.registered = own, list
        device = registry.open_device("opencl:0")
        print(device.isolated, registry.has_looked(registry.driver_of(device.info)))
        left_set = os.system('test -n "$OCL_ICD_VENDORS"') == 0
        print("igdrcl" in Path("/proc/self/maps").read_text(), left_set)
        sys.stdout.flush()
        if not os.fork():
            print([d.isolates(device.info, True) for d in registry.gpu_drivers()], flush=True)
            os._exit(0)
        os.wait()
        """,
        root("dev/nvidiactl"),
    )
    out, err = process.communicate(timeout=120)
    assert out == "False False\nFalse False\n[True, True, True]\n", err


def test_a_driver_that_hangs_as_it_loads_costs_an_exception(root, monkeypatch):
    planted_drivers.bare_registry(monkeypatch)
    for other in ("triton", "wgpu"):
        planted_drivers.finds(monkeypatch, other, lambda: driver.Findings(()))
    os.mkfifo(library := root() / "libigdrcl.so")  # opening it never returns
    monkeypatch.setenv("OCL_ICD_VENDORS", str(library))
    monkeypatch.setattr(supervisor, "START_SECONDS", 4)
    with sf.configure(deadline=1), pytest.raises(sf.DeviceUnavailableError, match="was silent"):
        sf.Index([[0.0]], device="opencl:0")


def test_the_process_that_finds_a_device_becomes_its_worker(monkeypatch):
    planted_drivers.bare_registry(monkeypatch)
    monkeypatch.setenv("OCL_ICD_VENDORS", "libpocl.so.2")
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)  # which cannot be written to
    monkeypatch.setenv("POCL_CACHE_DIR", os.path.expanduser("~/.cache/pocl"))
    started, start = [], supervisor.Process
    monkeypatch.setattr(
        supervisor, "Process", lambda *given: started.append(given) or start(*given)
    )
    device = registry.open_device("opencl:0")
    try:
        assert (device.info.kind, device.isolated, len(started)) == ("software", True, 1)
        assert device.takes_pieces
    finally:
        device.worker.end()


def test_amd_and_intel_are_isolated_and_rocm_gets_one_queue(root, monkeypatch):
    opencl = driver.OpenCLDriver()
    vendors = ("NVIDIA", "AMD", "Intel")
    isolated = [opencl.isolates(gpu_info("opencl:0", vendor=each), True) for each in vendors]
    assert isolated == [False, True, True]
    monkeypatch.delenv(rocm.VARIABLE, raising=False)
    monkeypatch.setattr(rocm, "KFD_DEVICE", root("kfd") / "kfd")
    assert opencl.worker_environment() == {rocm.VARIABLE: "1"}
    with sf.configure(queues=2):
        assert opencl.worker_environment() == {}


def test_gpus_are_described_once_each_on_their_vendors_platforms(monkeypatch):
    import pyopencl as cl

    def platform(name, *devices):
        made = SimpleNamespace(name=name, get_devices=lambda: found)
        usual = {"type": cl.device_type.GPU, "host_unified_memory": False, "global_mem_size": 1}
        found = [SimpleNamespace(**{**usual, "platform": made, **each}) for each in devices]
        return made

    radeon = {"name": "gfx1100", "board_name_amd": "Radeon RX 7900 XTX", "vendor_id": 0x1002}
    radeon["extensions"] = "cl_amd_device_attribute_query"
    radeon["topology_amd"] = SimpleNamespace(bus=-125, device=0)
    iris = {"name": "Iris Xe", "vendor_id": 0x8086, "extensions": "", "host_unified_memory": True}
    amd = platform("AMD Accelerated Parallel Processing", radeon)
    platforms = [platform("Intel(R) OpenCL Graphics", iris), platform("rusticl", radeon), amd, amd]
    monkeypatch.setattr(pci, "cards", lambda: [pci.PciCard("0000:83:00.0", 0x1002, 1, True, None)])
    found = driver.describe(discovery.distinct(platforms))
    assert [(gpu.name, gpu.kind, gpu.vendor, gpu.model) for gpu in found.usable] == [
        ("opencl:0", "external", "AMD", "Radeon RX 7900 XTX"),
        ("opencl:1", "integrated", "Intel", "Iris Xe"),
    ]
    assert found.slow == {found.usable[1]}
