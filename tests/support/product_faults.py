"""Wraps any backend, so that a test can spoil its matrix products or shrink its memory."""

from dataclasses import replace

import numpy as np

from surefoot._devices.device import Device
from surefoot._util.arrays import beside, to_host

ALWAYS = float("inf")


class _Backend:
    def __init__(self, inner, fault, times, limits):
        self._inner = inner.multiplier()
        self._fault, self._times, self._limits = fault, times, limits
        self.calls = []
        """The (count, rows, inner, columns) of each product that was asked for."""

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def multiplier(self):
        return self

    def limits(self, wanted_bytes):
        return replace(self._inner.limits(wanted_bytes), **self._limits)

    def multiply(self, a, b, precision):
        self.calls.append((max(len(a), len(b)), *a.shape[1:], b.shape[2]))
        product = self._inner.multiply(a, b, precision)
        if self._fault is None or len(self.calls) > self._times:
            return product
        values = to_host(product.values).copy()
        self._fault(values[-1], a.shape[2])
        return product._replace(values=beside(values, product.values))


def faulty(device, fault=None, times=1, **limits):
    """`fault(matrix, inner)` edits the first `times` products. Keywords replace its limits."""
    return Device(device.info, _Backend(device.backend, fault, times, limits))


def documented_threshold(c, inner):
    """The single error that docs/products.md says is caught, for operands of random sign."""
    typical = np.sqrt(np.mean(np.square(c, dtype=np.float64)))
    return 8 * float(np.finfo(c.dtype).eps) * (max(inner, min(c.shape)) + 32) * typical


def _middle(c):
    return c.shape[0] // 2, c.shape[1] // 2


def _tile(c):
    return tuple(slice(at, at + 16) for at in _middle(c))


def nan_block(c, inner):
    c[_tile(c)] = np.nan


def one_nan(c, inner):
    c[-1, -1] = np.nan


def one_infinity(c, inner):
    c[0, 0] = -np.inf


def zeroed_tile(c, inner):
    c[_tile(c)] = 0


def zeroed_row(c, inner):
    c[len(c) // 3] = 0


def all_zeros(c, inner):
    c[:] = 0


def stale_tile(c, inner):
    """Memory that still holds another part of a product, as plausible as the right one."""
    stale = c[_tile(c)]
    stale[:] = c[: stale.shape[0], : stale.shape[1]].copy()


def cancelling_pair(c, inner):
    error = 2 * documented_threshold(c, inner)
    c[len(c) // 2, 0] += error
    c[len(c) // 2, -1] -= error


def cancelling_square(c, inner):
    """Leaves every row sum and every column sum as it was."""
    error = 2 * documented_threshold(c, inner)
    c[np.ix_([0, -1], [0, -1])] += np.array([[error, -error], [-error, error]])


def flipped_bit(c, inner):
    """The lowest bit that moves the entry by more than the threshold."""
    least, at = documented_threshold(c, inner), _middle(c)
    before, bits = c[at], c.view(f"u{c.itemsize}")
    for bit in range(8 * c.itemsize):
        bits[at] ^= bits.dtype.type(1 << bit)
        if not abs(c[at] - before) <= least:
            return
        c[at] = before
    raise AssertionError("no bit is large enough")


def read_early(c, inner):
    """The last rows are still poison, and those before them lack their last terms."""
    c[-len(c) // 4 :] = np.nan
    c[len(c) // 2 : -len(c) // 4] *= 0.9


def read_early_unpoisoned(c, inner):
    c[len(c) // 2 :] *= 0.999


FAULTS = [
    *(nan_block, one_nan, one_infinity, zeroed_tile, zeroed_row, all_zeros, stale_tile),
    *(cancelling_pair, cancelling_square, flipped_bit, read_early, read_early_unpoisoned),
]
