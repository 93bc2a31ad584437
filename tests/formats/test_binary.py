"""Formats with a header: round trips, and what happens when a file is cut or damaged."""

import bz2
import gzip
import io
import lzma
import pickle
import struct
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal
from support.vector_files import ENCODERS, npy_header

from surefoot._errors import BadValueError
from surefoot.formats import _spool, read
from surefoot.formats._faiss import parse_flat_index
from surefoot.formats._source import open_source

quick = settings(derandomize=True, deadline=None, max_examples=30, database=None)
ROWS = np.arange(12, dtype=np.float32).reshape(4, 3) + 0.5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("binary")


def saved(folder, name, content):
    # A new file each time, since an earlier one may still be mapped.
    (folder / name).unlink(missing_ok=True)
    (folder / name).write_bytes(content)
    return folder / name


def matrices(dtype):
    shapes = st.tuples(st.integers(1, 9), st.integers(2, 9))
    return arrays.arrays(dtype, shapes, elements={"allow_nan": False, "allow_infinity": False})


@pytest.mark.parametrize("name", ENCODERS)
@quick
@given(data=st.data())
def test_round_trip(folder, name, data):
    dtype, encode = ENCODERS[name]
    rows = data.draw(matrices(dtype))
    assert_array_equal(read(saved(folder, name, encode(rows))).rows, rows, strict=True)


@pytest.mark.parametrize(
    "name", [name for name in ENCODERS if not name.endswith((".txt", ".vec", ".jsonl"))]
)
@quick
@given(data=st.data())
def test_a_cut_file_is_refused(folder, name, data):
    dtype, encode = ENCODERS[name]
    rows = data.draw(matrices(dtype))
    content = encode(rows)
    end = data.draw(st.integers(0, len(content) - 1))
    path = saved(folder, name, content[:end])
    if name.endswith("vecs") and end and end % (len(content) // len(rows)) == 0:
        # These formats have no row count, so whole rows make a whole file.
        assert_array_equal(read(path).rows, rows[: end * len(rows) // len(content)])
    else:
        with pytest.raises(BadValueError, match=r"cut short|empty"):
            read(path)


@pytest.mark.parametrize("name", [name for name in ENCODERS if not name.endswith(".hdf5")])
@settings(quick, max_examples=120)
@given(data=st.data())
def test_damage_gives_a_matrix_or_a_message(folder, name, data):
    dtype, encode = ENCODERS[name]
    content = bytearray(encode(ROWS.astype(dtype)))
    changes = st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255))
    for position, value in data.draw(st.lists(changes, min_size=1, max_size=3)):
        content[position] = value
    try:
        rows = read(saved(folder, name, content)).rows
    except BadValueError as error:
        assert str(error).startswith(str(folder / name))
    else:
        assert rows.ndim == 2 and rows.size <= len(content)


@pytest.mark.parametrize(
    "name", ["a.npy", "stored.npz", "a.fvecs", "a.bvecs", "a.fbin", "a.faiss", "plain.hdf5"]
)
def test_binary_formats_are_mapped(folder, name):
    dtype, encode = ENCODERS[name]
    rows = read(saved(folder, name, encode(ROWS.astype(dtype)))).rows
    assert isinstance(rows, np.memmap) and not rows.flags.writeable


@pytest.mark.parametrize("name", ["deflated.npz", "gzip.hdf5", "a.parquet", "a.bin", "a.vec"])
def test_decoded_rows_spill_to_disk(folder, name, monkeypatch):
    monkeypatch.setattr(_spool, "MEMORY_BYTES", 3000)
    monkeypatch.setattr(_spool, "BLOCK_VALUES", 128)
    dtype, encode = ENCODERS[name]
    rows = np.random.default_rng(0).normal(size=(500, 4)).astype(dtype)
    found = read(saved(folder, name, encode(rows))).rows
    assert isinstance(found, np.memmap)
    assert_array_equal(found, rows)


@pytest.mark.skipif(sys.platform == "win32", reason="NTFS would write out all 256 GiB")
def test_a_file_larger_than_memory_is_not_read_in(tmp_path):
    path = tmp_path / "huge.u8bin"
    with path.open("wb") as file:
        file.write(struct.pack("<II", 2**31 + 1, 128))
        file.seek(8 + (2**31 + 1) * 128 - 1)
        file.write(b"\7")
    rows = read(path).rows
    assert rows.shape == (2**31 + 1, 128) and rows[-1, -1] == 7
    path.unlink()


@pytest.mark.parametrize("dtype", ["?", "i1", ">i4", "u8", "f2", ">f8"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", ["a.npy", "stored.npz", "deflated.npz"])
def test_numpy_dtypes_and_orders(folder, name, dtype, order):
    rows = np.asarray(ROWS - 0.5, dtype, order)
    assert_array_equal(read(saved(folder, name, ENCODERS[name][1](rows))).rows, rows, strict=True)


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".XZ", lzma)])
def test_compressed_files(folder, suffix, module):
    content = module.compress(ENCODERS["a.fvecs"][1](ROWS))
    assert_array_equal(read(saved(folder, f"a.fvecs{suffix}", content)).rows, ROWS)
    with pytest.raises(BadValueError, match="cut short or damaged"):
        read(saved(folder, f"a.fvecs{suffix}", content[:-9]))


