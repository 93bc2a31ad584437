"""The list of shaders is whole. Compiling them is the job of `.ci/check-shaders`."""

import ast
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from shaders import variants
from shaders.variants import FOLDER, RecordingRuntime, every_shader, files_left_out


@pytest.fixture(scope="module")
def shaders():
    return list(every_shader())


def test_every_file_is_in_a_shader(shaders):
    assert files_left_out([shader.source for shader in shaders]) == []


def test_a_new_kernel_joins_and_an_unused_fragment_is_noticed(tmp_path, monkeypatch):
    (tmp_path / "kernel.wgsl").write_text("@compute @workgroup_size(1)\nfn fresh() {}")
    (tmp_path / "fragment.wgsl").write_text("fn unused() {}")
    monkeypatch.setattr(variants, "FOLDER", tmp_path)
    shaders = list(every_shader())
    assert (shaders[-1].name, shaders[-1].entry) == ("file-kernel-fresh", "fresh")
    assert files_left_out([shader.source for shader in shaders]) == [tmp_path / "fragment.wgsl"]


def test_every_call_that_compiles_is_reached(monkeypatch):
    reached, record = set(), RecordingRuntime.pipeline

    def pipeline(*arguments):
        caller = sys._getframe(1)
        reached.add((Path(caller.f_code.co_filename), caller.f_lineno))
        record(*arguments)

    monkeypatch.setattr(RecordingRuntime, "pipeline", pipeline)
    list(every_shader())
    assert reached == {
        (path, node.func.end_lineno)
        for path in FOLDER.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "pipeline"
    }


def test_every_flag_is_seen_on_and_off(shaders):
    seen = defaultdict(set)
    for shader in shaders:
        for flag, value in re.findall(r"const (\w+) = (true|false);", shader.source):
            seen[flag].add(value)
    assert seen and all(len(values) == 2 for values in seen.values()), seen


@pytest.mark.parametrize(
    "mark",
    [
        *("var<workgroup> memory", "taken++", "storageBarrier()", "if (block - ", "var k ="),
        *(
            "sums11 = add_outer",
            "range * ",
            "outputs[RESUME_AT] = section; }",
            "outputs[STEPS_TAKEN] =",
        ),
    ],
)
def test_the_loops_take_each_kind_of_schedule(shaders, mark):
    assert any(mark in shader.source for shader in shaders if shader.name.startswith("loop-"))


def test_names_are_unique(shaders):
    assert len({shader.name.lower() for shader in shaders}) == len(shaders)
