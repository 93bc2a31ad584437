"""One OpenCL device: its queue, its errors, launches too short for a watchdog, and waiting."""

import os
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from surefoot._errors import DeviceLostError, OutOfMemoryError
from surefoot._protocols.metrics import Measure
from surefoot._util import heartbeat
from surefoot._util.locks import Lock

INTEL, AMD, NVIDIA = 0x8086, 0x1002, 0x10DE

# Watchdogs fire from 640 ms. This leaves room for a card that runs far below its estimated rate.
_LAUNCH_SECONDS = 0.04
# A quarter of the float32 lanes in one compute unit. Intel calls each vector engine one.
_OPERATIONS_PER_CYCLE = {INTEL: 2, AMD: 16, NVIDIA: 16}
_MOST_THREADS = 1 << 30
# NVIDIA's and Intel's own waits keep a core busy. Ours polls, and sleeps once it has lasted this
# long, for a sixteenth of the time so far.
_SLEEP_AFTER, _LONGEST_PAUSE = 1e-3, 2e-3
_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)
_STATUS_NAMES = {code: name for name, code in vars(cl.status_code).items() if name.isupper()}
_SCALARS: dict[type, Callable[[Any], bytes]] = {
    int: struct.Struct("i").pack,
    Measure: struct.Struct("i").pack,
    bool: struct.Struct("i").pack,
    float: struct.Struct("f").pack,
    np.int64: struct.Struct("q").pack,
    np.float64: struct.Struct("d").pack,
    tuple: lambda four: struct.pack("4i", *four),
}


class Kernel(NamedTuple):
    handle: Any
    threads: int
    """In a workgroup."""


class Runtime:
    """Thread-safe. There is one queue, so work takes effect in the order of the calls."""

    def __init__(self, device: Any, name: str) -> None:
        self.device, self.name = device, name
        self.discrete = bool(device.type & cl.device_type.GPU and not device.host_unified_memory)
        # Without subnormal float32, a stored value might not widen to the same float64.
        self.float64 = "cl_khr_fp64" in device.extensions.split() and bool(
            device.single_fp_config & cl.device_fp_config.DENORM
        )
        self.compute_units: int = device.max_compute_units
        self.largest_buffer: int = device.max_mem_alloc_size
        each_cycle = self.compute_units * _OPERATIONS_PER_CYCLE.get(device.vendor_id, 1)
        self.rate: float = 1e6 * max(device.max_clock_frequency, 300) * each_cycle
        """Float32 operations a second that even a poorly tuned kernel should reach."""
        self.context = cl.Context([device])
        self.queue = cl.CommandQueue(self.context)
        self.on_out_of_memory: Callable[[], None] = lambda: None
        self._process = os.getpid()
        self._launching = Lock()

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the device."""
        return os.getpid() != self._process

    def __enter__(self) -> None:
        """Every use of the driver is inside `with runtime`, which translates its errors."""
        if self.inherited:
            raise DeviceLostError(
                f"{self.name} was opened before a fork, and a forked child cannot use it; "
                "start processes with 'spawn'"
            )

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, cl.Error):
            raise self._failure(error.code, error.routine) from None

    def launch(self, kernel: Kernel, workgroups: int, cost: float, arguments: Sequence[Any]) -> Any:
        """Queue a kernel, whose workgroups take about `cost` operations each. Returns its event.

        An argument is `Memory`, None, or one of `_SCALARS`, where Python's own have 32 bits.
        With no arguments, the kernel keeps its last ones.
        A long launch is cut into several, so a kernel finds its place from `get_global_id`.
        """
        handle, threads = kernel
        most = max(1, int(min(self.rate * _LAUNCH_SECONDS / cost, _MOST_THREADS // threads)))
        size = -(-workgroups // -(-workgroups // most))
        # `set_arg` finds a scalar's type by catching C++ exceptions, which takes 20 us each.
        buffers: list[Any] = []
        scalars: list[Any] = []
        for position, value in enumerate(arguments):
            if pack := _SCALARS.get(type(value)):
                scalars += position, pack(value)
            else:
                buffers += position, value and value.buffer
        event = None
        with self, self._launching:
            if arguments:
                handle._set_arg_multi(tuple(buffers))
                handle._set_arg_buf_multi(tuple(scalars))
            for first in range(0, workgroups, size):
                grid, offset = (min(size, workgroups - first) * threads,), (first * threads,)
                earlier = event
                event = cl.enqueue_nd_range_kernel(self.queue, handle, grid, (threads,), offset)
                if earlier is not None:
                    self.wait(earlier)
        return event

    def launch_threads(
        self, kernel: Kernel, threads: int, cost: float, arguments: Sequence[Any]
    ) -> Any:
        """As `launch`, for so many threads of that cost each, rounded up to whole workgroups."""
        return self.launch(kernel, -(-threads // kernel.threads), cost * kernel.threads, arguments)

    def copy_of(self, kernel: Kernel) -> Kernel:
        """With arguments of its own."""
        with self:
            program = kernel.handle.get_info(cl.kernel_info.PROGRAM)
            return kernel._replace(handle=cl.Kernel(program, kernel.handle.function_name))

    def wait(self, event: Any = None) -> None:
        """Until that event has ended, or else all that has been queued."""
        with self:
            event = event or cl.enqueue_marker(self.queue)
            self.queue.flush()
            start = time.perf_counter()
            while (status := event.command_execution_status) > 0:
                if (waited := time.perf_counter() - start) > _SLEEP_AFTER:
                    time.sleep(min(waited / 16, _LONGEST_PAUSE))
        if status < 0:
            raise self._failure(status, "a command")
        heartbeat.beat()

    def _failure(self, code: int, routine: str) -> Exception:
        words = f"{routine} gave {_STATUS_NAMES.get(code, f'error {code}')}"
        # From other calls NVIDIA gives this after a kernel has crashed.
        refused = code == cl.status_code.OUT_OF_RESOURCES and routine == "create_buffer"
        if code in _OUT_OF_MEMORY or refused:
            self.on_out_of_memory()
            return OutOfMemoryError(f"{self.name} is out of memory: {words}")
        return DeviceLostError(f"{self.name} failed: {words}")
