"""Checks a search's certificate on the card, so that only a few numbers go to the host."""

import functools

import numpy as np
import torch
import triton
import triton.language as tl

from surefoot._backends.triton import transfer
from surefoot._backends.triton.card import Card, cdiv
from surefoot._backends.triton.launcher import EXACT
from surefoot._backends.triton.recording import Scratch
from surefoot._protocols.bounds import score_tolerance
from surefoot._protocols.search import LAST_QUERIES, Nearest
from surefoot._util.arrays import HostArray

# So many values reach the host in about the time that a second download takes to start.
_FEW_VALUES = 1 << 15
_QUERIES, _LAST = tl.constexpr(512), tl.constexpr(LAST_QUERIES)


@triton.jit(do_not_specialize=["count", "slices", "k"])
def count_certified(
    certificate: tl.tensor,
    keys: tl.tensor,
    tolerances: tl.tensor,
    status: tl.tensor,
    count: tl.tensor,
    slices: tl.tensor,
    k: tl.tensor,
) -> None:
    """The test of `bounds.all_plainly_certified`, on what `rerank` wrote.

    `status` gets the best keys of the last queries, and then how many pass in each program.
    """
    me = tl.program_id(0) * _QUERIES + tl.arange(0, _QUERIES)
    own = certificate + tl.minimum(me, count - 1)
    offset, gain, size = tl.load(own), tl.load(own + count), tl.load(own + 2 * count)
    scaled = gain * tl.load(own + 4 * count)
    tolerance = tl.load(tolerances) * (size + tl.abs(scaled)) + gain * tl.load(tolerances + 1)
    passed = (me < count) & (tl.load(own + 3 * count) < offset - scaled - tolerance)
    passed &= tl.load(own + 5 * count) == 0
    for i in tl.range(slices, loop_unroll_factor=16):
        passed &= tl.load(own + (6 + i) * count) >= offset
    tl.store(status + _LAST + tl.program_id(0), tl.sum(passed.to(tl.int32), 0))
    if tl.program_id(0) == 0:
        last = tl.maximum(count - _LAST + tl.arange(0, _LAST), 0)
        tl.store(status + tl.arange(0, _LAST), tl.load(keys + last.to(tl.int64) * k))


class Status:
    """What one download brings: whether all is certified, and a small answer for the host."""

    def __init__(self, card: Card, count: int, dims: int, k: int, for_host: bool) -> None:
        self._count, self._programs = count, cdiv(count, _QUERIES.value)
        self._empty = functools.partial(torch.empty, count, k, device=card.device)
        self._tolerances = transfer.upload(np.array(score_tolerance(dims)), card.device)
        head, size = LAST_QUERIES + self._programs, count * k
        start = head + head % 2  # kernels are compiled for addresses that 16 divides
        each = size + size % 2 if for_host and 2 * size <= _FEW_VALUES else 0
        self._sent = card.empty(start + 2 * each, dtype=torch.float64)
        pinned = card.device.type != "cpu"
        self._received = torch.empty_like(self._sent, device="cpu", pin_memory=pinned)
        values = self._received.numpy()
        self._last_keys, self._passed = values[:LAST_QUERIES], values[LAST_QUERIES:head]
        self._shape, self._own, self._on_host = (count, k), None, None
        if each:
            keys, ids = self._sent[start:].view(2, each)[:, :size].unflatten(1, self._shape)
            self._own = Nearest(keys, ids.view(torch.int64))
            self._on_host = values[start:].reshape(2, each)[:, :size].reshape(2, count, k)

    def new_answer(self) -> Nearest:
        """Where the next search is to write."""
        return self._own or Nearest(
            self._empty(dtype=torch.float64), self._empty(dtype=torch.int64)
        )

    def queue(self, scratch: Scratch, certificate: torch.Tensor, keys: torch.Tensor) -> None:
        arrays = certificate, keys, self._tolerances, self._sent
        sizes = self._count, certificate.shape[0] - 6, self._shape[1]
        scratch.launch(count_certified, (self._programs,), *arrays, *sizes, **EXACT)

    def download(self) -> bool:
        """Waits, and returns whether every query is certified."""
        self._received.copy_(self._sent)
        return bool(sum(self._passed.tolist()) == self._count)

    def last_keys(self) -> HostArray:
        return self._last_keys.copy()

    def kept(self, answer: Nearest) -> Nearest:
        """A downloaded `new_answer`, in memory that the next search does not write to."""
        if self._on_host is None:
            return answer
        keys, ids = self._on_host.copy()
        return Nearest(keys, ids.view(np.int64))
