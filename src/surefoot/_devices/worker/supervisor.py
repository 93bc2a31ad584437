"""Hosts objects in a worker process, and rebuilds them after that process has ended."""

import atexit
import contextlib
import functools
import itertools
import logging
import math
import operator
import os
import queue
import sys
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from surefoot._devices.worker.channel import NO_PAYLOAD
from surefoot._devices.worker.messages import Call
from surefoot._devices.worker.payload import BIG, Hosted, Payload, pack, unpack
from surefoot._devices.worker.process import Process, search_path
from surefoot._devices.worker.regions import Window
from surefoot._errors import BadValueError, DeviceLostError, OutOfMemoryError
from surefoot._protocols.hosting import PIECE_BYTES, PIECES_AT_ONCE, Feed
from surefoot._util import settings
from surefoot._util.arrays import HostArray

# Starting Python and importing a driver's packages can take this long, whatever the deadline.
START_SECONDS = 30.0

_log = logging.getLogger("surefoot")
_handles = itertools.count()


class Proxy(Hosted):
    """Calling a public method calls that of the hosted object, which lives as long as this does."""

    def __init__(self, worker: "Worker", constructor: Payload, feed: Feed | None = None) -> None:
        self._handle = next(_handles)
        self._worker = worker
        self._constructor = constructor
        self._feed = feed

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._call, name)

    def _call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self._worker.call(operator.methodcaller(name, *arguments, **keywords), self)


def arguments_of(proxy: Proxy) -> tuple[Any, ...]:
    """This process's copy of what the object was built from, after the backend."""
    proxies = {each._handle: each for each in proxy._constructor.hosted}
    return tuple(unpack(proxy._constructor, proxies)[1][1:])


class _Instance:
    """The state of one worker process, from its start to its end."""

    def __init__(self, name: str, environment: Mapping[str, str]) -> None:
        self.path = sys.path.copy()
        self.process = Process(name, environment)
        self.built: set[int] = set()
        self.window: tuple[Window, Proxy] | None = None
        """Through which feeds pass."""
        self.wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe in a finalizer
        self.idle_timeout = math.inf
        self.last_used = time.monotonic()


