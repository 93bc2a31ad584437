"""Compilers that refuse a kernel, are slow, or leave workgroup memory as they found it."""

import pickle
import re

import numpy as np
import pytest
from support import wgpu_mocks as mocks
from support.loop_devices import with_engine

import surefoot as sf
from surefoot._backends.wgpu import runtime as runtime_module
from surefoot._backends.wgpu.backend import scan_rates
from surefoot._backends.wgpu.graph.runner import WgslCompiler
from surefoot._backends.wgpu.graph.schedule import Tuning
from surefoot._util import heartbeat

DATA = np.random.default_rng(0).standard_normal((5000, 16), np.float32)
QUERIES = DATA[:70] + 0.1
WHOLE = DATA[:70].round()
INT8, FLOAT32_SCAN = "dot4I8Packed", "return fma(x, q, sums);"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def assert_exact(found, precision, without=None, data=DATA):
    queries = QUERIES[: len(found.ids), : data.shape[1]]
    expected = sf.knn(data, queries, 3, device="cpu")
    assert np.array_equal(found[0], expected[0]) and np.array_equal(found[1], expected[1])
    assert found.report.precision == precision
    notes = [note.split(", as ")[0] for note in found.report.fallbacks]
    assert notes == [f"the {without} scan is not used"] * bool(without)


@pytest.mark.parametrize("isolated", [False, True], ids=["in-process", "isolated"])
@pytest.mark.parametrize("rates", [None, mocks.RATES], ids=["in-the-timing", "in-the-search"])
def test_int8_falls_back_to_float32(which, device_of, in_a_worker, isolated, rates):
    opener = mocks.refusing, which, [INT8], rates
    device = in_a_worker(*opener) if isolated else device_of(opener[0](*opener[1:]))
    with pytest.warns(RuntimeWarning, match="int8 scan .* cannot compile .* entry point") as warned:
        index = sf.Index(DATA, device=device)
        for count in (1, 70):
            assert_exact(index.search(QUERIES[:count], 3), "float32", "int8")
        assert_exact(sf.knn(DATA, QUERIES, 3, device=device), "float32", "int8")
    assert len(warned) == 1
    assert isolated or len(device.backend.refused) == 1


def test_a_fallback_under_a_memory_limit(which, device_of):
    data = np.random.default_rng(1).standard_normal((40_000, 16), np.float32)
    device = device_of(mocks.refusing(which, [INT8]))
    with pytest.warns(RuntimeWarning, match="int8 scan"):
        found = sf.knn(data, QUERIES, 3, device=device, memory_limit=2 << 20)
    assert_exact(found, "float32", "int8", data)


def test_a_refusal_is_not_kept_on_disk(which, cache):
    rates = scan_rates(mocks.refusing(which, [INT8]).runtime)
    assert rates.int8 == 0 < rates.float32 and not cache.exists()


@pytest.mark.parametrize("dims", [8, 16])
def test_int8_goes_on_without_float32(which, device_of, dims):
    scan = "const CHEBYSHEV = false;\nconst THREADS = 128u;"
    backend = mocks.editing(
        mocks.backend_for(which, None),
        lambda source: "no WGSL" if FLOAT32_SCAN in source and scan in source else source,
    )
    with pytest.warns(RuntimeWarning, match="float32 scan"):
        found = sf.knn(DATA[:, :dims], QUERIES[:, :dims], 3, device=device_of(backend))
    assert_exact(found, "int8", "float32", DATA[:, :dims])


@pytest.mark.filterwarnings("ignore:the int8 scan")
@pytest.mark.parametrize("rates", [None, mocks.RATES], ids=["in-the-timing", "in-the-search"])
def test_with_no_scan_left_the_error_names_the_cause(which, device_of, rates):
    device = device_of(mocks.refusing(which, [INT8, FLOAT32_SCAN], rates))
    for _ in range(2):
        with pytest.raises(sf.DeviceLostError, match=r"cannot compile .* entry point"):
            sf.knn(DATA, QUERIES, 3, device=device)
    assert np.array_equal(sf.matmul(WHOLE, WHOLE.T, device), WHOLE @ WHOLE.T)


