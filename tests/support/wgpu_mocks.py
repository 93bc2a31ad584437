"""Backends on a real adapter that behave as Metal and Direct3D do. A worker can import them."""

import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from support.wgpu_devices import adapter_index
from surefoot._backends.gpu_common.speed import Rates
from surefoot._backends.wgpu import backend as backend_module
from surefoot._backends.wgpu.adapters import list_adapters
from surefoot._backends.wgpu.runtime import Dispatch
from surefoot._errors import OutOfMemoryError

RATES = Rates(4e9, 4e9)


def backend_for(which, rates=RATES, **changes):
    adapter = replace(list_adapters()[adapter_index(which)], **changes)
    with mock.patch.object(backend_module, "list_adapters", lambda: [adapter]):
        return backend_module.WgpuBackend(0, rates=rates)


def direct3d(which, features):
    real = list_adapters()[adapter_index(which)].handle
    handle = SimpleNamespace(features=features, request_device_sync=real.request_device_sync)
    return backend_for(which, None, api="D3D12", handle=handle)


def editing(backend, edit):
    """The compiler is given `edit(source)`."""
    device = backend.runtime._device
    create = device.create_shader_module
    device.create_shader_module = lambda code: create(code=edit(code))
    return backend


def refusing(which, marks, rates=RATES):
    """wgpu itself refuses to make a pipeline of a shader that holds any of these texts."""
    refused = []

    def edit(source):
        if not any(mark in source for mark in marks):
            return source
        refused.append(source)
        return source.replace("fn main(", "fn other(")

    backend = editing(backend_for(which, rates), edit)
    backend.refused = refused
    return backend


def slow_compiler(which, seconds):
    return editing(backend_for(which), lambda source: time.sleep(seconds) or source)


def compile_one(backend):
    return list(backend.runtime.pipeline("@compute @workgroup_size(1) fn main() {}").bindings)


def metal(which, trigger):
    """While the file `trigger` exists, the next submission with the work that it names fails.

    As in wgpu 29, that work is dropped, a poll then reports that all is done, and a blocking wait
    would never return. The work is "compute", which spares a lone stamp, or "copy".
    """
    backend = backend_for(which, api="Metal")
    runtime, trigger = backend.runtime, Path(trigger)
    record = runtime._record

    def failing(commands):
        passes = [each for each in commands if isinstance(each, Dispatch)]
        copies = [each for each in commands if not isinstance(each, Dispatch)]
        work = trigger.read_text() if trigger.exists() else None
        if (work == "compute" and len(passes) > 1) or (work == "copy" and copies):
            trigger.unlink()
            return record(copies if work == "compute" else passes)
        return record(commands)

    runtime._record = failing
    return backend


def metal_poll(poll, busy_polls=0):
    """Stands for wgpuDevicePoll. The device seems busy for so many calls of each wait."""
    left = [busy_polls]

    def polled(device, blocking, index):
        assert not blocking, "this wait would never return after a failure"
        left[0] -= 1
        if left[0] >= 0 or not poll(device, False, index) & 0xFF:
            return 0x4CFEAB00  # only the lowest byte is the answer
        left[0] = busy_polls
        return 0x4CFEAB01

    return polled


def metal_in_a_worker(which, trigger):
    from surefoot._backends.wgpu.polling import libf

    libf.wgpuDevicePoll = metal_poll(libf.wgpuDevicePoll)
    return metal(which, trigger)


def short_of_memory(which, most_queries):
    backend = backend_for(which)
    select = backend.select

    def refusing_more(rows, table, queries, *others):
        if len(queries.codes) > most_queries:
            raise OutOfMemoryError("planted")
        return select(rows, table, queries, *others)

    backend.select = refusing_more
    return backend
