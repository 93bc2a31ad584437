"""An index survives save and load, pickle and copy."""

import copy
import os
import pickle
import subprocess
import sys
import threading
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import rows_for

import surefoot as sf
from surefoot._index import saving
from surefoot._index.file import read_index
from surefoot._protocols.metrics import METRICS
from surefoot._util.arrays import is_mapped

ROWS = np.random.default_rng(0).uniform(-1, 1, (1000, 8)).astype(np.float32)


def assert_same_answers(left, right, queries, k=5):
    assert len(left) == len(right)
    for ours, theirs in zip(left.search(queries, k), right.search(queries, k), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.sfi"


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("source", "target"), [("cpu", "reference"), ("reference", "cpu")])
def test_another_device_gives_the_same_answers(path, metric, source, target):
    rows = ROWS[:, :2] if metric == "haversine" else rows_for(metric, ROWS)
    index = sf.Index(rows, metric, source, ids=np.arange(1000)[::-1] * 7)
    index.save(path)
    loaded = sf.Index.load(path, target)
    assert_same_answers(index, loaded, rows[:20])
    assert loaded.search(rows[:1], 1).report.device == target


@pytest.mark.parametrize("dtype", [*"?bhilBHILefd", ">f4"])
def test_values_keep_their_type(path, dtype):
    rows = np.asfortranarray((ROWS * 50 + 50).astype(dtype))
    sf.Index(rows, copy=False).save(path)
    saved = read_index(path)
    assert saved.rows.dtype == rows.dtype.newbyteorder("=")
    np.testing.assert_array_equal(saved.rows, rows)


def test_parts_of_different_types_lose_nothing(path):
    index = sf.Index(np.full((100, 1), 2**24 + 1, np.int32))
    index.add(np.float32([[0.1]]))
    index.save(path)
    assert read_index(path).rows[-2:, 0].tolist() == [2**24 + 1, float(np.float32(0.1))]


def test_rows_are_searched_in_the_file(path):
    sf.Index(ROWS).save(path)
    (part,) = sf.Index.load(path, "cpu")._segments.snapshot.entries
    assert is_mapped(part.rows(np.arange(1000)))


@pytest.mark.parametrize("removed", [[9], range(10)])
def test_ids_are_not_reused_after_a_load(path, removed):
    index = sf.Index(ROWS[:10])
    index.remove(removed)
    index.save(path)
    for twin in (sf.Index.load(path), pickle.loads(pickle.dumps(index)), copy.copy(index)):
        assert len(twin) == 10 - len(removed)
        assert twin.add(ROWS[:2]).tolist() == [10, 11]


def test_the_largest_id(path):
    sf.Index(ROWS[:2], ids=[2**63 - 1, 0]).save(path)
    loaded = sf.Index.load(path)
    assert loaded.search(ROWS[:1], 1).ids.tolist() == [[2**63 - 1]]
    with pytest.raises(ValueError, match="used up"):
        loaded.add(ROWS[:1])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["add", "remove", "reload"]), st.integers(1, 40))))
def test_reloading_at_any_point_changes_nothing(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("steps") / "rows.sfi"
    kept, reloaded, ids = sf.Index(ROWS[:3]), sf.Index(ROWS[:3]), []
    for step, number in steps:
        if step == "add":
            new = kept.add(ROWS[number : 2 * number]).tolist()
            assert reloaded.add(ROWS[number : 2 * number]).tolist() == new
            ids += new
        elif step == "remove":
            kept.remove(ids[::number])
            reloaded.remove(ids[::number])
            del ids[::number]
        else:
            if os.name == "nt":  # which cannot replace a mapped file
                path = path.with_name(f"_{path.name}")
            reloaded.save(path)
            reloaded = sf.Index.load(path)
    assert_same_answers(kept, reloaded, None, k=2)


def test_rows_are_written_block_by_block(path, monkeypatch):
    monkeypatch.setattr(saving, "_VALUES_PER_BLOCK", 8 * 7)
    index = sf.Index(ROWS)
    index.remove([0, 500])
    index.save(path)
    np.testing.assert_array_equal(read_index(path).rows, np.delete(ROWS, [0, 500], 0))


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot replace a mapped file")
def test_saving_over_a_mapped_file_leaves_its_readers_alone(path):
    sf.Index(ROWS).save(path)
    reader, writer = sf.Index.load(path), sf.Index.load(path)
    writer.remove(range(900))
    writer.save(path)
    assert_same_answers(reader, sf.Index(ROWS), ROWS[:50])
    assert_same_answers(writer, sf.Index.load(path), ROWS[:50])


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_older_file(path, monkeypatch, failure):
    sf.Index(ROWS[:10]).save(path)
    before = path.read_bytes()

    def fail(descriptor):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        sf.Index(ROWS).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="POSIX modes and links")
