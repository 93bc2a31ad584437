import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.product_faults import faulty, nan_block

import surefoot as sf
import surefoot.jax
from surefoot._devices import registry
from surefoot.jax import _checked, _products, checked

RANDOM = np.random.default_rng(0)
X, W = (RANDOM.standard_normal(shape, "f") / 4 for shape in ((70, 50), (50, 50)))


def nan_tile(c):
    return c.at[..., 8:24, :12].set(jnp.nan)


def finite_error(c):
    return c.at[(-1,) * c.ndim].add(3 * jnp.sqrt(jnp.mean(jnp.square(c))))


@pytest.fixture
def plant(monkeypatch):
    """Spoils every product that is checked, as it leaves the device."""
    jax.config.update("jax_disable_most_optimizations", is_cpu())  # which compiles much sooner
    yield lambda fault: monkeypatch.setattr(_checked, "_made", lambda dot, a, b: fault(dot(a, b)))
    jax.config.update("jax_disable_most_optimizations", False)


def layer(x, w):
    return jnp.tanh(x @ w)


@jax.custom_vjp
def custom(x, w):
    return x @ w


custom.defvjp(lambda x, w: (x @ w, x), lambda x, g: (None, x.T @ g))
doubled = jax.custom_jvp(lambda w: X @ w)
doubled.defjvp(lambda primals, tangents: (X @ primals[0], X @ (2 * tangents[0])))


def square(y):
    return y @ y


def batched(w):
    return jnp.einsum("igk,kgj->gji", X.reshape(70, 2, 25), w.reshape(50, 2, 25).T)


def nested(w):
    def body(x, n):
        return lax.cond(n > 0, jax.jit(layer), lambda x, w: x, x, w), None

    return lax.scan(body, X, jnp.arange(3))[0].sum()


# A function, what is done to it once it is checked, and how many products then run.
PROGRAMS = {
    "control flow": (nested, jax.jit, 2),
    "grad inside": (jax.jit(jax.grad(lambda w: layer(X, w).sum())), lambda f: f, 2),
    "grad outside": (lambda w: jax.checkpoint(layer)(X, w).sum(), jax.value_and_grad, 3),
    "while": (lambda w: lax.while_loop(lambda y: y[0, 0] == w[0, 0], square, w), jax.jit, 1),
    "vmap": (lambda row: row @ W, jax.vmap, 1),
    "einsum": (batched, jax.jit, 1),
    "custom_vjp": (lambda w: custom(X, w).sum(), lambda f: jax.jit(jax.value_and_grad(f)), 2),
    "custom_jvp": (doubled, lambda f: lambda w: jax.jvp(f, (w,), (w,)), 2),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_products_are_repaired_under_every_transformation(name, plant):
    function, transform, products = PROGRAMS[name]
    plant(nan_tile if len(name) % 2 else finite_error)
    safe = checked(function, min_work=0)
    with pytest.warns(RuntimeWarning, match="was wrong in .*and was repaired"):
        found = jax.block_until_ready(transform(safe)(W))
    with jax.default_matmul_precision("highest"):
        expected = transform(function)(W)
    for pair in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4 if is_cpu() else 0.1)
    assert safe.counts.repaired == products


def is_cpu():
    return jax.default_backend() == "cpu"


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("float32", None), ("float32", "BF16_BF16_F32"), ("bfloat16", None), ("float16", None)],
)
def test_honest_products_keep_their_bits(dtype, precision):
    def product(a, b):
        return jnp.matmul(a, b, precision=precision)

    safe = checked(product, min_work=0)
    compiled = jax.jit(safe)
    for a, b in [
        (X, W),
        (abs(X), abs(W)),
        (X * 0 + 0.1, W * 0 + 0.7),
        (X * np.inf, W),
        (X / 1e6, W),
    ]:
        a, b = jnp.asarray(a, dtype), jnp.asarray(b, dtype)
        np.testing.assert_array_equal(*(f(a, b).astype("f") for f in (compiled, product)))
    assert (safe.counts.checked, safe.counts.repaired) == (1, 0)


