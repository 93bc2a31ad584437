"""One compiled scan, and the packed rows and queries that it reads."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from surefoot._backends.opencl.card import Card, Scratch
from surefoot._backends.opencl.memory import Memory
from surefoot._backends.opencl.micro_kernels import MicroKernel, ScanShape
from surefoot._backends.opencl.runtime import Kernel
from surefoot._backends.opencl.sources import CHUNK_WORDS, GROUP, TILE
from surefoot._protocols.bounds import Precision
from surefoot._protocols.card_pruning import BLOCK_QUERIES
from surefoot._protocols.search import TileLists

MOST_INT8_DIMS = 1 << 14
"""Beyond this, a sum could be taken for that of a row that is not allowed."""
MAXIMA_BYTES: dict[Precision, int] = {"int8": 2 * TILE // GROUP, "float32": 4 * TILE // GROUP}
"""For each query and tile."""
RUN_BYTES = 8
# With four runs for each neighbour, the k-th best run lets through 15% more than the k-th best row.
_RUNS_PER_NEIGHBOUR = 4
_TEAMS_PER_COMPUTE_UNIT = 24
# What a tile's maxima cost to finish and store, in values of each row.
_EPILOGUE_VALUES = 32


@dataclass(frozen=True)
class PackedRows:
    """`kernels/codes.cl` gives the layout."""

    precision: Precision
    count: int
    chunks: int
    codes: Memory
    factors: Memory
    biases: Memory

    @property
    def tile_count(self) -> int:
        return -(-self.count // TILE)

    @property
    def words(self) -> int:
        return self.chunks * CHUNK_WORDS[self.precision]

    @property
    def shift(self) -> int:
        """Brings an int8 sum, which is at most 2^14 for each dimension, down to 2^14."""
        return (4 * self.words - 1).bit_length() if self.precision == "int8" else 0


class PackedQueries(NamedTuple):
    """Both buffers have room for whole tiles of queries."""

    count: int  # type: ignore[assignment]
    codes: Memory
    factors: Memory
    slacks: Memory | None = None
    """See `Prefix.slack`."""


class Scanned(NamedTuple):
    """The arguments that `scan` and `select_rows` share, in their order."""

    query_codes: Memory
    query_factors: Memory
    row_codes: Memory
    row_factors: Memory
    biases: Memory
    allowed: Memory
    maxima: Memory
    run_bounds: Memory
    queries: int
    tile_count: int
    runs: int
    chunks: int
    shift: int
    error_weight: float


class PackedFilter(NamedTuple):
    """The last arguments of both kernels, when they are compiled for a `Filter`."""

    labels: Memory
    named: Memory
    inside: bool


class PackedLists(NamedTuple):
    """`TileLists`. The buffers are the last arguments of both kernels, when compiled for those."""

    starts: Memory
    tiles: Memory
    entries: int
    mean: int
    """The length of a list."""

    @classmethod
    def of(cls, scratch: Scratch, lists: TileLists) -> "PackedLists":
        buffers = scratch.holding(lists.starts), scratch.holding(lists.tiles())
        return cls(*buffers, lists.entries, lists.mean_length)


def extra(passing: PackedFilter | None, lists: PackedLists | None) -> tuple[Any, ...]:
    """The arguments of a kernel that is compiled for these."""
    return *(passing or ()), *(lists or ())[:2]


def least_runs(tiles: int, k: int) -> int:
    """Balances reading all the runs against opening k of them."""
    return min(tiles, max(math.isqrt(tiles * max(k, 16)), _RUNS_PER_NEIGHBOUR * k))


@dataclass(frozen=True)
class ScanKernel:
    card: Card
    kernel: Kernel
    micro_kernel: MicroKernel
    shape: ScanShape

    @property
    def team_queries(self) -> int:
        return self.shape.query_blocks * self.micro_kernel.block_queries

    def runs(self, tiles: int, queries: int, k: int) -> int:
        """Few queries get more runs, so that there are teams enough to fill the card."""
        teams = _TEAMS_PER_COMPUTE_UNIT * self.card.runtime.compute_units
        return min(tiles, max(least_runs(tiles, k), teams // -(-queries // self.team_queries)))

    def run(
        self,
        scratch: Scratch,
        rows: PackedRows,
        queries: PackedQueries,
        allowed: Memory,
        runs: int,
        caution: float,
        passing: PackedFilter | None,
        lists: PackedLists | None = None,
    ) -> Scanned:
        count, tiles, teams = queries.count, rows.tile_count, self.shape.teams
        blocks = -(-count // self.team_queries)
        across = min(self.shape.across, 1 << (blocks - 1).bit_length())
        workgroups = -(-blocks // across) * -(-runs // (teams // across))
        pairs = lists.entries * min(count, BLOCK_QUERIES) if lists else tiles * count
        maxima = scratch.take(pairs * MAXIMA_BYTES[rows.precision])
        inputs: Any = (
            queries.codes,
            queries.factors,
            rows.codes,
            rows.factors,
            rows.biases,
            allowed,
        )
        outputs = (maxima, scratch.take(count * runs * RUN_BYTES))
        sizes = (count, tiles, runs, rows.chunks, rows.shift, 1.0 + caution)
        scanned = Scanned._make((*inputs, *outputs, *sizes))
        values = rows.words * (4 if rows.precision == "int8" else 1) + _EPILOGUE_VALUES
        run_tiles = -(-(lists.mean if lists else tiles) // runs)
        work = teams * self.team_queries * run_tiles * TILE * values
        cost = work / self.micro_kernel.speedup
        scratch.launch(self.kernel, workgroups, cost, (*scanned, across, *extra(passing, lists)))
        return scanned
