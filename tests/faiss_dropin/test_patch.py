"""The patch on an installed FAISS, in this process."""

import copy
import gc
import io
import pickle
import sys
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.faiss_programs import IDS, QUERIES, ROWS, assert_same, build

import surefoot as sf
import surefoot.faiss as ours
from surefoot._devices.registry import named as info_of
from surefoot.faiss import _gpu, patch, summary, unpatch
from surefoot.faiss._convertible import faiss_itself

faiss = pytest.importorskip("faiss")

KINDS = ["Flat", "IDMap,Flat", "IDMap2,Flat"]


@pytest.fixture(autouse=True)
def unpatched_afterwards():
    yield
    unpatch()


def agree(program):
    expected = program()
    with patch():
        assert_same(program(), expected)


def filled(index):
    index.train(ROWS)
    index.add(ROWS)
    return index


@pytest.mark.parametrize("kind", KINDS)
def test_a_flat_index_is_surefoots_however_it_is_made(kind, tmp_path):
    theirs, path = build(faiss, kind), str(tmp_path / "index")
    faiss.write_index(theirs, path)
    saved, expected = pickle.dumps(theirs), theirs.search(QUERIES, 5)
    with patch("reference"):
        made = build(faiss, kind)
        indexes = [
            made,
            faiss.read_index(path),
            faiss.deserialize_index(faiss.serialize_index(made)),
            faiss.clone_index(made),
            faiss.downcast_index(made),
            copy.deepcopy(made),
            pickle.loads(saved),
            pickle.loads(pickle.dumps(made)),
        ]
        for index in indexes:
            assert "on surefoot" in repr(index)
            assert isinstance(index, type(theirs)) and isinstance(index, ours.Index)
            assert_same(index.search(QUERIES, 5), expected)
    assert (summary().served, summary().declined) == ({"reference": len(indexes)}, {})
    assert_same(made.search(QUERIES, 5), expected)
    assert b"surefoot" not in pickle.dumps(made)
    assert_same(pickle.loads(pickle.dumps(made)).search(QUERIES, 5), expected)


def test_unpatch_restores_every_name():
    def names():
        return [dict(vars(each)) for each in (faiss, faiss.IndexFlatL2, faiss.IndexIVF)]

    before, finders = names(), list(sys.meta_path)
    patch()
    with patch("reference"):
        assert filled(faiss.IndexFlatL2(12))._rows.device == "reference"
    assert faiss.IndexFlatL2(12)._rows.device == "auto"
    unpatch()
    assert (names(), sys.meta_path) == (before, finders)
    assert not isinstance(faiss.IndexFlatL2(12), ours.Index)


def test_names_that_were_imported_earlier_are_reached(monkeypatch):
    monkeypatch.setitem(sys.modules, "earlier", types.ModuleType("earlier"))
    module = sys.modules["earlier"]
    exec("from faiss import IndexFlatIP, index_factory as factory", vars(module))
    with patch():
        assert isinstance(module.IndexFlatIP(4), ours.IndexFlatIP)
        assert isinstance(module.factory(4, "Flat"), ours.IndexFlat)
    assert module.factory is faiss.index_factory


def refined():
    return faiss.IndexRefine(faiss.IndexLSH(12, 32), faiss.IndexFlatL2(12))


def sharded():
    index = faiss.IndexShards(12)
    for _ in range(2):
        index.add_shard(faiss.IndexFlatL2(12))
    return index


OTHERS = {
    "IndexIVFFlat": lambda: faiss.IndexIVFFlat(faiss.IndexFlatL2(12), 12, 8),
    "IndexIVFPQ": lambda: faiss.IndexIVFPQ(faiss.IndexFlatL2(12), 12, 8, 2, 3),
    "IndexPQ": lambda: faiss.index_factory(12, "PQ2x3np"),
    "IndexHNSWFlat": lambda: faiss.IndexHNSWFlat(12, 4),
    "IndexPreTransform": lambda: faiss.IndexPreTransform(
        faiss.PCAMatrix(12, 4), faiss.IndexFlatL2(4)
    ),
    "IndexRefine": refined,
    "IndexShards": sharded,
}


