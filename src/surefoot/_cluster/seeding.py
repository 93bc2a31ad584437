"""k-means' first centres. They depend on the rows, their weights and the seed, and nothing else."""

import itertools
import math

import numpy as np

from surefoot._cluster.dataset import Dataset, blocks, listed_keys
from surefoot._devices.host_formula import pair_keys
from surefoot._protocols.metrics import Measure, widen
from surefoot._util import progress
from surefoot._util.arrays import HostArray

_POOL, _THINNED_AT_ONCE = 2048, 256
# A greedy choice costs the host a hundred times a plain one. It pays most at the end, when a plain
# draw is likeliest to fall in a group that has a centre already.
_GREEDY = 64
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
    """k-means++, greedy for the last centres, in a few passes over the rows instead of k.

    Each pass draws a pool of rows in proportion to weight times squared distance from the centres
    so far, and takes many centres from it.
    """
    count, measure = data.shape[0], data.metric.measure
    weights = None if data.weights is None else data.weights / data.weights.max()
    found = [_vectors(data, _draw(np.ones(count) if weights is None else weights, 1, random))]
    keys, missing = np.full(count, np.inf), k - 1
    while missing:
        progress.advance(0, None)
        data.assign(found[-1])
        np.minimum(keys, data.nearest().keys, out=keys)
        potentials = keys / (keys.max() or 1)
        if weights is not None:
            potentials *= weights
        if not potentials.any():  # every row is a centre already
            return np.concatenate([*found, np.tile(found[0], (missing, 1))])
        if missing > _GREEDY:
            drawn = _draw(potentials, min(_POOL, 2 * missing), random)
            pool, order = np.unique(drawn, return_inverse=True)
            rows = data.take(pool)[order]
            chosen = _thin(rows, keys[drawn], measure, random)[: missing - _GREEDY]
        else:
            pool, draws = np.unique(_draw(potentials, _POOL, random), return_counts=True)
            rows, trials = data.take(pool), 2 + int(math.log(k))
            chosen = _choose(rows, keys[pool], draws, missing, trials, measure, random)
        found.append(widen(rows[chosen], measure))
        missing -= len(chosen)
    return np.concatenate(found)


def _thin(
    drawn: HostArray, keys: HostArray, measure: Measure, random: np.random.Generator
) -> list[int]:
    """Rejection sampling, which leaves draws as if the potential had been updated after each.

    A row's chance is its key to the nearest centre, those just taken included, over its old key.
    """
    limits, taken = keys * random.random(len(drawn)), np.ones(len(drawn), bool)
    vectors = widen(drawn, measure)
    vectors -= vectors[0].copy()
    # A matrix product rules out most pairs, with room for its rounding. The formula decides.
    dims = drawn.shape[1]
    halves = np.einsum("ij,ij->i", vectors, vectors) * (0.5 - (dims + 16) * 2.0**-50)
    halves -= (dims + 16) * 2.0**-1020
    for block in blocks(len(drawn), _THINNED_AT_ONCE):
        earlier = slice(block.stop)
        least = halves[earlier] - vectors[block] @ vectors[earlier].T
        near = np.tril(~(least > (limits[block] / 2 - halves[block])[:, None]), block.start - 1)
        rows, others = np.divmod(np.flatnonzero(near & taken[earlier]), block.stop)
        offsets = np.searchsorted(rows, np.arange(len(near) + 1))
        close = pair_keys(drawn, drawn[block], measure, offsets, others)[0] <= limits[block][rows]
        rows, others = rows[close] + block.start, others[close]
        edges = np.flatnonzero(np.diff(rows, prepend=-1, append=-1))
        for start, stop in itertools.pairwise(edges.tolist()):
            taken[rows[start]] = not taken[others[start:stop]].any()
    return list(np.flatnonzero(taken))


def _choose(
    pool: HostArray,
    keys: HostArray,
    draws: HostArray,
    most: int,
    trials: int,
    measure: Measure,
    random: np.random.Generator,
) -> list[int]:
    """Each the one of several trials that most lowers the pool's potential, as that of all rows."""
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
