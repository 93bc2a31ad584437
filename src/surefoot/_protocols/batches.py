"""Many small problems in one call: how they lie, and the shortcut that a backend may offer."""

import functools
from typing import NamedTuple, Protocol

import numpy as np

from surefoot._protocols.metrics import Metric
from surefoot._protocols.search import Nearest
from surefoot._util.arrays import Array, HostArray, beside


class Batch:
    """Problems whose rows follow one another in one matrix, and their queries in another.

    It never changes, so a backend may cache by its identity.
    """

    def __init__(self, row_counts: HostArray, query_counts: HostArray) -> None:
        """Both are (problems,) int64."""
        self.row_counts, self.query_counts = row_counts, query_counts
        self.row_edges = np.append(0, row_counts.cumsum())
        self.query_edges = np.append(0, query_counts.cumsum())
        self.queries = int(self.query_edges[-1])
        self.pairs = float(row_counts.astype(np.float64) @ query_counts)

    @staticmethod
    @functools.lru_cache(16)
    def equal(problems: int, rows: int, queries: int) -> "Batch":
        return Batch(np.full(problems, rows, np.int64), np.full(problems, queries, np.int64))


class Settled(NamedTuple):
    nearest: Nearest
    unsettled: HostArray
    """The ascending positions of the queries whose entries in `nearest` mean nothing."""

    def completed_by(self, rest: Nearest) -> Nearest:
        """`nearest`, after the unsettled queries' answers have been written into it."""
        for whole, part in zip(self.nearest, rest, strict=True):
            whole[beside(self.unsettled, whole)] = beside(part, whole)
        return self.nearest


class BatchBackend(Protocol):
    """A backend that answers a batch more quickly than a store and its ranges would."""

    def nearest_in_batch(
        self, rows: Array, queries: Array | None, batch: Batch, metric: Metric, k: int
    ) -> Settled | None:
        """The best k in each query's own problem, with ids that count from 0 within it.

        The answer holds distances in place of keys. The metric is one that a store's measure serves
        by itself: neither on the sphere nor on bits.

        Both matrices are own. With `queries` None every row is a query, and is left out of its own
        answer. A query is unsettled if it or a row of its problem is not finite, and may be for
        other reasons. None declines the whole batch.
        """
