"""Other libraries' own code on FAISS, and under the patch. `.ci/test-faiss-programs` runs this."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.faiss_programs import WITHOUT_FAISS

PROGRAMS = Path(__file__).parent / "programs"
COMMAND = "import runpy; runpy.run_module('surefoot.faiss', run_name='__main__')"
PATCHED = {"installed": ["-m", "surefoot.faiss"], "absent": ["-c", WITHOUT_FAISS + COMMAND]}


def run(folder, *arguments):
    """The program's answers, the bytes of its index files, and what it printed."""
    folder.mkdir(exist_ok=True)
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    files = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}
    indexes = {name: data for name, data in files.items() if data.startswith((b"Ix", b"Iw"))}
    return json.loads(files[Path("answers.json")]), indexes, done.stderr


def flattened(value):
    return [x for each in value for x in flattened(each)] if isinstance(value, list) else [value]


def assert_agree(found, expected):
    assert len(flattened(expected)) > 100
    for ours, theirs in zip(flattened(found), flattened(expected), strict=True):
        rounded = isinstance(theirs, float)
        assert ours == (pytest.approx(theirs, rel=1e-5, abs=1e-5) if rounded else theirs)


@pytest.mark.parametrize(
    ("program", "searches", "files"),
    [
        ("langchain_store", 144, 3),
        ("llama_index_store", 20, 2),
        ("datasets_index", 12, 3),
        ("hard_negatives", 2, 0),
    ],
)
def test_a_program_gives_faisss_answers(tmp_path, program, searches, files):
    script = PROGRAMS / f"{program}.py"
    expected, expected_files, _ = run(tmp_path / "faiss", script)
    assert len(expected_files) == files
    for name, command in PATCHED.items():
        (tmp_path / name).mkdir()
        for pickled in (tmp_path / "faiss").glob("*.pickle"):
            shutil.copy(pickled, tmp_path / name)
        answers, found_files, printed = run(tmp_path / name, *command, script)
        assert_agree(answers, expected)
        assert f"surefoot did {searches} of {searches} neighbour searches" in printed
        assert found_files.keys() == expected_files.keys()
        for path, data in found_files.items():
            # surefoot's normalize_L2 divides in float64, which can change a last bit.
            assert data == expected_files[path] or (name, path.parts[0]) == ("absent", "unit")


def test_an_inverted_index_stays_with_faiss(tmp_path):
    arguments = PROGRAMS / "datasets_index.py", "--inverted"
    expected, expected_files, _ = run(tmp_path / "faiss", *arguments)
    answers, files, printed = run(tmp_path / "patched", *PATCHED["installed"], *arguments)
    assert_agree(answers, expected)
    assert files == expected_files
    assert re.search("did 12 of 16 .* 4 by FAISS: surefoot has no IndexIVFFlat", printed, re.DOTALL)


@pytest.mark.parametrize("start", ["", WITHOUT_FAISS], ids=["installed", "absent"])
def test_the_patch_may_come_after_the_libraries(tmp_path, start):
    program = f"""{start}
import runpy, sys, datasets, surefoot.faiss
from transformers.utils import is_faiss_available
assert is_faiss_available() == {not start}
surefoot.faiss.patch()
assert is_faiss_available()
sys.path.insert(0, {str(PROGRAMS)!r})
runpy.run_module("datasets_index")
print(surefoot.faiss.summary(), file=sys.stderr)
"""
    assert "surefoot did 12 of 12" in run(tmp_path, "-c", program)[2]