def test_a_method_updates_its_flax_modules():
    nnx = pytest.importorskip("flax.nnx")

    class Counting(nnx.Module):
        def __init__(self):
            self.total = nnx.Variable(jnp.zeros(()))

        def step(self, x, *, function):
            self.total[...] += 1
            function["other"].total[...] += (x @ W)[0, 0]

    Counting.step = checked(Counting.step)
    one, other = Counting(), Counting()
    one.step(X, function={"other": other})
    nnx.jit(lambda one, other: one.step(X, function={"other": other}))(one, other)
    totals = [module.total[...] for module in (one, other)]
    np.testing.assert_allclose(totals, [2, 2 * (X @ W)[0, 0]], atol=1e-2)


def test_transposed_operands_keep_their_meaning():
    def product(x):
        numbers = ((3,), (2,)), ((0,), (1,))
        orders = list(itertools.permutations(range(4)))[::5]
        return [lax.dot_general(x.transpose(order), x[0].T, numbers) for order in orders]

    def values(function):
        """With each product's own parameters, which spares compiling its check."""
        with mock.patch.object(_products._product_p, "impl", lambda a, b, dot, by: dot(a, b)):
            return np.array(function(x))

    x = np.arange(16, dtype="f").reshape(2, 2, 2, 2)
    np.testing.assert_array_equal(values(checked(product, min_work=0)), values(product))


def test_small_products_and_other_arguments_are_left_alone():
    def function(x, how, *, w):
        return {how: jax.jit(layer)(x, w), "integers": jnp.int32(x) @ jnp.int32(w)}

    safe = checked(function)
    programs = [str(jax.make_jaxpr(lambda x, f=f: f(x, "y", w=W))(X)) for f in (function, safe)]
    assert "surefoot" not in programs[1] and programs[1].count("dot_general") == 2
    assert (safe.counts.small, safe.counts.checked) == (2, 0)
    safe = checked(function, min_work=0)
    for _ in range(2):
        assert set(safe(X, "y", w=W)) == {"y", "integers"}
    assert (safe.counts.checked, safe.counts.uncheckable) == (1, 2)


@pytest.mark.parametrize("shapes", [((5,), (5,)), ((2, 1, 4, 5), (3, 5, 2)), ((4, 5), (5,))])
def test_matmul_has_jaxs_values_and_gradients(shapes):
    operands = [RANDOM.standard_normal(shape, "f") for shape in shapes]
    found, expected = (
        jax.jit(jax.value_and_grad(lambda a, b, f=f: jnp.sin(f(a, b)).sum(), (0, 1)))(*operands)
        for f in (surefoot.jax.matmul, lambda a, b: jnp.matmul(a, b, precision="highest"))
    )
    for pair in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)


def test_matmul_repairs_a_gradient_on_the_named_device():
    device = faulty(registry.open_cpu(), nan_block, times=1)
    device.backend.calls.append("so that the forward product is right")
    product, backward = jax.vjp(lambda w: surefoot.jax.matmul(X, w, [device]), W)
    np.testing.assert_allclose(product, X @ W, atol=1e-5)
    device.backend.calls.clear()
    with pytest.warns(RuntimeWarning, match="was repaired"):
        found = np.asarray(backward(X)[0])
    np.testing.assert_allclose(found, X.T @ X, atol=1e-5)


def test_errors_name_their_cause():
    with pytest.raises(TypeError, match=r"use surefoot\.jax\.matmul"):
        jax.grad(lambda w: sf.matmul(X, w).sum())(W)
    with pytest.raises(ValueError, match="a's rows have 50 values, but b's columns have 70"):
        surefoot.jax.matmul(X, X)
    with pytest.raises(sf.SurefootError, match="nowhere"):
        surefoot.jax.matmul(X, W, "nowhere")
    with pytest.raises(TypeError, match="products are made in"):
        surefoot.jax.matmul(X.astype(int), W.astype(int))
