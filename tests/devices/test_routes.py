"""Through which backend a job reaches a card that several can drive."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support import planted_drivers
from support.stand_ins import gpu_info

import surefoot as sf
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._cli.main import main
from surefoot._devices import registry, selection
from surefoot._devices.device import Device

# The CPU takes 12 s over the first on 16 threads.
SHORT, LONG = 1e13, 1e16
DATA = np.zeros((1, 1))


class Card(CpuBackend):
    matrix_units = True

    def __init__(self):
        super().__init__()
        self.warmed, self.warming = [], threading.Event()

    def uses_matrix_units(self):
        return self.matrix_units

    def warm(self, *shape):
        self.warmed.append(shape)
        self.warming.set()


@pytest.fixture
def card(machine, monkeypatch):
    """One card under three names, in a new process. `asked` lists the drivers that looked."""

    def plant(*names, **options):
        devices = {n: Device(gpu_info(n, vendor="NVIDIA"), Card()) for n in names or NAMES}
        machine(*devices.values(), **options)
        return devices

    NAMES = ("cuda:0", "opencl:0", "wgpu:0")
    for name, seconds in (("triton", 3.0), ("opencl", 0.7)):
        driver = type(planted_drivers.driver_named(name))
        monkeypatch.setattr(driver, "start_seconds", lambda self, seconds=seconds: seconds)
        monkeypatch.setattr(driver, "vendors", lambda self: ("NVIDIA",))
    with sf.configure(threads=16):
        yield plant


def chosen(work, wanted="auto", data=DATA, **options):
    devices = selection.select(wanted, data, work=work, **options)
    devices.begin(work)
    return devices.available()[0].name, devices.reason


def asked():
    return {driver.name for driver in registry.gpu_drivers() if registry.has_looked(driver)}


@pytest.mark.parametrize("wanted", ["auto", "gpu"])
def test_a_short_job_asks_only_the_backend_that_starts_first(card, wanted):
    card()
    name, reason = chosen(SHORT, wanted)
    assert name == "opencl:0" and asked() == {"opencl"}
    assert wanted == "gpu" or "triton takes too long to start" in reason
    assert chosen(LONG, wanted)[0] == "cuda:0"


def test_the_card_is_listed_once_and_keeps_its_names(card, capsys):
    assert [chosen(0, name)[0] for name in card()] == ["cuda:0", "opencl:0", "wgpu:0"]
    assert [device.name for device in sf.devices()] == ["cuda:0", "cpu"]
    main(["devices"])
    assert "Short jobs on host data take opencl:0" in capsys.readouterr().out
    card("opencl:0", "wgpu:0")
    assert [device.name for device in sf.devices()] == ["opencl:0", "cpu"]


def test_a_job_that_only_a_missing_backend_would_repay_stays_on_the_cpu(card):
    card("cuda:0")
    name, reason = chosen(1.5e12)
    assert name == "cpu" and "triton" not in asked() and "triton takes too long" in reason
    assert chosen(SHORT)[0] == "cuda:0"


def test_data_on_the_card_stays_with_the_backend_that_holds_it(card, monkeypatch):
    card()
    monkeypatch.setattr(type(planted_drivers.driver_named("triton")), "holder", lambda *_: "cuda:0")
    tensor = SimpleNamespace()
    assert chosen(1, "auto", tensor)[0] == chosen(1, "gpu", tensor)[0] == "cuda:0"


def test_an_index_moves_to_the_fastest_backend_for_a_long_search_and_never_back(card):
    card()
    devices, names = selection.select("auto", DATA), []
    for work in (1, SHORT, 10 * SHORT, 1, LONG, SHORT):
        devices.begin(work)
        names.append(devices.available()[0].name)
    assert names == ["cpu", "opencl:0", "opencl:0", "opencl:0", "cuda:0", "cuda:0"]


def test_without_matrix_units_opencl_is_the_last_resort(card):
    card("opencl:0", "wgpu:0", slow=["opencl:0"])
    assert chosen(SHORT)[0] == sf.devices()[0].name == "wgpu:0"
    card("opencl:0", slow=["opencl:0"])
    assert chosen(SHORT)[0] == sf.devices()[0].name == "opencl:0"


@pytest.mark.parametrize(("other", "expected"), [("wgpu:0", "wgpu:0"), ("cpu", "opencl:0")])
def test_so_it_is_when_its_micro_kernel_fails_the_known_answer(card, other, expected):
    card("opencl:0", *{other} - {"cpu"})["opencl:0"].backend.matrix_units = False
    with pytest.warns(RuntimeWarning, match="opencl:0 .* cannot use its matrix units"):
        assert chosen(SHORT)[0] == expected


def test_when_opencl_fails_the_card_is_reached_another_way(card):
    card()
    devices = selection.select("auto", DATA)
    devices.begin(SHORT)
    with pytest.warns(RuntimeWarning, match="opencl:0 failed.*going on with wgpu:0"):
        devices.fail(devices.available()[0], sf.DeviceLostError("planted"))


def test_loops_go_to_another_backend_unless_opencl_is_named(card):
    card("opencl:0", "wgpu:0")
    for wanted in ("auto", "gpu", "all"):
        assert chosen(SHORT, wanted, loops=True)[0] == "wgpu:0"
    for wanted in ("opencl:0", "opencl", ["cpu", "opencl:0"]):
        with pytest.raises(sf.DeviceUnavailableError, match="cannot run loops"):
            chosen(SHORT, wanted, loops=True)


@pytest.mark.parametrize(
    ("vendor", "by_opencl", "by_wgpu", "same"),
    [
        ("Intel", "Intel(R) Arc(TM) A770 Graphics", "Intel(R) Arc(tm) A770 Graphics (DG2)", True),
        ("Intel", "Intel(R) Graphics [0x56a0]", "Intel(R) Arc(tm) A770 Graphics (DG2)", True),
        ("Intel", "Intel(R) Data Center GPU Max 1100", "Intel(R) Arc(tm) A380 Graphics", False),
        ("AMD", "Radeon RX 7900 XTX", "AMD Radeon RX 7900 XTX (RADV NAVI31)", True),
    ],
)
def test_each_drivers_name_for_a_card_is_recognised(vendor, by_opencl, by_wgpu, same):
    cards = (
        gpu_info(n, "discrete", vendor, m)
        for n, m in (("opencl:0", by_opencl), ("wgpu:0", by_wgpu))
    )
    assert registry.alike(*cards) == same


def test_the_patched_fit_opens_the_card_and_compiles_meanwhile(card, monkeypatch):
    from sklearn.neighbors import NearestNeighbors

    import surefoot.sklearn
    from surefoot._protocols.metrics import Measure
    from surefoot.sklearn import _routing

    backend = card()["opencl:0"].backend
    monkeypatch.setattr(_routing, "_FEWEST_VALUES_EXPECTED", 1)
    monkeypatch.setattr(_routing, "EXPECTED_QUERIES", SHORT / 3200)
    rows = np.random.default_rng(0).random((100, 32), np.float32)
    with surefoot.sklearn.patch():
        NearestNeighbors(algorithm="kd_tree").fit(rows)
        NearestNeighbors().fit(rows[:1])
        _routing._wait_for_opening()
        assert not asked()
        NearestNeighbors(metric="cosine").fit(rows)
        assert backend.warming.wait(30)
        _routing._wait_for_opening()
    assert backend.warmed == [(Measure.CHORD, 32, "float32")] and asked() == {"opencl"}


def test_nothing_imports_torch_ahead_of_need(card):
    card("cuda:0")
    assert selection.open_early("auto", LONG) is None
    assert selection.open_early("auto", SHORT)() is None and "triton" not in asked()


def test_a_card_in_this_process_frees_its_scratch_when_idle(until):
    released, backend = [], CpuBackend()
    backend.release = lambda: released.append(True)
    index = sf.Index(DATA, device=Device(gpu_info("opencl:7"), backend, releases_when_idle=True))
    assert not released
    with sf.configure(idle_timeout=0.01):
        index.search(DATA.tolist(), 1)
    until(lambda: released)
