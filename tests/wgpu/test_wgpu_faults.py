"""Faults planted on the device: each must be noticed, and repaired if it does not come back."""

import numpy as np
import pytest
from support import wgpu_mocks as mocks

import surefoot as sf
from surefoot._backends.gpu_common import submissions
from surefoot._backends.gpu_common.protocol import RESCAN_THREADS, SCAN_THREADS
from surefoot._backends.gpu_common.rows import LABELS
from surefoot._backends.wgpu.runtime import read_wgsl
from surefoot._errors import DeviceFaultError

NAN = 0x7FC00000
DATA = np.random.default_rng(0).standard_normal((6000, 24), np.float32)
# Fewer than take stored rows along as canaries, so that only the backend's own checks are at work.
QUERIES = np.random.default_rng(1).standard_normal((14, 24), np.float32)
K = 10
KERNELS = {
    "runs": "scan",
    "group_reports": "list_groups",
    "rescanned": "rescan",
    "output": "list_rows",
}
honest = submissions.run


@pytest.fixture(params=["euclidean", "chebyshev"])
def metric(request):
    """One scan in int8, and one in float32."""
    return request.param


@pytest.fixture
def index(roomy, metric):
    index = sf.Index(DATA, metric, device=roomy)
    index.search(QUERIES[::-1], K)  # leaves plausible, stale data all over the workspace
    return index


@pytest.fixture
def plant(monkeypatch):
    """plant(kernel, fault): `fault(runtime, step)` runs in place of that kernel's dispatch."""

    def plant(kernel, fault, times=1):
        left = [times]

        def run(runtime, steps):
            for step in steps:
                *_, output = (name for name in step.kernel.bindings if name != "labels")
                if KERNELS[output] == kernel and left[0]:
                    left[0] -= 1
                    fault(runtime, step)
                else:
                    honest(runtime, [step])

        monkeypatch.setattr(submissions, "run", run)

    return plant


def overwriting(buffer, word, start, count):
    def fault(runtime, step):
        honest(runtime, [step])
        runtime.write(step.buffers[buffer], np.full(count, word, np.uint32), 4 * start)

    return fault


def misreading(buffer, word, start, count):
    def fault(runtime, step):
        target = step.buffers[buffer]
        saved = runtime.download(target, np.uint32, count, 4 * start)
        runtime.write(target, np.full(count, word, np.uint32), 4 * start)
        honest(runtime, [step])
        runtime.write(target, saved, 4 * start)

    return fault


def skipping_a_workgroup(runtime, step):
    honest(runtime, [step._replace(grid=(*step.grid[:-1], step.grid[-1] - 1))])


def miscomputing(metric, kernel, old, new):
    """The kernel with a line changed, as a broken compiler or arithmetic unit would run it."""

    def fault(runtime, step):
        precision = "int8" if metric == "euclidean" else "float32"
        source = read_wgsl("shaders", "common", precision, "unfiltered", kernel)
        assert source.count(old) == 1
        threads = SCAN_THREADS if kernel == "scan" else RESCAN_THREADS
        constants = {"MANHATTAN": False, "CHEBYSHEV": metric == "chebyshev", "THREADS": threads}
        constants["BLOCK"] = step.params["block"]
        pipeline = runtime.pipeline(source.replace(old, new), constants)
        honest(runtime, [step._replace(kernel=pipeline)])

    return fault


def assert_repaired(index, metric):
    with pytest.warns(RuntimeWarning, match="done again"):
        found = index.search(QUERIES, K)
    expected = sf.knn(DATA, QUERIES, K, metric=metric, device="cpu")
    assert np.array_equal(found[0], expected[0]) and np.array_equal(found[1], expected[1])
    assert found.report.faults == 1


@pytest.mark.parametrize("word", [0, NAN])
@pytest.mark.parametrize(
    ("kernel", "buffer", "start", "count"),
    [
        ("scan", "maxima", 0, 256),
        ("scan", "runs", 4 * 500, 1),
        ("list_groups", "lists", 0, 2048),
        ("list_groups", "group_reports", 8 * 3 + 1, 1),
        ("rescan", "rescanned", 36 * 20 + 5, 1),
        ("list_rows", "output", 8 * 2, 1),
        ("list_rows", "output", 8 * len(QUERIES) + 41, 1),
    ],
)
def test_overwritten_results(index, metric, plant, kernel, buffer, start, count, word):
    plant(kernel, overwriting(buffer, word, start, count))
    assert_repaired(index, metric)


@pytest.mark.parametrize("word", [0, NAN])
@pytest.mark.parametrize(
    ("kernel", "buffer", "start", "count"),
    [
        ("scan", "rows", 30_001, 1),
        ("scan", "tiles", 8 * 90, 1),
        ("scan", "codes", 0, 96),
        ("rescan", "rows", 0, 6000),
        ("rescan", "groups", 0, 2000),
    ],
)
def test_misread_inputs(index, metric, plant, kernel, buffer, start, count, word):
    plant(kernel, misreading(buffer, word, start, count))
    assert_repaired(index, metric)


