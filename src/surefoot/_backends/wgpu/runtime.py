"""One open adapter as a `gpu_common.protocol.Runtime`, with the compiler and copies of wgpu.

wgpu aborts the process if a submission names a destroyed buffer, so none is ever destroyed: its
memory goes back once the last reference has gone and the work that uses it has finished.
"""

import contextlib
import functools
import itertools
import re
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import wgpu

from surefoot._backends.gpu_common.protocol import GpuLimits, Step
from surefoot._backends.gpu_common.stamps import STAMP_BYTES, StampCount
from surefoot._backends.wgpu import encoding, polling
from surefoot._backends.wgpu.adapters import Adapter
from surefoot._backends.wgpu.encoding import Buffer as Buffer
from surefoot._backends.wgpu.encoding import Command as Command
from surefoot._backends.wgpu.encoding import Copy as Copy
from surefoot._backends.wgpu.encoding import Dispatch as Dispatch
from surefoot._backends.wgpu.encoding import Pipeline as Pipeline
from surefoot._backends.wgpu.encoding import Span as Span
from surefoot._errors import DeviceLostError, DeviceUnavailableError, OutOfMemoryError
from surefoot._protocols.backend import CompileError
from surefoot._util import heartbeat
from surefoot._util.arrays import HostArray
from surefoot._util.locks import Lock

Constants: TypeAlias = Mapping[str, bool | int | float]

# Running out of memory while staging an upload loses the device, so little is staged at a time.
_TRANSFER_BYTES = 16 << 20
_CACHED_PIPELINES = _CACHED_GROUPS = 512
# A longer submission is several command buffers, which threads encode side by side. On one thread a
# dispatch takes 10 us to encode, twice what a small one takes to run (`surefoot bench loop`, H200).
_COMMANDS_PER_BUFFER = 256
_UNIFORM_STRIDE = 256  # no adapter asks for a coarser alignment
# FXC can take tens of seconds over one shader. A compiler is taken for hung only after this long.
_COMPILE_SECONDS, _BEAT_SECONDS = 300, 0.1
_COPYABLE = wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_DECLARATION = re.compile(r"@binding\((\d+)\)\s*var\s*<([^>]*)>\s*(\w+)")
_BINDING_TYPES = {
    "uniform": "uniform",
    "storage": "read-only-storage",
    "storage,read": "read-only-storage",
    "storage,read_write": "storage",
}


