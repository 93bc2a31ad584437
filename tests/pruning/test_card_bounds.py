"""On every GPU backend, the cell bound and the prefix bound hold for every row."""

from dataclasses import replace

import numpy as np
import pytest
from support.adverse import ADVERSE, QUERIES, ROWS
from support.hard_cases import CASES
from support.pruning import CARDS, in_cells, segment_of, with_prefixes

from surefoot._protocols.bounds import least_score
from surefoot._protocols.card_pruning import CellTable
from surefoot._protocols.metrics import METRICS, exact_keys, widen
from surefoot._protocols.pruning import MOST_TREE_DIMS
from surefoot._protocols.search import Request
from surefoot._search.certify import _thresholds
from surefoot._util.arrays import to_host

pytestmark = pytest.mark.parametrize("card", CARDS)

PRODUCTS = ["euclidean", "cosine", "inner_product"]
OTHERS = ["manhattan", "chebyshev"]


@pytest.fixture(autouse=True)
def scans_of_few_rows(card, monkeypatch):
    """A real card would not scan, and so not pack, as few rows as these."""
    limits = card.device.backend.limits

    def lowered(measure, dims):
        own = limits(measure, dims)
        return replace(own, scans=tuple(replace(s, least=min(s.least, 64)) for s in own.scans))

    monkeypatch.setattr(card.device.backend, "limits", lowered)


def problems(card, metrics):
    """(rows, queries, metric, sample). The interpreter takes one for each metric."""
    adverse = [make(np.random.default_rng(0)) for make in ADVERSE]
    if card.label == "triton-interpreter":
        chosen = {"euclidean": 4, "cosine": 5, "inner_product": 1, "manhattan": 4, "chebyshev": 0}
        for metric in metrics:
            data, queries, sample = adverse[chosen[metric]]
            yield data[:250], queries, metric, data[::3] if sample is None else sample
        return
    for data, queries, sample in adverse:
        yield from ((data, queries, m, data[::3] if sample is None else sample) for m in metrics)
    for make in CASES.values():
        data, queries, _, metric = make(0, ROWS, QUERIES)
        if metric in metrics and data.shape[1] > MOST_TREE_DIMS:
            yield data[:ROWS, :200], queries[:, :200], metric, data[:ROWS:3, :200]


def all_keys(data, queries, metric):
    measure = METRICS[metric].measure
    return exact_keys(widen(queries, measure)[:, None], widen(data, measure), measure)


def test_no_row_is_nearer_than_its_cells_bound(card):
    """A table of copies of one cell, which no query reaches, gives every query's bound for it."""
    positive = []
    for data, queries, metric, sample in problems(card, PRODUCTS + OTHERS):
        count = 3 if card.label == "triton-interpreter" else 9
        cells = segment_of(in_cells(card.index(data, metric), sample, count))._scanner.cells
        (order, asked), table = cells.homes(card.device.backend.place(queries)), cells._table
        queries, asked[2] = queries[to_host(order)], -np.inf
        keys = all_keys(data, queries, metric)
        for cell in np.unique(cells.labels):
            copies = np.full(table.values.shape[1], cell)
            centres = table.centres[copies[: len(table.centres)]]
            cells._table = CellTable(centres, table.values[:, copies])
            _, bounds = cells.reach(card.device.backend.place(queries), asked)
            least = keys[:, cells.labels == cell].min(1)
            assert (bounds <= least).all()
            positive.append(((bounds > 0) & (bounds > least / 4)).mean())
    assert np.mean(positive) > 0.15


def test_no_row_scores_above_its_prefixs_bound(card):
    checked = 0
    for data, queries, metric, sample in problems(card, PRODUCTS):
        count, dims = data.shape
        if dims < 20:
            continue
        queries = queries[:1] if card.label == "triton-interpreter" else queries[3::4]
        store = segment_of(with_prefixes(card.index(data, metric), sample))._store
        keys = all_keys(data, queries, metric)
        prepared = store.prepare(card.device.backend.place(queries), "prefix")
        terms = to_host(prepared.terms)
        scores = least_score(keys, terms[:, :, None], dims)
        # With the first threshold every row is listed. The second tries the groups' bounds.
        for wanted in (keys.max(1), np.sort(keys)[:, 20]):
            request = Request(0, count, 1.0, _thresholds(wanted, terms, dims), None)
            starts, counts, rows, uppers = map(to_host, store.shortlist(prepared, request)[:4])
            for i in np.flatnonzero(np.isfinite(terms[0])):  # the others are too far to certify
                own = slice(starts[i], starts[i] + counts[i])
                assert set(np.flatnonzero(keys[i] <= wanted[i])) <= set(rows[own])
                assert (uppers[own] >= scores[i, rows[own]]).all()
                checked += 1
    assert checked >= 6
