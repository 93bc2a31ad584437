"""A convolutional classifier of digits, with dropout and Adadelta."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Conv2d(1, width, 3)
        self.second = nn.Conv2d(width, 2 * width, 3)
        self.early, self.late = nn.Dropout(0.25), nn.Dropout(0.5)
        self.hidden = nn.Linear(8 * width, 8 * width)
        self.scores = nn.Linear(8 * width, 10)

    def forward(self, x):
        x = F.relu(self.second(F.relu(self.first(x))))
        x = torch.flatten(self.early(F.max_pool2d(x, 2)), 1)
        x = self.late(F.relu(self.hidden(x)))
        return F.log_softmax(self.scores(x), dim=1)


def build(width=16, examples=1797, batch_size=64):
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images[:examples] / 16, dtype=torch.float32)
    images = (images.view(-1, 1, 8, 8) - 0.3) / 0.38
    loader = DataLoader(TensorDataset(images, torch.tensor(labels[:examples])), batch_size, True)
    model = Net(width)
    optimizer = torch.optim.Adadelta(model.parameters(), lr=1.0)

    def step(model, batch):
        data, target = batch
        optimizer.zero_grad()
        loss = F.nll_loss(model(data), target)
        loss.backward()
        optimizer.step()
        return model, loss

    return step, model, loader
