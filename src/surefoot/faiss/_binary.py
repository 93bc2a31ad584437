"""FAISS's flat index of binary codes, the id maps around it, and its functions."""

from typing import Any

import numpy as np

from surefoot._errors import BadTypeError
from surefoot._index.index import knn
from surefoot._util.arrays import HostArray, to_host
from surefoot._util.validation import as_integer, as_matrix
from surefoot.faiss import _routing
from surefoot.faiss._base import AnyIndex, Flat, IdMap, IdMap2
from surefoot.faiss._conventions import METRIC_L2, FaissError, ShapeError, as_k
from surefoot.faiss._missing import not_supported
from surefoot.faiss._rows import Rows
from surefoot.faiss._vectors import CodeVector

_FARTHEST = np.iinfo(np.int32).max


class IndexBinary(AnyIndex):
    """An index of `d` bits a row, packed into uint8. Distances count differing bits, as int32."""

    @property
    def code_size(self) -> int:
        return self.d // 8

    def _as_rows(self, x: Any, copy: bool = False) -> HostArray:
        return _as_codes(x, self.code_size, "x").astype(np.uint8, "C", copy=copy)

    def _padded(self, distances: HostArray, ids: HostArray, k: int) -> tuple[HostArray, HostArray]:
        return _padded(distances, ids, k)


class IndexBinaryFlat(Flat, IndexBinary):
    """Exact search by Hamming distance. A row's id is its position.

    device: as for `surefoot.Index`. FAISS has no such argument.
    """

    # These choose among FAISS's algorithms, which give the same distances.
    use_heap = True
    query_batch_size = 32

    def __init__(self, d: int, *, device: str = "auto") -> None:
        self._start(d, METRIC_L2, device)  # FAISS gives that as the metric of every binary index.

    @property
    def xb(self) -> CodeVector:
        """The bytes of the rows, for `vector_to_array`."""
        return CodeVector(self._rows)

    def _start(self, d: int, metric: int, device: str) -> None:
        if (d := as_integer(d, "d")) < 8 or d % 8:
            raise FaissError(f"d counts bits, and must be a multiple of 8 from 8 up, not {d}")
        self._d, self._metric, self._rows = d, metric, Rows(d // 8, "hamming", device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(state["d"], state["metric"], "auto")
        self._take(state["rows"])


class IndexBinaryIDMap(IdMap, IndexBinary):
    """Gives the rows of an empty IndexBinaryFlat ids of the user's own, which survive removals."""

    _flat_class = IndexBinaryFlat


class IndexBinaryIDMap2(IdMap2, IndexBinaryIDMap):
    """An IndexBinaryIDMap that can also reconstruct a row from its id."""


_ID_MAPS = {"IDMap": IndexBinaryIDMap, "IDMap2": IndexBinaryIDMap2}


def index_binary_factory(d: int, description: str, *, device: str = "auto") -> IndexBinary:
    """Build "BFlat", alone or with "IDMap" or "IDMap2" before or after a comma."""
    flat = IndexBinaryFlat(d, device=device)
    match description.split(","):
        case ["BFlat"]:
            return flat
        case [name, "BFlat"] | ["BFlat", name] if name in _ID_MAPS:
            return _ID_MAPS[name](flat)
    raise not_supported(f"the index {description!r}")


def knn_hamming(
    xq: Any, xb: Any, k: int, variant: str = "hc", *, device: str = "auto"
) -> tuple[HostArray, HostArray]:
    """The k nearest rows of `xb` to each row of `xq`. FAISS's two variants are one here."""
    if variant not in ("hc", "mc"):
        raise NotImplementedError(f"the variant is 'hc' or 'mc', not {variant!r}")
    k, rows = as_k(k), _as_codes(xb, None, "xb")
    queries = _as_codes(xq, rows.shape[1], "xq")
    if not len(rows):
        nothing = np.empty((len(queries), 0), np.int64)
        return _padded(nothing, nothing, k)
    result = knn(rows, queries, min(k, len(rows)), "hamming", _routing.chosen_device(device))
    _routing.count_served(result.report.device)
    return _padded(result.distances, result.ids, k)


def _as_codes(value: Any, size: int | None, name: str) -> HostArray:
    codes = to_host(as_matrix(value, name))
    if codes.dtype != np.uint8:
        raise BadTypeError(
            f"{name} must hold uint8, not {codes.dtype}; numpy.packbits(bits, axis=1) makes that"
        )
    if size not in (None, codes.shape[1]):
        raise ShapeError(f"{name} has {codes.shape[1]} bytes a row, but the index has {size}")
    return codes


def _padded(distances: HostArray, ids: HostArray, k: int) -> tuple[HostArray, HostArray]:
    """k columns of int32 and int64, with id -1 at the greatest distance for padding."""
    count, found = ids.shape
    all_distances = np.full((count, k), _FARTHEST, np.int32)
    all_ids = np.full((count, k), -1, np.int64)
    all_distances[:, :found], all_ids[:, :found] = np.minimum(distances, _FARTHEST), ids
    return all_distances, all_ids
