"""A JAX step in XLA on the CPU, the choice that "auto" makes, random keys and jit."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.loop_devices import loop_device

import surefoot as sf
import surefoot.jax as sj
from surefoot._devices import registry, selection
from surefoot._graph.resident import ResidentStep
from surefoot._loop import loop as loop_module
from surefoot._util import settings
from surefoot._util.timing import BatchSizer
from surefoot.jax import _native

both_ways = pytest.mark.parametrize("name", ["reference", "cpu"])


def test_on_the_cpu_any_primitive_runs_and_gives_scans_results(monkeypatch):
    monkeypatch.setattr(_native, "_WORDS_PER_CALL", 50)

    def step(state, x):
        a = jnp.linalg.inv(state["a"] + x * state["fixed"])
        return {**state, "a": a, "t": state["t"] + 0.5}, (a[0], 3)

    state, xs = {"a": jnp.eye(2) * 2, "fixed": jnp.eye(2), "t": 0.0}, jnp.arange(101.0)
    loop = sj.Loop(step)
    found, expected = loop.run(state, inputs=xs), lax.scan(step, state, xs)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), found, expected)
    assert (loop.report.device, loop.report.method) == ("cpu", "compiled by XLA")


@both_ways
def test_a_change_between_runs_is_seen(name):
    options = {"rate": 1.0, "mask": jnp.ones(2)}
    loop = sj.Loop(lambda x, _: (x + options["rate"] * options["mask"], None), name)
    assert loop.run(jnp.zeros(2), 2)[0].tolist() == [2, 2]
    options["rate"] = 2.0
    assert loop.run(None, 2)[0].tolist() == [6, 6]
    options["mask"] = jnp.array([0.0, 1.0])
    assert loop.run(None, 2)[0].tolist() == [6, 10]


def test_a_change_that_makes_no_difference_is_not_compiled_again():
    options = {"epoch": 0, "axis": 0, "dtype": jnp.int32}

    def step(x, _):
        return x, jax.nn.relu(x).astype(options["dtype"]).sum(options["axis"]).astype(float)

    loop, x, compiled, sums = sj.Loop(step, "cpu"), jnp.array([[0.5, 2], [3, 4]]), set(), []
    for change in ({}, {"epoch": 1}, {"axis": 1}, {"dtype": jnp.float32}):
        options.update(change)
        sums.append(loop.run(x, 1)[1][0].tolist())
        compiled.add(loop._entries[0].native)
    assert sums == [[3, 6], [3, 6], [2, 7], [2.5, 7]] and len(compiled) == 3


@both_ways
def test_a_step_that_counts_in_python_is_refused(name):
    counter = itertools.count(1)
    with pytest.raises(sf.SurefootError, match="the step changes counter"):
        sj.loop(lambda x: x * 0 if next(counter) % 10 == 0 else x + 1, jnp.zeros(2), 20, name)


def test_a_step_that_hides_what_changes_is_still_refused():
    with pytest.raises(sf.SurefootError, match="different each time"):
        sj.loop(lambda x: x + time.perf_counter_ns() % 10**7, jnp.zeros(2), 20, "cpu")


@pytest.mark.parametrize(
    ("name", "make"),
    [("cpu", jax.random.key), ("reference", jax.random.key), ("reference", jax.random.PRNGKey)],
)
def test_random_keys_in_the_state_the_inputs_and_the_outputs(name, make):
    def step(key, other):
        return jax.random.fold_in(other, jax.random.key_data(key)[0]), key

    others = jnp.stack([make(n) for n in range(1, 4)])
    found, expected = sj.Loop(step, name).run(make(0), 3, others), lax.scan(step, make(0), others)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype and (a == b).all()


def test_a_float_beyond_an_integers_range_saturates(device):
    def cast(x):
        return [x.astype(dtype) for dtype in ("int32", "uint32", "uint8", "int16")]

    x = jnp.array([3e9, -3e9, 5e9, jnp.inf, -jnp.inf, jnp.nan, -3.5, -0.5, 255.5, 300, 2**31 - 128])
    assert [y.tolist() for y in sj.jit(cast, device)(x)] == [y.tolist() for y in cast(x)]


@pytest.fixture
def speeds(monkeypatch):
    """A machine with a GPU that starts in a second. A step takes as long as the test says."""
    gpu, seconds = loop_device("reference"), {}
    second = selection.CORE_RATE * settings.threads()
    monkeypatch.setattr(selection, "worth_a_gpu", lambda work, _: work > second)
    monkeypatch.setattr(registry, "open_best", lambda **_: gpu)

    def dictate(kind, name):
        advance = kind.advance

        def timed(self, *arguments):
            self.sizer = BatchSizer()
            self.sizer.observe = lambda *_: setattr(self.sizer, "step_seconds", seconds[name])
            return advance(self, *arguments)

        monkeypatch.setattr(kind, "advance", timed)

    dictate(_native.Compiled, "cpu")
    dictate(loop_module.PlacedProgram, "gpu")
    return seconds


@pytest.mark.parametrize(
    ("cpu", "gpu", "steps", "device", "reason"),
    [
        (0.1, 0.01, 20, "cpu", "before a GPU would start"),
        (1e-6, 1e-5, 10**7, "cpu", "before a GPU would start"),
        (0.1, 0.01, 200, "reference", "the best GPU"),
        (0.1, 0.2, 200, "cpu", "reference was slower"),
    ],
)
def test_auto_takes_a_gpu_only_where_it_is_quicker(speeds, cpu, gpu, steps, device, reason):
    speeds.update(cpu=cpu, gpu=gpu)
    loop = sj.Loop(lambda n, _: (n + 1, None))
    assert loop.run(jnp.int32(0), steps)[0] == steps
    assert loop.report.device == device and reason in loop.report.reason


def test_auto_stays_on_the_cpu_with_what_a_gpu_cannot_run(speeds):
    speeds.update(cpu=0.1, gpu=0.01)
    loop = sj.Loop(lambda x, _: (x + lax.lgamma(x * 0 + 2) + 1, None))
    with pytest.warns(RuntimeWarning, match="lgamma.*going on with cpu"):
        assert loop.run(jnp.float32(0), 200)[0] == pytest.approx(200)


def test_jit(device, monkeypatch):
    def apply(weights, x, scale, *, act):
        y = x @ weights["w"] * scale
        return jnp.tanh(y) if act == "tanh" else y

    sent, advance = [], ResidentStep.advance
    monkeypatch.setattr(ResidentStep, "advance", lambda s, *a: sent.append(a[0]) or advance(s, *a))
    fast, x = sj.jit(apply, device), np.float32([[1, 2], [3, 4]]) / 9
    first, second = {"w": jnp.eye(2)}, {"w": jnp.ones((2, 2))}
    calls = [(first, x, 1.0, "tanh"), (first, -x, 2.0, "tanh"), (second, x, 1.0, "tanh")]
    for *arguments, act in [*calls, (second, x, 1.0, "none")]:
        np.testing.assert_allclose(fast(*arguments, act=act), apply(*arguments, act=act), 1e-5)
    assert fast.report.device == device.name and fast.__name__ == "apply"
    if not device.isolated:
        assert [state is None for state in sent] == [False, True, False, False]
