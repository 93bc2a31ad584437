"""Memory that two processes can map: a new anonymous block, or a file that is mapped already.

No block has a name in any file system, so the kernel frees it when its last user ends, however
that happens. POSIX passes descriptors. Windows passes the name of a counted kernel object.
"""

import contextlib
import errno
import mmap
import os
import sys
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np

from surefoot._errors import OutOfMemoryError
from surefoot._util.arrays import HostArray
from surefoot._util.system import free_memory

_CHUNK = 16 << 20
_WORTH_A_MEMORY_CHECK = 256 << 20


class _BlockMap(mmap.mmap):
    """A type of its own, so that `is_mapped` does not take shared memory for a user's file."""


def anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):  # some sandboxes refuse it
            return open(os.memfd_create("surefoot"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class Region:
    """`size` bytes, reached by `descriptor` on POSIX and by `name` on Windows."""

    two_way = False

    def __init__(self, size: int, is_file: bool, descriptor: int | None, name: str = "") -> None:
        """Takes over the descriptor."""
        self.size = size
        self.is_file = is_file
        self.descriptor = descriptor
        self.name = name
        if descriptor is not None:
            weakref.finalize(self, os.close, descriptor).atexit = False

    def map(self) -> mmap.mmap:
        """Nothing written through the map reaches the region, unless that is `two_way`."""
        try:
            return self._open_map()
        except OSError as error:
            if error.errno not in (errno.ENOMEM, errno.EMFILE):
                raise
            raise OutOfMemoryError(f"cannot map {self.size:,} shared bytes: {error}") from error

    def _open_map(self) -> mmap.mmap:
        if self.two_way:
            if sys.platform == "win32":
                return _BlockMap(-1, self.size, self.name)
            assert self.descriptor is not None
            return _BlockMap(self.descriptor, self.size)
        if self.is_file:
            if self.descriptor is not None:
                return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
            with open(self.name, "rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if sys.platform == "win32":
            return _BlockMap(-1, self.size, self.name, mmap.ACCESS_READ)
        assert self.descriptor is not None
        return _BlockMap(self.descriptor, self.size, access=mmap.ACCESS_COPY)


class Block(Region):
    """A new region that holds these arrays, each in C order at its offset."""

    def __init__(self, size: int, contents: list[tuple[int, HostArray]]) -> None:
        # Shared memory is not refused when it runs out: some process is killed instead.
        if size > _WORTH_A_MEMORY_CHECK and size > (free := free_memory()):
            raise OutOfMemoryError(
                f"{size / 1e9:.1f} GB must be shared with the device's worker, and "
                f"{free / 1e9:.1f} GB is free; pass a memory map, which is not copied"
            )
        try:
            self._allocate(size)
            for offset, array in contents:
                self._write(offset, array)
        except OSError as error:
            raise OutOfMemoryError(
                f"cannot share {size:,} bytes with the device's worker: {error}"
            ) from error

    def _allocate(self, size: int) -> None:
        if sys.platform == "win32":
            super().__init__(size, False, None, f"surefoot-{os.urandom(16).hex()}")
            self._map = mmap.mmap(-1, size, self.name)
        else:
            with anonymous_file() as file:
                file.truncate(size)
                super().__init__(size, False, os.dup(file.fileno()))

    def _write(self, offset: int, array: HostArray) -> None:
        step = max(1, _CHUNK * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            chunk = np.ascontiguousarray(array[start : start + step])
            data = chunk.reshape(-1).view(np.uint8).data
            while data:
                written = self._write_some(offset, data)
                offset, data = offset + written, data[written:]

    def _write_some(self, offset: int, data: memoryview) -> int:
        if sys.platform == "win32":
            self._map[offset : offset + len(data)] = data
            return len(data)
        assert self.descriptor is not None
        # Unlike a store through a map, this takes no page faults, and fails without a SIGBUS.
        return os.pwrite(self.descriptor, data[: 1 << 30], offset)


class Window(Block):
    """A block that this process goes on writing to, as `array`. The other one sees each change."""

    def __init__(self, size: int, two_way: bool = False) -> None:
        """If it is `two_way`, this process sees the other's changes too."""
        super().__init__(size, [(0, np.zeros(size, np.uint8))])
        self.two_way = two_way
        if sys.platform != "win32":
            assert self.descriptor is not None
            self._map = _BlockMap(self.descriptor, size)
            self.is_file = True  # which is mapped to be shared, and not to be copied on write
        self.array = np.frombuffer(self._map, np.uint8)


def file_behind(array: HostArray) -> tuple[Region, int] | None:
    """The file that backs a memory-mapped array, and the offset of the first element in it.

    None if the file cannot be opened again, or may differ from the array's contents.
    """
    locate = _by_address if sys.platform == "linux" else _by_name
    try:
        return locate(array)
    except OSError:
        return None


def _by_address(array: HostArray) -> tuple[Region, int] | None:
    """Asks the kernel, so it serves any map, and notices a file that has since been replaced."""
    first, last = _bounds(array)
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")[:-1]:
        span, access, offset, _, inode, *path = line.split(maxsplit=5)
        start, stop = (int(address, 16) for address in span.split("-"))
        if start <= first < stop:
            break
    else:
        return None
    if last > stop or not access.endswith("s") or not path:  # a private map may have been edited
        return None
    names = [Path(path[0])]
    if path[0].endswith(" (deleted)"):  # Python's map still holds a descriptor
        names = [link for link in Path("/proc/self/fd").iterdir() if _target(link) == path[0]]
    for name in names:
        status = name.stat()
        if status.st_ino == int(inode) and name.is_file():
            region = Region(status.st_size, True, os.open(name, os.O_RDONLY))
            return region, int(offset, 16) + array.ctypes.data - start
    return None


def _by_name(array: HostArray) -> tuple[Region, int] | None:
    """Only np.memmap remembers its file's name."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or root.mode == "c" or root.filename is None:
        return None
    name = os.fspath(root.filename)
    descriptor = None if sys.platform == "win32" else os.open(name, os.O_RDONLY)
    region = Region(os.path.getsize(name), True, descriptor, name)
    if region.size != root.base.size():
        return None
    # The file may have been replaced under the same name, so compare samples of the contents.
    shown = root.reshape(-1, order="A").view(np.uint8)
    stored = np.frombuffer(region.map(), np.uint8, len(shown), root.offset)
    for at in np.linspace(0, max(0, len(shown) - 4096), 256, dtype=np.int64):
        if not np.array_equal(shown[at : at + 4096], stored[at : at + 4096]):
            return None
    return region, root.offset + array.ctypes.data - root.ctypes.data


def _bounds(array: HostArray) -> tuple[int, int]:
    reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    origin = array.ctypes.data
    below, above = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
    return origin + below, origin + above + array.itemsize


def _target(link: Path) -> str | None:
    try:
        return os.readlink(link)
    except OSError:  # closed since it was listed
        return None
