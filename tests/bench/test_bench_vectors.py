"""`surefoot bench knn` on files, with trees and approximate peers, and its chart."""

import json
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import surefoot as sf
from surefoot._bench import knn, knn_peers, knn_problems, timing
from surefoot._bench.knn_problems import Choices
from surefoot._cli.main import main
from surefoot._devices import registry

ROWS = np.random.default_rng(0).normal(1, 1, (900, 16)).astype(np.float32)


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)
    for name in ("REST_SECONDS", "_WARM_UP_BUILDS", "_ROUND_SECONDS"):
        monkeypatch.setattr(knn, name, 0)
    monkeypatch.setattr(knn, "timed", lambda call, *limits: timing.timed_once(call))


def bench(*arguments):
    assert main(["bench", "knn", *arguments, "--device", "cpu", "--json", "out.json"]) == 0
    with open("out.json") as file:
        (result,) = json.load(file)["results"]
    assert not [note for note in result["notes"] if "failed" in note]
    return result


def recalls(result, key="peers"):
    """Each contender's, at its dearest setting."""
    return {entry["contender"]: entry["recall"] for entry in result[key]}


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product", "manhattan"])
def test_a_file_is_searched_by_exact_and_approximate_peers(metric, capsys):
    result = bench("rows.npy", "--metric", metric, "-k", "5")
    assert [result[key] for key in ("rows", "queries", "k", "checked")] == [810, 90, 5, 90]
    (ours,) = result["surefoot"]
    assert ours["recall"] == 1 and min(ours[f"{it}_seconds"] for it in ("build", "first", "single"))
    assert ours["speedup"] == min(peer["seconds"] for peer in result["peers"]) / ours["seconds"]
    found = recalls(result) | recalls(result, "approximate")
    assert min(found.values()) > 0.99
    lacking = {
        "inner_product": {"scikit-learn"},
        "manhattan": {"FAISS Panorama", "FAISS IVF-Flat"},
    }.get(metric, set())
    expected = {"FAISS", "scikit-learn", "FAISS Panorama", "FAISS IVF-Flat", "FAISS HNSW"}
    assert found.keys() & expected == expected - lacking
    printed = capsys.readouterr().out
    assert "FAISS HNSW, efSearch 16" in printed
    assert all(f"{name} does not support {metric}" in printed for name in lacking)


def test_held_out_rows_are_not_searched_and_are_the_same_each_time():
    rows = np.arange(100.0)[:, None]
    one, other, half = (
        knn_problems.from_vectors("f", rows, None, "euclidean", Choices(scale, 20, 1), None)
        for scale in (1, 1, 0.5)
    )
    assert sorted([*one.data[:, 0], *one.queries[:, 0]]) == list(range(100))
    assert one.queries.tolist() == other.queries.tolist() == half.queries.tolist()
    assert len(half.data) == 40 and set(half.data[:, 0]) < set(one.data[:, 0])


def test_places_in_tables_meet_the_trees():
    for name, rows in (("shops.csv", ROWS[:300]), ("homes.csv", ROWS[300:340])):
        np.savetxt(name, rows[:, :3] * 10, delimiter=";", header="lat;lon;size", comments="")
    options = "--degrees", "--columns", "lat,lon", "--queries", "30", "-k", "1", "--no-approximate"
    result = bench("shops.csv", "homes.csv", *options)
    assert [result[key] for key in ("rows", "queries", "queries_from")] == [300, 30, "homes.csv"]
    assert recalls(result)["cKDTree"] == 1 and not result["approximate"]


@pytest.mark.parametrize(("dims", "trees"), [(8, True), (9, False)])
def test_a_shape_has_trees_in_few_dimensions_and_no_peer_that_trains(dims, trees):
    result = bench(f"300,{dims},5,2")
    assert ("cKDTree" in recalls(result)) == trees
    assert ("pykdtree" in json.dumps(result)) == trees
    assert "Panorama" not in json.dumps(result) and not result["approximate"]


def test_the_share_of_the_rows_that_was_scanned_is_shown(capsys):
    (ours,) = bench("20000,3,2000,2", "--no-peers")["surefoot"]
    assert 0 < ours["scanned"] < 0.1 and 0 < ours["first_scanned"] <= 1
    assert f"scanned {100 * ours['scanned']:.3g}% of the rows" in capsys.readouterr().out


def test_a_wrong_answer_fails_even_if_only_the_first_search_gave_it(monkeypatch):
    search, seen = sf.Index.search, []

    def wrong_at_first(index, queries, k):
        seen.append(index)
        return search(index, queries if seen.count(index) > 1 else -queries, k)

    monkeypatch.setattr(sf.Index, "search", wrong_at_first)
    assert main(["bench", "knn", "rows.npy", "--device", "cpu", "--no-peers"]) == 1


