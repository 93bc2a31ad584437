"""The CPU backend: integer and float32 scans in the native core."""

from dataclasses import replace

from surefoot._backends.blas import DriverlessBackend
from surefoot._backends.cpu.assigner import CpuAssigner
from surefoot._backends.cpu.bits import BitSearch
from surefoot._backends.cpu.pruned import PrunableStore
from surefoot._backends.cpu.store import CpuStore, precisions
from surefoot._backends.host import TILE_ROWS, choose_kernel, packed_bytes
from surefoot._backends.host_tree import tree_bytes
from surefoot._protocols.bounds import Precision
from surefoot._protocols.metrics import Measure
from surefoot._protocols.pruning import MOST_TREE_DIMS
from surefoot._protocols.search import Footprint, Limits, Scan
from surefoot._util.arrays import Array, HostArray, to_host
from surefoot._util.settings import threads

_LEAST_WORKSPACE, _AMPLE_WORKSPACE = 32 << 10, 64 << 20
# An id, a place in the order, and two words while rows are sorted or filtered.
_BYTES_PER_ROW = 28

# The formula compares so many values in the time that a scan takes to set up, and each pair costs
# it as much as so many more (`surefoot bench sweep`, Zen 5).
_TRIVIAL_VALUES, _VALUES_PER_PAIR = 2e5, 14

# Re-ranking a row costs about 128 float32 scans of it, or four direct comparisons (100
# dimensions, Xeon with AVX-512). An overflowed query leaves its scan, so it costs little.
_SCANS = {
    "int8": Scan("int8", capacity_share=1 / 128, least=256, most=4096, max_failure_rate=0.8),
    "int16": Scan("int16", capacity_share=1 / 64, least=256, most=1 << 14, max_failure_rate=0.5),
    "float32": Scan("float32", capacity_share=1 / 8, least=256, most=1 << 17, max_failure_rate=0.9),
}
# Beside a scan, longer rows are cheaper to re-rank, and int8 leaves more of them in doubt. So lists
# grow with the rows' length between these two (Zen 3).
_SHORT_DIMS, _LONG_DIMS = 256, 1024
# From so many rows, doubled for each dimension, a k-d tree beats the scans on uniform data, for k
# from 1 to 1,000 (Zen 5 with AVX-512).
_TREE_ROWS = 64


def _scan(precision: Precision, dims: int) -> Scan:
    scan = _SCANS[precision]
    if precision == "float32":
        return scan
    growth = min(max(dims, _SHORT_DIMS), _LONG_DIMS) / _SHORT_DIMS
    return replace(scan, capacity_share=scan.capacity_share * growth, most=int(scan.most * growth))


class CpuBackend(BitSearch, DriverlessBackend):
    def __init__(self, kernel: str | None = None) -> None:
        self.kernel = choose_kernel(kernel)

    def limits(self, measure: Measure, dims: int) -> Limits:
        scans = tuple(_scan(each, dims) for each in precisions(self.kernel, measure, dims))
        work = 2e11 * threads()
        return Limits(
            scans,
            rows=(1 << 31) - TILE_ROWS,
            work=work,
            trivial_work=_TRIVIAL_VALUES * dims / (dims + _VALUES_PER_PAIR),
            formula_work=work / 40,
            exact_bytes=not self.kernel.narrow_sums,
            dense=True,
            sparse=True,
            prunes=True,
            tree_rows=_TREE_ROWS << dims if dims <= MOST_TREE_DIMS else 0,
        )

    def footprint(self, measure: Measure, dims: int, dtype: str) -> Footprint:
        packed = packed_bytes(dims, self.kernel)
        tree = tree_bytes(dims) if dims <= MOST_TREE_DIMS else 0
        return Footprint(_BYTES_PER_ROW, packed, _LEAST_WORKSPACE, _AMPLE_WORKSPACE, tree=tree)

    def store(self, rows: Array, ids: HostArray | range, measure: Measure, copy: bool) -> CpuStore:
        return PrunableStore(self.kernel, rows, ids, measure, copy)

    def assigner(
        self, rows: Array, weights: HostArray | None, measure: Measure
    ) -> CpuAssigner | None:
        if not precisions(self.kernel, measure, rows.shape[1]):
            return None
        return CpuAssigner(self.kernel, to_host(rows), weights, measure)
