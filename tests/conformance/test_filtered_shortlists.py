"""A filter for each query, at the level of a store: what the scan lists, and its thresholds."""

import numpy as np
import pytest
from support.answers import all_distances

from surefoot._protocols import bounds
from surefoot._protocols.metrics import metric_named
from surefoot._protocols.search import Filter, Request
from surefoot._search.segment import Segment
from surefoot._search.source import Source
from surefoot._util.arrays import to_host

K = 5
MOST, SOME, FEW, EMPTY, ABSENT = 2**31 - 1, 1 << 16, 0, 7, -1


class Case:
    """Rows of a few whole numbers, so that many tie, and queries that are rows of their groups.

    Group MOST holds all rows but those of SOME and the K - 1 of FEW. The last tile is part-filled.
    """

    def __init__(self, rig, metric, count):
        random, rows = np.random.default_rng(0), 300 if rig.slow else 2500
        data = random.integers(3, size=(rows // 3, 20))[random.integers(rows // 3, size=rows)]
        data = data.astype(np.float32)
        self.groups = np.where(random.random(rows) < 0.2, SOME, MOST).astype(np.int32)
        self.groups[: K - 1] = FEW
        self.named = np.resize(np.array([FEW, MOST, ABSENT, SOME, EMPTY], np.int32), count)
        self.allowed = random.random(rows) < 0.7
        members = [np.flatnonzero(self.groups == group) for group in self.named]
        self.queries = data[[random.choice(each) if len(each) else 0 for each in members]]
        self.keys = np.array([key for key, _ in all_distances(data, self.queries, metric)])
        self.rig, self.backend, measure = rig, rig.device.backend, metric_named(metric).measure
        self.segment = Segment(self.backend, Source(data, range(rows), measure))
        self.precisions = [scan.precision for scan in self.backend.limits(measure, 20).scans[:2]]
        for precision in self.precisions:
            self.segment._store.pack(self.segment._scanner.normalization, precision)

    def check(self, precision, inside, allowed, k=K, groups=None):
        store, (count, rows) = self.segment._store, self.keys.shape
        groups = self.groups if groups is None else groups
        prepared = store.prepare(self.backend.place(self.queries), precision)
        nothing = np.full(count, -np.inf, np.float32)
        request = Request(k, rows, 1.0, nothing, allowed, Filter(groups, self.named, inside))
        starts, counts, listed, _, thresholds = map(to_host, store.shortlist(prepared, request)[:5])
        self.rig.paths_checked += 1  # the scan is called directly

        scores = bounds.least_score(self.keys, to_host(prepared.terms)[:, :, None], 20)
        for i, threshold in enumerate(thresholds):
            passing = (groups == self.named[i]) == inside
            passing = np.flatnonzero(passing if allowed is None else passing & allowed)
            found = np.sort(listed[starts[i] : starts[i] + counts[i]])
            if not 0 < k <= len(passing):
                assert threshold == -np.inf and np.array_equal(found, passing)
                continue
            assert set(passing[scores[i, passing] >= threshold]) <= set(found) <= set(passing)
            assert threshold <= np.sort(scores[i, passing])[-k], "other rows raised it"
            assert len(passing) < 20 * k or len(found) < len(passing) / 2, "it never rose"


@pytest.mark.parametrize("inside", [True, False], ids=["in", "not-in"])
def test_only_rows_that_pass_are_listed_or_raise_the_threshold(rig, inside):
    case = Case(rig, "euclidean", 4 if rig.slow else 141)
    case.check(case.precisions[0], inside, None)
    for precision in case.precisions[: 1 if rig.slow else 2]:
        case.check(precision, inside, case.allowed)


def test_few_queries_in_float32_with_a_fixed_threshold_and_other_groups(rig):
    case = Case(rig, "manhattan", 2 if rig.slow else 5)
    case.check("float32", True, None)
    case.check("float32", False, case.allowed, k=0)
    # Only the rows of FEW lie outside MOST.
    case.check("float32", False, None, groups=np.where(case.groups == SOME, MOST, case.groups))
