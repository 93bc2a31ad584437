"""Groups and the filters for each query, wherever the rows are kept."""

import copy
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.answers import assert_identical
from support.filtered import Model

import surefoot as sf
from surefoot._index.filters import nearest_not_excluded
from surefoot._protocols.search import Nearest

RNG = np.random.default_rng(0)
DATA = RNG.integers(4, size=(3000, 12)).astype(np.float32)
GROUPS = np.minimum(RNG.geometric(0.3, 3000), 20) - 2


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_any_mix_of_filters_equals_the_model(draw):
    rng = np.random.default_rng(draw.draw(st.integers(0, 999)))
    rows, dims = draw.draw(st.sampled_from([(2, 1), (40, 3), (900, 2), (900, 30)]))
    metric = draw.draw(st.sampled_from(["euclidean", "cosine", "inner_product", "chebyshev"]))
    data, ids = rng.integers(-1, 2, (rows, dims)), rng.permutation(3 * rows)[:rows]
    kinds = draw.draw(st.sampled_from([1, 2, 30]))
    groups = rng.integers(kinds, size=rows)
    queries = None if rows < 100 and draw.draw(st.booleans()) else rng.integers(-1, 2, (40, dims))
    count, k = rows if queries is None else 40, min(draw.draw(st.integers(1, 9)), rows - 1)
    filters = {
        "allow": ids[rng.random(rows) < 0.7],
        "in_group": rng.integers(kinds + 1, size=count),
        "not_in_group": rng.integers(kinds + 1, size=count),
        "exclude": rng.integers(
            -1, 3 * rows, (count, draw.draw(st.sampled_from([0, 1, 3 * rows])))
        ),
    }
    filters = {name: filters[name] for name in draw.draw(st.sets(st.sampled_from(list(filters))))}
    cut = rows * 3 // 4
    index = sf.Index(data[:cut], metric, "cpu", ids[:cut], groups=groups[:cut])
    index.add(data[cut:], ids[cut:], groups[cut:])
    model = Model(data, metric, ids, groups)
    assert_identical(index.search(queries, k, **filters), model.search(queries, k, **filters))
    assert_identical(index.radius(queries, 1, **filters), model.radius(queries, 1, **filters))


@pytest.mark.parametrize(
    "options", [{"device": "cpu", "memory_limit": 200_000}, {"device": ["cpu", "reference"]}]
)
@pytest.mark.parametrize("name", ["in_group", "not_in_group"])
def test_streamed_and_sharded_rows_keep_their_groups(options, name):
    index, model = sf.Index(DATA, groups=GROUPS, **options), Model(DATA, groups=GROUPS)
    filters = {name: GROUPS[:90], "exclude": np.arange(90)[:, None]}
    assert_identical(index.search(DATA[:90], 7, **filters), model.search(DATA[:90], 7, **filters))
    assert_identical(index.radius(DATA[:90], 3, **filters), model.radius(DATA[:90], 3, **filters))


def test_copies_of_a_row_in_other_groups_are_not_masked():
    data = np.concatenate([np.ones((9000, 12), np.float32), DATA])
    groups = np.arange(len(data)) // 3000
    index, queries = sf.Index(data, device="cpu", groups=groups), np.ones((64, 12), np.float32)
    assert (index.search(queries, 2).ids == [0, 1]).all()
    for filters in ({"not_in_group": 0}, {"in_group": 1}):
        result = index.search(queries, 2, **filters)
        assert (result.ids == [3000, 3001]).all()
        assert result.report.precision != "float64"


def test_a_long_list_of_the_nearest_is_excluded():
    index, model = sf.Index(DATA, device="cpu"), Model(DATA)
    ranked = model.search(DATA[:4], 3000)[1]
    exclude = [ranked[0, :700].tolist(), [], set(ranked[2, 1:].tolist()), ranked[3, -500:]]
    expected = model.search(DATA[:4], 5, exclude=[list(each) for each in exclude])
    assert_identical(index.search(DATA[:4], 5, exclude=exclude), expected)
    assert (expected[1][2, 1:] == -1).all()


def test_lists_of_ids_come_from_arrow_pandas_and_nested_tensors():
    pa, pd, torch = map(pytest.importorskip, ("pyarrow", "pandas", "torch"))
    index, lists = sf.Index(DATA[:9], device="cpu", groups=5), [[0], [1, 2]]
    nested = torch.nested.nested_tensor([*map(torch.tensor, lists)], layout=torch.jagged)
    column = pd.Series(lists, [7, 3], pd.ArrowDtype(pa.list_(pa.int64())))
    for exclude in (pa.array(lists), column, pd.Series(lists), nested):
        found = index.search(DATA[:2], 7, exclude=exclude, in_group=5)
        assert_identical(found, Model(DATA[:9]).search(DATA[:2], 7, exclude=lists))
    with pytest.raises(TypeError, match="nested tensor"):
        index.search(nested, 1)


