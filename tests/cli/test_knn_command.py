import os
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances
from support.shared import shared_file
from support.vector_files import ENCODERS

import surefoot as sf
from surefoot._cli import neighbours
from surefoot._util import progress

RNG = np.random.default_rng(0)
DATA, QUERIES = RNG.normal(size=(40, 5)), RNG.normal(size=(6, 5))
DISTANCES = np.sort(cdist(QUERIES, DATA))[:, :3]
IDS = np.argsort(cdist(QUERIES, DATA))[:, :3]

POINTS = "name,x,y\n007,0,0\nb,3,4\nc,6,9\n"
CITIES = """\
city,population,Longitude,Latitude
Paris,2100000,2.3522,48.8566
London,8900000,-0.1278,51.5074
Sydney,5300000,151.2093,-33.8688
"""


@pytest.fixture(autouse=True)
def files(surefoot):
    np.save("data.npy", DATA)
    np.save("queries.npy", QUERIES)
    Path("points.csv").write_text(POINTS)
    Path("cities.csv").write_text(CITIES)


def test_csv_on_standard_output_and_the_rest_on_standard_error(surefoot):
    outcome = surefoot("knn points.csv -k 1 --id-column name --device cpu")
    assert outcome.out == (
        f"query,rank,neighbor,distance\n007,1,b,5.0\nb,1,007,5.0\nc,1,b,{34**0.5!r}\n"
    )
    assert "using columns x, y" in outcome.err and "on device cpu" in outcome.err


@pytest.mark.parametrize(
    ("metric", "scipy_name"),
    [
        ("euclidean", "euclidean"),
        ("sqeuclidean", "sqeuclidean"),
        ("cosine", "cosine"),
        ("manhattan", "cityblock"),
        ("chebyshev", "chebyshev"),
        ("inner_product", lambda a, b: -a @ b),
    ],
)
def test_metrics(surefoot, metric, scipy_name):
    table = np.array(surefoot(f"knn data.npy queries.npy -k 3 --metric {metric}").rows, float)
    expected = cdist(QUERIES, DATA, scipy_name)
    assert table[:, :2].tolist() == [[query, rank] for query in range(6) for rank in (1, 2, 3)]
    assert_array_equal(table[:, 2], expected.argsort()[:, :3].ravel())
    sign = -1 if metric == "inner_product" else 1
    assert_allclose(sign * table[:, 3], np.sort(expected)[:, :3].ravel(), rtol=1e-12)


@pytest.mark.parametrize("name", ENCODERS)
def test_every_input_format(surefoot, name):
    dtype, encode = ENCODERS[name]
    Path(name).write_bytes(encode(np.array([[0, 0], [3, 4], [9, 12]], dtype)))
    rows = surefoot(f"knn {name} -k 1 --metric euclidean").rows
    assert [(row[2][-1], row[3]) for row in rows] == [("1", "5.0"), ("0", "5.0"), ("1", "10.0")]


def test_radius(surefoot, monkeypatch):
    monkeypatch.setattr(neighbours, "_BLOCK_PAIRS", 2)
    Path("line.csv").write_text("x\n50\n0\n1\n99\n3\n")
    rows = surefoot("knn line.csv --radius 3").rows
    assert [" ".join(row) for row in rows] == [
        *("1 1 2 1.0", "1 2 4 3.0", "2 1 1 1.0", "2 2 4 2.0", "4 1 2 2.0", "4 2 1 3.0")
    ]
    assert surefoot("knn line.csv --radius 0").rows == []
    assert surefoot("knn line.csv --radius 3 -o out.npz").code == 0
    assert np.load("out.npz")["offsets"].tolist() == [0, 0, 2, 4, 4, 6]


def test_no_queries_give_an_empty_answer(surefoot):
    np.save("none.npy", np.empty((0, 5)))
    assert surefoot("knn data.npy none.npy -k 2").rows == []


def test_one_vector_is_one_query(surefoot):
    np.save("one.npy", QUERIES[0])
    assert [int(row[2]) for row in surefoot("knn data.npy one.npy -k 3").rows] == IDS[0].tolist()


