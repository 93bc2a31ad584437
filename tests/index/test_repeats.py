"""The short path of a small search that is shaped like an earlier one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.answers import assert_identical, nearest
from support.faults import faulty
from support.toy_backend import open_toy

import surefoot as sf
from surefoot._errors import OutOfMemoryError
from surefoot._protocols import bounds
from surefoot._search.policy import ScanPolicy

RANDOM = np.random.default_rng(0)
DATA, QUERIES = RANDOM.normal(size=(3000, 24)), RANDOM.normal(size=(80, 24))


@pytest.fixture
def long_paths(monkeypatch):
    taken, settle = [], ScanPolicy.settle
    monkeypatch.setattr(ScanPolicy, "settle", lambda *given: taken.append(settle(*given)))
    return taken


def spoiled(spoilers):
    """An index whose shortlists each pass through the next of these, while there are any."""

    def shortlist(real, *arguments):
        return spoilers.pop(0)(real(*arguments)) if spoilers else real(*arguments)

    return sf.Index(DATA, device=faulty(open_toy(), shortlist=shortlist))


def low_bounds(shortlist):
    return shortlist._replace(upper_bounds=shortlist.upper_bounds - 2.0**62)


def emptied(shortlist):
    return shortlist._replace(counts=shortlist.counts * 0)


def no_memory(shortlist):
    raise OutOfMemoryError("planted")


@pytest.mark.parametrize("count", [1, 40], ids=["alone", "with-canaries"])
@pytest.mark.parametrize("spoiler", [None, emptied, no_memory])
def test_it_answers_or_gives_way(long_paths, count, spoiler):
    index = spoiled(spoilers := [])
    index.search(QUERIES[-count:], 3)
    spoilers += [spoiler] if spoiler else []
    found = index.search(QUERIES[:count], 3)
    assert_identical(found, nearest(DATA, QUERIES[:count], 3))
    assert (len(long_paths), found.report.precision) == (2 if spoiler else 1, "int8")


def test_the_long_path_goes_on_from_a_scan_that_left_a_query_open(long_paths):
    def first_emptied(shortlist):
        return shortlist._replace(counts=shortlist.counts * (np.arange(len(shortlist.counts)) > 0))

    index, scanned = spoiled(spoilers := []), []
    index.search(QUERIES[40:], 3)
    spoilers += [first_emptied, *[lambda found: scanned.append(len(found.counts)) or found] * 2]
    for _ in range(2):
        assert_identical(index.search(QUERIES[:40], 3), nearest(DATA, QUERIES[:40], 3))
    assert (len(long_paths), scanned[0]) == (2, 1)


def test_its_faults_count_like_any_others():
    index = spoiled(spoilers := [])
    index.search(QUERIES[-1:], 3)
    spoilers.append(low_bounds)
    with pytest.warns(RuntimeWarning, match="got 1 scans wrong"):
        assert_identical(index.search(QUERIES[:1], 3), nearest(DATA, QUERIES[:1], 3))
    spoilers += [low_bounds] * 3
    with pytest.raises(sf.SurefootError, match="3 times in a row"):
        index.search(QUERIES[:1], 3)


def test_a_mask_or_a_filter_never_meets_the_scan_of_another():
    index = sf.Index(DATA, device=open_toy(), groups=np.arange(len(DATA)) % 2)
    for filters, first in [
        ({}, None),
        ({"allow": np.arange(1, len(DATA), 2)}, 1),
        ({}, None),
        ({"not_in_group": [1]}, 0),
        ({"not_in_group": [0]}, 1),
        ({}, None),
    ]:
        ids = np.arange(len(DATA)) if first is None else np.arange(first, len(DATA), 2)
        distances, positions = nearest(DATA[ids], QUERIES[:1], 9)
        assert_identical(index.search(QUERIES[:1], 9, **filters), (distances, ids[positions]))


_NUMBERS = st.sampled_from([0.0, 1.0, 2.0, -1.0, 1e308, np.inf, -np.inf, np.nan]) | st.floats()


@given(st.lists(st.tuples(*[_NUMBERS] * 6), min_size=1, max_size=2))
def test_the_plain_certificate_is_the_whole_one(queries):
    keys, thresholds, lowest, *terms = np.array(queries).T
    terms = np.array(terms)
    whole = bounds.is_certified(keys, thresholds, terms, 24) & (lowest >= terms[0])
    assert bounds.all_plainly_certified(keys, thresholds, terms, lowest, 24) == whole.all()
