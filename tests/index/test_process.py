"""What the library does to the process around it. Each test runs in a fresh one."""

import signal
import subprocess
import sys
import textwrap
import time

import pytest

PRELUDE = """
import numpy as np, os, psutil, sys, surefoot as sf
random = np.random.default_rng(0)
def peak():
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    if sys.platform == "darwin":
        import resource
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
"""


def command(code):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]


def run(code):
    done = subprocess.run(command(code), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_importing_and_a_small_search_load_no_gpu_library():
    code = """
        import sys
        sf.knn(random.random((1000, 16)), random.random((5, 16)), 3)
        print(sorted({"torch", "triton", "wgpu", "sklearn", "scipy", "jax"} & set(sys.modules)))
    """
    assert run(code) == "[]"


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(
    ("queries", "k"),
    [(256, 1), (2000, 30_000), (400, 100_000)],
    ids=["scan", "dense-scan", "formula-alone"],
)
def test_ctrl_c_stops_a_native_call_and_the_index_lives_on(threads, queries, k):
    # The portable kernel, in one native call that would take minutes.
    code = f"""
        os.environ["SUREFOOT_CPU_KERNEL"] = "portable"
        sf.configure(threads={threads})
        rows = random.integers(256, size=(100_000, 2000), dtype=np.uint8)
        index = sf.Index(rows, device="cpu", copy=False)
        precision = index.search(rows[:16], {k}).report.precision  # this packs what the scan needs
        assert (precision == "float64") == ({k} == len(rows))
        if sys.platform == "win32":  # where Ctrl-C cannot be sent to one process
            import signal, threading
            threading.Timer(0.7, signal.raise_signal, [signal.SIGINT]).start()
        try:
            print("searching", flush=True)
            index.search(rows[:{queries}], {k})
        except KeyboardInterrupt:
            print("stopped", flush=True)
        print(index.search(rows[7:8], 1).ids.item())
    """
    with subprocess.Popen(command(code), stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "searching\n"
        time.sleep(0.7)
        if sys.platform != "win32":
            process.send_signal(signal.SIGINT)
        sent = time.monotonic()
        assert process.stdout.readline() == "stopped\n"
        assert time.monotonic() - sent < 1
        assert process.stdout.read() == "7\n"


def test_the_gil_is_released():
    code = """
        import sys, threading
        from surefoot._backends.host import choose_kernel
        sys.setswitchinterval(1000)  # only a call that lets go of the GIL can now be overtaken
        rows, ids, events = random.random((20_000, 64)), np.arange(20_000), []
        def work():
            choose_kernel().compare_all(rows, ids, 0, rows[:500], None, 1, np.inf, 1)
            events.append("worker")
        thread = threading.Thread(target=work)
        thread.start()
        events.append("main")
        thread.join()
        print(events[0])
    """
    assert run(code) == "main"


def test_exit_is_clean_while_daemon_threads_search():
    code = """
        import threading, time
        rows = random.random((5000, 32))
        index = sf.Index(rows, device="cpu")
        def keep_busy():
            while True:
                index.search(rows[:50], 5)
        for _ in range(3):
            threading.Thread(target=keep_busy, daemon=True).start()
        time.sleep(0.2)
        print("leaving")
    """
    assert run(code) == "leaving"


def test_the_thread_limit_is_obeyed():
    code = """
        rows = random.random((50_000, 64), np.float32)
        before = psutil.Process().num_threads()
        for threads in (1, 3):
            with sf.configure(threads=threads):
                sf.knn(rows, rows[:500], 5, device="cpu")
            print(psutil.Process().num_threads() - before)
    """
    assert run(code).split() == ["0", "2"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_a_forked_child_gets_the_same_answer_while_the_parent_searches():
    code = """
        import signal, threading
        sf.configure(threads=4)
        rows = random.random((5000, 32))
        index = sf.Index(rows, device="cpu")
        expected = index.search(rows[:500], 5).ids
        def keep_busy():
            while True:
                index.remove(index.add(rows[:300] + 9))
                index.search(rows[:500], 5)
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(30)
                index.add(rows[:1] + 9)
                os._exit(int((index.search(rows[:500], 5).ids != expected).any()))
            print(os.waitpid(child, 0)[1], end="", flush=True)
    """
    assert run(code) == "0" * 10


@pytest.mark.parametrize(
    ("data", "queries"),
    [
        ("random.integers(256, size=(100, 1000), dtype='u1')", "(200_000, 1000)"),
        ("random.integers(256, size=(400_000, 32), dtype='u1')", "(10_000, 32)"),
        (
            "np.eye(32, dtype='u1')[random.integers(32, size=100_000)]",
            "(5000, 32)",
        ),
    ],
    ids=["many-queries", "large-product", "crowded"],
)
def test_the_workspace_is_under_512_mb(data, queries):
    code = f"""
        data, queries = {data}, random.integers(256, size={queries}, dtype="u1")
        index = sf.Index(data, device="cpu", copy=False)
        before = peak()
        ids = index.search(queries, 3).ids
        print(peak() - before)
        for i in (0, len(queries) - 1):
            squares = ((data - queries[i].astype(np.int32)) ** 2).sum(axis=1)
            assert ids[i].tolist() == np.argsort(squares, kind="stable")[:3].tolist()
    """
    assert float(run(code)) < 512


def test_a_memory_map_beyond_two_to_the_31_values_is_read_in_place(tmp_path):
    code = f"""
        rows = np.memmap({str(tmp_path / "sparse")!r}, np.uint8, "w+", shape=(250, 9_000_000))
        rows[-1, -3:], rows[240, 0] = (3, 4, 12), 20
        distances, ids = sf.Index(rows, device="cpu").search(rows[-1:], 250)
        print(ids[0, [0, 1, -1]].tolist(), distances[0, :2].tolist())
    """
    assert run(code) == "[249, 0, 240] [0.0, 13.0]"


def test_memory_returns_after_close():
    code = """
        from unittest import mock
        from surefoot._backends.cpu.store import CpuStore
        rows, levels = random.random((20_000, 32)), []
        for round_ in range(200):
            with sf.Index(rows, device="cpu") as index:
                if round_ == 100:
                    with mock.patch.object(CpuStore, "pack", side_effect=MemoryError):
                        try:
                            index.add(rows)
                        except MemoryError:
                            print("refused")
                assert index.search(rows[:3], 1).ids.tolist() == [[0], [1], [2]]
            levels.append(psutil.Process().memory_info().rss / 2**20)
        print(levels[-1] - levels[1] < 20)
    """
    assert run(code).split() == ["refused", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_running_out_of_address_space_names_the_limit():
    *errors, last = run("""
        import resource
        rows = random.random((400_000, 4), np.float32)
        index, a = sf.Index(rows, device="cpu"), rows[:8000]
        sf.matmul(a[:999], a.T)  # OpenBLAS exits if it cannot get its own buffers
        most = psutil.Process().memory_info().vms + (20 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        for job in (lambda: index.search(rows[:40], 400_000), lambda: sf.matmul(a, a.T)):
            try:
                job()
            except sf.SurefootError as error:
                print(isinstance(error, MemoryError), error)
        print(index.search(rows[:2], 1).ids.ravel())
    """).splitlines()
    assert len(errors) == 2 and last == "[0 1]"
    assert all(line.startswith("True") and "under a `ulimit -v` of" in line for line in errors)
