"""FAISS's C++ vectors and pointers, as NumPy arrays."""

from abc import ABC, abstractmethod
from typing import TypeVar

import numpy as np

from surefoot._errors import BadTypeError
from surefoot._util.arrays import HostArray, join
from surefoot.faiss._conventions import FaissError, ShapeError
from surefoot.faiss._rows import Rows

_T = TypeVar("_T")


class Vector(ABC):
    """The reading methods of FAISS's vectors."""

    def size(self) -> int:
        return len(self._array())

    def at(self, position: int) -> int:
        return int(self._array()[position])

    def data(self) -> HostArray:
        """In place of a pointer, the values. They cannot be written to."""
        values = self._array().view()
        values.flags.writeable = False
        return values

    @abstractmethod
    def _array(self) -> HostArray: ...

    @abstractmethod
    def _assign(self, values: HostArray) -> None:
        """Takes the array for its own."""


class IdVector(Vector):
    """An id map's `id_map`."""

    _pieces: list[HostArray]

    def __init__(self, ids: HostArray | None = None) -> None:
        self._assign(np.empty(0, np.int64) if ids is None else ids)

    def _array(self) -> HostArray:
        whole: HostArray = join(self._pieces)
        self._pieces = [whole]
        return whole

    def _assign(self, values: HostArray) -> None:
        self._pieces = [values]
        self._order: HostArray | None = None

    def _extend(self, ids: HostArray) -> None:
        self._pieces.append(ids)
        self._order = None

    def _last_positions(self, keys: HostArray) -> HostArray:
        ids = self._array()
        if self._order is None:
            self._order = np.argsort(ids, kind="stable")
        ends = np.searchsorted(ids, keys, "right", self._order)
        if len(missing := keys[ends == np.searchsorted(ids, keys, "left", self._order)]):
            raise FaissError(f"key {missing[0]} not found")
        return np.asarray(self._order[ends - 1])


class ByteVector(Vector):
    """The `data` of a VectorIOReader or a VectorIOWriter."""

    def __init__(self) -> None:
        self._pieces = [np.empty(0, np.uint8)]

    def _array(self) -> HostArray:
        self._assign(join(self._pieces))
        return self._pieces[0]

    def _assign(self, values: HostArray) -> None:
        self._pieces = [values]


class CodeVector(Vector):
    """A flat index's `codes` or `xb`: the bytes of its rows."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def size(self) -> int:
        return self._rows.dtype.itemsize * self._rows.dims * self._rows.count

    def _array(self) -> HostArray:
        blocks = [np.empty((0, self._rows.dims), self._rows.dtype), *self._rows.blocks()]
        return np.concatenate(blocks).ravel().view(np.uint8)

    def _assign(self, values: HostArray) -> None:
        raise FaissError("a flat index's codes can only be read here; call reset and add instead")


def vector_to_array(vector: Vector) -> HostArray:
    """A copy of an `id_map`, of a flat index's `codes`, or of a stream's `data`."""
    return _checked(vector)._array().copy()


def copy_array_to_vector(a: HostArray, v: Vector) -> None:
    """Replace an `id_map`, or a stream's `data`."""
    dtype = np.dtype(np.int64 if isinstance(_checked(v), IdVector) else np.uint8)
    if a.ndim != 1 or a.dtype != dtype:
        raise ShapeError(f"this vector takes one axis of {dtype}, not {a.shape} of {a.dtype}")
    v._assign(a.copy())


def swig_ptr(array: _T) -> _T:
    """Whatever takes a pointer in FAISS takes the array here."""
    return array


def rev_swig_ptr(pointer: HostArray, n: int) -> HostArray:
    """The first n values of what `get_xb`, `data` or `swig_ptr` returned."""
    if not 0 <= n <= pointer.size:
        raise ShapeError(f"{n} values were asked for, but there are {pointer.size}")
    return pointer.reshape(-1)[:n]


def _checked(vector: Vector) -> Vector:
    if not isinstance(vector, Vector):
        kind = type(vector).__name__
        raise BadTypeError(f"a vector is an index's id_map or codes or a stream's data, not {kind}")
    return vector
