"""A variational autoencoder of digits."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(nn.Module):
    def __init__(self, width, latent=4):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, width), nn.ReLU(), nn.Linear(width, 64))

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        deviation = torch.exp(0.5 * log_variance)
        z = mean + torch.randn_like(deviation) * deviation
        return torch.sigmoid(self.decoder(z)), mean, log_variance


def build(width=128, examples=1797, batch_size=64):
    images = torch.tensor(load_digits().data[:examples] / 16, dtype=torch.float32)
    model = Autoencoder(width)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    def step(model, x):
        optimizer.zero_grad()
        rebuilt, mean, log_variance = model(x)
        divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        loss = (F.binary_cross_entropy(rebuilt, x, reduction="sum") + divergence) / len(x)
        loss.backward()
        optimizer.step()
        return model, loss

    return step, model, DataLoader(images, batch_size, shuffle=True)
