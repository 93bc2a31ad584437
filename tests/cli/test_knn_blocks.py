"""`surefoot knn` writes the same answer however it is cut into blocks."""

import numpy as np
import pytest

import surefoot as sf
from surefoot._cli import npz, writers
from surefoot._index import iteration

RNG = np.random.default_rng(0)
DATA = RNG.normal(size=(40, 5))


def _arrays_of(name):
    if name.endswith(".npz"):
        return dict(np.load(name))
    if name.endswith(".h5"):
        with pytest.importorskip("h5py").File(name) as file:
            return {key: file[key][:] for key in file}
    if name.endswith(".parquet"):
        return pytest.importorskip("pyarrow.parquet").read_table(name).to_pydict()
    return {"bytes": np.fromfile(name, np.uint8)}


@pytest.mark.parametrize(
    ("suffix", "extent"),
    [(suffix, "-k 3") for suffix in ("csv", "parquet", "npz", "ivecs", "ibin", "bin", "h5")]
    + [(suffix, "--radius 2") for suffix in ("csv", "parquet", "npz", "bin")],
)
def test_an_answer_in_many_blocks_is_the_same(surefoot, monkeypatch, suffix, extent):
    index = sf.Index(DATA, device="cpu", ids=RNG.permutation(90)[:40])
    index.save("data.sfi", labels=["é" * (i % 7) + str(i) for i in range(40)])
    assert surefoot(f"knn data.sfi {extent} -o whole.{suffix}").code == 0
    monkeypatch.setattr(iteration, "PAIRS_AT_ONCE", 24)
    monkeypatch.setattr(writers, "_SPOOL_BYTES", 100)
    monkeypatch.setattr(npz, "_BLOCK_BYTES", 56)
    assert surefoot(f"knn data.sfi {extent} -o blocks.{suffix}").code == 0
    np.testing.assert_equal(_arrays_of(f"blocks.{suffix}"), _arrays_of(f"whole.{suffix}"))
