from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.shared import shared_file
from support.vector_files import ENCODERS

SIFT = (
    "sift/siftsmall_base.bvecs",
    "sift/siftsmall_query.fvecs",
    "sift/siftsmall_groundtruth.ivecs",
)
BIGANN = tuple(f"formats/bigann10k_{it}" for it in ("base.u8bin", "query.u8bin", "gt.ibin"))
FASHION = ("formats/fmnistsmall-784-euclidean.hdf5",) * 3


def samples(names):
    return [shared_file(f"data/{name}") for name in names]


def recall(outcome):
    assert outcome.out.startswith("recall@"), outcome.err
    return float(outcome.out.split()[1])


@pytest.mark.parametrize("names", [SIFT, BIGANN, FASHION])
def test_published_truth_has_full_recall(surefoot, names):
    outcome = surefoot("verify", *samples(names))
    assert outcome.code == 0 and outcome.out.startswith("recall@100: 1.000000\n")


def test_spoiled_truth_has_less(surefoot):
    data, queries, truth = samples(SIFT)
    ids = np.fromfile(truth, "<i4").reshape(100, 101)[:, 1:].copy()
    ids[7, 50:] = np.setdiff1d(np.arange(10_000), ids[7])[:50]
    np.save("spoiled.npy", ids)
    outcome = surefoot("verify", data, queries, "spoiled.npy")
    assert (outcome.code, recall(outcome)) == (1, 0.995)
    assert "query 7: 50 of 100 right" in outcome.out
    assert surefoot("verify", data, queries, "spoiled.npy --min-recall 0.995").code == 0
    assert recall(surefoot("verify", data, queries, "spoiled.npy -k 50")) == 1


@settings(
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.integers(0, 10**6), st.integers(1, 12), st.sampled_from(["manhattan", "inner_product"]))
def test_recall_on_data_full_of_ties(surefoot, seed, k, metric):
    rng = np.random.default_rng(seed)
    data, queries = rng.integers(-1, 2, (12, 2)), rng.integers(-1, 2, (5, 2))
    answers = rng.integers(-1, 13, (5, k))
    np.savez(f"{seed}-{k}.npz", train=data, test=queries, neighbors=answers)
    far = np.abs(queries[:, None] - data).sum(2) if metric == "manhattan" else -queries @ data.T
    right = sum(
        distances[row] <= np.sort(distances)[k - 1]
        for distances, rows in zip(far, answers, strict=True)
        for row in set(rows) - {-1, 12}
    )
    outcome = surefoot("verify", f"{seed}-{k}.npz " * 3, "--metric", metric)
    assert f"right answers: {right} of {5 * k}\n" in outcome.out


def test_tolerance(surefoot):
    np.savez("a.npz", train=[[1.0], [1.0000001], [2.0]], test=[[0.0]], neighbors=[[1]])
    assert recall(surefoot("verify a.npz a.npz a.npz")) == 0
    assert recall(surefoot("verify a.npz a.npz a.npz --tolerance 1e-6")) == 1


@pytest.mark.parametrize("suffix", [".npz", ".csv", ".parquet", ".ivecs", ".ibin", ".hdf5"])
@pytest.mark.parametrize("names", ["--columns x", "--id-column name"])
def test_whatever_knn_writes_can_be_verified(surefoot, suffix, names):
    Path("data.csv").write_text("name,x\na,\n=b,0\n007,5\n'=b,6\ne,20\n")
    Path("queries.csv").write_text("name,x\np,19\nq,\n-r,1\n")
    files = f"--skip-incomplete {names} data.csv queries.csv"
    assert surefoot(f"knn {files} -k 2 -o out{suffix}").code == 0
    assert recall(surefoot(f"verify {files} out{suffix}")) == 1
    assert recall(surefoot(f"verify {files} out{suffix} --metric inner_product")) == 0.5


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ("2,1\n0,1\n", 1),
        (",0,1\n0,2,1\n1,0,1\n", 1),
        ("Query,Rank,Neighbor\n1,2,2\n0,1,2\n1,1,0\n", 0.5),
        ("query,neighbor\n0,2\n0,1\n", 0.5),
    ],
)
def test_answers_as_text(surefoot, answers, expected):
    np.savez("a.npz", train=[[0], [5], [9]], test=[[9], [0]])
    Path("answers.csv").write_text(answers)
    assert recall(surefoot("verify a.npz a.npz answers.csv")) == expected


@pytest.mark.parametrize(
    ("answers", "options", "message"),
    [
        ([[0], [1], [2]], "", "3 rows of answers, but 2 queries"),
        ([[0.5], [1.5]], "", "Are they distances?"),
        ([[0], [1]], "-k 2", "-k is 2, but answers.npy has 1 a query"),
        ([[0], [1]], "--min-recall 95", "from 0 to 1"),
    ],
)
def test_mistakes(surefoot, answers, options, message):
    np.savez("a.npz", train=[[0], [5], [9]], test=[[9], [0]])
    Path("answers.npy").write_bytes(ENCODERS["a.npy"][1](np.array(answers)))
    outcome = surefoot("verify a.npz a.npz answers.npy", options)
    assert outcome.code == 2 and message in outcome.err


@pytest.mark.parametrize("k", [1, 2, 3])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("queries", [[[0], [9]], [[9], [0]]])
def test_ids_are_told_from_the_header_that_pandas_writes(surefoot, k, header, queries):
    np.savez("a.npz", train=[[0], [5], [9]], test=queries)
    nearest = {0: [0, 1, 2], 9: [2, 1, 0]}
    frame = pytest.importorskip("pandas").DataFrame([nearest[x][:k] for (x,) in queries])
    frame.to_csv("answers.csv", index=False, header=header)
    assert recall(surefoot("verify a.npz a.npz answers.csv")) == 1


def test_a_hole_in_the_answers_gets_a_remedy_that_works(surefoot):
    np.savez("a.npz", train=[[0], [5], [9]], test=[[9], [0]])
    Path("answers.csv").write_text("2,1\n0,\n")
    assert "is empty. Write -1" in surefoot("verify a.npz a.npz answers.csv").err
