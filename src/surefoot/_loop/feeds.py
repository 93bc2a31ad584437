"""A run's inputs, from stacked arrays or an iterable, and the outputs that it gathers."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from surefoot._errors import BadTypeError, BadValueError, ResultTooLargeError
from surefoot._loop.frontend import Captured, Flat, FlatStep, Frontend
from surefoot._protocols.ir import Spec
from surefoot._util.arrays import HostArray, aligned_empty
from surefoot._util.validation import as_integer

_KEYS_AT_ONCE = 1 << 20
# An item takes a kilobyte, however small its arrays, and a slow loader should still show progress.
_MOST_ITEMS_AHEAD, _MOST_READING_SECONDS = 1 << 12, 1.0


class Feed(ABC):
    """Steps' inputs stay in it until they are dropped, so that a failed batch can be repeated."""

    steps: int | None
    """How many there will be, if that is known."""
    runs_user_code = False
    captured = Captured()
    """Those of the step, which the inputs' own code must leave alone."""

    @abstractmethod
    def next_x(self) -> Flat | None:
        """The next step's, or None if no step is left."""

    @abstractmethod
    def peek(self, most: int) -> tuple[int, list[HostArray]]:
        """The count and the stacked inputs of the next steps, which all have the same shapes."""

    @abstractmethod
    def drop(self, count: int) -> None: ...

    def example(self) -> Flat | None:
        """An x to trace a run of no steps with, for the shapes of its outputs."""
        return None


def feed_of(frontend: Frontend, inputs: Any, steps: int | None) -> Feed:
    if inputs is None and isinstance(steps, Iterable) and getattr(steps, "ndim", 1):
        raise BadTypeError(
            f"steps must be an integer, not a {type(steps).__name__}; pass batches as inputs="
        )
    if steps is not None and (steps := as_integer(steps, "steps")) < 0:
        raise BadValueError(f"steps must be at least 0, not {steps}")
    is_array = hasattr(inputs, "dtype") or hasattr(inputs, "__array__")
    if isinstance(inputs, Iterable) and not is_array and not isinstance(inputs, str | bytes):
        leaves, _ = frontend.flatten(inputs)
        if len(leaves) == 1 and leaves[0][1] is inputs:  # so it is no pytree
            return _Iterated(frontend, inputs, steps)
    return Stacked(Flat.of(frontend, inputs, "inputs"), steps)


class Stacked(Feed):
    steps: int

    def __init__(self, inputs: Flat, steps: int | None) -> None:
        length = inputs.length()
        if steps is None and (steps := length) is None:
            raise BadValueError("give the number of steps, or inputs to count them by")
        if length not in (None, steps):
            raise BadValueError(
                f"the inputs have a leading axis of {length:,}, but steps is {steps:,}"
            )
        self.steps, self._inputs, self._done = steps, inputs, 0

    def next_x(self) -> Flat | None:
        return self._inputs.at(self._done) if self._done < self.steps else None

    def peek(self, most: int) -> tuple[int, list[HostArray]]:
        count = min(most, self.steps - self._done)
        return count, self._inputs.at(slice(self._done, self._done + count)).arrays

    def drop(self, count: int) -> None:
        self._done += count

    def example(self) -> Flat:
        inputs = self._inputs
        return inputs.with_arrays([np.zeros(a.shape[1:], a.dtype) for a in inputs.arrays])


class _ReadAheadError(BadValueError):
    pass


def _refuse_use(name: str) -> None:
    raise _ReadAheadError(
        f"the iterable of inputs uses {name}, but it is read ahead of the steps. Do that between "
        "runs: run(None, steps, iterator) takes so many items, and reads the first before any step"
    )


