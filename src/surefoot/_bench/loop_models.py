"""The PyTorch training steps that `surefoot bench loop` times, written as tutorials write them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_SEED, _IMAGES = 123, 10_000
_VOCABULARY, _WIDTH, _HEADS, _LAYERS, _CONTEXT = 65, 128, 4, 4, 64


class Training(NamedTuple):
    model: Callable[[], nn.Module]
    optimizer: Callable[[Any], torch.optim.Optimizer]
    data: Callable[[int], list[Tensor]]

    def batches(self, steps: int) -> list[Tensor]:
        """Stacked, on the host."""
        torch.manual_seed(_SEED)
        return self.data(steps)

    def step(self, device: str = "cpu") -> Callable[[Any, Any], Any]:
        """With a new model, which always starts from the same weights."""
        torch.manual_seed(_SEED)
        model = self.model().to(device)
        return _step(model, self.optimizer(model.parameters()))


def cnn() -> Training:
    """Two convolutions and two dense layers with dropout and Adadelta, on 64 images of 28 x 28."""

    def model() -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Dropout(0.25), nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5)),
            nn.Linear(128, 10),
        )

    def data(steps: int) -> list[Tensor]:
        labels, rows = torch.randint(10, (_IMAGES,)), torch.randint(_IMAGES, (steps, 64))
        images = torch.randn(_IMAGES, 1, 28, 28) + torch.randn(10, 1, 28, 28)[labels] / 10
        return [images[rows], labels[rows]]

    return Training(model, torch.optim.Adadelta, data)


def gpt() -> Training:
    """Four layers of 128 with AdamW, on 12 sequences of 64 tokens."""

    def data(steps: int) -> list[Tensor]:
        tokens = torch.randint(4, (steps, 12, _CONTEXT + 1)).cumsum(2) % _VOCABULARY
        return [tokens[..., :-1].contiguous(), tokens[..., 1:].contiguous()]

    return Training(_Gpt, torch.optim.AdamW, data)


def _step(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[Any, Any], Any]:
    def step(state: Any, batch: Any) -> tuple[Any, Tensor]:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        return state, loss.detach()

    return step


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH)
        self.projection = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            *(nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)),
        )

    def forward(self, x: Tensor) -> Any:
        query, key, value = (
            part.view(*x.shape[:2], _HEADS, -1).transpose(1, 2)
            for part in self.heads(self.norm(x)).split(_WIDTH, 2)
        )
        y = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(y.transpose(1, 2).contiguous().view(x.shape))
        return x + self.mlp(x)


class _Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(_VOCABULARY, _WIDTH), nn.Embedding(_CONTEXT, _WIDTH)
        self.blocks = nn.Sequential(*(_Block() for _ in range(_LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY))

    def forward(self, tokens: Tensor) -> Any:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.blocks(self.tokens(tokens) + self.places(places)))
