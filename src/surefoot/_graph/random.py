"""Counter-based random bits, which are the same on every device."""

from surefoot._graph.builder import Value

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry2x32(key0: Value, key1: Value, x0: Value, x1: Value) -> tuple[Value, Value]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), on uint32 values that broadcast."""
    keys = (key0, key1, key0 ^ key1 ^ _PARITY)
    x0, x1 = x0 + key0, x1 + key1
    for injection in range(1, 6):
        for distance in _ROTATIONS[(injection - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << distance) | (x1 >> (32 - distance))) ^ x0
        x0, x1 = x0 + keys[injection % 3], x1 + keys[(injection + 1) % 3] + injection
    return x0, x1
