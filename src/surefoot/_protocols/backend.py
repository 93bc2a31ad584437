"""What a backend plugs in: a `Driver`, which finds and opens devices, and a `Backend` for each."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np

from surefoot._errors import DeviceLostError
from surefoot._protocols.matmul import Multiplier
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Footprint, Limits, Store
from surefoot._util.arrays import Array, HostArray

Kind = Literal["cpu", "integrated", "discrete", "external", "software"]

_COMPILER_CHARACTERS = 400


@dataclass(frozen=True)
class DeviceInfo:
    """A device that surefoot can use. Pass `name` as a `device` argument."""

    name: str
    kind: Kind
    vendor: str
    model: str
    backend: str
    memory: int | None
    """In bytes, where it is known."""


@dataclass(frozen=True)
class Findings:
    """The devices that one driver finds."""

    usable: tuple[DeviceInfo, ...]
    problem: str | None = None
    """Why there are none, or why some are left out."""
    remedy: str | None = None
    """What to do about it, where that does not depend on which other cards are here."""
    slow: frozenset[DeviceInfo] = frozenset()
    """Those of `usable` that any other driver would run faster, if one reaches them."""


class CompileError(DeviceLostError):
    """The device's compiler refused a kernel. Its other kernels may well work.

    If no other variant can take the kernel's place, the device is lost to that call.
    """

    @classmethod
    def of(cls, device: str, words: str) -> "CompileError":
        """A compiler's words can fill pages. Its first errors are kept, or else its last lines."""
        brief = " ".join(words.split())
        if len(brief) > _COMPILER_CHARACTERS:
            start = brief.find("error")
            brief = brief[start if start >= 0 else -_COMPILER_CHARACTERS :][:_COMPILER_CHARACTERS]
        return cls(f"{device} cannot compile a kernel: {brief}")


class SearchBackend(Protocol):
    """What a segment needs of a backend. `_protocols.search` explains *own* arrays."""

    def limits(self, measure: Measure, dims: int) -> Limits: ...

    def place(self, array: Array) -> Array:
        """A host or device matrix as an own one; the same object if it is one already."""

    def store(self, rows: Array, ids: HostArray | range, measure: Measure, copy: bool) -> Store:
        """Take at least one row. Without `copy`, the store may keep reading the caller's array."""


class Backend(SearchBackend, Protocol):
    """One open device. These are optional:

    graphs(): for loops; see `_protocols.loop`.
    warm(measure, dims, dtype): compile what a search of such rows needs. It is called on another
        thread, while the rows are uploaded.
    driverless = True: it never waits for a driver, so a worker lets it compute without a deadline.
    front: for one whose stores keep their rows on the host, an importable class. `front(host)` is
        a `SearchBackend` in the caller's process, which reaches this one through a `Host`.
    """

    def footprint(self, measure: Measure, dims: int, dtype: str) -> Footprint:
        """For rows of the dtype of this name."""

    def multiplier(self) -> Multiplier: ...

    def release(self) -> None:
        """Hand back memory that no store uses. The backend stays usable."""


@runtime_checkable
class Stager(Protocol):
    """A backend that can upload during a search."""

    def stage(self, rows: HostArray) -> Array:
        """As `place`, but on a second queue if one is allowed, and in another thread."""


@runtime_checkable
class Filler(Protocol):
    """A backend that can take rows a piece at a time, so that a worker needs no copy of them."""

    def reserve(self, shape: tuple[int, int], dtype: str) -> Array:
        """An own matrix, not yet filled, for host rows of the dtype of this name."""

    def fill(self, own: Array, start: int, rows: HostArray) -> None:
        """Set its rows from `start` on. `rows` may be changed as soon as this returns."""


@runtime_checkable
class Appender(Protocol):
    """A backend that joins canaries to a batch without a copy on the host."""

    def append(self, queries: Array, rows: Array) -> Array:
        """Queries for a scan, in which each value reads as the same float64 as before."""


