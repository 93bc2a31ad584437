"""Lloyd's algorithm on any `Dataset`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from surefoot._cluster.assignment import Dataset, terms
from surefoot._cluster.sums import ExactSums
from surefoot._protocols.metrics import Measure, widen
from surefoot._protocols.search import Nearest
from surefoot._util import progress
from surefoot._util.arrays import HostArray
from surefoot._util.validation import peak_range

# The mean of copies of a row may differ from it by a few roundings.
_ROUNDING = 2.0**-48
_VALUES_PER_UPDATE = 1 << 16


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
        while done < iterations:
            progress.advance(done, iterations)
            if observe:
                observe(data.nearest(centres))
            updated, done = _update(data, centres), done + 1
            if np.array_equal(updated, centres):
                break
            before, centres = centres, updated
            if tolerance and np.square(centres - before).sum() <= tolerance:
                break
        nearest = data.nearest(centres)
        progress.advance(done, done)
        return Clustering(centres, nearest.ids.copy(), inertia(data, nearest), done)


def inertia(data: Dataset, nearest: Nearest) -> float:
    distances = data.metric.distances(nearest.keys)
    try:
        return math.fsum(distances if data.weights is None else distances * data.weights)
    except OverflowError:
        return math.inf


def _update(data: Dataset, centres: HostArray) -> HostArray:
    """Each cluster's mean. One with no weight, or under cosine no direction, stays where it is."""
    sums = data.sums(centres)
    totals = _totals(sums, centres.shape)
    empty = np.flatnonzero(totals[:, -1] == 0)
    if len(empty) and (refilled := _refilled(data, centres, sums, empty)):
        totals = _totals(refilled, centres.shape)
    found = totals[:, -1:] > 0
    # The search takes only vectors whose squares stay within float64.
    smallest, largest = peak_range(centres.shape[1])
    means = (totals[:, :-1] / np.where(found, totals[:, -1:], 1)).clip(-largest, largest)
    means[np.abs(means).max(axis=1) < smallest] = 0
    if data.metric.measure is Measure.CHORD:
        found &= means.any(axis=1, keepdims=True)
        means = widen(means, Measure.CHORD)
    return np.where(found, means, centres)


def _totals(sums: ExactSums, shape: tuple[int, ...]) -> HostArray:
    groups, size = np.arange(shape[0]), max(1, _VALUES_PER_UPDATE // shape[1])
    return np.concatenate([sums.rounded(groups[at : at + size]) for at in groups[::size]])


def _refilled(
    data: Dataset, centres: HostArray, sums: ExactSums, empty: HostArray
) -> ExactSums | None:
    """The sums once the rows farthest from their centres have moved to the empty clusters."""
    keys, labels = data.nearest(centres)
    negligible = centres.shape[1] * (_ROUNDING * np.abs(centres).max(axis=1)) ** 2
    movable = keys > negligible[labels]
    rows = np.flatnonzero(movable if data.weights is None else movable & (data.weights > 0))
    if not len(rows):
        return None
    rows = rows[np.argsort(-keys[rows], kind="stable")[: len(empty)]]
    order = np.argsort(rows)
    rows, change = rows[order], ExactSums(len(centres), centres.shape[1] + 1)
    weights = None if data.weights is None else data.weights[rows]
    change.move(terms(data.take(rows), weights, data.metric.measure), labels[rows], empty[order])
    return sums + change
