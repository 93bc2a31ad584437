"""The same programs, run on FAISS and on surefoot.faiss."""

import importlib
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.faiss_programs import IDS, QUERIES, ROWS, assert_same, build
from support.shared import shared_file

import surefoot.faiss as ours

faiss = pytest.importorskip("faiss")

METRICS = {"METRIC_L2": 10, "METRIC_INNER_PRODUCT": 7, "METRIC_L1": 9, "METRIC_Linf": 1.6}
KINDS = ["Flat", "IDMap,Flat", "Flat,IDMap2"]


def agree(program):
    assert_same(program(ours), program(faiss))


@pytest.mark.parametrize("count", [0, 3, 2000])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", KINDS)
def test_search_and_range_search(kind, metric, count):
    def program(lib):
        index = build(lib, kind, metric, count)
        return [
            (type(index).__name__, index.d, index.ntotal, index.metric_type, index.is_trained),
            index.search(QUERIES, 5),
            index.search(QUERIES[:0], 5),
            index.assign(QUERIES, 2),
            index.range_search(QUERIES, METRICS[metric]),
            index.range_search(QUERIES[:2], -1),
        ]

    agree(program)


@pytest.mark.parametrize(("name", "ids"), [("IndexFlatL2", [0, 1]), ("IndexFlatIP", [])])
def test_the_range_is_strict(name, ids):
    def program(lib):
        index = getattr(lib, name)(1)
        index.add(np.float32([[1], [2], [3], [4]]))
        return index.range_search(np.float32([[1]]), 4)

    agree(program)
    assert program(ours)[2].tolist() == ids


CHOSEN = np.arange(0, 6000, 7)
BITMAP = np.packbits(np.arange(1500) % 3 == 0, bitorder="little")
SELECTORS = {
    "all": lambda lib: lib.IDSelectorAll(),
    "range": lambda lib: lib.IDSelectorRange(100, 900),
    "fewer than k": lambda lib: lib.IDSelectorRange(5, 8),
    "none": lambda lib: lib.IDSelectorRange(0, 0),
    "batch": lambda lib: lib.IDSelectorBatch(CHOSEN),
    "pointer": lambda lib: lib.IDSelectorBatch(50, lib.swig_ptr(CHOSEN)),
    "array": lambda lib: lib.IDSelectorArray(CHOSEN[:200]),
    "bitmap": lambda lib: lib.IDSelectorBitmap(BITMAP),
    "bitmap pointer": lambda lib: lib.IDSelectorBitmap(100, lib.swig_ptr(BITMAP)),
    "not": lambda lib: lib.IDSelectorNot(lib.IDSelectorBatch(CHOSEN)),
    "and": lambda lib: lib.IDSelectorAnd(lib.IDSelectorRange(0, 999), lib.IDSelectorBatch(CHOSEN)),
    "or": lambda lib: lib.IDSelectorOr(lib.IDSelectorRange(0, 99), lib.IDSelectorBatch(CHOSEN)),
    "xor": lambda lib: lib.IDSelectorXOr(lib.IDSelectorRange(0, 999), lib.IDSelectorBatch(CHOSEN)),
    "callback": lambda lib: lib.PyCallbackIDSelector(lambda id_: id_ % 5 == 1),
}


@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("kind", ["Flat", "IDMap2,Flat"])
def test_selectors(kind, selector):
    def program(lib):
        index, chosen = build(lib, kind), SELECTORS[selector](lib)
        index.remove_ids(np.arange(0, 300, 2))
        params = lib.SearchParameters(sel=chosen)
        return [
            [chosen.is_member(id_) for id_ in (0, 6, 7, 100, 10**6)],
            index.search(QUERIES[:4], 5, params=params),
            index.range_search(QUERIES[:4], 12, params=params),
            index.remove_ids(chosen),
            index.search(QUERIES, 5),
        ]

    agree(program)


@pytest.mark.parametrize("kind", ["Flat", "IDMap2,Flat"])
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("aaarrsscmx"), st.integers(1, 60)), max_size=25))
def test_any_history_gives_the_same_answers_and_bytes(kind, steps):
    def program(lib):
        index, used, seen = build(lib, kind, count=0), 0, []
        for step, size in steps:
            if step in "am":
                target = index
                if step == "m":
                    target = lib.clone_index(index)
                    target.reset()
                rows, used = ROWS[used : used + size], used + size
                if kind == "Flat":
                    target.add(rows)
                else:  # FAISS lets ids repeat, and be negative.
                    target.add_with_ids(rows, np.arange(size) * 3 - 5)
                if step == "m":
                    index.merge_from(target)
                    seen.append(target.ntotal)
            elif step == "r":
                seen.append(index.remove_ids(np.arange(-5, 200, size)))
            elif step == "s":
                seen.append(index.search(QUERIES[:3], size))
            elif step == "c":
                index = lib.deserialize_index(lib.serialize_index(lib.clone_index(index)))
            else:
                index.reset()
            seen.append(lib.serialize_index(index))
        return seen

    agree(program)


