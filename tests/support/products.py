"""The devices that products are tested on, honest operands, and an independent oracle."""

from dataclasses import dataclass
from unittest import mock

import numpy as np

import surefoot as sf
from support.devices import RIGS, Rig
from surefoot._util.arrays import to_host


@dataclass
class Bench:
    """A device, and whether it is given host arrays or tensors in its own memory."""

    rig: Rig
    tensors: bool = False

    @property
    def label(self):
        return self.rig.label + "-tensors" * self.tensors

    @property
    def device(self):
        return self.rig.device

    @property
    def interpreted(self):
        return self.rig.label == "triton-interpreter"

    @property
    def float64(self):
        return self.rig.backend != "wgpu"

    def matmul(self, a, b, device=None, **options):
        """(product on the host, report)."""
        device = device or self.device
        if not self.tensors:
            return sf.matmul(a, b, device, return_report=True, **options)
        a, b = self.tensor(a), self.tensor(b)
        # The interpreter's tensors are on the CPU, and would be turned into NumPy arrays.
        with mock.patch("surefoot._matmul.functions.as_array", lambda value, name: value):
            c, report = sf.matmul(a, b, device, return_report=True, **options)
        assert c.device == a.device
        return to_host(c), report

    def honest(self, a, b, **options):
        """The product, once it is known to come from this device with no repair."""
        c, report = self.matmul(a, b, **options)
        assert (report.device, report.repairs) == (self.device.info.name, 0)
        return c

    def tensor(self, array):
        import torch

        return torch.from_numpy(np.array(array, order="K")).to(self.device.backend.card.device)


_ONE_CPU = next(rig for rig in RIGS if rig.backend == "cpu")
# Rigs that differ only in their scan have the same products.
_CHOSEN = (_ONE_CPU.label, "opencl-pocl", "opencl-gpu")
_REPEATED = ("cpu", "toy", "opencl")
BENCHES = [Bench(rig) for rig in RIGS if rig.backend not in _REPEATED or rig.label in _CHOSEN]
BENCHES += [Bench(rig, tensors=True) for rig in RIGS if rig.backend == "triton"]


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_right(c, a, b):
    """Every entry is within the textbook bound of a sum in float32, or in float64 for float64."""
    assert c.dtype == np.result_type(a, b)
    summed, stored = np.finfo(np.promote_types(c.dtype, np.float32)), np.finfo(c.dtype)
    wide = np.longdouble if c.dtype == np.float64 else np.float64
    x, y = np.asarray(a, wide), np.asarray(b, wide)
    exact, inner = x @ y, x.shape[-1]
    assert np.shape(c) == exact.shape
    bound = (inner + 2) * (float(summed.eps) / 2 * (abs(x) @ abs(y)) + float(summed.tiny))
    bound += (stored != summed) * float(stored.eps) * (abs(exact) + float(stored.tiny))
    assert (abs(c - exact) <= bound).all()


def _signs(random, shape):
    kind = random.integers(6)
    if kind == 0:
        return random.random(shape)
    if kind == 1:
        return -1000 - random.random(shape)
    if kind == 2:
        return np.full(shape, random.random())  # every rounding goes the same way
    if kind == 3:
        return np.resize(random.standard_normal(random.choice([2, 4, 16])), shape)
    return random.standard_normal(shape) ** (1 if kind == 4 else 5)


def _scaled(random, x):
    shape = [(), (), (len(x), 1), (1, x.shape[1]), x.shape][random.integers(5)]
    return x / abs(x).max() * 10.0 ** random.uniform(-15, 15, shape)


def honest_operands(seed, sides, inners, dtype=np.float32):
    """Any mix of signs, scales from 1e-15 to 1e15, sparsity and cancellation."""
    random = np.random.default_rng(seed)
    (rows, columns), inner = random.choice(sides, 2), random.choice(inners)
    a, b = (_scaled(random, _signs(random, shape)) for shape in [(rows, inner), (inner, columns)])
    for x in (a, b):
        x *= random.random(x.shape) < random.choice([1, 1, 1, 0.5, 0.02])
    half, cancellation = inner // 2, random.integers(5)
    if cancellation == 0:  # the second half undoes the first
        a[:, half : 2 * half], b[half : 2 * half] = a[:, :half], -b[:half]
    if cancellation == 1:  # each term nearly undoes the one before
        a[:, 1::2], b[1::2] = a[:, : 2 * half : 2], -1.00001 * b[: 2 * half : 2]
    return (np.asarray(x, dtype, order=random.choice(["C", "F"])) for x in (a, b))
