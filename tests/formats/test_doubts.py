"""Files that are easily misread give the right vectors, or a message that names the doubt."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from surefoot._cli.inputs import opened
from surefoot.formats import read
from surefoot.formats._options import Options
from surefoot.formats._read import read_source

WHOLE = [[34, 82, 33], [3, 29, 78], [57, 117, 63]]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    """Text, bytes, or records as JSON Lines or Parquet."""
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith(".parquet") and isinstance(content, list):
        table = pytest.importorskip("pyarrow").Table.from_pylist(content)
        pytest.importorskip("pyarrow.parquet").write_table(table, name)
        return name
    if isinstance(content, list):
        content = "".join(f"{json.dumps(record)}\n" for record in content)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def places(name, **options):
    with opened(name, Options(coordinates=True, **options)) as (source, options):
        return read_source(source, options)


@pytest.mark.parametrize(("delimiter", "inner"), [",;", ",|", ",\t", ";,", "\t,", "\t;", "|;"])
@pytest.mark.parametrize(("header", "key"), [("id{}ada\n", ""), ("name{}ada\n", "n"), ("", "n")])
@pytest.mark.parametrize("repeats", [1, 4])
def test_whole_numbers_in_one_cell(delimiter, inner, header, key, repeats):
    rows = [row * repeats for row in WHOLE]
    lines = (f"{key}{at}{delimiter}{inner.join(map(str, row))}\n" for at, row in enumerate(rows))
    name = write("a.csv", header.format(delimiter) + "".join(lines))
    assert read(name).rows.tolist() == read(name, delimiter=delimiter).rows.tolist() == rows


def test_decimal_commas_and_codes_are_not_taken_for_vectors():
    for top in ("", "Sales, north\n", "a;b, cm;c\n", "Sales, north\na;b;c\n"):
        rows = read(write("a.csv", f"{top}1;2,5;3\n4;5,5;6\n7;8,5;9\n")).rows
        assert rows.tolist() == [[1, 2.5, 3], [4, 5.5, 6], [7, 8.5, 9]]
    assert read(write("b.csv", "tags,x\n1|2,0.5\n1|2|3,1.5\n")).rows.tolist() == [[0.5], [1.5]]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("a.csv", "0,126;-0,132;0,64"),
        ("a.csv", "{'x': 0.126, 'y': -0.132}"),
        ("a.csv", "Row(x=0.126, y=-0.132)"),
        ("a.csv", "[{'x': 0.126}, {'x': -0.132}]"),
        ("a.jsonl", "34;82;33"),
        ("a.jsonl", [{"$numberDouble": "0.126"}, {"$numberDouble": "-0.132"}]),
        ("a.parquet", [{"x": 0.126}, {"x": -0.132}]),
    ],
)
def test_vectors_are_not_passed_over(name, cell):
    content = [{"n": 4, "v": cell}] * 3
    if name == "a.csv":
        content = "text,n,v\n" + f'one,4,"{cell}"\n' * 3
    with pytest.raises(ValueError, match="column 'v' may hold the vectors; the other choice is n"):
        read(write(name, content))


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_records_of_coordinates(name):
    point = {"type": "Point", "coordinates": [2.5, 48.5]}
    for place in ({"lon": 2.5, "lat": 48.5}, {"lat": 48.5, "lon": 2.5}, point):
        file = write(f"{next(iter(place))}-{name}", [{"name": "a", "at": place}] * 2)
        assert places(file).rows.tolist() == [[48.5, 2.5]] * 2
    write(name, [{"at": {"x": 2.5, "y": 48.5}}] * 2)
    with pytest.raises(ValueError, match=r"--columns at\.y,at\.x"):
        places(name)
    assert places(name, columns=["at.y", "at.x"]).rows.tolist() == [[48.5, 2.5]] * 2


@pytest.mark.parametrize(
    "header",
    ["E,N", "lo,la", "Xwgs84,Ywgs84", "ost,nord", "geometry.coordinates.0,geometry.coordinates.1"],
)
def test_names_that_hint_at_longitude_first(header):
    swapped = ",".join(header.split(",")[::-1])
    with pytest.raises(ValueError, match=f"--columns {swapped}"):
        places(write("a.csv", f"{header}\n2.5,48.5\n"))
    assert places(write("b.csv", f"{swapped}\n48.5,2.5\n")).rows.tolist() == [[48.5, 2.5]]


def test_other_doubts_about_places():
    assert "latitude to come first" in str(places(write("a.csv", "a,b\n48.5,2.5\n")).notes)
    with pytest.raises(ValueError, match="'lon_dir' seems to give the hemisphere"):
        places(write("b.csv", "lat,lon,lon_dir\n48.5,2.5,W\n"))
    assert places("b.csv", columns=["lat", "lon"]).rows.tolist() == [[48.5, 2.5]]
    with pytest.raises(ValueError, match="is WKT"):
        places(write("c.csv", "name,geometry\na,POINT (2.5 48.5)\n"))


@pytest.mark.parametrize("name", ["license.parquet", "readme.csv", "notice.txt", "state.json"])
def test_no_shard_is_dropped_for_its_name(name):
    suffix = Path(name).suffix
    for shard in (f"a{suffix}", name):
        write(f"set/{shard}", "x,y\n1,2\n3,4\n" if suffix in ".csv.txt" else [{"x": 1, "y": 2}] * 2)
    beside = "config.json" if suffix == ".txt" else "LICENSE.txt"
    for other in (beside, "README", "desktop.ini", "Thumbs.db", f"~$a{suffix}"):
        write(f"set/{other}", "text")
    assert read("set").rows.shape == read("set/*").rows.shape == (4, 2)


def test_a_shard_beside_its_packed_copy():
    write("set/a.csv", "1,2\n")
    write("set/a.csv.gz", gzip.compress(b"1,2\n"))
    with pytest.raises(ValueError, match="packed copy"):
        read("set")
    assert read("set/*.gz").rows.tolist() == [[1, 2]]


def test_brackets_in_a_folder_that_exists():
    write("set[1]/a.csv", "1,2\n")
    assert read("set[1]/*.csv").rows.tolist() == [[1, 2]]


@pytest.mark.parametrize(("cell", "value"), [('"1,234"', 1.234), ("1.234", 1234)])
def test_shards_share_a_decimal_mark(cell, value):
    write("set/0.csv", f"a,b\n{cell},2\n")
    write("set/1.csv", 'a,b\n"1,5",2\n')
    with pytest.raises(ValueError, match="may have either mark"):
        read("set")
    assert read("set", decimal=",").rows.tolist() == [[value, 2], [1.5, 2]]


@pytest.mark.parametrize("top", ["a,a,b,b\n0,1,0,1\n", ",v,v,v\n,0,1,2\n"])
def test_a_header_of_two_levels(top):
    with pytest.raises(ValueError, match="header's second line"):
        read(write("a.csv", top + "0.5,1.5,2.5,3.5\n" * 3))
    assert len(read("a.csv", header=2).rows) == 3


def test_a_repeated_header_of_numbers():
    for text in (",0,1\n0,0.5,1.5\n1,2.5,3.5\n", "0,1\n0.5,1.5\n2.5,3.5\n"):
        with pytest.raises(ValueError, match="line 4 repeats the header"):
            read(write("a.csv", text * 2), header=1)
    assert read(write("b.csv", "0,1\n5,3\n0,1\n"), header=1).rows.tolist() == [[5, 3], [0, 1]]


def test_totals_under_other_names():
    table = "name,a,b\n" + "".join(f"n,{at}.5,1.25\n" for at in range(5))
    assert len(read(write("a.csv", f"{table}Total général,12.5,6.25\n")).rows) == 5
    with pytest.raises(ValueError, match="line 7 is the sum of the rows above"):
        read(write("b.csv", f"{table}Razem,12.5,6.25\n"))
    assert len(read("b.csv", columns="a, b").rows) == 6


def test_index_columns():
    record = dict.fromkeys(["Unnamed: 0.1", "Unnamed: 0", "row_nr", "level_0", "index", "a"], 1)
    assert read(write("a.parquet", [record])).columns == ("a",)


def test_a_key_for_each_vector():
    np.savez("a.npz", cat=np.ones(3), dog=np.ones(3))
    with pytest.raises(ValueError, match=r"2 arrays of 3 values, such as 'cat'\. Stack them"):
        read("a.npz")
    for records in ([{"cat": [1, 2], "dog": [3, 4]}], [{"cat": [1, 2]}, {"dog": [3, 4]}]):
        with pytest.raises(ValueError, match="such as 'cat', has a list of its own"):
            read(write("a.json", records))
    with pytest.raises(ValueError, match='orient="records"'):
        read(write("a.json", [{"columns": ["a"], "index": [0, 1], "data": [[1], [2]]}]))