def test_arrays_by_name(surefoot):
    np.savez("both.npz", a=DATA, b=QUERIES)
    plain = surefoot("knn data.npy queries.npy -k 3").rows
    assert surefoot("knn both.npz:a both.npz:b -k 3").rows == plain
    assert "as in both.npz:a" in surefoot("knn both.npz -k 3").err


def load_output(path):
    if path.endswith(".npz"):
        return np.load(path)["ids"], np.load(path)["distances"]
    if path.endswith(".ivecs"):
        table = np.fromfile(path, "<i4").reshape(6, 4)
        assert (table[:, 0] == 3).all()
        return table[:, 1:], None
    if path.endswith(".ibin"):
        assert Path(path).read_bytes()[:8] == struct.pack("<II", 6, 3)
        return np.fromfile(path, "<i4", offset=8), None
    if path.endswith(".hdf5"):
        with pytest.importorskip("h5py").File(path) as file:
            assert_array_equal(file["train"], DATA)
            assert_array_equal(file["test"], QUERIES)
            assert file.attrs["distance"] == "euclidean"
            return file["neighbors"][:], file["distances"][:]
    pandas = pytest.importorskip("pandas")
    frame = pandas.read_parquet(path) if path.endswith(".parquet") else pandas.read_csv(path)
    assert tuple(frame.columns) == ("query", "rank", "neighbor", "distance")
    return frame["neighbor"], frame["distance"]


@pytest.mark.parametrize("suffix", [".npz", ".CSV", ".parquet", ".ivecs", ".ibin", ".hdf5"])
def test_every_output_format(surefoot, suffix):
    outcome = surefoot(f"knn data.npy queries.npy -k 3 -o out{suffix}")
    assert (outcome.code, outcome.out) == (0, "")
    ids, distances = load_output(f"out{suffix}")
    assert_array_equal(np.ravel(ids), IDS.ravel())
    if distances is not None:
        assert_allclose(np.ravel(distances), DISTANCES.ravel(), rtol=1e-14)


def test_text_ids_reach_the_outputs(surefoot):
    parquet, h5py = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("h5py")
    for suffix in (".npz", ".parquet", ".h5"):
        assert surefoot(f"knn points.csv -k 1 --id-column name -o out{suffix}").code == 0
    assert np.load("out.npz")["labels"].tolist() == [["b"], ["007"], ["b"]]
    assert np.load("out.npz")["query_labels"].tolist() == ["007", "b", "c"]
    assert parquet.read_table("out.parquet")["neighbor"].to_pylist() == ["b", "007", "b"]
    with h5py.File("out.h5") as file:
        assert file["train_labels"].asstr()[:].tolist() == ["007", "b", "c"]
    assert "holds no text" in surefoot("knn points.csv -k 1 --id-column name -o out.ivecs").err


