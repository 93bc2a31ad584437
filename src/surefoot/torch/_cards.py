"""Products that a GPU checks and repairs by itself, while the program goes on queueing work.

The kernels follow the product on its stream, so whatever uses it gets the repaired values. They
report to pinned memory, where the host looks as it queues a later product.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from surefoot._devices import registry
from surefoot._errors import DeviceFaultError, DeviceUnavailableError
from surefoot._matmul import framework
from surefoot._matmul.framework import ProductCounts
from surefoot._matmul.fused import FusedChecks, PlannedCheck, fused_checks_of
from surefoot._matmul.tiles import BLOCK, Tile
from surefoot._protocols.matmul import REPORT_FIELDS
from surefoot._util.locks import Lock

# The host waits for the card once in so many products.
_SLOTS = 4096


class _Queued(NamedTuple):
    counts: Sequence[ProductCounts]
    a_shape: Sequence[int]
    b_shape: Sequence[int]
    check: PlannedCheck

    def describe(self, device: torch.device, place: int) -> str:
        *batch, rows, inner = self.a_shape
        columns = self.b_shape[-1] if len(self.b_shape) > 1 else 1
        count, order = batch[0] if batch else 1, -1 if self.check.transposed else 1
        matrix, *corner = map(int, np.unravel_index(place, (count, *(rows, columns)[::order])))
        spans = (
            slice(at - at % BLOCK, min(at - at % BLOCK + BLOCK, side))
            for at, side in zip(corner[::order], (rows, columns), strict=True)
        )
        shapes = (count, rows, inner), (count, inner, columns)
        tile = Tile(slice(matrix, matrix + 1), *spans)
        return framework.describe_fault(str(device), *shapes, tile)


class Card:
    def __init__(self, device: torch.device, checks: FusedChecks) -> None:
        self.checks = checks
        self.may_repair = device.type != "xpu"
        """Not once it has been wrong: the host then waits for verdicts, and can turn to the CPU."""
        self._device, self._lock = device, Lock()
        self._queued: list[_Queued] = []
        shape, pinned = (1 + _SLOTS, REPORT_FIELDS), device.type == "cuda"
        self._reports = torch.zeros(shape, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self._seen = self._reports.numpy()

    def queue(
        self,
        check: PlannedCheck,
        a: Any,
        b: Any,
        c: Any,
        bias: Any,
        counts: Sequence[ProductCounts],
    ) -> bool:
        """Whether the card will check and repair c. It is counted by `settle`."""
        with self._lock:
            if len(self._queued) >= _SLOTS:
                self.settle()
            slot = 1 + len(self._queued)
            if queued := self.may_repair and check.repair(a, b, c, bias, self._reports, slot):
                self._queued.append(_Queued(counts, a.shape, b.shape, check))
            return queued

    def poll(self) -> None:
        """Waits only if a kernel has reported something."""
        if self._seen.item(0):
            self.settle()

    def settle(self) -> None:
        """Waits for the queued products, counts them, and tells of those that were wrong."""
        with self._lock:
            if not self._queued:
                return
            if self._device.type == "cuda":
                if torch.cuda.is_current_stream_capturing():  # which a wait would spoil
                    return
                torch.cuda.synchronize(self._device)
            products, self._queued = self._queued, []
            reports = self._seen[1 : 1 + len(products)].tolist()
            self._seen[: 1 + len(products)] = 0
            faults = []
            for product, report in zip(products, reports, strict=True):
                wrong, non_finite, unrepaired, flagged = report
                if flagged and not non_finite:
                    # Equal terms flag right rows. The host recomputes only a few of those.
                    product.check.repairs = False
                for counts in product.counts:
                    counts.tally["uncheckable" if non_finite and not wrong else "checked"] += 1
                    counts.tally["repaired"] += bool(wrong and not unrepaired)
                if wrong:
                    self.may_repair = False
                    faults.append((bool(unrepaired), product.describe(self._device, wrong - 1)))
        for unrepaired, fault in sorted(faults, key=lambda each: not each[0]):
            if unrepaired:
                raise DeviceFaultError(
                    f"{fault}, and so was its repair; what has been computed from it is wrong too"
                )
            framework.warn_of_repair(fault)


_cards: dict[torch.device, Card | None] = {}
_lock = Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cards.clear)


def card_of(tensor: Any) -> Card | None:
    """None unless a backend in this process has kernels for the tensor's device."""
    try:
        return _cards[tensor.device]
    except KeyError:
        with _lock:
            if tensor.device not in _cards:
                checks = _checks_for(tensor)
                _cards[tensor.device] = Card(tensor.device, checks) if checks else None
            return _cards[tensor.device]


def settle() -> None:
    for card in filter(None, list(_cards.values())):
        card.settle()


def _checks_for(tensor: Any) -> FusedChecks | None:
    if tensor.device.type not in ("cuda", "xpu") or (gpu := registry.holder(tensor)) is None:
        return None
    try:
        device = registry.open_found(gpu, host_data=False)
    except DeviceUnavailableError as error:
        framework.warn_of_slow_checks(str(error))
        return None
    return None if device.isolated else fused_checks_of(device.backend)
