import json

import numpy as np

from surefoot._bench.oracle import Oracle
from surefoot._cli.main import main


def test_the_oracle_forgives_ties_and_nothing_else():
    data = np.float32([[0], [1], [1], [2], [5]])
    oracle = Oracle(data, np.zeros((5, 1)), 2)
    assert oracle.wrong_share(np.array([[0, 1], [2, 0], [0, 2], [1, 0], [0, 1]])) == 0
    assert oracle.wrong_share(np.array([[0, 3], [0, 0], [0, -1], [0, 5], [0, 1]])) == 0.8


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
