"""The WGSL kernels of the float32 matrix product."""

import itertools
import warnings

import numpy as np

from surefoot._backends.gpu_common.product import SIDE, GpuMultiplier, Matrices, Shape
from surefoot._backends.wgpu.runtime import Buffer, Dispatch, Pipeline, Runtime, read_wgsl
from surefoot._protocols.backend import CompileError

_POISON = """
@group(0) @binding(0) var<storage, read_write> c: array<vec4<u32>>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) at: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    for (var i = at.x; i < arrayLength(&c); i += 256u * grid.x) {
        c[i] = vec4(0x7fc00000u);
    }
}
"""


def product_dispatch(
    runtime: Runtime, a: Matrices, b: Matrices, c: Matrices, shape: Shape
) -> Dispatch:
    """c = a b. c needs a buffer of its own, and the count must not exceed the runtime's grid."""
    count, rows, inner, columns = shape
    words = np.array([*a[1:], *b[1:], *c[1:], rows, columns, inner], np.uint32)
    return runtime.dispatch(
        product_pipeline(runtime, (a.column <= a.row, b.row < b.column)),
        [runtime.upload(words, uniform=True), a.buffer, b.buffer, c.buffer],
        (-(-columns // SIDE), -(-rows // SIDE), count),
    )


def product_pipeline(runtime: Runtime, along_inner: tuple[bool, bool]) -> Pipeline:
    """The variant for operands whose values are, or are not, adjacent along the inner dimension.

    Every variant is right for any strides, so another stands in for one that does not compile.
    """
    source = read_wgsl("", "product", "outer")
    errors: list[CompileError] = []
    for a, b in dict.fromkeys([along_inner, *itertools.product((True, False), repeat=2)]):
        try:
            pipeline = runtime.pipeline(source, {"A_ALONG_INNER": a, "B_ALONG_INNER": b})
        except CompileError as error:
            errors.append(error)
            continue
        if errors:
            message = f"a slower product kernel is used, as {errors[0]}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return pipeline
    raise errors[0]


class WgpuMultiplier(GpuMultiplier):
    _runtime: Runtime

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime, concurrent=runtime.adapter.type != "CPU")

    def _poison(self, target: Buffer) -> Dispatch:
        groups = min(-(-target.size // 4096), self._runtime.limits.grid)
        return self._runtime.dispatch(self._runtime.pipeline(_POISON), [target], (groups,))

    def _product(self, a: Matrices, b: Matrices, c: Matrices, shape: Shape) -> Dispatch:
        return product_dispatch(self._runtime, a, b, c, shape)
