"""The host's half of a search: it keeps the rows, packs them and re-ranks.

It runs in the caller's process even when the device is in a worker, which so never gets the rows.
"""

import functools
from dataclasses import replace
from typing import Any, Self

import numpy as np

from surefoot._backends.gpu_common.float32_tree import Float32TreeStore
from surefoot._backends.gpu_common.protocol import BLOCKS
from surefoot._backends.gpu_common.rows import SentRows, Tables
from surefoot._backends.gpu_common.shortlist import MOST_LISTED
from surefoot._backends.host import choose_kernel
from surefoot._backends.host_pruning import PrunableHostStore, host_costs
from surefoot._errors import OutOfMemoryError
from surefoot._protocols.backend import CompileError
from surefoot._protocols.bounds import Normalization, Precision, codes_of
from surefoot._protocols.card_pruning import CardCosts
from surefoot._protocols.hosting import Host
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Limits, Prepared, Request, Shortlist
from surefoot._util.arrays import Array, HostArray, to_host

CANARIES = 4
_VALUES_PER_BATCH = 1 << 24
# Lists are rarely full. If a batch's are, it runs out of memory and the search halves it.
_CAPACITY_PER_LISTED_ROW = 4
# A byte that is fetched for one query, and a value in float32, take as long as so many in int8.
_BYTE_COST, _FLOAT32_COST, _WIDTH_STEP = 32, 4, 32
_NO_GROUPS = np.empty(0, np.int32)


class GpuFront:
    """A `SearchBackend` for a `GpuBackend` that is elsewhere."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._limits = functools.cache(functools.partial(host.run, _limits))

    def limits(self, measure: Measure, dims: int) -> Limits:
        limits: Limits = self._limits(measure, dims)
        return limits

    def place(self, array: Array) -> HostArray:
        return to_host(array)

    def store(
        self, rows: Array, ids: HostArray | range, measure: Measure, copy: bool
    ) -> "GpuStore":
        return GpuStore(self._host, rows, ids, measure, copy)


class GpuStore(Float32TreeStore, PrunableHostStore):
    def __init__(
        self, host: Host, rows: Array, ids: HostArray | range, measure: Measure, copy: bool
    ) -> None:
        super().__init__(choose_kernel(), rows, ids, measure, copy)
        self._host = host
        self._sent: dict[Precision, SentRows] = {}

    def costs(self, work: float) -> CardCosts:
        step = _WIDTH_STEP * ("int8" in self._sent)
        return host_costs(1 / work, _FLOAT32_COST, _BYTE_COST / work, step)

    def in_cells(self, labels: HostArray) -> Self:
        other = super().in_cells(labels)
        other._sent = {}
        return other

    def pack(self, normalization: Normalization, precision: Precision) -> None:
        packer = self.packer(normalization, precision)
        self._sent[precision] = SentRows(self._host, packer, codes_of(precision), self.measure)

    def batch(self, precision: Precision, k: int, capacity: int, queries: int) -> int:
        most = _CAPACITY_PER_LISTED_ROW * MOST_LISTED // capacity
        most = min(most, _VALUES_PER_BATCH // self.rows.shape[1])
        whole_blocks = most - most % (BLOCKS[-1] - 1) - CANARIES
        return whole_blocks if whole_blocks > 0 else max(1, most)

    def shortlist(self, prepared: Prepared, request: Request) -> Shortlist:
        sent = self._sent[prepared.precision]
        tiles, labels, passing = sent.table(request.allowed), None, request.filter
        if passing is not None:
            labels, passing = sent.labels(passing.groups), passing._replace(groups=_NO_GROUPS)
        request = replace(request, allowed=None, filter=passing)  # the tables stand for these
        arguments = (sent.rows, tiles, labels, prepared.codes, request, self.workspace)
        found = self._host.run(_select, *arguments)
        if not isinstance(found, Shortlist):
            raise found
        return found


def _limits(backend: Any, measure: Measure, dims: int) -> Any:
    return backend.limits(measure, dims)


def _select(
    backend: Any, rows: Any, tiles: Any, labels: Any, queries: Any, request: Request, cap: int
) -> Any:
    """Returns the errors that the search can get past, as raising them would end the worker."""
    try:
        return backend.select(rows, Tables(tiles, labels), queries, request, cap)
    except (CompileError, OutOfMemoryError) as error:
        if isinstance(error, OutOfMemoryError) and len(request.lower_bounds) == 1:
            raise  # no batch is smaller
        return type(error)(*error.args)
