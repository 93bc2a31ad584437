"""Frees the scratch memory of a device in this process, once it has gone unused for a while.

A worker needs none of this, as its whole process ends.
"""

import contextlib
import threading
import time
from dataclasses import dataclass, field

from surefoot._devices.device import Device
from surefoot._errors import SurefootError
from surefoot._protocols.backend import DeviceInfo
from surefoot._util import settings
from surefoot._util.locks import Lock


@dataclass
class _Timer:
    due: float
    sooner: threading.Event = field(default_factory=threading.Event)


_lock = Lock()
_timers: dict[DeviceInfo, _Timer] = {}


def note_use(device: Device) -> None:
    if not device.releases_when_idle:
        return
    due = time.monotonic() + settings.idle_timeout()
    with _lock:
        if timer := _timers.get(device.info):
            timer.due, before = due, timer.due
            if due < before:
                timer.sooner.set()
        else:
            timer = _Timer(due)
            threading.Thread(None, _release, "surefoot-idle", (device, timer), daemon=True).start()
            _timers[device.info] = timer


def _release(device: Device, timer: _Timer) -> None:
    while True:
        with _lock:
            timer.sooner.clear()
            if (left := timer.due - time.monotonic()) <= 0:
                del _timers[device.info]
                break
        timer.sooner.wait(min(left, 1e6))
    with contextlib.suppress(SurefootError):  # the next call will find the device lost
        device.release()
