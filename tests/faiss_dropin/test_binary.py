"""Binary indexes: the same programs on FAISS, on surefoot.faiss, and under the patch."""

import copy
import pickle

import numpy as np
import pytest
from support.faiss_programs import IDS, assert_same

import surefoot.faiss as ours
import surefoot.formats
from surefoot.faiss import patch, summary

faiss = pytest.importorskip("faiss")

KINDS = ["BFlat", "IDMap,BFlat", "BFlat,IDMap2"]
CODES = np.random.default_rng(0).integers(256, size=(2000, 3), dtype=np.uint8)
QUERIES = CODES[:30] ^ 5


def agree(program):
    expected = program(faiss)
    assert_same(program(ours), expected)
    with patch():
        assert_same(program(faiss), expected)


def build(lib, kind="BFlat", count=2000):
    index = lib.index_binary_factory(24, kind)
    index.train(CODES)
    if kind == "BFlat":
        index.add(CODES[:count])
    else:
        index.add_with_ids(CODES[:count], np.sort(IDS)[:count])
    return index


@pytest.mark.parametrize("count", [0, 3, 2000])
@pytest.mark.parametrize("kind", KINDS)
def test_searches(kind, count):
    def program(lib):
        index, some = build(lib, kind, count), lib.IDSelectorRange(1, 900)
        return [
            (type(index).__name__, index.d, index.code_size, index.ntotal, index.metric_type),
            (isinstance(index, lib.IndexBinary), isinstance(index, lib.Index), index.is_trained),
            index.search(QUERIES, 5),
            index.search(QUERIES[:0], 5),
            index.search(QUERIES, 5, params=lib.SearchParameters(sel=some)),
            index.assign(QUERIES, 2),
            *(index.range_search(QUERIES, radius) for radius in (-1, 0, 2, 7)),
        ]

    agree(program)
    assert summary().declined == {} and (summary().served or not count)


@pytest.mark.parametrize("kind", ["BFlat", "BFlat,IDMap2"])
def test_changes(kind):
    def program(lib):
        index, key = build(lib, kind), int(np.sort(IDS)[500])
        told = [index.remove_ids(np.arange(0, 900, 2)), index.ntotal, index.search(QUERIES, 3)]
        told.append(index.reconstruct(key | 1 if kind == "BFlat" else int(IDS.max())))
        index.reset()
        return [*told, index.ntotal]

    agree(program)


def test_rows_can_be_read_back():
    def program(lib):
        index = build(lib)
        return index.reconstruct_n(5, 9), lib.vector_to_array(index.xb), index.search(QUERIES, 2)

    agree(program)


@pytest.mark.parametrize("rows", [3, 2000])
def test_knn_hamming(rows):
    agree(lambda lib: lib.knn_hamming(QUERIES, CODES[:rows], 5))
    assert summary().served


@pytest.mark.parametrize("count", [0, 50])
@pytest.mark.parametrize("kind", KINDS)
def test_files_are_faisss_byte_for_byte(kind, count, tmp_path):
    def program(lib):
        path = tmp_path / "index"
        lib.write_index_binary(build(lib, kind, count), str(path))
        read = lib.read_index_binary(str(path))
        again = lib.deserialize_index_binary(lib.serialize_index_binary(read))
        return path.read_bytes(), type(again).__name__, again.search(QUERIES, 2)

    agree(program)
    assert summary().declined == {}
    vectors = surefoot.formats.read(tmp_path / "index")
    assert vectors.metric == "hamming"
    np.testing.assert_array_equal(vectors.rows, CODES[:count])


@pytest.mark.parametrize("kind", KINDS)
def test_copies_are_independent(kind):
    def check(lib):
        index = build(lib, kind)
        expected = index.search(QUERIES, 3)
        twins = lib.clone_binary_index(index), copy.copy(index), pickle.loads(pickle.dumps(index))
        index.reset()
        for twin in twins:
            assert_same(twin.search(QUERIES, 3), expected)

    check(ours)
    with patch():
        check(faiss)


@pytest.mark.parametrize(
    ("error", "mistake"),
    [
        (RuntimeError, lambda lib: lib.IndexBinaryFlat(12)),
        (TypeError, lambda lib: build(lib).add(CODES.astype(np.float32))),
        (TypeError, lambda lib: build(lib).search(CODES > 0, 1)),
        (AssertionError, lambda lib: build(lib).add(CODES[:, :2])),
        (AssertionError, lambda lib: build(lib).search(QUERIES, 0)),
        (AssertionError, lambda lib: lib.knn_hamming(QUERIES[:, :2], CODES, 1)),
        (RuntimeError, lambda lib: build(lib).reconstruct(2000)),
        (RuntimeError, lambda lib: build(lib).add_with_ids(CODES, IDS)),
        (RuntimeError, lambda lib: build(lib, "IDMap,BFlat").add(CODES)),
        (RuntimeError, lambda lib: lib.deserialize_index(lib.serialize_index_binary(build(lib)))),
        (RuntimeError, lambda lib: lib.deserialize_index_binary(lib.serialize_index(floats(lib)))),
    ],
)
def test_mistakes_raise_faisss_errors(error, mistake):
    for lib in (faiss, ours):
        with pytest.raises(error):
            mistake(lib)


def floats(lib):
    return lib.IndexFlatL2(24)


def test_bits_and_floats_do_not_mix():
    with pytest.raises(RuntimeError, match="an id map around"):
        ours.IndexIDMap(ours.IndexBinaryFlat(24))
    with pytest.raises(RuntimeError, match="same dimensions and metric"):
        floats(ours).merge_from(build(ours))


def test_faisss_own_indexes_can_use_a_patched_one():
    def program():
        quantizer = faiss.IndexBinaryFlat(24)
        quantizer.add(CODES[:8])
        inverted = faiss.IndexBinaryIVF(quantizer, 24, 8)
        inverted.add(CODES)
        return inverted.search(QUERIES, 3), quantizer.search(QUERIES, 1)

    expected = program()
    with patch():
        assert_same(program(), expected)
    assert "surefoot has no IndexBinaryIVF" in summary().declined