class Runtime:
    """Sizes are multiples of 4 bytes."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        try:
            self._device = adapter.handle.request_device_sync()
        except (RuntimeError, wgpu.GPUError) as error:
            raise DeviceUnavailableError(f"wgpu cannot open {adapter.model}: {error}") from error
        limits = self._device.limits
        # Shaders index with 32 bits, which some drivers take as signed byte offsets.
        binding = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 1 << 31)
        self.limits = GpuLimits(
            binding_bytes=binding // 256 * 256,
            buffer_bytes=limits["max-buffer-size"],
            workgroup_bytes=limits["max-compute-workgroup-storage-size"],
            workgroup_threads=limits["max-compute-invocations-per-workgroup"],
            grid=limits["max-compute-workgroups-per-dimension"],
        )
        self._lock, self._cache = Lock(), Lock()
        self._compiling: dict[tuple[str, str, str], Lock] = {}
        """One for each shader, so that different ones compile at the same time."""
        self._pipelines: OrderedDict[tuple[str, str, str], Pipeline | str] = OrderedDict()
        """A string is the error of one that did not compile."""
        self._groups: dict[tuple[Any, ...], Any] = {}
        """The launches' bind groups. Each holds its buffers' memory, so all go when one does."""
        self._per_thread = threading.local()
        self._staging: polling.Readback | None = None
        self._unfinished: deque[int] = deque()
        """The indices of the submissions that have not been waited for."""
        self._stamps = StampCount()
        # When a Metal command buffer fails, wgpu 29 hangs in a blocking wait or reports success.
        self._stamped = adapter.api == "Metal"
        if self._stamped:
            self._stamp, self._copy_stamp, self._stamp_count = self._make_stamps()

    def buffer(self, size: int, uniform: bool = False) -> Buffer:
        """For `var<storage>` or else for `var<uniform>`."""
        usage = wgpu.BufferUsage.UNIFORM if uniform else wgpu.BufferUsage.STORAGE
        return self._allocate(max(16, -(-size // 16) * 16), usage | _COPYABLE)

    def upload(self, array: HostArray, uniform: bool = False) -> Buffer:
        buffer = self.buffer(array.nbytes, uniform)
        self.write(buffer, array)
        return buffer

    def write(self, buffer: Buffer, array: HostArray, offset: int = 0) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, len(data), _TRANSFER_BYTES):
            piece = data[start : start + _TRANSFER_BYTES]
            if len(piece) % 4:
                piece = np.append(piece, np.zeros(-len(piece) % 4, np.uint8))
            with self._lock, self._translated(f"an upload of {len(data):,} bytes"):
                encoding.write(self._device, buffer, offset + start, piece)
                if len(data) > _TRANSFER_BYTES // 4:
                    self.submit([])

    def download(
        self, buffer: Buffer, dtype: npt.DTypeLike, count: int, offset: int = 0
    ) -> HostArray:
        size = count * np.dtype(dtype).itemsize
        data = np.empty(-(-size // 4) * 4, np.uint8)
        self.read(buffer, data, offset)
        return data[:size].view(dtype)

    def read(self, buffer: Buffer, data: HostArray, offset: int = 0) -> None:
        """As `download`, into these bytes."""
        for start in range(0, len(data), _TRANSFER_BYTES):
            piece = data[start : start + _TRANSFER_BYTES]
            self._read([Span(buffer, offset + start, len(piece))], [piece])

    def download_heads(self, *heads: tuple[Buffer, int]) -> list[HostArray]:
        parts: list[HostArray] = [np.empty(size, np.uint8) for _, size in heads]
        self._read([Span(buffer, 0, size) for buffer, size in heads], parts)
        return parts

    def pipeline(
        self, source: str, constants: Constants | None = None, entry: str = "main"
    ) -> Pipeline:
        """Compile WGSL, or find it in the cache. All its buffers are in group 0.

        Each constant is declared after the source, as a bool, a u32 or an f32. A shader must
        set its own workgroup variables: WGSL promises zeros, but wgpu-native gives them on no GPU.
        Raises CompileError if the device refuses it.
        """
        key = (source, with_constants("", constants), entry)
        with self._cache:
            lock = self._compiling.get(key) or self._compiling.setdefault(key, Lock())
        with lock:
            pipeline = self._pipelines.get(key) or self._compile(source + key[1], entry)
            with self._cache:
                self._pipelines[key] = pipeline
                self._pipelines.move_to_end(key)
                if len(self._pipelines) > _CACHED_PIPELINES:
                    self._compiling.pop(self._pipelines.popitem(last=False)[0], None)
        if isinstance(pipeline, str):
            raise CompileError.of(self.adapter.model, pipeline)
        return pipeline

    def dispatch(
        self,
        pipeline: Pipeline,
        buffers: Sequence[Buffer | Span] | Mapping[str, Buffer | Span],
        grid: tuple[int, ...],
    ) -> Dispatch:
        """Bind a buffer to every declaration, used or not: in their order, or by their names.

        One buffer cannot be bound both for reading and for writing. Nothing runs until `submit`.
        """
        if isinstance(buffers, Mapping):
            buffers = [buffers[name] for name in pipeline.bindings]
        spans = [each if isinstance(each, Span) else Span(each, 0, each.size) for each in buffers]
        entries = [
            {"binding": number, "resource": span._asdict()}
            for number, span in zip(pipeline.bindings.values(), spans, strict=True)
        ]
        with self._translated("a bind group"):
            group = self._device.create_bind_group(layout=pipeline.layout, entries=entries)
        return Dispatch(pipeline, group, grid)

    def launches(self, steps: Sequence[Step], params: HostArray) -> Iterator[Dispatch]:
        """Each step's record is bound as the uniform `params`."""
        table = np.zeros((len(steps), _UNIFORM_STRIDE // params.itemsize), params.dtype)
        table[:, 0] = params
        uniforms = getattr(self._per_thread, "uniforms", None)
        if uniforms is None or uniforms.size < table.nbytes:
            uniforms = self._per_thread.uniforms = self.buffer(2 * table.nbytes, uniform=True)
        self.write(uniforms, table)
        for i, step in enumerate(steps):
            named = (step.buffers.get(name, uniforms) for name in step.kernel.bindings)
            key = (step.kernel, i, *map(id, named))
            if (group := self._groups.get(key)) is None:
                own = Span(uniforms, i * _UNIFORM_STRIDE, params.itemsize)
                group = self.dispatch(step.kernel, {**step.buffers, "params": own}, ()).group
                if len(self._groups) < _CACHED_GROUPS:
                    self._groups[key] = group
            yield Dispatch(step.kernel, group, step.grid)

    def submit(self, commands: Iterable[Command]) -> None:
        """Keep it under about 100 ms, or a watchdog may reset the card.

        The host can prepare the next one meanwhile. With two under way, it waits for the first.
        """
        listed, most = list(commands), _COMMANDS_PER_BUFFER
        with self._translated("a submission"):
            pieces = [self._with_stamps(listed[i : i + most]) for i in range(0, len(listed), most)]
            if len(pieces) > 1:
                buffers = encoding.finish_in_threads(self._record(piece) for piece, _ in pieces)
            else:
                buffers = self._encode(pieces[0][0] if pieces else [])
            with self._lock:
                if len(self._unfinished) >= 2:
                    self._wait_for_oldest()
                self._unfinished.append(self._enqueue(buffers, sum(count for _, count in pieces)))

    def wait(self) -> None:
        with self._lock, self._translated("a submission"):
            if self._stamped:
                self._read([], [])
            else:
                polling.wait(self._device, blocking=True)
                self._finished()

    def release(self) -> None:
        with self._lock, self._translated("a submission"):
            self._staging = None
            self._enqueue(self._encode([]), 0)
            polling.wait(self._device, blocking=not self._stamped)
            self._finished()

    def _wait_for_oldest(self) -> None:
        if self._stamped:  # where only the end of all work can be polled for
            self.wait()
        else:
            polling.wait_for(self._device, self._unfinished[0])
            self._unfinished.popleft()
            heartbeat.beat()

    def _make_stamps(self) -> tuple[Dispatch, Copy, Span]:
        """The stamps for a compute pass and for the copies after one, and the device's count."""
        count, following = (Span(self.buffer(STAMP_BYTES), 0, STAMP_BYTES) for _ in range(2))
        dispatch = self.dispatch(self.pipeline(read_wgsl("", "stamp")), [count, following], (1,))
        return dispatch, Copy(following, count.buffer), count

    def _with_stamps(self, commands: list[Command]) -> tuple[list[Command], int]:
        """Metal gets each run of dispatches, and each run of copies, as a command buffer."""
        if not self._stamped:
            return commands, 0
        stamped: list[Command] = []
        stamps = 0
        for computes, run in itertools.groupby(commands, lambda each: isinstance(each, Dispatch)):
            if not computes and not stamped:
                stamped, stamps = [self._stamp], 1
            stamped += [*run, self._stamp if computes else self._copy_stamp]
            stamps += 1
        return stamped, stamps

    def _enqueue(self, buffers: list[Any], stamps: int) -> int:
        with self._stamps.submitting(stamps):
            return encoding.submit(self._device, buffers)

    def _finished(self) -> None:
        self._unfinished.clear()
        heartbeat.beat()

    def _allocate(self, size: int, usage: int) -> Buffer:
        if size > self.limits.buffer_bytes:
            raise OutOfMemoryError(
                f"{self.adapter.model} holds at most {self.limits.buffer_bytes:,} bytes in one "
                f"buffer, and {size:,} are needed"
            )
        with self._translated(f"a buffer of {size:,} bytes"):
            buffer: Buffer = self._device.create_buffer(size=size, usage=usage)
        weakref.finalize(buffer, self._groups.clear).atexit = False
        return buffer

    def _read(self, sources: list[Span], into: list[HostArray]) -> None:
        with self._lock, self._translated("a download"):
            commands: list[Command] = []
            count = np.empty(STAMP_BYTES, np.uint8)
            if self._stamped:  # with a fresh stamp, so that a copy which failed shows too
                commands, sources = [self._stamp], [*sources, self._stamp_count]
                into = [*into, count]
            *offsets, size = itertools.accumulate((each.size for each in sources), initial=0)
            # Taken, so that a download which is interrupted leaves no mapped buffer behind.
            staging, self._staging = self._staging, None
            if staging is None or staging.buffer.size < size:
                size = max(1 << 16, 1 << (size - STAMP_BYTES - 1).bit_length()) + STAMP_BYTES
                usage = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
                buffer = self._allocate(size, usage)
                staging = polling.Readback(self._device, buffer, blocking=not self._stamped)
            commands += map(Copy, sources, itertools.repeat(staging.buffer), offsets)
            self._enqueue(self._encode(commands), int(self._stamped))
            staging.read(*into)
            self._staging = staging
            if self._stamped and not self._stamps.agrees(int(count.view(np.uint32)[0])):
                raise DeviceLostError(
                    f"{self.adapter.model} did not finish its work: a Metal command buffer failed, "
                    "as happens when macOS resets the GPU or it is unplugged"
                )
            self._finished()

    def _compile(self, source: str, entry: str) -> Pipeline | str:
        declared = sorted((int(n), space, name) for n, space, name in _DECLARATION.findall(source))
        entries = [
            {
                "binding": number,
                "visibility": wgpu.ShaderStage.COMPUTE,
                "buffer": {"type": _BINDING_TYPES[space.replace(" ", "")]},
            }
            for number, space, _ in declared
        ]
        try:
            with self._translated("a shader"), compiling():
                layout = self._device.create_bind_group_layout(entries=entries)
                handle = self._device.create_compute_pipeline(
                    layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
                    compute={
                        "module": self._device.create_shader_module(code=source),
                        "entry_point": entry,
                    },
                )
        except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
            return str(error)
        heartbeat.beat()
        return Pipeline(handle, layout, {name: number for number, _, name in declared})

    def _encode(self, commands: Iterable[Command]) -> list[Any]:
        return [encoding.finish(self._record(commands))]

    def _record(self, commands: Iterable[Command]) -> Any:
        return encoding.record(self._device, commands)

    @contextlib.contextmanager
    def _translated(self, what: str) -> Iterator[None]:
        """wgpu tells its failures apart only by their words."""
        try:
            yield
        except (wgpu.GPUError, RuntimeError) as error:
            words, model = " ".join(str(error).split()), self.adapter.model
            if isinstance(error, wgpu.GPUOutOfMemoryError) or re.search(
                "(not enough|out of) memory", words, re.IGNORECASE
            ):
                raise OutOfMemoryError(f"{model} has no memory left for {what}") from error
            if re.search("device (is |was )?lost|could not map", words, re.IGNORECASE):
                raise DeviceLostError(f"{model} was lost during {what}: {words}") from error
            raise


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Keeps a worker's deadline from ending a compiler, which gives no sign of progress."""
    done = threading.Event()

    def beat() -> None:
        for _ in range(int(_COMPILE_SECONDS / _BEAT_SECONDS)):
            if done.wait(_BEAT_SECONDS):
                return
            heartbeat.beat()

    thread = threading.Thread(target=beat, name="surefoot-compiling", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@functools.cache
def read_wgsl(folder: str, *names: str) -> str:
    """These files of a folder in this package, joined."""
    files = resources.files(__package__) / folder
    return "\n".join((files / f"{name}.wgsl").read_text("utf-8") for name in names)


def with_constants(source: str, constants: Constants | None) -> str:
    return source + "".join(f"\nconst {k} = {_literal(v)};" for k, v in (constants or {}).items())


def _literal(value: bool | int | float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value!r}f" if isinstance(value, float) else f"{value}u"
