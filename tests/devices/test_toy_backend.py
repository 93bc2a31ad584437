"""One line registers a backend. The conformance suite runs on this one too, as the rig "toy"."""

import numpy as np
import pytest
from support import answers, planted_drivers, toy_backend
from support.devices import RIGS

import surefoot as sf
from surefoot._cli.main import main
from surefoot._protocols.backend import Findings


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    planted_drivers.bare_registry(monkeypatch)
    for backend in ("triton", "opencl", "wgpu"):
        planted_drivers.finds(monkeypatch, backend, lambda: Findings(()))
    with toy_backend.registered():
        yield


def test_it_is_listed(capsys):
    assert [device.name for device in sf.devices()] == ["toy:0", "cpu"]
    assert main(["devices"]) == 0
    assert "The best GPU is toy:0" in capsys.readouterr().out


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("device", ["auto", "gpu", "toy", "toy:0"])
def test_it_is_chosen(rows, device, isolate):
    with sf.configure(isolate=isolate), sf.Index(rows, device=device) as index:
        result = index.search(rows[:40], 5)
    assert (result.report.device, result.report.precision) == ("toy:0", "int8")
    answers.assert_identical(result, answers.nearest(rows, rows[:40], 5))


def test_it_streams_shares_and_saves(rows, tmp_path):
    expected = answers.nearest(rows, rows[:40], 5)
    streamed = sf.knn(rows, rows[:40], 5, device="toy:0", memory_limit=400_000)
    assert "streamed" in streamed.report.reason
    answers.assert_identical(streamed, expected)
    assert "on toy:0, cpu" in repr(sf.Index(rows, device="all"))
    sf.Index(rows, device="toy:0").save(tmp_path / "rows.sfi")
    answers.assert_identical(sf.Index.load(tmp_path / "rows.sfi").search(rows[:40], 5), expected)


def test_it_multiplies_and_loops():
    product, report = sf.matmul(np.eye(3), np.eye(3), "gpu", return_report=True)
    assert report.device == "toy:0" and (product == np.eye(3)).all()
    assert sf.loop(lambda x: x + 1, np.float32(0), 5, "toy:0") == 5


def test_the_conformance_suite_runs_on_it():
    (rig,) = (rig for rig in RIGS if rig.backend == "toy")
    assert isinstance(rig.device.backend, toy_backend.ToyBackend)
