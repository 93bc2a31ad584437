"""Data and helpers for running one program on FAISS and on surefoot."""

import numpy as np

RANDOM = np.random.default_rng(0)
ROWS, QUERIES = RANDOM.standard_normal((2000, 12), np.float32), RANDOM.standard_normal((30, 12))
IDS = RANDOM.permutation(6000)[:2000]


def assert_same(found, wanted):
    if isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, np.ndarray):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(found, wanted)
    else:
        assert found == wanted


def build(lib, kind="Flat", metric="METRIC_L2", count=2000):
    index = lib.index_factory(12, kind, getattr(lib, metric))
    index.train(ROWS)
    if kind == "Flat":
        index.add(ROWS[:count])
    else:
        index.add_with_ids(ROWS[:count], IDS[:count])
    return index


# The start of a program to which FAISS is not installed.
WITHOUT_FAISS = """
import importlib.machinery, sys

class WithoutFaiss(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = super().find_spec(name, path, target)
        return None if name == "faiss" and spec and spec.origin else spec

sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = WithoutFaiss
"""
