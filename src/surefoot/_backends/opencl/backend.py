"""One OpenCL device as a backend."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from surefoot._backends.gpu_common.assigner import CardAssigner
from surefoot._backends.gpu_common.float32_tree import tree_bytes
from surefoot._backends.gpu_common.tree import tree_rows
from surefoot._backends.opencl import sources, tree
from surefoot._backends.opencl.assigner import ATOMICS, OpenCLAssignment
from surefoot._backends.opencl.card import SLACK_BYTES, Card, CardArray, Scratch
from surefoot._backends.opencl.host_store import HostRankedStore
from surefoot._backends.opencl.micro_kernels import PORTABLE, MicroKernel
from surefoot._backends.opencl.product import OpenCLMultiplier
from surefoot._backends.opencl.pruned import PrunableCardStore
from surefoot._backends.opencl.ranking import FLOAT64_COST
from surefoot._backends.opencl.scan import MOST_INT8_DIMS
from surefoot._backends.opencl.scans import MANY_QUERIES, Scans
from surefoot._backends.opencl.shortlists import CANARIES
from surefoot._backends.opencl.sources import CHUNK_WORDS, TILE, Variant, chunks_of
from surefoot._backends.opencl.store import CardStore
from surefoot._errors import DeviceUnavailableError
from surefoot._protocols.backend import CompileError
from surefoot._protocols.metrics import Measure, reproduces_formula
from surefoot._protocols.search import Footprint, Limits, Scan, Store
from surefoot._util.arrays import Array, HostArray, join_exactly, to_host
from surefoot._util.locks import Lock

# A listed row costs a second scan of its group: about as much as 1,000 rows in the float32 scan.
_INT8 = Scan("int8", capacity_share=1 / 1024, least=512, most=1 << 12)
_FLOAT32 = Scan("float32", capacity_share=1 / 16, least=512, most=1 << 16)
# Below this, int8 separates rows poorly, and most of its chunk would be padding.
_INT8_FROM_DIMS = 16
# An id, a place in the order, a mask, and the scratch of sorting the rows or their groups.
_BYTES_PER_ROW, _HOST_RANKED_BYTES_PER_ROW = 24, 13
_LEAST_WORKSPACE, _AMPLE_WORKSPACE = 1 << 20, 512 << 20
_MOST_ROWS = 1 << 30
# With fewer dimensions, selecting from few rows takes longer than the formula over them all; with
# fewer terms, so does packing (`benchmarks/few_rows.py`, H200).
_LONG_LISTS_DIMS, _LONG_LISTS_TERMS = 64, 1 << 27
# By the same benchmark, the host's 16 cores are the quicker at 1,000 rows, and the card at 10,000.
_HOST_SCAN_SECONDS = 1e-7


class OpenCLBackend:
    """`device` is pyopencl's. Tests may name the int8 `micro_kernel`, and deny `float64`."""

    def __init__(
        self, device: Any, name: str, micro_kernel: MicroKernel | None = None, float64: bool = True
    ) -> None:
        self.card = Card(device, name)
        self.card.runtime.float64 &= float64
        self.device, self.context = device, self.card.runtime.context
        self.scans = Scans(self.card, micro_kernel)
        self._multiplier = OpenCLMultiplier(self.card)
        self._exact: set[Variant] = set()
        self._checking = Lock()

    def limits(self, measure: Measure, dims: int) -> Limits:
        runtime = self.card.runtime
        int8 = measure.by_product and _INT8_FROM_DIMS <= dims <= MOST_INT8_DIMS
        work = runtime.rate * (self.scans.micro_kernel.speedup if int8 else 1)
        row_bytes = max(8 * dims if runtime.float64 else 4 * dims, 64) + 16
        rows = max(1, min(runtime.largest_buffer // row_bytes, _MOST_ROWS) // TILE) * TILE
        scans = (_INT8, _FLOAT32)[not int8 :]
        return Limits(
            scans,
            rows,
            work,
            canaries=CANARIES,
            takes_any_queries=runtime.float64,
            sparse=True,
            long_lists_from=_LONG_LISTS_TERMS * (runtime.float64 and dims >= _LONG_LISTS_DIMS),
            host_scan_seconds=0 if runtime.float64 else _HOST_SCAN_SECONDS,
            formula_work=runtime.float64 * runtime.rate / FLOAT64_COST,
            tree_rows=tree_rows(dims),
            tree_step_pairs=tree.step_pairs(self.card),
            prunes_on_card=not tree_rows(dims),
        )

    def footprint(self, measure: Measure, dims: int, dtype: str) -> Footprint:
        packed = {
            name: 4 * chunks_of(name, dims) * words + 5 for name, words in CHUNK_WORDS.items()
        }
        stored = _HOST_RANKED_BYTES_PER_ROW
        if self.card.runtime.float64:
            stored = dims * _stored_type(dtype).itemsize + _BYTES_PER_ROW
        in_tree = tree_bytes(dims, 8 if self.card.runtime.float64 else 4)
        return Footprint(stored, packed, _LEAST_WORKSPACE, _AMPLE_WORKSPACE, tree=in_tree)

    def place(self, array: Array) -> HostArray:
        """Queries wait on the host, and are uploaded a batch at a time."""
        return to_host(array)

    def append(self, queries: HostArray, rows: HostArray) -> Array:
        if not self.card.runtime.float64 or not np.can_cast(rows.dtype, queries.dtype):
            return join_exactly([queries, rows])
        tail = rows.astype(queries.dtype)
        memory = Scratch(self.card).take(queries.nbytes + tail.nbytes + SLACK_BYTES)
        self.card.transfers.write(memory, queries)
        self.card.transfers.write(memory, tail, queries.nbytes)
        return CardArray(self.card, memory, (len(queries) + len(tail), tail.shape[1]), tail.dtype)

    def reserve(self, shape: tuple[int, int], dtype: str) -> Array:
        """Room for rows that `fill` is given part by part, and that `store` then takes."""
        if not self.card.runtime.float64:
            return np.empty(shape, dtype)
        return CardArray.empty(self.card, shape, dtype)

    def fill(self, own: Array, start: int, rows: HostArray) -> None:
        if isinstance(own, CardArray):
            self.card.transfers.write(own.memory, rows, start * own.row_bytes)
        else:
            own[start : start + len(rows)] = rows

    def store(self, rows: Array, ids: HostArray | range, measure: Measure, copy: bool) -> Store:
        has_tree = tree_rows(rows.shape[1]) > 0
        if not self.card.runtime.float64:
            kind = tree.HostRankedTreeStore if has_tree else HostRankedStore
            return kind(self.card, self.scans, rows, ids, measure, copy)
        on_card = tree.CardTreeStore if has_tree else PrunableCardStore
        store = on_card(self._uploaded(rows), self.scans, ids, measure)
        self._check_formula(Variant.of(store.rows.dtype, measure))
        return store

    def _uploaded(self, rows: Array) -> CardArray:
        if isinstance(rows, CardArray) and rows.card is self.card:  # those never change
            return rows
        given = to_host(rows)
        own = CardArray.empty(self.card, given.shape, given.dtype)
        self.fill(own, 0, given)
        return own

    def assigner(
        self, rows: Array, weights: HostArray | None, measure: Measure
    ) -> CardAssigner | None:
        able = self.card.runtime.float64 and ATOMICS in self.device.extensions.split()
        if not able or rows.shape[1] > MOST_INT8_DIMS:
            return None
        kernels = OpenCLAssignment(self._uploaded(rows), self.scans.micro_kernel, measure)
        return CardAssigner(kernels, weights, measure)

    def multiplier(self) -> OpenCLMultiplier:
        return self._multiplier

    def release(self) -> None:
        self.card.release()

    def warm(self, measure: Measure, dims: int, dtype: str) -> None:
        """Compile and test what a search of such rows needs, several programs at a time.

        A failure is left for that search to meet.
        """
        precision = self.limits(measure, dims).scans[0].precision
        build, scans = self.card.compiler.build, self.scans
        jobs: list[Callable[[], object]] = [
            lambda: scans.scan(precision, measure, chunks_of(precision, dims), MANY_QUERIES),
            lambda: scans.selection(precision, measure),
        ]
        if self.card.runtime.float64:
            variant = Variant.of(_stored_type(dtype), measure)
            programs = (sources.gathering(), sources.ranking(variant))
            jobs += [functools.partial(build, program) for program in programs]
            jobs += [functools.partial(self._check_formula, variant)]
        with ThreadPoolExecutor(len(jobs)) as pool:
            for job in jobs:
                pool.submit(job)

    def uses_matrix_units(self) -> bool:
        try:
            scan = self.scans.scan("int8", Measure.PRODUCT, 2, MANY_QUERIES)
        except CompileError:
            return False
        return scan.micro_kernel is not PORTABLE

    def describe(self) -> str:
        """For the doctor: the driver, and which micro-kernel runs."""
        device, scans = self.card.runtime.device, self.scans
        units = "on matrix units" if self.uses_matrix_units() else "without matrix units"
        words = [
            f"{device.platform.name}, driver {device.driver_version}",
            f"the {scans.micro_kernel.name} micro-kernel runs, {units}",
        ]
        words += [scans.fallback] if scans.fallback else []
        words += [] if self.card.runtime.float64 else ["the host re-ranks, for want of float64"]
        return "; ".join(words)

    def _check_formula(self, variant: Variant) -> None:
        def keys(query: HostArray, rows: HostArray, measure: Measure) -> HostArray:
            store = CardStore(self._uploaded(rows), self.scans, range(len(rows)), measure)
            return np.asarray(store.compare_nearest(query, None, len(rows)).keys[0])

        measures = [Measure.CHORD] if variant.cosine else [Measure.SQUARED, Measure.PRODUCT]
        dtype = "float64" if variant.any_type else "float32"
        with self._checking:
            if variant not in self._exact and not reproduces_formula(keys, measures, dtype):
                raise DeviceUnavailableError(
                    f"{self.card.runtime.name} would not give exact answers: it rounds a known "
                    "distance wrongly, so its compiler fused or reordered the arithmetic. Unset "
                    "any variable that adds build options, or use the card through another backend"
                )
            self._exact.add(variant)


def _stored_type(name: str) -> np.dtype[Any]:
    """NumPy has no bfloat16, so such tensors arrive as float32."""
    return np.dtype("float32" if name == "bfloat16" else name)
