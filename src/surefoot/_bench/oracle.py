"""Verifies neighbours in float64, with none of the search's code."""

import numpy as np

from surefoot._util.arrays import Array, HostArray, beside, namespace, on_host, to_host

_VALUES_ON_HOST, _VALUES_ON_GPU = 1 << 21, 1 << 28
# The expanded square is off by a few roundings, so more rows than k are measured directly.
_SPARE = 16
# Two keys tie if they meet once each term of each has moved by this share of itself.
_TIE = 5e-13
POWERS = {"manhattan": 1.0, "chebyshev": np.inf}


class Oracle:
    """For euclidean, cosine, inner_product, manhattan and chebyshev. Lower keys are nearer."""

    def __init__(self, data: Array, queries: Array, k: int, metric: str = "euclidean") -> None:
        self._data, self._metric = data, metric
        self._queries = self._widened(beside(queries, data))
        self._values = _VALUES_ON_HOST if on_host(data) else _VALUES_ON_GPU
        step = max(16 * k, self._values // max(len(queries), data.shape[1]))
        keys, best = np.empty((len(queries), 0)), np.empty((len(queries), 0), np.int64)
        for start in range(0, len(data), step):
            values, columns = _lowest(self._rough_keys(data[start : start + step]), k + _SPARE)
            keys, kept = _lowest(np.hstack([keys, to_host(values)]), k + _SPARE)
            best = np.take_along_axis(np.hstack([best, to_host(columns) + start]), kept, 1)
        self._kth = np.sort(self._keys(best, _TIE))[:, k - 1 : k]

    def right(self, ids: Array) -> HostArray:
        """Which answers to its queries, the first ones in `ids`, are no farther than the k-th.

        A row that is given twice counts once.
        """
        ids = np.sort(to_host(ids[: len(self._kth)]).astype(np.int64))
        valid = (ids < len(self._data)) & (ids >= 0) & (np.diff(ids, prepend=-1) != 0)
        return np.asarray(valid & (self._keys(ids % len(self._data), -_TIE) <= self._kth))

    def wrong_share(self, ids: Array) -> float:
        """The share of its queries that miss a nearer row."""
        return float(np.mean(~self.right(ids).all(1)))

    def _widened(self, rows: Array) -> Array:
        rows = namespace(rows).asarray(rows, dtype=namespace(rows).float64)
        return unit_vectors(rows) if self._metric == "cosine" else rows

    def _rough_keys(self, rows: Array) -> Array:
        """From every query to every row, apart from a constant for each query."""
        queries, rows = self._queries, self._widened(rows)
        if self._metric in POWERS:
            return _minkowski(queries, rows, POWERS[self._metric])
        if self._metric != "euclidean":
            return (-queries) @ rows.T
        # Far from the origin, as timestamps are, the expanded square would lose every digit.
        centre = queries.mean(0)
        rows = rows - centre
        rough = (-2 * (queries - centre)) @ rows.T
        rough += namespace(rows).einsum("ij,ij->i", rows, rows)
        return rough

    def _keys(self, ids: HostArray, shift: float) -> HostArray:
        """From each query to its rows, with every term raised by `shift` times its size."""
        step = max(1, self._values // (ids.shape[1] * self._data.shape[1]))
        keys = []
        for start in range(0, len(ids), step):
            rows = self._widened(self._data[beside(ids[start : start + step], self._data)])
            queries = self._queries[start : start + step, None]
            if self._metric in ("cosine", "inner_product"):
                terms = -queries * rows
            else:
                terms = abs(queries - rows) ** (2 if self._metric == "euclidean" else 1)
            combine = namespace(terms).amax if self._metric == "chebyshev" else namespace(terms).sum
            keys.append(to_host(combine(terms + shift * abs(terms), 2)))
        return np.vstack(keys)


def unit_vectors(rows: Array) -> Array:
    """Along the last axis. Zero vectors stay zero."""
    lengths = (rows * rows).sum(-1)[..., None] ** 0.5
    return rows / (lengths + (lengths == 0))


def _minkowski(queries: Array, rows: Array, power: float) -> Array:
    if not on_host(rows):
        return namespace(rows).cdist(queries, rows, power)
    from scipy.spatial.distance import cdist

    return cdist(queries, rows, "minkowski", p=power)


def _lowest(values: Array, count: int) -> tuple[Array, Array]:
    """Each row's lowest values, and their columns."""
    count = min(count, values.shape[1])
    if on_host(values):
        columns = np.argpartition(values, count - 1)[:, :count]
        return np.take_along_axis(values, columns, 1), columns
    lowest, columns = values.topk(count, largest=False, sorted=False)
    return lowest, columns
