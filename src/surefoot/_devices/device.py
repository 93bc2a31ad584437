"""An open device: a backend in this process, or in a worker."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from surefoot._devices.worker.regions import Window
from surefoot._devices.worker.supervisor import Worker
from surefoot._protocols.backend import Backend, DeviceInfo, Filler, SearchBackend
from surefoot._protocols.bits import UNPACKED_MEASURE, BitSearcher, bit_limits
from surefoot._protocols.hosting import Feed, LocalHost
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Limits
from surefoot._util.arrays import HostArray
from surefoot._util.background import begin_early

_T = TypeVar("_T")


class Device:
    """A backend in this process. Two devices are equal if their `info` is."""

    isolated = False

    def __init__(
        self, info: DeviceInfo, backend: Backend, releases_when_idle: bool = False
    ) -> None:
        self.releases_when_idle = releases_when_idle
        self.info = info
        self.name = info.name
        self.backend = backend

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Device) and self.info == other.info)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<device {self.name}>"

    def host(self, factory: Callable[..., _T], *arguments: Any, feed: Feed | None = None) -> _T:
        """Build `factory(backend, *arguments)` beside the backend; it lives while it is held.

        To work on an isolated device too:
        - the factory is importable, and is used only through public methods;
        - arguments and results are picklable. Arrays are passed by value, so nothing is written
          through an argument, and tensors arrive as NumPy arrays. An argument may be another
          object that this device hosts;
        - the object is built again, from the same arguments and `feed`, after its worker has ended.
          One that gathers state has `stateful = True` on its factory, which puts off idle release,
          and must notice when it has been rebuilt all the same.
        """
        built: _T = LocalHost(self.backend).host(factory, *arguments, feed=feed)
        return built

    def run(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Return `function(backend, *arguments)`, run beside the backend under `host`'s rules."""
        return function(self.backend, *arguments)

    def shared(self, size: int) -> tuple[HostArray, Any]:
        return LocalHost(self.backend).shared(size)

    def limits(self, measure: Measure, dims: int) -> Limits:
        if measure.on_bits:
            return self.run(bit_limits, measure, dims)
        return self.backend.limits(measure, dims)

    def warm(self, measure: Measure, dims: int, dtype: str) -> None:
        """Start compiling what a search of such rows needs, and do not wait for that."""
        self.run(_warm, measure, dims, dtype)

    def release(self) -> None:
        """Hand back what nothing uses. The device stays usable."""
        self.backend.release()


class IsolatedDevice(Device):
    """A backend in a worker process. `backend`, and what `host` returns, are proxies.

    `opener()` returns the backend, in the worker, so it must be picklable and importable. A
    `running` worker is taken over, which saves starting another.
    """

    isolated = True

    def __init__(
        self,
        info: DeviceInfo,
        opener: Callable[[], Any],
        environment: Callable[[], Mapping[str, str]] = dict,
        running: Worker | None = None,
    ) -> None:
        if running is not None:
            running.reassign(info.name, opener)
        self.worker = running or Worker(info.name, opener, environment)
        self._limits: dict[tuple[Measure, int], Limits] = {}
        proxy: Any = self.worker.backend
        super().__init__(info, proxy)

    def host(self, factory: Callable[..., Any], *arguments: Any, feed: Feed | None = None) -> Any:
        return self.worker.host(factory, *arguments, feed=feed)

    @functools.cached_property
    def front(self) -> SearchBackend | None:
        """The backend's part in this process, if it has one."""
        front: Callable[[Device], SearchBackend] | None = self.run(_front)
        return None if front is None else front(self)

    @functools.cached_property
    def takes_pieces(self) -> bool:
        """Whether the backend is a `Filler`."""
        return bool(self.run(isinstance, Filler))

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.worker.call(function, self.backend, *arguments)

    def shared(self, size: int) -> tuple[HostArray, Any]:
        window = Window(size, two_way=True)
        return window.array, self.host(_as_given, window)

    def limits(self, measure: Measure, dims: int) -> Limits:
        if (measure, dims) not in self._limits:
            self._limits[measure, dims] = super().limits(measure, dims)
        return self._limits[measure, dims]

    def release(self) -> None:
        self.worker.release()


def _as_given(backend: Backend, value: _T) -> _T:
    return value


def _front(backend: Backend) -> Any:
    return getattr(backend, "front", None)


def _warm(backend: Backend, measure: Measure, dims: int, dtype: str) -> None:
    if measure.on_bits:
        if isinstance(backend, BitSearcher):
            return
        measure, dims = UNPACKED_MEASURE[measure], 8 * dims
    if warm := getattr(backend, "warm", None):
        begin_early(functools.partial(warm, measure, dims, dtype))
