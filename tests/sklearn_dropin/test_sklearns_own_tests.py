"""scikit-learn's own tests of its neighbours, with every search forced through the engine."""

import json
import os
import subprocess
import sys
from pathlib import Path

MODULES = ("neighbors", "lof", "graph", "neighbors_pipeline")
FEWEST_REACHED = 600

_FIRST_COPY_DROPPED = (
    "Among three equal rows it expects row 1 as the neighbour of row 2, because scikit-learn drops "
    "the first copy when a row is missing from its own answer. The lowest index is row 0."
)
ASSUME_TIE_ORDER = {
    f"test_k_and_radius_neighbors_duplicates[{algorithm}]": _FIRST_COPY_DROPPED
    for algorithm in ("auto", "ball_tree", "brute", "kd_tree")
}


def test_sklearns_neighbour_tests_pass_under_the_patch(tmp_path):
    record = tmp_path / "record.json"
    path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {
        "PYTHONPATH": os.pathsep.join(path),
        "PATCHED_TESTS_RECORD": str(record),
        "SKLEARN_RUN_FLOAT32_TESTS": "1",
        "OMP_NUM_THREADS": "1",
    }
    options = ["-q", "--tb=short", "--disable-warnings", "-pforced_patch", "-pno:cacheprovider"]
    modules = [f"sklearn.neighbors.tests.test_{name}" for name in MODULES]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "--pyargs", *modules],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert run.returncode in (0, 1), run.stdout + run.stderr
    tests = json.loads(record.read_text())
    failed = {name.partition("::")[2] for name, it in tests["outcomes"].items() if it == "failed"}
    assert failed == set(ASSUME_TIE_ORDER), run.stdout
    assert run.stdout.count("assert_allclose(ind, [[1], [0], [1]])") == len(failed), run.stdout
    reached = [name for name in tests["reached"] if tests["outcomes"][name] == "passed"]
    print(f"{len(reached)} passing tests reached the engine; {run.stdout.splitlines()[-1]}")
    assert len(reached) >= FEWEST_REACHED