def test_a_query_damaged_in_transit(roomy, index, plant):
    def fault(runtime, step):
        runtime.write(step.buffers["codes"], np.ones(1, np.uint32), 4 * 37)
        honest(runtime, [step])

    plant("scan", fault, times=99)
    with pytest.raises(DeviceFaultError, match="query was damaged"):
        index.search(QUERIES, K)


@pytest.mark.parametrize("kernel", KERNELS.values())
@pytest.mark.parametrize("fault", [skipping_a_workgroup, lambda runtime, step: None])
def test_work_that_is_dropped_leaves_stale_data(index, metric, plant, kernel, fault):
    plant(kernel, fault)
    assert_repaired(index, metric)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        *((kernel, lambda runtime, step: None) for kernel in KERNELS.values()),
        ("list_groups", overwriting("tasks", 0, 0, 64)),
        ("list_groups", overwriting("lists", 0, 0, 2048)),
        ("rescan", overwriting("rescanned", NAN, 0, 36 * 400)),
    ],
)
def test_one_query_takes_one_wait_and_is_checked_as_well(roomy, plant, monkeypatch, kernel, fault):
    runtime, reads = roomy.backend.runtime, []
    index, read = sf.Index(DATA, device=roomy), runtime._read
    monkeypatch.setattr(runtime, "_read", lambda *parts: reads.append(read(*parts)))
    index.search(QUERIES[1:2], K)
    assert len(reads) == 1
    plant(kernel, fault)
    with pytest.warns(RuntimeWarning, match="done again"):
        found = index.search(QUERIES[:1], K)
    assert np.array_equal(found.ids, sf.knn(DATA, QUERIES[:1], K, device="cpu").ids)


TILE_DONE = (
    "        let tile = tiles[at];\n        let allowed = select(tile.allowed.x, tile.allowed.y, q"
)


def in_one_tile(value):
    sums = f"Sums({', '.join([f'vec4(bitcast<Sum>({value} + params.stripe))'] * 4)})"
    spoil = "".join(f"sums.{slot} = {sums};" for slot in "xyzw")
    return f"if at == 77u {{ {spoil} }}\n{TILE_DONE}"


@pytest.mark.parametrize(
    ("kernel", "old", "new"),
    [
        ("scan", TILE_DONE, in_one_tile("0u")),
        ("scan", TILE_DONE, in_one_tile(f"{NAN}u")),
        ("scan", "word < word_count;", "word < params.words - 4u;"),
        ("scan", "< tile_count; turn++", "< params.tiles - 8u; turn++"),
        ("rescan", "word < params.words;", "word < params.words - 1u;"),
    ],
    ids=["zeros", "nans", "words cut short", "tiles cut short", "re-scan cut short"],
)
def test_wrong_arithmetic(index, metric, plant, kernel, old, new):
    plant(kernel, miscomputing(metric, kernel, old, new))
    assert_repaired(index, metric)


def test_a_fault_that_stays_is_an_error_and_the_next_call_works(index, metric, plant):
    plant("scan", miscomputing(metric, "scan", TILE_DONE, in_one_tile("0u")), times=3)
    with pytest.raises(DeviceFaultError, match="known answer"):
        index.search(QUERIES, K)
    assert index.search(QUERIES, K).report.faults == 0


def test_an_empty_radius_search_is_checked_too(index, plant):
    plant("scan", skipping_a_workgroup)
    with pytest.warns(RuntimeWarning, match="done again"):
        found = index.radius(QUERIES, 0.001)
    assert len(found[2]) == 0 and found.report.faults == 1


GROUPS = np.arange(len(DATA)) % 3
NAMED = np.arange(len(QUERIES)) % 3


def assert_filtered_exactly(index):
    found = index.search(QUERIES, K, not_in_group=NAMED)
    expected = sf.Index(DATA, device="cpu", groups=GROUPS).search(QUERIES, K, not_in_group=NAMED)
    assert np.array_equal(found[0], expected[0]) and np.array_equal(found[1], expected[1])
    assert found.report.precision == "int8"


def one_label_in_each_group(runtime, step):
    """No maximum need change, so only the checksums can tell."""
    buffer = step.buffers["labels"]
    saved = runtime.download(buffer, LABELS, len(DATA) // 32)
    spoiled = saved.copy()
    spoiled["labels"][:, 5] += 7
    runtime.write(buffer, spoiled)
    honest(runtime, [step])
    runtime.write(buffer, saved)


@pytest.mark.parametrize("kernel", ["scan", "rescan"])
def test_misread_labels(roomy, plant, kernel):
    index = sf.Index(DATA, device=roomy, groups=GROUPS)
    plant(kernel, one_label_in_each_group)
    with pytest.warns(RuntimeWarning, match="done again"):
        assert_filtered_exactly(index)


def test_a_new_worker_gets_the_labels_again(which, in_a_worker):
    device = in_a_worker(mocks.backend_for, which)
    index = sf.Index(DATA, device=device, groups=GROUPS)
    assert_filtered_exactly(index)
    device.worker.end()
    assert_filtered_exactly(index)
