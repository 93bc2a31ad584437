"""Merges the answers of searches over parts of a data set."""

# ruff: noqa: E741 (FAISS names an argument I)

from typing import Any

import numpy as np

from surefoot._util.arrays import HostArray, distinct, to_host
from surefoot._util.validation import as_array
from surefoot.faiss._conventions import (
    METRIC_INNER_PRODUCT,
    METRIC_L2,
    ShapeError,
    as_k,
    as_keys,
    padded,
    rounded,
)


class ResultHeap:
    """The best k results so far for each query, in `D` and `I`. Of equals, the earlier is kept."""

    def __init__(self, nq: int, k: int, keep_max: bool = False) -> None:
        self.nq, self.k, self._sign = nq, as_k(k), -1 if keep_max else 1
        nothing = np.empty((nq, 0), np.int64)
        self.D, self.I = padded(
            nothing, nothing, k, METRIC_INNER_PRODUCT if keep_max else METRIC_L2
        )

    def add_result(self, D: Any, I: Any) -> None:
        """Results for every query, in any order."""
        self.add_result_subset(np.arange(self.nq), D, I)

    def add_result_subset(self, subset: Any, D: Any, I: Any) -> None:
        """Results for the queries with these numbers. An `I` of one axis holds for them all."""
        subset = as_keys(subset, "subset")
        distances, ids = rounded(to_host(as_array(D, "D"))), to_host(as_array(I, "I"))
        shape = distances.shape
        if len(shape) != 2 or shape[0] != len(subset) or ids.shape not in (shape, shape[1:]):
            raise ShapeError(f"D is {shape} and I is {ids.shape}, for {len(subset)} queries")
        if len(distinct(subset)) < len(subset) or ((subset < 0) | (subset >= self.nq)).any():
            raise ShapeError(f"subset must hold distinct numbers from 0 to {self.nq - 1}")
        distances = np.hstack([self.D[subset], distances])
        ids = np.hstack([self.I[subset], np.broadcast_to(ids, shape).astype(np.int64)])
        best = np.argsort(self._sign * distances, axis=1, kind="stable")[:, : self.k]
        self.D[subset] = np.take_along_axis(distances, best, 1)
        self.I[subset] = np.take_along_axis(ids, best, 1)

    def finalize(self) -> None:
        """The results are in order at all times."""


def merge_knn_results(Dall: Any, Iall: Any, keep_max: bool = False) -> tuple[HostArray, HostArray]:
    """The best k for each query, of results with the shape (shards, queries, k)."""
    heap = ResultHeap(Dall.shape[1], Dall.shape[2], keep_max)
    for distances, ids in zip(Dall, Iall, strict=True):
        heap.add_result(distances, ids)
    return heap.D, heap.I
