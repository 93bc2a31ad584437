"""The kernels that sort a list and that find a threshold, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

KEYS = {
    "spread": lambda random, count: random.normal(size=count),
    "pairs": lambda random, count: random.normal(size=count).repeat(2)[:count],
    "nearly tied": lambda random, count: (
        random.integers(count, size=count) + random.random(count) / 1e9
    ),
    "far rows": lambda random, count: random.random(count) + 1e76 * (np.arange(count) % 9 == 5),
    "ties": lambda random, count: random.integers(3, size=count) * 1.0,
}


def sort(card, keys, ids, k):
    """The first k keys and ids, the k-th key, and the length if the list is left unsorted."""
    import torch

    from surefoot._backends.triton import tuning
    from surefoot._backends.triton.launcher import EXACT
    from surefoot._backends.triton.sort_short import sort_short

    count, width = len(keys), tuning.sorted_width(k, len(keys))
    arrays = keys, ids, [count], np.zeros(width, np.int32), np.zeros(k), np.zeros(k, int)
    tensors = [torch.tensor(each, device=card.device) for each in (*arrays, np.full(6, np.inf))]
    with card.in_use():
        sort_short[(1,)](*tensors, count, 0, k, 0, **tuning.sort_options(width, 1, 1), **EXACT)
    *_, out_keys, out_ids, certificate = (each.cpu().numpy() for each in tensors)
    return out_keys, out_ids, *certificate[4:]


@pytest.mark.parametrize("kind", KEYS)
def test_sorting(anywhere, kind):
    card, most = anywhere.device.backend.card, 10 if anywhere.gpu else 1

    @settings(max_examples=8 * most)
    @given(st.integers(1, 300 * most), st.integers(1, 200 * most), st.integers(0, 99))
    def check(count, k, seed):
        random = np.random.default_rng(seed)
        keys, ids = random.permutation(KEYS[kind](random, count)), random.permutation(count)
        out_keys, out_ids, last, unsorted = sort(card, keys, ids, k)
        order = np.lexsort((ids, keys))[:k]
        if unsorted:  # only a bucket of many equal keys, or of all but the far ones, excuses that
            assert kind == "ties" or (kind == "far rows" and keys[order].max() > 1)
            return
        padding = 0, k - len(order)
        assert out_ids.tolist() == np.pad(ids[order], padding, constant_values=-1).tolist()
        assert out_keys.tolist() == np.pad(keys[order], padding, constant_values=np.inf).tolist()
        assert last == out_keys[-1]

    check()


@pytest.mark.parametrize("kind", KEYS)
def test_a_threshold_is_reached_by_k_and_few_more(anywhere, kind):
    import torch

    card = anywhere.device.backend.card
    from surefoot._backends.triton.select_in_slices import find_thresholds

    @settings(max_examples=15)
    @given(st.integers(1, 12_000), st.integers(1, 2000), st.sampled_from([-1e38, 0.3]))
    def check(count, k, given):
        random = np.random.default_rng(count)
        values = -np.minimum(KEYS[kind](random, count), 1e20).astype(np.float32)
        values[random.random(count) < 0.1] = -np.inf
        arrays = values, np.float32([given]), np.float32([0]), [1]
        tensors = [torch.tensor(each, device=card.device) for each in arrays]
        with card.in_use():
            find_thresholds[(1,)](*tensors, count, k, num_warps=16)
        threshold, reaching = tensors[2].item(), np.sort(values[values >= np.float32(given)])
        if len(reaching) < k:
            assert not len(reaching) or threshold <= reaching[0]
        else:
            assert threshold <= reaching[-k]
            assert np.count_nonzero(reaching > threshold) <= k + k // 32

    check()
