"""Which device a job gets, and what the report says of it."""

import importlib.machinery
import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest
from support import planted_drivers
from support.stand_ins import gpu_info

import surefoot as sf
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._backends.triton import driver as triton_driver
from surefoot._devices import registry, selection
from surefoot._devices.device import Device
from surefoot._errors import DeviceUnavailableError, OutOfMemoryError
from surefoot._util import install_advice, timing

BIG = 1e18
DATA = np.zeros((1, 1))


@pytest.fixture(autouse=True)
def triton_for_every_vendor(monkeypatch):
    monkeypatch.setattr(install_advice, "triton_vendors", lambda: ("NVIDIA", "AMD", "Intel"))


def gpu(*arguments, **keywords):
    return Device(gpu_info(*arguments, **keywords), CpuBackend())


def chosen(wanted="auto", work=BIG):
    devices = selection.select(wanted, DATA)
    devices.begin(work)
    return devices.available()[0].name, devices.reason


def after(error):
    devices = selection.select("auto")
    devices.begin(BIG)
    with pytest.warns(RuntimeWarning, match="going on with"):
        devices.fail(devices.available()[0], error)
    return devices.available()[0].name


def test_a_small_job_looks_for_no_device(script):
    process = script(
        """
        import sys
        import numpy as np
        import surefoot as sf
        from surefoot._devices import registry

        rows = np.random.default_rng(0).random((5000, 32))
        print(sf.Index(rows).search(rows[:100], 3).report.reason)
        print(len(registry._found.keys() - {"cpu"}))
        print({"torch", "wgpu"} & set(sys.modules))
        """
    )
    out, err = process.communicate(timeout=120)
    assert out == "the CPU finishes before a GPU would start\n0\nset()\n", err


@pytest.mark.parametrize(
    ("backend", "threads", "work", "expected"),
    [("triton", 16, BIG, "cuda:0"), ("triton", 16, 1e12, "cpu"), ("wgpu", 16, BIG, "cpu")],
)
def test_bits_go_to_a_gpu_only_if_it_outruns_the_cpu(
    machine, monkeypatch, backend, threads, work, expected
):
    machine(gpu("cuda:0" if backend == "triton" else "wgpu:0"))
    monkeypatch.setattr(selection.settings, "threads", lambda: threads)
    devices = selection.select("auto", DATA, bits=True)
    devices.begin(work)
    assert devices.available()[0].name == expected


def test_a_card_that_triton_drives_needs_no_search_by_wgpu(machine, monkeypatch):
    machine(gpu("cuda:0"))
    planted_drivers.finds(monkeypatch, "wgpu", pytest.fail)
    assert chosen() == ("cuda:0", "the best GPU")


def test_it_can_still_be_named_through_wgpu(machine):
    machine(gpu("cuda:0"), gpu("wgpu:0"))
    assert [device.name for device in sf.devices()] == ["cuda:0", "cpu"]
    assert chosen("wgpu:0")[0] == chosen("wgpu")[0] == "wgpu:0"


def test_a_discrete_card_beats_an_integrated_one_whatever_the_backend(machine):
    machine(gpu("xpu:0", "integrated", "Intel"), gpu("wgpu:0", "external"))
    assert chosen()[0] == chosen("gpu")[0] == "wgpu:0"


def test_where_triton_cannot_run_auto_takes_wgpu_and_says_why(machine):
    machine(gpu("wgpu:0"), no_triton="Triton needs a C compiler")
    assert chosen() == ("wgpu:0", "the best GPU, through wgpu because Triton needs a C compiler")


def test_a_card_that_will_not_open_is_passed_over_unless_it_is_named(machine):
    machine(gpu_info("cuda:0"), gpu("wgpu:0"))
    with pytest.warns(RuntimeWarning, match="cuda:0 .* cannot be opened: the driver is too old"):
        name, reason = chosen()
    assert name == "wgpu:0" and "cuda:0" in reason and "the driver is too old" in reason
    with pytest.raises(DeviceUnavailableError, match="the driver is too old"):
        chosen("cuda:0")


