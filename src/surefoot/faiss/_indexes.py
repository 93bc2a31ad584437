"""FAISS's flat indexes, and the id maps around them."""

# ruff: noqa: E741 (FAISS names an argument I)

from typing import Any

import numpy as np

from surefoot._util.arrays import Array, HostArray
from surefoot._util.validation import as_integer
from surefoot.faiss._base import AnyIndex, Flat, IdMap, IdMap2
from surefoot.faiss._conventions import (
    METRIC_CODES,
    METRIC_INNER_PRODUCT,
    METRIC_L2,
    FaissError,
    as_vectors,
    into,
    metric_name,
    padded,
)
from surefoot.faiss._rows import Rows
from surefoot.faiss._selectors import SearchParameters
from surefoot.faiss._streams import parsed_bytes
from surefoot.faiss._tensors import like
from surefoot.faiss._vectors import CodeVector, IdVector


class Index(AnyIndex):
    """An index of floats."""

    metric_arg = 0.0

    def search_and_reconstruct(
        self,
        x: Any,
        k: int,
        *,
        params: SearchParameters | None = None,
        D: Array | None = None,
        I: Array | None = None,
        R: Array | None = None,
    ) -> tuple[Array, Array, Array]:
        """As `search`, and the rows themselves, which are NaN for padding."""
        distances, positions = self._nearest(x, k, params)
        rows = np.full((*positions.shape, self.d), np.nan, np.float32)
        rows[positions >= 0] = self._flat._rows.read(positions[positions >= 0])
        return (
            like(x, into(D, distances, "D")),
            like(x, into(I, self._ids_at(positions), "I")),
            like(x, into(R, rows, "R")),
        )

    def _as_rows(self, x: Any, copy: bool = False) -> HostArray:
        return as_vectors(x, self.d, "x", copy)

    def _padded(self, distances: HostArray, ids: HostArray, k: int) -> tuple[HostArray, HostArray]:
        return padded(distances, ids, k, self.metric_type)


class IndexFlat(Flat, Index):
    """Exact search. A row's id is its position, so removing rows renumbers the later ones.

    device: as for `surefoot.Index`. FAISS has no such argument.
    """

    def __init__(self, d: int, metric: int = METRIC_L2, *, device: str = "auto") -> None:
        self._start(d, metric, device)

    def _start(self, d: int, metric: int, device: str) -> None:
        if (d := as_integer(d, "d")) < 1:
            raise FaissError(f"d must be at least 1, not {d}")
        self._rows = Rows(d, metric_name(metric), device)
        self._d, self._metric = d, int(metric)

    @property
    def code_size(self) -> int:
        return 4 * self.d

    @property
    def codes(self) -> CodeVector:
        """The bytes of the rows, for `vector_to_array`."""
        return CodeVector(self._rows)

    def get_xb(self) -> HostArray:
        """For `rev_swig_ptr`: a copy of the rows on one axis, which cannot be written to."""
        return self.codes.data().view(np.float32)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "this" in state:  # FAISS's own pickle
            with parsed_bytes(state["this"]) as saved:
                IndexFlat.__init__(self, saved.rows.shape[1], METRIC_CODES[saved.metric])
                self.add(saved.rows)
        else:
            IndexFlat.__init__(self, state["d"], state["metric"])
            self._take(state["rows"])


class IndexFlatL2(IndexFlat):
    """Exact search by squared Euclidean distance."""

    def __init__(self, d: int, *, device: str = "auto") -> None:
        super().__init__(d, METRIC_L2, device=device)


class IndexFlatIP(IndexFlat):
    """Exact search by inner product, largest first."""

    def __init__(self, d: int, *, device: str = "auto") -> None:
        super().__init__(d, METRIC_INNER_PRODUCT, device=device)


def flat_index(d: int, metric: int, device: str) -> IndexFlat:
    """Of the class that FAISS gives one that it has read."""
    if metric == METRIC_L2:
        return IndexFlatL2(d, device=device)
    if metric == METRIC_INNER_PRODUCT:
        return IndexFlatIP(d, device=device)
    return IndexFlat(d, metric, device=device)


class IndexIDMap(IdMap, Index):
    """Gives the rows of an empty flat index ids of the user's own, which survive removals."""

    _flat_class = IndexFlat

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "this" in state:  # FAISS's own pickle
            with parsed_bytes(state["this"]) as saved:
                self.index = flat_index(saved.rows.shape[1], METRIC_CODES[saved.metric], "auto")
                self.id_map = IdVector()
                self.add_with_ids(saved.rows, saved.ids)
        else:
            vars(self).update(state)


class IndexIDMap2(IdMap2, IndexIDMap):
    """An IndexIDMap that can also reconstruct a row from its id: the latest, if the id repeats."""
