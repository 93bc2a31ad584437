"""`Loop` and `loop`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from surefoot._devices import registry
from surefoot._devices.device_set import Attempt, DeviceSet
from surefoot._devices.selection import CORE_RATE, Automatic, Wanted, parse, select
from surefoot._errors import BadValueError
from surefoot._graph.builder import UnsupportedError
from surefoot._graph.interpreter import host_seconds
from surefoot._loop.feeds import Feed, feed_of
from surefoot._loop.frontend import Flat, Frontend, starting_state
from surefoot._loop.non_finite import non_finite_error
from surefoot._loop.placed import PlacedProgram
from surefoot._loop.program import Trace, check_callable
from surefoot._loop.run import Run
from surefoot._loop.stepper import Stepper
from surefoot._util.arrays import HostArray
from surefoot._util.eager import eager_methods
from surefoot._util.failures import warn
from surefoot._util.locks import Lock
from surefoot._util.progress import advance, listening, progress_bar
from surefoot._util.settings import threads

# Each may hold a copy of the state on a device. Few are kept for one set of shapes, as a new trace
# mostly outdates the old ones.
_KEPT_TRACES, _KEPT_FOR_A_SIGNATURE = 8, 3
# What a GPU costs besides its start: compiling and checking a step, and the least that one step
# takes on it (`surefoot bench loop`, Vulkan on an H100).
_COMPILE_SECONDS, _LEAST_GPU_STEP_SECONDS = 3.0, 7e-6
# A stepper's first batches are too short to show its speed.
_BATCHES_TO_TIME = 3


@dataclass(frozen=True)
class LoopReport:
    """Where and how the last run took place."""

    device: str
    reason: str
    method: str
    steps: int
    """Those that it completed."""
    seconds: float


@dataclass(eq=False)
class _Entry:
    """A trace, and what has run it."""

    trace: Trace
    native: Stepper | None = None
    cpu_step_seconds: float = 0
    """As estimated from a NumPy step's graph, or as timed in a framework. 0 until it is known."""
    placed: PlacedProgram | None = None
    stays_on_cpu: str = ""
    """Why "auto" does not use a GPU for it."""


