"""Binary rows that are hard to rank."""


def fingerprints(rng, rows, bits, density=0.1):
    """Booleans in clusters of varied bit counts, with many copies and ties, and some empty rows."""
    clusters = max(1, rows // 40)
    centres = rng.random((clusters, bits)) < density * rng.uniform(0.2, 2, (clusters, 1))
    changes = rng.random((30, bits)) < density / 3
    data = centres[rng.integers(clusters, size=rows)] ^ changes[rng.integers(30, size=rows)]
    data[rng.random(rows) < 0.01] = False
    return data
