import csv
import io
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import surefoot as sf

TABLE = """\
name,x,y
first,0,0
far,50,50
=1+1,0,1
gap,,3
"a, b",0,2
"""


def lines(outcome):
    assert outcome.code == 0, outcome.err
    return list(csv.reader(io.StringIO(outcome.out)))


@pytest.fixture
def rows(surefoot):
    Path("table.csv").write_text(TABLE)
    rows = np.random.default_rng(0).integers(1, 6, (200, 3)).astype(np.float32)
    np.save("rows.npy", rows)
    return rows


def test_groups_keep_the_numbers_and_names_of_the_file(surefoot, rows):
    command = "dedup table.csv --radius 1 --id-column name --skip-incomplete"
    outcome = surefoot(command)
    assert lines(outcome) == [
        ["row", "group", "keep", "name"],
        ["0", "0", "1", "first"],
        ["2", "0", "0", "'=1+1"],
        ["4", "0", "1", "a, b"],
    ]
    assert "found 3 rows in 1 group; 3 of 4 rows to keep" in outcome.err
    kept = lines(surefoot(command, "--keep"))
    assert kept == [["row", "name"], ["0", "first"], ["1", "far"], ["4", "a, b"]]
    surefoot(command, "-o groups.parquet")
    assert pyarrow.parquet.read_table("groups.parquet")["name"].to_pylist()[1] == "=1+1"
    surefoot(command, "-o groups.npz")
    assert np.load("groups.npz")["name"].tolist() == ["first", "=1+1", "a, b"]


def test_the_rows_to_keep_are_the_librarys(surefoot, rows):
    assert surefoot("dedup rows.npy --radius 0.01 --metric cosine --keep -o kept.npz").code == 0
    expected = np.flatnonzero(sf.duplicates(rows, 0.01, "cosine").keep)
    assert np.load("kept.npz")["row"].tolist() == expected.tolist()


def test_no_duplicates_give_an_empty_table(surefoot, rows):
    command = "dedup table.csv --radius 0 --id-column name --skip-incomplete"
    assert lines(surefoot(command)) == [["row", "group", "keep", "name"]]
    assert surefoot(command, "-o none.parquet").code == surefoot(command, "-o none.npz").code == 0
    assert len(pyarrow.parquet.read_table("none.parquet")) == len(np.load("none.npz")["row"]) == 0


def test_places_within_kilometres(surefoot):
    Path("places.csv").write_text("lat,lon\n48.0,2.0\n48.005,2.0\n48.1,2.0\n")
    assert lines(surefoot("dedup places.csv --degrees --radius 1 --keep")) == [
        ["row"],
        ["0"],
        ["2"],
    ]


def test_kmeans_trains_and_then_assigns(surefoot, rows):
    np.save("weights.npy", weights := np.arange(200.0))
    expected = sf.kmeans(rows, 4, seed=3, weights=weights)
    trained = lines(surefoot("kmeans rows.npy -k 4 --seed 3 --weights weights.npy --centres c.npy"))
    assert trained == [["row", "cluster"], *([str(i), str(c)] for i, c in enumerate(expected[1]))]
    assert np.load("c.npy").tobytes() == expected.centres.tobytes()
    assert lines(surefoot("kmeans rows.npy -k 4 --init c.npy --iterations 0")) == trained


def test_a_table_of_centres_is_matched_by_its_names(surefoot, rows):
    Path("points.csv").write_text("x,y\n0.5,9.5\n9.5,0.5\n")
    Path("start.csv").write_text("y,x\n9.5,0.5\n0.5,9.5\n")
    surefoot("kmeans points.csv -k 2 --init start.csv --iterations 0 --centres c.npy")
    assert np.load("c.npy").tolist() == [[0.5, 9.5], [9.5, 0.5]]


def test_weights_follow_their_rows_past_skipped_ones(surefoot, rows):
    Path("weights.txt").write_text("1\n0\n0\n99\n3\n")
    surefoot("kmeans table.csv -k 1 --skip-incomplete --weights weights.txt --centres c.npy")
    assert np.load("c.npy").tolist() == [[0, 1.5]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("dedup rows.npy", "--radius"),
        ("dedup rows.npy --radius -1", "no distance is negative"),
        ("dedup rows.npy --radius nan", "needs a number"),
        ("dedup rows.npy --radius 1 -o out.ivecs", "must end in one of .csv"),
        ("dedup table.csv --radius 1 -o table.csv", "would overwrite"),
        ("kmeans rows.npy -k 201", "only 200 rows"),
        ("kmeans rows.npy -k 2 --degrees", "euclidean or cosine"),
        ("kmeans rows.npy -k 2 --centres rows.npy", "would overwrite"),
        ("kmeans rows.npy -k 2 --weights table.csv -o table.csv", "would overwrite"),
        ("kmeans rows.npy -k 2 --centres c.csv", "must end in .npy"),
        ("kmeans rows.npy -k 2 --weights rows.npy", "one number for each of 200 rows"),
        ("kmeans rows.npy -k 2 --init rows.npy", "init must be 2 centres"),
        ("kmeans rows.npy -k 2 --init kmeans++", "k-means++, random or a file, not kmeans++"),
    ],
)
def test_bad_arguments(surefoot, rows, command, message):
    outcome = surefoot(command)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
