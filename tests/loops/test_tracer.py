"""The tracer gives NumPy's values, shapes and dtypes."""

import numpy as np
import pytest
from scipy import special

import surefoot as sf

EXPRESSIONS = [
    "x[i, :, i], x[:, i, i], x[1, :, i], x[..., None, -1], x[i - 3]",
    "x.sum((0, 2)), x.mean(1, keepdims=True), x.std(ddof=1), x.prod(0), (x > 0).sum()",
    "x.argmin(), x.argmax(1), (x > 1).any(0), (x > -1).all(), x.cumsum(2), i.cumprod()",
    "i / 2, i // -2, -i % 3, i**2, x // 0.3, x % -0.7, 2.0**x, abs(x) ** 1.5, np.sign(x)",
    "x @ x[0].T, x[0, 0] @ x[0].T, np.dot(x, x[0, 0]), np.outer(i, x[0]), np.tensordot(x, x, 3)",
    "np.einsum('abc,adc,b->da', x, x, x[0, :, 0]), np.linalg.norm(x, axis=1)",
    "np.moveaxis(x, 0, -1), x.swapaxes(0, 1).ravel(), np.expand_dims(x, 1), np.flip(x, 1)",
    "np.stack([x, -x], 2), np.hstack([i, 1]), np.vstack([i, i]), *np.split(x, [1, 3], 2)",
    "np.pad(x, 1), np.pad(x, 2, 'wrap'), np.roll(x, 7), np.diff(x), x.repeat(2, 1)",
    "np.take(x, i, 1), np.take_along_axis(x, x.argmax(2)[..., None], 2), np.zeros_like(i)",
    "np.logaddexp(x, 1), np.arcsin(x / 9), np.sinh(x), np.arctan2(x, -x[0]), x.round(1)",
    "np.arcsinh(x * 1e30), np.arccosh(abs(x) + 1), np.arctanh(x / 9), np.hypot(x, 1e30)",
    "np.diag(i, 1), np.diag(x[0]), x.diagonal(1), x.trace(), np.tril(x), np.triu(x[0] > 0, 1)",
    "np.tile(x, 2), np.tile(i, (2, 2)), np.column_stack([i, x[:, 0]]), np.append(x, x[0])",
    "np.cross(x[..., :3], x[0, :, 2:]), np.inner(x, x[0]), np.subtract.outer(x[0], i)",
    "np.nan_to_num(np.where(x > 1, np.inf, np.where(x < 0, np.nan, x))), np.count_nonzero(i, 0)",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression(expression):
    x, i = np.random.default_rng(0).standard_normal((3, 4, 5), "f"), np.array([2, 0, 1])

    def step(state, _):
        return state, eval(f"({expression})", {"np": np, "x": state[0], "i": state[1]})

    _, found = sf.Loop(step, "cpu").run((x, i), 1)
    for ours, expected in zip(found, step((x, i), None)[1], strict=True):
        assert (ours[0].shape, ours.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(ours[0], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "statements",
    [
        "x[x > 0] = -1",
        "x[x[:, 0] > 0] = x.max()",
        "y = x.ravel(); y += 1",
        "y = x[1:].reshape(-1, order='C'); y[::2] = 0",
        "y = x.T.ravel(); y += 1",
        "y = x[:, :3].reshape(-1); x += 1; x[0] = y[:5]",
    ],
)
def test_writing(statements):
    def step(x):
        exec(statements, {"x": x})
        return x

    x = np.random.default_rng(0).standard_normal((4, 5), "f")
    np.testing.assert_array_equal(sf.loop(step, x, 1, "cpu"), step(x))


@pytest.mark.parametrize(("dtype", "end", "tolerance"), [("f", 9, 3e-5), ("d", 26, 1e-12)])
def test_erfc_is_accurate_in_its_tail(dtype, end, tolerance):
    x = np.append(np.linspace(-4, end, 1000), [np.inf, -np.inf]).astype(dtype)
    found = sf.loop(special.erfc, x, 1, "cpu")
    np.testing.assert_allclose(found, special.erfc(x.astype(float)), tolerance)
