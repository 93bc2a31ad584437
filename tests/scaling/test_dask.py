import copy
import time

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st
from support import answers

import surefoot as sf
import surefoot.dask
from surefoot._cli.main import main
from surefoot._protocols.metrics import METRICS
from surefoot._search.reductions import TopK
from surefoot.dask import _cluster, _shard

PRIVATE = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}


@pytest.fixture(scope="module")
def client():
    """Two processes. It is not Dask's default, so that other tests see no client."""
    with (
        # Or a killed worker that is slow to restart is given up.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "120s"}),
        LocalCluster(n_workers=2, threads_per_worker=1, **PRIVATE) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def data(random):
    return random.integers(0, 3, (3000, 6)).astype(np.float32)  # many ties across shards


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.sampled_from(sorted(METRICS)), st.booleans())
def test_any_chunks_give_one_devices_answer(seed, metric, itself):
    random = np.random.default_rng(seed)
    sizes = (*random.choice([0, 1, 2, 40, 400], random.integers(1, 7)).tolist(), 9)
    data = random.integers(-3, 4, (sum(sizes), 2 if metric == "haversine" else 5)) / 2
    data, asked = (answers.rows_for(metric, x) for x in (data, data[:7] * 0.9))
    rows, k = da.from_array(data, (sizes, 2)), int(random.integers(1, 9))
    queries = None if itself else da.from_array(asked, 3)
    (result,) = dask.compute(surefoot.dask.knn(rows, queries, k, metric, "cpu"), scheduler="sync")
    expected = sf.knn(data, None if itself else asked, k, metric, "cpu")
    answers.assert_identical(result, expected)


def test_uneven_chunks_on_a_cluster(client):
    line = np.arange(1000.0)[:, None]
    for rows in (da.from_array(line, ((1, 600, 399), 1)), line):
        result = surefoot.dask.knn(rows, [[600.25]], 3, client=client)
        assert result.ids.tolist() == [[600, 601, 599]]
        assert result.distances.tolist() == [[0.25, 0.75, 1.25]]
        assert all(name.startswith("cpu on tcp://127.0.0.1") for name in result.report.shares)


def test_merges_form_a_tree_of_small_answers(data, monkeypatch):
    merges, merge = [], TopK.merge

    def spied(self, found, queries):
        if len(found) > 1:
            merges.append([answer.keys.shape for answer in found])
        return merge(self, found, queries)

    monkeypatch.setattr(TopK, "merge", spied)
    with dask.config.set(scheduler="sync"):
        result = surefoot.dask.knn(da.from_array(data[:1600], (100, 6)), data[:9], 5)
    answers.assert_identical(result, answers.nearest(data[:1600], data[:9], 5))
    assert merges == [[(9, 5)] * 4] * 5


def test_unknown_sizes_and_no_queries(data):
    rows = da.from_array(data, (500, 6))
    chosen = data[data[:, 0] > 0]
    result = surefoot.dask.knn(rows[rows[:, 0] > 0], data[:4], 3)
    answers.assert_identical(result, answers.nearest(chosen, data[:4], 3))
    assert surefoot.dask.knn(rows, data[:0], 3).ids.shape == (0, 3)


@pytest.mark.parametrize(("lazy", "replicate"), [(True, False), (False, False), (False, True)])
def test_the_resident_index_has_every_method(client, data, random, tmp_path, lazy, replicate):
    ids, queries = random.permutation(9000)[:3000], data[:12] + 0.25
    groups = random.integers(4, size=3000)

    def story(index, wrap):
        told = [index.search(queries, 40), index.search(queries, 40, allow=ids[:30])]
        told.append(index.search(queries, 5, not_in_group=groups[:12], exclude=told[0].ids[:, :2]))
        told += index.iter_radius(queries, 1.7, in_group=groups[:12])
        index.upsert(wrap(data[:3] + 2), ids[:3], groups[:3])
        told.append([index.get(ids[[9, 1]])])
        index.add(wrap(data[:7] + 0.5), groups=groups[:7])
        index.remove(ids[100:])
        index.save(tmp_path / "index.sfi")
        told += [index.radius(queries, 1.7), index.search(None, 3)]
        return [*told, sf.Index.load(tmp_path / "index.sfi").search(queries, 3)]

    def wrap(rows):
        return da.from_array(rows, (700, 4)) if lazy else rows

    rows = {"ids": ids, "groups": groups}
    with surefoot.dask.Index(wrap(data), client=client, replicate=replicate, **rows) as index:
        told = story(index, wrap)
    for mine, theirs in zip(told, story(sf.Index(data, **rows), np.asarray), strict=True):
        answers.assert_identical(mine, theirs)
    assert list(told[0].report.shares.values()) == [0.5, 0.5]
    assert ("replicated" in told[0].report.reason) == replicate


def test_a_copy_stays_on_the_cluster(client, data):
    with surefoot.dask.Index(data, client=client, replicate=False) as index:
        twin = copy.deepcopy(index)
    with twin:
        result = twin.search(data[:3], 2)
    answers.assert_identical(result, answers.nearest(data, data[:3], 2))
    assert client.scheduler.address in result.report.reason
    assert "replicated" not in result.report.reason


def test_rows_stay_on_the_workers_until_the_index_is_closed(client, random):
    def shards(dask_worker):
        return [id(value) for value in dask_worker.data.values() if isinstance(value, _shard.Shard)]

    data = random.random((20_000, 16))
    with surefoot.dask.Index(da.from_array(data), client=client, replicate=False) as index:
        before = client.run(shards)
        for _ in range(3):
            result = index.search(data[:9], 4)
        assert client.run(shards) == before
        assert all(before.values())
    answers.assert_identical(result, answers.nearest(data, data[:9], 4))
    stop = time.monotonic() + 30
    while any(client.run(shards).values()):
        assert time.monotonic() < stop
        time.sleep(0.02)


