"""`iter_search` and `iter_radius`, and the progress bar."""

import io
import pickle
import sys

import numpy as np
import pytest
from support.answers import assert_identical

import surefoot as sf
from surefoot._backends.cpu.store import CpuStore
from surefoot._index import iteration, query
from surefoot._util import progress

RNG = np.random.default_rng(0)
DATA, GROUPS = RNG.integers(5, size=(700, 6)).astype(np.float32), RNG.integers(4, size=700)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(iteration, "PAIRS_AT_ONCE", 600)
    monkeypatch.setattr(query, "_MOST_QUERIES", 300)


def _index(data=DATA):
    index = sf.Index(data[:600], device="cpu", groups=GROUPS[:600])
    index.add(data[600:], groups=GROUPS[600:])
    return index


def _assert_consecutive(blocks, sizes):
    assert len(blocks) > 3
    assert [block.start for block in blocks] == np.cumsum([0, *sizes[:-1]]).tolist()


@pytest.mark.parametrize("queries", [None, DATA + 0.5])
def test_blocks_join_to_the_whole_answer(queries):
    index, filters = _index(), {"not_in_group": GROUPS, "exclude": RNG.integers(700, size=(700, 9))}
    blocks = list(index.iter_search(queries, 5, **filters))
    _assert_consecutive(blocks, [len(block.ids) for block in blocks])
    joined = [np.concatenate(each) for each in zip(*blocks, strict=True)]
    assert_identical(joined, index.search(queries, 5, **filters))
    assert pickle.loads(pickle.dumps(blocks[2])).start == blocks[2].start


def test_radius_blocks_stay_small_where_rows_are_dense():
    data = DATA.copy()
    data[300:500] = 1
    index = _index(data)
    blocks = list(index.iter_radius(None, 1.5))
    _assert_consecutive(blocks, [len(block.offsets) - 1 for block in blocks])
    assert max(len(block.ids) for block in blocks) <= 600
    counts, distances, ids = zip(*((np.diff(b.offsets), *b[1:]) for b in blocks), strict=True)
    joined = np.cumsum(np.concatenate([[0], *counts])), *map(np.concatenate, (distances, ids))
    assert_identical(joined, index.radius(None, 1.5))
    assert [len(block.ids) for block in index.iter_radius(data[:2], np.inf)] == [700, 700]


def test_changes_do_not_reach_an_iteration():
    index = _index()
    expected, blocks, found = index.search(None, 5).ids, index.iter_search(None, 5), []
    index.add(DATA[:9], groups=GROUPS[:9])
    for block in blocks:
        index.remove(block.start + np.arange(len(block.ids)))
        found.append(block.ids)
    np.testing.assert_array_equal(np.concatenate(found), expected)
    assert len(index) == 9


def test_bad_arguments_are_refused_before_the_first_block():
    index, queries = _index(), DATA.copy()
    queries[650, 1] = np.nan
    with pytest.raises(ValueError, match="row 650"):
        index.iter_radius(queries, 1)
    with pytest.raises(ValueError, match="699 others"):
        index.iter_search(None, 700)
    assert list(index.iter_search(DATA[:0], 1)) == []


@pytest.mark.parametrize("memory_limit", [None, 300_000])
def test_progress_moves_within_one_chunk(monkeypatch, memory_limit):
    monkeypatch.setattr(CpuStore, "batch", lambda *_: 100)
    rows, seen = RNG.random((20_000, 9), np.float32), []
    index = sf.Index(rows, "manhattan", "cpu", memory_limit=memory_limit)
    with progress.listening(lambda done, total: seen.append(done / total)):
        index.search(rows[:300], 2)
    assert seen == sorted(seen) and seen[-1] == 1
    assert np.diff([0, *seen]).max() < 0.4


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("wanted", "stream", "delay", "shown"),
    [
        ("auto", Terminal, 0, True),
        ("auto", Terminal, 60, False),
        ("auto", io.StringIO, 0, False),
        (True, io.StringIO, 0, True),
        (False, Terminal, 0, False),
    ],
)
def test_a_long_call_shows_a_bar(monkeypatch, wanted, stream, delay, shown):
    monkeypatch.setattr(progress, "_CALL_DELAY_SECONDS", delay)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    index = _index()
    calls = index.search, index.radius, lambda *arguments: list(index.iter_search(*arguments))
    for call in calls:
        monkeypatch.setattr(sys, "stderr", stream())
        with sf.configure(progress=wanted):
            call(None, 1)
        assert ("/700" in sys.stderr.getvalue()) == shown
