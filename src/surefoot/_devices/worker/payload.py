"""A value serialized for another process: a pickle, with its big arrays in shared regions.

A payload is a snapshot. Later edits of the arrays that went into it do not show, except those of a
memory map, which is never copied.
"""

import functools
import importlib
import io
import pickle
import sys
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from surefoot._devices.worker.regions import Block, Region, Window, file_behind
from surefoot._errors import BadTypeError
from surefoot._util.arrays import HostArray, is_mapped, to_host
from surefoot._util.copying import copied

# A block that is kept holds a descriptor in both processes, so small arrays go by the socket.
BIG = 1 << 20
MOST_REGIONS = 32
_ALIGNMENT = 64
_PLAIN = frozenset((bool, int, float, str, bytes, bytearray, tuple, list, dict, type(None)))


class Hosted:
    """A handle to an object in a worker. There, it is unpickled as that object."""

    _handle: int


class Payload(NamedTuple):
    pickled: bytes
    regions: Sequence[Region]
    """Files, and last the block if there is one."""
    hosted: Sequence[Any] = ()
    """The hosted objects that it names, which it keeps alive."""


def pack(value: Any, files: bool = True) -> Payload:
    """Tensors become NumPy arrays. Without `files`, memory maps are copied too."""
    stream = io.BytesIO()
    packer = _Packer(stream, files)
    try:
        packer.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise BadTypeError(f"this cannot be sent to or from a device's worker: {error}") from error
    if packer.contents:
        packer.regions.append(Block(packer.size, packer.contents))
    return Payload(stream.getvalue(), packer.regions, packer.hosted)


def unpack(payload: Payload, objects: Mapping[int, Any] | None = None, copy: bool = False) -> Any:
    """Big arrays are views of the regions, or with `copy` ordinary arrays."""
    return _Unpacker(payload, objects or {}, copy).load()


class _Packer(pickle.Pickler):
    """Arrays, classes and functions go as plain tuples.

    pickle's own way runs the import machinery for each, on both sides, which doubles the cost of
    packing a small call.
    """

    def __init__(self, stream: io.BytesIO, files: bool) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._files = files
        self._placed: dict[int, tuple[Any, tuple[Any, ...]]] = {}
        self.regions: list[Region] = []
        self.hosted: list[Hosted] = []
        self.contents: list[tuple[int, HostArray]] = []
        self.size = 0

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if type(value) in _PLAIN:
            return None
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, Hosted):
            self.hosted.append(value)
            return "hosted", value._handle
        if isinstance(value, Window):
            self.regions.append(value)
            return "big", (value.size,), "u1", len(self.regions) - 1, 0, None
        if isinstance(value, (type, FunctionType)):
            return _name_of(value)
        if hasattr(value, "is_cuda") and "torch" in sys.modules:
            return self._array(to_host(value.detach()))
        return None

    def _array(self, array: HostArray) -> tuple[Any, ...] | None:
        if array.dtype.kind not in "biufc":
            return None
        if array.nbytes < BIG or not array.ndim:
            return "small", array.shape, array.dtype.str, bytearray(array.tobytes())
        if id(array) not in self._placed:  # the entry holds the array, so its id is not reused
            self._placed[id(array)] = (
                array,
                ("big", array.shape, array.dtype.str, *self._place(array)),
            )
        return self._placed[id(array)][1]

    def _place(self, array: HostArray) -> tuple[int, int, tuple[int, ...] | None]:
        """Its region, offset and strides."""
        by_file = self._files and len(self.regions) < MOST_REGIONS - 1 and is_mapped(array)
        if by_file and (found := file_behind(array)):
            self.regions.append(found[0])
            return len(self.regions) - 1, found[1], array.strides
        offset = self.size + -self.size % _ALIGNMENT
        self.contents.append((offset, array))
        self.size = offset + array.nbytes
        return -1, offset, None


class _Unpacker(pickle.Unpickler):
    def __init__(self, payload: Payload, objects: Mapping[int, Any], copy: bool) -> None:
        super().__init__(io.BytesIO(payload.pickled))
        self._maps = [region.map() for region in payload.regions]
        self._objects = objects
        self._copy = copy

    def persistent_load(self, token: tuple[Any, ...]) -> Any:
        kind = token[0]
        if kind == "small":
            return np.ndarray(*token[1:])
        if kind == "named":
            return _named(token[1], token[2])
        if kind == "hosted":
            return self._objects[token[1]]
        _, shape, dtype, region, offset, strides = token
        view = np.ndarray(shape, dtype, self._maps[region], offset, strides)
        return copied(view) if self._copy else view


@functools.lru_cache(256)
def _name_of(value: Any) -> tuple[str, str, str] | None:
    """None leaves it to pickle, which handles the special cases and raises the errors."""
    module, name = value.__module__, value.__qualname__
    if module == "__main__":
        raise TypeError(f"{name} is in the main script, which a worker never imports")
    try:
        return ("named", module, name) if _named(module, name) is value else None
    except (ImportError, AttributeError):
        return None


@functools.cache
def _named(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))