def test_a_report_from_before_fallbacks_has_none():
    report = sf.knn(DATA, QUERIES, 3, device="cpu").report
    del vars(report)["fallbacks"]
    loaded = pickle.loads(pickle.dumps(report))
    assert loaded.fallbacks == () and "fallbacks=()" in repr(loaded)


def test_a_product_takes_another_layouts_kernel(which, device_of):
    device = device_of(mocks.refusing(which, ["A_ALONG_INNER = true"]))
    with pytest.warns(RuntimeWarning, match="slower product kernel"):
        assert np.array_equal(sf.matmul(WHOLE, WHOLE.T, device), WHOLE @ WHOLE.T)


def test_a_loop_does_without_the_product_kernel(which, roomy):
    runtime = mocks.refusing(which, ["var<workgroup> panels"]).runtime
    device = with_engine(roomy, WgslCompiler(runtime, Tuning(product_work=1, unroll=1)))
    with pytest.warns(RuntimeWarning, match="fused kernels"):
        _, found = sf.Loop(lambda x, _: (-x, x @ x.T), device).run(WHOLE, 1)
    assert np.array_equal(found[0], WHOLE @ WHOLE.T)


def test_fxc_is_never_given_int8(which, device_of, cache):
    for _ in ("timed", "cached"):
        sources = []
        backend = mocks.direct3d(which, {"timestamp-query"})
        mocks.editing(backend, lambda source, sources=sources: sources.append(source) or source)
        assert_exact(sf.knn(DATA, QUERIES, 3, device=device_of(backend)), "float32")
        assert sources and not any(INT8 in source for source in sources)
    assert len(list(cache.iterdir())) == 1
    assert mocks.direct3d(which, {"subgroup"}).rates.int8 > 0


def test_the_deadline_spares_a_slow_compiler(which, in_a_worker, monkeypatch):
    monkeypatch.setenv("SUREFOOT_DEADLINE", "1.5")
    device = in_a_worker(mocks.slow_compiler, which, 3)
    assert device.run(mocks.compile_one) == []


def test_a_hung_compiler_falls_silent_in_the_end(which, monkeypatch):
    beats = []
    monkeypatch.setattr(runtime_module, "_COMPILE_SECONDS", 0.1)
    monkeypatch.setattr(heartbeat, "beat", lambda: beats.append(None))
    mocks.compile_one(mocks.slow_compiler(which, 0.6))
    assert len(beats) <= 2


def littered(source):
    """The shader, first filling its workgroup memory with large values that are not zeros."""
    word = "0x7e7e7e7eu"
    fills = []
    for name, kind in re.findall(r"var<workgroup> (\w+): (.*?);", source):
        count = None
        if array := re.fullmatch(r"array<(.*), (.*)>", kind):
            (kind, count), name = array.groups(), f"{name}[n]"
        value = {
            "u32": word,
            "atomic<u32>": word,
            "Words": f"Words({', '.join([f'vec4({word})'] * 4)})",
        }.get(kind, f"bitcast<{kind}>({kind[:4]}({word}))")
        fill = f"atomicStore(&{name}, {value});" if "atomic" in kind else f"{name} = {value};"
        fills.append(f"for (var n = 0u; n < {count or '1u'}; n++) {{ {fill} }}")
    if not fills:
        return source
    litter = f"if thread == 0u {{ {' '.join(fills)} }} workgroupBarrier();"
    source, found = re.subn(r"(fn main\([^{]*\{)", rf"\1 {litter}", source)
    assert found == 1
    return source


def test_no_shader_counts_on_zeroed_workgroup_memory(which, device_of):
    backend = mocks.editing(mocks.backend_for(which), littered)
    device = device_of(backend)
    for dims, count, precision in ((16, 70, "int8"), (5, 1, "float32")):
        found = sf.knn(DATA[:, :dims], QUERIES[:count, :dims], 3, device=device)
        assert_exact(found, precision, data=DATA[:, :dims])
        assert found.report.faults == 0
    assert np.array_equal(sf.matmul(WHOLE, WHOLE.T, device, check=False), WHOLE @ WHOLE.T)

    def step(x):
        return x.max() - x[::-1]

    x = WHOLE.ravel()[:300]
    assert np.array_equal(sf.loop(step, x, 3, device), step(step(step(x))))
