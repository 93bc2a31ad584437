"""The few operations that must work on arrays wherever they are.

An array is a NumPy array, a torch tensor, or a `DeviceArray`: any other backend's own memory. The
last can only be indexed and downloaded, so whatever else is asked of one is done on the host.
"""

import contextlib
import functools
import math
import mmap
import sys
from array import array as python_array
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

HostArray: TypeAlias = NDArray[Any]
Array: TypeAlias = Any
"""A NumPy array, a torch tensor or a `DeviceArray`; torch cannot be named, as it is optional."""

_RELEASABLE = (mmap.mmap, bytearray, python_array)
# Reading one page may map its neighbours too, up to a huge page.
_MAPPED_AT_ONCE = 2 << 20


class DeviceArray(Protocol):
    """All that a backend's own memory must offer."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | HostArray) -> "DeviceArray": ...

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray: ...


def on_host(array: Array) -> bool:
    return isinstance(array, np.ndarray)


def is_tensor(array: Array) -> bool:
    torch = None if isinstance(array, np.ndarray) else sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def in_host_memory(array: Array) -> bool:
    """Whether `to_host` gives a view of it."""
    return on_host(array) or (is_tensor(array) and array.is_cpu)


def computable(array: Array) -> Array:
    """As it is if NumPy or torch can compute with it, and otherwise downloaded."""
    return array if is_tensor(array) else np.asarray(array)


def namespace(array: Array) -> ModuleType:
    """Of a `computable` array."""
    return sys.modules["torch"] if is_tensor(array) else np


def dtype_name(array: Array) -> str:
    return _name_of(array.dtype)


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def to_host(array: Array) -> HostArray:
    """The same values in NumPy. bfloat16, which NumPy lacks, widens exactly to float32."""
    if isinstance(array, np.ndarray):
        return array
    if is_tensor(array):
        array = array.cpu()
        array = (array.float() if dtype_name(array) == "bfloat16" else array).numpy()
    return np.asarray(array)


def beside(array: Array, other: Array) -> Array:
    """`array`, on the device of `other` if that is a tensor, and otherwise on the host."""
    if not is_tensor(other):
        return to_host(array)
    if not is_tensor(array):
        array = namespace(other).from_numpy(np.require(array, requirements=["C", "W"]))
    return array.to(other.device)


def current_stream(array: Array) -> contextlib.AbstractContextManager[Any]:
    """Gives another thread this one's stream on a tensor's device."""
    if not is_tensor(array) or array.is_cpu:
        return contextlib.nullcontext()
    gpu = getattr(namespace(array), array.device.type)
    return gpu.stream(gpu.current_stream(array.device))  # type: ignore[no-any-return]


def synchronize(array: Array) -> None:
    """Wait for this thread's stream on a tensor's device, before another thread uses the tensor."""
    if is_tensor(array) and not array.is_cpu:
        getattr(namespace(array), array.device.type).current_stream(array.device).synchronize()


def aligned_empty(shape: Sequence[int], dtype: DTypeLike) -> HostArray:
    """It begins a cache line, as a vector load across two costs two, and XLA would copy it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return np.ndarray(tuple(shape), dtype, memory.data, -memory.ctypes.data % 64)


def distinct(values: HostArray) -> HostArray:
    """As np.unique, whose hashing aborts the process if a daemon thread is in it at exit."""
    ordered = np.sort(values)
    return np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))


def spread_sample(count: int, size: int) -> HostArray:
    """Up to `size` ascending positions. Not evenly spaced, as rows often repeat with a period."""
    return distinct((np.arange(size) * (5**0.5 - 1) / 2 % 1 * count).astype(int))


def as_positions(positions: HostArray | range) -> HostArray:
    """NumPy itself would read a range one number at a time."""
    return np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions


def span(positions: HostArray | range) -> slice | HostArray:
    """Ascending, distinct positions as an index: a slice, which is far quicker, if they allow."""
    if len(positions) and positions[-1] - positions[0] + 1 == len(positions):
        return slice(int(positions[0]), int(positions[-1]) + 1)
    return as_positions(positions)


def joined_ranges(starts: HostArray, counts: HostArray, dtype: DTypeLike = np.intp) -> HostArray:
    """`range(start, start + count)` for each in turn."""
    values: HostArray = (starts - counts.cumsum() + counts).astype(dtype).repeat(counts)
    values += np.arange(len(values), dtype=dtype)
    return values


