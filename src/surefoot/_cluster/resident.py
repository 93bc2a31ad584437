"""Builds a backend's `Assigner` beside it, and checks a card's answers against the host's."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from surefoot._cluster.dataset import listed_keys, read_rows
from surefoot._cluster.sums import ExactSums
from surefoot._devices.device import Device, IsolatedDevice
from surefoot._errors import DeviceFaultError, DeviceLostError
from surefoot._protocols.assignment import Assigner, AssignerBackend, Digits, means, terms
from surefoot._protocols.metrics import Measure, widen
from surefoot._protocols.search import Nearest
from surefoot._search.budget import fits_on_host, outgrows, shape_of
from surefoot._search.resident import fed, is_large
from surefoot._util.arrays import Array, HostArray, is_mapped

_MOST_ROWS = (1 << 31) - (1 << 16)
# Two tiles of centres, some of which are equal.
_PROOF_ROWS, _PROOF_CENTRES, _PROOF_VALUES = 192, 130, 1 << 17
_CHECKED_ROWS = 8

_proven: set[Hashable] = set()


class Hosted:
    """An `Assigner` under the rules of `Device.host`."""

    stateful = True

    def __init__(
        self, backend: AssignerBackend, rows: Array, weights: HostArray | None, measure: Measure
    ) -> None:
        self._assigner, self._assigned = backend.assigner(rows, weights, measure), False

    def scan(self) -> str | None:
        """Its precision, or None if the backend has no kernel for these rows."""
        return None if self._assigner is None else self._assigner.precision

    def call(self, method: str, *arguments: Any) -> tuple[Any, str | None]:
        """Its result, and the precision, which may have become finer."""
        self._assigned |= method == "assign"
        if not self._assigned:
            raise DeviceLostError("its worker was restarted, and the centres were lost")
        return getattr(self._assigner, method)(*arguments), self.scan()


class Resident:
    """An `Assigner` in this process, for a `Hosted` one."""

    def __init__(self, hosted: Hosted, precision: str) -> None:
        self._hosted, self.precision = hosted, precision

    def _call(self, method: str, *arguments: Any) -> Any:
        result, precision = self._hosted.call(method, *arguments)
        self.precision = precision or self.precision
        return result

    def assign(self, centres: HostArray) -> None:
        self._call("assign", centres)

    def centres(self) -> HostArray:
        return np.asarray(self._call("centres"))

    def nearest(self) -> Nearest:
        return Nearest(*self._call("nearest"))

    def empty(self) -> HostArray:
        return np.asarray(self._call("empty"))

    def relabel(self, rows: HostArray, clusters: HostArray) -> None:
        self._call("relabel", rows, clusters)

    def digits(self) -> Digits:
        return Digits(*self._call("digits"))

    def update(self) -> bool:
        return bool(self._call("update"))


def resident_on(
    device: Device, rows: Array, weights: HostArray | None, measure: Measure
) -> Assigner | None:
    """None if the device has no kernel or no room for these rows."""
    if len(rows) > _MOST_ROWS or not device.run(isinstance, AssignerBackend):
        return None
    if outgrows(device, rows, measure, False):
        return None
    kind = device.info, *shape_of(rows, measure), weights is None
    if device.info.kind != "cpu" and kind not in _proven:
        if not _prove(device, rows, weights, measure):
            return None
        _proven.add(kind)
    return _build(device, rows, weights, measure)


def check_sample(rows: Array, centres: HostArray, found: Nearest, measure: Measure) -> None:
    """Raises DeviceFaultError unless a few of the rows have the host's answer."""
    at = _spaced(len(rows), _CHECKED_ROWS)
    in_range = 0 <= found.ids.min() <= found.ids.max() < len(centres)
    expected = _by_formula(read_rows(rows, at), centres, measure)
    if not (in_range and _same((found.keys[at], found.ids[at]), expected)):
        raise DeviceFaultError("it gave a row the wrong centre")


def _build(
    device: Device, rows: Array, weights: HostArray | None, measure: Measure
) -> Assigner | None:
    if isinstance(device, IsolatedDevice) and is_large(rows) and not is_mapped(rows):
        if device.takes_pieces:
            rows = fed(device, rows)
        elif not fits_on_host(rows.nbytes):  # the worker would need a copy
            return None
    hosted = device.host(Hosted, rows, weights, measure)
    return None if (precision := hosted.scan()) is None else Resident(hosted, precision)


def _prove(device: Device, rows: Array, weights: HostArray | None, measure: Measure) -> bool:
    """One round on some of the rows, through the kernels that all will take. False if none do."""
    at = _spaced(len(rows), min(_PROOF_ROWS, max(8, _PROOF_VALUES // rows.shape[1])))
    sample = rows[at]
    host, weights = read_rows(rows, at), None if weights is None else weights[at]
    if (assigner := _build(device, sample, weights, measure)) is None:
        return False
    count = max(1, len(at) * _PROOF_CENTRES // _PROOF_ROWS)
    centres = widen(host[np.arange(count) % max(1, count - 2)], measure)
    nearest, sums = _by_formula(host, centres, measure), ExactSums(count, rows.shape[1] + 1)
    sums.move(terms(host, weights, measure), np.full(len(at), -1), nearest.ids)
    assigner.assign(centres)
    found = assigner.nearest()
    assigner.update()
    if not _same((*found, assigner.centres()), (*nearest, means(sums.rounded(), centres, measure))):
        raise DeviceFaultError("its k-means kernels fail their known-answer test")
    return True


def _by_formula(rows: HostArray, centres: HostArray, measure: Measure) -> Nearest:
    keys = listed_keys(centres, rows, np.tile(np.arange(len(centres)), (len(rows), 1)), measure)
    return Nearest(keys.min(axis=1), keys.argmin(axis=1))


def _same(ours: tuple[HostArray, ...], theirs: tuple[HostArray, ...]) -> bool:
    return all(map(np.array_equal, ours, theirs))


def _spaced(count: int, most: int) -> HostArray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)
