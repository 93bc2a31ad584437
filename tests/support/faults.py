"""Wraps any backend, so that a test can spoil what one of its stores' methods returns."""

from surefoot._devices.device import Device


class _Wrapped:
    def __init__(self, inner, spoilers):
        self._inner = inner
        self._spoilers = spoilers

    def __getattr__(self, name):
        member = getattr(self._inner, name)
        if name == "store":
            return lambda *arguments: _Wrapped(member(*arguments), self._spoilers)
        if name in self._spoilers:
            return lambda *arguments: self._spoilers[name](member, *arguments)
        return member


def faulty(device, **spoilers):
    """Each keyword names a Store method, and gives `spoiler(real_method, *arguments)`."""
    return Device(device.info, _Wrapped(device.backend, spoilers))


def for_calls(count, spoiler):
    """Spoils only the first `count` calls."""
    left = [count]

    def sometimes(method, *arguments):
        left[0] -= 1
        return spoiler(method, *arguments) if left[0] >= 0 else method(*arguments)

    return sometimes
