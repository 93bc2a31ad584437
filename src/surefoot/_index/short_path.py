"""Takes a repeated search of a GPU's tensor straight to the one segment beside it.

Parsing, chunking and preparing for a failure would take as long as a small search's kernels.
"""

import time

from surefoot._devices import idle
from surefoot._errors import SurefootError
from surefoot._index.results import SearchResult, report_of_job
from surefoot._index.segments import SegmentList
from surefoot._search.reductions import TopK, distances_of
from surefoot._search.resident import DeviceFactory
from surefoot._search.segment import Segment
from surefoot._util.arrays import Array
from surefoot._util.failures import device_errors
from surefoot._util.validation import check_values, holds_float64, is_plain_matrix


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
    if not segment.repeats(queries, k):
        return None
    try:
        with device_errors(factory.device.name):
            if holds_float64(queries):  # a scan itself finds what can be wrong with narrower types
                check_values(queries, "queries")
            (keys, ids), stats = segment.search(queries, TopK(k), entries[0].alive)
            arrays = distances_of(metric, keys), ids
    except SurefootError:
        return None
    idle.note_use(factory.device)
    return SearchResult(arrays, report_of_job(stats, factory, time.perf_counter() - started))
