"""Real sample files, which live beside the checkout and are not part of the project."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def shared_file(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the sample file {name} is not beside the checkout")
    return path
