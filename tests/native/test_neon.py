import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

# What every x86 kernel gives: see self_test.cpp.
DIGEST = "994d7241589a5972"
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="an Arm machine runs NEON for real")
def test_neon_gives_the_same_bits_under_emulation(tmp_path):
    if missing := [tool for tool in (COMPILER, EMULATOR, "cmake") if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")
    options = {
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "aarch64",
        "CXX_COMPILER": COMPILER,
        "BUILD_TYPE": "Release",
        "EXE_LINKER_FLAGS": "-static",
    }
    defines = [f"-DCMAKE_{name}={value}" for name, value in options.items()]
    subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", tmp_path, *defines], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)

    def digests(processor):
        command = [EMULATOR, "-cpu", processor, tmp_path / "self_test", "fastest"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return dict(line.split() for line in done.stdout.splitlines())

    assert digests("max") == {"neon-i8mm": DIGEST}
    assert digests("neoverse-n1") == {"neon-dot": DIGEST}
    assert digests("cortex-a53") == {"portable": DIGEST}
    for program, processor, kernels in (
        ("bits_test", "neoverse-n1", ["neon-dot", "portable"]),
        ("pruning_test", "max", ["neon-i8mm", "neon-dot", "portable"]),
    ):
        command = [EMULATOR, "-cpu", processor, tmp_path / program]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stdout.split()) == (0, kernels), done.stderr
