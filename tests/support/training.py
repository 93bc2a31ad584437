"""A PyTorch training step, and the plain loop that surefoot's is compared with."""

import torch
from torch.nn import functional


def close(found, expected, tolerance=2e-5):
    scale = float(expected.detach().abs().max())
    torch.testing.assert_close(found, expected.detach(), rtol=0, atol=tolerance * scale)


def training_step(model, optimizer, loss=functional.mse_loss):
    def step(state, batch):
        optimizer.zero_grad()
        value = loss(model(batch[0]), batch[1])
        value.backward()
        optimizer.step()
        return state, value

    return step


def eagerly(step, batches):
    """Each step's output, for a step that keeps all of its state in modules."""
    return torch.stack([step((), batch)[1].detach() for batch in batches])
