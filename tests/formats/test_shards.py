"""Folders and patterns: one table in natural order, or a message that names the shard."""

import json
import os
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.vector_files import ENCODERS

import surefoot as sf
from surefoot._errors import BadValueError
from surefoot.formats import _spool, read

ROWS = np.arange(72).reshape(24, 3)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files, folder="set"):
    os.makedirs(folder, exist_ok=True)
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def encoded(name, rows):
    dtype, encode = ENCODERS[name]
    return encode(rows.astype(dtype))


@pytest.mark.parametrize("name", ENCODERS)
def test_shards_of_any_format(name):
    parts = {f"part-{at}-{name}": encoded(name, it) for at, it in enumerate(np.split(ROWS, 12))}
    beside = ["README.md", "_SUCCESS", ".part.crc", "dataset_infos.json", f"_temporary/{name}"]
    write(parts | dict.fromkeys(beside, "1,2,3"))
    for path in ("set", Path("set"), "set/*", "s?t", "set/**", f"**/*{name}"):
        assert_array_equal(read(path).rows, ROWS.astype(ENCODERS[name][0]), strict=True)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.lists(st.lists(st.booleans(), max_size=4), min_size=2, max_size=12).filter(
        lambda shards: any(map(any, shards))
    ),
    st.randoms(use_true_random=False),
)
def test_shards_read_as_the_whole_table_does(tmp_path_factory, shards, random):
    """However it is cut, with empty shards, incomplete rows, and columns in any order."""

    def as_csv(records, names):
        return "\n".join(",".join(str(it[name]) for name in names) for it in [header, *records])

    names, numbers = ["name", "x", "y"], iter(range(99))
    header = dict(zip(names, names, strict=True))
    parts = [
        [{"name": f"r{(n := next(numbers))}", "x": n / 2, "y": -n if ok else ""} for ok in shard]
        for shard in shards
    ]
    folder = tmp_path_factory.mktemp("shards")
    files = {f"{at}.csv": as_csv(it, random.sample(names, 3)) for at, it in enumerate(parts)}
    write(files, folder / "set")
    write({"whole.csv": as_csv([it for part in parts for it in part], names)}, folder)
    options = {"columns": ["x", "y"], "id_column": "name", "skip_incomplete": True}
    found, whole = (read(folder / it, **options) for it in ("set", "whole.csv"))
    for field in ("rows", "ids", "labels", "skipped", "columns"):
        assert_array_equal(getattr(found, field), getattr(whole, field))


def test_columns_are_matched_by_name():
    write({"1.csv": "x,y\n1,2\n", "2.csv": "Y,id,x\n4,9,3\n", "3.csv": "", "_SUCCESS": ""})
    assert read("set").rows.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("memory", [50, 1 << 20])
def test_unlike_dtypes_widen_without_loss(monkeypatch, memory):
    monkeypatch.setattr(_spool, "MEMORY_BYTES", memory)
    parts = [ROWS.astype("i1"), ROWS.astype("f4") / 3, ROWS + 2**40, ROWS.astype(">f2")]
    write({f"{at}.npy": ENCODERS["a.npy"][1](part) for at, part in enumerate(parts)})
    rows = read("set").rows
    assert rows.tolist() == [row for part in parts for row in part.tolist()]
    assert isinstance(rows, np.memmap) == (memory == 50)


def test_hive_partitions():
    pa, dataset = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.dataset")
    table = pa.table({"v": list(ROWS[:3]), "month": [2, 10, 10], "city": ["c", "a/b", None]})
    partitions = {"partitioning": ["month", "city"], "partitioning_flavor": "hive"}
    dataset.write_dataset(table, "set", format="parquet", **partitions)
    vectors = read("set", id_column="City")
    assert_array_equal(vectors.rows, ROWS[[0, 2, 1]])
    assert vectors.labels == ("c", "", "a/b") and "left out month (a partition)" in vectors.notes
    with pytest.raises(BadValueError, match="'month' names a partition"):
        read("set", columns=["month"])


def test_a_saved_dataset_is_read_without_its_caches():
    state = json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]})
    shard = encoded("a.arrow", ROWS)
    split = {"state.json": state, "dataset_info.json": "{}", "cache-1f.arrow": shard}
    split["data-00000-of-00001.arrow"] = shard
    write({"dataset_dict.json": "{}"})
    for path in (write(split, "set/train"), "set"):
        assert_array_equal(read(path).rows, ROWS)
    write(split, "set/test")
    with pytest.raises(BadValueError, match="several splits"):
        read("set")


def test_indexes_keep_their_ids():
    write({})
    sf.Index(ROWS[:2], "cosine", "cpu").save("set/1.sfi")
    sf.Index(ROWS[2:4], "cosine", "cpu", ids=[70, 50]).save("set/2.sfi")
    vectors = read("set")
    assert vectors.ids.tolist() == [0, 1, 70, 50] and vectors.metric == "cosine"
    sf.Index(ROWS[:2], "manhattan", "cpu").save("set/3.sfi")
    with pytest.raises(BadValueError, match=r"3\.sfi: this shard has the metric manhattan"):
        read("set")


def test_a_name_that_exists_is_no_pattern():
    write({"a[1].csv": "x\n5\n", "a1.csv": "x\n6\n"})
    assert read("set/a[1].csv").rows.tolist() == [[5]]


NPY = encoded("a.npy", ROWS)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "set: there is no data file"),
        ({"README.md": "a"}, "set: there is no data file"),
        (
            {"1.npy": NPY, "2.npy": encoded("a.npy", ROWS[:, :2])},
            r"2\.npy: this shard has 2 dimensions, but set.1\.npy has 3",
        ),
        ({"1.npy": NPY, "2.npy": NPY[:-1]}, r"2\.npy: the file is cut short"),
        ({"1.csv": "x\n1\n", "2.csv": ""}, r"2\.csv: the file is empty"),
        ({"1.csv": "x\n", "2.csv": "x\n"}, "no shard has a complete row"),
        (
            {"1.csv": "x,y\n1,\n", "2.csv": "x,y\n1,2\n"},
            r"the columns x, y, but .* the columns x\.",
        ),
        ({"1.csv": "x,y\n1,2\n", "2.csv": "3,4\n"}, "no column names"),
        ({"1.npy": NPY, "2.npy": NPY, "names.txt": "a"}, r"several kinds.*\*\.npy"),
        ({"0-of-3.npy": NPY, "2-of-3.npy": NPY}, "only 2 of 3"),
        ({"1.npy": NPY, "_delta_log/0.json": "{}"}, "Delta Lake"),
    ],
)
def test_refusals(files, message):
    with pytest.raises(BadValueError, match=message):
        read(write(files))


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="needs Linux's list of maps")
def test_a_search_under_a_limit_keeps_few_pages_of_a_map():
    def resident():
        return sum(it.rss for it in psutil.Process().memory_maps() if it.path.endswith(name))

    rows, name = np.random.default_rng(0).random((100_000, 256), np.float32), "joined.npy"
    np.save(name, rows)
    with sf.Index(read(name).rows, device="cpu", memory_limit=25 * 10**6) as index:
        assert resident() < 8 * 10**6
        assert index.search(rows[::9000], 1).ids.ravel().tolist() == list(range(0, 100_000, 9000))
        assert resident() < 8 * 10**6
