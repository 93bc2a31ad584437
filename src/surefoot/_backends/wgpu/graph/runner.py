"""Runs a compiled step: many to a submission, with one download at the end."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from surefoot._backends.wgpu.graph.layout import (
    OVERFLOWED,
    RESUME_AT,
    STATUS_WORDS,
    STEPS_TAKEN,
    Layout,
)
from surefoot._backends.wgpu.graph.schedule import (
    SOFTWARE,
    HostLoop,
    Launch,
    Run,
    Tuning,
    launches,
    schedule,
)
from surefoot._backends.wgpu.graph.shader import Shader
from surefoot._backends.wgpu.runtime import Buffer, Command, Copy, Runtime, Span, compiling
from surefoot._errors import BadValueError, DeviceFaultError, OutOfMemoryError
from surefoot._protocols.loop import Plan, Slot
from surefoot._util.arrays import HostArray
from surefoot._util.timing import SUBMISSION_SECONDS, BatchSizer

# Metal lowers a pipeline's limit on threads as it needs more registers, and wgpu does not tell.
_METAL_THREADS = 256
# The least side and inner length of a tiled product.
_LEAST_TILED = 8
# A step that is too long for one submission is cut as if it were this many times longer, as its
# dispatches differ. With more, a delay on each submission would lengthen it, and cut it further.
_UNEVENNESS = 2
# The runtime sends a longer write by a submission of its own, to bound what is staged.
_WRITTEN_WORDS, _STAGED_WORDS = 1 << 20, 1 << 24
_COMPILING_THREADS = 16
_UNIFORM_WORDS = 64  # no adapter asks for a coarser alignment


class WgslCompiler:
    has_float64 = False

    def __init__(self, runtime: Runtime, tuning: Tuning | None = None) -> None:
        self._runtime = runtime
        tuning = tuning or (SOFTWARE if runtime.adapter.type == "CPU" else Tuning())
        most = (
            _METAL_THREADS if runtime.adapter.api == "Metal" else runtime.limits.workgroup_threads
        )
        most = 1 << (most.bit_length() - 1)
        self._tuning = replace(
            tuning,
            threads=min(tuning.threads, most),
            solo_threads=min(tuning.solo_threads, most),
        )

    def suits_product(self, count: int, rows: int, inner: int, columns: int) -> bool:
        work = count * rows * inner * columns
        return min(rows, inner, columns) >= _LEAST_TILED and work >= self._tuning.product_work

    def compile(self, plan: Plan) -> "WgslRunner":
        return WgslRunner(self._runtime, plan, self._tuning)


class WgslRunner:
    def __init__(self, runtime: Runtime, plan: Plan, tuning: Tuning) -> None:
        self._runtime, self._plan = runtime, plan
        self._parts = parts = schedule(plan.stages, tuning)
        every = list(launches(parts))
        runs = [launch for launch in every if isinstance(launch, Run)]
        self._layout = layout = Layout(plan, [run.overlapping for run in runs])
        self._buffers = {
            "fixed": self._buffer(layout.fixed_words, "constants"),
            "memory": self._buffer(layout.memory_words, "state and intermediate arrays"),
        }
        self._buffers["home"] = self._buffers["memory"]
        runtime.write(self._buffers["fixed"], layout.constants.pack(plan.constants))

        self._whole = whole = parts == runs[:1] and runs[0].workgroups == 1
        """Whether one dispatch takes many steps."""
        near_words = layout.memory_words + tuning.solo_threads + STATUS_WORDS
        near = whole and 4 * near_words <= runtime.limits.workgroup_bytes
        self._shaders = {
            launch: Shader(launch, layout, tuning.unroll, launch is parts[-1], whole, near)
            for launch in every
        }
        sources = sorted({shader.source for shader in self._shaders.values()}, key=len)[::-1]
        with ThreadPoolExecutor(_COMPILING_THREADS) as pool:  # the longest start first
            self._pipelines = dict(pool.map(lambda text: (text, runtime.pipeline(text)), sources))
        self._never_waits = parts == every and not any(s.pauses for s in self._shaders.values())
        self._may_overflow = any(shader.may_overflow for shader in self._shaders.values())

        self._compiles_lazily = runtime.adapter.type == "CPU"
        """lavapipe compiles a shader when it first runs it."""
        self._capacity = 0
        self._dispatches: dict[tuple[int, int], dict[Launch, Command]] = {}
        self._side = 0
        """Which copy of the state is current."""
        self._batch_sizer, self._pause_sizer = BatchSizer(), BatchSizer()
        self.method = "WGSL, " + (
            "many steps to a dispatch"
            if whole
            else f"{len(every)} dispatches a step"
            + ", some of them repeated" * any(isinstance(part, HostLoop) for part in parts)
        )

    def load(self, state: Sequence[HostArray]) -> None:
        layout, self._side = self._layout, 0
        steady = layout.steady_state.pack([state[number] for number in layout.steady])
        self._runtime.write(self._buffers["fixed"], steady, 4 * layout.steady_start)
        changing = layout.state.pack([state[number] for number in self._plan.changing])
        self._runtime.write(self._buffers["memory"], changing)

    def advance(
        self, steps: int, inputs: Sequence[HostArray]
    ) -> tuple[list[HostArray], list[HostArray]]:
        runtime, layout = self._runtime, self._layout
        self._reserve(steps)
        memory, outputs = self._buffers["memory"], self._buffers["outputs"]
        half = layout.state_words
        runtime.write(memory, np.zeros(1, np.int32), 4 * half * self._side)
        runtime.write(outputs, np.zeros(STATUS_WORDS + 1, np.int32))

        started = time.perf_counter()
        size = layout.first_output + steps * layout.outputs.words
        with self._may_compile():
            for commands, last in self.submissions(steps, partial(self._write_inputs, inputs)):
                if last:
                    state = Span(memory, 4 * half * self._side, 4 * half)
                    commands.append(Copy(state, outputs, 4 * STATUS_WORDS))
                runtime.submit(commands)
            words = runtime.download(outputs, np.int32, size)
        self._compiles_lazily = False
        self._batch_sizer.observe(steps, time.perf_counter() - started)

        if (taken := words[STATUS_WORDS]) != steps:
            raise DeviceFaultError(
                f"{runtime.adapter.model} finished {taken:,} of the {steps:,} steps it was given"
            )
        _refuse_overflow(words)
        after = layout.state.unpack(words[None, STATUS_WORDS : layout.first_output])
        records = words[layout.first_output :].reshape(steps, layout.outputs.words)
        return [array[0, ...] for array in after], layout.outputs.unpack(records)

    def submissions(
        self, steps: int, prepare: Callable[[range], None] = lambda steps: None
    ) -> Iterator[tuple[list[Command], bool]]:
        """The commands of each, and whether it is the last. Submit each before taking the next.

        `prepare` is called with some of the steps, before their commands are given.
        """
        if self._whole and (shader := next(iter(self._shaders.values()))).pauses:
            prepare(range(steps))
            yield from self._until_all_are_taken(steps)
            return
        most = shader.passes if self._whole else 1
        sizer, done = self._batch_sizer, 0
        while done < steps:
            count = min(steps - done, sizer.steps_in(SUBMISSION_SECONDS))
            prepare(range(done, done + count))
            done += count
            commands: list[Command] = []
            is_plain = self._never_waits and sizer.step_seconds <= SUBMISSION_SECONDS
            for start in range(0, count, most):
                together = min(most, count - start)
                if is_plain:  # the host's time for each dispatch limits a small step
                    commands += self._bound(together).values()
                else:
                    yield from self._step(self._parts, self._bound(together), commands)
                self._side ^= together & 1
            yield commands, done == steps

    def _may_compile(self) -> contextlib.AbstractContextManager[None]:
        return compiling() if self._compiles_lazily else contextlib.nullcontext()

    def _step(
        self,
        parts: Sequence[Launch | HostLoop],
        dispatches: dict[Launch, Command],
        commands: list[Command],
    ) -> Iterator[tuple[list[Command], bool]]:
        """Adds to `commands`, and yields them when a flag is read or they would take too long."""
        seconds = self._batch_sizer.step_seconds
        most = math.inf
        if seconds > SUBMISSION_SECONDS:
            most = _dispatch_count(self._parts) * SUBMISSION_SECONDS / (_UNEVENNESS * seconds)

        def flush() -> tuple[list[Command], bool]:
            taken, commands[:] = commands.copy(), []
            return taken, False

        for part in parts:
            if not isinstance(part, HostLoop):
                if commands and len(commands) >= most:
                    yield flush()
                commands.append(dispatches[part])
                while self._shaders[part].pauses:
                    yield flush()
                    if not self._status()[RESUME_AT]:
                        break
                    commands.append(dispatches[part])
                continue
            for _ in itertools.count() if part.repeats is None else range(part.repeats):
                if part.repeats is None:
                    yield flush()
                    if not self._is_set(part.flag):
                        break
                yield from self._step(part.parts, dispatches, commands)

    def _until_all_are_taken(self, steps: int) -> Iterator[tuple[list[Command], bool]]:
        """For a whole step with loops. A dispatch after the last step does nothing."""
        dispatch, taken = list(self._bound(steps).values()), 0
        while taken < steps:
            count, started = self._pause_sizer.steps_in(SUBMISSION_SECONDS), time.perf_counter()
            yield dispatch * count, False
            if (taken := self._status()[STEPS_TAKEN]) < steps:
                self._pause_sizer.observe(count, time.perf_counter() - started)
        self._side ^= steps & 1
        yield [], True

    def _status(self) -> HostArray:
        words = self._runtime.download(self._buffers["outputs"], np.int32, STATUS_WORDS)
        _refuse_overflow(words)
        return words

    def _is_set(self, flag: Slot) -> bool:
        offset = 4 * self._layout.addresses[flag].offset
        return bool(self._runtime.download(self._buffers["memory"], np.int32, 1, offset)[0])

    def _write_inputs(self, inputs: Sequence[HostArray], steps: range) -> None:
        """A submission's own, while the device is busy with the one before."""
        record = self._layout.inputs
        words = record.pack([x[steps.start : steps.stop] for x in inputs], len(steps)).ravel()
        piece = _WRITTEN_WORDS if words.size <= _STAGED_WORDS else words.size
        for start in range(0, words.size, piece):
            offset = 4 * (steps.start * record.words + start)
            self._runtime.write(self._buffers["inputs"], words[start : start + piece], offset)

    def _reserve(self, steps: int) -> None:
        layout = self._layout
        if steps > self._capacity:
            self._capacity = 0
            self._dispatches.clear()
            self._buffers["inputs"] = self._buffer(steps * layout.inputs.words, "inputs")
            words = layout.first_output + steps * layout.outputs.words
            self._buffers["outputs"] = self._buffer(words, "state and outputs")
            self._capacity = steps

    def _bound(self, steps: int) -> dict[Launch, Command]:
        """Each launch's dispatch, for so many steps from the current copy of the state."""
        if (self._side, steps) not in self._dispatches:
            if len(self._dispatches) > 16:
                self._dispatches.clear()
            self._dispatches[self._side, steps] = self._bind(steps)
        return self._dispatches[self._side, steps]

    def _bind(self, steps: int) -> dict[Launch, Command]:
        runtime, grid = self._runtime, self._runtime.limits.grid
        words: list[int] = []
        spans = []
        for shader in self._shaders.values():
            control = [self._side * self._layout.state_words, steps, 0, 0]
            control += shader.offsets or [0] * 4
            spans.append((4 * len(words), 4 * len(control)))
            words += control + [0] * (-len(control) % _UNIFORM_WORDS)
        controls = runtime.upload(np.array(words, np.uint32), uniform=True)
        return {
            launch: runtime.dispatch(
                self._pipelines[shader.source],
                {**self._buffers, "control": Span(controls, *span)},
                (min(launch.workgroups, grid), -(-launch.workgroups // grid)),
            )
            for (launch, shader), span in zip(self._shaders.items(), spans, strict=True)
        }

    def _buffer(self, words: int, contents: str) -> Buffer:
        most = self._runtime.limits.binding_bytes
        if 4 * words > most:
            raise OutOfMemoryError(
                f"the loop needs {4 * words:,} bytes for its {contents}, and "
                f"{self._runtime.adapter.model} binds at most {most:,}"
            )
        return self._runtime.buffer(4 * words)


def _dispatch_count(parts: Sequence[Launch | HostLoop]) -> int:
    """Of a step, if each loop that depends on the data runs once."""
    return sum(
        (part.repeats or 1) * _dispatch_count(part.parts) if isinstance(part, HostLoop) else 1
        for part in parts
    )


def _refuse_overflow(status: HostArray) -> None:
    if status[OVERFLOWED]:
        raise BadValueError(
            "wgpu holds integers in 32 bits, and the step computes an int64 value beyond them"
        )
