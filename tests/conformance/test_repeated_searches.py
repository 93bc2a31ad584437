"""A small search reuses what the last one of its shape prepared, and must show no trace of it."""

import numpy as np
from support.answers import assert_identical, nearest


def check_repeats(rig, count, k=3):
    random = np.random.default_rng(0)
    data = random.standard_normal((rig.rows // 2, 24), np.float32)
    index, asked = rig.index(data), []
    ids = np.arange(len(data))
    for turn in range(6):  # the first of three finds the scan, and the second may record it
        query = random.standard_normal((count, 24), np.float32)
        if turn == 3:
            ids = np.setdiff1d(ids, gone := np.unique(nearest(data, query, 1)[1]))
            index.remove(gone)
        asked.append((rig.ran(index.search(query, k)), query, ids))
    for result, query, ids in asked:  # only now, in case a later search overwrote one
        distances, positions = nearest(data[ids], query, k)
        assert_identical(result, (distances, ids[positions]))


def test_each_search_of_one_shape_gets_its_own_answer(rig):
    check_repeats(rig, rig.queries if rig.backend == "cpu" else 1)  # the CPU would not scan for one


def test_batches_with_canaries_too(gpu_rig):
    check_repeats(gpu_rig, 40)


def test_a_large_k_too(gpu_rig):
    check_repeats(gpu_rig, 3, 999)
