"""What only a real process shows: imports, pipes, signals, locales and memory limits."""

import io
import os
import signal
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from support.vector_files import ENCODERS, npy_header

from surefoot._cli.main import COMMANDS

COMMAND = [sys.executable, "-m", "surefoot"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def run(*arguments, **options):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, check=False, **options)


def test_help_imports_no_command_and_nothing_heavy():
    script = "import sys, surefoot._cli.main as m; m.main(['--help']); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    heavy = {"tqdm", "h5py", "pyarrow", "sklearn", "torch", "wgpu", "surefoot.formats"}
    assert not modules & heavy
    own = {it for it in modules if it.startswith("surefoot._cli.")}
    assert own == {"surefoot._cli.main", "surefoot._cli.streams"}


def test_help_and_version(surefoot):
    outcome = surefoot("--help")
    assert outcome.code == 0 and all(name in outcome.out for name in COMMANDS)
    for command in ("knn", "verify"):
        assert "examples:" in surefoot(command, "--help").out
    assert surefoot("--version").out.startswith("surefoot ")
    assert surefoot().code == surefoot("nonsense").code == 2


def test_a_closed_pipe_makes_no_noise(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3000.0)[:, None])
    command = [*COMMAND, "knn", tmp_path / "a.npy", "-k", "50"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"query,rank,neighbor,distance\n"
        process.stdout.close()
        errors = process.stderr.read().decode()
    assert process.returncode == 141
    assert errors.splitlines() == [f"{tmp_path / 'a.npy'}: 3,000 rows of 1 dimension"]


@pytest.mark.parametrize(
    "arguments", ["--help", "knn a.npy -k 1", "check-product a.npy a.npy a.npy"]
)
@pytest.mark.parametrize("errors_too", [False, True])
def test_a_pipe_that_never_had_a_reader(tmp_path, arguments, errors_too):
    np.save(tmp_path / "a.npy", np.eye(3))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        errors = pipe if errors_too else subprocess.PIPE
        command = [*COMMAND, *arguments.split()]
        done = subprocess.run(command, cwd=tmp_path, stdout=pipe, stderr=errors, check=False)
    assert done.returncode == 141
    assert b"rror" not in (done.stderr or b"")


def run_without(stream, arguments, folder):
    """As after `>&-` in a shell, or under pythonw: Python sets the stream to None."""
    np.save(folder / "a.npy", np.eye(3))
    if os.name == "posix":
        descriptor = ["stdin", "stdout", "stderr"].index(stream)
        command = ["sh", "-c", f'exec "$@" {descriptor}>&-', "sh", *COMMAND]
    else:
        script = (
            f"import sys; sys.{stream} = sys.__{stream}__ = None\n"
            "from surefoot._cli.main import main; sys.exit(main())"
        )
        command = [sys.executable, "-c", script]
    command += arguments.split()
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("arguments", ["--version", "--help", "knn a.npy -k 1"])
def test_an_answer_with_no_standard_output_is_an_error(tmp_path, arguments):
    done = run_without("stdout", arguments, tmp_path)
    assert done.returncode == 3
    assert done.stderr.splitlines()[-1] == "surefoot: error: standard output: not open for writing"


def test_a_closed_stream_that_is_not_needed_does_no_harm(tmp_path):
    assert run_without("stdout", "knn a.npy -k 1 -o out.csv", tmp_path).returncode == 0
    for stream in ("stdin", "stderr"):
        done = run_without(stream, "knn a.npy -k 1", tmp_path)
        assert (done.returncode, done.stdout) == (0, (tmp_path / "out.csv").read_text())


def test_closed_standard_input_is_named(tmp_path):
    done = run_without("stdin", "knn - -k 1", tmp_path)
    assert (done.returncode, done.stderr) == (2, "surefoot: error: standard input is closed\n")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
def test_a_full_disk_is_reported_once():
    with open("/dev/full", "wb") as full:
        done = subprocess.run([*COMMAND, "--help"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 3
    assert done.stderr == "surefoot: error: standard output: No space left on device\n"


def test_text_that_the_output_cannot_spell_is_escaped(tmp_path):
    np.save(tmp_path / "東.npy", np.eye(3))
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    done = run("check-product", *["東.npy"] * 3, cwd=tmp_path, env=environment)
    assert (done.returncode, done.stdout.strip()) == (0, rb"\u6771.npy is right")


def test_standard_input_is_read_as_bytes_from_a_pipe_or_a_file(tmp_path):
    # Windows' text mode would drop the 13 before a 10, and stop at the 26.
    content = ENCODERS["a.npy"][1](np.array([[13, 10], [26, 10]], np.uint8))
    answer = b"query,rank,neighbor,distance\n0,1,1,13.0\n1,1,0,13.0\n"
    assert run("knn", "-", "-k", "1", input=content).stdout == answer
    for skipped in (b"", b"what another program has read"):
        (tmp_path / "a").write_bytes(skipped + content)
        with open(tmp_path / "a", "rb", buffering=0) as file:
            file.seek(len(skipped))
            done = run("knn", "-", "-", "-k", "2", stdin=file)
        assert done.stdout.splitlines()[1:3] == [b"0,1,0,0.0", b"0,2,1,13.0"], done.stderr


def test_the_file_behind_standard_input_is_not_overwritten(tmp_path):
    (tmp_path / "a.csv").write_text("x\n1\n2\n")
    with open(tmp_path / "a.csv", "rb") as file:
        done = run("knn", "-", "-k", "1", "-o", tmp_path / "a.csv", stdin=file)
    assert done.returncode == 2 and b"would overwrite standard input" in done.stderr


def test_standard_input_and_an_ascii_locale():
    environment = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    table = "name,größe\nZoë,1\n東京,3\n".encode()
    done = run("knn", "-", "-k", "1", "--id-column", "name", input=table, env=environment)
    assert done.stdout.decode().splitlines()[1] == "Zoë,1,東京,2.0"


@posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_writing_leaves_the_older_file(tmp_path, number):
    np.save(tmp_path / "a.npy", np.eye(3))
    (tmp_path / "out.csv").write_text("older")
    script = (
        "import signal, sys; from surefoot._cli import main, neighbours\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"neighbours.say_where_it_ran = lambda *_: signal.raise_signal({int(number)})\n"
        "sys.exit(main.main('knn a.npy -k 1 -o out.csv'.split()))"
    )
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 128 + number and "Traceback" not in done.stderr
    assert (tmp_path / "out.csv").read_text() == "older"
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "out.csv"]


def faulty_files():
    """Name: (content, what the message says). Each header promises a terabyte or more."""
    rows = np.ones((4, 3), np.float32)
    archive, hdf5 = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("a.npy", npy_header((10**10, 100)))
    with pytest.importorskip("h5py").File(hdf5, "w") as file:
        file.create_dataset("train", (10**10, 100), "f4", chunks=(100, 100))
    faiss = bytearray(ENCODERS["a.faiss"][1](rows))
    faiss[8:16] = struct.pack("<q", 10**12)
    return {
        "a.npy": (npy_header((10**10, 100)), "header promises"),
        "header.npy": (b"\x93NUMPY\2\0\xff\xff\xff\xff{", "header is cut short"),
        "pickled.npy": (ENCODERS["a.npy"][1](np.array([{}])), "pickled"),
        "a.npz": (archive.getvalue(), "header promises"),
        "a.fbin": (struct.pack("<II", 2**32 - 1, 1000), "header promises"),
        "a.fvecs": (struct.pack("<if", 2**31 - 1, 0), "first row promises"),
        "ragged.fvecs": (struct.pack("<i2fi1f", 2, 0, 0, 1, 0), "unequal length"),
        "a.faiss": (faiss, "header promises"),
        "a.hdf5": (hdf5.getvalue(), "does not hold all"),
        "cut.hdf5": (ENCODERS["plain.hdf5"][1](rows)[:-9], "cut short"),
        "cut.parquet": (ENCODERS["a.parquet"][1](rows)[:-9], "cut short"),
        "a.bin": (b"10000000000 300\nthe \0\0\0\0", "promises"),
        "a.vec": (b"1 999999999\nthe 1\n", "promises"),
        "ragged.csv": (b"x,y\n1,2\n3\n", "unequal length"),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_faulty_files_are_refused_within_a_gigabyte(tmp_path):
    files = faulty_files()
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))\n"
        "from surefoot._cli.main import main\n"
        "print(*(main(['knn', name, '-k', '1']) for name in sys.argv[1:]))"
    )
    # NumPy's BLAS reserves address space for each core as it is imported.
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script, *files]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["2"] * len(files), done.stderr
    errors = [line for line in done.stderr.splitlines() if line.startswith("surefoot: error")]
    for error, (name, (_, message)) in zip(errors, files.items(), strict=True):
        assert error.startswith(f"surefoot: error: {name}: ") and message in error
