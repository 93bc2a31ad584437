"""`DataParallel`.

The gradient and the update are traced as one step on the whole batch, and that graph is split among
the devices. So the result is one device's, whatever the step computes across the batch's rows.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from surefoot._devices.device import Device
from surefoot._devices.selection import Wanted, select
from surefoot._errors import DEVICE_FAILURES, BadTypeError, BadValueError
from surefoot._graph.interpreter import Interpreter
from surefoot._graph.numpy_library import NUMPY
from surefoot._loop.frontend import Captured, Flat, Frontend, starting_state
from surefoot._loop.host_update import HostUpdate, after_float64
from surefoot._loop.non_finite import non_finite_error, turned_non_finite
from surefoot._loop.placed import explain_float64
from surefoot._loop.program import Program, check_callable, trace
from surefoot._loop.shared_step import SharedStep, StepsLostError
from surefoot._loop.shares import BatchShares
from surefoot._protocols.ir import Graph, Spec
from surefoot._util.arrays import HostArray
from surefoot._util.eager import eager_methods
from surefoot._util.failures import warn
from surefoot._util.locks import Lock
from surefoot._util.progress import advance, progress_bar

_KEPT_PROGRAMS = 6
# The state comes back after so long, or once the batches that are kept meanwhile take so much.
CHECKPOINT_SECONDS = 0.5
_KEPT_BYTES = 256 << 20
# A large state comes back less often, at 1.6 GB/s each way (wgpu, H200).
_SECONDS_PER_STATE_BYTE = 40 / 1.6e9


@dataclass(frozen=True)
class ParallelReport:
    shares: dict[str, int]
    """The rows of the last batch that each device took."""
    lost: dict[str, str]
    """Each device that has failed, and how."""
    steps: int
    seconds: float


class _Traced(NamedTuple):
    program: Program
    """Its outputs are the pair (y, grads)."""
    step: SharedStep | HostUpdate
    y_structure: Any
    y_specs: list[Spec]


@eager_methods
class DataParallel:
    """Trains on several devices, each taking a share of every batch in step with its speed.

    gradient(state, batch) -> (grads, y) and update(state, grads) -> state are written for the whole
        batch, and give the results that they would on one device.
    device: a list of names, "all" for every real GPU, or "auto". If one fails, its share moves to
        the others with a warning, and it is tried again after a minute.
    """

    _frontend: ClassVar[Frontend] = Frontend()

    def __init__(
        self,
        gradient: Callable[[Any, Any], tuple[Any, Any]],
        update: Callable[[Any, Any], Any],
        device: Wanted = "all",
        *,
        check_finite: bool = True,
        progress: bool = True,
    ) -> None:
        check_callable(gradient, "gradient")
        check_callable(update, "update")

        def step(state: Any, batch: Any) -> tuple[Any, Any]:
            result = gradient(state, batch)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise BadTypeError("gradient must return a pair: (grads, y), or (grads, None)")
            grads, y = result
            return update(state, grads), (y, grads)

        self._step = step
        self._check_finite, self._progress = check_finite, progress
        self._devices = select(device, all_has_cpu=False, loops=True)
        self._devices.begin(math.inf)
        self._speeds: BatchShares[Device] = BatchShares()
        self._traces: list[_Traced] = []
        self._state: Flat | None = None
        self._lock = Lock()
        self.report: ParallelReport | None = None
        """Of the last run: `shares`, `lost`, `steps` and `seconds`."""

    def run(self, state: Any, batches: Any) -> tuple[Any, Any]:
        """Take a step for each batch. Return the final state, and each step's y, stacked.

        state: None goes on from where the last run ended.
        batches: a list or another iterable of batches, or a tuple, dict or array that holds them
            stacked along a first axis. A batch is a pytree of arrays with a row for each example.
        """
        with self._lock:
            started, frontend = time.perf_counter(), self._frontend
            run = _Run(starting_state(frontend, state, self._state), self._check_finite)
            each_batch, count = _each_batch(frontend, batches)
            try:
                with progress_bar(None, " steps", self._progress):
                    for done, batch in enumerate(run.watched(each_batch, batches), 1):
                        if not run.suits(batch):
                            run.finish()
                            run.start(self._traced(run.state, batch))
                        run.take(batch)
                        advance(done, count)
                run.finish()
            except BaseException:
                run.keep_finished_steps()
                raise
            finally:
                self._state, seconds = run.state, time.perf_counter() - started
                lost = {info.name: str(error) for info, error in self._devices.failures.items()}
                self.report = ParallelReport(run.shares, lost, len(run.ys), seconds)
            return run.results(frontend)

    def _traced(self, state: Flat, batch: Flat) -> _Traced:
        traced = next((each for each in self._traces if each.program.suits(state, batch)), None)
        if traced is None:
            traced = self._trace(state, batch)
            self._traces = [traced, *self._traces][:_KEPT_PROGRAMS]
        return traced

    def _trace(self, state: Flat, batch: Flat) -> _Traced:
        frontend, rows = self._frontend, batch.length()
        if not rows:
            raise BadValueError("a batch must have at least one row")
        program = trace(frontend, self._step, state, batch)
        outputs = program.graph.outputs
        leaves, structure = frontend.flatten(
            frontend.unflatten(program.output_structure, outputs)[0]
        )
        ys, grads = outputs[: len(leaves)], outputs[len(leaves) :]

        def share(graph: Graph, inputs: int) -> SharedStep:
            about_float64 = partial(explain_float64, program)
            return SharedStep(graph, inputs, rows, self._devices, self._speeds, about_float64)

        graph, inputs = replace(program.graph, outputs=ys), len(batch.arrays)
        wide = after_float64(graph)
        on_host = wide and wide.isdisjoint(grads)
        step = HostUpdate(graph, inputs, wide, share) if on_host else share(graph, inputs)
        return _Traced(program, step, structure, graph.specs(ys))


class _Run:
    """One call's progress. `state` and `ys` are those of the last checkpoint.

    The batches since then are kept, so that their steps can be taken again: on the other devices if
    one is lost, after an interrupt, and one at a time to find where a NaN arose.
    """

    def __init__(self, state: Flat, check_finite: bool) -> None:
        self.state, self._check_finite = state, check_finite
        self.ys: list[list[HostArray]] = []
        self.shares: dict[str, int] = {}
        self._traced: _Traced | None = None
        self._captured: list[HostArray] = []
        self._batches: list[list[HostArray]] = []
        self._taken: list[list[HostArray]] = []
        """The y of each of those batches whose step the devices have taken."""
        self._finished = 0
        """How many of them have had their step, at any attempt."""
        self._due = math.inf
        self._has_devices, self._is_started = True, False

    def watched(self, batches: Iterator[Flat], source: Any) -> Iterator[Flat]:
        """If their own code uses the model, that is brought up to date first, and read again."""
        while True:
            captured = self._traced.program.captured if self._traced else Captured()
            with captured.watching(source, lambda _: self.finish()):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def suits(self, batch: Flat) -> bool:
        traced = self._traced if self._is_started else None
        return traced is not None and traced.program.suits(self.state, batch, quickly=True)

    def start(self, traced: _Traced) -> None:
        if self._traced is not None and self._traced[2:] != traced[2:]:
            raise BadValueError("the gradient function's y changes its shape between batches")
        self._traced, self._captured = traced, traced.program.captured.read()
        self._is_started = True

    def take(self, batch: Flat) -> None:
        assert self._traced is not None
        keys = [stack[0] for stack in self._traced.program.captured.random_keys(1)]
        # Copied, as a loader may fill the same memory again.
        self._batches.append([np.array(array, order="C") for array in batch.arrays] + keys)
        kept = len(self._batches) * sum(array.nbytes for array in batch.arrays)
        self._catch_up(kept >= _KEPT_BYTES or time.monotonic() >= self._due)

    def finish(self) -> None:
        if self._traced is not None:
            try:
                self._catch_up(checkpoint=True)
            finally:
                self._is_started = False
                self._traced.step.end()

    def keep_finished_steps(self) -> None:
        """After any error. With no device left, the host takes them again."""
        if self._traced is None:
            return
        program, count = self._traced.program, len(self._traced.y_specs)
        with contextlib.suppress(*DEVICE_FAILURES):
            if self._has_devices:
                self.finish()
        self._traced.step.end()
        if steps := len(self._batches):
            interpreter = Interpreter(program.graph, NUMPY)
            for batch in self._batches:
                with NUMPY.in_use():
                    after, outputs = interpreter.step(self.state.arrays + self._captured, batch)
                self._taken = [list(map(NUMPY.download, outputs[:count]))]
                self._checkpoint(program, list(map(NUMPY.download, after)))
            warn(f"no device is left, so the CPU repeated the {steps:,} steps since the checkpoint")

    def results(self, frontend: Frontend) -> tuple[Any, Any]:
        if self._traced is None or not self.ys:
            return self.state.to_pytree(frontend), None
        leaves = [frontend.from_host(np.stack(column)) for column in zip(*self.ys, strict=True)]
        return self.state.to_pytree(frontend), frontend.unflatten(self._traced.y_structure, leaves)

    def _catch_up(self, checkpoint: bool) -> None:
        assert self._traced is not None
        program, step = self._traced[:2]
        singly = False
        while len(self._taken) < len(self._batches) or (checkpoint and self._batches):
            try:
                if not self._taken:
                    self._begin(step)
                checked = step.is_checked
                if len(self._taken) < len(self._batches):
                    self._taken.append(step.step(self._batches[len(self._taken)]))
                    self._finished = max(self._finished, len(self._taken))
                if singly or checked or (checkpoint and len(self._taken) == len(self._batches)):
                    singly |= not self._checkpoint(program, step.state())
            except StepsLostError:
                self._taken = []
            except BaseException as error:
                self._batches, self._taken = self._batches[: self._finished], []
                self._has_devices = not isinstance(error, DEVICE_FAILURES)
                step.end()
                raise

    def _begin(self, step: SharedStep | HostUpdate) -> None:
        state = self.state.arrays + self._captured
        step.begin(state)
        self.shares = {device.name: len(rows) for device, rows in step.split.items()}
        transfers = _SECONDS_PER_STATE_BYTE * sum(array.nbytes for array in state)
        self._due = time.monotonic() + max(CHECKPOINT_SECONDS, transfers)

    def _checkpoint(self, program: Program, after: list[HostArray]) -> bool:
        """Returns False, keeping nothing, if one of several steps made the state non-finite."""
        taken, self._taken, self._due = self._taken, [], math.inf
        watched = program.graph.changing if self._check_finite else []
        if non_finite := turned_non_finite(self.state.arrays + self._captured, after, watched):
            if len(taken) > 1:
                return False
            self._batches, self._finished = [], 0
            names, done = [program.state_names[i] for i in non_finite], len(self.ys)
            raise non_finite_error(names, range(done, done + 1), *self.results(program.frontend))
        count, steps = len(self.state.arrays), len(taken)
        state, ys = self.state.with_arrays(after[:count]), self.ys + taken
        left = self._batches[steps:], self._finished - steps
        program.captured.write(after[count:])
        # In one statement with no call, which an interrupt cannot divide.
        self.state, self._captured, self.ys, (self._batches, self._finished) = (
            state,
            after[count:],
            ys,
            left,
        )
        return True


def _each_batch(frontend: Frontend, batches: Any) -> tuple[Iterator[Flat], int | None]:
    if isinstance(batches, tuple | dict) or hasattr(batches, "shape"):
        stacked = Flat.of(frontend, batches, "batches")
        count = stacked.length() or 0
        return map(stacked.at, range(count)), count
    if not isinstance(batches, Iterable):
        raise BadTypeError(f"batches must be an iterable or stacked arrays, not {batches!r}")
    try:
        total = len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a loader over a stream
        total = None
    return (Flat.of(frontend, batch, "batch") for batch in batches), total
