"""What FAISS's indexes of floats and of bits share: their methods, flat rows, and id maps."""

# ruff: noqa: E741 (FAISS names an argument I)

from abc import ABCMeta, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np

from surefoot._errors import BadTypeError
from surefoot._index.results import SearchReport
from surefoot._util.arrays import Array, HostArray
from surefoot._util.validation import as_float, as_integer
from surefoot.faiss._conventions import (
    FaissError,
    ShapeError,
    as_k,
    as_keys,
    into,
    rounded,
)
from surefoot.faiss._missing import full_name, not_supported
from surefoot.faiss._rows import Rows
from surefoot.faiss._selectors import IDSelector, IDSelectorBatch, SearchParameters, selected
from surefoot.faiss._tensors import like, reconstructed
from surefoot.faiss._vectors import IdVector


# With ABC as a base, Python would not let the patch exchange an index's class for one of FAISS's.
class AnyIndex(metaclass=ABCMeta):
    """The methods that every index has. Subclasses differ in how ids relate to positions."""

    is_trained = True
    verbose = False

    @property
    def d(self) -> int:
        return self._flat._d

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
        self._as_rows(x)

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

    def assign(self, x: Any, k: int, labels: Array | None = None) -> Array:
        """The ids of `search`."""
        return self.search(x, k, I=labels)[1]

    def range_search(
        self, x: Any, thresh: float, *, params: SearchParameters | None = None
    ) -> tuple[Array, Array, Array]:
        """(lims, D, I) of the rows strictly nearer than `thresh`, in the order they were added."""
        queries = self._as_rows(x)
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
    def _flat(self) -> "Flat": ...

    @abstractmethod
    def _as_rows(self, x: Any, copy: bool = False) -> HostArray:
        """Checked, and in the type that the index holds."""

    @abstractmethod
    def _padded(self, distances: HostArray, ids: HostArray, k: int) -> tuple[HostArray, HostArray]:
        """k columns, in FAISS's types."""

    @abstractmethod
    def _ids_at(self, positions: HostArray) -> HostArray:
        """Position -1 has id -1."""

    @abstractmethod
    def _positions_of(self, ids: HostArray) -> HostArray: ...

    @abstractmethod
    def _remove(self, mask: HostArray) -> None: ...

    @abstractmethod
    def _clone(self, device: str) -> Self: ...

    def _nearest(
        self, x: Any, k: int, params: SearchParameters | None
    ) -> tuple[HostArray, HostArray]:
        queries, k = self._as_rows(x), as_k(k)
        found = self._flat._rows.nearest(queries, k, self._allowed(params))
        return self._padded(*found, k)

    def _allowed(self, params: SearchParameters | None) -> HostArray | None:
        if params is not None and not hasattr(params, "sel"):
            raise BadTypeError(f"params must be SearchParameters, not {type(params).__name__}")
        return None if params is None or params.sel is None else self._selected(params.sel)

    def _selected(self, selector: IDSelector) -> HostArray:
        return selected(selector, self._ids_at(np.arange(self.ntotal)))

    def _check_mergeable(self, other: Any, same_kind: bool) -> None:
        if other is self or not same_kind:
            raise FaissError(f"only another {type(self).__name__} can be merged into this index")
        if (other.d, other._flat._rows.metric) != (self.d, self._flat._rows.metric):
            raise FaissError("indexes that are merged must have the same dimensions and metric")

    def __copy__(self) -> Self:
        return self._clone(self._flat._rows.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()


class Flat(AnyIndex):
    """A row's id is its position, so removing rows renumbers the later ones."""

    _d: int
    _metric: int
    _rows: Rows

    @abstractmethod
    def _start(self, d: int, metric: int, device: str) -> None:
        """Set the three attributes, for an empty index."""

    def add(self, x: Any) -> None:
        """Add a copy of these rows."""
        self._rows.add(self._as_rows(x, copy=True))

    def add_with_ids(self, x: Any, ids: Any) -> None:
        raise FaissError("add_with_ids is not implemented for a flat index; put it in an id map")

    def merge_from(self, otherIndex: "Flat", add_id: int = 0) -> None:
        self._check_mergeable(otherIndex, isinstance(otherIndex, Flat))
        if add_id:
            raise FaissError("a flat index numbers its own rows, so add_id must be 0")
        self._take(otherIndex._rows.blocks())
        otherIndex.reset()

    def reset(self) -> None:
        self._rows = Rows(self._rows.dims, self._rows.metric, self._rows.device)

    @property
    def _flat(self) -> "Flat":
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

    def _clone(self, device: str) -> Self:
        clone = type(self).__new__(type(self))
        clone._start(self.d, self._metric, device)
        clone._take(self._rows.blocks())
        return clone

    def __getstate__(self) -> dict[str, Any]:
        """Like FAISS's files, it names no device."""
        return {"d": self.d, "metric": self._metric, "rows": list(self._rows.blocks())}


class IdMap(AnyIndex):
    """Gives the rows of an empty flat index ids of the user's own, which survive removals."""

    own_fields = False
    _flat_class: ClassVar[type[Flat]]

    def __init__(self, index: Flat) -> None:
        if not isinstance(index, self._flat_class):
            raise not_supported(f"an id map around {full_name(index)}")
        if index.ntotal:
            raise FaissError("the index must be empty on input")
        self.index = index
        self.id_map = IdVector()

    def add(self, x: Any) -> None:
        raise FaissError(f"add does not make sense with {type(self).__name__}, use add_with_ids")

    def add_with_ids(self, x: Any, ids: Any) -> None:
        """Add a copy of these rows."""
        rows, ids = self._as_rows(x, copy=True), as_keys(ids, "ids")
        if len(ids) != len(rows):
            raise ShapeError(f"there are {len(ids)} ids for {len(rows)} rows")
        self.index._rows.add(rows)
        self.id_map._extend(ids)

    def merge_from(self, otherIndex: "IdMap", add_id: int = 0) -> None:
        self._check_mergeable(otherIndex, isinstance(otherIndex, IdMap))
        ids = otherIndex._ids() + add_id
        self.index.merge_from(otherIndex.index)
        self.id_map._extend(ids)
        otherIndex.reset()

    def reset(self) -> None:
        self.index.reset()
        self.id_map = IdVector()

    @property
    def _flat(self) -> Flat:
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
        name = type(self).__name__
        raise FaissError(f"reconstruct is not implemented for {name}; use {name}2")

    def _remove(self, mask: HostArray) -> None:
        kept = self._ids()[~mask]
        self.index._remove(mask)
        self.id_map = IdVector(kept)

    def _clone(self, device: str) -> Self:
        clone = type(self).__new__(type(self))
        clone.index, clone.id_map = self.index._clone(device), IdVector(self._ids())
        return clone


class IdMap2(IdMap):
    """Can also reconstruct a row from its id: the latest, if the id repeats."""

    def construct_rev_map(self) -> None:
        """The map from ids to rows is always up to date here."""

    def _positions_of(self, ids: HostArray) -> HostArray:
        self._ids()  # Raises if the inner index was changed behind the map.
        return self.id_map._last_positions(ids)