def take(array: Array, positions: HostArray | range) -> Array:
    """Rows at ascending, distinct positions; a view when they are consecutive."""
    if len(positions) == array.shape[0]:
        return array
    where = span(positions)
    return array[where if isinstance(where, slice) else beside(where, array)]


def in_order(array: Array, order: Array) -> Array:
    """The rows of a `computable` array at any positions."""
    order = beside(order, array)
    return array.take(order, axis=0) if on_host(array) else array[order]


def join(arrays: Sequence[Array], axis: int = 0) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    return namespace(arrays[0]).concatenate([beside(a, arrays[0]) for a in arrays], axis=axis)


def join_exactly(matrices: Sequence[Array]) -> Array:
    """Stack rows of any dtypes, so that each value reads as the same float64 as before."""
    matrices = [beside(matrix, matrices[0]) for matrix in matrices]
    if is_tensor(matrices[0]) and len({matrix.dtype for matrix in matrices}) > 1:
        # Unlike NumPy, torch promotes int64 with float16 to float16.
        narrow = all(m.element_size() <= (4 if m.is_floating_point() else 2) for m in matrices)
        matrices = [matrix.float() if narrow else matrix.double() for matrix in matrices]
    return join(matrices)


def filled(shape: tuple[int, ...], value: float, dtype: str, other: Array) -> Array:
    """A new array, `beside` the other."""
    if not is_tensor(other):
        return np.full(shape, value, dtype)
    return other.new_full(shape, value, dtype=getattr(namespace(other), dtype))


def sort_pairs(keys: Array, ids: Array) -> tuple[Array, Array]:
    """Sort each row of two matrices by (key, id)."""
    if on_host(keys):
        # A stable sort merges sorted runs in linear time, and ties are rare.
        order = keys.argsort(axis=1, kind="stable")
        order += np.arange(len(keys))[:, None] * keys.shape[1]
        keys, ids = keys.take(order), ids.take(order)
        tied = ((keys[:, 1:] == keys[:, :-1]) & (ids[:, 1:] < ids[:, :-1])).any(axis=1)
        if tied.any():
            order = np.lexsort((ids[tied], keys[tied]))
            keys[tied], ids[tied] = (np.take_along_axis(x[tied], order, 1) for x in (keys, ids))
        return keys, ids
    ids, order = ids.sort(dim=1)
    keys, order = keys.gather(1, order).sort(dim=1, stable=True)
    return keys, ids.gather(1, order)


def _bases(array: Any) -> Iterator[Any]:
    """The array, what it is a view of, and so on to the object that owns the memory."""
    while array is not None:
        yield array
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)


def is_mapped(array: Array) -> bool:
    """Whether the array is a view of a memory map: a file's, or a block of shared memory."""
    return on_host(array) and any(type(base) is mmap.mmap for base in _bases(array))


def is_file_map(array: Array) -> bool:
    """Whether the array is a view of a file's `numpy.memmap`."""
    return is_mapped(array) and any(isinstance(base, np.memmap) for base in _bases(array))


def release_pages(array: Array) -> None:
    """Unmap the pages under a view of a read-only map, which count as resident once read.

    They stay in the system's cache, and come back when they are next read.
    """
    if not (on_host(array) and array.size and hasattr(mmap, "MADV_DONTNEED")):
        return
    *_, owner = _bases(array)
    # A writable map may be copy-on-write, and would lose its changes.
    if type(owner) is mmap.mmap and memoryview(owner).readonly and min(array.strides) >= 0:
        start = array.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
        stop = start + int(np.dot(np.subtract(array.shape, 1), array.strides)) + array.itemsize
        start -= start % _MAPPED_AT_ONCE
        with contextlib.suppress(OSError):  # locked pages stay
            owner.madvise(mmap.MADV_DONTNEED, start, stop - start)


class _Pin:
    def __init__(self, array: HostArray, owner: Any) -> None:
        self.__array_interface__ = array.__array_interface__
        self.base = array
        self._export = memoryview(owner)


def pinned(array: Array) -> Array:
    """A view whose memory cannot be closed or resized while it lasts.

    NumPy keeps a buffer's owner alive, but lets `SharedMemory.close` unmap it all the same.
    """
    if not on_host(array):
        return array
    *_, owner = _bases(array)
    return np.asarray(_Pin(array, owner)) if isinstance(owner, _RELEASABLE) else array
