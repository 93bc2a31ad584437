"""k-means on devices that fail, run out of room or sit in a worker."""

import numpy as np
import pytest
from support import paced, stand_ins
from support.answers import assert_identical
from support.opencl_devices import opencl_device
from support.wgpu_devices import wgpu_device

import surefoot as sf
from surefoot._backends.cpu.assigner import CpuAssigner
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._backends.gpu_common import assigner as on_card
from surefoot._devices.device import Device
from surefoot._errors import OutOfMemoryError
from surefoot._protocols.backend import CompileError

ROWS = np.random.default_rng(0).integers(0, 4, (600, 40)).astype(np.float32)
INIT = ROWS[np.arange(20) % 17]  # three clusters start empty


def run(device, rows=ROWS, init=INIT):
    return sf.kmeans(rows, len(init), init=init, iterations=5, device=device)


class Failing(CpuBackend):
    """Its assigner's `method` misbehaves at that call, on all the rows or on the proof's."""

    def __init__(self, method, call, misbehave, proof=False):
        super().__init__()
        self._plan = method, call, misbehave, proof

    def assigner(self, rows, weights, measure):
        method, call, misbehave, proof = self._plan
        assigner, calls = CpuAssigner(self.kernel, rows, weights, measure), []
        real = getattr(assigner, method)

        def failing(*arguments):
            calls.append(result := real(*arguments))
            return misbehave(result) if len(calls) == call else result

        if proof or len(rows) > 200:
            setattr(assigner, method, failing)
        return assigner


def card(*plan, **options):
    return Device(paced.unique_info("cuda:0"), Failing(*plan, **options))


def raising(error):
    def fail(result):
        raise error

    return fail


@pytest.mark.parametrize("call", [1, 3])
def test_a_lost_device_is_replaced_without_changing_a_bit(monkeypatch, call):
    paced.dictate(monkeypatch, {"cuda:0": 1, "cpu": 0})
    device = card("update", call, raising(sf.DeviceLostError("it went away")))
    with pytest.warns(RuntimeWarning, match="it went away; going on with cpu"):
        result = run([device, "cpu"])
    assert_identical(result, run("cpu"))
    assert result.report.shares.keys() == {"cuda:0", "cpu"}
    with pytest.raises(sf.DeviceLostError, match="it went away"):
        run(device)


def test_a_lost_shard_is_split_among_the_rest(monkeypatch):
    paced.dictate(monkeypatch, {"cuda:0": 2, "cpu": 1, "reference": 1})
    device = card("digits", 2, raising(sf.DeviceLostError("it went away")))
    with pytest.warns(RuntimeWarning, match="it went away") as warned:
        result = run([device, "cpu", "reference"])
    assert_identical(result, run("cpu"))
    assert (len(warned), len(result.report.shares)) == (1, 3)


@pytest.mark.parametrize(
    ("plan", "words", "faults"),
    [
        (("nearest", 2, lambda found: found._replace(ids=found.ids ^ 1)), "the wrong centre", 1),
        (("centres", 1, lambda centres: centres * (1 + 2.0**-52), True), "known-answer", 1),
        (("update", 2, raising(CompileError("no kernel"))), "no kernel", 0),
    ],
)
def test_a_faulty_kernel_gives_way_to_the_search(plan, words, faults):
    with pytest.warns(RuntimeWarning, match=f"cuda:0 goes through its ordinary search.*{words}"):
        result = run(card(*plan))
    assert_identical(result, run("cpu"))
    assert (result.report.device, result.report.faults) == ("cuda:0", faults)
    assert len(result.report.fallbacks) == 1 - faults


def test_rows_that_stop_fitting_are_streamed():
    result = run(card("update", 2, raising(OutOfMemoryError("no room"))))
    assert_identical(result, run("cpu"))
    assert result.report.device == "cuda:0"


def test_rows_reach_a_worker_in_pieces(monkeypatch):
    monkeypatch.setattr("surefoot._search.resident._LARGE_BYTES", 1)
    assert_identical(run(stand_ins.isolated(stand_ins.Pieced)), run("cpu"))


def test_opencl_takes_many_candidates_in_batches(monkeypatch):
    monkeypatch.setattr(on_card, "_LARGEST_BATCH", on_card.BLOCK)
    init = np.concatenate([INIT, 1.5 + 1e-9 * ROWS[:150]])
    assert_identical(run(opencl_device("pocl"), init=init), run("cpu", init=init))


def test_wgpu_takes_parts_and_runs_and_then_float32(monkeypatch, random):
    monkeypatch.setattr("surefoot._backends.wgpu.assigner._PART_VALUES", 256 * 40)
    monkeypatch.setattr("surefoot._backends.wgpu.assigner._MOST_ITERATIONS", 1)
    rows = ROWS + 100 * random.integers(-1, 2, (len(ROWS), 1))  # int8 tells only the groups apart
    result = run(wgpu_device("lavapipe"), rows, rows[:150])
    assert_identical(result, run("cpu", rows, rows[:150]))
    assert (result.report.precision, result.report.faults) == ("float32", 0)


def test_a_tensor_on_a_card_stays_there(gpu_rig):
    torch = pytest.importorskip("torch")
    if gpu_rig.backend != "triton":
        pytest.skip("only Triton takes tensors")
    rows = torch.from_numpy(ROWS).to(gpu_rig.device.backend.card.device, torch.float16)
    result = sf.kmeans(rows, 20, metric="cosine", iterations=3)
    assert (result.labels.device, result.report.device) == (rows.device, gpu_rig.device.name)
    expected = sf.kmeans(ROWS, 20, metric="cosine", iterations=3, device="cpu")
    assert_identical([each.cpu().numpy() for each in result], expected)
