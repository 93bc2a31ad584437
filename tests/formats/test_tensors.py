import gzip
import io
import os

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from surefoot._errors import BadValueError

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

ROWS = torch.arange(12.0).reshape(4, 3)


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


FORMS = {
    "a.pt": saved,
    "strided.pt": lambda rows: saved(rows.T.contiguous().T),
    "old.pt": lambda rows: saved(rows, _use_new_zipfile_serialization=False),
    "list.pt": lambda rows: saved(list(rows)),
    "model.bin": lambda rows: saved({"step": 3, "model": {"weight": rows, "bias": rows[0]}}),
    "a.pt.gz": lambda rows: gzip.compress(saved(rows)),
    "nameless": lambda rows: safetensors.save({"weight": rows, "bias": rows[0].clone()}),
    "a.safetensors.gz": lambda rows: gzip.compress(safetensors.save({"weight": rows})),
}
DTYPES = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "int8", "int64", "bool"]


@pytest.mark.parametrize("name", FORMS)
@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(st.sampled_from(DTYPES), st.integers(1, 5), st.integers(1, 5), st.integers(0, 99))
def test_every_type_comes_back_exactly(read_content, name, dtype, count, width, seed):
    assume((name, dtype) != ("old.pt", "float8_e4m3fn"))  # torch cannot load that itself.
    random = torch.randn(count, width, generator=torch.Generator().manual_seed(seed))
    rows = (9 * random).to(getattr(torch, dtype))
    assert read_content(FORMS[name](rows), name).rows.tolist() == rows.double().tolist()


@pytest.mark.parametrize("save", [saved, safetensors.save])
def test_choosing_a_tensor(read_content, save):
    content = save({"left": torch.nn.Parameter(ROWS), "right": -ROWS})
    assert read_content(content, "a", array="left").rows.tolist() == ROWS.tolist()
    with pytest.raises(BadValueError, match=r"several arrays. It has left \(4, 3\), right"):
        read_content(content, "a")


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_runs(read_content, tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = saved({"a": ROWS, "b": MakesAFolder()}, _use_new_zipfile_serialization=zipped)
    with pytest.raises(BadValueError, match=r"mkdir, which is never loaded"):
        read_content(content, "a.pt")
    assert not (tmp_path / "ran").exists()


def test_a_torch_that_could_run_code_is_not_used(read_content, monkeypatch):
    content = saved(ROWS)
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu121")
    with pytest.raises(ImportError, match=r"2\.6 or later"):
        read_content(content, "a.pt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(ROWS)[:-30], "cut short"),
        (FORMS["old.pt"](ROWS)[:-30], "cut short"),
        (saved(ROWS.to_sparse()), "sparse"),
        (saved(ROWS.to(torch.complex64)), "complex"),
        (saved({"a": 1}), "no array of numbers"),
        (saved(ROWS[None]), r"shape \(1, 4, 3\)"),
    ],
    ids=range(6),
)
def test_refusals(read_content, content, message):
    with pytest.raises(BadValueError, match=message):
        read_content(content, "a.pt")
