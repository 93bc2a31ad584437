"""The native core's cell bound and prefixes."""

from typing import Any

import numpy as np

import surefoot._native as _native
from surefoot._backends.host import padded_vectors
from surefoot._protocols.bounds import Normalization
from surefoot._protocols.metrics import PARTIALS, Measure, widen
from surefoot._protocols.pruning import CELL_MARGIN, CELL_TINY, Cells, Prefix
from surefoot._util.arrays import HostArray, aligned_empty
from surefoot._util.settings import threads


class CellBound:
    def __init__(self, kernel: Any, measure: Measure, cells: Cells) -> None:
        self.centres = widen(cells.centres, measure)
        radii, gaps = (keys * (1 + CELL_MARGIN) + CELL_TINY for keys in (cells.radii, cells.gaps))
        if measure.by_product:
            radii, gaps = np.sqrt(radii), np.sqrt(gaps)
        other = np.linalg.norm(self.centres, axis=1) if measure is Measure.PRODUCT else 1 / gaps
        self._kernel, self._cells = kernel, (measure, _panels(self.centres.T), radii, other)

    def __call__(self, queries: HostArray, gains: HostArray) -> tuple[HostArray, HostArray]:
        """`PruningStore.least_keys`, and each query's best centre."""
        shape = len(queries), len(self.centres)
        found = np.empty(shape, np.float32), np.empty(len(queries), np.int32)
        _native.least_keys(self._kernel, queries, *self._cells, gains, *found, threads())
        return found


class Projection:
    """Normalizes vectors, and takes their prefixes if there is one. Results are padded."""

    def __init__(
        self, kernel: Any, measure: Measure, normalization: Normalization, prefix: Prefix | None
    ) -> None:
        self._kernel, self._measure, self._scale = kernel, measure, normalization.scale
        dims = len(normalization.centre)
        self._centre = padded_vectors(normalization.centre)
        self._axes = (_panels(prefix.axes), prefix.tail) if prefix else (np.empty(0), np.empty(0))
        self.dims = len(prefix.tail) if prefix else dims

    def of_rows(self, rows: HostArray, positions: HostArray, out: HostArray) -> HostArray:
        return self._project(rows, positions, self._measure, self._centre, self._scale, out)

    def of_centres(self, widened: HostArray) -> HostArray:
        return self._project(widened, None, Measure.SQUARED, self._centre, self._scale)

    def of_queries(self, queries: HostArray, gains: HostArray) -> HostArray:
        if self._measure is not Measure.PRODUCT:
            return self._project(queries, None, self._measure, self._centre, self._scale)
        scaled = queries * (gains[:, None] / self._scale)  # each has its own scale, and no centre
        return self._project(scaled, None, self._measure, np.zeros_like(self._centre), 1.0)

    def _project(
        self,
        vectors: HostArray,
        positions: HostArray | None,
        measure: Measure,
        centre: HostArray,
        scale: float,
        out: HostArray | None = None,
    ) -> HostArray:
        if out is None:
            out = np.empty((len(vectors), self.dims + -self.dims % PARTIALS))
        given = self._kernel, vectors, positions, measure, centre, scale
        _native.project(*given, *self._axes, out, threads())
        return out


def _panels(matrix: HostArray) -> HostArray:
    """(panels, dims, PANEL_COLUMNS), from (dims, columns)."""
    dims, width = len(matrix), _native.PANEL_COLUMNS
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % width))).reshape(dims, -1, width)
    panels = aligned_empty((padded.shape[1], dims, width), np.float64)
    panels[...] = padded.swapaxes(0, 1)
    return panels
