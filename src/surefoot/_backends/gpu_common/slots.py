"""Queries as the kernels read them: in blocks of slots, with a canary in every block."""

import math

import numpy as np

from surefoot._backends.gpu_common.checks import checksum
from surefoot._backends.gpu_common.rows import DeviceRows
from surefoot._backends.host import PackedQueries
from surefoot._protocols.search import Filter
from surefoot._util.arrays import HostArray

QUERY = np.dtype(
    [
        ("factors", "f4", 3),
        ("shift", "u4"),
        ("least", "u4"),
        ("canary", "u4"),
        ("named", "i4"),
        ("inside", "u4"),
        ("slack", "f4"),
    ]
)
_SIGN = np.uint32(1 << 31)
_ALL_ONES = 0xFFFFFFFF
# A little under 2^15, for the rounding of the bound itself.
_LARGEST_KEPT = 32_000


def keys_of(scores: HostArray) -> HostArray:
    """Integers in the order of these float32 scores. An infinity becomes an ordinary key."""
    bits = scores.view(np.uint32)
    return np.where(bits >= _SIGN, ~bits, bits | _SIGN)


def scores_of(keys: HostArray) -> HostArray:
    return np.where(keys >= _SIGN, keys ^ _SIGN, ~keys).view(np.float32)


class Slots:
    """`least` holds each query's first threshold. Unused slots of the last block hold canaries.

    `rotation` moves the canaries to other threads, and gives each another answer than last time.
    A canary goes through the `passing` filter's code too, as a query outside a group with no rows.
    """

    def __init__(
        self,
        rows: DeviceRows,
        queries: PackedQueries,
        least: HostArray,
        passing: Filter | None,
        block: int,
        rotation: int,
    ) -> None:
        count = len(least)
        blocks = -(-count // (block - 1))
        every = np.arange(blocks * block)
        real = every % block != rotation % block
        self.real = every[real][:count]
        """The slot of each query."""
        real[self.real[-1] + 1 :] = False
        self.spare = every[~real]
        self.kinds = (self.spare // block + rotation) % len(rows.canaries.codes)
        """Which canary each spare slot holds."""

        self.queries = np.zeros(len(every), QUERY)
        self.queries["factors"][self.real] = queries.factors.T
        if rows.precision == "int8":
            self.queries["shift"][self.real] = _shifts(queries.factors, 4 * rows.words)
        if queries.slacks is not None:
            self.queries["slack"][self.real] = queries.slacks
        self.queries["least"][self.real] = keys_of(least)
        self.queries["least"][self.spare] = self.queries["canary"][self.spare] = _ALL_ONES
        if passing is not None:
            self.queries["named"][self.spare] = -1
            self.queries["named"][self.real] = passing.named
            self.queries["inside"][self.real] = passing.inside

        codes = np.zeros((len(every), rows.words), np.uint32)
        codes[self.real] = queries.codes
        codes[self.spare, rows.canaries.word] = rows.canaries.codes[self.kinds]
        self.checksums = checksum(codes, 1) + checksum(self.queries.reshape(-1, 1), 1)
        self.codes = codes.reshape(blocks, block, -1).transpose(0, 2, 1)


def _shifts(factors: HostArray, dims: int) -> HostArray:
    """By how many bits each query's int8 sums must be shifted to fit in 16."""
    step, length, _ = factors.astype(np.float64)
    largest = 128 * np.minimum(math.sqrt(dims) * length / step, 128 * dims)
    return np.asarray(np.ceil(np.log2(np.maximum(largest / _LARGEST_KEPT, 1))))
