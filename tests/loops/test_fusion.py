"""Fused kernels, and the other runners, against NumPy itself."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from support.loop_devices import loop_device, tuned

import surefoot as sf
from surefoot._backends.wgpu.graph import schedule
from surefoot._backends.wgpu.graph.tiles import Tiling
from surefoot._graph.builder import Builder
from surefoot._graph.lowering import lower
from surefoot._protocols.ir import Spec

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
def test_a_stage_with_much_code_takes_several_dispatches(adapter):
    state = [np.arange(n, dtype="f") for n in (3, 4, 5, 6, 7)]
    loop = sf.Loop(lambda s, _: ([2 * x for x in s], None), tuned(adapter, solo_work=0, code=2))
    assert [x.tolist() for x in loop.run(state, 6)[0]] == [(64 * x).tolist() for x in state]
    assert "3 dispatches" in loop.report.method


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


def whole_numbers(*shape, most=3):
    return np.random.default_rng(shape).integers(-most, most, shape).astype("f")


def gives_what_numpy_does(function, operands, device):
    _, found = sf.Loop(lambda x, _: (x, function(*x)), device).run(operands, 1)
    for ours, expected in zip(found, function(*operands), strict=True):
        np.testing.assert_array_equal(ours[0], expected, strict=True)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("tile", [(16, 16), (32, 64), (64, 64), (128, 64), (128, 128)], ids=str)
def test_every_kind_of_tile(adapter, tile, monkeypatch):
    monkeypatch.setattr(schedule, "choose_tiling", lambda *_: Tiling(*tile, 256))
    device = tuned(adapter, product_work=1, unroll=8 if adapter == "card" else 1)
    operands = whole_numbers(2, 131, 67), whole_numbers(2, 67, 70), whole_numbers(70)
    gives_what_numpy_does(lambda a, b, c: [np.maximum(a @ b + c, 0)], operands, device)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_products_that_meet_or_are_split(adapter):
    def products(a, b, long):
        shared = a * 2
        return a @ b + b @ a, a @ a * shared, b @ b * shared + b.sum(0), long.T @ long

    operands = whole_numbers(9, 9), whole_numbers(9, 9)[::-1], whole_numbers(2503, 9)
    gives_what_numpy_does(products, operands, tuned(adapter, product_work=1, unroll=1))


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_rows_that_do_not_meet_share_a_dispatch(adapter):
    def step(w, x):
        hidden = np.maximum(x @ w, 0)
        error = np.sign(hidden - hidden.max(1, keepdims=True) + 9) @ w.T
        return np.clip(w - x.T @ error @ w, -2, 2), error.sum(1)

    w, inputs = whole_numbers(21, 13), whole_numbers(5, 90, 21)
    loop = sf.Loop(step, tuned(adapter, solo_work=100, solo_threads=64, cores=30, unroll=2))
    found, outputs = loop.run(w, inputs=inputs)
    for x, output in zip(inputs, outputs, strict=True):
        w, expected = step(w, x)
        np.testing.assert_array_equal(output, expected)
    np.testing.assert_array_equal(found, w)
    assert "2 dispatches" in loop.report.method


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_scatters_and_sorts_of_long_rows(adapter):
    def scatters(table, rows, updates):
        added, written = table.copy(), table[:, 0].copy()
        np.add.at(added, rows, updates)
        written[rows] = updates[:, 0]
        return added, written, np.sort(updates[:, 1]), np.argsort(rows, kind="stable")

    rows = np.random.default_rng(0).zipf(1.3, 601).astype(np.int32) % 15_013
    operands = whole_numbers(15_013, 3), rows, whole_numbers(601, 3, most=50)
    gives_what_numpy_does(scatters, operands, loop_device(adapter))


def test_a_scatter_does_not_cost_rows_times_updates():
    builder = Builder()
    specs = ((1, 50_000, 8), "float32"), ((1, 4096), "int32"), ((1, 4096, 8), "float32")
    operands = [builder.source("state", Spec(*spec)) for spec in specs]
    added = builder.add("scatter_add", operands, *specs[0])
    graph = lower(builder.finish(operands, [], operands, [added]), lambda *_: False)
    assert sum(node.size for node in graph.nodes) < 50_000 * 4096 / 5


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_arithmetic_is_not_regrouped(adapter):
    def compensated(state):
        total, lost, huge = state
        term = np.float32(1e-4) - lost
        after = total + term
        return after, (after - total) - term, huge * 1e-30 * 1e-30 * 1e30 * 1e30

    total, _, huge = sf.loop(compensated, (10_000.0, 0.0, 1e30), 10_000, loop_device(adapter))
    assert total == 10_001 and huge == pytest.approx(1e30, 1e-2)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize(
    "grow",
    [
        lambda x: np.full(30, 1) @ (x * np.arange(30) // 10),
        lambda x: x * x,
        lambda x: -x - 2_100_000_000,
        lambda x: x << 5,
        lambda x: (x.astype("f") * 30).astype(np.int64),
    ],
    ids=["sum", "product", "difference", "shift", "cast"],
)
def test_an_int64_that_outgrows_32_bits_is_an_error(adapter, grow):
    loop = sf.Loop(lambda _, x: ((), grow(x)), loop_device(adapter))
    fitting = np.int64([0, 1, -46_340, 46_340])
    assert loop.run((), inputs=fitting)[1].tolist() == list(map(grow, fitting))
    with pytest.raises(ValueError, match="int64 value beyond"):
        loop.run((), inputs=np.int64([1, 74_000_000, 1]))
