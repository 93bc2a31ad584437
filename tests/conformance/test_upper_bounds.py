"""The bound itself. An upper bound can be wrong for years before it loses a neighbour."""

import numpy as np
import pytest
from support.answers import all_distances
from support.hard_cases import CASES

from surefoot._protocols import bounds
from surefoot._protocols.metrics import metric_named
from surefoot._protocols.search import Request
from surefoot._search.segment import Segment
from surefoot._search.source import Source
from surefoot._util.arrays import to_host


def _positive_and_exact(seed, rows, count):
    """No residual hides the accumulator's error, and none of that error cancels."""
    values = np.random.default_rng(seed).integers(1024, 2048, (rows + count, 512)) / 1024.0
    values[: rows // 2 + 1] = 0
    return values[:rows], values[rows:], 1, "inner_product"


def _extreme_codes(seed, rows, count):
    """The largest products of one sign side by side, which a 16-bit sum must still hold."""
    random = np.random.default_rng(seed)
    signs = np.repeat(random.choice([-0.3, 0.3], (rows + count, 5)), 8, axis=1)
    signs[: rows // 2 + 1] = 0
    signs[rows:] *= random.random((count, 40)) < np.linspace(1, 0.2, count)[:, None]
    return signs[:rows], signs[rows:], 1, "inner_product"


def _chebyshev(seed, rows, count):
    return *CASES["sentinels"](seed, rows, count)[:3], "chebyshev"


SOURCES = {
    **{name: make for name, make in CASES.items() if not name.startswith("k")},
    "positive": _positive_and_exact,
    "extreme_codes": _extreme_codes,
    "chebyshev": _chebyshev,
}
FOR_SLOW_RIGS = [
    "outlier_row",
    "heavy_norms_ip",
    "zero_rows_cos",
    "manhattan",
    "chebyshev",
    "uint8",
]


def scans_of(rig, name):
    """For each precision: the true keys, the terms, and a function that lists rows."""
    rows = 300 if rig.slow else 2500
    data, queries, _, metric = SOURCES[name](0, rows, 1 if rig.slow else 20)
    factor = 2 if metric == "cosine" else 1
    keys = [key * factor for key, _ in all_distances(data, queries, metric)]
    measure, backend = metric_named(metric).measure, rig.device.backend
    segment = Segment(backend, Source(data, range(rows), measure))
    store = segment._store
    for scan in backend.limits(measure, data.shape[1]).scans:
        store.pack(segment._scanner.normalization, scan.precision)
        prepared = store.prepare(backend.place(queries), scan.precision)

        def listed(lower_bounds, store=store, prepared=prepared):
            request = Request(0, rows, 1.0, np.asarray(lower_bounds, np.float32), None)
            rig.paths_checked += 1  # the scan is called directly
            starts, counts, found, upper_bounds = map(
                to_host, store.shortlist(prepared, request)[:4]
            )
            parts = [slice(a, a + n) for a, n in zip(starts, counts, strict=True)]
            return [(found[part], upper_bounds[part]) for part in parts]

        yield np.array(keys), to_host(prepared.terms), data.shape[1], listed


def check_upper_bounds(rig, name):
    for keys, terms, dims, listed in scans_of(rig, name):
        scores = bounds.least_score(keys, terms[:, :, None], dims)
        for mine, (rows, upper_bounds) in zip(scores, listed([-np.inf] * len(keys)), strict=True):
            assert sorted(rows) == list(range(len(mine)))
            assert (upper_bounds >= mine[rows]).all()
        # The coarser upper bounds, of tiles, groups and runs, show only in what they let through.
        lower_bounds = np.sort(scores)[:, -20].astype(np.float32)
        for mine, lower_bound, (rows, _) in zip(
            scores, lower_bounds, listed(lower_bounds), strict=True
        ):
            assert set(np.flatnonzero(mine >= lower_bound)) <= set(rows)


def test_no_row_scores_above_its_upper_bound(rig):
    for name in FOR_SLOW_RIGS if rig.label == "triton-interpreter" else SOURCES:
        check_upper_bounds(rig, name)


def test_the_check_notices_a_missing_rounding_term(monkeypatch):
    from support.devices import RIGS

    monkeypatch.setattr("surefoot._backends.host.rounding", lambda precision, dims: -(2.0**-20))
    with pytest.raises(AssertionError):
        check_upper_bounds(next(rig for rig in RIGS if rig.backend == "cpu"), "positive")
