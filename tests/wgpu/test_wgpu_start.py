"""What keeps a first search short."""

import gc
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import wgpu_mocks

import surefoot as sf
from surefoot._backends.wgpu import startup
from surefoot._protocols import hosting


def test_types_are_looked_up_without_the_c_parser_and_are_the_same(monkeypatch):
    from wgpu.backends.wgpu_native import _api

    parser = startup.ffi._parser
    names = re.findall(
        r'"((?:WGPU\w+|u?int\d+_t|char)(?: \*|\[\]))"', Path(_api.__file__).read_text()
    )
    names = sorted(set(names))[::8]
    expected = [type(parser).parse_type(parser, name) for name in names]
    startup.shorten()
    monkeypatch.setattr(parser, "_parse", pytest.fail)
    assert len(names) > 5 and [parser.parse_type(name) for name in names] == expected


def test_packed_rows_reach_a_worker_in_pieces_and_the_rows_never_do(
    which, in_a_worker, monkeypatch
):
    monkeypatch.setattr(hosting, "PIECE_BYTES", 30_000)
    rows = np.random.default_rng(0).standard_normal((6001, 16), np.float32)
    device, allow = in_a_worker(wgpu_mocks.short_of_memory, which, 5), np.arange(len(rows)) % 3 > 0
    index = sf.Index(rows, device=device, copy=False)
    expected = sf.Index(rows, device="cpu").search(rows[:9], 3, allow)
    first = device.worker.pid
    for restarted in (False, True):
        found = index.search(rows[:9], 3, allow)
        assert (device.worker.pid != first) == restarted  # a batch is halved in the same worker
        assert np.array_equal(found.ids, expected.ids) and found.report.precision == "int8"
        device.worker.end()
    assert np.shares_memory(index._segments.snapshot.entries[0].rows(np.arange(9)), rows)


def test_a_dropped_index_frees_its_buffers_at_once(roomy):
    rows = np.random.default_rng(0).standard_normal((2000, 16), np.float32)
    index = sf.Index(rows, device=roomy)
    index.search(rows[:1], 1)
    (sent,) = index._segments.snapshot.entries[0].segment._store._sent.values()
    codes = weakref.ref(sent.rows.stripes[0])
    assert roomy.backend.runtime._groups
    gc.disable()
    try:
        del index, sent
        assert codes() is None and not roomy.backend.runtime._groups
    finally:
        gc.enable()
