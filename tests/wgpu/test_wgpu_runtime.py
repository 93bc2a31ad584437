"""Adapters, buffers, transfers and submissions."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import wgpu

import surefoot as sf
from surefoot._backends.wgpu.adapters import distinct
from surefoot._backends.wgpu.backend import WgpuBackend
from surefoot._backends.wgpu.runtime import Copy, Span
from surefoot._errors import DeviceUnavailableError, OutOfMemoryError
from surefoot._util import heartbeat

ADD = """
@group(0) @binding(0) var<storage, read_write> values: array<u32>;
@group(0) @binding(1) var<uniform> unused: vec4<u32>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    values[id.x] += select(0u, STEP + u32(SCALE), ON);
}
"""


@pytest.fixture
def runtime(roomy):
    return roomy.backend.runtime


def adding(runtime, buffer, step):
    pipeline = runtime.pipeline(ADD, {"STEP": step, "SCALE": 0.5, "ON": True})
    return runtime.dispatch(pipeline, {"values": buffer, "unused": runtime.buffer(16, True)}, (1,))


def handle(model, api, kind="DiscreteGPU", ids=(0, 0)):
    info = {"device": model, "description": "", "backend_type": api, "adapter_type": kind}
    return SimpleNamespace(info={**info, "vendor_id": ids[0], "device_id": ids[1]})


def test_each_card_is_listed_once_and_twins_stay_two():
    first, second = (handle("RTX", "Vulkan", ids=(0x10DE, 1)) for _ in range(2))
    handles = [
        handle("Basic Render Driver", "D3D12", "CPU", (0x1414, 0x8C)),
        *(handle("RTX", "D3D12", ids=(0x10DE, 1)) for _ in range(2)),
        handle("RTX/PCIe/SSE2", "OpenGL", "Unknown"),
        first,
        second,
        handle("UHD", "D3D12", "IntegratedGPU", (0x8086, 2)),
    ]
    adapters = distinct(handles)
    assert [(a.index, a.model, a.api) for a in adapters] == [
        (0, "RTX", "Vulkan"),
        (1, "RTX", "Vulkan"),
        (2, "UHD", "D3D12"),
        (3, "Basic Render Driver", "D3D12"),
    ]
    assert adapters[0].handle is first and adapters[1].handle is second
    assert distinct(handles[::-1]) == adapters


def test_metal_cards_without_ids_are_all_kept():
    assert len(distinct([handle("Vega II", "Metal"), handle("Vega II", "Metal")])) == 2


@pytest.mark.parametrize("index", [-1, 99])
def test_a_missing_adapter_is_named(index):
    with pytest.raises(DeviceUnavailableError, match=f"no wgpu adapter {index}"):
        WgpuBackend(index)


@pytest.mark.parametrize("size", [0, 1, 7, 4096, (33 << 20) + 5])
def test_bytes_come_back_unchanged(runtime, size):
    data = np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8)
    assert np.array_equal(runtime.download(runtime.upload(data), np.uint8, size), data)


def test_strided_arrays_arrive_in_c_order(runtime):
    data = np.arange(60, dtype=np.float32).reshape(6, 10).T[::2]
    assert np.array_equal(runtime.download(runtime.upload(data), "f4", 29, 4), data.ravel()[1:])


def test_commands_run_in_order(runtime):
    values, copy = runtime.buffer(256), runtime.buffer(256)
    add = adding(runtime, values, 3)
    clear = Copy(Span(runtime.buffer(4), 0, 4), values, 4)
    runtime.submit([add, add, Copy(Span(values, 0, 8), copy, 4), clear, add])
    assert runtime.download(values, np.uint32, 3).tolist() == [9, 3, 9]
    assert runtime.download(copy, np.uint32, 4).tolist() == [0, 6, 6, 0]


def test_pipelines_are_cached_by_their_constants(runtime):
    one, same, other = (adding(runtime, runtime.buffer(256), s).pipeline for s in (1, 1, 2))
    assert one is same and one is not other


def test_threads_do_not_see_each_other(runtime):
    def count(step):
        values = runtime.buffer(256)
        add = adding(runtime, values, step)
        for turn in range(1, 21):
            runtime.submit([add])
            assert (runtime.download(values, np.uint32, 64) == turn * step).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(1, 5)))


def test_a_stream_of_submissions_shows_signs_of_life(runtime, monkeypatch):
    add, beats = adding(runtime, runtime.buffer(256), 1), []
    monkeypatch.setattr(heartbeat, "beat", lambda: beats.append(None))
    for _ in range(10):
        runtime.submit([add])
    assert len(beats) >= 4


def test_a_buffer_beyond_the_limit_is_out_of_memory(runtime):
    with pytest.raises(OutOfMemoryError, match="in one buffer"):
        runtime.buffer(runtime.limits.buffer_bytes + 1)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("In wgpuDeviceCreateBuffer\n    Not enough memory left.", OutOfMemoryError),
        ("In wgpuDeviceCreateBuffer\n    Parent device is lost", sf.DeviceLostError),
        ("Invalid usage flags", wgpu.GPUValidationError),
    ],
)
def test_failures_are_told_apart(runtime, monkeypatch, words, expected):
    def refuse(**arguments):
        raise wgpu.GPUValidationError(words)

    monkeypatch.setattr(runtime._device, "create_buffer", refuse)
    with pytest.raises(expected):
        runtime.buffer(16)


def test_a_dispatch_that_wgpu_refuses_is_an_error_before_it_is_submitted(roomy):
    import wgpu

    runtime = roomy.backend.runtime
    pipeline = runtime.pipeline("@compute @workgroup_size(1) fn main() {}")
    with pytest.raises(wgpu.GPUError):
        runtime.submit([runtime.dispatch(pipeline, [], (runtime.limits.grid + 1,))])
    runtime.wait()
