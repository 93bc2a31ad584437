"""The filter inside each kernel's scan."""

import numpy as np
import pytest

from surefoot._backends.cpu.backend import CpuBackend
from surefoot._backends.host import kernel_names
from surefoot._protocols.metrics import Measure, exact_keys
from surefoot._protocols.search import Filter, Request
from surefoot._search.segment import Segment
from surefoot._search.source import Source

ROWS, QUERIES, K = 3001, 70, 5


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("share_of_first", [0, 0.5, 0.999])
@pytest.mark.parametrize("kernel", kernel_names())
def test_a_list_holds_the_nearest_rows_that_pass_and_no_others(kernel, share_of_first, inside):
    random = np.random.default_rng(0)
    groups = random.integers(1, 300, ROWS).astype(np.int32)
    groups[random.random(ROWS) < share_of_first] = 0
    rows = random.normal(size=(300, 20))[groups] + 0.1 * random.normal(size=(ROWS, 20))
    queries, named, allowed = rows[:QUERIES], groups[:QUERIES].copy(), random.random(ROWS) < 0.9
    named[::9] = -1
    segment = Segment(CpuBackend(kernel), Source(rows, range(ROWS), Measure.SQUARED))
    store, unknown = segment._store, np.full(QUERIES, -np.inf, np.float32)
    for precision in ("int8", "float32"):
        store.pack(segment._scanner.normalization, precision)
        request = Request(K, ROWS, 1.0, unknown, allowed, Filter(groups, named, inside))
        found = store.shortlist(store.prepare(queries, precision), request)
        for i, query in enumerate(queries):
            listed = set(found.rows[found.starts[i] :][: found.counts[i]])
            passing = np.flatnonzero(allowed & ((groups == named[i]) == inside))
            nearest = passing[np.argsort(exact_keys(query, rows[passing], Measure.SQUARED))[:K]]
            assert set(nearest) <= listed <= set(passing)
            assert (found.thresholds[i] == -np.inf) == (len(passing) < K)