def test_reconstruction():
    def program(lib):
        flat, mapped = build(lib, count=9), build(lib, "IDMap2,Flat", count=9)
        flat.remove_ids(np.array([2]))
        flat.add(ROWS[20:22])
        mapped.remove_ids(IDS[:2])
        mapped.add_with_ids(ROWS[30:31], IDS[5:6])
        return [
            flat.reconstruct(2),
            flat.reconstruct_n(),
            flat.reconstruct_n(3, 4),
            flat.reconstruct_batch([9, 0, 9, 4]),
            flat.search_and_reconstruct(QUERIES, 12),
            mapped.reconstruct(int(IDS[5])),
            mapped.reconstruct_batch(IDS[8:1:-1]),
            lib.downcast_index(mapped.index).reconstruct_n(0, 8),
            lib.vector_to_array(mapped.id_map),
            (mapped.id_map.size(), mapped.id_map.at(1)),
        ]

    agree(program)


def test_results_go_into_given_arrays():
    def program(lib):
        distances, ids = np.empty((30, 4), np.float32), np.empty((30, 4), np.int64)
        build(lib).search(QUERIES, 4, D=distances, I=ids)
        return distances, ids

    agree(program)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("count", [3, 2000])
def test_knn(metric, count):
    agree(lambda lib: lib.knn(QUERIES, ROWS[:count], 5, getattr(lib, metric)))


def test_normalize():
    def program(lib):
        rows = np.tile(ROWS, (4, 1))
        rows[3] = 0
        return lib.normalize_L2(rows), rows

    agree(program)


def test_constants():
    names = [name for name in ours.__all__ if name.startswith(("METRIC", "IO_FLAG"))]
    agree(lambda lib: [getattr(lib, name) for name in names])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda lib: build(lib).search(QUERIES[:, :5], 1),
        lambda lib: build(lib).search(QUERIES, 0),
        lambda lib: build(lib).search(QUERIES[0], 1),
        lambda lib: build(lib).add(ROWS[:, :5]),
        lambda lib: build(lib).add_with_ids(ROWS, IDS),
        lambda lib: build(lib).reconstruct(2000),
        lambda lib: build(lib).reconstruct(-1),
        lambda lib: build(lib).reconstruct_n(1999, 2),
        lambda lib: build(lib).merge_from(lib.IndexFlatL2(3)),
        lambda lib: build(lib, "IDMap,Flat").add(ROWS),
        lambda lib: build(lib, "IDMap,Flat").add_with_ids(ROWS, IDS[:5]),
        lambda lib: build(lib, "IDMap,Flat").reconstruct(int(IDS[0])),
        lambda lib: build(lib, "IDMap2,Flat").reconstruct(10**6),
        lambda lib: lib.IndexIDMap(build(lib)),
        lambda lib: lib.index_factory(12, "Nonsense"),
        lambda lib: lib.read_index("missing.faiss"),
        lambda lib: lib.write_index(build(lib), "missing/index.faiss"),
        lambda lib: lib.deserialize_index(lib.serialize_index(build(lib))[:-1]),
        lambda lib: lib.normalize_L2(QUERIES),
    ],
)
def test_mistakes_raise_what_programs_catch(mistake):
    with pytest.raises((AssertionError, RuntimeError, TypeError, ValueError)) as expected:
        mistake(faiss)
    with pytest.raises(expected.type):
        mistake(ours)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", KINDS)
def test_files_go_both_ways(tmp_path, kind, metric):
    paths = {lib: str(tmp_path / lib.__name__) for lib in (ours, faiss)}
    for lib, path in paths.items():
        lib.write_index(build(lib, kind, metric), path)
    assert (tmp_path / ours.__name__).read_bytes() == (tmp_path / "faiss").read_bytes()

    def program(lib):
        index = lib.read_index(paths[faiss if lib is ours else ours])
        return type(index).__name__, index.search(QUERIES, 5)

    agree(program)


