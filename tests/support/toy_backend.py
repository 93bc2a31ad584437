"""A whole backend in one module, whose device memory is neither NumPy's nor torch's."""

import contextlib
from dataclasses import replace

import numpy as np

from surefoot._backends.cpu.backend import CpuBackend
from surefoot._backends.drivers import DRIVERS
from surefoot._devices import registry
from surefoot._protocols.backend import DeviceInfo, Driver, Findings
from surefoot._util.arrays import to_host


class Buffer:
    """A `DeviceArray`, and no more."""

    def __init__(self, values):
        self._values, self.shape, self.dtype = values, values.shape, values.dtype

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, rows):
        assert isinstance(rows, slice | np.ndarray)
        return Buffer(self._values[rows])

    def __array__(self, dtype=None, copy=None):
        return self._values.copy()


class ToyStore:
    """The native core does the arithmetic. Queries must arrive in the device's own memory."""

    def __init__(self, inner):
        self._inner, self.rows = inner, Buffer(inner.rows)

    def __getattr__(self, name):
        method = getattr(self._inner, name)
        if name == "prepare" or name.startswith("compare_") or name.endswith("_ranges"):
            return lambda queries, *others: method(queries._values, *others)
        return method


class ToyBackend(CpuBackend):
    def limits(self, measure, dims):
        limits = super().limits(measure, dims)
        return replace(limits, trivial_work=0, canaries=4, dense=False, sparse=False, tree_rows=0)

    def place(self, array):
        return array if isinstance(array, Buffer) else Buffer(to_host(array))

    def store(self, rows, *others):
        return ToyStore(super().store(to_host(rows), *others))


class ToyDriver(Driver):
    name, prefixes, rank = "toy", ("toy",), 0

    def find(self):
        return Findings((DeviceInfo("toy:0", "discrete", "Toys", "Toy card", self.name, 1 << 33),))

    def open(self, info, twin):
        return ToyBackend()

    def start_seconds(self):
        return 0.0


@contextlib.contextmanager
def registered():
    DRIVERS.append(driver := ToyDriver())
    try:
        yield
    finally:
        DRIVERS.remove(driver)


def open_toy():
    with registered():
        return registry.open_device("toy:0")
