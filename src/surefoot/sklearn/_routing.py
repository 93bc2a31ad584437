"""Where the patch sends a search."""

import logging
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import issparse

from surefoot._devices.device import Device
from surefoot._devices.selection import open_early
from surefoot._errors import SurefootError
from surefoot._index.index import EXPECTED_QUERIES, index_for
from surefoot._index.results import RadiusResult, SearchResult
from surefoot._protocols.metrics import METRICS, Measure
from surefoot._util.background import begin_early
from surefoot.sklearn import _costs, _summary
from surefoot.sklearn._search import (
    PRECOMPUTED,
    Search,
    expected_metric,
    named_device,
    unsupported_fit,
)
from surefoot.sklearn._summary import log

# With fewer, `fit` is over too soon for anything to overlap.
_FEWEST_VALUES_EXPECTED = 1 << 24

_opening: list[threading.Thread] = []


def _open(opener: Callable[[], Device | None], shape: tuple[Measure, int, str]) -> None:
    if device := opener():
        device.warm(*shape)


def _wait_for_opening() -> None:
    for thread in _opening[:]:
        thread.join()


@dataclass(frozen=True)
class PatchRouter:
    """Keeps no rows between calls.

    scikit-learn reads the user's own array at each search, so an edit made after `fit` counts. To
    learn that nothing has changed costs nearly as much as to pack the rows again.
    """

    device: Any
    force: bool

    @property
    def on_gpu(self) -> bool:
        return named_device(self.device) not in (None, "cpu", "reference")

    def expect(self, estimator: Any, X: Any) -> None:
        """`fit` is about to check these rows. Meanwhile, open the GPU that a search would take."""
        if type(X) is not np.ndarray or X.ndim != 2 or X.size < _FEWEST_VALUES_EXPECTED:
            return
        if metric := expected_metric(estimator, X.shape[1]):
            opener = open_early(self.device, float(X.size) * EXPECTED_QUERIES)
            shape = METRICS[metric].measure, X.shape[1], X.dtype.name
            if opener and not any(thread.is_alive() for thread in _opening[:]):
                _opening[:] = filter(None, [begin_early(partial(_open, opener, shape))])

    def declines_early(self, estimator: Any, X: Any) -> bool:
        """Decline a tiny call by its shape alone. `declines` would add a tenth to its time."""
        rows = getattr(estimator, "_fit_X", None)
        queries = rows if X is None else X
        if self.force or type(rows) is not np.ndarray or type(queries) is not np.ndarray:
            return False
        if queries.ndim != 2 or not _costs.is_tiny(len(queries), len(rows)):
            return False
        if log.isEnabledFor(logging.INFO) or unsupported_fit(estimator):
            return False
        _summary.count_declined(_costs.SMALL)
        return True

    def declines(self, search: Search) -> bool:
        if reason := search.unsupported():
            return self.decline(search, reason, unable=reason != PRECOMPUTED)
        optional = not self.force and not search.needs_the_engine
        if optional and (reason := _costs.why_sklearn_is_faster(search, self.on_gpu)):
            return self.decline(search, reason, unable=False)
        if reason := search.tree_disagrees():
            return self.decline(search, reason, unable=True)
        return False

    def needs_adjusting(self, estimator: Any, X: Any) -> bool:
        if self.force or not hasattr(estimator, "_fit_method") or issparse(X):
            return False
        if unsupported_fit(estimator):
            return False
        return estimator._tree is None or not Search(estimator, X, 0, 0).tree_disagrees()

    def serve(self, search: Search) -> SearchResult | RadiusResult | None:
        queries = search.queries()
        _wait_for_opening()
        try:
            # Dropping the index frees its rows. Closing it would also end the device's worker.
            index = index_for(search.rows, search.metric, self.device, search.count)
            result = search.run(index, queries)
        except SurefootError as error:
            self.decline(search, f"surefoot failed: {error}", unable=True)
            return None
        _summary.count_served(result.report.device)
        log.info("%s: ran on %s", search, result.report.device)
        return result

    def decline(self, search: Search | str, reason: str, unable: bool) -> bool:
        _summary.count_declined(reason)
        log.info("%s: left to scikit-learn, as %s", search, reason)
        if unable and (device := named_device(self.device)) is not None:
            message = f"scikit-learn does this search instead of {device}, as {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return True
