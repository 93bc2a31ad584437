"""What surefoot.faiss does beyond FAISS, or instead of it."""

import copy
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import surefoot as sf
import surefoot.faiss as faiss
from surefoot._devices.registry import cpu_info
from surefoot._devices.registry import named as info_of
from surefoot.faiss import _gpu

ROWS = np.random.default_rng(0).standard_normal((500, 8), np.float32)


def filled(index):
    index.add(ROWS)
    return index


def test_it_needs_neither_faiss_nor_sklearn():
    program = "import sys, surefoot.faiss; print({'faiss', 'sklearn', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_distances_do_not_cancel_in_large_batches():
    rows = np.float32([[30, 40], [6, 8], [3, 4], [0, 0]]) + 2**20
    index = faiss.IndexFlatL2(2)
    index.add(rows)
    queries = np.repeat(rows[3:], 70_000, axis=0)
    distances, ids = index.search(queries, 4)
    assert (distances == [0, 25, 100, 2500]).all() and (ids == [3, 2, 1, 0]).all()
    _, distances, ids = index.range_search(queries, 49)
    assert (distances.reshape(-1, 2) == [25, 0]).all() and (ids.reshape(-1, 2) == [2, 3]).all()


def test_no_returned_distance_rounds_to_the_threshold():
    index = faiss.IndexFlatL2(1)
    index.add([[2.0**-30]])
    assert index.search([[1]], 1)[0] == 1
    assert index.range_search([[1]], 1)[0].tolist() == [0, 0]


def test_add_copies_its_rows_and_ids():
    rows, ids = ROWS.copy(), np.arange(500)
    index = faiss.index_factory(8, "IDMap2,Flat")
    index.add_with_ids(rows, ids)
    rows[:], ids[:] = 0, 0
    index.reconstruct(7)[:] = 0
    np.testing.assert_array_equal(index.reconstruct(7), ROWS[7])


def test_a_file_may_be_overwritten_once_it_is_read(tmp_path):
    faiss.write_index(filled(faiss.IndexFlatL2(8)), tmp_path / "index")
    index = faiss.read_index(tmp_path / "index", faiss.IO_FLAG_MMAP)
    (tmp_path / "index").write_bytes(b"")
    np.testing.assert_array_equal(index.reconstruct_n(), ROWS)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda index: pickle.loads(pickle.dumps(index))]
)
def test_copies_are_independent(duplicate):
    index = faiss.IndexIDMap2(faiss.IndexFlatIP(8))
    index.add_with_ids(ROWS, np.arange(500) * 2)
    index.remove_ids([4])
    expected, twin = index.search(ROWS, 3), duplicate(index)
    index.remove_ids(faiss.IDSelectorAll())
    assert (type(twin), type(twin.index)) == (faiss.IndexIDMap2, faiss.IndexFlatIP)
    np.testing.assert_array_equal(twin.search(ROWS, 3), expected)


def test_threads_may_search_right_after_adding():
    index = faiss.IndexFlatL2(8)
    for row in ROWS:
        index.add(row[None])
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda row: index.search(row[None], 1)[1].item(), ROWS[:64]))
    assert answers == list(range(64))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e39])
def test_values_that_are_not_finite_are_refused(value):
    index, bad = filled(faiss.IndexFlatL2(8)), np.zeros((3, 8))
    bad[1, 2] = value
    for use in (index.add, lambda x: index.search(x, 1)):
        with pytest.raises(sf.SurefootError, match="row 1 of x holds"):
            use(bad)
    assert index.ntotal == 500


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: faiss.IndexIVFFlat(faiss.IndexFlatL2(8), 8, 4), "IndexIVFFlat is not supported"),
        (lambda: faiss.GpuIndexIVFPQ(), "GpuIndexIVFPQ is not supported"),
        (lambda: faiss.index_factory(8, "IDMap,HNSW32"), "'IDMap,HNSW32' is not supported"),
        (lambda: faiss.IndexFlat(8, 20), "metric 20 is not supported"),
        (lambda: faiss.IndexFlat(0), "at least 1"),
        (lambda: faiss.IndexFlat(8).range_search(ROWS, 10**400), "thresh"),
        (lambda: faiss.IDSelectorBatch([1.5]), "whole numbers"),
        (lambda: faiss.IDSelectorBitmap(np.ones(8, bool)), "packbits"),
        (lambda: faiss.index_cpu_to_gpu(None, 99, faiss.IndexFlat(8)), "no GPU 99"),
        (
            lambda: faiss.index_cpu_to_gpus_list(faiss.IndexFlat(8), gpus=[]),
            "list of GPUs is empty",
        ),
        (lambda: faiss.read_index(faiss.VectorIOReader()), "the stream: .* cut short"),
        (lambda: faiss.FileIOReader("missing.faiss"), "missing.faiss"),
        (lambda: faiss.rev_swig_ptr(filled(faiss.IndexFlat(8)).get_xb(), 4001), "there are 4000"),
        (
            lambda: faiss.copy_array_to_vector(np.uint8([]), faiss.IndexFlat(8).codes),
            "only be read",
        ),
        (lambda: faiss.ResultHeap(2, 1).add_result_subset([1, 1], ROWS[:2], ROWS[0]), "distinct"),
        (lambda: faiss.ResultHeap(2, 1).add_result(ROWS, ROWS), "for 2 queries"),
        (lambda: filled(faiss.IndexFlat(8, device="cuda:99")).search(ROWS, 1), "cuda:99"),
    ],
)
def test_clear_errors(mistake, message):
    with pytest.raises(sf.SurefootError, match=message):
        mistake()


