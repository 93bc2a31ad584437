"""Predators and prey, by diffrax's adaptive solver.

Each step solves one interval, in as many steps of the solver's as that needs.
"""

import diffrax
import jax.numpy as jnp


def slope(t, y, rates):
    prey, predators = y
    births, kills, deaths, growth = rates
    return jnp.stack([(births - kills * predators) * prey, (growth * prey - deaths) * predators])


def build(steps=200):
    term, solver = diffrax.ODETerm(slope), diffrax.Tsit5()
    controller = diffrax.PIDController(rtol=1e-5, atol=1e-5)

    def step(y, t):
        solution = diffrax.diffeqsolve(
            term, solver, t, t + 1, 0.1, y, (1.5, 1.0, 3.0, 1.0), stepsize_controller=controller
        )
        return solution.ys[-1], solution.ys[-1]

    return step, jnp.array([1.0, 1.0]), jnp.arange(steps, dtype=jnp.float32)
