"""The search's shaders. Each variant is compiled when it is first needed."""

import functools

from surefoot._backends.gpu_common.protocol import RESCAN_THREADS, SCAN_THREADS
from surefoot._backends.wgpu.runtime import Pipeline, Runtime, read_wgsl
from surefoot._protocols.bounds import Precision
from surefoot._protocols.metrics import Measure


class Kernels:
    def __init__(self, runtime: Runtime, precision: Precision, measure: Measure) -> None:
        self._precision, self._measure = precision, measure
        # Finding one in the runtime's cache takes as long as launching it.
        self._pipeline = functools.cache(functools.partial(_pipeline, runtime))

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
        return self._pipeline((self._precision, passing, name), self._measure, **sizes)

    def _selecting(self, precision: Precision, name: str) -> Pipeline:
        return self._pipeline((precision, "threshold", name), Measure.PRODUCT)


def _pipeline(runtime: Runtime, files: tuple[str, ...], measure: Measure, **sizes: int) -> Pipeline:
    flags = {"MANHATTAN": measure is Measure.MANHATTAN, "CHEBYSHEV": measure is Measure.CHEBYSHEV}
    return runtime.pipeline(read_wgsl("shaders", "common", *files), {**flags, **sizes})
