import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import surefoot as sf
from surefoot._loop.feeds import feed_of
from surefoot._loop.frontend import Frontend

ZERO = np.float32(0)


def add_up(total, x):
    return total + x.sum(), {"total": total, "doubled": 2 * x}


@settings(max_examples=15)
@given(some.lists(some.sampled_from([3, 3, 3, 1, 2]), min_size=1, max_size=30))
def test_items_of_any_lengths(lengths):
    items = [np.full(n, i, "f") for i, n in enumerate(lengths)]
    loop = sf.Loop(add_up, "cpu")
    total, ys = loop.run(ZERO, inputs=iter(items))
    sums = np.cumsum([0, *(x.sum() for x in items)])
    assert (total, ys["total"].tolist()) == (sums[-1], sums[:-1].tolist())
    assert [y.tolist() for y in ys["doubled"]] == [(2 * x).tolist() for x in items]
    assert isinstance(ys["doubled"], list) == (len(set(lengths)) > 1)
    assert loop.report.steps == len(items)


def test_no_more_is_read_than_the_steps_need(device):
    endless, loop = itertools.count(), sf.Loop(lambda total, n: (total + n, None), device)
    assert loop.run(0, 100, endless)[0] == sum(range(100))
    assert loop.run(None, 0, endless) == (sum(range(100)), None)
    assert loop.run(None, 1, endless)[0] == sum(range(101))


def test_only_so_many_items_are_read_ahead():
    counter = itertools.count()
    feed = feed_of(Frontend(), counter, None)
    feed.next_x()
    count, (numbers,) = feed.peek(50_000)
    assert numbers.tolist() == list(range(count)) and next(counter) == count <= 4096


def test_an_iterable_may_fill_one_buffer_again_and_again():
    buffer = np.zeros(2, "f")
    items = (buffer.fill(n) or buffer for n in range(50))
    assert sf.Loop(add_up, "cpu").run(ZERO, inputs=items)[0] == 2 * sum(range(50))


def breaks_after(count):
    yield from np.ones((count, 2), "f")
    raise RuntimeError("a bad file")


@pytest.mark.parametrize(
    ("steps", "items", "error"),
    [
        (None, breaks_after(20), "^a bad file$"),
        (30, iter(np.ones((20, 2), "f")), "ended after 20 steps"),
        (None, iter([*np.ones((20, 2), "f"), "text"]), "must be an array"),
    ],
)
def test_the_steps_before_an_error_are_kept(steps, items, error):
    loop = sf.Loop(add_up, "cpu")
    with pytest.raises(Exception, match=error):
        loop.run(ZERO, steps, items)
    assert loop.report.steps == 20 and loop.run(None, inputs=iter([]))[0] == 40


def test_the_step_of_a_nan_is_found():
    items = (np.full(2, np.nan if n == 37 else 1, "f") for n in range(60))
    with pytest.raises(FloatingPointError, match="step 37") as caught:
        sf.Loop(add_up, "cpu").run(ZERO, inputs=items)
    assert (caught.value.state, len(caught.value.outputs["total"])) == (74, 37)


@pytest.mark.parametrize("key", ["read", "rate"])
def test_an_iterable_may_not_change_what_the_step_does(key):
    options = {"rate": 1, "read": 0}
    items = (options.update({key: n}) or ZERO + 1 for n in range(20))
    loop = sf.Loop(lambda total, x: (total + options["rate"] * x, None), "cpu")
    if key == "read":
        assert loop.run(ZERO, inputs=items)[0] == 20
    else:
        with pytest.raises(sf.SurefootError, match="reading the inputs changed what the step"):
            loop.run(ZERO, inputs=items)