@eager_methods
class Loop:
    """Runs `step(state, x) -> (state, y)` many times on one device, as `jax.lax.scan` does.

    The state, x and y are pytrees of arrays: tuples, lists, dicts or dataclasses, or None. The step
    is traced for each new set of shapes, and again when something that it refers to has changed.

    check_finite: whether a state that gains a NaN or an infinity is an error.
    progress: whether a run that takes long shows a bar on standard error.
    """

    _frontend: ClassVar[Frontend] = Frontend()

    def __init__(
        self,
        step: Callable[[Any, Any], tuple[Any, Any]],
        device: Wanted = "auto",
        *,
        check_finite: bool = True,
        progress: bool = True,
    ) -> None:
        check_callable(step, "step")
        selection = parse(device)
        if selection == "all" or (selection != "auto" and len(selection) > 1):
            warn(
                f"a loop runs on one device, so only one of {device!r} is used at a time; "
                "DataParallel trains on several"
            )
        self._step, self._wanted = step, device
        self._check_finite, self._progress = check_finite, progress
        self._lock = Lock()
        self._entries: list[_Entry] = []
        """The latest first."""
        self._devices: DeviceSet | None = None
        self._host_seconds = 0.0
        """What the steps so far took on the CPU, or would have."""
        self._where: tuple[str, str, str] | None = None
        """The device of the latest batch, the reason for it, and the method."""
        self._state: Flat | None = None
        self._captured: list[HostArray] = []
        self.report: LoopReport | None = None
        """Of the last run: `device`, `reason`, `method`, `steps` and `seconds`."""

    def run(self, state: Any, steps: int | None = None, inputs: Any = None) -> tuple[Any, Any]:
        """Return the final state, and each step's y stacked along a new first axis.

        state: None goes on from where the last run ended, without sending the state again.
        steps: by default, as many as there are inputs.
        inputs: a pytree of arrays with a leading axis of `steps`. Step i is given row i of each.
            Or any other iterable, such as a `DataLoader`, with an item for each step.
        """
        with self._lock:
            try:
                run = self._run(state, feed_of(self._frontend, inputs, steps))
            except Exception as error:
                if isinstance(inputs, list) and not self._entries:
                    error.add_note("A list is a pytree. Pass a list of batches as iter(batches).")
                raise
            final = run.state.to_pytree(self._frontend)
            outputs = run.outputs and run.outputs.to_pytree(run.done)
            if run.non_finite:
                raise non_finite_error(run.non_finite, run.bad_steps, final, outputs)
            return final, outputs

    def _run(self, state: Any, feed: Feed) -> Run:
        started = time.perf_counter()
        given = starting_state(self._frontend, state, self._state)
        run = Run(given, self._captured, feed, self._check_finite)
        devices = self._devices = self._devices or select(self._wanted, loops=True)
        try:
            with progress_bar(None, " steps") if self._progress else listening(lambda *_: None):
                self._finish(run, devices)
            self._state = run.state
        finally:
            run.close()
            if run.outputs is not None:  # a state that was refused does not replace the last
                self._state, self._captured = run.state, run.captured
            if self._where is not None:
                self.report = LoopReport(*self._where, run.done, time.perf_counter() - started)
        return run

    def _finish(self, run: Run, devices: DeviceSet) -> None:
        """A run of no steps still goes to its device, which may refuse the program."""
        feed, entry = run.feed, None
        x = feed.next_x() or feed.example()
        while x is not None:
            if entry is None or entry.trace.signature[1] != x.signature:
                entry = self._entry(run.state, x)
            devices.begin(self._cpu_seconds(entry, run) * CORE_RATE * threads())
            if self._is_for_its_framework(entry, devices):
                self._batch_in_framework(entry, run, devices)
            elif not self._batch_on_device(entry, run, devices):
                continue
            advance(run.done, feed.steps)
            x = None if run.non_finite else feed.next_x()

    def _batch_in_framework(self, entry: _Entry, run: Run, devices: DeviceSet) -> None:
        """It runs the user's code, so an error here is no device's failure."""
        recording = entry.trace.recording
        native = entry.native = entry.native or recording.native()
        run.use(entry.trace, recording.captured.only_changing())
        self._where = "cpu", entry.stays_on_cpu or devices.why(), native.method
        count, inputs = self._next_inputs(entry.trace, run, native)
        self._host_seconds += run.take_batch(native, count, inputs)
        if native.batches >= _BATCHES_TO_TIME or (count and self._host_seconds > _COMPILE_SECONDS):
            entry.cpu_step_seconds = native.sizer.step_seconds

    def _batch_on_device(self, entry: _Entry, run: Run, devices: DeviceSet) -> bool:
        """Returns whether the device did not fail."""
        trace, placed = entry.trace, self._placed(entry)
        program = placed.program if placed else trace.program
        run.use(trace, trace.recording.captured)
        count, inputs = self._next_inputs(trace, run, placed)
        with Attempt(devices) as device:
            if placed is None or placed.device != device:
                placed, count = PlacedProgram(program, device), min(count, 1)
            entry.placed = placed
            if not count:
                placed.compile()
            try:
                run.take_batch(placed, count, inputs)
            finally:
                self._where = device.name, devices.why(), placed.method
            self._host_seconds += count * entry.cpu_step_seconds
            return True
        return False

    def _next_inputs(
        self, trace: Trace, run: Run, stepper: Stepper | None
    ) -> tuple[int, list[HostArray]]:
        count, inputs = run.feed.peek(run.batch_steps(trace, stepper))
        if run.feed.runs_user_code and trace.is_stale(quickly=True):
            again = Trace(self._frontend, self._step, run.state, trace.step.x)
            if not again.recording.repeats(trace.recording):
                raise BadValueError(
                    "reading the inputs changed what the step does, but they are read ahead of "
                    "the steps. Make such changes between runs, or yield the value as an input"
                )
            trace.snapshot = again.snapshot
        return count, inputs

    def _entry(self, state: Flat, x: Flat) -> _Entry:
        entry = next((each for each in self._entries if each.trace.suits(state, x)), None)
        entry = entry or self._new_entry(Trace(self._frontend, self._step, state, x))
        others = [each for each in self._entries if each is not entry]
        alike = [each for each in others if each.trace.signature == entry.trace.signature]
        outdated = alike[_KEPT_FOR_A_SIGNATURE - 1 :]
        self._entries = [entry, *(each for each in others if each not in outdated)][:_KEPT_TRACES]
        return entry

    def _placed(self, entry: _Entry) -> PlacedProgram | None:
        """Its own, or that of an older trace with the same graph."""
        digest = entry.trace.recording.digest
        same = (e.placed for e in self._entries if e.placed and e.trace.recording.digest == digest)
        return entry.placed or next(same, None)

    def _new_entry(self, trace: Trace) -> _Entry:
        """What has changed may make little difference, or none, to an older trace."""
        if not trace.recording.runs_natively:
            return _Entry(trace, cpu_step_seconds=host_seconds(trace.recording.graph))
        older = [each for each in self._entries if each.trace.signature == trace.signature]
        alike = (e.native for e in older if e.native and e.native.serves(trace.recording))
        return _Entry(trace, next(alike, None), older[0].cpu_step_seconds if older else 0)

    def _is_for_its_framework(self, entry: _Entry, devices: DeviceSet) -> bool:
        if not entry.trace.recording.runs_natively:
            return False
        if entry.stays_on_cpu or devices.available()[0].info == registry.cpu_info():
            return True
        if isinstance(devices, Automatic):
            entry.stays_on_cpu = self._why_no_gpu(entry)
        return bool(entry.stays_on_cpu)

    def _why_no_gpu(self, entry: _Entry) -> str:
        try:
            placed = self._placed(entry)
            _ = placed or entry.trace.program
        except UnsupportedError as error:
            warn(f"{error}; going on with cpu")
            return str(error)
        is_timed = placed and placed.batches >= _BATCHES_TO_TIME and entry.cpu_step_seconds
        if placed and is_timed and placed.sizer.step_seconds > entry.cpu_step_seconds:
            return f"{placed.device.name} was slower"
        return ""

    def _cpu_seconds(self, entry: _Entry, run: Run) -> float:
        """What a GPU could save. Steps that are past count, as a sign of those to come."""
        left, each = max(0, (run.feed.steps or 0) - run.done), entry.cpu_step_seconds
        seconds = self._host_seconds + left * each
        if not entry.trace.recording.runs_natively:
            return seconds
        if each <= _LEAST_GPU_STEP_SECONDS:
            return 0
        return seconds * (1 - _LEAST_GPU_STEP_SECONDS / each) - _COMPILE_SECONDS


def loop_function(kind: type[Loop], module: str) -> Callable[..., Any]:
    """The `loop` of a front end's module."""

    def loop(
        step: Callable[[Any], Any],
        state: Any,
        steps: int,
        device: Wanted = "auto",
        *,
        check_finite: bool = True,
        progress: bool = True,
    ) -> Any:
        """Apply `step(state) -> state` so many times, and return the final state. See `Loop`."""
        check_callable(step, "step")
        if state is None:
            raise BadValueError("state is None; give a pytree of arrays, or () if there are none")
        options = {"check_finite": check_finite, "progress": progress}
        return kind(lambda now, _: (step(now), None), device, **options).run(state, steps)[0]

    loop.__module__, loop.__qualname__ = module, "loop"
    return loop


loop = loop_function(Loop, __name__)
