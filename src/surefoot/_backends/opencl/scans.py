"""Chooses each search's scan, compiles it, and has it pass its known-answer test first."""

from collections.abc import Mapping

from surefoot._backends.opencl import known_answer, sources
from surefoot._backends.opencl.card import Card
from surefoot._backends.opencl.micro_kernels import (
    FLOAT32,
    PORTABLE,
    MicroKernel,
    ScanShape,
    micro_kernel_for,
    nvidia_capability,
)
from surefoot._backends.opencl.runtime import Kernel
from surefoot._backends.opencl.scan import ScanKernel
from surefoot._backends.opencl.sources import Extra
from surefoot._protocols.backend import CompileError
from surefoot._protocols.bounds import Precision
from surefoot._protocols.metrics import Measure
from surefoot._util.failures import warn
from surefoot._util.locks import Lock

MANY_QUERIES = 1 << 30


class Scans:
    """Thread-safe. `micro_kernel` is for int8, and is the device's own unless one is given."""

    def __init__(self, card: Card, micro_kernel: MicroKernel | None = None) -> None:
        self._card = card
        device = card.runtime.device
        self.micro_kernel = micro_kernel or micro_kernel_for(device, self._has_eight_lanes)
        self.fallback: str | None = None
        """Why the portable micro-kernel has taken the place of the vendor's."""
        self._unsaid: list[str] = []
        self._dp4a = nvidia_capability(device) >= (6, 1)
        self._proven: dict[tuple[str, ScanShape, Measure, int], ScanKernel] = {}
        self._lock = Lock()

    def scan(
        self,
        precision: Precision,
        measure: Measure,
        chunks: int,
        queries: int,
        extras: int = 0,
    ) -> ScanKernel:
        """Raises CompileError if even the portable kernel does not compile or pass."""
        measure = sources.scanned_measure(measure)
        with self._lock:
            micro_kernel = self.micro_kernel if precision == "int8" else FLOAT32
            shape = _shape_for(micro_kernel, chunks, queries)
            key = (micro_kernel.name, shape, measure, extras)
            if key not in self._proven:
                try:
                    self._proven[key] = self._prove(micro_kernel, shape, precision, measure, extras)
                except CompileError as error:
                    if micro_kernel in (PORTABLE, FLOAT32):
                        raise
                    self.micro_kernel = PORTABLE
                    self.fallback = f"the {micro_kernel.name} micro-kernel is not used, as {error}"
                    self._unsaid.append(self.fallback)
                    return self.scan(precision, measure, chunks, queries, extras)
            return self._proven[key]

    def selection(
        self, precision: Precision, measure: Measure, extras: int = 0
    ) -> Mapping[str, Kernel]:
        program = sources.selecting(precision, sources.scanned_measure(measure), self._dp4a, extras)
        return self._card.compiler.build(program)

    def warn_of_fallback(self) -> None:
        """Once, and from a search: the failure itself may have come in a background thread."""
        if self._unsaid:
            with self._lock:
                unsaid, self._unsaid = self._unsaid, []
            for fallback in unsaid:
                warn(f"{fallback}; searches stay exact on the portable one, but are slower")

    def _prove(
        self,
        micro_kernel: MicroKernel,
        shape: ScanShape,
        precision: Precision,
        measure: Measure,
        extras: int,
    ) -> ScanKernel:
        card = self._card
        program = sources.scanning(micro_kernel, shape, precision, measure, self._dp4a, extras)
        scan = ScanKernel(card, card.compiler.build(program)["scan"], micro_kernel, shape)
        sides = (True, False) if extras & Extra.FILTERED else (None,)
        listed = bool(extras & Extra.LISTED)
        tests = (known_answer.passes(scan, precision, measure, side, listed) for side in sides)
        if not all(tests):
            raise CompileError(f"it fails its known-answer test on {card.runtime.name}")
        return scan

    def _has_eight_lanes(self) -> bool:
        try:
            self._card.compiler.build(sources.eight_lanes())
        except CompileError:
            return False
        return True


def _shape_for(micro_kernel: MicroKernel, chunks: int, queries: int) -> ScanShape:
    few = micro_kernel.few
    if few and queries <= 2 * few.query_blocks * micro_kernel.block_queries:
        return few
    shape = next(s for s in micro_kernel.shapes if not 0 < s.held_chunks < chunks)
    return shape._replace(held_chunks=chunks) if shape.held_chunks else shape
