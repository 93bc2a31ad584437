"""An LSTM that predicts characters, and carries its hidden state on."""

import torch
from torch import nn

TEXT = "one card or another, the same steps give the same losses. " * 200


class Predictor(nn.Module):
    def __init__(self, letters, width):
        super().__init__()
        self.embedding = nn.Embedding(letters, width)
        self.lstm = nn.LSTM(width, width)
        self.decoder = nn.Linear(width, letters)

    def forward(self, tokens, hidden):
        output, hidden = self.lstm(self.embedding(tokens), hidden)
        return self.decoder(output), hidden


def build(width=64, steps=50, batch_size=16, length=8):
    letters = sorted(set(TEXT))
    tokens = torch.tensor([letters.index(letter) for letter in TEXT])
    columns = tokens[: len(tokens) // batch_size * batch_size].view(batch_size, -1).t()
    columns = columns.contiguous()
    inputs = [columns[i : i + steps * length].reshape(steps, length, batch_size) for i in (0, 1)]
    model = Predictor(len(letters), width)
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-2)

    def step(hidden, batch):
        data, targets = batch
        model.zero_grad()
        scores, hidden = model(data, tuple(each.detach() for each in hidden))
        loss = criterion(scores.view(-1, len(letters)), targets.view(-1))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        return hidden, loss

    return step, (torch.zeros(1, batch_size, width), torch.zeros(1, batch_size, width)), inputs
