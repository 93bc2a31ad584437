"""A convolutional classifier of digits in flax, with dropout."""

import jax
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits


class CNN(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, training):
        for features in (self.width, 2 * self.width):
            x = nn.relu(nn.Conv(features, kernel_size=(3, 3))(x))
            x = nn.avg_pool(x, window_shape=(2, 2), strides=(2, 2))
        x = nn.relu(nn.Dense(8 * self.width)(x.reshape((x.shape[0], -1))))
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not training)(x))


def build(width=16, steps=300, batch_size=64):
    digits = load_digits()
    rows = np.random.default_rng(0).integers(len(digits.target), size=(steps, batch_size))
    images = digits.images[..., None].astype("float32") / 16
    batches = {"image": images[rows], "label": digits.target[rows]}
    model, (key, first) = CNN(width), jax.random.split(jax.random.key(0))
    params = jax.jit(model.init, static_argnums=2)(first, images[:1], False)["params"]
    train = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1, 0.9))

    def step(state, batch):
        train, key = state

        def loss_of(params):
            rngs = {"dropout": jax.random.fold_in(key, train.step)}
            logits = train.apply_fn({"params": params}, batch["image"], True, rngs=rngs)
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

        loss, grads = jax.value_and_grad(loss_of)(train.params)
        return (train.apply_gradients(grads=grads), key), loss

    return step, (train, key), batches
