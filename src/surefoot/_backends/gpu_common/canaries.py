"""Known-answer queries, whose maximum over every group of rows the host knows to the last bit.

Each block of slots holds one, so every scan workgroup has a known answer to give. A canary is zero
except in one word, which makes its sums exact in any order and cheap for the host to compute.
"""

import functools
from dataclasses import dataclass

import numpy as np

from surefoot._backends.gpu_common.checks import checksum, fold
from surefoot._protocols.bounds import Precision
from surefoot._protocols.metrics import Measure
from surefoot._util.arrays import HostArray

# Powers of two scale a float32 sum exactly.
_MULTIPLES = np.array([1, -2, 4, -8])
# Its greatest multiple keeps a sum of four products within 16 bits, so that none is rounded.
_LARGEST_CODE = 7
# From this far, every row is at the same Manhattan or Chebyshev distance in float32.
_FAR = 2.0**70


@dataclass(frozen=True)
class Canaries:
    word: int
    codes: HostArray
    """uint32: that word of each canary."""
    answers: HostArray
    """(tiles, canaries) uint32: the digest of its maxima plus the checksum of the tile's codes."""

    @functools.cached_property
    def totals(self) -> HostArray:
        return np.asarray(checksum(self.answers, axis=0))


class CanaryAnswers:
    """Chooses canaries, and gathers their answers from pieces of the packed rows.

    Codes are (tiles, words, rows). The padding of the last tile counts as rows.
    """

    def __init__(self, sample: HostArray, precision: Precision, measure: Measure) -> None:
        random = np.random.default_rng()
        # A word that is zero in most rows would give the answer of a device that returns zeros.
        self._word = int(np.count_nonzero(sample, axis=(0, 2)).argmax())
        self._own: HostArray
        if precision == "int8":
            base = random.integers(1, _LARGEST_CODE + 1, 4) * random.choice([-1, 1], 4)
            self._own = np.outer(_MULTIPLES, base).astype(np.int8)
        else:
            self._own = (_MULTIPLES * (1.0 if measure.by_product else _FAR)).astype(np.float32)
        self._measure = measure
        self._shares: dict[int, HostArray] = {}

    def add(self, first_tile: int, codes: HostArray) -> None:
        """Thread-safe. A piece that comes again counts once."""
        if first_tile not in self._shares:
            words = np.ascontiguousarray(codes[:, self._word])
            maxima = _maxima(words, self._own, self._measure).view(np.uint32)
            tiles = np.arange(first_tile, first_tile + len(words), dtype=np.uint32)
            digests = fold(tiles, maxima[..., 0], maxima[..., 1])
            self._shares[first_tile] = (digests + checksum(codes.reshape(len(codes), -1), 1)).T

    def canaries(self) -> Canaries:
        answers = np.concatenate([self._shares[first] for first in sorted(self._shares)])
        return Canaries(self._word, self._own.view(np.uint32).reshape(-1), answers)


def _maxima(words: HostArray, own: HostArray, measure: Measure) -> HostArray:
    """(canaries, tiles, 2), from one word of each row."""
    if not measure.by_product:
        return np.tile(-np.abs(own)[:, None, None], (1, len(words), 2))
    if own.dtype == np.int8:
        raw = words.view(np.int8).reshape(-1, 4).astype(np.int32) @ own[0].astype(np.int32)
    else:
        raw = words.view(np.float32)
    groups = raw.reshape(len(words), 2, -1)
    multiples = _MULTIPLES.astype(raw.dtype)[:, None, None]
    extremes = np.where(multiples > 0, groups.max(axis=2), groups.min(axis=2))
    return np.asarray(multiples * extremes + 0)  # the sum turns -0.0 into 0.0
