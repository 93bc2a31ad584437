"""A forked child cannot use a compute runtime that its parent had started.

On NVIDIA's cards OpenCL and CUDA are one runtime, so starting either rules out both.
"""

import os
import sys

_opencl_started_in: int | None = None


def note_opencl() -> None:
    global _opencl_started_in
    _opencl_started_in = _opencl_started_in or os.getpid()


def inherited_a_runtime() -> bool:
    runtimes = (sys.modules.get("torch.cuda"), sys.modules.get("torch.xpu"))
    by_torch = any(getattr(runtime, "_is_in_bad_fork", bool)() for runtime in runtimes)
    return by_torch or _opencl_started_in not in (None, os.getpid())
