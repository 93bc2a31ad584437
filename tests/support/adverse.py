"""Data built to defeat the cell bound and the prefix bound: (rows, queries, a sample or None)."""

import numpy as np

ROWS, QUERIES = 700, 24


def low_rank(random, count, dims=40):
    return random.normal(size=(count, dims)) * 0.7 ** np.arange(dims)


def sample_unlike_the_rest(random):
    data = low_rank(random, ROWS)
    return data, low_rank(random, QUERIES), low_rank(random, 200)[:, ::-1] + 3


def other_queries(random):
    queries = random.normal(size=(QUERIES, 40)) * np.logspace(-3, 12, QUERIES)[:, None]
    return low_rank(random, ROWS), queries, None


def only_dropped_axes(random):
    """Sets of rows that are equal in all that a prefix keeps, the length of the rest included."""
    data = np.repeat(low_rank(random, ROWS // 35) * (np.arange(40) < 15), 35, axis=0)
    data[:, 15:] = random.choice([-1e-4, 1e-4], (ROWS, 25))
    return data, data[:: ROWS // QUERIES] * (1 + 1e-9), None


def no_tail(random):
    """The tail's length is then all rounding."""
    data = random.normal(size=(ROWS, 5)) @ random.normal(size=(5, 40))
    return data, data[:QUERIES] + 1e-7 * data[-QUERIES:], None


def ties_across_borders(random):
    """Centres and rows on a lattice, so that many rows lie on a plane between two centres."""
    data = np.zeros((ROWS, 24), np.int8)
    data[:, :3] = random.integers(-4, 5, (ROWS, 3))
    centres = np.pad([[x, y] for x in (-2, 0, 2) for y in (-2, 1, 2)], ((0, 0), (0, 22)))
    return data, data[:QUERIES] / 2, centres


def zero_vectors(random):
    data = low_rank(random, ROWS) * (random.random((ROWS, 1)) < 0.8)
    return data, data[:QUERIES], None


ADVERSE = [
    sample_unlike_the_rest,
    other_queries,
    only_dropped_axes,
    no_tail,
    ties_across_borders,
    zero_vectors,
]