@pytest.mark.parametrize(
    "shapes",
    [((50, 30), (30, 20)), ((30,), (3, 30, 8)), ((2, 1, 9, 30), (3, 30, 4)), ((30,), (30,))],
)
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_products_follow_numpy(random, shapes, dtype):
    a, b = (random.integers(-4, 4, shape).astype(dtype) for shape in shapes)
    product = surefoot.dask.matmul(da.from_array(a, 11), da.from_array(b, 7))
    assert (product.shape, product.dtype) == ((a @ b).shape, dtype)
    np.testing.assert_array_equal(product.compute(scheduler="sync"), a @ b, strict=True)


def test_a_product_on_the_cluster(client, data):
    product = surefoot.dask.matmul(da.from_array(data.T, (6, 1000)), data)
    np.testing.assert_array_equal(client.compute(product).result(), data.T @ data)


def test_bad_input_is_named(client, data):
    data[2900, 1] = np.inf
    rows = da.from_array(data, (1000, 6))
    for attempt, error, message in [
        (lambda: surefoot.dask.knn(rows, data[:2], 1), ValueError, "row 2900 of data holds inf"),
        (lambda: surefoot.dask.Index(rows, client=client, replicate=False), ValueError, "row 2900"),
        (
            lambda: surefoot.dask.Index(data[:9], device="cuda:9", client=client),
            ValueError,
            "cuda:9",
        ),
        (lambda: surefoot.dask.knn(rows, data[:2, :5], 1), ValueError, "5 dimensions"),
        (lambda: surefoot.dask.knn(rows, None, 3000), ValueError, "only 3000 rows"),
        (lambda: surefoot.dask.knn(rows[0], data, 1), ValueError, "must have shape"),
        (lambda: surefoot.dask.knn(rows * 1j, data, 1), TypeError, "complex"),
        (lambda: surefoot.dask.Index(data, client=3), TypeError, "client must be"),
        (lambda: surefoot.dask.matmul(rows, rows), ValueError, "shape"),
        (lambda: surefoot.dask.matmul(rows, rows.T, precision="tf32"), ValueError, "precision"),
    ]:
        with pytest.raises(error, match=message):
            attempt()


def test_with_no_client_the_index_starts_a_worker(data):
    with surefoot.dask.Index(data) as index:
        answers.assert_identical(index.search(data[:3], 2), answers.nearest(data, data[:3], 2))
        assert "127.0.0.1" in repr(index)


def test_the_command_line_reaches_a_scheduler(client, data, tmp_path, capsys):
    np.save(tmp_path / "data.npy", data)
    command = ["knn", str(tmp_path / "data.npy"), "-k", "2", "-o"]
    assert main([*command, str(tmp_path / "here.npz"), "--memory-limit", "0.2MiB"]) == 0
    assert (
        main([*command, str(tmp_path / "there.npz"), "--scheduler", client.scheduler.address]) == 0
    )
    assert f"the Dask cluster at {client.scheduler.address}" in capsys.readouterr().err
    with np.load(tmp_path / "here.npz") as here, np.load(tmp_path / "there.npz") as there:
        answers.assert_identical(list(there.values()), list(here.values()))
    assert main([*command, str(tmp_path / "no.npz"), "--memory-limit", "1kB"]) == 2
    assert "memory_limit is 1,000 bytes" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["graph", "lazy shards", "scattered shards", "replicas"])
def test_a_worker_killed_in_mid_search(client, data, tmp_path, monkeypatch, kind):
    def arm(trigger=tmp_path / "trigger"):
        """The first worker to begin a scan dies in it."""
        from surefoot._search.segment import Segment

        def search(*arguments, real=Segment.search):
            try:
                trigger.unlink()
            except FileNotFoundError:
                return real(*arguments)
            psutil.Process().kill()

        Segment.search = search

    client.wait_for_workers(2, 120)
    client.run(arm)
    monkeypatch.setattr(_cluster, "_SMALL", 0)  # so that queries and rows are lost with it
    rows = data if kind in ("scattered shards", "replicas") else da.from_array(data, (400, 6))
    expected, workers = answers.nearest(data, data[:12], 40), set(client.nthreads())
    (tmp_path / "trigger").touch()
    if kind == "graph":
        answers.assert_identical(surefoot.dask.knn(rows, data[:12], 40, client=client), expected)
    else:
        with surefoot.dask.Index(rows, client=client, replicate=kind == "replicas") as index:
            with pytest.warns(RuntimeWarning, match="has gone"):
                answers.assert_identical(index.search(data[:12], 40), expected)
            answers.assert_identical(index.search(data[:12], 40), expected)
            assert len(index) == len(data)
    assert len(workers - set(client.nthreads())) == 1


@pytest.mark.parametrize("replicate", [False, True])
def test_an_index_of_bits(client, replicate, tmp_path):
    rows = np.random.default_rng(0).random((400, 21)) < 0.2
    lazy, expected = da.from_array(rows, (150, 5)), answers.nearest(rows, rows[:9], 4, "jaccard")
    with surefoot.dask.Index(lazy[:300], "jaccard", client=client, replicate=replicate) as index:
        index.add(lazy[300:])
        answers.assert_identical(index.search(rows[:9], 4), expected)
        answers.assert_identical([index.get([3, 399])], [rows[[3, 399]]])
        index.save(tmp_path / "index")
        with pytest.raises(TypeError, match="rows holds int64"):
            index.add(lazy * 1)
    answers.assert_identical(sf.Index.load(tmp_path / "index").search(rows[:9], 4), expected)
