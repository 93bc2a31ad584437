"""Times a call the same way for surefoot and for its peers."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def _finish_gpu_work() -> None:
    torch = sys.modules.get("torch")
    if torch is not None:
        for runtime in (torch.cuda, torch.xpu):
            if runtime.is_initialized():
                runtime.synchronize()


def timed(call: Callable[[], _T], budget: float = 1.0, most: int = 25) -> tuple[float, _T]:
    """Median seconds and the last result, after one call to warm up.

    It repeats until `budget` seconds are spent, at least once and at most `most` times.
    """
    result = call()
    _finish_gpu_work()
    seconds: list[float] = []
    while sum(seconds) < budget and len(seconds) < most:
        started = time.perf_counter()
        result = call()
        _finish_gpu_work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), result


def timed_once(call: Callable[[], _T]) -> tuple[float, _T]:
    """The seconds and the result of a call that must not be warmed up, such as a first one."""
    _finish_gpu_work()
    started = time.perf_counter()
    result = call()
    _finish_gpu_work()
    return time.perf_counter() - started, result
