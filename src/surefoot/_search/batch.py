"""A batch of small problems by the formula alone, beside one backend. Nothing is packed."""

import numpy as np

from surefoot._protocols.backend import SearchBackend
from surefoot._protocols.batches import Batch, Settled
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Nearest, Ranges
from surefoot._search.reductions import without_self
from surefoot._util.arrays import Array, HostArray, beside, computable, is_tensor, take
from surefoot._util.validation import check_values, holds_float64


def compare_batch(
    backend: SearchBackend,
    rows: Array,
    queries: Array | None,
    batch: Batch,
    measure: Measure,
    k: int,
    workspace: int | None,
) -> Nearest:
    """As `BatchBackend.nearest_in_batch`, on any backend. Bad values are refused."""
    placed = backend.place(rows)
    own = placed, placed if queries is rows else None if queries is None else backend.place(queries)
    settled: Settled | None = None
    if workspace is None and (shortcut := getattr(backend, "nearest_in_batch", None)):
        settled = shortcut(*own, batch, measure, k)
    complete = settled is not None and not len(settled.unsettled)
    for given, placed, name in zip((rows, queries), own, ("data", "queries"), strict=True):
        if given is not None and (not complete or holds_float64(given)):
            check_values(placed if is_tensor(placed) else given, name)
    if settled is None:
        return _in_ranges(backend, *own, batch, measure, k, workspace, np.arange(batch.queries))
    nearest, rest = settled
    if not complete:
        found = _in_ranges(backend, *own, batch, measure, k, workspace, rest)
        for whole, part in zip(nearest, found, strict=True):
            whole[beside(rest, whole)] = beside(part, whole)
    return nearest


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
