"""One wgpu adapter as a backend."""

import functools
from dataclasses import replace

import wgpu

from surefoot._backends.gpu_common.backend import GpuBackend
from surefoot._backends.gpu_common.float32_tree import tree_bytes
from surefoot._backends.gpu_common.speed import Rates, cached_rates
from surefoot._backends.gpu_common.tree import STEP_SECONDS, tree_rows
from surefoot._backends.host import TILE_ROWS
from surefoot._backends.wgpu.adapters import list_adapters
from surefoot._backends.wgpu.assigner import MOST_DIMS, WgpuAssigner
from surefoot._backends.wgpu.graph.function import WgslFunctions
from surefoot._backends.wgpu.kernels import Kernels
from surefoot._backends.wgpu.product import WgpuMultiplier
from surefoot._backends.wgpu.runtime import Runtime
from surefoot._backends.wgpu.tree import WgpuWalker
from surefoot._errors import DeviceUnavailableError
from surefoot._protocols.bounds import Precision
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Footprint, Limits
from surefoot._util.arrays import Array, HostArray, to_host

# In few dimensions, a pair takes the scan as long as so many words of a long row.
_WORDS_PER_PAIR = 8


class WgpuBackend(GpuBackend):
    """Tests may give a lower `binding_bytes` than the adapter's, and `rates` of their own."""

    runtime: Runtime

    def __init__(
        self, adapter_index: int, binding_bytes: int | None = None, rates: Rates | None = None
    ) -> None:
        adapters = list_adapters()
        if not 0 <= adapter_index < len(adapters):
            raise DeviceUnavailableError(
                f"there is no wgpu adapter {adapter_index}; wgpu finds {len(adapters)}"
            )
        runtime = Runtime(adapters[adapter_index])
        if binding_bytes is not None:
            runtime.limits = replace(runtime.limits, binding_bytes=binding_bytes)
        kernels = functools.partial(Kernels, runtime)
        discrete = runtime.adapter.type == "DiscreteGPU"
        super().__init__(runtime, kernels, lambda: rates or scan_rates(runtime), discrete)
        self._multiplier = WgpuMultiplier(runtime)
        self.walker = WgpuWalker(runtime, lambda: self._rate("float32", Measure.SQUARED))

    def limits(self, measure: Measure, dims: int) -> Limits:
        limits = super().limits(measure, dims)
        if not (fewest := tree_rows(dims)):
            return limits
        # A tree is not striped, so its leaves must fit in one binding.
        rows = self.runtime.limits.binding_bytes // (4 * (dims + 1) * TILE_ROWS) * TILE_ROWS
        pairs = self._rate("float32", Measure.SQUARED) * STEP_SECONDS / _WORDS_PER_PAIR
        return replace(limits, rows=min(limits.rows, rows), tree_rows=fewest, tree_step_pairs=pairs)

    def footprint(self, measure: Measure, dims: int, dtype: str) -> Footprint:
        return replace(super().footprint(measure, dims, dtype), tree=tree_bytes(dims))

    def assigner(
        self, rows: Array, weights: HostArray | None, measure: Measure
    ) -> WgpuAssigner | None:
        precisions = [scan.precision for scan in self.limits(measure, rows.shape[1]).scans]
        if not precisions or rows.shape[1] > MOST_DIMS:
            return None
        return WgpuAssigner(self.runtime, self.rates, precisions, to_host(rows), weights, measure)

    def multiplier(self) -> WgpuMultiplier:
        return self._multiplier

    def graphs(self) -> WgslFunctions:
        return WgslFunctions(self.runtime)


def scan_rates(runtime: Runtime) -> Rates:
    adapter = runtime.adapter
    # Shader Model 5 has no packed dot product, so int8 cannot win, and FXC compiles it very slowly.
    timed: list[Precision] = ["float32"] if adapter.shader_model_5 else ["int8", "float32"]
    identity = (adapter.model, adapter.driver, adapter.api, adapter.device_id, wgpu.__version__)
    return cached_rates(runtime, functools.partial(Kernels, runtime), timed, "wgpu", identity)