class Driver(Protocol):
    """Finds and opens one backend's devices. Subclass it, to get the defaults.

    Importing a driver's module loads no GPU library. A driver is pickled to reach a worker.
    """

    name: str
    """The `backend` of its devices."""
    prefixes: tuple[str, ...]
    """Its devices are called "prefix" or "prefix:N"."""
    rank: int
    """A card that several drivers reach is listed under the lowest, which is the fastest."""
    rate: float = 1e13
    """Multiply-adds a second in a long search, on a card a quarter as fast as an H100."""
    runs_loops: bool = True
    starts_early: bool = False
    """Whether a device may be opened on another thread, before it is sure to be needed."""
    releases_when_idle: bool = False
    """Whether a backend in the user's process may be told to `release` from another thread."""
    on_host: bool = False
    """Whether its one device is the CPU. Of such drivers only the best is listed."""
    obeys_visibility: bool = False
    """Whether it lists only the cards that CUDA_VISIBLE_DEVICES and its like leave, in order."""
    visibility_exceptions: tuple[str, ...] = ()
    """The vendors for whose cards it may not, all the same."""
    sees_hotplug: bool = True
    """Whether `find` notices cards that came or went after it was first called."""
    most_queues: int = 1
    """How many hardware queues it may open on a card."""

    def find(self) -> Findings:
        """Its devices. The result is kept until a card comes or goes."""

    def find_at_once(self) -> Findings | None:
        """The first of `find`'s devices, if some can be found here without waiting for a worker.

        It is asked only when one is about to be opened.
        """
        return None

    def open(self, info: DeviceInfo, twin: int) -> Backend:
        """Open a device in this process. `twin` counts the cards of its model before it.

        Any exception makes the device unavailable, with its text as the reason.
        """

    def proves_slow(self, backend: Any) -> bool:
        """Beside an open backend: whether its device belongs in `Findings.slow` after all."""
        return False

    def start_seconds(self) -> float | None:
        """About how long a first job would wait for a GPU, or None if it surely has none.

        It must not look for devices, as small jobs ask too.
        """
        return None

    def finds_in_worker(self) -> bool:
        """Whether `find` must be called in a process of its own."""
        return False

    def isolates(self, info: DeviceInfo, host_data: bool) -> bool:
        """Whether this device runs in a worker, unless the user says otherwise."""
        return False

    def worker_environment(self) -> Mapping[str, str]:
        """Variables to add for a worker, each time that one starts."""
        return {}

    def uses_rocm(self, info: DeviceInfo) -> bool:
        """For the doctor: whether ROCm's fault with idle queues can strike this device."""
        return False

    def vendors(self) -> Collection[str] | None:
        """Those whose cards it can drive on this system; None for all."""
        return None

    def holder(self, array: Array) -> str | None:
        """The name of its device in whose memory a user's array lies, if there is one."""
        return None

    def advice(self, prefix: str, found: Findings) -> str | None:
        """What to do when a name with this prefix is not found."""
        return found.remedy

    def remedies(self, vendors: Collection[str], found: Findings) -> list[str]:
        """What to do about these vendors' cards, of which it does not find all."""
        return []

    def torch_device(self, info: DeviceInfo) -> str | None:
        """torch's name for a device on which it takes and returns tensors."""
        return None

    def describe(self, backend: Any) -> str:
        """For the doctor: the software through which an open device is reached."""
        return self.name

    def exercise(self, backend: Any, queues: int) -> tuple[str | None, int | None]:
        """For the doctor: do a little work on so many queues. Returns the PCI address and id."""
        backend.multiplier().multiply(*np.ones((2, 1, 64, 64), np.float32), "auto")
        return None, None

    def benchmarks(self) -> "KernelBenchmarks | None":
        return None


class KernelBenchmarks(Protocol):
    """Lets `surefoot bench` time kernels without transfers. It runs beside the backend.

    A driver that runs no loops needs only `product`.
    """

    def product(self, backend: Any, a: HostArray, b: HostArray) -> tuple[Any, Any] | None:
        """Upload square operands, if they fit. Returns `multiply()` and `download(rows)`."""

    def step(self, backend: Any, runner: Any) -> None:
        """Submit one step of a compiled loop, and wait for it."""

    def delay(self, backend: Any, seconds: float) -> None:
        """Sleep so long before every submission from now on."""
