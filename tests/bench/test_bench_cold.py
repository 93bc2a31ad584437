import json
import subprocess

import pytest

from surefoot._bench import cold
from surefoot._cli.main import main

SMALL = ["bench", "cold", "--rows=30000", "--dims=32", "--queries=400", "--k=5", "--route=cpu"]


def test_it_runs_the_script_in_a_new_process_and_checks_the_answers(monkeypatch, capsys):
    script, done = cold._script, {}
    # Once, as importing scikit-learn takes seconds.
    monkeypatch.setattr(
        cold, "_script", lambda *given: done.update(done or script(*given)) or {**done}
    )
    assert main([*SMALL, "--no-peers", "--json", "-"]) == 0
    runs = json.loads(capsys.readouterr().out)["results"][0]["runs"]
    assert [run["caches"] for run in runs] == ["empty", "full"]
    assert all((run["device"], run["torch"], run["wrong"]) == ("cpu", False, 0) for run in runs)


@pytest.mark.parametrize("fails", [False, True])
def test_a_wrong_answer_or_a_crash_fails_it(monkeypatch, capsys, fails):
    timed = dict.fromkeys(("patch", "fit", "first", "second"), 1)
    printed = json.dumps({**timed, "device": "cpu", "torch": False, "ids": [[[*range(5)]] * 20]})
    done = subprocess.CompletedProcess([], fails, printed.encode(), b"no room\n" * fails)
    monkeypatch.setattr(cold.subprocess, "run", lambda *_, **__: done)
    assert main(SMALL) == 1
    assert ("cpu failed: no room" if fails else "100%") in capsys.readouterr().out
