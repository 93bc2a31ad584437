"""Hamming and Jaccard as scikit-learn has them: each column is a bit, and Hamming is a fraction."""

from typing import Any

import numpy as np

from surefoot._util.arrays import HostArray

BIT_METRICS = ("hamming", "jaccard")
NOT_BITS = "hamming is supported only for booleans, or values that are all 0 or 1"
_VALUES_PER_CHECK = 1 << 20


def as_searched(rows: HostArray, metric: str) -> HostArray:
    """What an index is given. uint8 would be read as packed bits."""
    return rows.astype(bool, copy=False) if metric in BIT_METRICS else rows


def has_other_values(matrix: Any, metric: str) -> bool:
    """scikit-learn's Hamming compares any values. Its Jaccard asks only whether they are zero."""
    if metric != "hamming" or matrix is None:
        return False
    try:
        values = np.asarray(matrix)
        if values.dtype == bool or values.ndim != 2:
            return False
        step = max(1, _VALUES_PER_CHECK // max(1, values.shape[1]))
        blocks = (values[start : start + step] for start in range(0, len(values), step))
        return any(((block != 0) & (block != 1)).any() for block in blocks)
    except (TypeError, ValueError):  # scikit-learn's own check of the queries will say why.
        return False


def differing_bits(fractions: HostArray, bits: int) -> HostArray:
    """The most bits whose fraction, as it is rounded, is within each of these."""
    return np.searchsorted(np.arange(bits + 1) / bits, fractions, "right") - 1.0
