"""The patch in a new process, with FAISS installed and without, in each order of imports."""

import pickle
import subprocess
import sys
import textwrap

import pytest
from support.faiss_programs import QUERIES, WITHOUT_FAISS, assert_same, build

from surefoot.faiss.__main__ import main

PROGRAM = """
import importlib.util, sys
import numpy as np
assert importlib.util.find_spec("faiss")
import faiss
from faiss.contrib.exhaustive_search import knn_ground_truth
assert importlib.util.find_spec("faiss") and faiss.__version__
index = faiss.IndexFlatL2(3)
index.add(np.eye(3))
ids = knn_ground_truth(np.eye(3), [np.eye(3)], 1, ngpu=0)[1]
print(index.search(np.eye(3), 1)[1].ravel(), ids.ravel())
"""


def run(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


def output(*parts, cwd=None):
    done = run("-c", "\n".join(map(textwrap.dedent, parts)), cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(params=["installed", "absent"])
def start(request):
    if request.param == "absent":
        return WITHOUT_FAISS
    pytest.importorskip("faiss")
    return ""


def test_the_command_runs_a_script_and_says_where_its_searches_ran(tmp_path, start):
    (tmp_path / "script.py").write_text(PROGRAM + "print(sys.argv[1:]); sys.exit(3)")
    (tmp_path / "faiss").mkdir()  # as a folder of saved indexes may be called
    command = "import runpy; runpy.run_module('surefoot.faiss', run_name='__main__')"
    arguments = "--device", "reference", "script.py", "--quiet"
    done = run("-c", start + command, *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "[0 1 2] [0 1 2]\n['--quiet']\n"), done.stderr
    assert done.stderr.startswith("surefoot did 2 of 2 neighbour searches\n")
    assert "on reference" in done.stderr


def test_a_script_sees_the_paths_that_python_gives_it(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, __main__\n"
        "print(__file__, __main__.__file__, sys._getframe().f_code.co_filename)\n"
        "print(sys.argv, sys.path[0], __name__, __spec__, __package__)"
    )
    expected = run("script.py", "x", cwd=tmp_path).stdout
    assert str(tmp_path.resolve() / "script.py") in expected
    assert run("-m", "surefoot.faiss", "script.py", "x", cwd=tmp_path).stdout == expected


def test_the_names_of_a_gpu_build_are_there_only_with_a_gpu(start):
    program = """
        import surefoot.faiss
        from surefoot._devices.registry import named

        surefoot.faiss._gpu.gpus = None  # The import must not look for any.
        surefoot.faiss.patch()
        import faiss
        if "StandardGpuResources" in vars(faiss):
            raise SystemExit(print("a GPU build" if hasattr(faiss, "GpuResources") else "added"))

        names = "StandardGpuResources GpuIndexFlatL2 GpuClonerOptions index_cpu_to_gpu".split()
        for gpus in [], [named("reference")]:
            surefoot.faiss._gpu.gpus = lambda: gpus
            star = {}
            exec("from faiss import *", star)
            assert "IndexFlatL2" in star and all(hasattr(surefoot.faiss, name) for name in names)
            assert gpus or not hasattr(faiss, "GpuIndexIVFFlat")
            print({hasattr(faiss, name) for name in names} | {name in star for name in names})
    """
    printed = output(start, program)
    if printed == "a GPU build\n":
        pytest.skip("this FAISS has GPU code")
    assert printed == "{False}\n{True}\n"


def test_the_command_refuses_a_missing_device_before_it_runs_anything(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--device", "nonsense", "-m", "this"])
    with pytest.raises(SystemExit, match="2"):
        main()
    printed = capsys.readouterr()
    assert not printed.out and "nonsense" in printed.err


def test_faiss_is_not_loaded_until_the_program_asks():
    program = "import sys, surefoot.faiss; surefoot.faiss.patch(); print('faiss' in sys.modules)"
    assert output(program) == "False\n"


@pytest.mark.parametrize("hide", [WITHOUT_FAISS, "import sys; sys.modules['faiss'] = None"])
def test_without_faiss_the_import_works_only_under_the_patch(hide):
    program = """
        import surefoot.faiss

        def attempt(statement):
            try:
                exec(statement)
                print("done")
            except (ImportError, RuntimeError) as error:
                print(type(error).__name__, str(error)[:38])

        for _ in range(2):
            with surefoot.faiss.patch():
                attempt("import faiss.contrib.exhaustive_search; faiss.IndexFlatL2(3)")
                attempt("import faiss.contrib.ondisk")
                attempt("import faiss; faiss.IndexHNSWFlat(3, 8)")
            attempt("import faiss")
    """
    lines = output(hide, program).splitlines()
    assert lines[:4] == lines[4:] and lines[3].startswith("ModuleNotFoundError")
    assert lines[:3] == [
        "done",
        "ModuleNotFoundError surefoot.faiss has no 'contrib.ondisk'",
        "FaissError IndexHNSWFlat is not supported: surefo",
    ]


def test_faisss_pickles_load_without_it(tmp_path):
    faiss = pytest.importorskip("faiss")
    kinds = [
        (k, m) for k in ("Flat", "IDMap,Flat", "IDMap2,Flat") for m in ("METRIC_L2", "METRIC_L1")
    ]
    indexes = [*(build(faiss, *kind, count=50) for kind in kinds), faiss.IndexFlatIP(12)]
    indexes[-1].add(QUERIES)
    # Protocol 0 names modules as lines of text, so another instruction set's can be put in.
    saved = pickle.dumps((indexes, QUERIES), 0)
    module = type(indexes[0]).__module__.encode()
    (tmp_path / "a").write_bytes(pickle.dumps((indexes, QUERIES)))
    (tmp_path / "b").write_bytes(saved.replace(module, b"faiss.swigfaiss_avx512_spr"))
    program = """
        import pathlib, pickle, surefoot.faiss
        surefoot.faiss.patch()
        for path in map(pathlib.Path, "ab"):
            indexes, queries = pickle.loads(path.read_bytes())
            found = [(type(index).__name__, index.search(queries, 3)) for index in indexes]
            path.write_bytes(pickle.dumps(found))
    """
    output(WITHOUT_FAISS, program, cwd=tmp_path)
    expected = [(type(index).__name__, index.search(QUERIES, 3)) for index in indexes]
    for name in "ab":
        assert_same(pickle.loads((tmp_path / name).read_bytes()), expected)


def test_tensors_come_back_once_torch_utils_is_imported(start):
    pytest.importorskip("torch")
    program = """
        import numpy as np, torch, surefoot.faiss
        surefoot.faiss.patch()
        import faiss
        rows, index = torch.eye(4), faiss.IndexIDMap2(faiss.IndexFlatL2(4))
        index.add_with_ids(rows, torch.arange(4) + 10)
        assert isinstance(index.search(rows, 1)[1], np.ndarray)

        import faiss.contrib.torch_utils
        ids = torch.empty(4, 1, dtype=torch.int64)
        assert index.search(rows, 1, I=ids)[1] is ids
        assert isinstance(index.search(rows.numpy(), 1)[1], np.ndarray)
        found = [ids, *index.range_search(rows, 1), index.assign(rows, 1), index.reconstruct(11)]
        found += [faiss.knn(rows, rows, 1)[1]]
        print(*((str(each.dtype), each.ravel().tolist()) for each in found), sep="\\n")
        if not hasattr(faiss, "patch"):
            inverted = faiss.IndexIVFFlat(faiss.IndexFlatL2(4), 4, 1)
            inverted.train(rows)
            inverted.add(rows)
            assert inverted.search(rows, 1)[1].equal(found[-1])
            assert surefoot.faiss.summary().declined == {"surefoot has no IndexIVFFlat": 1}
        print(surefoot.faiss.summary().served)
    """
    assert output(start, program).splitlines() == [
        "('torch.int64', [10, 11, 12, 13])",
        "('torch.int64', [0, 1, 2, 3, 4])",
        "('torch.float32', [0.0, 0.0, 0.0, 0.0])",
        *["('torch.int64', [10, 11, 12, 13])"] * 2,
        "('torch.float32', [0.0, 1.0, 0.0, 0.0])",
        "('torch.int64', [0, 1, 2, 3])",
        "Counter({'cpu': 6})",
    ]
