"""wgpu's `KernelBenchmarks`."""

import time
from typing import Any

from surefoot._backends.gpu_common.benchmarks import product as product


def step(backend: Any, runner: Any) -> None:
    for commands, _ in runner.submissions(1):
        backend.runtime.submit(commands)
    backend.runtime.wait()


def delay(backend: Any, seconds: float) -> None:
    """At wgpu's own queue, so that the submissions of downloads are delayed too."""
    runtime = backend.runtime

    def enqueue(*arguments: Any) -> Any:
        time.sleep(seconds)
        return type(runtime)._enqueue(runtime, *arguments)

    vars(runtime).pop("_enqueue", None)
    if seconds:
        runtime._enqueue = enqueue
