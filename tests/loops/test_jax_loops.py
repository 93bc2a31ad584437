import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support.loop_devices import loop_device, rk4_steps

import surefoot as sf
import surefoot.jax as sj

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def agrees_with_scan(step, state, steps, inputs, device, tolerance=2e-5):
    loop = sj.Loop(step, device)
    found = loop.run(state, steps, inputs)
    expected = lax.scan(step, state, inputs, steps)
    assert loop.report.device == device.info.name
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert isinstance(a, jax.Array) and a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def test_logistic_regression(device):
    x, y = normal(1024, 64), normal(1024) > 0

    def step(w, _):
        loss, grad = jax.value_and_grad(
            lambda w: optax.sigmoid_binary_cross_entropy(x @ w, y).mean()
        )(w)
        return w - 0.5 * grad, loss

    agrees_with_scan(step, normal(64) / 8, 40, None, device)


def test_mlp_with_cross_entropy_and_adam(device):
    layers = {"w": normal(20, 24) / 4, "b": normal(24), "v": normal(24, 10) / 4}
    adam = optax.adam(1e-2)

    def loss(p, x, labels):
        logits = jax.nn.relu(x @ p["w"] + p["b"]) @ p["v"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(state, batch):
        value, grads = jax.value_and_grad(loss)(state[0], *batch)
        updates, moments = adam.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    batches = normal(30, 32, 20), RANDOM.integers(0, 10, (30, 32))
    agrees_with_scan(step, (layers, adam.init(layers)), 30, batches, device)


def test_gradient_of_rk4(device):
    start, count = normal(16, 2), rk4_steps(device)

    def loss(constants):
        def slope(p):
            pull = constants[0] * (1 - p[:, 0] ** 2) * p[:, 1] - constants[1] * p[:, 0]
            return jnp.stack([p[:, 1], pull], axis=1)

        def rk4(p, _):
            a = slope(p)
            b = slope(p + 0.05 * a)
            c = slope(p + 0.05 * b)
            return p + (a + 2 * b + 2 * c + slope(p + 0.1 * c)) / 60, None

        return jnp.mean(lax.scan(rk4, start, None, count)[0] ** 2)

    def step(constants, _):
        value, grad = jax.value_and_grad(loss)(constants)
        return constants - 0.1 * grad, value

    agrees_with_scan(step, jnp.array([0.5, 1.0]), 20, None, device)


OPERATIONS = {
    "rows": lambda x, i: x[i],
    "points": lambda x, i: x[i, i[::-1]] + x[1, 2],
    "columns": lambda x, i: x[1:4, i],
    "filled": lambda x, i: jnp.take(x, i + 3, axis=1, mode="fill", fill_value=7),
    "along": lambda x, i: jnp.take_along_axis(x, jnp.stack([i, i // 2, i % 2, i, i]), 1),
    "add": lambda x, i: x.at[i + 1].add(x[:3] * 2),
    "set": lambda x, i: x.at[:, i].set(x[:, :3]).at[2].set(1.0).at[0, 1].set(3.0),
    "windows": lambda x, i: jax.vmap(lambda n: lax.dynamic_slice(x, (n, 1), (2, 3)))(i),
    "update": lambda x, i: lax.dynamic_update_slice(x, x[:2, :3] * 2, (i[0], i[2])),
    "pad": lambda x, i: lax.pad(x[::2, ::-1], 0.5, ((1, -1, 1), (-2, 2, 0))),
    "einsum": lambda x, i: jnp.einsum("bi,bj,kj->bik", x, x, x),
    "running": lambda x, i: jnp.cumsum(x, 1) + lax.cummax(x, 0, reverse=True),
    "argmax": lambda x, i: x * jnp.argmax(x, 0) + jnp.var(x) + jnp.any(x > 1),
    "cond": lambda x, i: lax.cond(i[0] > 1, jnp.sin, jnp.exp, x),
    "activations": lambda x, i: jax.nn.gelu(x, False) + jax.nn.softplus(x) + jax.nn.softmax(x),
    "joins": lambda x, i: jnp.tile(jnp.concatenate(jnp.split(x, 2, 1)[::-1]), (2, 1)),
    "diagonal": lambda x, i: jnp.diag(x) + jnp.arcsinh(x[:, 0]),
    "roll": lambda x, i: jnp.roll(x.T, 2, 0) % 0.7 + jnp.clip(x.T, -0.5, 0.5),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_and_its_gradient(name):
    operation, where = OPERATIONS[name], jnp.array([4, 0, 2])

    def step(state, _):
        return state, (
            operation(*state),
            jax.grad(lambda x: jnp.sin(operation(x, state[1])).sum())(state[0]),
        )

    agrees_with_scan(step, (normal(5, 6), where), 1, None, loop_device("reference"))


def test_every_unsupported_primitive_is_named():
    def step(x):
        return lax.while_loop(lambda v: v[0] < 1, lax.bessel_i0e, lax.digamma(x))

    with pytest.raises(sf.SurefootError) as caught:
        sj.loop(step, jnp.zeros(4), 3, "reference")
    for name in ("digamma", "bessel_i0e"):
        assert name in str(caught.value)
