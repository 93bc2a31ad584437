"""Codes that were made on the host, laid out as `kernels/codes.cl` says."""

import numpy as np

from surefoot._backends.opencl.card import Scratch
from surefoot._backends.opencl.scan import PackedQueries
from surefoot._backends.opencl.sources import CHUNK_WORDS, TILE
from surefoot._protocols.bounds import Precision
from surefoot._util.arrays import HostArray


def in_chunks(words: HostArray, precision: Precision) -> HostArray:
    """From (tiles, TILE, words) with any strides. The last chunk is padded with zeros."""
    (tiles, _, count), size = words.shape, CHUNK_WORDS[precision]
    chunks = np.zeros((tiles, -(-count // size), TILE, size), words.dtype)
    for chunk, first in enumerate(range(0, count, size)):
        chunks[:, chunk, :, : count - first] = words[:, :, first : first + size]
    return chunks


def upload_queries(
    scratch: Scratch, words: HostArray, factors: HostArray, precision: Precision
) -> PackedQueries:
    """From (m, words) uint32 codes and (3, m) factors."""
    count, padding = len(words), -len(words) % TILE
    tiles = np.pad(words, ((0, padding), (0, 0))).reshape(-1, TILE, words.shape[1])
    records = np.pad(factors.T, ((0, padding), (0, 1)))
    return PackedQueries(count, *map(scratch.holding, (in_chunks(tiles, precision), records)))