def test_haversine_pads_a_small_group():
    places = RNG.random((5, 2))
    index = sf.Index(places, "haversine", "cpu", groups=[0, 0, 1, 1, 1])
    distances, ids = index.search(None, 2, in_group=index.groups)
    assert ids[:2].tolist() == [[1, -1], [0, -1]]
    assert np.isinf(distances[:2, 1]).all()


def _version(path):
    return struct.unpack_from("<I", path.read_bytes(), 8)[0]


def test_groups_are_saved_in_version_two_only(tmp_path):
    index = sf.Index(DATA, device="cpu", groups=GROUPS)
    index.remove(np.arange(2000))
    index.save(tmp_path / "with.sfi", labels=map(str, range(1000)))
    sf.Index(DATA, device="cpu").save(tmp_path / "without.sfi")
    assert (_version(tmp_path / "with.sfi"), _version(tmp_path / "without.sfi")) == (2, 1)
    assert sf.Index.load(tmp_path / "without.sfi", "cpu").groups is None
    expected = index.search(DATA[:9], 3, not_in_group=-1)
    loaded = sf.Index.load(tmp_path / "with.sfi", "cpu")
    for twin in (loaded, pickle.loads(pickle.dumps(index)), copy.copy(index)):
        np.testing.assert_array_equal(twin.groups, GROUPS[2000:])
        assert_identical(twin.search(DATA[:9], 3, not_in_group=-1), expected)


@pytest.mark.parametrize(
    ("filters", "error", "message"),
    [
        ({"in_group": [1, 2]}, ValueError, "in_group has 2 entries, but there are 3 queries"),
        ({"not_in_group": [[1, 2, 3]]}, ValueError, "one axis"),
        ({"in_group": [1.0, 2.5, 3.0]}, TypeError, "must be integers"),
        ({"in_group": ["a", "b", "c"]}, TypeError, "one dict"),
        ({"in_group": {1, 2, 3}}, TypeError, "not a set"),
        ({"in_group": np.full(3, 2**63, np.uint64)}, ValueError, r"2\*\*63 - 1"),
        ({"exclude": [1, 2, 3]}, ValueError, r"ids\[:, None\]"),
        ({"exclude": np.zeros((2, 1), int)}, ValueError, "each of the 3 queries"),
        ({"exclude": np.full((3, 1), -2)}, ValueError, "-1 as padding"),
        ({"exclude": np.zeros((3, 1))}, TypeError, "must be integers"),
        ({"exclude": np.zeros((3, 9), bool)}, TypeError, "must be integers"),
        ({"exclude": [[1], None, []]}, TypeError, r"exclude\[1\] is no list"),
        ({"exclude": 4}, TypeError, "ids for each query"),
    ],
)
def test_bad_filters_are_refused(filters, error, message):
    index = sf.Index(DATA[:9], device="cpu", groups=GROUPS[:9])
    for call in (index.search, index.radius, index.iter_search, index.iter_radius):
        with pytest.raises(error, match=message):
            call(DATA[:3], 1, **filters)


def test_all_rows_have_groups_or_none_do():
    with pytest.raises(ValueError, match="groups has 2 entries, but there are 3 rows"):
        sf.Index(DATA[:3], device="cpu", groups=[1, 2])
    plain, grouped = sf.Index(DATA[:3], device="cpu"), sf.Index(DATA[:0], device="cpu")
    grouped.add(DATA[:3], groups=[True, False, True])
    with pytest.raises(ValueError, match="built with groups="):
        plain.search(DATA[:1], 1, in_group=0)
    with pytest.raises(ValueError, match="have no groups"):
        plain.add(DATA[:1], groups=[0])
    with pytest.raises(ValueError, match="need groups too"):
        grouped.upsert(DATA[:1], [0])
    assert (len(plain), grouped.groups.tolist()) == (3, [1, 0, 1])


def test_excluded_ids_are_dropped_from_tensors_too():
    torch = pytest.importorskip("torch")
    index, model = sf.Index(DATA[:70], device="cpu"), Model(DATA[:70])
    exclude = np.where(RNG.random((9, 60)) < 0.9, np.arange(60), -1)

    def search(some, k):
        return Nearest(*map(torch.from_numpy, index.search(DATA[some], k)))

    found = nearest_not_excluded(search, exclude, 2, pairs=100)
    assert_identical([each.numpy() for each in found], model.search(DATA[:9], 2, exclude=exclude))
