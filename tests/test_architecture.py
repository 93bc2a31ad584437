"""The shape of the package, where import-linter cannot see it."""

import ast
import graphlib
import sys
from pathlib import Path

import numpy as np
import pytest
from support import paced

import surefoot as sf
from surefoot._backends.cpu.store import CpuStore
from surefoot._backends.drivers import DRIVERS

PACKAGE = Path(sf.__file__).parent
BELOW_THE_BACKENDS = ("_backends", "_protocols", "_util")


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        name = ".".join(parts[:-1] if parts[-1] == "__init__" else parts)
        yield name, ast.parse(path.read_text("utf-8"))


def test_no_imports_form_a_circle():
    """Those inside functions and for type checkers count too."""
    trees, graph = dict(modules()), {}
    for name, tree in trees.items():
        imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
        pairs = (
            (node.module, f"{node.module}.{each.name}") for node in imports for each in node.names
        )
        graph[name] = {inner if inner in trees else outer for outer, inner in pairs} & trees.keys()
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_the_root_holds_at_most_five_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 5


def test_nothing_above_the_backends_singles_one_out():
    """No backend's name is compared with anything. Importing one is import-linter's matter."""
    names, found = {repr(driver.name) for driver in DRIVERS}, []
    for module, tree in modules():
        if not module.partition(".")[2].startswith(BELOW_THE_BACKENDS):
            texts = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Compare))
            about = (text for text in texts if "backend" in text or "driver" in text)
            found += [f"{module}: {text}" for text in about if any(n in text for n in names)]
    assert found == []


@pytest.mark.parametrize(("devices", "most"), [(["cpu"], 12), (["cpu", "reference"], 16)])
def test_a_query_passes_few_frames_on_its_way_to_a_kernel(monkeypatch, devices, most):
    depths, shortlist = [], CpuStore.shortlist

    def counted(*arguments):
        frame, depth = sys._getframe(), 1
        while frame := frame.f_back:
            depth += frame.f_globals["__name__"].startswith("surefoot.")
        depths.append(depth)
        return shortlist(*arguments)

    # All the work goes to one device, so that it stays on this thread, where all frames show.
    paced.dictate(monkeypatch, {"cpu": 1, "reference": 0})
    rows = np.random.default_rng(0).random((20_000, 16))
    index = sf.Index(rows, device=devices)
    monkeypatch.setattr(CpuStore, "shortlist", counted)
    index.search(rows[:9], 3)
    assert 0 < max(depths) <= most
