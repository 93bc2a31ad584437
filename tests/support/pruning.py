"""CPU indexes that skip rows in a way of the test's choosing, and one that skips none."""

from dataclasses import replace

import surefoot as sf
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._devices import registry
from surefoot._devices.device import Device
from surefoot._protocols.metrics import widen
from surefoot._protocols.pruning import cell_measure
from surefoot._search.pruning.cells import Centres
from surefoot._search.pruning.prefix import PrincipalAxes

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
