"""k-means' rows on an OpenCL device: its programs, and their launches."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import pyopencl as cl

from surefoot._backends.gpu_common.assigner import Number, Packed, Status
from surefoot._backends.opencl import sources
from surefoot._backends.opencl.card import SLACK_BYTES, CardArray, Scratch
from surefoot._backends.opencl.memory import Memory
from surefoot._backends.opencl.micro_kernels import FLOAT32, MicroKernel, nvidia_capability
from surefoot._backends.opencl.programs import Program, defining, read_source
from surefoot._backends.opencl.ranking import FLOAT64_COST
from surefoot._backends.opencl.sources import CHUNK_WORDS, GROUP, TILE, Variant, chunks_of
from surefoot._protocols import bounds
from surefoot._protocols.assignment import DIGIT_BITS
from surefoot._protocols.bounds import Normalization, Precision
from surefoot._protocols.metrics import PARTIALS, Measure
from surefoot._util.arrays import HostArray

ATOMICS = "cl_khr_int64_base_atomics"
# Below this, int8 leaves nearly every row in doubt, and most of its chunk would be padding.
_INT8_FROM_DIMS = 24
_THREADS, _SUMMED_ROWS, _MOST_COMPARED = 64, 8, 16
# What a bound costs to finish, in values of each row.
_EPILOGUE_VALUES = 64
_PLACES = {place.name: int(place) for place in (*Status, *Number)}
_KERNELS = (
    *("find_divisors", "widen_centres", "find_keys", "certify", "compare_candidates", "find_bits"),
    *("set_labels", "list_changes", "move_rows", "round_sums", "move_centres"),
)


def scanning(micro_kernel: MicroKernel, precision: Precision, dp4a: bool, listing: bool) -> Program:
    shape = micro_kernel.shapes[-1]
    constants = sources.scan_constants(micro_kernel, shape, precision, Measure.PRODUCT, dp4a)
    constants |= {**_PLACES, "ACROSS": shape.across, "LISTING": listing}
    floats = {"MARGIN": bounds.MARGIN, "TINY": bounds.TINY, "HUGE_BOUND": bounds.HUGE}
    source = "".join(f"#define {name} {value.hex()}f\n" for name, value in floats.items())
    source += read_source("common", "codes") + micro_kernel.source + read_source("assign_scan")
    threads = {"scan_centres": shape.teams * micro_kernel.lanes, "gather_codes": TILE}
    return Program(defining(constants, source), threads)


@functools.cache
def _packing(variant: Variant) -> Program:
    source = sources.packing(variant).source + read_source("assign_pack")
    return Program(source, {"compute_norms": TILE, "pack_vectors": TILE})


@functools.cache
def exact_program(variant: Variant) -> Program:
    constants = {
        **variant.constants(),
        **_PLACES,
        **{"MARGIN": bounds.MARGIN, "TINY": bounds.TINY, "HUGE_BOUND": bounds.HUGE},
        **{"THREADS": _THREADS, "SUMMED_ROWS": _SUMMED_ROWS, "MOST_COMPARED": _MOST_COMPARED},
        "DIGIT_BITS": DIGIT_BITS,
    }
    source = defining(constants, read_source("common", "formula", "assign", "sums"))
    return Program(source, {**dict.fromkeys(_KERNELS, _THREADS), "size_centres": TILE})


class OpenCLAssignment:
    """`AssignmentKernels`. `micro_kernel` is the one for int8."""

    def __init__(self, rows: CardArray, micro_kernel: MicroKernel, measure: Measure) -> None:
        self.rows, self._card, self._measure = rows, rows.card, measure
        self._scratch, (count, dims) = Scratch(rows.card), rows.shape
        self.precision: Precision = "int8" if dims >= _INT8_FROM_DIMS else "float32"
        self.workspace = min(self._scratch.workspace // 2, 512 << 20)
        self._micro_kernel = micro_kernel if self.precision == "int8" else FLOAT32
        self._matrix = rows.memory, sources.type_code(rows.dtype), dims, count
        self._chunks = chunks_of(self.precision, dims)
        self._code_bytes = 4 * self._chunks * CHUNK_WORDS[self.precision]
        dp4a = nvidia_capability(self._card.runtime.device) >= (6, 1)
        programs = (
            scanning(self._micro_kernel, self.precision, dp4a, False),
            scanning(self._micro_kernel, self.precision, dp4a, True),
            exact_program(Variant.of(rows.dtype, measure)),
            _packing(Variant.of(rows.dtype, measure)),
            _packing(Variant.of(np.float64, measure)),
        )
        with ThreadPoolExecutor(len(programs)) as pool:
            best, listing, exact, packing, centres = pool.map(self._card.compiler.build, programs)
        self._kernels = {**listing, **exact, **packing, "pack_centres": centres["pack_vectors"]}
        self._kernels["scan_best"] = best["scan_centres"]
        self._kernels["list_candidates"] = listing["scan_centres"]

    def in_use(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()  # the runtime guards each call

    def empty(self, count: int, dtype: str) -> Memory:
        return self._scratch.take(count * np.dtype(dtype).itemsize + SLACK_BYTES)

    def clear(self, buffer: Memory) -> None:
        runtime = self._card.runtime
        with runtime:
            cl.enqueue_fill_buffer(
                runtime.queue, buffer.buffer, np.zeros(1, np.int32), 0, buffer.size
            )

    def upload(self, array: HostArray) -> Memory:
        return self._scratch.holding(array)

    def download(self, buffer: Memory, count: int, dtype: str) -> HostArray:
        return self._card.download(buffer, dtype, count)

    def longest(self, centre: HostArray) -> float:
        """Only its leading bits, as its exponent is all that is used."""
        (count, dims), highest = self.rows.shape, self.upload(np.zeros(1, np.uint32))
        arguments = self._measure, self._upload_centre(centre), self.empty(count, "uint32"), highest
        self._run("compute_norms", count, FLOAT64_COST * dims, *self._matrix, *arguments)
        leading = int(self.download(highest, 1, "uint32")[0])
        return float(np.uint64(leading << 32).view(np.float64))

    def packer(self, normalization: Normalization) -> Callable[[Any, int, int], Packed]:
        numbers = map(np.float64, (normalization.scale, normalization.grid))
        form = self._upload_centre(normalization.centre), *numbers, self.precision == "int8"

        def pack(centres: Memory | None, count: int, padded: int) -> Packed:
            name, matrix, dims = "pack_vectors", self._matrix, self.rows.shape[1]
            if centres is not None:
                float64 = sources.type_code(np.dtype(np.float64))
                name, matrix = "pack_centres", (centres, float64, dims, count)
            codes = self.empty(padded * self._code_bytes, "int8")
            packed = Packed(codes, self.empty(4 * padded, "float32"), self.empty(count, "float64"))
            self._run(name, padded, 2 * FLOAT64_COST * dims, *matrix, *form, self._chunks, *packed)
            return packed

        return pack

    def launch(self, name: str, items: int, centres: int, *arguments: Any) -> None:
        each = FLOAT64_COST * (self.rows.shape[1] + 1)
        if name in ("scan_best", "list_candidates"):
            self._scan(name, items, centres, *arguments)
        elif name == "compare_candidates":
            self._compare(items, each, *arguments)
        elif name in ("find_bits", "move_rows"):
            threads = -(-items // _SUMMED_ROWS) * _THREADS
            self._run(name, threads, each * _SUMMED_ROWS / _THREADS, *self._matrix, *arguments)
        elif name == "move_centres":
            self._run(name, items * _THREADS, each / PARTIALS, *self._matrix, *arguments)
        else:
            cost = 8 * FLOAT64_COST if name == "round_sums" else each
            self._run(name, items, cost, *self._matrix, *arguments)

    def _scan(self, name: str, items: int, centres: int, codes: Memory, *others: Any) -> None:
        micro_kernel, chunks = self._micro_kernel, self._chunks
        shape = micro_kernel.shapes[-1]
        rows = shape.across * shape.query_blocks * micro_kernel.block_queries
        workgroups = -(-items // rows)
        if name == "scan_best":
            others = (*others, 0, None)
        else:
            *shared, status, thresholds, uncertified, first, candidates = others
            others = (*shared, status, None, thresholds, uncertified, first, candidates)
            padded = -(-workgroups * rows // TILE) * TILE
            gathered = self.empty(padded * self._code_bytes, "int8")
            threads = padded * CHUNK_WORDS[self.precision] // 4
            arguments = chunks, codes, status, uncertified, first, gathered
            self._run("gather_codes", threads, 64 * chunks, *arguments)
            codes = gathered
        values = self._code_bytes // (1 if self.precision == "int8" else 4) + _EPILOGUE_VALUES
        cost = rows * max(centres, TILE) * values / micro_kernel.speedup
        given = (len(self.rows), chunks, codes, *others)
        self._scratch.launch(self._kernels[name], workgroups, cost, given)

    def _compare(self, items: int, key_cost: int, *arguments: Any) -> None:
        """Its cost is taken as an eighth of the most, for which the launches leave room."""
        unfinished, cost = self.empty(1, "int32"), key_cost * _MOST_COMPARED / 8
        while True:
            self.clear(unfinished)
            given = *self._matrix, *arguments, unfinished
            self._run("compare_candidates", items * TILE // GROUP, cost, *given)
            if not self.download(unfinished, 1, "int32")[0]:
                return

    def _run(self, name: str, threads: int, cost: float, *arguments: Any) -> None:
        self._card.runtime.launch_threads(self._kernels[name], threads, cost, arguments)

    def _upload_centre(self, centre: HostArray) -> Memory:
        return self.upload(np.pad(centre, (0, -len(centre) % PARTIALS)))
