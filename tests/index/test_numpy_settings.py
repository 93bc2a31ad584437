"""`numpy.seterr(all="raise")` changes no answer."""

import pickle

import numpy as np
import pytest
from support.answers import assert_identical, rows_for
from support.hard_cases import CASES

import surefoot as sf
import surefoot.faiss
import surefoot.formats
import surefoot.sklearn
from surefoot._protocols.metrics import METRICS

ROWS = np.random.default_rng(0).random((3000, 2))
ROWS[1::2, 1] *= 1e-160
ROWS[::5, 0] = 1


def alike_under_either_setting(job):
    expected = job()
    with np.errstate(all="raise"):
        found = job()
        assert set(np.geterr().values()) == {"raise"}
    assert_identical([np.asarray(x) for x in found], [np.asarray(x) for x in expected])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("options", [{}, {"memory_limit": 2**18}, {"device": ["cpu", "reference"]}])
def test_an_index(metric, options):
    rows = rows_for(metric, ROWS)

    def job():
        index = sf.Index(rows[:2000], metric, **options)
        tiny = index.search(rows[5:6], 200)
        index.add(rows[2000:])
        index.remove(range(1600))
        index = pickle.loads(pickle.dumps(index))
        return *tiny, *index.search(rows[:200], 3), *index.radius(rows[-200:], 0.0)

    alike_under_either_setting(job)


@pytest.mark.parametrize("name", CASES)
def test_hard_data(name):
    case = CASES[name](0, 2000, 40)
    alike_under_either_setting(lambda: sf.knn(*case))


def test_products():
    a = np.float32([[1e-30, 1e30], [0, 1]])
    alike_under_either_setting(lambda: [c := sf.matmul(a, a.T), len(sf.check_product(a, a.T, c))])


def test_loops():
    start = np.ones(4, np.float32)
    alike_under_either_setting(lambda: [sf.loop(lambda x: x * np.float32(0.01), start, 50, "cpu")])

    def train():
        model = sf.DataParallel(lambda w, x: (w * x.mean(0), None), lambda w, g: g, ["cpu"])
        return [model.run(start, [np.full((4, 4), 1e-20, np.float32)] * 3)[0]]

    alike_under_either_setting(train)


def test_the_drop_ins():
    def job():
        flat = surefoot.faiss.IndexFlatL2(2)
        flat.add(ROWS)
        neighbours = surefoot.sklearn.NearestNeighbors(metric="manhattan").fit(ROWS)
        near = neighbours.radius_neighbors(ROWS[:9], 0.0)[1]
        return *flat.search(ROWS[:9] * 0 + 1e-30, 3), *flat.range_search(ROWS[:9], 1e-9), *near

    alike_under_either_setting(job)


def test_a_file(tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n1e-320,1e300\n0.5,1e-50\n")
    alike_under_either_setting(lambda: [surefoot.formats.read(tmp_path / "rows.csv").rows])
