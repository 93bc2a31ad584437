import contextlib
import gc
import os
import sys

import pytest
import threadpoolctl
from support.loop_devices import DEVICES, loop_device

# The frameworks' own CPU results are the reference, and JAX would otherwise take most of a card.
os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture(scope="module", autouse=True)
def _little_overhead():
    """Steps here are tiny, so time goes to XLA's optimiser, to idle threads that spin, and to
    collections that look through the frameworks' modules."""
    with contextlib.ExitStack() as stack:
        if jax := sys.modules.get("jax"):
            jax.config.update("jax_disable_most_optimizations", True)
            stack.callback(jax.config.update, "jax_disable_most_optimizations", False)
        stack.enter_context(threadpoolctl.threadpool_limits(1))
        gc.freeze()
        stack.callback(gc.unfreeze)
        yield


@pytest.fixture(params=DEVICES)
def device(request):
    return loop_device(request.param)
