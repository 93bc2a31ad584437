"""Metropolis-adjusted Langevin chains on a curved density."""

import jax
import jax.numpy as jnp

STEP_SIZE = 0.1


def log_density(x):
    return -0.5 * x[0] ** 2 - 2 * (x[1] - 0.5 * x[0] ** 2) ** 2


def drifted(x):
    return x + STEP_SIZE * jax.grad(log_density)(x)


def log_proposal(to, start):
    return -jnp.sum((to - drifted(start)) ** 2) / (4 * STEP_SIZE)


def move(key, x):
    for_noise, for_choice = jax.random.split(key)
    y = drifted(x) + jnp.sqrt(2 * STEP_SIZE) * jax.random.normal(for_noise, x.shape)
    log_ratio = log_density(y) - log_density(x) + log_proposal(x, y) - log_proposal(y, x)
    return jnp.where(jnp.log(jax.random.uniform(for_choice)) < log_ratio, y, x)


def build(chains=1024, steps=2000):
    def step(xs, key):
        xs = jax.vmap(move)(jax.random.split(key, chains), xs)
        return xs, -jax.vmap(log_density)(xs).mean()

    return step, jnp.full((chains, 2), 2.0), jax.random.split(jax.random.key(0), steps)
