"""Scans of some of the tiles. The kernels take one table of tiles for all the queries of a launch.

So consecutive blocks of queries share the union of their lists, while that is quicker than another
round trip to the device.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from surefoot._backends.gpu_common.rows import DeviceRows, Tables
from surefoot._backends.host import TILE_ROWS
from surefoot._protocols.card_pruning import BLOCK_QUERIES, LISTED_ROWS
from surefoot._protocols.search import TileLists
from surefoot._util.arrays import HostArray

# For the two waits of a selection, and the host's work around them (H100).
_SELECTION_SECONDS = 0.0015


def parts_of(
    lists: TileLists, queries: int, rows: DeviceRows, tables: Tables, rate: float
) -> Iterator[tuple[HostArray, DeviceRows, Tables]]:
    """Some queries, with the rows and tables as they see them. Those with no tiles are left out."""
    worth = _SELECTION_SECONDS * rate / (BLOCK_QUERIES * LISTED_ROWS * rows.words)
    for blocks, listed in _unions(lists, -(-rows.tiles * TILE_ROWS // LISTED_ROWS), worth):
        if len(tiles := _own_tiles(listed, rows)):
            stop = min(queries, blocks.stop * BLOCK_QUERIES)
            chosen = np.arange(blocks.start * BLOCK_QUERIES, stop)
            view = copy.copy(rows)
            view.tiles = len(tiles)
            view.canaries = replace(rows.canaries, answers=rows.canaries.answers[tiles])
            yield chosen, view, tables._replace(listed=tiles)


def _unions(lists: TileLists, tiles: int, worth: float) -> Iterator[tuple[range, HostArray]]:
    """Blocks, and flags for their tiles. A selection takes as long as `worth` tiles for a block."""
    first, union, size = 0, np.zeros(tiles, bool), 0
    for block, own in enumerate(np.split(lists.tiles(), lists.starts[1:-1])):
        new = len(own) - int(np.count_nonzero(union[own]))
        if new * (block - first) + size + new - len(own) > worth:
            yield range(first, block), union
            first, union, size, new = block, np.zeros(tiles, bool), 0, len(own)
        union[own], size = True, size + new
    yield range(first, len(lists.starts) - 1), union


def _own_tiles(listed: HostArray, rows: DeviceRows) -> HostArray:
    """A tile comes with one of each other stripe, so that a run still lies on one stripe."""
    stripes = len(rows.stripes)
    flags = listed.repeat(LISTED_ROWS // TILE_ROWS)
    rounds = np.logical_or.reduceat(flags, np.arange(0, len(flags), stripes))
    return np.flatnonzero(rounds.repeat(stripes)[: rows.tiles])
