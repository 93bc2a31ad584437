"""Remembers the choice of device for a GPU's tensors, which takes longer than a small job."""

import os
from collections.abc import Hashable

from surefoot._devices import registry
from surefoot._devices.device_set import DeviceSet
from surefoot._devices.selection import Wanted, select
from surefoot._util.arrays import Array, is_tensor
from surefoot._util.settings import setting

_chosen: dict[Hashable, tuple[Hashable, DeviceSet]] = {}


def select_again(wanted: Wanted, data: Array, work: float) -> DeviceSet:
    """As `select`. A choice of the tensor's own card stands until what it rests on changes."""
    if type(wanted) is not str or not is_tensor(data):
        return select(wanted, data, work=work)
    key = wanted, data.device
    grounds = str(setting("device")), setting("isolate"), registry.generation, os.getpid()
    if (known := _chosen.get(key)) and known[0] == grounds and not known[1].failures:
        return known[1]
    _chosen.pop(key, None)
    devices = select(wanted, data, work=work)
    if not devices.shared and devices.available()[0].info == registry.holder(data):
        _chosen[key] = grounds, devices
    return devices