class Worker:
    """Thread-safe; calls are serialized. The process starts when a call needs it.

    opener: returns the backend, in the worker. It must be picklable.
    environment: returns variables to add for the worker, each time that one starts.
    """

    def __init__(
        self,
        name: str,
        opener: Callable[[], Any],
        environment: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        self._name = name
        self.barred: str | None = None
        """Why the device may not be used, as in "is being removed"."""
        self._environment = environment
        # Acquired and released in C, with no gap where a KeyboardInterrupt could leave it held.
        self._lock = threading.RLock()
        self._caller: int | None = None
        self._instance: _Instance | None = None
        self._hosted: set[int] = set()
        self._stateful: set[int] = set()
        self._dropped: deque[int] = deque()
        self.backend = Proxy(self, pack((opener, ())))
        _workers.add(self)

    @property
    def pid(self) -> int | None:
        instance = self._instance
        return None if instance is None else instance.process.pid

    def start(self) -> None:
        """Open the backend now, unless it is open."""
        self._run_locked(self._build, self.backend)

    def reassign(self, name: str, opener: Callable[[], Any]) -> None:
        """Give it another name and backend, and keep its process. Nothing may be hosted yet."""
        with self._lock:
            self._dropped.append(self.backend._handle)
            self._name, self.backend = name, Proxy(self, pack((opener, ())))
            if self._instance is not None:
                self._instance.process.name = name

    def opened(self) -> Any:
        """A copy of what the opener returns. Any failure is a lost device."""
        return self.call(_same, self.backend)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._run_locked(self._send, pack((function, arguments)), None)

    def host(
        self,
        factory: Callable[..., Any],
        *arguments: Any,
        files: bool = True,
        feed: Feed | None = None,
    ) -> Proxy:
        """Build `factory(backend, *arguments)` in the worker. `files` is as for `pack`."""
        proxy = Proxy(self, pack((factory, (self.backend, *arguments)), files), feed)
        forget = weakref.finalize(proxy, self._forget, proxy._handle)
        forget.atexit = False
        self._hosted.add(proxy._handle)
        if getattr(factory, "stateful", False):
            self._stateful.add(proxy._handle)
        try:
            self._run_locked(self._build, proxy)
        except BaseException:
            forget()
            raise
        return proxy

    def release(self) -> None:
        """Free what has been dropped. If nothing is hosted, that is the whole process."""
        if self._caller == threading.get_ident():  # from a finalizer or a signal handler
            return
        with self._lock:
            if self._instance and self._hosted and self._instance.process.cancel_pending():
                with contextlib.suppress(DeviceLostError):  # which frees even more
                    self.backend.release()
            else:
                self.end()

    def end(self) -> None:
        """End the process. The next call starts another."""
        with self._lock:
            instance, self._instance = self._instance, None
            if instance is not None:
                instance.wakeup.put(None)  # first, so that the monitor finishes an interrupted end
                instance.process.end()

    def _forget(self, handle: int) -> None:
        self._hosted.discard(handle)
        self._stateful.discard(handle)
        if (instance := self._instance) is not None:
            self._dropped.append(handle)
            instance.wakeup.put(None)

    def _run_locked(self, job: Callable[..., Any], *arguments: Any) -> Any:
        """Run `job(instance, *arguments)` under the lock, with a process ready for a call."""
        idle_timeout = settings.idle_timeout()
        with self._lock:
            if self._caller is not None:
                raise BadValueError(f"{self._name} was called from within one of its own calls")
            try:
                self._caller = threading.get_ident()
                if self.barred:
                    raise DeviceLostError(f"{self._name} {self.barred}")
                if self._instance is not None and not self._instance.process.cancel_pending():
                    _log.warning("the worker of %s has gone; starting another", self._name)
                    self.end()
                return job(self._instance or self._start(), *arguments)
            except (DeviceLostError, OutOfMemoryError) as error:
                # Running out of memory can silently lose a wgpu device.
                if isinstance(error, DeviceLostError) or not self._stateful:
                    self.end()
                raise
            except BaseException:
                if self._instance is not None:  # the monitor cancels a call that was interrupted
                    self._instance.wakeup.put(None)
                raise
            finally:
                self._caller = None
                if (instance := self._instance) is not None:
                    instance.last_used = time.monotonic()
                    if instance.idle_timeout != idle_timeout:
                        instance.idle_timeout = idle_timeout
                        instance.wakeup.put(None)

    def _start(self) -> _Instance:
        started: Future[_Instance] = Future()
        args = (self._environment(), started)
        try:
            threading.Thread(None, self._monitor, "surefoot-monitor", args, daemon=True).start()
            instance = self._instance = started.result()
        except (OSError, RuntimeError) as error:
            raise DeviceLostError(f"no worker can be started for {self._name}: {error}") from error
        instance.process.exchange(None, NO_PAYLOAD, max(settings.deadline(), START_SECONDS))
        _log.debug("process %d is the worker of %s", instance.process.pid, self._name)
        return instance

    def _build(self, instance: _Instance, proxy: Proxy) -> None:
        if proxy._worker is not self:
            raise BadValueError(f"an object on {proxy._worker._name} was passed to {self._name}")
        if proxy._handle in instance.built:
            return
        try:
            self._send(instance, proxy._constructor, proxy._handle)
        except Exception as error:
            if proxy is not self.backend or isinstance(error, DeviceLostError):
                raise
            raise DeviceLostError(f"{type(error).__name__}: {error}") from error
        instance.built.add(proxy._handle)
        if proxy._feed is not None:
            try:
                self._send_feed(instance, proxy, proxy._feed)
            except BaseException:
                instance.built.discard(proxy._handle)
                raise

    def _send_feed(self, instance: _Instance, target: Proxy, feed: Feed) -> None:
        """Pieces are made straight in memory that the worker has mapped."""
        scratch = shared = None
        if feed.dtype.itemsize * math.prod(feed.shape) >= BIG:
            if instance.window is None:
                window = Window(PIECES_AT_ONCE * PIECE_BYTES)
                instance.window = window, Proxy(self, pack((_same, (window,))))
            scratch, shared = instance.window[0].array, instance.window[1]
        pieces = feed.pieces(None if scratch is None else scratch.reshape(PIECES_AT_ONCE, -1))
        with contextlib.closing(pieces):
            for start, piece in pieces:
                call: tuple[Any, ...] = feed.take, (self.backend, target, start, piece)
                if scratch is not None and np.may_share_memory(piece, scratch):
                    place = piece.shape, piece.dtype, piece.ctypes.data - scratch.ctypes.data
                    call = _take_from, (shared, place, feed.take, self.backend, target, start)
                self._send(instance, pack(call), None)

    def _send(self, instance: _Instance, payload: Payload, keep: int | None) -> Any:
        for proxy in payload.hosted:
            self._build(instance, proxy)
        deadline = settings.deadline()
        if keep == self.backend._handle:
            deadline = max(deadline, START_SECONDS)
        path = None
        if instance.path != sys.path:
            path, instance.path = search_path(), sys.path.copy()
        drop = [self._dropped.popleft() for _ in range(len(self._dropped))]
        instance.built.difference_update(drop)
        call = Call(keep, drop, settings.for_worker(), path)
        reply, payload = instance.process.exchange(call, payload, deadline)
        for message, category in reply.warnings:
            warnings.warn(message, category, stacklevel=2)
        if reply.failed:
            raise unpack(payload, copy=True)
        return unpack(payload, copy=True)

    def _monitor(self, environment: Mapping[str, str], started: "Future[_Instance]") -> None:
        """A thread that starts one process, frees dropped objects, and ends it when idle."""
        try:
            instance = _Instance(self._name, environment)
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(instance)
        try:
            while (wait := self._maintain(instance)) is not None:
                with contextlib.suppress(queue.Empty):
                    instance.wakeup.get(timeout=min(wait, 1e6))
        finally:
            with self._lock:
                if self._instance is instance:
                    self._instance = None
                instance.process.end()

    def _maintain(self, instance: _Instance) -> float | None:
        """How long to sleep, or None if the process should end."""
        with self._lock:
            if self._instance is not instance or not instance.process.cancel_pending():
                return None
            left = instance.last_used + instance.idle_timeout - time.monotonic()
            if left <= 0 and not self._stateful:
                _log.info("%s was idle for %g s; releasing it", self._name, instance.idle_timeout)
                return None
            if self._dropped:
                try:
                    self._caller = threading.get_ident()
                    self._send(instance, _NO_WORK, None)
                except Exception as error:
                    if self._instance is instance:  # or else it was ended at exit
                        _log.warning("%s", error)
                    return None
                finally:
                    self._caller = None
            return math.inf if self._stateful and left <= 0 else left


def _take_from(
    window: HostArray, place: tuple[Any, ...], take: Callable[..., None], *arguments: Any
) -> None:
    shape, dtype, offset = place
    take(*arguments, np.ndarray(shape, dtype, window.data, offset))


def _same(value: Any) -> Any:
    return value


_NO_WORK = pack((tuple, ()))
_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


@atexit.register
def _end_all() -> None:
    for worker in list(_workers):  # without the lock, which a daemon thread may hold
        instance, worker._instance = worker._instance, None
        if instance is not None:
            instance.process.end()


def _orphan_all() -> None:
    """A forked child keeps the proxies, and starts workers of its own for them."""
    for worker in _workers:
        worker._instance = worker._caller = None
        worker._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_orphan_all)
