"""The cost model of a batch: which problems are compared directly, and which share an index."""

import functools
import math
from typing import NamedTuple

import numpy as np

from surefoot._protocols.batches import Batch
from surefoot._protocols.search import Limits
from surefoot._util.arrays import HostArray

# What an index costs however small it is; and each neighbour, in the scan's multiply-adds.
_INDEX_SECONDS, _SCAN_WORK_PER_NEIGHBOUR = 0.004, 1e5
# Selecting among a pair's keys costs as much as this many more dimensions.
_FORMULA_SELECTION_DIMS, _SCAN_SELECTION_DIMS = 8, 32
# Of one direct call. A card ten times slower than its backend expects must not time out.
_MOST_SECONDS, _MOST_VALUES = 0.1, 1 << 26
_BYTES_PER_VALUE, _BYTES_PER_NEIGHBOUR = 8, 96


class Piece(NamedTuple):
    """Consecutive problems that are compared in one call, or scanned through one index."""

    problems: range
    scanned: bool


@functools.lru_cache(16)
def plan_batch(
    batch: Batch,
    problems: range,
    limits: Limits,
    dims: int,
    k: int,
    memory_limit: int | None,
    on_bits: bool,
) -> tuple[Piece, ...]:
    cut = slice(problems.start, problems.stop)
    rows, queries = batch.row_counts[cut] * 1.0, batch.query_counts[cut] * 1.0
    seconds = rows * queries * (dims + _FORMULA_SELECTION_DIMS) / (limits.formula_work or 1)
    # The share of one direct call's time or memory that each problem would take.
    values = (rows + queries) * dims
    shares = np.maximum.reduce(
        [seconds / _MOST_SECONDS, values / _MOST_VALUES, queries * k / limits.pairs]
    )
    if memory_limit is not None:
        memory = _BYTES_PER_VALUE * values + _BYTES_PER_NEIGHBOUR * queries * k
        shares = np.maximum(shares, 2 * memory / memory_limit)
    scan_work = queries * (rows * (dims + _SCAN_SELECTION_DIMS) + _SCAN_WORK_PER_NEIGHBOUR * k)
    scanned = (shares > 1) | (scan_work / limits.work + _INDEX_SECONDS < seconds)
    scanned |= on_bits or not limits.formula_work

    pieces, first = [], 0
    for end in [*np.flatnonzero(np.diff(scanned)) + 1, len(problems)]:
        while first < end:
            left = slice(first, end)
            if scanned[first]:
                size = _sharing_an_index(rows[left], queries[left], dims, limits)
            else:
                size = int(np.count_nonzero(shares[left].cumsum() <= 1))
            piece = problems[first : first + max(1, size)]
            pieces.append(Piece(piece, bool(scanned[first])))
            first += len(piece)
    return tuple(pieces)


def _sharing_an_index(rows: HostArray, queries: HostArray, dims: int, limits: Limits) -> int:
    """How many of these problems: each query then scans the other problems' rows too."""
    # A search would leave smaller groups to the formula, and so perhaps to the host.
    most = math.ceil(0.5 / limits.scans[0].capacity_share) if limits.scans else 1 << 10
    work = rows[:most].cumsum() * queries[:most].cumsum() * dims
    return int(np.count_nonzero(work <= _INDEX_SECONDS * limits.work))
