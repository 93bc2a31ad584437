import functools
import json
import queue
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import answers, planted_drivers, stand_ins

import surefoot as sf
from surefoot._devices import hotplug, registry, rescan
from surefoot._protocols.backend import Findings
from surefoot._util import metal


class Machine:
    """Cards that come and go. Each is a worker that searches on the CPU."""

    def __init__(self, folder):
        self.folder, self.cards, self.workers, self.probes = folder, [], {}, 0
        self.driven = ()

    def plug(self, model):
        self.cards.append(model)
        (self.folder / f"card{len(self.cards)}").touch()

    def unplug(self, model):
        card = self.folder / f"card{len(self.cards)}"
        self.cards.remove(model)
        card.unlink()

    def find(self):
        self.probes += 1
        infos = (
            stand_ins.gpu_info(f"wgpu:{i}", "external", model=m) for i, m in enumerate(self.cards)
        )
        return Findings(tuple(infos), None)

    def open(self, info):
        return self.workers.setdefault(info, stand_ins.isolated(info=info))


@pytest.fixture
def machine(monkeypatch, tmp_path):
    machine = Machine(tmp_path)
    monkeypatch.setattr(rescan, "FOLDERS", [str(tmp_path)])
    monkeypatch.setattr(rescan, "fingerprint", rescan.by_folders)
    monkeypatch.setattr(metal, "observe", lambda tell: None)
    monkeypatch.setattr(hotplug, "RESCAN_SECONDS", 0.01)
    monkeypatch.setattr(hotplug, "_monitor", hotplug.Monitor())
    planted_drivers.bare_registry(monkeypatch)
    planted_drivers.finds(monkeypatch, "triton", lambda: Findings(machine.driven))
    planted_drivers.finds(monkeypatch, "opencl", lambda: Findings(()))
    planted_drivers.finds(monkeypatch, "wgpu", machine.find)
    planted_drivers.opens(monkeypatch, machine.open)
    yield machine
    for device in machine.workers.values():
        device.worker.end()


class Metal:
    """PyObjC's names, with the notices and the calling convention that Apple documents."""

    MTLDeviceWasAddedNotification = "MTLDeviceWasAdded"
    MTLDeviceRemovalRequestedNotification = "MTLDeviceRemovalRequested"
    MTLDeviceWasRemovedNotification = "MTLDeviceWasRemoved"

    class Device:
        def __init__(self, model):
            self.name, self.registryID = lambda: model, lambda: hash(model)

    def __init__(self, machine):
        self._machine = machine

    def MTLCopyAllDevicesWithObserver(self, observer, handler):
        self._handler = handler
        return [self.Device(model) for model in self._machine.cards], object()

    def post(self, model, what):
        self._handler(self.Device(model), f"MTLDevice{what}")


@pytest.fixture
def mac(machine, monkeypatch):
    api = Metal(machine)
    monkeypatch.setattr(rescan, "fingerprint", frozenset)
    monkeypatch.setattr(metal, "observe", functools.partial(metal.observe_through, api))
    return api


@pytest.fixture
def events():
    return queue.SimpleQueue()


@pytest.fixture
def data(random):
    return random.random((3000, 8))


def told(events):
    event = events.get(timeout=60)
    return event.kind, event.device.model


def test_the_rescan_tells_of_cards_and_not_of_monitors(machine, events):
    machine.plug("First")
    with sf.watch(events.put):
        probes = machine.probes
        (machine.folder / "card1-DP-2").touch()
        time.sleep(0.1)
        assert machine.probes == probes  # so no driver was loaded
        machine.plug("Second")
        assert told(events) == ("added", "Second")
        machine.unplug("First")  # which renames the second
        assert told(events) == ("removed", "First")
        assert [device.model for device in sf.devices()[:-1]] == ["Second"]
        thread = hotplug._monitor._thread
    machine.plug("Third")
    thread.join(60)
    assert events.empty()
    assert not thread.is_alive()


def test_a_card_that_torch_still_lists_is_seen_to_go(machine, events):
    machine.plug("Radeon Pro W7900")
    machine.driven = (stand_ins.gpu_info("rocm:0", model="Radeon Pro W7900"),)
    with sf.watch(events.put):
        machine.unplug("Radeon Pro W7900")
        assert events.get(timeout=60) == hotplug.DeviceEvent("removed", machine.driven[0])


def test_a_failing_callback_does_not_stop_the_others(machine, events, caplog):
    with sf.watch(lambda event: 1 / 0), sf.watch(events.put):
        machine.plug("First")
        assert told(events) == ("added", "First")
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(TypeError, match="callback must be a function"):
        sf.watch(None)