class _Iterated(Feed):
    """If the iterable raises, the steps that it gave before are taken first."""

    runs_user_code = True

    def __init__(self, frontend: Frontend, items: Iterable[Any], steps: int | None) -> None:
        self.steps = steps
        try:
            length = len(items) if isinstance(items, Sized) else None
        except TypeError:  # a loader over a stream
            length = None
        if steps is None:
            self.steps = length
        self._source, self._items = items, self._each(frontend, items, steps)
        self._ahead: list[Flat] = []
        self._error: Exception | None = None

    @staticmethod
    def _each(frontend: Frontend, items: Iterable[Any], steps: int | None) -> Iterator[Flat]:
        count = 0
        for item in itertools.islice(items, steps):
            x, count = Flat.of(frontend, item, "input"), count + 1
            yield x.with_arrays([np.array(array) for array in x.arrays])  # it may reuse its own
        if steps is not None and count < steps:
            raise BadValueError(
                f"the inputs ended after {count:,} steps, but steps is {steps:,}. "
                "run(None, ...) goes on from there"
            )

    def _read(self) -> bool:
        try:
            with self.captured.watching(self._source, _refuse_use):
                item = next(self._items, None)
        except _ReadAheadError:
            raise
        except Exception as error:
            self._error = error
            return False
        if item is not None:
            self._ahead.append(item)
        return item is not None

    def next_x(self) -> Flat | None:
        if self._ahead or self._read():
            return self._ahead[0]
        if self._error is not None:
            raise self._error
        return None

    def peek(self, most: int) -> tuple[int, list[HostArray]]:
        ahead, signature, count = self._ahead, self._ahead[0].signature, 1
        most, end = min(most, _MOST_ITEMS_AHEAD), time.monotonic() + _MOST_READING_SECONDS
        while count < most and (count < len(ahead) or (time.monotonic() < end and self._read())):
            if ahead[count].signature != signature:
                break
            count += 1
        columns = zip(*(x.arrays for x in ahead[:count]), strict=True)
        return count, [np.stack(column) for column in columns]

    def drop(self, count: int) -> None:
        del self._ahead[:count]


class RandomKeys:
    """Each step's key is the next draw of the framework's generator, however steps are batched.

    They come from a copy of it, as an iterable that is read ahead may draw from the generator too.
    """

    def __init__(self, captured: Captured) -> None:
        self._draw, self._generator = captured.random_keys, captured.copy_of_generator()
        (self._ahead,) = self._draw(0)
        self._dropped = 0

    def peek(self, count: int) -> HostArray:
        more = self._draw(max(0, count - len(self._ahead)), self._generator)
        self._ahead = np.concatenate([self._ahead, *more])
        return self._ahead[:count]

    def drop(self, count: int) -> None:
        self._ahead, self._dropped = self._ahead[count:], self._dropped + count

    def close(self) -> None:
        """Moves the generator itself past the keys that were used."""
        for start in range(0, self._dropped, _KEYS_AT_ONCE):
            self._draw(min(_KEYS_AT_ONCE, self._dropped - start))


class Outputs:
    """Each step's y. An array whose shape differs among steps is given as a list."""

    def __init__(self, step: FlatStep, specs: Sequence[Spec], steps: int | None) -> None:
        """With `steps`, all have these specs, and their memory is set aside now."""
        self._step, self._specs, self._reserved = step, specs, steps is not None
        try:
            self._parts = [[aligned_empty((steps or 0, *s.shape), s.dtype)] for s in specs]
        except (MemoryError, ValueError):
            raise ResultTooLargeError(
                f"the outputs of {steps:,} steps do not fit in memory"
            ) from None

    def expect(self, step: FlatStep, specs: Sequence[Spec]) -> None:
        """The next steps are of this trace."""
        self._specs = specs
        if step.output_structure != self._step.output_structure:
            raise BadValueError(
                f"the step's output was {self._step.output_structure}, but for other inputs it "
                f"is {step.output_structure}"
            )

    def room(self, start: int, count: int) -> list[HostArray]:
        """Arrays for the outputs of these steps, which count once they are kept."""
        if self._reserved:
            return [parts[0][start : start + count] for parts in self._parts]
        return [np.empty((count, *shape), dtype) for shape, dtype in self._specs]

    def keep(self, arrays: Sequence[HostArray]) -> None:
        if not self._reserved:
            for parts, array in zip(self._parts, arrays, strict=True):
                parts.append(array)

    def first(self) -> Any:
        frontend = self._step.frontend
        leaves = [frontend.from_host(parts[0][0, ...]) for parts in self._parts]
        return frontend.unflatten(self._step.output_structure, leaves)

    def to_pytree(self, steps: int) -> Any:
        frontend, leaves = self._step.frontend, []
        for parts in self._parts:
            if len({part.shape[1:] for part in parts}) > 1:
                rows = [part[i, ...] for part in parts for i in range(len(part))]
                leaves.append([frontend.from_host(row) for row in rows[:steps]])
            else:
                whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
                leaves.append(frontend.from_host(whole[:steps]))
        return frontend.unflatten(self._step.output_structure, leaves)
