"""FAISS's flat indexes, and the id maps around them."""

# ruff: noqa: E741 (FAISS names an argument I)

from abc import ABCMeta, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from surefoot._errors import BadTypeError
from surefoot._index.results import SearchReport
from surefoot._util.arrays import Array, HostArray
from surefoot._util.validation import as_float, as_integer
from surefoot.faiss._conventions import (
    METRIC_CODES,
    METRIC_INNER_PRODUCT,
    METRIC_L2,
    FaissError,
    ShapeError,
    as_k,
    as_keys,
    as_vectors,
    into,
    metric_name,
    padded,
    rounded,
)
from surefoot.faiss._missing import full_name, not_supported
from surefoot.faiss._rows import Rows
from surefoot.faiss._selectors import IDSelector, IDSelectorBatch, SearchParameters, selected
from surefoot.faiss._streams import parsed_bytes
from surefoot.faiss._tensors import like, reconstructed
from surefoot.faiss._vectors import CodeVector, IdVector


# With ABC as a base, Python would not let the patch exchange an index's class for one of FAISS's.
class Index(metaclass=ABCMeta):
    """The methods that every index has. Subclasses differ in how ids relate to positions."""

    is_trained = True
    verbose = False
    metric_arg = 0.0

    @property
    def d(self) -> int:
        return self._flat._rows.dims

    @property
    def ntotal(self) -> int:
        return self._flat._rows.count

    @property
    def metric_type(self) -> int:
        return self._flat._metric

    @property
    def report(self) -> SearchReport | None:
        """Where the latest search ran, and why. FAISS has no such attribute."""
        return self._flat._rows.report

    def train(self, x: Any) -> None:
        """A flat index needs no training."""
        as_vectors(x, self.d, "x")

    def search(
        self,
        x: Any,
        k: int,
        *,
        params: SearchParameters | None = None,
        D: Array | None = None,
        I: Array | None = None,
    ) -> tuple[Array, Array]:
        """The distances and ids of the k nearest rows to each query. L2 distances are squared."""
        distances, positions = self._nearest(x, k, params)
        return like(x, into(D, distances, "D")), like(x, into(I, self._ids_at(positions), "I"))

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

    def assign(self, x: Any, k: int, labels: Array | None = None) -> Array:
        """The ids of `search`."""
        return self.search(x, k, I=labels)[1]

    def range_search(
        self, x: Any, thresh: float, *, params: SearchParameters | None = None
    ) -> tuple[Array, Array, Array]:
        """(lims, D, I) of the rows strictly nearer than `thresh`, in the order they were added."""
        queries = as_vectors(x, self.d, "x")
        # float() also takes an array or a tensor of one value.
        radius = as_float(thresh, "thresh") if type(thresh) is int else float(thresh)
        limit = rounded(np.array(radius))
        rows = self._flat._rows
        offsets, exact, positions = rows.within(queries, float(limit), self._allowed(params))
        distances = rounded(exact)
        kept = np.flatnonzero(distances != limit)  # FAISS leaves out the boundary.
        owners = np.repeat(np.arange(len(queries)), np.diff(offsets))[kept]
        order = kept[np.argsort(owners * self.ntotal + positions[kept])]
        lims = np.searchsorted(kept, offsets).astype(np.uint64)
        return like(x, lims), like(x, distances[order]), like(x, self._ids_at(positions[order]))

    def remove_ids(self, x: Any) -> int:
        """Remove the rows that a selector or an array of ids names, and return how many."""
        selector = x if hasattr(x, "is_member") else IDSelectorBatch(x)
        mask = self._selected(selector)
        self._remove(mask)
        return int(np.count_nonzero(mask))

    def reconstruct(self, key: int, x: Array | None = None) -> Array:
        """The row with this id."""
        row = self.reconstruct_batch([as_integer(key, "key")])[0]
        return reconstructed(row) if x is None else into(x, row, "x")

    def reconstruct_batch(self, key: Any, x: Array | None = None) -> Array:
        """The rows with these ids."""
        return into(x, self._flat._rows.read(self._positions_of(as_keys(key, "key"))), "x")

    def reconstruct_n(self, n0: int = 0, ni: int = -1, x: Array | None = None) -> Array:
        """The `ni` rows with ids from `n0` on."""
        count = self.ntotal - n0 if ni == -1 else ni
        if not 0 <= count <= self.ntotal:
            raise FaissError(f"cannot reconstruct {count} rows of an index of {self.ntotal}")
        rows = self.reconstruct_batch(np.arange(n0, n0 + count), x)
        return reconstructed(rows) if x is None else rows

    @abstractmethod
    def add(self, x: Any) -> None: ...

    @abstractmethod
    def add_with_ids(self, x: Any, ids: Any) -> None: ...

    @abstractmethod
    def merge_from(self, otherIndex: Any, add_id: int = 0) -> None:
        """Move every row of another index of the same kind into this one."""

    @abstractmethod
    def reset(self) -> None:
        """Remove every row."""

    @property
    @abstractmethod
    def _flat(self) -> "IndexFlat": ...

    @abstractmethod
    def _ids_at(self, positions: HostArray) -> HostArray:
        """Position -1 has id -1."""

    @abstractmethod
    def _positions_of(self, ids: HostArray) -> HostArray: ...

    @abstractmethod
    def _remove(self, mask: HostArray) -> None: ...

    @abstractmethod
    def _clone(self, device: str) -> "Index": ...

    def _nearest(
        self, x: Any, k: int, params: SearchParameters | None
    ) -> tuple[HostArray, HostArray]:
        queries, k = as_vectors(x, self.d, "x"), as_k(k)
        found = self._flat._rows.nearest(queries, k, self._allowed(params))
        return padded(*found, k, self.metric_type)

    def _allowed(self, params: SearchParameters | None) -> HostArray | None:
        if params is not None and not hasattr(params, "sel"):
            raise BadTypeError(f"params must be SearchParameters, not {type(params).__name__}")
        return None if params is None or params.sel is None else self._selected(params.sel)

    def _selected(self, selector: IDSelector) -> HostArray:
        return selected(selector, self._ids_at(np.arange(self.ntotal)))

    def _check_mergeable(self, other: object, kind: type["Index"]) -> None:
        if other is self or not isinstance(other, kind):
            raise FaissError(f"only another {kind.__name__} can be merged into this index")
        if (other.d, other.metric_type) != (self.d, self.metric_type):
            raise FaissError("indexes that are merged must have the same dimensions and metric")

    def __copy__(self) -> "Index":
        return self._clone(self._flat._rows.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Index":
        return self.__copy__()


class IndexFlat(Index):
    """Exact search. A row's id is its position, so removing rows renumbers the later ones.

    device: as for `surefoot.Index`. FAISS has no such argument.
    """

    def __init__(self, d: int, metric: int = METRIC_L2, *, device: str = "auto") -> None:
        if (d := as_integer(d, "d")) < 1:
            raise FaissError(f"d must be at least 1, not {d}")
        self._rows = Rows(d, metric_name(metric), device)
        self._metric = int(metric)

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

    def add(self, x: Any) -> None:
        """Add a copy of these rows."""
        self._rows.add(as_vectors(x, self.d, "x", copy=True))

    def add_with_ids(self, x: Any, ids: Any) -> None:
        raise FaissError(
            "add_with_ids is not implemented for a flat index; put it in an IndexIDMap"
        )

    def merge_from(self, otherIndex: "IndexFlat", add_id: int = 0) -> None:
        self._check_mergeable(otherIndex, IndexFlat)
        if add_id:
            raise FaissError("a flat index numbers its own rows, so add_id must be 0")
        self._take(otherIndex._rows.blocks())
        otherIndex.reset()

    def reset(self) -> None:
        self._rows = Rows(self.d, self._rows.metric, self._rows.device)

    @property
    def _flat(self) -> "IndexFlat":
        return self

    def _ids_at(self, positions: HostArray) -> HostArray:
        return positions

    def _positions_of(self, ids: HostArray) -> HostArray:
        if len(missing := ids[(ids < 0) | (ids >= self.ntotal)]):
            raise FaissError(f"key {missing[0]} not found in an index of {self.ntotal} rows")
        return ids

    def _remove(self, mask: HostArray) -> None:
        self._rows.remove(mask)

    def _take(self, blocks: Iterable[HostArray]) -> None:
        """No index writes to its rows, so two can share them."""
        for block in list(blocks):
            self._rows.add(block)

    def _clone(self, device: str) -> "IndexFlat":
        clone = type(self).__new__(type(self))
        IndexFlat.__init__(clone, self.d, self._metric, device=device)
        clone._take(self._rows.blocks())
        return clone

    def __getstate__(self) -> dict[str, Any]:
        """Like FAISS's files, it names no device."""
        return {"d": self.d, "metric": self._metric, "rows": list(self._rows.blocks())}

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


class IndexIDMap(Index):
    """Gives the rows of an empty flat index ids of the user's own, which survive removals."""

    own_fields = False

    def __init__(self, index: IndexFlat) -> None:
        if not isinstance(index, IndexFlat):
            raise not_supported(f"an id map around {full_name(index)}")
        if index.ntotal:
            raise FaissError("the index must be empty on input")
        self.index = index
        self.id_map = IdVector()

    def add(self, x: Any) -> None:
        raise FaissError("add does not make sense with IndexIDMap, use add_with_ids")

    def add_with_ids(self, x: Any, ids: Any) -> None:
        """Add a copy of these rows."""
        rows, ids = as_vectors(x, self.d, "x", copy=True), as_keys(ids, "ids")
        if len(ids) != len(rows):
            raise ShapeError(f"there are {len(ids)} ids for {len(rows)} rows")
        self.index._rows.add(rows)
        self.id_map._extend(ids)

    def merge_from(self, otherIndex: "IndexIDMap", add_id: int = 0) -> None:
        self._check_mergeable(otherIndex, IndexIDMap)
        ids = otherIndex._ids() + add_id
        self.index.merge_from(otherIndex.index)
        self.id_map._extend(ids)
        otherIndex.reset()

    def reset(self) -> None:
        self.index.reset()
        self.id_map = IdVector()

    @property
    def _flat(self) -> IndexFlat:
        return self.index

    def _ids(self) -> HostArray:
        ids = self.id_map._array()
        if len(ids) != self.ntotal:
            raise FaissError(
                f"the id map has {len(ids)} ids for {self.ntotal} rows; add and remove rows "
                "through it, not through the index inside it"
            )
        return ids

    def _ids_at(self, positions: HostArray) -> HostArray:
        ids = self._ids()
        return np.where(positions < 0, -1, ids[positions]) if len(ids) else positions

    def _positions_of(self, ids: HostArray) -> HostArray:
        raise FaissError("reconstruct is not implemented for IndexIDMap; use IndexIDMap2")

    def _remove(self, mask: HostArray) -> None:
        kept = self._ids()[~mask]
        self.index._remove(mask)
        self.id_map = IdVector(kept)

    def _clone(self, device: str) -> "IndexIDMap":
        clone = type(self).__new__(type(self))
        clone.index, clone.id_map = self.index._clone(device), IdVector(self._ids())
        return clone

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "this" in state:  # FAISS's own pickle
            with parsed_bytes(state["this"]) as saved:
                self.index = flat_index(saved.rows.shape[1], METRIC_CODES[saved.metric], "auto")
                self.id_map = IdVector()
                self.add_with_ids(saved.rows, saved.ids)
        else:
            vars(self).update(state)


class IndexIDMap2(IndexIDMap):
    """An IndexIDMap that can also reconstruct a row from its id: the latest, if the id repeats."""

    def construct_rev_map(self) -> None:
        """The map from ids to rows is always up to date here."""

    def _positions_of(self, ids: HostArray) -> HostArray:
        self._ids()  # Raises if the inner index was changed behind the map.
        return self.id_map._last_positions(ids)
