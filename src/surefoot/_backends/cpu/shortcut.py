"""A small search of few rows, without the Python steps that would take as long as its scan."""

from collections.abc import Callable
from typing import Any

import numpy as np

from surefoot._errors import BadValueError, DeviceFaultError
from surefoot._protocols.bounds import Precision
from surefoot._protocols.search import DenseStore, Shortcut
from surefoot._util.arrays import HostArray
from surefoot._util.validation import check_values

# Products, and neighbours in the answer, that take about a millisecond (`surefoot bench sweep`,
# Zen 5). A longer search gains little here, and may want a progress bar or several chunks.
_MOST_PRODUCTS, _MOST_NEIGHBOURS = 1 << 25, 1 << 15
# After a search that had to be done again the long way, so many go that way at once.
_CALLS_SKIPPED = 16


class DenseShortcut:
    """A `Shortcut`: the formula for the fewest queries, and then the dense scan, once it is packed.

    Whatever that does not settle, be it ties, a bad query or a fault, is left to the long way.
    """

    def __init__(
        self, store: DenseStore, by_formula: Shortcut, is_packed: Callable[[Precision], bool]
    ) -> None:
        self._store, self._by_formula, self._is_packed = store, by_formula, is_packed
        self._skipped = 0

    def __call__(self, queries: HostArray, k: int) -> tuple[Any, ...] | None:
        return self._by_formula(queries, k) or self._scan(queries, k)

    def _scan(self, queries: HostArray, k: int) -> tuple[Any, ...] | None:
        (rows, dims), shape = self._store.rows.shape, queries.shape
        if shape[1:] != (dims,) or queries.dtype not in (np.float32, np.float64):
            return None
        small = queries.size * rows <= _MOST_PRODUCTS and shape[0] * k <= _MOST_NEIGHBOURS
        scans = self._store.dense_scans(k, shape[0]) if small and 0 < k < rows else ()
        if not scans or not self._is_packed(scans[0]):
            return None
        if self._skipped > 0:
            self._skipped -= 1
            return None
        try:
            if queries.dtype == np.float64:  # a scan itself finds what can be wrong with float32
                check_values(queries, "queries")
            nearest, settled = self._store.scan_dense(queries, scans[0], None, k)
            if settled.all():
                return *nearest, 1.0, scans[0]
        except (BadValueError, DeviceFaultError):
            pass
        self._skipped = _CALLS_SKIPPED
        return None
