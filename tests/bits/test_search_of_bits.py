"""The two ways to search bits, against a plain model."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import assert_identical
from support.bits import fingerprints
from support.filtered import Model

import surefoot as sf
from surefoot._backends.cpu import bits
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._backends.host import kernel_names
from surefoot._devices import registry
from surefoot._devices.device import Device
from surefoot._protocols.metrics import METRICS
from surefoot._search.bits import bit_segment, unpacked
from surefoot._search.reductions import Radius
from surefoot._search.source import Source

UNPACKED = "unpacked"


class _BytesOnly:
    """The CPU without its kernels for bits, which makes it search them as a GPU does."""

    def __init__(self):
        self._cpu = CpuBackend()

    def __getattr__(self, name):
        if name.startswith("bit_"):
            raise AttributeError(name)
        return getattr(self._cpu, name)


@cache
def device(way):
    return Device(registry.cpu_info(), _BytesOnly() if way == UNPACKED else CpuBackend(way))


@settings(max_examples=80)
@given(
    st.integers(0, 2**32),
    st.sampled_from(["hamming", "jaccard"]),
    st.sampled_from([*kernel_names(), UNPACKED, UNPACKED, UNPACKED]),
    st.sampled_from([1, 5, 8, 32, 33, 64, 128, 166, 300]),
    st.sampled_from([0.01, 0.1, 0.5]),
    st.sampled_from([3, 70, 1024, 1700]),
)
def test_any_problem(seed, metric, way, width, density, rows):
    rng = np.random.default_rng(seed)
    data = fingerprints(rng, rows, width, density)
    queries = data[rng.choice(rows, rng.choice([1, 16]))]
    queries ^= rng.random(queries.shape) < rng.choice([0, 0.02, 0.5], (len(queries), 1))
    ids = rng.permutation(3 * rows)[:rows] if rng.random() < 0.5 else np.arange(rows)
    groups = rng.integers(rng.choice([2, 60]), size=rows) * (rng.random(rows) < 0.5)
    named = rng.choice(groups, len(queries))
    filters = [{}, {}, {"in_group": named}, {"not_in_group": named}][rng.integers(4)]
    if rng.random() < 0.3:
        filters["allow"] = ids[rng.random(rows) < rng.choice([0.01, 0.5])]
    limit = None if rng.random() < 0.7 else 300_000
    index = sf.Index(data, metric, device(way), ids, limit, groups=groups)
    model, k = Model(data, metric, ids, groups), min(rows, int(rng.choice([1, 3, 10, 200])))
    found = index.search(queries, k, **filters)
    assert_identical(found, model.search(queries, k, **filters))
    for r in (0, rng.choice(found.distances.ravel())):
        assert_identical(index.radius(queries, r, **filters), model.radius(queries, r, **filters))


@pytest.mark.parametrize("kernel", kernel_names())
@pytest.mark.parametrize("ones", [63, 64, 255, 256, 1023, 1024, 4095, 4096, 65_535, 65_536])
def test_sums_of_every_size(kernel, ones, monkeypatch):
    monkeypatch.setattr(bits, "_QUERIES_WORTH_SLICING", 0)
    monkeypatch.setattr(bits, "_FEWEST_SLICED_ROWS", 0)
    data = np.arange(ones + 3) < np.array([0, 1, ones - 1, ones, ones + 1, ones + 3])[:, None]
    for metric in ("hamming", "jaccard"):
        found = sf.knn(data, data[3:4], 6, metric, device(kernel))
        assert_identical(found, Model(data, metric).search(data[3:4], 6))


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.parametrize("sliced", [False, True])
def test_threads_that_share_one_query(metric, sliced, monkeypatch):
    monkeypatch.setattr(bits, "threads", lambda: 5)
    monkeypatch.setattr(bits, "_QUERIES_WORTH_SLICING", 0 if sliced else np.inf)
    data = np.random.default_rng(0).integers(256, size=(150_000, 6), dtype=np.uint8) & 0xEE
    index, model = sf.Index(data, metric, "cpu"), Model(data, metric)
    found = index.search(data[:2], 40)
    assert_identical(found, model.search(data[:2], 40))
    r = found.distances[0, -1]
    assert_identical(index.radius(data[:1], r), model.radius(data[:1], r))


def test_rows_whose_score_misleads_are_fetched_again():
    """Each of the 60 short rows has a higher cosine than the nearest row, but a lower Jaccard."""
    data = np.zeros((400, 256), bool)
    data[:60, :16] = True
    data[60, :30], data[60, 100:134] = True, True
    data[61:, 200:220] = True
    query = np.arange(256)[None] < 64
    found = sf.knn(data, query, 1, "jaccard", device(UNPACKED))
    assert (found.ids.tolist(), found.report.retried) == ([[60]], 1)


@pytest.mark.parametrize("weights", [None, [6], [6, 3, 2, 4]])
def test_the_certificate_holds_with_any_weights_and_no_spare_rows(monkeypatch, weights):
    """Few, small weights make rows of unlike bit counts score the same."""
    for name, value in {"_BATCH": 70, "_SPARE_ROWS": 0, "_SPARE_SHARE": 0}.items():
        monkeypatch.setattr(unpacked, name, value)
    if weights:
        table = np.resize(np.uint8(weights), 17)
        monkeypatch.setattr(unpacked, "_weights_by_count", lambda counts: table)
    rng = np.random.default_rng(0)
    for rows in (12, 40, 150):
        data, queries = (rng.random((n, 10)) < rng.random((n, 1)) for n in (rows, 300))
        for k in (1, 2, 5):
            found = sf.knn(data, queries, k, "jaccard", device(UNPACKED))
            assert 0 < found.report.retried < len(queries)
            assert_identical(found, Model(data, "jaccard").search(queries, k))


def test_copies_are_certified_by_their_ids():
    data = np.tile(np.arange(64) % 3 == 0, (500, 1))
    found = sf.knn(data, data[:2], 3, "jaccard", device(UNPACKED))
    assert (found.ids.tolist(), found.report.retried) == ([[0, 1, 2]] * 2, 0)


def test_rows_stream_if_the_host_cannot_hold_them_unpacked(monkeypatch):
    monkeypatch.setattr(unpacked, "fits_on_host", lambda size: size < 200_000)
    data = fingerprints(np.random.default_rng(0), 4000, 128)
    found = sf.Index(data, "jaccard", device(UNPACKED)).search(data[:5], 3)
    assert "streamed" in found.report.reason
    assert_identical(found, Model(data, "jaccard").search(data[:5], 3))


def test_least_scores_are_the_least():
    rng = np.random.default_rng(0)
    row_counts = np.array([0, 1, 2, 7, 20, 21, 60], np.int32)
    weights = rng.integers(1, 128, len(row_counts), np.uint8)
    for query in (1, 5, 21, 90):
        cases = [(b, c, w) for b, w in zip(row_counts, weights, strict=True) for c in range(61)]
        b, c, w = np.array([case for case in cases if case[1] <= min(query, case[0])]).T
        keys = (query + b - 2 * c) / (query + b - c)
        asked = np.concatenate([keys, np.nextafter(keys, 0), [0, np.inf]])
        found = bits.least_scores(row_counts, weights, np.full(len(asked), query, np.int32), asked)
        for scores, near in zip(found, (np.less_equal, np.less), strict=True):
            expected = np.where(near(keys, asked[:, None]), c * w, np.inf).min(1)
            np.testing.assert_array_equal(scores, expected)


@pytest.mark.parametrize("way", [kernel_names()[0], UNPACKED])
@pytest.mark.parametrize("queries", [1, 20])
def test_a_radius_with_too_many_pairs_is_refused(way, queries):
    data = np.ones((2000, 4), np.uint8)
    source = Source(data, range(2000), METRICS["jaccard"].measure)
    segment = bit_segment(device(way).backend, source)
    found, _ = segment.search(data[:queries], Radius(0.5, 2000 * queries), None)
    assert found.counts.tolist() == [2000] * queries
    with pytest.raises(MemoryError, match="smaller radius"):
        segment.search(data[:queries], Radius(0.5, 2000 * queries - 1), None)
