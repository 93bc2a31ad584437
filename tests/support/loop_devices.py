"""The devices that loops are tested on, in the test's own process."""

import functools
from dataclasses import replace

import pytest

import surefoot as sf
from support.wgpu_devices import wgpu_device
from surefoot._devices import registry
from surefoot._devices.device import Device
from surefoot._protocols.backend import DeviceInfo

GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("card", "torch-gpu")]
# On "cpu" a JAX or torch step runs in its own framework. "reference" interprets its graph.
DEVICES = ["reference", "lavapipe", *GPUS]


class _Engine:
    def __init__(self, engine):
        self.graphs = lambda: engine


def with_engine(device, engine, name=None):
    return Device(replace(device.info, name=name or device.info.name), _Engine(engine))


@functools.cache
def loop_device(name):
    if name == "cpu":
        return registry.open_cpu()
    if name == "reference":
        return registry.open_device(name)
    if name == "torch-gpu":
        gpu = next(gpu for gpu in sf.devices() if gpu.backend == "triton")
        return registry.open_device(gpu.name, host_data=False)
    if name == "torch-replayed":
        return _torch_replayed()
    return wgpu_device(name)


def _torch_replayed():
    """torch on the CPU, where calling the work again stands in for replaying a CUDA graph."""
    from surefoot._backends.triton.card import Card
    from surefoot._backends.triton.graph import TorchLibrary

    class Replaying(TorchLibrary):
        def can_record(self):
            return True

        def record(self, work):
            work()
            return work

    info = DeviceInfo("torch", "software", "torch", "CPU tensors", "triton", None)
    return Device(info, _Engine(Replaying(Card("cpu"))))


def rk4_steps(device):
    """A second repeats the first's operations, and takes lavapipe seconds to compile."""
    return 1 if device.info.kind == "software" else 2


def tuned(name, **changes):
    """A wgpu device with a GPU's schedule, or a variant of it."""
    from surefoot._backends.wgpu.graph.runner import WgslCompiler
    from surefoot._backends.wgpu.graph.schedule import Tuning

    device = loop_device(name)
    return with_engine(device, WgslCompiler(device.backend.runtime, Tuning(**changes)))