@pytest.mark.parametrize(
    ("later", "steady", "seconds"), [([0.25] * 99, True, 0.25), ([1, 2] * 99, False, 1)]
)
def test_searches_that_are_alike_at_first_do_not_pass_for_steady(
    monkeypatch, later, steady, seconds
):
    times = iter([1] * 5 + [3] + later)
    monkeypatch.setattr(knn, "_WARM_UP_BUILDS", 8)
    monkeypatch.setattr(knn, "timed_once", lambda search: (next(times), search()))
    found, _ = knn._until_steady(lambda: None, first_seconds=1.5, build_seconds=1)
    assert (found["steady"], found["seconds"], found["warm_up"]["slowest"]) == (steady, seconds, 3)


def test_the_chart_has_every_point_inside_its_plot_and_names_as_text(tmp_path):
    (tmp_path / "rows.npy").rename("a&b.npy")
    result = bench(str(tmp_path / "a&b.npy"), "--chart", "chart.svg", "--peers", "FAISS IVF-Flat")
    marks = list(ElementTree.parse("chart.svg").iter())
    assert "a&b.npy: 810 x 16, 90 queries, k=10" in [mark.text for mark in marks]
    dots = [(float(it.get("cx")), float(it.get("cy"))) for it in marks if it.get("cx")]
    entries = result["approximate"] + result["surefoot"]
    x, y = np.transpose(dots[: len(entries)])
    assert len(entries) > 2 and x[-1] == 540 and min(x) >= 56 and 84 <= min(y) <= max(y) <= 410
    assert np.corrcoef(x, [entry["recall"] for entry in entries])[0, 1] > 0.999
    assert np.corrcoef(y, np.log([entry["seconds"] for entry in entries]))[0, 1] > 0.999


@pytest.mark.parametrize("metric", ["cosine", "inner_product", "chebyshev"])
def test_the_peers_of_a_gpu_on_a_stand_in_for_flashlib(monkeypatch, metric):
    torch = pytest.importorskip("torch")

    # The signatures are FlashLib 0.4.0's, less the options that are not used.
    def flash_knn(x, c, k):
        assert x.dtype == c.dtype
        return torch.cdist(x.float(), c.float()).topk(k, largest=False)

    def ivf_search(index, Q, k, *, nprobe=None):
        rows, lists = index
        return flash_knn(Q, rows[: len(rows) * nprobe // lists], k)

    def cagra_search(index, Q, k, *, itopk_size=None, search_width=1):
        assert itopk_size >= k
        return flash_knn(Q, index[: 4 * itopk_size], k)

    flashlib = SimpleNamespace(
        flash_knn=flash_knn,
        flash_ivf_flat_build=lambda X, nlist: (X, nlist),
        flash_ivf_flat_search=ivf_search,
        flash_cagra_build=lambda X, *, graph_degree=32: X,
        flash_cagra_search=cagra_search,
    )
    monkeypatch.setitem(sys.modules, "flashlib", flashlib)
    monkeypatch.setattr(registry, "torch_device", lambda device: "cpu")
    result = bench("rows.npy", "--metric", metric, "-k", "20")
    assert recalls(result)["torch"] > 0.99
    if metric == "cosine":
        assert recalls(result).keys() == knn_peers.GPU_PEERS.keys()
        assert min(recalls(result, "approximate").values()) > 0.99
        assert result["approximate"][0]["recall"] < 0.5
        settings = [entry["setting"] for entry in result["approximate"]]
        assert settings == [
            *(f"nprobe {count} of 16" for count in (4, 8, 16)),
            *(f"itopk {size}" for size in (20, 32, 64, 128, 256)),
        ]
    else:
        assert f"FlashLib CAGRA does not support {metric}" in result["notes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.npy", "no file of that name"),
        ("rows.npy cpu-sift", "either shapes, or one file"),
        ("rows.npy rows.npy rows.npy", "at most one of queries"),
        ("rows.npy narrow.npy", "narrow.npy has 3 dimensions"),
        ("rows.npy --queries 900", "too few rows, 900, to hold out 900"),
        ("rows.npy rows.npy --queries 901", "--queries is 901, but rows.npy has 900"),
        ("rows.npy -k 811", "k is 811, but rows.npy has only 810 rows"),
        ("5,2,1,6", "k is 6, but 5,2,1,6 has only 5 rows"),
        ("rows.npy --scale 2", "can only thin out"),
        ("rows.npy --metric hamming", "no peers and no check for hamming"),
        ("rows.npy --peers Annoy", "Annoy is no peer on cpu"),
        ("rows.npy --peers FAISS --no-peers", "rule each other out"),
        ("rows.npy --chart chart.png", "must end in .svg"),
        ("rows.npy --chart nowhere/chart.svg", "there is no folder"),
        ("rows.npy --json rows.npy", "would overwrite rows.npy"),
        ("--chart chart.svg", "name one shape or a file"),
        ("cpu-sift --header 0", "--header is for a file"),
        ("cpu-sift --metric haversine", "is for a file"),
        ("holes.npy", "row 7"),
    ],
)
def test_bad_input_is_refused(arguments, message, capsys):
    np.save("narrow.npy", ROWS[:, :3])
    np.save("holes.npy", np.where(np.arange(900)[:, None] == 7, np.nan, ROWS))
    assert main(["bench", "knn", *arguments.split(), "--device", "cpu"]) == 2
    assert message in capsys.readouterr().err
