import json

import pytest

from surefoot._cli.main import main


def test_the_gpt_follows_torch_and_is_timed(tmp_path, monkeypatch):
    models = pytest.importorskip("surefoot._bench.loop_models")
    monkeypatch.setattr(models, "_LAYERS", 1)
    monkeypatch.setattr(models, "_WIDTH", 8)
    path = tmp_path / "loop.json"
    options = ["--device", "reference", "--steps", "20", "--json", str(path)]
    assert main(["bench", "loop", "gpt", *options]) == 0
    (result,) = json.loads(path.read_text())["results"]
    assert result["steps"] == 4 and result["error"] < 1e-5
    assert result["steps_per_second"]["surefoot"] > 0
