"""A batch of small problems by the formula alone, beside one backend. Nothing is packed."""

import numpy as np

from surefoot._protocols.backend import SearchBackend
from surefoot._protocols.batches import Batch, Settled
from surefoot._protocols.metrics import METRICS, Measure
from surefoot._protocols.search import Nearest, Ranges
from surefoot._search.reductions import distances_of, without_self
from surefoot._util.arrays import Array, HostArray, computable, is_tensor, take
from surefoot._util.validation import check_values, holds_float64


def compare_batch(
    backend: SearchBackend,
    rows: Array,
    queries: Array | None,
    batch: Batch,
    metric_name: str,
    k: int,
    workspace: int | None,
) -> Nearest:
    """As `BatchBackend.nearest_in_batch`, on any backend. Bad values are refused."""
    metric, own_rows = METRICS[metric_name], backend.place(rows)
    own_queries = (
        own_rows if queries is rows else None if queries is None else backend.place(queries)
    )
    settled: Settled | None = None
    if workspace is None and (shortcut := getattr(backend, "nearest_in_batch", None)):
        settled = shortcut(own_rows, own_queries, batch, metric, k)
    complete = settled is not None and not len(settled.unsettled)
    for given, own, name in ((rows, own_rows, "data"), (queries, own_queries, "queries")):
        if given is not None and (not complete or holds_float64(given)):
            check_values(own if is_tensor(own) else given, name)
    if settled is not None and complete:
        return settled.nearest
    rest = np.arange(batch.queries) if settled is None else settled.unsettled
    keys, ids = _in_ranges(
        backend, own_rows, own_queries, batch, metric.measure, k, workspace, rest
    )
    found = Nearest(distances_of(metric, keys), ids)
    return found if settled is None else settled.completed_by(found)


def _in_ranges(
    backend: SearchBackend,
    rows: Array,
    queries: Array | None,
    batch: Batch,
    measure: Measure,
    k: int,
    workspace: int | None,
    chosen: HostArray,
) -> Nearest:
    listed = np.arange(len(rows), dtype=np.int32)
    places = listed - np.repeat(batch.row_edges[:-1], batch.row_counts)
    store = backend.store(rows, places, measure, False)  # ids need differ only within a range
    if workspace is not None:
        store.confine(workspace)
    problems = np.repeat(np.arange(len(batch.row_counts)), batch.query_counts)[chosen]
    ranges = Ranges(batch.row_edges[problems], batch.row_counts[problems], listed)
    asking = backend.place(take(rows if queries is None else queries, chosen))
    found = store.nearest_in_ranges(asking, ranges, k + (queries is None))
    nearest = Nearest(*map(computable, found))
    return without_self(nearest, places[chosen]) if queries is None else nearest
