"""The programs of examples/programs follow their own framework's plain loop.

Compiling them all for lavapipe takes minutes, so most run only under `make test-programs`.
"""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
from support.loop_devices import GPUS, loop_device

PROGRAMS = Path(__file__).parents[2] / "examples" / "programs"
SIZES = {
    "cnn": {"width": 4, "examples": 170, "batch_size": 16},
    "resnet": {"width": 6, "examples": 48, "batch_size": 8},
    "vae": {"width": 12, "examples": 96, "batch_size": 16},
    "gan": {"width": 4, "examples": 96, "batch_size": 16},
    "lstm": {"width": 8, "steps": 6, "batch_size": 3, "length": 3},
    "gpt": {"width": 12, "layers": 1, "heads": 2, "steps": 8, "batch_size": 3, "length": 7},
    "flax_cnn": {"width": 3, "steps": 20, "batch_size": 8},
    "langevin": {"chains": 9, "steps": 40},
    "ode": {"steps": 6},
}
QUICK = ("langevin",)
PLAIN_RUNS = 12


def cases(*names, interpreted=()):
    slow = pytest.mark.skipif(
        not os.environ.get("SUREFOOT_ALL_PROGRAMS"), reason="make test-programs"
    )
    here = [pytest.param(name, "lavapipe", marks=[slow] * (name not in QUICK)) for name in names]
    here += [(name, "reference") for name in interpreted]
    cards = [pytest.param(name, *gpu.values, marks=gpu.marks) for name in names for gpu in GPUS]
    return pytest.mark.parametrize(("name", "where"), [*here, *cards])


def builder(name):
    build = runpy.run_path(str(PROGRAMS / f"{name}.py"))["build"]
    return lambda: build(**SIZES[name])


def torch_losses(build, device, epochs, seed=0):
    """(epochs, steps, ...). Only the seed of the training differs, not that of the weights."""
    import torch

    import surefoot.torch

    torch.manual_seed(0)
    step, state, inputs = build()
    torch.manual_seed(seed)
    loop, losses = surefoot.torch.Loop(step, device or "cpu"), []
    for _ in range(epochs):
        if device:
            state, found = loop.run(state, inputs=inputs)
            assert loop.report.device == device.name
        else:
            found = []
            for batch in zip(*inputs, strict=True) if isinstance(inputs, tuple | list) else inputs:
                state, loss = step(state, batch)
                found.append(loss.detach())
        losses.append(torch.stack(list(found)))
    return torch.stack(losses).numpy()


@cases("resnet", "lstm", "gpt", interpreted=["gpt"])
def test_a_torch_program_has_torchs_losses(name, where):
    build = builder(name)
    found, expected = (torch_losses(build, device, 2) for device in (loop_device(where), None))
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    assert found[1].mean() < found[0].mean()


@cases("cnn", "vae", "gan", interpreted=["vae"])
def test_a_torch_program_that_draws_has_torchs_losses_in_distribution(name, where):
    build, epochs = builder(name), 5
    found = torch_losses(build, loop_device(where), epochs)
    np.testing.assert_allclose(found[0], torch_losses(build, loop_device("cpu"), 1)[0], rtol=1e-3)
    plain = [torch_losses(build, None, epochs, seed).mean(1) for seed in range(PLAIN_RUNS)]
    mean, allowed = np.mean(plain, 0), 4 * np.std(plain, 0, ddof=1)
    assert (abs(found.mean(1) - mean) < allowed).all()
    assert (abs(mean[-1] - mean[0]) > allowed[-1]).any(), "a model that stood still would pass"


@cases("flax_cnn", "langevin", "ode")
def test_a_jax_program_has_scans_results(name, where):
    import jax

    import surefoot.jax

    if needed := {"flax_cnn": "flax", "ode": "diffrax"}.get(name):
        pytest.importorskip(needed)
    step, state, inputs = builder(name)()
    loop = surefoot.jax.Loop(step, device := loop_device(where))
    _, found = loop.run(state, inputs=inputs)
    assert loop.report.device == device.name
    np.testing.assert_allclose(found, jax.lax.scan(step, state, inputs)[1], rtol=1e-3)
