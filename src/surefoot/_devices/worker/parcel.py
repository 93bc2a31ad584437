"""A value made ready for another process: a pickle, with its big arrays in shared regions.

A parcel is a snapshot. Later edits of the arrays that went into it do not show, except those of a
memory map, which is never copied.
"""

import io
import pickle
import sys
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from surefoot._arrays import HostArray, is_mapped, to_host
from surefoot._devices.worker.regions import Block, Region, file_behind
from surefoot._errors import BadTypeError

# A block that is kept holds a descriptor in both processes, so small arrays go by the socket.
BIG = 1 << 20
MOST_REGIONS = 32
_ALIGNMENT = 64


class Hosted:
    """Stands for an object in a worker. In a parcel it arrives there as that object."""

    _handle: int


class Parcel(NamedTuple):
    payload: bytes
    regions: Sequence[Region]
    """Files, and last the block if there is one."""
    hosted: Sequence[Any] = ()
    """The hosted objects that it names, which it keeps alive."""


def pack(value: Any, files: bool = True) -> Parcel:
    """Tensors become NumPy arrays. Without `files`, memory maps are copied too."""
    stream = io.BytesIO()
    packer = _Packer(stream, files)
    try:
        packer.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise BadTypeError(f"this cannot be sent to or from a device's worker: {error}") from error
    if packer.contents:
        packer.regions.append(Block(packer.size, packer.contents))
    return Parcel(stream.getvalue(), packer.regions, packer.hosted)


def unpack(parcel: Parcel, objects: Mapping[int, Any] | None = None, copy: bool = False) -> Any:
    """Big arrays are views of the regions, or with `copy` ordinary arrays."""
    return _Unpacker(parcel, objects or {}, copy).load()


def _shared_array(*layout: Any) -> Any:
    raise pickle.UnpicklingError("only `unpack` can read a parcel")


def _hosted_object(handle: int) -> Any:
    raise pickle.UnpicklingError("only `unpack` can read a parcel")


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, files: bool) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._files = files
        self.regions: list[Region] = []
        self.hosted: list[Hosted] = []
        self.contents: list[tuple[int, HostArray]] = []
        self.size = 0

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, Hosted):
            self.hosted.append(value)
            return _hosted_object, (value._handle,)
        if isinstance(value, type | FunctionType):
            if value.__module__ == "__main__":
                raise TypeError(f"{value.__name__} is in the main script, which is never imported")
        elif hasattr(value, "is_cuda") and "torch" in sys.modules:
            return self._array(to_host(value.detach()))
        return NotImplemented

    def _array(self, array: HostArray) -> Any:
        if array.nbytes < BIG or array.dtype.hasobject or not array.ndim:
            return np.asarray(array).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        by_file = self._files and len(self.regions) < MOST_REGIONS - 1 and is_mapped(array)
        if by_file and (found := file_behind(array)):
            self.regions.append(found[0])
            where = (len(self.regions) - 1, found[1], array.strides)
            return _shared_array, (array.shape, array.dtype, *where)
        offset = self.size + -self.size % _ALIGNMENT
        self.contents.append((offset, array))
        self.size = offset + array.nbytes
        return _shared_array, (array.shape, array.dtype, -1, offset, None)


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: Parcel, objects: Mapping[int, Any], copy: bool) -> None:
        super().__init__(io.BytesIO(parcel.payload))
        maps = [region.map() for region in parcel.regions]

        # Not a method: the memo would then hold the unpickler, and the cycle would hold the maps.
        def array(shape: Any, dtype: Any, region: int, offset: int, strides: Any) -> HostArray:
            view = np.ndarray(shape, dtype, maps[region], offset, strides)
            return view.copy() if copy else view

        self._own = {_shared_array.__name__: array, _hosted_object.__name__: objects.__getitem__}

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self._own:
            return self._own[name]
        return super().find_class(module, name)
