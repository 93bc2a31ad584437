import json

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from surefoot._bench import oracle as oracle_module
from surefoot._bench.oracle import Oracle
from surefoot._cli.main import main


def test_the_oracle_forgives_ties_and_nothing_else():
    data = np.float32([[0], [1], [1], [2], [5]])
    oracle = Oracle(data, np.zeros((5, 1)), 2)
    assert oracle.wrong_share(np.array([[0, 1], [2, 0], [0, 2], [1, 0], [0, 1]])) == 0
    assert oracle.wrong_share(np.array([[0, 3], [0, 0], [0, -1], [0, 5], [0, 1]])) == 0.8


@pytest.mark.parametrize(
    ("metric", "offset"),
    [
        ("euclidean", 0),
        ("euclidean", 1e10),
        ("cosine", 0),
        ("inner_product", 0),
        ("manhattan", 0),
        ("chebyshev", 0),
    ],
)
def test_the_oracle_counts_each_right_row_once(monkeypatch, metric, offset):
    monkeypatch.setattr(oracle_module, "_VALUES_ON_HOST", 500)
    data, queries = np.split(np.random.default_rng(0).normal(offset, 1, (420, 6)), [400])
    name = metric.replace("manhattan", "cityblock")
    keys = -queries @ data.T if metric == "inner_product" else cdist(queries, data, name)
    order, oracle = keys.argsort(), Oracle(data, queries, 4, metric)
    for ranks, right in ([3, 2, 1, 0], 4), ([0, 1, 2, 4], 3), ([1, 1, 1, 0], 2):
        assert (oracle.right(order[:, ranks]).sum(1) == right).all()


def test_under_cosine_multiples_tie_and_so_do_zero_and_a_right_angle():
    data = np.vstack([np.outer(np.arange(1, 40), [0.1, 0.7]), [[0, 0], [7, -1], [-1, -7]]])
    queries = np.tile([1.0, 7.0], (42, 1))
    assert Oracle(data, queries, 1, "cosine").right(np.arange(42)[:, None]).sum() == 39
    assert Oracle(data[39:], queries[:3], 1, "cosine").right(np.c_[:3]).tolist() == [[1], [1], [0]]


def test_the_benchmark_prints_a_table_and_writes_json(tmp_path, capsys):
    path = tmp_path / "knn.json"
    assert main(["bench", "knn", "cpu-sift", "--scale", "0.001", "--json", str(path)]) == 0
    (result,) = json.loads(path.read_text())["results"]
    (ours,), peers = result["surefoot"], {peer["contender"]: peer for peer in result["peers"]}
    assert (result["rows"], ours["wrong"], ours["device"]["name"]) == (1000, 0, "cpu")
    assert {"FAISS", "scikit-learn"} <= set(peers)
    assert ours["speedup"] == min(peer["seconds"] for peer in peers.values()) / ours["seconds"]
    assert "surefoot, cpu" in capsys.readouterr().out


def test_an_unknown_shape_is_refused(capsys):
    assert main(["bench", "knn", "glove"]) == 2
    assert "unknown shape 'glove'; give one of headline" in capsys.readouterr().err


def test_the_demo_checks_itself(capsys):
    assert main(["demo", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert "device   cpu" in printed
    assert "50 of 50 sampled queries agree" in printed
