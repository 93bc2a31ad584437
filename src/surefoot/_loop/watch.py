"""What a run tells its caller: a progress bar, a report, and a state that has turned non-finite."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from surefoot._arrays import HostArray
from surefoot._errors import SurefootError


@dataclass(frozen=True)
class LoopReport:
    """Where and how the last run took place."""

    device: str
    reason: str
    method: str
    steps: int
    """Those that it completed."""
    seconds: float


class NonFiniteError(SurefootError, FloatingPointError):
    """The state gained a NaN or an infinity within `steps`, which count from 0 in each run.

    `state` is the last finite one, and `outputs` are those of the steps that led to it.
    """

    steps: range
    state: Any
    outputs: Any


def non_finite_error(
    names: Sequence[str], steps: range, state: Any, outputs: Any
) -> NonFiniteError:
    when = f"step {steps[0]:,}" if len(steps) == 1 else f"steps {steps[0]:,} to {steps[-1]:,}"
    listed = ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)
    error = NonFiniteError(
        f"{listed} turned non-finite in {when}, counting from 0. The error's .state is the last "
        "finite one. An index out of range also gives NaN; check_finite=False goes on regardless"
    )
    error.steps, error.state, error.outputs = steps, state, outputs
    return error


def turned_non_finite(
    before: Sequence[HostArray], after: Sequence[HostArray], among: Iterable[int]
) -> list[int]:
    """An element that was not finite before, such as a best loss of infinity, does not count."""
    return [
        i
        for i in among
        if not np.isfinite(after[i]).all()
        and (np.isfinite(before[i]) > np.isfinite(after[i])).any()
    ]


def progress_bar(total: int | None, shown: bool) -> Any:
    """It appears after a second. A log file keeps every redraw, so it gets few."""
    from tqdm import tqdm

    live = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    return tqdm(
        total=total,
        unit=" steps",
        delay=1.0 if live else 10.0,
        mininterval=0.1 if live else 10.0,
        miniters=1,
        leave=not live,
        disable=not shown or sys.stderr is None,
    )
