"""Some queries with their k-th keys, against some rows: what a bound is tried on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from surefoot._protocols.bounds import Normalization
from surefoot._protocols.metrics import Measure, widen
from surefoot._util.arrays import Array, HostArray, take, to_host

TRIAL_ROWS, AXES_ROWS = 4096, 8192
_SCREENED_QUERIES, _SCREENED_ROWS, _SAMPLE_VALUES = 32, 512, 1 << 22
# Of uniform rows, the nearest of a sample is this near only in under about 20 dimensions.
_NEAR_SHARE = 0.3
_LOW_RANK_SHARE = 0.6


@dataclass(frozen=True)
class Trial:
    measure: Measure
    normalization: Normalization
    rows: HostArray
    queries: HostArray
    keys: HostArray
    """For each query, the key up to which rows are wanted, among all the stored ones."""

    def normalized(self, vectors: HostArray) -> HostArray:
        values = widen(vectors, self.measure)  # in place from here, as new pages take longest
        values -= self.normalization.centre
        values *= self.normalization.scale
        return values

    @cached_property
    def normalized_rows(self) -> HostArray:
        return self.normalized(self.rows)

    @cached_property
    def normalized_queries(self) -> HostArray:
        if self.measure is not Measure.PRODUCT:
            return self.normalized(self.queries)
        return np.asarray(self.queries * self._inverse_lengths[:, None])

    @cached_property
    def gains(self) -> HostArray:
        """What a key is multiplied by in a score."""
        scale = self.normalization.scale
        if self.measure is Measure.PRODUCT:
            return scale * self._inverse_lengths
        return np.full(len(self.keys), scale * scale / 2 if self.measure.biased else scale)

    @cached_property
    def least_products(self) -> HostArray:
        """(queries, rows): the product of normalized vectors at which a row would be wanted."""
        queries, rows = self.normalized_queries, self.normalized_rows
        if self.measure is Measure.PRODUCT:
            offsets = -queries @ self.normalization.centre * self.normalization.scale
            return np.repeat((offsets - self.gains * self.keys)[:, None], len(rows), axis=1)
        offsets = np.square(queries).sum(1) / 2 - self.gains * self.keys
        return np.asarray(offsets[:, None] + squares(rows) / 2)

    @cached_property
    def products(self) -> HostArray:
        """(queries, rows), of normalized vectors."""
        return self.normalized_queries @ self.normalized_rows.T

    def about(self, centres: HostArray) -> tuple[HostArray, HostArray]:
        """With each row, and the queries with it, moved by its normalized entry of `centres`.

        Returns the (queries, rows) products of their lengths, and the pairs that those do not rule
        out. Any scan skips the others.
        """
        queries, rows = self.normalized_queries, self.normalized_rows - centres
        moved, own = queries @ rows.T, np.square(queries).sum(1)[:, None]
        if self.measure is not Measure.PRODUCT:
            moved -= (centres * rows).sum(1)
            own = own - 2 * queries @ centres.T + np.square(centres).sum(1)
        lengths = np.sqrt(own.clip(0) * np.square(rows).sum(1))
        return lengths, self.products + (lengths - moved) >= self.least_products

    @cached_property
    def _inverse_lengths(self) -> HostArray:
        lengths = np.linalg.norm(self.queries.astype(np.float64), axis=1)
        return np.asarray(1 / np.where(lengths > 0, lengths, 1))


def squares(vectors: HostArray) -> HostArray:
    return np.asarray(np.einsum("ij,ij->i", vectors, vectors))


class Sampler:
    """Draws the same rows in each run of a program."""

    def __init__(self, rows: Array, measure: Measure) -> None:
        self._rows, self._measure, self._random = rows, measure, np.random.default_rng(0)

    def rows(self, size: int) -> HostArray:
        count, dims = self._rows.shape
        size = min(size, count, max(_SCREENED_ROWS, _SAMPLE_VALUES // dims))
        return to_host(take(self._rows, np.sort(self._random.choice(count, size, replace=False))))

    def screen(self) -> tuple[bool, bool]:
        return _screen(widen(self._random.permutation(self.rows(_SCREENED_ROWS)), self._measure))


def _screen(rows: HostArray) -> tuple[bool, bool]:
    """Whether a few hundred widened rows look clustered, and whether they look of low rank.

    It takes a millisecond or so, and wakes no BLAS threads. That is all that uniform data pays.
    """
    rows = rows - rows.mean(0)
    rows = (rows / (np.abs(rows).max() or 1)).astype(np.float32)
    some, others = rows[:_SCREENED_QUERIES], rows[_SCREENED_QUERIES:]
    products = np.einsum("id,jd->ij", some, others)
    mine, theirs = np.square(some).sum(1)[:, None], np.square(others).sum(1)
    keys = mine + theirs - 2 * products
    clustered = np.median(keys.min(1)) < _NEAR_SHARE * np.median(keys)
    # Between directions that are spread over r axes, the mean squared cosine is 1 / r.
    cosines = np.square(products) / np.maximum(mine * theirs, np.finfo(np.float32).tiny)
    return bool(clustered), bool(cosines.mean() * _LOW_RANK_SHARE * rows.shape[1] > 1)
