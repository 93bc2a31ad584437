import functools
import json
import sys
from dataclasses import dataclass

import pytest
from doctor import planted
from support import planted_drivers

from surefoot._cli.main import main
from surefoot._devices import registry
from surefoot._devices.device import IsolatedDevice
from surefoot._doctor import displays, drivers, idle, install, runner, speed
from surefoot._doctor.results import Result
from surefoot._protocols.backend import Findings
from surefoot._util import install_advice, pci

LINUX = install_advice.System("linux", "x86_64", ("debian",))


@pytest.fixture(autouse=True, scope="module")
def every_finding_has_a_next_step():
    """Whether it was made in this process or came from a worker."""
    made, initialise = [], Result.__init__

    def record(result, *arguments, **named):
        initialise(result, *arguments, **named)
        made.append(result)

    def unpickle(result, state):
        record(result, **state)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Result, "__init__", record)
        monkeypatch.setattr(Result, "__setstate__", unpickle, raising=False)
        yield
    assert not [each for each in made if each.status in ("warn", "fail") and not each.remedies]


@dataclass
class Outcome:
    code: int
    document: dict

    def __getitem__(self, check):
        """The last result of that name, which is the GPU's if there is one."""
        return [result for result in self.results if result["check"] == check][-1]

    @property
    def results(self):
        return [result for section in self.document["sections"] for result in section["results"]]

    def having(self, status):
        return {result["check"] for result in self.results if result["status"] == status}


class Machine:
    """A computer with no GPU, no display and no NVIDIA library, until a test gives it some."""

    def __init__(self, root, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys
        folders = [root / name for name in ("pci", "drm", "dev", "holders", "site")]
        self.pci, self.drm, self.dev, self.holders, self.site = folders
        for folder in folders:
            folder.mkdir()
        monkeypatch.setattr(pci, "DEVICES", self.pci)
        monkeypatch.setattr(displays, "CONNECTORS", self.drm)
        monkeypatch.setattr(drivers, "NODES", self.dev)
        monkeypatch.syspath_prepend(self.site)
        (self.site / "pynvml.py").write_text("raise ImportError")
        monkeypatch.delitem(sys.modules, "pynvml", raising=False)
        for variable in ("DISPLAY", "GPU_MAX_HW_QUEUES", "SUREFOOT_DEVICE", "SUREFOOT_QUEUES"):
            monkeypatch.delenv(variable, raising=False)
        planted_drivers.bare_registry(monkeypatch)
        monkeypatch.setattr(install_advice, "system", lambda: LINUX)
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        for name, seconds in (("SETTLE", 0.1), ("WINDOW", 0.3), ("LONGEST", 0.6)):
            monkeypatch.setattr(idle, f"{name}_SECONDS", seconds)
        self.finds("triton", "torch is not installed")
        self.finds("opencl", "no OpenCL driver is installed")
        self.finds("wgpu", "wgpu finds no GPU")

    def finds(self, backend, problem, *usable):
        planted_drivers.finds(self._monkeypatch, backend, lambda: Findings(usable, problem))

    def nvml(self, fault=None):
        (self.site / "pynvml.py").write_text(f"FAULT = {fault!r}\n{planted.FAKE_NVML}")

    def plug_in(self, fault=None, info=planted.RADEON):
        """The real code opens it, with the environment that it would give a real card."""
        self.finds("triton", None, info)
        opener = functools.partial(planted.open_stand_in, fault, self.holders)
        device = IsolatedDevice(info, opener, registry.driver_of(info).worker_environment)
        planted_drivers.torch_is(self._monkeypatch, info.name.partition(":")[0])
        for name in ("_unopenable", "_isolated", "_keys"):
            self._monkeypatch.setattr(registry, name, {})
        planted_drivers.opens(self._monkeypatch, lambda info: device)

    def doctor(self, *arguments):
        code = main(["doctor", "--json", *map(str, arguments)])
        return Outcome(code, json.loads(self._capsys.readouterr().out))

    def examine_card(self, *arguments, cpu=(1e3, 1e3)):
        """Without the install checks, and with a CPU of these rates."""

        def time_the_cpu(runner):
            runner._cpu_rates = speed.Rates(cpu[0], 1, cpu[1], 1)

        self._monkeypatch.setattr(install, "checks", list)
        self._monkeypatch.setattr(runner, "_find_displays", lambda: displays._from_sysfs(self.drm))
        self._monkeypatch.setattr(runner.Doctor, "_time_the_cpu", time_the_cpu)
        return self.doctor("--device", "gpu", *arguments)


@pytest.fixture
def machine(tmp_path, monkeypatch, capsys):
    yield Machine(tmp_path, monkeypatch, capsys)
    sys.modules.pop("pynvml", None)
