"""A container's home folder is often one that cannot be written."""

import os
import subprocess
import sys

import pytest
from support.opencl_devices import find_opencl

_SCRIPT = """
import numpy as np, surefoot as sf
a = np.ones((4, 4), np.float32)
product, report = sf.matmul(a, a, device="opencl:0", return_report=True)
print(report.device, product.sum())
"""


@pytest.mark.parametrize("isolate", ["0", "1"])
def test_opencl_works_without_a_home(tmp_path, isolate):
    find_opencl("pocl")
    home = tmp_path / "a file"
    home.touch()
    variables = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "POCL_CACHE_DIR": str(tmp_path)}
    variables["SUREFOOT_ISOLATE"] = isolate
    done = subprocess.run(
        [sys.executable, "-c", _SCRIPT], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.stdout.split() == ["opencl:0", "64.0"], done.stderr
