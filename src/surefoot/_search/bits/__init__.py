"""Searchers of binary rows."""

from dataclasses import replace

from surefoot._devices.host_bits import HostBitStore
from surefoot._protocols.backend import SearchBackend
from surefoot._protocols.bits import BitSearcher
from surefoot._protocols.metrics import Measure
from surefoot._search.bits.packed import PackedSegment
from surefoot._search.bits.unpacked import HammingSegment, JaccardSegment
from surefoot._search.budget import MemoryBudget
from surefoot._search.searcher import Searcher
from surefoot._search.source import Source
from surefoot._util.arrays import in_host_memory, to_host


def bit_segment(
    backend: SearchBackend, source: Source, copy: bool = True, budget: MemoryBudget | None = None
) -> Searcher:
    """What `Segment` is to other rows. The rows stay on the host, packed, whatever the device."""
    given = source.rows
    source = replace(source, rows=to_host(given))
    if copy and in_host_memory(given):
        source = source.copied()
    stored = source.rows, source.ids, source.measure
    if isinstance(backend, BitSearcher):
        return PackedSegment(source, backend.bit_store(*stored))
    if source.measure is Measure.HAMMING:
        return HammingSegment(backend, source, budget)
    return JaccardSegment(backend, source, budget, HostBitStore(*stored))
