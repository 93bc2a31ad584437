"""A step on the CPU, compiled by XLA."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from surefoot._loop.stepper import Arrays, Stepper
from surefoot._util.arrays import HostArray, aligned_empty

# One call has buffers of this size for its inputs and outputs, however few of their rows are used.
# So one compiled loop serves any number of steps.
_WORDS_PER_CALL = 1 << 18


class Compiled(Stepper):
    method = "compiled by XLA"

    def __init__(self, recording: Any, closed: Any) -> None:
        jaxpr, state, x = closed.jaxpr, recording.step.state.specs, recording.step.x.specs
        changing = [i for i in range(len(state)) if jaxpr.outvars[i] is not jaxpr.invars[i]]
        super().__init__(changing)
        self._recording = recording
        outputs = recording.results[len(state) :]
        words = sum(math.prod(spec.shape) for spec in (*x, *outputs))
        rows = self._rows = max(1, _WORDS_PER_CALL // words) if words else 1 << 30

        def steps(count: Any, constants: Any, start: Any, xs: Any, stacks: Any) -> Any:
            def step(i: Any, carry: Any) -> Any:
                now = [
                    dict(zip(changing, carry[0], strict=True)).get(n, a)
                    for n, a in enumerate(start)
                ]
                results = jax.core.eval_jaxpr(jaxpr, constants, *now, *(x[i] for x in xs))
                after = [jnp.asarray(results[n], state[n].dtype) for n in changing]
                stacks = zip(carry[1], results[len(state) :], strict=True)
                return after, [jax.lax.dynamic_update_index_in_dim(s, y, i, 0) for s, y in stacks]

            return jax.lax.fori_loop(0, count, step, ([start[n] for n in changing], stacks))

        self._cpu = jax.devices("cpu")[0]
        self._constants = jax.device_put(list(closed.consts), self._cpu)
        on_cpu = jax.sharding.SingleDeviceSharding(self._cpu)
        start = [jax.ShapeDtypeStruct(*spec, sharding=on_cpu) for spec in state]
        xs, ys = (
            [jax.ShapeDtypeStruct((rows, *shape), dtype, sharding=on_cpu) for shape, dtype in specs]
            for specs in (x, outputs)
        )
        with jax.default_device(self._cpu):
            function = jax.jit(steps, donate_argnums=4)
            self._steps = function.lower(np.int32(0), self._constants, start, xs, ys).compile()
        self._xs = [aligned_empty(each.shape, each.dtype) for each in xs]
        self._stacks: list[Any] | None = None

    def serves(self, recording: Any) -> bool:
        return bool(recording.is_identical(self._recording))

    def advance(
        self, state: Arrays, steps: int, inputs: Arrays, outputs: Arrays
    ) -> list[HostArray]:
        now, stacks, self._stacks = list(state), self._stacks, None
        if steps > self._rows:  # so that what does not change is not copied for each call
            now = jax.device_put(now, self._cpu)
        if stacks is None:
            empty = (np.empty((self._rows, *y.shape[1:]), y.dtype) for y in outputs)
            stacks = [jax.device_put(each, self._cpu).copy() for each in empty]
        for start in range(0, steps, self._rows):
            count = min(self._rows, steps - start)
            xs = [x[start : start + count] for x in inputs]
            xs = xs if count == self._rows else list(map(_filled, self._xs, xs))
            changed, stacks = self._steps(np.int32(count), self._constants, now, xs, stacks)
            for i, array in zip(self.changing, changed, strict=True):
                now[i] = array
            for y, stack in zip(outputs, stacks, strict=True):
                y[start : start + count] = np.asarray(stack)[:count]
        self._stacks = stacks
        return [np.asarray(now[i]) if i in self.changing else a for i, a in enumerate(state)]


def _filled(buffer: HostArray, rows: HostArray) -> HostArray:
    buffer[: len(rows)] = rows
    return buffer