@pytest.mark.parametrize("name", ["banking200_flatip", "sift1k_flatl2", "sift200_idmap2"])
def test_other_peoples_files(tmp_path, name):
    path = shared_file(f"data/formats/{name}.faiss")

    def program(lib):
        index = lib.read_index(str(path))
        flat = lib.downcast_index(getattr(index, "index", index))
        return type(index).__name__, index.search(flat.reconstruct_n(0, 10), 5)

    agree(program)
    ours.write_index(ours.read_index(path), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_files_of_other_index_types_are_refused():
    data = faiss.serialize_index(faiss.IndexHNSWFlat(4, 8))
    with pytest.raises(RuntimeError, match="not a flat FAISS index"):
        ours.deserialize_index(data)


def test_objects_of_real_faiss_are_refused():
    with pytest.raises(TypeError, match=r"must be one of surefoot\.faiss"):
        build(ours).remove_ids(faiss.IDSelectorAll())
    for use in (ours.IndexIDMap, ours.serialize_index):
        with pytest.raises(RuntimeError, match=r"faiss\..*IndexFlatL2 is not supported"):
            use(faiss.IndexFlatL2(4))


def test_every_other_index_type_can_be_named():
    for name in dir(faiss):
        kind = getattr(faiss, name)
        if name.startswith("Index") and isinstance(kind, type) and issubclass(kind, faiss.Index):
            assert isinstance(getattr(ours, name), type)


@pytest.mark.parametrize("count", [0, 2000])
@pytest.mark.parametrize("kind", KINDS)
def test_streams(tmp_path, kind, count):
    def program(lib):
        file, path, vector = io.BytesIO(), str(tmp_path / lib.__name__), lib.VectorIOWriter()
        for make in (
            lambda: lib.BufferedIOWriter(lib.PyCallbackIOWriter(file.write, 1000)),
            lambda: lib.FileIOWriter(path),
            lambda: vector,
        ):
            writer = make()
            lib.write_index(build(lib, kind, count=count), writer)
            lib.write_index(build(lib, count=3), writer)
            del writer
        data, from_vector = lib.vector_to_array(vector.data), lib.VectorIOReader()
        assert data.tobytes() == file.getvalue() == (tmp_path / lib.__name__).read_bytes()
        lib.copy_array_to_vector(data, from_vector.data)
        file.seek(0)
        callback = lib.PyCallbackIOReader(lambda size: file.read(min(size, 777)))
        readers = lib.BufferedIOReader(callback), lib.FileIOReader(path), from_vector
        return data, [lib.read_index(each).search(QUERIES, 2) for each in readers for _ in "ab"]

    agree(program)


@pytest.mark.parametrize("count", [1, 50])
def test_the_rows_and_ids_as_vectors(count):
    def program(lib):
        index, mapped = build(lib, count=count + 1), build(lib, "IDMap2,Flat", count=count)
        index.remove_ids(np.array([0]))
        lib.copy_array_to_vector(np.arange(count) + 7, mapped.id_map)
        mapped.construct_rev_map()
        return [
            lib.rev_swig_ptr(index.get_xb(), count * 12).copy(),
            lib.vector_to_array(index.codes),
            (index.codes.size(), index.codes.at(5)),
            mapped.reconstruct(7),
        ]

    agree(program)


@pytest.mark.parametrize("metric", METRICS)
def test_pairwise_distances(metric):
    agree(lambda lib: lib.pairwise_distances(QUERIES, ROWS, getattr(lib, metric)))
    agree(
        lambda lib: lib.pairwise_distances(ROWS[:200], np.tile(ROWS, (3, 1)), getattr(lib, metric))
    )
    index = build(ours, metric=metric)
    distances, ids = index.search(QUERIES, 9)
    every = ours.pairwise_distances(QUERIES, ROWS, index.metric_type)
    assert np.array_equal(np.take_along_axis(every, ids, 1), distances)


def test_which_metrics_are_similarities():
    codes = [getattr(faiss, name) for name in dir(faiss) if name.startswith("METRIC_")]
    agree(lambda lib: list(map(lib.is_similarity_metric, codes)))


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(1, 12), st.booleans())
def test_result_heaps(seed, k, keep_max):
    def program(lib):
        random, heap = np.random.default_rng(seed), lib.ResultHeap(5, k, keep_max)
        distances = random.permutation(60).astype(np.float32).reshape(3, 5, 4) - 30
        ids = random.integers(99, size=(3, 5, 4))
        heap.add_result(distances[0], ids[0])
        heap.add_result_subset(np.array([4, 1]), distances[1, :2], ids[1, :2])
        heap.add_result_subset(np.array([1, 0]), distances[2, :2], ids[2, 0])
        heap.finalize()
        ordered = np.sort(distances)[..., :: -1 if keep_max else 1].copy()
        return heap.D, heap.I, lib.merge_knn_results(ordered, ids, keep_max)

    agree(program)


@pytest.mark.parametrize("metric", ["METRIC_L2", "METRIC_INNER_PRODUCT"])
def test_exhaustive_search(metric):
    def program(lib):
        module = importlib.import_module(f"{lib.__name__}.contrib.exhaustive_search")
        index, radius, blocks = build(lib, metric=metric), METRICS[metric], np.split(ROWS, [2, 900])
        code, queries = index.metric_type, QUERIES.astype(np.float32)
        batches = list(module.exponential_query_iterator(queries, 2, 7))
        found, keep_max = index.range_search(queries, radius), lib.is_similarity_metric(code)
        limited = [
            module.range_search_max_results(index, iter(batches), radius, **limits)
            for limits in ({"max_results": 99}, {"min_results": 50, "clip_to_min": True})
        ]
        return [
            batches,
            module.knn_ground_truth(queries, iter(blocks), 5, code, ngpu=0),
            module.range_ground_truth(queries, iter(blocks), radius, code, ngpu=0),
            module.threshold_radius(*found, 8.5, keep_max),
            module.range_search_gpu(queries, radius, index, index, gpu_k=5)[0],
            [(np.array(each[0]), *each[1:]) for each in limited],
        ]

    agree(program)
