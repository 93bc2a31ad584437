"""A worker that dies, hangs or runs out of memory costs an error at most."""

import functools
import os
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from support import planted_drivers, stand_ins
from support.stand_ins import Sabotaged, Servant, gpu_info

import surefoot as sf
from surefoot._devices import registry, selection
from surefoot._devices.worker import supervisor
from surefoot._errors import DeviceUnavailableError, OutOfMemoryError

DEADLINE = 1.0
ABORTED = "signal 6" if psutil.POSIX else "(status 0xC0000409|code 3)"
MISHAPS = [
    ("kill", sf.DeviceLostError, f"wgpu:0 {stand_ins.KILLED}"),
    ("abort", sf.DeviceLostError, f"{ABORTED}.*the driver panicked"),
    ("stop", sf.DeviceLostError, "silent for 1 s"),
    ("spin", sf.DeviceLostError, "silent for 1 s"),
    ("raise", sf.DeviceLostError, "DriverError: queue 0 is on fire"),
    pytest.param(
        "exhaust",
        OutOfMemoryError,
        "ran out of memory",
        marks=pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS"),
    ),
]


@pytest.fixture
def trigger(tmp_path):
    return tmp_path / "trigger"


@pytest.fixture
def every_job_is_big(monkeypatch):
    monkeypatch.setattr(selection, "worth_a_gpu", lambda *_: True)


def assert_right(result, rows):
    expected = sf.knn(rows, rows[:40], 5, device="cpu")
    assert np.array_equal(result.ids, expected.ids)
    assert np.array_equal(result.distances, expected.distances)


def deadline_for(how):
    """Only a hang needs a short one, which a busy machine could trip in other cases."""
    return sf.configure(deadline=DEADLINE if how in ("stop", "spin") else 60)


@pytest.mark.parametrize(("how", "error", "message"), MISHAPS)
def test_a_named_device_raises_and_the_next_call_works(
    isolated, rows, trigger, how, error, message
):
    device = isolated(Sabotaged, trigger)
    index = sf.Index(rows, device=device)
    pid = device.worker.pid
    trigger.write_text(how)
    started = time.monotonic()
    with deadline_for(how), pytest.raises(error, match=message):
        index.search(rows[:40], 5)
    assert time.monotonic() - started < DEADLINE + 10  # far below the default deadline
    assert not psutil.pid_exists(pid)
    trigger.unlink(missing_ok=True)
    result = index.search(rows[:40], 5)
    assert result.report.device == "wgpu:0"
    assert_right(result, rows)


@pytest.mark.parametrize(("how", "error", "message"), MISHAPS)
def test_auto_finishes_on_the_cpu_and_says_why(
    isolated, machine, every_job_is_big, rows, trigger, how, error, message
):
    device = isolated(Sabotaged, trigger)
    machine(device)
    index = sf.Index(rows)
    trigger.write_text(how)
    with deadline_for(how), pytest.warns(RuntimeWarning, match=message):
        result = index.search(rows[:40], 5)
    assert result.report.device == "cpu" and result.report.reason.startswith("wgpu:0 failed")
    assert device.worker.pid is None, "the rows should have come from this process's copy"
    assert_right(result, rows)


def test_auto_tries_each_gpu_once_before_the_cpu(
    isolated, machine, every_job_is_big, rows, trigger
):
    names = ["wgpu:0", "cuda:0"]  # for so few rows, the one that starts sooner comes first
    machine(*(isolated(Sabotaged, trigger, info=gpu_info(name)) for name in names))
    index = sf.Index(rows)
    for lost, following in zip(names, ["cuda:0", "cpu"], strict=True):
        trigger.write_text("kill")
        with pytest.warns(RuntimeWarning, match=f"{lost} failed.*going on with {following}"):
            result = index.search(rows[:40], 5)
        assert result.report.device == following
        assert_right(result, rows)
    assert all(f"{name} failed" in result.report.reason for name in names)


def test_a_worker_that_died_between_calls_is_replaced(isolated, rows, until):
    device = isolated()
    index = sf.Index(rows, device=device)
    worker = psutil.Process(device.worker.pid)
    worker.kill()
    if psutil.POSIX:
        until(lambda: worker.status() == psutil.STATUS_ZOMBIE and worker.num_threads() <= 1)
    else:
        worker.wait()
    assert_right(index.search(rows[:40], 5), rows)


def test_a_stopped_worker_cannot_block_a_send(isolated):
    device = isolated()
    servant = device.host(Servant)
    psutil.Process(device.worker.pid).suspend()
    with sf.configure(deadline=0.3), pytest.raises(sf.DeviceLostError, match="silent"):
        servant.apply(len, bytes(16 << 20))


def test_a_driver_that_hangs_as_it_opens(isolated, monkeypatch):
    monkeypatch.setattr(supervisor, "START_SECONDS", 0.5)
    device = isolated(stand_ins.misbehave, "spin")
    with sf.configure(deadline=0.5), pytest.raises(sf.DeviceLostError, match="silent"):
        device.worker.start()
    assert device.worker.pid is None


