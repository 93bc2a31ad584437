"""The search of a GPU backend. The device scans and selects; the host packs and re-ranks."""

import contextlib
from collections.abc import Callable

from surefoot._backends.gpu_common.plan import MOST_WORDS
from surefoot._backends.gpu_common.protocol import BLOCKS, KernelFactory, Runtime
from surefoot._backends.gpu_common.rows import GROUP, MOST_STRIPES, DeviceRows, Tables
from surefoot._backends.gpu_common.shortlist import ListsTooLongError, build_shortlists
from surefoot._backends.gpu_common.speed import Rates
from surefoot._backends.gpu_common.store import CANARIES, GpuFront, GpuStore
from surefoot._backends.gpu_common.workspace import AMPLE_CAP, LEAST_CAP, Workspace
from surefoot._backends.host import TILE_ROWS, PackedQueries, packed_bytes
from surefoot._protocols.backend import CompileError
from surefoot._protocols.bounds import Precision
from surefoot._protocols.hosting import LocalHost
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Footprint, Limits, Request, Scan, Shortlist
from surefoot._util.arrays import Array, HostArray, to_host
from surefoot._util.failures import OutOfMemoryRetry
from surefoot._util.locks import Lock

# Fetching and re-ranking a row costs as much as some hundreds of float32 scans of it (H100).
_INT8 = Scan("int8", capacity_share=1 / 512, least=256, most=1 << 14)
_FLOAT32 = Scan("float32", capacity_share=1 / 8, least=256, most=1 << 16)
# Below this, a tile's bounds cost more than its products, and int8 separates rows poorly.
_INT8_FROM_DIMS = 16
# What a query costs the host, however quick the card is (`benchmarks/few_rows.py`, H200).
_HOST_SCAN_SECONDS = 1e-6


class GpuBackend:
    """All of a Backend but `multiplier`. A `discrete` card has memory of its own."""

    front = GpuFront

    def __init__(
        self, runtime: Runtime, kernels: KernelFactory, rates: Callable[[], Rates], discrete: bool
    ) -> None:
        self.runtime, self.kernels = runtime, kernels
        self._workspace = Workspace(runtime, discrete)
        self._find_rates = rates
        self._rates: Rates | None = None
        self._timing = Lock()

    @property
    def rates(self) -> Rates:
        """Found at the first search, so that products and loops do not wait for it."""
        with self._timing:
            self._rates = self._rates or self._find_rates()
            return self._rates

    def limits(self, measure: Measure, dims: int) -> Limits:
        scans, work, rates = [], self._rate("float32", measure), self.rates
        uncompiled = dict(rates.uncompiled if measure.by_product else ())  # others are not timed
        if dims < _INT8_FROM_DIMS and "float32" not in uncompiled:
            uncompiled = {}  # int8 would not have been used
        elif measure.by_product and rates.int8_is_faster:
            scans, work = [_INT8] * (dims <= 4 * MOST_WORDS), 4 * rates.int8
        scans += [_FLOAT32] * (dims <= MOST_WORDS and "float32" not in uncompiled)
        binding = self.runtime.limits.binding_bytes
        tiles = binding // (4 * dims * TILE_ROWS) * MOST_STRIPES
        tiles = max(1, min(tiles, binding // (2 * GROUP.itemsize)))
        rows, refused = tiles * TILE_ROWS, tuple(uncompiled.items())
        return Limits(
            tuple(scans),
            rows,
            work,
            canaries=CANARIES,
            uncompiled=refused,
            sparse=True,
            host_scan_seconds=_HOST_SCAN_SECONDS,
            prunes_on_card=True,
        )

    def footprint(self, measure: Measure, dims: int, dtype: str) -> Footprint:
        # The rows stay on the host. Each copy has their order too, their masks and their groups.
        packed = {precision: size + 11 for precision, size in packed_bytes(dims).items()}
        return Footprint(0, packed, LEAST_CAP, AMPLE_CAP)

    def place(self, array: Array) -> HostArray:
        return to_host(array)

    def store(self, rows: Array, ids: HostArray | range, measure: Measure, copy: bool) -> GpuStore:
        return GpuStore(LocalHost(self), rows, ids, measure, copy)

    def warm(self, measure: Measure, dims: int, dtype: str) -> None:
        for scan in self.limits(measure, dims).scans[:1]:
            kernels = self.kernels(scan.precision, measure)
            with contextlib.suppress(CompileError):  # the search will say so
                kernels.list_groups(), kernels.rescan(), kernels.list_rows()
                kernels.scan(BLOCKS[-1])

    def release(self) -> None:
        self._workspace.release()

    def select(
        self, rows: DeviceRows, tables: Tables, queries: PackedQueries, request: Request, cap: int
    ) -> Shortlist:
        rate, workspace = self._rate(rows.precision, rows.measure), self._workspace
        retry = OutOfMemoryRetry(workspace.shrink, unless=ListsTooLongError)
        with workspace.lock:
            workspace.begin(cap)
            while True:
                with retry:
                    return build_shortlists(workspace, rows, tables, rate, queries, request)

    def _rate(self, precision: Precision, measure: Measure) -> float:
        if precision == "int8":
            return self.rates.int8
        return (self.rates.float32 or self.rates.int8) / (1 if measure.by_product else 2)
