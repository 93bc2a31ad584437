import os

import pytest
from support.loop_devices import DEVICES, loop_device

# The frameworks' own CPU results are the reference, and JAX would otherwise take most of a card.
os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture(params=DEVICES)
def device(request):
    return loop_device(request.param)
