"""Takes a repeated search of a GPU's tensor straight to the one segment beside it.

Parsing, chunking and preparing for a failure would take as long as a small search's kernels.
"""

import time

from surefoot._devices import idle
from surefoot._errors import SurefootError
from surefoot._index.results import SearchResult, report_of_job
from surefoot._index.segments import SegmentList
from surefoot._search.resident import DeviceFactory
from surefoot._search.segment import Segment
from surefoot._util.arrays import Array
from surefoot._util.validation import is_plain_matrix


def search_again(
    segments: SegmentList, queries: Array, k: int, started: float
) -> SearchResult | None:
    """None leaves the search to the long way, which also names, or gets past, any error."""
    snapshot, metric = segments.snapshot, segments.metric
    factory, entries = snapshot.factory, snapshot.entries
    if len(entries) != 1 or type(factory) is not DeviceFactory or metric.on_sphere:
        return None
    segment = entries[0].segment
    if type(segment) is not Segment or not is_plain_matrix(queries) or k > snapshot.count:
        return None
    try:
        found = segment.search_again(queries, k, entries[0].alive, metric.distances)
    except (SurefootError, RuntimeError, MemoryError):
        return None
    if found is None:
        return None
    idle.note_use(factory.device)
    return SearchResult(found[0], report_of_job(found[1], factory, time.perf_counter() - started))
