"""One call of `Loop.run`: how far it has come, and its batches of steps."""

import time
from collections.abc import Sequence

from surefoot._loop.feeds import Feed, Outputs, RandomKeys
from surefoot._loop.frontend import Captured, Flat
from surefoot._loop.non_finite import turned_non_finite
from surefoot._loop.program import Trace
from surefoot._loop.stepper import Stepper
from surefoot._util.arrays import HostArray
from surefoot._util.timing import SUBMISSION_SECONDS

# The state comes back after each batch of steps. That moves the progress bar, shows a NaN, and is
# what a lost device or an interrupt falls back to.
_BATCH_SECONDS = 0.5
# Of inputs and outputs. More for a large state, which a CNN gains 30% by (Vulkan, H200), but within
# the 128 MiB that any adapter can bind.
_BATCH_BYTES, _MOST_BATCH_BYTES = 32 << 20, 96 << 20
_BATCH_STEPS = 1 << 30
# A large state comes back less often, at a download rate of 1.6 GB/s (wgpu, H200).
_SECONDS_PER_STATE_BYTE = 20 / 1.6e9


class Run:
    """`state` and `captured` are always the finite ones after `done` steps."""

    def __init__(
        self, state: Flat, captured: list[HostArray], feed: Feed, check_finite: bool
    ) -> None:
        """`captured` are the last run's arrays, which are not sent again if they still hold."""
        self.state, self.captured, self.feed = state, captured, feed
        self.done = 0
        self.outputs: Outputs | None = None
        self.non_finite: list[str] = []
        """The arrays that turned non-finite, in one of the steps `bad_steps`."""
        self.bad_steps = range(0)
        self._check_finite = check_finite
        self._source = Captured()
        self._keys: RandomKeys | None = None

    def use(self, trace: Trace, captured: Captured) -> None:
        """Go on with this trace. `captured` are those of its arrays that the stepper takes."""
        if self.outputs is None:
            steps = None if self.feed.runs_user_code else self.feed.steps
            self.outputs = Outputs(trace.step, trace.outputs, steps)
        self.outputs.expect(trace.step, trace.outputs)
        self.feed.captured = trace.recording.captured
        if captured is not self._source:
            self._write_back()
            self._source, self.captured = captured, captured.read(self.captured)
        if captured.draws and self._keys is None:
            self._keys = RandomKeys(captured)

    def close(self) -> None:
        self._write_back()
        if self._keys is not None:
            self._keys.close()

    def _write_back(self) -> None:
        self._source.write(self.captured[: len(self._source.names)])

    def batch_steps(self, trace: Trace, stepper: Stepper | None) -> int:
        """The most that the next batch should have."""
        if stepper is None or stepper.unchecked:
            return 1
        arrays = self.state.arrays + self.captured
        state_bytes = sum(arrays[i].nbytes for i in stepper.changing)
        seconds = max(_BATCH_SECONDS, state_bytes * _SECONDS_PER_STATE_BYTE)
        # Until a batch has been long enough to time, the next is a single submission.
        count = stepper.sizer.steps_in(seconds if stepper.timed else SUBMISSION_SECONDS)
        streamed = min(_MOST_BATCH_BYTES, max(_BATCH_BYTES, 8 * state_bytes))
        return min(count, max(1, streamed // (4 * trace.words)) if trace.words else _BATCH_STEPS)

    def take_batch(self, stepper: Stepper, count: int, inputs: list[HostArray]) -> float:
        """Returns the seconds that it took. `inputs` may have rows to spare."""
        if not count:
            return 0
        keys = self._keys if self._source.draws else None
        if keys is not None:
            inputs = [*inputs, keys.peek(count)]
        start, started, checked = self.done, time.perf_counter(), stepper.unchecked
        try:
            if non_finite := self._take(stepper, count, inputs):
                self._bisect(stepper, count, inputs, non_finite)
        finally:
            self.feed.drop(self.done - start)
            if keys is not None:
                keys.drop(self.done - start)
        elapsed = time.perf_counter() - started
        stepper.sizer.observe(count, elapsed)
        stepper.timed |= not checked and elapsed > SUBMISSION_SECONDS / 2
        stepper.batches += not checked
        return elapsed

    def _take(self, stepper: Stepper, count: int, inputs: Sequence[HostArray]) -> list[str]:
        """Keeps the steps' results, unless some arrays turn non-finite, which it then names."""
        before, own = self.state.arrays + self.captured, len(self.state.arrays)
        assert self.outputs is not None
        outputs = self.outputs.room(self.done, count)
        after = stepper.advance(before, count, [x[:count] for x in inputs], outputs)
        if bad := turned_non_finite(before, after, stepper.changing if self._check_finite else ()):
            names = [*self.state.names, *self._source.names]
            return [names[i] for i in bad]
        self.outputs.keep(outputs)
        state = self.state.with_arrays(after[:own])
        self.state, self.captured, self.done = state, after[own:], self.done + count
        return []

    def _bisect(
        self, stepper: Stepper, count: int, inputs: Sequence[HostArray], non_finite: list[str]
    ) -> None:
        """Finds the step by halving. If it does not happen again, the whole range stands."""
        start, end, before = self.done, self.done + count, (self.state, self.captured)
        whole = non_finite, range(start, end)
        while self.done < end:
            count = max(1, (end - self.done) // 2)
            if non_finite := self._take(stepper, count, [x[self.done - start :] for x in inputs]):
                end = self.done + count
                if count == 1:
                    self.non_finite, self.bad_steps = non_finite, range(self.done, end)
                    return
        self.done, (self.state, self.captured) = start, before
        self.non_finite, self.bad_steps = whole
