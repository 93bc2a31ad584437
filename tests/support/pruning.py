"""Indexes that skip rows in a way of the test's choosing, and one that skips none."""

from dataclasses import replace

import pytest

import surefoot as sf
from support.devices import RIGS
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._backends.gpu_common.tree import DeviceTree
from surefoot._devices import registry
from surefoot._devices.device import Device
from surefoot._protocols.metrics import widen
from surefoot._protocols.pruning import cell_measure
from surefoot._search.pruning import tree
from surefoot._search.pruning.cell_layout import CellLayout, card_centres
from surefoot._search.pruning.cells import Centres
from surefoot._search.pruning.prefix import PrincipalAxes, with_slack
from surefoot._search.scanner import Calls

# Whether cells have their own centres, and the codes of a prefix's whole rows.
LAYOUTS = {
    "cells": (False, None),
    "own-centres": (True, None),
    "prefix": (False, "int8"),
    "prefix-own-centres": (True, "int16"),
}


def _cpu(kernel=None, **changes):
    backend = CpuBackend(kernel)
    limits = backend.limits
    backend.limits = lambda *shape: replace(limits(*shape), **changes)
    return Device(registry.cpu_info(), backend)


def scanned(data, metric="euclidean", **options):
    return sf.Index(data, metric, _cpu(tree_rows=0, prunes=False), **options)


def segment_of(index):
    (entry,) = index._segments.snapshot.entries
    return entry.segment


def pruned(data, metric, layout, kernel=None, sample=None, cells=9, **options):
    """Its centres and axes come from `sample`, or from some of the rows."""
    index = sf.Index(data, metric, _cpu(kernel, tree_rows=0, trivial_work=0), **options)
    segment, (own_centres, whole) = segment_of(index), LAYOUTS[layout]
    sample, measure = data[::3] if sample is None else sample, segment._measure
    own, prefix = cell_measure(measure), None
    centres = Centres(sample, cells, own, lambda rows: segment._searcher(rows, own))
    if whole:
        normalization = segment._scanner.normalization
        axes = PrincipalAxes((widen(sample, measure) - normalization.centre) * normalization.scale)
        prefix = axes.prefix(8 if data.shape[1] < 24 else 16, whole)
        assert prefix
    segment._scanner = segment._scanner.pruned(centres, own_centres, prefix)
    return index


def _rigs(*labels):
    chosen = [rig for rig in RIGS if rig.label in labels]
    return [pytest.param(rig, id=rig.label, marks=[pytest.mark.gpu] * rig.gpu) for rig in chosen]


FLOAT32_TREES = _rigs(
    "wgpu-lavapipe", "wgpu-gpu", "opencl-pocl-no-float64", "opencl-gpu-no-float64"
)
OPENCL_TREES = _rigs("opencl-pocl", "opencl-gpu")
GPU_TREES = [
    *_rigs("triton-gpu", "wgpu-lavapipe", "wgpu-gpu", "opencl-gpu-no-float64"),
    *OPENCL_TREES,
]
"""Triton's interpreter takes seconds for each search, and PoCL a second for each kernel."""
POCL_IN_FLOAT32 = _rigs("opencl-pocl-no-float64")
INTERPRETED_TREE = _rigs("triton-interpreter")
CARDS = _rigs(
    "triton-interpreter", "triton-gpu", "opencl-pocl", "opencl-gpu", "wgpu-lavapipe", "wgpu-gpu"
)
"""One for each way that cells and prefixes are built on a GPU."""
NO_FLOAT64 = _rigs("opencl-pocl-no-float64", "opencl-gpu-no-float64")


def walks_in_float32(device):
    return device.info.backend == "wgpu" or device.name.endswith("no-float64")


def with_trees(monkeypatch, rig):
    """Its device, on which even one query is now worth a tree."""
    monkeypatch.setattr(tree, "_QUERIES_WORTH_A_GPU_TREE", 0)
    monkeypatch.setattr(tree, "_QUERIES_WORTH_STREAMING", 0)
    monkeypatch.setattr(tree.Tree, "_beats_a_scan", lambda *_: True)
    monkeypatch.setattr(DeviceTree, "_beats_a_scan", lambda *_: True)
    return rig.device


def by_tree(result, most=0.999, on_host=0):
    """`on_host` queries may be left to the host's tree."""
    report = result.report
    assert (report.precision, report.faults, report.fallbacks) == ("float64", 0, ()), report
    assert report.retried <= on_host and report.scanned < most, report
    return result


def in_cells(index, sample, cells=9, scans=slice(None)):
    """A GPU's index, from now on for every call. Its centres come from `sample`."""
    segment = segment_of(index)
    plain, measure = segment._scanner, segment._measure
    centres = card_centres(plain.store, measure, sample, cells)
    layout = CellLayout(plain.store, measure, plain.store.rows, centres)
    segment._scanner = plain.in_cells(layout, tuple(plain.scans[scans]), Calls())
    segment._planner = None
    return index


def with_prefixes(index, sample, width=16):
    """As `in_cells`."""
    segment = segment_of(index)
    plain, measure = segment._scanner, segment._measure
    rows = (widen(sample, measure) - plain.normalization.centre) * plain.normalization.scale
    prefix = with_slack(PrincipalAxes(rows).prefix(width, "int8"), rows, measure, 1.1)
    segment._scanner, segment._planner = plain.with_prefixes(prefix, Calls()), None
    return index