def test_all_follows_the_cards_with_nobody_watching(machine, dictate, data):
    dictate({"wgpu:0": 1, "wgpu:1": 1, "cpu": 1})
    expected = answers.nearest(data, data[:9], 4)
    with sf.Index(data, device="all") as index:
        for change, model, names in [
            (machine.plug, "First", {"wgpu:0", "cpu"}),
            (machine.plug, "Second", {"wgpu:0", "wgpu:1", "cpu"}),
            (machine.unplug, "First", {"wgpu:0", "cpu"}),
            (machine.unplug, "Second", {"cpu"}),
        ]:
            change(model)
            result = index.search(data[:9], 4)
            answers.assert_identical(result, expected)
            assert set(result.report.shares) == names


def test_a_list_follows_its_own_card_and_takes_no_other(machine, dictate, data):
    dictate({"wgpu:0": 1, "wgpu:1": 1, "cpu": 1})
    machine.plug("Mine")
    machine.plug("Theirs")
    with sf.Index(data, device=["wgpu:0", "cpu"]) as index:
        machine.unplug("Mine")
        report = index.search(data[:9], 4).report
        assert report.shares == {"cpu": 1}
        assert "wgpu:0 (Mine) was removed" in report.reason
        machine.plug("Mine")
        assert set(index.search(data[:9], 4).report.shares) == {"wgpu:1", "cpu"}


def test_a_safe_removal_drains_and_releases_the_card(machine, mac, dictate, data, events, tmp_path):
    dictate({"wgpu:0": 1, "cpu": 1})
    machine.plug("eGPU")
    shared, named = sf.Index(data, device="all"), sf.Index(data, device="wgpu:0")
    expected, (device,) = answers.nearest(data, data[:9], 4), machine.workers.values()
    with sf.watch(lambda event: events.put((event.kind, device.worker.pid))):
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(device.worker.call, stand_ins.work, 0.5, tmp_path / "started")
            while not (tmp_path / "started").exists() and not call.done():
                time.sleep(0.01)
            mac.post("eGPU", "RemovalRequested")
            assert call.result() == "done"
        assert events.get(timeout=60) == ("removal requested", None)

        result = shared.search(data[:9], 4)
        answers.assert_identical(result, expected)
        assert result.report.shares == {"cpu": 1}
        assert "wgpu:0 (eGPU) is being removed" in result.report.reason
        with pytest.raises(sf.DeviceLostError, match="wgpu:0 is being removed"):
            named.search(data[:9], 4)
        assert device.worker.pid is None

        machine.unplug("eGPU")
        mac.post("eGPU", "WasRemoved")
        assert events.get(timeout=60)[0] == "removed"
        machine.plug("eGPU")
        mac.post("eGPU", "WasAdded")
        assert events.get(timeout=60)[0] == "added"
    assert set(shared.search(data[:9], 4).report.shares) == {"wgpu:0", "cpu"}
    answers.assert_identical(named.search(data[:9], 4), expected)


def test_metal_tells_twins_apart(machine, mac):
    machine.cards += ["Twin", "Other"]
    notices, second = [], Metal.Device("Twin")
    second.registryID = lambda: 2
    metal.observe(notices.append)
    for what in ("WasAdded", "RemovalRequested"):
        mac._handler(second, f"MTLDevice{what}")
    assert notices == [("added", "Twin", 1), ("removal requested", "Twin", 1)]


def test_a_real_adapter_is_seen_to_come_and_go(lavapipes, monkeypatch, tmp_path, events):
    monkeypatch.setattr(rescan, "FOLDERS", [str(tmp_path)])
    monkeypatch.setattr(hotplug, "RESCAN_SECONDS", 0.01)
    lavapipes(1)
    registry.forget()
    with sf.watch(events.put):
        for count, change, kind in ((2, "touch", "added"), (1, "unlink", "removed")):
            lavapipes(count)
            getattr(tmp_path / "renderD129", change)()
            event = events.get(timeout=60)
            assert (event.kind, event.device.name) == (kind, "wgpu:1")


PROGRAM = """
import os, sys
from surefoot._cli.main import main
from surefoot._devices import rescan, registry
from surefoot._protocols.backend import Findings
from surefoot._protocols.backend import DeviceInfo

card = DeviceInfo("wgpu:0", "external", "AMD", "eGPU", "wgpu", None)
rescan.FOLDERS = [sys.argv[1]]
triton, opencl, wgpu = registry.gpu_drivers()
triton.finds_in_worker = opencl.finds_in_worker = wgpu.finds_in_worker = lambda: False
triton.find = opencl.find = lambda: Findings(())
wgpu.find = lambda: Findings((card,) * len(os.listdir(sys.argv[1])))
sys.exit(main(["devices", "--watch", "--json"]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it plants a Linux device node")
def test_the_command_prints_events_until_interrupted(tmp_path):
    interruptible = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [sys.executable, "-c", PROGRAM, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=interruptible) as process:
        try:
            assert json.loads(process.stdout.readline())["event"] == "present"
            (tmp_path / "card0").touch()
            event = json.loads(process.stdout.readline())
        finally:
            process.send_signal(signal.SIGINT)
    assert (event["event"], event["device"]["model"]) == ("added", "eGPU")
    assert process.returncode in (130, -signal.SIGINT)
