"""Duplicates and k-means, written again from their description in plain float64."""

import math

import numpy as np

from support.answers import _unit, all_distances


def duplicates(data, r, metric="euclidean"):
    distances = np.array([each for _, each in all_distances(data, data, metric)])
    near = distances >= r if metric == "inner_product" else distances <= r
    labels, keep = np.full(len(data), -1, np.int64), np.zeros(len(data), bool)
    for row in range(len(data)):
        keep[row] = not (near[row] & keep).any()
        reached = [row] if labels[row] < 0 else []
        while len(reached):
            labels[reached] = row
            reached = np.flatnonzero(near[reached].any(axis=0) & (labels < 0))
    return labels, keep


def _assign(data, centres, metric):
    keys = np.array([each for each, _ in all_distances(data, centres, metric)])
    return keys.argmin(axis=0).astype(np.int64), keys.min(axis=0)


def kmeans(data, centres, iterations, metric="euclidean", weights=None):
    """(centres, labels, inertia, iterations)."""
    spherical = metric == "cosine"
    data, centres = np.asarray(data, np.float64), np.asarray(centres, np.float64)
    vectors, centres = (_unit(data), _unit(centres)) if spherical else (data, centres)
    weights = np.ones(len(data)) if weights is None else np.asarray(weights, np.float64)
    done = 0
    while done < iterations:
        labels, keys = _assign(data, centres, metric)
        rounding = data.shape[1] * (2.0**-48 * np.abs(centres).max(axis=1)[labels]) ** 2
        movable = (weights > 0) & (keys * (1 + spherical) > rounding)
        farthest = [row for row in np.argsort(-keys, kind="stable") if movable[row]]
        empty = [each for each in range(len(centres)) if not weights[labels == each].any()]
        for cluster, row in zip(empty, farthest, strict=False):
            labels[row] = cluster
        before, centres, done = centres, centres.copy(), done + 1
        for cluster in range(len(centres)):
            own = labels == cluster
            if total := math.fsum(weights[own]):
                columns = (vectors[own] * weights[own, None]).T
                mean = np.array([math.fsum(column) for column in columns]) / total
                if not spherical or mean.any():
                    centres[cluster] = _unit(mean) if spherical else mean
        if np.array_equal(before, centres):
            break
    labels, keys = _assign(data, centres, metric)
    return centres, labels, math.fsum(keys * weights), done
