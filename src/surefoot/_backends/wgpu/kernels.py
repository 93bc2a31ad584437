"""The search's shaders. Each variant is compiled when it is first needed."""

from dataclasses import dataclass

from surefoot._backends.gpu_common.protocol import RESCAN_THREADS, SCAN_THREADS
from surefoot._backends.wgpu.runtime import Pipeline, Runtime, read_wgsl
from surefoot._protocols.bounds import Precision
from surefoot._protocols.metrics import Measure


@dataclass(frozen=True)
class Kernels:
    _runtime: Runtime
    _precision: Precision
    _measure: Measure

    def scan(self, block: int, filtered: bool = False) -> Pipeline:
        return self._scoring("scan", filtered, THREADS=SCAN_THREADS, BLOCK=block)

    def list_groups(self) -> Pipeline:
        return self._selecting(self._precision, "list_groups")

    def rescan(self, filtered: bool = False) -> Pipeline:
        return self._scoring("rescan", filtered, THREADS=RESCAN_THREADS)

    def list_rows(self) -> Pipeline:
        return self._selecting("float32", "list_rows")  # it reads no codes

    def _scoring(self, name: str, filtered: bool, **sizes: int) -> Pipeline:
        passing = "filtered" if filtered else "unfiltered"
        source = read_wgsl("shaders", "common", self._precision, passing, name)
        return self._runtime.pipeline(source, {**_flags(self._measure), **sizes})

    def _selecting(self, precision: Precision, name: str) -> Pipeline:
        source = read_wgsl("shaders", "common", precision, "threshold", name)
        return self._runtime.pipeline(source, _flags(Measure.PRODUCT))


def _flags(measure: Measure) -> dict[str, bool]:
    return {"MANHATTAN": measure is Measure.MANHATTAN, "CHEBYSHEV": measure is Measure.CHEBYSHEV}
