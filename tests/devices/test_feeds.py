"""Rows that reach a worker a piece at a time."""

import gc
import weakref

import numpy as np
import pytest
from support.stand_ins import Pieced

import surefoot as sf
from surefoot._devices.worker import regions
from surefoot._protocols import hosting
from surefoot._search import resident


@pytest.fixture
def blocks(monkeypatch):
    """The size of each block of shared memory that is made, but for the window."""
    sizes, allocate = [], regions.Block._allocate

    def counted(block, size):
        sizes.extend([size] * (not isinstance(block, regions.Window)))
        allocate(block, size)

    monkeypatch.setattr(regions.Block, "_allocate", counted)
    return sizes


@pytest.mark.parametrize("count", [1, 4, 5, 23])
def test_pieces_cover_the_array_and_last_while_they_are_used(monkeypatch, count):
    monkeypatch.setattr(hosting, "PIECE_BYTES", 64)
    whole = np.arange(2.0 * count).reshape(-1, 2)

    def make(start, piece):
        piece[:] = whole[start : start + len(piece)]

    seen = [(s, p.copy()) for s, p in hosting.Feed(whole.shape, whole.dtype, make, None).pieces()]
    assert [start for start, _ in seen] == list(range(0, count, 4))
    assert np.array_equal(np.concatenate([piece for _, piece in seen]), whole)


def test_a_worker_gets_rows_with_no_copy_and_a_new_one_gets_them_again(isolated, blocks):
    rows = np.random.default_rng(0).random((4 * hosting.PIECE_BYTES // 256 + 7, 128), np.float32)
    rows = rows[::-1, ::2]
    assert rows.nbytes >= resident._LARGE_BYTES
    device, queries = isolated(Pieced), rows[:: len(rows) // 7]
    index = sf.Index(rows, device=device, copy=False)
    for _ in range(2):
        found = index.search(queries, 1)
        assert not found.distances.any() and found.ids[-1, 0] == 7 * (len(rows) // 7)
        device.worker.end()
    assert blocks == []
    kept = weakref.ref(rows)
    gc.disable()
    try:
        del index, rows, queries
        assert kept() is None
    finally:
        gc.enable()
