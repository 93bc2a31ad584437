"""Lloyd's algorithm on any `Dataset`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from surefoot._cluster.dataset import Dataset
from surefoot._protocols.search import Nearest
from surefoot._util import progress
from surefoot._util.arrays import HostArray

# The mean of copies of a row may differ from it by a few roundings.
_ROUNDING = 2.0**-48


class Clustering(NamedTuple):
    centres: HostArray
    labels: HostArray
    inertia: float
    iterations: int


def lloyd(
    data: Dataset,
    centres: HostArray,
    iterations: int,
    tolerance: float = 0.0,
    observe: Callable[[Nearest], None] | None = None,
) -> Clustering:
    """At most so many updates, and then a last assignment.

    tolerance: stop after an update whose squared moves add up to no more than this.
    observe: is given the assignment before each update.
    """
    done = 0
    with np.errstate(all="ignore"):
        data.assign(centres)
        while done < iterations:
            progress.advance(done, iterations)
            if observe:
                observe(data.nearest())
            if len(empty := data.empty()):
                _refill(data, empty)
            done += 1
            if not data.update():
                break
            if tolerance:
                before, centres = centres, data.centres()
                if np.square(centres - before).sum() <= tolerance:
                    break
        centres, nearest = data.centres(), data.nearest()
        progress.advance(done, done)
        return Clustering(centres, nearest.ids, inertia(data, nearest), done)


def inertia(data: Dataset, nearest: Nearest) -> float:
    distances = data.metric.distances(nearest.keys)
    try:
        return math.fsum((distances if data.weights is None else distances * data.weights).data)
    except OverflowError:
        return math.inf


def _refill(data: Dataset, empty: HostArray) -> None:
    """Move the rows that are farthest from their centres to the empty clusters."""
    centres, (keys, labels) = data.centres(), data.nearest()
    peaks = np.maximum(centres.max(axis=1), -centres.min(axis=1))
    movable = keys > (centres.shape[1] * (_ROUNDING * peaks) ** 2)[labels]
    rows = np.flatnonzero(movable if data.weights is None else movable & (data.weights > 0))
    if len(rows) > len(empty):
        rows = rows[keys[rows] >= np.partition(keys[rows], -len(empty))[-len(empty)]]
    if len(rows := rows[np.argsort(-keys[rows], kind="stable")[: len(empty)]]):
        data.relabel(rows, empty[: len(rows)])
