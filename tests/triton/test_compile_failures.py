"""A scan that Triton cannot compile costs only that precision."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.interpreter import interpreted_backend
from triton.runtime.errors import OutOfResources

import surefoot as sf
from surefoot._backends.triton import pack, store
from surefoot._backends.triton.launcher import launch
from surefoot._devices.device import Device
from surefoot._protocols.backend import CompileError, DeviceInfo

DATA = np.random.default_rng(0).standard_normal((2100, 20), np.float32)
INFO = DeviceInfo("interpreter", "software", "Triton", "interpreter", "triton", None)


class Refusing:
    """A kernel that raises if given int8 codes: as it is compiled, or only as it is launched."""

    def __init__(self, kernel, error, compiles=False):
        self._kernel, self._error, self._compiles = kernel, error, compiles

    def run(self, *arguments, grid, warmup, **options):
        int8 = any(getattr(each, "dtype", None) is torch.int8 for each in arguments)
        if int8 and not (warmup and self._compiles):
            raise self._error
        return None if warmup else self._kernel[grid](*arguments, **options)

    def __getitem__(self, grid):
        return lambda *arguments, **options: self.run(
            *arguments, grid=grid, warmup=False, **options
        )


@pytest.mark.parametrize(
    ("owner", "name", "rows", "precision"),
    [
        (store, "scan", 2100, "float16"),
        (pack, "pack_rows", 2100, "float16"),
        (store, "scan", 600, "float64"),  # without long lists, too few rows for any other scan
    ],
)
def test_the_next_precision_takes_over(monkeypatch, owner, name, rows, precision):
    error = RuntimeError("PassManager::run failed")
    monkeypatch.setattr(owner, name, Refusing(getattr(owner, name), error))
    limits = (backend := interpreted_backend()).limits
    backend.limits = lambda *given: replace(limits(*given), long_lists=0)
    with pytest.warns(RuntimeWarning, match="int8 scan .* PassManager"):
        found = sf.knn(DATA[:rows], DATA[:1], 3, device=Device(INFO, backend))
    assert np.array_equal(found.ids, sf.knn(DATA[:rows], DATA[:1], 3, device="cpu").ids)
    assert found.report.precision == precision and len(found.report.fallbacks) == 1


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OutOfResources(99_000, 65_536, "shared memory"), CompileError),
        (RuntimeError("Triton Error [CUDA]: unspecified launch failure"), RuntimeError),
        (torch.OutOfMemoryError(), torch.OutOfMemoryError),
    ],
)
def test_a_failed_launch_is_told_from_a_kernel_that_does_not_fit(error, expected):
    with pytest.raises(expected):
        launch(Refusing(None, error, compiles=True), (1,), torch.zeros(1, dtype=torch.int8))
