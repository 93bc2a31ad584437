"""The exact formula on listed pairs of vectors, in the native core and in this process."""

import functools

import numpy as np

from surefoot._backends.host import choose_kernel
from surefoot._protocols.metrics import Measure
from surefoot._util.arrays import HostArray
from surefoot._util.settings import threads

# Fewer values make one task (kValuesPerPairTask in csrc/rerank.cpp), so cores need no counting.
_VALUES_PER_TASK = 1 << 20

_kernel = functools.cache(choose_kernel)  # Every kernel gives the same bits.


def pair_keys(
    rows: HostArray,
    queries: HostArray,
    measure: Measure,
    offsets: HostArray,
    listed: HostArray,
    sort: bool = False,
) -> tuple[HostArray, bool]:
    """The key of each listed row, in the shape of `listed`, and whether all are finite.

    listed: contiguous int64 positions in `rows`. Query i has those from offsets[i] to the next.
    sort: put each query's keys in order, and its part of `listed` with them, in place. Ties stay
        as they are listed, and so does a query with a key that is not finite.
    """
    keys = np.empty(listed.shape)
    cores = threads() if listed.size * rows.shape[1] > _VALUES_PER_TASK else 1
    return keys, _kernel().pair_keys(rows, measure, queries, offsets, listed, keys, sort, cores)
