"""The buffer into which a recorded search writes its answer and its certificate."""

import numpy as np
import torch

from surefoot._backends.triton.card import Card
from surefoot._protocols.search import Nearest
from surefoot._util.arrays import HostArray

# So many values reach the host in about the time that a second download takes to start.
_FEW_VALUES = 1 << 15


class AnswerBuffer:
    """One download brings the certificate, and the answer too if it is small."""

    def __init__(self, card: Card, count: int, k: int, certificate_rows: int) -> None:
        head = certificate_rows * count
        start = head + head % 2  # kernels are compiled for addresses that 16 divides
        each = count * k + count * k % 2
        whole = card.empty(start + 2 * each, dtype=torch.float64)
        self.certificate = whole[:head].view(certificate_rows, count)
        self._pairs = whole[start:].view(2, each)[:, : count * k].unflatten(1, (count, k))
        self.nearest = Nearest(self._pairs[0], self._pairs[1].view(torch.int64))

        self._sent = whole if len(whole) <= _FEW_VALUES else whole[:head]
        pinned = card.device.type != "cpu"
        self._received = torch.empty_like(self._sent, device="cpu", pin_memory=pinned)
        values = self._received.numpy()
        self._host_certificate = values[:head].reshape(certificate_rows, count)
        self._host_pairs = None
        if self._sent is whole:
            self._host_pairs = values[start:].reshape(2, each)[:, : count * k].reshape(2, count, k)

    def copies(self) -> tuple[Nearest, Nearest, HostArray]:
        """The answer on the card, the answer on the host if it is small, and the certificate."""
        keys, ids = self._pairs.clone().unbind()
        own = nearby = Nearest(keys, ids.view(torch.int64))
        self._received.copy_(self._sent)
        if self._host_pairs is not None:
            keys, ids = self._host_pairs.copy()
            nearby = Nearest(keys, ids.view(np.int64))
        return own, nearby, self._host_certificate.copy()
