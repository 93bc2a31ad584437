"""k-means' first centres. They depend on the rows, their weights and the seed, and nothing else."""

import math

import numpy as np

from surefoot._cluster.assignment import Dataset, listed_keys
from surefoot._protocols.metrics import Measure, widen
from surefoot._util import progress
from surefoot._util.arrays import HostArray

_SMALLEST_POOL, _POOL_PER_CENTRE = 2048, 8
# A pool no longer represents the rows once this share of its potential is left.
_STALE = 0.25


def random_rows(data: Dataset, k: int, random: np.random.Generator) -> HostArray:
    """k different rows, each drawn in proportion to its weight."""
    if data.weights is None:
        return _vectors(data, random.choice(data.shape[0], k, replace=False))
    possible = np.flatnonzero(data.weights)
    waits = random.standard_exponential(len(possible)) / data.weights[possible]
    return _vectors(data, possible[np.argsort(waits, kind="stable")[:k]])


def plus_plus(data: Dataset, k: int, random: np.random.Generator) -> HostArray:
    """Greedy k-means++, in a few passes over the rows instead of k.

    Each pass draws a pool of rows in proportion to weight times squared distance from the centres
    so far. The pool then stands in for all rows, both to propose centres and to judge them.
    """
    count = data.shape[0]
    weights = np.ones(count) if data.weights is None else data.weights / data.weights.max()
    centres = latest = _vectors(data, _draw(weights, 1, random))
    keys, size = np.full(count, np.inf), max(_SMALLEST_POOL, k // 2)
    while len(centres) < k:
        progress.advance(0, None)
        np.minimum(keys, data.nearest(latest).keys, out=keys)
        potentials = weights * (keys / (keys.max() or 1))
        if not potentials.any():  # every row is a centre already
            return np.concatenate([centres, np.tile(centres[0], (k - len(centres), 1))])
        pool, draws = np.unique(_draw(potentials, size, random), return_counts=True)
        most, trials = min(k - len(centres), size // _POOL_PER_CENTRE), 2 + int(math.log(k))
        rows, measure = data.take(pool), data.metric.measure
        chosen = _choose(rows, keys[pool], draws, most, trials, measure, random)
        latest = widen(rows[chosen], measure)
        centres = np.concatenate([centres, latest])
    return centres


def _choose(
    pool: HostArray,
    keys: HostArray,
    draws: HostArray,
    most: int,
    trials: int,
    measure: Measure,
    random: np.random.Generator,
) -> list[int]:
    """Rows of the pool, each the one of several trials that lowers its potential most."""
    potentials, enough = draws.astype(np.float64), _STALE * draws.sum()
    chosen: list[int] = []
    listed = np.tile(np.arange(trials), (len(pool), 1))
    while len(chosen) < most:
        tried = _draw(potentials, trials, random)
        shares = listed_keys(pool[tried], pool, listed, measure).T / keys
        after = np.minimum(potentials, draws * shares)
        totals = after.cumsum(axis=1)[:, -1]  # unlike `sum`, in a stated order
        best = totals.argmin()
        chosen.append(tried[best])
        potentials = after[best]
        if totals[best] <= enough:
            break
    return chosen


def _draw(shares: HostArray, count: int, random: np.random.Generator) -> HostArray:
    """Positions, with replacement. One whose share is zero is never drawn."""
    edges = shares.cumsum()
    return np.searchsorted(edges / edges[-1], random.random(count), side="right")


def _vectors(data: Dataset, positions: HostArray) -> HostArray:
    return widen(data.take(np.sort(positions)), data.metric.measure)
