"""The exact formula on listed pairs, against its definition in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot._backends.cpu.pairs import pair_keys
from surefoot._protocols.metrics import Measure, exact_keys, widen

LAYOUTS = {
    "plain": lambda rows: rows,
    "by column": np.asfortranarray,
    "backwards": lambda rows: rows[::-1].copy()[::-1],
    "unaligned": lambda rows: np.frombuffer(b"." + rows.tobytes(), rows.dtype, offset=1).reshape(
        rows.shape
    ),
}


def defined(rows, queries, measure, offsets, listed):
    owners = np.arange(len(queries)).repeat(np.diff(offsets))
    return exact_keys(widen(queries, measure)[owners], widen(rows, measure)[listed], measure)


@settings(max_examples=150)
@given(
    st.integers(0, 2**32),
    st.sampled_from([measure for measure in Measure if not measure.on_bits]),
    st.sampled_from([np.float64, np.float32, np.float16, np.int16]),
    st.sampled_from([1, 3, 8, 19, 32]),
    st.sampled_from([4, 300]),
    st.sampled_from(sorted(LAYOUTS)),
)
def test_keys_have_the_formulas_bits_and_sort_stably(seed, measure, dtype, dims, count, layout):
    random = np.random.default_rng(seed)
    rows, queries = np.split((random.standard_normal((count + 9, dims)) * 9).astype(dtype), [count])
    rows[0], rows[1], queries[0] = 0, rows[2], 0
    rows, queries = LAYOUTS[layout](rows), LAYOUTS[layout](queries)
    offsets = np.append(0, random.integers(0, 8, 9).cumsum())
    listed = random.integers(count, size=offsets[-1])
    expected = defined(rows, queries, measure, offsets, listed)
    keys, finite = pair_keys(rows, queries, measure, offsets, listed)
    assert finite and keys.tolist() == expected.tolist()

    order = np.lexsort((expected, np.arange(9).repeat(np.diff(offsets))))
    in_order = listed[order].tolist()
    keys, _ = pair_keys(rows, queries, measure, offsets, listed, sort=True)
    assert (keys.tolist(), listed.tolist()) == (expected[order].tolist(), in_order)


def test_threads_share_a_long_list():
    random = np.random.default_rng(0)
    rows, queries = random.random((20_000, 100), np.float32), random.random((30, 100))
    arguments = Measure.SQUARED, np.arange(31) * 1000, random.integers(20_000, size=30_000)
    with sf.configure(threads=3):
        keys, _ = pair_keys(rows, queries, *arguments)
    assert np.array_equal(keys, defined(rows, queries, *arguments))


def test_a_query_that_overflows_is_reported_and_left_in_order():
    rows, listed = np.array([[1e200], [2.0], [1.0]]), np.array([0, 1, 1, 2])
    keys, finite = pair_keys(
        rows, np.zeros((2, 1)), Measure.SQUARED, np.arange(3) * 2, listed, True
    )
    assert (finite, keys.tolist(), listed.tolist()) == (False, [np.inf, 4, 1, 4], [0, 1, 2, 1])


@pytest.mark.parametrize(
    ("offsets", "listed", "message"),
    [
        ([0, 1, 2], [0, 3], "does not exist"),
        ([0, 1, 2], [-1, 0], "does not exist"),
        ([0, 3, 2], [0, 0], "must rise"),
        ([0, 1, 3], [0, 0], "must rise"),
        ([0, 2], [0, 0], "wrong size"),
    ],
)
def test_bad_lists_are_refused(offsets, listed, message):
    with pytest.raises(ValueError, match=message):
        pair_keys(np.eye(3), np.eye(3)[:2], Measure.SQUARED, np.array(offsets), np.array(listed))
