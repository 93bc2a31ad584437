"""What a search of binary rows needs from a backend.

Such rows are uint8, eight bits to a byte, and their `dims` count bytes. A `BitSearcher` reads them
as they are. Any other backend is given a byte for each bit, and a measure that it knows.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Filter, Footprint, Limits, Ranges, Within
from surefoot._util.arrays import HostArray

UNPACKED_MEASURE = {Measure.HAMMING: Measure.SQUARED, Measure.JACCARD: Measure.PRODUCT}


class BitRequest(NamedTuple):
    """For each query, at most k of the rows that pass and whose key is at most its limit."""

    k: int
    """0 for any number."""
    limits: HostArray
    """(m,) float64."""
    room: int | None = None
    """The most rows to return in all."""
    allowed: HostArray | None = None
    """As in `Request`."""
    filter: Filter | None = None


class BitStore(Protocol):
    """An answer is None if it has no room."""

    def scan(self, queries: HostArray, request: BitRequest) -> Within | None:
        """Over all rows."""

    def compare(self, queries: HostArray, ranges: Ranges, request: BitRequest) -> Within | None:
        """Over each query's own rows."""


@runtime_checkable
class BitSearcher(Protocol):
    """A backend with kernels for packed bits."""

    def bit_limits(self, dims: int) -> Limits: ...

    def bit_footprint(self, dims: int) -> Footprint: ...

    def bit_store(self, rows: HostArray, ids: HostArray | range, measure: Measure) -> BitStore:
        """It goes on reading `rows`."""


def bit_limits(backend: Any, measure: Measure, dims: int) -> Limits:
    if isinstance(backend, BitSearcher):
        return backend.bit_limits(dims)
    limits: Limits = backend.limits(UNPACKED_MEASURE[measure], 8 * dims)
    return replace(limits, work=limits.work / 8)


def bit_footprint(backend: Any, measure: Measure, dims: int) -> Footprint:
    if isinstance(backend, BitSearcher):
        return backend.bit_footprint(dims)
    unpacked: Footprint = backend.footprint(UNPACKED_MEASURE[measure], 8 * dims, "uint8")
    # Packed rows pass through the device too. They are never staged, as the host reads them.
    return replace(unpacked, stored=unpacked.stored + dims + 1, staged=0)
