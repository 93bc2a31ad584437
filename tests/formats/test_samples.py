"""Real files from other people, each compared with an independent reading of it."""

import csv
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.shared import shared_file

from surefoot.formats import read


def sample(name):
    return shared_file(f"data/{name}")


@pytest.mark.parametrize(
    ("name", "code", "shape"),
    [
        ("sift/siftsmall_base.bvecs", "B", (10_000, 128)),
        ("sift/siftsmall_query.fvecs", "f", (100, 128)),
        ("sift/siftsmall_groundtruth.ivecs", "i", (100, 100)),
    ],
)
def test_texmex(name, code, shape):
    rows = read(sample(name)).rows
    records = struct.iter_unpack(f"<i{shape[1]}{code}", sample(name).read_bytes())
    assert isinstance(rows, np.memmap) and rows.shape == shape
    assert_array_equal(rows, [record[1:] for record in records])


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("bigann10k_base.u8bin", np.uint8, (10_000, 128)),
        ("bigann10k_query.u8bin", np.uint8, (100, 128)),
        ("bigann10k_gt.ibin", np.int32, (100, 100)),
        ("diskann_siftsmall_learn_256pts.fbin", np.float32, (256, 128)),
    ],
)
def test_big_ann(name, dtype, shape):
    path = sample(f"formats/{name}")
    rows = read(path).rows
    assert isinstance(rows, np.memmap)
    assert_array_equal(rows, np.fromfile(path, dtype, offset=8).reshape(shape), strict=True)


def test_npy():
    path = sample("text/banking77_test_minilm.npy")
    assert_array_equal(read(path).rows, np.load(path), strict=True)


@pytest.mark.parametrize("array", [None, "train", "test", "neighbors", "distances"])
def test_ann_benchmarks(array):
    h5py = pytest.importorskip("h5py")
    path = sample("formats/fmnistsmall-784-euclidean.hdf5")
    vectors = read(path, array=array)
    with h5py.File(path) as file:
        assert_array_equal(vectors.rows, file[array or "train"][:], strict=True)
    assert vectors.metric == "euclidean"


def test_graphrag():
    parquet = pytest.importorskip("pyarrow.parquet")
    path = sample("formats/graphrag_text_unit_embeddings.parquet")
    table, vectors = parquet.read_table(path).to_pydict(), read(path, id_column="id")
    assert vectors.rows.shape == (42, 3072)
    assert_array_equal(vectors.rows, table["embedding"])
    assert list(vectors.labels) == table["id"]


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("sift1k_flatl2", "sqeuclidean"),
        ("banking200_flatip", "inner_product"),
        ("sift200_idmap2", "sqeuclidean"),
    ],
)
def test_faiss(name, metric):
    faiss = pytest.importorskip("faiss")
    path = sample(f"formats/{name}.faiss")
    vectors, index = read(path), faiss.read_index(str(path))
    assert vectors.metric == metric
    if "idmap" in name:
        assert_array_equal(vectors.ids, faiss.vector_to_array(index.id_map))
        assert_array_equal(vectors.rows, index.index.reconstruct_n())
    else:
        assert vectors.ids is None
        assert_array_equal(vectors.rows, index.reconstruct_n())


@pytest.mark.parametrize(
    ("name", "first", "shape", "encoding"),
    [
        ("test_glove.txt", 0, (76, 50), "utf-8"),
        ("pang_lee_polarity_fasttext.vec", 1, (1694, 100), "cp1252"),
    ],
)
def test_word_vector_text(name, first, shape, encoding):
    path = sample(f"text/{name}")
    lines = [line.rstrip(b" ").split(b" ") for line in path.read_bytes().splitlines()[first:]]
    vectors = read(path)
    assert vectors.rows.shape == shape
    assert_array_equal(vectors.rows, [list(map(float, line[1:])) for line in lines])
    assert list(vectors.labels) == [line[0].decode(encoding) for line in lines]


def test_word2vec_binary():
    path = sample("text/euclidean_vectors.bin")
    vectors = read(path)
    rebuilt = b"".join(
        f"{word} ".encode() + row.tobytes()
        for word, row in zip(vectors.labels, vectors.rows, strict=True)
    )
    assert vectors.rows.shape == (2747, 10)
    assert b"2747 10\n" + rebuilt == path.read_bytes()


def test_airports():
    path = sample("geo/openflights_airports.dat")
    with path.open(encoding="utf-8", newline="") as file:
        records = list(csv.reader(file))
    vectors = read(path, columns=[6, 7], id_column=1)
    assert len(records) == 7698
    assert_array_equal(vectors.rows, [[float(it[6]), float(it[7])] for it in records])
    assert list(vectors.labels) == [it[1].strip() for it in records]


def test_housing():
    pandas = pytest.importorskip("pandas")
    path = sample("tabular/california_housing.csv")
    with pytest.raises(ValueError, match="line 292, column 'total_bedrooms' is empty"):
        read(path)
    frame = pandas.read_csv(path).select_dtypes("number").dropna()
    vectors = read(path, skip_incomplete=True)
    assert len(vectors.skipped) == 207
    assert vectors.columns == tuple(frame.columns)
    assert_array_equal(vectors.rows, frame)
    assert_array_equal(vectors.ids, frame.index)
