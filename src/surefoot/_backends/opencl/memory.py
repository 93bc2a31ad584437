"""Buffers on the device. Scratch is used again, as a new buffer takes longer than a search."""

import functools
from collections import defaultdict

import pyopencl as cl

from surefoot._backends.opencl.runtime import Runtime
from surefoot._util.locks import Lock

# The share of its memory that a device gives to scratch, and the most in bytes.
_DISCRETE_WORKSPACE, _SHARED_WORKSPACE = (1 / 6, 16 << 30), (1 / 16, 256 << 20)
_SMALLEST = 256
_SIZES_PER_DOUBLING = 16
USABLE_SHARE = 1 - 2 / _SIZES_PER_DOUBLING
"""Of a workspace, since sizes are rounded up."""


class Memory:
    """At least `size` bytes, holding anything. It is freed when the last reference goes."""

    __slots__ = ("__weakref__", "buffer", "size")

    def __init__(self, runtime: Runtime, size: int) -> None:
        self.size = size
        with runtime:
            self.buffer = cl.Buffer(runtime.context, cl.mem_flags.READ_WRITE, max(size, 1))


class _Borrowed(Memory):
    __slots__ = ("_home", "_memory")

    def __init__(self, memory: Memory, home: list[Memory]) -> None:
        self.buffer, self.size, self._memory, self._home = memory.buffer, memory.size, memory, home

    def __del__(self) -> None:
        # Kernels may still be using it, but the queue runs them before its next user's.
        self._home.append(self._memory)


class ScratchPool:
    def __init__(self, runtime: Runtime) -> None:
        share, most = _DISCRETE_WORKSPACE if runtime.discrete else _SHARED_WORKSPACE
        size = runtime.device.global_mem_size * share
        self.workspace = int(min(size, most, runtime.largest_buffer))
        """The most that a search should take."""
        self.allocated = 0
        """Bytes, whether in use or not."""
        self._runtime = runtime
        self._unused: dict[int, list[Memory]] = defaultdict(list)
        self._lock = Lock()

    def borrow(self, size: int, workspace: int) -> Memory:
        """Unused buffers are freed first, if a new one would take the pool past `workspace`."""
        size = _rounded_up(size)
        with self._lock:
            home = self._unused[size]
            if home:
                return _Borrowed(home.pop(), home)
            if self.allocated + size > workspace:
                self.free_unused()
            memory = Memory(self._runtime, size)
            self.allocated += size
            return _Borrowed(memory, home)

    def free_unused(self) -> None:
        with self._lock:
            for home in list(self._unused.values()):
                while home:
                    self.allocated -= home.pop().size


@functools.lru_cache(1024)
def _rounded_up(size: int) -> int:
    step = max(_SMALLEST, (1 << size.bit_length()) // (2 * _SIZES_PER_DOUBLING))
    return max(1, -(-size // step)) * step
