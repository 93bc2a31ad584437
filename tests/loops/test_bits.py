"""uint32, shifts and random bits, on every kind of runner."""

import numpy as np
import pytest
from support.loop_devices import DEVICES, loop_device

import surefoot as sf
from surefoot._graph.builder import Builder
from surefoot._graph.random import threefry2x32


def test_threefry_gives_the_published_answer():
    words = map(Builder().constant, np.uint32([0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3]))
    assert [int(word.known) for word in threefry2x32(*words)] == [0xC4923A9C, 0x483DF7A0]


@pytest.mark.parametrize("name", [*DEVICES, "torch-replayed"])
def test_unsigned_words_wrap_and_shift(name):
    x = np.uint32([0, 1, 7, 2**31, 2**32 - 1, 0x9E3779B9])
    counts = np.uint32([0, 1, 31, 32, 33, 5])

    def step(state, _):
        x, n = state
        signed = x.astype(np.int32)
        shifted = (x << n, x >> n, signed << n.astype(np.int32), signed >> n.astype(np.int32))
        return (x * x + ~x, n), (*shifted, -x, x // (n + 1), x % (n + 1), x < n, x.astype("f"))

    (after, _), found = sf.Loop(step, loop_device(name)).run((x, counts), 1)
    (expected_after, _), expected = step((x, counts), None)
    for a, b in zip((after[None], *found), (expected_after, *expected), strict=True):
        np.testing.assert_array_equal(a[0], b, strict=True)
