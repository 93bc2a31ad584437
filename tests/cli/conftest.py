import csv
import io
from typing import NamedTuple

import pytest

from surefoot._cli.main import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        """The CSV on standard output, without its header."""
        assert self.code == 0, self.err
        header, *rows = csv.reader(io.StringIO(self.out, newline=""))
        assert header == ["query", "rank", "neighbor", "distance"]
        return rows


@pytest.fixture
def surefoot(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder. Text is split at spaces, and paths are not."""
    monkeypatch.chdir(tmp_path)

    def run(*parts):
        words = (part.split() if isinstance(part, str) else [str(part)] for part in parts)
        code = main([word for group in words for word in group])
        return Outcome(code, *capsys.readouterr())

    return run