@pytest.fixture
def one_thread():
    """HNSW's graph depends on the order in which threads add rows."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    yield
    faiss.omp_set_num_threads(before)


@pytest.mark.parametrize("name", OTHERS)
def test_other_indexes_stay_with_faiss(name, one_thread):
    def program():
        index = filled(OTHERS[name]())
        gc.collect(0)
        again = index if name == "IndexShards" else pickle.loads(pickle.dumps(index))
        return index.search(QUERIES, 5), again.search(QUERIES, 5)

    agree(program)
    assert (summary().served, summary().declined) == ({}, {f"surefoot has no {name}": 2})


def test_a_quantizer_is_one_object_for_both_libraries():
    def program():
        trained, given = faiss.IndexFlatL2(12), faiss.IndexFlatIP(12)
        given.add(ROWS[:8])
        found = [given.search(QUERIES, 2)]
        for quantizer in (trained, given):
            index = filled(faiss.IndexIVFFlat(quantizer, 12, 8, quantizer.metric_type))
            found += [index.search(QUERIES, 3), quantizer.ntotal, quantizer.search(QUERIES, 2)]
        return found

    agree(program)
    assert str(summary()).splitlines() == [
        "surefoot did 1 of 5 neighbour searches",
        "        1 on cpu",
        "        2 by FAISS: surefoot has no IndexIVFFlat",
        "        1 by FAISS: FAISS's own code has used this IndexFlatL2",
        "        1 by FAISS: FAISS's own code has used this IndexFlatIP",
    ]


def test_kmeans_and_binary_indexes_work():
    def program():
        means, bits = faiss.Kmeans(12, 5, niter=3), faiss.IndexBinaryFlat(48 * 8)
        means.train(ROWS)
        bits.add(ROWS.view(np.uint8))
        return means.centroids, means.assign(QUERIES), bits.search(ROWS[:2].view(np.uint8), 1)

    agree(program)


def write_through_a_pointer(index):
    flat = faiss.downcast_index(getattr(index, "index", index))
    if flat.ntotal:
        faiss.rev_swig_ptr(flat.get_xb(), 12)[:] = QUERIES[0]


STEPS = {
    "search": lambda index: index.search(QUERIES[:3], 4),
    "remove": lambda index: index.remove_ids(np.arange(0, 6000, 3)),
    "select": lambda index: index.search(
        QUERIES[:3], 4, params=faiss.SearchParameters(sel=faiss.IDSelectorRange(9, 3000))
    ),
    "remove selected": lambda index: index.remove_ids(faiss.IDSelectorRange(0, 5)),
    "a method of FAISS's": lambda index: index.sa_code_size(),
    "pointer": write_through_a_pointer,
    "metric": lambda index: setattr(index, "metric_type", faiss.METRIC_L2),
    "verbose": lambda index: setattr(index, "verbose", False),
    "id pointer": lambda index: (
        faiss.rev_swig_ptr(index.id_map.data(), index.ntotal).tolist()
        if hasattr(index, "id_map") and index.ntotal
        else 0
    ),
    "ids": lambda index: faiss.vector_to_array(index.id_map) if hasattr(index, "id_map") else 0,
}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=30)
@given(st.lists(st.sampled_from([*STEPS, "add", "add"]), max_size=8))
def test_any_history_gives_faisss_answers_and_bytes(kind, steps):
    def program():
        index, seen = build(faiss, kind, count=20), []
        for number, step in enumerate(steps, 1):
            some = slice(20 * number, 20 * number + 20)
            if step != "add":
                seen.append(STEPS[step](index))
            elif kind == "Flat":
                index.add(ROWS[some])
            else:
                index.add_with_ids(ROWS[some], IDS[some])
        return seen, faiss.serialize_index(index)

    patch()  # It stays from one example to the next.
    with faiss_itself():
        expected = program()
    assert_same(program(), expected)


@pytest.mark.parametrize("kind", ["Flat", "IDMap2,Flat"])
def test_bound_methods_follow_their_index_to_faiss(kind):
    def program():
        index, key = build(faiss, kind, count=20), 3 if kind == "Flat" else int(IDS[3])
        calls = [
            (index.train, ROWS),
            (index.add, ROWS[20:40]) if kind == "Flat" else (index.add_with_ids, ROWS, IDS + 6000),
            (index.merge_from, faiss.index_factory(12, kind)),
            (index.search, QUERIES, 3),
            (index.assign, QUERIES, 3),
            (index.range_search, QUERIES, 9.0),
            (index.reconstruct, key),
            (index.remove_ids, np.array([key])),
            (index.reset,),
        ]
        faiss.IndexShards(12).add_shard(index)
        return [(method(*arguments), index.ntotal) for method, *arguments in calls]

    agree(program)


def test_a_method_that_the_program_has_wrapped_stays_wrapped():
    def program():
        index = build(faiss, count=20)
        search = index.search
        index.search = lambda queries: search(queries, 2)
        index.get_xb()
        return index.search(QUERIES)

    agree(program)


def test_an_id_map_follows_its_inner_index_to_faiss():
    def program():
        flat = faiss.IndexFlatL2(12)
        index = faiss.IndexIDMap2(flat)
        index.add_with_ids(ROWS, IDS)
        codes = flat.sa_encode(ROWS[:2])
        del flat
        return codes, index.reconstruct(int(IDS[7])), index.search(QUERIES, 3)

    agree(program)
    assert summary().declined == {"FAISS's own code has used this IndexIDMap2": 1}


@pytest.mark.parametrize("older_first", [False, True])
def test_indexes_from_before_the_patch_stay_and_merge(older_first):
    older, expected = build(faiss, count=9), build(faiss, count=9)
    expected.add(ROWS[:9])
    with patch():
        older.search(QUERIES, 1)
        first, second = (older, build(faiss, count=9))[:: 1 if older_first else -1]
        first.merge_from(second)
        assert_same(
            [faiss.serialize_index(first), second.ntotal], [faiss.serialize_index(expected), 0]
        )
    assert "older than the patch" in str(summary())


def test_flat_indexes_that_surefoot_cannot_serve_are_named():
    class Mine(faiss.IndexFlatL2):
        pass

    with_nan = build(faiss, count=9)
    with_nan.add(np.full((1, 12), np.nan))
    data = faiss.serialize_index(with_nan)
    with patch():
        filled(faiss.IndexFlat(12, faiss.METRIC_Canberra)).search(QUERIES, 1)
        faiss.knn(QUERIES, ROWS, 1, faiss.METRIC_Canberra)
        faiss.knn(QUERIES, ROWS, 1)
        filled(Mine(12)).search(QUERIES, 1)
        faiss.deserialize_index(data).search(QUERIES, 1)
        build(faiss, "IDMap,HNSW4", count=9).search(QUERIES, 1)
    reasons = [reason.partition(": row 9")[0] for reason in summary().declined.elements()]
    assert reasons == [
        *["surefoot has no metric 20"] * 2,
        "Mine is the program's own subclass",
        "surefoot refuses the index",
        "surefoot has no IndexHNSWFlat",
    ]
    assert summary().served == {"cpu": 1}


def test_a_metric_that_was_assigned_survives_both_conversions():
    theirs = filled(faiss.IndexFlatL2(12))
    theirs.metric_type = faiss.METRIC_INNER_PRODUCT

    def program():
        index = pickle.loads(pickle.dumps(theirs))
        return index.search(QUERIES, 3), index.sa_code_size(), index.search(QUERIES, 3)

    agree(program)
    assert (summary().served.total(), summary().declined.total()) == (1, 1)


def test_a_faiss_with_gpu_code_keeps_its_own_for_what_is_not_surefoots(monkeypatch):
    moved = []

    def move(index, **options):
        moved.append(isinstance(index, ours.Index))
        return index

    monkeypatch.setattr(faiss, "StandardGpuResources", object, raising=False)
    monkeypatch.setattr(faiss, "index_cpu_to_all_gpus", move)
    with patch():
        faiss.index_cpu_to_all_gpus(faiss.IndexLSH(12, 8))
        faiss.Kmeans(12, 2, niter=1, gpu=2).train(ROWS)
        assert faiss.StandardGpuResources is object
    assert moved == [False, False]


def test_faisss_own_streams_carry_surefoots_indexes():
    def program():
        file = io.BytesIO()
        faiss.write_index(
            build(faiss), faiss.BufferedIOWriter(faiss.PyCallbackIOWriter(file.write))
        )
        file.seek(0)
        index = faiss.read_index(faiss.BufferedIOReader(faiss.PyCallbackIOReader(file.read)))
        return file.getvalue(), index.search(QUERIES, 3)

    agree(program)
    assert summary().served == {"cpu": 1}


def test_a_named_device_is_checked_and_warns_when_faiss_searches():
    with pytest.raises(sf.SurefootError, match="cpu:99"):
        patch("cpu:99")
    with patch("cpu"), pytest.warns(RuntimeWarning, match="not in surefoot on cpu, as") as caught:
        filled(faiss.IndexLSH(12, 8)).search(QUERIES, 1)
        faiss.knn(QUERIES, ROWS, 1, faiss.METRIC_Canberra)
        means = faiss.Kmeans(12, 2, niter=1)
        means.train(ROWS)
        means.assign(QUERIES)  # FAISS's own Python code searches.
    assert [each.filename for each in caught] == [__file__] * 3
    assert str(caught[0].message).endswith("surefoot has no IndexLSH")


@pytest.mark.skipif(hasattr(faiss, "StandardGpuResources"), reason="this FAISS has GPU code")
@pytest.mark.parametrize(
    "call",
    [
        lambda: faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), 0, build(faiss)),
        lambda: faiss.index_gpu_to_cpu(build(faiss)),
        lambda: faiss.index_cpu_to_all_gpus(build(faiss)),
        lambda: faiss.index_cpu_to_gpus_list(build(faiss), gpus=[0]),
        lambda: faiss.index_cpu_to_gpu_multiple_py([None], build(faiss)),
        lambda: faiss.knn_gpu(None, ROWS, ROWS, 1),
    ],
)
def test_without_a_gpu_a_gpu_call_fails_as_in_faiss(call, monkeypatch):
    monkeypatch.setattr(_gpu, "gpus", list)
    with pytest.raises((AttributeError, NameError, ValueError)) as expected:
        call()
    with patch(), pytest.raises(expected.type) as found:
        call()
    assert found.type is expected.type


@pytest.mark.skipif(hasattr(faiss, "StandardGpuResources"), reason="this FAISS has GPU code")
def test_a_gpu_program_runs_on_a_faiss_without_gpus(monkeypatch):
    monkeypatch.setattr(_gpu, "gpus", lambda: [info_of("reference")])
    expected = build(faiss).search(QUERIES, 3)
    with patch():
        resources, options = faiss.StandardGpuResources(), faiss.GpuMultipleClonerOptions()
        assert faiss.get_num_gpus() == 1
        for index in (
            faiss.index_cpu_to_gpu(resources, 0, build(faiss)),
            faiss.index_cpu_to_all_gpus(build(faiss), co=options),
            filled(faiss.GpuIndexFlatL2(resources, 12)),
        ):
            assert_same(index.search(QUERIES, 3), expected)
        assert_same(faiss.knn_gpu(resources, QUERIES, ROWS, 3), expected)
        assert summary().served == {"reference": 4}
        with pytest.warns(RuntimeWarning, match="IndexFlatL2 has left reference") as left:
            inverted = faiss.IndexIVFFlat(faiss.GpuIndexFlatL2(resources, 12), 12, 1)
        with pytest.warns(RuntimeWarning, match="IndexIVFFlat stays on the CPU") as stayed:
            inverted = faiss.index_cpu_to_gpu(resources, 0, inverted)
        assert left[0].filename == stayed[0].filename == __file__
        assert_same(faiss.index_gpu_to_cpu(filled(inverted)).search(QUERIES, 3), expected)
    assert not hasattr(faiss, "StandardGpuResources")
