import dataclasses
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from support import wgpu_mocks
from support.loop_devices import loop_device, tuned, with_engine

import surefoot as sf
from surefoot._backends.wgpu import runtime
from surefoot._backends.wgpu.graph import runner, scalars
from surefoot._devices import registry, selection
from surefoot._errors import DeviceFaultError
from surefoot._graph.resident import ResidentStep
from surefoot._loop import loop as loop_module
from surefoot._loop import run as run_module

ONES = np.ones(3, "f")


def count(state, _):
    return state + 1, None


@dataclasses.dataclass(frozen=True)
class Body:
    place: object
    speed: object


def test_nests_inputs_and_going_on(device):
    def step(state, push):
        body = state["body"]
        moved = Body(body.place + body.speed * state["dt"], body.speed + push)
        return {"n": state["n"] + 1, "dt": state["dt"], "body": moved}, [moved.place > 2, None]

    expected = {"body": Body(ONES, ONES), "dt": 0.5, "n": 0}
    pushes = np.arange(-10, 20, dtype=np.int8)
    loop = sf.Loop(step, device)
    first, _ = loop.run(expected, inputs=pushes[:9])
    first["body"].place[:] = 0
    found, (beyond, nothing) = loop.run(None, 21, pushes[9:])
    for push in pushes:
        expected, (last, _) = step(expected, push)
    assert (found["n"], found["dt"], nothing, beyond.shape) == (30, 0.5, None, (21, 3))
    np.testing.assert_array_equal(found["body"].place, expected["body"].place, strict=True)
    np.testing.assert_array_equal(beyond[-1], last, strict=True)


def test_going_on_does_not_send_the_state(monkeypatch):
    loop, sent, advance = sf.Loop(count, loop_device("lavapipe")), [], ResidentStep.advance
    loop.run(ONES, 5)
    monkeypatch.setattr(ResidentStep, "advance", lambda s, *a: sent.append(a[0]) or advance(s, *a))
    assert loop.run(None, 5)[0][0] == 11
    assert sent and all(state is None for state in sent)


def test_the_state_outlives_its_worker():
    device = registry.open_device(loop_device("lavapipe").info.name)
    loop = sf.Loop(count, device)
    loop.run(ONES, 5)
    device.worker.end()
    assert loop.run(None, 5)[0][0] == 11


def test_more_steps_than_lavapipe_lets_a_shader_loop():
    assert sf.loop(lambda n: n + 1, np.int32(0), 70_000, loop_device("lavapipe")) == 70_000


def test_the_step_that_turns_the_state_non_finite_is_found(device):
    inputs = np.ones(500, "f")
    inputs[337] = np.nan
    state = {"total": ONES, "best": np.float32(np.inf)}

    def step(state, x):
        return {"total": state["total"] + x, "best": state["best"] + 1}, x

    with pytest.raises(FloatingPointError, match=r"^state\['total'\] turned .* step 337") as caught:
        sf.Loop(step, device).run(state, inputs=inputs)
    error = caught.value
    assert (error.steps, error.state["total"][0], len(error.outputs)) == (range(337, 338), 338, 337)
    unchecked, _ = sf.Loop(step, device, check_finite=False).run(state, inputs=inputs)
    assert np.isnan(unchecked["total"]).all()


@pytest.fixture
def miscompiled(monkeypatch):
    monkeypatch.setitem(scalars._TEMPLATES["f32"], "add", "{0} + {1} * 1.001")
    return loop_device("lavapipe")


def test_a_miscompiled_kernel_is_an_error(miscompiled):
    with pytest.raises(DeviceFaultError, match=r"computes the step wrongly.*state at \[0\]"):
        sf.Loop(count, miscompiled).run(ONES, 100)


def test_auto_leaves_a_device_that_computes_wrongly(miscompiled, monkeypatch):
    monkeypatch.setattr(selection, "worth_a_gpu", lambda *_: True)
    monkeypatch.setattr(registry, "open_best", lambda unless, **_: None if unless else miscompiled)
    loop = sf.Loop(count)
    with pytest.warns(RuntimeWarning, match="computes the step wrongly.*going on with cpu"):
        assert loop.run(ONES, 100)[0][0] == 101
    assert loop.report.device == "cpu" and "computes the step wrongly" in loop.report.reason


def test_amplified_rounding_is_no_alarm():
    def step(x):
        noise = (x - x.mean(1, keepdims=True)).sum(1, keepdims=True)
        return x + noise / (np.abs(noise) + 1e-8)

    x = np.random.default_rng(0).random((50, 100), "f")
    assert np.abs(sf.loop(step, x, 3, loop_device("lavapipe")) - x).max() <= 3.001