@pytest.mark.parametrize("wanted", ["auto", "all"])
def test_a_card_that_did_not_open_is_tried_again_after_its_back_off(machine, monkeypatch, wanted):
    def first_after(seconds):
        clock.now += seconds
        devices.begin(BIG)
        return devices.available()[0].name

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    card = gpu("cuda:0")
    machine(card.info)
    devices = selection.select(wanted, DATA)
    with pytest.warns(RuntimeWarning, match="going on without it") as caught:
        assert [first_after(seconds) for seconds in (0, 59, 1)] == ["cpu"] * 3
    assert len(caught) == 2
    planted_drivers.opens(monkeypatch, lambda info: card)
    assert [first_after(seconds) for seconds in (119, 1)] == ["cpu", "cuda:0"]
    assert chosen(wanted)[0] == "cuda:0"


def test_the_back_off_stops_growing_at_about_an_hour(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    backoff = timing.Backoff()
    for _ in range(2000):
        backoff.fail()
    clock.now = 64 * 60 - 1
    assert not backoff.is_over()
    clock.now += 1
    assert backoff.is_over()


def test_a_software_adapter_is_taken_only_by_name(machine):
    machine(gpu("wgpu:0", "software"))
    assert chosen()[0] == "cpu" and chosen("wgpu:0")[0] == "wgpu:0"
    with pytest.raises(DeviceUnavailableError, match="no GPU can be used"):
        chosen("gpu")


@pytest.mark.parametrize(
    ("visible", "expected"), [("", "cpu"), ("-1", "cpu"), ("1", "cpu"), ("0,1", "wgpu:0")]
)
def test_auto_keeps_off_cards_that_a_scheduler_hid(machine, monkeypatch, visible, expected):
    machine(gpu("wgpu:0", vendor="NVIDIA"), gpu("wgpu:1", vendor="NVIDIA"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    name, reason = chosen()
    assert name == expected and ("CUDA_VISIBLE_DEVICES" in reason) is (name == "cpu")
    assert chosen("wgpu:1")[0] == "wgpu:1"


@pytest.mark.parametrize("name", ["cuda:7", "wgpu:1", "rocm", "tpu", ""])
def test_a_missing_device_is_an_error_that_lists_the_others(machine, name):
    machine(gpu("wgpu:0"))
    with pytest.raises(DeviceUnavailableError, match=rf"no device '{name}'.*wgpu:0 \(Stand-in\)"):
        chosen(name)


def test_a_configured_device_replaces_auto_and_never_moves(machine, monkeypatch):
    machine(gpu("wgpu:0"))
    monkeypatch.setenv("SUREFOOT_DEVICE", "wgpu:0")
    devices = selection.select("auto", DATA)
    assert devices.available()[0].name == "wgpu:0"
    with pytest.raises(sf.DeviceLostError):
        devices.fail(devices.available()[0], sf.DeviceLostError())


def test_a_full_card_is_not_tried_again_through_its_other_backend(machine):
    machine(gpu("cuda:0"), gpu("wgpu:0"), gpu("wgpu:1", "integrated", "Intel"))
    assert after(sf.DeviceLostError()) == "wgpu:0"
    assert after(OutOfMemoryError()) == after(sf.DeviceFaultError()) == "wgpu:1"


def test_a_running_worker_makes_smaller_jobs_worth_a_gpu(machine, isolated, monkeypatch):
    monkeypatch.setattr(triton_driver, "has_started", lambda: False)
    device = isolated()
    machine(device)
    with sf.configure(threads=1):
        assert chosen(work=1e10)[0] == "cpu"
        registry.open_device("gpu")
        assert chosen(work=1e10)[0] == "wgpu:0"
        device.release()
        assert chosen(work=1e10)[0] == "cpu"


@pytest.mark.parametrize(
    ("version", "build"),
    [
        ("cuda: Optional[str] = '12.8'\nhip: Optional[str] = None\n", "cuda"),
        ("cuda: Optional[str] = None\nhip: Optional[str] = '7.1.5'\n", "rocm"),
        ("cuda = None\nhip = None\nxpu = '20250101'\n", "xpu"),
        ("__all__ = ['cuda', 'hip']\ncuda = None\ngit_version = 'abc'\n", "cpu"),
    ],
)
def test_torchs_build_is_read_without_importing_it(tmp_path, monkeypatch, version, build):
    (tmp_path / "version.py").write_text(version)
    spec = importlib.machinery.ModuleSpec("torch", None, origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: spec)
    assert install_advice.torch_build.__wrapped__() == build


def test_a_worker_opens_only_the_model_that_was_found():
    device = registry._device(gpu_info(model="Unplugged"), 0, True)
    with pytest.raises(sf.DeviceLostError, match="Unplugged is no longer there"):
        device.worker.start()
