"""`--metric hamming` and `jaccard`."""

from pathlib import Path

import numpy as np
import pytest
from support import answers
from support.bits import fingerprints

import surefoot as sf

ROWS = fingerprints(np.random.default_rng(0), 60, 20, density=0.3)


@pytest.fixture(autouse=True)
def files(surefoot):
    np.save("booleans.npy", ROWS)
    np.save("packed.npy", np.packbits(ROWS, axis=1))
    np.save("bytes.npy", ROWS.view(np.uint8))
    np.save("integers.npy", ROWS * 1)
    np.savetxt("table.csv", ROWS, "%d", ",")


@pytest.mark.parametrize("metric", ["hamming", "tanimoto"])
@pytest.mark.parametrize(
    "names",
    [
        "booleans.npy table.csv",
        "packed.npy packed.npy",
        "integers.npy packed.npy",
        "bytes.npy table.csv",
        "table.csv bytes.npy",
        "bytes.npy bytes.npy",
    ],
)
def test_any_form_of_bits(surefoot, metric, names):
    rows = surefoot(f"knn {names} -k 3 --metric {metric}").rows
    distances, ids = answers.nearest(ROWS, ROWS, 3, metric)
    assert [int(row[2]) for row in rows] == ids.ravel().tolist()
    assert [float(row[3]) for row in rows] == distances.ravel().tolist()


def test_a_saved_index_keeps_the_metric_and_the_width(surefoot):
    expected = surefoot("knn table.csv -k 2 --metric tanimoto --save-index bits.sfi").rows
    assert surefoot("knn bits.sfi -k 2").rows == expected
    assert "made for" not in surefoot("knn bits.sfi -k 2 --metric tanimoto").err
    assert "60 x 20 bits" in repr(sf.Index.load("bits.sfi"))


def test_verify_and_dedup(surefoot):
    _, ties_reversed = answers.nearest(ROWS, ROWS, 3, "jaccard", 59 - np.arange(60))
    np.save("found.npy", 59 - ties_reversed)
    verified = surefoot("verify packed.npy packed.npy found.npy --metric jaccard")
    assert "recall@3: 1.000000" in verified.out
    kept = surefoot("dedup table.csv --metric jaccard --radius 0.3 --keep").out.split()[1:]
    assert kept == list(map(str, np.flatnonzero(sf.duplicates(ROWS, 0.3, "jaccard")[1])))


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("knn halves.csv -k 1", "hamming needs bits, but row 1 (counting from 0) holds 0.5"),
        ("knn packed.npy booleans.npy -k 1", "booleans.npy's rows have 20 booleans, but"),
        ("knn booleans.npy narrow.npy -k 1", "narrow.npy has 19 dimensions"),
        ("kmeans packed.npy -k 2", "k-means needs the metric euclidean or cosine"),
    ],
)
def test_what_is_not_bits_is_refused(surefoot, command, words):
    Path("halves.csv").write_text("0,1\n1,0.5\n")
    np.save("narrow.npy", ROWS[:, 1:])
    outcome = surefoot(f"{command} --metric hamming")
    assert outcome.code and words in outcome.err
