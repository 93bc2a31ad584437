"""Small searches from several threads share a pass, and each gets what is its own."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.answers import assert_identical, nearest

import surefoot as sf
from surefoot._search.segment import Segment

DATA = np.random.default_rng(0).random((20_000, 32), np.float32)


def search_behind_a_pass(monkeypatch, calls, failure=None):
    """The futures of calls that arrive, in order, during another's pass; and each pass's size."""
    monkeypatch.setattr("surefoot._index.index.threads", lambda: 2)
    index, search = sf.Index(DATA, device="cpu"), Segment.search
    sizes, running, go_on = [], threading.Event(), threading.Event()

    def held(segment, queries, *rest):
        sizes.append(len(queries))
        running.set()
        assert go_on.wait(60)
        if failure and len(sizes) == 2:
            raise failure
        return search(segment, queries, *rest)

    def waiting():
        return sum(len(each.calls) for each in list(index._segments.passes._open.values()))

    monkeypatch.setattr(Segment, "search", held)
    with ThreadPoolExecutor(len(calls) + 1) as pool:
        pool.submit(index.search, DATA[:1], 5)
        assert running.wait(60)
        futures = []
        for call in calls:
            futures.append(pool.submit(index.search, *call))
            while waiting() < len(futures) and not futures[-1].done():
                time.sleep(0.001)
        go_on.set()
    return futures, sizes


def test_calls_that_arrive_during_a_pass_make_up_the_next(monkeypatch):
    calls = [(DATA[1:2], 4), (DATA[2:5], 7), (DATA[5:7], 5)]
    futures, sizes = search_behind_a_pass(monkeypatch, calls)
    assert sizes == [1, 6]
    for future, call in zip(futures, calls, strict=True):
        assert_identical(future.result(), nearest(DATA, *call))


@pytest.mark.parametrize("place", [0, 1])
def test_a_bad_query_fails_only_its_own_call(monkeypatch, place):
    calls = [(DATA[1:3], 5)]
    calls.insert(place, (np.full((1, 32), np.nan, np.float32), 5))
    futures, _ = search_behind_a_pass(monkeypatch, calls)
    with pytest.raises(ValueError, match="row 0 of queries holds NaN"):
        futures[place].result()
    assert_identical(futures[1 - place].result(), nearest(DATA, DATA[1:3], 5))


def test_an_interrupted_pass_leaves_the_other_calls_their_answers(monkeypatch):
    calls = [(DATA[1:2], 5), (DATA[2:3], 5)]
    futures, sizes = search_behind_a_pass(monkeypatch, calls, KeyboardInterrupt)
    assert isinstance(futures[0].exception(), KeyboardInterrupt)
    assert_identical(futures[1].result(), nearest(DATA, *calls[1]))
    assert sizes == [1, 2, 1]
