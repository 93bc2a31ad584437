"""The sizes of one search, chosen to fit the workspace, the bindings and lavapipe's loop cap.

Debian's lavapipe ends a thread's loops, with no error, after 65,535 iterations in all. The bounds
here keep every kernel under that on every device, so that all of them run the same code.
"""

import math
from dataclasses import dataclass

from surefoot._backends.gpu_common.protocol import BLOCKS, SCAN_THREADS
from surefoot._backends.gpu_common.rows import GROUP_ROWS, DeviceRows
from surefoot._protocols.bounds import Precision

MOST_WORDS = 1 << 15
"""In a row. The re-scan loops once for each."""
RUN_BYTES, ENTRY_BYTES, RESCANNED_BYTES, PAIR_BYTES = 16, 8, 144, 8
MAXIMA_BYTES: dict[Precision, int] = {"int8": 4, "float32": 8}

_MOST_RUN_WORDS = 4096
_MOST_RUNS = 1 << 18
_USUAL_GROUPS, _MOST_GROUPS = 1 << 10, 1 << 17
_MOST_SLOTS = 1 << 15
# With four runs for each neighbour, the k-th best run lets through 15% more than the k-th best row.
_RUNS_PER_NEIGHBOUR = 4
# An H100 holds about 500 scan workgroups at once.
_WORKGROUPS_TO_FILL = 2048
# One workgroup reads all of a query's runs. For one query on 1M x 128, 2,048 to 8,192 were equally
# quick, and 16,384 slower (H200).
_QUICKLY_READ_RUNS = 4096


@dataclass(frozen=True)
class Plan:
    block: int
    runs: int
    max_groups: int
    """The most groups that one query may list."""
    scanned_blocks: int
    """How many blocks' maxima are held at once."""
    listed_blocks: int
    """How many blocks' lists are."""
    rescanned_groups: int
    """How many groups' rows are."""

    @property
    def teams(self) -> int:
        return SCAN_THREADS // self.block


def max_groups_limit(rows: DeviceRows, capacity: int, budget: int) -> int:
    """A query that lists more groups than this has overflowed."""
    return min(2 * rows.tiles, 2 * capacity, _MOST_GROUPS, _rescanned_groups(budget))


def default_max_groups(queries: int, k: int, budget: int) -> int:
    """Enough for most queries, or more if the budget still holds all their lists at once."""
    return max(_USUAL_GROUPS, 4 * k, budget // 3 // ENTRY_BYTES // queries)


def make_plan(rows: DeviceRows, queries: int, k: int, max_groups: int, budget: int) -> Plan:
    maxima_bytes = rows.tiles * MAXIMA_BYTES[rows.precision]
    for block in reversed([b for b in BLOCKS if b <= _width(queries)]):
        runs = _runs(rows, k, block, -(-queries // (block - 1)), budget)
        slot_bytes = max(2 * max_groups * ENTRY_BYTES, 4 * rows.words)
        listed = min(budget // slot_bytes, _MOST_SLOTS) // block
        scanned = min(budget // max(maxima_bytes, 2 * runs * RUN_BYTES) // block, listed)
        if scanned:
            break
    return Plan(block, runs, max_groups, max(1, scanned), max(1, listed), _rescanned_groups(budget))


def _rescanned_groups(budget: int) -> int:
    return budget // 4 // (GROUP_ROWS * PAIR_BYTES)


def _width(queries: int) -> int:
    return next((block for block in BLOCKS if queries < block), BLOCKS[-1])


def _runs(rows: DeviceRows, k: int, block: int, blocks: int, budget: int) -> int:
    teams = SCAN_THREADS // block
    wanted = max(
        _RUNS_PER_NEIGHBOUR * k,
        math.isqrt(rows.tiles * k),  # balances reading all the runs against opening k of them
        min(_WORKGROUPS_TO_FILL * teams // blocks, max(_QUICKLY_READ_RUNS, rows.tiles // 4)),
    )
    wanted = min(wanted, _MOST_RUNS, budget // 2 // (BLOCKS[0] * RUN_BYTES))
    needed = -(-rows.tiles // max(1, _MOST_RUN_WORDS // rows.words))
    # Workgroups come out whole, and each run lies on one stripe.
    multiple = teams * len(rows.stripes)
    return -(-min(max(wanted, needed), rows.tiles) // multiple) * multiple
