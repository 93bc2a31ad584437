"""Train a classifier of handwritten digits with JAX and optax, on any GPU or on several.

python examples/digits_jax.py                  # the automatic choice
python examples/digits_jax.py wgpu:0 wgpu:1    # each batch is shared between two devices
"""

import sys

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import surefoot.jax

ADAM = optax.adam(1e-2)


def predict(layers, images):
    (w1, b1), (w2, b2) = layers
    return jax.nn.relu(images @ w1 + b1) @ w2 + b2


def gradient(state, batch):
    def loss(layers):
        logits = predict(layers, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    value, grads = jax.value_and_grad(loss)(state[0])
    return grads, value


def update(state, grads):
    updates, moments = ADAM.update(grads, state[1])
    return optax.apply_updates(state[0], updates), moments


def step(state, batch):
    grads, loss = gradient(state, batch)
    return update(state, grads), loss


def train(devices, steps=300):
    """Returns the accuracy on held-out digits, each step's loss, and the report."""
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images.astype("float32") / 16, labels, random_state=0)
    random = np.random.default_rng(0)
    rows = random.integers(0, len(x), (steps, 64))
    layers = [
        (random.standard_normal((m, n), "float32") / m**0.5, np.zeros(n, "float32"))
        for m, n in ((64, 32), (32, 10))
    ]
    state, batches = (layers, ADAM.init(layers)), (x[rows], y[rows])

    if len(devices) == 1:
        trainer = surefoot.jax.Loop(step, devices[0])
        (layers, _), losses = trainer.run(state, steps, batches)
    else:
        trainer = surefoot.jax.DataParallel(gradient, update, devices)
        (layers, _), losses = trainer.run(state, batches)
    return float((predict(layers, x_test).argmax(1) == y_test).mean()), losses, trainer.report


if __name__ == "__main__":
    accuracy, losses, report = train(sys.argv[1:] or ["auto"])
    print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}, held-out accuracy {accuracy:.1%}\n{report}")