def test_a_driver_that_aborts_as_it_opens(isolated, machine, rows):
    machine(isolated(stand_ins.misbehave, "abort"))
    with pytest.raises(DeviceUnavailableError, match=r"cannot be opened.*the driver panicked"):
        sf.Index(rows, device="wgpu:0")


def test_a_search_for_gpus_that_aborts_is_only_a_reason(monkeypatch):
    abort = functools.partial(stand_ins.misbehave, "abort")
    monkeypatch.setattr(type(planted_drivers.driver_named("wgpu")), "find", staticmethod(abort))
    monkeypatch.setattr(registry, "_found", {})
    assert sf.devices()[-1].name == "cpu"
    assert "the driver panicked" in registry.why_no_gpu()


def test_the_deadline_bounds_silence_and_not_the_job(isolated):
    servant = isolated().host(Servant)
    with sf.configure(deadline=DEADLINE):
        assert servant.apply(stand_ins.work, 2 * DEADLINE) == "done"
        with pytest.raises(sf.DeviceLostError):
            servant.apply(time.sleep, 2 * DEADLINE)


def test_one_long_call_of_the_native_core_is_not_silence(isolated):
    rows = np.random.default_rng(0).standard_normal((50_000, 64), np.float32)
    index = sf.Index(rows, "manhattan", isolated())
    count, seconds = 32, 0
    while seconds < 1.5 * DEADLINE:
        count *= 2
        with sf.configure(deadline=DEADLINE, threads=1):
            result = index.search(rows[:count], 4000)  # so large a k skips the scan
        seconds = result.report.seconds
    assert result.ids[:, 0].tolist() == list(range(count))


@pytest.fixture
def ctrl_c_once_started(tmp_path, until):
    started = tmp_path / "started"

    def press():
        until(started.exists)
        time.sleep(0.02)
        if psutil.POSIX:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        else:
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press, daemon=True).start()
    yield started
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_stops_the_call_and_keeps_the_workers_state(isolated, ctrl_c_once_started):
    servant = isolated().host(Servant)
    assert servant.count() == 1
    with pytest.raises(KeyboardInterrupt):
        servant.apply(stand_ins.work, 600, ctrl_c_once_started)
    assert servant.count() == 2


def test_the_users_own_alarm_is_not_taken_for_a_hang(isolated, ctrl_c_once_started):
    def ring(*_):
        raise TimeoutError("mine")

    servant = isolated().host(Servant)
    signal.signal(signal.SIGINT, ring)
    with pytest.raises(TimeoutError, match="mine"):
        servant.apply(stand_ins.work, 600, ctrl_c_once_started)


def test_ctrl_c_ends_a_worker_that_will_not_stop(isolated, ctrl_c_once_started, until):
    device = isolated()
    servant = device.host(Servant, "kept")
    with pytest.raises(KeyboardInterrupt):
        servant.apply(stand_ins.hang, ctrl_c_once_started)
    until(lambda: device.worker.pid is None)
    assert servant.kept() == "kept"


def test_ctrl_c_within_a_message_never_mixes_up_replies(isolated, monkeypatch):
    device = isolated()
    servant = device.host(Servant)
    channel = device.worker._instance.process._channel

    def interrupted(size):
        raise KeyboardInterrupt

    monkeypatch.setattr(channel, "_read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        servant.apply(stand_ins.same, "first")
    assert servant.apply(stand_ins.same, "second") == "second"


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["wgpu", "triton"])
def test_a_real_gpus_worker_is_killed_and_stopped_in_mid_search(backend):
    name = next((gpu.name for gpu in registry.candidates() if gpu.backend == backend), None)
    if name is None:
        pytest.skip(f"{backend} has no GPU")
    rows = np.random.default_rng(0).standard_normal((200_000, 100), np.float32)
    with sf.configure(isolate=True), sf.Index(rows, device=name) as index:
        worker = registry.open_device(name).worker
        for sent in (signal.SIGKILL, signal.SIGSTOP):
            index.search(rows[:40], 5)
            pid, exchange = worker.pid, worker._instance.process._await_reply
            # Just after the request has gone out.
            worker._instance.process._await_reply = lambda *a, f=exchange, p=pid, s=sent: (
                os.kill(p, s) or f(*a)
            )
            with sf.configure(deadline=DEADLINE), pytest.raises(sf.DeviceLostError):
                index.search(rows[:2000], 5)
            assert not psutil.pid_exists(pid)
        assert_right(index.search(rows[:40], 5), rows)


@pytest.mark.parametrize(
    "square",
    [
        lambda a: sf.matmul(a, a, "cpu", check=False),
        lambda a: sf.loop(lambda x: x @ x, a, 1, "cpu"),
    ],
    ids=["product", "loop"],
)
def test_one_long_call_of_blas_is_not_silence(square):
    side, seconds = 1000, 0
    with sf.configure(isolate=True, threads=1):
        square(np.eye(9))  # the worker's imports
        while seconds < 2.5 * DEADLINE:
            side, started = side * 3 // 2, time.monotonic()
            with sf.configure(deadline=DEADLINE):
                assert square(np.eye(side)).trace() == side
            seconds = time.monotonic() - started
        registry.open_cpu().worker.end()
