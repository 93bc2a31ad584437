"""A faulty device gives a repaired answer or an error."""

from dataclasses import replace

import numpy as np
import pytest
from support.answers import assert_identical, nearest
from support.faults import faulty, for_calls

import surefoot as sf
from surefoot._errors import OutOfMemoryError
from surefoot._util.arrays import computable


def low_upper_bounds(shortlist, prepared, request):
    listed = shortlist(prepared, request)
    return listed._replace(upper_bounds=computable(listed.upper_bounds) - 2.0**62)


def nan_upper_bounds(shortlist, prepared, request):
    listed = shortlist(prepared, request)
    return listed._replace(upper_bounds=computable(listed.upper_bounds) * float("nan"))


def problem(rig, count=2):
    random = np.random.default_rng(0)
    return random.normal(size=(rig.rows // 2, 24)), random.normal(size=(count, 24))


@pytest.mark.parametrize("spoiler", [low_upper_bounds, nan_upper_bounds])
def test_a_passing_fault_is_repaired_and_a_lasting_one_raises(rig, spoiler):
    data, queries = problem(rig)
    with pytest.warns(RuntimeWarning, match="got 1 scans wrong"):
        result = sf.knn(
            data, queries, 3, device=faulty(rig.device, shortlist=for_calls(1, spoiler))
        )
    assert_identical(rig.ran(result, faults=1), nearest(data, queries, 3))
    with pytest.raises(sf.SurefootError, match="above its own upper bound"):
        sf.knn(data, queries, 3, device=faulty(rig.device, shortlist=spoiler))


def test_running_out_of_memory_shrinks_the_batch(rig):
    def cramped(shortlist, prepared, request):
        if len(prepared.queries) > 1:
            refusals.append(len(prepared.queries))
            raise OutOfMemoryError("no room")
        return shortlist(prepared, request)

    (data, queries), refusals = problem(rig), []
    result = sf.knn(data, queries, 3, device=faulty(rig.device, shortlist=cramped))
    assert refusals
    assert_identical(rig.ran(result), nearest(data, queries, 3))


@pytest.mark.parametrize("search", [lambda i, q: i.search(q, 3), lambda i, q: i.radius(q, 4.0)])
def test_canaries_catch_rows_that_the_scan_never_saw(search):
    from surefoot._devices import registry

    def blind_to_most(shortlist, prepared, request):
        return shortlist(prepared, replace(request, allowed=np.arange(5000) % 10 == 0))

    data = np.random.default_rng(0).normal(size=(5000, 24))
    device = faulty(registry.open_cpu(), shortlist=blind_to_most)
    limits = device.backend.limits
    device.backend.limits = lambda *arguments: replace(limits(*arguments), canaries=16, dense=False)
    with pytest.raises(sf.SurefootError, match="did not find itself"):
        search(sf.Index(data, device=device), data[:40] + 0.1)
