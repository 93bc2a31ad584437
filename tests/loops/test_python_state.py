"""A NumPy step and the Python state that it can reach."""

import collections
import dataclasses
import functools
import itertools
import logging
import random
import types
import weakref
from unittest import mock

import numpy as np
import pytest

import surefoot as sf
from surefoot._loop import loop as loop_module

ONES = np.ones(3, "f")
RATE = 1


def uses_the_global(x):
    return x * RATE


class Scaler:
    rate = 1

    def __call__(self, x):
        return x * self.rate


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: int = 1


def a_global(patch):
    return (lambda x: uses_the_global(x)), lambda: patch.setitem(globals(), "RATE", 2)


def a_function(patch):
    return (
        lambda x: uses_the_global(x),
        lambda: patch.setitem(globals(), "uses_the_global", lambda x: x * 2),
    )


def a_closure(_):
    rate = 1

    def change():
        nonlocal rate
        rate = 2

    return (lambda x: x * rate), change


def a_class_attribute(patch):
    return Scaler(), lambda: patch.setattr(Scaler, "rate", 2)


def a_new_attribute(_):
    scaler = Scaler()
    return scaler.__call__, lambda: setattr(scaler, "rate", 2)


def a_slot(_):
    options = Slotted()
    return (lambda x, options=options: x * options.rate), lambda: setattr(options, "rate", 2)


def a_nested_entry(_):
    options = {"layers": (types.SimpleNamespace(rates=[1]),)}
    function = functools.partial(lambda o, x: x * o["layers"][0].rates[-1], options)
    return function, lambda: options["layers"][0].rates.append(2)


def an_order(_):
    rates = collections.OrderedDict(a=1, b=2)
    return (lambda x: x * next(iter(rates.values()))), lambda: rates.move_to_end("a")


def a_set(_):
    flags = set()
    return (lambda x: x * (2 if "double" in flags else 1)), lambda: flags.add("double")


def an_array_in_place(_):
    mask = np.ones(3, "f")
    return (lambda x: x * mask), lambda: mask.fill(2)


def a_large_array_in_place(_):
    table = np.ones((1000, 1000), "f")
    return (lambda x: x * table[-1, -1]), lambda: table[-1].fill(2)


def a_module_attribute(_):
    config = types.ModuleType("users_config")
    config.rate = 1
    return (lambda x: x * config.rate), lambda: setattr(config, "rate", 2)


@pytest.mark.parametrize(
    "case",
    [
        *(a_global, a_function, a_closure, a_class_attribute, a_new_attribute, a_slot),
        *(a_nested_entry, an_order, a_set, an_array_in_place, a_large_array_in_place),
        a_module_attribute,
    ],
)
def test_a_change_between_runs_is_seen(case, monkeypatch):
    function, change = case(monkeypatch)
    loop = sf.Loop(lambda x, _: (function(x), None), "cpu")
    assert loop.run(ONES, 3)[0].tolist() == [1] * 3
    change()
    assert loop.run(None, 3)[0].tolist() == [8] * 3


def test_only_a_change_is_traced_and_only_a_new_graph_is_compiled(monkeypatch):
    made = collections.Counter()
    for name in ("Trace", "PlacedProgram"):
        kind = getattr(loop_module, name)
        monkeypatch.setattr(loop_module, name, lambda *a, k=kind: made.update([k]) or k(*a))
    options = {"rate": 1, "epoch": 0}
    loop = sf.Loop(lambda x, _: (x + options["rate"], None), "cpu")
    counts = []
    for change in ({}, {}, {"epoch": 1}, {"rate": 2}, {"rate": 1}):
        options.update(change)
        loop.run(ONES, 2)
        counts.append(list(made.values()))
    assert counts == [[1, 1], [1, 1], [2, 1], [3, 2], [3, 2]]


def counting():
    yield from range(1, 1000)


def every_tenth(counter):
    return lambda: next(counter) % 10 == 0


def an_attribute():
    clock = types.SimpleNamespace(calls=0)

    def is_due():
        clock.calls += 1
        return clock.calls > 50

    return is_due


@pytest.mark.parametrize(
    ("is_due", "name"),
    [
        (every_tenth(itertools.count(1)), "counter"),
        (every_tenth(counting()), "counter"),
        (every_tenth(iter([1] * 9 + [10])), "counter"),
        (every_tenth(itertools.cycle([1] * 9 + [10])), "counter"),
        (every_tenth(map(abs, range(1, 99))), "counter"),
        (an_attribute(), r"clock\.calls"),
        (lambda log=[]: log.append(0) or len(log) > 9, r"log\[1\]"),
        (lambda n=np.zeros(1): np.add(n, 1, out=n)[0] > 9, "n,"),  # noqa: B008
        (lambda: random.random() < 1e-9, "the generator of random"),
        (lambda: np.random.rand() < 1e-9, r"the generator of np\.random"),
        (lambda draw=np.random.default_rng(0).random: draw() < 1e-9, "draw"),  # noqa: B008
    ],
)
def test_a_step_that_changes_python_state_is_refused(is_due, name):
    with pytest.raises(sf.SurefootError, match=f"the step changes {name}.*keep .* in the state"):
        sf.loop(lambda x: x * 0 if is_due() else x + 1, ONES, 100, "cpu")


def test_a_first_call_that_differs_is_not_lost_silently():
    flags = {"started": False}

    def step(x):
        started, flags["started"] = flags["started"], True
        return x + 1 if started else x * 0

    with pytest.raises(sf.SurefootError, match=r"first call changed flags\['started'\]"):
        sf.loop(step, ONES, 5, "cpu")


def test_awkward_objects_may_be_in_reach():
    cycle = []
    cycle.append(cycle)
    arrays = [np.array([None]), np.zeros(2, "i4,f4"), np.zeros((0, 3)), np.eye(3).T, np.array(1)]
    things = [cycle, arrays, weakref.proxy(Scaler()), mock.MagicMock(), {np.nan: np.nan}]
    loop = sf.Loop(lambda x, _: (x + len(things), None), "cpu")
    loop.run(ONES, 1)
    assert loop.run(None, 1)[0].tolist() == [11] * 3 and len(loop._entries) == 1


def test_a_step_may_fill_caches_log_and_keep_what_it_does_not_read():
    cache, kept, logger = {}, types.SimpleNamespace(), logging.getLogger("steps")

    def step(x):
        logger.info("a step")
        kept.last, kept.shape = x + cache.setdefault("ramp", np.arange(3, dtype="f")), [*x.shape]
        return kept.last

    with pytest.warns(RuntimeWarning, match="stores an array in kept.last"):
        assert sf.loop(step, ONES, 2, "cpu").tolist() == [1, 3, 5]