@pytest.mark.parametrize(
    ("label", "written"),
    [
        ("=1+1", "'=1+1"),
        ("+1+1", "'+1+1"),
        ("-A1", "'-A1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("'=1", "''=1"),
        ("-5", "-5"),
        ("'s", "'s"),
        ('a,"b"\nc\rd', 'a,"b"\nc\rd'),
        ("Zoë 東京", "Zoë 東京"),
    ],
)
def test_text_stays_text_in_a_spreadsheet(surefoot, label, written):
    quoted = label.replace('"', '""')
    Path("labels.csv").write_bytes(f'name,x\n"{quoted}",1\nb,2\n'.encode())
    rows = surefoot("knn labels.csv -k 1 --id-column name").rows
    assert rows[0][0] == rows[1][2] == written


@pytest.mark.parametrize(
    ("queries", "options", "name"),
    [
        ("x,y\n3,5\n", "", "0"),
        ("Y,extra,X,Name\n5,100,3,q\n", "", "q"),
        ("y;x\n5,0;3,0\n", "--columns x,y", "0"),
        ("y,x\n5,3\n", "--columns 1,2", "0"),
        ("3,5\n", "--columns x,y", "0"),
        ("3,5\n", "--columns 1,2 --id-column 0", "0"),
        ("q,3,5\n", "--columns 1,2 --id-column 0", "q"),
        ("b,a,who\n5,3,q\n", "--query-columns a,b --query-id-column who", "q"),
    ],
)
def test_query_columns_are_matched_to_the_data(surefoot, queries, options, name):
    Path("q.csv").write_text(queries)
    outcome = surefoot("knn points.csv q.csv -k 1 --id-column name", options)
    assert outcome.rows == [[name, "1", "b", "1.0"]]
    assert outcome.err.count("using columns") == 2


def test_column_options_reach_the_queries_of_data_that_has_no_columns(surefoot):
    Path("q.csv").write_text("name,z,y,x\nq,1,5,3\n")
    np.save("points.npy", [[0, 0], [3, 4]])
    assert surefoot("knn points.csv --id-column name --save-index points.sfi").code == 0
    for data, columns, name in [
        ("points.npy", "x,y", "1"),
        ("points.sfi", "x,y", "b"),
        ("points.sfi", "3,2", "b"),
    ]:
        outcome = surefoot(f"knn {data} q.csv -k 1 --columns {columns} --id-column name")
        assert outcome.rows == [["q", "1", name, "1.0"]]


def test_options_may_stand_between_the_files(surefoot):
    assert len(surefoot("knn data.npy -k 3 queries.npy").rows) == 18


def test_skipped_rows_do_not_renumber_the_others(surefoot):
    Path("holes.csv").write_text("x,y\n0,0\n1,\n3,4\n")
    Path("names.txt").write_text("a\nb\nc\n")
    failed = surefoot("knn holes.csv -k 1")
    assert failed.code == 2 and "line 3, column 'y' is empty" in failed.err
    assert "--skip-incomplete" in failed.err
    outcome = surefoot("knn holes.csv -k 1 --skip-incomplete")
    assert outcome.rows == [["0", "1", "2", "5.0"], ["2", "1", "0", "5.0"]]
    assert "skipped 1 of 3 rows" in outcome.err
    named = surefoot("knn holes.csv -k 1 --skip-incomplete --labels names.txt")
    assert named.rows[0] == ["a", "1", "c", "5.0"]


@pytest.mark.parametrize(("text", "last"), [("a\nb\nc\n\n \n", "c"), ("a\nb\n\n\n", "")])
def test_blank_lines_after_the_labels(surefoot, text, last):
    Path("names.txt").write_text(text)
    rows = surefoot("knn points.csv -k 1 --columns x,y --labels names.txt").rows
    assert [row[0] for row in rows] == ["a", "b", last]


@pytest.mark.parametrize("options", ["", "--columns latitude,longitude", "--columns 2,3"])
def test_degrees_give_kilometres(surefoot, options):
    query, _, neighbour, km = surefoot(
        "knn cities.csv -k 1 --degrees --id-column city", options
    ).rows[0]
    assert (query, neighbour) == ("Paris", "London")
    assert float(km) == pytest.approx(343.56, abs=0.01)


@pytest.mark.parametrize(
    ("longitude", "latitude"),
    [
        ("pickup_longitude", "pickup_latitude"),
        ("startLng", "startLat"),
        ("INTPTLON", "INTPTLAT"),
        ("Longitude (°E)", "Latitude (°N)"),
        ("geo.long", "geo.lat"),
        ("lon1", "lat1"),
        ("Längengrad", "Breitengrad"),
        ("longitud", "latitud"),
        ("経度", "緯度"),
        ("longitude_dd", "phi"),
    ],
)
@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_coordinates_are_put_in_order(surefoot, longitude, latitude, flipped, named):
    rows = [(longitude, latitude), ("2.35", "48.85"), ("-0.13", "51.51")]
    lines = [",".join(row[::-1] if flipped else row) for row in rows]
    Path("trips.csv").write_text("\n".join(lines), "utf-8")
    columns = [Path("--columns"), Path(lines[0])] if named else []
    found = surefoot("knn trips.csv -k 1 --degrees --device cpu", *columns).rows
    angle = haversine_distances(np.radians([[48.85, 2.35], [51.51, -0.13]]))[0, 1]
    assert float(found[0][3]) == pytest.approx(6371.0088 * angle)


def test_coordinates_that_names_do_not_settle(surefoot):
    Path("map.csv").write_text("X,Y\n2.3522,48.8566\n-0.1278,51.5074\n")
    refused = surefoot("knn map.csv -k 1 --degrees")
    assert refused.code == 2 and "--columns Y,X" in refused.err
    assert surefoot("knn map.csv -k 1 --degrees --columns Y,X").rows[0][3].startswith("343.5")
    Path("pair.csv").write_text('lon_lat\n"[2.3522, 48.8566]"\n"[-0.1278, 51.5074]"\n')
    assert surefoot("knn pair.csv -k 1 --degrees").rows[0][3].startswith("343.5")
    Path("two.csv").write_text("from_lon,from_lat,to_lon,to_lat\n1,2,3,4\n5,6,7,9\n")
    assert "need two columns" in surefoot("knn two.csv -k 1 --degrees").err
    assert "both latitudes" in surefoot("knn two.csv -k 1 --degrees --columns 1,3").err


def test_a_metric_that_is_lacking_is_not_replaced_silently(surefoot):
    with pytest.importorskip("h5py").File("a.hdf5", "w") as file:
        file["train"], file["test"], file["neighbors"] = DATA, QUERIES, IDS
        file.attrs["distance"] = "canberra"
    for command in ("knn a.hdf5 -k 1", "verify a.hdf5 a.hdf5 a.hdf5"):
        refused = surefoot(command)
        assert refused.code == 2 and "canberra" in refused.err and "--metric" in refused.err
        assert surefoot(command, "--metric euclidean").code == 0


@pytest.mark.parametrize(
    "output", ["gt100.bin", "toy-10M --harness big-ann", "gt.fbin --harness big-ann"]
)
def test_ground_truth_for_big_ann(surefoot, output):
    name = output.split()[0]
    assert surefoot(f"knn data.npy queries.npy -k 3 -o {output}").code == 0
    expected = struct.pack("<II", 6, 3) + IDS.astype("<i4").tobytes()
    assert Path(name).read_bytes() == expected + DISTANCES.astype("<f4").tobytes()
    assert "recall@3: 1.000000" in surefoot(f"verify data.npy queries.npy {name}").out


def test_range_ground_truth_for_big_ann(surefoot):
    Path("line.csv").write_text("x\n50\n0\n2\n")
    assert surefoot("knn line.csv --radius 3 -o gt.rangeres --harness big-ann").code == 0
    assert Path("gt.rangeres").read_bytes() == struct.pack("<7i2f", 3, 2, 0, 1, 1, 2, 1, 2, 2)


def test_ground_truth_for_vibe(surefoot):
    h5py = pytest.importorskip("h5py")
    command = "knn data.npy queries.npy -k 3 --harness vibe -o a.hdf5 --metric"
    for metric, name, function in [
        ("cosine", "cosine", "cosine"),
        ("inner_product", "ip", lambda a, b: -a @ b),
    ]:
        assert surefoot(command, metric).code == 0
        with h5py.File("a.hdf5") as file:
            assert file.attrs["distance"] == name
            assert_allclose(file["distances"], np.sort(cdist(QUERIES, DATA, function))[:, :3])
        assert surefoot("verify a.hdf5 a.hdf5 a.hdf5").code == 0


def test_one_long_label_does_not_inflate_an_npz(surefoot):
    labels = ["é" * 5000, *(f"row {row}" for row in range(1, 400))]
    Path("names.txt").write_text("\n".join(labels), "utf-8")
    np.save("many.npy", np.random.default_rng(1).normal(size=(400, 3)))
    for output in ("a.npz", "a.csv"):
        assert surefoot(f"knn many.npy -k 5 --labels names.txt -o {output}").code == 0
    assert os.path.getsize("a.npz") < 2 * os.path.getsize("a.csv")
    with np.load("a.npz") as file:
        for key, rows in (("labels", file["ids"].ravel()), ("query_labels", range(400))):
            texts = np.split(file[f"{key}_utf8"], file[f"{key}_offsets"][1:-1])
            assert [text.tobytes().decode() for text in texts] == [labels[row] for row in rows]


@pytest.mark.parametrize("argument", ["shards:rows", "shards/*.npz:rows"])
def test_shards_are_searched_as_one_table(surefoot, argument):
    os.mkdir("shards")
    for number, rows in enumerate(np.split(DATA, 20)):
        np.savez(f"shards/{number}.npz", rows=rows, others=-rows)
    whole = surefoot("knn data.npy queries.npy -k 3").rows
    assert surefoot(f"knn {argument} queries.npy -k 3").rows == whole


def test_a_printed_distance_is_a_radius_that_finds_its_row(surefoot):
    np.save("places.npy", np.random.default_rng(1).uniform(-80, 80, (25, 2)))
    np.save("here.npy", [[10.0, 20.0]])
    nearest = surefoot("knn places.npy here.npy --degrees -k 25").rows
    for rank, row in enumerate(nearest):
        below = float(np.nextafter(float(row[3]), 0))
        search = "knn places.npy here.npy --degrees --radius"
        assert surefoot(search, row[3]).rows == nearest[: rank + 1]
        assert surefoot(search, repr(below)).rows == nearest[:rank]


def test_a_saved_index_keeps_its_metric_ids_and_names(surefoot):
    Path("q.csv").write_text("lon,lat\n0,50\n")
    first = surefoot("knn cities.csv q.csv -k 2 --degrees --id-column city --save-index c.sfi")
    assert [row[2] for row in first.rows] == ["London", "Paris"]
    assert surefoot("knn c.sfi q.csv -k 2 --degrees").rows == first.rows

    assert surefoot("knn data.npy --metric cosine --save-index d.sfi")[:2] == (0, "")
    plain = surefoot("knn data.npy -k 2 --metric cosine").rows
    assert surefoot("knn d.sfi -k 2").rows == plain
    assert sf.Index.load("d.sfi").search(None, 2).ids.ravel().tolist() == [int(r[2]) for r in plain]

    sf.Index([[0.0], [5.0], [1.0]], ids=[2**40, 7, 9]).save("ids.sfi", labels=["a", "b", "c"])
    assert [row[::2] for row in surefoot("knn ids.sfi -k 1").rows] == [
        *(["a", "c"], ["b", "c"], ["c", "a"])
    ]
    refused = surefoot("knn ids.sfi -k 1 -o out.ivecs")
    assert refused.code == 2 and "32-bit ids" in refused.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data.npy", "with -k, or how far with --radius"),
        ("data.npy -k 1 --radius 1", "not allowed with"),
        ("data.npy -k 0", "from 1 up"),
        ("data.npy -k 40", "has 40 rows, and a row is not its own neighbour"),
        ("data.npy queries.npy -k 41", "data.npy has 40 rows"),
        ("data.npy --radius -1", "no distance is negative"),
        ("data.npy --radius nan", "needs a number"),
        ("data.npy -k 1 --metric canberra", "invalid choice"),
        ("absent.npy -k 1", "absent.npy: No such file"),
        (". -k 1", "directory holds files of several kinds"),
        ("*.fvecs -k 1", "none matches"),
        ("p*.csv -k 1 -o points.csv", "would overwrite points.csv"),
        ("data.npy -k 1 --harness vibe", "needs a file to write"),
        ("data.npy -k 1 --harness vibe --metric manhattan -o a", "has no manhattan"),
        ("data.npy cities.csv -k 1", "cities.csv has 3 dimensions, but data.npy has 5"),
        ("cities.csv points.csv -k 1", "no column 'population'.*--query-columns"),
        ("points.csv -k 1 --id-column nmae", "The columns are name, x, y"),
        ("data.npy -k 1 --id-column name", "--labels"),
        ("data.npy -k 1 --labels points.csv", "has 4 labels, but data.npy has 40 rows"),
        ("data.npy -k 1 --labels queries.npy", "--labels takes lines of text, or a table"),
        ("data.npy -k 1 --query-columns 0", "need a QUERIES file"),
        ("data.npy -k 1 --degrees", "need two columns"),
        ("cities.csv -k 1 --degrees --metric cosine", "rules out --metric cosine"),
        ("cities.csv -k 1 --metric haversine", "add --degrees"),
        ("cities.csv -k 1 --degrees --columns 1,2", "row 0 .* latitude of 2.1e.06"),
        ("nan.npy -k 1", "nan.npy: row 1 of data holds NaN"),
        ("data.npy -k 1 -o out.xlsx", "must end in one of .csv"),
        ("data.npy --radius 1 -o out.ivecs", "same number of neighbours"),
        ("data.npy -k 1 -o nowhere/out.csv", "no folder"),
        ("points.csv -k 1 -o ./points.csv", "would overwrite points.csv"),
        ("data.npy --save-index data.npy", "would overwrite data.npy"),
        ("data.npy -k 1 -o a.npz --save-index ./a.npz", "would overwrite a.npz"),
    ],
)
def test_mistakes_get_a_message_and_write_nothing(surefoot, arguments, message):
    np.save("nan.npy", [[0.0], [np.nan]])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    outcome = surefoot("knn", arguments)
    assert (outcome.code, outcome.out) == (2, "")
    assert re.search(message, outcome.err), outcome.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_missing_device_is_reported_before_any_reading(surefoot):
    outcome = surefoot("knn data.npy -k 1 --device cuda:99")
    assert outcome.code == 3 and "cuda:99" in outcome.err and "40 rows" not in outcome.err


