"""Judges Euclidean neighbours in float64, with none of the search's code."""

import numpy as np

from surefoot._arrays import Array, beside, namespace, on_host, to_host

_VALUES_PER_BLOCK = 1 << 25
# The expanded square is off by a few roundings, so more rows than k are measured directly.
_SPARE = 16


class Oracle:
    def __init__(self, data: Array, queries: Array, k: int) -> None:
        self._data = data
        self._queries = _float64(beside(queries, data))
        step = max(1, _VALUES_PER_BLOCK // max(len(queries), data.shape[1]))
        found = []
        for start in range(0, len(data), step):
            block = _float64(data[start : start + step])
            rough = (block * block).sum(1) - 2 * self._queries @ block.T
            found.append(self._squares(_lowest(rough, k + _SPARE) + start))
        self._kth = np.sort(np.concatenate(found, axis=1))[:, k - 1]

    def wrong_share(self, ids: Array) -> float:
        """The share of its queries, the first ones in `ids`, that miss a nearer row. Ties pass."""
        ids = np.sort(to_host(ids[: len(self._kth)]).astype(np.int64))
        invalid = (ids[:, 0] < 0) | (ids[:, -1] >= len(self._data)) | (np.diff(ids) == 0).any(1)
        farthest = self._squares(beside(ids % len(self._data), self._data)).max(axis=1)
        return float(np.mean(invalid | (farthest > self._kth * (1 + 1e-12))))

    def _squares(self, ids: Array) -> Array:
        gaps = _float64(self._data[ids]) - self._queries[:, None]
        return to_host((gaps * gaps).sum(2))


def _float64(array: Array) -> Array:
    return namespace(array).asarray(array, dtype=namespace(array).float64)


def _lowest(values: Array, count: int) -> Array:
    count = min(count, values.shape[1])
    if on_host(values):
        return np.argpartition(values, count - 1)[:, :count]
    return values.topk(count, largest=False, sorted=False).indices
