"""Launches the walk through a k-d tree: a `gpu_common.float32_tree.Walker`."""

from collections.abc import Callable

import numpy as np

from surefoot._backends.gpu_common import submissions
from surefoot._backends.gpu_common.float32_tree import HEADS, HIGHEST_KEY, Job, Sent
from surefoot._backends.gpu_common.protocol import Step
from surefoot._backends.gpu_common.tree import WALK_CONSTANTS, WALK_THREADS, WORST_CASE
from surefoot._backends.wgpu.runtime import Pipeline, Runtime, read_wgsl
from surefoot._protocols.metrics import Measure
from surefoot._protocols.pruning import LEAF_ROWS
from surefoot._util.arrays import HostArray

_FIELDS = "first count rows top root listing tagged inside most_steps nonce"
PARAMS = np.dtype({"names": _FIELDS.split(), "formats": ["u4"] * 10, "itemsize": 64})
# A walk reads a value in about the time that the scan takes for so many.
_SCANNED_PER_VALUE = 16
_SUBMISSION_SECONDS = 0.04


def walk_kernel(runtime: Runtime, dims: int, measure: Measure) -> Pipeline:
    flags = {
        each.name: measure is each
        for each in (Measure.PRODUCT, Measure.MANHATTAN, Measure.CHEBYSHEV)
    }
    constants = {
        **WALK_CONSTANTS,
        **flags,
        "DIMS": dims,
        "HEADS": HEADS,
        "HIGHEST_KEY": HIGHEST_KEY,
    }
    return runtime.pipeline(read_wgsl("shaders", "tree"), constants)


class WgpuWalker:
    def __init__(self, runtime: Runtime, rate: Callable[[], float]) -> None:
        """`rate` gives that of the float32 scan."""
        self._runtime, self._rate = runtime, rate
        self.buffer, self.write = runtime.buffer, runtime.write

    def walk(self, tree: Sent, job: Job, block: HostArray) -> None:
        runtime, count, words = self._runtime, job.queries, job.words(block)
        kernel = walk_kernel(runtime, job.dims, tree.measure)
        buffers = {
            "leaves": tree.leaves,
            "nodes": tree.nodes,
            "tags": tree.tags or tree.nodes,
            "points": runtime.upload(job.points(block)),
            "asks": runtime.upload(job.asks(block)),
            "words": runtime.buffer(words.nbytes),
        }
        params = {
            **tree.params(),
            "count": count,
            "listing": job.listed > 0,
            "tagged": tree.tags is not None,
            "inside": job.inside,
            "most_steps": job.most_steps,
            "nonce": job.nonce,
        }
        values = WALK_THREADS * job.most_steps * LEAF_ROWS * job.dims
        cost = _SCANNED_PER_VALUE * values / (self._rate() * _SUBMISSION_SECONDS * WORST_CASE)
        groups, most = -(-count // WALK_THREADS), min(max(1, int(1 / cost)), runtime.limits.grid)
        steps = []
        for first in range(0, groups, most):
            some, own = min(most, groups - first), {**params, "first": first * WALK_THREADS}
            steps.append(Step(kernel, buffers, own, (some,), some * cost))
        submissions.run(runtime, steps, PARAMS)
        runtime.read(buffers["words"], words.view(np.uint8))