@pytest.mark.parametrize(
    ("failure", "code"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left on device"), 3)]
)
def test_a_failure_while_writing_leaves_the_older_file(surefoot, monkeypatch, failure, code):
    def fail(*_):
        raise failure

    Path("out.csv").write_text("older")
    before = set(os.listdir())
    monkeypatch.setattr(neighbours, "say_where_it_ran", fail)
    assert surefoot("knn data.npy -k 3 -o out.csv").code == code
    assert Path("out.csv").read_text() == "older" and set(os.listdir()) == before


def test_a_saved_index_is_saved_again_with_its_groups_and_retired_ids(surefoot):
    index = sf.Index(DATA, device="cpu", groups=np.arange(40) % 3)
    index.remove([39])
    index.save("old.sfi")
    assert "groups, which are not used" in surefoot("knn old.sfi --save-index new.sfi").err
    again = sf.Index.load("new.sfi", "cpu")
    assert_array_equal(again.groups, index.groups)
    assert again.add(DATA[:1], groups=0).tolist() == [40]


def test_a_bar_appears_on_long_work_only(surefoot, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 3600)
    assert "searching" not in surefoot("knn data.npy -k 1").err
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    outcome = surefoot("knn data.npy -k 1")
    assert "searching: 100%" in outcome.err and len(outcome.rows) == 40


def test_nearest_airports(surefoot):
    Path("here.csv").write_text("name,lat,lon\nEiffel Tower,48.8584,2.2945\n")
    airports = shared_file("data/geo/openflights_airports.dat")
    options = "-k 3 --degrees --columns 6,7 --id-column 4 --query-id-column name"
    rows = surefoot("knn", airports, "here.csv", options).rows
    assert [(row[0], row[2]) for row in rows] == [
        ("Eiffel Tower", code) for code in ("VIY", "ORY", "LBG")
    ]
    places = np.radians(
        np.loadtxt(
            airports, delimiter=",", usecols=(6, 7), quotechar='"', comments=None, encoding="utf-8"
        )
    )
    angles = haversine_distances(np.radians([[48.8584, 2.2945]]), places)[0]
    assert_allclose([float(row[3]) for row in rows], 6371.0088 * np.sort(angles)[:3], rtol=1e-9)


def test_near_duplicate_sentences(surefoot):
    vectors = shared_file("data/text/banking77_test_minilm.npy")
    sentences = shared_file("data/text/banking77_test.csv")
    rows = surefoot(
        "knn", vectors, "--metric cosine --radius 0.01 --id-column text --labels", sentences
    ).rows
    unit = np.load(vectors).astype(np.float64)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    assert len(rows) == np.sum(1 - unit @ unit.T <= 0.01) - len(unit) > 0
    assert all(set(row[0].lower().split()) & set(row[2].lower().split()) for row in rows)
