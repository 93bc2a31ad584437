"""JAX's convolutions, random numbers, sorts and loops against JAX itself, at odd shapes."""

import numpy as np
import pytest
from support.loop_devices import GPUS, loop_device, tuned

jax = pytest.importorskip("jax")
sj = pytest.importorskip("surefoot.jax")
jnp, lax, random = jax.numpy, jax.lax, jax.random

IMAGE, MATRIX = (2, 9, 11, 4), (5, 7)
NHWC = ("NHWC", "HWIO", "NHWC")
ADAPTERS = ["lavapipe", pytest.param("card", marks=pytest.mark.gpu)]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def convolution(*options, **named):
    return lambda x, w: lax.conv_general_dilated(x, w, *options, **named)


def pooling(start, combine, *options):
    return lambda x: lax.reduce_window(x, start, combine, *options)


def recurrence(xs, w):
    def cell(h, x):
        h = jnp.tanh(h @ w + x)
        return h, h * 2

    last, outputs = lax.scan(cell, xs[0], xs, reverse=True)
    return outputs + lax.fori_loop(0, 4, lambda i, h: jnp.sin(h) + i, last)


DIFFERENTIABLE = {
    "conv": (convolution((2, 1), "SAME", dimension_numbers=NHWC), IMAGE, (3, 4, 4, 5)),
    "conv-dilated": (
        convolution((1, 3), ((2, -1), (0, 3)), (2, 1), (1, 2), NHWC, 2),
        *(IMAGE, (2, 3, 2, 6)),
    ),
    "conv-batch-groups": (
        convolution((1, 1), "VALID", None, None, ("NWHC", "OIHW", "HCNW"), 1, 2),
        *(IMAGE, (6, 4, 2, 3)),
    ),
    "conv1d": (lambda x, w: jnp.convolve(x, w, "same"), (13,), (4,)),
    "conv-transposed": (lambda x, w: lax.conv_transpose(x, w, (2, 3), "SAME"), IMAGE, (3, 3, 4, 2)),
    "max-pool": (pooling(-np.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME"), IMAGE),
    "min-pool": (pooling(np.inf, lax.min, (2, 2), (3, 1), "VALID"), MATRIX),
    "sum-pool": (pooling(0.0, lax.add, (2, 3), (2, 1), ((1, 0), (2, 2)), (2, 1), (1, 2)), MATRIX),
    "pool-tangent": (
        lambda x: jax.jvp(pooling(-np.inf, lax.max, (2, 3), (1, 2), "SAME"), (x,), (x * x,))[1],
        MATRIX,
    ),
    "resize": (lambda x: sum(jax.image.resize(x, (8, 4), m) for m in ("nearest", "cubic")), MATRIX),
    "attention": (
        lambda q, k: jax.nn.dot_product_attention(q, k, -k, is_causal=True),
        *((2, 5, 4, 3), (2, 5, 2, 3)),
    ),
    "sort": (lambda x: jnp.sort(x, 0) + jnp.lexsort((x[0], x[1].round())), MATRIX),
    "search": (lambda x: jnp.interp(x[2], jnp.sort(x[0]), x[1]), MATRIX),
    "top-k": (lambda x: jnp.multiply(*lax.top_k(x, 3)), MATRIX),
    "segments": (lambda x: x.at[jnp.array([4, 0, 4, 9])].max(x[:4] * 2), MATRIX),
    "erf-inv": (lambda x: lax.erf_inv(jnp.tanh(x)) + lax.cumlogsumexp(x, 1), MATRIX),
    "scan": (recurrence, (6, 3, 5), (5, 5)),
}


def agrees_with_jax(function, operands, device, tolerance=3e-5):
    _, found = sj.Loop(lambda x, _: (x, function(*x)), device).run(operands, 1)
    expected = jax.jit(function)(*operands)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        limit = tolerance * np.abs(theirs).max() if theirs.dtype == np.float32 else 0
        np.testing.assert_allclose(ours[0], theirs, rtol=0, atol=limit, strict=True)


def agrees_with_gradient(name, device):
    operation, *shapes = DIFFERENTIABLE[name]

    def both(*x):
        return operation(*x), jax.grad(lambda x: jnp.sin(operation(*x)).sum())(x)

    agrees_with_jax(both, [normal(*shape) for shape in shapes], device)


@pytest.mark.parametrize("device", ["torch-replayed", *GPUS])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_an_operation_and_its_gradient(name, device):
    """The first step is compared with the NumPy interpreter's as well."""
    agrees_with_gradient(name, loop_device(device))


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("name", ["conv-dilated", "scan"])
def test_with_a_dispatch_for_each_stage(name, adapter):
    agrees_with_gradient(name, tuned(adapter, product_work=1, solo_work=0, unroll=1))


def words(seed):
    key = random.fold_in(random.key(seed), 2**31 + 5)
    keys = random.split(key, 3)
    chosen = jax.vmap(random.split)(keys)[seed % 3, ::-1]
    return random.key_data(chosen), random.bits(keys[1], (3, 5)), random.uniform(keys[2], (7,))


@pytest.mark.parametrize("device", ["lavapipe", "torch-replayed", *GPUS])
def test_random_bits_are_jaxs_own(device):
    agrees_with_jax(words, [np.int32(-7)], loop_device(device), tolerance=0)


def test_random_bits_of_the_older_layout():
    with jax.threefry_partitionable(False):
        agrees_with_jax(words, [np.int32(4)], loop_device("torch-replayed"), tolerance=0)


@pytest.mark.parametrize("device", ["torch-replayed", *GPUS])
def test_distributions(device):
    def draws(key):
        return (
            random.normal(key, (101,)),
            random.bernoulli(key, 0.3, (9,)),
            random.randint(key, (9,), -3, 1000),
            random.categorical(key, jnp.arange(5.0), shape=(6,)),
            random.permutation(key, 11),
            random.choice(key, 4, (5,), p=jnp.arange(4) / 6),
        )

    agrees_with_jax(draws, [random.PRNGKey(3)], loop_device(device))


def collatz(n):
    """The steps down to 1, which a start of 0 never reaches."""

    def move(state):
        n, count = state
        return jnp.where(n % 2, 3 * n + 1, n // 2), count + 1

    return lax.while_loop(lambda state: state[0] != 1, move, (n, 0))[1]


def nested_loops(start, x):
    counts = lax.scan(lambda total, n: (total + collatz(n), total), 0, start + jnp.arange(5))
    guarded = lax.cond(x > 0, collatz, lambda n: n, x)
    return start + 1, (counts, jax.vmap(collatz)(start + jnp.arange(3)), guarded)


@pytest.mark.parametrize(
    "tuning",
    [{}, {"solo_threads": 32, "solo_work": 2}, {"solo_work": 0}],
    ids=["one-workgroup", "mixed", "from-the-host"],
)
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_loops_whose_length_depends_on_the_data(adapter, tuning):
    inputs = np.int32([3, 0, 7, 1, 0, 6, 2])
    found = sj.Loop(nested_loops, tuned(adapter, **tuning)).run(np.int32(1), inputs=inputs)
    jax.tree.map(np.testing.assert_array_equal, found, lax.scan(nested_loops, 1, inputs))


@pytest.mark.parametrize("width", [1, 100_000], ids=["whole-step", "among-dispatches"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_loop_longer_than_one_dispatch_may_run(adapter, width):
    """It passes lavapipe's 65,535 iterations, but not in the steps that the CPU repeats."""

    def step(x, count):
        total = lax.fori_loop(0, count, lambda i, total: total + i % 3, x[0])
        return x + 1, total

    counts = np.int32([3, 0, 3, 70_002, 9000])
    _, found = sj.Loop(step, loop_device(adapter)).run(np.zeros(width, np.int32), inputs=counts)
    np.testing.assert_array_equal(found, counts + np.arange(5))


@pytest.mark.parametrize("device", ["torch-replayed", GPUS[0]])
def test_diffrax(device):
    diffrax = pytest.importorskip("diffrax")

    def solve(rate):
        term = diffrax.ODETerm(lambda t, y, _: jnp.stack([y[1], -rate * jnp.sin(y[0])]))
        controller, times = diffrax.PIDController(1e-5, 1e-5), jnp.linspace(0, 2, 4)
        options = {"stepsize_controller": controller, "saveat": diffrax.SaveAt(ts=times)}
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 2, 0.1, jnp.ones(2), **options).ys

    agrees_with_jax(solve, [np.float32(3)], loop_device(device), tolerance=1e-4)