def test_saving_keeps_links_and_permissions(path):
    path.touch(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    sf.Index(ROWS).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert len(sf.Index.load(path)) == 1000


def test_bad_destinations(tmp_path):
    index = sf.Index(ROWS)
    with pytest.raises(sf.SurefootError, match="is a folder"):
        index.save(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"rows\.sfi"):
        index.save(tmp_path / "missing" / "rows.sfi")
    with pytest.raises(TypeError, match="path must be a file's name"):
        index.save(3)
    index.close()
    with pytest.raises(ValueError, match="closed"):
        index.save(tmp_path / "rows.sfi")
    assert not list(tmp_path.iterdir())


def test_a_save_sees_one_moment_of_a_changing_index(path):
    index = sf.Index(np.zeros((1, 1)))
    adder = threading.Thread(target=lambda: [index.add([[i]]) for i in range(1, 300)])
    adder.start()
    while True:
        finished = not adder.is_alive()
        index.save(path)
        saved = read_index(path)
        assert saved.rows[:, 0].tolist() == saved.ids.tolist() == list(range(saved.next_id))
        del saved  # Windows cannot replace a mapped file
        if finished:
            break


def test_labels_follow_their_ids(path):
    labels = ("zero", "", "naïve\n東京\0")
    sf.Index(ROWS[:3]).save(path, labels)
    assert read_index(path).labels == labels
    index = pickle.loads(pickle.dumps(sf.Index.load(path)))
    index.remove([0])
    index.add(ROWS[:1])
    index.save(path)
    assert read_index(path).labels == (*labels[1:], "3")
    index.save(path, np.array(["a", "b", "c"]))
    assert read_index(path).labels == ("a", "b", "c")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a"], "1 labels for 2 rows"),
        (["a", 2], "label 1 is 2"),
        ("ab", "not str"),
        ({0: "a", 1: "b"}, "not dict"),
        (["a", "\ud800"], "label 1 is not valid text"),
    ],
)
def test_bad_labels(path, labels, message):
    with pytest.raises(sf.SurefootError, match=message):
        sf.Index(ROWS[:2]).save(path, labels)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_independent(duplicate):
    index = sf.Index(ROWS, "cosine", "reference")
    twin = duplicate(index)
    index.remove([0])
    index.close()
    assert_same_answers(twin, sf.Index(ROWS, "cosine"), ROWS[:5])
    assert twin.search(ROWS[:1], 1).report.device == "reference"


def test_a_pickle_keeps_its_device_or_says_that_it_cannot():
    index = sf.Index(ROWS, device="reference")
    assert pickle.loads(pickle.dumps(index)).search(ROWS[:1], 1).report.device == "reference"
    index._device = "cuda:99"
    with pytest.warns(RuntimeWarning, match="pickled on cuda:99"):
        assert_same_answers(index, pickle.loads(pickle.dumps(index)), ROWS[:5])


def test_load_onto_a_missing_device_is_an_error(path):
    sf.Index(ROWS).save(path)
    with pytest.raises(sf.SurefootError, match="cuda:99"):
        sf.Index.load(path, "cuda:99")


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_new_process_without_a_gpu_gives_the_same_answers(path, device):
    index = sf.Index(ROWS, device=device)
    index.save(path)
    program = (
        "import pickle, sys, surefoot as sf\n"
        "indexes = pickle.load(sys.stdin.buffer), sf.Index.load(sys.argv[1])\n"
        "pickle.dump([index.search(None, 5) for index in indexes], sys.stdout.buffer)\n"
    )
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "VK_ICD_FILENAMES": "none"}
    output = subprocess.check_output(
        [sys.executable, "-c", program, path], input=pickle.dumps(index), env=os.environ | hidden
    )
    expected = index.search(None, 5)
    for result in pickle.loads(output):
        assert result.report.device == "cpu"
        np.testing.assert_array_equal(result.ids, expected.ids)
        np.testing.assert_array_equal(result.distances, expected.distances)


def test_a_label_dies_with_its_row(path):
    sf.Index(ROWS[:3]).save(path, ["a", "b", "c"])
    index = sf.Index.load(path)
    index.remove([1, 2])
    index.add(ROWS[3:5], ids=[1, 2])
    index.save(path.with_name("again"))
    assert read_index(path.with_name("again")).labels == ("a", "1", "2")


def test_labels_that_were_saved_are_saved_again(path, monkeypatch):
    index = sf.Index(ROWS[:2])
    index.save(path, ["a", "b"])
    index.add(ROWS[2:3])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", Mock(side_effect=OSError(28, "No space left on device")))
        index.save(path, ["x", "y", "z"])
    copy.copy(index).save(path)
    assert read_index(path).labels == ("a", "b", "2")


def test_a_row_that_is_replaced_during_a_save_gets_no_label_from_it(path, monkeypatch):
    index = sf.Index(ROWS[:2])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: (index.remove([0]), index.add(ROWS[:1], [0])))
        index.save(path, ["a", "b"])
    assert read_index(path).labels == ("a", "b")
    index.save(path)
    assert read_index(path).labels == ("b", "0")


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="only root can give a file away")
def test_saving_keeps_the_owner_and_group_or_says_that_it_cannot(path, monkeypatch):
    path.touch()
    os.chown(path, 1234, 5678)
    sf.Index(ROWS).save(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)
    monkeypatch.setattr(os, "chown", Mock(side_effect=PermissionError))
    with pytest.warns(RuntimeWarning, match="belongs to 1234:5678"):
        sf.Index(ROWS).save(path)


def test_a_read_only_file_is_not_replaced(path):
    path.write_bytes(b"precious")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"read-only.*rows\.sfi"):
        sf.Index(ROWS).save(path)
    assert path.read_bytes() == b"precious"


def test_a_later_save_clears_a_killed_one_but_not_one_under_way(path):
    script = (
        "import os, sys, surefoot as sf\n"
        "os.fsync = lambda _: (print(flush=True), sys.stdin.read())\n"
        "sf.Index([[1.0]]).save(sys.argv[1])"
    )
    command = [sys.executable, "-c", script, path.with_name("other")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as saver:
        saver.stdout.readline()
        (draft,) = path.parent.iterdir()
        os.utime(draft, (0, 0))
        sf.Index(ROWS).save(path)
        assert draft.exists()
        saver.kill()
    sf.Index(ROWS).save(path)
    assert list(path.parent.iterdir()) == [path]
