"""Faults that users of other libraries have reported. The largest are in test_big_products."""

import numpy as np
import pytest
from support import product_faults as faults
from support.products import Bench


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize("precision", ["auto", "ieee"])
@pytest.mark.parametrize("side", [256, 512])
def test_the_identity_changes_nothing(bench, side, precision):
    rows = 128 if bench.interpreted else side
    a, identity = (1 + np.float32(2**-20)) * ones(rows, side), np.eye(side, rows, dtype=np.float32)
    assert (bench.honest(a, identity, precision=precision) == a[:, :rows]).all()


@pytest.mark.parametrize("inner", [32_766, 32_767, 32_769, 40_001])
def test_nothing_is_read_past_the_operands(bench: Bench, inner):
    if bench.interpreted:  # too slow to run; it reads only under a mask, as the next test shows
        inner //= 64
    bench.matmul(1e15 * ones(40, inner + 100), ones(inner + 100, 40), check=False)
    assert (bench.honest(ones(32, inner), ones(inner, 32)) == inner).all()


def test_values_beside_the_operands_are_never_added(bench):
    a, b = np.full((2, 40, 80), np.nan, np.float32)
    a[:33, :67], b[:35, :67] = 1, 1
    assert (bench.honest(a[:33, :67], b[:35, :67].T, check=False) == 67).all()


def test_a_repeated_product_is_always_the_same(bench):
    a, b = ones(1, 2045), ones(2045, 2051)
    if bench.interpreted:
        b = b[:, :67]
    emulated = bench.device.info.kind == "software"
    for _ in range(2 if emulated else 20):  # test_big_products repeats it 10,000 times
        assert (bench.honest(a, b) == 2045).all()


def test_a_single_column_is_written(bench):
    out = np.full((48, 1), np.nan, np.float32)
    a, b = (
        bench.tensor(x) if bench.tensors and bench.rig.gpu else x
        for x in (ones(48, 40), ones(1, 40))
    )
    assert Bench(bench.rig).honest(a, b.T, out=out) is out
    assert (out == 40).all()


def test_a_dropped_tile_is_never_zeros(bench):
    with pytest.warns(RuntimeWarning, match="repaired"):
        c, _ = bench.matmul(
            ones(64, 50), ones(50, 64), faults.faulty(bench.device, faults.zeroed_tile)
        )
    assert (c == 50).all()
