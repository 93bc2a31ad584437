"""What a GPU API supplies to the shared host logic: a `Runtime`, and the search's `Kernels`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy.typing as npt

from surefoot._protocols.bounds import Precision
from surefoot._protocols.metrics import Measure
from surefoot._util.arrays import HostArray

Buffer: TypeAlias = Any
"""Device memory, with its bytes in `size`. It is freed when the last reference goes."""

SCAN_THREADS, RESCAN_THREADS = 128, 64
BLOCKS = (16, 64, SCAN_THREADS)
"""How many query slots a scan workgroup can take."""


@dataclass(frozen=True)
class GpuLimits:
    binding_bytes: int
    """The most that a kernel can see of one buffer."""
    buffer_bytes: int
    workgroup_bytes: int
    workgroup_threads: int
    grid: int
    """The most workgroups along one axis of a launch."""


class Step(NamedTuple):
    """One launch of a kernel, on a grid of workgroups."""

    kernel: Any
    buffers: Mapping[str, Buffer]
    """By name. There may be more than the kernel takes."""
    params: Mapping[str, float]
    """Fields of `submissions.PARAMS`. The others are zero."""
    grid: tuple[int, ...]
    cost: float
    """An estimate, as a share of the time that one submission may take."""


class Runtime(Protocol):
    """One open device. Thread-safe; work takes effect in the order of the calls.

    Failures are OutOfMemoryError or DeviceLostError. Offsets are in bytes.
    """

    limits: GpuLimits

    def buffer(self, size: int) -> Buffer:
        """At least `size` bytes of zeros."""

    def upload(self, array: HostArray) -> Buffer:
        """A new buffer with the array's bytes, in C order."""

    def write(self, buffer: Buffer, array: HostArray, offset: int = 0) -> None:
        """The array may be changed as soon as this returns."""

    def download(
        self, buffer: Buffer, dtype: npt.DTypeLike, count: int, offset: int = 0
    ) -> HostArray:
        """`count` values, after all the work that has been submitted."""

    def download_heads(self, *heads: tuple[Buffer, int]) -> list[HostArray]:
        """The first so many bytes of each buffer, with one wait. They are few, in whole words."""

    def launches(self, steps: Sequence[Step], params: HostArray) -> Iterator[Any]:
        """A command for each step, which passes the kernel that step's record of `params`.

        A thread submits them all before it asks for more.
        """

    def submit(self, commands: Iterable[Any]) -> None:
        """Queue commands, each of which sees what the earlier ones wrote. It need not wait."""

    def wait(self) -> None:
        """Return when all submitted work has finished."""

    def release(self) -> None:
        """Hand back the memory of buffers that are no longer referred to."""


class Kernels(Protocol):
    """For one precision and measure. Each method returns a `Step.kernel`, or raises CompileError.

    `shortlist` says what they compute, and the WGSL shaders give their buffers' layouts.
    A `filtered` kernel also takes the buffer `labels`, and applies each slot's filter.
    """

    def scan(self, block: int, filtered: bool = False) -> Any: ...

    def list_groups(self) -> Any: ...

    def rescan(self, filtered: bool = False) -> Any: ...

    def list_rows(self) -> Any: ...


KernelFactory: TypeAlias = Callable[[Precision, Measure], Kernels]


class Gpu(Protocol):
    runtime: Runtime
    kernels: KernelFactory
