"""Groups kernel launches into submissions that are too short for a driver's watchdog."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot._backends.gpu_common.protocol import Runtime, Step

_SIZES = "words tiles runs block first_slot slots stripes stripe first last tasks max_groups"
_INTEGERS = [*_SIZES.split(), "capacity", "k", "nonce"]
PARAMS = np.dtype([*((name, "u4") for name in _INTEGERS), ("caution", "f4")])


def run(runtime: Runtime, steps: Sequence[Step], params: np.dtype[Any] = PARAMS) -> None:
    """Submit the steps in order, as many at a time as their costs allow."""
    zeros = dict.fromkeys(params.names or (), 0)
    records = [tuple({**zeros, **step.params}.values()) for step in steps]
    launches = runtime.launches(steps, np.array(records, params))
    commands: list[object] = []
    cost = 0.0
    for step in steps:
        if commands and cost + step.cost > 1:
            runtime.submit(commands)
            commands, cost = [], 0.0
        commands.append(next(launches))
        cost += step.cost
    runtime.submit(commands)
