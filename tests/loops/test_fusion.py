"""Fused kernels, and the other runners, against NumPy itself."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from support.loop_devices import loop_device, tuned

import surefoot as sf

ADAPTERS = ["lavapipe", pytest.param("card", marks=pytest.mark.gpu)]


def fit(y, x):
    """y, cut or repeated to x's shape."""
    return np.ravel(y)[np.arange(x.size) % y.size].reshape(x.shape)


def rows_of(y, count, length):
    return np.abs(np.ravel(y)[np.arange(count) % y.size]).astype(np.int32) % length


def scattered(x, y, n):
    x = x.copy()
    np.add.at(x, rows_of(y, n, len(x)), 1 + x[np.arange(n) % len(x)])
    return x


def assigned(x, y, n):
    x = x.copy()
    x[n % len(x) :: 2, ::-1] = y[0, 0]
    x.T[0] += 1
    return x


# On small whole numbers all of these are exact, so results must be equal in any order of sums.
MOVES = [
    lambda x, y, n: x + fit(y, x),
    lambda x, y, n: x * y[:1, :1] - x[:, :1],
    lambda x, y, n: np.where(x > x[:1], np.maximum(x, 1), -x),
    lambda x, y, n: (x.astype(np.int32) // (n + 1) % 5).astype(np.float32),
    lambda x, y, n: x.T,
    lambda x, y, n: x.reshape(np.gcd(x.size, n * 2), -1),
    lambda x, y, n: x[n % len(x) :, :: 1 + n % 3],
    lambda x, y, n: x[::-1],
    lambda x, y, n: np.concatenate([x, fit(y, x)[:n], x[:1]]),
    lambda x, y, n: np.roll(x, n, 1),
    lambda x, y, n: np.broadcast_to(x[:, None], (len(x), 2, x.shape[1])).reshape(len(x), -1),
    lambda x, y, n: x.sum(n % 2, keepdims=True),
    lambda x, y, n: x - x.max(n % 2, keepdims=True),
    lambda x, y, n: x + y.min(),
    lambda x, y, n: x.argmax(1)[None].astype(np.float32),
    lambda x, y, n: x @ x.T,
    lambda x, y, n: x.T @ fit(y, x),
    lambda x, y, n: x[rows_of(y, n, len(x))],
    scattered,
    assigned,
]
PICK = st.integers(0, 99)
SHAPES = st.tuples(*[st.sampled_from([1, 2, 3, 6, 17, 40, 70])] * 2)
GRAPHS = st.tuples(
    st.tuples(SHAPES, SHAPES),
    st.lists(
        st.tuples(st.sampled_from(MOVES), st.integers(0, 2), PICK, st.integers(1, 7)),
        min_size=3,
        max_size=7,
    ),
)


def agrees_with_numpy(graph, device):
    shapes, moves = graph

    def step(state, x):
        pool = [*state, x]
        for move, a, b, n in moves:
            pool.append(np.clip(move(pool[-1 - a], pool[b % len(pool)], n)[:90, :90], -9, 9))
        return (fit(pool[-1], state[0]), fit(pool[-2], state[1])), pool[-1]

    random = np.random.default_rng(0)
    *state, inputs = (random.integers(-4, 5, s).astype("f") for s in (*shapes, (6, 6, 17)))
    found, outputs = sf.Loop(step, device).run(tuple(state), inputs=inputs)
    for x, output in zip(inputs, outputs, strict=True):
        state, expected = step(state, x)
        np.testing.assert_array_equal(output, expected, strict=True)
    for a, b in zip(found, state, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("solo_work", [0, 10_000], ids=["dispatches", "one-workgroup"])
@settings(max_examples=15)
@given(graph=GRAPHS)
def test_random_graphs_fused(adapter, solo_work, graph):
    agrees_with_numpy(graph, tuned(adapter, solo_work=solo_work, solo_threads=128, unroll=2))


@pytest.mark.parametrize(
    "name", ["cpu", "torch-replayed", pytest.param("torch-gpu", marks=pytest.mark.gpu)]
)
@settings(max_examples=30)
@given(graph=GRAPHS)
def test_random_graphs_interpreted(name, graph):
    agrees_with_numpy(graph, loop_device(name))


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_long_sums_and_the_tiled_product(adapter):
    a = np.random.default_rng(0).integers(-2, 3, (70, 301)).astype("f")

    def step(a, _):
        return -a, (a.sum(), (a @ a.T)[::-1] @ a[:, :65], a.max(1))

    _, found = sf.Loop(step, tuned(adapter, product_work=1, unroll=2)).run(a, 5)
    for ours, expected in zip(found, step(a, None)[1], strict=True):
        np.testing.assert_array_equal(ours[4], expected)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_constant_matrix_times_a_vector_in_every_layout(adapter):
    tall = np.random.default_rng(0).integers(-2, 3, (150, 9)).astype("f")
    wide, v = tall.T.copy(), np.arange(9, dtype="f")

    def step(v, _):
        return -v, (tall @ v, wide.T @ v, v @ wide, v @ tall.T, (tall @ v) @ tall)

    _, found = sf.Loop(step, loop_device(adapter)).run(v, 3)
    for ours, expected in zip(found, step(v, None)[1], strict=True):
        np.testing.assert_array_equal(ours[2], expected)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_functions_are_good_to_a_few_roundings(adapter):
    functions = [np.exp, np.expm1, np.log, np.log1p, np.sin, np.cos, np.tanh, np.arctan, np.sqrt]
    functions += [special.erf, special.expit, lambda x: np.fmod(x, 0.75)]
    sizes = np.concatenate([np.geomspace(1e-6, 80, 500), np.linspace(0, 2, 201)])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype("f")
    _, found = sf.Loop(lambda x, _: (x, [f(x) for f in functions]), loop_device(adapter)).run(x, 1)
    with np.errstate(all="ignore"):
        for function, ours in zip(functions, found, strict=True):
            expected = function(x.astype(float))
            np.testing.assert_allclose(ours[0], expected, 1e-6, 1e-12, err_msg=str(function))