@pytest.mark.parametrize("name", ["a.npy", "stored.npz", "plain.hdf5", "a.parquet", "a.faiss"])
def test_formats_that_name_themselves_need_no_suffix(folder, name):
    assert_array_equal(read(saved(folder, "nameless", ENCODERS[name][1](ROWS))).rows, ROWS)


@pytest.mark.parametrize("name", ["truth.ibin", "bigann-10M", "query_gt100.bin", "GT.public.1B"])
@pytest.mark.parametrize("sign", [1, -1])
def test_ground_truth_with_distances_after_the_ids(folder, name, sign):
    ids = ROWS.astype(np.int32)
    path = saved(folder, name, ENCODERS["a.ibin"][1](ids) + (sign * ROWS).tobytes())
    assert_array_equal(read(path).rows, ids, strict=True)


def test_a_cropped_base_file(folder):
    path = saved(folder, "base.1B.fbin.crop_nb_4", ENCODERS["a.fbin"][1](ROWS))
    assert_array_equal(read(path).rows, ROWS, strict=True)


def npy(array):
    return ENCODERS["a.npy"][1](array)


def zipped(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


REFUSALS = {
    "ragged.fvecs": (
        struct.pack("<i2fi1fi3f", 2, 0, 0, 1, 0, 3, 0, 0, 0),
        "row 1 promises 1 values, but row 0 has 2",
    ),
    "last.fvecs": (struct.pack("<i2fi1f", 2, 0, 0, 1, 0), "unequal length: row 1"),
    "negative.ivecs": (struct.pack("<ii", -4, 0), "promises -4 values"),
    "floats.u8bin": (ENCODERS["a.fbin"][1](ROWS), "36 more bytes follow"),
    "flat.npy": (npy(np.zeros(5)), r"shape \(5,\)"),
    "images.npy": (npy(np.zeros((5, 2, 2))), r"shape \(5, 2, 2\)"),
    "complex.npy": (npy(np.zeros((2, 2), complex)), "complex128 values, not real"),
    "text.npy": (npy(np.array([["a"]])), "not real numbers"),
    "twice.npy": (npy(ROWS) * 2, "several arrays"),
    "objects.npy": (npy(np.array([[1], [1, 2]], object)), "pickled"),
    "objects.npz": (zipped("a.npy", npy(np.array([{}]))), "pickled"),
    "dumped.npy": (pickle.dumps(ROWS), "pickle"),
    "promise.npz": (zipped("a.npy", npy_header((10**9, 100))), "header promises"),
    "book.xlsx": (zipped("xl/workbook.xml", "<a/>"), "workbook is cut short, damaged"),
    "iris.data": (b"% Iris\n\n@RELATION iris\n@ATTRIBUTE a REAL\n@DATA\n1\n", "an ARFF file"),
    "a.mtx": (b"%%MatrixMarket matrix coordinate real general\n2 2 1\n1 1 5\n", "Matrix Market"),
    "train.txt": (b"+1 1:0.5 3:2\n-1 2:1 3:4\n", "LIBSVM"),
    "a.mat": (b"MATLAB 5.0 MAT-file" + bytes(200), "MATLAB"),
    "a.db": (b"SQLite format 3\0" + bytes(200), "SQLite"),
    "a.orc": (b"ORC\x11" + bytes(20), "ORC"),
    "a.avro": (b"Obj\1\4" + bytes(20), "Avro"),
    "a.ply": (b"ply\nformat ascii 1.0\nend_header\n1 2 3\n", "PLY"),
    "a.tar": (b"a.csv".ljust(257, b"\0") + b"ustar\0", "archive"),
    "a.xml": (b'<?xml version="1.0"?>\n<a>1,2</a>', "XML"),
    "a.pkl": (pickle.dumps([1, 2], protocol=0), "pickle"),
    "floats.raw": (np.random.default_rng(0).random(999, np.float32).tobytes(), "not text"),
    "doubles.bin": (ENCODERS["a.fbin"][1](np.sin(ROWS.astype("f8"))), "need their suffix"),
    "ssnpp-10M": (struct.pack("<7i3f", 2, 3, 1, 2, 7, 8, 9, 0, 0, 0), "range search"),
    "other.zip": (zipped("a.csv", "1,2"), "unpack it first"),
    "pointer.fvecs": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "model.bin": (struct.pack("<ii", 793712314, 12), r"\.vec file"),
    "diskann.bin": (ENCODERS["a.fbin"][1](ROWS), r"need their suffix.*\.fbin"),
    "ivf.faiss": (b"IwFl" + bytes(100), "not a flat FAISS index: its kind is 'IwFl'"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_name_the_cause(folder, name):
    content, message = REFUSALS[name]
    with pytest.raises(BadValueError, match=message):
        read(saved(folder, name, content))


def test_choosing_an_array(tmp_path):
    path = tmp_path / "two.npz"
    np.savez(path, left=ROWS, right=-ROWS, names=["a"], sizes=[1, 2])
    assert_array_equal(read(path, array="right").rows, -ROWS)
    with pytest.raises(BadValueError, match=r"several arrays. It has left \(4, 3\), right"):
        read(path)
    with pytest.raises(BadValueError, match="no array of numbers named 'middle'"):
        read(path, array="middle")
    np.savez(path, left=ROWS, sizes=[1, 2])
    assert_array_equal(read(path).rows, ROWS)


def test_columns_and_incomplete_rows_of_a_matrix(folder):
    rows = ROWS.copy()
    rows[1, 0], rows[2, 1] = np.nan, np.inf
    path = saved(folder, "holes.npy", npy(rows))
    assert isinstance(read(path, columns=["1-2"]).rows, np.memmap)
    vectors = read(path, columns=[2, 0], skip_incomplete=True)
    assert_array_equal(vectors.rows, rows[[0, 2, 3]][:, [2, 0]])
    assert vectors.ids.tolist() == [0, 2, 3] and vectors.skipped.tolist() == [1]
    with pytest.raises(BadValueError, match="needs a table"):
        read(path, id_column=0)


@pytest.mark.parametrize("chunks", [None, (2, 3)])
def test_hdf5_values_that_were_never_written_are_not_zeros(tmp_path, chunks):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("train", (4, 3), "f4", chunks=chunks)
        if chunks:
            dataset[:2] = ROWS[:2]
    with pytest.raises(BadValueError, match="does not hold all of its values"):
        read(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("distance", "metric"),
    [("angular", "cosine"), ("normalized", "cosine"), ("ip", "inner_product"), ("canberra", None)],
)
def test_hdf5_names_its_metric(tmp_path, distance, metric):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["train"], file.attrs["distance"] = ROWS, np.bytes_(distance)
    vectors = read(tmp_path / "a.h5")
    assert_array_equal(vectors.rows, ROWS)
    assert vectors.metric == metric
    assert (distance in " ".join(vectors.notes)) == (metric is None)


def test_hdf5_number_types_that_numpy_lacks(tmp_path):
    h5py = pytest.importorskip("h5py")
    shifted = h5py.h5t.STD_I16LE.copy()
    shifted.set_precision(12)
    shifted.set_offset(4)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"train", shifted, h5py.h5s.create_simple((2, 2)))
        file["train"][...] = [[1, -2], [3, 400]]
    assert read(tmp_path / "a.h5").rows.tolist() == [[1, -2], [3, 400]]


@pytest.mark.parametrize("nullable", [False, True])
def test_h5ad_names_its_cells(tmp_path, nullable):
    h5py, path = pytest.importorskip("h5py"), tmp_path / "a.h5ad"
    with h5py.File(path, "w") as file:
        file["X/data"], file["X/indices"], file["X/indptr"] = [1.0], [0], [0, 1, 1, 1, 1]
        file["obs/barcode/values" if nullable else "obs/barcode"] = ["AC-1", "é", "G", "T"]
        file["var/_index"] = ["g1", "g2", "g3"]
        file["obs"].attrs["_index"], file["var"].attrs["_index"] = "barcode", "_index"
        file["varm/PCs"] = ROWS[:3]
    with pytest.raises(BadValueError, match="X is a sparse matrix"):
        read(path)
    with h5py.File(path, "a") as file:
        file["obsm/X_pca"] = ROWS
    cells = read(path, array="obsm/X_pca")
    assert cells.labels == ("AC-1", "é", "G", "T")
    assert_array_equal(cells.rows, ROWS)
    assert read(path, array="varm/PCs").labels == ("g1", "g2", "g3")
    with pytest.raises(BadValueError, match=r"X is a sparse matrix.*obsm/X_pca"):
        read(path, array="X")


@pytest.mark.parametrize(
    ("name", "library"),
    [("plain.hdf5", "h5py"), ("a.parquet", "pyarrow"), ("a.safetensors", "safetensors")],
)
def test_a_missing_library_is_named(folder, monkeypatch, name, library):
    path = saved(folder, name, ENCODERS[name][1](ROWS))
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=f"pip install {library}"):
        read(path)


@pytest.mark.parametrize("wrapper", [None, "IndexIDMap", "IndexIDMap2"])
@pytest.mark.parametrize("count", [0, 4])
@pytest.mark.parametrize(
    ("code", "metric"),
    [(0, "inner_product"), (1, "sqeuclidean"), (2, "manhattan"), (3, "chebyshev")],
)
def test_what_faiss_writes(tmp_path, wrapper, count, code, metric):
    faiss = pytest.importorskip("faiss")
    rows, ids = ROWS[:count], np.array([2**40, 7, 3, 5])[:count]
    index = flat = faiss.IndexFlat(3, code)
    if wrapper:
        index = getattr(faiss, wrapper)(flat)
        index.add_with_ids(rows, ids)
    else:
        index.add(rows)
    faiss.write_index(index, str(tmp_path / "index"))
    with open_source(tmp_path / "index") as source:
        found = parse_flat_index(source)
    assert (found.metric, found.wrapper) == (metric, wrapper)
    assert_array_equal(found.rows, rows, strict=True)
    assert_array_equal(found.ids, ids if wrapper else None)