@pytest.mark.parametrize("solo_work", [0, 300], ids=["dispatches", "one-workgroup"])
def test_a_delay_on_every_submission_costs_under_a_tenth(solo_work, monkeypatch):
    """On a simulated clock: a step takes 40 us, and nothing overlaps a submission's 8 ms."""
    device, clock = tuned("lavapipe", solo_work=solo_work), SimpleNamespace(now=0.0, delay=0.0)
    runtime, submissions = loop_device("lavapipe").backend.runtime, runner.WgslRunner.submissions
    submit = runtime.submit

    def delayed(commands):
        clock.now += clock.delay
        submit(commands)

    def working(self, steps, prepare):
        clock.now += steps * 40e-6
        return submissions(self, steps, prepare)

    monkeypatch.setattr(runtime, "submit", delayed)
    monkeypatch.setattr(runner.WgslRunner, "submissions", working)
    for module in (runner, loop_module, run_module):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    loop = sf.Loop(count, device)
    loop.run(ONES, 3)
    clock.delay = 0.008
    loop.run(None, 10_000)
    assert loop.run(None, 10_000)[0][0] == 20_004
    assert 0.4 / loop.report.seconds > 0.9
    loop.run(None, 1)
    assert 40e-6 / loop.report.seconds < 0.01


def test_memory_does_not_grow_with_the_steps():
    loop = sf.Loop(count, loop_device("lavapipe"))
    loop.run(ONES, 100)
    tracemalloc.start()
    try:
        loop.run(None, 300_000)
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()


def test_float64_says_how_to_cast():
    with pytest.raises(TypeError, match=r"no float64.*state\['w'\].*astype\(np\.float32\)"):
        sf.loop(lambda s: {"w": s["w"] / 2}, {"w": np.ones(3)}, 2, loop_device("lavapipe"))
    assert sf.loop(lambda w: w / 3, np.ones(1), 1, "cpu")[0] == 1 / 3


def test_a_step_that_draws_random_numbers_is_refused():
    random = np.random.default_rng(0)
    with pytest.raises(sf.SurefootError, match=r"different each time.*as inputs"):
        sf.loop(lambda x: x + random.random(3, "f"), ONES, 5, "cpu")


def test_a_step_that_keeps_a_value_outside_the_state_is_refused():
    kept = {"speed": ONES}

    def step(x):
        kept["speed"] = 0.9 * kept["speed"] + x
        return x - kept["speed"]

    with pytest.raises(sf.SurefootError, match="earlier call left behind"):
        sf.loop(step, ONES, 5, "cpu")


def test_every_unsupported_function_is_named():
    with pytest.raises(sf.SurefootError, match=r"numpy\.sinc.*numpy\.cbrt.*numpy\.linalg\.inv"):
        sf.loop(lambda x: np.linalg.inv(np.cbrt(np.sinc(x))), np.eye(3), 2, "cpu")


@pytest.mark.parametrize(
    ("step", "arguments", "message"),
    [
        (count, (None, 3), "no state to go on from"),
        (count, (ONES, -1), "at least 0"),
        (count, (ONES, 2.5), "must be an integer"),
        (count, (ONES, 4, ONES), "leading axis of 3"),
        (count, (["a"], 1), r"state\[0\] must be an array"),
        (count, (ONES.astype("e"), 1), "float16"),
        (count, (np.array([2**40]), 1), "32 bits"),
        (lambda s, _: s, (ONES, 1), "must return a pair"),
        (lambda s, _: ([s], None), (ONES, 1), "but returns list"),
        (lambda s, _: (s[:2], None), (ONES, 1), r"float32\[3\], but the step returns float32\[2\]"),
        (lambda s, _: (s if s[0] else -s, None), (ONES, 1), "np.where"),
        (lambda s, _: (sum(range(s)), None), (3, 1), "into a Python number"),
        (lambda s, _: (s[[0, 1, 5]], None), (ONES, 1), "out of range"),
    ],
)
def test_bad_input(step, arguments, message):
    with pytest.raises(sf.SurefootError, match=message):
        sf.Loop(step, loop_device("lavapipe")).run(*arguments)


def test_a_loop_says_that_it_uses_one_of_several_names():
    with pytest.warns(RuntimeWarning, match="only one of 'cpu,reference'"):
        loop = sf.Loop(lambda x, _: (x + 1, None), "cpu,reference")
    assert loop.run(np.float32(0), 3)[0] == 3
    assert loop.report.device == "cpu"


@pytest.mark.parametrize("api", ["Vulkan", "Metal"])
def test_a_submission_of_several_command_buffers_keeps_their_order(api, monkeypatch):
    monkeypatch.setattr(runtime, "_COMMANDS_PER_BUFFER", 3)
    backend = wgpu_mocks.backend_for("lavapipe", api=api)
    compiler = runner.WgslCompiler(backend.runtime, runner.Tuning(solo_work=0))
    loop = sf.Loop(lambda x, _: (x + x.max(), x[0]), with_engine(loop_device("cpu"), compiler))
    assert loop.run(np.ones(9, "f"), 60)[1].tolist() == [2**n for n in range(60)]
    assert "2 dispatches" in loop.report.method


def test_lavapipes_first_run_of_a_shader_counts_as_compiling(monkeypatch):
    """Or a worker's deadline would end it."""
    entered, compiling = [], runner.compiling
    monkeypatch.setattr(runner, "compiling", lambda: entered.append(0) or compiling())
    assert sf.loop(lambda x: x + 1, ONES, 9, loop_device("lavapipe"))[0] == 10
    assert len(entered) == 1


def test_a_cast_that_processors_differ_on_is_no_fault(device):
    x = np.array([np.nan, 3e9, 2.5], "f")
    assert sf.Loop(lambda x, _: (x, x.astype("int32")), device).run(x, 1)[1][0, 2] == 2
