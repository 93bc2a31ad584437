import pytest
from support.wgpu_devices import ADAPTERS, wgpu_device


@pytest.fixture(scope="session", params=ADAPTERS)
def which(request):
    return request.param


@pytest.fixture(scope="session")
def roomy(which):
    """A device with the adapter's own limits."""
    return wgpu_device(which)


@pytest.fixture(scope="session")
def cramped(which):
    """A device whose bindings, and so its workspace, hold half a megabyte."""
    return wgpu_device(which, binding_bytes=512 << 10)
