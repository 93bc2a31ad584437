"""A plain model of searches with a filter for each query."""

import numpy as np

from support.answers import all_distances


def _ranked(data, queries, metric, ids, groups, allow, in_group, not_in_group, exclude):
    ids = np.arange(len(data)) if ids is None else np.asarray(ids)
    searched = data if queries is None else queries
    for i, (keys, distances) in enumerate(all_distances(data, searched, metric)):
        passing = np.ones(len(data), bool)
        if queries is None:
            passing[i] = False
        if allow is not None:
            passing &= np.isin(ids, allow)
        if in_group is not None:
            passing &= groups == in_group[i]
        if not_in_group is not None:
            passing &= groups != not_in_group[i]
        if exclude is not None:
            passing &= ~np.isin(ids, exclude[i])
        order = np.lexsort((ids, keys))
        order = order[passing[order]]
        yield distances[order], ids[order]


class Model:
    """With `Index`'s arguments."""

    def __init__(self, data, metric="euclidean", ids=None, groups=None):
        self._data, self._rest = data, (metric, ids, groups)
        self._similarity = metric == "inner_product"

    def _ranked(self, queries, allow=None, in_group=None, not_in_group=None, exclude=None):
        filters = allow, in_group, not_in_group, exclude
        return list(_ranked(self._data, queries, *self._rest, *filters))

    def search(self, queries, k, **filters):
        ranked = self._ranked(queries, **filters)
        distances = np.full((len(ranked), k), -np.inf if self._similarity else np.inf)
        ids = np.full((len(ranked), k), -1)
        for i, (near, found) in enumerate(ranked):
            distances[i, : len(near[:k])], ids[i, : len(near[:k])] = near[:k], found[:k]
        return distances, ids

    def radius(self, queries, r, **filters):
        kept = [
            (near[inside], found[inside])
            for near, found in self._ranked(queries, **filters)
            for inside in [near >= r if self._similarity else near <= r]
        ]
        offsets = np.cumsum([0, *(len(near) for near, _ in kept)])
        return offsets, *map(np.concatenate, zip(*kept, strict=True))
