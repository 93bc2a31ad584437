"""Remembers the choice of device for a GPU's tensors, which takes longer than a small job."""

import os
from collections.abc import Hashable

from surefoot._devices import registry
from surefoot._devices.device_set import DeviceSet
from surefoot._devices.selection import Wanted, select
from surefoot._util.arrays import Array, is_tensor
from surefoot._util.settings import setting

_chosen: dict[Hashable, tuple[Hashable, DeviceSet]] = {}


def remembered(wanted: Wanted, data: Array) -> DeviceSet | None:
    """The last choice, if it was the tensor's own card and nothing that it rests on has changed."""
    if type(wanted) is str and is_tensor(data) and (known := _chosen.get((wanted, data.device))):
        return known[1] if known[0] == _grounds() and not known[1].failures else None
    return None


def select_and_remember(wanted: Wanted, data: Array, work: float) -> DeviceSet:
    devices = select(wanted, data, work=work)
    if type(wanted) is str and is_tensor(data) and not devices.shared:
        device = devices.available()[0]
        if device.info == registry.holder(data) and not device.isolated:
            _chosen[wanted, data.device] = _grounds(), devices
    return devices


def _grounds() -> Hashable:
    return str(setting("device")), setting("isolate"), registry.generation, os.getpid()
