"""Notices that a GPU has come or gone, from names that the system keeps. It opens no device."""

import ctypes
import os
import re
import sys

FOLDERS = ["/sys/class/drm", "/dev/dri", "/proc/driver/nvidia/gpus"]
# Not "card0-DP-1": connectors come and go with monitors.
_CARD = re.compile(r"card\d+|renderD\d+|[0-9a-fA-F:.]+")
_DISPLAY_ADAPTERS = "{4d36e968-e325-11ce-bfc1-08002be10318}"
_PRESENT_IN_CLASS = 0x100 | 0x200


def fingerprint() -> frozenset[str]:
    """Empty on macOS, where Metal's observer tells of changes."""
    if sys.platform == "win32":
        names = ctypes.create_unicode_buffer(1 << 14)
        list_devices = ctypes.windll.cfgmgr32.CM_Get_Device_ID_ListW
        list_devices(_DISPLAY_ADAPTERS, names, len(names), _PRESENT_IN_CLASS)
        return frozenset(filter(None, ctypes.wstring_at(names, len(names)).split("\0")))
    else:
        return by_folders()


def by_folders() -> frozenset[str]:
    return frozenset(f"{folder}/{name}" for folder in FOLDERS for name in _cards(folder))


def _cards(folder: str) -> list[str]:
    try:
        return list(filter(_CARD.fullmatch, os.listdir(folder)))
    except OSError:
        return []
