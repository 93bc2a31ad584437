import numpy as np
import pytest
from support.wgpu_devices import wgpu_device


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def lavapipe():
    return wgpu_device("lavapipe")


@pytest.fixture(params=["cpu", "lavapipe"])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("lavapipe")
