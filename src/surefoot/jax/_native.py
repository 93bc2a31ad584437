"""A step on the CPU, compiled by XLA."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from surefoot._loop.stepper import Stepper
from surefoot._util.arrays import HostArray

# One call takes this much of the inputs and gives this much of the outputs, however few of their
# rows are used. So one compiled loop serves any number of steps.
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

        def steps(count: Any, constants: Any, start: Any, xs: Any) -> Any:
            def step(i: Any, carry: Any) -> Any:
                now = [
                    dict(zip(changing, carry[0], strict=True)).get(n, a)
                    for n, a in enumerate(start)
                ]
                results = jax.core.eval_jaxpr(jaxpr, constants, *now, *(x[i] for x in xs))
                after = [jnp.asarray(results[n], state[n].dtype) for n in changing]
                stacks = zip(carry[1], results[len(state) :], strict=True)
                return after, [jax.lax.dynamic_update_index_in_dim(s, y, i, 0) for s, y in stacks]

            stacks = [jnp.zeros((rows, *shape), dtype) for shape, dtype in outputs]
            return jax.lax.fori_loop(0, count, step, ([start[n] for n in changing], stacks))

        self._cpu = jax.devices("cpu")[0]
        self._constants = jax.device_put(list(closed.consts), self._cpu)
        on_cpu = jax.sharding.SingleDeviceSharding(self._cpu)
        start = [jax.ShapeDtypeStruct(*spec, sharding=on_cpu) for spec in state]
        xs = [jax.ShapeDtypeStruct((rows, *shape), dtype, sharding=on_cpu) for shape, dtype in x]
        with jax.default_device(self._cpu):
            self._steps = jax.jit(steps).lower(np.int32(0), self._constants, start, xs).compile()

    def serves(self, recording: Any) -> bool:
        return bool(recording.is_identical(self._recording))

    def advance(
        self, state: Sequence[HostArray], steps: int, inputs: Sequence[HostArray]
    ) -> tuple[list[HostArray], list[HostArray]]:
        now, parts = jax.device_put(list(state), self._cpu), []
        for start in range(0, steps, self._rows):
            count = min(self._rows, steps - start)
            xs = [_with_rows(x[start : start + count], self._rows) for x in inputs]
            changed, stacks = self._steps(np.int32(count), self._constants, now, xs)
            for i, array in zip(self.changing, changed, strict=True):
                now[i] = array
            parts.append((count, stacks))
        after = [np.asarray(now[i]) if i in self.changing else a for i, a in enumerate(state)]
        rows = ([np.asarray(stack)[:count] for stack in stacks] for count, stacks in parts)
        return after, [np.concatenate(column) for column in zip(*rows, strict=True)]


def _with_rows(array: HostArray, rows: int) -> HostArray:
    if len(array) == rows:
        return array
    longer = np.zeros((rows, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer
