"""Train a classifier of handwritten digits with PyTorch, on any GPU or on several.

python examples/digits_torch.py                  # the automatic choice
python examples/digits_torch.py wgpu:0 wgpu:1    # each batch is shared between two devices
"""

import sys

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import surefoot.torch


def train(devices, steps=300):
    """Returns the accuracy on held-out digits, each step's loss, and the report."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("float32") / 16, labels, random_state=0)
    x, x_test, y, y_test = map(torch.from_numpy, parts)
    torch.manual_seed(0)
    rows = torch.randint(len(x), (steps, 64))
    batches = x[rows], y[rows]
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    criterion = nn.CrossEntropyLoss()

    def step(model, batch):
        optimizer.zero_grad()
        loss = criterion(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return model, loss

    if len(devices) == 1:
        trainer = surefoot.torch.Loop(step, devices[0])
        _, losses = trainer.run(model, steps, batches)
    else:
        trainer = surefoot.torch.DataParallel.from_module(model, criterion, optimizer, devices)
        _, losses = trainer.run(model, batches)
    return float((model(x_test).argmax(1) == y_test).float().mean()), losses, trainer.report


if __name__ == "__main__":
    accuracy, losses, report = train(sys.argv[1:] or ["auto"])
    print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}, held-out accuracy {accuracy:.1%}\n{report}")
