import importlib.util
import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Triton reads this when a kernel is defined, so one process cannot both interpret and compile.
    if "not gpu" in config.getoption("markexpr"):
        os.environ["TRITON_INTERPRET"] = "1"
    # Triton and lavapipe each bring an LLVM, and loading Triton's second can crash the process.
    if importlib.util.find_spec("triton"):
        importlib.import_module("triton")


def pytest_generate_tests(metafunc):
    """A test that takes `rig` runs on every backend, and one that takes `gpu_rig` on real GPUs."""
    from support.devices import RIGS

    for argument in {"rig", "gpu_rig"} & set(metafunc.fixturenames):
        chosen = [rig for rig in RIGS if rig.gpu or argument == "rig"]
        marked = [pytest.param(r, id=r.label, marks=[pytest.mark.gpu] * r.gpu) for r in chosen]
        metafunc.parametrize(argument, marked)