def test_a_stream_that_ends_early_anywhere_is_refused():
    index = faiss.index_factory(8, "IDMap,Flat", faiss.METRIC_L1)
    index.add_with_ids(ROWS[:1], [7])
    data = faiss.serialize_index(index).tobytes()
    for size in range(len(data)):
        with pytest.raises(RuntimeError, match="cut short"):
            faiss.read_index(faiss.PyCallbackIOReader(io.BytesIO(data[:size]).read))


def test_the_rows_cannot_be_written_through_a_pointer():
    with pytest.raises(ValueError, match="read-only"):
        faiss.rev_swig_ptr(filled(faiss.IndexFlatL2(8)).get_xb(), 8)[0] = 1


def test_other_names_can_be_probed():
    assert not isinstance(faiss.IndexFlatL2(8), faiss.IndexIVF)
    for name in ("PCAMatrix", "IndexFlatL3", "pairwise_distance_gpu"):
        with pytest.raises(AttributeError, match=f"has no '{name}'. It has only a part of FAISS's"):
            getattr(faiss, name)


def test_adding_behind_an_id_maps_back_is_noticed():
    index = faiss.IndexIDMap(faiss.IndexFlatL2(8))
    index.index.add(ROWS)
    with pytest.raises(RuntimeError, match="0 ids for 500 rows"):
        index.search(ROWS, 1)


def test_the_device_is_chosen_and_reported():
    named, configured = faiss.IndexFlatL2(8, device="reference"), faiss.IndexFlatL2(8)
    assert named.report is None
    filled(named).search(ROWS[:1], 1)
    with sf.configure(device="reference"):
        filled(configured).range_search(ROWS[:1], 1)
    assert named.report.device == configured.report.device == "reference"


def check_a_gpu_program(name):
    resources, on_cpu = faiss.StandardGpuResources(), filled(faiss.IndexFlatL2(8, device="cpu"))
    assert faiss.get_num_gpus() >= 1
    for index in (
        faiss.index_cpu_to_gpu(resources, 0, on_cpu),
        faiss.index_cpu_to_all_gpus(on_cpu, ngpu=1),
        faiss.index_cpu_to_gpus_list(on_cpu, faiss.GpuMultipleClonerOptions(), [0]),
        faiss.index_cpu_to_gpu_multiple_py([resources], on_cpu),
        filled(faiss.GpuIndexFlat(resources, 8, faiss.METRIC_L2)),
        filled(faiss.GpuIndexFlatL2(resources, 8, faiss.GpuIndexFlatConfig())),
    ):
        np.testing.assert_array_equal(index.search(ROWS, 5), on_cpu.search(ROWS, 5))
        assert index.report.device == name
        np.testing.assert_array_equal(faiss.index_gpu_to_cpu(index).reconstruct_n(), ROWS)
    ids = np.empty((500, 5), np.int32)
    found = faiss.knn_gpu(resources, ROWS, ROWS, 5, I=ids, vectorsMemoryLimit=1 << 30)
    np.testing.assert_array_equal(found, on_cpu.search(ROWS, 5))
    assert found[1] is ids


def test_a_gpu_program_on_a_stand_in(monkeypatch):
    monkeypatch.setattr(_gpu, "gpus", lambda: [info_of("reference")])
    check_a_gpu_program("reference")


def test_all_gpus_share_the_rows(monkeypatch):
    monkeypatch.setattr(_gpu, "gpus", lambda: [info_of("reference"), cpu_info()])
    single = filled(faiss.IndexFlatL2(8))
    shared = faiss.index_cpu_to_all_gpus(single)
    assert shared._rows.device == "reference,cpu"
    np.testing.assert_array_equal(shared.search(ROWS, 5), single.search(ROWS, 5))
    np.testing.assert_array_equal(shared.reconstruct_batch([499, 0]), ROWS[[499, 0]])


@pytest.mark.gpu
def test_a_gpu_program():
    check_a_gpu_program(sf.devices()[0].name)


def test_only_its_own_indexes_move_between_devices():
    with pytest.raises(RuntimeError, match=r"builtins\.object is not supported"):
        faiss.index_gpu_to_cpu(object())
